//! The safety rules, checked against what is true in the world. It calls none of the product's own rules.

mod admissions;
mod capacity;
mod checks;
mod containment;
mod drains;
mod duties;
mod harm;
mod messages;
mod moves;
mod node_changes;
mod node_claims;
mod node_group_updates;
mod progress;
mod races;
mod rulebook;
mod sight;
mod stops;
mod terminations;
mod trouble;
mod truth;
mod upgrades;
mod workloads;
mod write;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use checks::Case;
pub(crate) use checks::add_counts;
pub use checks::{Allowance, Check, Count, Coverage};
use offramp_core::{
    InstanceId, SignedDuration, Timestamp,
    aws::{notice::Notice, ownership::Scope},
    fleet::summary::FLEET_LEASE,
    seconds,
};
use offramp_sim::{Actor, Journal};
pub(crate) use truth::Truth;
pub(crate) use write::Write;

/// The longest that can lie between a fresh read and the write that rests on it: a stale answer, then slow calls.
const FRESH: SignedDuration = seconds(20);
/// The engine compares its own clock with a time that someone else wrote.
const CLOCK_SKEW: SignedDuration = seconds(3);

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
    StopMeansStop,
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
    pub coverage: Coverage,
    capacity: capacity::Ledger,
    trouble: trouble::Ledger,
    admissions: admissions::Ledger,
    containment: containment::Ledger,
    duties: duties::Ledger,
    harm: harm::Ledger,
    sight: sight::Ledger,
    stops: stops::Ledger,
    marks: node_changes::Ledger,
    messages: messages::Ledger,
    moves: moves::Ledger,
    node_claims: node_claims::Ledger,
    progress: progress::Ledger,
    upgrades: upgrades::Upgrades,
    workloads: workloads::Ledger,
    /// Every notice that reached the events queue.
    notices: Vec<Told>,
    /// When each of these was last seen to be so.
    lately: BTreeMap<InstanceId, truth::Lately>,
    teardown_at: Option<Timestamp>,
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
            stops: Default::default(),
            coverage: Coverage::default(),
            trouble: Default::default(),
            marks: Default::default(),
            messages: Default::default(),
            moves: Default::default(),
            node_claims: Default::default(),
            progress: Default::default(),
            upgrades: Default::default(),
            workloads: Default::default(),
            notices: Vec::new(),
            lately: BTreeMap::new(),
            teardown_at: None,

            journal,
            now,
            reported: BTreeSet::new(),
        }
    }

    /// Counts a case, and reports it if it is a breach that nothing excuses.
    fn forbid(&mut self, case: impl Into<Case>, is_breach: bool, what: impl fmt::Display) {
        let Case { check, rule, allowance } = case.into();
        let count = self.coverage.checks.entry(check).or_default();
        *if allowance.is_some() { &mut count.excused } else { &mut count.judged } += 1;
        if !is_breach {
            return;
        }
        let violation = Violation { at: self.now, rule, what: what.to_string() };
        let heading = allowance.map_or("BROKEN".into(), |allowance| format!("allowed for {allowance:?}"));
        let is_news = self.reported.insert(format!("{heading}: {}", violation.what));
        if is_news {
            self.journal.note(self.now, Actor::Outside, None, format_args!("{heading}: {violation}"));
            match allowance {
                Some(allowance) => *count.let_pass.entry(allowance).or_default() += 1,
                None => self.violations.push(violation),
            }
        }
    }

    /// `obstacle` is what keeps a history from its end, if anything does.
    pub fn require_end(&mut self, obstacle: Option<String>) {
        self.forbid(Check::WorldSettles, obstacle.is_some(), obstacle.unwrap_or_default());
    }

    fn notices_of<'a>(&'a self, id: &'a InstanceId) -> impl Iterator<Item = &'a Told> {
        self.notices.iter().filter(move |told| told.notice.instance == *id)
    }

    fn is_recent(&self, at: Option<Timestamp>) -> bool {
        at.is_some_and(|at| self.now <= at + FRESH)
    }

    /// Judges a write that is about to take effect.
    pub fn judge(&mut self, write: Write, process: &str, truth: &Truth) {
        self.now = truth.account.now();
        self.note_damage(truth);
        self.saw_accepted(write.request());
        if !matches!(write, Write::StoreLease(_)) {
            self.written_at = self.now;
        }
        match write {
            Write::ChangeNode(from, to) => self.change_node(from, to, truth),
            Write::DeleteNode(node) => self.delete_node(node, process, truth),
            Write::CreateNodeClaim(manifest) => self.create_node_claim(manifest, process, truth),
            Write::DeleteNodeClaim(claim) => self.delete_node_claim(claim, process, truth),
            Write::Evict(pod) => self.evict(pod, truth),
            Write::SetDetached(pod, is_detached) => self.set_detached(pod, is_detached, truth),
            Write::Launch(group, zone, token) => self.launch(group, zone, token, process, truth),
            Write::DeletePod(pod, grace) => self.delete_pod(pod, grace, truth),
            Write::Scale(from, replicas) => self.scale(from, replicas, truth),
            Write::StoreRetirement(record) => self.store(record, process, truth),
            Write::DeleteRetirement(record) => self.forget(record, truth),
            Write::Heartbeat(hook) => self.touch_hook(hook, truth),
            Write::Complete(hook, result) => self.complete(hook, result, process, truth),
            Write::Resize(group, size) => self.resize(group, size, process, truth),
            Write::TerminateMember(id, decrement) => self.terminate(id, decrement, process, truth),
            Write::TerminateInstance(id) => self.terminate_through_ec2(id, process, truth),
            Write::Reboot(id) => self.reboot(id, process, truth),
            Write::PutParameter(name, image) => self.check_promotion(name, image, truth),
            Write::StartUpdate(request) => self.start_update(request, process, truth),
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
            self.watch_claims(truth);
            self.watch_moves(truth);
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
        self.require_real_waits(truth);
        self.leftover_changes(truth);
        self.leftover_pods(truth);
        self.leftover_capacity(truth);
        self.leftover_claims(truth);
    }
}
