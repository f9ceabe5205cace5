//! Credentials and clients for each account and region.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use aws_config::retry::RetryConfig;
use aws_config::sts::AssumeRoleProvider;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_credential_types::provider::SharedCredentialsProvider;
use clm_core::cluster::Cluster;
use clm_engine::lock;
use clm_engine::ports::{Cloud, Error, Provider, Result};
use clm_render::InstanceType;
use tokio::sync::OnceCell;

use crate::errors::Fault;
use crate::launch::Launches;

#[derive(Debug, Clone)]
pub struct AwsOptions {
    /// The name of the role to assume in each cluster's account.
    pub role: Option<String>,
    /// For one read.
    pub attempts: u32,
    pub longest_pause: Duration,
}

pub struct Aws {
    options: AwsOptions,
    /// The process's own credentials and region.
    base: OnceCell<SdkConfig>,
    accounts: Mutex<BTreeMap<(String, String), Arc<Account>>>,
}

pub struct Account {
    pub id: String,
    pub region: String,
    pub reading: SdkConfig,
    /// The SDK never repeats a change: a second termination would shrink a group twice. The engine looks first.
    pub writing: SdkConfig,
    pub own: SdkConfig,
    pub clients: Clients,
    pub launches: Launches,
    pub instance_types: Mutex<BTreeMap<String, InstanceType>>,
    /// The classic load balancers and the target groups of each group, as last read.
    pub balancers: Mutex<BTreeMap<String, Attached>>,
}

#[derive(Clone, Default)]
pub struct Attached {
    pub classic_names: Vec<String>,
    pub target_group_arns: Vec<String>,
}

/// Those that a roll uses over and over.
pub struct Clients {
    pub stacks: aws_sdk_cloudformation::Client,
    pub groups: aws_sdk_autoscaling::Client,
    pub group_writer: aws_sdk_autoscaling::Client,
    pub ec2: aws_sdk_ec2::Client,
    pub eks: aws_sdk_eks::Client,
    pub classic: aws_sdk_elasticloadbalancing::Client,
    pub targets: aws_sdk_elasticloadbalancingv2::Client,
}

pub struct Partition {
    pub name: &'static str,
    /// The domain of its services.
    pub domain: &'static str,
}

pub fn partition(region: &str) -> Partition {
    match region {
        _ if region.starts_with("cn-") => Partition { name: "aws-cn", domain: "amazonaws.com.cn" },
        _ if region.starts_with("us-gov-") => Partition { name: "aws-us-gov", domain: "amazonaws.com" },
        _ if region.starts_with("eusc-") => Partition { name: "aws-eusc", domain: "amazonaws.eu" },
        _ => Partition { name: "aws", domain: "amazonaws.com" },
    }
}

impl Aws {
    /// Asks nothing of AWS, and reads no credentials, until a cluster needs them.
    pub fn new(options: AwsOptions) -> Self {
        Self { options, base: OnceCell::new(), accounts: Mutex::default() }
    }

    /// With this configuration in place of what the environment says.
    pub fn with_config(options: AwsOptions, config: SdkConfig) -> Self {
        Self { base: OnceCell::new_with(Some(config)), ..Self::new(options) }
    }

    async fn account(&self, id: &str, region: &str) -> Account {
        let base = self.base.get_or_init(|| aws_config::defaults(BehaviorVersion::latest()).load()).await;
        let retries = RetryConfig::standard()
            .with_max_attempts(self.options.attempts.max(1))
            .with_initial_backoff(Duration::from_millis(200));
        let timeouts = TimeoutConfig::builder()
            .connect_timeout(Duration::from_secs(5))
            .operation_attempt_timeout(Duration::from_secs(60));
        // The engine goes on trying after this, and shows why it waits.
        let timeouts = timeouts.operation_timeout(Duration::from_secs(90)).build();
        let usual = || {
            base.to_builder()
                .retry_config(retries.clone().with_max_backoff(self.options.longest_pause))
                .timeout_config(timeouts.clone())
        };
        let there = Region::new(region.to_owned());
        let own = usual().region(base.region().cloned().unwrap_or(there.clone())).build();
        let mut reading = usual().region(there).build();
        if let Some(role) = &self.options.role {
            let arn = format!("arn:{}:iam::{id}:role/{role}", partition(region).name);
            let assumed = AssumeRoleProvider::builder(arn)
                .session_name("cluster-lifecycle-manager")
                .configure(&reading)
                .build()
                .await;
            reading = reading.into_builder().credentials_provider(SharedCredentialsProvider::new(assumed)).build();
        }
        let writing = reading.to_builder().retry_config(RetryConfig::disabled()).build();
        let clients = Clients {
            stacks: aws_sdk_cloudformation::Client::new(&reading),
            groups: aws_sdk_autoscaling::Client::new(&reading),
            group_writer: aws_sdk_autoscaling::Client::new(&writing),
            ec2: aws_sdk_ec2::Client::new(&reading),
            eks: aws_sdk_eks::Client::new(&reading),
            classic: aws_sdk_elasticloadbalancing::Client::new(&reading),
            targets: aws_sdk_elasticloadbalancingv2::Client::new(&reading),
        };
        Account {
            id: id.to_owned(),
            region: region.to_owned(),
            reading,
            writing,
            own,
            clients,
            launches: Launches::default(),
            instance_types: Mutex::default(),
            balancers: Mutex::default(),
        }
    }
}

#[async_trait]
impl Provider for Aws {
    async fn open(&self, cluster: &Cluster) -> Result<Arc<dyn Cloud>> {
        let key = (cluster.account_id().to_owned(), cluster.region.clone());
        let known = lock(&self.accounts).get(&key).cloned();
        let account = match known {
            Some(account) => account,
            None => Arc::new(self.account(cluster.account_id(), &cluster.region).await),
        };
        let caller =
            aws_sdk_sts::Client::new(&account.writing).get_caller_identity().send().await.map_err(Fault::into_error)?;
        let reached = caller.account().unwrap_or_default();
        if reached != account.id {
            return Err(Error::permanent(format!(
                "the credentials are for account {reached}, and the cluster is in {}; check --assumed-role",
                account.id
            )));
        }
        lock(&self.accounts).insert(key, account.clone());
        Ok(account)
    }
}
