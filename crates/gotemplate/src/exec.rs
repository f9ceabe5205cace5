//! Walks the tree and writes the output.

use crate::ast::{Command, Conditional, File, Node, Operand, Pipeline, Term};
use crate::{Cause, Cost, Error, Functions, Value, builtins, limits};

const BYTES_PER_STEP: usize = 256;
/// Of the strings that a function works through, as to hash or to escape them.
const WORKED_BYTES_PER_STEP: usize = 16;
const VARIABLES_PER_STEP: usize = 32;
/// An item of a list takes far more memory than its text.
const ITEMS_PER_STEP: usize = 4;

/// Output that can be traced back to its source.
#[derive(Debug, Clone, Default)]
pub struct Rendered {
    pub bytes: Vec<u8>,
    /// For each line of the output, the line of the source that wrote its last byte.
    origins: Vec<u32>,
}

impl Rendered {
    /// The line of the source behind a line of the output. Both count from 1.
    pub fn source_line(&self, output_line: usize) -> u32 {
        self.origins.get(output_line.saturating_sub(1)).or(self.origins.last()).copied().unwrap_or(1)
    }
}

pub fn run(file: &File, data: &Value, functions: &dyn Functions) -> (Result<Rendered, Error>, Cost) {
    let variables = vec![("$", data.clone())];
    let out = Rendered::default();
    let mut machine = Machine { file, functions, variables, out, line: 1, steps: 0, depth: 0, cause: Cause::Other };
    let ended = machine.nodes(&file.body, data);
    let ended = ended.map_err(|message| Error { line: machine.line, message, cause: machine.cause });
    let cost = Cost { steps: machine.steps, bytes: machine.out.bytes.len() };
    (ended.map(|_| machine.out), cost)
}

#[derive(PartialEq)]
enum Flow {
    Next,
    Break,
    Continue,
}

struct Machine<'a> {
    file: &'a File,
    functions: &'a dyn Functions,
    variables: Vec<(&'a str, Value)>,
    out: Rendered,
    /// The line being run, which an error is reported at.
    line: u32,
    steps: usize,
    depth: usize,
    /// Of the error that ends the run.
    cause: Cause,
}

impl<'a> Machine<'a> {
    fn spend(&mut self, steps: usize) -> Result<(), String> {
        self.steps += steps;
        if self.steps > limits::STEPS {
            return Err(format!("the template takes more than {} steps", limits::STEPS));
        }
        Ok(())
    }

    /// Runs `inner` one level deeper, and drops the variables that it declared.
    fn scoped<T>(&mut self, inner: impl FnOnce(&mut Self) -> Result<T, String>) -> Result<T, String> {
        if self.depth >= limits::CALL_DEPTH {
            return Err(format!("templates and blocks nest more than {} deep", limits::CALL_DEPTH));
        }
        let scope = self.variables.len();
        self.depth += 1;
        let result = inner(self);
        self.depth -= 1;
        self.variables.truncate(scope);
        result
    }

