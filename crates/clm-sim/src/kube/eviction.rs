//! Disruption budgets, and the Eviction API's answers.

use std::time::Duration;

use clm_core::drain::Answer;
use clm_core::node::Readiness;
use clm_core::time;
use clm_core::workload::{Budget, Pod, PodPhase, Requirement, Selector};

use super::Cluster;

/// A budget on the pods with the label `app`.
#[derive(Debug, Clone)]
pub struct Rule {
    pub app: String,
    pub max_unavailable: i32,
}

impl Cluster {
    pub fn protect(&mut self, app: &str, max_unavailable: i32) {
        self.rules.insert(app.to_owned(), Rule { app: app.to_owned(), max_unavailable });
    }

    pub fn budgets(&self) -> Vec<Budget> {
        let budget = |(name, rule): (&String, &Rule)| {
            let pods = || self.pods.iter().filter(|pod| pod.labels.get("app") == Some(&rule.app));
            let expected = self.apps.get(&rule.app).map_or(pods().count(), |app| app.replicas) as i32;
            let healthy = pods().filter(|pod| pod.ready && pod.deadline.is_none()).count() as i32;
            let required = (expected - rule.max_unavailable).max(0);
            let uids: Vec<&str> =
                pods().filter(|pod| pod.ready && pod.deadline.is_none()).map(|pod| pod.uid.as_str()).collect();
            Budget {
                namespace: "default".to_owned(),
                name: name.clone(),
                resource_version: format!("{required} {}", uids.join(" ")),
                selector: Some(Selector(vec![Requirement::In("app".to_owned(), vec![rule.app.clone()])])),
                observed: true,
                allowed: (healthy - required).max(0),
                healthy,
                required,
                expected,
                lacks_scale: false,
                frees_unready: false,
            }
        };
        self.rules.iter().map(budget).collect()
    }

    /// For a pod with no budget. It knows nothing of how `clm` decides: it counts the evictions that no new Ready pod
    /// has made up for. Once one of those is five minutes old, the application is no longer owed a wait.
    fn judge_eviction(&mut self, pod: &Pod) {
        let is_reachable = self.nodes.get(&pod.node).is_some_and(|node| node.readiness != Readiness::Unreachable);
        let is_counted = pod.is_serving() && pod.workload().is_some_and(|name| name.has_replicas());
        let (Some(app), Some(name)) = (self.app_of(pod).filter(|_| is_counted), pod.labels.get("app")) else { return };
        let allowed = app.max_unavailable.max(1) as usize;
        let ready =
            self.pods.iter().filter(|other| other.is_serving() && other.labels.get("app") == Some(name)).count();
        let down_after = (app.replicas + 1).saturating_sub(ready);
        let outstanding = self.outstanding.entry(name.clone()).or_default();
        let has_stalled =
            outstanding.first().is_some_and(|at| time::between(*at, self.now) >= Duration::from_secs(300));
        outstanding.push(self.now);
        outstanding.truncate(down_after);
        if outstanding.len() > allowed && !has_stalled && is_reachable {
            self.excesses.push(format!(
                "at {:.0}, evicting {} left {name} with {} Ready",
                self.now,
                pod.name,
                ready - 1
            ));
        }
    }

    pub fn evict(&mut self, asked: &Pod) -> Answer {
        let Some(pod) = self.pods.iter().find(|pod| pod.uid == asked.uid) else { return Answer::Gone };
        let app = pod.labels.get("app");
        let budgets: Vec<Budget> =
            self.budgets().into_iter().filter(|budget| Some(&self.rules[&budget.name].app) == app).collect();
        let refusal = match &budgets[..] {
            _ if pod.phase != PodPhase::Running || pod.deadline.is_some() => None,
            [] => None,
            [budget]
                if budget.allowed > 0 || !pod.ready && budget.healthy >= budget.required && budget.required > 0 =>
            {
                None
            }
            [budget] => Some(format!(
                "The disruption budget {} needs {} healthy pods and has {} currently",
                budget.name, budget.required, budget.healthy
            )),
            _ => Some(
                "This pod has more than one PodDisruptionBudget, which the eviction subresource does not support."
                    .to_owned(),
            ),
        };
        self.evictions.push((asked.name.clone(), refusal.is_none()));
        match refusal {
            Some(message) => Answer::Refused { message, retry_after: None },
            None => {
                if budgets.is_empty() {
                    self.judge_eviction(&pod.clone());
                }
                self.delete(&asked.uid);
                Answer::Accepted
            }
        }
    }
}
