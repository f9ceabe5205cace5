//! For fields that a registry or a manifest may give as null.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};

use crate::Strings;

/// Null means the same as absent.
pub fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(input: D) -> Result<T, D::Error> {
    Option::deserialize(input).map(Option::unwrap_or_default)
}

/// A flat map in which null is the empty string.
pub fn strings<'de, D: Deserializer<'de>>(input: D) -> Result<Strings, D::Error> {
    let entries: BTreeMap<String, Option<String>> = or_default(input)?;
    Ok(entries.into_iter().map(|(key, value)| (key, value.unwrap_or_default())).collect())
}
