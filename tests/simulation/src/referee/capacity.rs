//! Every change to a group's size.

use std::collections::BTreeMap;

use offramp_core::{
    InstanceId, Timestamp,
    account::TargetState,
    annotations, minutes,
    objects::Node,
    policy::{Mode, RepairAction},
    record::{Capacity, CauseKind, MaxSizeRaise, Outcome, Raise, Retirement, RetirementStatus},
    seconds,
};
use offramp_engine::Resize;
use offramp_sim::account::{Machine, Stage};

use super::{FRESH, Referee, Safety, Truth, admissions::SWEEP};
use crate::faults::Request;

pub(super) const TERMINATIONS: &[&str] = &["terminate_member", "terminate_instance", "delete_node"];

/// An instance, and when its attempt began.
type Attempt = (InstanceId, Option<Timestamp>);

#[derive(Default)]
pub(crate) struct Ledger {
    books: BTreeMap<String, Book>,
    raised_for: Vec<Attempt>,
    rebooted: Vec<Attempt>,
    terminated: Vec<Attempt>,
    /// The instances whose presence leaves a group one larger, each with its group: those that were rightly left
    /// cordoned, whatever becomes of them later, and those whose record stayed unreadable.
    kept: BTreeMap<InstanceId, String>,
    /// The scale-ups that the latest stored records announce, by instance. One outlives a deletion of its record.
    intents: BTreeMap<InstanceId, (String, Option<Timestamp>)>,
    /// When the termination of each instance was last refused.
    refused_at: BTreeMap<String, Timestamp>,
}

#[derive(Default)]
struct Book {
    /// The desired capacity and the maximum, as last seen or written.
    size: (u32, u32),
    /// What the engine has added to each and not given back.
    raised: i64,
    lifted: i64,
    changed_by_another_at: Option<Timestamp>,
    /// Whoever shrinks a group that we have raised takes our raise back for us.
    taken_back: i64,
    /// The group has needed the room that we added to its maximum.
    room_used: bool,
    /// Another party's write came so near to one of ours that neither could know of the other.
    raced: bool,
    /// When the engine last stored that it is about to change the size.
    intended_at: Option<Timestamp>,
    /// When `LaunchInstances` last raised it. Reads may hide that for a moment.
    launched_at: Option<Timestamp>,
}

impl Ledger {
    pub fn raced(&self) -> bool {
        self.books.values().any(|book| book.raced)
    }

    /// The group may be larger than its owners made it.
    pub(super) fn is_raised(&self, group: &str) -> bool {
        self.books.get(group).is_some_and(|book| book.raised > 0 || book.raced)
    }
}

impl Referee {
    pub(super) fn note_sizes(&mut self, truth: &Truth) {
        for (name, scaling) in &truth.account.groups {
            let size = (scaling.group.desired, scaling.group.max);
            let Some(book) = self.capacity.books.get_mut(name) else {
                self.capacity.books.insert(name.clone(), Book { size, ..Book::default() });
                continue;
            };
            if book.size != size {
                // While the fate of a write is in doubt, the numbers are the only evidence of it.
                let in_doubt = |record: &Retirement| {
                    record.status.capacity.as_ref().is_some_and(|capacity| {
                        capacity.group == *name
                            && (matches!(capacity.raise, Raise::Intended | Raise::Returning)
                                || capacity.lift == MaxSizeRaise::Lowering)
                    })
                };
                // A record may say so only while its write is on its way, or after something has failed.
                let may_be = book.intended_at.is_some_and(|at| {
                    self.now <= at + FRESH
                        || self.troubled_at >= Some(at - FRESH)
                        || self.containment.has_lost_records()
                });
                // What a deleted record knew of its write is in doubt until it has been restored.
                let is_deleted = |id: &InstanceId| truth.cluster.retirement(id).is_none();
                book.raced |= may_be
                    && (truth.cluster.retirements().any(in_doubt)
                        || self.capacity.raised_for.iter().any(|(id, _)| is_deleted(id))
                        || self.capacity.intents.iter().any(|(id, (of, _))| of == name && is_deleted(id)));
                let shrunk = i64::from(book.size.0.saturating_sub(size.0));
                book.taken_back += shrunk.min(book.raised.max(0));
                book.room_used |= book.lifted > 0 && size.0 > book.size.0;
                (book.size, book.changed_by_another_at) = (size, Some(self.now));
            }
        }
    }

