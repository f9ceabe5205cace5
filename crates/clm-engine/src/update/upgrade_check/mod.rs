//! Reads a cluster for the check before an upgrade. `clm_core::upgrade_check` judges what is read.

mod aws;
mod version_change;

use std::collections::{BTreeMap, BTreeSet};

use clm_core::finding::{Check, Finding};
use clm_core::kube_version::KubeVersion;
use clm_core::manifest::{Manifest, ObjectKey};
use clm_core::node::Node;
use clm_core::upgrade_check::{self, PodSpec, WAIVERS_ITEM, placement, restart, versions, workloads};
use futures::{StreamExt, TryStreamExt, stream};

pub use version_change::VersionChange;

use super::UpdateContext;
use super::contents::Contents;
use crate::TaskError;
use crate::ports::{self, ClusterApi, Code, Served};

const READS_AT_ONCE: usize = 8;
const RIGHTS: &str = "apply manifests/clm-rbac.yaml, whose role clm-check allows this, and try again";

pub struct Checker<'a> {
    update: &'a UpdateContext<'a>,
    api: &'a dyn ClusterApi,
    pub findings: Vec<Finding>,
}

fn key(group: &str, kind: &str, namespace: &str, name: &str) -> ObjectKey {
    let namespace = Some(namespace.to_owned());
    ObjectKey { group: group.to_owned(), kind: kind.to_owned(), namespace, name: name.to_owned() }
}

impl<'a> Checker<'a> {
    pub fn new(update: &'a UpdateContext<'a>, api: &'a dyn ClusterApi) -> Self {
        Self { update, api, findings: Vec::new() }
    }

    /// Gives what was read. If that has failed, each of the checks that need it gets a finding.
    pub fn seen<T>(
        &mut self,
        checks: &[Check],
        what: &str,
        read: Result<T, TaskError>,
    ) -> Result<Option<T>, TaskError> {
        self.seen_with(RIGHTS, checks, what, read)
    }

    /// `rights` is the remedy if the read was forbidden.
    fn seen_with<T>(
        &mut self,
        rights: &str,
        checks: &[Check],
        what: &str,
        read: Result<T, TaskError>,
    ) -> Result<Option<T>, TaskError> {
        let error = match read {
            Err(TaskError::Failed(error)) => error,
            read => return read.map(Some),
        };
        let remedy = if error.code == Code::Forbidden { rights } else { "remove the cause, and try again" };
        let why = self.update.task.mask(&error.message);
        self.findings.extend(checks.iter().map(|check| check.could_not_look(what, &why, remedy)));
        Ok(None)
    }

    async fn kube_proxy(&mut self, target: KubeVersion) -> Result<(), TaskError> {
        let task = self.update.task;
        let api = self.api;
        let key = key("apps", "DaemonSet", "kube-system", "kube-proxy");
        let read = task.read("read kube-proxy", || api.live_object("apps/v1", &key)).await;
        if let Some(Some(live)) = self.seen(&[Check::KUBE_PROXY_SKEW], "kube-proxy", read)? {
            let image = live.manifest.object()["spec"]["template"]["spec"]["containers"][0]["image"].as_str();
            let tag = versions::tag_of(image.unwrap_or_default());
            self.findings.extend(versions::skew(
                Check::KUBE_PROXY_SKEW,
                "DaemonSet",
                "kube-system/kube-proxy",
                tag,
                target,
            ));
        }
        Ok(())
    }

    /// The server says of each deprecated API which version removes it.
    async fn removed_apis(&self, contents: &Contents, target: KubeVersion) -> Result<Vec<Finding>, TaskError> {
        let task = self.update.task;
        let api = self.api;
        let hooks = contents.addons.iter().flat_map(|addon| &addon.bundle.hooks);
        let mut by_type = BTreeMap::<_, Vec<&Manifest>>::new();
        for object in contents.objects.iter().chain(hooks).filter(|object| object.is_built_in()) {
            by_type.entry((object.api_version(), object.kind())).or_default().push(object);
        }
        let mut findings = Vec::new();
        for ((api_version, kind), objects) in by_type {
            let lack = match task.read("discover the API", || api.serves(api_version, kind)).await? {
                Served::Yes { removed_in: Some(end), .. } if end.minor <= target.minor => {
                    format!("is removed in {end}")
                }
                Served::No { .. } if api_version.contains("beta") => "this cluster no longer serves".to_owned(),
                _ => continue,
            };
            for object in objects {
                let name = object.namespace().map_or(String::new(), |it| format!("{it}/")) + object.name();
                let detail = format!("uses {api_version}, which {lack}");
                let remedy = &object.origin;
                findings.push(Check::REMOVED_API.finds(kind, name, detail, format!("use a later version in {remedy}")));
            }
        }
        Ok(findings)
    }

