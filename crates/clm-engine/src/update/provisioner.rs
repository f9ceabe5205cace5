//! The ways to open an update's context, and the reads and writes of a cluster that need no pool.

use clm_core::health::Health;
use clm_core::state::{Applied, Stamp};
use clm_render::{Channel, Rendering};

use super::{Provisioner, RenderInput, Secrets, UpdateContext, UpdateRequest};
use crate::{Task, TaskError};

impl Provisioner {
    pub fn secrets<'a>(&'a self, task: &'a Task) -> Secrets<'a> {
        Secrets { task, tools: self.tools.as_ref(), is_masked: false }
    }

    pub(crate) async fn load(&self, task: &Task, request: &UpdateRequest) -> Result<Channel, TaskError> {
        let channel = task.read("load the channel", || self.sources.load(&request.revision)).await?;
        self.secrets(task).decrypt_templates(channel).await
    }

    /// Learns all that the templates need.
    pub(crate) async fn before_rendering<'a>(
        &'a self,
        task: &'a Task,
        request: &'a UpdateRequest,
    ) -> Result<UpdateContext<'a>, TaskError> {
        let mut update = UpdateContext::new(self, task, request, self.load(task, request).await?).await?;
        update.gather_facts().await?;
        Ok(update)
    }

    /// Renders all that can be rendered. It changes nothing.
    pub(crate) async fn prepare<'a>(
        &'a self,
        task: &'a Task,
        request: &'a UpdateRequest,
    ) -> Result<(UpdateContext<'a>, Rendering), TaskError> {
        let mut update = self.before_rendering(task, request).await?;
        let rendering = update.render(true).await?;
        Ok((update, rendering))
    }

    /// All that the cloud tells the templates, for `--facts`.
    pub async fn facts(&self, task: &Task, request: &UpdateRequest) -> Result<clm_render::Facts, TaskError> {
        let (update, _) = self.prepare(task, request).await.map_err(|error| task.masked(error))?;
        Ok(update.input.facts)
    }

    pub async fn decrypt(
        &self,
        task: &Task,
        request: &UpdateRequest,
        input: &mut RenderInput,
    ) -> Result<(), TaskError> {
        let mut update = UpdateContext::new(self, task, request, Channel::default()).await?;
        update.input = input.clone();
        update.decrypt_items().await.map(|()| *input = update.input)
    }

    /// What an update would report for the health check.
    pub async fn applied(&self, task: &Task, request: &UpdateRequest) -> Result<Applied, TaskError> {
        let work = async {
            let (update, rendering) = self.prepare(task, request).await?;
            Ok(update.applied(&update.contents(&rendering, Some(update.api().await?.as_ref())).await?).await)
        };
        work.await.map_err(|error| task.masked(error))
    }

    /// It reads nothing of the channel. `context` is the item `kubeconfig_context`, which may be one of its defaults.
    pub(crate) async fn without_channel<'a>(
        &'a self,
        task: &'a Task,
        request: &'a UpdateRequest,
        context: Option<&str>,
    ) -> Result<UpdateContext<'a>, TaskError> {
        let mut update = UpdateContext::new(self, task, request, Channel::default()).await?;
        if let Some(context) = context {
            update.input.cluster.config_items.entry("kubeconfig_context".to_owned()).or_insert(context.to_owned());
        }
        Ok(update)
    }

    pub async fn health(&self, task: &Task, request: &UpdateRequest, applied: &Applied) -> Result<Health, TaskError> {
        self.without_channel(task, request, applied.context.as_deref()).await?.health(applied).await
    }

    /// Leaves the owner's stamp in a cluster that needs no update.
    pub async fn stamp(&self, task: &Task, request: &UpdateRequest) -> Result<(), TaskError> {
        let (update, Some(owner)) = (self.without_rendering(task, request).await?, &request.owner) else {
            return Ok(());
        };
        update.check_stamp(owner).await?;
        update.renew_stamp(owner).await
    }

    /// The stamp of the controller that manages the cluster, unless its control plane is down.
    pub async fn read_stamp(&self, task: &Task, request: &UpdateRequest) -> Result<Option<Stamp>, TaskError> {
        self.without_rendering(task, request).await?.stamp_if_up().await
    }

    /// With the channel's defaults, as far as they can be had.
    pub(crate) async fn without_rendering<'a>(
        &'a self,
        task: &'a Task,
        request: &'a UpdateRequest,
    ) -> Result<UpdateContext<'a>, TaskError> {
        let channel = task.abortable(self.sources.load(&request.revision)).await?.unwrap_or_default();
        let decrypted = self.secrets(task).decrypt_templates(channel.clone()).await;
        let mut update = UpdateContext::new(self, task, request, decrypted.unwrap_or(channel)).await?;
        update.input.settle_items();
        if let Err(TaskError::Failed(error)) = update.secrets().decrypt_items(&mut update.input.cluster).await {
            task.warn(error);
        }
        Ok(update)
    }
}
