//! One module for each command.

pub mod controller;
pub mod decommission;
pub mod demo;
pub mod drain;
pub mod facts;
pub mod offline;
pub mod provision;
pub mod remote;
pub mod schedule;

use anyhow::{Context, Result};
use clm_core::fleet::Command as Verb;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::cli::Command;

pub async fn run(command: Command) -> Result<()> {
    match command {
        Command::Controller(args) => controller::run(args).await,
        Command::Provision(args) => provision::run(args).await,
        Command::Decommission(args) => decommission::run(args).await,
        Command::Drain(args) => drain::run(args).await,
        Command::Schedule(args) => schedule::run(args).await,
        Command::Status(server) => remote::status(server).await,
        Command::Approve(args) => remote::order(Verb::Approve, args).await,
        Command::Halt(args) => remote::order(Verb::Halt, args).await,
        Command::Resume(args) => remote::order(Verb::Resume, args).await,
        Command::Rollback(args) => remote::order(Verb::Rollback, args).await,
        Command::Override(args) => remote::overrule(args).await,
        Command::Render(args) => offline::render(args).await,
        Command::Validate(args) => offline::validate(args).await,
        Command::Facts(args) => facts::run(args).await,
        Command::Demo(args) => demo::run(args).await,
    }
}

/// The first signal cancels the token. A second one ends the process at once, which is safe at any moment.
fn on_signal() -> Result<CancellationToken> {
    let (mut term, mut interrupt, mut quit) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, signal(SignalKind::quit())?);
    let token = CancellationToken::new();
    let stop = token.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! { _ = term.recv() => {} _ = interrupt.recv() => {} _ = quit.recv() => {} }
            if stop.is_cancelled() {
                std::process::exit(130);
            }
            tracing::info!("stopping; a second signal ends clm at once");
            stop.cancel();
        }
    });
    Ok(token)
}

/// A terminal that goes away interrupts a command, unless that was started with `nohup`.
fn on_hangup(stop: CancellationToken) -> Result<()> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    if ignored.is_none_or(|signals| signals & 1 == 0) {
        let mut hangup = signal(SignalKind::hangup())?;
        tokio::spawn(async move { hangup.recv().await.inspect(|()| stop.cancel()) });
    }
    Ok(())
}

/// `:9090` means every interface.
async fn listen(address: &str) -> Result<TcpListener> {
    let bound = match address.strip_prefix(':') {
        Some(port) => match TcpListener::bind(format!("[::]:{port}")).await {
            Err(_) => TcpListener::bind(format!("0.0.0.0:{port}")).await,
            both => both,
        },
        None => TcpListener::bind(address).await,
    };
    bound.with_context(|| format!("cannot listen on {address}"))
}
