//! Removing an empty node: cordon it, look again, and shrink its group by it.
//!
//! Hundreds fall due at once. So they are woken in waves, and those of one process share the fleet Lease, with one
//! reading of the records and of each group.

use jiff::SignedDuration;

use crate::{
    account::Member,
    annotations,
    blocker::{Blocker, Reason, Step},
    error::{Api, ApiErrorKind},
    objects::Pod,
    record::{CauseKind, Outcome},
    retire::{Action, Departure, Flow, Lock, Need, Planner, Room, Sent, Wait},
    seconds,
};

/// A pod that the scheduler placed just before the cordon shows up within this time.
const RECHECK_AFTER: SignedDuration = seconds(5);
/// A throttled call wrote nothing, and giving the lock up for it would waste all that led there.
const PAUSES_WHEN_THROTTLED_MS: [i64; 4] = [100, 200, 400, 800];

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
        match self.read(Need::SharedLock)? {
            Lock::NoTime => return Wait::Again.end(),
            Lock::Busy => return self.back_off(Blocker::new(Reason::CapacityBusy)).end(),
            Lock::Held(holding_up) if holding_up.iter().any(|other| other.status.group() == Some(group)) => {
                return self.wait_for_others_write();
            }
            Lock::Held(_) => {}
        }
        // A second decrement for an instance that someone else has just sent away would cost another node.
        let member = self.read::<Option<Member>>(Need::Member)?;
        if !member.as_ref().is_some_and(|member| member.group == group && member.lifecycle.in_service()) {
            return Wait::Until(self.now + seconds(2)).end();
        }
        // Made under the Lease, this costly list is made once for each node, and for few at a time.
        self.back_out_if_occupied()?;
        match self.read(Need::Room(group.to_owned()))? {
            Room::Stale => Wait::Again.end(),
            Room::AboveMinimum(0) => {
                self.withdraw(CauseKind::Empty, Outcome::Cancelled, "the group is at its minimum size")
            }
            Room::AboveMinimum(_) => Ok(()),
        }
    }

    pub(super) fn retry_if_throttled(&mut self, sent: &Sent) -> Flow {
        let is_throttled =
            sent.error().is_some_and(|error| (error.api, error.kind) == (Api::Cloud, ApiErrorKind::Busy));
        let is_shared = self.reads.iter().any(|(need, _)| *need == Need::SharedLock);
        let pause =
            PAUSES_WHEN_THROTTLED_MS.get(self.writes().count() - 1).filter(|_| is_throttled && is_shared);
        let Some(pause) = pause else { return Ok(()) };
        self.act(Action::Sleep(SignedDuration::from_millis(*pause)))?;
        self.send_termination(Departure::Member { decrement: true })
    }
}
