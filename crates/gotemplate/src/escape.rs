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

/// A Go literal between `quote`s.
pub fn quoted(bytes: &[u8], quote: char, ascii_only: bool) -> String {
    let mut out = String::from(quote);
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            match CONTROL_ESCAPES.iter().find(|(_, control)| *control == c) {
                Some((letter, _)) => out.extend(['\\', *letter]),
                None if c == quote || c == '\\' => out.extend(['\\', c]),
                None if is_printable(c) && (c.is_ascii() || !ascii_only) => out.push(c),
                None => out.push_str(&match u32::from(c) {
                    code @ ..0x80 => format!("\\x{code:02x}"),
                    code @ ..0x1_0000 => format!("\\u{code:04x}"),
                    code => format!("\\U{code:08x}"),
                }),
            }
        }
        out.extend(chunk.invalid().iter().map(|byte| format!("\\x{byte:02x}")));
    }
    out.push(quote);
    out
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

pub fn js(bytes: &[u8]) -> String {
    let mut out = String::new();
    for c in String::from_utf8_lossy(bytes).chars() {
        match c {
            '\\' | '\'' | '"' => out.extend(['\\', c]),
            c if !"<>&=".contains(c) && (is_printable(c) || c == '\x7f') => out.push(c),
            c => out.push_str(&format!("\\u{:04X}", u32::from(c))),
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
            _ => out.push_str(&format!("%{byte:02X}")),
        }
    }
    out
}
