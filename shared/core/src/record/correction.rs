//! Dates and counts that the schema accepts and Offramp never stores, as a hand edit or a restore can leave them.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};

use super::{EntryKind, RetirementStatus};
use crate::{minutes, text::some_of};

/// How far ahead a stored time may be. It is far more than the functions' clocks differ by.
const CLOCK_SKEW: SignedDuration = minutes(5);
const DAY: SignedDuration = minutes(24 * 60);
const LARGEST_COUNT: u32 = 1_000_000_000;

struct Corrections {
    now: Timestamp,
    fields: BTreeSet<&'static str>,
}

impl Corrections {
    fn times<'a>(
        &mut self,
        field: &'static str,
        times: impl IntoIterator<Item = &'a mut Timestamp>,
        ahead: SignedDuration,
    ) {
        let possible = Timestamp::UNIX_EPOCH..=self.now + ahead + CLOCK_SKEW;
        for at in times.into_iter().filter(|at| !possible.contains(at)) {
            *at = self.now;
            self.fields.insert(field);
        }
    }

    fn past<'a>(&mut self, field: &'static str, times: impl IntoIterator<Item = &'a mut Timestamp>) {
        self.times(field, times, SignedDuration::ZERO);
    }

    fn counts<'a>(
        &mut self,
        field: &'static str,
        counts: impl IntoIterator<Item = &'a mut u32>,
        instead: u32,
    ) {
        for count in counts.into_iter().filter(|count| **count > LARGEST_COUNT) {
            *count = instead;
            self.fields.insert(field);
        }
    }
}

impl RetirementStatus {
    /// Replaces values that would overflow a sum or make a wait endless, and says so on the timeline.
    /// Returns whether there were any.
    pub fn correct(&mut self, now: Timestamp) -> bool {
        let mut fix = Corrections { now, fields: BTreeSet::new() };
        fix.past("startedAt", &mut self.started_at);
        fix.past("finishedAt", &mut self.finished_at);
        fix.past("outcomeAt", &mut self.outcome_at);
        fix.past("terminatingAt", &mut self.terminating_at);
        fix.past("nodelessAt", &mut self.nodeless_at);
        fix.past("unreadySince", &mut self.unready_since);
        fix.past("completionWaitSince", &mut self.completion_wait_since);
        fix.past(
            "recovery",
            self.recovery.iter_mut().flat_map(|it| [&mut it.waiting_since, &mut it.settled_at]).flatten(),
        );
        fix.past("lookedAt", &mut self.looked_at);
        // Nothing shows that a wake-up is under way, so the sweep is to send one at once.
        self.looked_at.take_if(|_| fix.fields.contains("lookedAt"));
        fix.past("blockedSince", &mut self.blocked_since);
        fix.times("deadline", &mut self.deadline, DAY * 3_650);
        fix.past("termination", self.termination.iter_mut().map(|call| &mut call.at));
        fix.past("failing", self.failing.iter_mut().map(|call| &mut call.since));
        fix.past("timeline", self.timeline.iter_mut().map(|entry| &mut entry.at));
        for cause in &mut self.causes {
            fix.past("causes", [&mut cause.at]);
            fix.times(
                "causes",
                &mut cause.deadline,
                if cause.kind.is_interruption() { DAY } else { DAY * 200_000 },
            );
            let hooks = cause.hook.iter_mut();
            fix.past(
                "causes",
                hooks.flat_map(|h| [&mut h.seen_at, &mut h.heartbeat_at, &mut h.settled_at]).flatten(),
            );
        }
        for closed in &mut self.closed_causes {
            fix.past("closedCauses", [&mut closed.closed_at]);
            fix.times("closedCauses", &mut closed.retry_at, DAY);
        }
        for attempt in &mut self.earlier_episodes {
            fix.past(
                "earlierEpisodes",
                [&mut attempt.started_at, &mut attempt.finished_at].into_iter().flatten(),
            );
        }
        if let Some(rung) = &mut self.rung {
            fix.past("rung", &mut rung.tried_at);
            fix.counts("rung", [&mut rung.index], 0);
        }
        if let Some(capacity) = &mut self.capacity {
            fix.past("capacity", [&mut capacity.changed_at]);
            // An impossible size matches no group, so nothing is scaled down because of it.
            let sizes = [&mut capacity.desired_before, &mut capacity.max_before, &mut capacity.max_unlifted];
            fix.counts("capacity", sizes.into_iter().chain(&mut capacity.desired_unraised), LARGEST_COUNT);
        }
        if let Some(drain) = &mut self.drain {
            fix.past("drain", [&mut drain.started_at, &mut drain.progress_at]);
            fix.past("drain", [&mut drain.first_eviction_at, &mut drain.drained_at].into_iter().flatten());
            fix.counts(
                "drain",
                [&mut drain.pods, &mut drain.remaining].into_iter().chain(drain.returns.values_mut()),
                0,
            );
            fix.counts("drain", [&mut drain.forced], 1);
        }
        if self.token.take_if(|token| token.sequence > LARGEST_COUNT.into()).is_some() {
            fix.fields.insert("token");
        }
        if self.last_entry() > LARGEST_COUNT || self.notified > self.last_entry() {
            self.timeline.iter_mut().zip(1..).for_each(|(entry, number)| entry.number = number);
            self.notified = self.timeline.len() as u32;
            fix.fields.insert("notified");
        }
        if !fix.fields.is_empty() {
            let fields = some_of(fix.fields.iter().map(|field| format!("status.{field}")));
            let message = format!("corrected an impossible date or count in the Retirement: {fields}");
            self.edit(|status| status.note(EntryKind::Warning, message, now).number);
        }
        !fix.fields.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{Drain, Token};

    #[test]
    fn impossible_values_are_replaced_once_and_reported() {
        let now: Timestamp = "2026-03-01T00:00:00Z".parse().unwrap();
        let mut status = RetirementStatus {
            finished_at: Some(Timestamp::MAX),
            drain: Some(Drain { pods: u32::MAX, ..Drain::begin(Timestamp::MIN) }),
            token: Some(Token { sequence: u64::MAX, id: "stuck".into() }),
            notified: u32::MAX,
            ..RetirementStatus::default()
        };
        assert!(status.correct(now));
        assert_eq!(
            (status.finished_at, &status.drain, &status.token),
            (Some(now), &Some(Drain::begin(now)), &None)
        );
        assert!(status.timeline[0].message.contains("status.finishedAt") && status.notified == 0);
        assert!(!status.correct(now));
    }
}
