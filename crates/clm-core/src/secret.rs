//! Keeps secrets out of logs and errors.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;

use base64::prelude::{BASE64_STANDARD, Engine};

/// Text that `Debug` does not show.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Secret(String);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(MASK)
    }
}

pub const MASK: &str = "<secret>";

fn json_quoted(text: &str) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}

/// As Go's `%q` has it, which is how the API server quotes a value.
fn go_quoted(text: &str) -> String {
    // Rust escapes an accent only at the start of a text.
    let is_printable = |c: char| c == '\'' || format!("a{c}").escape_debug().count() == 2;
    let escape = |c: char| match (c, "\x07\x08\t\n\x0b\x0c\r\"\\".find(c)) {
        (_, Some(at)) => format!("\\{}", &"abtnvfr\"\\"[at..=at]),
        _ if is_printable(c) => c.to_string(),
        ('\0'..='\x7f', _) => format!("\\x{:02x}", u32::from(c)),
        ('\0'..='\u{ffff}', _) => format!("\\u{:04x}", u32::from(c)),
        _ => format!("\\U{:08x}", u32::from(c)),
    };
    text.chars().map(escape).collect()
}

/// As it is, as it stands in a URL's query, and as JSON, Go and Rust quote it, once or twice.
fn spellings(text: &str) -> Vec<String> {
    let json = json_quoted(text);
    let rust = format!("{text:?}");
    let for_html = json.replace('&', r"\u0026").replace('<', r"\u003c").replace('>', r"\u003e");
    let once = [json, for_html, go_quoted(text), rust[1..rust.len() - 1].to_owned()];
    let twice = once.each_ref().map(|quoted| json_quoted(quoted));
    let in_query = |byte: u8| match byte {
        b' ' => "+".to_owned(),
        _ if byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte) => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    [text.to_owned(), text.bytes().map(in_query).collect()].into_iter().chain(once).chain(twice).collect()
}

/// What the base64 of a longer text has in common with the secret's, at each of the three positions that it can have.
fn within_base64(secret: &str) -> impl Iterator<Item = String> {
    const SHORTEST: usize = 6;
    let parts = (0..3).filter_map(|skipped| secret.as_bytes().get(skipped..));
    parts.filter(|part| part.len() >= SHORTEST).map(|part| BASE64_STANDARD.encode(&part[..part.len() / 3 * 3]))
}

/// Masks known secrets in text from elsewhere, such as an API server's complaint that quotes a value.
#[derive(Debug, Clone, Default)]
pub struct Redactor(BTreeSet<Secret>);

impl Redactor {
    /// Masking shorter text would garble messages, and give the text away by where the mask stands.
    const SHORTEST: usize = 4;

    /// Covers the secret as it is, encoded, decoded, quoted, and line by line, since templates do all of these.
    pub fn learn(&mut self, secret: &str) {
        let decoded = BASE64_STANDARD.decode(secret.trim()).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        for form in [Some(secret.to_owned()), Some(BASE64_STANDARD.encode(secret)), decoded].into_iter().flatten() {
            for line in form.lines().map(str::trim).filter(|line| line.len() >= Self::SHORTEST) {
                self.0.extend(spellings(line).into_iter().map(Secret));
            }
        }
        self.0.extend(within_base64(secret).map(Secret));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_in(&self, text: &str) -> bool {
        self.0.iter().any(|secret| text.contains(secret.expose()))
    }

    /// Where in the text there are secrets, in bytes.
    pub fn places(&self, text: &str) -> Vec<Range<usize>> {
        let found = self.0.iter().flat_map(|secret| text.match_indices(secret.expose()));
        found.map(|(at, secret)| at..at + secret.len()).collect()
    }

    /// Secrets that overlap get one mask, so that hiding one does not leave the rest of the other.
    pub fn mask(&self, text: &str) -> String {
        let mut places = self.places(text);
        places.sort_by_key(|place| place.start);
        let mut masked = String::new();
        let mut done = 0;
        for Range { start, end } in places {
            if start >= done {
                masked.extend([&text[done..start], MASK]);
            }
            done = done.max(end);
        }
        masked + &text[done..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_masked_in_each_of_its_forms() {
        let mut redactor = Redactor::default();
        redactor.learn("hunter2");
        redactor.learn("c3dvcmRmaXNo");
        assert_eq!(redactor.mask("hunter2 aHVudGVyMg== swordfish ok"), "<secret> <secret> <secret> ok");
        redactor.learn("top/secret&<\"1");
        assert_eq!(redactor.mask(r#"top/secret\u0026\u003c\"1 top%2Fsecret%26%3C%221"#), "<secret> <secret>");
        for start in ["a:", "ab:", "abc:"] {
            assert!(redactor.mask(&BASE64_STANDARD.encode(format!("{start}top/secret&<\"1@host"))).contains(MASK));
        }
        redactor.learn("a\"b\u{a0}\x01'é");
        assert_eq!(redactor.mask(r#""a\"b\u00a0\x01'é" "a\\\"b\\u00a0\\x01'é""#), r#""<secret>" "<secret>""#);
        redactor.learn("ter2-and-more");
        assert_eq!(redactor.mask("hunter2-and-more"), MASK);
        assert!(!format!("{redactor:?}").contains("hunter2"));
    }
}
