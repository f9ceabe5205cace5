//! Templates whose results were recorded from Go.

use std::sync::Arc;

use clm_render::{Facts, Library, cluster_value, pool_value};
use gotemplate::{Template, Value};
use serde_json::Value as Json;

fn plain(json: &Json) -> Value {
    match json {
        Json::Null => Value::Nil,
        Json::Bool(value) => (*value).into(),
        Json::Number(number) => {
            number.as_i64().map_or_else(|| Value::Float(number.as_f64().expect("a number")), Value::Int)
        }
        Json::String(text) => text.into(),
        Json::Array(items) => Value::list(items.iter().map(plain)),
        Json::Object(entries) => Value::map(entries.iter().map(|(key, value)| (key, plain(value)))),
    }
}

fn root(data: &Json) -> Value {
    let Json::Object(entries) = data else { return plain(data) };
    Value::map(entries.iter().map(|(key, json)| {
        let json = json.clone();
        let value = match key.as_str() {
            "Cluster" => cluster_value(Arc::new(serde_json::from_value(json).expect("a cluster")), Arc::new([])),
            "NodePool" => pool_value(&serde_json::from_value(json).expect("a pool")),
            "strmap" => Value::string_map(serde_json::from_value::<clm_core::Strings>(json).expect("strings")),
            _ => plain(&json),
        };
        (key, value)
    }))
}

fn render(template: &str, data: &Json) -> Result<String, gotemplate::Error> {
    let facts = Facts::default();
    let library = Library::new(&facts);
    let output = Template::parse(template, &library)?.render(&root(data), &library)?;
    Ok(String::from_utf8_lossy(&output).into_owned())
}

/// The topic `gotype` depends on Go's exact integer types, and `quirk` on its bugs. Neither is imitated.
#[test]
fn all_261_cases_match_go() {
    let cases =
        include_str!("data/template-cases.jsonl").lines().map(|line| serde_json::from_str::<Json>(line).unwrap());
    let cases: Vec<Json> = cases
        .filter(|case| !["gotype/", "quirk/"].iter().any(|topic| case["name"].as_str().unwrap().starts_with(topic)))
        .collect();
    let mut wrong = Vec::new();
    for case in &cases {
        let result = render(case["template"].as_str().unwrap(), &case["data"]);
        if result.as_deref().ok() != case["output"].as_str() {
            wrong.push(format!(
                "{}: {}\n  Go:   {}\n  ours: {result:?}",
                case["name"], case["template"], case["output"]
            ));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    assert_eq!(cases.len(), 261);
}

#[test]
fn public_key_is_the_one_that_belongs_to_the_private_key() {
    use pkcs1::der::asn1::{AnyRef, OctetStringRef};
    use pkcs1::der::{Decode, Reader, SliceReader};

    let pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap();
    // PKCS#8 wraps the PKCS#1 form after a version and an algorithm.
    let mut fields = SliceReader::new(AnyRef::from_der(pair.serialized_der()).unwrap().value()).unwrap();
    let (_, _, private): (AnyRef, AnyRef, OctetStringRef) =
        (fields.decode().unwrap(), fields.decode().unwrap(), fields.decode().unwrap());
    let private = pem::encode(&pem::Pem::new("RSA PRIVATE KEY", private.as_bytes()));
    assert_eq!(render("{{ publicKey .key }}", &serde_json::json!({"key": private})), Ok(pair.public_key_pem()));
}
