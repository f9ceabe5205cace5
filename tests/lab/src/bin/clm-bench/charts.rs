//! An unchanged pass over charts beside Helm's own, and how often a fleet renders one chart.

use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use clm_lab::{ControlPlane, Lab, programs};
use serde_json::{Value, json};

use crate::{Bench, measure, report, run};

const CHARTS: usize = 20;
const CLUSTERS: usize = 200;

fn record(id: &str) -> Value {
    json!({"id": id, "provider": "kubernetes", "channel": "main", "lifecycle_status": "ready"})
}

/// Each is what `helm create` writes: a Deployment, a Service and a ServiceAccount.
async fn add_charts(lab: &mut Lab, names: &[String]) -> Result<()> {
    lab.repository.files.clear();
    std::fs::create_dir_all(lab.path("channel/charts"))?;
    for name in names {
        run(programs::helm(lab.folder.path(), &format!("create channel/charts/{name}"))?).await?;
        lab.repository.write(&format!("cluster/addons/{name}.yaml"), format!("helm: {{chart: charts/{name}}}"));
    }
    lab.repository.commit(&[]).await.map(drop)
}

/// Gives how often `helm template` has run.
async fn provision_fleet(bench: &Bench, lab: &mut Lab) -> Result<usize> {
    let ids: Vec<String> = (0..CLUSTERS).map(|number| format!("cluster-{number}")).collect();
    lab.records = ids.iter().map(|id| record(id)).collect();
    lab.save_registry()?;
    let contexts: Vec<_> = ids.iter().map(|id| (id.as_str(), &lab.sites[0].cluster.plane)).collect();
    std::fs::write(lab.path("kubeconfig"), ControlPlane::joint_kubeconfig(&contexts))?;
    add_charts(lab, &["shared".to_owned()]).await?;

    let (wrapper, calls) = (lab.path("counting/helm"), lab.path("calls"));
    std::fs::create_dir(lab.path("counting"))?;
    let script = format!(
        "#!/bin/sh\necho \"$1\" >>'{}'\nexec '{}' \"$@\"\n",
        calls.display(),
        programs::path("helm")?.display()
    );
    std::fs::write(&wrapper, script)?;
    std::fs::set_permissions(&wrapper, std::fs::Permissions::from_mode(0o755))?;
    let mut clm = lab.clm(&bench.clm, "provision");
    clm.env("PATH", format!("{}:{}", lab.path("counting").display(), std::env::var("PATH")?));
    run(clm).await?;
    Ok(std::fs::read_to_string(calls)?.lines().filter(|call| *call == "template").count())
}

/// Each tool has a cluster of its own. `clm` waits for the charts' health, and Helm does not.
pub async fn compare(bench: &Bench) -> Result<()> {
    let mut lab = Lab::start(&["ours", "theirs"], &[]).await?;
    lab.records = vec![record("ours")];
    lab.save_registry()?;
    let names: Vec<String> = (0..CHARTS).map(|number| format!("chart-{number}")).collect();
    add_charts(&mut lab, &names).await?;
    for site in &lab.sites {
        site.cluster.kubelets.join("node", "", "default").await?;
    }

    let [ours, theirs] = [&lab.sites[0].cluster.plane, &lab.sites[1].cluster.plane];
    let with_helm = async || {
        for name in &names {
            let mut helm =
                programs::helm(lab.folder.path(), &format!("upgrade --install {name} channel/charts/{name}"))?;
            helm.env("KUBECONFIG", theirs.kubeconfig("peer")).env("KUBECACHEDIR", lab.path("kube-cache"));
            run(helm).await?;
        }
        Ok(())
    };
    run(lab.clm(&bench.clm, "provision")).await?;
    with_helm().await?;
    tokio::time::sleep(std::time::Duration::from_secs(5)).await;
    let mut pairs = Vec::new();
    for _ in 0..bench.runs {
        pairs.push([
            measure(ours, "clm", run(lab.clm(&bench.clm, "provision"))).await?,
            measure(theirs, "peer", with_helm()).await?,
        ]);
    }
    report(["clm", "helm"], &format!("{CHARTS} unchanged charts"), None, &pairs);
    let renderings = provision_fleet(bench, &mut lab).await?;
    println!("{CLUSTERS} clusters with the same values: `helm template` ran {renderings} times");
    Ok(())
}
