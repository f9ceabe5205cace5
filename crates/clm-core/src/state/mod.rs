//! What the controller keeps between runs. `docs/state.md` describes the format.

mod cluster;

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use cluster::{Applied, ClusterState, Ownership, Record, Stamp, Transition, WatchedPool, WorkloadRef};

use crate::cluster::ClusterId;
use crate::fleet::{Order, Origin, StageStates};
use crate::version::Revision;

pub const FORMAT: u32 = 2;

/// What is about the fleet as a whole. Each cluster has a [`ClusterState`] beside it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct State {
    /// Random. It is empty until a controller first saves the state in this format.
    pub id: String,
    /// A cluster's [`Stamp`] from before then tells of no loss, whichever state it names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adopted_at: Option<Timestamp>,
    /// Only format 1 has these. They move to the clusters' own states before the next save.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub clusters: BTreeMap<ClusterId, Record>,
    /// The newest release of each track.
    pub heads: BTreeMap<String, Revision>,
    #[serde(rename = "lanes")]
    pub stage_states: StageStates,
    pub orders: Vec<Order>,
    pub scope: Scope,
}

/// Which clusters the controller answers for, so that the other controllers of the fleet can tell.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Scope {
    pub include: Option<String>,
    pub exclude: Option<String>,
    pub providers: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    state: T,
}

impl State {
    /// Every release that it names, each with its track.
    pub fn releases(&self) -> impl Iterator<Item = (&str, &Revision)> {
        let heads = self.heads.iter().map(|(track, head)| (track.as_str(), head));
        let in_stages = self.stage_states.iter().flat_map(|(track, stage_states)| {
            stage_states
                .values()
                .flat_map(|stage_state| stage_state.releases())
                .map(move |release| (track.as_str(), release))
        });
        let in_orders = self.orders.iter().flat_map(|order| {
            order
                .tracks
                .iter()
                .flat_map(|track| order.releases().chain(&order.since).map(move |release| (track.as_str(), release)))
        });
        heads.chain(in_stages).chain(in_orders)
    }

    /// Whether the stamp of another state shows no loss: it is a peer's, or the operator has started afresh since.
    pub fn accepts(&self, stamp: &Stamp, peers: &[String]) -> bool {
        peers.contains(&stamp.state) || Some(stamp.at) < self.adopted_at
    }

    pub fn encode(&self) -> Result<Vec<u8>, String> {
        serde_json::to_vec_pretty(&Versioned { format: FORMAT, state: self }).map_err(|error| error.to_string())
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        let damaged =
            |error| format!("it is damaged ({error}); restore it from a backup, or remove it to start afresh");
        let Header { format } = serde_json::from_slice(bytes).map_err(damaged)?;
        if format > FORMAT {
            return Err(format!("it has format {format}, and this clm reads up to {FORMAT}; run a newer clm"));
        }
        if format == 0 {
            return Err(damaged(serde::de::Error::custom("there is no format 0")));
        }
        let mut state: Self = serde_json::from_slice(bytes).map_err(damaged)?;
        if format == 1 {
            state.migrate_from_format_1();
        }
        Ok(state)
    }

    /// Its orders have no origin. The name alone could be that of the user who ran `clm halt`.
    fn migrate_from_format_1(&mut self) {
        for order in &mut self.orders {
            if order.by == "clm" && order.reason.contains("which spends the failure budget of stage") {
                order.origin = Origin::Automatic;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_orders_of_format_1_get_their_origin() {
        let halt = |by: &str, reason: &str| {
            serde_json::json!({
                "order": "halt", "revision": {"id": "1", "tree": "2"}, "by": by, "reason": reason,
                "at": "2027-03-28T01:00:00Z",
            })
        };
        let spent = "it failed on a, which spends the failure budget of stage test";
        let orders = [halt("clm", spent), halt("clm", "DNS errors"), halt("ops", spent)];
        let state = State::decode(serde_json::json!({"format": 1, "orders": orders}).to_string().as_bytes()).unwrap();
        let origins: Vec<Origin> = state.orders.iter().map(|order| order.origin).collect();
        assert_eq!(origins, [Origin::Automatic, Origin::Operator, Origin::Operator]);
        assert_eq!(State::decode(&state.encode().unwrap()), Ok(state));
    }
}
