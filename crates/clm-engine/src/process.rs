//! Runs child processes: only so many at once, for only so long, and none outlives its caller.

use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use clm_core::time;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;
use tokio::sync::Semaphore;

use crate::ports::{Error, Result};

/// Enough for a whole channel from `git cat-file`.
const MOST_OUTPUT: u64 = 300 << 20;

#[derive(Debug, Clone)]
pub struct Processes {
    permits: Arc<Semaphore>,
    limit: usize,
    timeout: Duration,
    most_output: u64,
}

#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

/// Kills a child's whole process group, since git leaves the waiting to ssh and to its helpers.
struct Group {
    leader: Option<Pid>,
}

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(leader) = self.leader {
            // It fails only if they are gone already.
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

impl Processes {
    pub fn new(limit: usize, timeout: Duration) -> Self {
        Self { permits: Arc::new(Semaphore::new(limit)), limit, timeout, most_output: MOST_OUTPUT }
    }

    /// The same limit, with another timeout.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    /// The same limit, with so many bytes at the most on each of stdout and stderr.
    pub fn with_most_output(&self, most_output: u64) -> Self {
        Self { most_output, ..self.clone() }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn running(&self) -> usize {
        self.limit - self.permits.available_permits()
    }

    /// Dropping the future kills the process.
    pub async fn run(&self, command: &mut Command, input: &[u8]) -> Result<Finished> {
        let _permit = self.permits.acquire().await.map_err(Error::permanent)?;
        let name = command.as_std().get_program().to_string_lossy().into_owned();
        command
            .env_remove("CLM_TOKEN")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .kill_on_drop(true);
        let mut child = command.spawn().map_err(|error| Error::permanent(format!("cannot run {name}: {error}")))?;
        let mut group = Group { leader: child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) };
        let stdin = child.stdin.take();
        let stdout = child.stdout.take();
        let stderr = child.stderr.take();
        let feed = async {
            if let Some(mut stdin) = stdin {
                // A child may end without reading. Its status tells whether that is a fault.
                let _ = stdin.write_all(input).await;
            }
            Ok(())
        };
        let all = async {
            tokio::try_join!(feed, collect(stdout, self.most_output), collect(stderr, self.most_output), child.wait())
        };
        let late =
            |_| Error::transient(format!("{name} did not finish in {}, and was killed", time::show(self.timeout)));
        let ((), stdout, stderr, status) = tokio::time::timeout(self.timeout, all)
            .await
            .map_err(late)?
            .map_err(|error| Error::permanent(format!("{name}: {error}")))?;
        group.leader = None;
        Ok(Finished { status, stdout, stderr: String::from_utf8_lossy(&stderr).trim().to_owned() })
    }
}

async fn collect(pipe: Option<impl AsyncRead + Unpin>, most: u64) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe
        && pipe.take(most + 1).read_to_end(&mut bytes).await? as u64 > most
    {
        return Err(std::io::Error::other(format!("it wrote more than {} MiB", most >> 20)));
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        command
    }

    #[tokio::test]
    async fn no_more_run_at_once_than_the_limit() {
        let folder = tempfile::tempdir().unwrap();
        let processes = Processes::new(2, Duration::from_secs(60));
        let runs = (0..6).map(async |_| {
            processes.run(shell("touch $$; sleep 0.1; ls | wc -l; rm $$").current_dir(&folder), b"").await.unwrap()
        });
        for finished in futures::future::join_all(runs).await {
            assert!(["1", "2"].contains(&String::from_utf8(finished.stdout).unwrap().trim()));
        }
        assert_eq!(processes.running(), 0);
    }

    /// The grandchild holds a named pipe open, so the pipe's end is the grandchild's.
    #[tokio::test]
    async fn a_cancellation_and_a_timeout_each_kill_the_grandchildren_too() {
        for cancelled in [true, false] {
            let folder = tempfile::tempdir().unwrap();
            assert!(shell("mkfifo pipe").current_dir(&folder).status().await.unwrap().success());
            let processes = Processes::new(1, Duration::from_secs(if cancelled { 600 } else { 2 }));
            let mut command = shell("sleep 600 > pipe & wait");
            let mut run = Box::pin(processes.run(command.current_dir(&folder), b""));
            let mut pipe = tokio::select! {
                opened = tokio::fs::File::open(folder.path().join("pipe")) => opened.unwrap(),
                early = &mut run => panic!("it ended early: {early:?}"),
            };
            if cancelled {
                drop(run);
            } else {
                assert!(run.await.unwrap_err().message.contains("did not finish"));
            }
            let ended = tokio::time::timeout(Duration::from_secs(60), pipe.read(&mut [0])).await;
            assert_eq!((ended.unwrap().unwrap(), processes.running()), (0, 0));
        }
    }
}
