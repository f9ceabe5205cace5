//! What `clm-agent` asks of Auto Scaling and of the instance metadata service.

use std::time::Duration;

use async_trait::async_trait;
use aws_config::imds::client::error::ImdsError;
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, imds};
use clm_engine::ports::{Error, Host, Kind, Result, TerminationNotice, Terminator};

use crate::errors::Fault;

/// With the process's own credentials and region.
pub struct AutoScaling {
    client: aws_sdk_autoscaling::Client,
}

impl AutoScaling {
    pub async fn from_environment() -> Result<Self> {
        let timeouts = TimeoutConfig::builder().operation_timeout(Duration::from_secs(10)).build();
        let loader = aws_config::defaults(BehaviorVersion::latest()).retry_config(RetryConfig::disabled());
        let config = loader.timeout_config(timeouts).load().await;
        config.region().ok_or(Error::permanent("there is no AWS region; set AWS_REGION"))?;
        Ok(Self { client: aws_sdk_autoscaling::Client::new(&config) })
    }
}

#[async_trait]
impl Terminator for AutoScaling {
    async fn terminate(&self, instance: &str, decrement: bool) -> Result<()> {
        let request = self.client.terminate_instance_in_auto_scaling_group().instance_id(instance);
        request.should_decrement_desired_capacity(decrement).send().await.map(drop).map_err(Fault::into_error)
    }
}

pub struct Instance {
    groups: AutoScaling,
    metadata: imds::Client,
    /// The hooks of other programs are theirs to complete.
    hook: String,
}

impl Instance {
    pub fn new(groups: AutoScaling, metadata_endpoint: &str, hook: String) -> Result<Self> {
        let builder = imds::Client::builder().endpoint(metadata_endpoint);
        let builder =
            builder.map_err(|error| Error::permanent(format!("--metadata-endpoint is no address: {error}")))?;
        Ok(Self { groups, metadata: builder.build(), hook })
    }

    async fn read(&self, path: &str) -> Result<Option<String>> {
        match self.metadata.get(format!("/latest/meta-data/{path}")).await {
            Ok(text) => Ok(Some(text.as_ref().trim().to_owned())),
            Err(ImdsError::ErrorResponse(refusal)) if refusal.response().status().as_u16() == 404 => Ok(None),
            Err(error) => Err(Error::chain(Kind::Transient, &error)),
        }
    }

    /// Its id and its group's name, while that group holds it at a hook.
    async fn waiting(&self) -> Result<Option<(String, String)>> {
        let id = self.id().await?;
        let found = self.groups.client.describe_auto_scaling_instances().instance_ids(&id).send().await;
        let found = found.map_err(Fault::into_error)?.auto_scaling_instances.into_iter().flatten().next();
        match found.as_ref().and_then(|it| Some((it.lifecycle_state()?, it.auto_scaling_group_name()?))) {
            Some(("Terminating:Wait", group)) => Ok(Some((id, group.to_owned()))),
            // The metadata says so while the instance is still leaving its load balancers.
            Some(("Terminating", _)) => Err(Error::transient("the instance has not reached the hook yet")),
            _ => Ok(None),
        }
    }
}

fn done_if_over<T, E: Fault>(result: std::result::Result<T, E>) -> Result<()> {
    match result {
        Err(error) if !error.says("No active Lifecycle Action") => Err(error.into_error()),
        _ => Ok(()),
    }
}

#[async_trait]
impl Host for Instance {
    async fn id(&self) -> Result<String> {
        self.read("instance-id").await?.ok_or(Error::transient("the metadata has no instance id"))
    }

    async fn termination_notice(&self) -> Result<Option<TerminationNotice>> {
        let is_ending =
            self.read("autoscaling/target-lifecycle-state").await?.is_some_and(|state| state == "Terminated");
        Ok(match self.read("spot/instance-action").await? {
            Some(_) => Some(if is_ending { TerminationNotice::SpotAtHook } else { TerminationNotice::Spot }),
            None => is_ending.then_some(TerminationNotice::Hook),
        })
    }

    async fn hold(&self) -> Result<()> {
        let Some((id, group)) = self.waiting().await? else { return Ok(()) };
        let request = self.groups.client.record_lifecycle_action_heartbeat().lifecycle_hook_name(&self.hook);
        done_if_over(request.auto_scaling_group_name(group).instance_id(id).send().await)
    }

    async fn let_go(&self) -> Result<()> {
        let Some((id, group)) = self.waiting().await? else { return Ok(()) };
        let request = self.groups.client.complete_lifecycle_action().lifecycle_hook_name(&self.hook);
        done_if_over(
            request.auto_scaling_group_name(group).instance_id(id).lifecycle_action_result("CONTINUE").send().await,
        )
    }
}