    /// `is_source` says that the newlines in `bytes` are newlines of the source too.
    fn write(&mut self, bytes: &[u8], is_source: bool) -> Result<(), String> {
        if self.out.bytes.len() + bytes.len() > limits::BYTES {
            return Err(format!("the output is larger than {} MiB", limits::BYTES >> 20));
        }
        let mut line = self.line;
        let mut starts_line = self.out.bytes.last().is_none_or(|&byte| byte == b'\n');
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            match self.out.origins.last_mut() {
                Some(origin) if !starts_line => *origin = line,
                _ => self.out.origins.push(line),
            }
            starts_line = piece.ends_with(b"\n");
            line += u32::from(is_source);
        }
        self.out.bytes.extend_from_slice(bytes);
        Ok(())
    }

    fn nodes(&mut self, nodes: &'a [Node], dot: &Value) -> Result<Flow, String> {
        for node in nodes {
            self.spend(1)?;
            let flow = match node {
                Node::Text { text, line } => {
                    self.line = *line;
                    self.write(text.as_bytes(), true).map(|()| Flow::Next)
                }
                Node::Action(pipeline) => self.action(pipeline, dot).map(|()| Flow::Next),
                Node::If(arms) => self.scoped(|machine| machine.conditional(arms, dot, false)),
                Node::With(arms) => self.scoped(|machine| machine.conditional(arms, dot, true)),
                Node::Range { over, body, otherwise } => {
                    self.scoped(|machine| machine.range(over, body, otherwise, dot))
                }
                Node::Call { name, argument, line } => self.call(name, argument.as_ref(), *line, dot),
                Node::Break => Ok(Flow::Break),
                Node::Continue => Ok(Flow::Continue),
            }?;
            if flow != Flow::Next {
                return Ok(flow);
            }
        }
        Ok(Flow::Next)
    }

    fn action(&mut self, pipeline: &'a Pipeline, dot: &Value) -> Result<(), String> {
        match self.pipeline(pipeline, dot)? {
            _ if !pipeline.variables.is_empty() => Ok(()),
            Value::Nil => self.write(b"<no value>", false),
            Value::Str(bytes) => self.write(&bytes, false),
            value => self.write(&value.printed(), false),
        }
    }

    fn conditional(&mut self, conditional: &'a Conditional, dot: &Value, moves_dot: bool) -> Result<Flow, String> {
        for (condition, body) in &conditional.arms {
            let value = self.pipeline(condition, dot)?;
            if value.is_true() {
                return self.nodes(body, if moves_dot { &value } else { dot });
            }
        }
        self.nodes(&conditional.otherwise, dot)
    }

    fn range(
        &mut self,
        over: &'a Pipeline,
        body: &'a [Node],
        otherwise: &'a [Node],
        dot: &Value,
    ) -> Result<Flow, String> {
        let value = self.pipeline(over, dot)?;
        let turns: Box<dyn Iterator<Item = (Value, Value)>> = match &value {
            Value::Nil => Box::new(std::iter::empty()),
            Value::List(list) => Box::new((0..).map(Value::Int).zip(list.items.iter().cloned())),
            Value::Map(map) => Box::new(map.entries.iter().map(|(key, value)| (key.into(), value.clone()))),
            Value::Int(_) if over.variables.len() > 1 => return Err("a range over a number takes one variable".into()),
            Value::Int(count) => Box::new((0..*count).map(|turn| (Value::Nil, Value::Int(turn)))),
            other => return Err(format!("cannot range over {}", other.type_name())),
        };
        let mut turns = turns.peekable();
        if turns.peek().is_none() {
            return self.nodes(otherwise, dot);
        }
        let scope = self.variables.len();
        for (key, element) in turns {
            self.spend(1)?;
            for (name, value) in over.variables.iter().rev().zip([&element, &key]) {
                *self.variable(name)? = value.clone();
            }
            if self.nodes(body, &element)? == Flow::Break {
                break;
            }
            self.variables.truncate(scope);
        }
        Ok(Flow::Next)
    }

    fn call(&mut self, name: &str, argument: Option<&'a Pipeline>, line: u32, dot: &Value) -> Result<Flow, String> {
        self.line = line;
        self.spend(name.len() / BYTES_PER_STEP)?;
        let body = self.file.defined.get(name).ok_or_else(|| format!("template {name:?} is not defined"))?;
        let dot = argument.map_or(Ok(Value::Nil), |pipeline| self.pipeline(pipeline, dot))?;
        let outer = std::mem::replace(&mut self.variables, vec![("$", dot.clone())]);
        let flow = self.scoped(|machine| machine.nodes(body, &dot));
        self.variables = outer;
        flow
    }

    fn variable(&mut self, name: &str) -> Result<&mut Value, String> {
        self.spend((1 + self.variables.len() / VARIABLES_PER_STEP) * (1 + name.len() / BYTES_PER_STEP) - 1)?;
        let found = self.variables.iter_mut().rev().find(|(declared, _)| *declared == name);
        found.map(|(_, value)| value).ok_or_else(|| format!("variable {name} is not defined"))
    }

    fn pipeline(&mut self, pipeline: &'a Pipeline, dot: &Value) -> Result<Value, String> {
        let mut piped = None;
        for command in &pipeline.commands {
            piped = Some(self.command(command, piped, dot)?);
        }
        let value = piped.unwrap_or_default();
        self.line = pipeline.line;
        for name in &pipeline.variables {
            if pipeline.assigns {
                *self.variable(name)? = value.clone();
            } else {
                self.variables.push((name, value.clone()));
            }
        }
        Ok(value)
    }

    fn command(&mut self, command: &'a Command, piped: Option<Value>, dot: &Value) -> Result<Value, String> {
        self.line = command.line;
        if matches!(command.head.term, Term::Literal(Value::Nil)) {
            return Err("nil is not a command".to_owned());
        }
        self.operand(&command.head, &command.args, piped, dot)
    }

    /// The arguments go to the last field, or without fields to the term.
    fn operand(
        &mut self,
        of: &'a Operand,
        args: &'a [Operand],
        piped: Option<Value>,
        dot: &Value,
    ) -> Result<Value, String> {
        self.spend(1 + of.fields.iter().map(|name| 1 + name.len() / BYTES_PER_STEP).sum::<usize>())?;
        let has_arguments = !args.is_empty() || piped.is_some();
        let mut value = match &of.term {
            Term::Function(name) if of.fields.is_empty() => return self.function(name, args, piped, dot),
            _ if has_arguments && of.fields.is_empty() => return Err("only a function takes arguments".to_owned()),
            Term::Function(name) => self.function(name, &[], None, dot)?,
            Term::Dot => dot.clone(),
            Term::Literal(value) => value.clone(),
            Term::Variable(name) => self.variable(name)?.clone(),
            Term::Parenthesized(pipeline) => self.pipeline(pipeline, dot)?,
        };
        let (fields, method) = of.fields.split_at(of.fields.len() - usize::from(has_arguments));
        for (at, name) in fields.iter().enumerate() {
            value = field(&value, name).map_err(|reason| {
                if matches!(value, Value::Map(_)) {
                    self.cause = Cause::MissingKey(name.to_string());
                }
                format!(".{}: {reason}", fields[..=at].join("."))
            })?;
        }
        let [method] = method else { return Ok(value) };
        let args = self.arguments(args, piped, dot)?;
        self.spend(size(&args).min(limits::BYTES) / BYTES_PER_STEP)?;
        let called = if let Value::Object(object) = &value { object.method(method, &args) } else { None };
        called.unwrap_or_else(|| Err("takes no arguments".to_owned())).map_err(|reason| format!(".{method}: {reason}"))
    }

    fn arguments(&mut self, args: &'a [Operand], piped: Option<Value>, dot: &Value) -> Result<Vec<Value>, String> {
        args.iter().map(|arg| self.operand(arg, &[], None, dot)).chain(piped.map(Ok)).collect()
    }

    fn function(
        &mut self,
        name: &str,
        args: &'a [Operand],
        piped: Option<Value>,
        dot: &Value,
    ) -> Result<Value, String> {
        if name == "and" || name == "or" {
            let mut last = None;
            for arg in args {
                let value = self.operand(arg, &[], None, dot)?;
                if value.is_true() == (name == "or") {
                    return Ok(value);
                }
                last = Some(value);
            }
            return piped.or(last).ok_or_else(|| format!("{name}: takes at least 1 argument"));
        }
        let args = self.arguments(args, piped, dot)?;
        let too_large = || format!("{name}: a value is larger than {} MiB", limits::BYTES >> 20);
        // Printing copies every argument, so their sum is what bounds it.
        if size(&args) > limits::BYTES {
            return Err(too_large());
        }
        // These take no longer on a large first argument, which is often the map of all config items.
        let unread = usize::from(matches!(name, "index" | "len" | "not"));
        let only_copies = builtins::only_copies(name, &args);
        let steps = |value: &Value| match value {
            Value::Str(text) if !only_copies => text.len() / WORKED_BYTES_PER_STEP,
            _ => value.extent().bytes / BYTES_PER_STEP,
        };
        self.spend(args.iter().skip(unread).map(steps).sum())?;
        let result =
            if self.functions.has(name) { self.functions.call(name, &args) } else { builtins::call(name, &args) };
        let value = self.functions.review(name, &args, result).map_err(|reason| {
            self.cause = Cause::Function(name.to_owned());
            format!("{name}: {reason}")
        })?;
        let extent = value.extent();
        if extent.bytes > limits::BYTES {
            return Err(too_large());
        }
        if extent.depth > limits::NESTING {
            return Err(format!("{name}: a value is nested more than {} deep", limits::NESTING));
        }
        let items = if let Value::List(list) = &value { list.items.len() } else { 0 };
        self.spend(1 + steps(&value) + items / ITEMS_PER_STEP)?;
        Ok(value)
    }
}

fn size(values: &[Value]) -> usize {
    values.iter().fold(0, |sum: usize, value| sum.saturating_add(value.extent().bytes))
}

fn field(of: &Value, name: &str) -> Result<Value, String> {
    match of {
        Value::Map(map) => map.entries.get(name).cloned().ok_or_else(|| format!("the map has no key {name:?}")),
        Value::Object(object) => {
            object.field(name).ok_or_else(|| format!("{} has no field {name}", object.type_name()))
        }
        other => Err(format!("{} has no fields", other.type_name())),
    }
}
