//! DNS records, and the TXT records with which external-dns claims them.
//!
//! A claim is named `<prefix><name>`, or since version 0.12 `<prefix><type>-<name>`. A prefix may hold the type itself.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use super::OwnerNames;

/// What a claim without a type covers.
const ADDRESS_TYPES: [&str; 3] = ["A", "AAAA", "CNAME"];
const TYPE_SLOT: &str = "%{record_type}";
const TYPES: [&str; 7] = ["A", "AAAA", "CNAME", "MX", "NS", "SRV", "NAPTR"];

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct DnsRecord {
    pub zone: String,
    /// In small letters.
    pub name: String,
    pub kind: String,
    /// Tells weighted and regional records of one name apart. Each has a claim of its own.
    pub set: String,
    pub is_alias: bool,
    pub values: Vec<String>,
}

/// A claim, and the records that it covers. They go together, so that none is ever left without its proof.
#[derive(Debug, Clone, PartialEq)]
pub struct Claimed {
    pub claim: DnsRecord,
    pub records: Vec<DnsRecord>,
}

impl fmt::Display for Claimed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = self.records.iter().chain([&self.claim]).map(|record| format!("{} {}", record.kind, record.name));
        write!(f, "DNS {}", all.collect::<Vec<_>>().join(" with "))
    }
}

impl DnsRecord {
    fn owners(&self) -> Vec<&str> {
        if self.kind != "TXT" {
            return Vec::new();
        }
        let texts = self.values.iter().map(|value| value.trim_matches('"'));
        let claims = texts.filter(|text| text.split(',').any(|pair| pair == "heritage=external-dns"));
        claims.filter_map(|text| text.split(',').find_map(|pair| pair.strip_prefix("external-dns/owner="))).collect()
    }
}

type Index<'a> = BTreeMap<(&'a str, &'a str, &'a str), Vec<&'a DnsRecord>>;

/// What it covers if its name has no type, and if it has one. `a-shop` can be either.
fn readings<'a>(claim: &'a DnsRecord, prefix: &str, index: &Index<'a>) -> [Vec<&'a DnsRecord>; 2] {
    let behind = |prefix: String| {
        let key = claim.name.strip_prefix(&prefix).map(|name| (claim.zone.as_str(), name, claim.set.as_str()));
        key.and_then(|key| index.get(&key)).into_iter().flatten().copied()
    };
    let slotted = if prefix.contains(TYPE_SLOT) { prefix.to_owned() } else { format!("{prefix}{TYPE_SLOT}-") };
    // Route 53's aliases are of type A or AAAA, and external-dns has long called them CNAMEs.
    let typed = TYPES.into_iter().flat_map(|kind| {
        behind(slotted.replace(TYPE_SLOT, &kind.to_lowercase()))
            .filter(move |record| record.kind == kind || kind == "CNAME" && record.is_alias)
    });
    [behind(prefix.replace(TYPE_SLOT, "")).filter(|record| record.is_address()).collect(), typed.collect()]
}

impl DnsRecord {
    fn is_address(&self) -> bool {
        ADDRESS_TYPES.contains(&self.kind.as_str())
    }

    /// What a claim has before the name of a record that it could be about.
    fn before(&self, record: &DnsRecord) -> Option<&str> {
        if self.is_beside(record) { self.name.strip_suffix(&record.name) } else { None }
    }

    fn is_beside(&self, record: &DnsRecord) -> bool {
        record.zone == self.zone && record.set == self.set && record.is_address()
    }

    /// It reads as the record's claim, with some prefix.
    fn seems_to_claim(&self, record: &DnsRecord) -> bool {
        self.before(record).is_some_and(|rest| {
            let last = rest.strip_suffix(['-', '.']).and_then(|rest| rest.rsplit(['-', '.', '_']).next());
            let has_type = last.is_some_and(|word| TYPES.contains(&word.to_uppercase().as_str()));
            match rest.strip_suffix('.') {
                Some(label) => !label.contains('.') && (has_type || label.starts_with('_')),
                None => has_type,
            }
        })
    }
}

impl OwnerNames {
    /// For a claim that covers nothing as we read it: whether deleting it might orphan this record.
    fn may_mean(&self, claim: &DnsRecord, record: &DnsRecord) -> bool {
        let parent = ["*.", "\\052."].iter().find_map(|star| record.name.strip_prefix(star));
        let unprefixed = claim.name.strip_prefix(&self.dns_prefix);
        let claim_parent = unprefixed.and_then(|name| name.split_once('.')).map(|(_, rest)| rest);
        // external-dns can be told to write a word of one's choice for the star.
        let has_word_for_star = claim.is_beside(record) && parent.is_some() && claim_parent == parent;
        let is_glued = claim.before(record).is_some_and(|rest| !rest.is_empty() && !rest.ends_with('.'));
        let has_our_prefix = unprefixed.is_some() && !self.dns_prefix.is_empty();
        has_word_for_star || !has_our_prefix && (is_glued || claim.seems_to_claim(record))
    }

