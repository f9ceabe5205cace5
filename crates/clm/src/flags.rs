//! The flags that several commands share.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use clap::builder::PossibleValuesParser;
use clm_core::cluster::PROVIDERS;
use clm_core::settings::{DrainSettings, ForceRules, Strategy};
use clm_core::time::{parse_duration, positive_duration};
use regex::Regex;

use crate::output::Format;

#[derive(Debug, Clone)]
pub struct SourceFlag {
    pub name: String,
    pub is_git: bool,
    pub place: String,
}

impl FromStr for SourceFlag {
    type Err = String;

    /// The message leaves the text out, since a URL can hold a password.
    fn from_str(text: &str) -> Result<Self, String> {
        match text.splitn(3, ':').collect::<Vec<_>>()[..] {
            [name, kind @ ("git" | "dir" | "directory"), place]
                if !name.is_empty() && !name.contains([';', '=', '#', ',']) && !place.is_empty() =>
            {
                Ok(Self { name: name.to_owned(), is_git: kind == "git", place: place.to_owned() })
            }
            _ => Err("--config-source must be NAME:git:URL or NAME:dir:PATH, with none of ;=#, in the name".to_owned()),
        }
    }
}

/// For a command that takes flags which it has no use for.
pub fn hiding(headings: &'static [&str]) -> impl Fn(clap::Arg) -> clap::Arg {
    |flag| {
        if flag.get_help_heading().is_some_and(|heading| headings.contains(&heading)) { flag.hide(true) } else { flag }
    }
}

fn plugin(text: &str) -> Result<(String, PathBuf), String> {
    let (name, program) = text.split_once('=').ok_or("write it as NAME=PROGRAM")?;
    Ok((name.to_owned(), std::fs::canonicalize(program).map_err(|error| format!("cannot find {program}: {error}"))?))
}

#[derive(clap::Args)]
pub struct OutputFlag {
    /// How to print the result
    #[arg(long = "output", value_name = "OUTPUT", default_value = "text")]
    pub format: Format,
}

/// For a command that changes nothing, and so takes all clusters by default.
#[derive(clap::Args)]
pub struct ClusterFlag {
    /// A cluster's id or alias; repeatable [default: all]
    #[arg(long = "cluster", value_name = "ID")]
    pub names: Vec<String>,
}

/// The controller's flags, which the commands that act in its place take too.
#[derive(clap::Args)]
pub struct FleetFlags {
    #[command(flatten)]
    pub inputs: Inputs,
    #[command(flatten)]
    pub updates: Updates,
    #[command(flatten)]
    pub daemon: Daemon,
}

/// Where the clusters and the channels are.
#[derive(clap::Args)]
pub struct Inputs {
    /// A file, git:BRANCH:PATH for one in the first git source, or the http(s) address of a REST registry
    #[arg(long, short = 'f', default_value = "clusters.yaml", help_heading = "Registry")]
    pub registry: String,
    /// Only clusters whose infrastructure_account matches
    #[arg(long, value_name = "REGEX", help_heading = "Registry")]
    pub include: Option<Regex>,
    /// No clusters whose infrastructure_account matches
    #[arg(long, value_name = "REGEX", help_heading = "Registry")]
    pub exclude: Option<Regex>,
    /// Only clusters of this provider; repeatable [default: all]
    #[arg(long, value_parser = PossibleValuesParser::new(PROVIDERS.map(|(name, _)| name)), help_heading = "Registry")]
    pub provider: Vec<String>,
    /// Log each request to a REST registry, without its body
    #[arg(long, help_heading = "Registry")]
    pub dump_request: bool,

