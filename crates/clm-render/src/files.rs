//! Renders single files, and traces every fault back to a line of the channel.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::rc::Rc;

use clm_core::secret::Secret;
use clm_core::yaml;
use gotemplate::{Cause, Cost, Functions, Rendered, Template, Value, exactly};
use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::channel::Channel;
use crate::facts::{Facts, Lookup};
use crate::functions::Library;

const KEY_FUNCTIONS: [&str; 3] = ["publicKey", "certificateExpiry", "generateJWKSDocument"];
/// Alerting rules and dashboards have templates of their own.
const AS_IT_IS: &str = "to keep text as it is, put it between {{` and `}}, or use an add-on with files";
/// In place of a parser's words, which can quote any piece of the line.
const NEAR_A_SECRET: &str =
    "this line has a secret, and is not valid with it; quote the secret, as `printf \"%q\"` does";

// For all the files of one rendering together, since it holds all their results at once.
const MOST_STEPS: usize = 10_000_000;
const MOST_BYTES: usize = 128 << 20;
const MOST_VALUES: usize = 1_000_000;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Fault {
    pub file: String,
    pub line: Option<usize>,
    pub message: String,
    #[serde(skip)]
    pub code: FaultCode,
}

/// What a caller may need to know of a fault, so that it need not read the message.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum FaultCode {
    Other,
    /// The channel lacks the profile of the pool of this name.
    MissingProfile(String),
    /// A function that takes a key or a certificate was given something else.
    BadKey,
}

impl Fault {
    pub fn new(file: &str, line: Option<usize>, message: impl Into<String>) -> Self {
        Self { file: file.to_owned(), line, message: message.into(), code: FaultCode::Other }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        write!(f, "{}{line}: {}", self.file, self.message)
    }
}

/// What rendering turned up besides its results.
#[derive(Debug, Default)]
pub struct Findings {
    pub faults: Vec<Fault>,
    pub warnings: Vec<String>,
    /// With answers to these, some of the faults may go away.
    pub lookups: BTreeSet<Lookup>,
    /// What the templates have made of secrets.
    pub secrets: Vec<Secret>,
}

/// A file of one of the sources.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SourcePath {
    pub source: usize,
    pub path: String,
}

impl SourcePath {
    pub fn first(path: impl Into<String>) -> Self {
        Self { source: 0, path: path.into() }
    }
}

pub struct Output {
    pub name: String,
    rendered: Rendered,
    /// It may hold a placeholder where a stack output will be.
    pub provisional: bool,
}

impl Output {
    pub fn bytes(&self) -> &[u8] {
        &self.rendered.bytes
    }

    pub fn source_line(&self, line: usize) -> usize {
        self.rendered.source_line(line) as usize
    }
}

pub struct Files<'a> {
    pub channel: &'a Channel,
    pub library: Library<'a>,
    facts: &'a Facts,
    /// A file that has one of these words is judged only on what no stack output could change.
    pub unknowns: Vec<&'static str>,
    findings: RefCell<Findings>,
    manifests: RefCell<BTreeMap<SourcePath, Option<Rc<Output>>>>,
    hashing: Cell<bool>,
    budget: Budget,
}

struct Budget {
    cost: Cell<Cost>,
    reader: RefCell<yaml::Reader>,
    /// A limit has been passed. Nothing more is rendered, and the faults that follow from that are left out.
    is_spent: Cell<bool>,
}

impl<'a> Files<'a> {
    pub fn new(channel: &'a Channel, facts: &'a Facts) -> Self {
        let reader = RefCell::new(yaml::Reader::within(MOST_VALUES, MOST_BYTES));
        let budget = Budget { cost: Cell::default(), reader, is_spent: Cell::new(false) };
        Self {
            channel,
            library: Library::new(facts),
            facts,
            unknowns: Vec::new(),
            findings: RefCell::default(),
            manifests: RefCell::default(),
            hashing: Cell::new(false),
            budget,
        }
    }

    pub fn finish(self) -> Findings {
        let mut findings = self.findings.into_inner();
        let mut seen = BTreeSet::new();
        findings.faults.retain(|fault| seen.insert(fault.clone()));
        Findings { lookups: self.library.asked.into_inner(), secrets: self.library.taint.into_derived(), ..findings }
    }

    pub fn name(&self, place: &SourcePath) -> String {
        match &self.channel.0[..] {
            [_] | [] => place.path.clone(),
            sources => format!("{}/{}", sources[place.source].0, place.path),
        }
    }

