//! Typed reasons why a retirement waits. `wording` turns them into sentences.

pub mod diagnosis;
mod switches;
mod wording;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::kubernetes::{ObjectName, Owner, Pdb, Pod, PodBrief};

#[skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Blocker {
    pub reason: Reason,
    pub pod: Option<ObjectName>,
    pub owner: Option<Owner>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pdbs: Vec<PdbFacts>,
    /// The annotation, volume, limit or message at issue. It may be outside text.
    pub detail: Option<String>,
    /// What happens if nothing changes.
    pub next: Option<Next>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum Reason {
    // These need a person.
    ClusterUnreadable,
    CloudUnreadable,
    PdbNeverAllows,
    PdbsOverlap,
    PdbHeldByUnreadyPods,
    ReplacementUnschedulable,
    EvictionForbidden,
    WebhookRefuses,
    EvictionUnanswered,
    Finalizer,
    KubeletDead,
    DoNotDisrupt,
    LocalVolume,
    PodsKeepReturning,
    LastReadyPod,
    StartNewFirstRefused,
    NotRunAgain,
    NoRoom,
    ImageFailed,
    NoNodeInZone,
    LastHealthyTarget,
    GroupSuspended,
    CallRefused,
    // These pass by themselves.
    PdbProgressing,
    OperatorMoving,
    EvictionFailed,
    Throttled,
    NamespaceTerminating,
    PodStopping,
    CriticalGoesLast,
    LowerOrderFirst,
    ReplicaStarting,
    NewNodeUnproven,
    NodeNotReady,
    PodCompleting,
    WorkloadRecovering,
    KeptForSoak,
    Held,
    NodeJoining,
    ReplacementJoining,
    CapacityBusy,
    TrafficStopping,
    TargetDraining,
    VolumeAttached,
    FlushDelay,
    RepairSettling,
    EmptyRecheck,
    InstanceLeaving,
    // These keep a retirement in the queue.
    ReportOnly,
    SwitchedOff,
    NotDue,
    Paused,
    Teardown,
    OutsideWindow,
    HeldByPause,
    GateClosed,
    ZonalShift,
    RollStage,
    BudgetFull,
    PoolBudget,
    Brake,
    GroupUpdating,
    NotInService,
    MinimumSize,
    ScaleInProtected,
    TooYoung,
    PendingPods,
    SweepLimit,
    NoGroup,
}

impl Reason {
    /// Whether it needs a person, because waiting is unlikely to clear it.
    pub fn needs_attention(self) -> bool {
        self <= Self::CallRefused
    }

    /// Whether it is a normal part of a retirement, which passes by itself.
    fn is_routine(self) -> bool {
        (Self::PdbProgressing..=Self::InstanceLeaving).contains(&self) && self != Self::Held
    }

    /// Whether the cause waits because its mode is not `Act`.
    pub fn comes_from_mode(self) -> bool {
        matches!(self, Self::SwitchedOff | Self::ReportOnly)
    }

    /// Whether the wait has a time limit of its own, so that a voluntary retirement does not give up during it.
    pub fn limits_itself(self) -> bool {
        matches!(
            self,
            Self::PodStopping
                | Self::PodCompleting
                | Self::WorkloadRecovering
                | Self::KeptForSoak
                | Self::ReplacementJoining
                | Self::TrafficStopping
                | Self::TargetDraining
                | Self::VolumeAttached
                | Self::FlushDelay
                | Self::RepairSettling
                | Self::EmptyRecheck
                | Self::InstanceLeaving
        )
    }

    /// Whether it comes from a pause, a closed gate or a circuit breaker.
    pub(crate) fn is_a_stop(self) -> bool {
        matches!(self, Self::Paused | Self::HeldByPause | Self::GateClosed | Self::Brake)
    }

    pub fn is_outage(self) -> bool {
        matches!(self, Self::ClusterUnreadable | Self::CloudUnreadable)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PdbFacts {
    pub name: String,
    /// Such as `minAvailable: 1`.
    pub rule: String,
    pub expected: u32,
    pub healthy: u32,
    pub desired_healthy: u32,
    pub allowed: u32,
    /// Its controller cannot count its pods, so the counts are out of date.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub sync_failed: bool,
}

impl From<&Pdb> for PdbFacts {
    fn from(pdb: &Pdb) -> Self {
        let rule = match (pdb.min_available, pdb.max_unavailable) {
            (Some(amount), _) => format!("minAvailable: {amount}"),
            (None, Some(amount)) => format!("maxUnavailable: {amount}"),
            (None, None) => "no limit set".to_owned(),
        };
        Self {
            name: pdb.name.name.clone(),
            rule,
            expected: pdb.expected,
            healthy: pdb.healthy,
            desired_healthy: pdb.desired_healthy,
            allowed: pdb.allowed,
            sync_failed: pdb.sync_failure.is_some(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Next {
    pub step: Step,
    pub at: Timestamp,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Step {
    LastCall,
    DeleteUnready,
    InstanceGoes,
    AnswerHook,
    GiveUp,
    LeaveCordoned,
    GoOn,
    Start,
    Evict,
    ReportUnrecovered,
}

impl Blocker {
    pub fn new(reason: Reason) -> Self {
        Self { reason, pod: None, owner: None, pdbs: Vec::new(), detail: None, next: None }
    }

    /// Returns a blocker that names the claims whose volumes exist only on the node. `None` if there are none.
    pub fn by_local_volumes(claims: &[ObjectName]) -> Option<Self> {
        (!claims.is_empty()).then(|| Self::new(Reason::LocalVolume).about(crate::text::some_of(claims)))
    }

    pub fn on(pod: &Pod, reason: Reason) -> Self {
        Self { pod: Some(pod.name.clone()), owner: pod.owner.clone(), ..Self::new(reason) }
    }

    /// Returns a blocker for the pod's eviction if its do-not-disrupt annotation applies now.
    pub fn by_annotation(pod: &Pod, now: Timestamp) -> Option<Self> {
        let blocker = Self::on(pod, Reason::DoNotDisrupt).about(pod.protected_by(now)?);
        Some(blocker.then_if(Step::Evict, pod.protected_until))
    }

    /// Returns a blocker that keeps the pod's node in the queue if its do-not-disrupt annotation applies now.
    pub fn on_node_of(pod: &PodBrief, now: Timestamp) -> Option<Self> {
        let blocker = Self {
            pod: Some(pod.name.clone()),
            ..Self::new(Reason::DoNotDisrupt).about(pod.protected_by(now)?)
        };
        Some(blocker.then_if(Step::Start, pod.protected_until))
    }

    #[must_use]
    pub fn about(self, detail: impl AsRef<str>) -> Self {
        Self { detail: Some(crate::text::clip(detail.as_ref(), 400)), ..self }
    }

    #[must_use]
    pub fn then(self, step: Step, at: Timestamp) -> Self {
        Self { next: Some(Next { step, at }), ..self }
    }

    #[must_use]
    pub(crate) fn then_if(self, step: Step, at: Option<Timestamp>) -> Self {
        Self { next: at.map(|at| Next { step, at }).or(self.next), ..self }
    }

    pub fn is_of_deployment(&self) -> bool {
        self.owner.as_ref().is_some_and(|owner| owner.kind == "Deployment")
    }
}
