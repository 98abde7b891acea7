//! Decides which queued retirements start, and gives each of the others its reason.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};

use super::{
    Fleet, Machine, Records, budget::Ledger, circuit_breakers::Health, empty, zone_turns::ZoneTurns,
};
use crate::{
    InstanceId,
    account::Group,
    annotations,
    blocker::{Blocker, Reason, Step},
    minutes,
    objects::{Host, Node, Pod},
    policy::{LocalVolumes, Mode, RepairAction, Window},
    record::{Cause, CauseKind, EntryKind, Outcome, Status, Surge, SurgeState, URGENT_FOR},
    repair::NO_NODE,
    roll::Roll,
    summary::{CircuitBreaker, FleetSummary},
};

/// Advice that no interruption has followed by then is out of date.
const ADVICE_LIFETIME: SignedDuration = minutes(60);
/// About a minute of the engine's waves, whose pace is set by Auto Scaling's rate limit.
const MOST_EMPTIED_A_SWEEP: u32 = 512;

pub(super) enum Verdict {
    Start,
    Wait(Vec<Blocker>),
    /// Something that the decision needs could not be read.
    Unknown,
    OnlyReport(String),
}

impl From<Blocker> for Verdict {
    fn from(blocker: Blocker) -> Self {
        Self::Wait(vec![blocker])
    }
}

/// The state of one round of admissions.
struct Round<'a> {
    fleet: &'a Fleet<'a>,
    rolls: &'a [Roll],
    /// The instances of a roll's later stages and zones.
    held_back: BTreeMap<&'a InstanceId, Blocker>,
    ledger: Ledger,
    health: Health,
    history_breakers: Vec<CircuitBreaker>,
    /// Each pending pod keeps one empty node, and is then taken off this list.
    pending_pods: Option<Vec<Pod>>,
    /// Of the retirements under way.
    surges: Vec<Surge>,
    emptied: u32,
}

impl Fleet<'_> {
    pub(super) fn admit(&self, records: &mut Records, rolls: &[Roll]) -> FleetSummary {
        let instances = rolls.iter().filter(|roll| roll.is_running()).flat_map(|roll| &roll.status.instances);
        let suspects: BTreeSet<_> = instances.filter(|it| it.suspect).map(|it| &it.id).collect();
        let mut round = Round::new(self, records, rolls);
        let mut queue: Vec<_> = (records.all.iter())
            .filter(|(_, record)| !record.status.is_finished() && !record.status.is_active())
            .filter_map(|(id, record)| {
                let first = record.status.causes.iter().map(|cause| self.rank(cause)).min()?;
                let machine = self.machines.get(id)?;
                Some((first, machine.instance.launched_at, id.clone(), machine))
            })
            .collect();
        queue.sort_by(|a, b| (a.0, a.1, &a.2).cmp(&(b.0, b.1, &b.2)));
        let mut turns = ZoneTurns::of(self.machines, records);
        let mut queue: Vec<_> = (queue.into_iter())
            .map(|(rank, _, id, machine)| {
                (rank, (rank.1 == CauseKind::Roll).then(|| turns.take(machine)), id, machine)
            })
            .collect();
        queue.sort_by_key(|(rank, turn, id, _)| (*rank, !suspects.contains(id), *turn));
        for (_, _, id, machine) in queue {
            round.consider(records, &id, machine);
        }

        let Round { ledger: Ledger { cluster, .. }, health, history_breakers, .. } = round;
        FleetSummary {
            swept_at: self.now,
            nodes: cluster.nodes,
            budget: self.policy.rules.budget.of(cluster.nodes),
            budget_used: cluster.retiring + cluster.unavailable,
            unhealthy_nodes: health.unhealthy,
            brakes: health
                .breakers
                .into_iter()
                .filter(|_| self.watches_health())
                .chain(history_breakers)
                .collect(),
            ..FleetSummary::default()
        }
    }

    /// The first thing that holds this cause, of those that the rest of the fleet has no part in.
    pub(super) fn own_blocker(
        &self,
        records: &Records,
        machine: &Machine<'_>,
        cause: &Cause,
    ) -> Option<Blocker> {
        match Round::new(self, records, &[]).by_own_state(records, machine, cause)? {
            Verdict::Wait(blockers) => blockers.into_iter().next(),
            _ => None,
        }
    }

    fn rank(&self, cause: &Cause) -> (bool, CauseKind, Timestamp) {
        (!cause.is_urgent(self.now), cause.kind, cause.deadline.unwrap_or(cause.at))
    }
}

