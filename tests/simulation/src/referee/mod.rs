//! The safety rules, checked against what is true in the world. Nothing here calls a planner of the engine's.

mod admissions;
mod capacity;
mod containment;
mod drains;
mod duties;
mod harm;
mod messages;
mod node_changes;
mod progress;
mod sight;
mod truth;
mod upgrades;
mod workloads;
mod write;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use offramp_core::{
    InstanceId, SignedDuration, Timestamp, notice::Notice, ownership::Scope, seconds, summary::FLEET_LEASE,
};
use offramp_engine::{Api, ApiErrorKind};
use offramp_sim::{Actor, Journal};
pub(crate) use truth::Truth;
pub(crate) use write::Write;

use crate::{InjectedFault, faults::Request};

/// The longest that can lie between a fresh read and the write that rests on it: a stale answer, then slow calls.
const FRESH: SignedDuration = seconds(20);
/// The engine compares its own clock with a time that someone else wrote.
const CLOCK_SKEW: SignedDuration = seconds(3);

/// The engine tries a refused write for 30 minutes, by a clock that may be off.
const LASTING_REFUSAL: SignedDuration = seconds(29 * 60);

/// The rules, numbered as in the architecture page.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Safety {
    OnlyOurs = 1,
    UnreadableIsNotAbsent,
    DrainedBeforeRelease,
    Identity,
    PdbsHold,
    Budget,
    NothingTwice,
    ExactUndo,
    NoMessageLost,
    EverythingEnds,
    WorkloadsSurvive,
    TrueRecord,
    Contained,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Violation {
    pub at: Timestamp,
    pub rule: Safety,
    pub what: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "rule {} ({:?}) at {}: {}",
            self.rule as u8,
            self.rule,
            self.at.strftime("%T%.3f"),
            self.what
        )
    }
}

/// A notice on the events queue.
#[derive(Debug, Clone)]
struct Told {
    notice: Notice,
    arrives_at: Timestamp,
}

pub(crate) struct Referee {
    pub scope: Scope,
    pub violations: Vec<Violation>,
    /// When anything but a Lease was last written.
    pub written_at: Timestamp,
    pub capacity: capacity::Ledger,
    admissions: admissions::Ledger,
    containment: containment::Ledger,
    duties: duties::Ledger,
    harm: harm::Ledger,
    sight: sight::Ledger,
    marks: node_changes::Ledger,
    messages: messages::Ledger,
    progress: progress::Ledger,
    upgrades: upgrades::Upgrades,
    workloads: workloads::Ledger,
    /// Every notice that reached the events queue.
    notices: Vec<Told>,
    /// When each of these was last seen to be so.
    lately: BTreeMap<InstanceId, truth::Lately>,
    teardown_at: Option<Timestamp>,
    unpaused_at: Timestamp,
    /// Calls that went unanswered.
    failures: Vec<(Timestamp, Api, InjectedFault)>,
    /// When AWS last failed a call or was slow with one.
    cloud_troubled_at: Option<Timestamp>,
    /// When any call last failed or was slow, or a process was killed.
    troubled_at: Option<Timestamp>,
    /// The first and the last time that each write was refused, by its name.
    refusals: BTreeMap<&'static str, (Timestamp, Timestamp)>,
    journal: Journal,
    now: Timestamp,
    reported: BTreeSet<String>,
}

impl Referee {
    pub fn new(scope: Scope, journal: Journal, now: Timestamp) -> Self {
        Self {
            scope,
            violations: Vec::new(),
            written_at: now,
            capacity: Default::default(),
            admissions: Default::default(),
            containment: Default::default(),
            duties: Default::default(),
            harm: Default::default(),
            sight: Default::default(),
            refusals: Default::default(),
            troubled_at: None,
            marks: Default::default(),
            messages: Default::default(),
            progress: Default::default(),
            upgrades: Default::default(),
            workloads: Default::default(),
            notices: Vec::new(),
            lately: BTreeMap::new(),
            teardown_at: None,
            unpaused_at: now,
            failures: Vec::new(),
            cloud_troubled_at: None,
            journal,
            now,
            reported: BTreeSet::new(),
        }
    }

    pub fn report(&mut self, rule: Safety, what: impl fmt::Display) {
        let violation = Violation { at: self.now, rule, what: what.to_string() };
        if self.reported.insert(violation.what.clone()) {
            self.journal.note(self.now, Actor::Outside, None, format_args!("BROKEN: {violation}"));
            self.violations.push(violation);
        }
    }

    pub fn saw_fault(&mut self, request: Request, fault: InjectedFault, at: Timestamp) {
        if request.api == Api::Cloud && (fault.is_failure() || matches!(fault, InjectedFault::Slow(_))) {
            self.cloud_troubled_at = Some(at);
        }
        if fault.is_failure() {
            self.failures.push((at, request.api, fault));
        }
        if fault.is_failure() || matches!(fault, InjectedFault::Slow(_)) {
            self.troubled_at = Some(at);
        }
        if request.is_write && fault == InjectedFault::Fail(ApiErrorKind::Refused) {
            self.refusals.entry(request.name).or_insert((at, at)).1 = at;
            self.note_refusal(request, at);
        }
    }

