//! An untyped document that keeps what serde drops: tags such as `!Ref`, lines and positions.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::rc::Rc;

use granit_parser::{Event, Options, Parser, ScalarStyle, Span, Tag};
use serde_json::Value;

use super::explain::with_cause;
use super::{Error, MAX_ANCHORS, MAX_BYTES, MAX_DEPTH, MAX_NODES, MAX_TYPED_NODES, scalar};

#[derive(Debug)]
pub struct Node {
    pub kind: Kind,
    /// As written: `!Ref`, `!!str`.
    pub tag: Option<String>,
    pub line: usize,
    /// Where the node starts and ends in the text, in bytes.
    pub span: Range<usize>,
    weight: Weight,
    /// How many of a map's first entries came from `<<`.
    inherited: usize,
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
    /// The lists and maps among them.
    collections: usize,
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

    /// Each key that the map has had before. One that a merge brought in is there to be overridden, and is no repeat.
    pub fn repeated_keys(&self) -> impl Iterator<Item = &Node> {
        let mut seen = HashSet::new();
        let own = self.entries().iter().skip(self.inherited).map(|(key, _)| &**key);
        own.filter(move |&key| !seen.insert(key.text()))
    }

    /// The error for a key that is one of the [`repeated_keys`](Self::repeated_keys).
    pub fn given_twice(&self) -> Error {
        Error::at(self.line, format!("the key {:?} is given twice", self.text().unwrap_or_default()))
    }

    pub(crate) fn is_null(&self) -> bool {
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
    Reader::default().documents(text)
}

/// Reads documents. Its limits hold for all that it has read together.
#[derive(Debug)]
pub struct Reader {
    most_nodes: usize,
    most_bytes: usize,
    unique_keys: bool,
    total: Weight,
    first_reuse: Option<usize>,
    anchored: usize,
}

impl Default for Reader {
    fn default() -> Self {
        Self::within(MAX_NODES, MAX_BYTES)
    }
}

impl Reader {
    pub fn within(most_nodes: usize, most_bytes: usize) -> Self {
        Self { most_nodes, most_bytes, unique_keys: false, total: Weight::default(), first_reuse: None, anchored: 0 }
    }

    pub(crate) fn for_settings() -> Self {
        Self::within(MAX_TYPED_NODES, MAX_BYTES)
    }

    /// A key that any map has twice is an error.
    pub fn with_unique_keys(self) -> Self {
        Self { unique_keys: true, ..self }
    }

    /// Whether it has passed its limit on values or on text.
    pub fn is_spent(&self) -> bool {
        self.total.nodes > self.most_nodes || self.total.bytes > self.most_bytes
    }

    /// The line of the first alias or merge key that it has met.
    pub fn first_reuse(&self) -> Option<usize> {
        self.first_reuse
    }

    /// The values within anchors, with a list or a map counted twice.
    pub(crate) fn anchored(&self) -> usize {
        self.anchored
    }

    /// Every document that is not empty.
    pub fn documents(&mut self, text: &str) -> Result<Vec<Rc<Node>>, Error> {
        self.build(text, |_| Ok(())).map_err(|error| with_cause(error, text))
    }

    /// Hands each item of the list under a top-level `key` to `visit`, in order. The documents may then lack those
    /// items: they are dropped as they are read, since a tree takes many times the memory of its text.
    pub fn visiting(
        &mut self,
        text: &str,
        key: &str,
        mut visit: impl FnMut(&Node) -> Result<(), Error>,
    ) -> Result<Vec<Rc<Node>>, Error> {
        let documents = self.build(text, |open| match open {
            // An alias would need the whole list.
            [root, list] if list.is_list && list.anchor == 0 && root.awaits(key) => {
                list.children.pop().map_or(Ok(()), |item| visit(&item))
            }
            _ => Ok(()),
        });
        let documents = documents.map_err(|error| with_cause(error, text))?;
        for item in documents.iter().filter_map(|root| root.get(key)).flat_map(Node::items) {
            visit(item)?;
        }
        Ok(documents)
    }

    /// `step` sees the unfinished lists and maps after each event, outermost first.
    fn build(
        &mut self,
        text: &str,
        mut step: impl FnMut(&mut [Open]) -> Result<(), Error>,
    ) -> Result<Vec<Rc<Node>>, Error> {
        let mut builder = Builder { reader: self, open: Vec::new(), anchors: HashMap::new(), documents: Vec::new() };
        let mut options = Options::default();
        options.block_scalar_eof_without_line_feed = true;
        // The parser would hold them back as it looks ahead, and give up after a few in a row.
        options.emit_comments = false;
        for event in Parser::new_from_str_with_options(text, options) {
            let (event, span) = event.map_err(|error| Error::at(error.marker().line(), error.info()))?;
            let finished = builder.take(event, span).map_err(|message| Error::at(span.start.line(), message))?;
            if let Some(node) = finished {
                builder.attach(node)?;
            }
            step(builder.open.as_mut_slice())?;
        }
        builder.documents.retain(|document| !document.is_null());
        Ok(builder.documents)
    }
}

/// A list or map whose end has not come yet.
struct Open {
    start: Span,
    anchor: usize,
    tag: Option<String>,
    is_list: bool,
    children: Vec<Rc<Node>>,
}

impl Open {
    fn new(start: Span, anchor: usize, tag: Option<&Tag>, is_list: bool) -> Self {
        let tag = tag.map(|tag| format!("{}{}", tag.original_handle(), tag.suffix()));
        Self { start, anchor, tag, is_list, children: Vec::new() }
    }