    pub(super) fn store(&mut self, record: &Retirement, process: &str, truth: &Truth) {
        let (id, status, stored) =
            (&record.instance, &record.status, truth.cluster.retirement(&record.instance));
        if stored.and_then(|stored| stored.version.as_ref()) != record.version.as_ref() {
            return;
        }
        if stored.is_some_and(|stored| stored.unreadable.is_some()) {
            self.report(Safety::Contained, format_args!("overwrote the unreadable record of {id}"));
        }
        self.note_excuses(record, stored, truth);
        match status.capacity.as_ref().filter(|capacity| capacity.raise == Raise::Intended) {
            Some(it) => self.capacity.intents.insert(id.clone(), (it.group.clone(), status.started_at)),
            None => self.capacity.intents.remove(id),
        };
        let before = stored.map(|stored| &stored.status);
        if status.outcome == Some(Outcome::GaveUp) && before.is_some_and(|before| before.outcome.is_none()) {
            self.require_patience(id);
        }
        let finishes = status.is_finished() && !before.is_some_and(RetirementStatus::is_finished);
        if finishes {
            self.check_recovery_reported(record, truth);
        }
        self.note_admission(record, process, truth);
        if !finishes {
            return;
        }
        self.check_outcome(record, truth);
        let is_needed_surplus = status.outcome == Some(Outcome::GaveUp) && is_last_healthy_target(id, truth);
        if self.may_stay_cordoned(id, truth) || is_needed_surplus {
            self.note_kept(id, truth);
        }
        let is_known = truth.account.machines.contains_key(id) && self.is_ours(id, truth);
        if status.outcome.is_some_and(Outcome::left) && is_known && !self.lately(id).leaving.ever() {
            self.report(
                Safety::UnreadableIsNotAbsent,
                format_args!("took {id} for gone, and it is in service"),
            );
        }
    }

    pub(super) fn note_kept(&mut self, id: &InstanceId, truth: &Truth) {
        self.capacity.kept.extend(truth.account.group_of(id).map(|it| (id.clone(), it.group.name.clone())));
    }

    pub(super) fn note_refusal(&mut self, request: Request, at: Timestamp) {
        if request.name.starts_with("terminate") {
            self.capacity.refused_at.insert(request.subject.to_owned(), at);
        }
    }

    /// A drained node is not opened again because one call was refused: its pods would have to move back.
    fn require_patience(&mut self, id: &InstanceId) {
        let had_pods = !matches!(self.admitted_for(id), Some(CauseKind::Empty | CauseKind::Surplus) | None);
        let was_refused =
            self.capacity.refused_at.get(id.as_str()).is_some_and(|at| self.now < *at + seconds(2));
        if had_pods
            && was_refused
            && self.lately(id).closed.holds()
            && !self.was_refused_for_good(TERMINATIONS)
        {
            self.report(
                Safety::ExactUndo,
                format_args!("gave up the drained {id} when its termination was refused"),
            );
        }
    }

