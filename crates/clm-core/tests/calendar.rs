//! Windows, freezes, and the policy file that has them.
#![allow(clippy::unwrap_used)]

use clm_core::calendar::{Opening, consult, windows};
use clm_core::policy::Policy;
use jiff::Timestamp;

fn utc(text: &str) -> Timestamp {
    format!("2027-{text}:00Z").parse().unwrap()
}

/// `open until …` or `shut until …`, in UTC.
fn state(window: &str, now: &str) -> String {
    let (word, until) = match consult(&windows(window).unwrap(), &[], utc(now)) {
        Opening::Open(until) => ("open", until),
        Opening::Shut(wait) => ("shut", wait.until),
    };
    format!("{word} until {}", until.unwrap().strftime("%m-%dT%R"))
}

#[test]
fn a_window_over_midnight_belongs_to_the_day_on_which_it_opens() {
    for window in ["Mon 21:00-05:00", "cron(0 21 * * 1) 8h", "monday 21:00-05:00 UTC"] {
        for (now, expected) in [
            ("03-01T22:49", "open until 03-02T05:00"),
            ("03-02T00:49", "open until 03-02T05:00"),
            ("03-01T00:49", "shut until 03-01T21:00"),
            ("03-01T12:00", "shut until 03-01T21:00"),
            ("03-01T21:00", "open until 03-02T05:00"),
            ("03-02T05:00", "shut until 03-08T21:00"),
            ("03-04T22:00", "shut until 03-08T21:00"),
        ] {
            assert_eq!(state(window, now), expected, "{window} at {now}");
        }
    }
    assert_eq!(state("Fri-Mon 00:00-24:00", "03-07T12:00"), "open until 03-08T00:00");
    assert_eq!(state("cron(0 9 * * 0) 1h; Sat 09:00-10:00", "03-06T11:00"), "shut until 03-07T09:00");
}

#[test]
fn local_times_follow_daylight_saving() {
    for (window, now, expected) in [
        ("Mon-Sun 09:00-10:00 Europe/Berlin", "01-04T00:00", "shut until 01-04T08:00"),
        ("Mon-Sun 09:00-10:00 Europe/Berlin", "07-05T00:00", "shut until 07-05T07:00"),
        // 02:30 is skipped on 28 March, and comes twice on 31 October.
        ("Sun 02:30-04:00 Europe/Berlin", "03-27T00:00", "shut until 03-28T01:00"),
        ("cron(30 2 * * *) 1h Europe/Berlin", "03-28T01:00", "open until 03-28T02:00"),
        ("Sun 02:10-02:50 Europe/Berlin", "03-27T00:00", "shut until 04-04T00:10"),
        ("Sun 02:15-02:45 Europe/Berlin", "10-30T00:00", "shut until 10-31T00:15"),
        ("Sun 02:15-02:45 Europe/Berlin", "10-31T01:00", "open until 10-31T01:45"),
        ("cron(30 2 * * *) 10m Europe/Berlin", "10-31T00:45", "shut until 11-01T01:30"),
    ] {
        assert_eq!(state(window, now), expected, "{window} at {now}");
    }
}

#[test]
fn a_bad_window_is_named() {
    for window in [
        "",
        "always",
        "Mon",
        "Mun 01:00-02:00",
        "Mon 25:00-02:00",
        "Mon 01:00-01:00",
        "Mon 01:00-02:00 CEST+",
        "Mon 1-2",
        "cron(0 22 * *) 1h",
        "cron(0 22 * * *)",
        "cron(61 * * * *) 1h",
        "cron(0 0 30 2 *) 1h",
        "cron(0 0 * * *) 0",
    ] {
        assert!(windows(window).unwrap_err().contains(&format!("{window:?}")), "{window}");
    }
}

#[test]
fn a_freeze_has_both_its_days_in_its_own_zone() {
    let text = "stages: [{name: a, match: {}}]\nfreezes: [{name: sale, from: 2027-11-25, until: 2027-11-29, timezone: Europe/Berlin}]";
    let freeze = Policy::parse("policy", text.as_bytes()).unwrap().freezes.remove(0);
    assert_eq!((freeze.from, freeze.until), (utc("11-24T23:00"), utc("11-29T23:00")));
    let Opening::Shut(wait) = consult(&windows("Mon-Thu 22:00-04:00").unwrap(), &[&freeze], utc("11-25T12:00")) else {
        panic!("it is frozen")
    };
    assert_eq!(wait.until, Some(utc("11-29T23:00")));
}

#[test]
fn a_bad_policy_names_its_line_and_its_key() {
    for (stage, words) in [
        ("soke: 1h", "did you mean \"soak\""),
        ("soak: 1", "soak: \"1\" is not a duration"),
        ("soak:", "soak: a single value"),
        ("windows: []", "windows is empty"),
        ("windows: ['Mon 01:00-02:00 Europe/Bonn']", "Europe/Bonn"),
        ("approval: yes", "neither manual nor automatic"),
        ("max_concurrent: 0", "would update nothing"),
        ("gates: [{prometheus: {url: 'http://p'}}]", "query is missing"),
        ("match: {enviroment: test}", "did you mean \"environment\""),
        ("match: {environment: }", "environment: a single value"),
    ] {
        let fault =
            Policy::parse("p.yaml", format!("stages:\n- name: a\n  match: {{}}\n  {stage}\n").as_bytes()).unwrap_err();
        assert!(fault.starts_with("p.yaml:") && fault.contains(words), "{fault}");
    }
}

#[test]
fn a_cluster_is_in_the_first_stage_that_matches() {
    let stages = ["id: 'a*:*-1'", "region: [x, eu], channel: beta", "config_items: {tier: 1.10}", "environment: no"]
        .map(|terms| format!("- {{name: \"{terms}\", match: {{{terms}}}}}\n"));
    let policy = Policy::parse("policy", format!("stages:\n{}", stages.concat()).as_bytes()).unwrap();
    let records = [
        "id: 'aws:kube-1', environment: no",
        "id: 'aws:kube-11', region: eu, channel: beta",
        "id: c, region: eu, config_items: {tier: 1.10}",
        "id: d, environment: no",
        "id: e",
    ];
    let listing =
        clm_core::registry::parse_file("registry", format!("clusters: [{{{}}}]", records.join("}, {")).as_bytes())
            .unwrap();
    assert_eq!(
        listing.entries.iter().map(|entry| policy.stage_of(&entry.cluster)).collect::<Vec<_>>(),
        [Some(0), Some(1), Some(2), Some(3), None]
    );
}
