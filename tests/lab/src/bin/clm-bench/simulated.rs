//! The engine on a simulated fleet: many updates at once, and many in a row.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clm_core::cluster::Cluster;
use clm_engine::controller::{Config, ControlChannel, Controller, Parts};
use clm_engine::ports::{self, Access, ClusterApi, Connector};
use clm_engine::status::Standing;
use clm_engine::update::{Options, Provisioner};
use clm_engine::{Clock, Fence, Processes, Records, StateCell};
use clm_lab::lock;
use clm_sim::kube::App;
use clm_sim::{Fleet, aws, kube, sample};
use clm_sources::StateFile;
use clm_web::{Metrics, Web};
use tokio::time::sleep;

#[global_allocator]
static HEAP: peak_alloc::PeakAlloc = peak_alloc::PeakAlloc;

const CROWD: usize = 500;
const PROCESS_LIMIT: usize = 10;

fn populate(fleet: &Fleet) {
    for world in fleet.worlds().values() {
        world.edit(|state| {
            state.kube.apps.insert("web".to_owned(), App::new("web", "ReplicaSet", 6));
            state.kube.protect("web", 1);
        });
    }
}

fn assert_clean(fleet: &Fleet) -> Result<()> {
    let faults = fleet
        .worlds()
        .into_values()
        .flat_map(|world| world.look(|state| [state.violations.clone(), state.leftovers()].concat()));
    faults.take(1).try_for_each(|fault| Err(anyhow::anyhow!(fault)))
}

/// Runs a real child for each connection, as a kubeconfig's credential program does. The children count each other.
struct Forking {
    fleet: Arc<Fleet>,
    processes: Processes,
    folder: PathBuf,
}

#[async_trait::async_trait]
impl Connector for Forking {
    async fn connect(&self, cluster: &Cluster, access: Option<Access>) -> ports::Result<Arc<dyn ClusterApi>> {
        let script = ": >$$.child; sleep 0.05; set -- *.child; echo $# >>counts; rm $$.child";
        self.processes
            .run(tokio::process::Command::new("sh").current_dir(&self.folder).args(["-c", script]), b"")
            .await?;
        self.fleet.connect(cluster, access).await
    }
}

/// In real time, so that real children can run. The memory is that of the whole process, the simulation included.
pub async fn crowd() -> Result<()> {
    let seconds = Duration::from_secs;
    let cloud =
        aws::Delays { stack: seconds(2), boot: seconds(10), health_check: seconds(1), deregistration: seconds(1) };
    let (folder, fleet) = (
        tempfile::tempdir()?,
        Fleet::new(Clock::System, (cloud, kube::Delays { start: seconds(1), stop: seconds(1), detach: seconds(1) })),
    );
    for number in 0..CROWD {
        fleet.add(sample::cluster(&format!("test-{number}"), vec![sample::pool("workers", 3, 3)]));
    }
    let connector = Forking {
        fleet: fleet.clone(),
        processes: Processes::new(PROCESS_LIMIT, seconds(60)),
        folder: folder.path().to_owned(),
    };
    let parts = Parts {
        config: Config { interval: seconds(1), workers: CROWD, ..Config::default() },
        clock: Clock::System,
        records: Records::new(
            fleet.clone(),
            Arc::new(StateCell::open(Arc::new(StateFile::for_writing(folder.path())?)).await?),
        ),
        provisioner: Provisioner { connector: Arc::new(connector), ..fleet.provisioner(Options::default()) },
        observer: Arc::new(Metrics::new()?),
        policy: None,
        gates: fleet.clone(),
        notifier: None,
        fence: Fence::default(),
    };
    let (control, first) = (ControlChannel::default(), fleet.repository.set(&[]));
    let status = control.handle().status;
    let _controller = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(
        Controller::new(parts, control).await?.run(Default::default()),
    ));
    let reach = async |commit: String| {
        let (mut most, start) = (0, Instant::now());
        loop {
            sleep(Duration::from_millis(200)).await;
            let clusters = &status.borrow().clone().clusters;
            most = most.max(clusters.iter().filter(|cluster| cluster.state == Standing::Updating).count());
            if clusters
                .iter()
                .filter(|it| it.state == Standing::UpToDate && it.status.current_version.starts_with(&commit))
                .count()
                == CROWD
            {
                return Ok((most, start.elapsed()));
            }
            ensure!(start.elapsed() < seconds(900), "the fleet did not converge");
        }
    };
    reach(first).await?;
    populate(&fleet);
    let (most, took) = reach(fleet.repository.set(&[("node_image", "ami-v2"), ("release", "v2")])).await?;
    assert_clean(&fleet)?;
    let counts: Vec<usize> =
        std::fs::read_to_string(folder.path().join("counts"))?.lines().map(str::parse).collect::<Result<_, _>>()?;
    println!("{most} updates at once, each replacing 3 nodes, in {took:.0?}");
    println!("  {:.0} MiB", crate::peak_memory("self").unwrap_or(f64::NAN));
    println!(
        "  {} child processes, and {} at once at the most, with a limit of {PROCESS_LIMIT}",
        counts.len(),
        counts.iter().max().unwrap_or(&0)
    );
    Ok(())
}