    /// EKS cannot go back. If the finding of a downgrade is waived, every version stays as it is.
    fn keeps_versions(&self, is_downgrade: bool) -> bool {
        is_downgrade && self.update.existing_eks().is_some()
    }

    pub async fn versions(
        &mut self,
        server: KubeVersion,
        target: KubeVersion,
        nodes: &[Node],
    ) -> Result<(), TaskError> {
        let task = self.update.task;
        let api = self.api;
        self.findings.extend(versions::step(server, target));
        if self.keeps_versions(target.minor < server.minor) {
            return Ok(());
        }
        self.findings.extend(versions::kubelets(nodes, target));
        self.kube_proxy(target).await?;
        let calls = task.read("read the metrics", || api.deprecated_calls()).await;
        let calls = self.seen(&[Check::REMOVED_API_CALL], "calls of removed APIs", calls)?;
        self.findings.extend(versions::removed_calls(&calls.unwrap_or_default(), target));
        Ok(())
    }

    pub async fn channel(
        &mut self,
        contents: Result<&Contents, TaskError>,
        target: KubeVersion,
    ) -> Result<(), TaskError> {
        let found = match contents {
            Ok(contents) => self.removed_apis(contents, target).await,
            Err(error) => Err(error),
        };
        let found = self.seen(&[Check::REMOVED_API], "the channel's APIs", found)?;
        self.findings.extend(found.into_iter().flatten());
        Ok(())
    }

    async fn unmet_needs(&self, pods: &[PodSpec]) -> Result<Vec<Finding>, TaskError> {
        let task = self.update.task;
        let api = self.api;
        let mut users = BTreeMap::<ObjectKey, Vec<_>>::new();
        for spec in pods.iter().filter(|spec| spec.would_move() && spec.pod.owner.is_some()) {
            for need in &spec.needs {
                users.entry(key("", need.kind, &spec.pod.namespace, &need.name)).or_default().push((spec, need));
            }
        }
        let mut looks = Vec::new();
        for (key, users) in &users {
            looks.push(async move {
                let live = task.read(format!("read {key}"), || api.live_object("v1", key)).await?;
                let object = live.as_ref().map(|live| live.manifest.object());
                let unmet = users.iter().filter_map(|(spec, need)| restart::unmet_need(spec, need, object));
                Ok::<_, TaskError>(Vec::from_iter(unmet))
            });
        }
        stream::iter(looks).buffered(READS_AT_ONCE).try_concat().await
    }

    /// Has the server try out the pod that would replace this one.
    async fn refusal(&self, spec: &PodSpec) -> Result<Vec<Finding>, TaskError> {
        let (task, api, Some(owner)) = (self.update.task, self.api, &spec.pod.owner) else { return Ok(Vec::new()) };
        let key = key("apps", &owner.kind, &spec.pod.namespace, &owner.name);
        let controller = task.read(format!("read {key}"), || api.live_object("apps/v1", &key)).await?;
        let Some(pod) = controller.map(|it| restart::next_pod(it.manifest.object())) else { return Ok(Vec::new()) };
        let outcome = task.ask(format!("try out a pod of {key}"), || api.try_pod(&pod)).await?;
        // The evicted pod gives its share of a quota back.
        let refusal = outcome.err().filter(|error| error.code != Code::OverQuota);
        let finding = |error: ports::Error| {
            let detail = format!("would get no new pod: {}", task.mask(&error.message));
            spec.finding(Check::RESTART, detail, "correct the pod's template, or what refuses it")
        };
        Ok(Vec::from_iter(refusal.map(finding)))
    }

