//! Carries out an operator's order.

use std::collections::BTreeMap;
use std::time::Duration;

use clm_core::fleet::{Command, Order, Request, Step, Verb};
use clm_core::list_briefly;
use clm_core::version::Revision;
use clm_core::waiting::Reason;
use tokio::time::timeout;

use super::Controller;
use super::control_channel::{Refusal, Reply};

/// Git may have to wait for a permit, and nothing else is seen to meanwhile.
const NAME_PATIENCE: Duration = Duration::from_secs(1);
const HISTORY_PATIENCE: Duration = Duration::from_secs(20);

impl Controller {
    pub(super) async fn hear(&mut self, command: Command, request: Request, reply: Reply<Order>) {
        let mut resolved = Vec::new();
        for name in request.revision.iter().chain(&request.fixed_by) {
            let found = timeout(NAME_PATIENCE, self.parts.provisioner.sources.resolve(name)).await;
            resolved.extend(found.into_iter().flatten().filter(|revision| revision.id.starts_with(name.as_str())));
        }
        // The asker may have given up. The order holds all the same, and the status shows it.
        let _ = reply.send(self.obey(command, &request, &resolved).await);
    }

    async fn obey(&mut self, command: Command, request: &Request, resolved: &[Revision]) -> Result<Order, Refusal> {
        let unavailable = |why: &str| Err(Refusal::Unavailable(why.to_owned()));
        if self.parts.config.dry_run {
            return unavailable("this controller is on a dry run, and would keep no order");
        }
        if !self.fleet.is_listed() {
            return unavailable("the registry has not been read yet");
        }
        self.identify_state().await.map_err(|error| Refusal::Unavailable(error.message))?;
        let now = self.parts.clock.now();
        let orders = self.orders();
        let made = self.with_history(now, |input| request.orders(command, input, resolved, now));
        let given = match timeout(HISTORY_PATIENCE, made).await {
            Ok(Ok(given)) => given.map_err(Refusal::Invalid)?,
            Ok(Err(error)) => return unavailable(&error.message),
            Err(_) => return unavailable("the channel's history could not be read in time"),
        };
        let state_cell = &self.parts.records.state_cell;
        let saved = state_cell.change(|state| given.iter().for_each(|it| orders.append(&mut state.orders, it.clone())));
        saved.await.map_err(|error| Refusal::Unavailable(error.message))?;
        let order = given[0].clone();
        if order.verb == Verb::Resume {
            for known in self.fleet.clusters.values_mut() {
                known.failure.take_if(|failure| failure.version.revision == order.revision.id);
            }
        }
        Ok(self.tell_of(order))
    }

    /// What keeps the clusters of a stage from going back, once its rollback is stored.
    pub(super) fn holds_of(&self, order: &Order) -> Vec<String> {
        let Verb::Rollback { to } = &order.verb else { return Vec::new() };
        let (plan, ..) = self.plan();
        let members: Vec<_> = self.fleet.clusters.values().collect();
        let mut held: BTreeMap<String, Vec<&str>> = BTreeMap::new();
        for decision in plan.decisions.iter().filter(|decision| Some(&decision.stage) == order.stage.as_ref()) {
            let (Step::Wait(wait) | Step::Stop(wait)) = &decision.step else { continue };
            let remedy = match wait.reason {
                _ if decision.revision.as_ref() != Some(to) => continue,
                Reason::Worker | Reason::Concurrency | Reason::Halt => continue,
                Reason::Window | Reason::Freeze => format!(
                    "; to go at once, run `clm override {} --stage {} --reason rollback`",
                    to.argument(),
                    decision.stage
                ),
                _ => String::new(),
            };
            let until = wait.until.map(|until| format!(" until {until:.0}")).unwrap_or_default();
            held.entry(format!("{}{until}{remedy}", wait.detail))
                .or_default()
                .push(members[decision.member].cluster.name());
        }
        held.into_iter().map(|(why, clusters)| format!("{}: {why}", list_briefly(clusters))).collect()
    }
}
