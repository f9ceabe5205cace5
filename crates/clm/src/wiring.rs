//! Makes adapters from flags.

use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clm_core::settings::RollSettings;
use clm_engine::controller::{Config, Filter, Parts};
use clm_engine::ports::{ConfigSource, PolicySource, Provider, Registry, StateStore, Tokens};
use clm_engine::update::{Options, Provisioner};
use clm_engine::{Clock, Fence, FixedToken, Processes, Records, Sources, StateCell, TokenFile};
use clm_external::{Plugins, Programs};
use clm_kube::{ConfigMapStore, KubeConnector, KubeconfigFile, Lease, Session};
use clm_sources::{
    Checker, Directory, FileRegistry, Git, GitFile, GitOptions, GitRegistry, RestRegistry, StateFile, WatchedPolicy,
    Webhook,
};

use crate::flags::{Daemon, Inputs, SourceFlag, Updates};

/// A git source, with its name.
type Repository = (String, Arc<Git>);

/// The adapters, none of which has done anything yet.
pub struct Wiring {
    pub registry: Arc<dyn Registry>,
    pub filter: Filter,
    pub processes: Processes,
    pub provisioner: Provisioner,
    /// The first git source. The registry and the policy may be in it.
    pub repository: Option<Repository>,
}

/// The branch and the path of `git:BRANCH:PATH`, or `None` for anything else.
fn git_place(text: &str) -> Result<Option<(&str, &str)>> {
    let Some(rest) = text.strip_prefix("git:") else { return Ok(None) };
    let place = rest.split_once(':').filter(|(branch, path)| !branch.is_empty() && !path.is_empty());
    let place = if rest.contains(char::is_control) || rest.starts_with("//") { None } else { place };
    place
        .map(Some)
        .context("write a file in the channel's repository as git:BRANCH:PATH, such as git:main:clusters.yaml")
}

fn git_file(repository: &Option<Repository>, text: &str) -> Result<Option<GitFile>> {
    let Some((branch, path)) = git_place(text)? else { return Ok(None) };
    let (_, git) = repository.clone().with_context(|| format!("{text} needs a git source in --config-source"))?;
    Ok(Some(GitFile { git, branch: branch.to_owned(), path: path.to_owned() }))
}

impl Wiring {
    /// `None` unless the flag's value names a file in the repository.
    pub fn git_file(&self, flag: &str) -> Result<Option<GitFile>> {
        git_file(&self.repository, flag)
    }

    pub fn policy(&self, flag: Option<&Path>) -> Result<Option<Arc<dyn PolicySource>>> {
        let Some(path) = flag else { return Ok(None) };
        Ok(Some(match self.git_file(&path.to_string_lossy())? {
            Some(file) => Arc::new(file),
            None => Arc::new(WatchedPolicy::new(path.to_owned())),
        }))
    }
}

