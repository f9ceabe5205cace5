//! Go's `fmt`: `Sprint`, `Sprintln` and `Sprintf`.

mod verb;

use crate::{Value, limits};
use verb::Spec;

/// Go ignores a larger width or precision.
const WIDEST: usize = 1_000_000;

pub fn plain(value: &Value) -> Vec<u8> {
    print(std::slice::from_ref(value))
}

/// A space goes between two operands when neither is a string.
pub fn print(args: &[Value]) -> Vec<u8> {
    let mut out = Vec::new();
    for (at, arg) in args.iter().enumerate() {
        if at > 0 && !matches!(arg, Value::Str(_)) && !matches!(args[at - 1], Value::Str(_)) {
            out.push(b' ');
        }
        Spec::plain().write(&mut out, arg);
    }
    out
}

pub fn println(args: &[Value]) -> Vec<u8> {
    let mut out = args.iter().map(plain).collect::<Vec<_>>().join(&b' ');
    out.push(b'\n');
    out
}

/// A mistake in the pattern shows in the output, as in Go. Only too much output is an error.
pub fn printf(pattern: &str, args: &[Value]) -> Result<Vec<u8>, String> {
    let mut printer = Printer { rest: pattern, args, next: 0, reordered: false, bad_index: false, out: Vec::new() };
    while let Some((text, rest)) = printer.rest.split_once('%') {
        printer.out.extend(text.as_bytes());
        printer.rest = rest;
        printer.directive();
        if printer.out.len() > limits::BYTES {
            return Err(format!("the result is larger than {} MiB", limits::BYTES >> 20));
        }
    }
    let Printer { rest, next, reordered, mut out, .. } = printer;
    out.extend(rest.as_bytes());
    if !reordered && next < args.len() {
        out.extend(b"%!(EXTRA ");
        out.extend(args[next..].iter().map(verb::with_type).collect::<Vec<_>>().join(&b", "[..]));
        out.push(b')');
    }
    Ok(out)
}

struct Printer<'a> {
    rest: &'a str,
    args: &'a [Value],
    next: usize,
    reordered: bool,
    bad_index: bool,
    out: Vec<u8>,
}

impl Printer<'_> {
    fn eat(&mut self, c: char) -> bool {
        self.rest.strip_prefix(c).map(|rest| self.rest = rest).is_some()
    }

    /// Reads `[n]`, if it comes next.
    fn argument_index(&mut self) {
        let Some((inside, rest)) = self.rest.strip_prefix('[').and_then(|rest| rest.split_once(']')) else { return };
        self.rest = rest;
        self.reordered = true;
        match inside.parse::<usize>() {
            Ok(index) if (1..=self.args.len()).contains(&index) => self.next = index - 1,
            _ => self.bad_index = true,
        }
    }

    /// Reads digits, or `*` and its argument. `complaint` is printed if that argument is no use.
    fn number(&mut self, complaint: &str) -> Option<i64> {
        self.argument_index();
        if self.eat('*') {
            let arg = self.args.get(self.next);
            self.next += usize::from(arg.is_some());
            return match arg {
                Some(Value::Int(number)) if number.unsigned_abs() <= WIDEST as u64 => Some(*number),
                _ => {
                    self.out.extend(complaint.as_bytes());
                    None
                }
            };
        }
        let (digits, rest) = self.rest.split_at(self.rest.bytes().take_while(u8::is_ascii_digit).count());
        self.rest = rest;
        digits.parse().ok().filter(|&number| number <= WIDEST as i64)
    }

    fn directive(&mut self) {
        let (flags, rest) = self.rest.split_at(self.rest.bytes().take_while(|byte| b"+-# 0".contains(byte)).count());
        self.rest = rest;
        self.bad_index = false;
        let width = self.number("%!(BADWIDTH)");
        let precision =
            if self.eat('.') { usize::try_from(self.number("%!(BADPREC)").unwrap_or(0)).ok() } else { None };
        self.argument_index();
        let Some(verb) = self.rest.chars().next() else { return self.out.extend(b"%!(NOVERB)") };
        self.eat(verb);
        let spec = Spec {
            verb,
            plus: flags.contains('+'),
            left: flags.contains('-') || width.is_some_and(i64::is_negative),
            alternate: flags.contains('#'),
            space: flags.contains(' '),
            zero: flags.contains('0'),
            width: width.unwrap_or(0).unsigned_abs() as usize,
            precision,
        };
        match self.args.get(self.next) {
            _ if verb == '%' => self.out.push(b'%'),
            _ if self.bad_index => self.out.extend(format!("%!{verb}(BADINDEX)").as_bytes()),
            None => self.out.extend(format!("%!{verb}(MISSING)").as_bytes()),
            Some(arg) => {
                spec.write(&mut self.out, arg);
                self.next += 1;
            }
        }
    }
}