impl<'a> Round<'a> {
    fn new(fleet: &'a Fleet<'a>, records: &Records, rolls: &'a [Roll]) -> Self {
        let active = records.all.values().map(|record| &record.status).filter(|status| status.is_active());
        Self {
            fleet,
            rolls,
            held_back: rolls.iter().filter(|roll| roll.is_running()).flat_map(Roll::held_back).collect(),
            ledger: fleet.ledger(records),
            health: fleet.health(records),
            history_breakers: Vec::new(),
            pending_pods: fleet.readings.pending_pods.clone(),
            surges: active.filter_map(|status| status.surge.clone()).collect(),
            emptied: 0,
        }
    }

    /// Starts the record for the first of its causes that may, or else gives it the first one's blockers.
    fn consider(&mut self, records: &mut Records, id: &InstanceId, machine: &Machine<'_>) {
        let now = self.fleet.now;
        let mut causes = records.status_mut(id).causes.clone();
        causes.sort_by_key(|cause| self.fleet.rank(cause));
        let mut waits: Option<(Cause, Vec<Blocker>)> = None;
        for cause in causes {
            match self.judge(records, machine, &cause) {
                Verdict::Start => {
                    self.ledger.admit(machine, cause.kind);
                    self.emptied += u32::from(cause.kind == CauseKind::Empty);
                    let status = records.status_mut(id);
                    status.identify(Some(machine.instance), machine.node);
                    status.admit(&cause, now);
                    status.join_failed = cause.kind == CauseKind::Repair && cause.key == NO_NODE;
                    records.admitted.insert(id.clone());
                    return;
                }
                Verdict::OnlyReport(why) => {
                    records.status_mut(id).withdraw(
                        |other| other.is_same(&cause),
                        Outcome::Reported,
                        &why,
                        now,
                    );
                }
                Verdict::Wait(blockers) => {
                    if blockers.iter().any(|blocker| blocker.reason == Reason::PodCompleting) {
                        records.status_mut(id).completion_wait_since.get_or_insert(now);
                    }
                    if blockers.iter().any(|blocker| blocker.reason == Reason::ReportOnly) {
                        let finding = match cause.kind {
                            CauseKind::Empty => {
                                format!("{cause}. To act on it: set empty.mode to Act in the policy")
                            }
                            _ => format!("{cause}. To act on it: offramp retire {}", machine.name()),
                        };
                        records.status_mut(id).note_once(EntryKind::Finding, finding, now);
                    }
                    // A cause that is only reported must not hide why another does not start.
                    let is_idle = |blockers: &[Blocker]| {
                        blockers
                            .iter()
                            .all(|blocker| matches!(blocker.reason, Reason::ReportOnly | Reason::NotDue))
                    };
                    if waits.as_ref().is_none_or(|(_, first)| is_idle(first) && !is_idle(&blockers)) {
                        waits = Some((cause, blockers));
                    }
                }
                Verdict::Unknown => {}
            }
        }
        if let Some((cause, blockers)) = waits {
            keep_waiting(records.status_mut(id), &cause, blockers, now);
        }
    }

    fn judge(&mut self, records: &Records, machine: &Machine<'_>, cause: &Cause) -> Verdict {
        self.by_own_state(records, machine, cause)
            .or_else(|| self.by_circuit_breakers(records, machine, cause).map(Verdict::from))
            .or_else(|| self.by_other_retirements(machine, cause).map(Verdict::from))
            .or_else(|| self.by_limits(machine, cause))
            .or_else(|| self.by_completions(records, machine, cause).map(Verdict::from))
            .or_else(|| self.lacks_news_of_group(machine, cause).then_some(Verdict::Unknown))
            .unwrap_or(Verdict::Start)
    }

