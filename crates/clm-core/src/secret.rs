//! Keeps secrets out of logs and errors.

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};

/// Text that `Debug` does not show.
#[derive(Clone, PartialEq, Eq)]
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

/// As it is, as JSON and Go quote it, and as it stands in a URL's query.
fn spellings(text: &str) -> [String; 4] {
    let quoted = serde_json::Value::from(text).to_string();
    let quoted = quoted[1..quoted.len() - 1].to_owned();
    let for_html = quoted.replace('&', r"\u0026").replace('<', r"\u003c").replace('>', r"\u003e");
    let in_query = |byte: u8| match byte {
        b' ' => "+".to_owned(),
        _ if byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte) => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    [text.to_owned(), quoted, for_html, text.bytes().map(in_query).collect()]
}

/// What the base64 of a longer text has in common with the secret's, at each of the three positions that it can have.
fn within_base64(secret: &str) -> impl Iterator<Item = String> {
    const SHORTEST: usize = 6;
    let parts = (0..3).filter_map(|skipped| secret.as_bytes().get(skipped..));
    parts.filter(|part| part.len() >= SHORTEST).map(|part| BASE64_STANDARD.encode(&part[..part.len() / 3 * 3]))
}

/// Masks known secrets in text from elsewhere, such as an API server's complaint that quotes a value.
#[derive(Debug, Clone, Default)]
pub struct Redactor(Vec<Secret>);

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
        self.0.sort_by(|one, other| other.0.len().cmp(&one.0.len()).then_with(|| one.0.cmp(&other.0)));
        self.0.dedup();
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn mask(&self, text: &str) -> String {
        self.0.iter().fold(text.to_owned(), |text, secret| text.replace(secret.expose(), MASK))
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
        assert!(!format!("{redactor:?}").contains("hunter2"));
    }
}
