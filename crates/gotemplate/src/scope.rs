//! The variables that a place in the source can see.

use std::collections::HashMap;

pub struct Scope<'a> {
    /// In the order of their declarations.
    names: Vec<&'a str>,
    /// How many of them have each name.
    counts: HashMap<&'a str, usize>,
}

impl<'a> Scope<'a> {
    pub fn new() -> Self {
        Self { names: vec!["$"], counts: [("$", 1)].into() }
    }

    pub fn len(&self) -> usize {
        self.names.len()
    }

    pub fn contains(&self, name: &str) -> bool {
        self.counts.get(name).is_some_and(|count| *count > 0)
    }

    pub fn push(&mut self, name: &'a str) {
        self.names.push(name);
        *self.counts.entry(name).or_default() += 1;
    }

    pub fn truncate(&mut self, len: usize) {
        for name in self.names.drain(len..) {
            self.counts.entry(name).and_modify(|count| *count -= 1);
        }
    }
}
