//! Strings, lists and maps.

use std::collections::BTreeMap;

use base64::engine::{GeneralPurpose, general_purpose::PAD};
use base64::prelude::{BASE64_STANDARD, Engine};
use gotemplate::limits::BYTES as MAX_OUTPUT;
use gotemplate::{Value, exactly};
use sha2::{Digest, Sha256};

use super::{Function, Outcome, one_text};

pub fn find(name: &str) -> Option<Function> {
    Some(match name {
        "base64" => |args| Ok(BASE64_STANDARD.encode(one_bytes(args)?).into()),
        "base64Decode" => |args| decode_base64(one_bytes(args)?).map(Value::bytes),
        "sha256" => |args| Ok(hex::encode(Sha256::digest(one_bytes(args)?)).into()),
        "split" => split,
        "join" => join,
        "indent" => indent,
        "hasPrefix" => |args| two_bytes(args).map(|(text, prefix)| text.starts_with(prefix).into()),
        "hasSuffix" => |args| two_bytes(args).map(|(text, suffix)| text.ends_with(suffix).into()),
        "dict" => dict,
        "list" => |args| Ok(Value::list(args.iter().cloned())),
        "append" => append,
        "parseInt64" => |args| one_text(args)?.parse::<i64>().map(Value::from).map_err(|error| error.to_string()),
        "indexedList" => indexed_list,
        "getAWSAccountID" => {
            |args| one_text(args)?.split(':').nth(1).map(Value::from).ok_or("expected provider:account".into())
        }
        "accountID" => |args| match one_text(args)?.split(':').collect::<Vec<_>>()[..] {
            [_, account] => Ok(account.into()),
            _ => Err("expected provider:account".into()),
        },
        "awsValidID" => |args| Ok(one_text(args)?.replace(':', "__").into()),
        "azID" => |args| Ok(one_text(args)?.rsplit('-').next().unwrap_or_default().into()),
        "azCount" => {
            |args| Ok((exactly::<1>(args)?[0].as_map()?.keys().filter(|zone| *zone != "*").count() as i64).into())
        }
        "asgSize" => group_size,
        "mountUnitName" => |args| {
            one_text(args)?
                .strip_prefix('/')
                .map(|path| path.replace('/', "-").into())
                .ok_or("the path must start with /".into())
        },
        _ => return None,
    })
}

fn one_bytes(args: &[Value]) -> Result<&[u8], String> {
    exactly::<1>(args)?[0].as_bytes()
}

fn two_bytes(args: &[Value]) -> Result<(&[u8], &[u8]), String> {
    let [first, second] = exactly(args)?;
    Ok((first.as_bytes()?, second.as_bytes()?))
}

/// Refuses a result before it is built.
fn bounded(count: usize, each: usize) -> Result<(), String> {
    if count.saturating_mul(each) > MAX_OUTPUT {
        Err(format!("the result would be over {} MiB", MAX_OUTPUT >> 20))
    } else {
        Ok(())
    }
}

/// As Go does: line breaks are skipped, and unused bits are ignored.
pub fn decode_base64(text: &[u8]) -> Result<Vec<u8>, String> {
    const LENIENT: GeneralPurpose =
        GeneralPurpose::new(&base64::alphabet::STANDARD, PAD.with_decode_allow_trailing_bits(true));
    let joined: Vec<u8> = text.iter().copied().filter(|byte| !b"\r\n".contains(byte)).collect();
    LENIENT.decode(joined).map_err(|_| "the text is not valid base64".to_owned())
}

fn split(args: &[Value]) -> Outcome {
    let [text, separator] = exactly(args)?;
    let text = text.as_str()?;
    let separator = separator.as_str()?;
    bounded(text.matches(separator).count(), size_of::<Value>())?;
    let parts = text.split(separator).filter(|part| !part.is_empty() || !separator.is_empty() && !text.is_empty());
    Ok(Value::list(parts))
}

fn join(args: &[Value]) -> Outcome {
    let [separator, list] = exactly(args)?;
    let items = list.as_list().unwrap_or(std::slice::from_ref(list));
    bounded(items.len(), separator.as_bytes()?.len())?;
    let printed: Vec<Vec<u8>> = items.iter().filter(|item| !matches!(item, Value::Nil)).map(Value::printed).collect();
    Ok(Value::bytes(printed.join(separator.as_bytes()?)))
}

fn indent(args: &[Value]) -> Outcome {
    let [width, text] = exactly(args)?;
    let width = usize::try_from(width.as_int()?).map_err(|_| "the width is negative")?;
    let text = text.as_bytes()?;
    let lines = text.split(|byte| *byte == b'\n');
    let size = lines.clone().count().saturating_mul(width).saturating_add(text.len());
    bounded(1, size)?;
    let mut indented = Vec::with_capacity(size + 1);
    for line in lines {
        indented.resize(indented.len() + width, b' ');
        indented.extend_from_slice(line);
        indented.push(b'\n');
    }
    indented.pop();
    Ok(Value::bytes(indented))
}

fn dict(args: &[Value]) -> Outcome {
    let (pairs @ [_, ..], []) = args.as_chunks() else {
        return Err("takes keys and values in pairs, at least one".into());
    };
    let mut entries = BTreeMap::new();
    for [key, value] in pairs {
        if entries.insert(key.as_str()?, value.clone()).is_some() {
            return Err(format!("the key {:?} is given twice", key.as_str()?));
        }
    }
    Ok(Value::map(entries))
}

fn append(args: &[Value]) -> Outcome {
    let [list, added @ ..] = args else { return Err("takes a list and strings".into()) };
    let items: Vec<Value> = list.as_list()?.iter().chain(added).cloned().collect();
    items.iter().try_for_each(|item| item.as_bytes().map(drop))?;
    if added.is_empty() { Err("takes at least one string to add".into()) } else { Ok(Value::list(items)) }
}

fn indexed_list(args: &[Value]) -> Outcome {
    let [pattern, count] = exactly(args)?;
    let pattern = pattern.as_str()?;
    let count = usize::try_from(count.as_int()?).map_err(|_| "the count is negative")?;
    bounded(count.max(1), size_of::<String>() + 8 * pattern.len())?;
    let pieces = pattern.split('$').collect::<Vec<_>>();
    let mut list = String::new();
    for index in 0..count {
        list.push_str(if index == 0 { "" } else { "," });
        for (at, piece) in pieces.iter().enumerate() {
            if at > 0 {
                list.push_str(itoa::Buffer::new().format(index));
            }
            list.push_str(piece);
        }
    }
    Ok(list.into())
}

fn group_size(args: &[Value]) -> Outcome {
    let [size, groups] = exactly(args)?;
    let size = size.as_int()?;
    let groups = groups.as_int()?;
    match size.checked_rem(groups) {
        Some(0) => Ok((size / groups).into()),
        _ => Err(format!("a size of {size} cannot be split evenly over {groups} groups")),
    }
}
