//! Label selectors, and their text as kubectl takes it.

use std::str::FromStr;

use crate::Strings;

#[derive(Debug, Clone, PartialEq)]
pub enum Requirement {
    In(String, Vec<String>),
    NotIn(String, Vec<String>),
    Exists(String),
    Absent(String),
}

/// An empty one selects everything.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Selector(pub Vec<Requirement>);

impl Selector {
    pub fn of_labels(labels: impl IntoIterator<Item = (String, String)>) -> Self {
        Self(labels.into_iter().map(|(key, value)| Requirement::In(key, vec![value])).collect())
    }

    pub fn matches(&self, labels: &Strings) -> bool {
        self.0.iter().all(|requirement| match requirement {
            Requirement::In(key, values) => labels.get(key).is_some_and(|value| values.contains(value)),
            Requirement::NotIn(key, values) => !labels.get(key).is_some_and(|value| values.contains(value)),
            Requirement::Exists(key) => labels.contains_key(key),
            Requirement::Absent(key) => !labels.contains_key(key),
        })
    }

    pub fn names(&self, label: &str) -> bool {
        use Requirement::{Absent, Exists, In, NotIn};
        self.0.iter().any(|(In(key, _) | NotIn(key, _) | Exists(key) | Absent(key))| key == label)
    }

    /// Whether it selects all that `other` does, whatever the labels are.
    pub fn includes(&self, other: &Self) -> bool {
        self.0.iter().all(|requirement| other.0.contains(requirement))
    }
}

fn word(text: &str, also: &str) -> Option<String> {
    let text = text.trim();
    text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c) || also.contains(c)).then(|| text.to_owned())
}

fn requirement(text: &str) -> Option<Requirement> {
    let key = |text: &str| word(text, "/").filter(|key| !key.is_empty());
    let value = |text: &str| word(text, "");
    if let Some((head, list)) = text.strip_suffix(')').and_then(|text| text.split_once('(')) {
        let values = list.split(',').map(value).collect::<Option<_>>()?;
        return match head.split_whitespace().collect::<Vec<_>>()[..] {
            [name, "in"] => Some(Requirement::In(key(name)?, values)),
            [name, "notin"] => Some(Requirement::NotIn(key(name)?, values)),
            _ => None,
        };
    }
    if let Some((name, unwanted)) = text.split_once("!=") {
        return Some(Requirement::NotIn(key(name)?, vec![value(unwanted)?]));
    }
    if let Some((name, wanted)) = text.split_once("==").or(text.split_once('=')) {
        return Some(Requirement::In(key(name)?, vec![value(wanted)?]));
    }
    match text.strip_prefix('!') {
        Some(name) => key(name).map(Requirement::Absent),
        None => key(text).map(Requirement::Exists),
    }
}

impl FromStr for Selector {
    type Err = String;

    /// An empty text is an error, since selecting everything is seldom what was meant.
    fn from_str(text: &str) -> Result<Self, String> {
        let mut is_in_list = false;
        let terms = text.split(|c| {
            is_in_list = c == '(' || is_in_list && c != ')';
            c == ',' && !is_in_list
        });
        let requirements: Option<Vec<_>> = terms.map(|term| requirement(term.trim())).collect();
        requirements.map(Self).ok_or_else(|| format!("{text:?} is no label selector, such as pool=workers"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_what_kubectl_does() {
        let labels = Strings::from([("pool".into(), "a".into()), ("example.org/role".into(), String::new())]);
        for (text, matches) in [
            ("pool=a", true),
            (" pool == a , example.org/role\n", true),
            ("example.org/role=", true),
            ("pool in (b, a),!gpu", true),
            ("pool notin (a),example.org/role", false),
            ("pool!=a", false),
            ("zone!=a", true),
            ("! pool", false),
        ] {
            assert_eq!(text.parse::<Selector>().map(|it| it.matches(&labels)), Ok(matches), "{text}");
        }
        for text in ["", " ", "pool: a", "pool=a,", "=a", "pool=a b", "pool in a", "pool in (a", "pool=\"a\""] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }
}
