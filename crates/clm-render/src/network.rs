//! Chooses a cluster's VPC, subnets and certificate from what its account has.

use std::collections::{BTreeMap, BTreeSet};

use clm_core::Strings;
use jiff::{SignedDuration, Timestamp};

use crate::facts::{ClusterFacts, Fact};

#[derive(Debug, Clone, Default)]
pub struct Vpc {
    pub id: String,
    pub is_default: bool,
    pub ipv4_cidr: String,
    pub ipv6_cidrs: Vec<String>,
}

#[derive(Debug, Clone, Default)]
pub struct Subnet {
    pub id: String,
    pub zone: String,
    pub tags: BTreeSet<String>,
    pub ipv6_cidrs: Vec<String>,
}

#[derive(Debug, Clone, Default)]
pub struct Network {
    pub vpc: Vpc,
    pub subnets: Vec<Subnet>,
    /// The region's ordinary zones, healthy or not. Local Zones are not among them.
    pub zones: BTreeSet<String>,
}

pub fn choose_vpc<'a>(vpcs: &'a [Vpc], items: &Strings) -> Result<&'a Vpc, String> {
    match (items.get("vpc_id").filter(|id| !id.is_empty()), vpcs) {
        (Some(id), _) => vpcs.iter().find(|vpc| vpc.id == *id).ok_or_else(|| format!("the region has no VPC {id}")),
        (None, [only]) => Ok(only),
        (None, _) => vpcs.iter().find(|vpc| vpc.is_default).ok_or_else(|| {
            format!("the region has {} VPCs and no default one; set the config item vpc_id", vpcs.len())
        }),
    }
}

const ROLES: [(&str, &str); 4] =
    [("subnets", "node"), ("lb_subnets", "elb"), ("internal_node_subnets", "internal-node"), ("pod_subnets", "pod")];

pub fn comma_separated(items: &Strings, key: &str) -> Option<BTreeSet<String>> {
    let parts = items.get(key)?.split(',').map(str::trim).filter(|part| !part.is_empty());
    Some(parts.map(str::to_owned).collect::<BTreeSet<_>>()).filter(|parts| !parts.is_empty())
}

/// Adds `*`, which stands for all the zones.
pub fn subnet_map(mut by_zone: Strings) -> Strings {
    by_zone.remove("*");
    if !by_zone.is_empty() {
        by_zone.insert("*".to_owned(), by_zone.values().cloned().collect::<Vec<_>>().join(","));
    }
    by_zone
}

impl Network {
    /// The keys that it answers, in `.Values` and among the items.
    pub const KEYS: [&str; 9] = [
        "subnets",
        "lb_subnets",
        "internal_node_subnets",
        "pod_subnets",
        "availability_zones",
        "subnet_ipv6_cidrs",
        "vpc_ipv4_cidr",
        "vpc_ipv6_cidrs",
        "vpc_id",
    ];

    pub fn add_to(&self, facts: &mut ClusterFacts, items: &Strings) -> Result<(), String> {
        let mut usable: Vec<&Subnet> =
            self.subnets.iter().filter(|subnet| !subnet.tags.contains("zalando.org/custom-subnet")).collect();
        match comma_separated(items, "subnets") {
            Some(wanted) => {
                if let Some(absent) = wanted.iter().find(|id| usable.iter().all(|subnet| subnet.id != **id)) {
                    return Err(format!(
                        "the config item subnets names {absent}, which is no usable subnet of {}",
                        self.vpc.id
                    ));
                }
                usable.retain(|subnet| wanted.contains(&subnet.id));
            }
            None => usable.retain(|subnet| self.zones.contains(&subnet.zone)),
        }
        let zones = comma_separated(items, "availability_zones");
        for (key, role) in ROLES {
            let tag = format!("kubernetes.io/role/{role}");
            // The best of each zone comes last, and so stays in the map.
            usable.sort_by_key(|subnet| (subnet.tags.contains(&tag), std::cmp::Reverse(&subnet.id)));
            let allowed = usable
                .iter()
                .filter(|subnet| role == "pod" || zones.as_ref().is_none_or(|zones| zones.contains(&subnet.zone)));
            let chosen: BTreeMap<&String, &&Subnet> = allowed.map(|subnet| (&subnet.zone, subnet)).collect();
            let map = subnet_map(chosen.iter().map(|(zone, subnet)| ((*zone).clone(), subnet.id.clone())).collect());
            if role == "node" {
                let cidrs: Vec<String> = chosen.values().flat_map(|subnet| subnet.ipv6_cidrs.clone()).collect();
                facts.values.insert("subnet_ipv6_cidrs".into(), Fact::Text(cidrs.join(",")));
                facts.values.insert("availability_zones".into(), Fact::List(chosen.into_keys().cloned().collect()));
                facts.discovered_config_items.insert("subnets".into(), map.get("*").cloned().unwrap_or_default());
            }
            facts.values.insert(key.into(), Fact::Map(map));
        }
        facts.values.insert("vpc_ipv4_cidr".into(), Fact::Text(self.vpc.ipv4_cidr.clone()));
        facts.values.insert("vpc_ipv6_cidrs".into(), Fact::List(self.vpc.ipv6_cidrs.clone()));
        facts.discovered_config_items.insert("vpc_id".into(), self.vpc.id.clone());
        Ok(())
    }
}

