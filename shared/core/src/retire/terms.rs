//! What a retirement's route, cause and Lambda function require of its stages. The stages read these terms, and never
//! those three directly.

use jiff::Timestamp;

use super::{
    observation::{Caller, Observation},
    route::Route,
};
use crate::{
    CauseKind,
    fleet::repair,
    kubernetes::{
        Node,
        node_changes::{NodeChange, NodeChanges},
    },
    policy::RepairAction,
    pool::Pool,
    record::{Cause, LaunchFallback, Status},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Terms {
    // By the route.
    pub moves: Moves,
    pub is_voluntary: bool,
    /// Offramp holds the instance until its pods, volumes and targets have left. Otherwise only the pods are worth
    /// waiting for.
    pub holds_instance: bool,
    /// The node can stay after all. So the drain ends nothing that cannot come back, waits for what it has moved,
    /// and backs out if that fails.
    pub may_back_out: bool,
    /// The same node is to run the pods again.
    pub reboots: bool,
    /// It undoes another retirement's launch, which no pause or teardown stops.
    pub cleans_up: bool,

    // By the Lambda function. Intake never waits, and leaves both to the worker.
    pub watches: bool,
    /// It may take the fleet Lease, and give a workload another pod.
    pub changes_capacity: bool,

    // By the cause.
    /// The cause against which Pauses and gates are matched.
    pub held_as: Option<CauseKind>,
    pub replaces_first: bool,
    pub is_interrupted: bool,
    /// The node is Ready, or may be again soon.
    pub runs_its_pods: bool,
    pub dead_when: DeadWhen,
    pub awaits_steady_node: bool,
    pub obeys_circuit_breakers: bool,
    pub honours_do_not_disrupt: bool,
    /// The node has a fault, which may clear as its pods leave and come back with them.
    pub repairs_working_node: bool,
    /// Pods that keep returning to the node are left there, unless they have a PDB. Holding a hook would not save them.
    pub leaves_returning_pods: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Moves {
    AllPods,
    /// Any pod cancels the retirement. The consistent list is left to the moment of termination.
    NoPod,
    /// Only the pods that a remedy, or in a Roll's update a successor, can free. The cordon is someone else's.
    RemediablePods,
}

/// When the node's kubelet is taken for dead, so that its pods are waited for only a while.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum DeadWhen {
    Never,
    NotReady,
    Silent,
}

impl Terms {
    pub fn of(route: Route, seen: &Observation, status: &Status, now: Timestamp) -> Self {
        use CauseKind::{Manual, OtherDrain, Repair, Roll, Surplus, TerminateHook};
        let (cause, node, is_urgent) = (status.admitted_for(), seen.known_node(), status.is_urgent(now));
        let (is_ready, is_interrupted) = (node.is_some_and(Node::is_ready), status.is_interrupted());
        let moves = match route {
            Route::RemoveEmpty => Moves::NoPod,
            Route::Assist => Moves::RemediablePods,
            _ => Moves::AllPods,
        };
        // A node that is known to be broken, or is only being given back, gets no time to be Ready again.
        let may_come_back = !matches!(cause, Some(Repair | Surplus))
            && status
                .unready_since
                .is_some_and(|since| now < since + seen.limits().drain.dead_node_timeout.0);
        let runs_its_pods = is_ready || (node.is_some() && may_come_back);
        // There is no going back to a node that is about to be stopped for maintenance.
        let can_stay = runs_its_pods && !is_urgent;
        let takes_any_pod = status.involuntary_causes().any(|it| it.kind != TerminateHook) || is_urgent;
        let wants_surge = seen.arrival().is_some_and(|it| seen.limits().replace.adds_first(it))
            && (is_ready || cause != Some(Repair));
        Self {
            moves,
            is_voluntary: route.is_voluntary(),
            holds_instance: route.is_voluntary() || route == Route::TerminateHook,
            may_back_out: route.is_voluntary() && moves == Moves::AllPods && can_stay,
            reboots: route == Route::RepairByRebooting,
            cleans_up: route == Route::ReturnReplacement,
            watches: seen.caller == Caller::Worker,
            changes_capacity: seen.caller == Caller::Worker,
            held_as: cause,
            replaces_first: (wants_surge || status.move_to().is_some() || status.surge.is_some())
                && (seen.group().and(seen.lifecycle()).is_some() || seen.leaves_by_node_deletion())
                && moves == Moves::AllPods
                && !status.has(Surplus)
                && status.launch_fallback != Some(LaunchFallback::DrainFirst),
            is_interrupted,
            runs_its_pods,
            dead_when: match cause {
                Some(OtherDrain) => DeadWhen::Never,
                Some(Repair) => DeadWhen::NotReady,
                _ => DeadWhen::Silent,
            },
            awaits_steady_node: can_stay && cause.is_some_and(|kind| (Manual..=Roll).contains(&kind)),
            obeys_circuit_breakers: match cause {
                Some(Repair) => true,
                Some(Manual | OtherDrain) => false,
                _ => node.is_some() && !is_ready,
            },
            honours_do_not_disrupt: !takes_any_pod && (node.is_none() || runs_its_pods),
            repairs_working_node: cause == Some(Repair)
                && status.cause_of(Repair).is_some_and(|it| repair::is_of_working_node(&it.key)),
            leaves_returning_pods: status.has(TerminateHook) && !is_interrupted,
        }
    }

    pub fn assists(self) -> bool {
        self.moves == Moves::RemediablePods
    }

    /// Whether the instance is released or terminated once this drain is done.
    pub fn releases(self) -> bool {
        self.moves == Moves::AllPods && self.holds_instance
    }
}

/// Returns the marks that a node gets beside its cordon, which tell others why it is drained.
pub(super) fn marks_by_cause(seen: &Observation, status: &Status, terms: Terms) -> NodeChanges {
    let nth_taint = |cause: &Cause| match cause.kind {
        CauseKind::Spot => Some(NodeChange::NthSpot),
        CauseKind::Rebalance => Some(NodeChange::NthRebalance),
        CauseKind::Health => Some(NodeChange::NthMaintenance),
        CauseKind::TerminateHook => Some(NodeChange::NthLifecycle),
        _ => None,
    };
    let is_like_nth = seen.policy().is_some_and(|policy| policy.nth_compatibility);
    let may_stay = terms.is_voluntary && terms.moves == Moves::AllPods;
    (status.causes.iter().filter(|_| is_like_nth).filter_map(nth_taint))
        .chain(terms.is_interrupted.then_some(NodeChange::Interrupted))
        .chain(seen.pool().and_then(Pool::mark_to_stay).filter(|_| may_stay))
        .collect()
}

/// Returns the one of `repair.actions` that is being tried.
pub(super) fn repair_action(seen: &Observation, status: &Status) -> Option<RepairAction> {
    let index = status.repair_step.as_ref().map_or(0, |step| step.index);
    seen.limits().repair.actions.get(index as usize).copied()
}