    /// NAME:git:URL or NAME:dir:PATH; repeatable
    #[arg(
        long,
        value_name = "SOURCE",
        required_unless_present = "directory",
        conflicts_with = "directory",
        help_heading = "Channel"
    )]
    pub config_source: Vec<String>,
    /// Short for --config-source main:dir:PATH
    #[arg(long, value_name = "PATH", help_heading = "Channel")]
    pub directory: Option<String>,
    /// Holds the git mirrors and the fetched charts [default: clm-workdir in the temporary directory]
    #[arg(long, value_name = "DIR", help_heading = "Channel")]
    pub workdir: Option<PathBuf>,
    /// The key for git over SSH; the host must be in known_hosts
    #[arg(long, value_name = "FILE", env = "SSH_PRIVATE_KEY_PATH", help_heading = "Channel")]
    pub ssh_private_key_path: Option<PathBuf>,
    /// How many child processes may run at once
    #[arg(
        long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..),
        help_heading = "Channel",
    )]
    pub concurrent_external_processes: u16,
    /// How long git, helm, a plugin or any other program may run
    #[arg(
        long, value_name = "DURATION", default_value = "5m", value_parser = positive_duration, help_heading = "Channel",
    )]
    pub external_process_timeout: Duration,
    /// The program of a plugin; repeatable [default: clm-plugin-NAME, beside clm or on the PATH]
    #[arg(long, value_name = "NAME=PROGRAM", value_parser = plugin, help_heading = "Channel")]
    pub plugin: Vec<(String, PathBuf)>,
    /// Provision cluster/etcd/ too
    #[arg(long, help_heading = "Channel")]
    pub manage_etcd_stack: bool,
    /// The S3 bucket for node files and large templates [default: cluster-lifecycle-manager-{account}-{region}]
    #[arg(long, value_name = "NAME", help_heading = "Channel")]
    pub bucket: Option<String>,

    /// Reach each cluster at the context named by its item kubeconfig_context, or else by its id
    #[arg(long, value_name = "FILE", help_heading = "Credentials")]
    pub kubeconfig: Option<PathBuf>,
    /// One bearer token for the registry and the API servers
    #[arg(long, env = "CLM_TOKEN", hide_env_values = true, help_heading = "Credentials")]
    pub token: Option<String>,
    /// Without --token, tokens are read from NAME-token-secret in this directory
    #[arg(
        long,
        value_name = "DIR",
        env = "CREDENTIALS_DIR",
        default_value = "/meta/credentials",
        help_heading = "Credentials"
    )]
    pub credentials_dir: PathBuf,
    #[arg(long, value_name = "NAME", default_value = "cluster-registry-rw", help_heading = "Credentials")]
    pub registry_token_name: String,
    #[arg(long, value_name = "NAME", default_value = "cluster-rw", help_heading = "Credentials")]
    pub cluster_token_name: String,
    /// The name of the role to assume in each cluster's account
    #[arg(long, value_name = "NAME", help_heading = "Credentials")]
    pub assumed_role: Option<String>,
    /// Attempts for one read from AWS
    #[arg(long, value_name = "N", default_value_t = 50, help_heading = "Credentials")]
    pub aws_max_retries: u32,
    /// The longest pause between those attempts
    #[arg(
        long, value_name = "DURATION", default_value = "10s", value_parser = positive_duration,
        help_heading = "Credentials",
    )]
    pub aws_max_retry_interval: Duration,
}

/// How clusters are updated.
#[derive(clap::Args)]
pub struct Updates {
    /// Report what would change, and change nothing
    #[arg(long, help_heading = "Updates")]
    pub dry_run: bool,
    /// Apply stacks and manifests, and leave old nodes as they are
    #[arg(long, help_heading = "Updates")]
    pub apply_only: bool,
    /// rolling or clc [default: clc for the zalando- providers, else rolling]
    #[arg(long, value_name = "STRATEGY", help_heading = "Updates")]
    pub update_strategy: Option<Strategy>,
    /// The node that clm runs on, which is replaced last
    #[arg(long, value_name = "NAME", env = "NODE_NAME", help_heading = "Updates")]
    pub node_name: Option<String>,
    /// When decommissioning, delete the EBS volumes that have the cluster's tag
    #[arg(long, help_heading = "Updates")]
    pub remove_volumes: bool,
    /// Give an attempt at decommissioning up after this long, and name what is left
    #[arg(long, value_name = "DURATION", default_value = "2h", value_parser = positive_duration, help_heading = "Updates")]
    pub decommission_timeout: Duration,
    #[command(flatten)]
    pub drain: Drains,
}

