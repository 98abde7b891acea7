//! Takes a roll from stage to stage. A stage passes on what its new nodes show, and never by time alone.

use std::collections::BTreeSet;

use jiff::SignedDuration;

use super::{Fleet, Machine, Records, roll_watch::Trial};
use crate::{
    CauseKind,
    pool::Launcher,
    record::{FailedImage, Outcome, Status},
    roll::{Canary, Promotion, Roll, RollInstance, RollPhase, RollState, Soak},
    seconds,
    text::{clip, moment, printable},
};

/// How far a worker's clock may be ahead. A later time is a damaged one.
const CLOCK_SKEW: SignedDuration = seconds(10);

impl<'a> Fleet<'a> {
    /// Notes a change of what the group launches. Nothing has been shown of that, so the stages begin again.
    pub(super) fn note_target(&self, roll: &mut Roll) {
        let Some(launcher) = self.launcher(&roll.destination()) else { return };
        if !launcher.still_launches(roll.present_target()) {
            let status = &mut roll.status;
            status.changed_target = Some(launcher.target()).filter(|it| *it != status.target);
            (status.stages_done, status.soak, status.canary) = (None, None, None);
        }
    }

    /// Advances the roll through its stages. Returns why it must halt, if it must.
    pub(super) fn step_stages(
        &self,
        roll: &mut Roll,
        new: &[&Machine<'_>],
        records: &Records,
    ) -> Option<String> {
        let trial = self.trial(roll, new, records);
        let statuses = Vec::from_iter(roll.status.instances.iter().filter_map(|it| records.status(&it.id)));
        // One that has been cancelled has lost its cause, and still counts.
        let is_its = |status: &&Status| {
            (status.admitted_for() == Some(CauseKind::Roll) && status.started_at() >= roll.status.started_at)
                || status.admitting_roll().is_some_and(|cause| cause.key == roll.name)
        };
        let its = Vec::from_iter(statuses.iter().copied().filter(is_its));
        let is_busy =
            statuses.iter().any(|it| it.is_under_way() && it.admitted_for() == Some(CauseKind::Roll));
        roll.status.has_moved_pods |= roll.status.soak.is_some()
            || its.iter().any(|it| it.is_kept() || it.outcome().is_some_and(Outcome::left))
            // A hook that follows the instance's end begins another attempt.
            || statuses.iter().flat_map(|it| &it.earlier_attempts).any(|it| {
                it.admitted_for == Some(CauseKind::Roll)
                    && it.started_at >= roll.status.started_at
                    && it.outcome.is_some_and(Outcome::left)
            });
        trial.note_moved_workloads(roll, statuses.iter().flat_map(|status| &status.recovery.workloads));
        if let Some(why) = trial.failure(roll).filter(|_| roll.status.has_moved_pods) {
            let stage = roll.stage().map(|(number, _)| format!("in stage {number}, ")).unwrap_or_default();
            roll.status.failed_image = self.failure_of_target(roll, &trial, &why);
            return Some(printable(&clip(&format!("{stage}{why}"), 1_000)));
        }
        // Without the templates and the pods, nothing shows whether there is a canary.
        let Some(live) = self.live_nodes(roll, &trial) else {
            roll.status.canary.take_if(|canary| *canary == Canary::Wanted);
            return None;
        };
        let has_moved_pods = roll.status.has_moved_pods;
        // Nodes from before the roll do not show that a launch still works, so one that is on its way is waited for.
        let awaits_node = has_moved_pods
            && !live.iter().any(|machine| roll.existed_at(machine.instance.launched_at))
            && self.awaits_node(roll, new, &trial, records);
        // The records are read last, so they may tell of pods that have moved since the new nodes were read.
        let mut settled_at = its.iter().filter_map(|status| status.recovery.settled_at);
        let is_behind =
            trial.read.is_some_and(|read| settled_at.any(|at| read.at < at && at <= self.now + CLOCK_SKEW));
        let canary = if has_moved_pods
            && !live.is_empty()
            && !awaits_node
            && (!is_busy || roll.status.canary == Some(Canary::Ready))
        {
            Canary::Ready
        } else if is_busy || awaits_node || is_behind {
            Canary::UnderWay
        } else {
            Canary::Wanted
        };
        roll.status.canary = Some(canary);
        // A stage that has lost one of its instances takes another, and then soaks anew.
        let has_room = count(roll, |it| it.state == RollState::Waiting) > 0 && roll.room_in_stage() > 0;
        let is_live = |id| live.iter().any(|machine| machine.instance.id == id);
        roll.status.soak.take_if(|soak| has_room || !soak.nodes.iter().cloned().any(is_live));
        let has_nothing_to_try =
            canary == Canary::Wanted && count(roll, |it| it.state == RollState::Waiting) == 0;
        if has_nothing_to_try && count(roll, |it| roll.is_keeping(it)) > 0 {
            return Some("no new node is left to try".into());
        }
        while let Some((number, _)) = roll.stage() {
            let is_over = has_moved_its_part(roll, number)
                && (has_nothing_to_try || (canary == Canary::Ready && self.has_soaked(roll, &trial, &live)));
            if !is_over {
                break;
            }
            (roll.status.stages_done, roll.status.soak) = (Some(number), None);
        }
        None
    }

    /// Returns the failure if the present target's own nodes show it, and not only those of one in between.
    fn failure_of_target(&self, roll: &Roll, trial: &Trial<'_>, why: &str) -> Option<FailedImage> {
        let why = if roll.status.changed_target.is_none() {
            why.to_owned()
        } else {
            let launcher = self.launcher(&roll.destination());
            let is_of_target =
                |machine: &&Machine<'_>| launcher.is_some_and(|it| machine.drift(it).is_none());
            Trial { new: trial.new.iter().copied().filter(is_of_target).collect(), ..*trial }.failure(roll)?
        };
        Some(FailedImage {
            at: self.now,
            why: printable(&clip(&why, 300)),
            replacement: None,
            pool: None,
            launch: Some(roll.present_target().clone()),
        })
    }

    fn trial(&'a self, roll: &Roll, new: &[&'a Machine<'a>], records: &Records) -> Trial<'a> {
        let mut new = new.to_vec();
        // A node that AWS takes away, or that is being given back, says nothing about its image.
        new.retain(|machine| {
            let status = records.status(&machine.instance.id).filter(|status| !status.is_finished());
            !status.is_some_and(|status| status.is_involuntary() || status.has(CauseKind::Surplus))
        });
        Trial { fleet: self, new, read: self.readings.pods_on_new_nodes.get(&roll.name) }
    }

    /// Returns the Ready new nodes that count as evidence. While an instance waits, they must be of the present target,
    /// and one must run a moved pod.
    fn live_nodes(&self, roll: &Roll, trial: &Trial<'a>) -> Option<Vec<&'a Machine<'a>>> {
        let Some(launcher) = self.launcher(&roll.destination()) else {
            return self.inventory.pool(&roll.destination()).is_none().then(Vec::new);
        };
        let is_any_waiting = count(roll, |it| it.state == RollState::Waiting) > 0;
        let counts = |machine: &&Machine<'_>| {
            machine.is_ready() && (!is_any_waiting || machine.drift(launcher).is_none())
        };
        let live = Vec::from_iter(trial.new.iter().copied().filter(counts));
        Some(if is_any_waiting && trial.carry_nothing(&live, roll)? { Vec::new() } else { live })
    }

    /// Whether the group has a launch to make, now or after an interruption, or a new instance has yet to join.
    fn awaits_node(&self, roll: &Roll, new: &[&Machine<'_>], trial: &Trial<'_>, records: &Records) -> bool {
        let is_claiming =
            matches!(self.launcher(&roll.destination()), Some(Launcher::NodePool(it)) if it.is_launching);
        let group = roll.destination().group().and_then(|name| self.inventory.groups.get(name));
        let is_launching = group.is_some_and(|group| {
            // A group takes a while to notice that a member is off.
            let is_up = |id| self.inventory.instances.get(id).is_none_or(|it| it.state.is_up());
            let serving =
                group.members.iter().filter(|member| member.lifecycle.in_service() && is_up(&member.id));
            !group.weighted && serving.count() < group.desired as usize
        });
        let is_interrupted = |machine: &Machine<'_>| {
            records.status(&machine.instance.id).is_some_and(|it| it.is_active() && it.is_involuntary())
        };
        is_launching
            || is_claiming
            || new.iter().copied().any(is_interrupted)
            || trial.new.iter().any(|machine| !machine.is_ready() && trial.is_booting(machine))
    }

    /// Runs the present stage's soak. Returns whether that has passed, and the stage has any approval that it needs.
    fn has_soaked(&self, roll: &mut Roll, trial: &Trial<'_>, live: &[&Machine<'_>]) -> bool {
        let Some((number, stage)) = roll.stage().map(|(number, stage)| (number, stage.clone())) else {
            return true;
        };
        if stage.soak.is_none() && !stage.approve {
            return true;
        }
        let adds_instances = roll.end_of_stage(number) > roll.end_of_stage(number - 1);
        let (now, length) =
            (self.now, stage.soak.filter(|_| adds_instances).map(|soak| soak.0).unwrap_or_default());
        let nodes = Vec::from_iter(live.iter().map(|machine| machine.instance.id.clone()));
        let mut soak = roll.status.soak.clone().unwrap_or_else(|| Soak {
            since: now,
            until: now,
            stopped_at: None,
            nodes: nodes.clone(),
            checked: 0,
        });
        let closed = live.first().and_then(|it| {
            it.rules.closed_gates(CauseKind::Roll, roll.status.goes_back, &self.readings.gates)
        });
        soak.since = soak.since.min(now);
        if let Some(stopped_at) = soak.stopped_at.take() {
            soak.since += now.duration_since(stopped_at.clamp(soak.since, now));
        }
        soak.stopped_at = (closed.is_none_or(|it| !it.is_empty()) && !soak.has_passed()).then_some(now);
        soak.until = soak.since + length;
        if now < soak.until {
            soak.checked = 0;
        } else if soak.stopped_at.is_none() {
            let is_sound = |id: &&_| !nodes.contains(id) || trial.is_sound(id, roll, soak.until);
            soak.checked += soak.unchecked().iter().take_while(is_sound).count() as u32;
        }
        roll.status.soak.insert(soak).has_passed() && (!stage.approve || roll.spec.approved >= Some(number))
    }

