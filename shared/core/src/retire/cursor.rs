//! How far a reconcile has come, and what its stages leave for later ones. None of it is stored.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};

use super::{requests::Unlock, route::Route};
use crate::{
    drain::{Round, Verdict},
    error::ApiError,
    fleet::traffic::TargetHealth,
    kubernetes::{Detached, ObjectName, OwnerSpec, Pod, WorkloadRef},
    record::blocker::Blocker,
};

#[derive(Debug, Clone, Default)]
pub struct Cursor {
    pub(super) at: Position,
    /// How often the position has changed. Answers belong to the position that asked for them.
    pub(super) moves: u32,
    pub(super) drain: DrainProgress,
    /// A terminate hook of ours may hold the instance, or be about to, although no cause says so.
    pub(super) expects_hook: bool,
    /// Since when surveys have failed. It alone lasts from one reconcile to the next of the same invocation.
    pub(super) unsurveyed_since: Option<Timestamp>,
    /// The undos that have failed in this reconcile.
    pub(super) failing_undos: Vec<Blocker>,
}

#[derive(Debug, Clone, Default)]
pub(super) enum Position {
    #[default]
    Review,
    Heartbeat,
    ChooseRoute,
    Stage(Route, usize),
    /// The stage has ended in this way, and still holds the capacity lock.
    Unlock {
        route: Route,
        stage: usize,
        ended: Ended,
        unlock: Unlock,
    },
    AnswerOverdueHooks(Wait),
    Store(Wait),
}

/// How a stage ended. `Ok(None)` means that it is done, and the next one follows.
pub(super) type Ended = Result<Option<Wait>, ApiError>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Wait {
    /// Something has changed: reconcile again at once.
    Again,
    Until(Timestamp),
}

impl Cursor {
    /// Whether the next request is part of the route, which must leave time for the hooks.
    pub fn is_on_route(&self) -> bool {
        matches!(self.at, Position::ChooseRoute | Position::Stage(..) | Position::Unlock { .. })
    }
}

/// What the drain's stages have found.
#[derive(Debug, Clone, Default)]
pub(super) struct DrainProgress {
    pub has_begun_cordon: bool,
    pub cordon_error: Option<ApiError>,
    /// The instance's state in the load balancers. If it is unknown, each wait for traffic runs to its limit.
    pub targets: Option<TargetHealth>,
    /// The node is cordoned but not excluded, since this target group has no other healthy target.
    pub last_target_of: Option<String>,
    pub has_pods_to_move: bool,
    pub watch: Option<Watch>,
    pub survey: Arc<Survey>,
    /// The claims that have been found not to be of local volumes.
    pub movable_claims: BTreeSet<ObjectName>,
    /// The pods of this round's deletions that no earlier call can have deleted.
    pub first_deletions: BTreeSet<ObjectName>,
    /// Likewise the pods that this round is the first to stop although they should keep running.
    pub first_disruptions: BTreeSet<ObjectName>,
    /// The pods that are recorded as deleted, and that a consistent list has shown running since.
    pub never_deleted: BTreeSet<ObjectName>,
    /// This reconcile is the first to find that some pods have gone down with the machine.
    pub has_new_losses: bool,
    /// An earlier reconcile found the node drained too.
    pub was_drained: bool,
}

/// A few seconds of evicting pods and watching them go.
#[derive(Debug, Clone)]
pub(super) struct Watch {
    pub started_at: Timestamp,
    pub ends_at: Timestamp,
    pub store_at: Timestamp,
    pub has_noted_volumes: bool,
    pub has_tended_replicas: bool,
    /// The pods come from a consistent list, and not from a cache of any age.
    pub is_consistent: bool,
    /// The UIDs of the node's pods when the watch began.
    pub pods_at_start: Arc<BTreeSet<String>>,
    pub step: WatchStep,
}

/// A step of a [`Watch`]. Each `Lull` is absent just after a round, since the next one may have work at once.
#[derive(Debug, Clone)]
pub(super) enum WatchStep {
    Plan,
    ExtraReplicas,
    /// The survey began at this time.
    Survey(Timestamp),
    StoreSurvey,
    Detach,
    ListAgain,
    CheckDeletions(Round),
    Prepare(Round),
    StoreHarm(Round),
    Send(Round),
    /// Decides whether to go on watching.
    Review(Option<Lull>),
    Requeue(Wait),
    Store(Option<Lull>),
    Await(Timestamp),
}

/// A wait in which nothing is sent, until the pods change or until this time.
#[derive(Debug, Clone, Copy)]
pub(super) struct Lull(pub Option<Timestamp>);

pub(super) type OwnerSpecs = BTreeMap<WorkloadRef, OwnerSpec>;

/// What the latest survey has found. The maps of pods are keyed by UID.
#[derive(Debug, Clone, Default)]
pub(super) struct Survey {
    pub due_at: Timestamp,
    pub took: SignedDuration,
    /// The rules or the workloads could not be read.
    pub has_failed: bool,
    /// When a pod that is waited for begins to serve or settles.
    pub changes_at: Option<Timestamp>,
    /// The pods that stay for now.
    pub kept: BTreeMap<String, Blocker>,
    /// The pods to take from their ReplicaSets or, with `None`, to put back.
    pub detachments: Vec<(Pod, Option<Detached>)>,
    pub verdicts: BTreeMap<String, Verdict>,
    /// The pods whose place in the eviction order had been reached.
    pub judged: BTreeSet<String>,
    /// The version of each PDB, which may close and open again between two surveys.
    pub pdb_versions: BTreeMap<ObjectName, String>,
    /// The owners' specs, kept for one reconcile. Jobs are read again, since each eviction spends a retry.
    pub owners: OwnerSpecs,
}
