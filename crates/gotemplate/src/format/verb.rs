//! Prints one value under one verb.

use crate::{Value, escape, limits};

#[derive(Clone, Copy, Default)]
pub struct Spec {
    pub verb: char,
    pub plus: bool,
    pub left: bool,
    pub alternate: bool,
    pub space: bool,
    pub zero: bool,
    pub width: usize,
    pub precision: Option<usize>,
}

/// `int=1`, as Go shows an operand that does not fit.
pub fn with_type(value: &Value) -> Vec<u8> {
    match value {
        Value::Nil => b"<nil>".to_vec(),
        _ => [value.type_name().as_bytes(), b"=", &value.printed()].concat(),
    }
}

impl Spec {
    pub fn plain() -> Self {
        Self { verb: 'v', ..Self::default() }
    }

    pub fn write(&self, out: &mut Vec<u8>, value: &Value) {
        let fits = match (value, self.verb) {
            (_, 'T') => return self.pad(out, value.type_name().as_bytes()),
            (Value::Nil, 'v') => return self.pad(out, b"<nil>"),
            (Value::Bool(value), 'v' | 't') => return self.pad(out, value.to_string().as_bytes()),
            (Value::Nil | Value::Bool(_), _) => None,
            (Value::Int(value), _) => self.integer(out, *value),
            (Value::Float(value), _) => self.float(out, *value),
            (Value::Str(bytes), _) => self.string(out, bytes),
            (Value::List(list), _) => return self.sequence(out, "[", list.items.iter().map(|item| (None, item)), "]"),
            (Value::Map(map), _) => {
                return self.sequence(out, "map[", map.entries.iter().map(|(k, v)| (Some(k), v)), "]");
            }
            (Value::Object(object), _) => {
                return self.sequence(out, "{", object.printed_fields().iter().map(|field| (None, field)), "}");
            }
        };
        if fits.is_none() {
            out.extend([format!("%!{}(", self.verb).as_bytes(), &with_type(value), b")"].concat());
        }
    }