    /// The two ways in which a group may keep an instance without anyone having resized it.
    fn note_excuses(&mut self, record: &Retirement, stored: Option<&Retirement>, truth: &Truth) {
        let (id, status) = (&record.instance, &record.status);
        let Some(capacity) = &status.capacity else { return };
        let book = self.capacity.books.entry(capacity.group.clone()).or_default();
        let before = stored.and_then(|stored| stored.status.capacity.as_ref());
        let has_intent = |it: &Capacity| {
            matches!(it.raise, Raise::Intended | Raise::Returning) || it.lift == MaxSizeRaise::Lowering
        };
        if has_intent(capacity) && !before.is_some_and(has_intent) {
            book.intended_at = Some(self.now);
        }
        // Another party's raise came between the reading and an intent that could not be withdrawn.
        let is_settled =
            before.is_some_and(|before| before.raise == Raise::Intended) && capacity.raise != Raise::Intended;
        let read_at = book.intended_at.map(|at| at - FRESH).filter(|_| is_settled);
        book.raced |= read_at.is_some()
            && !self.capacity.raised_for.contains(&(id.clone(), status.started_at))
            && book.changed_by_another_at >= read_at
            && self.troubled_at >= read_at;
        // Something else took the instance while the fate of our own call was in doubt.
        let was_returning = stored
            .and_then(|stored| stored.status.capacity.as_ref())
            .is_some_and(|c| c.raise == Raise::Returning);
        let believed_ended = match &status.termination {
            Some(call) if call.decrement && call.confirmed => Some(id),
            _ => capacity.handed_to.as_ref().filter(|_| was_returning && capacity.raise == Raise::Returned),
        };
        book.raced |= self.troubled_at.is_some()
            && believed_ended.is_some_and(|id| {
                let is_going = truth
                    .account
                    .machines
                    .get(id)
                    .is_none_or(|machine| !machine.stage().is_some_and(Stage::is_capacity));
                is_going && !self.capacity.terminated.iter().any(|(ended, _)| ended == id)
            });
        // The unused replacement has taken on pods that cannot be moved.
        let ends = status.is_finished() && stored.is_some_and(|stored| !stored.status.is_finished());
        let was_surplus =
            self.admissions.get(id).is_some_and(|it| it.kind == CauseKind::Surplus && it.ended_at.is_none());
        let is_held = self.lately.get(id).is_some_and(|it| !it.empty.has_lasted(minutes(5), self.now))
            || truth.cluster.node_of(id).is_some_and(|node| annotations::holds(node).next().is_some())
            || !self.refusals.is_empty();
        if ends && was_surplus && is_held && status.outcome == Some(Outcome::GaveUp) {
            (book.taken_back, book.room_used) = (book.taken_back + 1, true);
        }
    }

    pub(super) fn forget(&mut self, record: &Retirement, truth: &Truth) {
        let stored =
            truth.cluster.retirement(&record.instance).filter(|stored| stored.version == record.version);
        if stored.is_some_and(|stored| stored.status.is_active()) {
            self.report(Safety::ExactUndo, format_args!("deleted the active record of {}", record.instance));
        }
    }

    pub(super) fn resize(&mut self, name: &str, size: Resize, process: &str, truth: &Truth) {
        self.note_sizes(truth);
        let Some(group) = truth.account.groups.get(name).map(|scaling| &scaling.group) else { return };
        if !self.tags_are_ours(&[&group.tags], true) {
            self.report(Safety::OnlyOurs, format_args!("resized {name}, which is not ours"));
        }
        if size.max.is_some() && group.node_group().is_some() {
            self.report(
                Safety::OnlyOurs,
                format_args!("changed the maximum of the managed node group {name}"),
            );
        }
        self.require_lease(process, "resized a group", truth);
        let max = size.max.unwrap_or(group.max);
        let desired = size.desired.unwrap_or(group.desired.min(max));
        if group.deleting || !(group.min..=max).contains(&desired) {
            return;
        }
        let (raise, lift) =
            (i64::from(desired) - i64::from(group.desired), i64::from(max) - i64::from(group.max));
        let book = self.capacity.books.entry(name.into()).or_default();
        book.raced |= book.changed_by_another_at.is_some_and(|at| self.now <= at + FRESH);
        book.size = (desired, max);
        (book.raised, book.lifted) = (book.raised + raise, book.lifted + lift);
        if book.raced {
            return;
        }
        let is_idle =
            size.desired.is_some() && raise == 0 && book.launched_at.is_none_or(|at| self.now > at + FRESH);
        if book.raised < 0 || book.lifted < 0 || raise.abs() > 1 || is_idle {
            let what = format!("set {name} from {}/{} to {desired}/{max}", group.desired, group.max);
            self.report(Safety::NothingTwice, what);
        } else if raise == 1 {
            self.attribute_raise(name, truth);
        } else if raise == -1 {
            // No read can rule out a launch that lands just before the write.
            let counts = |m: &&Machine| {
                m.stage().is_some_and(Stage::is_capacity) && m.instance.launched_at + FRESH < self.now
            };
            let instances = truth.account.members_of(name).filter(counts);
            if instances.count() > desired as usize {
                self.report(Safety::NothingTwice, format_args!("shrank {name} without naming the instance"));
            }
        }
    }

