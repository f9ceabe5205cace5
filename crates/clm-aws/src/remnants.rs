//! Load balancers, target groups and security groups, for decommissioning.

use async_trait::async_trait;
use aws_sdk_elasticloadbalancingv2::types::LoadBalancerAttribute;
use clm_core::Strings;
use clm_core::remnants::{DnsRecord, Remnant, RemnantKind, Rule, Tagged};
use clm_engine::ports::{self, Error, Remnants, Result};

use crate::account::Account;
use crate::errors::{Fault, done_if};
use crate::text;

/// What one request for tags takes.
const TAG_BATCH: usize = 20;
const GONE: &[&str] = &[
    "LoadBalancerNotFound",
    "TargetGroupNotFound",
    "InvalidGroup.NotFound",
    "InvalidSecurityGroupRuleId.NotFound",
    "InvalidPermission.NotFound",
];

fn tags<'a>(pairs: impl Iterator<Item = (Option<&'a str>, Option<&'a str>)>) -> Strings {
    pairs.map(|(key, value)| (text(key), text(value))).collect()
}

/// One that is deleted between the listing and the request for its tags fails the whole request.
fn relist_if_gone(error: impl Fault) -> Error {
    if GONE.iter().any(|code| error.is(code)) {
        Error::transient("a load balancer or a target group was deleted while they were being listed")
    } else {
        error.into_error()
    }
}

impl Account {
    async fn classic_balancers(&self) -> Result<Vec<Tagged>> {
        let client = &self.clients.classic;
        let mut found = Vec::new();
        let all = client.describe_load_balancers().into_paginator().items().send().try_collect().await;
        let names: Vec<String> =
            all.map_err(Fault::into_error)?.into_iter().filter_map(|it| it.load_balancer_name).collect();
        for batch in names.chunks(TAG_BATCH) {
            let answer = client.describe_tags().set_load_balancer_names(Some(batch.to_vec())).send().await;
            found.extend(answer.map_err(relist_if_gone)?.tag_descriptions().iter().map(|it| Tagged {
                id: text(it.load_balancer_name()),
                tags: tags(it.tags().iter().map(|tag| (Some(tag.key()), tag.value()))),
            }));
        }
        Ok(found)
    }

    async fn with_tags(&self, arns: Vec<String>) -> Result<Vec<Tagged>> {
        let mut found = Vec::new();
        for batch in arns.chunks(TAG_BATCH) {
            let answer = self.clients.targets.describe_tags().set_resource_arns(Some(batch.to_vec())).send().await;
            found.extend(answer.map_err(relist_if_gone)?.tag_descriptions().iter().map(|it| Tagged {
                id: text(it.resource_arn()),
                tags: tags(it.tags().iter().map(|tag| (tag.key(), tag.value()))),
            }));
        }
        Ok(found)
    }

    /// If it is protected, this lifts that, and the next call deletes it.
    async fn delete_balancer(&self, arn: &str) -> Result<()> {
        let client = aws_sdk_elasticloadbalancingv2::Client::new(&self.writing);
        match client.delete_load_balancer().load_balancer_arn(arn).send().await {
            Err(error) if error.is("OperationNotPermitted") => {
                let off = LoadBalancerAttribute::builder().key("deletion_protection.enabled").value("false").build();
                done_if(
                    GONE,
                    client.modify_load_balancer_attributes().load_balancer_arn(arn).attributes(off).send().await,
                )?;
                Err(Error { kind: ports::Kind::Conflict, ..error.into_error() })
            }
            result => done_unless_in_use(result),
        }
    }
}

fn done_unless_in_use<T, E: Fault>(result: std::result::Result<T, E>) -> Result<()> {
    match result {
        Err(error) if error.is("ResourceInUse") => Err(Error { kind: ports::Kind::Conflict, ..error.into_error() }),
        result => done_if(GONE, result),
    }
}

#[async_trait]
impl Remnants for Account {
    async fn tagged(&self, kind: RemnantKind) -> Result<Vec<Tagged>> {
        let client = &self.clients.targets;
        match kind {
            RemnantKind::ClassicBalancer => self.classic_balancers().await,
            RemnantKind::Balancer => {
                let all = client.describe_load_balancers().into_paginator().items().send().try_collect().await;
                self.with_tags(
                    all.map_err(Fault::into_error)?.into_iter().filter_map(|it| it.load_balancer_arn).collect(),
                )
                .await
            }
            RemnantKind::TargetGroup => {
                let all = client.describe_target_groups().into_paginator().items().send().try_collect().await;
                self.with_tags(
                    all.map_err(Fault::into_error)?.into_iter().filter_map(|it| it.target_group_arn).collect(),
                )
                .await
            }
            RemnantKind::SecurityGroup => {
                let pages =
                    self.clients.ec2.describe_security_groups().max_results(1000).into_paginator().items().send();
                let all = pages.try_collect().await.map_err(Fault::into_error)?;
                // It cannot be deleted, and goes with its network.
                let others = all.iter().filter(|it| it.group_name() != Some("default"));
                Ok(others
                    .map(|it| Tagged {
                        id: text(it.group_id()),
                        tags: tags(it.tags().iter().map(|tag| (tag.key(), tag.value()))),
                    })
                    .collect())
            }
        }
    }

    async fn rules(&self) -> Result<Vec<Rule>> {
        let pages = self.clients.ec2.describe_security_group_rules().max_results(1000).into_paginator().items().send();
        let rule = |it: aws_sdk_ec2::types::SecurityGroupRule| {
            let refers_to = it.referenced_group_info?.group_id?;
            Some(Rule { id: it.security_group_rule_id?, group: it.group_id?, refers_to, is_egress: it.is_egress? })
        };
        Ok(pages.try_collect().await.map_err(Fault::into_error)?.into_iter().filter_map(rule).collect())
    }

    async fn records(&self) -> Result<Vec<DnsRecord>> {
        crate::dns::all(self).await
    }

    async fn remove(&self, remnant: &Remnant) -> Result<()> {
        let ec2 = || aws_sdk_ec2::Client::new(&self.writing);
        match remnant {
            Remnant::Resource(RemnantKind::ClassicBalancer, name) => {
                let client = aws_sdk_elasticloadbalancing::Client::new(&self.writing);
                done_if(GONE, client.delete_load_balancer().load_balancer_name(name).send().await)
            }
            Remnant::Resource(RemnantKind::Balancer, arn) => self.delete_balancer(arn).await,
            Remnant::Resource(RemnantKind::TargetGroup, arn) => {
                let client = aws_sdk_elasticloadbalancingv2::Client::new(&self.writing);
                done_unless_in_use(client.delete_target_group().target_group_arn(arn).send().await)
            }
            Remnant::Resource(RemnantKind::SecurityGroup, id) => {
                done_if(GONE, ec2().delete_security_group().group_id(id).send().await)
            }
            Remnant::Rule(Rule { id, group, is_egress: true, .. }) => done_if(
                GONE,
                ec2().revoke_security_group_egress().group_id(group).security_group_rule_ids(id).send().await,
            ),
            Remnant::Rule(Rule { id, group, .. }) => done_if(
                GONE,
                ec2().revoke_security_group_ingress().group_id(group).security_group_rule_ids(id).send().await,
            ),
            Remnant::Records(claimed) => crate::dns::delete(self, claimed).await,
        }
    }
}
