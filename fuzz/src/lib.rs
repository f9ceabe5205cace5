//! What must hold of the template, window and quantity parsers for any text. A breach is a panic.

use std::sync::Arc;

use clm_core::calendar::{self, Opening};
use clm_core::cluster::{Cluster, NodePool};
use clm_render::{Facts, Library, cluster_value, pool_value};
use gotemplate::{Error, Functions, Template, Value};
use jiff::{SignedDuration, Timestamp};

/// With a cluster, a pool and all of a channel's functions.
pub fn render(source: &str) -> Result<Vec<u8>, Error> {
    let (facts, pool) = (Facts::default(), NodePool { name: "a".to_owned(), max_size: 3, ..NodePool::default() });
    let config_items = [("key".to_owned(), "a=b:NoSchedule,10.0.0.0/16".to_owned())].into();
    let cluster =
        Arc::new(Cluster { id: "one".into(), node_pools: vec![pool.clone()], config_items, ..Cluster::default() });
    let fields = [("Cluster", cluster_value(cluster.clone(), [cluster].into())), ("NodePool", pool_value(&pool))];
    let (root, library) = (Value::map(fields), Library::new(&facts));
    Template::parse(source, &library)?.render(&root, &library)
}

pub fn template(source: &str) {
    let result = render(source);
    match &result {
        Ok(output) => assert!(source.contains("{{") || output == source.as_bytes(), "plain text was changed"),
        Err(error) => {
            assert!((1..=source.split('\n').count()).contains(&(error.line as usize)), "{error} is in no line")
        }
    }
    assert!(result == render(source), "two renderings differ");
}

pub fn is_open(windows: &[calendar::Window], at: Timestamp) -> bool {
    matches!(calendar::consult(windows, &[], at), Opening::Open(_))
}

/// Each answer holds until the time that it gives, also across both changes of daylight saving and a leap day.
pub fn window(text: &str) {
    let Ok(windows) = calendar::windows(text) else { return };
    for start in ["2027-03-27T23:30:00Z", "2027-10-30T23:30:00Z", "2028-02-28T12:00:00Z"] {
        let mut now: Timestamp = start.parse().unwrap_or_default();
        for _ in 0..3 {
            let (was_open, until) = match calendar::consult(&windows, &[], now) {
                Opening::Open(until) => (true, until),
                Opening::Shut(wait) => (false, wait.until),
            };
            let Some(until) = until else { break };
            assert!(until > now, "at {now}, it says to ask again at {until}");
            for between in [until - SignedDuration::from_secs(1), now + until.duration_since(now) / 2] {
                assert_eq!(is_open(&windows, between.max(now)), was_open, "it changes between {now} and {until}");
            }
            assert!(was_open || is_open(&windows, until), "it does not open at {until}");
            now = until;
        }
    }
}

pub fn sum(quantities: &[&str]) -> Option<String> {
    let (facts, arguments) = (Facts::default(), quantities.iter().map(|text| Value::from(*text)).collect::<Vec<_>>());
    Some(Library::new(&facts).call("sumQuantities", &arguments).ok()?.as_str().ok()?.to_owned())
}

/// What is printed reads back as the same amount, in the same spelling once it has been through twice.
pub fn quantity(text: &str) {
    let facts = Facts::default();
    for (function, factor) in [("scaleQuantity", 0.5), ("scaleQuantity", 1e30), ("kubernetesSizeToKiloBytes", 1.5)] {
        Library::new(&facts).call(function, &[text.into(), Value::Float(factor)]).ok();
    }
    let Some(printed) = sum(&[text]) else { return };
    let negated = printed.strip_prefix('-').map_or(format!("-{printed}"), str::to_owned);
    assert_eq!(sum(&[text, &negated]).as_deref(), Some("0"), "{text} is printed as {printed}");
    let again = sum(&[&printed]).unwrap_or_default();
    assert_eq!(sum(&[&again]), Some(again.clone()));
}
