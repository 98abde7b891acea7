//! The Roll resource: replacing the outdated instances of one group or NodePool, or moving them all to another.

mod json;
mod order;
mod promotion;
mod stages;
mod update;

use std::collections::BTreeMap;

use jiff::Timestamp;
pub use order::{Precedence, arrange, precedence};
pub use promotion::Promotion;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;
pub use stages::{Canary, Soak, stage_ends};
pub use update::EksUpdate;

use crate::{
    CauseKind, InstanceId, Period,
    kubernetes::WorkloadRef,
    policy::RollStage,
    pool::{LaunchSettings, PoolId, PoolMember, PoolRef},
    record::{
        Cause, Condition, FailedImage,
        blocker::{Blocker, Reason},
    },
};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Roll {
    pub name: String,
    /// Its `resourceVersion`. Absent until it is first stored.
    pub version: Option<String>,
    pub generation: i64,
    pub created_at: Timestamp,
    pub spec: RollSpec,
    pub status: RollStatus,
    /// Why its spec or status cannot be decoded. Both are then empty, and must not be acted on or stored.
    pub unreadable: Option<String>,
}

#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RollSpec {
    /// The Auto Scaling group or managed node group. Its instances that differ from what it launches are replaced.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(min = 1, max = 255))]
    pub group: String,
    /// A Karpenter NodePool, in place of `group`. Its drifted nodes are replaced.
    #[schemars(length(min = 1, max = 253))]
    pub node_pool: Option<String>,
    /// Move every node to this other group or NodePool.
    pub to: Option<PoolRef>,
    /// Replace every instance, outdated or not.
    #[serde(default)]
    pub all: bool,
    /// Also replace instances that are older than this.
    pub older_than: Option<Period>,
    /// Steps in which to go, such as one node and then 25%. What is left goes last.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 20))]
    pub stages: Vec<RollStage>,
    /// The number of the last stage, from 1, that a person has approved.
    pub approved: Option<u32>,
    /// Who approved each stage, by its number. The admission policy refuses any name but the caller's.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub approved_by: BTreeMap<String, String>,
    /// Who created it. The admission policy refuses any name but the caller's.
    #[schemars(length(min = 1, max = 512))]
    pub requested_by: Option<String>,
    /// Finish one zone before the next begins.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub by_zone: bool,
    /// Rolls that must succeed before this one begins.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub after: Vec<String>,
    /// An SSM parameter, such as `/amis/production`, that gets the AMI's id when the roll has succeeded.
    #[schemars(length(max = 1_011), regex(pattern = "^(/[A-Za-z0-9_.-]+)+$"))]
    pub promote_to: Option<String>,
    /// Raise it by one to have a halted roll go on.
    pub resumes: Option<u32>,
    /// Offramp made it, for `drift.mode: Act`, and deletes it when it is no longer needed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub for_drift: bool,
    /// Start no further instance. Those under way finish.
    #[serde(default)]
    pub paused: bool,
    /// End the roll, and undo what it did to the instances that are still there.
    #[serde(default)]
    pub aborted: bool,
    /// Delete the Roll this long after it has finished. Unset: it stays, so that a GitOps sync never runs it again.
    pub ttl_after_finished: Option<Period>,
}

