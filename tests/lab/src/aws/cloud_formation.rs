//! CloudFormation.

use clm_core::Strings;
use clm_sim::aws::{Account, Difference, Refusal, Stack, StackEvent, invalid};
use serde_json::{Value, json};

use super::query::Query;

fn template(account: &Account, query: &Query) -> Result<String, Refusal> {
    let body = query.get("TemplateBody");
    if body.len() > 51_200 {
        return invalid(format!(
            "1 validation error detected: Value '{body}' at 'templateBody' failed to satisfy constraint: Member must have length less than or equal to 51200"
        ));
    }
    match query.get("TemplateURL").splitn(5, '/').collect::<Vec<_>>()[..] {
        [_, _, _, bucket, key] => match account.buckets.get(bucket).and_then(|objects| objects.get(key)) {
            Some(stored) => Ok(String::from_utf8_lossy(stored).into_owned()),
            None => invalid("S3 error: The specified key does not exist."),
        },
        _ => Ok(body.to_owned()),
    }
}

fn stack(stack: &Stack) -> Value {
    let pairs = |map: &Strings, key: &str, value: &str| {
        map.iter().map(|(name, text)| json!({key: name, value: text})).collect::<Vec<_>>()
    };
    json!({
        "StackId": stack.id, "StackName": stack.name, "StackStatus": stack.status,
        "EnableTerminationProtection": stack.protected,
        "Tags": pairs(&stack.tags, "Key", "Value"), "Outputs": pairs(&stack.outputs, "OutputKey", "OutputValue"),
    })
}

fn event(stack: &Stack, event: &StackEvent) -> Value {
    let (id, kind) = event.resource.clone().unwrap_or((stack.name.clone(), "AWS::CloudFormation::Stack".to_owned()));
    let physical = if event.resource.is_none() { stack.id.as_str() } else { "" };
    json!({
        "StackId": stack.id, "LogicalResourceId": id, "PhysicalResourceId": physical, "ResourceType": kind,
        "ResourceStatus": event.status, "ResourceStatusReason": event.reason,
    })
}

fn change(difference: &Difference) -> Value {
    let recreation = |name: &str| match name {
        "LaunchTemplate" | "MixedInstancesPolicy" => "Conditionally",
        "RoleArn" if difference.kind() == "AWS::EKS::Cluster" => "Always",
        _ if Difference::recreates(name) => "Always",
        _ => "Never",
    };
    let replacement = |name: &String| match recreation(name) {
        "Always" if difference.cause(name).is_none() => "True",
        "Never" => "False",
        _ => "Conditional",
    };
    let worst = ["True", "Conditional"]
        .into_iter()
        .find(|it| difference.properties.iter().any(|name| replacement(name) == *it));
    let action = if difference.before.is_none() {
        "Add"
    } else if difference.after.is_none() {
        "Remove"
    } else {
        "Modify"
    };
    let details = difference.properties.iter().map(|name| {
        let target = json!({"Attribute": "Properties", "Name": name, "RequiresRecreation": recreation(name)});
        let (Some(cause), Some(after)) = (difference.cause(name), &difference.after) else {
            return json!({"Target": target, "Evaluation": "Static", "ChangeSource": "DirectModification"});
        };
        let is_arn = after.properties[name].to_string().contains("Arn");
        let cause = format!("{cause}.{}", if is_arn { "Arn" } else { "LatestVersionNumber" });
        json!({"Target": target, "Evaluation": "Dynamic", "ChangeSource": "ResourceAttribute", "CausingEntity": cause})
    });
    json!({"Type": "Resource", "ResourceChange": {
        "Action": action, "LogicalResourceId": difference.logical_id, "ResourceType": difference.kind(),
        "PhysicalResourceId": difference.before.as_ref().map(|before| &before.physical_id),
        "Replacement": worst.unwrap_or("False"), "Details": details.collect::<Vec<_>>(),
    }})
}

