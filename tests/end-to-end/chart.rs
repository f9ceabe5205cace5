//! The chart, with real Helm. No container runs on faked nodes, so the test starts the binary as a kubelet would.

use std::path::{Path, PathBuf};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use clm_lab::programs::{attempt, fail, helm, run};
use clm_lab::{ControlPlane, Controller, Lab, eventually};
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::CLM;

const NAMESPACE: &str = "/api/v1/namespaces/fleet";
const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/fleet/leases/clm";
const LEAST: &str = "--set image.repository=registry.example.org/clm --set registry.file=clusters:[] \
    --set configSources[0].name=main --set configSources[0].url=git@example.org:ops/channel.git";

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// Stands in for one of the Prometheus operator's, and takes any content.
fn definition(kind: &str) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.monitoring.coreos.com")},
        "spec": {
            "group": "monitoring.coreos.com", "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        },
    })
}

/// Writes out the pod's volumes below `root`.
async fn mount(plane: &ControlPlane, pod: &Value, root: &Path) -> Result<()> {
    for mount in items(&pod["spec"]["containers"][0]["volumeMounts"]) {
        let folder = root.join(text(&mount["mountPath"]).trim_start_matches('/'));
        let volume = items(&pod["spec"]["volumes"]).find(|volume| volume["name"] == mount["name"]).unwrap();
        std::fs::create_dir_all(&folder)?;
        if let Some(name) = volume["secret"]["secretName"].as_str() {
            let secret = plane.get(&format!("{NAMESPACE}/secrets/{name}")).await?;
            for (file, content) in secret["data"].as_object().unwrap() {
                std::fs::write(folder.join(file), BASE64_STANDARD.decode(text(content))?)?;
            }
        }
        for source in items(&volume["projected"]["sources"]) {
            let Some(name) = source["secret"]["name"].as_str() else { continue };
            let secret = plane.get(&format!("{NAMESPACE}/secrets/{name}")).await?;
            for item in items(&source["secret"]["items"]) {
                let content = BASE64_STANDARD.decode(text(&secret["data"][text(&item["key"])]))?;
                std::fs::write(folder.join(text(&item["path"])), content)?;
            }
        }
    }
    Ok(())
}

/// A kubeconfig for the pod's service account.
async fn account_of(lab: &Lab, pod: &Value) -> Result<PathBuf> {
    let (plane, path) = (&lab.sites[0].cluster.plane, lab.path("service-account"));
    let token = plane.kubectl(&format!("-n fleet create token {}", text(&pod["spec"]["serviceAccountName"]))).await?;
    let mut config: Value = serde_json::from_slice(&std::fs::read(plane.kubeconfig("lab"))?)?;
    config["users"][0]["user"] = json!({"token": token.trim()});
    std::fs::write(&path, config.to_string())?;
    Ok(path)
}

/// With the pod's arguments, environment and files. Only the port and the way to the API server differ.
async fn start(lab: &Lab, pod: &Value) -> Result<Controller> {
    let (root, container) = (lab.path(text(&pod["metadata"]["name"])), &pod["spec"]["containers"][0]);
    mount(&lab.sites[0].cluster.plane, pod, &root).await?;
    let rooted = |value: &Value| {
        let below = |word: String, path: &str| word.replace(path, &format!("{}{path}", root.display()));
        ["/etc/clm", "/var/lib/clm"].into_iter().fold(text(value).to_owned(), below)
    };
    let mut command = Command::new(CLM);
    command.current_dir(&root).args(items(&container["args"]).map(rooted));
    command.arg("--lease-kubeconfig").arg(account_of(lab, pod).await?);
    for variable in items(&container["env"]) {
        let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
            Some("status.podIP") => "127.0.0.1".to_owned(),
            Some("spec.nodeName") => "elsewhere".to_owned(),
            _ => rooted(&variable["value"]),
        };
        command.env(text(&variable["name"]), value);
    }
    clm_lab::aws::confine(&mut command, &lab.aws.url);
    Controller::start(&mut command).await
}

