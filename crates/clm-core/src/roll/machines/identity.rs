//! Whether the hardware that a plugin would wipe in place is the machine that `clm` takes it for. An address that is
//! mistyped or swapped leads to another node, or to someone else's server.

use super::{MachinePlanner, PluginMachine, Replacement};
use crate::node::Node;
use crate::roll::{Goal, NodeIndex};

pub const CONSENT_ITEM: &str = "allow_wipe";

/// `None` for what firmware gives when it has none.
fn bytes(uuid: &str) -> Option<[u8; 16]> {
    let number = u128::from_str_radix(&uuid.replace('-', ""), 16).ok();
    number.filter(|number| ![0, u128::MAX].contains(number)).map(u128::to_be_bytes)
}

/// A BMC gives the bytes as they are printed, in SMBIOS's order, or in IPMI's, whichever its maker has chosen.
fn is_same(machine: &PluginMachine, node: &Node) -> Option<bool> {
    let given = bytes(machine.uuid.as_deref()?)?;
    let printed = bytes(&node.system_uuid)?;
    let mut smbios = printed;
    let mut ipmi = printed;
    [0..4, 4..6, 6..8].into_iter().for_each(|field| smbios[field].reverse());
    ipmi.reverse();
    Some([printed, smbios, ipmi].contains(&given))
}

/// With its hardware, so that the consent does not pass to whatever the id leads to later.
fn consent_word(machine: &PluginMachine) -> String {
    match machine.uuid.as_deref().filter(|uuid| bytes(uuid).is_some()) {
        Some(uuid) => format!("{}={uuid}", machine.id),
        None => machine.id.clone(),
    }
}

impl MachinePlanner {
    fn objection(&self, machine: &PluginMachine, nodes: &NodeIndex) -> Option<String> {
        let id = &machine.id;
        let own = nodes.of(&machine.id);
        let fits = own.and_then(|node| is_same(machine, node));
        let matches: Vec<&Node> = nodes.all.iter().filter(|node| is_same(machine, node) == Some(true)).collect();
        if let ([other], false) = (&matches[..], fits == Some(true)) {
            return Some(format!(
                "the address of machine {id} leads to the hardware of node {}; correct it",
                other.name
            ));
        }
        let is_alike = |other: &&PluginMachine| other.uuid == machine.uuid;
        let is_distinct = machine.uuid.as_deref().and_then(bytes).is_some()
            && self.inventory.machines.iter().filter(is_alike).count() == 1;
        let doubt = match (own, fits) {
            // A plugin that tells no UUID answers for its ids.
            (Some(_), _) if machine.uuid.is_none() => return None,
            (Some(_), _) if !is_distinct || matches.len() > 1 => "its hardware tells no UUID of its own",
            (Some(_), Some(true)) => return None,
            (Some(_), Some(false)) => "its hardware has another UUID than its Node",
            _ if machine.version.is_some() => return None,
            (Some(_), _) => "it has never been installed by clm, and no UUID ties it to its Node",
            // To ask for a new cluster is to consent. One that runs is not wiped anyway.
            (None, _) if self.wanted.is_cluster_new || machine.running => return None,
            (None, _) => "it has never been installed by clm, and is no node",
        };
        let word = consent_word(machine);
        let is_allowed = crate::list_entries(&self.wanted.consent).any(|entry| entry == word);
        let advice = format!("check its address, and then add {word} to the config item {CONSENT_ITEM}");
        (!is_allowed).then(|| format!("machine {id} is left alone, since {doubt}; {advice}"))
    }

    /// Why some of the machines that the roll would wipe or power off must not be. Then it touches none.
    pub fn objections(&self, nodes: &NodeIndex, goal: Goal) -> Vec<String> {
        if self.inventory.replacement != Replacement::InPlace {
            return Vec::new();
        }
        let is_due = |machine: &&PluginMachine| match goal {
            Goal::Remove => machine.running,
            _ => {
                let node = nodes.of(&machine.id);
                let is_old = self.inventory.version_of(machine, node) != Some(&self.wanted.version);
                !self.memory.sent.contains_key(&machine.id)
                    && (is_old || node.is_some_and(crate::marks::is_quarantined))
            }
        };
        let due = self.inventory.machines_of(&self.wanted.name).filter(is_due);
        due.filter_map(|machine| self.objection(machine, nodes)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::super::{MachineList, WantedPool};
    use super::*;

    const A: &str = "00112233-4455-6677-8899-aabbccddeeff";
    const B: &str = "10112233-4455-6677-8899-aabbccddeeff";

    /// Of the machine `a`, beside the nodes `a` and `b`.
    fn objection(uuid: Option<&str>, version: Option<&str>, node_uuid: Option<&str>, consent: &str) -> String {
        let uuid = uuid.map(str::to_owned);
        let version = version.map(str::to_owned);
        let machine = PluginMachine { id: "a".into(), pool: "p".into(), uuid, version, ..PluginMachine::default() };
        let node = |name: &str, uuid: &str| Node { name: name.into(), system_uuid: uuid.into(), ..Node::default() };
        let nodes: Vec<Node> = node_uuid.map(|uuid| node("a", uuid)).into_iter().chain([node("b", B)]).collect();
        let wanted =
            WantedPool { name: "p".into(), version: "2".into(), consent: consent.into(), ..Default::default() };
        let inventory = MachineList { replacement: Replacement::InPlace, machines: vec![machine] };
        MachinePlanner::new(wanted, inventory).objections(&NodeIndex::new(&nodes), Goal::Replace).concat()
    }

    #[test]
    fn a_machine_is_tied_to_its_node_in_any_order_of_bytes() {
        for uuid in [A, "33221100-5544-7766-8899-AABBCCDDEEFF", "ffeeddcc-bbaa-9988-7766-554433221100"] {
            assert_eq!(objection(Some(uuid), None, Some(A), ""), "");
        }
    }

    #[test]
    fn no_consent_lets_another_node_be_wiped() {
        for own in [Some(A), Some(""), None] {
            assert!(objection(Some(B), Some("1"), own, &format!("a={B}")).contains("hardware of node b"));
        }
    }

    #[test]
    fn a_machine_in_doubt_needs_consent_for_its_own_hardware() {
        let foreign = "20112233-4455-6677-8899-aabbccddeeff";
        let word = format!("a={foreign}");
        for (uuid, version, own, word) in [
            (Some(foreign), Some("1"), Some(A), word.as_str()),
            (Some(foreign), None, None, &word),
            (Some(""), Some("1"), Some(A), "a"),
            (Some(B), Some("1"), Some(B), &format!("a={B}")),
            (None, None, None, "a"),
        ] {
            assert!(objection(uuid, version, own, &format!("a={A}")).contains(&format!("add {word} to")), "{word}");
            assert_eq!(objection(uuid, version, own, &format!("x, {word}")), "");
        }
        assert_eq!([objection(Some(A), Some("1"), Some(""), ""), objection(None, None, Some(A), "")], ["", ""]);
    }
}
