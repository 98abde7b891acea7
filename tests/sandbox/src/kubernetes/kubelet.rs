//! Every node's kubelet, as far as the API server can tell: it runs bound pods and finishes deletions.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    ops::Range,
    pin::pin,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::StreamExt;
use jiff::Timestamp;
use kube::api::WatchEvent;
use serde_json::json;
use tokio::sync::Semaphore;

use super::{
    Api,
    containers::{Change, Container, HOLD, Pod},
};
use crate::sync::{Task, lock};

const RETRY: Duration = Duration::from_millis(250);
const PARALLEL_CALLS: usize = 32;

/// How long the kubelets and the node controllers take.
#[derive(Debug, Clone)]
pub struct Delays {
    /// In milliseconds, from a deleted pod's last status until its object goes. With `None`, it has no last status.
    pub removal: Option<Range<u64>>,
    /// Until a dead host's Node is `Unknown`.
    pub unknown: Duration,
    /// Until the pods of a deleted Node are cleared away.
    pub orphans: Duration,
}

impl Delays {
    /// As measured on real hosts.
    pub const REAL: Self =
        Self { removal: Some(100..1700), unknown: Duration::from_secs(46), orphans: Duration::from_secs(70) };
    /// A real kubelet, and controllers that do not make a test wait.
    pub const QUICK: Self = Self { removal: Self::REAL.removal, ..Self::NONE };
    /// For benchmarks, which time the drainer alone.
    pub const NONE: Self = Self { removal: None, unknown: Duration::ZERO, orphans: Duration::ZERO };
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Step {
    Start,
    Stop,
    /// Its Node is gone.
    Collect,
}

/// When a watch saw that a pod was gone.
#[derive(Debug, Clone)]
pub struct Departure {
    pub node: String,
    pub gone_at: Timestamp,
}

#[derive(Default)]
struct State {
    pods: HashMap<String, Pod>,
    begun: HashSet<(String, Step)>,
    /// Each node's AMI.
    images: HashMap<String, String>,
    dead_nodes: HashSet<String>,
    removed_nodes: HashSet<String>,
    departures: Vec<Departure>,
    stopped: HashSet<String>,
    casualties: BTreeSet<String>,
}

pub struct Kubelet {
    api: Api,
    state: Mutex<State>,
    delays: Mutex<Delays>,
    calls: Semaphore,
}

impl Kubelet {
    pub fn new(api: Api) -> Arc<Self> {
        let calls = Semaphore::new(PARALLEL_CALLS);
        Arc::new(Self { api, state: Mutex::default(), delays: Delays::QUICK.into(), calls })
    }

    pub fn delays(&self) -> Delays {
        lock(&self.delays).clone()
    }

    /// They are [`Delays::QUICK`] until this is called.
    pub fn set_delays(&self, delays: Delays) {
        *lock(&self.delays) = delays;
    }

    pub fn run(self: &Arc<Self>) -> Task {
        let kubelet = self.clone();
        Task::spawn(async move {
            loop {
                // An error is an API server that is down, and is over when it is back.
                let _ = kubelet.follow_pods().await;
                tokio::time::sleep(RETRY).await;
            }
        })
    }

    /// The pods that have left their nodes so far.
    pub fn departures(&self) -> Vec<Departure> {
        lock(&self.state).departures.clone()
    }

    /// The pods that had not stopped when their node went silent.
    pub fn casualties(&self) -> BTreeSet<String> {
        lock(&self.state).casualties.clone()
    }

    pub(super) fn set_image(&self, node: &str, image: &str) {
        lock(&self.state).images.insert(node.into(), image.into());
    }

    /// A dead kubelet neither starts pods nor confirms that they have stopped.
    pub(super) fn set_alive(self: &Arc<Self>, node: &str, alive: bool) {
        if alive {
            lock(&self.state).dead_nodes.remove(node);
            self.revisit(node);
        } else {
            let State { pods, dead_nodes, stopped, casualties, .. } = &mut *lock(&self.state);
            dead_nodes.insert(node.into());
            let running = pods.values().filter(|pod| pod.is_on(node) && !stopped.contains(&pod.metadata.uid));
            casualties.extend(running.map(|pod| format!("{} on {node}", pod.metadata.name)));
        }
    }

    /// Clears away a deleted node's pods, as the pod garbage collector would.
    pub(super) fn forget(self: &Arc<Self>, node: &str) {
        let (kubelet, node) = (self.clone(), node.to_owned());
        tokio::spawn(async move {
            pause(kubelet.delays().orphans).await;
            lock(&kubelet.state).removed_nodes.insert(node.clone());
            kubelet.revisit(&node);
        });
    }

    fn revisit(self: &Arc<Self>, node: &str) {
        let pods: Vec<_> = lock(&self.state).pods.values().filter(|pod| pod.is_on(node)).cloned().collect();
        pods.into_iter().for_each(|pod| self.see(pod));
    }