    fn sequence<'a>(
        &self,
        out: &mut Vec<u8>,
        open: &str,
        entries: impl Iterator<Item = (Option<&'a String>, &'a Value)>,
        close: &str,
    ) {
        out.extend(open.as_bytes());
        for (at, (key, value)) in entries.enumerate() {
            if out.len() > limits::BYTES {
                return; // A width applies to every element. The caller refuses a result of this size.
            }
            out.extend((at > 0).then_some(b' '));
            if let Some(key) = key {
                self.write(out, &key.into());
                out.push(b':');
            }
            if matches!(value, Value::Nil) { out.extend(b"<nil>") } else { self.write(out, value) }
        }
        out.extend(close.as_bytes());
    }

    fn pad(&self, out: &mut Vec<u8>, text: &[u8]) {
        let missing = match self.width {
            0 => 0,
            width => {
                width.saturating_sub(text.utf8_chunks().map(|c| c.valid().chars().count() + c.invalid().len()).sum())
            }
        };
        if self.left {
            out.extend(text.iter().copied().chain(std::iter::repeat_n(b' ', missing)));
        } else {
            out.extend(std::iter::repeat_n(if self.zero { b'0' } else { b' ' }, missing).chain(text.iter().copied()));
        }
    }

    /// Zeros go between the sign and the digits.
    fn pad_number(&self, out: &mut Vec<u8>, negative: bool, prefix: &str, digits: &str, mut fewest_digits: usize) {
        let sign = match (negative, self.plus && self.verb != 'v', self.space) {
            (true, ..) => "-",
            (_, true, _) => "+",
            (.., true) => " ",
            _ => "",
        };
        if self.zero && !self.left {
            fewest_digits = fewest_digits.max(self.width.saturating_sub(sign.len()));
        }
        let zeros = "0".repeat(fewest_digits.saturating_sub(digits.len()));
        self.pad(out, format!("{sign}{prefix}{zeros}{digits}").as_bytes());
    }

    fn integer(&self, out: &mut Vec<u8>, value: i64) -> Option<()> {
        let magnitude = value.unsigned_abs();
        let valid = u32::try_from(value).ok().and_then(char::from_u32);
        let character = || valid.unwrap_or('\u{fffd}').to_string();
        let (prefix, digits) = match self.verb {
            'v' | 'd' => ("", magnitude.to_string()),
            'b' => ("0b", format!("{magnitude:b}")),
            'o' => ("0", format!("{magnitude:o}")),
            'O' => ("0o", format!("{magnitude:o}")),
            'x' => ("0x", format!("{magnitude:x}")),
            'X' => ("0X", format!("{magnitude:X}")),
            verb => {
                let text = match verb {
                    'c' => character(),
                    'q' => escape::quoted(character().as_bytes(), '\'', self.plus),
                    'U' if self.alternate && valid.is_some_and(escape::is_printable) => {
                        format!("U+{value:04X} '{}'", character())
                    }
                    'U' => format!("U+{value:04X}"),
                    _ => return None,
                };
                self.pad(out, text.as_bytes());
                return Some(());
            }
        };
        let prefix = if self.alternate || self.verb == 'O' { prefix } else { "" };
        let spec = Self { zero: self.zero && self.precision.is_none(), ..*self };
        if value == 0 && self.precision == Some(0) {
            spec.pad(out, b"");
        } else {
            spec.pad_number(out, value < 0, prefix, &digits, self.precision.unwrap_or(0));
        }
        Some(())
    }

    fn float(&self, out: &mut Vec<u8>, value: f64) -> Option<()> {
        // Rust's formatter panics on a precision over 65,535, and a float has no digits that far out.
        let precision = self.precision.map(|precision| precision.min(2_000));
        let magnitude = value.abs();
        let digits = match self.verb {
            _ if !value.is_finite() => if value.is_nan() { "NaN" } else { "Inf" }.to_owned(),
            'f' | 'F' => format!("{magnitude:.*}", precision.unwrap_or(6)),
            'e' | 'E' => with_two_digit_exponent(&format!("{magnitude:.*e}", precision.unwrap_or(6))),
            'v' | 'g' | 'G' => general(magnitude, precision),
            _ => return None,
        };
        let digits = if matches!(self.verb, 'E' | 'G') { digits.replace('e', "E") } else { digits };
        self.pad_number(out, value.is_sign_negative(), "", &digits, 0);
        Some(())
    }

    fn string(&self, out: &mut Vec<u8>, bytes: &[u8]) -> Option<()> {
        let is_hex = matches!(self.verb, 'x' | 'X');
        let end = self.precision.and_then(|precision| match std::str::from_utf8(bytes) {
            Ok(text) if !is_hex => text.char_indices().nth(precision).map(|(at, _)| at),
            _ => Some(precision.min(bytes.len())),
        });
        let bytes = &bytes[..end.unwrap_or(bytes.len())];
        let text = match self.verb {
            'q' => {
                let raw = self.alternate.then(|| escape::backquoted(bytes)).flatten();
                raw.unwrap_or_else(|| escape::quoted(bytes, '"', self.plus))
            }
            'v' if self.alternate => escape::quoted(bytes, '"', false),
            'v' | 's' => {
                self.pad(out, bytes);
                return Some(());
            }
            'x' | 'X' => {
                let prefix = if self.alternate && !bytes.is_empty() { "0x" } else { "" };
                let between = if self.space { format!(" {prefix}") } else { String::new() };
                let mut text = String::new();
                for (at, byte) in bytes.iter().enumerate() {
                    let lead = if at == 0 { prefix } else { &between };
                    escape::push_hex(&mut text, lead, (*byte).into(), 2, escape::LOWER);
                }
                if self.verb == 'X' { text.to_uppercase() } else { text }
            }
            _ => return None,
        };
        self.pad(out, text.as_bytes());
        Some(())
    }
}

fn split_exponent(scientific: &str) -> (&str, i32) {
    let (mantissa, exponent) = scientific.split_once('e').unwrap_or((scientific, "0"));
    (mantissa, exponent.parse().unwrap_or(0))
}

fn with_two_digit_exponent(scientific: &str) -> String {
    let (mantissa, exponent) = split_exponent(scientific);
    format!("{mantissa}e{exponent:+03}")
}

/// `%g`: an exponent for very large and very small numbers, and no trailing zeros.
fn general(magnitude: f64, precision: Option<usize>) -> String {
    let precision = precision.map(|digits| digits.max(1));
    let scientific =
        precision.map_or_else(|| format!("{magnitude:e}"), |digits| format!("{magnitude:.*e}", digits - 1));
    let (mantissa, exponent) = split_exponent(&scientific);
    let mantissa = if mantissa.contains('.') { mantissa.trim_end_matches('0').trim_end_matches('.') } else { mantissa };
    if exponent < -4 || exponent >= precision.map_or(6, |digits| digits as i32) {
        return format!("{mantissa}e{exponent:+03}");
    }
    let digits = mantissa.bytes().filter(u8::is_ascii_digit).count() as i32;
    format!("{:.*}", (digits - 1 - exponent).max(0) as usize, scientific.parse().unwrap_or(magnitude))
}