    fn by_own_state(&mut self, records: &Records, machine: &Machine<'_>, cause: &Cause) -> Option<Verdict> {
        let retry_at = records.status(&machine.instance.id).and_then(|it| it.retry_at(cause, self.fleet.now));
        if cause.kind == CauseKind::OtherDrain {
            return Some(self.judge_other_drain(machine, retry_at));
        }
        let gave_up =
            |at| Blocker::new(Reason::NotDue).about("the last attempt gave up").then(Step::Start, at);
        self.by_cause(records, machine, cause)
            .or_else(|| retry_at.map(gave_up).map(Verdict::from))
            .or_else(|| self.by_switches(machine, cause).map(Verdict::from))
            .or_else(|| self.fleet.by_outside_switches(machine, cause))
            .or_else(|| self.by_local_volumes(machine, cause))
            .or_else(|| self.by_do_not_disrupt(machine, cause))
    }

    /// A cause that came after the sweep chose which groups to ask about waits for the next one.
    fn lacks_news_of_group(&self, machine: &Machine<'_>, cause: &Cause) -> bool {
        let was_asked = |group: &Group| self.fleet.readings.other_work.contains_key(&group.name);
        cause.kind != CauseKind::Surplus && !machine.group.is_none_or(was_asked)
    }

    /// What the policy says of this kind of cause.
    fn by_cause(&mut self, records: &Records, machine: &Machine<'_>, cause: &Cause) -> Option<Verdict> {
        let (now, rules) = (self.fleet.now, &machine.rules);
        let by_mode = |mode, setting: &str| match mode {
            Mode::Ignore => Some(Blocker::new(Reason::SwitchedOff).about(setting)),
            Mode::Report => Some(Blocker::new(Reason::ReportOnly).about(setting)),
            Mode::Act => None,
        };
        let not_before = |at: Option<Timestamp>| {
            at.filter(|at| now < *at).map(|at| Blocker::new(Reason::NotDue).then(Step::Start, at))
        };
        match cause.kind {
            CauseKind::Repair => {
                let veto = machine.node.filter(|node| annotations::vetoes_repair(node));
                let veto = veto.map(|_| Blocker::new(Reason::DoNotDisrupt).about(annotations::DO_NOT_REPAIR));
                not_before(cause.deadline)
                    .or(by_mode(rules.repair.mode, "repair.mode"))
                    .or(veto)
                    .map(Into::into)
            }
            CauseKind::Health => {
                let code = cause.detail.as_deref().unwrap_or_default();
                let (mode, before) = rules.health.for_code(code);
                let setting = match mode == rules.health.mode {
                    true => "health.mode".to_owned(),
                    false => format!("the mode of {code} in health.events"),
                };
                let due_at = cause.deadline.zip(before).map(|(opens, before)| opens - before.0);
                by_mode(mode, &setting).or(not_before(due_at)).map(Into::into)
            }
            CauseKind::Rebalance => {
                self.advice_is_only_reported(records, machine, cause).map(Verdict::OnlyReport)
            }
            CauseKind::Empty => {
                let (Some(node), Some(pending), Some(_)) =
                    (machine.node, &mut self.pending_pods, &self.fleet.readings.pods)
                else {
                    return Some(Verdict::Unknown);
                };
                let blocker = empty::node_blocker(node, &rules.empty, cause.at, pending, now)?;
                pending.retain(|pod| blocker.pod.as_ref() != Some(&pod.name));
                Some(blocker.into())
            }
            _ => None,
        }
    }

