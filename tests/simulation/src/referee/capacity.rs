//! Every change to a group's size.

use std::collections::BTreeMap;

use offramp_core::{
    CauseKind, InstanceId, Timestamp,
    aws::TargetState,
    kubernetes::Node,
    minutes,
    record::{Outcome, Raise, Retirement, RetirementStatus},
    seconds,
};
use offramp_engine::{ApiErrorKind, Resize};
use offramp_sim::account::{Machine, Stage};

use super::{Allowance, Check, FRESH, Referee, Truth, admissions::SWEEP, races::Doubt, rulebook};

use crate::InjectedFault;

const TERMINATIONS: &[&str] = &["terminate_member", "terminate_instance"];

/// An instance, and when its attempt began.
pub(super) type Attempt = (InstanceId, Option<Timestamp>);

#[derive(Default)]
pub(super) struct Ledger {
    pub books: BTreeMap<String, Book>,
    pub raised_for: Vec<Attempt>,
    pub rebooted: Vec<Attempt>,
    pub terminated: Vec<Attempt>,
    /// The unused replacements that could not be retired.
    pub unretirable: Vec<InstanceId>,
    /// The instances whose presence leaves a group one larger, each with its group: those that were rightly left
    /// cordoned, whatever becomes of them later, and those whose record stayed unreadable.
    kept: BTreeMap<InstanceId, String>,
    /// The scale-ups that the latest stored records announce, by instance. One outlives a deletion of its record.
    intents: BTreeMap<InstanceId, (String, Option<Timestamp>)>,
}

#[derive(Default)]
pub(super) struct Book {
    /// The desired capacity and the maximum, as last seen or written.
    pub size: (u32, u32),
    /// What the engine has added to each and not given back.
    pub raised: i64,
    pub lifted: i64,
    /// Whoever shrinks a group that we have raised takes our raise back for us.
    pub taken_back: i64,
    /// The group has needed the room that we added to its maximum.
    room_used: bool,
    pub doubt: Doubt,
    /// When `LaunchInstances` last raised it. Reads may hide that for a moment.
    launched_at: Option<Timestamp>,
}