/// The copies of a directory source's revisions, in a state directory.
#[derive(Clone, Copy)]
pub enum Archive<'a> {
    None,
    Read(&'a Path),
    Keep(&'a Path),
}

/// `attempts` and `longest_pause` are those of one read.
#[cfg(feature = "aws")]
pub fn aws(role: Option<&str>, attempts: u32, longest_pause: Duration) -> Result<Arc<dyn Provider>> {
    let role = role.filter(|role| !role.is_empty()).map(str::to_owned);
    ensure!(
        !role.as_ref().is_some_and(|role| role.starts_with("arn:")),
        "--assumed-role takes a role's name, and not its ARN"
    );
    Ok(Arc::new(clm_aws::Aws::new(clm_aws::AwsOptions { role, attempts, longest_pause })))
}

#[cfg(not(feature = "aws"))]
pub fn aws(_role: Option<&str>, _attempts: u32, _longest_pause: Duration) -> Result<Arc<dyn Provider>> {
    use clm_engine::ports;
    struct Absent;
    #[async_trait::async_trait]
    impl Provider for Absent {
        async fn open(&self, _: &clm_core::cluster::Cluster) -> ports::Result<Arc<dyn ports::Cloud>> {
            Err(ports::Error::permanent("this clm was built without the cargo feature aws"))
        }
    }
    Ok(Arc::new(Absent))
}

fn state_home() -> Result<PathBuf> {
    let given = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let home = given.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    Ok(home.context("there is no home directory to keep the state in; give --state-dir")?.join("clm"))
}

impl Inputs {
    pub fn workdir(&self) -> PathBuf {
        self.workdir.clone().unwrap_or_else(|| std::env::temp_dir().join("clm-workdir"))
    }

    fn given_state_dir(&self, daemon: &Daemon) -> Option<PathBuf> {
        daemon.state_dir.clone().or_else(|| Some(self.workdir.as_ref()?.join("state")))
    }

    /// The state that 0.2.1 has left in the temporary directory. Another user could have put one there.
    fn temporary_state(&self) -> Option<PathBuf> {
        let folder = self.workdir().join("state");
        let is_ours =
            |path: &Path| path.symlink_metadata().is_ok_and(|it| it.uid() == rustix::process::geteuid().as_raw());
        [self.workdir(), folder.clone(), folder.join("state.json")].iter().all(|path| is_ours(path)).then_some(folder)
    }

    /// For a command that only reads the state.
    pub fn state_dir(&self, daemon: &Daemon) -> Result<PathBuf> {
        if let Some(folder) = self.given_state_dir(daemon) {
            return Ok(folder);
        }
        // With a Lease, it holds only copies of a directory source.
        if daemon.lease.is_some() {
            return Ok(self.workdir().join("state"));
        }
        let home = state_home()?;
        if let Some(temporary) = self.temporary_state()
            && !home.join("state.json").exists()
        {
            return Ok(temporary);
        }
        Ok(home)
    }

    /// The same for the controller, which brings a state along from the temporary directory.
    pub fn settled_state_dir(&self, daemon: &Daemon) -> Result<PathBuf> {
        let folder = self.state_dir(daemon)?;
        if self.given_state_dir(daemon).is_some() || daemon.lease.is_some() || folder == state_home()? {
            return Ok(folder);
        }
        let home = state_home()?;
        StateFile::move_folder(&folder, &home)?;
        tracing::info!("the state has moved from {} to {}", folder.display(), home.display());
        Ok(home)
    }

    fn tokens(&self, name: &str) -> Arc<dyn Tokens> {
        match self.token.clone().filter(|token| !token.is_empty()) {
            Some(token) => Arc::new(FixedToken(token.into())),
            None => Arc::new(TokenFile(self.credentials_dir.join(format!("{name}-token-secret")))),
        }
    }

    /// `None` for a REST registry, and for one in git.
    pub fn registry_file(&self) -> Result<Option<&Path>> {
        match self.registry.split_once("://") {
            _ if git_place(&self.registry)?.is_some() => Ok(None),
            Some(("http" | "https", _)) => Ok(None),
            Some(("file", path)) => Ok(Some(Path::new(path))),
            Some((scheme, _)) => bail!("--registry must be a file or an http(s) address, and {scheme}:// is neither"),
            None => Ok(Some(Path::new(&self.registry))),
        }
    }

    pub fn source_flags(&self) -> Result<Vec<SourceFlag>> {
        let texts =
            self.config_source.iter().cloned().chain(self.directory.iter().map(|path| format!("main:dir:{path}")));
        texts.map(|text| text.parse().map_err(|fault: String| anyhow!(fault))).collect()
    }

    fn sources(&self, processes: &Processes, archive: Archive) -> Result<(Sources, Option<Repository>)> {
        let ssh_key = self.ssh_private_key_path.clone().filter(|path| !path.as_os_str().is_empty());
        let options = GitOptions { workdir: self.workdir(), ssh_key, processes: processes.clone() };
        let mut sources = Sources(Vec::new());
        let mut repository = None;
        for SourceFlag { name, is_git, place } in self.source_flags()? {
            ensure!(sources.0.iter().all(|(other, _)| *other != name), "two config sources are named {name}");
            ensure!(is_git || Path::new(&place).is_dir(), "config source {name}: {place} is not a directory");
            let source: Arc<dyn ConfigSource> = match archive {
                _ if is_git => {
                    let git = Arc::new(Git::new(&place, options.clone()));
                    repository.get_or_insert((name.clone(), git.clone()));
                    git
                }
                Archive::None => Arc::new(Directory::new(place.into(), None)),
                Archive::Read(folder) => {
                    Arc::new(Directory::new(place.into(), Some(folder.join("revisions"))).reading_only())
                }
                Archive::Keep(folder) => Arc::new(Directory::new(place.into(), Some(folder.join("revisions")))),
            };
            sources.0.push((name, source));
        }
        Ok((sources, repository))
    }

    pub fn wire(&self, updates: Option<&Updates>, archive: Archive) -> Result<Wiring> {
        let cloud = aws(self.assumed_role.as_deref(), self.aws_max_retries, self.aws_max_retry_interval)?;
        let processes = Processes::new(self.concurrent_external_processes.into(), self.external_process_timeout);
        let (sources, repository) = self.sources(&processes, archive)?;
        let registry: Arc<dyn Registry> = match self.registry_file()? {
            _ if let Some(file) = git_file(&repository, &self.registry)? => Arc::new(GitRegistry::new(file)),
            Some(path) => Arc::new(FileRegistry::new(path.to_owned())),
            None => {
                Arc::new(RestRegistry::new(&self.registry, self.tokens(&self.registry_token_name), self.dump_request)?)
            }
        };
        if let Some(path) = &self.kubeconfig {
            std::fs::File::open(path).with_context(|| format!("cannot read the kubeconfig {}", path.display()))?;
        }
        let mut options =
            Options { manage_etcd: self.manage_etcd_stack, bucket: self.bucket.clone(), ..Options::default() };
        if let Some(updates) = updates {
            options.remove_volumes = updates.remove_volumes;
            options.decommission_timeout = Some(updates.decommission_timeout);
            options.roll = RollSettings { strategy: updates.update_strategy, ..RollSettings::default() };
            options.drain = updates.drain.settings();
            options.apply_only = updates.apply_only;
            options.own_node = updates.node_name.clone();
        }
        let connector = KubeConnector {
            kubeconfig: self.kubeconfig.clone().map(KubeconfigFile::new),
            tokens: self.tokens(&self.cluster_token_name),
            processes: processes.clone(),
        };
        let provisioner = Provisioner {
            sources,
            provider: Arc::new(Plugins {
                cloud,
                programs: self.plugin.iter().cloned().collect(),
                processes: processes.clone(),
            }),
            connector: Arc::new(connector),
            tools: Arc::new(Programs::new(&processes, &self.workdir())),
            options,
        };
        // An empty pattern matches everything, which nobody means by an empty --exclude. Neither is "^$" meant for a
        // cluster that has no account.
        let exclude = self.exclude.clone().filter(|pattern| !["", "^$"].contains(&pattern.as_str()));
        Ok(Wiring {
            registry,
            filter: Filter { include: self.include.clone(), exclude, providers: self.provider.clone() },
            processes,
            provisioner,
            repository,
        })
    }
}

impl Daemon {
    pub fn address_for_replicas(&self, port: u16) -> Option<String> {
        let of_pod = || Some(SocketAddr::new(std::env::var("POD_IP").ok()?.parse().ok()?, port).to_string());
        self.advertise_address.clone().or_else(of_pod)
    }

    /// The `address` goes into the Lease, after an `@`.
    pub async fn state(
        &self,
        folder: &Path,
        writes: bool,
        address: Option<String>,
    ) -> Result<(Arc<dyn StateStore>, Option<Lease>)> {
        let Some(lease) = &self.lease else {
            return Ok((
                Arc::new(if writes { StateFile::for_writing(folder)? } else { StateFile::for_reading(folder) }),
                None,
            ));
        };
        let session = match &self.lease_kubeconfig {
            Some(path) => Session::for_user(Some(path), None)?,
            None => Session::in_cluster().context("--lease needs --lease-kubeconfig outside a cluster")?,
        };
        let (namespace, name) = lease.split_once('/').unwrap_or((session.default_namespace(), lease));
        let is_name = |text: &str| {
            (1..=63).contains(&text.len())
                && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-.".contains(&byte))
        };
        ensure!(
            [namespace, name, &self.fleet].into_iter().all(is_name),
            "--lease and --fleet take names of up to 63 small letters, digits, dots and hyphens"
        );
        let address = address.map(|address| format!("@{address}")).unwrap_or_default();
        let identity =
            format!("{}_{:08x}{address}", std::env::var("HOSTNAME").unwrap_or("clm".to_owned()), fastrand::u32(..));
        Ok((
            Arc::new(ConfigMapStore::new(session.clone(), namespace, name, &self.fleet)),
            Some(Lease::new(session.clone(), namespace, name, identity)),
        ))
    }

    /// Reads the stored state.
    pub async fn parts(&self, wiring: &Wiring, store: Arc<dyn StateStore>, clock: Clock) -> Result<Parts> {
        let config = Config {
            interval: self.interval,
            workers: self.concurrent_updates.into(),
            filter: wiring.filter.clone(),
            dry_run: false,
            init_state: self.init_state,
            first_retry: self.retry_interval,
            longest_retry: self.max_retry_interval,
            stuck_after: self.stuck_after,
            drift_interval: Some(self.drift_interval).filter(|interval| !interval.is_zero()),
        };
        Ok(Parts {
            config,
            clock,
            records: Records::new(wiring.registry.clone(), Arc::new(StateCell::open(store).await?)),
            provisioner: wiring.provisioner.clone(),
            observer: Arc::new(()),
            policy: wiring.policy(self.rollout_policy.as_deref())?,
            gates: Arc::new(Checker::new(wiring.processes.clone())),
            notifier: self.notify_url_file.clone().map(|path| Arc::new(Webhook(path)) as _),
            fence: Fence::default(),
        })
    }
}
