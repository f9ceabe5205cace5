//! Turns signals into cancellation.

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// The first signal cancels the token. A second one ends the process at once, which is safe at any moment.
pub fn on_signal() -> Result<CancellationToken> {
    let mut term = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut quit = signal(SignalKind::quit())?;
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
pub fn on_hangup(stop: CancellationToken) -> Result<()> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    if ignored.is_none_or(|signals| signals & 1 == 0) {
        let mut hangup = signal(SignalKind::hangup())?;
        tokio::spawn(async move { hangup.recv().await.inspect(|()| stop.cancel()) });
    }
    Ok(())
}
