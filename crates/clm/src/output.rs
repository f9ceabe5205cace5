//! Logs go to stderr, and reports to stdout.

use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::sync::LazyLock;

use indicatif::MultiProgress;
use tracing_subscriber::EnvFilter;

use crate::cli::{Cli, Command, Format};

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

/// Libraries stay quiet, since at their lower levels they log what they send.
pub fn start_logging(cli: &Cli) {
    let level = match cli.command {
        _ if cli.debug => "debug",
        Command::Demo(_) => "error",
        _ => "info",
    };
    let colours = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let logs = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(format!("off,clm={level}")))
        .with_target(false)
        .with_writer(|| Stderr);
    match cli.log_format {
        Format::Json => logs.json().flatten_event(true).with_span_list(false).init(),
        Format::Text => logs.with_ansi(colours).init(),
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