#[tokio::test]
async fn the_chart_lints_and_says_what_its_values_lack() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let helm = |arguments: &str| helm(folder.path(), arguments);
    run(&mut helm(&format!("lint --strict CHART {LEAST}"))?, "").await?;
    let rendered = run(&mut helm(&format!("template clm CHART {LEAST}"))?, "").await?;
    assert!(rendered.contains(concat!("registry.example.org/clm:", env!("CARGO_PKG_VERSION"))), "{rendered}");
    assert!(!rendered.contains("monitoring.coreos.com"));

    let in_git = "--set-string registry.file=,registry.git=main:clusters.yaml,policyInGit=main:policy.yaml";
    let rendered = run(&mut helm(&format!("template clm CHART {LEAST} {in_git}"))?, "").await?;
    assert!(rendered.contains("--registry=git:main:clusters.yaml") && rendered.contains("policy=git:main:policy.yaml"));

    let rendered =
        run(&mut helm(&format!("template clm CHART {LEAST} --set secrets.sopsAgeKey.name=keys"))?, "").await?;
    assert!(rendered.contains("name: SOPS_AGE_KEY_FILE\n              value: /etc/clm/secrets/age-key"), "{rendered}");

    let private = "--set tlsSecret=certificate,gateSecret=logins,openStatus=true,serviceMonitor.enabled=true";
    let rendered = run(&mut helm(&format!("template clm CHART {LEAST} {private}"))?, "").await?;
    for words in
        ["--tls-key-file=/etc/clm/tls/tls.key", "scheme: HTTPS", "scheme: https", "/etc/clm/gates", "--open-status"]
    {
        assert!(rendered.contains(words), "{words} in {rendered}");
    }

    let complaint = fail(&mut helm("template clm CHART")?).await?;
    assert!(["image.repository", "registry.file", "configSources"].iter().all(|it| complaint.contains(it)));
    for (slip, hint) in [
        ("registry.url=https://registry.example.org", "exactly one registry"),
        ("registry.git=main:clusters.yaml", "exactly one registry"),
        ("policy=x,policyInGit=main:policy.yaml", "not both"),
        ("secrets.sshKey.name=git", "knownHosts"),
        ("configSources[0].url=https://user:password@example.org/channel.git", "secrets.gitConfig"),
        ("assumedRole=arn:aws:iam::111111111111:role/clm", "assumedRole"),
        ("replica=3", "replica"),
    ] {
        let complaint = fail(&mut helm(&format!("template clm CHART {LEAST} --set {slip}"))?).await?;
        assert!(complaint.contains(hint), "{slip}: {complaint}");
    }
    Ok(())
}

