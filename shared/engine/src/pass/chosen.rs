//! A retirement that we chose: replace, drain, terminate, and back out if any of that cannot be done.

use jiff::Timestamp;
use offramp_core::{
    blocker::{Blocker, Reason, Step},
    marks::{self, Mark},
    objects::{Node, Pod},
    policy::{Rules, Strategy},
    record::{Capacity, CauseKind, FailingCall, Outcome, Phase},
    seconds,
};

use super::{LOOK_EVERY, Pace, Pass, Wait, blocker_for, drain::Purpose};
use crate::{ApiError, ApiErrorKind, Result};

impl Pass<'_> {
    pub(super) async fn carry_on_by_choice(&mut self) -> Result<Wait> {
        if self.pace == Pace::Hurried {
            return Ok(Wait::Again);
        }
        // Nothing is chosen on a partial view.
        self.records.clone()?;
        let rules = self.rules()?;
        let wait = match self.account.fault() {
            Some(fault) => Err(fault),
            None => self.act_by_choice(&rules).await,
        };
        let wait = match wait {
            Err(fault) if fault.kind == ApiErrorKind::Refused && self.stays_drained() => {
                return Ok(self.retry_refused(&fault));
            }
            Err(fault) if fault.kind != ApiErrorKind::Conflict => self.wait_out(&fault),
            wait => wait?,
        };
        Ok(self.give_up_if_stuck(&rules, wait))
    }

    async fn act_by_choice(&mut self, rules: &Rules) -> Result<Wait> {
        let kind = self.status().admitted_for;
        if self.status().termination.is_some() {
            return Ok(self.wait_for_lost_answer());
        }
        if kind != Some(CauseKind::Surplus) {
            if self.in_teardown() || self.is_torn_down() {
                return self.conclude(Outcome::Cancelled, "chosen retirements are stopped for teardown");
            }
            if self.policy.as_ref().is_ok_and(|policy| policy.paused) {
                return Ok(self.wait_for(Blocker::new(Reason::Paused).about("Offramp")));
            }
        }
        if let Some(setting) = self.status().switched_off_by(rules) {
            return self.conclude(Outcome::Cancelled, &format!("{setting} is no longer Act"));
        }
        if let Some(state) = self.lifecycle().filter(|state| !state.in_service()) {
            let why = format!("the instance is {}", state.0);
            return self.conclude(Outcome::Cancelled, &why);
        }
        if let Some(brake) = self.brake().await? {
            return Ok(self.wait_for(Blocker::new(Reason::Brake).about(brake.message)));
        }
        match kind {
            Some(CauseKind::Surplus)
                if !self.status().capacity.as_ref().is_some_and(Capacity::is_spendable) =>
            {
                self.withdraw(
                    CauseKind::Surplus,
                    Outcome::Cancelled,
                    "the group no longer has an instance to spare",
                )
            }
            Some(CauseKind::OtherDrain) => self.assist().await,
            Some(CauseKind::Empty) => self.remove_empty().await,
            Some(CauseKind::Repair) => self.repair(rules).await,
            _ => self.replace(rules).await,
        }
    }

    pub(super) async fn replace(&mut self, rules: &Rules) -> Result<Wait> {
        if self.needs_replacement(rules)
            && let Some(wait) = self.get_replacement(rules).await?
        {
            return Ok(wait);
        }
        if let Some(wait) = self.drain_by_choice().await? {
            return Ok(wait);
        }
        if self.status().admitted_for == Some(CauseKind::Repair) && self.has_recovered(rules).await? {
            return Ok(Wait::Again);
        }
        self.terminate().await
    }

    fn needs_replacement(&self, rules: &Rules) -> bool {
        let status = self.status();
        let is_dead = status.admitted_for == Some(CauseKind::Repair)
            && !self.node().is_ok_and(|n| n.is_some_and(Node::is_ready));
        let Some(group) = self.group().filter(|_| self.lifecycle().is_some()) else { return false };
        let wants_one = rules.replace.strategy == Strategy::ReplaceFirst && group.can_add_one() && !is_dead;
        !status.has(CauseKind::Surplus) && (status.capacity.is_some() || wants_one)
    }

    /// `None` once the node is drained. Before the cordon, it makes sure that the pods have somewhere to go.
    pub(super) async fn drain_by_choice(&mut self) -> Result<Option<Wait>> {
        let Some(node) = self.node()?.cloned() else { return Ok(None) };
        if self.status().drain.is_none()
            && node.is_ready()
            // With maintenance an hour away, a drain that leaves a pod pending beats none.
            && !self.status().causes.iter().any(|cause| cause.is_urgent(self.now()))
            && let Some(blocker) = self.reason_not_to_drain(&node).await?
        {
            return Ok(Some(self.wait_before_draining(blocker)));
        }
        if self.status().drain.is_none()
            && let Some(wait) = self.back_out_for_local_volumes(&self.rules()?).await?
        {
            return Ok(Some(wait));
        }
        self.drain(Purpose::Release).await
    }

    pub(super) fn wait_before_draining(&mut self, blocker: Blocker) -> Wait {
        let look_in = seconds(if blocker.reason == Reason::TrafficStopping { 2 } else { 15 });
        self.wait_for_in(blocker, look_in)
    }

    async fn reason_not_to_drain(&self, node: &Node) -> Result<Option<Blocker>> {
        let cluster = &self.engine.cluster;
        let mut pods = cluster.pods_on(&node.name).await?.items;
        pods.retain(Pod::must_leave);
        if self.honours_marks() {
            let on_pod = pods.iter().find_map(|pod| {
                Some(Blocker::on(pod, Reason::DoNotDisrupt).about(pod.do_not_disrupt.as_ref()?))
            });
            let on_node =
                marks::do_not_disrupt(node).map(|key| Blocker::new(Reason::DoNotDisrupt).about(key));
            if let Some(marked) = on_node.or(on_pod) {
                return Ok(Some(marked));
            }
        }
        if let Some(blocker) = self.stranded_by_its_volume(node, &pods).await? {
            return Ok(Some(blocker));
        }
        self.needed_by_load_balancers().await
    }

    pub(super) async fn needed_by_load_balancers(&self) -> Result<Option<Blocker>> {
        Ok(match self.engine.standing(self.id(), false).await? {
            Some(standing) => {
                standing.last_healthy.map(|group| Blocker::new(Reason::LastHealthyTarget).about(group))
            }
            None => Some(Blocker::new(Reason::TrafficStopping).about("they have not been read yet")),
        })
    }

    /// Karpenter launches a node for a pending pod, in the zone that it needs.
    async fn stranded_by_its_volume(&self, node: &Node, pods: &[Pod]) -> Result<Option<Blocker>> {
        let claims: Vec<_> = pods.iter().flat_map(Pod::claim_names).collect();
        if claims.is_empty() || self.is_karpenters() {
            return Ok(None);
        }
        let cluster = &self.engine.cluster;
        let mut nodes_by_zone = std::collections::BTreeMap::new();
        for volume in cluster.volumes(&claims).await?.iter().filter(|volume| !volume.zones.is_empty()) {
            let Some(pod) = pods.iter().find(|pod| pod.claim_names().any(|claim| claim == volume.claim))
            else {
                continue;
            };
            let mut has_a_place = false;
            for zone in &volume.zones {
                if !nodes_by_zone.contains_key(zone) {
                    nodes_by_zone.insert(zone.clone(), cluster.nodes(Some(zone)).await?);
                }
                let mut others =
                    nodes_by_zone.get(zone).into_iter().flatten().filter(|other| other.name != node.name);
                has_a_place |=
                    others.any(|other| other.is_ready() && !other.unschedulable && pod.placement.fits(other));
            }
            if !has_a_place {
                return Ok(Some(Blocker::on(pod, Reason::NoNodeInZone).about(volume.zones.join(" or "))));
            }
        }
        Ok(None)
    }

    /// An interruption, a dead machine and imminent maintenance take the pod whatever it asks.
    pub(super) fn honours_marks(&self) -> bool {
        let overrides = |cause: &offramp_core::record::Cause| {
            cause.is_urgent(self.now())
                || (cause.kind.is_involuntary() && cause.kind != CauseKind::TerminateHook)
        };
        !self.status().causes.iter().any(overrides)
            && !self.node().is_ok_and(|node| node.is_some_and(|node| !node.is_ready()))
    }

    /// Applies the opt-in remedies to someone else's drain. The cordon and the instance stay theirs.
    async fn assist(&mut self) -> Result<Wait> {
        self.status_mut().phase = Phase::Assisting;
        if self.node()?.is_some_and(marks::cordoned_by_another)
            && let Some(wait) = self.drain(Purpose::Assist).await?
        {
            return Ok(wait);
        }
        self.withdraw(
            CauseKind::OtherDrain,
            Outcome::Recovered,
            "no pod that a remedy could free is held any more",
        )
    }

    pub(super) fn withdraw(&mut self, kind: CauseKind, outcome: Outcome, why: &str) -> Result<Wait> {
        let now = self.now();
        self.status_mut().withdraw(|cause| cause.kind == kind, outcome, why, now);
        Ok(Wait::Again)
    }

    pub(super) fn give_up(&mut self, why: &str) -> Wait {
        let now = self.now();
        self.status_mut().give_up(why, now);
        Wait::Again
    }

    /// Its pods have moved. Backing out would reopen the node, and move them again to retire its replacement.
    fn stays_drained(&self) -> bool {
        let status = self.status();
        status.drain.as_ref().is_some_and(|drain| drain.drained_at.is_some())
            && status.outcome.is_none()
            && status.termination.is_none()
            && !matches!(
                status.admitted_for,
                Some(CauseKind::Empty | CauseKind::Surplus | CauseKind::OtherDrain)
            )
    }

    fn retry_refused(&mut self, fault: &ApiError) -> Wait {
        let now = self.now();
        let limit = self.status_mut().fail(FailingCall::Terminate, now);
        if now >= limit {
            return self.leave_cordoned(&format!(
                "the node is drained, but a call to finish with it was refused: {fault}"
            ));
        }
        let lasted = self.status().blocked_since.map(|since| now.duration_since(since)).unwrap_or_default();
        self.wait_for_in(
            blocker_for(fault).then(Step::LeaveCordoned, limit),
            lasted.clamp(seconds(2), LOOK_EVERY),
        )
    }

    /// The replacement runs the node's pods, so it stays.
    fn leave_cordoned(&mut self, why: &str) -> Wait {
        if self.status().capacity.as_ref().is_some_and(Capacity::is_spendable) {
            let command = "aws autoscaling terminate-instance-in-auto-scaling-group --should-decrement-desired-capacity";
            self.write_off(&format!(
                "the old instance is left running. Fix: once it may go, run `{command} --instance-id {}`",
                self.id()
            ));
        }
        self.status_mut().conclude(Outcome::LeftCordoned, why);
        Wait::Again
    }

    pub(super) async fn keep_from_scale_down(&mut self) -> Result<()> {
        self.mark_node(|marks| marks.extend([Mark::NoScaleDown, Mark::Next])).await.map(drop)
    }

    /// The limit counts from this node's last progress.
    fn gives_up_at(&self, rules: &Rules) -> Option<Timestamp> {
        let status = self.status();
        let progress = [
            status.started_at,
            status
                .capacity
                .as_ref()
                .filter(|capacity| capacity.replacement.is_some())
                .map(|capacity| capacity.changed_at),
            status.rung.as_ref().and_then(|rung| rung.tried_at).map(|at| at + rules.repair.after.0),
            status.drain.as_ref().map(|drain| drain.progress_at),
        ];
        Some(progress.into_iter().flatten().max()? + rules.drain.give_up_after.0)
    }

    fn give_up_if_stuck(&mut self, rules: &Rules, wait: Wait) -> Wait {
        let status = self.status();
        let is_stuck = status.outcome.is_none()
            && status.termination.is_none()
            && !status.blockers.iter().any(|blocker| blocker.reason.limits_itself())
            && !(self.stays_drained()
                && !status.is_blocked_by(Reason::Paused)
                && !status.is_blocked_by(Reason::Brake));
        let keeps_cordon = status.drain.is_some() && self.repairs_working_node();
        let Some((blocker, limit)) =
            status.blockers.first().zip(self.gives_up_at(rules)).filter(|_| is_stuck)
        else {
            return wait;
        };
        if self.now() >= limit {
            let why = format!(
                "no progress for {}: {}",
                rules.drain.give_up_after,
                Blocker { next: None, ..blocker.clone() }
            );
            // A pause is no fault of this node's, so its causes go back to the queue.
            return if blocker.reason == Reason::Paused {
                self.status_mut().conclude(Outcome::Cancelled, &why);
                Wait::Again
            } else if keeps_cordon {
                self.leave_cordoned(&format!("the unhealthy node could not be drained; {why}"))
            } else {
                self.give_up(&why)
            };
        }
        for blocker in
            self.status_mut().blockers.iter_mut().filter(|blocker| {
                blocker.next.is_none_or(|next| next.at > limit || next.step == Step::GiveUp)
            })
        {
            *blocker =
                blocker.clone().then(if keeps_cordon { Step::LeaveCordoned } else { Step::GiveUp }, limit);
        }
        match wait {
            Wait::Until(at) => Wait::Until(at.min(limit)),
            Wait::Again => Wait::Again,
        }
    }

    /// The limit that a drain's blockers name when nothing forces it.
    pub(super) fn chosen_limit(&self) -> Option<Timestamp> {
        self.gives_up_at(&self.rules().ok()?).filter(|_| !self.is_going())
    }
}
