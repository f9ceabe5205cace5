//! Recognises files that SOPS has encrypted, and tells the secrets in them from the rest. The engine runs `sops`.

use std::collections::BTreeSet;

use clm_core::yaml;

use crate::addons::DIRECTORY;
use crate::items::ITEM_FILES;

/// An item that starts with this is the base64 of a file that SOPS has encrypted as binary.
pub const ITEM_PREFIX: &str = "sops:";
/// Every encrypted value starts with this.
pub const CIPHERTEXT: &str = "ENC[AES256_GCM,";
/// `<secret>` in base64, so that a template can decode it as it would the real value.
pub const STAND_IN: &str = "PHNlY3JldD4=";

const INI_SECTION: &str = "\n[sops]\n";

/// By the names that `sops` has for them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Yaml,
    Json,
    Dotenv,
    Ini,
    Binary,
}

pub struct Encrypted {
    pub format: Format,
    pub text: String,
}

/// Whether a file is a template that may be encrypted.
pub fn may_be_encrypted(path: &str) -> bool {
    let is_in = |directory: &str, depth: usize| {
        path.strip_prefix(directory).is_some_and(|rest| rest.starts_with('/') && rest.matches('/').count() == depth)
    };
    let is_yaml = path.ends_with(".yaml") || path.ends_with(".yml");
    ITEM_FILES.contains(&path) || is_yaml && (is_in(DIRECTORY, 1) || is_in("cluster/manifests", 2))
}

/// Its keys and its values.
fn scalars<'a>(node: &'a yaml::Node, has_keys: bool, found: &mut Vec<&'a yaml::Node>) {
    found.extend(node.text().map(|_| node));
    node.items().iter().for_each(|item| scalars(item, has_keys, found));
    for (key, value) in node.entries() {
        if has_keys {
            found.push(key.as_ref());
        }
        scalars(value, has_keys, found);
    }
}

impl Encrypted {
    /// `None` for any other file. A SopsSecret is one: an operator in the cluster decrypts it.
    pub fn recognise(path: &str, bytes: &[u8]) -> Option<Self> {
        let text = yaml::decode(bytes).ok().filter(|text| text.contains(CIPHERTEXT))?.replace("\r\n", "\n");
        if text.lines().any(|line| line.starts_with("sops_mac=")) {
            return Some(Self { format: Format::Dotenv, text });
        }
        if text.split_once(INI_SECTION).is_some_and(|(_, rest)| rest.lines().any(|line| line.starts_with("mac "))) {
            return Some(Self { format: Format::Ini, text });
        }
        let root = yaml::documents(&text).ok()?.into_iter().next()?;
        let is_for_operator = root.get("kind").and_then(yaml::Node::text) == Some("SopsSecret");
        if root.at(&["sops", "mac"]).is_none() || is_for_operator {
            return None;
        }
        let format = match path.rsplit('.').next().map(str::to_lowercase).as_deref() {
            Some("yaml" | "yml") => Format::Yaml,
            Some("json") => Format::Json,
            _ => Format::Binary,
        };
        Some(Self { format, text })
    }

    /// What was never encrypted.
    fn clear_texts(&self) -> BTreeSet<String> {
        let documents = yaml::documents(&self.text).unwrap_or_default();
        let mut found = Vec::new();
        documents.iter().for_each(|document| scalars(document, true, &mut found));
        found.into_iter().filter_map(yaml::Node::text).map(str::to_owned).collect()
    }

    /// The values of the decrypted text that were encrypted. What names an object is no secret.
    pub fn secrets(&self, plain: &str) -> Vec<String> {
        if self.format == Format::Binary {
            return vec![plain.to_owned()];
        }
        if matches!(self.format, Format::Dotenv | Format::Ini) {
            return plain.lines().filter_map(|line| line.split_once('=')).map(|(_, value)| value.to_owned()).collect();
        }
        let documents = yaml::documents(plain).unwrap_or_default();
        let mut clear = self.clear_texts();
        let mut values = Vec::new();
        for document in &documents {
            scalars(document, false, &mut values);
            if document.get("apiVersion").is_none() {
                continue;
            }
            let names: [&[&str]; 4] = [&["apiVersion"], &["kind"], &["metadata", "name"], &["metadata", "namespace"]];
            clear.extend(names.into_iter().filter_map(|path| document.at(path)?.text()).map(str::to_owned));
        }
        clear.extend(["true", "false"].map(str::to_owned));
        values.into_iter().filter_map(yaml::Node::text).filter(|it| !clear.contains(*it)).map(str::to_owned).collect()
    }

    /// The decrypted text as a template, in which only what was never encrypted can hold an action.
    pub fn template(&self, plain: &str) -> String {
        let documents = yaml::documents(plain).unwrap_or_default();
        let clear = self.clear_texts();
        let mut all = Vec::new();
        documents.iter().for_each(|document| scalars(document, true, &mut all));
        all.retain(|node| node.text().is_some_and(|text| clear.contains(text)));
        let mut template = String::new();
        let mut done = 0;
        for (at, _) in plain.match_indices("{{").filter(|(at, _)| all.iter().all(|node| !node.span.contains(at))) {
            template.extend([&plain[done..at], "{{`{{`}}"]);
            done = at + 2;
        }
        template + &plain[done..]
    }

    /// What decrypting it would give, with a stand-in for each secret. It needs no key.
    pub fn with_stand_ins(&self) -> String {
        let mut text = match self.format {
            Format::Binary => return STAND_IN.to_owned(),
            Format::Json => {
                let mut document: serde_json::Value = serde_json::from_str(&self.text).unwrap_or_default();
                document.as_object_mut().map(|map| map.remove("sops"));
                format!("{document:#}")
            }
            Format::Dotenv => self.text.split_inclusive('\n').filter(|line| !line.starts_with("sops_")).collect(),
            Format::Ini => self.text.split(INI_SECTION).next().unwrap_or_default().to_owned(),
            Format::Yaml => {
                let mut is_metadata = false;
                let is_content = |line: &&str| {
                    is_metadata = line.starts_with("sops:") || is_metadata && line.starts_with([' ', '\n']);
                    !is_metadata && !line.contains("type:comment]")
                };
                self.text.split_inclusive('\n').filter(is_content).collect()
            }
        };
        while let Some(start) = text.find(CIPHERTEXT) {
            let end = text[start..].find(']').map_or(text.len(), |length| start + length + 1);
            let stand_in = match text[start..end].rsplit("type:").next() {
                Some("int]" | "float]") => "1",
                Some("bool]") => "true",
                _ => STAND_IN,
            };
            text.replace_range(start..end, stand_in);
        }
        text
    }
}