#[tokio::test]
async fn an_installed_chart_gives_restricted_pods_that_lead_and_keep_their_state() -> Result<()> {
    let mut lab = Lab::start(&["test"], &[("workers", 1, 1)]).await?;
    let commit = lab.repository.commit(&[]).await?;
    let plane = &lab.sites[0].cluster.plane;
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    let files = json!({"kubeconfig": std::fs::read_to_string(lab.path("kubeconfig"))?, "api-token": "open"});
    plane
        .apply(&[
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "fleet", "labels": labels}}),
            json!({
                "apiVersion": "v1", "kind": "Secret", "metadata": {"name": "ours", "namespace": "fleet"},
                "stringData": files,
            }),
            definition("ServiceMonitor"),
            definition("PrometheusRule"),
        ])
        .await?;
    eventually("the definitions", async || plane.kubectl("get servicemonitors,prometheusrules").await.map(|_| true))
        .await?;
    let values = json!({
        "image": {"repository": "registry.example.org/clm"},
        "configSources": [{"name": "main", "url": lab.repository.path}],
        "policy": "stages: [{name: all, match: {}}]\n", "assumedRole": "clm", "interval": "300ms",
        "secrets": {"kubeconfig": {"name": "ours"}, "apiToken": {"name": "ours"}},
        "serviceMonitor": {"enabled": true}, "prometheusRule": {"enabled": true},
    });
    std::fs::write(lab.path("values.json"), values.to_string())?;
    let release = async |arguments: &str| {
        let mut command = helm(lab.folder.path(), arguments)?;
        run(command.args(["--namespace", "fleet", "--kubeconfig"]).arg(plane.kubeconfig("lab")), "").await
    };
    release("install clm CHART --values values.json --set-file registry.file=clusters.yaml").await?;

    // The API server admits no pod here that breaks the restricted level.
    let all_pods = format!("{NAMESPACE}/pods");
    eventually("two pods", async || Ok(plane.list(&all_pods).await?.len() == 2)).await?;
    let pods = plane.list(&all_pods).await?;
    let container = &pods[0]["spec"]["containers"][0];
    assert_eq!(container["securityContext"]["readOnlyRootFilesystem"], true);
    let budget = "/apis/policy/v1/namespaces/fleet/poddisruptionbudgets/clm";
    eventually("the budget", async || Ok(plane.get(budget).await?["status"]["expectedPods"] == 2)).await?;

    let monitoring = "/apis/monitoring.coreos.com/v1/namespaces/fleet";
    let monitor = plane.get(&format!("{monitoring}/servicemonitors/clm")).await?;
    let service = plane.get(&format!("{NAMESPACE}/services/clm")).await?;
    let selects = |selector: &Value, object: &Value| {
        selector.as_object().unwrap().iter().all(|(key, value)| object["metadata"]["labels"][key] == *value)
    };
    assert!(selects(&monitor["spec"]["selector"]["matchLabels"], &service));
    assert!(selects(&service["spec"]["selector"], &pods[0]));
    assert_eq!(monitor["spec"]["endpoints"][0]["port"], service["spec"]["ports"][0]["name"]);
    assert_eq!(service["spec"]["ports"][0]["targetPort"], container["ports"][0]["name"]);
    let policy = plane.get("/apis/networking.k8s.io/v1/namespaces/fleet/networkpolicies/clm").await?;
    let rule = &policy["spec"]["ingress"][0];
    assert!(selects(&policy["spec"]["podSelector"]["matchLabels"], &pods[0]));
    assert!(selects(&rule["from"][0]["podSelector"]["matchLabels"], &pods[1]));
    assert_eq!(rule["ports"][0]["port"], container["ports"][0]["containerPort"]);
    let rules = plane.get(&format!("{monitoring}/prometheusrules/clm")).await?;
    assert_eq!(rules["spec"]["groups"][0]["rules"][0]["alert"], "ClmAbsent");

    // Under the chart's Role, one replica creates the cluster, and the other carries on from its state.
    let mut leader = start(&lab, &pods[0]).await?;
    leader.until_at("test", &commit).await?;
    let standby = start(&lab, &pods[1]).await?;
    for probe in ["livenessProbe", "readinessProbe"] {
        let path = text(&container[probe]["httpGet"]["path"]);
        eventually(probe, async || leader.text(path).await.and(standby.text(path).await).map(|_| true)).await?;
    }
    assert!(leader.end(Signal::TERM).await?.success());
    standby.until_at("test", &commit).await?;
    assert_eq!(plane.get(LEASE).await?["spec"]["leaseTransitions"], 1);
    assert_eq!(standby.json("/api/v1/status").await?["problems"], json!({}));
    assert!(leader.log().contains("updating to") && !standby.log().contains("updating to"), "{}", standby.log());

    for beyond in ["get secrets", "update secrets/clm-config", "delete configmaps/clm", "update leases/other"] {
        let question = format!("-n fleet auth can-i {beyond} --as system:serviceaccount:fleet:clm");
        assert_eq!(attempt(&mut plane.kubectl_as("lab", &question)?, "").await?.stdout.trim(), "no", "{beyond}");
    }

    release("uninstall clm").await?;
    let state = plane.get(&format!("{NAMESPACE}/configmaps/clm")).await?;
    assert!(state["binaryData"]["state.json.gz"].is_string());
    Ok(())
}
