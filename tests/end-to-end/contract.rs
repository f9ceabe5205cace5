//! The same questions to the simulated cluster and to the real one, so that the simulation stays honest.

use anyhow::Result;
use clm_core::drain::Answer;
use clm_core::marks::{self, Role};
use clm_core::workload::Pod;
use clm_engine::Clock;
use clm_engine::ports::{ClusterApi, Event, Kind, Pods};
use clm_lab::workloads::{app, budget};
use clm_lab::{Cluster, eventually};
use clm_sim::kube::{App, Rule};
use clm_sim::{State, World};
use futures::StreamExt;

/// Node `a` has two pods of `web`, of which one may be down, and one of `twice`, which is under two budgets.
async fn check(api: &dyn ClusterApi) -> Result<()> {
    eventually("the budgets", async || {
        Ok(api.budgets(None).await?.iter().any(|it| it.name == "web" && it.observed && it.healthy == 2))
    })
    .await?;
    eventually("the pods", async || Ok(api.pods(Pods::OnNode("a")).await?.iter().filter(|pod| pod.ready).count() == 3))
        .await?;
    let before = api.nodes("").await?.remove(0);
    let patch = marks::assign(&before, Role::Draining { repel: false }, Clock::System.now()).unwrap();
    assert!(api.patch_node(&patch).await?.is_some_and(|node| marks::is_draining(&node)));
    assert_eq!(api.patch_node(&patch).await.unwrap_err().kind, Kind::Conflict);
    assert_eq!(api.patch_node(&clm_core::node::NodePatch { name: "gone".into(), ..patch }).await?, None);

    let Some(Ok(Event::Reset(mut pods))) = api.watch_pods("a").next().await else {
        panic!("a watch begins with a list")
    };
    pods.sort_by_key(Pod::path);
    let [twice, first, second] = &pods[..] else { panic!("{pods:?}") };
    assert!(first.ready && first.is_owned_by("StatefulSet"));
    assert!(matches!(api.evict(twice).await?, Answer::Refused { message, .. } if message.contains("more than one")));
    assert_eq!(api.evict(first).await?, Answer::Accepted);
    assert!(
        matches!(api.evict(second).await?, Answer::Refused { message, .. } if message.contains("needs 1 healthy pods"))
    );
    assert_eq!(api.workload(second.workload().unwrap()).await?.map(|workload| workload.replicas), Some(2));

    // Its name comes back, on no node, and is another pod's.
    eventually("the new pod", async || {
        Ok(api.pods(Pods::OnNode("")).await?.iter().any(|pod| pod.name == first.name && pod.failing))
    })
    .await?;
    assert_eq!((api.evict(first).await?, api.delete_pod(first).await?), (Answer::Gone, Answer::Gone));
    assert_eq!(api.evict(&Pod { name: "absent".into(), uid: "0".into(), ..first.clone() }).await?, Answer::Gone);
    assert_eq!(api.pods(Pods::OnNode("")).await?.iter().filter(|pod| pod.deadline.is_none()).count(), 1);
    Ok(())
}

/// The Deployment `solo` has one pod.
async fn check_detaching(api: &dyn ClusterApi) -> Result<()> {
    let ready_pods = async || {
        let mut pods = api.pods(Pods::OnNode("b")).await?;
        pods.retain(|pod| pod.is_serving() && pod.labels["app"] == "solo");
        anyhow::Ok(pods)
    };
    eventually("the pod", async || Ok(ready_pods().await?.len() == 1)).await?;
    let pod = ready_pods().await?.remove(0);
    let workload = api.workload(pod.workload().unwrap()).await?.unwrap();
    assert_eq!((workload.replicas, workload.max_surge, workload.max_unavailable), (1, 1, 0));
    assert_eq!((api.surge_obstacle(&pod).await?, api.detach(&pod).await?), (None, Answer::Accepted));
    eventually("its replacement", async || Ok(ready_pods().await?.len() == 2)).await?;
    let [detached] = &api.pods(Pods::Detached).await?[..] else { panic!("one pod is detached") };
    assert_eq!((&detached.uid, detached.workload()), (&pod.uid, pod.workload()));

    assert_eq!(api.reattach(detached).await?, Answer::Accepted);
    eventually("one of the two to go", async || Ok(ready_pods().await?.len() == 1)).await?;
    assert_eq!(api.pods(Pods::Detached).await?, []);
    Ok(())
}

#[tokio::test]
async fn the_real_api_keeps_the_contract() -> Result<()> {
    let cluster = Cluster::start(&["a"]).await?;
    let budgets = [budget("web", "web", 1), budget("one", "twice", 1), budget("two", "twice", 1)];
    cluster
        .plane
        .apply(&[&[app("StatefulSet", "web", 2, 0.1), app("StatefulSet", "twice", 1, 0.1)][..], &budgets].concat())
        .await?;
    let session = clm_kube::Session::for_user(Some(&cluster.plane.kubeconfig("clm")), None)?;
    check(&session).await?;
    cluster.kubelets.join("b", "", "default").await?;
    cluster.plane.apply(&[app("Deployment", "solo", 1, 0.1)]).await?;
    check_detaching(&session).await
}

#[tokio::test(start_paused = true)]
async fn the_simulated_api_keeps_the_contract() -> Result<()> {
    let world = World::new(Clock::starting_at(jiff::Timestamp::UNIX_EPOCH), State::default());
    world.edit(|state| {
        state.kube.join("a", "", Default::default());
        state.kube.apps.extend(
            [("web", 2), ("twice", 1)]
                .map(|(name, replicas)| (name.to_owned(), App::new(name, "StatefulSet", replicas))),
        );
        state.kube.rules.extend(
            [("web", "web"), ("one", "twice"), ("two", "twice")]
                .map(|(name, app)| (name.to_owned(), Rule { app: app.to_owned(), max_unavailable: 1 })),
        );
    });
    check(&world).await?;
    world.edit(|state| {
        state.kube.join("b", "", Default::default());
        state.kube.apps.insert("solo".to_owned(), App::new("solo", "Deployment", 1));
    });
    check_detaching(&world).await
}
