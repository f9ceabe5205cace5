//! What the controller keeps between runs. `docs/state.md` describes the format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::cluster::{Cluster, ClusterId};
use crate::fleet::{Order, Origin, StageStates};
use crate::status::Status;

pub const FORMAT: u32 = 2;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct State {
    /// Only for a registry that cannot hold statuses itself.
    pub clusters: BTreeMap<ClusterId, Record>,
    pub lanes: StageStates,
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

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub status: Status,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lifecycle: Option<Transition>,
}

/// A change of `lifecycle_status` that could not be written to the registry. It holds while that still says `from`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Transition {
    pub from: String,
    pub to: String,
}

impl Record {
    pub fn overlay(&self, cluster: &mut Cluster) {
        cluster.status = self.status.clone();
        if let Some(transition) = self.lifecycle.as_ref().filter(|change| change.from == cluster.lifecycle_status) {
            cluster.lifecycle_status = transition.to.clone();
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    state: T,
}

impl State {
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
