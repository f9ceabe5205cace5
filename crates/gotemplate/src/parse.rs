//! Builds the tree from tokens. Unknown functions and variables fail here, even in a branch that never runs.

use std::collections::{HashMap, HashSet};

use crate::ast::{Command, Conditional, File, Node, Operand, Pipeline, Term};
use crate::lex::{Kind, Token};
use crate::scope::Scope;
use crate::{Error, Functions, Value, builtins, limits};

pub fn file(tokens: Vec<Token<'_>>, functions: &dyn Functions) -> Result<File, Error> {
    let mut parser = Parser {
        tokens,
        at: 0,
        functions,
        variables: Scope::new(),
        defined: HashMap::new(),
        lines: Vec::new(),
        called: HashSet::new(),
        depth: 0,
        loops: 0,
    };
    match parser.nodes()? {
        (body, Stop::Eof) => {
            parser.lines.retain(|(name, _)| !parser.called.contains(name));
            Ok(File { body, defined: parser.defined, unused: parser.lines })
        }
        (_, Stop::End) => Err(parser.error("unexpected {{end}}")),
        (_, Stop::Else) => Err(parser.error("unexpected {{else}}")),
    }
}

/// What ended a run of nodes. After `Else`, the rest of that action is still to be read.
enum Stop {
    Eof,
    End,
    Else,
}

struct Parser<'a> {
    tokens: Vec<Token<'a>>,
    at: usize,
    functions: &'a dyn Functions,
    variables: Scope<'a>,
    defined: HashMap<String, Vec<Node>>,
    /// Of each definition.
    lines: Vec<(String, u32)>,
    called: HashSet<String>,
    depth: usize,
    loops: usize,
}

