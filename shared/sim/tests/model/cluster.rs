use futures::{FutureExt, StreamExt};
use offramp_core::{
    InstanceId, Timestamp,
    objects::{Pod, Refusal},
    policy::Amount,
    record::Retirement,
};
use offramp_engine::{ApiErrorKind, Change, Clock, Cluster, Eviction, Feed};
use offramp_sim::{
    Journal, Kube,
    cluster::{Workload, pdb, ready_node},
};

use crate::wait;

/// Nodes `a` and `b` in two zones, with all of the workload on `a`.
async fn cluster_with(workload: Workload) -> (Kube, Vec<Pod>) {
    let cluster = Kube::new(Clock::starting_at(Timestamp::UNIX_EPOCH), Journal::default());
    cluster.edit(|cluster| {
        for (number, name) in [(1, "a"), (2, "b")] {
            cluster.add_node(ready_node(name, &InstanceId::numbered(number), name, cluster.now()));
        }
        cluster.add_workload(workload, &["a", "a", "a"]);
        cluster.edit_node("a", |node| node.unschedulable = true);
    });
    let pods = cluster.pods_on("a").await.unwrap().items;
    (cluster, pods)
}

#[tokio::test(start_paused = true)]
async fn a_pdb_opens_again_once_the_replacement_is_ready() {
    let (cluster, pods) = cluster_with(Workload::deployment("shop", "web", 2)).await;
    cluster.edit(|cluster| cluster.add_pdb(pdb("shop", "web", None, Some(Amount::Count(1)))));
    assert_eq!(cluster.evict(&pods[0]).await, Ok(Eviction::Accepted));
    wait(9).await;
    assert_eq!(cluster.evict(&pods[0]).await, Ok(Eviction::Gone));
    assert_eq!(cluster.evict(&pods[1]).await, Ok(Eviction::Refused(Refusal::Pdb)));
    wait(1).await;
    assert_eq!(cluster.evict(&pods[1]).await, Ok(Eviction::Accepted));
    assert_eq!(cluster.pods_on("b").await.unwrap().items.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn unready_pods_are_held_unless_the_pdb_always_allows_them() {
    let (cluster, pods) =
        cluster_with(Workload::deployment("shop", "web", 2).with(|web| web.behaviour.crashing = true)).await;
    let mut budget = pdb("shop", "web", Some(Amount::Count(1)), None);
    cluster.edit(|cluster| cluster.add_pdb(budget.clone()));
    assert_eq!(cluster.evict(&pods[0]).await, Ok(Eviction::Refused(Refusal::Pdb)));
    budget.always_allows_unready = true;
    cluster.edit(|cluster| cluster.add_pdb(budget.clone()));
    assert_eq!(cluster.evict(&pods[0]).await, Ok(Eviction::Accepted));
    budget.name.name = "second".into();
    cluster.edit(|cluster| cluster.add_pdb(budget));
    assert_eq!(cluster.evict(&pods[1]).await, Ok(Eviction::Refused(Refusal::SeveralPdbs)));
}

#[tokio::test(start_paused = true)]
async fn a_stateful_pod_keeps_its_name_and_its_zone() {
    let (cluster, pods) = cluster_with(Workload::stateful_set("shop", "db", 1)).await;
    cluster.evict(&pods[0]).await.unwrap();
    wait(10).await;
    assert_eq!(cluster.attached_volumes("a").await.unwrap().len(), 1);
    wait(10).await;
    assert_eq!(cluster.attached_volumes("a").await.unwrap().len(), 0);
    let pending = cluster.pending_pods().await.unwrap();
    assert!(
        pending[0].name == pods[0].name
            && pending[0].uid != pods[0].uid
            && pending[0].unschedulable.is_some()
    );
    assert_eq!(cluster.evict(&pods[0]).await, Ok(Eviction::Gone));
}

#[tokio::test(start_paused = true)]
async fn a_dead_kubelet_confirms_no_end() {
    let (cluster, pods) = cluster_with(Workload::deployment("shop", "web", 1)).await;
    cluster.edit(|cluster| cluster.stop_kubelet("a"));
    cluster.evict(&pods[0]).await.unwrap();
    wait(600).await;
    assert!(cluster.node("a").await.unwrap().unwrap().silent_since().is_some());
    assert!(cluster.pods_on("a").await.unwrap().items[0].is_terminating());
    cluster.edit(|cluster| cluster.start_kubelet("a"));
    assert_eq!(cluster.pods_on("a").await.unwrap().items, []);
}

#[tokio::test(start_paused = true)]
async fn a_watch_misses_nothing_since_its_listing() {
    let (cluster, pods) = cluster_with(Workload::deployment("shop", "web", 1)).await;
    let since = cluster.pods_on("a").await.unwrap().version;
    cluster.evict(&pods[0]).await.unwrap();
    let mut changes = cluster.watch(Feed::Pods { node: "a".into(), since }).await.unwrap();
    assert!(matches!(changes.next().await, Some(Ok(Change::Pod(pod))) if pod.is_terminating()));
    wait(5).await;
    cluster.tick();
    assert_eq!(changes.next().await, Some(Ok(Change::PodGone { uid: pods[0].uid.clone() })));
    assert_eq!(changes.next().now_or_never(), None);
}

#[tokio::test(start_paused = true)]
async fn a_write_from_an_old_version_conflicts() {
    let (cluster, _) = cluster_with(Workload::deployment("shop", "web", 1)).await;
    let node = cluster.node("b").await.unwrap().unwrap();
    cluster.edit(|cluster| cluster.set_condition("b", "KernelDeadlock", "True"));
    assert_eq!(cluster.change_node(&node, &node).await.unwrap_err().kind, ApiErrorKind::Conflict);
    let record = Retirement::new(InstanceId::numbered(1));
    cluster.store_retirement(&record).await.unwrap();
    assert_eq!(cluster.store_retirement(&record).await.unwrap_err().kind, ApiErrorKind::Conflict);
}
