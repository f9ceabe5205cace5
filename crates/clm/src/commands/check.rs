//! `clm check`.

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use clm_core::cluster::{ClusterId, Lifecycle};
use clm_core::finding::{Check, Finding, Level};
use clm_core::kube_version::KubeVersion;
use clm_core::registry::Entry;
use clm_engine::{CheckReport, Clock, Task};
use console::style;
use futures::{StreamExt, stream};
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use super::plan::markdown::{LONGEST_COMMENT, escaped};
use super::plan::{self, Format};
use crate::output;
use crate::survey::Survey;

const CLUSTERS_AT_ONCE: usize = 4;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The version of Kubernetes to check for [default: the item kubernetes_version, or the next minor version]
    #[arg(long, value_name = "VERSION")]
    to: Option<KubeVersion>,
    #[command(flatten)]
    plan: plan::Args,
}

#[derive(Serialize)]
struct Checked {
    id: ClusterId,
    /// The most serious level among the findings that are not waived.
    worst: Option<Level>,
    #[serde(flatten)]
    report: CheckReport,
}

fn word(finding: &Finding) -> &'static str {
    match finding.level {
        _ if finding.waived => "waived",
        Level::Blocks => "BLOCKS",
        Level::Unknown => "UNKNOWN",
        Level::Warns => "warns",
    }
}

impl Checked {
    fn headline(&self) -> String {
        let verdict = match self.worst {
            Some(Level::Blocks) => "blocked",
            Some(Level::Unknown) => "could not look at everything",
            Some(Level::Warns) => "nothing blocks, but there are warnings",
            None => "nothing blocks",
        };
        match &self.report {
            CheckReport { from, .. } if from.is_empty() => format!("{}: {verdict}", self.id),
            CheckReport { from, to, .. } => format!("{}, from {from} to {to}: {verdict}", self.id),
        }
    }

    fn print(&self) {
        output::print(style(output::plain(&self.headline())).bold());
        for finding in &self.report.findings {
            let mark = style(format!("{:<7}", word(finding)));
            let mark = if finding.waived || finding.level == Level::Warns { mark.yellow() } else { mark.red() };
            output::print(format_args!("  {mark} {}: {}", finding.check, output::plain(&finding.to_string())));
            output::print(format_args!("          fix: {}", output::plain(&finding.remedy)));
        }
    }

    fn markdown(&self) -> Vec<String> {
        let mut lines = vec![format!("\n**{}**\n", escaped(&self.headline()))];
        if !self.report.findings.is_empty() {
            lines.push("| | Check | Finding | Remedy |\n|---|---|---|---|".to_owned());
        }
        for finding in &self.report.findings {
            let text = code(&finding.to_string());
            let remedy = code(&finding.remedy);
            lines.push(format!("| {} | {} | {text} | {remedy} |", word(finding), finding.check));
        }
        lines
    }
}

/// Text for a cell of a table. As code, it cannot act as markup or mention anyone.
fn code(text: &str) -> String {
    format!("`{}`", output::plain(text).replace('`', "'").replace('|', "\\|").replace('\n', " "))
}

fn total(all: &[Checked]) -> String {
    let count = |level| all.iter().filter(|checked| checked.worst == Some(level)).count();
    let blocked = count(Level::Blocks);
    let unknown = count(Level::Unknown);
    let clusters = output::count(all.len(), "cluster");
    let passed = all.len() - blocked - unknown;
    format!("{clusters}: {blocked} blocked, {unknown} not fully checked, {passed} with nothing that blocks.")
}

/// The worst come first, since a comment's length is limited.
fn comment(all: &[Checked]) -> String {
    let mut sorted: Vec<&Checked> = all.iter().collect();
    sorted.sort_by_key(|checked| std::cmp::Reverse(checked.worst));
    let mut text = format!("### clm check\n\n{}\n", total(all));
    for line in sorted.iter().flat_map(|checked| checked.markdown()) {
        if text.len() + line.len() > LONGEST_COMMENT {
            return text + "\nThe rest is cut. Run `clm check` for all of it.\n";
        }
        text += &(line + "\n");
    }
    text
}

async fn check(args: &Args, survey: &Survey, entry: &Entry, stop: &CancellationToken) -> Checked {
    let mut task = Task::new(Clock::System, stop.clone(), Arc::new(()));
    task.is_quiet = true;
    let work = async {
        let request = survey.request_on(entry, &args.plan.branches()?).await?;
        anyhow::Ok(survey.wiring.provisioner.check(&task, &request, args.to).await?)
    };
    let report = work.await.unwrap_or_else(|error| {
        let finding = Check::ACCESS.could_not_look("the cluster", format_args!("{error:#}"), "run `clm doctor`");
        CheckReport { findings: vec![finding], ..CheckReport::default() }
    });
    let worst = report.findings.iter().filter(|finding| !finding.waived).map(|finding| finding.level).max();
    Checked { id: entry.cluster.id.clone(), worst, report }
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let stop = super::on_signal()?;
    let format = args.plan.output;
    let (survey, _) = stop.run_until_cancelled(args.plan.survey()).await.ok_or(anyhow!("interrupted"))??;
    survey.listing.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let mut entries = survey.select(&args.plan.cluster)?;
    entries.retain(|entry| {
        args.plan.is_on_base(entry) && entry.cluster.lifecycle() != Some(Lifecycle::DecommissionRequested)
    });
    ensure!(!entries.is_empty(), "no cluster is selected, so nothing was checked");
    entries.sort_by_key(|entry| (entry.cluster.is_production(), entry.cluster.name()));
    let checks = stream::iter(entries).map(|entry| check(&args, &survey, entry, &stop)).buffered(CLUSTERS_AT_ONCE);
    let shown = checks.inspect(|checked| {
        if format == Format::Text {
            checked.print();
        }
    });
    let all: Vec<Checked> = shown.collect().await;
    match format {
        Format::Text => output::print(format_args!("\n{}", total(&all))),
        Format::Json => output::print_json(&all)?,
        Format::Markdown => output::print(comment(&all)),
    }
    Ok(match all.iter().filter_map(|checked| checked.worst).max() {
        Some(Level::Blocks) => ExitCode::from(2),
        Some(Level::Unknown) => ExitCode::FAILURE,
        _ => ExitCode::SUCCESS,
    })
}
