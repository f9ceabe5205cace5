//! Keeps the passwords that a chart makes up. Two renderings of the same input differ in just those values.

use base64::prelude::{BASE64_STANDARD, Engine};
use clm_core::manifest::Manifest;
use serde_json::Value;

/// Two values that have this much in common, at their start and their end, are not random throughout.
const FIXED_TEXT: usize = 4;
/// A shorter password could stand in other text by chance.
const SHORTEST_EMBEDDED: usize = 8;

/// The entries of a Secret or a ConfigMap that are text.
fn entries(object: &Manifest) -> Vec<(String, String)> {
    if !object.is_secret() && object.kind() != "ConfigMap" {
        return Vec::new();
    }
    let mut entries = Vec::new();
    for map in ["data", "stringData"] {
        for (key, value) in object.object()[map].as_object().into_iter().flatten() {
            let text = value.as_str().unwrap_or_default();
            let text = if object.is_secret() && map == "data" { decode(text) } else { Some(text.to_owned()) };
            entries.extend(text.map(|text| (key.clone(), text)));
        }
    }
    entries
}

fn decode(text: &str) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(text).ok()?).ok()
}

fn is_pem(text: &str) -> bool {
    text.trim_start().starts_with("-----BEGIN")
}

fn is_random_throughout(one: &str, other: &str) -> bool {
    let start = one.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count();
    let end = one.bytes().rev().zip(other.bytes().rev()).take_while(|(a, b)| a == b).count();
    one != other && start + end < FIXED_TEXT
}

/// Runs of letters and digits, each with the character that ends it.
fn words(text: &str) -> Vec<&str> {
    text.split_inclusive(|c: char| !c.is_ascii_alphanumeric()).collect()
}

fn letters(word: &str) -> &str {
    word.trim_end_matches(|c: char| !c.is_ascii_alphanumeric())
}

/// A password inside fixed text, such as `token=abc`.
struct Embedded<'a> {
    /// What stands before it in its line, since the last password there.
    lead: String,
    fresh: [&'a str; 2],
}

/// `None` unless two renderings differ only in such passwords. A salted hash is none: it has to change with what it is of.
fn embedded<'a>(one: &'a str, other: &'a str) -> Option<Vec<Embedded<'a>>> {
    let ones = words(one);
    let others = words(other);
    let mut found = Vec::new();
    let mut lead = "\n".to_owned();
    for (one, other) in ones.iter().zip(&others) {
        if one == other {
            lead = if one.ends_with('\n') { "\n".to_owned() } else { lead + one };
            continue;
        }
        let fresh = [letters(one), letters(other)];
        if fresh[0].len() < SHORTEST_EMBEDDED || fresh[0].len() != fresh[1].len() || lead.contains("$2") {
            return None;
        }
        found.push(Embedded { lead: std::mem::replace(&mut lead, one[fresh[0].len()..].to_owned()), fresh });
    }
    (ones.len() == others.len()).then_some(found)
}

/// Each password that two renderings of an entry have, with the one that stands in its place in `live`.
fn counterparts(one: &str, other: &str, live: &str) -> Vec<([String; 2], String)> {
    if is_random_throughout(one, other) {
        return vec![([one.to_owned(), other.to_owned()], live.to_owned())];
    }
    let live = format!("\n{live}");
    let mut rest = live.as_str();
    let mut found = Vec::new();
    for Embedded { lead, fresh } in embedded(one, other).into_iter().flatten() {
        let Some((_, after)) = rest.split_once(&lead) else { continue };
        let kept = words(after).first().map_or("", |word| letters(word));
        if kept.len() >= SHORTEST_EMBEDDED {
            found.push((fresh.map(str::to_owned), kept.to_owned()));
        }
        rest = &after[kept.len()..];
    }
    found
}

/// The entries that differ between two renderings of one object, with both their values.
fn differing(first: &Manifest, second: &Manifest) -> impl Iterator<Item = (String, String, String)> {
    let pairs = entries(first).into_iter().zip(entries(second));
    pairs.filter(|(one, other)| one != other).map(|((key, one), (_, other))| (key, one, other))
}

fn replace_in(value: &mut Value, is_encoded: bool, fresh: &str, kept: &str) {
    match value {
        Value::String(text) if is_encoded => {
            if let Some(plain) = decode(text).filter(|plain| plain.contains(fresh)) {
                *text = BASE64_STANDARD.encode(plain.replace(fresh, kept));
            }
        }
        Value::String(text) if text.contains(fresh) => *text = text.replace(fresh, kept),
        Value::Array(items) => items.iter_mut().for_each(|item| replace_in(item, is_encoded, fresh, kept)),
        Value::Object(map) => map.values_mut().for_each(|item| replace_in(item, is_encoded, fresh, kept)),
        _ => {}
    }
}

