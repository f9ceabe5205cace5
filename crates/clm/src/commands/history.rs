//! `clm history`.

use anyhow::Result;
use clm_core::fleet::Order;
use jiff::Timestamp;
use serde_json::Value;

use super::remote::Server;
use super::status::{list, text};
use crate::output::{self, Format, plain};

#[derive(clap::Args)]
pub struct Args {
    /// A release or a commit, by at least 4 characters of its id [default: list the releases]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    revision: Option<String>,
    /// Show this cluster's updates; an id or an alias
    #[arg(long, value_name = "ID", conflicts_with = "revision")]
    cluster: Option<String>,
    /// How many releases to list
    #[arg(long, value_name = "N", default_value = "20")]
    limit: std::num::NonZeroUsize,
    #[command(flatten)]
    server: Server,
}

fn moment(value: &Value) -> String {
    value.as_str().and_then(|text| text.parse::<Timestamp>().ok()).map_or("-".to_owned(), |at| format!("{at:.0}"))
}

/// Short enough to read, and long enough to type into an order.
fn short(id: &Value) -> String {
    Some(text(id)).filter(|id| id.contains(';')).unwrap_or(format!("{:.12}", text(id)))
}

fn title(change: &Value) -> String {
    match text(&change["author"]).as_str() {
        "" => text(&change["subject"]),
        author => format!("{} ({author})", text(&change["subject"])),
    }
}

fn spread(release: &Value, counts: &Value) -> String {
    let failed = if counts["failed"] != 0 { format!(", failed on {}", counts["failed"]) } else { String::new() };
    let halted = if release["halt"].is_object() { ", halted" } else { "" };
    format!("on {} of {}{failed}{halted}", counts["having"], counts["total"])
}

fn releases(answer: &Value) -> Vec<String> {
    let line = |release: &Value| {
        let id = short(&release["id"]);
        let seen = moment(&release["seen_at"]);
        let spread = spread(release, &release["clusters"]);
        let tracks: Vec<String> = list(&release["tracks"]).iter().map(text).collect();
        format!("{id}  {seen}  {:<8}  {spread:<30}  {}", tracks.join(","), title(release))
    };
    list(&answer["revisions"]).iter().map(line).collect()
}

fn cluster_outcome(cluster: &Value) -> String {
    let has = match (cluster["has"].as_str(), cluster["got_at"].is_string()) {
        _ if cluster["is_updating"] == true => "is getting it".to_owned(),
        (Some("lacks"), true) => format!("got it at {}, and no longer has it", moment(&cluster["got_at"])),
        (Some("lacks"), false) => "does not have it".to_owned(),
        (_, true) => format!("has had it since {}", moment(&cluster["got_at"])),
        (_, false) => "has it".to_owned(),
    };
    if cluster["error"].is_string() {
        format!("{has}; {} at {}: {}", text(&cluster["outcome"]), moment(&cluster["at"]), text(&cluster["error"]))
    } else {
        has
    }
}

fn release(release: &Value) -> Result<Vec<String>> {
    let mut lines = vec![
        format!("{}  {}", text(&release["id"]), title(release)),
        format!("first seen at {}; {}", moment(&release["seen_at"]), spread(release, &release["counts"])),
    ];
    let orders: Vec<Order> = serde_json::from_value(release["orders"].clone())?;
    let commit = |commit: &Value| format!("{}  {}", short(&commit["id"]), title(commit));
    let cluster = |it: &Value| format!("{:<14} {:<10} {}", text(&it["id"]), text(&it["stage"]), cluster_outcome(it));
    let sections: [(&str, Vec<String>); 4] = [
        ("Commits", list(&release["commits"]).iter().map(commit).collect()),
        ("Registry edits", list(&release["edits"]).iter().map(text).collect()),
        ("Clusters", list(&release["clusters"]).iter().map(cluster).collect()),
        ("Orders", orders.iter().map(|order| plain(&format!("{:.0} {order}", order.at))).collect()),
    ];
    for (heading, entries) in sections.into_iter().filter(|(_, entries)| !entries.is_empty()) {
        lines.push(format!("\n{heading}:"));
        lines.extend(entries.into_iter().map(|entry| format!("  {entry}")));
    }
    Ok(lines)
}

fn updates(cluster: &Value) -> Vec<String> {
    let line = |update: &Value| {
        let mut line =
            format!("{}  {}  {}", moment(&update["at"]), short(&update["release"]), text(&update["outcome"]));
        if update["attempts"] != 1 {
            line += &format!(" {} times", update["attempts"]);
        }
        let mut reasons: Vec<String> =
            ["detail", "error"].iter().map(|key| &update[key]).filter(|it| it.is_string()).map(text).collect();
        reasons.dedup_by(|error, detail| detail.contains(error.as_str()));
        reasons.into_iter().fold(line, |line, reason| format!("{line}: {reason}"))
    };
    list(&cluster["history"]).iter().rev().map(line).collect()
}

pub async fn run(Args { revision, cluster, limit, server }: Args) -> Result<()> {
    let (answer, lines) = match (revision, cluster) {
        (Some(id), _) => {
            let answer = server.get(&["revisions", &id], &[]).await?;
            (answer.clone(), release(&answer)?)
        }
        (_, Some(id)) => server.get(&["clusters", &id], &[]).await.map(|it| (it["history"].clone(), updates(&it)))?,
        _ => server
            .get(&["revisions"], &[("limit", limit.get())])
            .await
            .map(|it| (it["revisions"].clone(), releases(&it)))?,
    };
    match server.output.format {
        Format::Json => return output::print_json(&answer),
        Format::Text if lines.is_empty() => output::print("The history is empty."),
        Format::Text => lines.iter().for_each(output::print),
    }
    Ok(())
}
