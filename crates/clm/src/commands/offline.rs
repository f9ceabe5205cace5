//! `clm render` and `clm validate`, which take from a file what the controller asks AWS.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clm_core::calendar;
use clm_core::registry::Entry;
use clm_engine::update::addons::AddonRenderer;
use clm_engine::update::{RenderInput, Secrets};
use clm_engine::{Clock, Task};
use clm_render::{FactsFile, Fault, FaultCode, Findings, KMS_PREFIX, Rendering, sops};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::flags::Inputs;
use crate::output;
use crate::output::Format;
use crate::survey::Survey;
use crate::wiring::Archive;

#[derive(clap::Args)]
pub struct Offline {
    /// What templates would learn from AWS, as `clm facts` writes it
    #[arg(long, value_name = "FILE")]
    facts: Option<PathBuf>,
    #[arg(long, default_value = "text")]
    output: Format,
    #[command(flatten)]
    inputs: Inputs,
}

#[derive(clap::Args)]
pub struct RenderArgs {
    /// A cluster's id or alias
    #[arg(long, value_name = "ID")]
    cluster: String,
    /// Where to write
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Decrypt secrets with KMS and SOPS, and write them out unmasked
    #[arg(long)]
    show_secrets: bool,
    #[command(flatten)]
    offline: Offline,
}

#[derive(clap::Args)]
pub struct ValidateArgs {
    /// A cluster's id or alias; repeatable [default: all]
    #[arg(long, value_name = "ID")]
    cluster: Vec<String>,
    #[arg(long, value_name = "FILE")]
    rollout_policy: Option<PathBuf>,
    #[command(flatten)]
    offline: Offline,
}

