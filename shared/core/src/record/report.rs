//! What a record tells people: its timeline, blockers and summary fields.

use jiff::{SignedDuration, Timestamp};

use super::{Condition, Entry, EntryKind, Outcome, Status, attempt::keep_last};
use crate::{
    CauseKind,
    basics::time::whole_second,
    minutes,
    record::blocker::{Blocker, Reason},
    text::{clip, count, printable},
};

const KEPT_ENTRIES: usize = 60;
const KEPT_BLOCKERS: usize = 20;
/// How long an outage, or a blocker that has come back, lasts before it is reported.
const WORTH_TELLING_AFTER: SignedDuration = minutes(1);

impl Status {
    pub fn note(&mut self, kind: EntryKind, message: impl AsRef<str>, now: Timestamp) -> &mut Entry {
        keep_last(&mut self.timeline, KEPT_ENTRIES - 1);
        let entry = Entry {
            number: self.last_entry() + 1,
            at: now,
            kind,
            message: clip(&printable(message.as_ref()), 1_000),
            pods: None,
            cause: self.main_cause(),
            outcome: None,
        };
        self.timeline.push_mut(entry)
    }

    /// Adds a timeline entry, unless this attempt already has the same one.
    pub fn note_once(&mut self, kind: EntryKind, message: impl AsRef<str>, now: Timestamp) {
        let stored = clip(&printable(message.as_ref()), 1_000);
        if !self.this_attempt().any(|entry| entry.kind == kind && entry.message == stored) {
            self.note(kind, message, now);
        }
    }

    /// Merges in, from a status that lost a write conflict, the actions that no later reconcile could infer.
    pub fn keep_actions(&mut self, lost: &Self, after_entry: u32) {
        use EntryKind::{Cordoned, Evicting, OutOfService, Rebooted, Remedy, Undone};
        if self.started_at() != lost.started_at() {
            return;
        }
        self.keep_pods(lost);
        let mut is_first_eviction = false;
        if let Some((drain, lost)) = self.drain.as_mut().zip(lost.drain.as_ref()) {
            drain.keep_harm(lost);
            is_first_eviction = drain.first_eviction_at.is_none() && lost.first_eviction_at.is_some();
            drain.first_eviction_at = drain.first_eviction_at.or(lost.first_eviction_at);
            if is_first_eviction && lost.pods > drain.pods {
                (drain.pods, drain.remaining) = (lost.pods, lost.remaining);
            }
        }
        for entry in lost.entries_after(after_entry) {
            match entry.kind {
                Evicting if is_first_eviction => {
                    self.note(Evicting, &entry.message, entry.at).pods = entry.pods
                }
                Cordoned | OutOfService | Rebooted | Remedy | Undone => {
                    self.note_once(entry.kind, &entry.message, entry.at)
                }
                _ => {}
            }
        }
    }

    /// Returns the timeline entries after this number, for logs, Events and metrics.
    pub fn entries_after(&self, number: u32) -> impl Iterator<Item = &Entry> {
        self.timeline.iter().filter(move |entry| entry.number > number)
    }

    /// Notes that all entries so far have been considered for a notification.
    pub fn mark_notified(&mut self) {
        self.notified = self.last_entry();
    }

    pub fn has_untold_harm(&self) -> bool {
        self.entries_after(self.notified).any(Entry::is_harm)
    }

    /// Whether `fresh` differs from `self` only in `notified` and `reconciled_at`. If so, `ours` gets its `notified`.
    pub fn rebase_on_notified(&self, fresh: &Self, ours: &mut Self) -> bool {
        let is_same =
            *fresh == Self { notified: fresh.notified, reconciled_at: fresh.reconciled_at, ..self.clone() };
        if is_same {
            ours.notified = fresh.notified;
        }
        is_same
    }

    pub fn last_entry(&self) -> u32 {
        self.timeline.last().map_or(self.notified, |entry| entry.number)
    }

    /// Returns this attempt's timeline entries, newest first.
    pub(super) fn this_attempt(&self) -> impl Iterator<Item = &Entry> {
        self.timeline.iter().rev().take_while(|entry| entry.kind != EntryKind::Finished)
    }

    /// Returns the cause to report. A hook or state change that follows Offramp's own termination does not count.
    pub(super) fn main_cause(&self) -> Option<CauseKind> {
        let first = self.causes.first().map(|cause| cause.kind);
        let is_interrupted = first.is_some_and(CauseKind::is_interruption);
        let is_our_doing = !is_interrupted && (self.termination.is_some() || !self.is_involuntary());
        let ended_alone = self.cause.filter(|_| self.outcome().is_some() && !self.is_involuntary());
        self.admitted_for().filter(|_| is_our_doing).or(ended_alone).or(first).or(self.cause)
    }

