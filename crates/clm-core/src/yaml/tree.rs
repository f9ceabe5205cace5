//! An untyped document that keeps what serde drops: tags such as `!Ref`, lines and positions.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use granit_parser::{Event, Options, Parser, ScalarStyle, Span, Tag};
use serde_json::Value;

use super::{Error, MAX_BYTES, MAX_DEPTH, MAX_NODES, scalar};

#[derive(Debug)]
pub struct Node {
    pub kind: Kind,
    /// As written: `!Ref`, `!!str`.
    pub tag: Option<String>,
    pub line: usize,
    /// Where the node starts and ends in the text, in bytes.
    pub span: Range<usize>,
    weight: Weight,
}

/// An alias shares its anchor's node.
#[derive(Debug)]
pub enum Kind {
    Scalar {
        text: String,
        plain: bool,
    },
    List(Vec<Rc<Node>>),
    /// In the order written, with `<<` expanded. Of equal keys the last counts.
    Map(Vec<(Rc<Node>, Rc<Node>)>),
}

/// The size of a node with its aliases expanded.
#[derive(Debug, Clone, Copy, Default)]
struct Weight {
    nodes: usize,
    bytes: usize,
    depth: usize,
}

impl Node {
    pub fn text(&self) -> Option<&str> {
        if let Kind::Scalar { text, .. } = &self.kind { Some(text) } else { None }
    }

    /// Nothing, unless this is a list.
    pub fn items(&self) -> &[Rc<Node>] {
        if let Kind::List(items) = &self.kind { items } else { &[] }
    }

    /// Nothing, unless this is a map.
    pub fn entries(&self) -> &[(Rc<Node>, Rc<Node>)] {
        if let Kind::Map(entries) = &self.kind { entries } else { &[] }
    }

    pub fn get(&self, key: &str) -> Option<&Node> {
        self.entries().iter().rev().find(|(found, _)| found.text() == Some(key)).map(|(_, value)| &**value)
    }

    pub fn at(&self, path: &[&str]) -> Option<&Node> {
        path.iter().try_fold(self, |node, key| node.get(key))
    }

    fn is_null(&self) -> bool {
        matches!(self.kind, Kind::Scalar { .. }) && self.to_json().is_null()
    }

    /// Tags vanish, and keys are read as values are and then printed, so `on:` is the key `true`.
    pub fn to_json(&self) -> Value {
        match &self.kind {
            Kind::Scalar { text, plain } => match self.tag.as_deref() {
                None if *plain => scalar::resolve(text),
                Some("!!int" | "!!float" | "!!bool" | "!!null") => scalar::resolve(text),
                _ => text.as_str().into(),
            },
            Kind::List(items) => items.iter().map(|item| item.to_json()).collect(),
            Kind::Map(entries) => {
                let name = |key: &Node| match key.to_json() {
                    Value::String(text) => text,
                    other => other.to_string(),
                };
                Value::Object(entries.iter().map(|(key, value)| (name(key), value.to_json())).collect())
            }
        }
    }
}

/// Every document that is not empty.
pub fn documents(text: &str) -> Result<Vec<Rc<Node>>, Error> {
    let mut builder = Builder::default();
    let mut options = Options::default();
    options.block_scalar_eof_without_line_feed = true;
    for event in Parser::new_from_str_with_options(text, options) {
        let (event, span) = event.map_err(|error| Error::at(error.marker().line(), error.info()))?;
        builder.take(event, span).map_err(|message| Error::at(span.start.line(), message))?;
    }
    builder.documents.retain(|document| !document.is_null());
    Ok(builder.documents)
}

/// A list or map whose end has not come yet.
struct Open {
    start: Span,
    anchor: usize,
    tag: Option<String>,
    children: Vec<Rc<Node>>,
}

#[derive(Default)]
struct Builder {
    open: Vec<Open>,
    anchors: HashMap<usize, Rc<Node>>,
    documents: Vec<Rc<Node>>,
    total: Weight,
}

impl Builder {
    fn take(&mut self, event: Event, span: Span) -> Result<(), String> {
        let written = |tag: &Tag| format!("{}{}", tag.original_handle(), tag.suffix());
        let end = span.end.byte_offset().unwrap_or_default();
        let (open, kind) = match event {
            Event::SequenceStart(_, anchor, tag) | Event::MappingStart(_, anchor, tag) => {
                self.open.push(Open { start: span, anchor, tag: tag.as_deref().map(written), children: Vec::new() });
                return self.count(Weight { nodes: 1, ..Weight::default() });
            }
            Event::Scalar(text, style, anchor, tag) => {
                self.count(Weight { nodes: 1, bytes: text.len(), depth: 0 })?;
                let open = Open { start: span, anchor, tag: tag.as_deref().map(written), children: Vec::new() };
                (open, Kind::Scalar { text: text.into_owned(), plain: style == ScalarStyle::Plain })
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let mut open = self.open.pop().ok_or("this closes nothing")?;
                let children = std::mem::take(&mut open.children);
                (open, if event == Event::SequenceEnd { Kind::List(children) } else { Kind::Map(merged(&children)?) })
            }
            Event::Alias(anchor) => {
                let node = self.anchors.get(&anchor).cloned().ok_or("this alias is inside its own anchor")?;
                self.count(node.weight)?;
                self.attach(node);
                return Ok(());
            }
            _ => return Ok(()),
        };
        let start = open.start.start;
        let span = start.byte_offset().unwrap_or_default()..end;
        let node = Rc::new(Node { weight: weigh(&kind), kind, tag: open.tag, line: start.line(), span });
        if open.anchor != 0 {
            self.anchors.insert(open.anchor, node.clone());
        }
        self.attach(node);
        Ok(())
    }