    fn advice_is_only_reported(
        &self,
        records: &Records,
        machine: &Machine<'_>,
        cause: &Cause,
    ) -> Option<String> {
        let rules = &machine.rules.rebalance;
        let replaced = self.fleet.started_this_hour(records, CauseKind::Rebalance, machine.pool());
        let why = if rules.mode != Mode::Act {
            format!("rebalance.mode is {:?}. To act on it: offramp retire {}", rules.mode, machine.name())
        } else if machine.owner().rebalances_itself() {
            "the group replaces the instance by itself".to_owned()
        } else if machine.pool().is_none() {
            "the instance is in no group, so nothing would replace it".to_owned()
        } else if replaced >= rules.max_per_hour as usize {
            format!("the group has reached its limit of {} such replacements an hour", rules.max_per_hour)
        } else if self.fleet.now > cause.at + ADVICE_LIFETIME {
            "it is over an hour old".to_owned()
        } else {
            return None;
        };
        Some(format!("the rebalance recommendation is not acted on: {why}"))
    }

    fn by_switches(&self, machine: &Machine<'_>, cause: &Cause) -> Option<Blocker> {
        let fleet = self.fleet;
        if !machine.in_service() {
            let state = machine.member.map_or("not running in its group", |member| &member.lifecycle.0);
            return Some(Blocker::new(Reason::NotInService).about(state));
        }
        // Taking back an unused replacement is undoing, which neither a pause nor a window holds up.
        if cause.kind == CauseKind::Surplus {
            return None;
        }
        if let Some(stop) = self.stop_switch(machine) {
            return Some(stop);
        }
        if cause.kind == CauseKind::Roll
            && self
                .rolls
                .iter()
                .any(|roll| roll.name == cause.key && (roll.spec.paused || roll.unreadable.is_some()))
        {
            return Some(Blocker::new(Reason::Paused).about(format!("roll {}", cause.key)));
        }
        if let Some(blocker) =
            self.held_back.get(&machine.instance.id).filter(|_| cause.kind == CauseKind::Roll)
        {
            return Some(blocker.clone());
        }
        if let Some(work) = machine.group.and_then(|group| *fleet.readings.other_work.get(&group.name)?) {
            return Some(Blocker::new(Reason::GroupUpdating).about(work));
        }
        if cause.kind != CauseKind::Empty && machine.group.is_some_and(|group| group.suspends("Launch")) {
            return Some(Blocker::new(Reason::GroupSuspended).about("Launch"));
        }
        let opens_at = Window::next_for(&machine.rules.windows, cause.kind, fleet.now)?;
        (fleet.now < opens_at && !cause.is_urgent(fleet.now))
            .then(|| Blocker::new(Reason::OutsideWindow).then(Step::Start, opens_at))
    }

    fn stop_switch(&self, machine: &Machine<'_>) -> Option<Blocker> {
        if self.fleet.teardown || machine.group.is_some_and(|group| group.is_torn_down()) {
            Some(Blocker::new(Reason::Teardown))
        } else {
            self.fleet.policy.paused.then(|| Blocker::new(Reason::Paused).about("Offramp"))
        }
    }

    fn by_local_volumes(&self, machine: &Machine<'_>, cause: &Cause) -> Option<Verdict> {
        let keeps_pods_and_disks = match machine.rules.repair.actions.first() {
            Some(RepairAction::Notify) => true,
            Some(RepairAction::Reboot) => !machine.is_ready(),
            _ => false,
        };
        if machine.rules.drain.local_volumes == LocalVolumes::Discard
            || (cause.kind == CauseKind::Repair && keeps_pods_and_disks)
        {
            return None;
        }
        let pinned = match &self.fleet.readings.volumes {
            Some(Ok(pinned)) if pinned.volumes.is_empty() => return None,
            Some(Ok(pinned)) => pinned,
            Some(Err(why)) => return Some(Blocker::new(Reason::ClusterUnreadable).about(why).into()),
            None => return Some(Verdict::Unknown),
        };
        let mut host = Host {
            node: machine.node,
            names: machine.instance.id.usual_node_names(Some(machine.instance)),
            claims: pinned.claims.get(machine.name()).cloned().unwrap_or_default(),
        };
        host.add_names_of(&machine.instance.id, &self.fleet.inventory.nodes);
        Blocker::by_local_volumes(&host.local_claims(&pinned.volumes, &self.fleet.inventory.nodes))
            .map(Into::into)
    }