impl Offline {
    async fn open(&self) -> Result<(Survey, FactsFile)> {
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

async fn render_cluster(survey: &Survey, entry: &Entry, facts: &FactsFile, show_secrets: bool) -> Result<Rendering> {
    let (provisioner, request) = (&survey.wiring.provisioner, survey.request(entry).await?);
    let mut task = Task::new(Clock::System, CancellationToken::new(), Arc::new(()));
    task.is_quiet = true;
    let secrets = Secrets { is_masked: !show_secrets, ..provisioner.secrets(&task) };
    let channel = provisioner.sources.load(&request.revision).await?;
    let mut input = RenderInput::new(secrets.decrypt_templates(channel.clone()).await?, &request, &provisioner.options);
    input.facts = facts.for_cluster(entry.cluster.id.as_str());
    let early = input.settle_items();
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
    rendering.findings.faults.extend(clm_engine::backend_faults(&input.cluster));
    render_addons(secrets, &input, &mut rendering).await?;
    let Findings { faults, warnings, .. } = &mut rendering.findings;
    let unchecked = faults.extract_if(.., |fault| is_masked && fault.code == FaultCode::BadKey);
    warnings.extend(
        unchecked.map(|fault| format!("{} is left out, since it needs a key and secrets are masked", fault.file)),
    );
    warnings.extend(early.findings.warnings);
    for pool in &entry.cluster.node_pools {
        for fault in faults.iter_mut().filter(|fault| fault.code == FaultCode::MissingProfile(pool.name.clone())) {
            let place = survey.wiring.registry.place(&entry.cluster.id, Some(&pool.name));
            fault.message.insert_str(0, &place.map(|place| format!("at {place}, ")).unwrap_or_default());
        }
    }
    rendering.outputs.extend(early.outputs);
    Ok(rendering)
}

pub async fn render(args: RenderArgs) -> Result<()> {
    let (survey, facts) = args.offline.open().await?;
    let entry = survey.select(std::slice::from_ref(&args.cluster))?[0];
    let Rendering { outputs, findings, .. } = render_cluster(&survey, entry, &facts, args.show_secrets).await?;
    // The output has the channel's own layout, and would overwrite its templates.
    let directories = args
        .offline
        .inputs
        .config_source
        .iter()
        .filter_map(|source| source.splitn(3, ':').nth(2))
        .chain(args.offline.inputs.directory.as_deref());
    let is_source = |out: PathBuf| {
        directories
            .filter_map(|place| std::fs::canonicalize(place).ok())
            .any(|source| out == source || out.starts_with(source.join("cluster")))
    };
    ensure!(
        !std::fs::canonicalize(&args.out).is_ok_and(is_source),
        "--out is the channel itself; give another directory"
    );
    for (name, bytes) in &outputs {
        let path = args.out.join(name);
        let write =
            || path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| std::fs::write(&path, bytes));
        write().with_context(|| format!("cannot write {}", path.display()))?;
    }
    survey.listing.warnings.iter().chain(&findings.warnings).for_each(|warning| tracing::warn!("{warning}"));
    findings.faults.iter().for_each(|fault| tracing::error!("{fault}"));
    match args.offline.output {
        Format::Json => output::print_json(
            &json!({"files": outputs.iter().map(|(name, _)| name).collect::<Vec<_>>(), "faults": findings.faults}),
        )?,
        Format::Text => {
            output::print(format_args!("wrote {} to {}", output::count(outputs.len(), "file"), args.out.display()))
        }
    }
    ensure!(
        findings.faults.is_empty(),
        "the channel has {} for cluster {}",
        output::count(findings.faults.len(), "fault"),
        entry.cluster.id
    );
    Ok(())
}

pub async fn validate(args: ValidateArgs) -> Result<()> {
    let (survey, facts) = args.offline.open().await?;
    let entries = survey.select(&args.cluster)?;
    let mut found: Vec<(&str, Option<&str>, String)> =
        survey.listing.warnings.iter().map(|warning| ("warning", None, warning.clone())).collect();
    found.extend(
        entries.is_empty().then(|| ("warning", None, "no cluster was selected, so no channel was checked".to_owned())),
    );
    let policy = match survey.wiring.policy(args.rollout_policy.as_deref())? {
        Some(source) => source.policy().await.map_err(|error| found.push(("error", None, error.message))).ok(),
        None => None,
    };
    for (at, stage) in policy.iter().flat_map(|policy| policy.stages.iter().enumerate()) {
        let is_used = survey
            .listing
            .entries
            .iter()
            .any(|entry| policy.as_ref().and_then(|policy| policy.stage_of(&entry.cluster)) == Some(at));
        found.extend((!is_used).then(|| {
            ("warning", None, format!("stage {} matches no cluster, and so blocks the stages after it", stage.name))
        }));
    }
    for entry in &entries {
        let id = Some(entry.cluster.id.as_str());
        let is_stray = policy.as_ref().is_some_and(|policy| policy.stage_of(&entry.cluster).is_none());
        found
            .extend(is_stray.then(|| {
                ("error", id, "no stage of the rollout policy matches it, so it is never updated".to_owned())
            }));
        let window = entry.cluster.item("maintenance_window").and_then(|item| calendar::windows(item).err());
        found.extend(window.map(|fault| ("error", id, fault)));
        match render_cluster(&survey, entry, &facts, false).await {
            Ok(Rendering { findings, .. }) => {
                found.extend(findings.warnings.into_iter().map(|warning| ("warning", id, warning)));
                found.extend(findings.faults.iter().map(|fault| ("error", id, fault.to_string())));
            }
            Err(error) => found.push(("error", id, format!("{error:#}"))),
        }
    }
    let faults = found.iter().filter(|(level, ..)| *level == "error").count();
    if args.offline.output == Format::Json {
        output::print_json(
            &found
                .iter()
                .map(|(level, cluster, message)| json!({"level": level, "cluster": cluster, "message": message}))
                .collect::<Vec<_>>(),
        )?;
    } else {
        for (level, cluster, message) in &found {
            output::print(format_args!(
                "{level}: {}{message}",
                cluster.map(|id| format!("cluster {id}: ")).unwrap_or_default()
            ));
        }
        output::print(format_args!("checked {}", output::count(entries.len(), "cluster")));
    }
    ensure!(faults == 0, "found {}", output::count(faults, "fault"));
    Ok(())
}