    async fn refusals(&self, pods: &[&PodSpec]) -> Result<Vec<Finding>, TaskError> {
        let task = self.update.task;
        let api = self.api;
        if !pods.is_empty() && !task.read("ask for the rights", || api.allows("create", "pods")).await? {
            let error = ports::Error::permanent("a dry run needs the right to create pods");
            return Err(ports::Error { code: Code::Forbidden, ..error }.into());
        }
        let trials: Vec<_> = pods.iter().map(|spec| self.refusal(spec)).collect();
        stream::iter(trials).buffered(READS_AT_ONCE).try_concat().await
    }

    async fn restarts(&mut self, nodes: &[Node], pods: &[PodSpec]) -> Result<(), TaskError> {
        let task = self.update.task;
        let api = self.api;
        let admission = task.read("read the webhooks and quotas", || api.admission()).await;
        let admission = self.seen(&[Check::RESTART], "webhooks and quotas", admission)?.unwrap_or_default();
        self.findings.extend(admission.findings(pods));
        self.findings.extend(restart::stranded(nodes, pods));
        let unmet = self.unmet_needs(pods).await;
        let unmet = self.seen(&[Check::RESTART], "the objects that pods need", unmet)?;
        self.findings.extend(unmet.into_iter().flatten());

        let dead = admission.dead_webhooks(pods);
        let mut controllers = BTreeSet::new();
        let mut samples: Vec<&PodSpec> = pods.iter().filter(|spec| spec.would_move()).collect();
        samples.retain(|PodSpec { pod, .. }| {
            (pod.is_owned_by("ReplicaSet") || pod.is_owned_by("StatefulSet"))
                && controllers.insert(pod.owner.as_ref().map(|owner| owner.uid.clone()))
                && !admission.is_refused_by(&dead, pod)
        });
        let refusals = self.refusals(&samples).await;
        let refusals = self.seen(&[Check::RESTART], "the admission of new pods", refusals)?;
        self.findings.extend(refusals.into_iter().flatten());
        Ok(())
    }

    async fn local_data(&self, nodes: &[Node], spec: &PodSpec) -> Result<Vec<Finding>, TaskError> {
        let what = format!("read the volumes of pod {}", spec.pod.path());
        let volumes = self.update.task.read(what, || self.api.volumes_of(&spec.pod)).await?;
        Ok(workloads::local_data(spec, &volumes, nodes))
    }

    pub async fn workloads(&mut self, nodes: &[Node]) -> Result<(), TaskError> {
        let task = self.update.task;
        let api = self.api;
        let pods = task.read("list the pods", || api.pod_specs()).await;
        let Some(pods) = self.seen(&[Check::BUDGET, Check::RESTART], "the workloads", pods)? else { return Ok(()) };
        let budgets = task.read("list the disruption budgets", || api.budgets(None)).await;
        let budgets = self.seen(&[Check::BUDGET], "the budgets", budgets)?;
        self.findings.extend(workloads::budgets(&pods, &budgets.unwrap_or_default()));
        self.restarts(nodes, &pods).await?;
        let surges = self.update.input.settings(None).is_ok_and(|it| it.drain.surge || it.drain.surge_single_replicas);
        self.findings.extend(workloads::interruptions(nodes, &pods, surges));
        self.findings.extend(workloads::protected(&pods, task.clock.now()));
        self.findings.extend(placement::room(nodes, &pods));
        self.addresses(nodes, &pods).await?;
        let looks: Vec<_> = pods.iter().filter(|it| it.would_move()).map(|it| self.local_data(nodes, it)).collect();
        let found = stream::iter(looks).buffered(READS_AT_ONCE).try_concat().await;
        let found = self.seen(&[Check::LOCAL_DATA], "the volumes", found)?;
        self.findings.extend(found.into_iter().flatten());
        Ok(())
    }

    pub fn finish(self) -> Vec<Finding> {
        upgrade_check::settle(self.findings, self.update.cluster().item(WAIVERS_ITEM).unwrap_or_default())
    }
}
