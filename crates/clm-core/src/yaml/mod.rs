//! Reads YAML by the 1.1 rules that Go's readers, and so existing channels, follow.

mod explain;
mod scalar;
mod tree;

use std::borrow::Cow;

use serde::de::DeserializeOwned;
use serde_saphyr::{DuplicateKeyPolicy, NonFiniteFloatPolicy};

pub use tree::{Kind, Node, Reader, documents};

/// Nesting of maps and lists.
pub const MAX_DEPTH: usize = 100;
/// Nodes in one file, with aliases expanded.
pub const MAX_NODES: usize = 2_000_000;
/// The same in a file of settings. Serde's reader copies what an alias stands for, which takes far longer.
pub const MAX_TYPED_NODES: usize = 200_000;
/// Anchors in one file.
pub const MAX_ANCHORS: usize = 100_000;
/// Values within anchors, where serde's reader records them. A list or a map counts twice.
pub(crate) const MAX_ANCHORED: usize = 1_000_000;
/// Text in one file, with aliases expanded.
pub const MAX_BYTES: usize = 64 << 20;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct Error {
    /// Counted from 1.
    pub line: usize,
    pub message: String,
}

impl Error {
    pub fn at(line: usize, message: impl Into<String>) -> Self {
        Self { line, message: message.into() }
    }
}

pub(crate) fn anchors_too_large() -> String {
    format!("the anchors hold too many values: more than {MAX_ANCHORED}, with aliases expanded")
}

/// UTF-8, or UTF-16 that has a byte order mark or starts with two Latin characters.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Error> {
    let encoding = match bytes {
        [1..=127, 0, 1..=255, 0, ..] => encoding_rs::UTF_16LE,
        [0, 1..=127, 0, 1..=255, ..] => encoding_rs::UTF_16BE,
        _ => encoding_rs::UTF_8,
    };
    match encoding.decode(bytes) {
        (text, _, false) => Ok(text),
        (text, _, true) => {
            let line = text.split('\u{fffd}').next().unwrap_or_default().matches('\n').count() + 1;
            Err(Error::at(line, "this is not UTF-8; save the file as UTF-8"))
        }
    }
}

/// Every document that is not empty. Where a string is wanted, an unquoted scalar keeps its spelling.
pub fn typed<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, Error> {
    Reader::for_settings().documents(text)?;
    deserialize(text)
}

/// For text that a [`Reader`] has found to be within its limits.
fn deserialize<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, Error> {
    let options = serde_saphyr::options! {
        // The parser would hold them back as it looks ahead, and give up after a few in a row.
        emit_comments: false,
        legacy_octal_numbers: true,
        // A short commit id can look like a number that is too large, also under a key that is passed over.
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        // A snippet would print the secrets beside the mistake.
        with_snippet: false,
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MAX_NODES },
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_nodes: MAX_NODES,
            max_events: 2 * MAX_NODES,
            max_aliases: MAX_NODES,
            max_anchors: MAX_NODES,
            max_recorded_anchor_events: MAX_ANCHORED,
            max_merge_keys: MAX_NODES,
            max_total_scalar_bytes: MAX_BYTES,
            enforce_alias_anchor_ratio: false,
        },
    };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| explain::error(&error, text))
}

/// The only document, or the default if there is none. A second one would be lost, so it is an error, and so is a
/// top-level key that is given twice.
pub fn single<T: DeserializeOwned + Default>(text: &str) -> Result<T, Error> {
    for root in Reader::for_settings().documents(text)? {
        root.repeated_keys().next().map_or(Ok(()), |key| Err(key.given_twice()))?;
    }
    deserialize_single(text)
}

/// For text that a [`Reader`] has found to be within its limits.
pub(crate) fn deserialize_single<T: DeserializeOwned + Default>(text: &str) -> Result<T, Error> {
    let mut documents = deserialize::<serde_saphyr::Spanned<T>>(text)?.into_iter();
    let first = documents.next().map(|document| document.value).unwrap_or_default();
    match documents.next() {
        Some(second) => {
            Err(Error::at(second.referenced.line() as usize, "a second document starts here; use only one"))
        }
        None => Ok(first),
    }
}

/// The closest of `known` that is at most `most_edits` from `word`, whatever their case.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>, most_edits: usize) -> Option<&'a str> {
    let length = word.chars().count();
    let word = word.to_lowercase();
    let alike = known.into_iter().filter(|name| name.chars().count().abs_diff(length) <= most_edits);
    let scored = alike.map(|name| (strsim::osa_distance(&word, &name.to_lowercase()), name));
    scored.min().filter(|(edits, _)| *edits <= most_edits).map(|(_, name)| name)
}

/// The one of `known` that `word` is likely a misspelling of.
pub fn meant<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    nearest(word, known, 1 + word.len() / 4)
}

/// `; did you mean "x"?` if one of `known` is close to `word`, else nothing.
pub fn suggestion<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    meant(word, known).map(|name| format!("; did you mean {name:?}?")).unwrap_or_default()
}
