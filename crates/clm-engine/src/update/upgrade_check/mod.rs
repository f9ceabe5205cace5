//! Reads a cluster for the check before an upgrade, and keeps an update that changes its version from starting.

mod aws;

use std::collections::{BTreeMap, BTreeSet};

use clm_core::kube_version::KubeVersion;
use clm_core::manifest::{Manifest, ObjectKey};
use clm_core::node::Node;
use clm_core::stack::StackSpec;
use clm_core::upgrade_check::{self, Check, Finding, PodSpec, WAIVERS_ITEM, placement, restart, versions, workloads};
use clm_core::{list_briefly, marks};
use clm_render::Rendering;
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use super::contents::Contents;
use super::{Provisioner, Request, UpdateContext};
use crate::pools::BackendPools;
use crate::ports::{self, ClusterApi, Code, Served};
use crate::{Task, TaskError};

const READS_AT_ONCE: usize = 8;
const RIGHTS: &str = "apply manifests/clm-rbac.yaml, whose role clm-check allows this, and try again";

/// An update is about to change the version of Kubernetes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct VersionChange {
    pub target: KubeVersion,
    /// The control plane or some node is at a later minor version.
    pub is_downgrade: bool,
}

#[derive(Debug, Default, Serialize)]
pub struct CheckReport {
    /// Both are empty if the API server cannot be asked.
    pub from: String,
    pub to: String,
    pub findings: Vec<Finding>,
}

struct Checker<'a> {
    update: &'a UpdateContext<'a>,
    api: &'a dyn ClusterApi,
    findings: Vec<Finding>,
}

fn key(group: &str, kind: &str, namespace: &str, name: &str) -> ObjectKey {
    let namespace = Some(namespace.to_owned());
    ObjectKey { group: group.to_owned(), kind: kind.to_owned(), namespace, name: name.to_owned() }
}

