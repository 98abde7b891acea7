//! How causes join and leave a record.

use jiff::Timestamp;

use super::{
    Cause, ClosedCause, EntryKind, Outcome, Record, State, Status,
    attempt::{RETRY_AFTER_CANCELLING, keep_last},
};
use crate::CauseKind;

const KEPT_CLOSED_CAUSES: usize = 20;
const KEPT_HEALTH_CAUSES: usize = 20;

impl Status {
    pub fn closed(&self, kind: CauseKind, key: &str) -> Option<&ClosedCause> {
        self.closed_causes.iter().find(|closed| closed.kind == kind && closed.key == key)
    }

    /// Returns when a cause that was given up or cancelled may be tried again, if that is still ahead.
    pub fn retry_at(&self, cause: &Cause, now: Timestamp) -> Option<Timestamp> {
        // A Roll itself tracks the instances that it has set aside.
        let closed = self.closed(cause.kind, &cause.key).filter(|_| cause.kind != CauseKind::Roll)?;
        closed.retry_at.filter(|retry_at| now < *retry_at)
    }

    /// Adds a cause to the set, beginning a new attempt if the last is over. Returns whether the record now
    /// has it: a late copy of a cause that has ended is dropped.
    ///
    /// A hook is never dropped by its date, because the caller has just seen that it still waits.
    pub fn add_cause(&mut self, cause: Cause, now: Timestamp) -> bool {
        if !self.is_finished()
            && let Some(known) = self.causes.iter_mut().find(|known| known.is_same(&cause))
            && known.merge(&cause)
        {
            return true;
        }
        let is_late = self.closed(cause.kind, &cause.key).is_some_and(|closed| cause.at <= closed.closed_at);
        // A real warning may have been on its way while a false alarm was closed.
        let is_due = self.outcome() == Some(Outcome::Survived)
            && cause.kind.is_interruption()
            && cause.deadline > Some(now);
        if cause.hook.is_none() && ((is_late && !is_due) || self.retry_at(&cause, now).is_some()) {
            return false;
        }
        if self.is_finished() {
            self.begin_attempt();
        }
        self.causes.retain(|known| !known.is_same(&cause));
        if !self.expects(cause.kind) {
            self.note(EntryKind::CauseAdded, cause.to_string(), now).cause = Some(cause.kind);
        }
        let starts_work = cause.kind.is_involuntary() || cause.hook.is_some();
        // A successor that had to wait for this instance's termination may get a node now.
        if cause.kind.is_involuntary() && !self.is_involuntary() {
            self.drain.iter_mut().for_each(|drain| drain.without_overlap.clear());
        }
        self.causes.push(cause);
        self.causes.sort_by(|a, b| (a.kind, &a.key, a.at).cmp(&(b.kind, &b.key, b.at)));
        self.drop_surplus_health_cause();
        if starts_work {
            self.reopen();
            self.start(now);
        }
        true
    }

    /// Whether a cause of this kind only confirms a termination that Offramp has asked for or agreed to.
    fn expects(&self, kind: CauseKind) -> bool {
        match kind {
            CauseKind::TerminateHook => self.termination.is_some(),
            CauseKind::InstanceDown => self.termination.is_some() || self.is_let_go(),
            _ => false,
        }
    }

    /// Drops the Health cause that is due last if there are too many. One replacement resolves them all.
    fn drop_surplus_health_cause(&mut self) {
        let health = || self.causes.iter().enumerate().filter(|(_, cause)| cause.kind == CauseKind::Health);
        let last = health().max_by_key(|(_, cause)| (cause.deadline, cause.at)).map(|(index, _)| index);
        if let Some(index) = last.filter(|_| health().count() > KEPT_HEALTH_CAUSES) {
            self.causes.remove(index);
        }
    }

    pub fn close(&mut self, cause: &Cause, closed_at: Timestamp, retry_at: Option<Timestamp>) {
        let closed_at =
            self.closed(cause.kind, &cause.key).map_or(closed_at, |old| old.closed_at.max(closed_at));
        self.closed_causes.retain(|closed| closed.kind != cause.kind || closed.key != cause.key);
        self.closed_causes.push(ClosedCause {
            kind: cause.kind,
            key: cause.key.clone(),
            closed_at,
            retry_at,
        });
        keep_last(&mut self.closed_causes, KEPT_CLOSED_CAUSES);
    }

    /// Takes causes out of the set. If the retirement ran for them alone, it ends with this outcome.
    pub fn withdraw(&mut self, which: impl Fn(&Cause) -> bool, outcome: Outcome, why: &str, now: Timestamp) {
        self.withdraw_until(which, outcome, why, now, None);
    }

    fn withdraw_until(
        &mut self,
        which: impl Fn(&Cause) -> bool,
        outcome: Outcome,
        why: &str,
        now: Timestamp,
        retry_at: Option<Timestamp>,
    ) {
        let (gone, kept): (Vec<_>, Vec<_>) = self.causes.iter().cloned().partition(|cause| which(cause));
        let Some(first) = gone.first() else { return };
        self.cause.get_or_insert(first.kind);
        self.causes = kept;
        for cause in &gone {
            self.close(cause, now, retry_at);
        }
        if self.is_finished() {
            return;
        }
        let goes_on = self.is_involuntary()
            || self.termination.is_some()
            || (self.terminating_at.is_some() && !first.kind.is_involuntary())
            || self.causes.iter().any(|cause| cause.open_hook().is_some())
            || (self.started_at().is_none() && !self.causes.is_empty())
            || (!first.kind.is_involuntary() && self.admitted_for().is_some_and(|kind| self.has(kind)));
        if goes_on {
            self.note(
                EntryKind::CauseEnded,
                format!("no longer a reason to retire the node: {first}, because {why}"),
                now,
            )
            .cause = Some(first.kind);
        } else {
            self.conclude(outcome, why, now);
        }
    }
}

