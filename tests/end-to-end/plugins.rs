//! The provider `external`.

use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use clm_lab::programs::{attempt, fail, run};
use clm_lab::{Lab, Rack, lock, workloads};
use serde_json::{Value, json};

use crate::CLM;
use crate::channels::{documents, init};

#[tokio::test]
async fn a_bare_metal_pool_is_installed_and_rolled_in_place_over_ipmi() -> Result<()> {
    let mut lab = Lab::start(&["example"], &[]).await?;
    let rack =
        Rack::start(&lab.path("rack"), "example", &["node-1", "node-2", "node-3"], &lab.sites[0].cluster.kubelets)?;
    init(lab.folder.path(), "bare-metal").await?;
    lab.repository.adopt(&lab.path("bare-metal"))?;
    lab.records = documents(&lab.path("bare-metal/clusters.yaml"))[0]["clusters"].as_array().unwrap().clone();
    let items = &mut lab.records[0]["config_items"];
    items["ipmi_machines"] =
        rack.machines.iter().map(|(name, address)| format!("{name} default {address}\n")).collect::<String>().into();
    items["ipmi_cipher_suite"] = json!("3");
    lab.save_registry()?;
    let clm = |lab: &Lab, arguments: &str| {
        let mut command = lab.clm(CLM, arguments);
        rack.equip(&mut command);
        command
    };
    let events = || std::mem::take(&mut *lock(&rack.events));

    lab.repository.commit(&[]).await?;
    assert!(run(&mut clm(&lab, "doctor"), "").await?.contains("ipmi lists 3 machines"));
    run(&mut clm(&lab, "provision"), "").await?;
    assert_eq!(events().iter().filter(|event| event.ends_with(" on")).count(), 3);
    let cluster = &lab.sites[0].cluster;
    cluster.plane.apply(&[workloads::app("Deployment", "web", 6, 0.2), workloads::budget("web", "web", 1)]).await?;
    cluster.watchdog.await_ready("web", 6).await?;

    lab.records[0]["lifecycle_status"] = json!("ready");
    lab.save_registry()?;
    lab.repository.commit(&[("flatcar_version", "4459.2.2")]).await?;
    let right = lab.records[0]["config_items"]["ipmi_machines"].take();
    let swapped = right.as_str().unwrap().replace("node-1", "@").replace("node-2", "node-1").replace('@', "node-2");
    lab.records[0]["config_items"]["ipmi_machines"] = json!(swapped);
    lab.save_registry()?;
    assert!(fail(&mut clm(&lab, "provision")).await?.contains("machine node-1 leads to the hardware of node node-2"));
    assert_eq!(events(), [""; 0]);
    lab.records[0]["config_items"]["ipmi_machines"] = right;
    lab.save_registry()?;
    assert!(attempt(&mut clm(&lab, "plan"), "").await?.stdout.contains("pool default rolls 3 of 3 nodes"));
    let roll = attempt(&mut clm(&lab, "provision --debug"), "").await?;
    assert!(roll.succeeded && lab.sites[0].cluster.watchdog.fewest_ready("web") == 6, "{}", roll.stderr);
    assert_eq!(events(), ["node-1 off", "node-1 on", "node-2 off", "node-2 on", "node-3 off", "node-3 on"]);
    run(&mut clm(&lab, "provision"), "").await?;
    assert_eq!(events(), [""; 0]);

    lab.records[0]["config_items"]["node_join_timeout"] = json!("6s");
    lab.save_registry()?;
    lab.repository.commit(&[("ssh_authorized_key", "broken")]).await?;
    // The machine that came back last has no pods yet, so it is the one to risk.
    assert!(fail(&mut clm(&lab, "provision")).await?.contains("machine node-3 has not joined"));
    assert_eq!(events(), ["node-3 off"]);
    lab.records[0]["config_items"]["node_join_timeout"] = json!("5m");
    lab.save_registry()?;
    lab.repository.commit(&[("ssh_authorized_key", "''")]).await?;
    run(&mut clm(&lab, "provision"), "").await?;
    let cluster = &lab.sites[0].cluster;
    assert_eq!(
        (events(), cluster.watchdog.fewest_ready("web")),
        (vec!["node-3 off".to_owned(), "node-3 on".to_owned()], 6)
    );
    assert!(cluster.marks().await?.iter().all(|key| key == "clm/node-version" || key.ends_with("/not-ready")));

    std::fs::write(lab.path("rack/credentials/default"), "wrong")?;
    assert!(fail(&mut clm(&lab, "provision")).await?.contains("no machine's controller answers"));
    std::fs::write(lab.path("rack/credentials/default"), Rack::PASSWORD)?;
    run(&mut clm(&lab, "decommission --cluster example --yes"), "").await?;
    assert!(run(&mut clm(&lab, "decommission --cluster example --dry-run"), "").await?.contains("nothing to delete"));
    assert!(
        rack.command_lines().contains("bootdev pxe options=efiboot") && !rack.command_lines().contains(Rack::PASSWORD)
    );
    Ok(())
}

