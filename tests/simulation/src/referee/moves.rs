//! A move adds one node to a pool for each that it takes from another.

use std::collections::BTreeMap;

use offramp_core::{InstanceId, roll::Roll};
use offramp_sim::account::Stage;

use super::{Allowance, Check, Referee, Truth, admissions::SWEEP, rulebook};

/// By instance, its latest admission if that was for a move.
pub(super) type Ledger = BTreeMap<InstanceId, Move>;

pub(super) struct Move {
    to: String,
    /// That group has been raised for it.
    is_raised: bool,
    has_ended: bool,
}

impl Referee {
    pub(super) fn note_move(&mut self, id: &InstanceId, roll: &Roll) {
        let earlier = self.moves.remove(id).filter(|_| self.awaits_restore(id));
        if roll.spec.to.is_some() {
            let to = rulebook::destination(&roll.spec).to_owned();
            // The raise that a lost record made for this very move still stands.
            let is_raised = earlier.is_some_and(|it| it.to == to && it.is_raised && !it.has_ended);
            self.moves.insert(id.clone(), Move { to, is_raised, has_ended: false });
        }
    }

    pub(super) fn forget_move(&mut self, id: &InstanceId) {
        self.moves.remove(id);
    }

    pub(super) fn note_raise_for(&mut self, id: &InstanceId) {
        self.moves.entry(id.clone()).and_modify(|it| it.is_raised = true);
    }

    pub(super) fn is_moving(&self, id: &InstanceId) -> bool {
        self.moves.contains_key(id)
    }

    /// The pool that the instance's replacement comes from.
    pub(super) fn destination_of(&self, id: &InstanceId, truth: &Truth) -> Option<String> {
        self.moves.get(id).map(|it| it.to.clone()).or_else(|| truth.pool_of(id).map(str::to_owned))
    }

    /// The instance is about to be ended, with its pool the smaller if `shrinks`. Returns whether that ends a move.
    pub(super) fn end_move(&mut self, id: &InstanceId, shrinks: bool, truth: &Truth) -> bool {
        let Some(Move { to, is_raised, has_ended }) = self.moves.get(id) else { return false };
        let (to, was_counted) = (to.clone(), *has_ended);
        let book = self.capacity.books.get(&to).filter(|_| truth.cluster.node_pool(&to).is_none());
        let (has_grown, doubt) =
            book.map_or((self.was_claimed_for(id), 0), |book| (*is_raised, book.doubt.instances));
        let is_paid = has_grown && shrinks;
        self.forbid(
            Check::MoveKeepsSizes.unless(doubt > 0, Allowance::CapacityRace),
            !is_paid && (shrinks || self.is_by_choice(id, truth)),
            format_args!("moved {id} to {to}, and only one of the two pools has changed its size"),
        );
        self.moves.entry(id.clone()).and_modify(|it| it.has_ended |= shrinks);
        if let Some(book) = self.capacity.books.get_mut(&to).filter(|_| is_paid && !was_counted) {
            book.raised -= 1;
        }
        true
    }

    /// Nothing else takes the place of a NodePool's node that leaves in mid-move, so the raise for it may stay.
    pub(super) fn watch_moves(&mut self, truth: &Truth) {
        for (id, its) in self.moves.iter_mut().filter(|(_, it)| it.is_raised && !it.has_ended) {
            its.has_ended = truth.cluster.karpenter.claim_of(id).is_some()
                && self.lately.get(id).is_some_and(|it| it.off.holds())
                && truth.status(id).is_some_and(|it| !it.is_finished() && it.capacity.is_some());
            if let Some(book) = self.capacity.books.get_mut(&its.to).filter(|_| its.has_ended) {
                book.taken_back += 1;
            }
        }
    }

    /// The maximum of the group that nodes move to stays its owner's. Only a member's own retirement may raise it.
    pub(super) fn require_maximum_kept(&mut self, group: &str, is_raised: bool, truth: &Truth) {
        let under_way = || self.admissions.keys().filter(|id| self.admitted_for(id).is_some());
        if under_way().any(|id| self.moves.get(id).is_some_and(|it| it.to == group)) {
            let is_for_a_member = under_way().any(|id| truth.pool_of(id) == Some(group));
            self.forbid(
                Check::MoveKeepsSizes,
                is_raised && !is_for_a_member,
                format_args!("raised the maximum of {group} for a move"),
            );
        }
    }

    /// A move that succeeds leaves the old pool no node that a sweep can have seen in service.
    pub(super) fn require_all_moved(&mut self, roll: &Roll, truth: &Truth) {
        if roll.spec.to.is_none() {
            return;
        }
        let left = truth.members_of(rulebook::source(&roll.spec)).find(|it| {
            let lately = self.lately(&it.instance.id);
            it.stage().is_none_or(|stage| stage == Stage::InService)
                && it.instance.launched_at + SWEEP * 2 < self.now
                && !lately.leaving.ever()
                && !lately.unready.within(SWEEP, self.now)
        });
        self.forbid(
            Check::RollSucceeded,
            left.is_some(),
            format_args!("the move {} succeeded, and its old pool still has a node", roll.name),
        );
    }
}
