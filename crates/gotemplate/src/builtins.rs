//! Go's predefined functions. `and` and `or` are lazy, so the executor runs them itself.

use std::cmp::Ordering;
use std::sync::Arc;

use crate::{Value, escape, exactly, format};

const NAMES: [&str; 18] = [
    "and", "eq", "ge", "gt", "html", "index", "js", "le", "len", "lt", "ne", "not", "or", "print", "printf", "println",
    "slice", "urlquery",
];

pub fn has(name: &str) -> bool {
    NAMES.contains(&name)
}

/// Whether the call does no more with a string's bytes than to copy or compare them.
pub fn only_copies(name: &str, args: &[Value]) -> bool {
    match name {
        "print" | "println" => args.iter().all(|arg| !matches!(arg, Value::List(_) | Value::Map(_))),
        _ => matches!(name, "eq" | "ne" | "lt" | "le" | "gt" | "ge" | "index" | "slice"),
    }
}

pub fn call(name: &str, args: &[Value]) -> Result<Value, String> {
    let first_and_rest = || args.split_first().ok_or("takes at least 1 argument");
    Ok(match name {
        "not" => (!exactly::<1>(args)?[0].is_true()).into(),
        "eq" => equals_any(args)?.into(),
        "ne" => (!equals_any(exactly::<2>(args)?)?).into(),
        "lt" => (order(args)? == Some(Ordering::Less)).into(),
        "le" => order(args)?.is_some_and(Ordering::is_le).into(),
        "gt" => (!order(args)?.is_some_and(Ordering::is_le)).into(),
        "ge" => (order(args)? != Some(Ordering::Less)).into(),
        "len" => Value::Int(length(&exactly::<1>(args)?[0])? as i64),
        "index" => {
            let (of, keys) = first_and_rest()?;
            keys.iter().try_fold(of.clone(), |of, key| index(&of, key))?
        }
        "slice" => {
            let (of, bounds) = first_and_rest()?;
            slice(of, bounds)?
        }
        "print" => Value::bytes(format::print(args)),
        "println" => Value::bytes(format::println(args)),
        "printf" => {
            let (pattern, args) = first_and_rest()?;
            Value::bytes(format::printf(pattern.as_str()?, args)?)
        }
        "html" => Value::bytes(escape::html(&to_escape(args))),
        "js" => Value::bytes(escape::js(&to_escape(args))),
        "urlquery" => escape::url_query(&to_escape(args)).into(),
        _ => return Err("is not defined".to_owned()),
    })
}

fn to_escape(args: &[Value]) -> Vec<u8> {
    let printable = |arg: &Value| if matches!(arg, Value::Nil) { "<no value>".into() } else { arg.clone() };
    format::print(&args.iter().map(printable).collect::<Vec<_>>())
}

fn equals_any(args: &[Value]) -> Result<bool, String> {
    let [first, others @ ..] = args else { return Err("takes at least 2 arguments".to_owned()) };
    if others.is_empty() {
        return Err("takes at least 2 arguments".to_owned());
    }
    for other in others {
        let equal = match (first, other) {
            (Value::Nil, Value::Nil) => true,
            (Value::Nil, _) | (_, Value::Nil) => false,
            (Value::Bool(a), Value::Bool(b)) => a == b,
            (Value::Object(a), Value::Object(b)) => Arc::ptr_eq(a, b),
            (a, b) => compare(a, b)? == Some(Ordering::Equal),
        };
        if equal {
            return Ok(true);
        }
    }
    Ok(false)
}

fn order(args: &[Value]) -> Result<Option<Ordering>, String> {
    let [a, b] = exactly(args)?;
    compare(a, b)
}

fn compare(a: &Value, b: &Value) -> Result<Option<Ordering>, String> {
    match (a, b) {
        (Value::Int(a), Value::Int(b)) => Ok(a.partial_cmp(b)),
        (Value::Float(a), Value::Float(b)) => Ok(a.partial_cmp(b)),
        (Value::Str(a), Value::Str(b)) => Ok(a.partial_cmp(b)),
        _ => Err(format!("cannot compare {} with {}", a.type_name(), b.type_name())),
    }
}

fn length(of: &Value) -> Result<usize, String> {
    match of {
        Value::Str(bytes) => Ok(bytes.len()),
        Value::List(list) => Ok(list.items.len()),
        Value::Map(map) => Ok(map.entries.len()),
        other => Err(format!("{} has no length", other.type_name())),
    }
}

/// An index that is below `limit`.
fn position(index: &Value, limit: usize) -> Result<usize, String> {
    let Value::Int(index) = index else { return Err(format!("cannot index with {}", index.type_name())) };
    usize::try_from(*index).ok().filter(|&at| at < limit).ok_or_else(|| format!("index {index} is out of range"))
}

fn index(of: &Value, key: &Value) -> Result<Value, String> {
    match of {
        Value::Str(bytes) => Ok(Value::Int(bytes[position(key, bytes.len())?].into())),
        Value::List(list) => Ok(list.items[position(key, list.items.len())?].clone()),
        Value::Map(map) => Ok(map.entries.get(key.as_str()?).unwrap_or(&map.zero).clone()),
        other => Err(format!("cannot index {}", other.type_name())),
    }
}

fn slice(of: &Value, bounds: &[Value]) -> Result<Value, String> {
    let length = length(of)?;
    let bounds = bounds.iter().map(|bound| position(bound, length + 1)).collect::<Result<Vec<_>, _>>()?;
    if !bounds.is_sorted() {
        return Err("the bounds are out of order".to_owned());
    }
    let range = bounds.first().copied().unwrap_or(0)..bounds.get(1).copied().unwrap_or(length);
    match of {
        Value::Str(bytes) if bounds.len() <= 2 => Ok(Value::bytes(&bytes[range])),
        Value::List(list) if bounds.len() <= 3 => Ok(Value::list(list.items[range].iter().cloned())),
        other => Err(format!("cannot slice {} with {} bounds", other.type_name(), bounds.len())),
    }
}