/// An issued certificate.
#[derive(Debug, Clone, Default)]
pub struct Certificate {
    pub arn: String,
    pub names: Vec<String>,
    /// It comes from a public authority.
    pub trusted: bool,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
}

/// A trusted one first, then the longest matching name, then the newest that has a week left.
pub fn best_certificate<'a>(certificates: &'a [Certificate], host: &str, now: Timestamp) -> Option<&'a Certificate> {
    let host = host.split(':').next().unwrap_or_default().to_lowercase();
    let wildcard = host.split_once('.').map(|(_, zone)| format!("*.{zone}"));
    let fits = |name: &&String| {
        name.eq_ignore_ascii_case(&host)
            || wildcard.as_ref().is_some_and(|wildcard| name.eq_ignore_ascii_case(wildcard))
    };
    let valid = certificates.iter().filter(|certificate| certificate.not_before <= now && now < certificate.not_after);
    let matching = valid
        .filter_map(|certificate| Some((certificate, certificate.names.iter().filter(fits).map(String::len).max()?)));
    let best = matching.max_by_key(|(certificate, length)| {
        let lasts = certificate.not_after.duration_since(now) >= SignedDuration::from_hours(7 * 24);
        (certificate.trusted, *length, lasts, certificate.not_before, &certificate.arn)
    });
    best.map(|(certificate, _)| certificate)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn subnet(id: &str, zone: &str, tags: &[&str]) -> Subnet {
        Subnet {
            id: id.into(),
            zone: zone.into(),
            tags: tags.iter().map(|tag| tag.to_string()).collect(),
            ipv6_cidrs: Vec::new(),
        }
    }

    #[test]
    fn a_local_zone_is_never_chosen_and_the_order_of_the_answer_does_not_matter() {
        let mut subnets = vec![
            subnet("s-1", "a", &[]),
            subnet("s-2", "a", &["kubernetes.io/role/elb"]),
            subnet("s-0", "b", &["zalando.org/custom-subnet"]),
            subnet("s-3", "b", &[]),
            subnet("s-4", "local-1a", &[]),
        ];
        for _ in 0..subnets.len() {
            subnets.rotate_left(1);
            let network =
                Network { subnets: subnets.clone(), zones: ["a".into(), "b".into()].into(), ..Network::default() };
            let mut facts = ClusterFacts::default();
            network.add_to(&mut facts, &Strings::new()).unwrap();
            assert_eq!(facts.discovered_config_items["subnets"], "s-1,s-3");
            assert!(matches!(&facts.values["lb_subnets"], Fact::Map(map) if map["*"] == "s-2,s-3"));
            assert_eq!(facts.values["availability_zones"], Fact::List(vec!["a".into(), "b".into()]));
        }
    }

    #[test]
    fn the_closest_lasting_certificate_wins() {
        let day = |number: i64| Timestamp::from_second(number * 86_400).unwrap();
        let certificate = |arn: &str, name: &str, from, until| Certificate {
            arn: arn.into(),
            names: vec![name.into()],
            trusted: true,
            not_before: day(from),
            not_after: day(until),
        };
        let all = [
            certificate("wild", "*.example.org", 9, 99),
            certificate("old", "kube.example.org", 1, 99),
            certificate("ending", "kube.example.org", 9, 12),
            certificate("other", "*.kube.example.org", 9, 99),
        ];
        let best = |host| best_certificate(&all, host, day(10)).map(|certificate| certificate.arn.as_str());
        assert_eq!(
            [best("kube.example.org:443"), best("x.example.org"), best("example.org")],
            [Some("old"), Some("wild"), None]
        );
    }
}
