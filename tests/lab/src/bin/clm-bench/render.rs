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
    let mut times = Vec::new();
    for _ in 0..RUNS {
        let (mut command, start) = (Command::new(&bench.clm), Instant::now());
        command.arg("validate").args(&bench.validate);
        run(command).await?;
        times.push(start.elapsed().as_secs_f64() * 1000.0);
    }
    println!("rendering and parsing one cluster\n  {:.0} ms, the median of {RUNS} runs", median(times.into_iter()));
    Ok(())
}