#[derive(clap::Args)]
pub struct Drains {
    /// Give up on a node after this long, and put it back in service
    #[arg(
        long, visible_alias = "timeout", value_name = "DURATION", default_value = "72h",
        value_parser = positive_duration, help_heading = "Drains",
    )]
    drain_timeout: Duration,
    /// How long a running Job gets to finish
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = parse_duration, help_heading = "Drains")]
    drain_job_grace: Duration,
    /// How long to wait for the volumes of evicted pods to detach
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = parse_duration, help_heading = "Drains")]
    drain_volume_timeout: Duration,
    /// How long to wait for a workload's replacement pods, with none of them turning Ready
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = parse_duration, help_heading = "Drains")]
    drain_ready_timeout: Duration,
    /// Have a Deployment's new pod Ready before the old one is evicted
    #[arg(long, help_heading = "Drains")]
    drain_surge: bool,
    /// The same, only for Deployments of one replica
    #[arg(long, help_heading = "Drains")]
    drain_surge_single_replicas: bool,
    /// How often to try an eviction although its budget looks spent
    #[arg(
        long, value_name = "DURATION", default_value = "30s", value_parser = positive_duration, help_heading = "Drains",
    )]
    drain_poll_interval: Duration,

    /// Delete a blocked pod once the five minimums below are met; this breaks its budget
    #[arg(long, help_heading = "Forcing")]
    drain_force: bool,
    /// The time since the drain began
    #[arg(long, value_name = "DURATION", default_value = "6h", value_parser = parse_duration, help_heading = "Forcing")]
    drain_grace_period: Duration,
    /// The time since the last forced pod on the node
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = parse_duration, help_heading = "Forcing")]
    drain_force_evict_interval: Duration,
    /// The pod's age
    #[arg(
        long, value_name = "DURATION", default_value = "72h", value_parser = parse_duration, help_heading = "Forcing",
    )]
    drain_min_pod_lifetime: Duration,
    /// The age of every Ready pod under the same budget
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = parse_duration, help_heading = "Forcing")]
    drain_min_healthy_sibling_lifetime: Duration,
    /// The age of every other pod under the same budget
    #[arg(long, value_name = "DURATION", default_value = "6h", value_parser = parse_duration, help_heading = "Forcing")]
    drain_min_unhealthy_sibling_lifetime: Duration,
}

impl Drains {
    pub fn settings(&self) -> DrainSettings {
        DrainSettings {
            timeout: self.drain_timeout,
            poll_interval: self.drain_poll_interval,
            job_grace: self.drain_job_grace,
            volume_timeout: self.drain_volume_timeout,
            ready_timeout: self.drain_ready_timeout,
            surge: self.drain_surge,
            allow_local_volume_loss: false,
            surge_single_replicas: self.drain_surge_single_replicas,
            force: self.drain_force,
            force_rules: ForceRules {
                grace_period: self.drain_grace_period,
                interval: self.drain_force_evict_interval,
                pod_lifetime: self.drain_min_pod_lifetime,
                healthy_sibling_lifetime: self.drain_min_healthy_sibling_lifetime,
                unhealthy_sibling_lifetime: self.drain_min_unhealthy_sibling_lifetime,
            },
        }
    }
}

