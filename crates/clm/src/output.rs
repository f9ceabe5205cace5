//! Logs go to stderr, and reports to stdout.

use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use indicatif::{MultiProgress, ProgressDrawTarget};
use tracing_subscriber::EnvFilter;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(clap::Args)]
pub struct Logs {
    /// Log every step
    #[arg(long, global = true, help_heading = "Logs")]
    debug: bool,
    /// With json, each line on stderr is one object
    #[arg(long, global = true, help_heading = "Logs", env = "CLM_LOG_FORMAT", default_value = "text")]
    log_format: Format,
}

static LOGS_JSON: AtomicBool = AtomicBool::new(false);

/// The progress bars on a terminal. Log lines are written above them.
pub static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

struct Stderr;

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        // With the terminal gone, the work must still be wound up.
        let _ = BARS.suspend(|| std::io::stderr().write_all(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        std::io::stderr().flush()
    }
}

impl Logs {
    /// Libraries stay quiet, since at their lower levels they log what they send.
    pub fn start(&self, usual_level: &str) {
        let level = if self.debug { "debug" } else { usual_level };
        let colours = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        if !colours {
            console::set_colors_enabled(false);
            console::set_colors_enabled_stderr(false);
        }
        let logs = tracing_subscriber::fmt()
            .with_env_filter(EnvFilter::new(format!("off,clm={level}")))
            .with_target(false)
            .with_writer(|| Stderr);
        match self.log_format {
            Format::Json => {
                LOGS_JSON.store(true, Ordering::Relaxed);
                BARS.set_draw_target(ProgressDrawTarget::hidden());
                logs.json().flatten_event(true).with_span_list(false).init();
            }
            Format::Text => logs.with_ansi(colours && std::io::stderr().is_terminal()).init(),
        }
    }
}

pub(crate) fn report_failure(error: &anyhow::Error) {
    if LOGS_JSON.load(Ordering::Relaxed) {
        tracing::error!("{error:#}");
    } else {
        drop(writeln!(Stderr, "error: {error:#}"));
    }
}

/// A reader that has gone away, as `head` does, is no reason to stop.
pub fn print(line: impl Display) {
    let _ = BARS.suspend(|| writeln!(std::io::stdout(), "{line}"));
}

pub fn print_json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    print(serde_json::to_string_pretty(value)?);
    Ok(())
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Text from a registry, a channel or a cluster must not steer a terminal.
pub fn plain(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{fffd}")
}

/// Asks on the terminal. The thread is left behind if a signal comes first.
pub async fn agrees(question: String) -> anyhow::Result<bool> {
    eprint!("{question} Type yes: ");
    let (sender, answer) = tokio::sync::oneshot::channel();
    std::thread::spawn(|| sender.send(std::io::stdin().lines().next().transpose()));
    Ok(answer.await??.is_some_and(|line| line.trim() == "yes"))
}
