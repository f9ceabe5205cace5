//! Starts a lab for a person to try the real controller against.

use anyhow::Result;
use clap::Parser;
use clm_lab::real::{self, RealNodes, services};
use clm_lab::{ControlPlane, Lab, NodeRunner, aws, lock, workloads};
use tokio::signal::unix::{SignalKind, signal};

const CLUSTERS: [&str; 2] = ["test-1", "prod-1"];

/// Starts a lab, and runs until Ctrl-C
#[derive(Parser)]
struct Cli {
    /// Run real kubelets and containers, and count failed requests. It needs root
    #[arg(long)]
    real_nodes: bool,
    /// Start with an EKS cluster that others have made, for `clm import`
    #[arg(long, conflicts_with = "real_nodes")]
    existing_eks: bool,
}

#[tokio::main]
async fn main() -> Result<()> {
    let cli = Cli::parse();
    if cli.real_nodes {
        real::enter_enclosure()?;
    }
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    println!("Starting the control planes and an AWS endpoint.");
    let serve = async {
        match cli {
            Cli { real_nodes: true, .. } => with_real_nodes().await,
            Cli { existing_eks: true, .. } => with_existing_eks().await,
            _ => with_faked_nodes().await,
        }
    };
    tokio::select! { result = serve => result, _ = interrupt.recv() => Ok(()), _ = terminate.recv() => Ok(()) }
}

async fn with_faked_nodes() -> Result<()> {
    let mut lab = Lab::start(&CLUSTERS, &[("master", 1, 1), ("workers", 3, 6)]).await?;
    lab.repository.commit(&[]).await?;
    for site in &lab.sites {
        let objects = [workloads::app("Deployment", "web", 6, 1.0), workloads::budget("web", "web", 1)];
        site.cluster.plane.apply(&objects).await?;
    }
    explain(&lab, "")?;
    println!("Watch http://127.0.0.1:9090/ or `kubectl --context test-1 get nodes,pods`. Ctrl-C ends the lab.");
    report_violations(&lab).await
}

async fn with_existing_eks() -> Result<()> {
    let lab = Lab::start(&["shop-dev"], &[]).await?;
    let site = &lab.sites[0];
    clm_lab::existing_eks::build_as_terraform_would(&mut lock(&site.account));
    lab.offer_eks(0);
    lock(&lab.aws.control).policies = Some(vec!["controller", "existing-eks"]);
    site.cluster
        .plane
        .apply(&[workloads::app("Deployment", "web", 6, 1.0), workloads::budget("web", "web", 1)])
        .await?;
    write_environment(&lab)?;
    println!("\nThe lab is up. In another terminal:\n\n  cd {} && . ./env", lab.folder.path().display());
    println!("\nThen follow docs/eks.md, with the account 111111111111, the region eu-central-1 and the role clm.");
    println!("The lab's API server cannot check an EKS token, so also give --kubeconfig with the file `kubeconfig`,");
    println!("and the cluster the item `kubeconfig_context: shop-dev`.");
    println!("Its add-on old-agent blocks 1.34 until you waive that. Ctrl-C ends the lab.");
    report_violations(&lab).await
}

async fn with_real_nodes() -> Result<()> {
    let mut lab = Lab::<RealNodes>::with_pools(&CLUSTERS, &[("workers", 2, 3)]).await?;
    lab.repository.commit(&[("health_timeout", "1m")]).await?;
    for site in &lab.sites {
        site.cluster.add_ingress()?;
        site.cluster.plane.apply(&services::web("web", 2)).await?;
    }
    // The enclosure's processes have other ids outside it, so its network namespace is what finds one.
    let namespace = std::os::unix::fs::MetadataExt::ino(&std::fs::metadata("/proc/self/ns/net")?);
    explain(&lab, &format!("  nsenter --net --target $(lsns --noheadings --output PID {namespace} | head -n 1)\n"))?;
    println!("One with any of these in its name turns Ready and is broken: {}.", real::FAULTS.join(", "));
    println!("Watch `clm status --watch` or `kubectl --context test-1 get nodes,pods`. Ctrl-C ends the lab.");
    let clients = futures::future::try_join_all(lab.sites.iter().map(async |site| -> Result<()> {
        let traffic = loop {
            // Nothing answers until a person has started the controller.
            if let Ok(traffic) = site.cluster.send_requests("web").await {
                break traffic;
            }
        };
        println!("{}: web answers, and gets ten requests a second. Failures show here.", site.name);
        loop {
            let tally = traffic.take().await;
            if tally.failed > 0 {
                println!("{}: {tally}", site.name);
            }
        }
    }));
    tokio::try_join!(clients, report_violations(&lab)).map(drop)
}

fn write_environment(lab: &Lab<impl NodeRunner>) -> Result<()> {
    let exports: String =
        aws::environment(&lab.aws.url).iter().map(|(key, value)| format!("export {key}={value}\n")).collect();
    let planes: Vec<_> = lab.sites.iter().map(|site| (site.name.as_str(), &site.cluster.plane)).collect();
    std::fs::write(lab.path("admin"), ControlPlane::joint_kubeconfig_of("lab", &planes))?;
    let programs = clm_lab::programs::path("")?;
    std::fs::write(
        lab.path("env"),
        format!("{exports}export KUBECONFIG='{}' PATH=\"{}:$PATH\"\n", lab.path("admin").display(), programs.display()),
    )?;
    Ok(())
}

/// `first` is a command that a person needs before the others.
fn explain(lab: &Lab<impl NodeRunner>, first: &str) -> Result<()> {
    write_environment(lab)?;
    let (folder, clm) = (lab.folder.path().display(), std::env::current_exe()?.with_file_name("clm"));
    println!("\nThe lab is up. In another terminal, after `cargo build`:\n\n{first}  cd {folder} && . ./env");
    println!("  {} controller {} --interval 2s", clm.display(), Lab::FLAGS);
    println!("\nThen change node_image in channel/cluster/config-defaults.yaml, and commit.");
    println!("An image with `broken` in its name never joins.");
    Ok(())
}

async fn report_violations(lab: &Lab<impl NodeRunner>) -> Result<()> {
    loop {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        for site in &lab.sites {
            lock(&site.violations).drain(..).for_each(|fault| println!("{}: broken promise: {fault}", site.name));
        }
    }
}