/// The daemon's flags. The Go CLM takes them with any command, so `provision` does too.
#[derive(clap::Args)]
pub struct Daemon {
    /// How often to poll the registry and the channels
    #[arg(
        long, value_name = "DURATION", default_value = "10m", value_parser = positive_duration,
        help_heading = "Controller",
    )]
    pub interval: Duration,
    /// Where to serve the status and the metrics; :9090 is every interface
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9090", help_heading = "Controller")]
    pub listen: String,
    /// Let anyone who can reach --listen read the status; otherwise that needs a token beyond loopback
    #[arg(long, help_heading = "Controller")]
    pub open_status: bool,
    /// Serve HTTPS with this certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key_file", help_heading = "Controller")]
    pub tls_cert_file: Option<PathBuf>,
    /// The key of that certificate
    #[arg(long, value_name = "FILE", requires = "tls_cert_file", help_heading = "Controller")]
    pub tls_key_file: Option<PathBuf>,
    /// How many clusters may be updated at once
    #[arg(
        long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..),
        help_heading = "Controller",
    )]
    pub concurrent_updates: u16,
    /// Holds the controller's state, and must outlast it [default: state in --workdir if that is given, or ~/.local/state/clm]
    #[arg(long, value_name = "DIR", help_heading = "Controller")]
    pub state_dir: Option<PathBuf>,
    /// The pause after a failed update; it doubles with each further failure
    #[arg(
        long, value_name = "DURATION", default_value = "30s", value_parser = positive_duration,
        help_heading = "Controller",
    )]
    pub retry_interval: Duration,
    /// The longest such pause
    #[arg(
        long, value_name = "DURATION", default_value = "30m", value_parser = positive_duration,
        help_heading = "Controller",
    )]
    pub max_retry_interval: Duration,
    /// An update that has finished no step for this long always gives way to a newer commit
    #[arg(
        long, value_name = "DURATION", default_value = "10m", value_parser = positive_duration,
        help_heading = "Controller",
    )]
    pub stuck_after: Duration,
    /// How often to compare each cluster's objects with the release that it has; 0s turns that off
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = parse_duration, help_heading = "Controller")]
    pub drift_interval: Duration,
    /// Stages, windows and freezes: a file, or git:BRANCH:PATH; it is read again at each poll
    #[arg(long, value_name = "FILE", help_heading = "Controller")]
    pub rollout_policy: Option<PathBuf>,
    /// Take over clusters that another state has managed; that state's halts no longer hold
    #[arg(long, help_heading = "Controller")]
    pub init_state: bool,
    /// One token, or lines of NAME ROLE TOKEN with the role read or order; without it, orders are refused
    #[arg(long, value_name = "FILE", help_heading = "Controller")]
    pub api_token_file: Option<PathBuf>,
    /// The secret of GitHub's or GitLab's webhook, which sets off a poll at /api/v1/webhook
    #[arg(long, value_name = "FILE", help_heading = "Controller")]
    pub webhook_secret_file: Option<PathBuf>,
    /// The address to post halts, needed approvals and finished rollouts to, such as Slack's
    #[arg(long, value_name = "FILE", help_heading = "Controller")]
    pub notify_url_file: Option<PathBuf>,
    /// Elect a leader with this Lease, and keep the state in a ConfigMap of the same name
    #[arg(long, value_name = "[NAMESPACE/]NAME", help_heading = "Controller")]
    pub lease: Option<String>,
    /// The cluster that has the Lease [default: the one that clm runs in]
    #[arg(long, value_name = "FILE", requires = "lease", help_heading = "Controller")]
    pub lease_kubeconfig: Option<PathBuf>,
    /// Where a standby reaches this replica while it leads [default: $POD_IP, with the port of --listen]
    #[arg(long, value_name = "HOST:PORT", env = "CLM_ADVERTISE_ADDRESS", help_heading = "Controller")]
    pub advertise_address: Option<String>,
    /// Controllers with the same fleet and Lease namespace share their proofs and halts
    #[arg(long, value_name = "NAME", default_value = "default", help_heading = "Controller")]
    pub fleet: String,
}
