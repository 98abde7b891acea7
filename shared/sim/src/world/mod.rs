//! The account, the cluster, the queues and the three functions together. It needs a paused tokio runtime with
//! one thread, such as [`block_on`] makes, and then does the same on every run. Nothing moves between calls of
//! the `run` methods.

mod bridge;
mod eks_updates;
mod functions;
mod run;

use std::{collections::BTreeMap, sync::Arc};

pub use functions::{Function, Process, Receipt};
use futures::{future::LocalBoxFuture, stream::FuturesUnordered};
use offramp_core::{
    InstanceId, SignedDuration, Timestamp,
    aws::ownership::{Scope, TagMatch},
    fleet::summary::FleetSummary,
    kubernetes::{KARPENTER_POOL, Node, NodeClass, NodeClassRef, NodePool, POOL_HASH, Pdb},
    record::{Retirement, notification::Notification},
};
use offramp_engine::{Clock, Cloud, Cluster};
use serde_json::Value;

use crate::{
    Account, Journal, Kube,
    account::{FIRST_IMAGE, ScalingGroup, ZONES},
    cluster::Workload,
};

/// The cluster's name, unless the scope says otherwise.
pub const CLUSTER: &str = "demo";
/// When a simulation starts: 2026-03-02T10:00:00Z, a Monday.
pub const START: Timestamp = Timestamp::constant(1_772_445_600, 0);

/// Runs a future on a virtual clock.
pub fn block_on<T>(future: impl Future<Output = T>) -> std::io::Result<T> {
    Ok(tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()?
        .block_on(future))
}

/// Gives each new process its two ports, and so can put something between the engine and the world.
pub type Wiring = Box<dyn FnMut(&Arc<Process>) -> (Arc<dyn Cluster>, Arc<dyn Cloud>)>;
/// Says after how long each copy of an emitted event reaches the queue. With none, it is lost.
pub type Courier = Box<dyn FnMut(&Value) -> Vec<SignedDuration>>;
/// Says how far each new process's clock is ahead of the true time.
pub type Skew = Box<dyn FnMut(&Process) -> SignedDuration>;

pub struct World {
    pub clock: Clock,
    pub journal: Journal,
    pub account: Arc<Account>,
    pub cluster: Arc<Kube>,
    /// The installation's scope. Processes that have started keep the scope and the wiring that they began with.
    pub scope: Scope,
    pub wiring: Wiring,
    pub courier: Courier,
    pub skew: Skew,
    /// Concurrent batches of each function that a queue feeds.
    pub concurrency: usize,
    pub batch_size: usize,
    /// When the next sweep runs; they follow each other by a minute. With `None` there are none.
    pub next_sweep: Option<Timestamp>,
    pub receipts: Vec<Receipt>,
    pub notifications: Vec<Notification>,
    /// The summary of the latest sweep that succeeded.
    pub summary: Option<FleetSummary>,
    pub billed: BTreeMap<Function, SignedDuration>,
    /// How many invocations ran into Lambda's time limit.
    pub timeouts: usize,
    bridge: bridge::Bridge,
    /// The revisions of the account and the cluster when the bridge last looked.
    bridged: (u64, u64),
    running: FuturesUnordered<LocalBoxFuture<'static, functions::Invocation>>,
    busy: Vec<Arc<Process>>,
    warm: Vec<functions::Environment>,
    started: usize,
}

impl Default for World {
    fn default() -> Self {
        Self::new(START, Journal::recording())
    }
}

impl World {
    pub fn new(start: Timestamp, journal: Journal) -> Self {
        let clock = Clock::starting_at(start);
        let account = Arc::new(Account::new(clock, journal.clone()));
        let cluster = Arc::new(Kube::new(clock, journal.clone()));
        let ports: (Arc<dyn Cluster>, Arc<dyn Cloud>) = (cluster.clone(), account.clone());
        Self {
            clock,
            journal,
            account,
            cluster,
            scope: Scope::of(CLUSTER),
            wiring: Box::new(move |_| ports.clone()),
            courier: Box::new(|_| vec![SignedDuration::ZERO]),
            skew: Box::new(|_| SignedDuration::ZERO),
            concurrency: 5,
            batch_size: 10,
            next_sweep: Some(start + SignedDuration::from_secs(30)),
            receipts: Vec::new(),
            notifications: Vec::new(),
            summary: None,
            billed: BTreeMap::new(),
            timeouts: 0,
            bridge: bridge::Bridge::default(),
            bridged: (0, 0),
            running: FuturesUnordered::new(),
            busy: Vec::new(),
            warm: Vec::new(),
            started: 0,
        }
    }

    pub fn now(&self) -> Timestamp {
        self.clock.now()
    }

    /// Lets the cluster catch up with the account: each booted instance that has the cluster's tag and no node
    /// gets one. Running does this by itself.
    pub fn sync(&mut self) {
        let revisions = |world: &Self| (world.account.revision(), world.cluster.revision());
        if revisions(self) != self.bridged {
            self.bridge.sync(&self.account, &self.cluster, &self.scope);
            self.bridged = revisions(self);
        }
    }

    /// Adds a group with its members and, if it is of this cluster, their nodes.
    pub fn add_group(&mut self, group: ScalingGroup) -> Vec<InstanceId> {
        let ids = self.account.edit(|account| account.add_group(group));
        self.sync();
        ids
    }

