//! The parsed form of a template.

use std::collections::HashMap;

use crate::Value;

#[derive(Debug)]
pub struct File {
    pub body: Vec<Node>,
    pub defined: HashMap<String, Vec<Node>>,
    /// The names of those that nothing calls, each with its line.
    pub unused: Vec<(String, u32)>,
}

#[derive(Debug)]
pub enum Node {
    Text { text: String, line: u32 },
    Action(Pipeline),
    If(Conditional),
    With(Conditional),
    Range { over: Pipeline, body: Vec<Node>, otherwise: Vec<Node> },
    Call { name: String, argument: Option<Pipeline>, line: u32 },
    Break,
    Continue,
}

/// `else if` arms are kept flat, so that a long chain costs no stack.
#[derive(Debug)]
pub struct Conditional {
    pub arms: Vec<(Pipeline, Vec<Node>)>,
    pub otherwise: Vec<Node>,
}

#[derive(Debug)]
pub struct Pipeline {
    pub variables: Vec<String>,
    /// `=` and not `:=`.
    pub assigns: bool,
    pub commands: Vec<Command>,
    pub line: u32,
}

#[derive(Debug)]
pub struct Command {
    pub head: Operand,
    pub args: Vec<Operand>,
    pub line: u32,
}

/// A term and the `.Field`s that follow it.
#[derive(Debug)]
pub struct Operand {
    pub term: Term,
    pub fields: Vec<String>,
}

#[derive(Debug)]
pub enum Term {
    Dot,
    Literal(Value),
    Variable(String),
    Function(String),
    Parenthesized(Pipeline),
}
