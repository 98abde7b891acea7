//! Removing an empty node: cordon it, look again, and shrink its group by it.
//!
//! Hundreds fall due at once. So they are woken in waves, and the passes of one process share a turn of the
//! fleet Lease, with one reading of the records and of each group.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    blocker::{Blocker, Reason, Step},
    marks,
    record::{CauseKind, Outcome, Retirement},
    seconds,
};
use tokio::sync::Mutex;

use super::{
    Pass, Wait,
    drain::Purpose,
    turn::{holds_up_its_group, may_still_land},
};
use crate::{
    Api, ApiErrorKind, Members, Result,
    lease::{Held, Urgency},
};

/// A pod that the scheduler placed just before the cordon shows up within this time.
const EMPTY_RECHECK_AFTER: SignedDuration = seconds(5);
/// Nobody joins a turn after this, so that other processes get theirs.
const OPEN_FOR: SignedDuration = seconds(1);
/// A pass that has waited this long behind the others of its turn starts over.
const STALE_AFTER: SignedDuration = seconds(4);

/// The least wait after being throttled or crowded out. With its spread, it ends before a sweep would revive it.
const STAND_BACK_FOR: SignedDuration = seconds(20);
/// A throttled call wrote nothing, and giving the turn up for it would waste all that led there.
const PAUSES_WHEN_THROTTLED_MS: [i64; 4] = [100, 200, 400, 800];

/// The turn that this process has, if any. It is locked while one is being taken.
#[derive(Default)]
pub(crate) struct SharedTurns(Mutex<Weak<SharedTurn>>);

struct SharedTurn {
    lease: Held,
    open_until: Timestamp,
    /// The records whose groups must not change size yet.
    in_doubt: Vec<Retirement>,
    /// Locked for each termination: Auto Scaling refuses a change to a group while another is pending.
    tally: Mutex<Tally>,
}

#[derive(Default)]
struct Tally {
    /// How far each group is above its minimum.
    room: BTreeMap<String, u32>,
    may_still_land: bool,
}

impl Pass<'_> {
    pub(super) async fn remove_empty(&mut self) -> Result<Wait> {
        let Some(node) = self.node()? else { return self.conclude(Outcome::Cancelled, "the node is gone") };
        let is_protected =
            self.account.member.as_ref().is_ok_and(|m| m.as_ref().is_some_and(|m| m.protected_from_scale_in));
        if is_protected || marks::do_not_disrupt(node).is_some() {
            return self.withdraw(CauseKind::Empty, Outcome::Cancelled, "the node has been marked to stay");
        }
        // A node that runs only an ingress DaemonSet is empty too.
        if self.status().drain.is_none()
            && let Some(blocker) = self.needed_by_load_balancers().await?
        {
            return Ok(self.wait_before_draining(blocker));
        }
        if let Some(wait) = self.drain(Purpose::VerifyEmpty).await? {
            return Ok(wait);
        }
        let recheck_at =
            self.status().drain.as_ref().map_or(self.now(), |drain| drain.started_at) + EMPTY_RECHECK_AFTER;
        if self.now() < recheck_at {
            return Ok(self.wait_for(Blocker::new(Reason::EmptyRecheck).then(Step::GoOn, recheck_at)));
        }
        self.terminate().await
    }

    /// An empty node with no hook or interruption is in no hurry, and hundreds may be waiting beside it.
    pub(super) fn is_one_of_a_crowd(&self) -> bool {
        let is_pressed = self.is_interrupted() || self.status().open_hooks().next().is_some();
        self.status().admitted_for == Some(CauseKind::Empty) && !is_pressed
    }

    /// Every look costs calls to AWS. If all looked again soon, none would be left for whoever has the turn.
    pub(super) fn stand_back(&mut self, blocker: Blocker) -> Wait {
        let spread = i64::from(self.now().subsec_millisecond()) % 30;
        self.wait_for_in(blocker, STAND_BACK_FOR + seconds(spread))
    }

    pub(super) fn back_out_for_pod(&mut self) -> Result<Wait> {
        self.withdraw(CauseKind::Empty, Outcome::Cancelled, "a pod arrived")
    }

    pub(super) async fn shrink_by_empty_node(&mut self, group: &str) -> Result<Wait> {
        let Some(patience) = self.patience_for_turn() else { return Ok(Wait::Again) };
        let Some(turn) = self.join_turn(patience).await? else {
            return Ok(self.stand_back(Blocker::new(Reason::CapacityBusy)));
        };
        let result = self.terminate_in_turn(&turn, group).await;
        if let Some(SharedTurn { lease, tally, .. }) = Arc::into_inner(turn)
            && !tally.into_inner().may_still_land
        {
            lease.release(None).await;
        }
        result
    }

    async fn join_turn(&self, patience: Timestamp) -> Result<Option<Arc<SharedTurn>>> {
        let engine = self.engine;
        let line = tokio::time::timeout(engine.clock.time_until(patience), engine.shared_turns.0.lock());
        let Ok(mut current) = line.await else { return Ok(None) };
        if let Some(turn) = current.upgrade().filter(|turn| self.now() < turn.open_until) {
            return Ok(Some(turn));
        }
        let Some((lease, mut in_doubt)) = engine.lease_and_records(patience, Urgency::Pass).await? else {
            return Ok(None);
        };
        in_doubt.retain(holds_up_its_group);
        let turn = Arc::new(SharedTurn {
            lease,
            open_until: self.now() + OPEN_FOR,
            in_doubt,
            tally: Mutex::default(),
        });
        *current = Arc::downgrade(&turn);
        Ok(Some(turn))
    }

    async fn terminate_in_turn(&mut self, turn: &SharedTurn, name: &str) -> Result<Wait> {
        if turn.in_doubt.iter().any(|other| other.status.group.as_deref() == Some(name)) {
            return Ok(self.wait_for_others_write());
        }
        // A second decrement for an instance that someone else has just sent away would cost another node.
        let member = self.engine.reads.member(self.id()).await?;
        if !member.is_some_and(|member| member.group == name && member.lifecycle.in_service()) {
            return Ok(Wait::Until(self.now() + seconds(2)));
        }
        // Made under the Lease, this costly list is made once for each node, and for few at a time.
        if self.node_has_pods().await? {
            return self.back_out_for_pod();
        }
        let checked_at = self.now();
        let mut tally = turn.tally.lock().await;
        if tally.may_still_land {
            return Ok(self.wait_for_others_write());
        }
        if self.now() > checked_at + STALE_AFTER {
            return Ok(Wait::Again);
        }
        let room = match tally.room.get(name) {
            Some(room) => *room,
            None => self
                .read_group(name, Members::Without)
                .await?
                .map_or(0, |group| group.desired.saturating_sub(group.min)),
        };
        if room == 0 {
            return self.withdraw(CauseKind::Empty, Outcome::Cancelled, "the group is at its minimum size");
        }
        // Set first, in case this pass is cut off in the middle of the call.
        tally.may_still_land = true;
        let mut sent = self.send_termination(Some(&turn.lease)).await;
        for pause in PAUSES_WHEN_THROTTLED_MS {
            if !sent.as_ref().is_err_and(|fault| (fault.api, fault.kind) == (Api::Cloud, ApiErrorKind::Busy))
            {
                break;
            }
            self.engine.clock.sleep_until(self.now() + SignedDuration::from_millis(pause)).await;
            sent = self.send_termination(Some(&turn.lease)).await;
        }
        tally.may_still_land = may_still_land(&sent);
        tally.room.insert(name.to_owned(), room - u32::from(self.status().termination.is_some()));
        sent
    }
}
