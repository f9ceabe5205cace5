//! Disruption budgets, and the Eviction API's answers.

use clm_core::drain::Answer;
use clm_core::workload::{Budget, Phase, Pod, Requirement, Selector};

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
            let (healthy, required) = (
                pods().filter(|pod| pod.ready && pod.deadline.is_none()).count() as i32,
                (expected - rule.max_unavailable).max(0),
            );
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
                frees_unready: false,
            }
        };
        self.rules.iter().map(budget).collect()
    }

    pub fn evict(&mut self, asked: &Pod) -> Answer {
        let Some(pod) = self.pods.iter().find(|pod| pod.uid == asked.uid) else { return Answer::Gone };
        let app = pod.labels.get("app");
        let budgets: Vec<Budget> =
            self.budgets().into_iter().filter(|budget| Some(&self.rules[&budget.name].app) == app).collect();
        let refusal = match &budgets[..] {
            _ if pod.phase != Phase::Running || pod.deadline.is_some() => None,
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
                self.delete(&asked.uid);
                Answer::Accepted
            }
        }
    }
}