    /// Returns the phase and the message for a roll that waits between two stages.
    pub(super) fn wait_at_stage(&self, roll: &Roll) -> Option<(RollPhase, String)> {
        let ((number, _), soak) = roll.stage().zip(roll.status.soak.as_ref())?;
        Some(if soak.has_passed() {
            let command = format!("{} --approve", roll.command());
            (RollPhase::AwaitingApproval, format!("stage {number} awaits approval: run `{command}`"))
        } else if soak.stopped_at.is_some() {
            let rules = self.rules_of(&roll.destination());
            let closed = rules
                .closed_gates(CauseKind::Roll, roll.status.goes_back, &self.readings.gates)
                .unwrap_or_default();
            let why = closed.first().map_or("its gates have not been read".into(), |gate| gate.problem());
            (RollPhase::Soaking, format!("the soak of stage {number} is on hold: {why}"))
        } else if self.now < soak.until {
            (RollPhase::Soaking, format!("stage {number} soaks until {}", moment(soak.until)))
        } else {
            (RollPhase::Soaking, format!("stage {number} ends once each new node's pods are seen Ready"))
        })
    }

    /// Returns the promotion of a roll that succeeds now, or why it has none.
    pub(super) fn promotion(
        &self,
        roll: &Roll,
        new: &[&Machine<'_>],
        records: &Records,
    ) -> Option<Result<Promotion, String>> {
        let parameter = roll.spec.promote_to.clone()?;
        let mut live = self.live_nodes(roll, &self.trial(roll, new, records)).unwrap_or_default();
        live.retain(|machine| roll.existed_at(machine.instance.launched_at));
        let images = BTreeSet::from_iter(live.iter().filter_map(|machine| machine.instance.image.clone()));
        let why = match Vec::from_iter(images).as_slice() {
            _ if roll.status.changed_target.is_some() => "the group has changed",
            [image] if roll.status.has_moved_pods => {
                return Some(Ok(Promotion {
                    parameter,
                    image: image.clone(),
                    written_at: None,
                    refusal: None,
                }));
            }
            [] | [_] => "no new node has been tried",
            _ => "the new nodes have several AMIs",
        };
        Some(Err(format!("The parameter {parameter} is not set, because {why}")))
    }
}

fn count(roll: &Roll, is_it: impl Fn(&RollInstance) -> bool) -> usize {
    roll.status.instances.iter().filter(|instance| is_it(instance)).count()
}

/// Whether the stage's instances have gone or are kept, and no other is on its way out.
fn has_moved_its_part(roll: &Roll, number: u32) -> bool {
    let moved = count(roll, |it| it.state == RollState::Replaced || roll.is_keeping(it));
    count(roll, |it| it.state == RollState::Retiring && !roll.is_keeping(it)) == 0
        && (moved >= roll.end_of_stage(number) || count(roll, |it| it.state == RollState::Waiting) == 0)
}
