//! One seed picks a fleet, a policy and hours of faults. A referee holds the real engine to its promises.
//!
//! `CLM_SEEDS=0..10000` runs that range, or several with commas between, and `CLM_SEEDS=7..8 RUST_LOG=info` tells the story of one seed.
#![allow(clippy::unwrap_used)]

mod faults;
mod referee;
mod run;
mod scenario;

use std::collections::BTreeMap;
use std::sync::Mutex;

use run::Outcome;

const QUICK: std::ops::Range<u64> = 0..40;
/// Each of these once failed.
const RECENT_SEEDS: &[u64] = &[
    74, 96, 116, 148, 177, 435, 745, 791, 933, 1197, 1202, 1259, 1443, 1565, 2589, 2638, 2836, 3317, 3515, 3570, 3691,
    4190, 4246, 4595, 4895, 5148, 5238, 5442, 6048, 6063, 6694,
];
/// So did these, which do not draw the faults of `faults::NEWEST`.
const ONCE_FAILED: &[u64] = &[143, 319, 477, 510, 519, 713, 869, 1083, 1499, 1790, 2395, 2642, 2856, 3316];
/// So did these, which do not draw those of `faults::LATEST` either.
const MIDDLE_SEEDS: &[u64] = &[391, 685, 2162, 2494, 4010, 5584, 7370];
/// So did these, which do not draw those of `faults::LATER` either.
const EARLY_SEEDS: &[u64] = &[
    0, 7, 8, 9, 12, 27, 29, 45, 59, 64, 105, 109, 146, 184, 206, 219, 231, 245, 263, 270, 275, 278, 281, 405, 761, 818,
    822, 922, 1023, 1320, 1718, 2500, 2679, 3182, 3225, 4353, 4675, 5593, 5997, 6344, 6815,
];

/// On all cores. Gives how often each fault struck.
fn run_all(seeds: impl Iterator<Item = u64> + Send) -> BTreeMap<&'static str, usize> {
    let (seeds, results) = (Mutex::new(seeds), Mutex::new((Vec::new(), BTreeMap::new(), 0)));
    let next = || seeds.lock().unwrap().next();
    let work = || {
        while let Some(seed) = next() {
            let Outcome { broken, struck, .. } = run::seed(seed);
            broken.iter().take(2).for_each(|promise| eprintln!("seed {seed}: {promise}"));
            let (failed, total, count) = &mut *results.lock().unwrap();
            failed.extend((!broken.is_empty()).then_some(seed));
            struck.into_iter().for_each(|(fault, times)| *total.entry(fault).or_default() += times);
            *count += 1;
        }
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().map_or(1, usize::from)).for_each(|_| drop(scope.spawn(work)))
    });
    let (failed, struck, count) = results.into_inner().unwrap();
    eprintln!("{count} seeds, with {struck:?}");
    assert_eq!(failed, [0; 0], "these seeds broke a promise");
    struck
}

#[test]
fn the_promises_hold_and_the_fleet_converges() {
    let range = |text: &str| match text.split_once("..") {
        Some((from, to)) => from.parse().unwrap()..to.parse().unwrap(),
        None => 0..text.parse().unwrap(),
    };
    let asked: Option<Vec<_>> = std::env::var("CLM_SEEDS").ok().map(|text| text.split(',').map(range).collect());
    let struck = run_all(asked.clone().unwrap_or(vec![QUICK]).into_iter().flatten());
    let of_calls = [
        "crash",
        "crash after",
        "late effect",
        "lost reply",
        "throttling",
        "stale read",
        "broken watch",
        "expired credentials",
    ];
    let missed: Vec<_> = of_calls
        .into_iter()
        .chain(faults::NAMES)
        .chain(faults::LATER)
        .chain(faults::LATEST)
        .chain(faults::NEWEST)
        .filter(|fault| !struck.contains_key(fault))
        .collect();
    assert!(missed.is_empty() || asked.is_some(), "{missed:?} never struck");
}

#[test]
fn the_seeds_that_once_failed_pass() {
    run_all(
        EARLY_SEEDS
            .iter()
            .chain(MIDDLE_SEEDS)
            .chain(ONCE_FAILED)
            .chain(RECENT_SEEDS)
            .copied()
            .filter(|seed| !QUICK.contains(seed)),
    );
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..4 {
        let first = run::seed(seed).trace;
        assert!(first.len() > 20 && first == run::seed(seed).trace, "seed {seed}");
    }
}
