//! A Kubernetes cluster: the API server's rules, and the controllers and kubelets that a drain depends on. It
//! knows nothing of AWS.

mod api;
mod budgets;
mod cron;
mod disks;
mod karpenter;
mod kubelet;
mod nodes;
mod pdb_index;
mod pods;
mod residents;
mod scheduler;
mod store;
mod watch;
mod workloads;

use std::{collections::BTreeMap, fmt};

pub use api::CALL_LIMIT;
pub use budgets::pdb;
pub use disks::LostVolume;
pub use karpenter::{Claim, Karpenter};
pub(crate) use nodes::others_evict;
pub use nodes::{Host, Startup, ready_node};
use offramp_core::{
    InstanceId, SignedDuration, Timestamp,
    kubernetes::{Event, Lease, NodePool, ObjectName, Owner, Volume},
    policy::{Policy, pause::Pause},
    record::Retirement,
    roll::Roll,
    seconds,
};
use offramp_engine::Clock;
pub use pods::{Behaviour, Removal, Resident, Way};
pub use store::Damaged;
pub use workloads::Workload;

use crate::{
    Actor, Journal, Live,
    live::{Evolving, Timer},
};

/// The simulated cluster. It implements [`offramp_engine::Cluster`]; all else goes through `read` and `edit`.
pub type Kube = Live<KubeState>;

impl Kube {
    pub fn new(clock: Clock, journal: Journal) -> Self {
        Self::around(clock, KubeState { journal, detach_time: seconds(10), ..KubeState::default() })
    }
}

/// The cluster's state. Nodes, pods and stored resources have versions and watchers, so only methods change them.
#[derive(Debug, Default)]
pub struct KubeState {
    pub policy: Policy,
    pub node_pools: Vec<NodePool>,
    pub karpenter: Karpenter,
    /// The volumes, by claim.
    pub volumes: BTreeMap<ObjectName, Volume>,
    /// How long a volume stays attached after its pod has gone.
    pub detach_time: SignedDuration,
    /// The PastRetirements.
    pub archive: Vec<Retirement>,
    /// Every Kubernetes Event that was recorded.
    pub events: Vec<Event>,
    /// Every pod that was told to go or died with its node, in order.
    pub removals: Vec<Removal>,
    /// Every local volume whose machine was terminated, in order.
    pub lost_volumes: Vec<LostVolume>,
    /// Every stored object that someone other than Offramp changed or deleted, in order.
    pub damages: Vec<(Timestamp, Damaged)>,
    /// What holds back each node that joins from here on.
    pub startup: Startup,
    /// By claim, the machine that holds a local volume's data, and since when.
    disks: BTreeMap<ObjectName, (InstanceId, Timestamp)>,
    /// It was imported from a real cluster, so its pods have the requests and the finalizers that matter there.
    is_imported: bool,
    cron_jobs: Vec<cron::CronJob>,
    hosts: BTreeMap<String, Host>,
    residents: residents::Residents,
    workloads: BTreeMap<(String, Owner), Workload>,
    /// Since the PDBs were counted, a workload has come, changed or gone.
    has_new_specs: bool,
    budgets: BTreeMap<ObjectName, budgets::Budget>,
    pdb_index: pdb_index::PdbIndex,
    /// The attached volumes by node and claim, each with the time at which it detaches once no pod uses it.
    attachments: BTreeMap<(String, ObjectName), Option<Timestamp>>,
    retirements: BTreeMap<InstanceId, Retirement>,
    rolls: BTreeMap<String, Roll>,
    /// The Pauses, by name.
    pub pauses: BTreeMap<String, Pause>,
    /// What a Prometheus behind any Service returns, by query. It does not answer any other.
    pub series: BTreeMap<String, Vec<String>>,
    leases: BTreeMap<String, Lease>,
    feeds: watch::Feeds,
    version: u64,
    pods_named: u64,
    timer: Timer,
    journal: Journal,
}

impl KubeState {
    pub fn now(&self) -> Timestamp {
        self.timer.now
    }

    /// Returns the current time in whole seconds, as the API server keeps its timestamps.
    fn stamp(&self) -> Timestamp {
        self.now() - SignedDuration::from_nanos(self.now().subsec_nanosecond().into())
    }

    fn next_version(&mut self) -> u64 {
        self.version += 1;
        self.version
    }

    fn next_uid(&mut self) -> String {
        format!("uid-{}", self.next_version())
    }

    fn note(&self, actor: Actor, node: Option<&str>, text: impl fmt::Display) {
        let instance = node.and_then(|node| self.hosts.get(node)?.node.instance.as_ref());
        self.journal.note(self.now(), actor, instance, text);
    }
}

impl Evolving for KubeState {
    fn timer(&mut self) -> &mut Timer {
        &mut self.timer
    }

    fn step(&mut self) -> bool {
        // Whoever drains a node must see budgets that are up to date.
        let moved = self.step_nodes() | self.step_pods() | self.step_cron_jobs();
        (moved | self.step_workloads() | self.step_scheduler()) || {
            self.step_budgets();
            self.step_attachments();
            self.step_other_drains() | self.step_karpenter()
        }
    }
}
