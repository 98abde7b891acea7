//! Keeps a Node for each of the cluster's booted instances, as the kubelet and the node controllers would.
//! With real hosts it switches those on and off, and each registers its own Node.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::{StreamExt, stream};
use offramp_core::{
    InstanceId, Timestamp,
    aws::{Instance, InstanceState, ownership::Scope},
    kubernetes::KARPENTER_POOL,
};
use offramp_sim::{
    Account,
    account::{AccountState, Machine},
};
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::{Api, Kubelet};
use crate::{
    hosts::Hosts,
    identity::CLUSTER,
    karpenter::CLAIM_TAG,
    real_size,
    sync::{Task, lock},
    workloads::is_ready,
};

/// A node label: the instance's Auto Scaling group.
pub const GROUP_LABEL: &str = "sandbox/group";

const NOT_READY: &str = "node.kubernetes.io/not-ready";
const UNREACHABLE: &str = "node.kubernetes.io/unreachable";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Presence {
    Ready { boot: u32 },
    Silent,
    Deleted,
}

#[derive(Default)]
struct State {
    written: BTreeMap<InstanceId, Presence>,
    /// The boot in which each of these kubelets died.
    crashed: BTreeMap<InstanceId, u32>,
    /// Since when each of these has been dead, while its Node still says Ready.
    unnoticed: BTreeMap<InstanceId, Instant>,
    has_real_sizes: bool,
}

pub struct Nodes {
    api: Api,
    account: Arc<Account>,
    kubelet: Arc<Kubelet>,
    pub hosts: Option<Hosts>,
    state: Mutex<State>,
    changed: Notify,
}

impl Nodes {
    pub(crate) fn new(
        api: Api,
        account: Arc<Account>,
        kubelet: Arc<Kubelet>,
        hosts: Option<Hosts>,
    ) -> Arc<Self> {
        Arc::new(Self { api, account, kubelet, hosts, state: Mutex::default(), changed: Notify::new() })
    }