#[tokio::test]
async fn a_plugin_that_misbehaves_fails_its_own_cluster_and_no_other() -> Result<()> {
    let machines = |list: &str| format!(r#"echo '{{"protocol": 1, "replacement": "in_place", "machines": [{list}]}}'"#);
    let twice = machines(&[r#"{"id": "a", "pool": "p", "running": true}"#; 2].join(","));
    let rows = [
        ("hangs", "exec sleep 600", "did not finish in 3s, and was killed"),
        ("crashes", "echo out of luck >&2; kill -9 $$", "ended with signal: 9 (SIGKILL): out of luck"),
        ("babbles", "echo hunter2", "what it printed is no answer of protocol 1"),
        ("echoes", "cat", "its answer lacks something: missing field `replacement`"),
        ("floods", "exec cat /dev/zero", "it wrote more than 16 MiB"),
        ("silent", "true", "it printed no answer"),
        ("newer", r#"echo '{"protocol": 2}'"#, "it speaks protocol 2"),
        ("refuses", r#"echo '{"protocol": 1, "error": "no quota"}'; exit 1"#, "plugin refuses: no quota"),
        ("repeats", &twice, "machine \"a\" is listed twice"),
        ("absent", "", "put clm-plugin-absent on the PATH"),
        ("../works", "", "may have only small letters"),
        ("works", &machines(""), "at "),
    ];
    let (mut lab, mut flags) =
        (Lab::start(&["lab"], &[]).await?, "provision --output json --external-process-timeout 3s".to_owned());
    for (name, script, _) in rows.iter().filter(|(_, script, _)| !script.is_empty()) {
        std::fs::write(lab.path(name), format!("#!/bin/sh\n{script}\n"))?;
        std::fs::set_permissions(lab.path(name), std::fs::Permissions::from_mode(0o755))?;
        flags += &format!(" --plugin {name}={name}");
    }
    let record = |name| {
        let items = json!({"plugin": name, "kubeconfig_context": "lab", "password": "hunter2"});
        json!({"id": name, "provider": "external", "channel": "main", "lifecycle_status": "ready", "config_items": items})
    };
    lab.records = rows.iter().map(|(name, ..)| record(name)).collect();
    lab.save_registry()?;
    lab.repository.commit(&[]).await?;
    let outcome = attempt(&mut lab.clm(CLM, &flags), "").await?;
    let results: Vec<Value> = serde_json::from_str(&outcome.stdout)?;
    for (name, _, words) in rows {
        let result = results.iter().find(|result| result["id"] == name).unwrap();
        assert!(
            result["detail"].as_str().unwrap().contains(words)
                && (result["outcome"] == "succeeded") == (name == "works"),
            "{result}"
        );
    }
    assert!(!outcome.stderr.contains("hunter2") && !outcome.stdout.contains("hunter2"));
    Ok(())
}
