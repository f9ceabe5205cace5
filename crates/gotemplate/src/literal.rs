//! Go's number, character and string literals.

use crate::Value;

/// Reads the number at the start of `text`, and gives its length.
pub fn number(text: &str) -> Result<(Value, usize), String> {
    let sign = usize::from(text.starts_with(['+', '-']));
    let is_hex = text[sign..].starts_with("0x") || text[sign..].starts_with("0X");
    let mut end = sign;
    for (at, c) in text.char_indices().skip(sign) {
        let exponent_sign = matches!(c, '+' | '-') && !is_hex && text[..at].ends_with(['e', 'E']);
        if !(c.is_alphanumeric() || c == '_' || c == '.' || exponent_sign) {
            break;
        }
        end = at + c.len_utf8();
    }
    let bad = || format!("bad number {}", &text[..end]);
    let unsigned = &text[sign..end];
    let underscores_between_digits = unsigned.split('_').all(|part| !part.is_empty());
    if !underscores_between_digits || !unsigned.starts_with(|c: char| c.is_ascii_digit() || c == '.') {
        return Err(bad());
    }
    let digits = unsigned.replace('_', "").to_ascii_lowercase();
    let negative = text.starts_with('-');
    if !is_hex && digits.contains(['.', 'e']) {
        let value = digits.parse::<f64>().ok().filter(|value| value.is_finite()).ok_or_else(bad)?;
        return Ok((Value::Float(if negative { -value } else { value }), end));
    }
    let (radix, digits) = match digits.as_bytes() {
        [b'0', b'x', ..] => (16, &digits[2..]),
        [b'0', b'o', ..] => (8, &digits[2..]),
        [b'0', b'b', ..] => (2, &digits[2..]),
        [b'0', _, ..] => (8, &digits[1..]),
        _ => (10, &digits[..]),
    };
    let magnitude = i128::from_str_radix(digits, radix).map_err(|_| bad())?;
    let value = i64::try_from(if negative { -magnitude } else { magnitude });
    Ok((Value::Int(value.map_err(|_| format!("{} overflows int", &text[..end]))?), end))
}

/// Reads the literal that `quote` opens at the start of `text`, and gives its length.
pub fn quoted(text: &str, quote: char) -> Result<(Value, usize), String> {
    if quote == '`' {
        let length = text[1..].find('`').ok_or("unterminated raw string")?;
        return Ok((text[1..=length].replace('\r', "").into(), length + 2));
    }
    let mut chars = text[1..].chars();
    let mut pieces = Vec::new();
    loop {
        match chars.next() {
            None | Some('\n') => return Err("unterminated quoted text".to_owned()),
            Some(c) if c == quote => break,
            Some('\\') => pieces.push(escaped(&mut chars, quote).ok_or("bad escape in quoted text")?),
            Some(c) => pieces.push(Piece::Char(c)),
        }
    }
    let value = match (quote, &pieces[..]) {
        ('\'', [Piece::Char(c)]) => Value::Int(u32::from(*c).into()),
        ('\'', [Piece::Byte(byte)]) => Value::Int((*byte).into()),
        ('\'', _) => return Err("a character constant holds exactly one character".to_owned()),
        _ => {
            let mut bytes = Vec::new();
            for piece in pieces {
                match piece {
                    Piece::Byte(byte) => bytes.push(byte),
                    Piece::Char(c) => bytes.extend(c.encode_utf8(&mut [0; 4]).as_bytes()),
                }
            }
            Value::bytes(bytes)
        }
    };
    Ok((value, text.len() - chars.as_str().len()))
}

enum Piece {
    Byte(u8),
    Char(char),
}

fn escaped(chars: &mut std::str::Chars, quote: char) -> Option<Piece> {
    let first = chars.next()?;
    let mut digits = |count, radix, start| {
        (0..count).try_fold(start, |sum: u32, _| Some(sum * radix + chars.next()?.to_digit(radix)?))
    };
    Some(match first {
        'x' => Piece::Byte(digits(2, 16, 0)? as u8),
        '0'..='7' => Piece::Byte(u8::try_from(digits(2, 8, first.to_digit(8)?)?).ok()?),
        'u' => Piece::Char(char::from_u32(digits(4, 16, 0)?)?),
        'U' => Piece::Char(char::from_u32(digits(8, 16, 0)?)?),
        c if c == quote || c == '\\' => Piece::Char(c),
        c => Piece::Char(crate::escape::CONTROL_ESCAPES.iter().find(|(letter, _)| *letter == c)?.1),
    })
}
