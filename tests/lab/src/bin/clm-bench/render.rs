//! Rendering and parsing a real channel.

use std::time::Instant;

use anyhow::Result;
use tokio::process::Command;

use crate::{Bench, median, run};

const RUNS: usize = 21;

/// It times the whole process, which also starts up, reads the files and hashes them.
pub async fn time(bench: &Bench) -> Result<()> {
    if bench.validate.is_empty() {
        println!("rendering is not timed: give the arguments of `clm validate` for one cluster, after --");
        return Ok(());
    }
    let builds = bench.builds();
    let mut times = vec![Vec::new(); builds.len()];
    for _ in 0..RUNS {
        for ((_, build), times) in builds.iter().zip(&mut times) {
            let mut command = Command::new(build);
            command.arg("validate").args(&bench.validate);
            let start = Instant::now();
            run(command).await?;
            times.push(start.elapsed().as_secs_f64() * 1000.0);
        }
    }
    println!("rendering and parsing one cluster, the median of {RUNS} runs");
    for ((name, _), times) in builds.iter().zip(times) {
        println!("  {name:<8}{:>5.0} ms", median(times.into_iter()));
    }
    Ok(())
}
