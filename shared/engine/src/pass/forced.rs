//! An instance that goes whatever we do: drain it, release its hooks, and see it off.

use jiff::SignedDuration;
use offramp_core::{
    account::{InstanceState, Lifecycle},
    blocker::{Blocker, Reason, Step},
    marks::{self, Mark},
    minutes,
    notice::Destination,
    objects::Pod,
    record::{Capacity, Cause, CauseKind, Drain, EntryKind, FailingCall, Outcome, Phase},
    seconds,
};

use super::{Pace, Pass, Wait, drain::Purpose};
use crate::{ApiErrorKind, Result};

/// A running instance that is younger than this may still join, so its hook is held.
const JOIN_WINDOW: SignedDuration = minutes(3);
/// How long to watch an instance that has been let go.
const DEPARTURE_LIMIT: SignedDuration = minutes(30);
/// Auto Scaling may show the earlier state for a moment after a call.
const LIFECYCLE_LAG: SignedDuration = seconds(30);

impl Pass<'_> {
    pub(super) async fn leave(&mut self) -> Result<Wait> {
        if !self.status().is_involuntary() && self.status().termination.is_none() {
            self.note(EntryKind::Terminating, "something else is terminating the instance");
        }
        if let Some((outcome, why)) = self.other_ending() {
            return self.conclude(outcome, &why);
        }
        let has_hook = self.status().has_open_hook(CauseKind::TerminateHook);
        if self.node()?.is_none() {
            if let Some(joins_by) = self.join_window().filter(|_| has_hook) {
                self.status_mut().phase = Phase::Joining;
                return Ok(self
                    .wait_for_in(Blocker::new(Reason::NodeJoining).then(Step::GoOn, joins_by), seconds(5)));
            }
            if self.instance().is_some_and(|instance| instance.state.is_up()) {
                // It has no Node, or no longer, so no pod goes down with the machine.
                let now = self.now();
                self.status_mut().drain.get_or_insert(Drain { drained_at: Some(now), ..Drain::begin(now) });
            }
            self.note_local_volumes([].into_iter()).await;
            self.release_hooks(CauseKind::TerminateHook, "the instance has no node in the cluster").await?;
        } else {
            let purpose = if has_hook { Purpose::Release } else { Purpose::Evacuate };
            if let Some(wait) = self.drain(purpose).await? {
                return Ok(wait);
            }
            let is_dead = self.status().drain.as_ref().is_some_and(|drain| drain.dead_node);
            let why = if is_dead {
                "the kubelet is dead, so its pods cannot be waited for"
            } else {
                "the node is drained"
            };
            self.release_hooks(CauseKind::TerminateHook, why).await?;
        }

        // Left to be reclaimed, it would be replaced a second time.
        let has_replacement = self.status().capacity.as_ref().is_some_and(Capacity::is_spendable);
        let can_be_named = self.lifecycle().is_some_and(|state| state.in_service())
            && !self.status().has(CauseKind::TerminateHook);
        if has_replacement && can_be_named && self.status().termination.is_none() && self.records.is_ok() {
            return self.terminate().await;
        }
        self.status_mut().phase = Phase::Terminating;
        if self.status().termination.is_some()
            && self.pace == Pace::Patient
            && self.records.is_ok()
            && let Some(wait) = self.give_capacity_back().await?
        {
            return Ok(wait);
        }
        Ok(self.wait_for(Blocker::new(Reason::InstanceLeaving)))
    }

    /// Without EC2's word on its age, the instance is taken to be as young as its hook.
    fn join_window(&self) -> Option<jiff::Timestamp> {
        let born_at = match self.instance() {
            Some(instance) => instance.state.is_up().then_some(instance.launched_at)?,
            None => self.status().cause_of(CauseKind::TerminateHook)?.at,
        };
        let is_pooled = self.lifecycle().is_some_and(Lifecycle::is_pooled);
        Some(born_at + JOIN_WINDOW)
            .filter(|until| self.now() < *until && !is_pooled && self.status().node.is_none())
    }

    /// The ways in which a retirement ends while its machine is still up.
    fn other_ending(&self) -> Option<(Outcome, String)> {
        let (now, status) = (self.now(), self.status());
        if status.has_open_hook(CauseKind::TerminateHook) || self.account.fault().is_some() {
            return None;
        }
        let hooks = || {
            status
                .causes
                .iter()
                .filter(|c| c.kind == CauseKind::TerminateHook)
                .filter_map(|c| c.hook.as_ref())
        };
        let let_go_at = (hooks().filter_map(|hook| hook.settled_at))
            .chain(status.termination.as_ref().map(|termination| termination.at))
            .chain(status.causes.iter().filter(|cause| cause.kind.is_involuntary()).map(|cause| cause.at))
            .chain(
                status
                    .causes
                    .iter()
                    .filter(|c| c.kind.is_involuntary() && c.hook.is_none())
                    .filter_map(|c| c.deadline),
            )
            .chain(
                status
                    .this_attempt()
                    .filter(|entry| entry.kind == EntryKind::Terminating)
                    .map(|entry| entry.at),
            )
            .max()?;
        let is_only_hooked = hooks().next().is_some()
            && !status.causes.iter().any(|cause| cause.kind.is_involuntary() && cause.hook.is_none())
            && status.termination.is_none();
        let is_running = self.instance().is_some_and(|instance| instance.state == InstanceState::Running);
        match self.lifecycle() {
            Some(state) if state.0.ends_with(":Retained") => Some((
                Outcome::LeftCordoned,
                "the group has retained the instance; terminate it to try again".into(),
            )),
            Some(state) if state.is_pooled() && !state.0.contains("Pending") && !state.is_terminating() => {
                Some(self.departure("the instance returned to the warm pool"))
            }
            Some(state)
                if state.in_service() && is_running && is_only_hooked && now > let_go_at + LIFECYCLE_LAG =>
            {
                let by_design = hooks().any(|hook| hook.destination != Destination::Ec2);
                Some((
                    Outcome::Survived,
                    format!("the instance is {} in service", if by_design { "back" } else { "still" }),
                ))
            }
            _ if now > let_go_at + DEPARTURE_LIMIT => {
                Some(self.departure("the instance was let go, and is slow to leave"))
            }
            _ => None,
        }
    }

    fn departure(&self, how: &str) -> (Outcome, String) {
        let local_volumes = self.rules().unwrap_or_default().drain.local_volumes;
        let is_pooled = self.lifecycle().is_some_and(Lifecycle::is_pooled);
        match (self.status().departure(how, local_volumes, is_pooled), self.earlier_departure()) {
            // A stopped instance's termination finds no pods, because they went when it stopped.
            ((Outcome::Drained, _), Some(earlier)) if earlier != Outcome::Drained => (
                earlier,
                format!("{how}; it had gone down earlier without a clean drain, as the timeline says"),
            ),
            (departure, _) => departure,
        }
    }

    /// How the instance left in an earlier episode, if it has not been started since.
    fn earlier_departure(&self) -> Option<Outcome> {
        let launched_at = self.instance().map(|instance| instance.launched_at);
        let episodes =
            self.status().earlier_episodes.iter().filter(|episode| episode.finished_at >= launched_at);
        episodes.filter_map(|episode| episode.outcome).find(|outcome| outcome.left())
    }

    /// The machine is off. What is still bound to it is freed, so that it can start elsewhere.
    pub(super) async fn after_the_machine_went(&mut self) -> Result<Wait> {
        let now = self.now();
        if let Some(name) = self.node()?.map(|node| node.name.clone()) {
            let pods = self.engine.cluster.pods_on(&name).await?.items;
            if !self.status().is_involuntary() && self.status().termination.is_none() {
                self.status_mut().add_cause(Cause::new(CauseKind::InstanceDown, "", now), now);
            }
            // The taint has cleared pods away that no record could be kept of.
            let is_open = |drain: &Drain| drain.drained_at.is_none() && !drain.cut_short;
            let was_freed_unrecorded = self.status().drain.as_ref().is_none_or(is_open)
                && self.earlier_departure().is_none()
                && self.node()?.is_some_and(|node| marks::ours(node).contains(&Mark::OutOfService));
            let drain = self.status_mut().drain.get_or_insert(Drain::begin(now));
            if was_freed_unrecorded {
                drain.cut_short = true;
                drain.lose(drain.remaining_pods.clone());
            }
            let stranded: Vec<_> =
                pods.iter().filter(|pod| pod.must_leave()).map(|pod| pod.name.clone()).collect();
            drain.lose(stranded.iter().cloned());
            let stranded = stranded.len();
            let has_volumes = !drain.claims.is_empty();
            drain.pods = drain.pods.max(stranded as u32);
            drain.remaining = stranded as u32;
            drain.cut_short |= stranded > 0;
            drain.drained_at = drain.drained_at.or(Some(now)).filter(|_| stranded == 0);
            self.save().await?;
            let needs_taint = self.is_confirmed_down() && (has_volumes || pods.iter().any(Pod::must_leave));
            let marks = [Mark::Cordon, Mark::Retiring, Mark::Excluded]
                .into_iter()
                .chain(needs_taint.then_some(Mark::OutOfService));
            match self.mark_node(|ours| ours.extend(marks.clone())).await {
                Ok(_) if needs_taint => {
                    self.note(
                        EntryKind::OutOfService,
                        "EC2 confirms that the instance is down: freed its pods and volumes",
                    );
                }
                Err(fault)
                    if fault.kind != ApiErrorKind::Refused
                        || now < self.status_mut().fail(FailingCall::Terminate, now) =>
                {
                    // With nothing to free, the outcome need not wait for the Node.
                    if needs_taint || fault.kind == ApiErrorKind::Conflict {
                        return Err(fault);
                    }
                }
                Err(fault) => {
                    self.note(EntryKind::Warning, format!("could not free the pods and volumes: {fault}"))
                }
                Ok(_) => {}
            }
        }
        for kind in [CauseKind::TerminateHook, CauseKind::LaunchHook] {
            self.release_hooks(kind, "the instance is down").await?;
        }
        // An older role may not list volumes, and the outcome then says that they could not be checked.
        match self.try_noting_local_volumes([].into_iter()).await {
            Err(fault) if fault.kind != ApiErrorKind::Refused => return Err(fault),
            _ => {}
        }
        let has_stopped = self.instance().is_some_and(|instance| instance.state == InstanceState::Stopped);
        let (outcome, why) =
            self.departure(if has_stopped { "the instance stopped" } else { "the instance was terminated" });
        self.conclude(outcome, &why)
    }
}
