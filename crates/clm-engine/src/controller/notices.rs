//! Tells people of orders, approvals, finished rollouts and long blocks.

use std::sync::Arc;

use clm_core::fleet::{Notice, Order, Verb};
use clm_core::history::Commit;
use clm_core::{list_briefly, time};
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::{Controller, Parts};
use crate::Task;

/// The history may not have the release yet.
async fn describe(parts: &Parts, notice: &Notice) -> Commit {
    match parts.records.state_cell.releases().get(&notice.revision) {
        Some(release) => Commit::new(&release.id, &release.author, &release.subject),
        None if notice.revision != notice.commit => Commit::new(&notice.revision, "", "Registry edit"),
        None => parts
            .provisioner
            .sources
            .log(&notice.commit, None, 1)
            .await
            .into_iter()
            .flatten()
            .next()
            .unwrap_or_default(),
    }
}

impl Controller {
    /// Gives it back as it was told.
    pub(super) fn tell_of(&mut self, mut order: Order) -> Order {
        order.held_by = self.holds_of(&order);
        let event = match &order.verb {
            Verb::Halt => "halt",
            Verb::Rollback { to } => {
                order.puts_back = self.name_edits([order.revision.edited, to.edited], order.stage.as_deref());
                "rollback"
            }
            Verb::Override { .. } => "override",
            Verb::Approve | Verb::Resume | Verb::Fix { .. } => {
                tracing::info!("{order}");
                return order;
            }
        };
        self.tell(Notice::new(event, &order.revision, order.stage.clone(), order.to_string()));
        order
    }

    /// Once for each update that has been blocked for `--stuck-after`. Gives the time at which the next may be due.
    pub(super) fn tell_of_blocks(&mut self) -> Option<Timestamp> {
        let mut alarm = time::Alarm::at(self.parts.clock.now());
        let mut notices = Vec::new();
        for (id, job) in self.jobs.iter_mut().filter(|(_, job)| !job.has_told_of_block) {
            let Some(since) = job.task.progress.with(|progress| progress.blocked_since) else { continue };
            if !alarm.elapsed(since, self.parts.config.stuck_after) {
                continue;
            }
            let drains = job.task.progress.with(|progress| list_briefly(&progress.drains));
            let waited = time::show(time::between(since, alarm.now));
            let text = format!("the update of {id} to {} has been blocked for {waited}: {drains}", job.release);
            notices.push(Notice::new("blocked", &job.release, Some(job.stage.clone()), job.task.mask(&text)));
            job.has_told_of_block = true;
        }
        notices.into_iter().for_each(|notice| self.tell(notice));
        alarm.next
    }

    pub(super) fn tell(&mut self, mut notice: Notice) {
        tracing::info!("{}", notice.text);
        while self.notices.try_join_next().is_some() {}
        if self.parts.config.dry_run {
            return;
        }
        let Some(notifier) = self.parts.notifier.clone() else { return };
        let parts = self.parts.clone();
        let task = Task::new(self.parts.clock, CancellationToken::new(), Arc::new(()));
        self.notices.spawn(async move {
            let Commit { author, subject, .. } = describe(&parts, &notice).await;
            if !subject.is_empty() {
                let by = if author.is_empty() { String::new() } else { format!(", by {author}") };
                notice.text = format!("{}\n{subject}{by}", notice.text);
            }
            notice.author = author;
            notice.subject = subject;
            if let Err(error) = task.write("send a notice", || notifier.notify(&notice)).await {
                tracing::error!("{error}");
            }
        });
    }
}
