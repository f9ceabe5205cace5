//! `clm` keeps a fleet of Kubernetes clusters up to date.
// The compiler nests a query for each level of an update's futures.
#![recursion_limit = "256"]

mod cli;
mod commands;
mod flags;
mod go_clm;
mod offline;
mod progress;
mod survey;
mod wiring;
mod without_controller;

use std::process::ExitCode;

use clm::output;

fn main() -> ExitCode {
    let cli = cli::Cli::read(std::env::args_os().collect());
    cli.logs.start(if matches!(cli.command, cli::Command::Demo(_)) { "error" } else { "info" });
    clm::run(cli::run(cli.command))
}
