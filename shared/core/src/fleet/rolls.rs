//! Steps each roll. A roll only raises causes and tracks progress, by instance and never by a count of nodes.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::{Fleet, Machine, Records, new_machines};
use crate::{
    CauseKind,
    fleet::repair::NO_NODE,
    kubernetes::node_changes::NodeChange,
    pool::Revert,
    record::{Cause, FailedImage, Outcome, Status, blocker::Reason},
    roll::{Canary, Roll, RollInstance, RollPhase, RollState},
    text::{clip, count, some_of},
};

/// The `harm` of an instance that has gone, until its record says how it left.
const UNSEEN: &str = "it left before Offramp could drain it";

impl Fleet<'_> {
    pub(super) fn step_rolls(&self, rolls: &mut [Roll], records: &mut Records) {
        for index in 0..rolls.len() {
            if rolls[index].is_to_resume() && rolls[index].rival(rolls).is_none() {
                self.resume(&mut rolls[index]);
            }
            // For good, since the later roll that has overtaken it may be deleted.
            if rolls[index].due_promotion(rolls).is_none() {
                rolls[index].status.promotion.take_if(|it| it.written_at.is_none());
            }
            let roll = &mut rolls[index];
            if roll.is_running() && roll.status.update.is_none() {
                self.step_roll(roll, records);
            } else if roll.is_finished() && !roll.is_to_resume() {
                roll.set_conditions(roll.status.phase != RollPhase::Succeeded, self.now);
            }
        }
        let has_no_roll = |cause: &Cause| {
            cause.kind == CauseKind::Roll
                && !rolls
                    .iter()
                    .any(|roll| roll.name == cause.key && (roll.is_running() || roll.unreadable.is_some()))
        };
        for record in records.all.values_mut() {
            record.status.withdraw(
                has_no_roll,
                Outcome::Cancelled,
                "its Roll has ended or was deleted",
                self.now,
            );
        }
    }

    fn resume(&self, roll: &mut Roll) {
        if roll.status.update.is_some() {
            return roll.update_anew(self.now);
        }
        let status = &mut roll.status;
        (status.halted, status.finished_at, status.soak) = (None, None, None);
        status.failed_image = None;
        (status.resumes, status.resumed_at) = (roll.spec.resumes, Some(self.now));
        status.new_instances.clear();
        if status.canary != Some(Canary::Ready) {
            status.stages_done = None;
        }
        for instance in status.instances.iter_mut().filter(|it| it.state == RollState::SetAside) {
            (instance.state, instance.blocker) = (RollState::Waiting, None);
        }
    }

    /// Adds to a move the nodes that its old pool has launched since it began, or has started again.
    fn take_in_newcomers(&self, roll: &mut Roll, records: &Records) {
        if roll.spec.to.is_none() || roll.status.halted.is_some() {
            return;
        }
        let id = roll.pool().into_owned();
        let instances = self.machines.values().filter(|it| it.in_service()).map(|it| it.instance);
        let mut members = self.inventory.pool(&id).map(|pool| pool.members(instances)).unwrap_or_default();
        let known = BTreeSet::from_iter(roll.status.instances.iter().map(|it| &it.id));
        members.retain(|it| !known.contains(it.id) && self.machines.contains_key(it.id));
        let newcomers = roll.spec.select(members, self.now);
        let (status, mut has_grown) = (&mut roll.status, !newcomers.is_empty());
        for instance in status.instances.iter_mut().filter(|it| it.state == RollState::Replaced) {
            let left_at = records.status(&instance.id).and_then(Status::left_at).max(status.started_at);
            let is_back = |it: &Machine<'_>| {
                it.in_service()
                    && it.is_ready()
                    && it.pool_id().as_ref() == Some(&id)
                    && Some(it.instance.launched_at) > left_at
            };
            if self.machines.get(&instance.id).is_some_and(is_back) {
                (instance.state, has_grown) = (RollState::Waiting, true);
                // Its record has begun another attempt, or is about to.
                if instance.harm.take_if(|harm| harm == UNSEEN).is_some() {
                    let attempts = records.status(&instance.id).into_iter().flat_map(Status::attempts);
                    let outcome = attempts.filter_map(|it| it.outcome).filter(|it| it.left()).last();
                    let harmful = Some(outcome.unwrap_or(Outcome::Undrained)).filter(|it| it.is_harmful());
                    instance.harm = harmful.map(|it| format!("{it}, before it was started again"));
                }
            }
        }
        status.instances.extend(newcomers.into_iter().map(|it| RollInstance { zone: None, ..it }));
        status.total = status.instances.len() as u32;
        // Stages that ended for want of an instance have shown nothing.
        if has_grown && status.canary != Some(Canary::Ready) {
            status.stages_done = None;
        }
    }

    /// Returns why to halt a move whose new pool is gone.
    fn lost_destination(&self, roll: &Roll) -> Option<String> {
        let to = roll.spec.to.as_ref().map(|_| roll.destination())?;
        let is_there = match to.group() {
            Some(name) => self.inventory.groups.get(name).is_some_and(|group| !group.is_torn_down()),
            None => self.has_node_pool(&to),
        };
        (!is_there).then(|| format!("{to} is deleted, has a maximum size of 0, or is no longer attached"))
    }

    /// Returns the old group of a move, if that wants instances which it has yet to launch.
    fn refilling_group(&self, roll: &Roll) -> Option<&str> {
        let group = self.inventory.groups.get(roll.pool().group()?).filter(|_| roll.spec.to.is_some())?;
        let staying = roll.status.instances.iter().filter(|it| it.state != RollState::Replaced).count();
        (group.desired as usize > staying && !group.suspends("Launch")).then_some(&group.name)
    }

    fn step_roll(&self, roll: &mut Roll, records: &mut Records) {
        let to = roll.spec.to.as_ref().map(|_| roll.destination().into());
        let cause = Cause { to, ..Cause::new(CauseKind::Roll, &roll.name, self.now) };
        let mut instances = std::mem::take(&mut roll.status.instances);
        // With a start in the future, nothing would count as having happened since.
        roll.status.started_at = roll.status.started_at.min(Some(self.now));
        roll.status.resumed_at = roll.status.resumed_at.min(Some(self.now));
        // A resume that was asked for before a halt does not end that halt.
        roll.status.resumes =
            roll.spec.resumes.filter(|_| roll.status.halted.is_none()).or(roll.status.resumes);
        for instance in instances.iter_mut().filter(|instance| instance.is_open()) {
            self.score(roll, instance, &cause, records);
            let is_kept = records.status(&instance.id).is_some_and(Status::is_kept);
            instance.kept_in = (instance.kept_in.filter(|_| instance.state == RollState::Retiring))
                .or(roll.stage().filter(|_| is_kept).map(|(number, _)| number));
        }
        // The record of an instance that something else took may come after the group has let it go.
        for instance in instances.iter_mut().filter(|instance| instance.state == RollState::Replaced) {
            let (status, since) = (records.status(&instance.id), roll.status.started_at);
            if status.is_some_and(|it| it.finished_at() >= since && it.outcome().is_some_and(Outcome::left)) {
                instance.harm.take_if(|harm| harm == UNSEEN);
            }
            instance.harm = instance.harm.take().or_else(|| harm_since(status?, since));
        }
        roll.status.instances = instances;
        let new = new_machines(roll, self.machines);
        roll.status.halted = roll.status.halted.take().or_else(|| self.failed_launch(roll, &new));
        self.note_target(roll);
        if roll.status.halted.is_none() && !roll.spec.aborted {
            roll.status.halted =
                (self.lost_destination(roll).or_else(|| self.outdated_replacement(roll, &new)))
                    .or_else(|| failure_elsewhere(roll, records))
                    .or_else(|| self.step_stages(roll, &new, records));
        }
        let instances = &roll.status.instances;
        let stop = roll.status.halted.as_ref().map(|_| "halted").or(roll.spec.aborted.then_some("aborted"));

        let mut is_tidy = !records.all.iter().any(|(id, record)| {
            let status = &record.status;
            // An unused replacement that is held for good reports that on its own record.
            let is_held = |machine| !status.is_active() && self.lasting_blocker(status, machine).is_some();
            status.outstanding_surge().is_some_and(|surge| surge.pool() == roll.destination())
                && !self.machines.get(id).is_some_and(is_held)
        });
        for instance in instances {
            let node =
                self.machines.get(&instance.id).filter(|machine| machine.in_service()).and_then(|m| m.node);
            let status = records.status(&instance.id).filter(|status| !status.is_finished());
            is_tidy &= match status {
                Some(status) => {
                    status.admitted_for() != Some(CauseKind::Roll)
                        && !(status.is_involuntary() && instance.state == RollState::Replaced)
                        && !status.causes.iter().any(|c| c.is_same(&cause))
                }
                None => !node.is_some_and(|node| NodeChange::Next.is_ours_on(node)),
            };
            let is_there = self.machines.contains_key(&instance.id);
            match stop {
                Some(how) => records.all.get_mut(&instance.id).into_iter().for_each(|record| {
                    let why = format!("the roll was {how}");
                    record.status.withdraw(|other| other.is_same(&cause), Outcome::Cancelled, &why, self.now);
                }),
                None if instance.state == RollState::Waiting && is_there => {
                    let status = records.status_mut(&instance.id);
                    status.closed_causes.retain(|closed| {
                        closed.kind != CauseKind::Roll || Some(closed.closed_at) >= roll.status.resumed_at
                    });
                    status.add_cause(cause.clone().with_detail(&instance.reason), self.now);
                }
                // Again in each sweep, as the Roll is stored before the record, whose write may fail.
                None if instance.state == RollState::SetAside => {
                    if let Some((record, why)) =
                        records.all.get_mut(&instance.id).zip(instance.blocker.as_ref())
                    {
                        record.status.withdraw(|other| other.is_same(&cause), Outcome::GaveUp, why, self.now);
                    }
                }
                // Its group has let it go, and may retain it for good.
                None if instance.state == RollState::Replaced
                    && status.is_some_and(|it| it.is_blocked_by(Reason::NotInService)) =>
                {
                    let (status, why) = (records.status_mut(&instance.id), "the instance has left its group");
                    status.withdraw(|other| other.is_same(&cause), Outcome::Cancelled, why, self.now);
                }
                None if roll.status.canary != Some(Canary::Ready) => {
                    let record = records.all.get_mut(&instance.id).filter(|it| it.status.is_ahead());
                    let why = "the roll tries one node first again";
                    record.into_iter().for_each(|it| it.status.conclude(Outcome::Cancelled, why, self.now));
                }
                None => {}
            }
        }
        // Last, so that the Roll is stored with them before any of them starts.
        self.take_in_newcomers(roll, records);
        self.report(roll, &new, records, is_tidy);
    }

    fn score(&self, roll: &mut Roll, instance: &mut RollInstance, cause: &Cause, records: &mut Records) {
        let machine = self.machines.get(&instance.id);
        let group = roll.pool().group().and_then(|name| self.inventory.groups.get(name));
        let is_of_node_pool = roll.spec.node_pool.is_some();
        let is_in_node_pool =
            is_of_node_pool && self.inventory.instances.get(&instance.id).is_some_and(|it| it.state.is_up());
        let member = machine
            .and_then(|machine| machine.member)
            .or_else(|| group?.members.iter().find(|m| m.id == instance.id));
        let is_gone = !is_in_node_pool && member.is_none_or(|member| member.lifecycle.is_terminating());
        if records.unreadable.contains(&instance.id) && !is_gone {
            (instance.state, instance.blocker) =
                (RollState::SetAside, Some("its Retirement cannot be read".into()));
            return;
        }
        let status = records.all.get_mut(&instance.id).map(|record| &mut record.status);
        let began_at = roll.attempt_began_at();
        let since_start = |at| Some(at) >= began_at;
        // At once, so that no other node begins or goes on while this one is put back.
        if let Some(status) = status.as_deref().filter(|status| status.finished_at().is_none_or(since_start))
        {
            roll.status.halted = roll.status.halted.take().or(status.recovery.failure.clone());
        }
        // A move takes an instance again that has been started since it left.
        let started_at =
            machine.filter(|it| roll.spec.to.is_some() && it.in_service()).map(|it| it.instance.launched_at);
        let has_left = |status: &Status| {
            status.outcome().is_some_and(Outcome::left)
                && status.finished_at().is_some_and(since_start)
                && status.left_at() >= started_at
        };
        let is_hooked = member.is_some_and(|member| {
            member.lifecycle.is_terminating() && !member.lifecycle.waits_for().is_empty()
        });
        let is_being_deleted =
            is_in_node_pool && machine.and_then(|it| it.node).is_some_and(|it| it.deleting);
        if is_hooked
            || is_being_deleted
            || status.as_ref().is_some_and(|s| {
                s.is_active() && (s.is_involuntary() || s.admitted_for().is_some_and(CauseKind::is_voluntary))
            })
        {
            instance.state = RollState::Retiring;
            return;
        }
        if is_gone || status.as_deref().is_some_and(has_left) {
            instance.state = RollState::Replaced;
            // One that a move has taken again keeps the harm of its first exit.
            instance.harm.get_or_insert_with(|| UNSEEN.into());
            return;
        }
        instance.state = RollState::Waiting;
        let was_given_up = |status: &Status| {
            status
                .closed(cause.kind, &cause.key)
                .is_some_and(|closed| closed.retry_at.is_some() && since_start(closed.closed_at))
        };
        let is_left_cordoned = |status: &Status| {
            status.outcome() == Some(Outcome::LeftCordoned) && status.finished_at().is_some_and(since_start)
        };
        instance.blocker = match (machine, member) {
            // The next instance would most likely be left cordoned too.
            _ if status.as_deref().is_some_and(is_left_cordoned) => status.as_ref().map(|status| {
                let why = format!("{} is left cordoned: {}", instance.id, status.message);
                roll.status.halted.insert(why).clone()
            }),
            _ if status.as_deref().is_some_and(was_given_up) => status.as_ref().map(|status| {
                let why = status.outcome_reason().unwrap_or("cancelled by request").to_owned();
                if status.join_failed {
                    roll.status.halted = Some(why.clone());
                }
                why
            }),
            (_, Some(member)) if !member.lifecycle.is_capacity() => {
                Some(format!("the instance is {}", member.lifecycle.0))
            }
            (Some(machine), _) => status.as_deref().and_then(|status| self.lasting_blocker(status, machine)),
            (None, Some(member)) if member.lifecycle.is_pending() => None,
            (None, _) => Some("Offramp does not manage the instance".into()),
        };
        if let Some(why) = &instance.blocker {
            instance.state = RollState::SetAside;
            if let Some(status) = status {
                status.withdraw(|other| other.is_same(cause), Outcome::GaveUp, why, self.now);
            }
        }
    }

    fn lasting_blocker(&self, status: &Status, machine: &Machine<'_>) -> Option<String> {
        let has_lasted =
            status.blocked_since.is_some_and(|since| self.now >= since + machine.rules.drain.give_up_after.0);
        let mark = status
            .blockers
            .iter()
            .find(|blocker| matches!(blocker.reason, Reason::DoNotDisrupt | Reason::LocalVolume));
        mark.filter(|_| has_lasted).map(ToString::to_string)
    }

    /// Returns why to halt if a new instance never joined, which is how a bad launch shows under `DrainFirst`.
    fn failed_launch(&self, roll: &Roll, new: &[&Machine<'_>]) -> Option<String> {
        let failed = new.iter().find(|machine| {
            self.unhealthy_conditions(machine).iter().any(|unhealthy| unhealthy.key == NO_NODE)
        })?;
        let is_needed = roll.status.instances.iter().any(RollInstance::is_open);
        is_needed.then(|| format!("the new instance {} never joined the cluster", failed.instance.id))
    }

    /// Returns why to halt if a new instance is outdated itself, as one from a warm pool can be.
    fn outdated_replacement(&self, roll: &Roll, new: &[&Machine<'_>]) -> Option<String> {
        let launcher = self.launcher(&roll.destination())?;
        let launched = new.iter().filter(|machine| roll.existed_at(machine.instance.launched_at));
        launched.filter(|_| roll.status.changed_target.is_none()).find_map(|machine| {
            let why = machine.drift(launcher)?;
            let hint = ". If the group has a warm pool, terminate the instances in it, so that it fills anew";
            let hint = if machine.group.is_some() { hint } else { "" };
            Some(format!("the new instance {} is outdated itself: it {why}{hint}", machine.instance.id))
        })
    }

    /// Records the new instances of a halted roll, and returns the text that says how to resume or roll back.
    fn advice_after_halt(&self, roll: &mut Roll, new: &[&Machine<'_>]) -> String {
        let new = Vec::from_iter(new.iter().filter(|machine| roll.existed_at(machine.instance.launched_at)));
        roll.status.new_instances = new.iter().map(|machine| machine.instance.id.clone()).collect();
        let mut text = String::new();
        if !new.is_empty() {
            text += &format!(
                ". New nodes that are still running: {}",
                some_of(new.iter().map(|machine| machine.name()))
            );
        }
        text += &self.way_back(roll).map(|way| format!(". {way}")).unwrap_or_default();
        text + &format!(". To try again, run `{} --resume`", roll.command())
    }

    /// Returns the sentence that says how to have the roll's group launch what it did before, unless it does.
    pub(super) fn way_back(&self, roll: &Roll) -> Option<String> {
        let name = &roll.spec.pool().argument();
        if let Some(to) = &roll.spec.to {
            return Some(format!("To go back, run `offramp roll {} --to {name}`", to.id().argument()));
        }
        if roll.spec.node_pool.is_some() {
            return Some(format!(
                "Karpenter still launches the same for every scale-up. To go back, revert the NodePool or its \
                 EC2NodeClass, and run `offramp roll {name}`"
            ));
        }
        let Some(before) = &roll.status.launched_before else {
            if roll.status.goes_back {
                return None;
            }
            let origin = roll.status.origin.as_deref().unwrap_or("what it launched before");
            return Some(format!("To go back, set the group to {origin} and run `offramp roll {name}`"));
        };
        let templates = self.readings.launch_templates.get(name).map_or(&[][..], Vec::as_slice);
        let revert = Some(Revert::of(self.inventory.groups.get(name)?, templates, before))
            .filter(|it| !it.is_empty())?;
        Some(match revert.can_be_made() {
            true => format!("To go back, run `offramp roll {name} --rollback`, which will {revert}"),
            false => format!("To go back, {revert}, and run `offramp roll {name}`"),
        })
    }

    fn report(&self, roll: &mut Roll, new: &[&Machine<'_>], records: &Records, is_tidy: bool) {
        let advice_after_halt =
            if roll.status.halted.is_some() { self.advice_after_halt(roll, new) } else { String::new() };
        let (at_stage, has_stages_left) = (self.wait_at_stage(roll), roll.stage().is_some());
        // Unless this sweep has seen what the group launches and the new nodes' pods, either may be wrong.
        let is_confirmed = (self.launcher(&roll.destination()).is_some()
            && self.readings.pods_on_new_nodes.contains_key(&roll.name))
            || new.is_empty();
        let refilling = self.refilling_group(roll);
        let status = &mut roll.status;
        let in_state = |state| status.instances.iter().filter(move |instance| instance.state == state);
        let (replaced, set_aside) =
            (in_state(RollState::Replaced).count(), in_state(RollState::SetAside).count());
        let mut score = format!("{replaced} of {} replaced", count(status.instances.len(), "instance"));
        let harmed = status
            .instances
            .iter()
            .filter_map(|instance| Some(format!("{} ({})", instance.id, instance.harm.as_ref()?)));
        let harmed = some_of(harmed);
        if !harmed.is_empty() {
            score += &format!("; not drained cleanly: {harmed}");
        }
        let is_any_open = status.instances.iter().any(RollInstance::is_open);
        let is_done = !is_any_open && !has_stages_left && is_confirmed && refilling.is_none();
        let (phase, mut message) = match &status.halted {
            Some(why) if is_tidy => (
                RollPhase::Halted,
                format!("halted with {score}: {}{advice_after_halt}", why.trim_end_matches('.')),
            ),
            None if is_tidy && is_done && set_aside == 0 => {
                (if harmed.is_empty() { RollPhase::Succeeded } else { RollPhase::Incomplete }, score)
            }
            None if is_tidy && is_done => {
                let ids = some_of(in_state(RollState::SetAside).map(|instance| &instance.id));
                (RollPhase::Incomplete, format!("{score}; skipped: {ids}"))
            }
            None if is_tidy && roll.spec.aborted => (RollPhase::Aborted, format!("aborted with {score}")),
            None if roll.spec.paused && !roll.spec.aborted => (RollPhase::Paused, score),
            None if !roll.spec.aborted => {
                let next = in_state(RollState::Retiring).chain(in_state(RollState::Waiting));
                let mut next = Vec::from_iter(next.filter_map(|instance| records.status(&instance.id)));
                next.sort_by_key(|status| !status.holds_budget());
                let mut blockers = next.iter().filter_map(|status| status.blockers.first());
                let blocker = blockers
                    .find(|blocker| !matches!(blocker.reason, Reason::RollStage | Reason::KeptForSoak));
                match at_stage.or(blocker.map(|blocker| (RollPhase::Running, blocker.problem()))) {
                    Some((phase, what)) => (phase, format!("{score}; {what}")),
                    None if let Some(group) = refilling.filter(|_| !is_any_open) => (
                        RollPhase::Running,
                        format!(
                            "{score}; waiting for group {group} to launch the rest of its desired capacity"
                        ),
                    ),
                    None if status.canary == Some(Canary::UnderWay) && status.has_moved_pods => (
                        RollPhase::Running,
                        format!("{score}; waiting for a new node to run pods, so that they can be checked"),
                    ),
                    None => (RollPhase::Running, score),
                }
            }
            _ => (RollPhase::Stopping, format!("{score}; putting the other nodes back in service")),
        };
        if let Some(target) = status.changed_target.as_ref().filter(|_| !roll.spec.aborted) {
            message += &format!(". The group has changed to {target} meanwhile; roll again for that");
        }
        (status.replaced, status.set_aside) = (replaced as u32, set_aside as u32);
        if let Some(promotion) =
            (phase == RollPhase::Succeeded).then(|| self.promotion(roll, new, records)).flatten()
        {
            message += &format!(". {}", promotion.as_ref().map_or_else(Clone::clone, ToString::to_string));
            roll.status.promotion = promotion.ok();
        }
        roll.set_phase(phase, message, self.now);
        if roll.is_finished() && phase != RollPhase::Halted {
            (roll.status.moved, roll.status.moved_revisions) = Default::default();
        }
    }
}

/// Returns why to halt if another retirement's pods have failed on what the group launches since the roll began.
fn failure_elsewhere(roll: &Roll, records: &Records) -> Option<String> {
    let of_group = records.all.values().filter(|it| it.status.failed_pool() == Some(roll.destination()));
    let mut failures = of_group.filter_map(|record| record.status.failed_image.as_ref());
    let is_of_target = |failed: &FailedImage| failed.launch.as_ref() == Some(roll.present_target());
    failures
        .find(|it| Some(it.at) > roll.attempt_began_at() && is_of_target(it))
        .map(|failed| failed.why.clone())
}

/// Returns the harm of the attempts that have ended since then. An instance that was stopped may have left twice.
pub(super) fn harm_since(status: &Status, since: Option<Timestamp>) -> Option<String> {
    let outcome = status.outcome().filter(|outcome| !outcome.stays() && *outcome != Outcome::Drained);
    if let Some(outcome) = outcome.filter(|_| status.finished_at() >= since) {
        return Some(clip(&format!("{outcome}: {}", status.message), 400));
    }
    let mut outcomes = status.attempts().filter(|it| it.finished_at >= since).filter_map(|it| it.outcome);
    outcomes.find(|it| it.is_harmful()).map(|outcome| format!("{outcome}, before it was started again"))
}