    /// A launch counts as a raise when the desired capacity follows, by itself or by the engine's next write.
    pub(super) fn launch(&mut self, name: &str, zone: &str, process: &str, truth: &Truth) {
        let Some(scaling) = truth.account.groups.get(name) else { return };
        let fails = scaling.launch_failure.is_some() || scaling.full_zones.iter().any(|full| full == zone);
        if !fails && !scaling.launch_is_uncounted {
            self.resize(name, Resize { desired: Some(scaling.group.desired + 1), max: None }, process, truth);
            self.capacity.books.entry(name.into()).or_default().launched_at = Some(self.now);
        }
    }

    fn attribute_raise(&mut self, group: &str, truth: &Truth) {
        let intends = |record: &&Retirement| {
            record.status.capacity.as_ref().is_some_and(|c| c.group == group && c.raise == Raise::Intended)
        };
        let stored =
            truth.cluster.retirements().filter(intends).map(|r| (r.instance.clone(), r.status.started_at));
        let just_lost = (self.capacity.intents.iter())
            .filter(|(id, (of, _))| of == group && self.is_recent(self.record_lost_at(id)))
            .map(|(id, (_, started_at))| (id.clone(), *started_at));
        let attempts: Vec<_> = stored.chain(just_lost).collect();
        match attempts.into_iter().find(|attempt| !self.capacity.raised_for.contains(attempt)) {
            Some(attempt) => self.capacity.raised_for.push(attempt),
            None => self
                .report(Safety::NothingTwice, format_args!("raised {group} with no unspent intent stored")),
        }
    }

    /// What a terminate or a reboot needs, whatever else it does.
    fn act_on(&mut self, id: &InstanceId, deed: &str, gives_back: bool, truth: &Truth) -> Attempt {
        self.require_ours(id, deed, truth);
        let status = truth.status(id);
        let lately = self.lately(id);
        // An instance that has no Node, in a group that we have raised, may be the one that we added.
        let is_spare = gives_back
            && lately.dead.is_recent(self.now)
            && truth.account.group_of(id).is_some_and(|it| self.capacity.is_raised(&it.group.name));
        if !is_spare && !self.is_on_its_way(id, truth) {
            self.report(Safety::Budget, format_args!("{deed} {id}, which was not admitted"));
        }
        // The fault of a node that works may clear as its pods leave, and be back with the next ones.
        let admission =
            self.admissions.get(id).filter(|it| it.kind == CauseKind::Repair && it.ended_at.is_none());
        let was_working = admission.is_some_and(|it| {
            !lately.unready.within(self.now.duration_since(it.at) + SWEEP, self.now)
                || lately.troubled.within(self.now.duration_since(it.at) + SWEEP, self.now)
        });
        let is_needed = lately.unhealthy.is_recent(self.now) || (was_working && lately.closed.holds());
        let is_wanted = || {
            truth.cluster.retirement(id).is_some_and(|it| it.spec.requested_at.is_some())
                || lately.annotated.ever()
                || lately.scheduled.ever()
                || self.notices_of(id).next().is_some()
                || truth.cluster.rolls().next().is_some()
        };
        let is_justified = (is_needed && truth.rules(id).repair.mode == Mode::Act)
            || is_spare
            || self.is_forced_out(id, truth);
        if admission.is_some() && !is_justified && !is_wanted() {
            self.report(
                Safety::UnreadableIsNotAbsent,
                format_args!("{deed} {id} for a repair that it does not need"),
            );
        }
        (id.clone(), status.and_then(|status| status.started_at))
    }

