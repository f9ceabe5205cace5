//! The classic load balancers and the target groups that are attached to a group.

use std::collections::BTreeMap;

use aws_sdk_elasticloadbalancing::types::Instance;
use aws_sdk_elasticloadbalancingv2::types::{
    TargetDescription, TargetHealthReasonEnum as Why, TargetHealthStateEnum as State,
};
use clm_core::roll::groups::Balancing;
use clm_engine::lock;
use clm_engine::ports::Result;

use crate::account::{Account, Attached};
use crate::errors::{Fault, done_if};

pub struct Standings {
    /// For each balancer, the standing of the instances that it lists.
    by_balancer: Vec<BTreeMap<String, Balancing>>,
}

impl Standings {
    pub fn of(&self, instance: &str) -> Balancing {
        let each: Vec<Balancing> =
            self.by_balancer.iter().map(|listed| listed.get(instance).copied().unwrap_or(Balancing::Out)).collect();
        let all = |kinds: &[Balancing]| each.iter().all(|standing| kinds.contains(standing));
        match () {
            () if each.is_empty() => Balancing::Unused,
            () if all(&[Balancing::Healthy]) => Balancing::Healthy,
            () if all(&[Balancing::Out]) => Balancing::Out,
            () if all(&[Balancing::Out, Balancing::Leaving]) => Balancing::Leaving,
            () => Balancing::Unhealthy,
        }
    }
}

impl Account {
    /// A group can go on naming a balancer that has been deleted. That one serves nobody, and does not count.
    pub async fn standings(&self, group: &str, classic: &[String], targets: &[String]) -> Result<Standings> {
        let mut standings = Vec::new();
        let mut existing = Attached::default();
        for name in classic {
            let found = match self.clients.classic.describe_instance_health().load_balancer_name(name).send().await {
                Err(error) if error.is("LoadBalancerNotFound") => continue,
                found => found.map_err(Fault::into_error)?,
            };
            let listed = found.instance_states().iter().map(|it| {
                let standing = match (it.state(), it.description().unwrap_or_default()) {
                    (_, why) if why.contains("deregistration") => Balancing::Leaving,
                    (_, why) if why.contains("not currently registered") => Balancing::Out,
                    (Some("InService"), _) => Balancing::Healthy,
                    _ => Balancing::Unhealthy,
                };
                (it.instance_id().unwrap_or_default().to_owned(), standing)
            });
            standings.push(listed.collect());
            existing.classic_names.push(name.clone());
        }
        for arn in targets {
            let found = match self.clients.targets.describe_target_health().target_group_arn(arn).send().await {
                Err(error) if error.is("TargetGroupNotFound") => continue,
                found => found.map_err(Fault::into_error)?,
            };
            let listed = found.target_health_descriptions().iter().filter_map(|it| {
                let standing = match (it.target_health()?.state()?, it.target_health()?.reason()) {
                    (State::Draining | State::UnhealthyDraining, _) => Balancing::Leaving,
                    (_, Some(Why::NotRegistered)) => Balancing::Out,
                    // No health check runs, so none can pass.
                    (State::Healthy, _) | (_, Some(Why::NotInUse | Why::HealthCheckDisabled)) => Balancing::Healthy,
                    _ => Balancing::Unhealthy,
                };
                Some((it.target()?.id()?.to_owned(), standing))
            });
            standings.push(listed.collect());
            existing.target_group_arns.push(arn.clone());
        }
        lock(&self.balancers).insert(group.to_owned(), existing);
        Ok(Standings { by_balancer: standings })
    }

    /// Safe to repeat, so one that fails halfway is simply asked for again.
    pub async fn set_registered(&self, group: &str, instance: &str, registered: bool) -> Result<()> {
        const GONE: &[&str] = &["InvalidInstance", "InvalidTarget"];
        let attached = lock(&self.balancers).get(group).cloned().unwrap_or_default();
        for name in attached.classic_names {
            let client = aws_sdk_elasticloadbalancing::Client::new(&self.writing);
            let instance = Instance::builder().instance_id(instance).build();
            if registered {
                let request = client.register_instances_with_load_balancer().load_balancer_name(name);
                done_if(GONE, request.instances(instance).send().await)?;
            } else {
                let request = client.deregister_instances_from_load_balancer().load_balancer_name(name);
                done_if(GONE, request.instances(instance).send().await)?;
            }
        }
        for arn in attached.target_group_arns {
            let client = aws_sdk_elasticloadbalancingv2::Client::new(&self.writing);
            let target = TargetDescription::builder().id(instance).build();
            if registered {
                done_if(GONE, client.register_targets().target_group_arn(arn).targets(target).send().await)?;
            } else {
                done_if(GONE, client.deregister_targets().target_group_arn(arn).targets(target).send().await)?;
            }
        }
        Ok(())
    }
}
