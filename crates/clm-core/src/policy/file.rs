//! Reads a policy file. Anything that is not understood is an error, since a guess could open production.

use std::time::Duration;

use super::{GateCheck, Login, Match, Policy, Stage};
use crate::calendar::{self, Freeze};
use crate::settings::{Amount, parse_switch};
use crate::time::{parse_duration, positive_duration};
use crate::yaml::{self, Error, Node, suggestion};

const MAX_STAGES: usize = 1_000;

const STAGE_KEYS: &str = "name match max_concurrent failure_budget soak approval auto_rollback windows \
    window_overrun health gates gate_interval";

/// A map whose keys have been checked.
struct Record<'a> {
    node: &'a Node,
}

impl<'a> Record<'a> {
    /// With no `known` keys, any will do.
    fn new(node: &'a Node, what: &str, known: &str) -> Result<Self, Error> {
        Self::with_free_keys(node, what, known, &[])
    }

    /// A key that starts with one of `free` is passed over.
    fn with_free_keys(node: &'a Node, what: &str, known: &str, free: &[&str]) -> Result<Self, Error> {
        if !matches!(node.kind, yaml::Kind::Map(..)) {
            return Err(Error::at(node.line, format!("{what} must be a map")));
        }
        for (key, name) in node.entries().iter().map(|(key, _)| (key, key.text().unwrap_or_default())) {
            let is_free = known.is_empty() || free.iter().any(|start| name.starts_with(*start));
            if !is_free && !known.split(' ').any(|known| known == name) {
                let hint = Some(suggestion(name, known.split(' '))).filter(|hint| !hint.is_empty());
                return Err(Error::at(
                    key.line,
                    format!(
                        "{what} has no key {name:?}{}",
                        hint.unwrap_or(format!("; it has {}", known.replace(' ', ", ")))
                    ),
                ));
            }
        }
        Ok(Self { node })
    }

