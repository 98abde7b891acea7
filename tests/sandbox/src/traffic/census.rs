//! Follows every change of the pods, so that no dip in a workload's Ready pods goes unseen.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result};
use futures::StreamExt;
use jiff::Timestamp;
use kube::api::WatchEvent;
use serde_json::Value;

use super::Workload;
use crate::{
    kubernetes::{Api, items},
    sync::{Task, lock},
    workloads::{PODS, is_ready, is_stopping, name_of},
};

struct Pod {
    app: String,
    node: String,
    /// Ready, and not told to stop.
    serves: bool,
}

#[derive(Default)]
struct State {
    /// By UID.
    pods: BTreeMap<String, Pod>,
    first_pods: BTreeSet<String>,
    /// By app.
    fewest: BTreeMap<String, usize>,
    crashed: BTreeSet<String>,
    changes: Vec<String>,
}

impl State {
    fn see(&mut self, pod: &Value, exists: bool) {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let (uid, app) = (text(&pod["metadata"]["uid"]), text(&pod["metadata"]["labels"]["app"]));
        let (node, serves) = (text(&pod["spec"]["nodeName"]), is_ready(pod) && !is_stopping(pod));
        if self.pods.get(&uid).is_some_and(|before| before.serves != serves) {
            let (now, change) =
                (Timestamp::now().strftime("%T"), if serves { "serves" } else { "stops serving" });
            self.changes.push(format!("{now} pod {} {change} on {node}", name_of(pod)));
        }
        match exists {
            true => self.pods.insert(uid, Pod { app: app.clone(), node, serves }),
            false => self.pods.remove(&uid),
        };
        if pod["status"]["containerStatuses"][0]["restartCount"].as_u64() > Some(0) {
            self.crashed.insert(app.clone());
        }
        let serving = self.serving(&app).count();
        self.fewest.entry(app).and_modify(|fewest| *fewest = serving.min(*fewest));
    }

    fn serving(&self, app: &str) -> impl Iterator<Item = (&String, &Pod)> {
        self.pods.iter().filter(move |(_, pod)| pod.app == app && pod.serves)
    }
}

pub struct Census {
    state: Arc<Mutex<State>>,
    _watch: Task,
}

impl Census {
    pub async fn start(api: Api) -> Result<Self> {
        let list = api.get(PODS).await?;
        let mut version = list["metadata"]["resourceVersion"].as_str().context("no version")?.to_owned();
        let mut state = State::default();
        items(list).iter().for_each(|pod| state.see(pod, true));
        state.first_pods = state.pods.keys().cloned().collect();
        state.fewest =
            state.pods.values().map(|pod| (pod.app.clone(), state.serving(&pod.app).count())).collect();

        let state = Arc::new(Mutex::new(state));
        let shared = state.clone();
        let watch = Task::spawn(async move {
            loop {
                // A watch that breaks goes on from where it was.
                let _ = follow(&api, &mut version, &shared).await;
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
        });
        Ok(Self { state, _watch: watch })
    }

    pub fn fewest_ready(&self, workload: Workload) -> usize {
        lock(&self.state).fewest.get(&workload.name()).copied().unwrap_or_default()
    }

    /// The fewest pods of each application that have served at one time.
    pub fn fewest_by_app(&self) -> BTreeMap<String, usize> {
        lock(&self.state).fewest.clone()
    }

    /// How many pods that were on this node at the start still serve.
    pub fn stayed_on(&self, workload: Workload, node: &str) -> usize {
        let state = lock(&self.state);
        state
            .serving(&workload.name())
            .filter(|(uid, pod)| pod.node == node && state.first_pods.contains(*uid))
            .count()
    }

    /// When each pod began or ceased to serve.
    pub fn changes(&self) -> Vec<String> {
        lock(&self.state).changes.clone()
    }

    pub fn has_crashed(&self, workload: Workload) -> bool {
        lock(&self.state).crashed.contains(&workload.name())
    }

    pub fn serving_on(&self, workload: Workload, node: &str) -> usize {
        lock(&self.state).serving(&workload.name()).filter(|(_, pod)| pod.node == node).count()
    }

    /// All of its replicas serve, on other nodes than this.
    pub fn has_left(&self, workload: Workload, node: &str) -> bool {
        lock(&self.state).serving(&workload.name()).filter(|(_, pod)| pod.node != node).count()
            >= workload.replicas()
    }
}

async fn follow(api: &Api, version: &mut String, state: &Mutex<State>) -> Result<()> {
    let mut changes = pin!(api.watch::<Value>(PODS, version).await?);
    while let Some(change) = changes.next().await {
        if let WatchEvent::Added(pod) | WatchEvent::Modified(pod) | WatchEvent::Deleted(pod) = &change {
            lock(state).see(pod, !matches!(change, WatchEvent::Deleted(_)));
            *version = pod["metadata"]["resourceVersion"].as_str().context("no version")?.into();
        }
    }
    Ok(())
}