    /// Whether this is a map whose next child is the value of `key`.
    fn awaits(&self, key: &str) -> bool {
        !self.is_list && self.children.len() % 2 == 1 && self.children.last().and_then(|last| last.text()) == Some(key)
    }
}

struct Builder<'a> {
    reader: &'a mut Reader,
    open: Vec<Open>,
    anchors: HashMap<usize, Rc<Node>>,
    documents: Vec<Rc<Node>>,
}

impl Builder<'_> {
    /// The node that this event finishes, if any.
    fn take(&mut self, event: Event, span: Span) -> Result<Option<Rc<Node>>, String> {
        let end = span.end.byte_offset().unwrap_or_default();
        let is_list = matches!(event, Event::SequenceStart(..));
        let (open, kind, inherited) = match event {
            Event::SequenceStart(_, anchor, tag) | Event::MappingStart(_, anchor, tag) => {
                self.open.push(Open::new(span, anchor, tag.as_deref(), is_list));
                return self.count(Weight { nodes: 1, ..Weight::default() }).map(|()| None);
            }
            Event::Scalar(text, style, anchor, tag) => {
                self.count(Weight { nodes: 1, bytes: text.len(), ..Weight::default() })?;
                let kind = Kind::Scalar { text: text.into_owned(), plain: style == ScalarStyle::Plain };
                (Open::new(span, anchor, tag.as_deref(), false), kind, 0)
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let mut open = self.open.pop().ok_or("this closes nothing")?;
                let children = std::mem::take(&mut open.children);
                if open.is_list {
                    (open, Kind::List(children), 0)
                } else {
                    let merge = children.iter().step_by(2).find(|key| is_merge(key));
                    self.reader.first_reuse = self.reader.first_reuse.or(merge.map(|key| key.line));
                    let (entries, inherited) = merged(&children)?;
                    (open, Kind::Map(entries), inherited)
                }
            }
            Event::Alias(anchor) => {
                let node = self.anchors.get(&anchor).cloned().ok_or("this alias is inside its own anchor")?;
                self.count(node.weight)?;
                self.reader.first_reuse = self.reader.first_reuse.or(Some(span.start.line()));
                return Ok(Some(node));
            }
            _ => return Ok(None),
        };
        let start = open.start.start;
        let span = start.byte_offset().unwrap_or_default()..end;
        let node = Rc::new(Node { weight: weigh(&kind), kind, tag: open.tag, line: start.line(), span, inherited });
        if open.anchor != 0 {
            if self.anchors.len() >= MAX_ANCHORS {
                return Err(format!("more than {MAX_ANCHORS} anchors"));
            }
            self.reader.anchored += node.weight.nodes + node.weight.collections;
            self.anchors.insert(open.anchor, node.clone());
        }
        Ok(Some(node))
    }

    fn attach(&mut self, node: Rc<Node>) -> Result<(), Error> {
        if self.reader.unique_keys {
            node.repeated_keys().next().map_or(Ok(()), |key| Err(key.given_twice()))?;
        }
        self.open.last_mut().map_or(&mut self.documents, |parent| &mut parent.children).push(node);
        Ok(())
    }

    fn count(&mut self, added: Weight) -> Result<(), String> {
        self.reader.total.nodes += added.nodes;
        self.reader.total.bytes += added.bytes;
        if self.reader.is_spent() {
            let nodes = self.reader.most_nodes;
            let mebibytes = self.reader.most_bytes >> 20;
            return Err(format!("more than {nodes} values or {mebibytes} MiB, with aliases expanded"));
        }
        if self.open.len() + added.depth > MAX_DEPTH {
            return Err(format!("nested more than {MAX_DEPTH} deep"));
        }
        Ok(())
    }
}

fn weigh(kind: &Kind) -> Weight {
    let add = |sum: Weight, node: &Rc<Node>| Weight {
        nodes: sum.nodes + node.weight.nodes,
        collections: sum.collections + node.weight.collections,
        bytes: sum.bytes + node.weight.bytes,
        depth: sum.depth.max(node.weight.depth + 1),
    };
    let own = Weight { nodes: 1, collections: usize::from(!matches!(kind, Kind::Scalar { .. })), ..Weight::default() };
    match kind {
        Kind::Scalar { text, .. } => Weight { bytes: text.len(), ..own },
        Kind::List(items) => items.iter().fold(own, add),
        Kind::Map(entries) => entries.iter().flat_map(|(key, value)| [key, value]).fold(own, add),
    }
}

type Entries = Vec<(Rc<Node>, Rc<Node>)>;

fn is_merge(key: &Node) -> bool {
    matches!(&key.kind, Kind::Scalar { text, plain: true } if text == "<<")
}

/// A map's own keys beat merged ones, and an earlier merged map beats a later one. Also counts the merged entries.
fn merged(children: &[Rc<Node>]) -> Result<(Entries, usize), String> {
    let mut inherited = Vec::new();
    let mut own = Vec::new();
    let (pairs, _) = children.as_chunks();
    for [key, value] in pairs {
        match &key.kind {
            _ if is_merge(key) => {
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
    let count = inherited.len();
    inherited.append(&mut own);
    Ok((inherited, count))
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
    fn only_a_maps_own_keys_can_be_repeats() {
        let roots = documents("<<: {a: 1}\na: 2\nb: 1\nb: 2").unwrap();
        assert_eq!(roots[0].repeated_keys().map(|key| key.line).collect::<Vec<_>>(), [4]);
    }

    #[test]
    fn each_item_is_visited_once_however_its_list_is_written() {
        for text in ["k: [a, b]\nj: [c]", "j: k\nk:\n- a\n- b", "k: &l [a, b]\nj: *l", "j: &l [a, b]\nk: *l"] {
            let mut seen = String::new();
            let visit = |item: &Node| {
                seen.push_str(item.text().unwrap());
                Ok(())
            };
            Reader::default().visiting(text, "k", visit).unwrap();
            assert_eq!(seen, "ab", "{text}");
        }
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
