//! Load balancers, security groups and the like, which cannot be deleted while something uses them.

use clm_core::Strings;
use clm_core::remnants::{DnsRecord, RemnantKind};

use super::{Account, Refusal};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sort {
    Listed(RemnantKind),
    Interface,
    Vpc,
    /// An EKS control plane.
    Plane,
}

#[derive(Debug, Clone)]
pub struct Thing {
    pub sort: Sort,
    pub tags: Strings,
    /// The ids of its network, its security groups and its target groups.
    pub uses: Vec<String>,
    /// A load balancer with deletion protection, or a network interface that is attached.
    pub is_held: bool,
}

impl Thing {
    pub fn new(sort: Sort, tags: &[(&str, &str)], uses: &[&str]) -> Self {
        let tags = tags.iter().map(|(key, value)| ((*key).to_owned(), (*value).to_owned())).collect();
        Self { sort, tags, uses: uses.iter().map(|id| (*id).to_owned()).collect(), is_held: false }
    }
}

impl Account {
    pub fn things_of(&self, sort: Sort) -> impl Iterator<Item = (&String, &Thing)> {
        self.things.iter().filter(move |(_, thing)| thing.sort == sort)
    }

    /// One that is not there is no error.
    pub fn delete_thing(&mut self, id: &str) -> Result<(), Refusal> {
        let Some(thing) = self.things.get(id) else { return Ok(()) };
        let user = self.things.values().any(|other| other.uses.iter().any(|used| used == id))
            || self.rules.iter().any(|rule| rule.refers_to == id && rule.group != id);
        let code = match thing.sort {
            Sort::Interface if thing.is_held => "InvalidNetworkInterface.InUse",
            _ if thing.is_held => "OperationNotPermitted",
            Sort::Listed(RemnantKind::TargetGroup) if user => "ResourceInUse",
            _ if user => "DependencyViolation",
            _ => {
                self.things.remove(id);
                self.rules.retain(|rule| rule.group != id);
                return Ok(());
            }
        };
        Err(Refusal { code, message: format!("{id} is in use or protected, and cannot be deleted") })
    }

    /// All of them or none.
    pub fn delete_records(&mut self, to_delete: &[DnsRecord]) -> Result<(), Refusal> {
        if let Some(record) = to_delete.iter().find(|record| !self.records.contains(record)) {
            let message = format!("Tried to delete resource record set {} but it was not found", record.name);
            return Err(Refusal { code: "InvalidChangeBatch", message });
        }
        self.records.retain(|record| !to_delete.contains(record));
        Ok(())
    }

    /// EKS makes a security group with its control plane.
    pub(super) fn make_plane(&mut self, id: &str, name: &str, vpc: Vec<String>) {
        let tags = [(&*format!("kubernetes.io/cluster/{name}"), "owned"), ("aws:eks:cluster-name", name)];
        let group = Thing::new(Sort::Listed(RemnantKind::SecurityGroup), &tags, &[]);
        let group_id = format!("sg-{id}");
        self.things.insert(id.to_owned(), Thing::new(Sort::Plane, &[("name", name)], &[&group_id]));
        self.things.insert(group_id, Thing { uses: vpc, ..group });
    }

    pub fn has_plane(&self, name: &str) -> bool {
        self.things_of(Sort::Plane).any(|(_, plane)| plane.tags["name"] == name)
    }

    /// What the controllers of a cluster make for a Service and an Ingress, and what its nodes leak.
    pub fn litter(&mut self, cluster: &str, vpc: &str) {
        let owned = format!("kubernetes.io/cluster/{cluster}");
        let id = |what: &str| format!("{what}-{cluster}");
        let owned = [(owned.as_str(), "owned")];
        let named = [("elbv2.k8s.aws/cluster", cluster)];
        let listed = |kind, tags, uses: &[&str]| Thing::new(Sort::Listed(kind), tags, uses);
        let balancer = listed(RemnantKind::Balancer, &named, &[vpc, &id("sg-alb"), &id("targets")]);
        self.things.extend([
            (id("classic"), listed(RemnantKind::ClassicBalancer, &owned, &[vpc, &id("sg-classic")])),
            (id("sg-classic"), listed(RemnantKind::SecurityGroup, &owned, &[vpc])),
            (id("alb"), Thing { is_held: true, ..balancer }),
            (id("sg-alb"), listed(RemnantKind::SecurityGroup, &named, &[vpc])),
            (id("targets"), listed(RemnantKind::TargetGroup, &named, &[vpc])),
            (
                id("eni"),
                Thing::new(Sort::Interface, &[("cluster.k8s.amazonaws.com/name", cluster)], &[vpc, &id("sg-alb")]),
            ),
        ]);
        self.things.entry("sg-database".to_owned()).or_insert(listed(RemnantKind::SecurityGroup, &[], &[]));
        let pairs = [
            ("sg-database".to_owned(), id("sg-alb")),
            (id("sg-alb"), id("sg-classic")),
            (id("sg-classic"), id("sg-alb")),
        ];
        self.rules.extend(pairs.into_iter().enumerate().map(|(at, (group, refers_to))| clm_core::remnants::Rule {
            id: id(&format!("sgr-{at}")),
            group,
            refers_to,
            is_egress: at == 1,
        }));
        let record = |name: String, kind: &str, value: String| DnsRecord {
            zone: "/hostedzone/Z1".to_owned(),
            name,
            kind: kind.to_owned(),
            values: vec![value],
            ..DnsRecord::default()
        };
        let claim =
            format!("\"heritage=external-dns,external-dns/owner={cluster},external-dns/resource=service/default/web\"");
        self.records.extend([
            record(format!("{cluster}.example.org."), "A", "192.0.2.1".to_owned()),
            record(format!("a-{cluster}.example.org."), "TXT", claim),
        ]);
        self.volumes.insert(id("vol"), owned.map(|(key, value)| (key.to_owned(), value.to_owned())).into());
    }
}
