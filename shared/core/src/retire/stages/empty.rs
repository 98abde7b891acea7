//! Removing an empty node: cordon it, look again, and shrink its group by it.

use jiff::SignedDuration;

use crate::{
    account::Member,
    annotations,
    blocker::{Blocker, Reason, Step},
    objects::Pod,
    record::{CauseKind, Outcome},
    retire::{Flow, Need, Planner, Wait},
    seconds,
};

/// A pod that the scheduler placed just before the cordon shows up within this time.
const RECHECK_AFTER: SignedDuration = seconds(5);

impl Planner<'_> {
    pub(in crate::retire) fn check_empty(&mut self) -> Flow {
        let Some(node) = self.seen.node()? else {
            return self.conclude(Outcome::Cancelled, "the node is gone");
        };
        let is_protected =
            matches!(&self.seen.account().member, Ok(Some(member)) if member.protected_from_scale_in);
        if is_protected || annotations::do_not_disrupt(node).is_some() {
            return self.withdraw(
                CauseKind::Empty,
                Outcome::Cancelled,
                "the node is now protected from scale-in, or annotated do-not-disrupt",
            );
        }
        // A node that runs only an ingress DaemonSet is empty too.
        if self.status().drain.is_none() { self.check_load_balancers() } else { Ok(()) }
    }

    pub(in crate::retire) fn recheck_empty(&mut self) -> Flow {
        let due = self.status().drain.as_ref().map_or(self.now, |drain| drain.started_at) + RECHECK_AFTER;
        if self.now < due {
            self.wait_for(Blocker::new(Reason::EmptyRecheck).then(Step::GoOn, due))
        } else {
            Ok(())
        }
    }

    pub(super) fn back_out_if_occupied(&mut self) -> Flow {
        let Some(node) = self.seen.node()? else { return Ok(()) };
        if self.pods_on(node)?.iter().any(Pod::must_leave) {
            return self.withdraw(CauseKind::Empty, Outcome::Cancelled, "a pod arrived");
        }
        Ok(())
    }

    /// Done if the group may shrink by this node now.
    pub(super) fn claim_room_for_empty_node(&mut self, group: &str) -> Flow {
        // Auto Scaling itself refuses to go below the minimum, so a reading that is a moment old will do.
        if self.seen.group().is_none_or(|group| group.desired <= group.min) {
            return self.withdraw(CauseKind::Empty, Outcome::Cancelled, "the group is at its minimum size");
        }
        // A decrement sets no number, so it need not count the other retirements.
        self.take_lock(group, false)?;
        // A second decrement for an instance that someone else has just sent away would cost another node.
        let member = self.read::<Option<Member>>(Need::Member)?;
        if !member.as_ref().is_some_and(|member| member.group == group && member.lifecycle.in_service()) {
            return Wait::Until(self.now + seconds(2)).end();
        }
        self.back_out_if_occupied()
    }
}
