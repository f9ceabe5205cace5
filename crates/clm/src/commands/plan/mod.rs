//! `clm plan`.

mod edits;
pub(super) mod markdown;
mod outline;

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use clm_core::cluster::{ClusterId, Lifecycle};
use clm_core::registry::Entry;
use clm_engine::update::plan::{Depth, Plan};
use clm_engine::{Clock, Task};
use clm_sources::{GitFile, GitRegistry};
use futures::{StreamExt, stream};
use serde::Serialize;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use self::edits::Edits;
use crate::flags::FleetFlags;
use crate::survey::Survey;
use crate::wiring::Archive;
use crate::{output, progress};

const CLUSTERS_AT_ONCE: usize = 4;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum Format {
    Text,
    Json,
    Markdown,
}

#[derive(clap::Args)]
#[command(mut_args(crate::flags::hiding(&["Controller", "Drains", "Forcing"])))]
pub struct Args {
    /// A cluster's id or alias; repeatable [default: all]
    #[arg(long, value_name = "ID")]
    pub(super) cluster: Vec<String>,
    /// Plan this branch or commit in place of each cluster's channel; with several sources, SOURCE=BRANCH; repeatable
    #[arg(long, value_name = "BRANCH")]
    branch: Vec<String>,
    /// Only the clusters on this channel: the one that the branch is to be merged into
    #[arg(long, value_name = "CHANNEL")]
    base: Option<String>,
    /// For a change set, put a template of over 51,200 bytes in the bucket, where it stays
    #[arg(long)]
    upload_templates: bool,
    #[arg(long, default_value = "text")]
    pub(super) output: Format,
    #[command(flatten)]
    fleet: FleetFlags,
}

/// From best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    NoChanges,
    Changes,
    Error,
}

#[derive(Serialize)]
struct Planned {
    id: ClusterId,
    revision: String,
    outcome: Outcome,
    /// The fields of its record that the branch changes.
    registry_edits: Vec<String>,
    #[serde(flatten)]
    plan: Plan,
}

impl Planned {
    fn unlisted(id: &ClusterId) -> Self {
        let notes = vec!["the registry no longer lists it, so it is left as it is and gets no more updates".to_owned()];
        let plan = Plan { notes, ..Plan::default() };
        let registry_edits = vec!["the whole record".to_owned()];
        Self { id: id.clone(), revision: String::new(), outcome: Outcome::Changes, registry_edits, plan }
    }
}

impl Args {
    /// Each source's name, with the branch that is to be planned in it.
    pub(super) fn branches(&self) -> Result<Vec<(String, String)>> {
        let sources = self.fleet.inputs.source_flags()?;
        let branch = |text: &String| {
            let named = if sources.len() > 1 { text.split_once('=') } else { None };
            ensure!(named.is_some() || sources.len() == 1, "with several config sources, write --branch SOURCE={text}");
            let source = sources.iter().find(|source| named.is_none_or(|(name, _)| source.name == name));
            let source = source
                .filter(|source| source.is_git)
                .ok_or(anyhow!("--branch {text} needs a git source; a directory is planned as it is"))?;
            Ok((source.name.clone(), named.map_or(text.as_str(), |(_, branch)| branch).to_owned()))
        };
        self.branch.iter().map(branch).collect()
    }

    pub(super) fn is_on_base(&self, entry: &Entry) -> bool {
        self.base.as_ref().is_none_or(|base| entry.cluster.channel == *base)
    }

    /// A registry and a policy in the repository are read from the branch too.
    pub(super) async fn survey(&self) -> Result<(Survey, Edits)> {
        let FleetFlags { inputs, updates, daemon } = &self.fleet;
        let mut wiring = inputs.wire(Some(updates), Archive::None)?;
        let mut edits = Edits::default();
        let is_repository = |source: &String| wiring.repository.as_ref().is_some_and(|(name, _)| name == source);
        let Some((_, branch)) = self.branches()?.into_iter().rfind(|(source, _)| is_repository(source)) else {
            return Ok((wiring.survey().await?, edits));
        };
        let is_merged_into = |file: &GitFile| self.base.as_ref().is_none_or(|base| *base == file.branch);
        let registry = wiring.git_file(&inputs.registry)?.filter(is_merged_into);
        if let Some(file) = registry.clone() {
            wiring.registry = Arc::new(GitRegistry::new(GitFile { branch: branch.clone(), ..file }));
        }
        let survey = wiring.survey().await?;
        if let Some(file) = registry {
            edits.compare_registry(file, &survey.listing).await?;
        }
        let policy = daemon.rollout_policy.as_ref().map(|flag| survey.wiring.git_file(&flag.to_string_lossy()));
        if let Some(file) = policy.transpose()?.flatten().filter(is_merged_into) {
            edits.compare_policy(file, &branch).await?;
        }
        Ok((survey, edits))
    }

