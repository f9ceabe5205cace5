//! Finds what a chart makes of secret values, by rendering it with stand-ins too. Whatever differs is secret.

use std::collections::BTreeSet;

use clm_core::manifest::Manifest;
use clm_core::secret::MASK;
use clm_render::sops::STAND_IN;
use serde_json::Value;

use crate::Task;

/// Where an object holds data, and not names or settings.
const DATA_FIELDS: [&str; 7] = ["annotations", "args", "binaryData", "command", "data", "stringData", "value"];

/// The values, with a stand-in for each that has a secret in it.
pub fn with_stand_ins(task: &Task, values: &Value) -> Value {
    match values {
        Value::String(text) if task.has_secret_in(text) => STAND_IN.into(),
        Value::Number(number) if task.has_secret_in(&number.to_string()) => 1.into(),
        Value::Array(items) => items.iter().map(|item| with_stand_ins(task, item)).collect(),
        Value::Object(map) => map.iter().map(|(key, value)| (key.clone(), with_stand_ins(task, value))).collect(),
        other => other.clone(),
    }
}

fn collect_lines(value: &Value, is_wanted: bool, lines: &mut BTreeSet<String>) {
    match value {
        Value::Object(map) => {
            map.iter().for_each(|(key, it)| collect_lines(it, is_wanted || DATA_FIELDS.contains(&key.as_str()), lines));
        }
        Value::Array(items) => items.iter().for_each(|item| collect_lines(item, is_wanted, lines)),
        Value::String(text) if is_wanted => lines.extend(text.lines().map(|line| line.trim().to_owned())),
        Value::Number(number) if is_wanted => drop(lines.insert(number.to_string())),
        _ => {}
    }
}

/// The lines that only the real rendering has. If there is none with stand-ins, all its data may be secret. A plan
/// never shows a Secret's own.
pub fn secret_lines(real: &[Manifest], with_stand_ins: Option<&[Manifest]>) -> Vec<String> {
    let mut lines = BTreeSet::new();
    let mut harmless = BTreeSet::new();
    for object in real.iter().filter(|object| !object.is_secret() && !object.is_definition()) {
        collect_lines(object.object(), with_stand_ins.is_some(), &mut lines);
    }
    with_stand_ins.into_iter().flatten().for_each(|object| collect_lines(object.object(), true, &mut harmless));
    lines.difference(&harmless).cloned().collect()
}

/// Keeps of Helm's complaint the words that it also has with stand-ins.
pub fn harmless_words(complaint: &str, with_stand_ins: Option<&str>) -> String {
    let Some(harmless) = with_stand_ins else {
        return "it fails only with its decrypted values, which helm's words may quote; try them with `helm template`"
            .to_owned();
    };
    let harmless: BTreeSet<&str> = harmless.split_whitespace().collect();
    let mut words: Vec<&str> =
        complaint.split_whitespace().map(|it| if harmless.contains(it) { it } else { MASK }).collect();
    words.dedup_by(|one, other| *one == MASK && *other == MASK);
    words.join(" ")
}