/// Puts `kept` in place of the password `fresh`, which is under `key` in the Secret at `owner`.
fn substitute(objects: &mut [Manifest], owner: usize, key: &str, fresh: &str, kept: &str) {
    for (at, object) in objects.iter_mut().enumerate() {
        let is_secret = object.is_secret();
        for (field, value) in object.object_mut().as_object_mut().into_iter().flatten() {
            let is_encoded = is_secret && field == "data";
            if fresh.len() >= SHORTEST_EMBEDDED {
                replace_in(value, is_encoded, fresh, kept);
            } else if let Some(entry) = value.get_mut(key)
                && at == owner
                && !fresh.is_empty()
            {
                replace_in(entry, is_encoded, fresh, kept);
            }
        }
    }
}

/// The Secrets that have generated values.
pub fn secrets<'a>(first: &'a [Manifest], second: &[Manifest]) -> Vec<&'a Manifest> {
    first.iter().zip(second).filter(|(one, other)| one.is_secret() && one != other).map(|(one, _)| one).collect()
}

/// For a chart or values that have changed: gives `first` with the passwords that the `live` Secrets have. Certificates
/// are made anew, since their names may have changed.
///
/// The error names an entry that may have been computed from a password, such as its hash. Keeping the password would
/// leave the two at odds.
pub fn keep_passwords(first: &[Manifest], second: &[Manifest], live: &[Manifest]) -> Result<Vec<Manifest>, String> {
    let mut kept_first = first.to_vec();
    let mut kept_second = second.to_vec();
    for (at, (one, other)) in first.iter().zip(second).enumerate().filter(|(_, (one, _))| one.is_secret()) {
        let present = live.iter().find(|live| live.key() == one.key()).map(entries).unwrap_or_default();
        for (key, one, other) in differing(one, other).filter(|(_, one, _)| !is_pem(one)) {
            let Some((_, live)) = present.iter().find(|(name, _)| *name == key) else { continue };
            for ([one, other], kept) in counterparts(&one, &other, live) {
                substitute(&mut kept_first, at, &key, &one, &kept);
                substitute(&mut kept_second, at, &key, &other, &kept);
            }
        }
    }
    if kept_first == first {
        return Ok(kept_first);
    }
    for (one, other) in kept_first.iter().zip(&kept_second) {
        let is_unexplained = |(_, one, other): &(String, String, String)| {
            !is_random_throughout(one, other) && !is_pem(one) && embedded(one, other).is_none()
        };
        if let Some((key, ..)) = differing(one, other).find(is_unexplained) {
            return Err(format!("{key} in {one}"));
        }
    }
    Ok(kept_first)
}

/// For the same chart and values in a cluster that has changed: an object with generated values stays as it was.
pub fn keep_objects(first: &[Manifest], second: &[Manifest], before: &[Manifest]) -> Vec<Manifest> {
    let keep = |(at, one): (usize, &Manifest)| {
        let earlier = before.iter().find(|it| it.key() == one.key() && it.api_version() == one.api_version());
        match earlier {
            Some(earlier) if second.get(at) != Some(one) => earlier.clone(),
            _ => one.clone(),
        }
    };
    first.iter().enumerate().map(keep).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn secret(entries: &[(&str, &str)]) -> Vec<Manifest> {
        let data: Value = entries.iter().map(|(key, text)| (*key, BASE64_STANDARD.encode(text))).collect();
        let object = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "db"}, "data": data});
        vec![Manifest::new(String::new(), object).unwrap()]
    }

    fn with_url(password: &str, host: &str) -> Vec<Manifest> {
        secret(&[("password", password), ("url", &format!("db://app:{password}@{host}"))])
    }

    #[test]
    fn a_password_is_kept_wherever_it_stands_and_what_is_around_it_changes() {
        let kept = keep_passwords(&with_url("aaaaaaaa", "new"), &with_url("bbbbbbbb", "new"), &with_url("live", "old"));
        assert!(kept == Ok(with_url("live", "new")));
    }

    #[test]
    fn a_password_inside_other_text_is_kept_too_and_rotates_no_other() {
        let rendering = |password: &str, token: &str, host: &str| {
            secret(&[("password", password), ("conf", &format!("host={host}\ntoken={token};v=1\n"))])
        };
        let first = rendering("aaaaaaaa", "cccccccc", "new");
        let second = rendering("bbbbbbbb", "dddddddd", "new");
        let kept = keep_passwords(&first, &second, &rendering("live", "livetoken", "old"));
        assert!(kept == Ok(rendering("live", "livetoken", "new")));
    }

    #[test]
    fn a_password_is_not_kept_beside_a_hash_of_a_new_one() {
        let with_hash = |password: &str, hash: &str| secret(&[("password", password), ("htpasswd", hash)]);
        let first = with_hash("aaaaaaaa", "$2a$10$x");
        let second = with_hash("bbbbbbbb", "$2a$10$y");
        let kept = keep_passwords(&first, &second, &with_hash("live", "$2a$10$z"));
        assert_eq!(kept.err().as_deref(), Some("htpasswd in Secret db"));
        assert!(keep_passwords(&first, &second, &[]) == Ok(first));
    }
}