#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct RollStatus {
    pub phase: RollPhase,
    /// What it waits for, or its result.
    pub message: String,
    /// `Finished` and `Succeeded`, and for GitOps tools `Ready`, `Reconciling` and `Stalled`.
    pub conditions: Vec<Condition>,
    pub observed_generation: Option<i64>,
    /// The Auto Scaling group behind `spec.group`, if that names a managed node group.
    pub auto_scaling_group: Option<String>,
    /// The same for `spec.to.group`.
    pub to_auto_scaling_group: Option<String>,
    /// What most of the instances to replace were launched from.
    pub launched_before: Option<LaunchSettings>,
    /// The same as a sentence, in a roll of schema revision 2.
    pub origin: Option<String>,
    /// It takes the group back to what an earlier roll replaced, so gates with `haltsRolls` do not apply to it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub goes_back: bool,
    /// The roll has moved one node's pods, so it watches the new nodes.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_moved_pods: bool,
    pub canary: Option<Canary>,
    /// How many stages are over, with their soaks and approvals.
    pub stages_done: Option<u32>,
    /// Set once the present stage's instances are replaced.
    pub soak: Option<Soak>,
    /// The workloads that must stay Ready on the new nodes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub moved: Vec<WorkloadRef>,
    /// The template revisions in which those have been Ready. Any other is a release that may be bad itself.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub moved_revisions: Vec<String>,
    /// The instances that the group had launched since the start, when the roll halted.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub new_instances: Vec<InstanceId>,
    /// The value of `spec.resumes` that has been seen.
    pub resumes: Option<u32>,
    pub resumed_at: Option<Timestamp>,
    /// What the group launched from when the roll began.
    pub target: String,
    /// Set if the group's launch settings changed after that.
    pub changed_target: Option<String>,
    /// What failed, once it has halted.
    pub halted: Option<String>,
    /// Set if its new nodes have failed, for as long as the group launches the same and nobody has resumed.
    pub failed_image: Option<FailedImage>,
    /// Set once it has succeeded, if it has an AMI for `spec.promoteTo`.
    pub promotion: Option<Promotion>,
    /// Set if EKS replaces the nodes, by its own update of a managed node group.
    pub update: Option<EksUpdate>,
    pub total: u32,
    pub replaced: u32,
    pub set_aside: u32,
    /// Chosen once, when the roll begins.
    pub instances: Vec<RollInstance>,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RollPhase {
    #[default]
    Pending,
    Running,
    Paused,
    // Aborted or halted, and still undoing.
    Stopping,
    Succeeded,
    // Over, with instances set aside or replaced without a clean drain.
    Incomplete,
    Halted,
    Aborted,
    Refused,
    Soaking,
    AwaitingApproval,
}

#[skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RollInstance {
    pub id: InstanceId,
    /// Why it is outdated.
    pub reason: String,
    pub state: RollState,
    /// Why it was set aside.
    pub blocker: Option<String>,
    /// What happened to its pods or volumes, if it left without a clean drain.
    pub harm: Option<String>,
    /// Set if the roll goes by zone.
    pub zone: Option<String>,
    /// A halted roll has launched it, so it goes first.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub suspect: bool,
    /// The stage through whose soak its drained node stays.
    pub kept_in: Option<u32>,
}

impl RollSpec {
    pub fn of(pool: &PoolId<'_>) -> Self {
        let (group, node_pool) = (pool.group().unwrap_or_default().into(), pool.node_pool().map(Into::into));
        Self { group, node_pool, ..Self::default() }
    }

    /// Returns the pool whose nodes it replaces, as it was named.
    pub fn pool(&self) -> PoolId<'_> {
        self.node_pool.as_deref().map_or(PoolId::of_group(&self.group), PoolId::of_node_pool)
    }

    /// Returns those of the members that it replaces, each with the reason and its zone.
    pub fn select(&self, members: Vec<PoolMember<'_>>, now: Timestamp) -> Vec<RollInstance> {
        let to_replace = |PoolMember { id, zone, launched_at, drift }| {
            let too_old = self.older_than.filter(|age| launched_at.is_some_and(|at| at + age.0 <= now));
            let reason = (self.to.as_ref().map(|to| format!("it moves to {}", to.id())))
                .or(drift)
                .or(too_old.map(|age| format!("older than {age}")))
                .or(self.all.then(|| "all instances were asked for".to_owned()))?;
            Some(RollInstance { zone: Some(zone), ..RollInstance::waiting(id.clone(), reason) })
        };
        members.into_iter().filter_map(to_replace).collect()
    }
}

impl RollInstance {
    pub fn waiting(id: InstanceId, reason: String) -> Self {
        Self {
            id,
            reason,
            state: RollState::Waiting,
            blocker: None,
            harm: None,
            zone: None,
            suspect: false,
            kept_in: None,
        }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.state, RollState::Waiting | RollState::Retiring)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RollState {
    Waiting,
    Retiring,
    Replaced,
    SetAside,
}

/// Whether this cause is that of a roll which goes back.
pub(crate) fn goes_back(cause: &Cause, rolls: &[Roll]) -> bool {
    cause.kind == CauseKind::Roll && rolls.iter().any(|roll| roll.name == cause.key && roll.status.goes_back)
}

impl Roll {
    pub fn awaits_start(&self) -> bool {
        self.status.started_at.is_none() && !self.is_finished() && self.unreadable.is_none()
    }

