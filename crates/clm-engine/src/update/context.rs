//! What the steps of one update share.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use clm_core::cluster::{Cluster, Lifecycle, NodePool, Platform};
use clm_core::manifest::Manifest;
use clm_core::node::Node;
use clm_core::roll::Goal;
use clm_core::settings::{PoolSettings, RollSettings, Strategy};
use clm_core::waiting::Reason;
use clm_render::Channel;

use super::contents::Contents;
use super::infrastructure::Infrastructure;
use super::inventory::KeptInventory;
use super::secrets::Secrets;
use super::{Options, Provisioner, RenderInput, UpdateRequest};
use crate::ports::{Cloud, ClusterApi, Code, Connector, Kind, Provider, Tools};
use crate::{Sources, Task, TaskError, lock};

const API_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// Those of the Deployment that runs `clm-agent replace`.
const AGENT_LABELS: [(&str, &str); 2] = [("application", "clm-agent"), ("component", "replace")];

pub struct UpdateContext<'a> {
    pub task: &'a Task,
    pub options: &'a Options,
    pub request: &'a UpdateRequest,
    pub provider: &'a dyn Provider,
    pub input: RenderInput,
    expected: Mutex<Expected>,
    /// While the manifests wait for the pools.
    pub(crate) manifests_ahead: Mutex<Option<Arc<Contents>>>,
    pub(super) inventory: tokio::sync::Mutex<KeptInventory>,
    pub(super) sources: &'a Sources,
    tools: &'a dyn Tools,
    connector: &'a dyn Connector,
    cloud: Option<Arc<dyn Cloud>>,
    api: tokio::sync::OnceCell<Arc<dyn ClusterApi>>,
}

/// What the pools need to know of the channel's manifests.
#[derive(Default)]
struct Expected {
    definitions: Vec<Manifest>,
    /// They install `clm-agent`.
    has_agent: bool,
}

/// Who evicts a pool's pods and terminates its machines.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Replacer {
    Clm,
    Agent,
    /// The Go CLM's, inside the cluster. It is told only which nodes are old.
    LifecycleController,
}

impl Replacer {
    /// The goal of a pool's roll when this replaces its machines.
    pub(crate) fn adjust_goal(self, goal: Goal) -> Goal {
        if self == Self::LifecycleController { Goal::Delegate } else { goal }
    }
}

impl<'a> UpdateContext<'a> {
    pub async fn new(
        provisioner: &'a Provisioner,
        task: &'a Task,
        request: &'a UpdateRequest,
        channel: Channel,
    ) -> Result<Self, TaskError> {
        let Provisioner { sources, provider, connector, tools, options } = provisioner;
        let cluster = &request.cluster;
        let cloud = match cluster.platform() {
            Some(Platform::Aws | Platform::Eks | Platform::ExistingEks) => {
                Some(task.read("open the account", || provider.open(cluster)).await?)
            }
            Some(Platform::Kubernetes | Platform::External) => None,
            None => return Err(format!("this clm cannot run provider {:?}", cluster.provider).into()),
        };
        Ok(Self {
            task,
            options,
            request,
            provider: provider.as_ref(),
            input: RenderInput::new(channel, request, options),
            expected: Mutex::default(),
            manifests_ahead: Mutex::default(),
            inventory: Default::default(),
            sources,
            tools: tools.as_ref(),
            connector: connector.as_ref(),
            cloud,
            api: Default::default(),
        })
    }

    pub(crate) fn expect(&self, contents: &Contents) {
        let has_agent = contents.objects.iter().any(|object| {
            let labels = &object.object()["metadata"]["labels"];
            object.kind() == "Deployment" && AGENT_LABELS.iter().all(|(key, value)| labels[key] == *value)
        });
        *lock(&self.expected) = Expected { definitions: contents.definitions.clone(), has_agent };
    }

    /// The channel's definition of a custom resource.
    pub fn definition_of(&self, object: &Manifest) -> Option<Manifest> {
        lock(&self.expected).definitions.iter().find(|definition| definition.defines(object)).cloned()
    }

