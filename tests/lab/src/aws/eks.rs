//! EKS, with the paths and the fields of its API model.

use std::collections::BTreeMap;

use axum::Json;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use clm_core::kube_version::KubeVersion;
use clm_sim::aws::eks::{Addon, Request, not_found};
use clm_sim::aws::node_groups::NodeGroupRequest;
use clm_sim::aws::{Account, Refusal};
use serde_json::{Value, json};

use super::query::PAGE;
use super::{Control, not_modelled};

/// The name of a request's action, its cluster, and its add-on, node group or update.
pub fn route(request: &Parts) -> (&'static str, &str, &str) {
    let path: Vec<&str> = request.uri.path().trim_matches('/').split('/').collect();
    let action = match (request.method.as_str(), &path[..]) {
        ("GET", ["addons", "supported-versions"]) => "DescribeAddonVersions",
        ("GET", ["clusters"]) => "ListClusters",
        ("GET", ["clusters", _]) => "DescribeCluster",
        ("POST", ["clusters", _, "updates"]) => "UpdateClusterVersion",
        ("GET", ["clusters", _, "updates", _]) => "DescribeUpdate",
        ("POST", ["clusters", _, "insights"]) => "ListInsights",
        ("GET", ["clusters", _, "addons"]) => "ListAddons",
        ("GET", ["clusters", _, "addons", _]) => "DescribeAddon",
        ("POST", ["clusters", _, "addons", _, "update"]) => "UpdateAddon",
        ("GET", ["clusters", _, "node-groups"]) => "ListNodegroups",
        ("GET", ["clusters", _, "node-groups", _]) => "DescribeNodegroup",
        ("POST", ["clusters", _, "node-groups", _, "update-version"]) => "UpdateNodegroupVersion",
        _ => "Unknown",
    };
    (action, path.get(1).unwrap_or(&""), path.get(3).unwrap_or(&""))
}

pub fn refuse(Refusal { code, message }: &Refusal) -> Response {
    let status = match *code {
        "ResourceNotFoundException" => StatusCode::NOT_FOUND,
        "ResourceInUseException" => StatusCode::CONFLICT,
        "AccessDenied" => StatusCode::FORBIDDEN,
        _ => StatusCode::BAD_REQUEST,
    };
    (status, [("x-amzn-errortype", *code)], Json(json!({"message": message}))).into_response()
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned)
}

/// EKS takes no patch version.
fn minor(version: &Value) -> Result<Option<u32>, Refusal> {
    match version.as_str().map(str::parse) {
        None => Ok(None),
        Some(Ok(KubeVersion { minor, patch: None })) => Ok(Some(minor)),
        _ => Err(Refusal { code: "InvalidParameterException", message: format!("unsupported version {version}") }),
    }
}

/// The page that `input` asks for, under `key`.
fn page(key: &str, items: impl IntoIterator<Item = impl Into<Value>>, input: &Value) -> Value {
    let start = input["nextToken"].as_str().and_then(|token| token.parse().ok()).unwrap_or(0);
    let mut rest = items.into_iter().map(Into::into).skip(start);
    let items: Vec<Value> = rest.by_ref().take(PAGE).collect();
    json!({key: items, "nextToken": rest.next().map(|_| (start + PAGE).to_string())})
}

fn update_request(action: &str, name: &str, input: &Value) -> Result<Request, Refusal> {
    if input["force"] == true || action == "UpdateAddon" && input["resolveConflicts"] != "PRESERVE" {
        return not_modelled("an update that forces or overwrites");
    }
    let (name, template) = (name.to_owned(), &input["launchTemplate"]);
    Ok(match action {
        "UpdateClusterVersion" => Request::ControlPlane(minor(&input["version"])?.unwrap_or_default()),
        "UpdateAddon" => {
            let addon = Addon {
                version: text(&input["addonVersion"]).unwrap_or_default(),
                role: text(&input["serviceAccountRoleArn"]),
                configuration: text(&input["configurationValues"]),
                has_failed_update: false,
            };
            Request::Addon(name, addon)
        }
        _ => {
            let wanted = NodeGroupRequest {
                minor: minor(&input["version"])?,
                release: text(&input["releaseVersion"]),
                template: text(&template["id"]).zip(text(&template["version"]).and_then(|it| it.parse().ok())),
            };
            Request::NodeGroup(name, wanted)
        }
    })
}