    fn optional<T>(&self, key: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Option<T>, Error> {
        self.node.get(key).map(|node| scalar(node, key, parse)).transpose()
    }

    fn required<T>(&self, key: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<T, Error> {
        self.optional(key, parse)?.ok_or_else(|| Error::at(self.node.line, format!("{key} is missing")))
    }

    /// A single entry needs no brackets.
    fn list(&self, key: &str) -> Vec<&'a Node> {
        match self.node.get(key) {
            Some(node) if matches!(node.kind, yaml::Kind::List(..)) => node.items().iter().map(AsRef::as_ref).collect(),
            node => Vec::from_iter(node),
        }
    }

    /// A key that is there needs at least one value.
    fn values<T>(&self, key: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Vec<T>, Error> {
        if let Some(node) = self.node.get(key)
            && self.list(key).is_empty()
        {
            return Err(Error::at(node.line, format!("{key} is empty; give it a value, or leave it out")));
        }
        self.list(key).into_iter().map(|node| scalar(node, key, &parse)).collect()
    }
}

fn scalar<T>(node: &Node, key: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<T, Error> {
    let value = match node.text() {
        Some(text) if !node.to_json().is_null() => parse(text),
        _ => Err("a single value is needed here".to_owned()),
    };
    value.map_err(|fault| Error::at(node.line, format!("{key}: {fault}")))
}

fn text(text: &str) -> Result<String, String> {
    Ok(text.to_owned())
}

fn name(name: &str) -> Result<String, String> {
    if name.trim().is_empty() { Err("it is empty".to_owned()) } else { text(name) }
}

fn with_variables(text: &str) -> Result<String, String> {
    const KNOWN: [&str; 6] = ["cluster", "alias", "local_id", "region", "api_server_url", "revision"];
    let mut used = text.split("${").skip(1).map(|piece| piece.split('}').next().unwrap_or_default());
    used.find(|name| !KNOWN.contains(name))
        .map_or(name(text), |name| Err(format!("there is no variable ${{{name}}}{}", suggestion(name, KNOWN))))
}

fn url(url: &str) -> Result<String, String> {
    let is_address = ["http://", "https://", "${api_server_url}"].iter().any(|start| url.starts_with(start));
    if is_address { with_variables(url) } else { Err("it must start with http:// or https://".to_owned()) }
}

fn selector(node: &Node) -> Result<Match, Error> {
    let record = Record::new(node, "match", "environment channel region id config_items")?;
    let mut selector = Match::default();
    for field in ["environment", "channel", "region", "id"].into_iter().filter(|field| node.get(field).is_some()) {
        selector.fields.insert(field.to_owned(), record.values(field, text)?);
    }
    if let Some(items) = node.get("config_items").map(|items| Record::new(items, "config_items", "")).transpose()? {
        for key in items.node.entries().iter().filter_map(|(key, _)| key.text()) {
            selector.fields.insert(format!("config_items.{key}"), items.values(key, text)?);
        }
    }
    Ok(selector)
}

fn gate(node: &Node) -> Result<GateCheck, Error> {
    let record = Record::new(node, "a gate", "prometheus http command timeout")?;
    let number = |text: &str| {
        text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or(format!("{text:?} is not a number"))
    };
    match (node.get("prometheus"), node.get("http"), node.get("command"), node.get("timeout")) {
        (Some(inner), None, None, None) => {
            let it = Record::new(inner, "prometheus", "url query min max token_file username password_file")?;
            Ok(GateCheck::Prometheus {
                url: it.required("url", url)?,
                query: it.required("query", with_variables)?,
                min: it.optional("min", number)?,
                max: it.optional("max", number)?,
                login: login(&it, inner)?,
            })
        }
        (None, Some(inner), None, None) => {
            let it = Record::new(inner, "http", "url token_file username password_file")?;
            Ok(GateCheck::Http { url: it.required("url", url)?, login: login(&it, inner)? })
        }
        (None, None, Some(line), _) if line.text().is_some_and(|line| line.contains(' ')) => {
            Err(Error::at(line.line, "a command is a list of words, like [./e2e, --quick]"))
        }
        (None, None, Some(_), _) => Ok(GateCheck::Command {
            words: record.values("command", text)?,
            timeout: record.optional("timeout", positive_duration)?.unwrap_or(Duration::from_secs(3600)),
        }),
        _ => {
            Err(Error::at(node.line, "a gate is one of prometheus, http and command, and only a command has a timeout"))
        }
    }
}

fn login(it: &Record, node: &Node) -> Result<Option<Login>, Error> {
    match (it.optional("token_file", text)?, it.optional("username", text)?, it.optional("password_file", text)?) {
        (None, None, None) => Ok(None),
        (Some(token_file), None, None) => Ok(Some(Login::Bearer { token_file })),
        (None, Some(username), Some(password_file)) => Ok(Some(Login::Basic { username, password_file })),
        _ => Err(Error::at(node.line, "give either token_file, or both username and password_file")),
    }
}

fn stage(node: &Node) -> Result<Stage, Error> {
    let it = Record::new(node, "a stage", STAGE_KEYS)?;
    let matching = node
        .get("match")
        .ok_or(Error::at(node.line, "match is missing; `match: {}` takes every cluster that is left"))?;
    let usual = Stage::new(&it.required("name", name)?, selector(matching)?);
    let some = |text: &str| {
        text.parse().and_then(|amount: Amount| {
            if amount.is_zero() { Err("0 would update nothing; use a freeze".to_owned()) } else { Ok(amount) }
        })
    };
    let approval = |text: &str| match text {
        "manual" => Ok(true),
        "automatic" | "auto" => Ok(false),
        _ => Err(format!("{text:?} is neither manual nor automatic")),
    };
    Ok(Stage {
        max_concurrent: it.optional("max_concurrent", some)?,
        failure_budget: it.optional("failure_budget", str::parse)?.unwrap_or(usual.failure_budget),
        soak: it.optional("soak", parse_duration)?.unwrap_or(usual.soak),
        needs_approval: it.optional("approval", approval)?.unwrap_or(usual.needs_approval),
        auto_rollback: it.optional("auto_rollback", parse_switch)?.unwrap_or(usual.auto_rollback),
        windows: it.values("windows", str::parse)?,
        window_overrun: it.optional("window_overrun", parse_duration)?.unwrap_or(usual.window_overrun),
        checks_health: it.optional("health", parse_switch)?.unwrap_or(usual.checks_health),
        gates: it.list("gates").into_iter().map(gate).collect::<Result<_, _>>()?,
        gate_interval: it.optional("gate_interval", positive_duration)?.unwrap_or(usual.gate_interval),
        ..usual
    })
}

fn freeze(node: &Node, stages: &[Stage]) -> Result<Freeze, Error> {
    let it = Record::new(node, "a freeze", "name from until timezone stages")?;
    let zone = it.optional("timezone", |name| calendar::zone(Some(name)))?.unwrap_or(jiff::tz::TimeZone::UTC);
    let names = || stages.iter().map(|stage| stage.name.as_str());
    let known = |name: &str| {
        if names().any(|known| known == name) {
            text(name)
        } else {
            Err(format!("there is no stage {name:?}{}", suggestion(name, names())))
        }
    };
    let from = it.required("from", |text| calendar::boundary(text, &zone, false))?;
    let until = it.required("until", |text| calendar::boundary(text, &zone, true))?;
    let freeze = Freeze { name: it.required("name", name)?, from, until, stages: it.values("stages", known)? };
    if from < until {
        Ok(freeze)
    } else {
        Err(Error::at(node.line, format!("the freeze {} ends before it begins", freeze.name)))
    }
}

/// A key that is given twice is told of last, since the fault in its value is the more likely news.
fn policy(bytes: &[u8]) -> Result<Policy, Error> {
    let text = yaml::decode(bytes)?;
    let policy = read(&text)?;
    yaml::Reader::default().with_unique_keys().documents(&text).map(|_| policy)
}

fn read(text: &str) -> Result<Policy, Error> {
    let documents = yaml::Reader::for_settings().documents(text)?;
    let root = match &documents[..] {
        // The free keys are a place for anchors, spelt as in Compose and in GitLab CI.
        [root] => Record::with_free_keys(root, "a policy", "stages freezes", &["x-", "."])?,
        [] => return Err(Error::at(1, "it is empty, and needs a list of stages")),
        [_, second, ..] => return Err(Error::at(second.line, "a second document starts here; use only one")),
    };
    let mut stages: Vec<Stage> = Vec::new();
    for node in root.list("stages") {
        if stages.len() >= MAX_STAGES {
            return Err(Error::at(node.line, format!("more than {MAX_STAGES} stages")));
        }
        let next = stage(node)?;
        if stages.iter().any(|earlier| earlier.name == next.name) {
            return Err(Error::at(node.line, format!("two stages are named {}", next.name)));
        }
        stages.push(next);
    }
    if stages.is_empty() {
        return Err(Error::at(root.node.line, "it needs a list of stages"));
    }
    let freezes =
        root.list("freezes").into_iter().filter(|node| !node.to_json().is_null()).map(|node| freeze(node, &stages));
    Ok(Policy { freezes: freezes.collect::<Result<_, _>>()?, stages, implicit: false })
}

impl Policy {
    /// `name` is the file's name in messages.
    pub fn parse(name: &str, bytes: &[u8]) -> Result<Self, String> {
        policy(bytes).map_err(|error| format!("{name}:{}: {}", error.line, error.message))
    }
}
