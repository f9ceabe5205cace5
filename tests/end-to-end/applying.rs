//! Manifests and objects as people, programs and other controllers leave them, on a real API server.
//!
//! The cases share one control plane. Each has a channel of its own, and ends with an empty plan.

use anyhow::{Context, Result, ensure};
use clm_lab::programs::{attempt, fail, run};
use clm_lab::{ControlPlane, Lab, eventually, workloads};
use serde_json::{Value, json};

use crate::CLM;

const WIDGETS: &str = "/apis/example.org/v2/namespaces/default/widgets";

struct Case(Lab);

fn object(api_version: &str, kind: &str, name: &str, rest: Value) -> Value {
    let mut object = json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}});
    object.as_object_mut().unwrap().extend(rest.as_object().unwrap().clone());
    object
}

fn map(name: &str, data: Value) -> Value {
    object("v1", "ConfigMap", name, json!({"data": data}))
}

fn service(name: &str, port: u16) -> Value {
    object("v1", "Service", name, json!({"spec": {"ports": [{"name": "http", "port": port}]}}))
}

fn deployment(name: &str, replicas: usize) -> Value {
    workloads::app("Deployment", name, replicas, 0.1)
}

fn webhook(name: &str, bundle: &str) -> Value {
    let hook = json!({
        "name": "check.example.org", "sideEffects": "None", "admissionReviewVersions": ["v1"],
        "clientConfig": {"service": {"namespace": "default", "name": "absent"}, "caBundle": bundle},
        "objectSelector": {"matchLabels": {"checked": name}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["*"], "resources": ["configmaps"]}],
    });
    object("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", name, json!({"webhooks": [hook]}))
}

/// The last version is the one that is stored.
fn definition(versions: &[&str]) -> Value {
    let lid = json!({"type": "object", "properties": {"locked": {"type": "boolean"}}});
    let fields =
        json!({"tags": {"type": "array", "items": {"type": "string"}}, "lid": lid, "size": {"type": "integer"}});
    let schema = json!({"type": "object", "properties": {"spec": {"type": "object", "properties": fields}}});
    let version = |name: &&str| json!({"name": name, "served": true, "storage": versions.last() == Some(name), "schema": {"openAPIV3Schema": schema}});
    let spec = json!({
        "group": "example.org", "scope": "Namespaced", "names": {"plural": "widgets", "kind": "Widget"},
        "versions": Vec::from_iter(versions.iter().map(version)),
    });
    object("apiextensions.k8s.io/v1", "CustomResourceDefinition", "widgets.example.org", json!({"spec": spec}))
}

fn widget(version: &str, spec: Value) -> Value {
    object(&format!("example.org/{version}"), "Widget", "w", json!({"spec": spec}))
}

impl Case {
    fn plane(&self) -> &ControlPlane {
        &self.0.sites[0].cluster.plane
    }

    async fn commit(&mut self, objects: &[Value]) -> Result<()> {
        let documents: String = objects.iter().map(|object| format!("---\n{object}\n")).collect();
        // As a person would write them.
        let documents = documents.replace('\u{85}', "\\x85").replace('\u{7f}', "\\x7f");
        self.0.repository.write("cluster/manifests/all/all.yaml", documents);
        self.0.repository.commit(&[]).await.map(drop)
    }

    async fn converge(&self) -> Result<()> {
        run(&mut self.0.clm(CLM, "provision"), "").await?;
        let rest = run(&mut self.0.clm(CLM, "provision --dry-run"), "").await?;
        ensure!(rest == "test: would change nothing\n", "{rest}");
        Ok(())
    }

    async fn apply(&mut self, objects: &[Value]) -> Result<()> {
        self.commit(objects).await?;
        self.converge().await
    }

    async fn refusal(&mut self, objects: &[Value]) -> Result<String> {
        self.commit(objects).await?;
        fail(&mut self.0.clm(CLM, "provision")).await
    }

    async fn plan(&mut self, objects: &[Value]) -> Result<Value> {
        self.commit(objects).await?;
        let printed = attempt(&mut self.0.clm(CLM, "plan --output json"), "").await?.stdout;
        Ok(serde_json::from_str::<Value>(&printed)?[0].take())
    }

    async fn kubectl(&self, arguments: &str, input: &Value) -> Result<()> {
        run(&mut self.plane().kubectl_as("lab", arguments)?, &input.to_string()).await.map(drop)
    }

    /// As a controller would.
    async fn fill_in(&self, what: &str, patch: Value) -> Result<()> {
        self.kubectl(&format!("patch {what} --field-manager filler --patch-file /dev/stdin"), &patch).await
    }

