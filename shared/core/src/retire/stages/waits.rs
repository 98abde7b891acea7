//! The waits around the evictions, for load balancers, volumes and agents. A deadline shortens each.

use jiff::{SignedDuration, Timestamp};

use crate::{
    blocker::{Blocker, Reason, Step},
    objects::{Node, ObjectName, Volume},
    record::EntryKind,
    retire::{DrainTerms, Flow, Need, Planner, REQUEUE_AFTER, caught},
    seconds,
    text::some_of,
    traffic::TargetHealth,
};

const UNREAD: &str = "they have not been read yet";

impl Planner<'_> {
    pub(super) fn read_targets(&mut self, terms: DrainTerms) -> Flow<Option<TargetHealth>> {
        let now = self.now;
        let Some(drain) = &self.status().drain else { return Ok(None) };
        let is_past_use = !terms.holds_instance && drain.first_eviction_at.is_some();
        if drain.deregistered || is_past_use || terms.assists() {
            return Ok(Some(TargetHealth::default()));
        }
        let in_a_hurry =
            !self.is_worker() || self.deadline().is_some_and(|deadline| deadline.at < now + seconds(150));
        // `in_a_hurry` follows the clock, and one answer is enough.
        let need = self.reads.first().map_or(Need::TargetHealth { in_a_hurry }, |(asked, _)| asked.clone());
        let targets = caught(self.read::<Option<TargetHealth>>(need))?.ok().cloned().flatten();
        if let Some((drain, targets)) = self.record.status.drain.as_mut().zip(targets.as_ref()) {
            drain.deregistered = targets.registered_in().is_none();
        }
        Ok(targets)
    }

    /// The target group in which the instance is registered, for all that is known.
    fn registered_in(&self) -> Option<String> {
        self.cursor
            .scratch
            .drain
            .targets
            .as_ref()
            .map_or(Some(UNREAD), TargetHealth::registered_in)
            .map(str::to_owned)
    }

    /// Evicting first would fail the requests that are still being sent to this node's pods. A Network Load
    /// Balancer goes on sending new connections for a while after a target reads as draining.
    pub(super) fn await_traffic_stop(&mut self, node: &Node) -> Flow {
        let (seen, status, now) = (self.seen, self.status(), self.now);
        let Some(drain) = status.drain.as_ref().filter(|drain| drain.first_eviction_at.is_none()) else {
            return Ok(());
        };
        let can_serve = node.unschedulable && node.is_ready() && seen.is_up() != Some(false);
        // The pods need most of a short notice.
        let by_deadline = self.deadline().map(|deadline| deadline.at.duration_since(drain.started_at) / 8);
        let limit = drain.started_at
            + by_deadline.unwrap_or(SignedDuration::MAX).min(seen.limits().traffic.stop_timeout.0);
        let Some(detail) =
            self.registered_in().filter(|_| can_serve && !seen.in_teardown(now) && now < limit)
        else {
            return Ok(());
        };
        let requeue_after = seconds(if now < drain.started_at + seconds(20) { 2 } else { 5 });
        self.block(Blocker::new(Reason::TrafficStopping).about(detail).then(Step::GoOn, limit), requeue_after)
            .end()
    }

    /// Done once the evicted pods' volumes have detached, the target is deregistered and the agents have had their time.
    pub(in crate::retire) fn await_detach(&mut self, node: &Node) -> Flow {
        let Some(drain) =
            self.status().drain.clone().filter(|drain| !drain.dead_node && node.silent_since().is_none())
        else {
            return Ok(());
        };
        let (seen, rules, now) = (self.seen, self.seen.limits(), self.now);
        let drained_at = drain.drained_at.unwrap_or(now);
        let in_use = |claim: &&ObjectName| {
            seen.pods.iter().any(|pod| !pod.is_finished() && pod.claim_names().any(|used| used == **claim))
        };
        let claims: Vec<_> = drain.claims.iter().filter(|claim| !in_use(claim)).cloned().collect();
        if !claims.is_empty() {
            let attached = match caught(
                self.read::<Vec<Volume>>(Need::AttachedVolumes { claims, node: node.name.clone() }),
            )? {
                Ok(volumes) => {
                    some_of(volumes.iter().map(|volume| format!("{} of {}", volume.name, volume.claim)))
                }
                Err(_) => "they cannot be read".to_owned(),
            };
            if attached.is_empty() {
                self.record.status.drain.iter_mut().for_each(|drain| drain.claims.clear());
            } else {
                let requeue_after = now.duration_since(drained_at).clamp(seconds(1), seconds(5));
                self.wait_until(
                    Blocker::new(Reason::VolumeAttached).about(attached),
                    drained_at + rules.drain.volume_timeout.0,
                    requeue_after,
                )?;
            }
        }
        if let Some(detail) = self.registered_in().filter(|_| !seen.in_teardown(now)) {
            let is_early =
                self.cursor.scratch.drain.targets.is_none() && now < drain.started_at + seconds(20);
            let limit = drain.started_at + rules.traffic.deregister_timeout.0;
            self.wait_until(
                Blocker::new(Reason::TargetDraining).about(detail),
                limit,
                seconds(if is_early { 2 } else { 5 }),
            )?;
        }
        self.wait_until(
            Blocker::new(Reason::FlushDelay),
            drained_at + rules.drain.flush_delay.0,
            REQUEUE_AFTER,
        )
    }

    fn wait_until(&mut self, blocker: Blocker, limit: Timestamp, requeue_after: SignedDuration) -> Flow {
        let limit = self.deadline().map_or(limit, |deadline| limit.min(deadline.at - seconds(2)));
        if self.now < limit {
            return self.block(blocker.then(Step::GoOn, limit), requeue_after).end();
        }
        if blocker.reason != Reason::FlushDelay {
            self.note(EntryKind::Warning, format!("stopped {}", blocker.problem()));
        }
        Ok(())
    }
}
