//! What a release has stored opens whole in every later one. The fixture never changes.

use clm_core::state::{FORMAT, State};
use serde_json::Value;

fn is_within(old: &Value, new: &Value) -> bool {
    match (old, new) {
        (Value::Object(old), _) => old.iter().all(|(key, value)| is_within(value, &new[key])),
        (Value::Array(old), Value::Array(new)) => {
            old.len() == new.len() && old.iter().zip(new).all(|(old, new)| is_within(old, new))
        }
        _ => old == new,
    }
}

#[test]
fn format_1_loses_nothing_on_its_way_through() {
    let stored = include_bytes!("data/state-format-1.json");
    let mut saved: Value = serde_json::from_slice(&State::decode(stored).unwrap().encode().unwrap()).unwrap();
    saved["format"] = 1.into();
    assert!(is_within(&serde_json::from_slice(stored).unwrap(), &saved), "{saved:#}");
}

#[test]
fn a_format_that_no_release_has_written_is_refused() {
    for (format, words) in [(0, "it is damaged"), (FORMAT + 1, "run a newer clm")] {
        assert!(State::decode(format!("{{\"format\": {format}}}").as_bytes()).unwrap_err().contains(words));
    }
}
