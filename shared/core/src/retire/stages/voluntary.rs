//! What only a voluntary retirement does: it checks that it may go on, and gives up when it is stuck.

use jiff::{SignedDuration, Timestamp};

use crate::{
    annotations,
    blocker::{Blocker, Reason, Step},
    error::{ApiError, ApiErrorKind},
    objects::Node,
    pool::Arrival,
    record::{Cause, CauseKind, EntryKind, FailingCall, Outcome},
    retire::{DrainTerms, Flow, Need, Planner, REQUEUE_AFTER, Wait},
    seconds,
    summary::FleetSummary,
    traffic::TargetHealth,
};

/// How long a sweep's word on the circuit breakers is trusted.
const BREAKERS_HOLD_FOR: SignedDuration = seconds(150);

impl Planner<'_> {
    pub(in crate::retire) fn check_allowed(&mut self, terms: DrainTerms) -> Flow {
        let (seen, kind) = (self.seen, self.status().admitted_for());
        seen.account().error().cloned().map_or(Ok(()), Err)?;
        if self.status().termination.is_some() {
            return self.wait_for_unknown_write();
        }
        self.back_out_while_held(terms)?;
        self.check_roll()?;
        // Retiring an unused replacement is cleanup, which goes on regardless.
        if kind != Some(CauseKind::Surplus) {
            if seen.in_teardown(self.now) || seen.is_torn_down() {
                return self.conclude(Outcome::Cancelled, "voluntary retirements are stopped for teardown");
            }
            if seen.policy().is_some_and(|policy| policy.paused) {
                return self.wait_for(Blocker::new(Reason::Paused).about("Offramp"));
            }
        }
        if let Some(setting) = self.status().switched_off_by(seen.rules()?) {
            return self.conclude(Outcome::Cancelled, &format!("{setting} is no longer Act"));
        }
        if let Some(state) = seen.lifecycle().filter(|state| !state.in_service()) {
            return self.conclude(Outcome::Cancelled, &format!("the instance is {}", state.0));
        }
        self.check_circuit_breakers()?;
        self.await_steady_node()?;
        match kind {
            Some(kind @ CauseKind::Surplus) if !self.status().has_usable_surge() => {
                return self.withdraw(
                    kind,
                    Outcome::Cancelled,
                    "the group no longer has an instance to spare",
                );
            }
            Some(CauseKind::Repair)
                if self.status().drain.is_none()
                    && seen.known_node().is_some_and(annotations::vetoes_repair) =>
            {
                return self.conclude(
                    Outcome::Cancelled,
                    &format!("the node is annotated {}", annotations::DO_NOT_REPAIR),
                );
            }
            _ => {}
        }
        Ok(())
    }

    /// While a node is briefly not Ready, its pods read as unready too, and would lose their protection.
    fn await_steady_node(&mut self) -> Flow {
        let status = self.status();
        let is_replaced =
            status.admitted_for().is_some_and(|kind| (CauseKind::Manual..=CauseKind::Roll).contains(&kind));
        let since = status
            .unready_since
            .filter(|_| is_replaced && !status.is_urgent(self.now) && self.runs_its_pods());
        let Some(limit) = since.map(|since| since + self.seen.limits().drain.dead_node_timeout.0) else {
            return Ok(());
        };
        self.wait_for(
            Blocker::new(Reason::NodeNotReady).then(Step::GoOn, limit.max(self.now + REQUEUE_AFTER)),
        )
    }

    /// In a wider failure an unready node's pods may well be running, so it must not be taken for dead.
    fn check_circuit_breakers(&mut self) -> Flow {
        let applies = match self.status().admitted_for() {
            Some(CauseKind::Repair) => true,
            Some(CauseKind::Manual | CauseKind::OtherDrain) => false,
            _ => self.seen.node()?.is_some_and(|node| !node.is_ready()),
        };
        let Some(instance) = self.seen.instance().filter(|_| applies) else { return Ok(()) };
        let summary = self.read::<FleetSummary>(Need::FleetSummary)?;
        // The sweep that admitted it has judged them too, and may not have stored its summary yet.
        let is_recent = |at: Timestamp| self.now.duration_since(at).abs() < BREAKERS_HOLD_FOR;
        if !is_recent(summary.swept_at) && !self.status().started_at().is_some_and(is_recent) {
            let why = "no recent sweep has ruled out a wider failure";
            return self.wait_for(Blocker::new(Reason::Brake).about(why));
        }
        match summary.brakes.iter().find(|breaker| breaker.stops(&instance.zone, self.status().pool())) {
            Some(breaker) => self.wait_for(Blocker::new(Reason::Brake).about(&breaker.message)),
            None => Ok(()),
        }
    }

    /// Before the cordon, makes sure that the pods may leave and have somewhere to go.
    pub(in crate::retire) fn preflight(&mut self, node: &Node, terms: DrainTerms) -> Flow {
        if self.status().drain.is_some() {
            return Ok(());
        }
        // With maintenance an hour away, a drain that leaves a pod pending beats none.
        if node.is_ready() && !self.status().is_urgent(self.now) {
            let pods = self.pods_on(node)?;
            let pods: Vec<_> = pods.iter().filter(|pod| self.must_move(pod)).collect();
            let on_node =
                annotations::do_not_disrupt(node).map(|key| Blocker::new(Reason::DoNotDisrupt).about(key));
            // A back-out frees the pods that do not serve first, and then waits for the others.
            let on_pod = pods.iter().find_map(|pod| Blocker::by_annotation(pod, self.now));
            let on_pod = on_pod.filter(|_| !self.status().is_back_out());
            if let Some(blocker) = on_node.or(on_pod).filter(|_| self.honours_do_not_disrupt()) {
                return self.wait_for(blocker);
            }
            self.check_zones(node, &pods)?;
            // A successor may be what gives a load balancer its next healthy target.
            if !pods.iter().any(|pod| pod.ready && pod.deployment().is_some()) || !terms.may_back_out {
                self.check_load_balancers()?;
            }
            if self.seen.arrival() == Some(Arrival::ForPendingPods)
                && !pods.is_empty()
                && !self.goes_before_its_replacement()
            {
                self.note(
                    EntryKind::Waiting,
                    "the node is drained first, as Karpenter launches only for pods that are pending",
                );
            }
        }
        self.back_out_for_local_volumes()
    }

    pub(super) fn check_load_balancers(&mut self) -> Flow {
        let group = self.last_target_of()?;
        group.map_or(Ok(()), |group| self.wait_for(Blocker::new(Reason::LastHealthyTarget).about(group)))
    }

    /// A target group that would have no healthy target without this node.
    pub(super) fn last_target_of(&mut self) -> Flow<Option<String>> {
        match self.read::<Option<TargetHealth>>(Need::TargetHealth { in_a_hurry: false })? {
            Some(health) => Ok(health.last_healthy.clone()),
            None => self
                .block(Blocker::new(Reason::TrafficStopping).about("they have not been read yet"), seconds(2))
                .end(),
        }
    }

    /// An interruption, a dead machine and imminent maintenance take the pod whatever it asks.
    pub(in crate::retire) fn honours_do_not_disrupt(&self) -> bool {
        let overrides = |cause: &Cause| {
            cause.is_urgent(self.now)
                || (cause.kind.is_involuntary() && cause.kind != CauseKind::TerminateHook)
        };
        !self.status().causes.iter().any(overrides)
            && (self.seen.known_node().is_none() || self.runs_its_pods())
    }

    pub(in crate::retire) fn end_assist(&mut self) -> Flow {
        self.withdraw(
            CauseKind::OtherDrain,
            Outcome::Recovered,
            "no pod that a remedy could free is held any more",
        )
    }

    /// The limit counts from this node's last progress.
    pub(in crate::retire) fn gives_up_at(&self) -> Option<Timestamp> {
        let (status, rules) = (self.status(), self.seen.rules().ok()?);
        let progress = [
            status.started_at(),
            status.surge.as_ref().filter(|surge| surge.replacement().is_some()).map(|surge| surge.changed_at),
            status.repair_step.as_ref().and_then(|step| step.tried_at).map(|at| at + rules.repair.after.0),
            status.drain.as_ref().map(|drain| drain.progress_at),
        ];
        Some(progress.into_iter().flatten().max()? + rules.drain.give_up_after.0)
    }

    /// Its pods have moved. Backing out would reopen the node, and move them again to retire its replacement.
    fn stays_drained(&self) -> bool {
        let status = self.status();
        status.is_drained()
            && status.outcome().is_none()
            && status.termination.is_none()
            && !matches!(
                status.admitted_for(),
                Some(CauseKind::Empty | CauseKind::Surplus | CauseKind::OtherDrain)
            )
    }

    /// Gives a voluntary route's wait its limit, and ends the retirement once that has passed.
    pub(in crate::retire) fn limit_voluntary_wait(&mut self, ended: Result<Wait, ApiError>) -> Flow<Wait> {
        let wait = match ended {
            Err(error) if error.kind == ApiErrorKind::Refused && self.stays_drained() => {
                return Ok(self.retry_refused(&error));
            }
            Err(error) => self.unless_conflict(error)?,
            Ok(wait) => wait,
        };
        let (status, now) = (self.status(), self.now);
        let is_held_back =
            status.blockers.iter().any(|it| it.reason.is_a_stop() || it.reason == Reason::Held);
        let is_stuck = status.outcome().is_none()
            && status.termination.is_none()
            && !status.blockers.iter().any(|blocker| blocker.reason.limits_itself())
            && (is_held_back || !self.stays_drained());
        let is_surplus = status.admitted_for() == Some(CauseKind::Surplus);
        let keeps_cordon = status.drain.is_some() && self.repairs_working_node();
        let Some((blocker, limit)) = status.blockers.first().zip(self.gives_up_at()).filter(|_| is_stuck)
        else {
            return Ok(wait);
        };
        if now >= limit {
            let why = format!(
                "no progress for {}: {}",
                self.seen.limits().drain.give_up_after,
                Blocker { next: None, ..blocker.clone() }
            );
            match blocker.reason {
                // A pause is no fault of this node's, so its causes go back to the queue.
                Reason::Paused | Reason::HeldByPause | Reason::GateClosed => {
                    self.record.status.conclude(Outcome::Cancelled, &why, now)
                }
                // Giving up would write its surge off.
                reason
                    if is_surplus
                        && (reason.is_outage()
                            || matches!(
                                reason,
                                Reason::Brake | Reason::CapacityBusy | Reason::DoNotDisrupt
                            )) =>
                {
                    self.record.status.conclude(Outcome::Cancelled, &why, now)
                }
                _ if keeps_cordon => {
                    self.leave_cordoned(&format!("the unhealthy node could not be drained; {why}"))
                }
                _ => self.record.status.give_up(&why, now),
            }
            return Ok(Wait::Again);
        }
        let step = if keeps_cordon { Step::LeaveCordoned } else { Step::GiveUp };
        for blocker in &mut self.record.status.blockers {
            if blocker.next.is_none_or(|next| next.at > limit || next.step == Step::GiveUp) {
                *blocker = blocker.clone().then(step, limit);
            }
        }
        Ok(if let Wait::Until(at) = wait { Wait::Until(at.min(limit)) } else { wait })
    }

    fn retry_refused(&mut self, error: &ApiError) -> Wait {
        let limit = self.record.status.fail(FailingCall::Terminate, self.now);
        if self.now < limit {
            return self.block(
                Blocker::by_error(error).then(Step::LeaveCordoned, limit),
                self.retry_after(REQUEUE_AFTER),
            );
        }
        self.leave_cordoned(&format!(
            "the node is drained, but a call to finish with it was refused: {error}"
        ));
        Wait::Again
    }

    /// The replacement runs the node's pods, so it stays.
    fn leave_cordoned(&mut self, why: &str) {
        if self.status().has_usable_surge() {
            let command = "aws autoscaling terminate-instance-in-auto-scaling-group --should-decrement-desired-capacity";
            let fix = format!("once it may go, run `{command} --instance-id {}`", self.id());
            self.abandon_surge(&format!("the old instance is left running. Fix: {fix}"));
        }
        self.record.status.conclude(Outcome::LeftCordoned, why, self.now);
    }
}
