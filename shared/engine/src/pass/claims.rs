//! Which of the members that came after a raise are another retirement's to use.

use std::collections::BTreeSet;

use offramp_core::{
    InstanceId,
    record::{Capacity, Raise, Retirement},
};

pub(super) struct Claims<'a> {
    /// They stand in for another instance.
    claimed: BTreeSet<&'a InstanceId>,
    /// They are on their way out themselves.
    leaving: BTreeSet<&'a InstanceId>,
}

impl<'a> Claims<'a> {
    /// `in_use` has taken over the pods of the instance that `capacity` was raised for.
    pub fn against(capacity: &Capacity, in_use: Option<&'a InstanceId>, others: &'a [Retirement]) -> Self {
        let mut claims = Self { claimed: in_use.into_iter().collect(), leaving: BTreeSet::new() };
        let mut successors = Vec::new();
        for Retirement { instance, status, .. } in others {
            let is_leaving =
                !status.is_finished() && (status.is_involuntary() || status.admitted_for.is_some());
            claims.leaving.extend((is_leaving || status.owes_capacity()).then_some(instance));
            let Some(theirs) = &status.capacity else { continue };
            claims.claimed.extend(theirs.handed_to.as_ref().filter(|_| status.is_active()));
            let Some(replacement) = &theirs.replacement else { continue };
            let has_left =
                status.outcome.is_some_and(|outcome| !outcome.stays()) || status.termination.is_some();
            if has_left && theirs.raise == Raise::Returned && !capacity.known.contains(instance) {
                successors.push((instance, replacement));
            } else if has_left
                || (status.is_active() && (theirs.raise != Raise::Returned || status.outcome.is_none()))
            {
                claims.claimed.insert(replacement);
            }
        }
        // A new instance that was itself replaced has passed its part on: spare, or standing in for another.
        while let Some(index) = successors.iter().position(|(instance, _)| claims.claimed.contains(instance))
        {
            claims.claimed.insert(successors.swap_remove(index).1);
        }
        claims
    }

    pub fn is_claimed(&self, id: &InstanceId) -> bool {
        self.claimed.contains(id)
    }

    pub fn is_free(&self, id: &InstanceId) -> bool {
        !self.is_claimed(id) && !self.leaving.contains(id)
    }
}
