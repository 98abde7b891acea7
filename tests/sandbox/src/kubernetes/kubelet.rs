//! Every node's kubelet, as far as the API server can tell: it makes bound pods Ready and finishes deletions.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Result;
use futures::StreamExt;
use jiff::Timestamp;
use kube::api::WatchEvent;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::Semaphore;

use super::Api;
use crate::sync::{Task, lock};

/// A pod annotation: how many milliseconds the pod takes to become Ready.
pub const READY_AFTER_MS: &str = "sandbox/ready-after-ms";
/// A pod annotation: how many milliseconds the pod takes to stop.
pub const STOP_AFTER_MS: &str = "sandbox/stop-after-ms";
/// A pod annotation: the pod runs and never becomes Ready.
pub const CRASH_LOOP: &str = "sandbox/crash-loop";
/// A pod annotation: on any node but those that it lists, the pod never becomes Ready.
pub const READY_ONLY_ON: &str = "sandbox/ready-only-on";
/// A pod annotation: once deleted, the pod does not stop until the annotation is removed.
pub const HOLD: &str = "sandbox/hold";

const RETRY: Duration = Duration::from_millis(250);
const PARALLEL_CALLS: usize = 32;

#[derive(Clone, Deserialize)]
struct Pod {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: String,
    namespace: String,
    uid: String,
    resource_version: String,
    deletion_timestamp: Option<Timestamp>,
    #[serde(default)]
    annotations: BTreeMap<String, String>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    node_name: Option<String>,
}

#[derive(Clone, Deserialize)]
struct Status {
    phase: String,
}

impl Pod {
    fn is_on(&self, node: &str) -> bool {
        self.spec.node_name.as_deref() == Some(node)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Step {
    Start,
    Stop,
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
    dead_nodes: HashSet<String>,
    removed_nodes: HashSet<String>,
    departures: Vec<Departure>,
    stopped: HashSet<String>,
    casualties: BTreeSet<String>,
}

pub struct Kubelet {
    api: Api,
    state: Mutex<State>,
    calls: Semaphore,
}

impl Kubelet {
    pub fn new(api: Api) -> Arc<Self> {
        let calls = Semaphore::new(PARALLEL_CALLS);
        Arc::new(Self { api, state: Mutex::default(), calls })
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

    /// Clears away a deleted node's pods, as the pod garbage collector would a minute later.
    pub(super) fn forget(self: &Arc<Self>, node: &str) {
        lock(&self.state).removed_nodes.insert(node.into());
        self.revisit(node);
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
            Some(Step::Stop)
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
            tokio::spawn(self.clone().take(step, pod));
        }
    }

    async fn take(self: Arc<Self>, step: Step, pod: Pod) {
        let Metadata { name, namespace, uid, annotations, .. } = &pod.metadata;
        let path = format!("/api/v1/namespaces/{namespace}/pods/{name}");
        let delay = annotations.get(if step == Step::Start { READY_AFTER_MS } else { STOP_AFTER_MS });
        if let Some(delay) = delay.and_then(|text| text.parse().ok()) {
            tokio::time::sleep(Duration::from_millis(delay)).await;
        }
        if step == Step::Stop {
            lock(&self.state).stopped.insert(uid.clone());
        }
        loop {
            let permit = self.calls.acquire().await;
            let result = match step {
                Step::Start => self.start(&path, &pod).await,
                Step::Stop => {
                    let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": uid}});
                    self.api.delete_with(&path, options).await
                }
            };
            drop(permit);
            if result.is_ok() || !lock(&self.state).pods.contains_key(uid) {
                return;
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    async fn start(&self, path: &str, pod: &Pod) -> Result<()> {
        let now = Timestamp::now();
        let annotations = &pod.metadata.annotations;
        let ready = !annotations.contains_key(CRASH_LOOP)
            && annotations
                .get(READY_ONLY_ON)
                .is_none_or(|nodes| nodes.split(',').any(|node| pod.is_on(node)));
        let state = match ready {
            true => json!({"running": {"startedAt": now}}),
            false => json!({"waiting": {"reason": "CrashLoopBackOff"}}),
        };
        let condition = |kind: &str, holds: bool| json!({"type": kind, "status": if holds { "True" } else { "False" }, "lastTransitionTime": now});
        let status = json!({
            "phase": "Running",
            "startTime": now,
            "conditions": [condition("PodScheduled", true), condition("Ready", ready)],
            "containerStatuses": [{
                "name": "main", "image": "app", "imageID": "", "ready": ready, "state": state,
                "restartCount": if ready { 0 } else { 7 },
            }],
        });
        let patch = json!({"metadata": {"uid": pod.metadata.uid}, "status": status});
        self.api.patch(&format!("{path}/status"), patch).await.map(drop)
    }
}