    fn by_do_not_disrupt(&self, machine: &Machine<'_>, cause: &Cause) -> Option<Verdict> {
        let node = machine.node.filter(|_| !cause.is_urgent(self.fleet.now))?;
        let protected = match annotations::do_not_disrupt(node) {
            Some(key) => Blocker::new(Reason::DoNotDisrupt).about(key),
            // The pods of a dead node are disrupted already.
            None if !node.is_ready() => return None,
            None => {
                let Some(pods) = &self.fleet.readings.pods else { return Some(Verdict::Unknown) };
                pods.protected_pod(&node.name)?.clone()
            }
        };
        let overridden_at =
            cause.deadline.filter(|opens| cause.kind == CauseKind::Health && *opens > cause.at);
        let starts_at = overridden_at
            .map(|opens| opens - URGENT_FOR)
            .into_iter()
            .chain(protected.next.map(|next| next.at));
        Some(
            starts_at
                .min()
                .into_iter()
                .fold(protected, |protected, at| protected.then(Step::Start, at))
                .into(),
        )
    }

    /// The wait begins when the node's turn has come, and is spent in the queue, where it uses no budget.
    fn by_completions(&self, records: &Records, machine: &Machine<'_>, cause: &Cause) -> Option<Blocker> {
        let now = self.fleet.now;
        let node = machine.node.filter(|node| node.is_ready() && !cause.is_urgent(now))?;
        let since = records.status(&machine.instance.id).and_then(|status| status.completion_wait_since);
        self.fleet.readings.pods.as_ref()?.completing(&node.name, &machine.rules, since.unwrap_or(now), now)
    }

    /// In a mass failure, no cause but a person's request takes an unhealthy node.
    fn by_circuit_breakers(
        &mut self,
        records: &Records,
        machine: &Machine<'_>,
        cause: &Cause,
    ) -> Option<Blocker> {
        let is_repair = cause.kind == CauseKind::Repair;
        let obeys_breakers = match cause.kind {
            CauseKind::Repair => true,
            CauseKind::Manual => false,
            CauseKind::Surplus => machine.node.is_some() && !machine.is_ready(),
            _ => !machine.is_ready(),
        };
        if let Some(breaker) = self.health.breaker_on(machine).filter(|_| obeys_breakers) {
            return Some(Blocker::new(Reason::Brake).about(&breaker.message));
        }
        let breaker = is_repair.then(|| self.fleet.breaker_by_history(records, machine))??;
        let blocker = Blocker::new(Reason::Brake).about(&breaker.message);
        if !self.history_breakers.contains(&breaker) {
            self.history_breakers.push(breaker);
        }
        Some(blocker)
    }

    /// An instance that was launched for another retirement is left to it, or both would count on one launch.
    fn by_other_retirements(&self, machine: &Machine<'_>, cause: &Cause) -> Option<Blocker> {
        let id = &machine.instance.id;
        let cannot_wait = cause.kind == CauseKind::Repair || cause.is_urgent(self.fleet.now);
        let counts_on_it = |surge: &Surge| match (&surge.state, surge.replacement()) {
            _ if cause.kind == CauseKind::Surplus => false,
            (SurgeState::Releasing { by, .. }, _) => by.as_ref() == Some(id),
            _ if cannot_wait => false,
            (_, Some(replacement)) => replacement.instance == *id,
            (_, None) => {
                !surge.is_released()
                    && machine.pool() == Some(&surge.group)
                    && !surge.earlier_members.contains(id)
            }
        };
        let why = "it may be about to take over another node's pods";
        self.surges.iter().any(counts_on_it).then(|| Blocker::new(Reason::NotDue).about(why))
    }

