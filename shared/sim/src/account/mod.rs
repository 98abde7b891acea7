//! An AWS account: EC2, Auto Scaling, target groups and Offramp's two queues. It knows nothing of Kubernetes,
//! and runs on the system clock as well as on a virtual one.

mod balancer;
mod cloud;
mod ec2;
mod events;
mod group;
mod lifecycle;
mod membership;
mod node_group;
mod scaling;

use std::{collections::BTreeMap, fmt};

pub use balancer::TargetGroup;
pub use ec2::{Interruption, Machine};
pub use group::{EKS_TERMINATE_HOOK, Hook, LaunchData, NodeGroupSettings, ScalingGroup};
pub use membership::{Action, Ending, Membership, Stage};
pub use node_group::{Eks, EksDuty, Update};
use offramp_core::{
    InstanceId, SignedDuration, Timestamp,
    aws::{ClusterState, LaunchTemplate, ZonalShift},
    seconds,
};
use offramp_engine::Clock;
use serde_json::Value;

use crate::{
    Actor, Journal, Live, Queue,
    live::{Evolving, Timer},
};

pub const ACCOUNT_ID: &str = "111122223333";
pub const REGION: &str = "eu-west-1";
/// The AMI of an instance for which nothing names another.
pub const FIRST_IMAGE: &str = "ami-0a0a0a0a0a0a0a0a0";
pub const ZONES: [&str; 3] = ["eu-west-1a", "eu-west-1b", "eu-west-1c"];

/// The simulated account. It implements [`offramp_engine::Cloud`]; all else goes through `read` and `edit`.
pub type Account = Live<AccountState>;

impl Account {
    pub fn new(clock: Clock, journal: Journal) -> Self {
        let state = AccountState {
            timings: Timings::default(),
            cluster_state: ClusterState::Active,
            eks: Eks::default(),
            reuses_addresses: false,
            machines: BTreeMap::new(),
            groups: BTreeMap::new(),
            templates: BTreeMap::new(),
            launch_data: BTreeMap::new(),
            target_groups: BTreeMap::new(),
            parameters: BTreeMap::new(),
            alarms: BTreeMap::new(),
            series: BTreeMap::new(),
            zonal_shifts: Vec::new(),
            ended_actions: Vec::new(),
            event_queue: Queue::new(seconds(30), 30),
            wake_queue: Queue::new(seconds(70), 13),
            sweep_queue: Queue::new(seconds(70), 13),
            emitted: Vec::new(),
            serial: 0,
            timer: Timer::default(),
            journal,
        };
        Self::around(clock, state)
    }

    /// Returns a copy in which no time passes, to serve stale reads from.
    pub fn frozen(&self) -> Self {
        let mut state = self.read(AccountState::clone);
        state.journal = Journal::default();
        Self::stopped(state)
    }

    /// Returns the events emitted since the last call, as EventBridge delivers them. The caller puts them on a queue.
    pub fn take_events(&self) -> Vec<Value> {
        self.edit_aside(|account| std::mem::take(&mut account.emitted))
    }
}

/// How long AWS takes.
#[derive(Debug, Clone, Copy)]
pub struct Timings {
    /// The time until a group acts on a difference from its desired capacity.
    pub reaction: SignedDuration,
    /// The time from `pending` to `running`.
    pub pending: SignedDuration,
    /// The time from `running`, or a reboot, until the kubelet starts.
    pub boot: SignedDuration,
    /// The time from `shutting-down` or `stopping` until the machine is off.
    pub shutdown: SignedDuration,
    /// The time until a group notices that a member is not running.
    pub health_check: SignedDuration,
    /// The time between failed launches.
    pub launch_retry: SignedDuration,
}

impl Default for Timings {
    fn default() -> Self {
        Self {
            reaction: seconds(5),
            pending: seconds(10),
            boot: seconds(35),
            shutdown: seconds(20),
            health_check: seconds(30),
            launch_retry: seconds(60),
        }
    }
}

/// An error as AWS words it. Its HTTP status is 400.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AwsError {
    pub code: &'static str,
    pub message: String,
}

impl AwsError {
    fn validation(message: impl Into<String>) -> Self {
        Self { code: "ValidationError", message: message.into() }
    }
}

impl fmt::Display for AwsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.code, self.message)
    }
}

impl std::error::Error for AwsError {}

#[derive(Debug, Clone)]
pub struct AccountState {
    pub timings: Timings,
    pub cluster_state: ClusterState,
    pub eks: Eks,
    /// A new instance gets the address, and so the node name, of one that was terminated.
    pub reuses_addresses: bool,
    /// Every instance. Terminated ones stay here, although EC2 stops listing them after an hour.
    pub machines: BTreeMap<InstanceId, Machine>,
    pub groups: BTreeMap<String, ScalingGroup>,
    /// The launch templates, by id.
    pub templates: BTreeMap<String, LaunchTemplate>,
    /// What some of their versions hold, by id and version.
    pub launch_data: BTreeMap<(String, u64), LaunchData>,
    /// The SSM parameters that name AMIs.
    pub parameters: BTreeMap<String, String>,
    /// The target groups, by ARN.
    pub target_groups: BTreeMap<String, TargetGroup>,
    /// CloudWatch's states, by alarm.
    pub alarms: BTreeMap<String, String>,
    /// What a Prometheus at any URL returns, by query. It does not answer any other.
    pub series: BTreeMap<String, Vec<String>>,
    pub zonal_shifts: Vec<ZonalShift>,
    /// Every lifecycle action that is over, in order.
    pub ended_actions: Vec<(Action, Ending)>,
    pub event_queue: Queue,
    pub wake_queue: Queue,
    pub sweep_queue: Queue,
    emitted: Vec<Value>,
    serial: u64,
    timer: Timer,
    journal: Journal,
}

impl AccountState {
    pub fn now(&self) -> Timestamp {
        self.timer.now
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    fn next_uuid(&mut self) -> String {
        format!("00000000-0000-4000-8000-{:012x}", self.next_serial())
    }

    fn note(&self, actor: Actor, instance: &InstanceId, text: impl fmt::Display) {
        self.journal.note(self.now(), actor, Some(instance), text);
    }

    /// Returns the instances that pass the test.
    fn select(&self, test: impl Fn(&Machine) -> bool) -> Vec<InstanceId> {
        self.machines.iter().filter(|(_, machine)| test(machine)).map(|(id, _)| id.clone()).collect()
    }
}

impl Evolving for AccountState {
    fn timer(&mut self) -> &mut Timer {
        &mut self.timer
    }

    fn step(&mut self) -> bool {
        self.step_machines()
            | self.step_members()
            | self.step_groups()
            | self.step_targets()
            | self.step_updates()
    }
}
