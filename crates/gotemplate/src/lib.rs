//! Go's `text/template`, with `missingkey=error`.
//!
//! Output is byte for byte Go's. Two things are looser than in Go: all integers are one type, so `int` and `int64`
//! mix, and so do `[]string` and `[]any`. Complex numbers, channels and `call` do not exist.
//!
//! ```
//! use gotemplate::{NoFunctions, Template, Value};
//!
//! let template = Template::parse("{{ range . }}<{{ . }}>{{ end }}", &NoFunctions)?;
//! assert_eq!(template.render(&Value::list(["a", "b"]), &NoFunctions)?, b"<a><b>");
//! # Ok::<(), gotemplate::Error>(())
//! ```

mod ast;
mod builtins;
mod escape;
mod exec;
mod format;
mod lex;
pub mod limits;
mod literal;
mod parse;
mod scope;
mod value;

pub use exec::Rendered;
pub use value::{Object, Value, exactly};

/// A template that did not parse or did not run.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct Error {
    /// Counted from 1.
    pub line: u32,
    pub message: String,
    pub cause: Cause,
}

/// What a caller may need to know of an error, so that it need not read the message.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Cause {
    #[default]
    Other,
    /// A map lacks this key.
    MissingKey(String),
    /// The function of this name failed.
    Function(String),
    /// It names a function or a variable that does not exist.
    Undefined,
}

impl Error {
    fn undefined(line: u32, what: String) -> Self {
        Self { line, message: format!("{what} is not defined"), cause: Cause::Undefined }
    }

    fn at(line: u32, message: impl Into<String>) -> Self {
        Self { line, message: message.into(), cause: Cause::Other }
    }
}

/// The functions that a template may call, beyond Go's built-in ones.
pub trait Functions {
    fn has(&self, name: &str) -> bool;

    /// A piped value is the last argument.
    fn call(&self, name: &str, args: &[Value]) -> Result<Value, String>;

    /// Sees the result of each call, also of a built-in function, and may reword its error.
    fn review(&self, _name: &str, _args: &[Value], result: Result<Value, String>) -> Result<Value, String> {
        result
    }
}

/// Only Go's built-in functions.
pub struct NoFunctions;

impl Functions for NoFunctions {
    fn has(&self, _name: &str) -> bool {
        false
    }

    fn call(&self, name: &str, _args: &[Value]) -> Result<Value, String> {
        Err(format!("function {name:?} is not defined"))
    }
}

/// One parsed file, with the templates that it defines.
#[derive(Debug)]
pub struct Template {
    file: ast::File,
    tokens: usize,
}

/// The work behind one rendering, for a caller that limits the sum over many.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Cost {
    /// As in [`limits::STEPS`], and one for each token of the source.
    pub steps: usize,
    /// Of output.
    pub bytes: usize,
}

impl Template {
    pub fn parse(source: &str, functions: &dyn Functions) -> Result<Self, Error> {
        let tokens = lex::tokens(source)?;
        Ok(Self { tokens: tokens.len(), file: parse::file(tokens, functions)? })
    }

    /// The templates that it defines and never calls, each with its line.
    pub fn unused_definitions(&self) -> &[(String, u32)] {
        &self.file.unused
    }

    pub fn render(&self, data: &Value, functions: &dyn Functions) -> Result<Vec<u8>, Error> {
        self.render_with_lines(data, functions).map(|rendered| rendered.bytes)
    }

    /// Also records which line of the source each line of the output came from.
    pub fn render_with_lines(&self, data: &Value, functions: &dyn Functions) -> Result<Rendered, Error> {
        self.render_with_cost(data, functions).0
    }

    /// Also tells what it took, whether or not it succeeded.
    pub fn render_with_cost(&self, data: &Value, functions: &dyn Functions) -> (Result<Rendered, Error>, Cost) {
        let (result, cost) = exec::run(&self.file, data, functions);
        (result, Cost { steps: cost.steps + self.tokens, ..cost })
    }
}