    /// A record that another owner claims too is left to that one. The errors are claims that cannot be read.
    pub fn records(&self, all: &[DnsRecord]) -> (Vec<Claimed>, Vec<String>) {
        let mut index = Index::new();
        all.iter().for_each(|record| index.entry((&record.zone, &record.name, &record.set)).or_default().push(record));
        let is_ours = |record: &&DnsRecord| record.owners() == [self.dns_owner.as_str()] && record.values.len() == 1;
        let (ours, others): (Vec<&DnsRecord>, Vec<&DnsRecord>) =
            all.iter().filter(|record| !record.owners().is_empty()).partition(is_ours);
        let mut taken = BTreeSet::new();
        for claim in others {
            let known = [&self.dns_prefix, ""].map(|prefix| readings(claim, prefix, &index).concat()).concat();
            taken.extend(all.iter().take_while(|_| known.is_empty()).filter(|record| claim.seems_to_claim(record)));
            taken.extend(known);
        }
        let (plain, doubtful): (Vec<_>, Vec<_>) = ours
            .into_iter()
            .map(|claim| (claim, readings(claim, &self.dns_prefix, &index)))
            .partition(|(_, [whole, typed])| whole.is_empty() != typed.is_empty());
        let mut claimed = Vec::new();
        let mut errors = Vec::new();
        for (claim, found) in plain {
            let records = found.concat().into_iter().filter(|record| taken.insert(*record));
            claimed.push(Claimed { claim: claim.clone(), records: records.cloned().collect() });
        }
        for (claim, found) in doubtful {
            let found = found.concat();
            let name = &claim.name;
            let is_meant =
                |it: &DnsRecord| if found.is_empty() { self.may_mean(claim, it) } else { found.contains(&it) };
            match (all.iter().find(|record| is_meant(record) && !taken.contains(record)), &found[..]) {
                (None, _) => claimed.push(Claimed { claim: claim.clone(), records: Vec::new() }),
                (_, [one, .., other]) => errors.push(format!(
                    "the TXT record {name} may be the claim of {} or of {}; delete it with the one that it means",
                    one.name, other.name
                )),
                (Some(record), _) => errors.push(format!(
                    "the TXT record {name} may be the claim of {}; set the config item dns_txt_prefix, or delete it",
                    record.name
                )),
            }
        }
        (claimed, errors)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Cluster;

    /// Each line is `TYPE NAME`, and then a claim's owner or a set's identifier.
    fn to_delete(prefix: &str, lines: &[&str]) -> (Vec<String>, usize) {
        let record = |line: &&str| {
            let words: Vec<&str> = line.split(' ').collect();
            let kind = words[0].replace("ALIAS", "A");
            let is_claim = words[0] == "TXT";
            let value = format!("\"heritage=external-dns,external-dns/owner={}\"", words.get(2).unwrap_or(&""));
            let set = words.get(2 + usize::from(is_claim)).unwrap_or(&"").to_string();
            DnsRecord {
                name: words[1].to_owned(),
                kind,
                set,
                is_alias: words[0] == "ALIAS",
                values: vec![value],
                ..DnsRecord::default()
            }
        };
        let config_items = [("dns_txt_prefix".to_owned(), prefix.to_owned())].into();
        let owner = OwnerNames::of(&Cluster { id: "shop".into(), config_items, ..Cluster::default() });
        let (claimed, errors) = owner.records(&lines.iter().map(record).collect::<Vec<_>>());
        let records = claimed.into_iter().flat_map(|claimed| claimed.records);
        (
            records.map(|record| format!("{} {} {}", record.kind, record.name, record.set).trim().to_owned()).collect(),
            errors.len(),
        )
    }

    #[test]
    fn a_claim_covers_only_the_records_that_it_names() {
        for (prefix, zone, expected) in [
            ("", &["A w.x", "MX w.x", "TXT w.x shop"][..], &["A w.x"][..]),
            ("", &["A w.x", "AAAA w.x", "TXT a-w.x shop"], &["A w.x"]),
            ("", &["ALIAS w.x", "TXT cname-w.x shop", "TXT w.x shop"], &["A w.x"]),
            ("_dns.", &["CNAME w.x", "TXT _dns.cname-w.x shop"], &["CNAME w.x"]),
            ("", &["A w.x", "TXT a-w.x shop-2", "A v.x"], &[]),
            ("", &["A w.x", "TXT a-w.x shop-2", "TXT w.x shop"], &[]),
            ("", &["A a-w.x", "TXT a-w.x shop"], &["A a-w.x"]),
            ("", &["A w.x", "TXT a-w.x shop", "TXT _other.a-w.x shop-2"], &[]),
            ("", &["A w.x", "TXT a-w.x shop", "TXT a.w.x shop-2"], &[]),
            ("", &["A w.x", "TXT a-w.x shop", "TXT a-data-w.x shop-2", "TXT _other.a-v.w.x shop-2"], &["A w.x"]),
            ("%{record_type}.", &["A x", "AAAA x", "TXT a.x shop"], &["A x"]),
            ("_dns.", &["A x", "TXT _dns.a-gone.x shop"], &[]),
            ("", &["A *.x", "TXT a-*.x shop", "TXT a-gone.x shop"], &["A *.x"]),
            ("", &["A w.x 1", "A w.x 2", "TXT a-w.x shop 1", "TXT a-w.x shop-2 2"], &["A w.x 1"]),
            ("", &["A x", "TXT a-gone.x shop"], &[]),
        ] {
            assert_eq!(to_delete(prefix, zone), (expected.iter().map(ToString::to_string).collect(), 0), "{zone:?}");
        }
    }

    #[test]
    fn a_claim_that_cannot_be_read_for_sure_is_an_error_and_deletes_nothing() {
        assert_eq!(to_delete("", &["A w.x", "TXT txt-a-w.x shop", "TXT _dns.w.x shop", "TXT a.w.x shop"]), (vec![], 3));
        assert_eq!(to_delete("", &["A w.x", "A a-w.x", "TXT a-w.x shop"]), (vec![], 1));
        assert_eq!(to_delete("", &["A *.x", "TXT a-star.x shop"]), (vec![], 1));
    }
}
