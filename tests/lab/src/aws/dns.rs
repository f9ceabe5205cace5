//! Route 53, for plain records.

use std::collections::BTreeSet;

use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use clm_core::remnants::DnsRecord;
use clm_sim::aws::{Account, Refusal};
use serde_json::json;

use super::query::{PAGE, Query, xml};

/// The content of each element of that name.
fn elements<'a>(text: &'a str, name: &str) -> Vec<&'a str> {
    let (open, close) = (format!("<{name}>"), format!("</{name}>"));
    text.split(&open).skip(1).filter_map(|rest| Some(rest.split_once(&close)?.0)).collect()
}

fn page(account: &Account, zone: &str, query: &Query) -> String {
    let mut all: Vec<&DnsRecord> = account.records.iter().filter(|record| record.zone == zone).collect();
    all.sort();
    all.retain(|record| (record.name.as_str(), record.kind.as_str()) >= (query.get("name"), query.get("type")));
    let set = |record: &&DnsRecord| {
        let values: Vec<_> = record.values.iter().map(|value| json!({"Value": value})).collect();
        let fields = json!({"Name": record.name, "Type": record.kind, "TTL": 300, "ResourceRecords": values});
        xml(&json!({"ResourceRecordSet": fields}), "ResourceRecord")
    };
    let (sets, next) = (all.iter().take(PAGE).map(set).collect::<String>(), all.get(PAGE));
    let rest = json!({
        "IsTruncated": next.is_some(), "MaxItems": PAGE,
        "NextRecordName": next.map(|record| &record.name), "NextRecordType": next.map(|record| &record.kind),
    });
    format!("<ResourceRecordSets>{sets}</ResourceRecordSets>{}", xml(&rest, ""))
}

pub fn answer(account: &mut Account, request: &Parts, body: &[u8]) -> Result<Response, Refusal> {
    let path = request.uri.path().trim_start_matches("/2013-04-01").trim_end_matches('/');
    let (action, content) = match (request.method.as_str(), path.strip_suffix("/rrset")) {
        ("GET", None) => {
            let zones: BTreeSet<&String> = account.records.iter().map(|record| &record.zone).collect();
            let zones: Vec<_> =
                zones.into_iter().map(|id| json!({"Id": id, "Name": "example.org.", "CallerReference": id})).collect();
            (
                "ListHostedZones",
                xml(&json!({"HostedZones": zones, "IsTruncated": false, "MaxItems": 100}), "HostedZone"),
            )
        }
        ("GET", Some(zone)) => (
            "ListResourceRecordSets",
            page(account, zone, &Query::read(request.uri.query().unwrap_or_default().as_bytes())),
        ),
        ("POST", Some(zone)) => {
            let body = String::from_utf8_lossy(body).replace("&quot;", "\"");
            if elements(&body, "Action").iter().any(|action| *action != "DELETE") {
                return super::not_modelled("making records");
            }
            let record = |set: &str| DnsRecord {
                zone: zone.to_owned(),
                name: elements(set, "Name").concat(),
                kind: elements(set, "Type").concat(),
                values: elements(set, "Value").into_iter().map(str::to_owned).collect(),
                ..DnsRecord::default()
            };
            account
                .delete_records(&elements(&body, "ResourceRecordSet").into_iter().map(record).collect::<Vec<_>>())?;
            let change = json!({"Id": "1", "Status": "PENDING", "SubmittedAt": format!("{:.0}", account.now)});
            ("ChangeResourceRecordSets", xml(&json!({"ChangeInfo": change}), ""))
        }
        _ => return super::not_modelled(path),
    };
    Ok(format!("<{action}Response>{content}</{action}Response>").into_response())
}
