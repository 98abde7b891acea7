//! Which of the members that came after a scale-up are another retirement's to use.

use std::collections::BTreeSet;

use crate::{
    InstanceId,
    record::{Record, Surge, SurgeState},
};

pub(super) struct ReplacementAssignments<'a> {
    /// The instances that take over from another instance.
    assigned: BTreeSet<&'a InstanceId>,
    /// The instances that are leaving themselves.
    leaving: BTreeSet<&'a InstanceId>,
}

impl<'a> ReplacementAssignments<'a> {
    /// Works out the assignments from the other records. `in_use` has taken over from the instance of `surge`.
    pub fn beside(surge: &Surge, in_use: Option<&'a InstanceId>, others: &'a [Record]) -> Self {
        let (mut assigned, mut leaving, mut successors) =
            (BTreeSet::from_iter(in_use), BTreeSet::new(), Vec::new());
        for Record { instance, status, .. } in others {
            let is_leaving =
                !status.is_finished() && (status.is_involuntary() || status.admitted_for().is_some());
            leaving.extend((is_leaving || status.outstanding_surge().is_some()).then_some(instance));
            let Some(theirs) = &status.surge else { continue };
            assigned.extend(theirs.released_by().filter(|_| status.is_active()));
            assigned.extend(
                theirs.launched().filter(|_| status.is_active() && theirs.state == SurgeState::Launching),
            );
            // One that the surge was handed to has taken over from no instance.
            let replacement = theirs.replacement().map(|replacement| &replacement.instance);
            let Some(replacement) = replacement.filter(|id| theirs.released_by() != Some(*id)) else {
                continue;
            };
            let has_left =
                status.outcome().is_some_and(|outcome| !outcome.stays()) || status.termination.is_some();
            if has_left
                && theirs.is_released()
                && !status.is_move()
                && !surge.earlier_members.contains(instance)
            {
                successors.push((instance, replacement));
            } else if has_left
                || (status.is_active() && (!theirs.is_released() || status.outcome().is_none()))
            {
                assigned.insert(replacement);
            }
        }
        // If a new instance was itself replaced, its replacement inherits its role: spare, or taking over from another.
        while let Some(index) = successors.iter().position(|(instance, _)| assigned.contains(instance)) {
            assigned.insert(successors.swap_remove(index).1);
        }
        Self { assigned, leaving }
    }

    pub fn is_assigned(&self, id: &InstanceId) -> bool {
        self.assigned.contains(id)
    }

    pub fn is_free(&self, id: &InstanceId) -> bool {
        !self.is_assigned(id) && !self.leaving.contains(id)
    }
}
