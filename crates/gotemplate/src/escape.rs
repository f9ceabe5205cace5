//! Quoting and escaping, as Go does them.

use unicode_general_category::{GeneralCategory as Category, get_general_category};

/// The letter after a backslash, and the character that it stands for.
pub const CONTROL_ESCAPES: [(char, char); 7] =
    [('a', '\x07'), ('b', '\x08'), ('f', '\x0c'), ('n', '\n'), ('r', '\r'), ('t', '\t'), ('v', '\x0b')];

pub fn is_printable(c: char) -> bool {
    use Category::*;
    c == ' '
        || !matches!(
            get_general_category(c),
            Control
                | Format
                | Surrogate
                | PrivateUse
                | Unassigned
                | SpaceSeparator
                | LineSeparator
                | ParagraphSeparator
        )
}

pub const LOWER: &[u8; 16] = b"0123456789abcdef";
pub const UPPER: &[u8; 16] = b"0123456789ABCDEF";

/// With at least `width` digits. `format!` would allocate for each byte.
pub fn push_hex(out: &mut String, prefix: &str, code: u32, width: u32, digits: &[u8; 16]) {
    out.push_str(prefix);
    for place in (0..width.max((32 - code.leading_zeros()).div_ceil(4))).rev() {
        out.push(digits[(code >> (4 * place)) as usize % 16].into());
    }
}

/// A Go literal between `quote`s.
pub fn quoted(bytes: &[u8], quote: char, ascii_only: bool) -> String {
    let mut out = String::from(quote);
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            match CONTROL_ESCAPES.iter().find(|(_, control)| *control == c) {
                Some((letter, _)) => out.extend(['\\', *letter]),
                None if c == quote || c == '\\' => out.extend(['\\', c]),
                None if is_printable(c) && (c.is_ascii() || !ascii_only) => out.push(c),
                None => match u32::from(c) {
                    code @ ..0x80 => push_hex(&mut out, "\\x", code, 2, LOWER),
                    code @ ..0x1_0000 => push_hex(&mut out, "\\u", code, 4, LOWER),
                    code => push_hex(&mut out, "\\U", code, 8, LOWER),
                },
            }
        }
        chunk.invalid().iter().for_each(|byte| push_hex(&mut out, "\\x", (*byte).into(), 2, LOWER));
    }
    out.push(quote);
    out
}

/// A raw Go literal, if the text can stand in one on a single line.
pub fn backquoted(bytes: &[u8]) -> Option<String> {
    let is_barred = |c: char| c.is_ascii_control() && c != '\t' || c == '`' || c == '\u{feff}';
    std::str::from_utf8(bytes).ok().filter(|text| !text.contains(is_barred)).map(|text| format!("`{text}`"))
}

pub fn html(bytes: &[u8]) -> Vec<u8> {
    let replace = |byte| -> &[u8] {
        match byte {
            &b'"' => b"&#34;",
            b'\'' => b"&#39;",
            b'&' => b"&amp;",
            b'<' => b"&lt;",
            b'>' => b"&gt;",
            0 => "\u{fffd}".as_bytes(),
            other => std::slice::from_ref(other),
        }
    };
    bytes.iter().flat_map(replace).copied().collect()
}

/// Bytes that are not UTF-8 stay as they are.
pub fn js(bytes: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    for chunk in bytes.utf8_chunks() {
        out.extend(js_text(chunk.valid()).as_bytes());
        out.extend(chunk.invalid());
    }
    out
}

fn js_text(text: &str) -> String {
    let mut out = String::new();
    for c in text.chars() {
        match c {
            '\\' | '\'' | '"' => out.extend(['\\', c]),
            c if !"<>&=".contains(c) && (is_printable(c) || c == '\x7f') => out.push(c),
            c => push_hex(&mut out, "\\u", c.into(), 4, UPPER),
        }
    }
    out
}

pub fn url_query(bytes: &[u8]) -> String {
    let mut out = String::new();
    for &byte in bytes {
        match byte {
            b' ' => out.push('+'),
            _ if byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte) => out.push(byte.into()),
            _ => push_hex(&mut out, "%", byte.into(), 2, UPPER),
        }
    }
    out
}
