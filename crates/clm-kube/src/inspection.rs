//! Reads what the check before an upgrade needs: pods' specs, what admits pods, and the server's metrics.

use async_trait::async_trait;
use clm_core::selector::Selector;
use clm_core::upgrade_check::PodSpec;
use clm_core::upgrade_check::restart::{Admission, OverspentQuota, PodWebhook};
use clm_core::upgrade_check::versions::DeprecatedCall;
use clm_core::upgrade_check::workloads::Volume;
use clm_core::workload::Pod;
use clm_engine::ports::{Inspection, Result};
use k8s_openapi::api::admissionregistration::v1 as admission;
use k8s_openapi::api::core::v1 as core;
use kube::core::Request;

use crate::session::{Session, all, labelled, within};
use crate::{convert, pod_spec};

const DEPRECATED_METRIC: &str = "apiserver_requested_deprecated_apis{";
/// How the resources of a quota that count pods end.
const POD_RESOURCES: [&str; 4] = ["pods", "cpu", "memory", "ephemeral-storage"];

/// No value of this metric's labels has a comma or a quotation mark.
fn deprecated_call(line: &str) -> Option<DeprecatedCall> {
    let (labels, _) = line.strip_prefix(DEPRECATED_METRIC)?.split_once('}')?;
    let label = |name: &str| labels.split(',').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
    let label = |name: &str| label(name).map(|value| value.trim_matches('"'));
    let resource = format!("{}.{}.{}", label("resource")?, label("version")?, label("group")?);
    let removed_in = label("removed_release")?.parse().ok()?;
    Some(DeprecatedCall { resource: resource.trim_end_matches('.').to_owned(), removed_in })
}

fn refuses_pods_when_down(webhook: &admission::ValidatingWebhook) -> bool {
    let has = |list: &Option<Vec<String>>, word: &str| {
        list.iter().flatten().any(|entry| entry == word || entry == "*" || entry == "*/*")
    };
    let covers_pods = |rule: &admission::RuleWithOperations| {
        has(&rule.operations, "CREATE")
            && has(&rule.api_groups, "")
            && has(&rule.resources, "pods")
            && rule.scope.as_deref() != Some("Cluster")
    };
    // What its conditions let through, only the server can tell.
    webhook.failure_policy.as_deref() != Some("Ignore")
        && webhook.match_conditions.as_ref().is_none_or(Vec::is_empty)
        && webhook.rules.iter().flatten().any(covers_pods)
}

fn overspent(quota: core::ResourceQuota) -> Option<OverspentQuota> {
    let status = quota.status?;
    let metadata = quota.metadata;
    let hard = status.hard?;
    let used = status.used?;
    let (resource, _) = hard.iter().find(|(resource, limit)| {
        POD_RESOURCES.iter().any(|ending| resource.ends_with(ending))
            && used.get(*resource).is_some_and(|used| convert::millis(used) > convert::millis(limit))
    })?;
    Some(OverspentQuota { namespace: metadata.namespace?, name: metadata.name?, resource: resource.clone() })
}

impl Session {
    /// The fields that matter here are the same in both kinds of configuration.
    async fn pod_webhooks(&self, kind: &str, collection: Request) -> Result<Vec<PodWebhook>> {
        #[derive(serde::Deserialize)]
        struct Configuration {
            metadata: kube::core::ObjectMeta,
            webhooks: Option<Vec<admission::ValidatingWebhook>>,
        }
        let mut found = Vec::new();
        for Configuration { metadata, webhooks } in self.pages(&collection, labelled("")).await? {
            for webhook in webhooks.into_iter().flatten().filter(refuses_pods_when_down) {
                let Some(target) = webhook.client_config.service else { continue };
                let service: Option<core::Service> =
                    self.lookup(&within::<core::Service>(&target.namespace), &target.name).await?;
                let backends = match service.map(|service| service.spec.and_then(|spec| spec.selector)) {
                    // Something other than pods serves it.
                    Some(None) => continue,
                    selector => selector.flatten().map(Selector::of_labels),
                };
                found.push(PodWebhook {
                    kind: kind.to_owned(),
                    name: metadata.name.clone().unwrap_or_default(),
                    namespace_selector: webhook.namespace_selector.map(convert::selector).unwrap_or_default(),
                    object_selector: webhook.object_selector.map(convert::selector).unwrap_or_default(),
                    service_namespace: target.namespace,
                    service: target.name,
                    backends,
                });
            }
        }
        Ok(found)
    }
}

#[async_trait]
impl Inspection for Session {
    async fn pod_specs(&self) -> Result<Vec<PodSpec>> {
        self.pages_as(&all::<core::Pod>(), labelled(""), pod_spec::of).await
    }

    async fn volumes_of(&self, pod: &Pod) -> Result<Vec<Volume>> {
        self.find_volumes(pod).await
    }

    async fn admission(&self) -> Result<Admission> {
        let mutating = all::<admission::MutatingWebhookConfiguration>();
        let validating = all::<admission::ValidatingWebhookConfiguration>();
        let mut webhooks = self.pod_webhooks("MutatingWebhookConfiguration", mutating).await?;
        webhooks.extend(self.pod_webhooks("ValidatingWebhookConfiguration", validating).await?);
        let labels =
            |it: core::Namespace| (it.metadata.name.unwrap_or_default(), it.metadata.labels.unwrap_or_default());
        let namespaces = self.pages_as(&all::<core::Namespace>(), labelled(""), labels).await?;
        let quotas = self.pages_as(&all::<core::ResourceQuota>(), labelled(""), overspent).await?;
        Ok(Admission {
            webhooks,
            namespace_labels: namespaces.into_iter().collect(),
            overspent_quotas: quotas.into_iter().flatten().collect(),
        })
    }

    async fn deprecated_calls(&self) -> Result<Vec<DeprecatedCall>> {
        Ok(self.get("/metrics").await?.text()?.lines().filter_map(deprecated_call).collect())
    }
}
