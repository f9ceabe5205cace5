//! `clm doctor`.

use std::sync::Arc;

use anyhow::{Result, ensure};
use clm_core::registry::Entry;
use clm_engine::ports::Error;
use clm_engine::update::UpdateRequest;
use clm_engine::update::doctor::{Diagnosis, Examination, PATIENCE};
use clm_engine::{Clock, Task};
use console::style;
use futures::{StreamExt, stream};
use tokio_util::sync::CancellationToken;

use crate::flags::{ClusterFlag, FleetFlags, OutputFlag};
use crate::output;
use crate::output::Format;
use crate::survey::Survey;
use crate::wiring::Archive;

const CLUSTERS_AT_ONCE: usize = 8;

/// It takes all the controller's flags, so that one command line serves both.
#[derive(clap::Args)]
#[command(mut_args(crate::flags::hiding(&["Controller", "Updates", "Drains", "Forcing"])))]
pub struct Args {
    #[command(flatten)]
    clusters: ClusterFlag,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    fleet: FleetFlags,
}

/// If they cannot be judged, the checks that follow say why.
async fn examine_backends(survey: &Survey, request: &UpdateRequest, exam: &mut Examination) {
    let mut task = Task::new(Clock::System, CancellationToken::new(), Arc::new(()));
    task.is_quiet = true;
    let judging = tokio::time::timeout(PATIENCE, survey.wiring.provisioner.backend_faults(&task, request));
    let Ok(Ok(faults)) = judging.await else { return };
    for fault in faults {
        exam.note("record", Err(fault.to_string()), "correct it in the registry");
    }
}

async fn examine(survey: &Survey, entry: &Entry, has_sources: bool) -> Examination {
    let mut exam = Examination::of(&entry.cluster.id);
    let mut request = match survey.bare_request(entry) {
        Ok(request) => request,
        Err(fault) => {
            exam.note("record", Err(fault.to_string()), "correct it in the registry");
            return exam;
        }
    };
    if has_sources {
        let resolve = async {
            let revision =
                survey.request(entry).await.map_err(|error| Error::permanent(format!("{error:#}")))?.revision;
            Ok((revision.clone(), format!("it is at {revision:.12}")))
        };
        request.revision = exam
            .check("channel", "push that branch, or correct the record's channel", resolve)
            .await
            .unwrap_or_default();
    }
    // Without the channel's defaults, a pool could seem to lack an item.
    if !request.revision.is_empty() {
        examine_backends(survey, &request, &mut exam).await;
    }
    survey.wiring.provisioner.examine(&request, &mut exam).await;
    exam
}

fn show(exam: &Examination) {
    output::print(style(&exam.subject).bold());
    for Diagnosis { check, ok, detail, advice, .. } in &exam.findings {
        let mark = if *ok { style("ok  ").green() } else { style("FAIL").red() };
        output::print(format_args!("  {mark} {check}: {}", output::plain(detail)));
        advice.iter().for_each(|advice| output::print(format_args!("       fix: {advice}")));
    }
}

pub async fn run(args: Args) -> Result<()> {
    let wiring = args.fleet.inputs.wire(None, Archive::None)?;
    let mut own = Examination::of("clm");
    let mut findings = Vec::new();
    let mut report = |exam: Examination| {
        if args.output.format == Format::Text {
            show(&exam);
        }
        findings.extend(exam.findings);
    };
    // A first fetch can take minutes, and has the timeout of a child process.
    let fetched = wiring.provisioner.sources.refresh().await;
    let advice = "check --config-source, and that `git ls-remote` works there with the same key and known_hosts";
    own.note(
        "config sources",
        fetched.clone().map(|()| "they can be read".to_owned()).map_err(|error| error.message),
        advice,
    );
    if let Some(source) = wiring.policy(args.fleet.daemon.rollout_policy.as_deref())? {
        let read = async {
            source.policy().await.map(|policy| ((), format!("it has {}", output::count(policy.stages.len(), "stage"))))
        };
        own.check("policy", "correct it, as docs/rollouts.md describes", read).await;
    }
    if args.fleet.daemon.lease.is_some() || args.fleet.daemon.state_dir.is_some() {
        let read = async {
            let folder = args.fleet.inputs.state_dir(&args.fleet.daemon).map_err(Error::permanent)?;
            let opened = args.fleet.daemon.state(&folder, false, None).await;
            let (store, lease) = opened.map_err(|error| Error::permanent(format!("{error:#}")))?;
            if let Some(lease) = lease
                && let lacking @ [_, ..] = &lease.lacking_rights().await?[..]
            {
                return Err(Error::permanent(format!("it may not {}", lacking.join(", "))));
            }
            clm_engine::StateCell::open(store.clone()).await.map(|_| ((), format!("{} can be read", store.location())))
        };
        own.check("state", "check --state-dir, or --lease and the chart's Role for its Lease and ConfigMap", read)
            .await;
    }
    let list = async {
        let survey = wiring.list().await.map_err(|error| Error::permanent(format!("{error:#}")))?;
        let words = format!("it lists {}", output::count(survey.listing.entries.len(), "cluster"));
        Ok((survey, words))
    };
    let survey =
        own.check("registry", "check --registry; a REST registry also needs --token or its token file", list).await;
    report(own);
    if let Some(survey) = &survey {
        let exams =
            stream::iter(survey.select(&args.clusters.names)?).map(|entry| examine(survey, entry, fetched.is_ok()));
        exams.buffered(CLUSTERS_AT_ONCE).map(&mut report).collect::<()>().await;
    }
    if args.output.format == Format::Json {
        output::print_json(&findings)?;
    }
    let faults = findings.iter().filter(|finding| !finding.ok).count();
    ensure!(faults == 0, "{} failed", output::count(faults, "check"));
    Ok(())
}