fn describe_update(account: &Account, id: &str, input: &Value) -> Result<Value, Refusal> {
    let subject = input["addonName"].as_str().or(input["nodegroupName"].as_str()).unwrap_or_default();
    Ok(match &account.eks_update(id, subject)?.outcome {
        None => json!({"id": id, "status": "InProgress"}),
        Some(Ok(())) => json!({"id": id, "status": "Successful"}),
        Some(Err(it)) => {
            let error = json!({"errorCode": it.code, "errorMessage": it.message, "resourceIds": it.resources});
            json!({"id": id, "status": "Failed", "errors": [error]})
        }
    })
}

fn addon_versions(account: &Account, input: &Value) -> Result<Value, Refusal> {
    let (name, kubernetes) = (input["addonName"].as_str().unwrap_or_default(), &input["kubernetesVersion"]);
    let version = |(version, is_default)| json!({"addonVersion": version, "compatibilities": [{"clusterVersion": kubernetes, "defaultVersion": is_default}]});
    let versions: Vec<_> =
        account.addon_versions_for(name, minor(kubernetes)?.unwrap_or_default()).into_iter().map(version).collect();
    Ok(json!({"addons": [{"addonName": name, "addonVersions": versions}]}))
}

fn describe(account: &Account, control: &Control, request: &Parts, input: &Value) -> Result<Value, Refusal> {
    let (action, cluster_name, name) = route(request);
    let (cluster, status) = (account.eks_cluster(cluster_name)?, account.eks_status(cluster_name, name));
    Ok(match action {
        "DescribeCluster" => {
            let mut described = control.eks_access.get(cluster_name).cloned().unwrap_or_default();
            described["version"] = json!(format!("1.{}", cluster.minor));
            (described["status"], described["tags"]) = (json!(status), json!(cluster.tags));
            json!({"cluster": described})
        }
        "DescribeUpdate" => json!({"update": describe_update(account, name, input)?}),
        "ListInsights" => {
            let passed = ("Cluster health issues", "PASSING", "No issues");
            let all =
                cluster.insights.iter().map(|(name, reason)| (name.as_str(), "ERROR", reason.as_str())).chain([passed]);
            let insight = |(name, status, reason)| {
                json!({
                    "name": name, "category": "UPGRADE_READINESS", "kubernetesVersion": format!("1.{}", cluster.minor + 1),
                    "insightStatus": {"status": status, "reason": reason},
                })
            };
            page("insights", all.map(insight), input)
        }
        "ListAddons" => page("addons", cluster.addons.keys().cloned(), input),
        "DescribeAddon" => {
            let addon = cluster.addons.get(name).ok_or_else(|| not_found("addon"))?;
            json!({"addon": {
                "addonName": name, "addonVersion": addon.version, "status": status,
                "serviceAccountRoleArn": addon.role, "configurationValues": addon.configuration,
            }})
        }
        "ListNodegroups" => page("nodegroups", cluster.node_groups.keys().cloned(), input),
        "DescribeNodegroup" => {
            let group = cluster.node_groups.get(name).ok_or_else(|| not_found("node group"))?;
            let template =
                group.template.as_ref().map(|(id, version)| json!({"id": id, "version": version.to_string()}));
            json!({"nodegroup": {
                "nodegroupName": name, "status": status, "version": format!("1.{}", group.minor),
                "amiType": if group.is_custom { "CUSTOM" } else { "AL2023_x86_64_STANDARD" },
                "releaseVersion": group.release, "launchTemplate": template,
                "scalingConfig": {"desiredSize": account.groups[&group.group].desired},
            }})
        }
        _ => return not_modelled(request.uri.path()),
    })
}

pub fn answer(account: &mut Account, control: &Control, request: &Parts, body: &[u8]) -> Response {
    let query: BTreeMap<_, _> = form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes()).collect();
    let input = serde_json::from_slice(body).unwrap_or(json!(query));
    let result = match route(request) {
        ("ListClusters", ..) => Ok(page("clusters", account.eks_clusters.keys().cloned(), &input)),
        ("DescribeAddonVersions", ..) => addon_versions(account, &input),
        (action, cluster, name) if action.starts_with("Update") => {
            let token = input["clientRequestToken"].as_str().unwrap_or_default();
            let id = update_request(action, name, &input).and_then(|it| account.start_eks_update(cluster, it, token));
            id.map(|id| json!({"update": {"id": id, "status": "InProgress"}}))
        }
        _ => describe(account, control, request, &input),
    };
    result.map_or_else(|refusal| refuse(&refusal), |answer| Json(answer).into_response())
}