impl Ledger {
    /// The group may be larger than its owners made it.
    pub(super) fn is_raised(&self, group: &str) -> bool {
        self.books.get(group).is_some_and(|book| book.raised + book.doubt.instances > 0)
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
                let shrunk = i64::from(book.size.0.saturating_sub(size.0));
                book.taken_back += shrunk.min(book.raised.max(0));
                book.room_used |= book.lifted > 0 && size.0 > book.size.0;
                let by = book.size.0.abs_diff(size.0).max(book.size.1.abs_diff(size.1));
                book.size = size;
                self.note_anothers_resize(name, by.into());
            }
        }
        self.end_doubts(truth);
    }

    pub(super) fn store(&mut self, record: &Retirement, process: &str, truth: &Truth) {
        let (id, status, stored) =
            (&record.instance, &record.status, truth.cluster.retirement(&record.instance));
        if stored.and_then(|stored| stored.version.as_ref()) != record.version.as_ref() {
            return;
        }
        let is_unreadable = stored.is_some_and(|stored| stored.unreadable.is_some());
        self.forbid(
            Check::UnreadableIsKept,
            is_unreadable,
            format_args!("overwrote the unreadable record of {id}"),
        );
        self.note_added(record);
        self.note_ending(record, stored, truth);
        self.note_open_writes(record, truth);
        match status.capacity.as_ref().filter(|capacity| capacity.raise == Raise::Intended) {
            Some(it) => self.capacity.intents.insert(id.clone(), (it.group.clone(), status.started_at)),
            None => self.capacity.intents.remove(id),
        };
        let before = stored.map(|stored| &stored.status);
        let gives_up =
            status.outcome == Some(Outcome::GaveUp) && before.is_some_and(|it| it.outcome.is_none());
        self.require_patience(id, gives_up, truth);
        let finishes = status.is_finished() && !before.is_some_and(RetirementStatus::is_finished);
        if finishes {
            self.check_recovery_reported(record, truth);
        }
        if finishes || gives_up {
            self.note_unretirable_surplus(record, truth);
        }
        self.note_admission(record, process, truth);
        if !finishes {
            return;
        }
        self.check_outcome(record, truth);
        let is_needed_surplus =
            status.outcome == Some(Outcome::GaveUp) && self.is_last_healthy_target(id, truth);
        if self.may_stay_cordoned(id, truth) || is_needed_surplus {
            self.note_kept(id, truth);
        }
        self.capacity.unretirable.extend(is_needed_surplus.then(|| id.clone()));
        let is_known = truth.account.machines.contains_key(id) && self.is_ours(id, truth);
        if !status.outcome.is_some_and(Outcome::left) {
            self.progress.backed_out_at.insert(id.clone(), self.now);
        } else if is_known {
            self.forbid(
                Check::GoneIsGone,
                !self.lately(id).leaving.ever(),
                format_args!("took {id} for gone, and it is in service"),
            );
        }
    }

    pub(super) fn note_kept(&mut self, id: &InstanceId, truth: &Truth) {
        self.capacity.kept.extend(self.destination_of(id, truth).map(|pool| (id.clone(), pool)));
    }

    /// Its termination, or the deletion of its Node, has been refused for as long as the engine tries.
    pub(super) fn is_interminable(&self, id: &InstanceId, truth: &Truth) -> bool {
        self.was_refused_for_good(TERMINATIONS, id.as_str())
            || truth
                .cluster
                .node_of(id)
                .is_some_and(|node| self.was_refused_for_good(&["delete_node"], &node.name))
    }

    /// A drained node is not opened again because one call was refused: its pods would have to move back.
    fn require_patience(&mut self, id: &InstanceId, gives_up: bool, truth: &Truth) {
        let had_pods = !matches!(self.admitted_for(id), Some(CauseKind::Empty | CauseKind::Surplus) | None);
        let was_refused =
            self.last_refused_at(TERMINATIONS, id.as_str()).is_some_and(|at| self.now < at + seconds(2));
        if had_pods && was_refused && self.lately(id).closed.holds() {
            self.forbid(
                Check::RefusalIsRetried.unless(self.is_interminable(id, truth), Allowance::LastingRefusal),
                gives_up,
                format_args!("gave up the drained {id} when its termination was refused"),
            );
        }
    }

    /// An unused replacement stays if it has taken on pods that cannot be moved, has a hold, or a call for it is refused.
    fn note_unretirable_surplus(
        &mut self,
        Retirement { instance: id, status, .. }: &Retirement,
        truth: &Truth,
    ) {
        let admission =
            self.admissions.get(id).filter(|it| it.kind == CauseKind::Surplus && it.ended_at.is_none());
        let Some((admission, capacity)) = admission.zip(status.capacity.as_ref()) else { return };
        let is_refused =
            |it: &super::trouble::Trouble| it.fault == InjectedFault::Fail(ApiErrorKind::Refused);
        let is_held = !self.lately(id).empty.has_lasted(minutes(5), self.now)
            || self.has_debt(id, truth)
            || truth.cluster.node_of(id).is_some_and(rulebook::has_hold)
            || self.failures_of(id, admission.at.max(self.now - SWEEP)).any(is_refused);
        if is_held && status.outcome == Some(Outcome::GaveUp) && !self.capacity.unretirable.contains(id) {
            self.capacity.unretirable.push(id.clone());
            let book = self.capacity.books.entry(capacity.group.clone()).or_default();
            (book.taken_back, book.room_used) = (book.taken_back + 1, true);
        }
    }

    pub(super) fn forget(&mut self, record: &Retirement, truth: &Truth) {
        let stored =
            truth.cluster.retirement(&record.instance).filter(|stored| stored.version == record.version);
        let is_active = stored.is_some_and(|stored| stored.status.is_active());
        self.forbid(
            Check::ActiveRecordStays,
            is_active,
            format_args!("deleted the active record of {}", record.instance),
        );
    }

    pub(super) fn resize(&mut self, name: &str, size: Resize, process: &str, truth: &Truth) {
        self.note_sizes(truth);
        let Some(group) = truth.account.groups.get(name).map(|scaling| &scaling.group) else { return };
        let is_ours = self.tags_are_ours(&[&group.tags], true);
        self.forbid(Check::GroupIsOurs, !is_ours, format_args!("resized {name}, which is not ours"));
        if size.max.is_some() {
            self.forbid(
                Check::GroupIsOurs,
                rulebook::node_group(group).is_some(),
                format_args!("changed the maximum of the managed node group {name}"),
            );
        }
        self.require_lease(process, "resized a group", truth);
        self.require_maximum_kept(name, size.max.is_some_and(|max| max > group.max), truth);
        let max = size.max.unwrap_or(group.max);
        let desired = size.desired.unwrap_or(group.desired.min(max));
        if group.deleting || !(group.min..=max).contains(&desired) {
            return;
        }
        let (raise, lift) =
            (i64::from(desired) - i64::from(group.desired), i64::from(max) - i64::from(group.max));
        let book = self.capacity.books.entry(name.into()).or_default();
        let overwritten = book.doubt.overwrite(self.now);
        book.size = (desired, max);
        (book.raised, book.lifted) = (book.raised + raise, book.lifted + lift);
        let is_idle =
            size.desired.is_some() && raise == 0 && book.launched_at.is_none_or(|at| self.now > at + FRESH);
        let (excess, doubt) = (-book.raised.min(book.lifted), book.doubt.instances);
        let what = format!("set {name} from {}/{} to {desired}/{max}", group.desired, group.max);
        let is_raced = overwritten > 0 && raise.abs() <= overwritten + 1;
        self.forbid(
            Check::ResizeIsByOne.unless(is_raced, Allowance::CapacityRace),
            raise.abs() > 1 || is_idle,
            &what,
        );
        if raise < 0 || lift < 0 {
            self.require_raised(excess, doubt, &what);
        }
        if raise == 1 {
            self.attribute_raise(name, doubt > 0, truth);
        } else if raise == -1 {
            // No read can rule out a launch that lands just before the write.
            let counts = |m: &&Machine| {
                m.stage().is_some_and(Stage::is_capacity) && m.instance.launched_at + FRESH < self.now
            };
            self.forbid(
                Check::ShrinkNamesInstance.unless(is_raced, Allowance::CapacityRace),
                truth.account.members_of(name).filter(counts).count() > desired as usize,
                format_args!("shrank {name} without naming the instance"),
            );
        }
    }

    /// `excess` is how much more the engine has now taken from a group than it added.
    pub(super) fn require_raised(&mut self, excess: i64, doubt: i64, deed: &str) {
        let case = Check::OnlyRaiseIsReturned.unless(doubt > 0 && excess <= doubt, Allowance::CapacityRace);
        self.forbid(case, excess > 0, format_args!("{deed} against no raise"));
    }

    /// A launch counts as a raise when the desired capacity follows, by itself or by the engine's next write.
    pub(super) fn launch(&mut self, name: &str, zone: &str, token: &str, process: &str, truth: &Truth) {
        let scaling = truth.account.groups.get(name);
        let Some(scaling) = scaling.filter(|it| !it.launch_answers.contains_key(token)) else { return };
        let fails = scaling.launch_failure.is_some() || scaling.full_zones.iter().any(|full| full == zone);
        if !fails && !scaling.launch_is_uncounted {
            self.resize(name, Resize { desired: Some(scaling.group.desired + 1), max: None }, process, truth);
            self.capacity.books.entry(name.into()).or_default().launched_at = Some(self.now);
        }
    }

    fn attribute_raise(&mut self, group: &str, is_in_doubt: bool, truth: &Truth) {
        let intends = |record: &&Retirement| {
            record.status.capacity.as_ref().is_some_and(|c| c.group == group && c.raise == Raise::Intended)
        };
        let stored =
            truth.cluster.retirements().filter(intends).map(|r| (r.instance.clone(), r.status.started_at));
        let just_lost = (self.capacity.intents.iter())
            .filter(|(id, (of, _))| of == group && self.is_recent(self.record_lost_at(id)))
            .map(|(id, (_, started_at))| (id.clone(), *started_at));
        let attempts: Vec<_> = stored.chain(just_lost).collect();
        let unspent = attempts.into_iter().find(|attempt| !self.capacity.raised_for.contains(attempt));
        self.forbid(
            Check::RaiseIsIntended.unless(is_in_doubt, Allowance::CapacityRace),
            unspent.is_none(),
            format_args!("raised {group} with no unspent intent stored"),
        );
        unspent.iter().for_each(|(id, _)| self.note_raise_for(id));
        self.capacity.raised_for.extend(unspent);
    }

    pub(super) fn is_held_in_place(&self, id: &InstanceId, truth: &Truth) -> bool {
        let is_marked = |node: &Node| {
            self.is_left_alone(node)
                || truth
                    .cluster
                    .pods_on(&node.name)
                    .any(|pod| rulebook::must_leave(pod) && pod.do_not_disrupt.is_some())
        };
        truth.cluster.node_of(id).is_some_and(is_marked)
            || truth.cluster.local_volumes_on(id).next().is_some()
    }

    pub(super) fn leftover_capacity(&mut self, truth: &Truth) {
        for (name, scaling) in &truth.account.groups {
            let Some(book) =
                self.capacity.books.get(name).filter(|_| !rulebook::is_torn_down(&scaling.group))
            else {
                continue;
            };
            // An unused replacement that a person's mark or a local volume keeps in place still has its debt on record.
            let waiting = truth.cluster.retirements().filter(|record| {
                record.status.has(CauseKind::Surplus)
                    && !record.status.is_finished()
                    && self.is_held_in_place(&record.instance, truth)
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
            let lifted_for_nothing = if book.room_used || kept > 0 { 0 } else { lifted };
            let excess = (raised - book.taken_back - kept).max(lifted_for_nothing);
            let is_refused =
                |id: &InstanceId| self.was_refused_for_good(&["terminate_member", "complete"], id.as_str());
            let members = truth.account.machines.values().filter(|it| it.instance.group() == Some(name));
            let refused = members.filter(|it| is_refused(&it.instance.id)).count() as i64;
            let (doubt, forgotten) = (book.doubt.instances, self.forgotten_raises(name) as i64);
            let is_covered = excess <= doubt + forgotten + refused;
            let case = Check::CapacityIsReturned
                .unless(is_covered && doubt > 0, Allowance::CapacityRace)
                .unless(is_covered && forgotten > 0, Allowance::BothAccountsLost)
                .unless(
                    (is_covered && refused > 0) || self.was_refused_for_good(&["resize"], name),
                    Allowance::LastingRefusal,
                );
            self.forbid(
                case,
                excess > 0,
                format_args!("left {name} with its capacity {raised:+} and its maximum {lifted:+}"),
            );
        }
    }

    /// Whether a target group has no other healthy target that stays.
    fn is_last_healthy_target(&self, id: &InstanceId, truth: &Truth) -> bool {
        truth.account.target_groups.values().any(|group| {
            let healthy = group.targets().into_iter().filter(|target| target.state == TargetState::Healthy);
            let staying =
                healthy.map(|it| it.instance).filter(|it| it == id || self.admitted_for(it).is_none());
            staying.eq([id.clone()])
        })
    }
}