    fn attach(&mut self, node: Rc<Node>) {
        self.open.last_mut().map_or(&mut self.documents, |parent| &mut parent.children).push(node);
    }

    fn count(&mut self, added: Weight) -> Result<(), String> {
        self.total.nodes += added.nodes;
        self.total.bytes += added.bytes;
        if self.open.len() + added.depth > MAX_DEPTH {
            return Err(format!("nested more than {MAX_DEPTH} deep"));
        }
        if self.total.nodes > MAX_NODES || self.total.bytes > MAX_BYTES {
            return Err(format!("more than {MAX_NODES} values or {} MiB, with aliases expanded", MAX_BYTES >> 20));
        }
        Ok(())
    }
}

fn weigh(kind: &Kind) -> Weight {
    let add = |sum: Weight, node: &Rc<Node>| Weight {
        nodes: sum.nodes + node.weight.nodes,
        bytes: sum.bytes + node.weight.bytes,
        depth: sum.depth.max(node.weight.depth + 1),
    };
    let own = Weight { nodes: 1, ..Weight::default() };
    match kind {
        Kind::Scalar { text, .. } => Weight { bytes: text.len(), ..own },
        Kind::List(items) => items.iter().fold(own, add),
        Kind::Map(entries) => entries.iter().flat_map(|(key, value)| [key, value]).fold(own, add),
    }
}

type Entries = Vec<(Rc<Node>, Rc<Node>)>;

/// A map's own keys beat merged ones, and an earlier merged map beats a later one.
fn merged(children: &[Rc<Node>]) -> Result<Entries, String> {
    let (mut inherited, mut own) = (Vec::new(), Vec::new());
    for [key, value] in children.as_chunks().0 {
        match &key.kind {
            Kind::Scalar { text, plain: true } if text == "<<" => {
                let maps =
                    if matches!(value.kind, Kind::List(_)) { value.items() } else { std::slice::from_ref(value) };
                for map in maps.iter().rev() {
                    let Kind::Map(entries) = &map.kind else { return Err("<< takes a map or a list of maps".into()) };
                    inherited.extend(entries.iter().cloned());
                }
            }
            Kind::Scalar { .. } => own.push((key.clone(), value.clone())),
            _ => return Err(format!("the key on line {} is a list or a map; quote it", key.line)),
        }
    }
    inherited.append(&mut own);
    Ok(inherited)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn json(text: &str) -> Value {
        documents(text).unwrap()[0].to_json()
    }

    #[test]
    fn scalars_follow_yaml_1_1() {
        let read =
            json("[yes, y, Off, 'on', 0400, 0x1f, 1_000, 1.0, 1.10, -2, 0, 08, 1:30, 2027-01-01, 12e4567, ~, !!str 1]");
        let expected = json!([
            true,
            true,
            false,
            "on",
            256,
            31,
            1000,
            1,
            1.1,
            -2,
            0,
            8,
            "1:30",
            "2027-01-01",
            "12e4567",
            null,
            "1"
        ]);
        assert_eq!(read, expected);
    }

    #[test]
    fn merges_expand_and_the_last_duplicate_wins() {
        let read = json("a: &a {p: 1, q: 1}\nb: &b {p: 2, r: 2}\nc: {q: 3, <<: [*a, *b], s: 1, s: 2, on: x}");
        assert_eq!(read["c"], json!({"p": 1, "q": 3, "r": 2, "s": 2, "true": "x"}));
    }

    #[test]
    fn a_block_at_the_end_gains_no_newline() {
        assert_eq!(json("a: |\n  x"), json!({"a": "x"}));
        assert_eq!(json("a: |\n  x\n"), json!({"a": "x\n"}));
    }

    #[test]
    fn empty_documents_are_skipped() {
        let lines: Vec<usize> =
            documents("---\n# none\n---\na: 1\n---\n").unwrap().iter().map(|node| node.line).collect();
        assert_eq!(lines, [4]);
    }

    #[test]
    fn alias_bombs_and_deep_nesting_are_refused() {
        let bomb: String = (1..40).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)).collect();
        assert!(documents(&format!("a0: &a0 x\n{bomb}")).unwrap_err().message.contains("aliases expanded"));
        assert!(documents(&format!("{}x", "- ".repeat(200))).unwrap_err().message.contains("nested"));
    }
}
