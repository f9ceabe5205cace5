//! The controller rolls Auto Scaling groups of real nodes, from commits.

use anyhow::Result;
use clm_lab::programs::run;
use clm_lab::real::{self, FAULTS, RealNodes};
use clm_lab::{Controller, Lab, eventually, lock};
use serde_json::{Value, json};

use crate::CLM;
use crate::support::{ALL, REPLICATED, Services, await_no_marks, images, pool_nodes};

/// What the update's error must say of the pod that could not run.
fn symptoms(fault: &str) -> &'static [&'static str] {
    match fault {
        "no-cni" => &["default/logs-", "ContainerCreating"],
        "no-images" => &["ErrImageNeverPull"],
        "firewall" => &["runs, and is not Ready"],
        _ => &["default/logs-"],
    }
}

fn has_failed_at(cluster: &Value, commit: &str) -> bool {
    let last = cluster["history"].as_array().and_then(|history| history.last());
    last.is_some_and(|last| last["revision"] == commit) && cluster["update"].is_null()
}

#[test]
fn broken_images_cost_no_node_and_a_good_one_rolls_test_and_then_production_with_no_failed_request() -> Result<()> {
    real::test(async || {
        let mut lab = Lab::<RealNodes>::with_pools(&["test", "prod"], &[("workers", 2, 2)]).await?;
        lab.repository.commit(&[]).await?;
        run(&mut lab.clm(CLM, "provision"), "").await?;
        lab.records.iter_mut().for_each(|record| record["lifecycle_status"] = json!("ready"));
        // The test cluster has the default settings.
        lab.records[1]["config_items"]["drain_surge"] = json!("true");
        lab.save_registry()?;
        let mut command = lab.clm(CLM, "controller --interval 1s");
        let controller = Controller::start(&mut command).await?;
        let Lab { sites, repository, .. } = &mut lab;
        let [test, prod] = &sites[..] else { unreachable!() };
        let (in_test, in_prod) = tokio::try_join!(Services::start(&test.cluster), Services::start(&prod.cluster))?;
        let first = repository.git("rev-parse HEAD").await?;
        controller.until_at("prod", &first).await?;
        let old_nodes = pool_nodes(&test.cluster).await?;

        for fault in FAULTS {
            let commit =
                repository.commit(&[("node_image", &format!("ami-{fault}")), ("health_timeout", "20s")]).await?;
            let cluster = controller.until("test", |cluster| has_failed_at(cluster, &commit)).await?;
            assert_eq!(cluster["state"], "failed", "{fault}: {}", controller.log());
            let problem = cluster["status"]["problems"].as_array().unwrap().last().unwrap()["title"].to_string();
            eprintln!("{fault}: {problem}");
            assert!(symptoms(fault).iter().all(|words| problem.contains(words)), "{fault}: {problem}");
            eventually("the bad node to go", async || Ok(pool_nodes(&test.cluster).await? == old_nodes)).await?;
            await_no_marks(&test.cluster).await?;
            in_test.check(fault, &ALL).await?;
            assert_eq!([images(test), images(prod)].concat(), ["ami-v1"; 4], "{fault}");
        }

        let commit = repository.commit(&[("node_image", "ami-v2"), ("health_timeout", "5m")]).await?;
        eventually("production to begin", async || Ok(images(prod).contains(&"ami-v2".to_owned()))).await?;
        assert_eq!(images(test), ["ami-v2"; 2]);
        controller.until_at("prod", &commit).await?;
        assert_eq!(images(prod), ["ami-v2"; 2]);
        tokio::try_join!(in_test.check("default settings", &REPLICATED), in_prod.check("drain_surge", &ALL))?;
        for site in [test, prod] {
            await_no_marks(&site.cluster).await?;
            assert_eq!(*lock(&site.violations), [""; 0]);
        }
        Ok(())
    })
}
