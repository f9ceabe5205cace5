//! Reads YAML by the 1.1 rules that Go's readers, and so existing channels, follow.

mod scalar;
mod tree;

use std::borrow::Cow;

use serde::de::DeserializeOwned;
use serde_saphyr::DuplicateKeyPolicy;

pub use tree::{Kind, Node, documents};

/// Nesting of maps and lists.
pub const MAX_DEPTH: usize = 100;
/// Nodes in one file, with aliases expanded.
pub const MAX_NODES: usize = 4_000_000;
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

/// UTF-8, or what a byte order mark names.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Error> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text),
        (text, _, true) => {
            let line = text.split('\u{fffd}').next().unwrap_or_default().matches('\n').count() + 1;
            Err(Error::at(line, "this is not UTF-8; save the file as UTF-8"))
        }
    }
}

/// Every document that is not empty. Where a string is wanted, an unquoted scalar keeps its spelling.
pub fn typed<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, Error> {
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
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
            max_merge_keys: MAX_NODES,
            max_total_scalar_bytes: MAX_BYTES,
            enforce_alias_anchor_ratio: false,
        },
    };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
        let message = message.rsplit_once(" at line ").map_or(message.as_str(), |(message, _)| message);
        Error::at(error.location().map_or(1, |location| location.line() as usize), message)
    })
}

/// The only document, or the default if there is none. A second one would be lost, so it is an error.
pub fn single<T: DeserializeOwned + Default>(text: &str) -> Result<T, Error> {
    let mut documents = typed::<serde_saphyr::Spanned<T>>(text)?.into_iter();
    let first = documents.next().map(|document| document.value).unwrap_or_default();
    match documents.next() {
        Some(second) => {
            Err(Error::at(second.referenced.line() as usize, "a second document starts here; use only one"))
        }
        None => Ok(first),
    }
}

/// `; did you mean "x"?` if one of `known` is close to `word`, else nothing.
pub fn suggestion<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let scored = known.into_iter().map(|name| (strsim::damerau_levenshtein(&word.to_lowercase(), name), name));
    let nearest = scored.min().filter(|(distance, _)| *distance <= 1 + word.len() / 4);
    nearest.map(|(_, name)| format!("; did you mean {name:?}?")).unwrap_or_default()
}