    /// Returns the pool whose nodes it replaces.
    pub fn pool(&self) -> PoolId<'_> {
        self.status.auto_scaling_group.as_deref().map_or(self.spec.pool(), PoolId::of_group)
    }

    /// Returns the pool that its new nodes come from.
    pub fn destination(&self) -> PoolId<'_> {
        let named = self.spec.to.as_ref().map_or(self.pool(), PoolRef::id);
        self.status.to_auto_scaling_group.as_deref().map_or(named, PoolId::of_group)
    }

    /// Whether it takes nodes from this pool, or adds them to it.
    pub fn concerns(&self, pool: &PoolId<'_>) -> bool {
        self.pool() == *pool || self.destination() == *pool
    }

    /// Whether it is changing this pool, or is about to resume.
    pub fn is_at_work_on(&self, pool: &PoolId<'_>) -> bool {
        (self.is_running() || self.is_to_resume()) && self.concerns(pool)
    }

    /// Returns the running Roll, if any, that has a pool in common with this one.
    pub fn rival<'a>(&self, rolls: &'a [Self]) -> Option<&'a Self> {
        rolls
            .iter()
            .find(|it| it.is_running() && (it.concerns(&self.pool()) || it.concerns(&self.destination())))
    }

    /// Returns the command that steers it, without its flag.
    pub fn command(&self) -> String {
        format!("offramp roll {}", self.spec.pool().argument())
    }

    pub fn is_running(&self) -> bool {
        self.status.started_at.is_some() && !self.is_finished()
    }

    /// Returns the blocker for its instances, if it is paused or cannot be read.
    pub(crate) fn pause(&self) -> Option<Blocker> {
        (self.spec.paused || self.unreadable.is_some())
            .then(|| Blocker::new(Reason::Paused).about(format!("roll {}", self.name)))
    }

    /// Returns what the group launches, as the roll last saw it.
    pub fn present_target(&self) -> &String {
        self.status.changed_target.as_ref().unwrap_or(&self.status.target)
    }

    /// Returns when it was last resumed, or else started. Earlier failures do not count against it.
    pub fn attempt_began_at(&self) -> Option<Timestamp> {
        self.status.resumed_at.or(self.status.started_at)
    }

    /// Whether the Roll existed at this time. EC2 and Kubernetes give whole seconds. `started_at` would not do: it is
    /// by a function's clock, and the first launch follows it within a second.
    pub(crate) fn existed_at(&self, time: Timestamp) -> bool {
        time.as_second() >= self.created_at.as_second()
    }

    pub fn set_phase(&mut self, phase: RollPhase, message: String, now: Timestamp) {
        use RollPhase::{Aborted, Halted, Incomplete, Refused, Succeeded};
        let is_over = matches!(phase, Succeeded | Incomplete | Halted | Aborted | Refused);
        let status = &mut self.status;
        (status.phase, status.message, status.finished_at) = (phase, message, is_over.then_some(now));
        self.set_conditions(is_over && phase != Succeeded, now);
    }

    /// Sets the conditions from the phase. `is_stalled` says that it gets no further without a person.
    pub fn set_conditions(&mut self, is_stalled: bool, now: Timestamp) {
        let (is_over, status) = (self.is_finished(), &mut self.status);
        let has_succeeded = status.phase == RollPhase::Succeeded;
        let reason = format!("{:?}", status.phase);
        let result = if is_over || is_stalled { status.message.as_str() } else { "" };
        for (kind, holds) in [
            ("Finished", is_over),
            ("Succeeded", has_succeeded),
            ("Ready", has_succeeded),
            ("Reconciling", !is_over && !is_stalled),
            ("Stalled", is_stalled),
        ] {
            Condition::set(&mut status.conditions, kind, holds, &reason, result, now);
        }
        status.observed_generation = Some(self.generation);
    }

    pub fn is_stalled(&self) -> bool {
        self.status
            .conditions
            .iter()
            .any(|condition| condition.kind == "Stalled" && condition.status == "True")
    }

    /// Whether it is halted, and a person has since asked to resume it.
    pub fn is_to_resume(&self) -> bool {
        self.status.phase == RollPhase::Halted
            && self.spec.resumes > self.status.resumes
            && !self.spec.aborted
    }

    pub fn is_finished(&self) -> bool {
        self.status.finished_at.is_some()
    }
}
