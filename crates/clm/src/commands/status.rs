//! `clm status`.

use std::time::Duration;

use anyhow::Result;
use clm_core::fleet::Orders;
use console::{Term, style};
use serde_json::Value;

use super::remote::Server;
use crate::output::{self, Format, plain};

const ORDERS_SHOWN: usize = 5;
const PAUSE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// Go on showing it: in place on a terminal, and otherwise each line that is new
    #[arg(long, short = 'w')]
    watch: bool,
    #[command(flatten)]
    server: Server,
}

async fn fetch(server: &Server) -> Result<Value> {
    let (mut status, clusters) = tokio::try_join!(server.get(&["status"], &[]), server.get(&["clusters"], &[]))?;
    anyhow::ensure!(status.is_object(), "--server does not answer as a controller does");
    status["clusters"] = clusters;
    Ok(status)
}

pub(super) fn text(value: &Value) -> String {
    plain(value.as_str().unwrap_or("-")).replace('\n', " ")
}

pub(super) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Breaks a line between words, and indents what follows. The end of a line names the pod that blocks.
fn wrap(line: &str, columns: usize) -> Vec<String> {
    let mut rows = vec![String::new()];
    for word in line.split_inclusive(' ') {
        let last = rows.len() - 1;
        let is_full =
            console::measure_text_width(&rows[last]) + console::measure_text_width(word.trim_end()) >= columns;
        if is_full && !rows[last].trim().is_empty() {
            rows.push(format!("    {word}"));
        } else {
            rows[last].push_str(word);
        }
    }
    rows.iter().map(|row| row.trim_end().to_owned()).collect()
}

/// With `urgent_first`, what a screen cuts off is what is up to date.
fn lines(status: &Value, urgent_first: bool) -> Result<Vec<String>> {
    let standby = if status["ready"] == true {
        "This replica is a standby. The one that holds the Lease knows the fleet."
    } else {
        "This replica is not ready, and knows of no leader."
    };
    let mut lines = Vec::new();
    if status["standby"] == true {
        lines.push(standby.to_owned());
    }
    let problems = status["problems"].as_object().into_iter().flatten();
    lines.extend(problems.map(|(_, problem)| style(format!("problem: {}", text(problem))).red().to_string()));
    for report in list(&status["stages"]) {
        let [stage, track, target, proven] = ["stage", "track", "target", "proven"].map(|key| text(&report[key]));
        lines.push(format!("stage {stage} on {track}: target {target:.12}, proven {proven:.12}"));
        let mut waits = ["proving", "admitting"].map(|key| &report[key]["detail"]).to_vec();
        waits.dedup();
        lines.extend(waits.into_iter().filter(|detail| detail.is_string()).map(|detail| format!("  {}", text(detail))));
    }
    lines.push(String::new());
    let mut clusters: Vec<&Value> = list(&status["clusters"]).iter().collect();
    if urgent_first {
        clusters.sort_by_key(|cluster| {
            ["waiting", "updating", "failed"]
                .iter()
                .position(|state| cluster["state"] == *state)
                .map(std::cmp::Reverse)
                .ok_or(())
        });
    }
    lines.extend(clusters.into_iter().map(|cluster| {
        let line = style(text(&cluster["summary"]));
        match cluster["state"].as_str() {
            Some("failed") => line.red(),
            Some("updating") => line.cyan(),
            Some("waiting") => line.yellow(),
            _ => line,
        }
        .to_string()
    }));
    let orders = Orders(serde_json::from_value(status["orders"].clone())?);
    let recent = orders.0.len().saturating_sub(ORDERS_SHOWN);
    let shown = orders.0.iter().enumerate().filter(|(at, order)| *at >= recent || orders.is_unfixed_halt(order));
    lines.extend(shown.map(|(_, order)| plain(&format!("{:.0} {order}", order.at))));
    Ok(lines)
}

fn redraw(screen: &Term, lines: &[String]) -> Result<()> {
    let (rows, columns) = screen.size();
    let room = usize::from(rows).saturating_sub(2);
    let lines: Vec<String> = lines.iter().flat_map(|line| wrap(line, columns.into())).collect();
    screen.move_cursor_to(0, 0)?;
    screen.clear_to_end_of_screen()?;
    for line in lines.iter().take(room) {
        screen.write_line(&console::truncate_str(line, columns.into(), "…"))?;
    }
    // A colour may have begun in a row whose rest was cut off.
    screen.write_str("\x1b[m")?;
    if lines.len() > room {
        screen.write_line(&format!("… and {} more lines", lines.len() - room))?;
    }
    Ok(screen.flush()?)
}

/// A controller that stops answering is a line like any other, since it may only be starting again.
async fn watch(server: &Server) -> Result<()> {
    let screen = Term::buffered_stdout();
    let mut before = Vec::new();
    let mut status = Ok(fetch(server).await?);
    let is_live = screen.is_term() && server.output.format == Format::Text;
    loop {
        let now = match (status, server.output.format) {
            (Ok(mut status), Format::Json) => {
                // They differ at every look.
                status
                    .as_object_mut()
                    .into_iter()
                    .for_each(|all| all.retain(|key, _| key != "now" && key != "last_polls"));
                vec![status.to_string()]
            }
            (Ok(status), Format::Text) => lines(&status, is_live)?,
            (Err(error), Format::Json) => vec![serde_json::json!({"error": format!("{error:#}")}).to_string()],
            (Err(error), Format::Text) => vec![format!("problem: {error:#}")],
        };
        if is_live {
            redraw(&screen, &now)?;
        } else {
            let known: std::collections::BTreeSet<&String> = before.iter().collect();
            // It ends when its reader has gone.
            if now
                .iter()
                .filter(|line| !known.contains(line))
                .try_for_each(|line| screen.write_line(line))
                .and(screen.flush())
                .is_err()
            {
                return Ok(());
            }
        }
        before = now;
        tokio::time::sleep(PAUSE).await;
        status = fetch(server).await;
    }
}

pub async fn run(Args { watch: keeps_on, server }: Args) -> Result<()> {
    match server.output.format {
        _ if keeps_on => watch(&server).await,
        Format::Json => output::print_json(&fetch(&server).await?),
        Format::Text => lines(&fetch(&server).await?, false).map(|lines| lines.iter().for_each(output::print)),
    }
}

#[test]
fn a_narrow_screen_loses_no_word() {
    assert_eq!(wrap("prod  updating (pod db-0 is held)", 16), ["prod  updating", "    (pod db-0", "    is held)"]);
}
