//! Leader election with a Lease.
//!
//! No two clocks are compared. A standby takes over once it has itself seen the Lease unchanged for its duration, and
//! the leader stops well before that, counting from when it sent its last renewal that succeeded.

use std::time::Duration;

use clm_engine::Fence;
use clm_engine::ports::{Error, Kind, Result};
use k8s_openapi::api::coordination::v1 as coordination;
use kube::core::Request;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::session::{Session, within};

const DURATION: Duration = Duration::from_secs(15);
/// The rest of the duration is for requests that are under way to land.
const TERM: Duration = Duration::from_secs(10);
const RENEWAL: Duration = Duration::from_secs(2);
const LOOK: Duration = Duration::from_millis(500);
const REQUEST: Duration = Duration::from_secs(3);

pub struct Lease {
    session: Session,
    namespace: String,
    collection: Request,
    name: String,
    identity: String,
    seen: Option<SeenVersion>,
    term_ends: Instant,
    holder: String,
}

/// The version last seen, and since when.
struct SeenVersion {
    version: Value,
    since: Instant,
}

impl Lease {
    pub fn new(session: Session, namespace: &str, name: &str, identity: String) -> Self {
        Self {
            session,
            namespace: namespace.to_owned(),
            collection: within::<coordination::Lease>(namespace),
            name: name.to_owned(),
            identity,
            seen: None,
            term_ends: Instant::now(),
            holder: String::new(),
        }
    }

    /// The identity of the other process that had it at the last look.
    pub fn rival(&self) -> Option<&str> {
        Some(self.holder.as_str()).filter(|holder| !holder.is_empty() && *holder != self.identity)
    }

    /// What a leader needs of the Lease and of the ConfigMaps beside it, and these credentials may not do.
    pub async fn lacking_rights(&self) -> Result<Vec<String>> {
        let leases = ("coordination.k8s.io", "leases");
        let maps = ("", "configmaps");
        let name = self.name.as_str();
        let both = [(leases, name), (maps, "")]
            .map(|(kind, name)| [(kind, "get", name), (kind, "update", name), (kind, "create", "")]);
        let mut lacking = Vec::new();
        for ((group, resource), verb, name) in both.into_iter().flatten().chain([(maps, "list", "")]) {
            let wanted =
                json!({"verb": verb, "group": group, "resource": resource, "name": name, "namespace": self.namespace});
            if !self.session.may(wanted).await? {
                lacking.push(format!("{verb} {resource}"));
            }
        }
        Ok(lacking)
    }

    async fn read(&self) -> Result<Option<Value>> {
        self.session.lookup(&self.collection, &self.name).await
    }

    /// The version in `lease` makes it fail if anyone has written since.
    async fn write(&self, lease: Option<Value>, holder: &str) -> Result<()> {
        let mut lease = lease.unwrap_or(json!({"metadata": {"name": self.name}}));
        let now = json!(format!("{:.6}", jiff::Timestamp::now()));
        let spec = &mut lease["spec"];
        if spec["holderIdentity"] != holder && !holder.is_empty() {
            spec["acquireTime"] = now.clone();
            spec["leaseTransitions"] = json!(spec["leaseTransitions"].as_i64().map_or(0, |count| count + 1));
        }
        spec["holderIdentity"] = json!(holder);
        spec["renewTime"] = now;
        spec["leaseDurationSeconds"] = json!(DURATION.as_secs());
        self.session.store(&self.collection, &self.name, &lease).await?.ok()
    }

    /// True if the Lease is ours for another term.
    async fn claim(&mut self, fence: &Fence) -> Result<bool> {
        let lease = self.read().await?;
        let found = lease.clone().unwrap_or_default();
        let now = Instant::now();
        let holder = found["spec"]["holderIdentity"].as_str().unwrap_or_default();
        let version = &found["metadata"]["resourceVersion"];
        holder.clone_into(&mut self.holder);
        // A Lease that vanishes under its holder is waited out like one that is not renewed.
        let was_deleted = lease.is_none() && self.seen.is_some() && now >= self.term_ends;
        self.seen.take_if(|seen| seen.version != *version);
        let duration = found["spec"]["leaseDurationSeconds"].as_u64().map_or(DURATION, Duration::from_secs);
        let seen = self.seen.get_or_insert(SeenVersion { version: version.clone(), since: now });
        let has_expired = now.duration_since(seen.since) >= duration;
        if !has_expired && (was_deleted || !holder.is_empty() && holder != self.identity) {
            return Ok(false);
        }
        match self.write(lease, &self.identity).await {
            Err(error) if error.kind == Kind::Conflict => Ok(false),
            written => written.map(|()| {
                self.term_ends = now + TERM;
                fence.open_until(self.term_ends);
                true
            }),
        }
    }

    /// Makes one attempt, and pauses after one that fails.
    pub async fn try_acquire(&mut self, fence: &Fence) -> Result<bool> {
        let result = timeout(REQUEST, self.claim(fence))
            .await
            .unwrap_or(Err(Error::transient("the API server does not answer")));
        if result != Ok(true) {
            sleep(LOOK).await;
        }
        result.map_err(|error| error.during(format_args!("cannot use the Lease {}", self.name)))
    }

    /// Renews the Lease, and returns once it can no longer be counted on.
    pub async fn keep(&mut self, fence: &Fence) {
        let mut pause = RENEWAL;
        while let Ok(renewed) = timeout_at(self.term_ends, async {
            sleep(pause).await;
            self.try_acquire(fence).await
        })
        .await
        {
            pause = match renewed {
                Ok(true) => RENEWAL,
                Ok(false) => break,
                Err(_) => Duration::ZERO,
            };
        }
        fence.open_until(Instant::now());
    }

    /// Lets a standby take over at once. If this fails, it does so when the Lease has expired.
    pub async fn release(&self) -> Result<()> {
        let give_up = async {
            match self.read().await?.filter(|lease| lease["spec"]["holderIdentity"] == *self.identity) {
                Some(ours) => self.write(Some(ours), "").await,
                None => Ok(()),
            }
        };
        timeout(REQUEST, give_up).await.unwrap_or(Err(Error::transient("the API server does not answer")))
    }
}