impl Checker<'_> {
    /// Gives what was read. If that has failed, each of the checks that need it gets a finding.
    fn seen<T>(&mut self, checks: &[Check], what: &str, read: Result<T, TaskError>) -> Result<Option<T>, TaskError> {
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
        let (task, api, key) = (self.update.task, self.api, key("apps", "DaemonSet", "kube-system", "kube-proxy"));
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
        let (task, api) = (self.update.task, self.api);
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
                let (detail, remedy) = (format!("uses {api_version}, which {lack}"), &object.origin);
                findings.push(Check::REMOVED_API.finds(kind, name, detail, format!("use a later version in {remedy}")));
            }
        }
        Ok(findings)
    }

    async fn versions(&mut self, server: KubeVersion, target: KubeVersion, nodes: &[Node]) -> Result<(), TaskError> {
        let (task, api) = (self.update.task, self.api);
        self.findings.extend(versions::step(server, target));
        self.findings.extend(versions::kubelets(nodes, target));
        self.kube_proxy(target).await?;
        let calls = task.read("read the metrics", || api.deprecated_calls()).await;
        let calls = self.seen(&[Check::REMOVED_API_CALL], "calls of removed APIs", calls)?;
        self.findings.extend(versions::removed_calls(&calls.unwrap_or_default(), target));
        Ok(())
    }

    async fn channel(&mut self, contents: Result<&Contents, TaskError>, target: KubeVersion) -> Result<(), TaskError> {
        let found = match contents {
            Ok(contents) => self.removed_apis(contents, target).await,
            Err(error) => Err(error),
        };
        let found = self.seen(&[Check::REMOVED_API], "the channel's APIs", found)?;
        self.findings.extend(found.into_iter().flatten());
        Ok(())
    }

    async fn unmet_needs(&self, pods: &[PodSpec]) -> Result<Vec<Finding>, TaskError> {
        let (task, api) = (self.update.task, self.api);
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
        let (task, api) = (self.update.task, self.api);
        if !pods.is_empty() && !task.read("ask for the rights", || api.allows("create", "pods")).await? {
            let error = ports::Error::permanent("a dry run needs the right to create pods");
            return Err(ports::Error { code: Code::Forbidden, ..error }.into());
        }
        let trials: Vec<_> = pods.iter().map(|spec| self.refusal(spec)).collect();
        stream::iter(trials).buffered(READS_AT_ONCE).try_concat().await
    }

    async fn restarts(&mut self, nodes: &[Node], pods: &[PodSpec]) -> Result<(), TaskError> {
        let (task, api) = (self.update.task, self.api);
        let admission = task.read("read the webhooks and quotas", || api.admission()).await;
        let admission = self.seen(&[Check::RESTART], "webhooks and quotas", admission)?.unwrap_or_default();
        self.findings.extend(admission.findings(pods));
        self.findings.extend(restart::stranded(nodes, pods));
        let unmet = self.unmet_needs(pods).await;
        let unmet = self.seen(&[Check::RESTART], "the objects that pods need", unmet)?;
        self.findings.extend(unmet.into_iter().flatten());

        let (dead, mut controllers) = (admission.dead_webhooks(pods), BTreeSet::new());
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

    async fn workloads(&mut self, nodes: &[Node]) -> Result<(), TaskError> {
        let (task, api) = (self.update.task, self.api);
        let pods = task.read("list the pods", || api.pod_specs()).await;
        let Some(pods) = self.seen(&[Check::BUDGET, Check::RESTART], "the workloads", pods)? else { return Ok(()) };
        let budgets = task.read("list the disruption budgets", || api.budgets(None)).await;
        let budgets = self.seen(&[Check::BUDGET], "the budgets", budgets)?;
        self.findings.extend(workloads::budgets(&pods, &budgets.unwrap_or_default()));
        self.restarts(nodes, &pods).await?;
        let surges =
            self.update.input.settings(None).is_ok_and(|(_, drain)| drain.surge || drain.surge_single_replicas);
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

    fn finish(self) -> Vec<Finding> {
        upgrade_check::settle(self.findings, self.update.cluster().item(WAIVERS_ITEM).unwrap_or_default())
    }
}

impl UpdateContext<'_> {
    /// While EKS upgrades a control plane, its servers answer with either version.
    pub(crate) async fn server_version(&self) -> Result<KubeVersion, TaskError> {
        if let Some(eks) = self.eks() {
            return Ok(eks.cluster().await?.version);
        }
        let api = self.api().await?;
        Ok(self.task.read("ask for the version of Kubernetes", || api.kubernetes_version()).await?.parse()?)
    }

    /// The item decides the version of a control plane on EKS, directly or through the channel's stack.
    pub(crate) async fn control_plane_upgrade(&self) -> Result<Option<VersionChange>, TaskError> {
        let wanted = KubeVersion::wanted_by(&self.cluster().config_items).ok().flatten();
        let has_stack = self.cluster().provider == "eks" && !self.is_new();
        let Some(target) = wanted.filter(|_| has_stack || self.existing_eks().is_some()) else { return Ok(None) };
        if has_stack && self.api_if_up().await?.is_none() {
            return Ok(None);
        }
        let server = self.server_version().await?;
        Ok((target.minor != server.minor)
            .then_some(VersionChange { target, is_downgrade: target.minor < server.minor }))
    }

    /// Fails for what blocks the change, and warns of the rest.
    pub(crate) async fn check_version_change(
        &self,
        change: VersionChange,
        cluster_stack: Option<&StackSpec>,
        contents: &Contents,
    ) -> Result<(), TaskError> {
        let (server, nodes) = (self.server_version().await?, self.nodes().await?);
        let mut checker = Checker { update: self, api: self.api().await?.as_ref(), findings: Vec::new() };
        if change.is_downgrade && self.existing_eks().is_some() {
            // With this waived, every version stays as it is.
            checker.findings.extend(versions::step(server, change.target));
        } else {
            // Nodes that only catch up with the server lessen the skew.
            if change.is_downgrade || change.target.minor > server.minor {
                checker.versions(server, change.target, &nodes).await?;
                checker.channel(Ok(contents), change.target).await?;
                checker.eks(server, change.target).await?;
                if let Some(stack) = cluster_stack {
                    checker.stack_addons(&stack.outline.eks_addons, change.target).await?;
                }
            }
            // With a node out of service, a finding may be one that only this update can mend.
            if !nodes.iter().any(marks::is_draining) {
                checker.workloads(&nodes).await?;
            }
        }
        let mut findings = checker.finish();
        findings.retain(|finding| !finding.waived);
        // A wrong version is the cause of most other findings.
        findings.sort_by_key(|finding| finding.check != Check::VERSION.name);
        let (blocking, others): (Vec<_>, Vec<_>) = findings.iter().partition(|finding| finding.stops_update);
        if !others.is_empty() {
            self.task.warn(format_args!("`clm check` has these warnings: {}", list_briefly(others)));
        }
        let Some(first) = blocking.first() else { return Ok(()) };
        let reasons = list_briefly(blocking.iter().map(|finding| format!("{finding} ({})", finding.remedy)));
        let advice =
            format!(". To accept a finding, add it to the config item {WAIVERS_ITEM}, as in {}", first.waiver());
        let advice = if first.can_be_waived { advice.as_str() } else { "" };
        Err(format!("the change to Kubernetes {} is refused: {reasons}{advice}", change.target).into())
    }
}