    /// Processes were killed between two calls.
    pub fn saw_kill(&mut self, at: Timestamp) {
        self.failures.push((at, Api::Cluster, InjectedFault::CrashBefore));
        self.troubled_at = Some(at);
    }

    /// One of these writes was refused for as long as the engine tries any.
    fn was_refused_for_good(&self, names: &[&str]) -> bool {
        let spans = names.iter().filter_map(|name| self.refusals.get(name));
        spans.into_iter().any(|(first, last)| last.duration_since(*first) >= LASTING_REFUSAL)
    }

    fn failed_between(&self, from: Timestamp, to: Timestamp) -> bool {
        self.failures.iter().rev().take_while(|(at, ..)| *at >= from).any(|(at, ..)| *at <= to)
    }

    /// The cluster was failing calls at that time.
    fn was_unrecordable(&self, then: Timestamp) -> bool {
        let near = self.failures.iter().rev().take_while(|(at, ..)| *at >= then - FRESH);
        near.into_iter().any(|(at, api, fault)| *at <= then && *api == Api::Cluster && !fault.is_crash())
    }

    fn notices_of<'a>(&'a self, id: &'a InstanceId) -> impl Iterator<Item = &'a Told> {
        self.notices.iter().filter(move |told| told.notice.instance == *id)
    }

    fn failures_since(&self, since: Timestamp) -> impl Iterator<Item = (Api, InjectedFault)> {
        self.failures
            .iter()
            .rev()
            .take_while(move |(at, ..)| *at >= since)
            .map(|(_, api, fault)| (*api, *fault))
    }

    fn is_recent(&self, at: Option<Timestamp>) -> bool {
        at.is_some_and(|at| self.now <= at + FRESH)
    }

    /// Judges a write that is about to take effect.
    pub fn judge(&mut self, write: Write, process: &str, truth: &Truth) {
        self.now = truth.account.now();
        self.note_damage(truth);
        if !matches!(write, Write::StoreLease(_)) {
            self.written_at = self.now;
        }
        match write {
            Write::ChangeNode(from, to) => self.change_node(from, to, truth),
            Write::DeleteNode(node) => self.delete_node(node, truth),
            Write::Evict(pod) => self.evict(pod, truth),
            Write::SetDetached(pod, is_detached) => self.set_detached(pod, is_detached, truth),
            Write::Launch(group, zone) => self.launch(group, zone, process, truth),
            Write::DeletePod(pod, grace) => self.delete_pod(pod, grace, truth),
            Write::Scale(from, replicas) => self.scale(from, replicas, truth),
            Write::StoreRetirement(record) => self.store(record, process, truth),
            Write::DeleteRetirement(record) => self.forget(record, truth),
            Write::Heartbeat(hook) => self.touch_hook(hook, truth),
            Write::Complete(hook, result) => self.complete(hook, result, process, truth),
            Write::Resize(group, size) => self.resize(group, size, process, truth),
            Write::TerminateMember(id, decrement) => self.terminate(id, decrement, process, truth),
            Write::TerminateInstance(id) => self.terminate(id, false, process, truth),
            Write::Reboot(id) => self.reboot(id, truth),
            Write::CreateRoll(spec) => self.check_new_roll(spec, truth),
            Write::StoreRoll(roll) => self.check_roll(roll, truth),
            Write::StoreLease(lease)
                if lease.name == FLEET_LEASE
                    && lease.holder.is_none()
                    && truth.cluster.lease(FLEET_LEASE).is_some_and(|was| was.note != lease.note) =>
            {
                self.containment.swept_at = Some(self.now);
            }
            Write::DeleteRoll(_) | Write::StoreLease(_) | Write::RecordEvent(_) | Write::Wake(..) => {}
        }
    }

    /// Looks at the world. Unless its machines, nodes or pods have `changed`, only messages and records have.
    pub fn observe(&mut self, truth: &Truth, changed: bool) {
        self.now = truth.account.now();
        if changed {
            self.note_conditions(truth);
            self.note_sizes(truth);
            self.watch_removals(truth);
            self.watch_workloads(truth);
        }
        self.note_damage(truth);
        self.note_policy(truth);
        self.read_queues(truth);
        self.watch_hooks(truth);
        self.watch_waits(truth);
        self.watch_cordons(truth);
        self.watch_repairs(truth);
        self.watch_neighbours(truth);
    }

    /// Once all is quiet, nothing of ours may be left.
    pub fn inspect_leftovers(&mut self, truth: &Truth) {
        self.leftover_changes(truth);
        self.leftover_pods(truth);
        self.leftover_capacity(truth);
    }
}
