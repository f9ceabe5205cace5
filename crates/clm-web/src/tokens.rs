//! The file of `--api-token-file`: one bare token, or a line of `NAME ROLE TOKEN` for each.

use std::path::Path;

use clm_core::secret::Secret;
use clm_core::yaml;
use hmac::{Hmac, Mac};
use serde::Serialize;
use sha2::Sha256;

const LONGEST_NAME: usize = 100;

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Read,
    Order,
}

/// Who has a token.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Holder {
    /// A bare token has none.
    pub name: Option<String>,
    pub role: Role,
}

impl Holder {
    /// Who an order is recorded as from. Only the token's name is proved.
    pub fn author(&self, claimed: &str) -> String {
        match (&self.name, claimed.trim()) {
            (None, _) => claimed.to_owned(),
            (Some(name), claimed) if claimed.is_empty() || claimed == name => name.clone(),
            (Some(name), claimed) => format!("{name} (for {claimed})"),
        }
    }
}

pub fn signer(key: &str, message: &[u8]) -> Option<Hmac<Sha256>> {
    Hmac::new_from_slice(key.as_bytes()).ok().map(|mac: Hmac<Sha256>| mac.chain_update(message))
}

/// In a time that does not tell how much of it was right.
pub fn is_same(given: &str, secret: &str) -> bool {
    signer(secret, given.as_bytes())
        .zip(signer(secret, secret.as_bytes()))
        .is_some_and(|(given, right)| given.verify(&right.finalize().into_bytes()).is_ok())
}

pub struct TokenList {
    entries: Vec<(Holder, Secret)>,
}

/// No fault quotes the line, since any word of it may be the token.
fn entry(words: &[&str], is_alone: bool) -> Result<(Holder, Secret), String> {
    let (holder, token) = match *words {
        [token] if is_alone => (Holder { name: None, role: Role::Order }, token),
        [name, ..] if name.len() > LONGEST_NAME => return Err(format!("a name has up to {LONGEST_NAME} bytes")),
        [name, role, token] => {
            let role = match role.to_lowercase().as_str() {
                "read" => Role::Read,
                "order" => Role::Order,
                _ => return Err("the role, which is the second word, must be read or order".to_owned()),
            };
            (Holder { name: Some(name.to_owned()), role }, token)
        }
        _ => return Err("write NAME ROLE TOKEN; only a file's sole token can do without a name and a role".to_owned()),
    };
    if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err("the token has a character that is not printable ASCII".to_owned());
    }
    Ok((holder, token.to_owned().into()))
}

/// Those before a comment. A token may begin with `#` where nothing else could be meant.
fn words<'a>(line: &'a str, text: &str) -> Vec<&'a str> {
    let is_all = !text.trim().contains(char::is_whitespace);
    let before_comment = |(at, word): &(usize, &str)| is_all || *at == 2 || !word.starts_with('#');
    line.split_whitespace().enumerate().take_while(before_comment).map(|(_, word)| word).collect()
}

impl TokenList {
    pub fn read(path: &Path) -> Result<Self, String> {
        let bytes = std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        let list = yaml::decode(&bytes).and_then(|text| Self::parse(&text));
        list.map_err(|error| format!("{}:{}: {}", path.display(), error.line, error.message))
    }

    fn parse(text: &str) -> Result<Self, yaml::Error> {
        let mut lines: Vec<(usize, Vec<&str>)> = (1..).zip(text.lines().map(|line| words(line, text))).collect();
        lines.retain(|(_, words)| !words.is_empty());
        let mut entries: Vec<(Holder, Secret)> = Vec::new();
        for (line, words) in &lines {
            let (holder, token) = entry(words, lines.len() == 1).map_err(|fault| yaml::Error::at(*line, fault))?;
            if entries.iter().any(|(_, other)| *other == token) {
                return Err(yaml::Error::at(*line, "an earlier line has the same token"));
            }
            entries.push((holder, token));
        }
        if entries.is_empty() { Err(yaml::Error::at(1, "the file has no token")) } else { Ok(Self { entries }) }
    }

    /// For a client, which can send only one.
    pub fn only(&self) -> Option<&Secret> {
        if let [(_, token)] = &self.entries[..] { Some(token) } else { None }
    }

    pub(crate) fn holder_of(&self, given: &str) -> Option<Holder> {
        self.entries.iter().find(|(_, token)| is_same(given, token.expose())).map(|(holder, _)| holder.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_has_one_bare_token_or_named_ones() {
        let holder = |text: &str, token: &str| TokenList::parse(text).ok().unwrap().holder_of(token);
        for text in ["#abc", " #abc\r\n\r\n"] {
            assert_eq!(holder(text, "#abc"), Some(Holder { name: None, role: Role::Order }));
        }
        let named = "# name role token\r\nci\torder  abc # the pipeline\r\n\nwall READ #def\n";
        assert_eq!(holder(named, "abc"), Some(Holder { name: Some("ci".into()), role: Role::Order }));
        assert_eq!(holder(named, "#def"), Some(Holder { name: Some("wall".into()), role: Role::Read }));
        assert_eq!([holder(named, "ci"), holder(named, "")], [None, None]);
    }

    #[test]
    fn a_fault_has_its_line_and_no_word_of_it() {
        for (text, line) in [
            ("ci hunter2", 1),
            ("ci hunter2 order", 1),
            ("ci order abc\nhunter2", 2),
            ("a read hunter2\nb order hunter2", 2),
            ("a read hunter2\u{200b}", 1),
            ("# none\n", 1),
        ] {
            let fault = TokenList::parse(text).err().unwrap();
            assert!(fault.line == line && !fault.message.contains("hunter2"), "{text}: {fault}");
        }
    }
}