    async fn follow_pods(self: &Arc<Self>) -> Result<()> {
        let mut list = self.api.get("/api/v1/pods").await?;
        let pods: Vec<Pod> = serde_json::from_value(list["items"].take())?;
        let listed: HashSet<_> = pods.iter().map(|pod| &pod.metadata.uid).collect();
        let missed: Vec<_> =
            lock(&self.state).pods.keys().filter(|uid| !listed.contains(uid)).cloned().collect();
        missed.iter().for_each(|uid| self.see_gone(uid));
        pods.into_iter().for_each(|pod| self.see(pod));

        // The API server ends a watch that falls behind, which then goes on from where it was.
        let mut next = list["metadata"]["resourceVersion"].as_str().map(str::to_owned);
        while let Some(version) = next.take() {
            let mut changes = pin!(self.api.watch::<Pod>("/api/v1/pods", &version).await?);
            while let Some(change) = changes.next().await {
                let (WatchEvent::Added(pod) | WatchEvent::Modified(pod) | WatchEvent::Deleted(pod)) = &change
                else {
                    continue;
                };
                next = Some(pod.metadata.resource_version.clone());
                match change {
                    WatchEvent::Deleted(_) => self.see_gone(&pod.metadata.uid),
                    _ => self.see(pod.clone()),
                }
            }
        }
        Ok(())
    }

    fn see_gone(&self, uid: &str) {
        let mut state = lock(&self.state);
        let node = state.pods.remove(uid).and_then(|pod| pod.spec.node_name);
        state.departures.extend(node.map(|node| Departure { node, gone_at: Timestamp::now() }));
    }

    fn see(self: &Arc<Self>, pod: Pod) {
        let Some(node) = &pod.spec.node_name else { return };
        let mut state = lock(&self.state);
        state.pods.insert(pod.metadata.uid.clone(), pod.clone());
        let step = if state.removed_nodes.contains(node) {
            Some(Step::Collect)
        } else if state.dead_nodes.contains(node) {
            None
        } else if pod.metadata.deletion_timestamp.is_some() {
            (!pod.metadata.annotations.contains_key(HOLD)).then_some(Step::Stop)
        } else {
            (pod.status.phase == "Pending").then_some(Step::Start)
        };
        if let Some(step) = step
            && state.begun.insert((pod.metadata.uid.clone(), step))
        {
            let image = state.images.get(node).map_or("", String::as_str);
            tokio::spawn(self.clone().take(step, pod.on_image(image)));
        }
    }

    async fn take(self: Arc<Self>, step: Step, pod: Pod) {
        let uid = &pod.metadata.uid;
        match step {
            Step::Start => self.run_container(uid, pod.life()).await,
            Step::Stop => self.stop(uid).await,
            Step::Collect => self.remove(uid, false).await,
        };
    }

    async fn run_container(&self, uid: &str, life: impl Iterator<Item = Change>) -> Option<()> {
        for (after, container) in life {
            pause(after).await;
            self.report(uid, container).await?;
        }
        Some(())
    }

    async fn stop(&self, uid: &str) -> Option<()> {
        let start = Instant::now();
        // A second deletion can shorten the grace period.
        let ended = loop {
            let (after, ended) = lock(&self.state).pods.get(uid)?.ending();
            match after.checked_sub(start.elapsed()) {
                Some(left) => pause(left.min(RETRY)).await,
                None => break ended,
            }
        };
        lock(&self.state).stopped.insert(uid.into());
        if let Some(removal) = self.delays().removal {
            self.report(uid, ended).await;
            pause(Duration::from_millis(fastrand::u64(removal))).await;
        }
        self.remove(uid, true).await
    }

    /// `None` if the pod is gone or has ended, or is to start no more.
    async fn report(&self, uid: &str, container: Container) -> Option<()> {
        let write = async |pod: Pod| {
            let is_deleted = pod.metadata.deletion_timestamp.is_some();
            if pod.has_ended() || (is_deleted && !matches!(container, Container::Ended { .. })) {
                return Ok(None);
            }
            // The status is built on the one before, so that must be the latest.
            let metadata = json!({"uid": uid, "resourceVersion": pod.metadata.resource_version});
            let patch = json!({"metadata": metadata, "status": pod.status_with(container, Timestamp::now())});
            self.api.patch(&format!("{}/status", path(&pod)), patch).await.map(|_| Some(()))
        };
        self.persist(uid, true, write).await?
    }

    async fn remove(&self, uid: &str, by_kubelet: bool) -> Option<()> {
        let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": uid}});
        self.persist(uid, by_kubelet, |pod| {
            let options = options.clone();
            async move { self.api.delete_with(&path(&pod), options).await }
        })
        .await
    }

    /// Makes a call about a pod until it succeeds or the pod is gone. A kubelet makes none while it is dead.
    async fn persist<T, F: Future<Output = Result<T>>>(
        &self,
        uid: &str,
        by_kubelet: bool,
        call: impl Fn(Pod) -> F,
    ) -> Option<T> {
        loop {
            let permit = self.calls.acquire().await;
            let pod = lock(&self.state).pods.get(uid)?.clone();
            let is_silent = by_kubelet && lock(&self.state).dead_nodes.contains(pod.spec.node_name.as_ref()?);
            if !is_silent && let Ok(answer) = call(pod).await {
                return Some(answer);
            }
            drop(permit);
            tokio::time::sleep(RETRY).await;
        }
    }
}

fn path(pod: &Pod) -> String {
    format!("/api/v1/namespaces/{}/pods/{}", pod.metadata.namespace, pod.metadata.name)
}

/// Even a sleep of no time waits for the timer's next tick.
async fn pause(time: Duration) {
    if !time.is_zero() {
        tokio::time::sleep(time).await;
    }
}