impl Record {
    /// Acts on what people have changed in the spec. Values are compared, not clocks, as theirs may be wrong.
    pub fn observe_spec(&mut self, now: Timestamp) {
        let (spec, status) = (&self.spec, &mut self.status);
        let requested = spec.requested_at.filter(|_| spec.requested_at != status.observed_spec.requested_at);
        let cancelled = spec.cancelled_at.filter(|_| spec.cancelled_at != status.observed_spec.cancelled_at);
        if let State::CleaningUp(_, ending) | State::Finished { ending, .. } = &mut status.state
            && cancelled.is_some()
            && ending.outcome == Outcome::LeftCordoned
        {
            (ending.outcome, ending.reason) = (Outcome::Cancelled, Some("cancelled by request".into()));
            status.causes.retain(|cause| cause.kind.queues());
        }
        if cancelled.is_some() {
            let cancellable = |cause: &Cause| cause.kind.queues() && cause.kind != CauseKind::Surplus;
            let retry_at = Some(now + RETRY_AFTER_CANCELLING);
            status.withdraw_until(cancellable, Outcome::Cancelled, "cancelled by request", now, retry_at);
        }
        if requested > cancelled {
            status.closed_causes.retain(|closed| closed.kind != CauseKind::Manual || !closed.key.is_empty());
            let cause =
                Cause { by: spec.requester().map(Into::into), ..Cause::new(CauseKind::Manual, "", now) };
            status.add_cause(
                spec.reason.as_deref().map_or(cause.clone(), |reason| cause.with_detail(reason)),
                now,
            );
        }
        if cancelled.is_some() && status.is_blank() {
            // It was withdrawn before any sweep saw it, and whoever asked still waits for an end.
            status.conclude(Outcome::Cancelled, "cancelled by request", now);
        }
        status.observed_spec = spec.clone();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{InstanceId, seconds};

    fn at(second: i64) -> Timestamp {
        Timestamp::UNIX_EPOCH + seconds(second)
    }

    #[test]
    fn late_news_that_a_departed_instance_is_down_begins_no_attempt() {
        let mut status = Status::default();
        status.add_cause(spot(0), at(0));
        status.conclude(Outcome::Drained, "it went", at(130));
        status.finish(at(130));
        assert!(!status.add_cause(Cause::new(CauseKind::InstanceDown, "", at(120)), at(131)));
        assert!(status.is_finished());
    }

    fn spot(second: i64) -> Cause {
        Cause { deadline: Some(at(second + 120)), ..Cause::new(CauseKind::Spot, "", at(second)) }
    }

    #[test]
    fn order_and_duplicates_do_not_matter() {
        let causes = [spot(5), Cause::new(CauseKind::Rebalance, "", at(0)), spot(1), spot(5)];
        let (mut forward, mut backward) = (Status::default(), Status::default());
        for (first, last) in causes.iter().zip(causes.iter().rev()) {
            forward.add_cause(first.clone(), at(9));
            backward.add_cause(last.clone(), at(9));
        }
        assert_eq!(forward.causes, backward.causes);
        assert_eq!(forward.causes[0].deadline, Some(at(121)));
        assert_eq!(forward.timeline.iter().filter(|entry| entry.kind == EntryKind::Started).count(), 1);
    }

    fn after_a_false_alarm() -> Status {
        let mut status = Status::default();
        status.add_cause(spot(0), at(0));
        status.withdraw(|_| true, Outcome::Survived, "outlived", at(500));
        status.finish(at(501));
        status
    }

    #[test]
    fn a_warning_that_was_on_its_way_as_a_false_alarm_ended_is_taken() {
        let mut status = after_a_false_alarm();
        assert!(status.add_cause(spot(498), at(502)) && status.is_active());
    }

    #[test]
    fn a_late_copy_is_dropped_and_a_new_notice_begins_a_new_attempt() {
        let mut status = after_a_false_alarm();
        assert!(!status.add_cause(spot(0), at(600)));
        assert!(status.add_cause(spot(700), at(700)));
        assert!(status.is_active() && status.outcome().is_none());
        assert_eq!(status.earlier_attempts[0].outcome, Some(Outcome::Survived));
    }

    #[test]
    fn a_record_stays_small_however_much_happens() {
        let mut status = Status::default();
        let name = |number| crate::kubernetes::ObjectName::new("n".repeat(63), format!("{number:063}"));
        for number in 0..1_000 {
            let health = Cause {
                deadline: Some(at(9_000 - number)),
                ..Cause::new(CauseKind::Health, format!("{number:0200}"), at(0))
            };
            status.add_cause(health, at(number));
            let pod = crate::kubernetes::Pod {
                name: name(number),
                uid: format!("{number:036}"),
                ..Default::default()
            };
            status.note_pods(&[&pod], at(number));
            status.note(EntryKind::Warning, "x".repeat(5_000), at(number));
        }
        assert_eq!(status.causes.iter().filter_map(|cause| cause.deadline).min(), Some(at(8_001)));
        let stored = serde_json::to_string(&super::super::RetirementStatus::from(status)).unwrap();
        assert!(stored.len() < 160 * 1024, "{}", stored.len());
    }

    #[test]
    fn cancelling_leaves_a_forced_cause_alone() {
        let mut record = Record::blank(InstanceId::numbered(1));
        record.spec.requested_at = Some(at(0));
        record.observe_spec(at(1));
        record.status.add_cause(spot(2), at(2));
        record.spec.cancelled_at = Some(at(3));
        record.observe_spec(at(4));
        assert_eq!(record.status.causes, [spot(2)]);
        assert_eq!(record.status.outcome(), None);
    }
}
