//! Shows how far long work has come: with bars on a terminal, and otherwise with a line now and then.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use clm_engine::Task;
use clm_engine::status::{Progress, label};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::time::Instant;

use crate::output::{BARS, plain};

/// Without a terminal, one thing's progress is logged no more often than this.
const LINE_PAUSE: Duration = Duration::from_secs(5);

struct Row {
    name: String,
    /// How many are done, and how many there are.
    share: Option<(u64, u64)>,
    message: String,
    /// What a log has in its place, if the work does not log that by itself.
    line: Option<String>,
}

fn rows(title: &str, progress: &Progress) -> Vec<Row> {
    let wait = progress.waiting.as_ref().map(|wait| format!(": {}", wait.detail)).unwrap_or_default();
    let message = label(progress.phase).replace('_', " ") + &wait;
    let whole = (!title.is_empty()).then(|| Row { name: title.to_owned(), share: None, message, line: None });
    let pools = progress.pools.iter().filter(|(_, it)| it.old + it.draining + it.booting > 0).map(|(name, it)| {
        let message =
            format!("{} old, {} draining, {} booting and {} new nodes", it.old, it.draining, it.booting, it.new);
        let share = Some((it.new.into(), (it.new + it.booting.max(it.old + it.draining)).into()));
        Row { name: format!("  pool {name}"), share, line: Some(format!("node pool {name} has {message}")), message }
    });
    let drains = progress.drains.iter().map(|report| Row {
        name: format!("  {}", report.node),
        share: Some((report.pods_gone as u64, (report.pods_gone + report.pods_left) as u64)),
        message: report
            .blockers
            .first()
            .map(|blocker| format!("{}: {}", blocker.pod, blocker.explanation()))
            .unwrap_or_default(),
        line: Some(report.to_string()),
    });
    whole.into_iter().chain(pools).chain(drains).collect()
}

fn bar(row: &Row) -> ProgressBar {
    let template = if row.share.is_some() {
        "{prefix} [{bar:12}] {pos}/{len} {msg}"
    } else {
        "{spinner} {prefix} {elapsed} {wide_msg}"
    };
    let style =
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
    BARS.add(
        ProgressBar::no_length().with_style(style).with_prefix(plain(&row.name)).with_finish(ProgressFinish::AndClear),
    )
}

async fn show(task: &Task, title: &str) -> Infallible {
    let mut bars = BTreeMap::new();
    let mut lines = BTreeMap::<String, (String, Instant)>::new();
    loop {
        tokio::time::sleep(Duration::from_millis(200)).await;
        let rows = rows(title, &task.progress.get());
        bars.retain(|name, _| rows.iter().any(|row| row.name == *name));
        for row in rows {
            if !BARS.is_hidden() {
                let bar = bars.entry(row.name.clone()).or_insert_with(|| bar(&row));
                let (done, all) = row.share.unwrap_or_default();
                bar.set_length(all);
                bar.set_position(done);
                bar.set_message(plain(&row.message).replace('\n', " "));
                bar.tick();
            } else if let Some(line) = row.line
                && lines.get(&row.name).is_none_or(|(last, at)| *last != line && at.elapsed() >= LINE_PAUSE)
            {
                tracing::info!("{line}");
                lines.insert(row.name, (line, Instant::now()));
            }
        }
    }
}

/// With an empty title, there is no line for the work as a whole.
pub async fn showing<T>(task: &Task, title: &str, work: impl Future<Output = T>) -> T {
    tokio::select! {
        outcome = work => outcome,
        never = show(task, title) => match never {},
    }
}
