//! What a route asks of its drain. The drain's stages read these, and do not ask for the cause.

use super::{Planner, route::Route};
use crate::{objects::Node, record::CauseKind, seconds};

/// The pods of a node that has come back need this long to be Ready again.
const STEADY_AFTER: jiff::SignedDuration = seconds(30);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct DrainTerms {
    pub moves: Moves,
    /// Something of ours holds the instance, and lets it go once pods, volumes and targets have left. Otherwise only
    /// the pods are worth waiting for.
    pub holds_instance: bool,
    /// The node can stay after all. So the drain ends nothing that cannot come back, waits for what it has moved,
    /// and backs out if that fails.
    pub may_back_out: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Moves {
    AllPods,
    /// Any pod cancels the retirement. The consistent list is left to the moment of termination.
    NoPod,
    /// Only the pods that an opt-in remedy can free. The cordon is someone else's.
    RemediablePods,
}

impl DrainTerms {
    pub fn assists(self) -> bool {
        self.moves == Moves::RemediablePods
    }

    /// The instance is let go on the strength of this drain.
    pub fn releases(self) -> bool {
        self.moves == Moves::AllPods && self.holds_instance
    }
}

impl Route {
    pub(super) fn terms(self) -> DrainTerms {
        let (moves, holds_instance, may_back_out) = match self {
            Self::Replace | Self::RepairByReplacing | Self::RepairByRebooting => (Moves::AllPods, true, true),
            Self::RemoveEmpty => (Moves::NoPod, true, false),
            Self::Assist => (Moves::RemediablePods, true, false),
            Self::TerminateHook => (Moves::AllPods, true, false),
            _ => (Moves::AllPods, false, false),
        };
        DrainTerms { moves, holds_instance, may_back_out }
    }
}

impl Planner<'_> {
    /// There is no going back to a node that is about to be stopped for maintenance, or that no longer runs its pods.
    pub(super) fn terms_of(&self, route: Route) -> DrainTerms {
        let terms = route.terms();
        let can_stay = !self.status().is_urgent(self.now) && self.runs_its_pods();
        DrainTerms { may_back_out: terms.may_back_out && can_stay, ..terms }
    }

    /// A node that is briefly not Ready still does, unless it is known to be broken or is only being given back.
    pub(super) fn runs_its_pods(&self) -> bool {
        let (status, timeout) = (self.status(), self.seen.limits().drain.dead_node_timeout.0);
        let may_come_back = !matches!(status.admitted_for(), Some(CauseKind::Repair | CauseKind::Surplus))
            && status.unready_since.is_some_and(|since| self.now < since + timeout);
        self.seen.known_node().is_some_and(|node| node.is_ready() || may_come_back)
    }

    pub(super) fn review_readiness(&mut self) {
        let (Some(node), now) = (self.seen.known_node(), self.now) else { return };
        let since = &mut self.record.status.unready_since;
        match Node::unready_since(node) {
            Some(at) => *since = since.or(Some(at.min(now))),
            None => {
                let ready_since = node.condition("Ready").and_then(|ready| ready.since);
                since.take_if(|_| {
                    ready_since.is_none_or(|at| !(at - STEADY_AFTER..at + STEADY_AFTER).contains(&now))
                });
            }
        }
    }
}
