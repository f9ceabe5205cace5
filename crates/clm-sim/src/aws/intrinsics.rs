//! CloudFormation's functions, but for those that choose or that reach outside the stack.

use serde_json::{Value, json};

use super::{Refusal, ZONES, invalid};

const FUNCTIONS: [&str; 8] =
    ["Ref", "Fn::GetAtt", "Fn::Sub", "Fn::Join", "Fn::Select", "Fn::Split", "Fn::GetAZs", "Fn::Cidr"];

fn call(value: &Value) -> Option<(&str, &Value)> {
    let (name, argument) = value.as_object().filter(|map| map.len() == 1)?.iter().next()?;
    (name == "Ref" || name.starts_with("Fn::")).then_some((name.as_str(), argument))
}

/// Also spells each call in one way: `Fn::GetAtt` with a list, and `Fn::Sub` as a `Fn::Join`.
pub fn checked(value: Value) -> Result<Value, Refusal> {
    match call(&value) {
        Some(("Fn::GetAtt", Value::String(path))) => Ok(json!({"Fn::GetAtt": Vec::from_iter(path.splitn(2, '.'))})),
        Some(("Fn::Sub", argument)) => {
            let mut pieces = argument.as_str().or(argument[0].as_str()).unwrap_or_default().split("${");
            let mut parts = vec![json!(pieces.next())];
            for (name, rest) in pieces.map(|piece| piece.split_once('}').unwrap_or((piece, ""))) {
                let part = match (name.strip_prefix('!'), argument[1].get(name)) {
                    (Some(literal), _) => json!(format!("${{{literal}}}")),
                    (_, Some(given)) => given.clone(),
                    _ if name.contains('.') => checked(json!({"Fn::GetAtt": name}))?,
                    _ => json!({"Ref": name}),
                };
                parts.extend([part, json!(rest)]);
            }
            Ok(json!({"Fn::Join": ["", parts]}))
        }
        Some((name, _)) if !FUNCTIONS.contains(&name) => invalid(format!("{name} is not modelled")),
        _ => Ok(value),
    }
}

/// The logical ids that a value refers to.
pub fn references(value: &Value) -> Vec<&str> {
    match (call(value), value) {
        (Some(("Ref", id)), _) => Vec::from_iter(id.as_str().filter(|id| !id.starts_with("AWS::"))),
        (Some(("Fn::GetAtt", path)), _) => Vec::from_iter(path[0].as_str()),
        (_, Value::Object(map)) => map.values().flat_map(references).collect(),
        (_, Value::Array(items)) => items.iter().flat_map(references).collect(),
        _ => Vec::new(),
    }
}

/// `look_up` gets a logical id or a pseudo parameter, and an attribute's name or none.
pub fn resolve(value: &Value, look_up: &impl Fn(&str, Option<&str>) -> String) -> Value {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let number = |value: &Value| text(value).parse::<usize>().unwrap_or_default();
    let Some((name, argument)) = call(value) else {
        return match value {
            Value::Object(map) => map.iter().map(|(key, value)| (key.clone(), resolve(value, look_up))).collect(),
            Value::Array(items) => items.iter().map(|item| resolve(item, look_up)).collect(),
            other => other.clone(),
        };
    };
    let argument = resolve(argument, look_up);
    let first = &argument[0];
    let second = &argument[1];
    match name {
        "Ref" => json!(look_up(&text(&argument), None)),
        "Fn::GetAtt" => json!(look_up(&text(first), second.as_str())),
        "Fn::Join" => json!(second.as_array().into_iter().flatten().map(text).collect::<Vec<_>>().join(&text(first))),
        "Fn::Select" => second[number(first)].clone(),
        "Fn::Split" => json!(Vec::from_iter(text(second).split(&text(first)))),
        "Fn::GetAZs" => json!(ZONES),
        // No address is ever used, so the blocks only have to differ.
        _ => (0..number(second)).map(|at| format!("block {at} of {}", text(first))).collect(),
    }
}