impl<'a> Parser<'a> {
    fn peek(&self, ahead: usize) -> Option<&Kind<'a>> {
        self.tokens.get(self.at + ahead).map(|token| &token.kind)
    }

    fn line(&self) -> u32 {
        self.tokens.get(self.at).or(self.tokens.last()).map_or(1, |token| token.line)
    }

    fn error(&self, message: impl Into<String>) -> Error {
        Error::at(self.line(), message)
    }

    fn eat(&mut self, wanted: impl Fn(&Kind) -> bool) -> bool {
        let found = self.peek(0).is_some_and(wanted);
        self.at += usize::from(found);
        found
    }

    fn eat_word(&mut self, word: &str) -> bool {
        self.eat(|kind| matches!(kind, Kind::Word(found) if *found == word))
    }

    fn close(&mut self, what: &str) -> Result<(), Error> {
        if self.eat(|kind| matches!(kind, Kind::Close)) {
            return Ok(());
        }
        Err(self.error(format!("expected }}}} after {what}")))
    }

    fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T, Error>) -> Result<T, Error> {
        if self.depth >= limits::NESTING {
            return Err(self.error(format!("nested more than {} deep", limits::NESTING)));
        }
        self.depth += 1;
        let parsed = parse(self);
        self.depth -= 1;
        parsed
    }

    fn nodes(&mut self) -> Result<(Vec<Node>, Stop), Error> {
        let mut nodes = Vec::new();
        while let Some(token) = self.tokens.get(self.at) {
            self.at += 1;
            if let Kind::Text(text) = token.kind {
                nodes.push(Node::Text { text: text.to_owned(), line: token.line });
            } else if self.eat_word("end") {
                return self.close("end").map(|()| (nodes, Stop::End));
            } else if self.eat_word("else") {
                return Ok((nodes, Stop::Else));
            } else if self.depth == 0 && self.eat_word("define") {
                let line = self.line();
                let name = self.template_name()?;
                self.close("the name")?;
                self.definition(name, line)?;
            } else {
                nodes.push(self.nested(Self::action)?);
            }
        }
        Ok((nodes, Stop::Eof))
    }

    fn action(&mut self) -> Result<Node, Error> {
        let line = self.line();
        let scope = self.variables.len();
        let word = match self.peek(0) {
            Some(Kind::Word(word @ ("if" | "with" | "range" | "template" | "block" | "break" | "continue"))) => *word,
            _ => return self.closed_pipeline(1).map(Node::Action),
        };
        self.at += 1;
        let node = match word {
            "if" => Node::If(self.conditional(word, line)?),
            "with" => Node::With(self.conditional(word, line)?),
            "range" => {
                let over = self.closed_pipeline(2)?;
                self.loops += 1;
                let (body, stop) = self.nodes()?;
                self.loops -= 1;
                Node::Range { over, body, otherwise: self.otherwise(stop, word, line)? }
            }
            "template" | "block" => {
                let name = self.template_name()?;
                let bare = word == "template" && self.eat(|kind| matches!(kind, Kind::Close));
                let argument = if bare { None } else { Some(self.closed_pipeline(1)?) };
                if word == "block" {
                    self.definition(name.clone(), line)?;
                }
                self.called.insert(name.clone());
                return Ok(Node::Call { name, argument, line });
            }
            _ if self.loops == 0 => return Err(self.error(format!("{{{{{word}}}}} outside {{{{range}}}}"))),
            _ => self.close(word).map(|()| if word == "break" { Node::Break } else { Node::Continue })?,
        };
        self.variables.truncate(scope);
        Ok(node)
    }

    fn conditional(&mut self, word: &str, line: u32) -> Result<Conditional, Error> {
        let mut arms = Vec::new();
        loop {
            let condition = self.closed_pipeline(1)?;
            let (body, stop) = self.nodes()?;
            arms.push((condition, body));
            if !(matches!(stop, Stop::Else) && self.eat_word(word)) {
                return Ok(Conditional { arms, otherwise: self.otherwise(stop, word, line)? });
            }
        }
    }

    fn otherwise(&mut self, stop: Stop, word: &str, line: u32) -> Result<Vec<Node>, Error> {
        let ended = match stop {
            Stop::Else => self.close("else").and_then(|()| self.nodes())?,
            stop => (Vec::new(), stop),
        };
        self.ended(ended, word, line)
    }

    fn ended(&self, (nodes, stop): (Vec<Node>, Stop), word: &str, line: u32) -> Result<Vec<Node>, Error> {
        match stop {
            Stop::End => Ok(nodes),
            Stop::Else => Err(self.error("unexpected {{else}}")),
            Stop::Eof => Err(Error::at(line, format!("this {{{{{word}}}}} has no {{{{end}}}}"))),
        }
    }

    fn template_name(&mut self) -> Result<String, Error> {
        let Some(Kind::Literal(Value::Str(name))) = self.peek(0) else {
            return Err(self.error("expected a quoted template name"));
        };
        let name = String::from_utf8_lossy(name).into_owned();
        self.at += 1;
        Ok(name)
    }

    /// A definition sees neither the variables nor the loops around it. A blank one yields to another of its name.
    fn definition(&mut self, name: String, line: u32) -> Result<(), Error> {
        let outer = (std::mem::replace(&mut self.variables, Scope::new()), std::mem::take(&mut self.loops));
        let body = self.nested(Self::nodes)?;
        let body = self.ended(body, "define", line)?;
        (self.variables, self.loops) = outer;
        let is_blank =
            |nodes: &[Node]| nodes.iter().all(|n| matches!(n, Node::Text { text, .. } if text.trim().is_empty()));
        self.lines.push((name.clone(), line));
        if self.defined.get(&name).is_none_or(|earlier| is_blank(earlier)) {
            self.defined.insert(name, body);
        } else if !is_blank(&body) {
            return Err(Error::at(line, format!("template {name:?} is defined twice")));
        }
        Ok(())
    }

    fn closed_pipeline(&mut self, most_variables: usize) -> Result<Pipeline, Error> {
        let pipeline = self.pipeline(most_variables)?;
        self.close("the pipeline")?;
        Ok(pipeline)
    }

    fn pipeline(&mut self, most_variables: usize) -> Result<Pipeline, Error> {
        let line = self.line();
        let names = match (self.peek(0), self.peek(1), self.peek(2), self.peek(3)) {
            (Some(Kind::Variable(a)), Some(Kind::Declare | Kind::Assign), ..) => vec![*a],
            (
                Some(Kind::Variable(a)),
                Some(Kind::Comma),
                Some(Kind::Variable(b)),
                Some(Kind::Declare | Kind::Assign),
            ) => {
                vec![*a, *b]
            }
            _ => Vec::new(),
        };
        if names.len() > most_variables {
            return Err(self.error("only range can declare two variables"));
        }
        self.at += names.len() * 2;
        let assigns = !names.is_empty() && matches!(self.tokens[self.at - 1].kind, Kind::Assign);
        // Assigning to a variable again and again adds none.
        for name in &names {
            if !assigns || !self.variables.contains(name) {
                self.variables.push(name);
            }
        }
        if self.variables.len() > limits::VARIABLES {
            return Err(self.error(format!("more than {} variables are in scope", limits::VARIABLES)));
        }

        let mut commands = vec![self.command()?];
        while self.eat(|kind| matches!(kind, Kind::Pipe))
            && !matches!(self.peek(0), Some(Kind::Close | Kind::CloseParen))
        {
            let command = self.command()?;
            if command.head.fields.is_empty() && matches!(command.head.term, Term::Literal(_) | Term::Dot) {
                return Err(self.error("cannot pipe into a value"));
            }
            commands.push(command);
        }
        Ok(Pipeline { variables: names.into_iter().map(str::to_owned).collect(), assigns, commands, line })
    }

    fn command(&mut self) -> Result<Command, Error> {
        let line = self.line();
        let head = self.operand()?;
        let mut args = Vec::new();
        while let Some(next) = self.tokens.get(self.at) {
            match next.kind {
                Kind::Pipe | Kind::Close | Kind::CloseParen => break,
                _ if next.after_space => args.push(self.operand()?),
                _ => return Err(self.error("expected a space between operands")),
            }
        }
        Ok(Command { head, args, line })
    }

    fn operand(&mut self) -> Result<Operand, Error> {
        let line = self.line();
        let kind = self.peek(0).cloned();
        self.at += 1;
        let mut fields = Vec::new();
        let term = match kind {
            Some(Kind::Dot) => return Ok(Operand { term: Term::Dot, fields }),
            Some(Kind::Field(name)) => {
                fields.push(name.to_owned());
                Term::Dot
            }
            Some(Kind::Literal(value)) => Term::Literal(value),
            Some(Kind::Word("nil")) => Term::Literal(Value::Nil),
            Some(Kind::Word(word @ ("true" | "false"))) => Term::Literal(Value::Bool(word == "true")),
            Some(Kind::Word(name)) if builtins::has(name) || self.functions.has(name) => {
                Term::Function(name.to_owned())
            }
            Some(Kind::Word(name)) => return Err(Error::undefined(line, format!("function {name:?}"))),
            Some(Kind::Variable(name)) if self.variables.contains(name) => Term::Variable(name.to_owned()),
            Some(Kind::Variable(name)) => return Err(Error::undefined(line, format!("variable {name}"))),
            Some(Kind::OpenParen) => {
                let pipeline = self.nested(|parser| parser.pipeline(1))?;
                if !self.eat(|kind| matches!(kind, Kind::CloseParen)) {
                    return Err(Error::at(line, "unclosed parenthesis"));
                }
                Term::Parenthesized(pipeline)
            }
            _ => return Err(Error::at(line, "expected a value")),
        };
        while let Some(Token { kind: Kind::Field(name), after_space: false, .. }) = self.tokens.get(self.at) {
            fields.push((*name).to_owned());
            self.at += 1;
        }
        if matches!(term, Term::Literal(_)) && !fields.is_empty() {
            return Err(Error::at(line, "a literal has no fields"));
        }
        Ok(Operand { term, fields })
    }
}