    pub fn fault<T>(&self, file: &str, line: Option<usize>, message: impl Into<String>) -> Option<T> {
        self.report(Fault::new(file, line, message))
    }

    pub fn report<T>(&self, fault: Fault) -> Option<T> {
        if !self.budget.is_spent.get() {
            self.findings.borrow_mut().faults.push(fault);
        }
        None
    }

    /// Records the last fault of this rendering.
    fn give_up<T>(&self, file: &str, line: Option<usize>, excess: &str) -> Option<T> {
        self.fault::<()>(file, line, format!("the channel's files up to this one come to {excess}"));
        self.budget.is_spent.set(true);
        None
    }

    /// `None` if the budget is spent.
    fn charge(&self, file: &str, cost: Cost) -> Option<()> {
        let before = self.budget.cost.get();
        let total = Cost { steps: before.steps + cost.steps, bytes: before.bytes + cost.bytes };
        self.budget.cost.set(total);
        if total.steps > MOST_STEPS {
            return self.give_up(file, None, &format!("more than {MOST_STEPS} steps"));
        }
        if total.bytes > MOST_BYTES {
            return self.give_up(file, None, &format!("more than {} MiB of output", MOST_BYTES >> 20));
        }
        (!self.budget.is_spent.get()).then_some(())
    }

    pub fn warn(&self, warning: String) {
        self.findings.borrow_mut().warnings.push(warning);
    }

    pub fn exists(&self, place: &SourcePath) -> bool {
        self.channel.0.get(place.source).is_some_and(|(_, tree)| tree.read(&place.path) != Ok(None))
    }

    /// The YAML files in a directory, or with `directories` its directories.
    pub fn list(&self, directory: &SourcePath, directories: bool) -> Vec<SourcePath> {
        let mut found = self.list_all(directory, directories);
        found.retain(|SourcePath { path, .. }| directories || path.ends_with(".yaml") || path.ends_with(".yml"));
        found
    }

    pub fn list_all(&self, directory: &SourcePath, directories: bool) -> Vec<SourcePath> {
        let Some((_, tree)) = self.channel.0.get(directory.source) else { return Vec::new() };
        let names = tree
            .list(&directory.path, directories)
            .or_else(|fault| self.fault(&self.name(directory), None, fault).ok_or(()));
        let wanted = names.unwrap_or_default().into_iter();
        wanted.map(|name| SourcePath { source: directory.source, path: format!("{}/{name}", directory.path) }).collect()
    }

    /// The same path in every source.
    pub fn everywhere(&self, path: &str) -> impl Iterator<Item = SourcePath> {
        (0..self.channel.0.len()).map(move |source| SourcePath { source, path: path.to_owned() })
    }

    /// `None` once the fault is recorded.
    pub fn render(&self, place: &SourcePath, root: &Value) -> Option<Output> {
        self.render_with(place, root, &self.library)
    }

    fn render_with(&self, place: &SourcePath, root: &Value, functions: &dyn Functions) -> Option<Output> {
        if self.budget.is_spent.get() {
            return None;
        }
        let name = self.name(place);
        let bytes = match self.channel.0.get(place.source).map_or(Ok(None), |(_, tree)| tree.read(&place.path)) {
            Ok(Some(bytes)) => bytes,
            Ok(None) => return self.fault(&name, None, "the channel has no such file"),
            Err(fault) => return self.fault(&name, None, fault),
        };
        let source =
            yaml::decode(bytes).map_err(|error| self.fault::<()>(&name, Some(error.line), error.message)).ok()?;
        // A checkout on Windows must give the same user data and hashes, or it would replace nodes and pods.
        let source = source.replace("\r\n", "\n");
        let template = match Template::parse(&source, functions) {
            Ok(template) => template,
            Err(error) => {
                let advice = if error.cause == Cause::Undefined { format!("; {AS_IT_IS}") } else { String::new() };
                self.fault::<()>(&name, Some(error.line as usize), error.message + &advice);
                // About the most tokens that it can have read before it failed.
                self.charge(&name, Cost { steps: (source.len() / 2).min(gotemplate::limits::TOKENS), bytes: 0 });
                return None;
            }
        };
        for (definition, line) in template.unused_definitions() {
            self.warn(format!(
                "{name}:{line}: nothing uses the template {definition:?}, so it renders to nothing; {AS_IT_IS}"
            ));
        }
        let provisional = self.unknowns.iter().any(|word| source.contains(word));
        let (result, cost) = self.library.taint.follow_template(
            &source,
            || template.render_with_cost(root, functions),
            |(result, _)| result.as_ref().map_or(&[], |rendered| &rendered.bytes),
        );
        self.charge(&name, cost)?;
        match result {
            Ok(rendered) => Some(Output { name, rendered, provisional }),
            Err(error) => {
                let mut fault = Fault::new(&name, Some(error.line as usize), error.message);
                match &error.cause {
                    Cause::MissingKey(key) => {
                        fault.message.extend(self.facts.missing.get(key).map(|reason| format!(", because {reason}")));
                    }
                    _ if provisional => return None,
                    Cause::Function(name) if KEY_FUNCTIONS.contains(&name.as_str()) => fault.code = FaultCode::BadKey,
                    _ => {}
                }
                self.report(fault)
            }
        }
    }