    pub(crate) fn run(self: &Arc<Self>) -> Task {
        let nodes = self.clone();
        Task::spawn(async move {
            loop {
                nodes.changed.notified().await;
                let writes = nodes.differences().into_iter().map(|(instance, to)| nodes.write(instance, to));
                let results: Vec<_> = stream::iter(writes).buffer_unordered(16).collect().await;
                if results.iter().any(Result::is_err) || !lock(&nodes.state).unnoticed.is_empty() {
                    nodes.look_again();
                }
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        })
    }

    pub(crate) fn look_again(&self) {
        self.changed.notify_one();
    }

    pub(crate) fn use_real_sizes(&self) {
        lock(&self.state).has_real_sizes = true;
    }

    /// Its node turns `Ready=Unknown` until the instance reboots.
    pub fn kill_kubelet(&self, id: &InstanceId) {
        let boot = self.account.read(|account| account.machines.get(id).map_or(0, |machine| machine.boots));
        lock(&self.state).crashed.insert(id.clone(), boot);
        self.look_again();
    }

    /// Its kubelet registers under another name, and its first Node falls silent.
    pub async fn register_again(&self, id: &InstanceId, name: &str) -> Result<()> {
        self.kill_kubelet(id);
        let instance = self.account.read(|account| account.machines[id].instance.clone());
        let renamed = Instance { private_dns_name: Some(name.to_owned()), ..instance };
        self.kubelet.set_alive(name, true);
        self.api.create(node(&renamed, Presence::Ready { boot: 1 })).await.map(drop)
    }

    /// Every Node is as its instance says.
    pub async fn are_settled(&self) -> Result<bool> {
        let mut settled = self.differences().is_empty();
        for name in self.hosts.as_ref().map(Hosts::running).transpose()?.unwrap_or_default() {
            let node = self.api.find(&format!("/api/v1/nodes/{name}")).await?;
            settled &=
                node.is_some_and(|node| is_ready(&node) && !node["spec"].to_string().contains(NOT_READY));
        }
        Ok(settled)
    }

    fn differences(&self) -> Vec<(Instance, Presence)> {
        let (state, scope) = (lock(&self.state), Scope::of(CLUSTER));
        let difference = |machine: &Machine| {
            let Machine { instance, boots, .. } = machine;
            let written = state.written.get(&instance.id).copied();
            let runs = machine.booted && machine.joins && state.crashed.get(&instance.id) != Some(boots);
            let wanted = match (instance.state, runs) {
                (_, true) => Presence::Ready { boot: *boots },
                (InstanceState::Terminated, _) => written.map(|_| Presence::Deleted)?,
                _ => written.map(|_| Presence::Silent)?,
            };
            (written != Some(wanted) && scope.is_of_cluster(&instance.tags))
                .then(|| (instance.clone(), wanted))
        };
        self.account.read(|account| account.machines.values().filter_map(difference).collect())
    }

    async fn write(&self, instance: Instance, presence: Presence) -> Result<()> {
        let name = node_name(&instance);
        let path = format!("/api/v1/nodes/{name}");
        self.kubelet.set_image(name, instance.image.as_deref().unwrap_or_default());
        self.kubelet.set_alive(name, matches!(presence, Presence::Ready { .. }));
        if let Some(hosts) = &self.hosts {
            hosts.cut_power(name).await?;
        }
        if presence == Presence::Deleted {
            self.api.delete(&path).await?;
            self.kubelet.forget(name);
        } else if let Some(hosts) = &self.hosts {
            if presence != Presence::Silent {
                hosts.switch_on(&node(&instance, presence))?;
            }
        } else if presence == Presence::Silent && !self.is_noticed(&instance.id) {
            return Ok(());
        } else if let Some(mut node) = self.api.find(&path).await? {
            let mut taints = node["spec"]["taints"].as_array_mut().map(std::mem::take).unwrap_or_default();
            taints.retain(|taint| taint["key"] != UNREACHABLE);
            taints.extend(
                (presence == Presence::Silent).then(|| json!({"key": UNREACHABLE, "effect": "NoSchedule"})),
            );
            let version = &node["metadata"]["resourceVersion"];
            self.api
                .patch(&path, json!({"metadata": {"resourceVersion": version}, "spec": {"taints": taints}}))
                .await?;
            self.api.patch(&format!("{path}/status"), json!({"status": status(presence)})).await?;
        } else if presence != Presence::Silent {
            let mut node = with_kubelet_flags(node(&instance, presence), &self.user_data(&instance.id));
            if lock(&self.state).has_real_sizes {
                real_size::fill_node(&mut node, &instance);
            }
            self.api.create(node).await?;
        }
        let mut state = lock(&self.state);
        state.unnoticed.remove(&instance.id);
        state.written.insert(instance.id, presence);
        Ok(())
    }

    fn user_data(&self, id: &InstanceId) -> String {
        let read = |account: &AccountState| {
            account
                .data_of(account.machines.get(id)?.membership.as_ref()?.launch.as_ref()?)?
                .user_data
                .clone()
        };
        self.account.read(read).unwrap_or_default()
    }

    /// Its kubelet has been dead for as long as the node controller takes to see that.
    fn is_noticed(&self, id: &InstanceId) -> bool {
        let since = *lock(&self.state).unnoticed.entry(id.clone()).or_insert_with(Instant::now);
        since.elapsed() >= self.kubelet.delays().unknown
    }
}

pub fn node_name(instance: &Instance) -> &str {
    instance.private_dns_name.as_deref().unwrap_or(instance.id.as_str())
}

fn node(instance: &Instance, presence: Presence) -> Value {
    let name = node_name(instance);
    let mut node = json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {
            "kubernetes.io/hostname": name,
            "kubernetes.io/os": "linux",
            "node.kubernetes.io/instance-type": "m7i.large",
            "topology.kubernetes.io/zone": instance.zone,
            GROUP_LABEL: instance.group().unwrap_or("none"),
        }},
        "spec": {"providerID": format!("aws:///{}/{}", instance.zone, instance.id)},
        "status": status(presence),
    });
    // Karpenter's user data has it register so. Karpenter then copies the rest from the NodeClaim.
    if instance.tags.contains_key(CLAIM_TAG) {
        node["metadata"]["labels"][KARPENTER_POOL] = json!(instance.karpenter_pool());
        node["spec"]["taints"] = json!([{"key": "karpenter.sh/unregistered", "effect": "NoExecute"}]);
    }
    node
}

/// Applies the flags in the user data as a kubelet does: labels add up, and the last list of taints wins.
fn with_kubelet_flags(mut node: Value, user_data: &str) -> Value {
    let words = user_data.split(|c: char| c.is_whitespace() || c == '"');
    for (flag, list) in words.filter_map(|word| word.split_once('=')) {
        let pairs = list.split(',').filter_map(|pair| pair.split_once('='));
        match flag {
            "--node-labels" => pairs.for_each(|(key, value)| node["metadata"]["labels"][key] = value.into()),
            "--register-with-taints" => {
                let taints = pairs.filter_map(|(key, rest)| Some((key, rest.split_once(':')?)));
                let taint = |(key, (value, effect))| json!({"key": key, "value": value, "effect": effect});
                node["spec"]["taints"] = taints.map(taint).collect();
            }
            _ => {}
        }
    }
    node
}

fn status(presence: Presence) -> Value {
    let ready = |status, reason| {
        let now = Timestamp::now();
        json!([{"type": "Ready", "status": status, "reason": reason, "lastHeartbeatTime": now, "lastTransitionTime": now}])
    };
    let Presence::Ready { boot } = presence else {
        return json!({"conditions": ready("Unknown", "NodeStatusUnknown")});
    };
    let room = json!({"cpu": "64", "memory": "256Gi", "pods": "250"});
    json!({
        "conditions": ready("True", "KubeletReady"),
        "capacity": room,
        "allocatable": room,
        "nodeInfo": {"bootID": format!("boot-{boot}"), "kubeletVersion": "v1.34.3"},
    })
}
