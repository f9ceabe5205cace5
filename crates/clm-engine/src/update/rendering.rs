//! Learns from the cloud what the templates ask for, and renders until they ask for nothing more.

use base64::prelude::{BASE64_STANDARD, Engine};
use clm_core::list_briefly;
use clm_render::{Findings, KMS_PREFIX, Lookup, Rendering};
use tokio::runtime::{Handle, RuntimeFlavor};

use super::UpdateContext;
use crate::TaskError;

/// Keeps the other clusters' work moving during a computation.
fn heavy<T>(work: impl FnOnce() -> T) -> T {
    if Handle::current().runtime_flavor() == RuntimeFlavor::MultiThread {
        tokio::task::block_in_place(work)
    } else {
        work()
    }
}

impl UpdateContext<'_> {
    pub(super) async fn gather_facts(&mut self) -> Result<(), TaskError> {
        loop {
            self.input.facts.secrets = self.task.secrets();
            let findings = heavy(|| self.input.settle_items()).findings;
            if self.is_final(&findings).await? {
                break;
            }
        }
        self.decrypt_items().await?;
        let Some(infrastructure) = self.account() else { return Ok(()) };
        let facts = infrastructure.discover().await?;
        let plane = if self.cluster().is_on_eks() { infrastructure.find_control_plane().await? } else { None };
        self.input.facts = facts;
        match plane {
            Some(plane) => self.input.control_plane_items = plane.items,
            None => self.input.assume_control_plane(),
        }
        Ok(())
    }

    pub(crate) async fn render(&mut self, provisional: bool) -> Result<Rendering, TaskError> {
        loop {
            self.input.facts.secrets = self.task.secrets();
            let rendering = heavy(|| self.input.render(provisional));
            if self.is_final(&rendering.findings).await? {
                return Ok(rendering);
            }
        }
    }

    /// Answers the lookups. Only a rendering that had none is judged.
    async fn is_final(&mut self, findings: &Findings) -> Result<bool, TaskError> {
        let task = self.task;
        findings.secrets.iter().for_each(|secret| task.keep_secret(secret.expose()));
        for lookup in &findings.lookups {
            let what = format!("look up {lookup}");
            let failure = match (self.account().map(|it| it.cloud), lookup) {
                (None, _) => Some("this provider has no cloud account to ask".to_owned()),
                (Some(cloud), Lookup::Image { owner, name }) => {
                    let id = task.ask(what, || cloud.image(owner, name)).await?;
                    let images = &mut self.input.facts.images;
                    let noted = id.map(|id| images.entry(owner.clone()).or_default().insert(name.clone(), id));
                    noted.err().map(|error| error.message)
                }
                (Some(cloud), Lookup::InstanceType(name)) => {
                    let found = task.ask(what, || cloud.instance_type(name)).await?;
                    let noted = found.map(|found| self.input.facts.instance_types.insert(name.clone(), found));
                    noted.err().map(|error| error.message)
                }
            };
            self.input.facts.unanswerable.extend(failure.map(|reason| (lookup.clone(), reason)));
        }
        if !findings.lookups.is_empty() {
            return Ok(false);
        }
        findings.warnings.iter().for_each(|warning| task.warn(warning));
        if findings.faults.is_empty() { Ok(true) } else { Err(list_briefly(&findings.faults).into()) }
    }

    pub(super) async fn decrypt_items(&mut self) -> Result<(), TaskError> {
        self.secrets().decrypt_items(&mut self.input.cluster).await?;
        for (key, value) in self.cluster().config_items.clone() {
            let Some(encoded) = value.strip_prefix(KMS_PREFIX) else { continue };
            let packed: String = encoded.split_whitespace().collect();
            let ciphertext = BASE64_STANDARD
                .decode(packed)
                .map_err(|_| format!("config item {key}: what follows {KMS_PREFIX} is not base64"))?;
            let Some(cloud) = self.account().map(|it| it.cloud) else {
                let provider = &self.cluster().provider;
                return Err(format!(
                    "config item {key} is encrypted with KMS, but provider {provider} has no cloud account"
                )
                .into());
            };
            let secret =
                self.task.read(format!("decrypt the config item {key}"), || cloud.decrypt(&ciphertext)).await?;
            self.task.keep_secret(secret.expose());
            self.input.cluster.config_items.insert(key, secret.expose().to_owned());
        }
        Ok(())
    }
}