    async fn get(&self, what: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.plane().kubectl(&format!("get {what} -o json")).await?)?)
    }

    async fn replicas_are_left_to_an_autoscaler(&mut self) -> Result<()> {
        let mut web = deployment("scaled", 6);
        self.apply(&[web.clone()]).await?;
        web["spec"].as_object_mut().unwrap().remove("replicas");
        let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "scaled"});
        let spec = json!({"spec": {"scaleTargetRef": target, "maxReplicas": 9}});
        let autoscaler = object("autoscaling/v2", "HorizontalPodAutoscaler", "scaled", spec);
        self.apply(&[web.clone(), autoscaler.clone()]).await?;
        assert_eq!(self.get("deployment scaled").await?["spec"]["replicas"], 6);

        self.fill_in("deployment scaled --subresource scale --type merge", json!({"spec": {"replicas": 4}})).await?;
        web["spec"]["replicas"] = 2.into();
        self.apply(&[web.clone(), autoscaler]).await?;
        assert_eq!(self.get("deployment scaled").await?["spec"]["replicas"], 4);
        self.plane().kubectl("delete horizontalpodautoscaler scaled").await?;
        self.apply(&[web]).await?;
        assert_eq!(self.get("deployment scaled").await?["spec"]["replicas"], 2);
        Ok(())
    }

    async fn what_a_controller_fills_in_stays(&mut self) -> Result<()> {
        let rule =
            json!({"clusterRoleSelectors": [{"matchLabels": {"rbac.authorization.k8s.io/aggregate-to-view": "true"}}]});
        let role = json!({"aggregationRule": rule, "rules": []});
        let objects = [
            webhook("injected", "Cg=="),
            object("rbac.authorization.k8s.io/v1", "ClusterRole", "gathered", role),
            object("v1", "Secret", "issued", json!({"data": {"key": ""}})),
        ];
        self.apply(&objects).await?;
        let kubeconfig: Value = serde_json::from_str(&std::fs::read_to_string(self.plane().kubeconfig("lab"))?)?;
        let bundle = &kubeconfig["clusters"][0]["cluster"]["certificate-authority-data"];
        let hooks = json!({"webhooks": [{"name": "check.example.org", "clientConfig": {"caBundle": bundle}}]});
        self.fill_in("validatingwebhookconfiguration injected", hooks).await?;
        self.fill_in("secret issued", json!({"data": {"key": "a2V5"}})).await?;
        self.converge().await?;
        let hooks = self.get("validatingwebhookconfiguration injected").await?;
        assert!(bundle.is_string() && hooks["webhooks"][0]["clientConfig"]["caBundle"] == *bundle);
        assert_eq!(self.get("secret issued").await?["data"]["key"], "a2V5");
        assert_ne!(self.get("clusterrole gathered").await?["rules"][0], Value::Null);
        Ok(())
    }

    async fn an_object_that_is_being_deleted_is_made_anew(&mut self) -> Result<()> {
        self.apply(&[service("held", 80)]).await?;
        self.fill_in("service held", json!({"metadata": {"finalizers": ["example.org/hold"]}})).await?;
        let before = self.get("service held").await?;
        let deletions = "pre_apply: [{kind: Service, namespace: default, name: held}]";
        self.0.repository.write("cluster/manifests/deletions.yaml", deletions);
        self.commit(&[service("held", 80)]).await?;
        let let_go = async {
            let is_going = async || Ok(self.get("service held").await?["metadata"]["deletionTimestamp"].is_string());
            eventually("its deletion", is_going).await?;
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            self.fill_in("service held --type merge", json!({"metadata": {"finalizers": null}})).await
        };
        let mut provision = self.0.clm(CLM, "provision");
        tokio::try_join!(run(&mut provision, ""), let_go)?;
        assert_ne!(self.get("service held").await?["metadata"]["uid"], before["metadata"]["uid"]);
        self.0.repository.files.clear();

        let mut inside = map("inside", json!({}));
        inside["metadata"]["namespace"] = "going".into();
        inside["metadata"]["finalizers"] = json!(["example.org/hold"]);
        self.plane().kubectl("create namespace going").await?;
        self.apply(&[inside.clone()]).await?;
        self.plane().kubectl("delete namespace going --wait=false").await?;
        assert!(self.refusal(&[inside]).await?.contains("the namespace going is being deleted"));
        Ok(())
    }

    async fn an_object_comes_after_what_it_needs(&mut self) -> Result<()> {
        let mut token = object("v1", "Secret", "token", json!({"type": "kubernetes.io/service-account-token"}));
        token["metadata"]["annotations"] = json!({"kubernetes.io/service-account.name": "robot"});
        let mut covered = map("covered", json!({}));
        covered["metadata"]["labels"] = json!({"checked": "early"});
        let account = object("v1", "ServiceAccount", "robot", json!({}));
        self.commit(&[token, webhook("early", ""), covered, deployment("hook", 1), account]).await?;
        let log = attempt(&mut self.0.clm(CLM, "provision"), "").await?.stderr;
        let applied: Vec<&str> =
            log.lines().filter_map(|line| line.split_once("applied ")?.1.split(' ').next()).collect();
        assert_eq!(
            applied,
            ["ServiceAccount", "Secret", "ConfigMap", "Deployment", "ValidatingWebhookConfiguration"],
            "{log}"
        );
        eventually("the token", async || Ok(self.get("secret token").await?["data"]["token"].is_string())).await
    }

    async fn a_strategy_changes_in_place(&mut self) -> Result<()> {
        let mut objects = [deployment("recreated", 1), workloads::app("StatefulSet", "manual", 1, 0.1)];
        objects[0]["spec"].as_object_mut().unwrap().remove("strategy");
        self.apply(&objects).await?;
        let uid = self.get("deployment recreated").await?["metadata"]["uid"].clone();
        objects[0]["spec"]["strategy"] = json!({"type": "Recreate"});
        objects[1]["spec"]["updateStrategy"] = json!({"type": "OnDelete"});
        self.apply(&objects).await?;
        let live = self.get("deployment recreated").await?;
        assert_eq!((&live["spec"]["strategy"], &live["metadata"]["uid"]), (&json!({"type": "Recreate"}), &uid));
        Ok(())
    }

    async fn objects_of_other_tools_lose_what_a_commit_drops(&mut self) -> Result<()> {
        for (name, command) in [("created", "create"), ("served", "apply --server-side")] {
            let objects = [map(name, json!({"a": "1", "b": "2"})), service(name, 80)];
            self.kubectl(&format!("{command} -f -"), &json!({"apiVersion": "v1", "kind": "List", "items": objects}))
                .await?;
            self.apply(&objects).await?;
            self.fill_in(&format!("configmap {name}"), json!({"data": {"theirs": "3"}})).await?;
            self.apply(&[map(name, json!({"a": "1"})), service(name, 8080)]).await?;
            assert_eq!(self.get(&format!("configmap {name}")).await?["data"], json!({"a": "1", "theirs": "3"}));
            let ports = self.get(&format!("service {name}")).await?["spec"]["ports"].clone();
            assert_eq!(ports, json!([{"name": "http", "port": 8080, "protocol": "TCP", "targetPort": 8080}]));
        }
        self.plane().kubectl("create secret generic by-hand --from-literal key=key").await?;
        self.apply(&[object("v1", "Secret", "by-hand", json!({"type": "Opaque"}))]).await?;
        assert_eq!(self.get("secret by-hand").await?["data"]["key"], "a2V5");
        Ok(())
    }

    async fn a_plan_shows_what_a_takeover_removes_and_from_whom_it_takes(&mut self) -> Result<()> {
        let mut web = deployment("planned", 1);
        web["spec"]["minReadySeconds"] = 1.into();
        self.kubectl("apply -f -", &web).await?;
        self.kubectl("apply --server-side --field-manager kustomize-controller -f -", &map("flux", json!({"a": "1"})))
            .await?;
        let plan = self.plan(&[deployment("planned", 1), map("flux", json!({"a": "2"}))]).await?;
        let paths =
            plan["objects"][0]["fields"].as_array().unwrap().iter().map(|field| field["path"].as_str().unwrap());
        let paths: Vec<&str> = paths.filter(|path| !path.ends_with("last-applied-configuration")).collect();
        assert_eq!(paths, ["spec.minReadySeconds"], "{plan}");
        assert!(plan["notes"].to_string().contains("kustomize-controller manages, in ConfigMap flux"), "{plan}");
        self.converge().await
    }

    async fn a_custom_resource_takes_blanks_and_outlives_its_version(&mut self) -> Result<()> {
        let both = definition(&["v1", "v2"]);
        self.apply(&[both.clone(), widget("v1", json!({"tags": null, "lid": {"locked": true}}))]).await?;
        self.apply(&[both.clone(), widget("v1", json!({"lid": {}}))]).await?;
        self.apply(&[both, widget("v2", json!({"lid": {}}))]).await?;
        self.apply(&[definition(&["v2"]), widget("v2", json!({"lid": {}}))]).await?;
        self.apply(&[definition(&["v2"]), widget("v2", json!({"lid": {}, "size": 2}))]).await?;
        assert_eq!(self.plane().list(WIDGETS).await?[0]["spec"], json!({"lid": {}, "size": 2}));
        Ok(())
    }

    async fn a_rejection_is_short_and_comes_before_the_first_write(&mut self) -> Result<()> {
        let job = |image: &str| {
            let pod = json!({"spec": {"restartPolicy": "Never", "containers": [{"name": "it", "image": image}]}});
            object("batch/v1", "Job", "once", json!({"spec": {"suspend": true, "template": pod}}))
        };
        self.apply(&[map("first", json!({"a": "1"})), job("old")]).await?;
        let mut homeless = map("homeless", json!({}));
        homeless["metadata"]["namespace"] = "nowhere".into();
        for (bad, words) in [
            (job("new"), "spec.template cannot be changed; to make the object anew, list it under pre_apply"),
            (service("portless", 0), "Service portless from"),
            (homeless, "\"nowhere\" not found"),
        ] {
            let complaint = self.refusal(&[map("first", json!({"a": "2"})), bad]).await?;
            assert!(complaint.contains(words) && complaint.len() < 600, "{complaint}");
            assert_eq!(self.get("configmap first").await?["data"]["a"], "1");
        }
        self.0.repository.write(
            "cluster/manifests/deletions.yaml",
            "pre_apply: [{kind: Job, namespace: default, name: once, propagation_policy: Background}]",
        );
        self.commit(&[job("new")]).await?;
        run(&mut self.0.clm(CLM, "provision"), "").await?;
        self.0.repository.files.clear();
        self.apply(&[job("new")]).await
    }

    async fn manifests_arrive_as_they_were_meant(&mut self) -> Result<()> {
        let mut web = deployment("repeats", 1);
        let variables = json!([{"name": "A", "value": "1"}, {"name": "A", "value": "2"}]);
        web["spec"]["template"]["spec"]["containers"][0]["env"] = variables;
        let mut exported = map("exported", json!({"text": "a\u{85}b\u{7f}c"}));
        exported["metadata"] =
            json!({"name": "exported", "resourceVersion": "1", "uid": "gone", "managedFields": [{}]});
        let list =
            json!({"apiVersion": "v1", "kind": "ConfigMapList", "items": [exported, {"metadata": {"name": "bare"}}]});
        self.apply(&[web, list]).await?;
        let pod = self.get("deployment repeats").await?["spec"]["template"]["spec"].clone();
        assert_eq!(pod["containers"][0]["env"], json!([{"name": "A", "value": "2"}]));
        assert_eq!(self.get("configmap exported").await?["data"]["text"], "a\u{85}b\u{7f}c");
        self.get("configmap bare").await.map(drop)
    }

    async fn what_is_not_applied_is_named(&mut self) -> Result<()> {
        self.commit(&[map("named", json!({"title": "{{ define `title` }}Alert{{ end }}"}))]).await?;
        for path in ["extra/more.yaml", "extra.json", "README.md"] {
            self.0.repository.write(&format!("cluster/manifests/all/{path}"), "{}");
        }
        self.0.repository.commit(&[]).await?;
        let log = attempt(&mut self.0.clm(CLM, "provision"), "").await?.stderr;
        assert!(
            log.contains("and not extra.json, extra/") && log.contains("nothing uses the template \"title\""),
            "{log}"
        );
        let complaint = self.refusal(&[map("named", json!({"rule": "{{ $labels.instance }}"}))]).await?;
        assert!(complaint.contains("to keep text as it is"), "{complaint}");
        self.apply(&[map("named", json!({"rule": "{{`{{ $labels.instance }}`}}"}))]).await?;
        for namespace in ["", "''"] {
            let deletions = format!("pre_apply:\n- kind: ConfigMap\n  labels: {{a: b}}\n  namespace: {namespace}");
            self.0.repository.write("cluster/manifests/deletions.yaml", deletions);
            assert!(self.refusal(&[]).await?.contains("the namespace is empty"));
        }
        Ok(())
    }
}

