//! The waits around the evictions, for load balancers, volumes and agents. A deadline shortens each.

use jiff::Timestamp;
use offramp_core::{
    blocker::{Blocker, Reason, Step},
    objects::Node,
    policy::Rules,
    record::EntryKind,
    seconds,
    text::some_of,
    traffic::TargetHealth,
};

use super::{Pace, Pass, Purpose, View, Wait};
use crate::Result;

impl Pass<'_> {
    /// `None`: not known, so each wait for traffic runs to its limit.
    pub(super) async fn read_standing(&mut self, purpose: Purpose) -> Option<TargetHealth> {
        let drain = self.status().drain.as_ref()?;
        let is_past_use = purpose == Purpose::Evacuate && drain.first_eviction_at.is_some();
        if drain.deregistered || is_past_use || purpose == Purpose::Assist {
            return Some(TargetHealth::default());
        }
        let is_pressing = self
            .status()
            .involuntary_deadline()
            .is_some_and(|deadline| deadline.at < self.now() + seconds(150));
        let read = self.engine.standing(self.id(), self.pace == Pace::Hurried || is_pressing).await;
        let standing =
            read.inspect_err(|fault| tracing::warn!(%fault, "could not read the load balancers")).ok()??;
        self.status_mut().drain.as_mut()?.deregistered = standing.registered_in().is_none();
        Some(standing)
    }

    /// Evicting first would fail the requests that are still being sent to this node's pods. A Network
    /// Load Balancer goes on sending new connections for a while after a target reads as draining.
    pub(super) fn wait_for_traffic_to_stop(
        &mut self,
        standing: Option<&TargetHealth>,
        node: &Node,
        rules: &Rules,
    ) -> Option<Wait> {
        let drain = self.status().drain.as_ref().filter(|drain| drain.first_eviction_at.is_none())?;
        let can_serve = node.unschedulable
            && node.is_ready()
            && self.instance().is_none_or(|instance| instance.state.is_up());
        if !can_serve
            || self.in_teardown()
            || standing.is_some_and(|standing| standing.registered_in().is_none())
        {
            return None;
        }
        // The pods need most of a short notice.
        let by_deadline = self
            .status()
            .involuntary_deadline()
            .map(|deadline| deadline.at.duration_since(drain.started_at) / 8);
        let limit = drain.started_at
            + by_deadline.map_or(rules.traffic.stop_timeout.0, |time| time.min(rules.traffic.stop_timeout.0));
        let detail = standing.and_then(TargetHealth::registered_in).unwrap_or("they have not been read yet");
        let blocker = Blocker::new(Reason::TrafficStopping).about(detail).then(Step::GoOn, limit);
        let look_in = seconds(if self.now() < drain.started_at + seconds(20) { 2 } else { 5 });
        (self.now() < limit).then(|| self.wait_for_in(blocker, look_in))
    }

    pub(super) async fn wait_for_volumes_and_targets(
        &mut self,
        view: &View,
        standing: Option<&TargetHealth>,
        node: &Node,
        rules: &Rules,
    ) -> Result<Option<Wait>> {
        let Some(drain) =
            self.status().drain.clone().filter(|drain| !drain.dead_node && node.silent_since().is_none())
        else {
            return Ok(None);
        };
        let (now, drained_at) = (self.now(), drain.drained_at.unwrap_or(self.now()));
        let by_deadline =
            self.status().involuntary_deadline().map_or(Timestamp::MAX, |deadline| deadline.at - seconds(2));
        let wait = |pass: &mut Self, reason, detail: Option<String>, limit: Timestamp, look_in| {
            let blocker = Blocker { detail, ..Blocker::new(reason) }.then(Step::GoOn, limit.min(by_deadline));
            if now < limit.min(by_deadline) {
                return Some(pass.wait_for_in(blocker, look_in));
            }
            if reason != Reason::FlushDelay {
                pass.note(EntryKind::Warning, format!("stopped {}", blocker.problem()));
            }
            None
        };

        let volume_limit = drained_at + rules.drain.volume_timeout.0;
        let in_use = |claim: &&_| {
            view.pods().any(|pod| !pod.is_finished() && pod.claim_names().any(|used| used == **claim))
        };
        let claims: Vec<_> = drain.claims.iter().filter(|claim| !in_use(claim)).cloned().collect();
        if !claims.is_empty() {
            let cluster = &self.engine.cluster;
            let lingering =
                match futures::try_join!(cluster.volumes(&claims), cluster.attached_volumes(&node.name)) {
                    Ok((volumes, attached)) => {
                        let lingering: Vec<_> =
                            volumes.iter().filter(|volume| attached.contains(&volume.name)).collect();
                        (!lingering.is_empty()).then(|| {
                            some_of(
                                lingering.iter().map(|volume| format!("{} of {}", volume.name, volume.claim)),
                            )
                        })
                    }
                    Err(_) => Some("they cannot be read".to_owned()),
                };
            match lingering {
                Some(detail) => {
                    let look_in = now.duration_since(drained_at).clamp(seconds(1), seconds(5));
                    if let Some(wait) =
                        wait(self, Reason::VolumeAttached, Some(detail), volume_limit, look_in)
                    {
                        return Ok(Some(wait));
                    }
                }
                None => self.status_mut().drain.iter_mut().for_each(|drain| drain.claims.clear()),
            }
        }
        let registered = match standing {
            Some(standing) => standing.registered_in().map(str::to_owned),
            None => Some("they have not been read yet".to_owned()),
        };
        let target_limit = drain.started_at + rules.traffic.deregister_timeout.0;
        let look_in = seconds(if standing.is_none() && now < drain.started_at + seconds(20) { 2 } else { 5 });
        if let Some(wait) = registered
            .filter(|_| !self.in_teardown())
            .and_then(|detail| wait(self, Reason::TargetDraining, Some(detail), target_limit, look_in))
        {
            return Ok(Some(wait));
        }
        Ok(wait(self, Reason::FlushDelay, None, drained_at + rules.drain.flush_delay.0, seconds(15)))
    }
}