    /// Adds a NodePool with a node class of the same name, so that all of Karpenter's controllers run for it, and
    /// installs Offramp's role for NodeClaims.
    pub fn add_claimed_pool(&mut self, mut pool: NodePool, size: usize) -> Vec<InstanceId> {
        let class = NodeClass { hash: Some("1".into()), images: vec![FIRST_IMAGE.into()] };
        pool.uid = format!("uid-{}", pool.name);
        pool.hashes.insert(POOL_HASH.into(), "1".into());
        pool.template.spec.node_class_ref = NodeClassRef {
            group: "karpenter.k8s.aws".into(),
            kind: "EC2NodeClass".into(),
            name: pool.name.clone(),
        };
        let ids = self.add_pool_instances(&pool.name, size);
        self.cluster.edit(|cluster| {
            cluster.karpenter.is_role_installed = true;
            cluster.karpenter.classes.insert(pool.name.clone(), class);
            ids.iter().zip(ZONES.iter().cycle()).for_each(|(id, zone)| cluster.adopt(&pool, id, zone));
            cluster.node_pools.push(pool);
        });
        self.sync();
        ids
    }

    /// Adds a NodePool without NodeClaims. Karpenter only ends its deleted Nodes, and launches for drained pods.
    pub fn add_node_pool(&mut self, pool: NodePool, size: usize) -> Vec<InstanceId> {
        let ids = self.add_pool_instances(&pool.name, size);
        self.cluster.edit(|cluster| cluster.node_pools.push(pool));
        self.sync();
        ids
    }

    /// Adds a NodePool's instances, and lists its tag in the scope.
    fn add_pool_instances(&mut self, pool: &str, size: usize) -> Vec<InstanceId> {
        let tags = bridge::pool_tags(pool, &self.scope);
        self.scope.extra_tags.push(TagMatch { key: KARPENTER_POOL.into(), value: Some(pool.into()) });
        self.account.edit(|account| {
            let add = |zone: &&str| {
                let id = account.unused_id();
                account.add_instance(&id, zone, tags.clone());
                id
            };
            ZONES.iter().cycle().take(size).map(add).collect()
        })
    }

    /// Adds a workload that is running: its first pods on these instances, the others anywhere.
    pub fn add_workload(&mut self, workload: Workload, on: &[&InstanceId]) {
        self.sync();
        let nodes: Vec<_> = on.iter().filter_map(|id| self.node(id)).collect();
        let names: Vec<_> = nodes.iter().map(|node| node.name.as_str()).collect();
        self.cluster.edit(|cluster| cluster.add_workload(workload, &names));
    }

    /// Registers the instance under another name, as [`crate::cluster::KubeState::register_again`] does. Other Nodes'
    /// names begin with `ip-`, so `a-…` sorts before them and `z-…` after.
    pub fn register_again(&mut self, instance: &InstanceId, name: &str) {
        self.sync();
        self.cluster.edit(|cluster| cluster.register_again(instance, name));
    }

    pub fn add_pdb(&mut self, pdb: Pdb) {
        self.cluster.edit(|cluster| cluster.add_pdb(pdb));
    }

    /// Adds a target group in which the load balancer controller keeps every node that is not excluded.
    pub fn add_load_balancer(&mut self, name: &str, deregistration_delay: SignedDuration) -> String {
        let arn = self.account.edit(|account| account.add_target_group(name, deregistration_delay));
        self.balance_over_nodes(arn)
    }

    /// Adds a Classic Load Balancer of the nodes, as Kubernetes does without the AWS Load Balancer Controller.
    pub fn add_classic_load_balancer(&mut self, name: &str, connection_draining: SignedDuration) -> String {
        let id = self.account.edit(|account| account.add_classic_load_balancer(name, connection_draining));
        self.balance_over_nodes(id)
    }

    fn balance_over_nodes(&mut self, arn: String) -> String {
        self.sync();
        let ids: Vec<_> =
            self.cluster.read(|cluster| cluster.nodes().filter_map(|n| n.instance.clone()).collect());
        self.account.edit(|account| {
            let targets = account.target_groups.entry(arn.clone());
            targets.and_modify(|targets| ids.iter().for_each(|id| targets.add_healthy(id)));
        });
        self.bridge.balanced.push(arn.clone());
        arn
    }

    /// Puts a message on the events queue, and returns its id.
    pub fn send_event(&mut self, body: impl Into<String>) -> u64 {
        let now = self.now();
        self.account.edit_aside(|account| account.event_queue.send(body.into(), SignedDuration::ZERO, now))
    }

    pub fn node(&self, instance: &InstanceId) -> Option<Node> {
        self.cluster.read(|cluster| cluster.node_of(instance).cloned())
    }

    pub fn retirement(&self, instance: &InstanceId) -> Option<Retirement> {
        self.cluster.read(|cluster| cluster.retirement(instance).cloned())
    }

    /// Returns the processes that are in an invocation.
    pub fn busy(&self) -> &[Arc<Process>] {
        &self.busy
    }

    /// Whether no function runs, no message waits, no hook holds an instance and no retirement is under way.
    pub fn is_idle(&self) -> bool {
        self.busy.is_empty()
            && self.account.read(|account| {
                account.event_queue.messages.is_empty()
                    && account.wake_queue.messages.is_empty()
                    && account.sweep_queue.messages.is_empty()
                    && account.actions().next().is_none()
            })
            && self.cluster.read(|cluster| !cluster.retirements().any(|record| record.status.is_active()))
    }
}