    fn by_node_pool(&self, name: &str, machine: &Machine<'_>, cause: &Cause) -> Option<Verdict> {
        if machine.node.is_some_and(Node::is_disrupted_by_karpenter) {
            return Some(
                Blocker::new(Reason::GroupUpdating).about("Karpenter's own replacement of this node").into(),
            );
        }
        // Karpenter's budgets hold neither a Node that someone deletes nor scheduled maintenance.
        if cause.kind == CauseKind::Manual || cause.is_urgent(self.fleet.now) {
            return None;
        }
        let Some(pools) = &self.fleet.readings.pools else { return Some(Verdict::Unknown) };
        let (pool, usage) = (pools.iter().find(|pool| pool.name == name), self.ledger.of(machine));
        if cause.kind == CauseKind::Empty && pool.is_some_and(|pool| pool.replicas.is_some()) {
            return Some(Blocker::new(Reason::MinimumSize).about(name).into());
        }
        let is_going = |node: &Node| node.deleting || node.is_disrupted_by_karpenter();
        let going = self
            .fleet
            .machines
            .values()
            .filter(|it| it.pool() == Some(name) && it.node.is_some_and(is_going));
        let others_out = if machine.is_ready() { usage.unavailable + going.count() } else { 0 };
        let allowed = pool.map_or(0, |pool| pool.allowance(usage.nodes, cause.kind, self.fleet.now));
        (usage.retiring + usage.emptying + others_out >= allowed)
            .then(|| Blocker::new(Reason::PoolBudget).about(name).into())
    }

    fn by_limits(&self, machine: &Machine<'_>, cause: &Cause) -> Option<Verdict> {
        let usage = self.ledger.of(machine);
        if let Some(verdict) =
            machine.owner().node_pool().and_then(|name| self.by_node_pool(name, machine, cause))
        {
            return Some(verdict);
        }
        if cause.kind != CauseKind::Empty {
            return self.fleet.budget_blocker(&self.ledger, machine, cause.kind).map(Into::into);
        }
        let at_minimum =
            machine.group.filter(|g| g.desired as usize <= g.min as usize + usage.emptying + usage.retiring);
        let blocker = if machine.member.is_some_and(|member| member.protected_from_scale_in) {
            Blocker::new(Reason::ScaleInProtected)
        } else if let Some(group) = at_minimum {
            Blocker::new(Reason::MinimumSize).about(&group.name)
        } else if machine.pool().is_none() && !machine.rules.replace.terminate_ungrouped {
            Blocker::new(Reason::NoGroup)
        } else if self.emptied >= machine.rules.empty.max_per_sweep.min(MOST_EMPTIED_A_SWEEP) {
            Blocker::new(Reason::SweepLimit)
        } else {
            return None;
        };
        Some(blocker.into())
    }

    /// Someone else's drain is always reported, and assisted only where a remedy that is switched on fits.
    fn judge_other_drain(&self, machine: &Machine<'_>, retry_at: Option<Timestamp>) -> Verdict {
        let held_pods = self.fleet.readings.held_pods.as_ref().zip(machine.node);
        let Some(held) = held_pods.and_then(|(held, node)| held.get(&node.name)) else {
            return Verdict::Unknown;
        };
        let remedies = &machine.rules.remedies;
        let has_remedy = |blocker: &Blocker| match blocker.reason {
            Reason::PdbNeverAllows => remedies.extra_replica && blocker.is_of_deployment(),
            Reason::PdbHeldByUnreadyPods => remedies.delete_unready_after.is_some(),
            _ => false,
        };
        let may_assist =
            remedies.assist_other_drains && retry_at.is_none() && self.stop_switch(machine).is_none();
        if may_assist && held.iter().any(has_remedy) { Verdict::Start } else { Verdict::Wait(held.clone()) }
    }
}

/// Says why on the timeline, and so in an Event, only when the reason changes.
fn keep_waiting(status: &mut Status, cause: &Cause, blockers: Vec<Blocker>, now: Timestamp) {
    let first = blockers
        .first()
        .filter(|first| !first.reason.needs_attention() && first.reason != Reason::ReportOnly);
    if let Some(first) = first.filter(|first| !status.is_blocked_by(first.reason)) {
        status.note(EntryKind::Waiting, format!("{} waits: {first}", cause.kind), now);
    }
    status.set_blockers(blockers, now);
}
