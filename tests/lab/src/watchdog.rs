//! Counts each application's ready pods at every change, and trusts neither `clm` nor the budgets' own status.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use tokio_util::task::AbortOnDropHandle;

use crate::lock;

#[derive(Default)]
struct Tally {
    /// The application of each ready pod, by UID.
    ready: BTreeMap<String, String>,
    fewest: BTreeMap<String, usize>,
}

impl Tally {
    fn count(&self, app: &str) -> usize {
        self.ready.values().filter(|other| *other == app).count()
    }
}

pub struct Watchdog {
    tally: Arc<Mutex<Tally>>,
    _task: AbortOnDropHandle<()>,
}

impl Watchdog {
    pub fn start(client: Client) -> Self {
        let tally = Arc::<Mutex<Tally>>::default();
        let shared = tally.clone();
        let events =
            watcher(Api::<Pod>::all(client), watcher::Config::default()).default_backoff().for_each(move |event| {
                let (pod, exists) = match event {
                    Ok(watcher::Event::Apply(pod) | watcher::Event::InitApply(pod)) => (pod, true),
                    Ok(watcher::Event::Delete(pod)) => (pod, false),
                    _ => return std::future::ready(()),
                };
                let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
                let is_ready = exists
                    && pod.metadata.deletion_timestamp.is_none()
                    && conditions.any(|it| it.type_ == "Ready" && it.status == "True");
                let (mut tally, uid, app) = (
                    lock(&shared),
                    pod.uid().unwrap_or_default(),
                    pod.labels().get("app").cloned().unwrap_or_default(),
                );
                let _before = if is_ready { tally.ready.insert(uid, app.clone()) } else { tally.ready.remove(&uid) };
                let count = tally.count(&app);
                tally.fewest.entry(app).and_modify(|fewest| *fewest = count.min(*fewest));
                std::future::ready(())
            });
        Self { tally, _task: AbortOnDropHandle::new(tokio::spawn(events)) }
    }

    /// Waits until the application has that many ready pods, and starts counting from there.
    pub async fn await_ready(&self, app: &str, count: usize) -> anyhow::Result<()> {
        crate::eventually(&format!("{count} ready pods of {app}"), async || Ok(lock(&self.tally).count(app) == count))
            .await?;
        lock(&self.tally).fewest.insert(app.to_owned(), count);
        Ok(())
    }

    pub fn fewest_ready(&self, app: &str) -> usize {
        lock(&self.tally).fewest.get(app).copied().unwrap_or_default()
    }
}