    async fn plan(
        &self,
        survey: &Survey,
        entry: &Entry,
        registry_edits: Vec<String>,
        stop: &CancellationToken,
    ) -> Planned {
        let provisioner = &survey.wiring.provisioner;
        let cluster = &entry.cluster;
        let mut revision = String::new();
        let mut task = Task::new(Clock::System, stop.clone(), Arc::new(()));
        task.is_quiet = true;
        let is_leaving =
            matches!(cluster.lifecycle(), Some(Lifecycle::DecommissionRequested | Lifecycle::Decommissioned));
        let work = async {
            let request = if is_leaving && !cluster.needs_channel_to_leave() {
                survey.bare_request(entry)?
            } else if !self.is_on_base(entry) {
                survey.request(entry).await?
            } else {
                survey.request_on(entry, &self.branches().unwrap_or_default()).await?
            };
            revision.clone_from(&request.revision);
            anyhow::Ok(if is_leaving {
                Plan { deletions: provisioner.inventory(&task, &request).await?, ..Plan::default() }
            } else {
                let depth = if self.upload_templates { Depth::Uploads } else { Depth::ChangeSets };
                provisioner.plan(&task, &request, depth).await?
            })
        };
        let result = progress::showing(
            &task,
            cluster.id.as_str(),
            work.instrument(tracing::info_span!("plan", cluster = %cluster.id)),
        )
        .await;
        let mut plan = result.unwrap_or_else(|error| Plan { refusals: vec![format!("{error:#}")], ..Plan::default() });
        if cluster.is_blocked() {
            plan.notes.push("it has cluster_update_block, so the controller leaves it alone".to_owned());
        }
        let outcome = match () {
            () if !plan.refusals.is_empty() => Outcome::Error,
            () if plan.is_empty() && registry_edits.is_empty() => Outcome::NoChanges,
            () => Outcome::Changes,
        };
        Planned { id: cluster.id.clone(), revision, outcome, registry_edits, plan }
    }
}

pub async fn run(args: Args) -> Result<ExitCode> {
    args.branches()?;
    let stop = super::on_signal()?;
    let (survey, edits) = stop.run_until_cancelled(args.survey()).await.ok_or(anyhow!("interrupted"))??;
    survey.listing.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let mut entries = survey.select(&args.cluster)?;
    entries.retain(|entry| args.is_on_base(entry) || !edits.of(&entry.cluster.id).is_empty());
    let removed: Vec<Planned> =
        if args.cluster.is_empty() { edits.removed.iter().map(Planned::unlisted).collect() } else { Vec::new() };
    ensure!(!entries.is_empty() || !removed.is_empty(), "no cluster is selected, so nothing was planned");
    entries.sort_by_key(|entry| (entry.cluster.is_production(), entry.cluster.name()));
    let plans = stream::iter(entries).map(|entry| args.plan(&survey, entry, edits.of(&entry.cluster.id), &stop));
    let plans = plans.buffered(CLUSTERS_AT_ONCE).chain(stream::iter(removed)).inspect(|planned| {
        if args.output == Format::Text {
            output::print(outline::coloured(planned));
        }
    });
    let plans: Vec<Planned> = plans.collect().await;
    match args.output {
        Format::Text if edits.policy.is_empty() => output::print(outline::total(&plans)),
        Format::Text => {
            let diff = output::plain(&edits.policy);
            output::print(format_args!("The rollout policy changes:\n{diff}\n{}", outline::total(&plans)));
        }
        Format::Json => output::print_json(&plans)?,
        Format::Markdown => output::print(markdown::comment(&plans, &edits.policy)),
    }
    Ok(match plans.iter().map(|planned| planned.outcome).max() {
        Some(Outcome::Error) => ExitCode::FAILURE,
        Some(Outcome::Changes) => ExitCode::from(2),
        _ if !edits.policy.is_empty() => ExitCode::from(2),
        _ => ExitCode::SUCCESS,
    })
}