/// What an update refuses outright.
fn refused(check: Check, why: String) -> Finding {
    let finding = check.finds("", "the record", format!("cannot work: {why}"), "correct the registry or the channel");
    Finding { can_be_waived: false, ..finding }
}

/// What cannot be read is left to the other checks, which name the right that is missing.
async fn pool_refusals(update: &UpdateContext<'_>, rendering: &Rendering) -> Result<Vec<Finding>, TaskError> {
    let mut findings = Vec::new();
    for pools in BackendPools::all(update) {
        match pools.backend.check(&pools.specs(&rendering.pools)).await {
            Err(TaskError::Cancelled) => return Err(TaskError::Cancelled),
            Err(TaskError::Failed(error)) if error.code != Code::Forbidden => {
                findings.push(refused(Check::POOL, update.task.mask(&error.message)));
            }
            _ => {}
        }
    }
    Ok(findings)
}

impl Provisioner {
    /// Without `target`, it checks for the item `kubernetes_version` if that is another minor version than the
    /// server's, and else for the next one. A channel that does not render leaves the other checks as they are.
    pub async fn check(
        &self,
        task: &Task,
        request: &Request,
        target: Option<KubeVersion>,
    ) -> Result<CheckReport, TaskError> {
        let work = async {
            let update = self.without_rendering(task, request).await?;
            let api = update.api().await?.as_ref();
            task.abortable(api.ping()).await?.map_err(|error| error.during("cannot reach the API server"))?;
            let server = update.server_version().await?;
            let wanted = KubeVersion::wanted_by(&update.cluster().config_items);
            let findings = Vec::from_iter(wanted.clone().err().map(|why| refused(Check::VERSION, why)));
            let wanted = wanted.unwrap_or_default().filter(|wanted| wanted.minor != server.minor);
            let target = target.or(wanted).unwrap_or(KubeVersion::of_minor(server.minor + 1));

            let mut checker = Checker { update: &update, api, findings };
            let nodes = checker.seen(&[Check::KUBELET_SKEW, Check::RESTART], "the nodes", update.nodes().await)?;
            if target.minor < server.minor && update.existing_eks().is_some() {
                // With this waived, every version stays as it is.
                checker.findings.extend(versions::step(server, target));
            } else {
                checker.versions(server, target, nodes.as_deref().unwrap_or_default()).await?;
            }
            let contents = async {
                let (rendered, rendering) = self.prepare(task, request).await?;
                Ok((rendered.contents(&rendering, Some(api)).await?, pool_refusals(&rendered, &rendering).await?))
            };
            let found: Result<(Contents, Vec<Finding>), TaskError> = contents.await;
            checker.channel(found.as_ref().map(|(contents, _)| contents).map_err(TaskError::clone), target).await?;
            checker.findings.extend(found.into_iter().flat_map(|(_, refusals)| refusals));
            if let Some(nodes) = &nodes {
                checker.workloads(nodes).await?;
            }
            checker.eks(server, target).await?;
            Ok(CheckReport { from: server.to_string(), to: target.to_string(), findings: checker.finish() })
        };
        work.await.map_err(|error| task.masked(error))
    }
}
