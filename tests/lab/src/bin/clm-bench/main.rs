//! Times `clm` beside kubectl, in the lab. `docs/benchmarks.md` has the method and the figures.

mod apply;
mod charts;
mod drain;
mod fleet;
mod oversized;
mod refusals;
mod render;
mod requests;
mod roll;
mod rollout;
mod simulated;

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use clm_lab::{ControlPlane, programs};
use tokio::process::Command;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Case {
    Free,
    Budget,
    Slow,
    Surge,
    Requests,
    Pool,
    Scale,
    Apply,
    Charts,
    Render,
    Schedule,
    Idle,
    Rollout,
    Crowd,
    Month,
    Refusals,
}

#[derive(Parser)]
struct Bench {
    /// A release build of clm
    #[arg(value_parser = |path: &str| std::fs::canonicalize(path))]
    clm: PathBuf,
    /// [default: all]
    cases: Vec<Case>,
    /// Another build of clm, as the peer in the cases free, budget, slow, pool, scale, apply, render, schedule and idle
    #[arg(long, value_name = "CLM", value_parser = |path: &str| std::fs::canonicalize(path))]
    against: Option<PathBuf>,
    #[arg(long, default_value_t = 3)]
    runs: usize,
    /// For the case `rollout`: the size of the larger fleet
    #[arg(long, default_value_t = 2000)]
    clusters: usize,
    /// For the cases `refusals` and `rollout`: only the parts that have this in their name
    #[arg(long, default_value = "")]
    only: String,
    /// For the case `render`: the arguments of `clm validate` for one cluster
    #[arg(last = true)]
    validate: Vec<String>,
}

impl Bench {
    fn sides(&self) -> [&'static str; 2] {
        ["clm", if self.against.is_some() { "other" } else { "kubectl" }]
    }

    /// For a case that has no peer but another build. Each comes with its side's name.
    fn builds(&self) -> Vec<(&'static str, &Path)> {
        self.sides().into_iter().zip([&self.clm].into_iter().chain(&self.against).map(PathBuf::as_path)).collect()
    }
}

#[derive(Debug, Clone, Copy, Default)]
struct Sample {
    seconds: f64,
    requests: f64,
    refused: f64,
}

/// Times some work, and counts the requests that `user` made meanwhile.
async fn measure(plane: &ControlPlane, user: &str, work: impl Future<Output = Result<()>>) -> Result<Sample> {
    let (before, start) = (plane.requests(user)?.len(), Instant::now());
    work.await?;
    let (seconds, requests) = (start.elapsed().as_secs_f64(), plane.requests(user)?.split_off(before));
    Ok(Sample {
        seconds,
        requests: requests.len() as f64,
        refused: requests.iter().filter(|(.., status)| *status == 429).count() as f64,
    })
}

async fn run(mut command: Command) -> Result<()> {
    programs::run(&mut command, "").await.map(drop)
}

/// Of a process that still runs, in MiB.
fn peak_memory(process: impl std::fmt::Display) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let kib =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim_end_matches("kB").trim().parse::<f64>().ok());
    kib.map(|kib| kib / 1024.0)
}

/// Those of a process itself, and those of the children that it has waited for.
fn cpu_seconds(process: impl std::fmt::Display) -> Result<(f64, f64)> {
    let stat = std::fs::read_to_string(format!("/proc/{process}/stat"))?;
    let fields = || stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    let seconds = |at| fields().skip(at).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>().map(|it| it / 100.0);
    Ok((seconds(11)?, seconds(13)?))
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}

/// Prints the medians of pairs of runs, in the order of `names`.
fn report(names: [&str; 2], case: &str, floor: Option<f64>, pairs: &[[Sample; 2]]) {
    let [ours, peer] = [0, 1].map(|side| {
        let of = |field: fn(&Sample) -> f64| median(pairs.iter().map(|pair| field(&pair[side])));
        Sample { seconds: of(|it| it.seconds), requests: of(|it| it.requests), refused: of(|it| it.refused) }
    });
    println!("{case}");
    for (side, (name, Sample { seconds, requests, refused })) in names.into_iter().zip([ours, peer]).enumerate() {
        let each: Vec<String> = pairs.iter().map(|pair| format!("{:.2}", pair[side].seconds)).collect();
        println!(
            "  {name:<8}{seconds:>8.2} s {requests:>5} requests {refused:>4} refused   (runs: {})",
            each.join(", ")
        );
    }
    let floor =
        floor.map(|floor| format!("; {:.3}x the floor of {floor:.1} s", ours.seconds / floor)).unwrap_or_default();
    println!(
        "  {:.2}x faster, with {:.2}x the requests{floor}",
        peer.seconds / ours.seconds,
        ours.requests / peer.requests
    );
}

#[tokio::main]
async fn main() -> Result<()> {
    let bench = Bench::parse();
    for case in Case::value_variants().iter().filter(|case| bench.cases.is_empty() || bench.cases.contains(case)) {
        match case {
            Case::Free => drain::compare(&bench, 110, 1.0, false).await?,
            Case::Budget => drain::compare(&bench, 20, 1.0, true).await?,
            Case::Slow => drain::compare(&bench, 20, 5.0, true).await?,
            Case::Surge => drain::compare_surge(&bench).await?,
            Case::Requests => requests::compare(&bench).await?,
            Case::Pool => roll::compare(&bench).await?,
            Case::Scale => drain::scale(&bench).await?,
            Case::Apply => apply::compare(&bench).await?,
            Case::Charts => charts::compare(&bench).await?,
            Case::Render => render::time(&bench).await?,
            Case::Schedule => fleet::schedule(&bench).await?,
            Case::Idle => {
                for (name, build) in bench.builds() {
                    fleet::idle(&bench, name, build).await?;
                }
            }
            Case::Rollout => rollout::compare(&bench).await?,
            Case::Crowd => simulated::crowd().await?,
            Case::Month => tokio::task::spawn_blocking(simulated::month).await??,
            Case::Refusals => refusals::measure_all(&bench).await?,
        }
    }
    Ok(())
}
