use futures::{FutureExt, StreamExt};
use offramp_core::{
    Amount, InstanceId, Timestamp,
    kubernetes::{Pod, PodPhase, Refusal},
    record::Retirement,
    seconds,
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
    wait(2).await;
    assert_eq!(cluster.pods_on("a").await.unwrap().items, []);
}

#[tokio::test(start_paused = true)]
async fn a_watch_misses_nothing_since_its_listing() {
    let (cluster, pods) = cluster_with(Workload::deployment("shop", "web", 1)).await;
    let since = cluster.pods_on("a").await.unwrap().version;
    cluster.evict(&pods[0]).await.unwrap();
    let mut changes = cluster.watch(Feed::Pods { node: "a".into(), since }).await.unwrap();
    assert!(matches!(changes.next().await, Some(Ok(Change::Pod(pod))) if pod.is_terminating()));
    wait(7).await;
    cluster.tick();
    assert!(matches!(changes.next().await, Some(Ok(Change::Pod(pod))) if pod.is_finished()));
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

/// The pod's state at each of these seconds from now.
async fn states_at(cluster: &Kube, pod: &Pod, times: &[u64]) -> Vec<Option<(bool, u32, PodPhase)>> {
    let (mut states, mut passed) = (Vec::new(), 0);
    for time in times {
        wait(time - std::mem::replace(&mut passed, *time)).await;
        states.push(cluster.read(|it| it.pod(&pod.name).map(|pod| (pod.ready, pod.restarts, pod.phase))));
    }
    states
}

#[tokio::test(start_paused = true)]
async fn a_pod_with_no_probe_is_ready_between_its_crashes() {
    let workload = Workload::deployment("shop", "web", 1).with(|web| {
        (web.template.has_no_probe, web.behaviour.crashes_after) = (true, Some(seconds(4)));
    });
    let (cluster, pods) = cluster_with(workload).await;
    let expected = [(true, 0), (true, 1), (false, 1), (true, 2), (false, 2)];
    let expected = expected.map(|(ready, restarts)| Some((ready, restarts, PodPhase::Running)));
    assert_eq!(states_at(&cluster, &pods[0], &[3, 7, 15, 21, 30]).await, expected);
}

#[tokio::test(start_paused = true)]
async fn a_pre_stop_hook_overruns_the_grace_period_and_a_finalizer_keeps_only_the_object() {
    let workload = Workload::deployment("shop", "web", 1).with(|web| {
        (web.template.pre_stop_sleep, web.behaviour.stops_in) = (Some(seconds(60)), seconds(65));
        web.template.finalizers = vec!["example.com/keep".into()];
    });
    let (cluster, pods) = cluster_with(workload).await;
    cluster.evict(&pods[0]).await.unwrap();
    let expected = [(true, 0, PodPhase::Running), (false, 0, PodPhase::Failed), (false, 0, PodPhase::Failed)];
    assert_eq!(states_at(&cluster, &pods[0], &[31, 33, 600]).await, expected.map(Some));
    assert!(cluster.read(|cluster| cluster.pod(&pods[0].name).unwrap().was_killed));
}