/// A commit every 2.4 hours. Each fifth has a new image, and each fiftieth one that never boots.
async fn rollouts(days: usize) -> Result<String> {
    let (clock, metrics) = (Clock::starting_at("2027-03-01T00:00:00Z".parse()?), Arc::new(Metrics::new()?));
    let (fleet, mut head) = (Fleet::new(clock, Default::default()), String::new());
    for name in ["test-1", "test-2", "prod-1", "prod-2", "prod-3", "prod-4"] {
        fleet.add(sample::cluster(name, vec![sample::pool("workers", 3, 3)]));
    }
    fleet.repository.set(&[]);
    *lock(&fleet.policy) = Some(
        "stages: [{name: test, match: {environment: test}, soak: 30m}, {name: prod, match: {}, max_concurrent: 2}]"
            .to_owned(),
    );
    let mut daemon =
        fleet.start(Config { workers: 4, ..Config::default() }, Options::default(), metrics.clone()).await?;
    sleep(Duration::from_secs(3 * 3600)).await;
    populate(&fleet);
    for number in 0..days * 10 {
        let image = format!("ami-{}{}", if number % 50 == 25 { "broken-" } else { "" }, number / 5);
        head = fleet.repository.set(&[("node_image", &image), ("release", &format!("r{number}"))]);
        sleep(Duration::from_secs(144 * 60)).await;
    }
    ensure!(daemon.is_at(&head), "the fleet is not at the last commit");
    assert_clean(&fleet)?;
    let web = Web { controller: daemon.handle.clone(), metrics, processes: None, clock, access: Default::default() };
    let series = web.exposition()?.lines().filter(|line| !line.starts_with('#')).count();
    let documents: usize = lock(&fleet.documents).values().flat_map(|all| all.values()).map(Vec::len).sum();
    let stored = documents + lock(&fleet.stored).values().map(Vec::len).sum::<usize>();
    // The simulation's own records grow. What ending the controller sets free is the controller's.
    let in_use = || (HEAP.current_usage(), tokio::runtime::Handle::current().metrics().num_alive_tasks());
    let before = in_use();
    daemon.stop().await;
    drop((daemon, web));
    let (heap, tasks) = (before.0 - in_use().0, before.1 - in_use().1);
    Ok(format!("{} KiB of heap, {tasks} tasks, {series} series, {stored} bytes of state", heap >> 10))
}

pub fn month() -> Result<()> {
    println!("the controller of 6 clusters, after a commit every 2.4 hours");
    for days in [10, 20, 30, 60] {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build()?;
        println!("  for {days} days: {}", runtime.block_on(rollouts(days))?);
    }
    Ok(())
}
