//! Which timeline entries become notifications, and which of those someone should look at.

use super::{
    Entry, EntryKind, Outcome, Record, Status,
    blocker::{Blocker, Reason, Step},
    notification::{Notification, NotificationKind, names_a_fix},
};
use crate::CauseKind;

impl Entry {
    /// Whether it reports harm to pods, their data or a workload, or a `GaveUp`. Those are notified at once.
    pub fn is_harm(&self) -> bool {
        self.kind == EntryKind::Forced
            || self.outcome.is_some_and(|it| it.is_harmful() || it == Outcome::GaveUp)
    }

    fn notification_kind(&self) -> Option<NotificationKind> {
        match (self.kind, self.outcome) {
            (EntryKind::Started, _) => Some(NotificationKind::Started),
            (EntryKind::Blocked, _) => Some(NotificationKind::Blocked),
            (EntryKind::Forced, _) => Some(NotificationKind::Forced),
            (EntryKind::Finding | EntryKind::Warning, _) | (_, Some(Outcome::Reported)) => {
                Some(NotificationKind::Finding)
            }
            (_, Some(Outcome::GaveUp | Outcome::NeverJoined)) => Some(NotificationKind::GaveUp),
            // Every launch would otherwise be announced.
            (_, Some(Outcome::Joined) | None) => None,
            (_, Some(Outcome::Survived)) if self.cause == Some(CauseKind::LaunchHook) => None,
            (_, Some(_)) => Some(NotificationKind::Finished),
        }
    }
}

impl Record {
    /// Returns a notification for each timeline entry that needs one and has not had it.
    pub fn untold(&self) -> Vec<Notification> {
        let status = &self.status;
        let told = |entry: &Entry| {
            let kind = entry.notification_kind()?;
            let is_pressed = entry.cause.is_some_and(CauseKind::is_involuntary);
            let deadline = status.involuntary_deadline(entry.at).filter(|_| is_pressed);
            Some(Notification {
                kind,
                at: entry.at,
                message: entry.message.clone(),
                instance: Some(self.instance.clone()),
                node: status.node.clone(),
                group: status.group.clone(),
                cause: entry.cause,
                deadline: deadline.map(|deadline| deadline.at),
                outcome: entry.outcome,
                blockers: if kind == NotificationKind::Blocked {
                    status.blockers.clone()
                } else {
                    Vec::new()
                },
                important: status.is_important(entry),
                headline: None,
            })
        };
        // A cancellation or a recovery is notified only if something earlier in its attempt was.
        let is_news = |(index, entry): &(usize, &Entry)| {
            let mut attempt =
                status.timeline[..*index].iter().rev().take_while(|e| e.kind != EntryKind::Finished);
            !matches!(entry.outcome, Some(Outcome::Cancelled | Outcome::Recovered))
                || attempt.any(|earlier| earlier.notification_kind().is_some())
        };
        let new = status.timeline.iter().enumerate().filter(|(_, entry)| entry.number > status.notified);
        new.filter(is_news).filter_map(|(_, entry)| told(entry)).collect()
    }
}

impl Status {
    /// Whether someone should look at the entry now. Of several entries about one matter, only one is important.
    fn is_important(&self, entry: &Entry) -> bool {
        match (entry.kind, entry.outcome) {
            (EntryKind::Blocked, _) => {
                self.entries_after(entry.number).all(|later| later.kind != EntryKind::Blocked)
                    && self.blockers.iter().any(|blocker| self.needs_a_person(blocker))
            }
            (EntryKind::Forced, _) => self.stops_serving_pods(entry),
            (EntryKind::Finding | EntryKind::Warning, _) => names_a_fix(&entry.message),
            // The Roll says so when it halts or ends.
            (_, Some(Outcome::GaveUp | Outcome::LeftCordoned)) => entry.cause != Some(CauseKind::Roll),
            (_, Some(Outcome::Forced)) => !self.has_reported_all_harm(entry),
            (_, Some(outcome)) => outcome.is_harmful() || outcome == Outcome::NeverJoined,
            (_, None) => false,
        }
    }

    fn needs_a_person(&self, blocker: &Blocker) -> bool {
        let passes = blocker.next.is_some_and(|next| next.step == Step::GoOn);
        // The attempt that failed on the image has been reported.
        let is_known = blocker.reason == Reason::ImageFailed && self.failed_image.is_some();
        blocker.reason.needs_attention() && !passes && !is_known
    }

    /// Whether a `Forced` entry may have stopped pods that served. Those of a dead node, which the ending names, did
    /// not. Nor did those that had failed on a replacement which is being removed.
    fn stops_serving_pods(&self, entry: &Entry) -> bool {
        self.drain.as_ref().is_none_or(|drain| {
            let had_failed = entry.cause == Some(CauseKind::Surplus)
                && !drain.last_call
                && drain.disrupted_pods.is_empty();
            let is_of_dead_node = drain.dead_node && drain.drained_at == Some(entry.at);
            !had_failed && !is_of_dead_node
        })
    }

    /// Whether the attempt's `Forced` entries have named all the harm that its ending does.
    fn has_reported_all_harm(&self, ending: &Entry) -> bool {
        let is_last = self.is_finished() && self.entries_after(ending.number).all(|it| it.outcome.is_none());
        let Some(drain) = self.drain.as_ref().filter(|_| is_last) else { return false };
        let earlier = self.timeline.iter().rev().filter(|entry| entry.number < ending.number);
        let forced = earlier.take_while(|it| it.outcome.is_none()).filter(|it| it.kind == EntryKind::Forced);
        let reported: u64 = forced.filter_map(|entry| entry.pods).map(u64::from).sum();
        drain.has_lost_nothing() && reported >= u64::from(drain.forced) + drain.disrupted_pods.len() as u64
    }
}
