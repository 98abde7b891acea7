//! An instance that goes whatever we do: release its hooks, see it off, and free what it leaves behind.

use jiff::{SignedDuration, Timestamp};

use crate::{
    account::{InstanceState, Lifecycle},
    blocker::{Blocker, Reason, Step},
    error::ApiErrorKind,
    minutes,
    node_changes::NodeChange,
    notice::Destination,
    objects::{Node, Pod},
    pool::Pool,
    record::{Cause, CauseKind, Drain, EntryKind, FailingCall, Outcome},
    retire::{Action, Flow, NodePatch, Planner, Store, Wait, caught},
    seconds,
};

/// A running instance that is younger than this may still join, so its hook is held.
const JOIN_WINDOW: SignedDuration = minutes(3);
/// How long to watch an instance that has been let go.
const DEPARTURE_LIMIT: SignedDuration = minutes(30);
/// No instance registers a Node and starts a pod in less.
const QUICKEST_JOIN: SignedDuration = seconds(40);
/// A first look at a node's pods that comes this long after its machine went down proves nothing.
const LATE_FIRST_LOOK: SignedDuration = minutes(4);
/// Auto Scaling may show the earlier state for a moment after a call.
const LIFECYCLE_LAG: SignedDuration = seconds(30);

impl Planner<'_> {
    /// Done unless the retirement is over, or the instance may yet become a node.
    pub(in crate::retire) fn check_departure(&mut self) -> Flow {
        let now = self.now;
        if !self.status().is_involuntary() && self.status().termination.is_none() {
            self.record.status.terminating_at.get_or_insert(now);
            self.note(EntryKind::Terminating, "something else is terminating the instance");
        }
        if self.ending_while_up().is_some_and(|(outcome, _)| outcome.left()) {
            // The outcome says so if they cannot be read.
            let _ = self.note_local_volumes(&[])?;
        }
        if let Some((outcome, why)) = self.ending_while_up() {
            return self.conclude(outcome, &why);
        }
        if self.may_stay_after_hooks() && self.seen.lifecycle().is_some_and(Lifecycle::is_staying) {
            // It may be back for good, and its pods with it.
            return self.await_departure();
        }
        if self.seen.node()?.is_some() {
            return self.look_for_hook();
        }
        if let Some(limit) =
            self.may_join_until().filter(|_| self.status().has_open_hook(CauseKind::TerminateHook))
        {
            return self.block(Blocker::new(Reason::NodeJoining).then(Step::GoOn, limit), seconds(5)).end();
        }
        if self.seen.is_up() == Some(true) {
            // It has no Node, or no longer, so no pod goes down with the machine.
            self.record.status.drain.get_or_insert(Drain { drained_at: Some(now), ..Drain::begin(now) });
        }
        self.note_local_volumes(&[]).map(drop)
    }

    /// Nothing but terminate hooks said that the instance would go, and none of them waits any more.
    fn may_stay_after_hooks(&self) -> bool {
        let status = self.status();
        status.is_involuntary() && status.termination.is_none() && status.has_only_ended_hooks()
    }

    /// Without EC2's word on its age, the instance is taken to be as young as its hook.
    fn may_join_until(&self) -> Option<Timestamp> {
        let launched_at = match self.seen.instance() {
            Some(instance) => instance.state.is_up().then_some(instance.launched_at)?,
            None => self.status().cause_of(CauseKind::TerminateHook)?.at,
        };
        let is_pooled = self.seen.lifecycle().is_some_and(Lifecycle::is_pooled);
        Some(launched_at + JOIN_WINDOW)
            .filter(|until| self.now < *until && !is_pooled && self.status().node.is_none())
    }

    /// The ways in which a retirement ends while its machine is still up.
    fn ending_while_up(&self) -> Option<(Outcome, String)> {
        let (seen, status, now) = (self.seen, self.status(), self.now);
        if status.has_open_hook(CauseKind::TerminateHook) || seen.account().error().is_some() {
            return None;
        }
        let mut hooks = status.involuntary_causes().filter_map(|cause| cause.hook.as_ref());
        let times_of = |cause: &Cause| {
            [Some(cause.at), cause.hook.as_ref().map_or(cause.deadline, |hook| hook.settled_at)]
        };
        let own = [status.termination.as_ref().map(|termination| termination.at), status.terminating_at];
        let let_go_at = status.involuntary_causes().flat_map(times_of).chain(own).flatten().max()?;
        let is_running = seen.instance().is_some_and(|instance| instance.state == InstanceState::Running);
        let is_terminating = seen.instance().is_some_and(|it| it.state == InstanceState::ShuttingDown);
        // An instance that EC2 is terminating stays nowhere, whatever its group says.
        match seen.lifecycle().filter(|_| !is_terminating) {
            Some(state) if state.0.ends_with(":Retained") => Some((
                Outcome::LeftCordoned,
                "the group has retained the instance; terminate it to try again".into(),
            )),
            // Only a look at its Node's pods can tell how it went.
            Some(state) if state.is_pooled() && status.drain.is_none() && seen.known_node().is_some() => None,
            Some(state) if state.is_pooled() && !state.0.contains("Pending") && !state.is_terminating() => {
                Some(self.outcome_of_leaving("the instance returned to the warm pool"))
            }
            Some(state)
                if state.in_service()
                    && is_running
                    && self.may_stay_after_hooks()
                    && now > let_go_at + LIFECYCLE_LAG =>
            {
                let by_design = hooks.any(|hook| hook.destination != Destination::Ec2);
                Some((
                    Outcome::Survived,
                    format!("the instance is {} in service", if by_design { "back" } else { "still" }),
                ))
            }
            _ if now > let_go_at + DEPARTURE_LIMIT => {
                Some(self.outcome_of_leaving("the instance was let go, and is slow to leave"))
            }
            _ => None,
        }
    }

    fn outcome_of_leaving(&self, how: &str) -> (Outcome, String) {
        // One that was terminated on its way into the pool may have been serving until then.
        let is_terminated = self.seen.instance().is_some_and(|it| it.state == InstanceState::Terminated);
        let is_pooled = self
            .seen
            .lifecycle()
            .is_some_and(|it| it.is_pooled() && !(is_terminated && it.0.contains("Pending")));
        match (
            self.status().departure(how, self.seen.limits().drain.local_volumes, is_pooled),
            self.earlier_departure(),
        ) {
            // A stopped instance's termination finds no pods, because they went when it stopped.
            ((Outcome::Drained, _), Some(earlier)) if earlier != Outcome::Drained => (
                earlier,
                format!("{how}; it had gone down earlier without a clean drain, as the timeline says"),
            ),
            ((Outcome::Drained, _), None) if !is_pooled && self.may_have_joined_unseen() => {
                (Outcome::Undrained, format!("{how}; it could not be seen whether it had joined the cluster"))
            }
            ((Outcome::Drained, _), None) if !is_pooled && self.may_have_emptied_unseen() => {
                (Outcome::Undrained, format!("{how}; its pods were gone before they could be recorded"))
            }
            (departure, _) => departure,
        }
    }

    /// The earliest time at which the machine may have gone down.
    fn went_at(&self) -> Timestamp {
        let ended_at = |cause: &Cause| match &cause.hook {
            Some(hook) => hook.settled_at,
            None => Some(cause.deadline.unwrap_or(cause.at)),
        };
        self.status().involuntary_causes().filter_map(ended_at).fold(self.now, Timestamp::min)
    }

    /// Another wake-up, which could store nothing, may have freed the pods before this one first looked.
    fn may_have_emptied_unseen(&self) -> bool {
        let status = self.status();
        let Some(drain) = status.drain.as_ref().filter(|drain| drain.pods == 0) else { return false };
        let was_freed = self.seen.known_node().is_some_and(|it| NodeChange::OutOfService.is_ours_on(it));
        // With no pods to move, any that it saw were skipped, and they are what was freed.
        let skips_pods = status.has_seen_pods_since(drain.started_at);
        status.node.is_some()
            && status.termination.is_none()
            && ((was_freed && drain.claims.is_empty() && !skips_pods)
                || drain.started_at > self.went_at() + LATE_FIRST_LOOK)
    }

    /// A Node goes soon after its machine, so finding none only then proves nothing.
    fn may_have_joined_unseen(&self) -> bool {
        let (status, went_at) = (self.status(), self.went_at());
        let looks = [status.nodeless_at, status.drained_at()];
        let in_time = looks.into_iter().flatten().filter(|at| *at <= went_at + QUICKEST_JOIN);
        let nodeless_at = in_time.max().max(self.seen.instance().map(|instance| instance.launched_at));
        status.node.is_none()
            && status.termination.is_none()
            && nodeless_at.is_none_or(|at| went_at > at + QUICKEST_JOIN)
    }

    /// How the instance left in an earlier attempt, if it has not been started since.
    fn earlier_departure(&self) -> Option<Outcome> {
        let launched_at = self.seen.instance().map(|instance| instance.launched_at);
        let attempts =
            self.status().earlier_attempts.iter().filter(|attempt| attempt.finished_at >= launched_at);
        attempts.filter_map(|attempt| attempt.outcome).find(|outcome| outcome.left())
    }

    pub(in crate::retire) fn release_terminate_hooks(&mut self) -> Flow {
        let why = match self.seen.node()? {
            None => "the instance has no node in the cluster",
            Some(_) if self.status().drain.as_ref().is_some_and(|drain| drain.dead_node) => {
                "the kubelet is dead, so its pods cannot be waited for"
            }
            Some(_) => "the node is drained",
        };
        self.release_hooks(CauseKind::TerminateHook, why)
    }

    pub(in crate::retire) fn await_departure(&mut self) -> Flow {
        self.skip_eks_drain_of_dead_node()?;
        let blocker = Blocker::new(Reason::InstanceLeaving);
        let is_deleted = self.seen.known_node().is_some_and(|node| node.deleting);
        let held = self.seen.pods.iter().find(|pod| pod.must_leave() && !pod.is_terminating());
        self.wait_for(match held.filter(|_| is_deleted) {
            Some(pod) => blocker.about(format!("Karpenter first has to evict the skipped pod {}", pod.name)),
            None if self.is_in_anothers_hook() => {
                blocker.about("a lifecycle hook that is not Offramp's holds it")
            }
            None => blocker,
        })
    }

    /// Whether the instance has waited in a terminate hook for a while, and in none of ours.
    fn is_in_anothers_hook(&self) -> bool {
        let status = self.status();
        let answers = status.causes.iter().filter_map(|cause| cause.hook.as_ref()?.settled_at);
        self.seen.lifecycle().is_some_and(|state| state.is_terminating() && !state.waits_for().is_empty())
            && status.open_hooks().next().is_none()
            && answers.chain(status.terminating_at).max().is_some_and(|at| self.now > at + LIFECYCLE_LAG)
    }

    /// EKS's hook waits up to half an hour for pods that a dead kubelet never stops, and their volumes with them.
    fn skip_eks_drain_of_dead_node(&mut self) -> Flow {
        let seen = self.seen;
        let is_dead = seen.known_node().is_some_and(|node| node.silent_since().is_some());
        let is_of_eks = seen.pool().is_some_and(Pool::is_drained_by_eks);
        let is_our_doing = self.status().termination.is_some() && seen.is_up() == Some(true);
        if is_dead && is_of_eks && is_our_doing && self.is_in_anothers_hook() {
            match caught(self.act(Action::TerminateThroughEc2))? {
                Ok(()) => self.note(
                    EntryKind::Remedy,
                    "terminated the instance through EC2, since EKS's hook cannot drain a dead node",
                ),
                Err(error) if error.kind == ApiErrorKind::Refused => {
                    self.note(EntryKind::Warning, format!("the dead node waits out EKS's hook: {error}"))
                }
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// The machine is off. What is still bound to it is freed, so that it can start elsewhere.
    pub(in crate::retire) fn free_pods(&mut self) -> Flow {
        match (self.seen.node()?, &mut self.record.status.drain) {
            (Some(node), _) => self.take_out_of_service(node)?,
            (None, Some(drain)) if drain.drained_at.is_none() => drain.lose(drain.remaining_pods.clone()),
            (None, _) => {}
        }
        self.release_hooks(CauseKind::TerminateHook, "the instance is down")?;
        self.release_hooks(CauseKind::LaunchHook, "the instance is down")?;
        // A refusal would last, so the outcome says that the volumes could not be checked.
        match self.note_local_volumes(&[])? {
            Err(error) if error.kind != ApiErrorKind::Refused => Err(error.into()),
            _ => Ok(()),
        }
    }

    fn take_out_of_service(&mut self, node: &Node) -> Flow {
        let pods = self.pods_on(node)?;
        let stranded: Vec<_> =
            pods.iter().filter(|pod| self.must_move(pod)).map(|pod| pod.name.clone()).collect();
        let shut_down = self.shut_down(pods.iter());
        // The taint has cleared pods away that no record could be kept of.
        let is_open = |drain: &Drain| drain.drained_at.is_none() && !drain.cut_short;
        let was_freed_unrecorded = self.status().drain.as_ref().is_none_or(is_open)
            && self.earlier_departure().is_none()
            && NodeChange::OutOfService.is_ours_on(node);
        let (status, now) = (&mut self.record.status, self.now);
        if !status.is_involuntary() && status.termination.is_none() {
            status.add_cause(Cause::new(CauseKind::InstanceDown, "", now), now);
        }
        let drain = status.ensure_drain(now);
        if was_freed_unrecorded {
            drain.cut_short = true;
            drain.lose(drain.remaining_pods.clone());
        }
        let needs_taint =
            self.seen.is_confirmed_down() && (!drain.claims.is_empty() || pods.iter().any(Pod::must_leave));
        (drain.pods, drain.remaining) = (drain.pods.max(stranded.len() as u32), stranded.len() as u32);
        drain.cut_short |= !stranded.is_empty();
        drain.left_schedulable = false;
        drain.drained_at = drain.drained_at.or(Some(now)).filter(|_| stranded.is_empty());
        drain.lose(stranded);
        drain.note_shutdown(shut_down);
        self.store(Store::BestEffort)?;
        let changes = [NodeChange::Cordon, NodeChange::Retiring, NodeChange::Excluded]
            .into_iter()
            .chain(needs_taint.then_some(NodeChange::OutOfService));
        match caught(self.patch_own_node(NodePatch::adding(changes)))? {
            Ok(()) if needs_taint => self.note(
                EntryKind::OutOfService,
                "EC2 confirms that the instance is down: freed its pods and volumes",
            ),
            Err(error)
                if error.kind == ApiErrorKind::Refused
                    && now >= self.record.status.fail(FailingCall::Terminate, now) =>
            {
                self.note(EntryKind::Warning, format!("could not free the pods and volumes: {error}"));
            }
            // With nothing to free, the outcome need not wait for the Node.
            Err(error) if needs_taint || error.kind == ApiErrorKind::Conflict => return Err(error.into()),
            _ => {}
        }
        Ok(())
    }

    /// Done if the cleanup needs no further reconcile, as it has no surge to account for.
    pub(in crate::retire) fn set_outcome(&mut self) -> Flow {
        let has_stopped =
            self.seen.instance().is_some_and(|instance| instance.state == InstanceState::Stopped);
        let (outcome, why) = self.outcome_of_leaving(if has_stopped {
            "the instance stopped"
        } else {
            "the instance was terminated"
        });
        self.record.status.conclude(outcome, &why, self.now);
        self.store(Store::BestEffort)?;
        if self.status().surge.is_none() && self.seen.storage.is_ok() { Ok(()) } else { Wait::Again.end() }
    }
}
