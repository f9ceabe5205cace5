//! Route 53 records.

use aws_sdk_route53::Client;
use aws_sdk_route53::types::{Change, ChangeAction, ChangeBatch, ResourceRecordSet};
use clm_core::remnants::{Claimed, DnsRecord};
use clm_engine::ports::{Error, Kind, Result};

use crate::account::Account;
use crate::errors::Fault;
use crate::text;

fn record(zone: &str, set: &ResourceRecordSet) -> DnsRecord {
    DnsRecord {
        zone: zone.to_owned(),
        name: set.name().to_lowercase(),
        kind: set.r#type().as_str().to_owned(),
        set: text(set.set_identifier()),
        is_alias: set.alias_target().is_some(),
        values: set.resource_records().iter().map(|record| record.value().to_owned()).collect(),
    }
}

/// All of a zone's, or those of one name. The SDK has no paginator for them.
async fn list(client: &Client, zone: &str, name: Option<&str>) -> Result<Vec<ResourceRecordSet>> {
    let mut request =
        client.list_resource_record_sets().hosted_zone_id(zone).set_start_record_name(name.map(str::to_owned));
    let (mut found, is_wanted) = (Vec::new(), |found: &str| name.is_none_or(|name| name.eq_ignore_ascii_case(found)));
    loop {
        let page = request.clone().send().await.map_err(Fault::into_error)?;
        found.extend(page.resource_record_sets.into_iter().filter(|set| is_wanted(set.name())));
        match page.next_record_name.filter(|next| page.is_truncated && is_wanted(next)) {
            Some(next) => {
                request = request
                    .start_record_name(next)
                    .set_start_record_type(page.next_record_type)
                    .set_start_record_identifier(page.next_record_identifier)
            }
            None => return Ok(found),
        }
    }
}

pub async fn all(account: &Account) -> Result<Vec<DnsRecord>> {
    let client = Client::new(&account.reading);
    let mut found = Vec::new();
    for zone in
        client.list_hosted_zones().into_paginator().items().send().try_collect().await.map_err(Fault::into_error)?
    {
        found.extend(list(&client, zone.id(), None).await?.iter().map(|set| record(zone.id(), set)));
    }
    Ok(found)
}

/// Route 53 makes the whole batch or none of it, and only if each record still is as it was read.
pub async fn delete(account: &Account, Claimed { claim, records }: &Claimed) -> Result<()> {
    let reader = Client::new(&account.reading);
    let mut changes = Vec::new();
    for wanted in records.iter().chain([claim]) {
        let sets = list(&reader, &claim.zone, Some(&wanted.name)).await?;
        let same = sets.into_iter().find(|set| record(&claim.zone, set) == *wanted);
        let same =
            same.ok_or(Error::new(Kind::Conflict, format!("{} has changed since it was listed", wanted.name)))?;
        changes.push(
            Change::builder()
                .action(ChangeAction::Delete)
                .resource_record_set(same)
                .build()
                .map_err(Error::permanent)?,
        );
    }
    let batch = ChangeBatch::builder().set_changes(Some(changes)).build().map_err(Error::permanent)?;
    let request = Client::new(&account.writing).change_resource_record_sets().hosted_zone_id(&claim.zone);
    match request.change_batch(batch).send().await {
        Err(error) if error.is("InvalidChangeBatch") => Err(Error { kind: Kind::Conflict, ..error.into_error() }),
        result => result.map(drop).map_err(Fault::into_error),
    }
}