    /// Replaces the blockers, and notes the first that needs a person and was not there before.
    pub fn set_blockers(&mut self, mut blockers: Vec<Blocker>, now: Timestamp) {
        blockers.sort_by(|a, b| (a.reason, &a.pod).cmp(&(b.reason, &b.pod)));
        let serious = blockers.iter().filter(|blocker| blocker.reason.needs_attention()).count();
        blockers.truncate(KEPT_BLOCKERS);
        let since = self.blocked_since.unwrap_or(now);
        self.blocked_since = (serious > 0).then_some(since);
        let is_outdated = serious > 0 && self.is_blocked_entry_outdated(since, now);
        let is_new =
            |blocker: &&Blocker| is_outdated || !self.blockers.iter().any(|old| old.is_same(blocker));
        if let Some(outage) = blockers.first().filter(|blocker| blocker.reason.is_outage()) {
            if now >= since + WORTH_TELLING_AFTER {
                self.note_once(EntryKind::Blocked, Blocker::new(outage.reason).to_string(), now);
            }
        } else if let Some(blocker) = blockers.iter().take(serious).find(is_new) {
            let others = if serious > 1 {
                format!(". Also blocked: {}", count(serious - 1, "other pod"))
            } else {
                String::new()
            };
            if is_outdated {
                self.note(EntryKind::Blocked, format!("{blocker}{others}"), now);
            } else {
                self.note_once(EntryKind::Blocked, format!("{blocker}{others}"), now);
            }
        }
        self.blockers = blockers;
    }

    /// Whether the last `Blocked` entry predates the block that began at `since`, or the cause that now sets a deadline.
    fn is_blocked_entry_outdated(&self, since: Timestamp, now: Timestamp) -> bool {
        let Some(last) = self.this_attempt().find(|entry| entry.kind == EntryKind::Blocked) else {
            return false;
        };
        let cause = self.main_cause();
        (last.at < since && now >= since + WORTH_TELLING_AFTER)
            || (cause != last.cause && cause.is_some_and(CauseKind::is_involuntary))
    }

    pub fn is_blocked_by(&self, reason: Reason) -> bool {
        self.blockers.iter().any(|blocker| blocker.reason == reason)
    }

    /// Brings the fields that kubectl shows in line with the rest. Call it before storing.
    pub fn summarise(&mut self, now: Timestamp) {
        (self.phase, self.cause) = (self.current_phase(), self.main_cause());
        // The hook that follows Offramp's own termination has a deadline too, but nothing is left to wait for.
        let is_over = self.is_finished() || (self.termination.is_some() && self.is_let_go());
        self.deadline = self.involuntary_deadline(now).filter(|_| !is_over).map(|deadline| deadline.at);
        self.message = match (self.blockers.first(), self.outcome_reason()) {
            (Some(blocker), _) => blocker.problem(),
            (None, Some(reason)) => printable(reason),
            (None, None) => String::new(),
        };
        let is_drained = self
            .drain
            .as_ref()
            .is_some_and(|drain| drain.drained_at.is_some() && drain.remaining == 0 && drain.is_clean())
            && self
                .outcome()
                .is_none_or(|outcome| matches!(outcome, Outcome::Drained | Outcome::LeftCordoned));
        let blocker = self.blockers.first().filter(|_| self.blocked_since.is_some());
        let phase = self.phase.to_string();
        let blocked_by = blocker.map_or(phase.clone(), |blocker| format!("{:?}", blocker.reason));
        let ending = self.outcome().filter(|_| self.is_finished()).map(|outcome| outcome.to_string());
        let finished_message = ending.as_ref().map_or("", |_| &self.message);
        let conditions = &mut self.conditions;
        Condition::set(conditions, "Drained", is_drained, &phase, "", now);
        Condition::set(
            conditions,
            "Blocked",
            blocker.is_some(),
            &blocked_by,
            blocker.map_or("", |_| &self.message),
            now,
        );
        Condition::set(
            conditions,
            "Finished",
            ending.is_some(),
            ending.as_ref().unwrap_or(&phase),
            finished_message,
            now,
        );
    }
}

impl Blocker {
    /// Whether both have the same reason and pod, whatever their details.
    pub fn is_same(&self, other: &Self) -> bool {
        self.reason == other.reason && self.pod == other.pod
    }
}

impl Condition {
    pub fn set(
        conditions: &mut Vec<Self>,
        kind: &str,
        holds: bool,
        reason: &str,
        message: &str,
        now: Timestamp,
    ) {
        let mut new = Self {
            kind: kind.into(),
            status: if holds { "True" } else { "False" }.into(),
            reason: reason.into(),
            message: message.into(),
            last_transition_time: whole_second(now),
        };
        match conditions.iter_mut().find(|condition| condition.kind == kind) {
            Some(old) => {
                if old.status == new.status {
                    new.last_transition_time = old.last_transition_time;
                }
                *old = new;
            }
            None => conditions.push(new),
        }
    }
}
