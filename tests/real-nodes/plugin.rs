//! A plugin replaces real nodes, by surge and in place.

use anyhow::Result;
use clm_core::roll::machines::Replacement;
use clm_lab::programs::{fail, run};
use clm_lab::real::{self, Plugin, RealNodes};
use clm_lab::{Lab, lock};
use serde_json::json;

use crate::CLM;
use crate::support::{ALL, Services, await_no_marks};

/// Rolls a pool of two to an image whose nodes run no web server, and then to a good one. Gives the machines that
/// the first update has powered off.
async fn roll_a_bad_image_and_its_fix(replacement: Replacement) -> Result<Vec<String>> {
    let mut lab = Lab::<RealNodes>::with_pools(&["test"], &[("workers", 2, 2)]).await?;
    let plugin = Plugin::start(&lab.path("plugin"), replacement, &lab.sites[0].cluster).await?;
    if replacement == Replacement::InPlace {
        plugin.mount("metal-1", "workers");
        plugin.mount("metal-2", "workers");
    }
    lab.records[0]["provider"] = json!("external");
    lab.records[0]["config_items"] = json!({"plugin": "lab", "drain_surge": "true"});
    lab.save_registry()?;
    let mut provision = lab.clm(CLM, "provision --plugin lab=plugin");
    lab.repository.commit(&[]).await?;
    run(&mut provision, "").await?;
    lab.records[0]["lifecycle_status"] = json!("ready");
    lab.save_registry()?;
    let services = Services::start(&lab.sites[0].cluster).await?;
    let take_events = || std::mem::take(&mut *lock(&plugin.events));
    take_events();

    lab.repository.commit(&[("node_image", "no-images"), ("health_timeout", "20s")]).await?;
    let complaint = fail(&mut provision).await?;
    assert!(complaint.contains("ErrImageNeverPull"), "{complaint}");
    services.check("no-images", &ALL).await?;
    let mut powered_off = take_events();
    powered_off.retain(|event| !event.ends_with(" on"));

    lab.repository.commit(&[("node_image", "v2"), ("health_timeout", "5m")]).await?;
    run(&mut provision, "").await?;
    services.check("the fix", &ALL).await?;
    await_no_marks(&lab.sites[0].cluster).await?;
    let events = take_events();
    assert_eq!(events.iter().map(|event| event.ends_with(" on")).filter(|on| *on).count(), 2, "{events:?}");
    assert!(events.len() == 4 && plugin.machines().len() == 2, "{events:?}");
    Ok(powered_off)
}

#[test]
fn by_surge_a_bad_image_costs_only_its_own_machine() -> Result<()> {
    real::test(async || {
        let powered_off = roll_a_bad_image_and_its_fix(Replacement::Surge).await?;
        assert_eq!(powered_off.len(), 1, "{powered_off:?}");
        Ok(())
    })
}

#[test]
fn in_place_a_bad_image_costs_one_machine() -> Result<()> {
    real::test(async || {
        // All the pods begin on the other machine.
        assert_eq!(roll_a_bad_image_and_its_fix(Replacement::InPlace).await?, ["metal-2 off"]);
        Ok(())
    })
}