    pub(crate) fn secrets(&self) -> Secrets<'a> {
        Secrets { task: self.task, tools: self.tools, is_masked: false }
    }

    pub fn cluster(&self) -> &Cluster {
        &self.input.cluster
    }

    pub fn is_new(&self) -> bool {
        self.cluster().lifecycle() == Some(Lifecycle::Requested)
    }

    /// `None` for a cluster that has no cloud account.
    pub fn account(&self) -> Option<Infrastructure<'_>> {
        Some(Infrastructure { update: self, task: self.task, cloud: self.cloud.as_deref()? })
    }

    /// The same, only for a cluster that `clm` has made. Nothing is created or deleted in the account of any other.
    pub fn infrastructure(&self) -> Option<Infrastructure<'_>> {
        if self.cluster().has_stacks() { self.account() } else { None }
    }

    pub async fn api(&self) -> Result<&Arc<dyn ClusterApi>, TaskError> {
        let connect = || async {
            let access = match self.account() {
                Some(infrastructure) => infrastructure.control_plane().await?.map(|plane| plane.access),
                None => None,
            };
            self.task.read("connect to the cluster", || self.connector.connect(self.cluster(), access.clone())).await
        };
        self.api.get_or_try_init(connect).await
    }

    /// `None` while the control plane is down, or yet to be made.
    pub(crate) async fn api_if_up(&self) -> Result<Option<&Arc<dyn ClusterApi>>, TaskError> {
        let Ok(api) = self.api().await else { return Ok(None) };
        Ok(self.task.abortable(self.task.await_answer(api.ping())).await?.is_ok().then_some(api))
    }

    pub async fn ready_api(&self) -> Result<&Arc<dyn ClusterApi>, TaskError> {
        let api = self.api().await?;
        let began = self.task.clock.now();
        let look = || async {
            match self.task.abortable(self.task.await_answer(api.ping())).await? {
                // A control plane that is being created may not know its users yet.
                Err(error) if error.kind == Kind::Permanent && !self.is_new() => {
                    Err(error.during("cannot use the API server").into())
                }
                Err(error) => {
                    self.task.leave_place_if_failing(began, &error);
                    Ok(Err(format!("the API server is not ready: {error}")))
                }
                Ok(()) => Ok(Ok(())),
            }
        };
        self.task.until(Reason::ApiServer, API_TIMEOUT, look).await.map(|()| api)
    }

    pub async fn nodes(&self) -> Result<Vec<Node>, TaskError> {
        let api = self.api().await?;
        self.task.read("list the nodes", || api.nodes("")).await
    }

    /// A clean-up must work although an item is wrong.
    pub fn settings(&self, pool: Option<&NodePool>, goal: Goal) -> Result<PoolSettings, String> {
        match self.input.settings(pool) {
            Err(_) if goal == Goal::CleanUp => Ok(Default::default()),
            settings => settings,
        }
    }

    pub async fn replacer(&self, settings: &RollSettings) -> Result<Replacer, TaskError> {
        if settings.strategy != Some(Strategy::Clc) {
            return Ok(Replacer::Clm);
        }
        let api = self.ready_api().await?;
        let selector = AGENT_LABELS.map(|(key, value)| format!("{key}={value}")).join(",");
        // Credentials that may list no Deployment are those of a cluster that never had the agent.
        let found = self.task.ask("look for clm-agent", || api.list("deployments.apps", &selector)).await?;
        let found = match found {
            Err(error) if error.code == Code::Forbidden => None,
            found => found.map_err(|error| error.during("cannot look for clm-agent"))?,
        };
        Ok(if found.is_some_and(|found| found.iter().any(|it| it["spec"]["replicas"] != 0)) {
            Replacer::Agent
        } else if lock(&self.expected).has_agent {
            // The manifests follow the pools, so in the update that first brings the agent, `clm` does its work.
            Replacer::Clm
        } else {
            Replacer::LifecycleController
        })
    }

    /// The operator has put this revision's id, or with one source the start of it, in the config item. If resources
    /// follow it, this must be one of them. `resource` is a stack's name, or that and a logical id with `/` between.
    pub fn allows_hazard(&self, resource: &str) -> bool {
        const SHORTEST_ID: usize = 7;
        let revision = &self.request.revision;
        let item = self.request.cluster.item("allow_destructive_changes").unwrap_or_default();
        let words: Vec<&str> = clm_core::list_entries(item).collect();
        let Some((id, named)) = words.split_first() else { return false };
        let is_revision =
            id == revision || id.len() >= SHORTEST_ID && revision.starts_with(id) && !revision.contains(';');
        is_revision && (named.is_empty() || named.contains(&resource))
    }

    pub fn refusal(&self, what: &str, hazards: &str, resources: &[String]) -> TaskError {
        let value = format!("{} {}", self.request.revision, resources.join(" "));
        let advice = format!("To allow that, set the config item allow_destructive_changes to {value}");
        format!("{what} is refused: {hazards}. {advice}").into()
    }
}