fn invalid_in<'a>(account: &'a Account, change_set: &str) -> Result<Option<&'a Difference>, Refusal> {
    let is_invalid = |it: &&Difference| Some(&it.logical_id) == account.faults.invalid_resource.as_ref();
    Ok(account.change_set(change_set)?.differences.iter().find(is_invalid))
}

pub fn answer(account: &mut Account, query: &Query) -> Result<Value, Refusal> {
    let (name, token, change_set) =
        (query.get("StackName"), query.get("ClientRequestToken"), query.get("ChangeSetName"));
    let tags: Strings = query
        .each("Tags.member.#.Key")
        .into_iter()
        .zip(query.each("Tags.member.#.Value"))
        .map(|(key, value)| (key.into(), value.into()))
        .collect();
    let paged = |key: &str, (items, next): (Vec<Value>, Option<String>)| json!({key: items, "NextToken": next});
    let (done, protected) = (|()| json!({}), query.get("EnableTerminationProtection") == "true");
    match query.get("Action") {
        "DescribeStacks" if name.is_empty() => Ok(paged(
            "Stacks",
            query.page(account.stacks.iter().filter(|stack| stack.status != "DELETE_COMPLETE").map(stack)),
        )),
        "DescribeStacks" => Ok(json!({"Stacks": [stack(account.stack(name)?)]})),
        "GetTemplate" => Ok(json!({"TemplateBody": account.stack(name)?.body})),
        "DescribeStackEvents" => account
            .stack(name)
            .map(|stack| paged("StackEvents", query.page(stack.events.iter().rev().map(|it| event(stack, it))))),
        "ListStackResources" => {
            let all = account.stack(name)?.resources.iter().map(|(id, it)| {
                json!({
                    "LogicalResourceId": id, "PhysicalResourceId": it.physical_id, "ResourceType": it.kind,
                })
            });
            Ok(paged("StackResourceSummaries", query.page(all)))
        }
        "CreateStack" => {
            Ok(json!({"StackId": account.create_stack(name, &template(account, query)?, tags, protected, token)?}))
        }
        "CreateChangeSet" => {
            Ok(json!({"Id": account.create_change_set(name, change_set, &template(account, query)?, tags)?}))
        }
        "DescribeEvents" => {
            let events = invalid_in(account, change_set)?.map(|it| {
                json!({
                    "EventType": "VALIDATION_ERROR", "LogicalResourceId": it.logical_id, "ResourceType": it.kind(),
                    "ValidationFailureMode": "FAIL", "ValidationStatusReason": "Unsupported property [Colour]",
                })
            });
            Ok(json!({"OperationEvents": Vec::from_iter(events)}))
        }
        "DescribeChangeSet" => Ok(match account.change_set(change_set)? {
            _ if invalid_in(account, change_set)?.is_some() => json!({
                "Status": "FAILED", "ExecutionStatus": "UNAVAILABLE",
                "StatusReason": "The following hook(s)/validation failed: [AWS::EarlyValidation::PropertyValidation].",
            }),
            found if found.differences.is_empty() => {
                json!({
                    "Status": "FAILED", "ExecutionStatus": "UNAVAILABLE",
                    "StatusReason": "The submitted information didn't contain changes. Submit different information to create a change set.",
                })
            }
            found => {
                let (changes, next) =
                    query.page(found.differences.iter().filter(|it| !it.logical_id.is_empty()).map(change));
                json!({
                    "Status": "CREATE_COMPLETE",
                    "ExecutionStatus": if found.executed { "EXECUTE_COMPLETE" } else { "AVAILABLE" },
                    "Changes": changes, "NextToken": next,
                })
            }
        }),
        "ExecuteChangeSet" => account.execute_change_set(change_set, token).map(done),
        "DeleteChangeSet" => {
            account.change_sets.remove(change_set);
            Ok(json!({}))
        }
        "UpdateTerminationProtection" => account.protect_stack(name, protected).map(done),
        "ContinueUpdateRollback" => account.continue_rollback(name, token).map(done),
        "RollbackStack" => account.roll_back(name, token).map(done),
        "DeleteStack" => account.delete_stack(name, token).map(done),
        action => super::not_modelled(action),
    }
}