#[tokio::test]
async fn what_kubectl_apply_converges_on_clm_converges_on() -> Result<()> {
    let mut case = Case(crate::manifests::lab().await?);
    case.plane().kubectl("create clusterrolebinding everything --clusterrole cluster-admin --group clm").await?;
    let results = [
        case.replicas_are_left_to_an_autoscaler().await.context("replicas"),
        case.what_a_controller_fills_in_stays().await.context("filled in"),
        case.an_object_that_is_being_deleted_is_made_anew().await.context("deleted"),
        case.an_object_comes_after_what_it_needs().await.context("order"),
        case.a_strategy_changes_in_place().await.context("strategy"),
        case.objects_of_other_tools_lose_what_a_commit_drops().await.context("other tools"),
        case.a_plan_shows_what_a_takeover_removes_and_from_whom_it_takes().await.context("plan"),
        case.a_custom_resource_takes_blanks_and_outlives_its_version().await.context("custom resource"),
        case.a_rejection_is_short_and_comes_before_the_first_write().await.context("rejections"),
        case.manifests_arrive_as_they_were_meant().await.context("as meant"),
        case.what_is_not_applied_is_named().await.context("named"),
    ];
    let failures: Vec<String> = results.into_iter().filter_map(|result| Some(format!("{:#}", result.err()?))).collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}
