//! Looks up the history of revisions for the planner, while the controller goes on.

use std::collections::BTreeSet;
use std::time::Duration;

use clm_core::fleet::{Answers, FleetInput, Question};
use jiff::Timestamp;
use tokio::task::JoinSet;

use super::Controller;
use crate::ports::Result;

const RETRY: Duration = Duration::from_secs(5);
/// Past this many, they are forgotten, and those that still matter are asked for again.
const MOST_ANSWERS: usize = 10_000;

#[derive(Default)]
pub struct Lookups {
    pub answers: Answers,
    pub running: JoinSet<(Answers, Result<()>)>,
    has_failed: bool,
}

impl Controller {
    pub(super) fn start_lookup(&mut self, questions: BTreeSet<Question>) {
        if questions.is_empty() {
            return self.set_problem("channel history", None);
        }
        // Until the first fetch, a mirror may lack commits.
        if !self.lookups.running.is_empty() || self.fleet.heads.is_empty() {
            return;
        }
        let sources = self.parts.provisioner.sources.clone();
        let pause = if self.lookups.has_failed { RETRY } else { Duration::ZERO };
        self.lookups.running.spawn(async move {
            tokio::time::sleep(pause).await;
            let mut answers = Answers::new();
            let result = sources.answer(questions, &mut answers).await;
            (answers, result)
        });
    }

    pub(super) fn finish_lookup(&mut self, (answers, result): (Answers, Result<()>)) {
        if self.lookups.answers.len() > MOST_ANSWERS {
            self.lookups.answers.clear();
        }
        self.lookups.answers.extend(answers);
        self.lookups.has_failed = result.is_err();
        self.set_problem("channel history", result.err().map(|error| error.message));
    }

    /// Calls `use_it` until it has had an answer to all its questions.
    pub(super) async fn with_history<T>(&mut self, now: Timestamp, use_it: impl Fn(&FleetInput) -> T) -> Result<T> {
        loop {
            let (result, questions) = self.with_input(now, |input| (use_it(input), input.lineage.open_questions()));
            if questions.is_empty() {
                return Ok(result);
            }
            self.parts.provisioner.sources.answer(questions, &mut self.lookups.answers).await?;
        }
    }
}
