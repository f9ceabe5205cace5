//! Rendering for `clm render` and `clm validate`, which take from a file what the controller asks AWS.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use clm_core::registry::Entry;
use clm_engine::update::addons::AddonRenderer;
use clm_engine::update::{RenderInput, Secrets};
use clm_engine::{Clock, Task};
use clm_render::{FactsFile, Fault, FaultCode, Findings, KMS_PREFIX, Rendering, sops};
use tokio_util::sync::CancellationToken;

use crate::flags::{Inputs, OutputFlag};
use crate::survey::Survey;
use crate::wiring::Archive;

#[derive(clap::Args)]
pub struct Offline {
    /// What templates would learn from AWS, as `clm facts` writes it
    #[arg(long, value_name = "FILE")]
    facts: Option<PathBuf>,
    #[command(flatten)]
    pub output: OutputFlag,
    #[command(flatten)]
    pub inputs: Inputs,
}

impl Offline {
    pub async fn open(&self) -> Result<(Survey, FactsFile)> {
        let read = |path: &PathBuf| -> Result<FactsFile> {
            Ok(serde_json::from_str(&clm_core::yaml::decode(&std::fs::read(path)?)?)?)
        };
        let facts = self
            .facts
            .as_ref()
            .map(|path| read(path).with_context(|| format!("cannot read the facts in {}", path.display())))
            .transpose()?;
        Ok((self.inputs.wire(None, Archive::None)?.survey().await?, facts.unwrap_or_default()))
    }
}

/// Adds each add-on's objects and hooks to the outputs, as `addons/NAME.yaml`.
async fn render_addons(secrets: Secrets<'_>, input: &RenderInput, rendering: &mut Rendering) -> Result<()> {
    let renderer = AddonRenderer { secrets, cluster: &input.cluster, api: None, inventory: &Default::default() };
    match renderer.render_all(rendering).await {
        Ok(addons) => {
            for addon in addons {
                let objects = addon.bundle.objects.iter().chain(&addon.bundle.hooks);
                let text = serde_saphyr::to_string_multiple(&Vec::from_iter(objects.map(|it| it.object())))?;
                rendering.outputs.push((format!("addons/{}.yaml", addon.name), text.into_bytes()));
            }
        }
        Err(error) => rendering.findings.faults.push(Fault::new("add-on", None, secrets.task.mask(&error.to_string()))),
    }
    rendering.findings.warnings.extend(secrets.task.progress.get().warnings);
    Ok(())
}

pub async fn render_cluster(
    survey: &Survey,
    entry: &Entry,
    facts: &FactsFile,
    show_secrets: bool,
) -> Result<Rendering> {
    let provisioner = &survey.wiring.provisioner;
    let request = survey.request(entry).await?;
    let mut task = Task::new(Clock::System, CancellationToken::new(), Arc::new(()));
    task.is_quiet = true;
    let secrets = Secrets { is_masked: !show_secrets, ..provisioner.secrets(&task) };
    let channel = provisioner.sources.load(&request.revision).await?;
    let mut input = RenderInput::new(secrets.decrypt_templates(channel.clone()).await?, &request, &provisioner.options);
    input.facts = facts.for_cluster(entry.cluster.id.as_str());
    let mut early = input.settle_items();
    if early.findings.faults.is_empty() {
        early.findings.faults = clm_engine::backend_faults(&input.cluster);
    }
    if !early.findings.faults.is_empty() {
        return Ok(early);
    }
    let listed = input.cluster.clone();
    if !show_secrets {
        secrets.decrypt_items(&mut input.cluster).await?;
        let encrypted = input.cluster.config_items.values_mut().filter(|value| value.starts_with(KMS_PREFIX));
        encrypted.for_each(|value| sops::STAND_IN.clone_into(value));
    } else if listed.config_items.values().any(|value| value.starts_with(KMS_PREFIX)) {
        provisioner.decrypt(&task, &request, &mut input).await?;
    } else {
        secrets.decrypt_items(&mut input.cluster).await?;
    }
    let is_masked = !show_secrets && (input.cluster != listed || input.channel.0 != channel.0);
    input.assume_control_plane();
    let mut rendering = input.render(input.facts.cluster.cluster_stack_outputs.is_empty());
    render_addons(secrets, &input, &mut rendering).await?;
    let Findings { faults, warnings, .. } = &mut rendering.findings;
    let unchecked = faults.extract_if(.., |fault| is_masked && fault.code == FaultCode::BadKey);
    warnings.extend(
        unchecked.map(|fault| format!("{} is left out, since it needs a key and secrets are masked", fault.file)),
    );
    warnings.extend(early.findings.warnings);
    for pool in &entry.cluster.node_pools {
        for fault in faults.iter_mut().filter(|fault| fault.code == FaultCode::MissingProfile(pool.name.clone())) {
            let place = survey.wiring.registry.location(&entry.cluster.id, Some(&pool.name));
            fault.message.insert_str(0, &place.map(|place| format!("at {place}, ")).unwrap_or_default());
        }
    }
    rendering.outputs.extend(early.outputs);
    Ok(rendering)
}
