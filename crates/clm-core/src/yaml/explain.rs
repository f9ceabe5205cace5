//! Puts serde's errors in the words of the file and not of Rust. A value may be a secret, so only keys are named.

use serde_saphyr::Error as Cause;
use serde_saphyr::budget::BudgetBreach;

use super::{Error, suggestion};

pub fn error(cause: &Cause, text: &str) -> Error {
    let (line, column) = cause.location().map_or((1, 1), |at| (at.line() as usize, at.column() as usize));
    let wanted = |what: &str| match key_before(text, line, column) {
        Some(key) => format!("{key}: {what} is needed here"),
        None => format!("{what} is needed here"),
    };
    let message = match innermost(cause) {
        Cause::SerdeUnknownField { field, expected, .. } => {
            format!("there is no key {field:?}{}", choice(field, expected))
        }
        Cause::SerdeUnknownVariant { variant, expected, .. } => {
            format!("{}{}", wanted("another word"), choice(variant, expected))
        }
        Cause::InvalidScalar { ty: "i32" | "i64", .. } => wanted("a whole number"),
        Cause::InvalidScalar { ty: "u32" | "u64", .. } => wanted("a whole number of 0 or more"),
        Cause::InvalidScalar { ty: "boolean", .. } => wanted("true or false"),
        Cause::Unexpected { expected: "string scalar" | "scalar", .. } => wanted("a single value"),
        Cause::Unexpected { expected: "sequence start", .. } => wanted("a list"),
        Cause::Unexpected { expected: "mapping start", .. } => wanted("a map"),
        Cause::Budget { breach: BudgetBreach::RecordedAnchorEvents { .. }, .. }
        | Cause::AliasReplayLimitExceeded { .. } => super::anchors_too_large(),
        other => {
            let message = other.render_with_formatter(&serde_saphyr::UserMessageFormatter);
            message.rsplit_once(" at line ").map_or(message.as_str(), |(message, _)| message).to_owned()
        }
    };
    with_cause(Error::at(line, message), text)
}

/// Text that is pasted from a web page has non-breaking spaces. To YAML they are letters, so it stumbles a line later.
pub fn with_cause(error: Error, text: &str) -> Error {
    const NO_BREAK: char = '\u{a0}';
    let is_misread = |line: &str| {
        let start = line.trim_start_matches([' ', '-']);
        let after_key = start.split_once(':').filter(|(key, _)| !key.contains([' ', '#'])).map(|(_, rest)| rest);
        start.starts_with(NO_BREAK) || after_key.is_some_and(|rest| rest.starts_with(NO_BREAK))
    };
    let mut nearby = (1..).zip(text.lines()).take(error.line).skip(error.line.saturating_sub(3));
    match nearby.find(|(_, line)| is_misread(line)) {
        Some((line, _)) => Error::at(line, "there is a non-breaking space here; replace it with an ordinary one"),
        None => error,
    }
}

fn innermost(cause: &Cause) -> &Cause {
    match cause {
        Cause::AliasError { error, .. } | Cause::WithSnippet { error, .. } => innermost(error),
        other => other,
    }
}

fn choice(word: &str, known: &[&str]) -> String {
    let hint = suggestion(word, known.iter().copied());
    if hint.is_empty() { format!("; use one of {}", known.join(", ")) } else { hint }
}

/// The key of the value that starts at this place, if it is on the same line. Both numbers count from 1.
fn key_before(text: &str, line: usize, column: usize) -> Option<&str> {
    let line = text.lines().nth(line.checked_sub(1)?)?;
    let (start, _) = line.char_indices().nth(column.checked_sub(1)?)?;
    let word = line[..start].trim_end().strip_suffix(':')?.rsplit([' ', '{', '[', ',']).next()?;
    Some(word.trim_matches(['"', '\''])).filter(|key| !key.is_empty())
}