    /// A component's file, which can ask for the hash of its neighbours. Each is rendered once.
    pub fn manifest(&self, place: &SourcePath, root: &Value) -> Option<Rc<Output>> {
        if let Some(known) = self.manifests.borrow().get(place) {
            return known.clone();
        }
        let output = self.render_with(place, root, &Hasher { files: self, place, root }).map(Rc::new);
        self.manifests.borrow_mut().insert(place.clone(), output.clone());
        output
    }

    pub fn has_rendered(&self, manifest: &SourcePath) -> bool {
        self.manifests.borrow().contains_key(manifest)
    }

    /// Reads an output, and reports a fault at the template's line.
    pub fn parse<T>(&self, output: &Output, read: impl FnOnce(&str) -> Result<T, yaml::Error>) -> Option<T> {
        match yaml::decode(output.bytes()).and_then(|text| read(&text)) {
            Ok(value) => Some(value),
            Err(error) => {
                let text = String::from_utf8_lossy(output.bytes());
                let line = text.lines().nth(error.line.saturating_sub(1)).unwrap_or_default();
                let message = if self.library.taint.is_in(line) { NEAR_A_SECRET.to_owned() } else { error.message };
                self.fault(&output.name, Some(output.source_line(error.line)), message)
            }
        }
    }

    /// An output's YAML, whose values count against the budget.
    pub fn documents(&self, output: &Output) -> Option<Vec<Rc<yaml::Node>>> {
        if self.budget.is_spent.get() {
            return None;
        }
        let mut reader = self.budget.reader.borrow_mut();
        let read = self.parse(output, |text| match reader.documents(text) {
            Err(error) if reader.is_spent() => {
                Ok(self.give_up(&output.name, Some(output.source_line(error.line)), &error.message))
            }
            documents => documents.map(Some),
        });
        read.flatten()
    }

    /// Like [`parse`](Self::parse), for a `read` that takes the text as YAML.
    pub fn parse_yaml<T>(&self, output: &Output, read: impl FnOnce(&str) -> Result<T, yaml::Error>) -> Option<T> {
        self.documents(output)?;
        self.parse(output, read)
    }
}

struct Hasher<'a> {
    files: &'a Files<'a>,
    place: &'a SourcePath,
    root: &'a Value,
}

impl Functions for Hasher<'_> {
    fn has(&self, name: &str) -> bool {
        self.files.library.has(name)
    }

    fn review(&self, name: &str, args: &[Value], result: Result<Value, String>) -> Result<Value, String> {
        self.files.library.review(name, args, result)
    }

    fn call(&self, name: &str, args: &[Value]) -> Result<Value, String> {
        if name != "manifestHash" {
            return self.files.library.call(name, args);
        }
        let file = exactly::<1>(args)?[0].as_str()?.trim_start_matches("./");
        let directory = self.place.path.rsplit_once('/').map_or("", |(directory, _)| directory);
        let other = SourcePath { source: self.place.source, path: format!("{directory}/{file}") };
        if file.contains('/') || !self.files.exists(&other) {
            return Err(format!("this component has no file {file:?}"));
        }
        if self.files.hashing.replace(true) {
            return Err("a file that is being hashed cannot ask for a hash itself".to_owned());
        }
        let output = self.files.manifest(&other, self.root);
        self.files.hashing.set(false);
        match output {
            Some(output) => Ok(hex::encode(Sha256::digest(output.bytes())).into()),
            // Its own fault is recorded, unless it is waiting for a stack output.
            None => Ok("unknown".into()),
        }
    }
}
