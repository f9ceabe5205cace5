//! Follows secrets through templates. Whatever a function makes of one is a secret too, and so is whatever YAML does.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::ops::Range;

use clm_core::secret::{Redactor, Secret};
use clm_core::yaml::{self, Node};
use gotemplate::Value;

/// These give one of their arguments, a part of a collection, or a yes or no.
const SELECTORS: [&str; 10] = ["index", "and", "or", "not", "eq", "ne", "lt", "le", "gt", "ge"];

pub struct Taint {
    known: RefCell<Redactor>,
    derived: RefCell<Vec<Secret>>,
    /// The present template has cut a secret into pieces that are too short to be followed.
    has_lost_track: Cell<bool>,
}

/// Each line of each text in it, keys too.
fn collect_lines(value: &Value, lines: &mut BTreeSet<String>) {
    match value {
        Value::Nil | Value::Bool(_) => {}
        Value::List(list) => list.items.iter().for_each(|item| collect_lines(item, lines)),
        Value::Map(map) => {
            lines.extend(map.entries.keys().cloned());
            map.entries.values().for_each(|item| collect_lines(item, lines));
        }
        Value::Object(object) => object.printed_fields().iter().for_each(|field| collect_lines(field, lines)),
        plain => lines.extend(String::from_utf8_lossy(&plain.printed()).lines().map(|line| line.trim().to_owned())),
    }
}

impl Taint {
    pub fn new(known: &Redactor) -> Self {
        Self { known: RefCell::new(known.clone()), derived: RefCell::default(), has_lost_track: Cell::new(false) }
    }

    pub fn into_derived(self) -> Vec<Secret> {
        self.derived.into_inner()
    }

    fn learn(&self, text: &str) {
        self.known.borrow_mut().learn(text);
        self.derived.borrow_mut().push(text.to_owned().into());
    }

    pub fn is_in(&self, text: &str) -> bool {
        self.known.borrow().is_in(text)
    }

    /// A line that a function passes on as it is, as `indent` does, is no more secret than it was.
    pub fn follow_call(&self, name: &str, args: &[Value], result: Result<Value, String>) -> Result<Value, String> {
        if self.known.borrow().is_empty() || result.is_ok() && SELECTORS.contains(&name) {
            return result;
        }
        let mut given = BTreeSet::new();
        let mut made = BTreeSet::new();
        let read = if name == "index" { args.get(1..).unwrap_or_default() } else { args };
        read.iter().for_each(|arg| collect_lines(arg, &mut given));
        if !self.has_lost_track.get() && !given.iter().any(|line| self.is_in(line)) {
            return result;
        }
        let value = result.map_err(|_| "it fails on a value that has a secret, which its reason may quote")?;
        collect_lines(&value, &mut made);
        for line in made.difference(&given) {
            self.learn(line);
            if !line.is_empty() && !self.is_in(line) && !matches!(value, Value::Int(_)) {
                self.has_lost_track.set(true);
            }
        }
        Ok(value)
    }

    /// Renders one template. If that loses track of a secret, all that it adds to its `source` counts as one.
    pub fn follow_template<T>(&self, source: &str, render: impl FnOnce() -> T, output: fn(&T) -> &[u8]) -> T {
        let outer = self.has_lost_track.take();
        let result = render();
        if self.has_lost_track.replace(outer) {
            let text = String::from_utf8_lossy(output(&result));
            text.lines().filter(|line| !source.contains(line.trim())).for_each(|line| self.learn(line));
        }
        self.follow_output(output(&result));
        result
    }

    /// YAML takes an unquoted ` #` for a comment, `: ` for a map and `0x10` for 16, and undoes escapes.
    fn follow_output(&self, bytes: &[u8]) {
        if self.known.borrow().is_empty() {
            return;
        }
        let Ok(text) = yaml::decode(bytes) else { return };
        let places = self.known.borrow().places(&text);
        if !places.is_empty() {
            let mut seen = BTreeSet::new();
            for root in yaml::documents(&text).unwrap_or_default() {
                self.follow_node(&root, &text, &places, &mut seen);
            }
        }
    }

    /// `seen` has where the scalars begin that were looked at, since aliases can repeat one many times.
    fn follow_node(&self, node: &Node, text: &str, places: &[Range<usize>], seen: &mut BTreeSet<usize>) {
        let Some(scalar) = node.text() else {
            let children = node.items().iter().chain(node.entries().iter().flat_map(|(key, value)| [key, value]));
            return children.for_each(|child| self.follow_node(child, text, places, seen));
        };
        let overlaps = |place: &&Range<usize>| place.start < node.span.end && node.span.start < place.end;
        let secrets: Vec<&str> = places.iter().filter(overlaps).map(|place| &text[place.clone()]).collect();
        if secrets.is_empty() || !seen.insert(node.span.start) {
            return;
        }
        if secrets.iter().any(|secret| !scalar.contains(secret)) {
            self.learn(scalar);
        }
        if let serde_json::Value::Number(number) = node.to_json() {
            self.learn(&number.to_string());
        }
    }
}