    pub(super) fn terminate(&mut self, id: &InstanceId, decrement: bool, process: &str, truth: &Truth) {
        self.note_sizes(truth);
        let attempt = self.act_on(id, "terminated", decrement, truth);
        let group = truth.account.group_of(id).map(|scaling| &scaling.group);
        let stage = truth.account.machines.get(id).and_then(|machine| machine.stage());
        let refused = stage.is_some_and(|stage| stage.word().starts_with("Warmed"))
            || (decrement && group.is_none_or(|group| group.desired <= group.min));
        if refused {
            return;
        }
        self.require_drained(id, "terminated", process, truth);
        self.spare_volumes(id, None, "terminated", truth);
        self.require_recovered(id, decrement || group.is_none(), truth);
        if self.capacity.terminated.contains(&attempt) && stage != Some(Stage::Retained) {
            self.report(Safety::NothingTwice, format_args!("terminated {id} twice"));
        }
        self.capacity.terminated.push(attempt);
        let Some(group) = group.filter(|_| decrement) else { return };
        self.require_lease(process, "decremented a group", truth);
        let empty = self.admitted_for(id) == Some(CauseKind::Empty);
        let book = self.capacity.books.entry(group.name.clone()).or_default();
        book.size.0 = group.desired - 1;
        book.raised -= i64::from(!empty);
        book.taken_back += i64::from(empty && book.raised > 0);
        if book.raised < 0 && !book.raced {
            self.report(
                Safety::NothingTwice,
                format_args!("decremented {} for {id} against no raise", group.name),
            );
        }
    }

    pub(super) fn reboot(&mut self, id: &InstanceId, truth: &Truth) {
        let attempt = self.act_on(id, "rebooted", false, truth);
        let allowed =
            truth.rules(id).repair.actions.iter().filter(|action| **action == RepairAction::Reboot).count();
        if self.capacity.rebooted.iter().filter(|earlier| **earlier == attempt).count() >= allowed {
            self.report(Safety::NothingTwice, format_args!("rebooted {id} more often than the policy says"));
        }
        self.capacity.rebooted.push(attempt);
    }

    fn is_held_in_place(id: &InstanceId, truth: &Truth) -> bool {
        let is_marked = |node: &Node| {
            annotations::do_not_disrupt(node).is_some()
                || truth
                    .cluster
                    .pods_on(&node.name)
                    .any(|pod| pod.must_leave() && pod.do_not_disrupt.is_some())
        };
        truth.cluster.node_of(id).is_some_and(is_marked)
            || truth.cluster.local_volumes_on(id).next().is_some()
    }

    pub(super) fn leftover_capacity(&mut self, truth: &Truth) {
        for (name, scaling) in &truth.account.groups {
            let Some(book) = self.capacity.books.get(name).filter(|book| !book.raced) else { continue };
            // An unused replacement that a person's mark or a local volume keeps in place still has its debt on record.
            let waiting = truth.cluster.retirements().filter(|record| {
                record.status.has(CauseKind::Surplus)
                    && !record.status.is_finished()
                    && Self::is_held_in_place(&record.instance, truth)
            });
            let debts: Vec<_> = waiting
                .filter_map(|record| record.status.capacity.as_ref())
                .filter(|debt| debt.group == *name)
                .collect();
            let raised =
                book.raised - debts.iter().filter(|debt| debt.raise == Raise::Confirmed).count() as i64;
            let lifted = if debts.is_empty() { book.lifted } else { 0 };
            // A node that stays cordoned needs its replacement.
            let cordoned = truth.account.members_of(name).map(|it| &it.instance.id);
            let cordoned = cordoned
                .filter(|id| !self.capacity.kept.contains_key(id) && self.may_stay_cordoned(id, truth));
            let kept =
                (cordoned.count() + self.capacity.kept.values().filter(|of| *of == name).count()) as i64;
            let is_left = raised > book.taken_back + kept || (lifted > 0 && !book.room_used && kept == 0);
            let is_left = is_left
                && !self.are_debts_lost()
                && !self.was_refused_for_good(&["resize", "terminate_member", "complete"]);
            if is_left && !scaling.group.is_torn_down() {
                let what =
                    format_args!("left {name} with its capacity {raised:+} and its maximum {lifted:+}");
                self.report(Safety::ExactUndo, what);
            }
        }
    }
}

fn is_last_healthy_target(id: &InstanceId, truth: &Truth) -> bool {
    truth.account.target_groups.values().any(|group| {
        let healthy = group.targets().into_iter().filter(|target| target.state == TargetState::Healthy);
        healthy.map(|target| target.instance).eq([id.clone()])
    })
}
