//! Nothing starts past a closed gate or window, a pause, a zonal shift, or a Roll's halt, soak, approval or predecessor.

use std::collections::{BTreeMap, BTreeSet};

use offramp_core::{
    CauseKind, InstanceId, SignedDuration, Timestamp,
    aws::{Instance, InstanceState},
    kubernetes::{Node, Pod},
    policy::{Gate, Mode},
    roll::{Roll, RollPhase, RollSpec},
    seconds,
};
use offramp_sim::account::Machine;

use super::{
    Allowance, CLOCK_SKEW, Check, Referee, Truth, admissions::SWEEP, rulebook, truth::Source,
    workloads::is_skipped,
};

/// A read of AWS may be five seconds old, and the reader's clock three seconds behind.
const STALE: SignedDuration = seconds(8);
const ZONAL_SHIFT: &str = "a zonal shift:";
/// The one switch that also holds urgent maintenance.
const POLICY_PAUSE: &str = "the policy's pause";

/// A template version, and the AMI if a parameter names it.
type Target = (Option<Source>, Option<String>);

#[derive(Default)]
pub(super) struct Upgrades {
    /// Since when each gate, pause, shift and stopped Roll has stood in the way.
    closed_since: BTreeMap<String, Timestamp>,
    /// When each process last read the policy, as a sweep does when it begins.
    began_at: BTreeMap<String, Timestamp>,
    /// When each instance was first seen to leave.
    left_at: BTreeMap<InstanceId, Timestamp>,
    /// When each instance's node was first seen to be Ready.
    ready_at: BTreeMap<InstanceId, Timestamp>,
    emptied_at: BTreeMap<InstanceId, Timestamp>,
    /// What each group launches, and since when.
    targets: BTreeMap<String, (Target, Timestamp)>,
    /// What each member was launched from.
    launched: BTreeMap<InstanceId, Option<Source>>,
    /// The stages that were seen to be over, by Roll, number, and when their target was set.
    stages_over: BTreeSet<(String, u32, Timestamp)>,
}

/// Why the Roll is to start no further instance.
pub(super) fn stop_of(roll: &Roll) -> Option<String> {
    let stops = [
        (roll.unreadable.is_some(), "unreadable"),
        (roll.spec.aborted, "aborted"),
        (roll.spec.paused, "paused"),
        (roll.status.halted.is_some() && roll.spec.resumes <= roll.status.resumes, "halted"),
    ];
    stops.into_iter().find_map(|(applies, how)| applies.then(|| format!("the {how} roll {}", roll.name)))
}

fn is_closed(gate: &Gate, truth: &Truth) -> bool {
    match (&gate.cloud_watch_alarm, &gate.prometheus) {
        (Some(alarm), _) => truth.account.alarms.get(alarm).is_none_or(|state| state != "OK"),
        (_, Some(asked)) => {
            let series = if asked.service.is_some() { &truth.cluster.series } else { &truth.account.series };
            series.get(&asked.query).is_none_or(|series| !series.is_empty())
        }
        _ => true,
    }
}

impl Referee {
    /// Those that are closed now: all, or those that concern this kind of work in this group.
    fn closed_switches(&self, truth: &Truth, of: Option<(CauseKind, Option<&str>)>) -> Vec<String> {
        let lists = |causes: &[CauseKind]| of.is_none_or(|(kind, _)| causes.contains(&kind));
        let is_in = |name: &String| of.is_none_or(|(_, group)| group == Some(name.as_str()));
        let gates = truth.cluster.policy.rules.gates.iter();
        let goes_back = of.is_some_and(|(kind, group)| {
            kind == CauseKind::Roll && group.is_some_and(|group| self.is_set_back(group, truth))
        });
        let gates = gates
            .filter(|gate| lists(&gate.causes) && is_closed(gate, truth) && !(goes_back && gate.halts_rolls));
        let pauses = truth.cluster.pauses.values().filter(|pause| {
            let spec = &pause.spec;
            spec.from.is_none_or(|from| from <= self.now)
                && spec.until.is_none_or(|until| self.now + CLOCK_SKEW < until)
                && (spec.causes.is_empty() || lists(&spec.causes))
                && (spec.groups.is_empty() || spec.groups.iter().any(is_in))
        });
        let shifts = truth.account.zonal_shifts.iter().filter(|shift| shift.group.as_ref().is_none_or(is_in));
        (gates.map(|gate| format!("gate {}", gate.name)))
            .chain(pauses.map(|pause| format!("Pause {} {:?}", pause.name, pause.spec)))
            .chain(shifts.map(|shift| format!("{ZONAL_SHIFT} {shift:?}")))
            .chain(truth.cluster.policy.paused.then(|| POLICY_PAUSE.into()))
            .collect()
    }

    /// Whether the group launches again what a Roll that has ended was to replace as outdated.
    fn is_set_back(&self, group: &str, truth: &Truth) -> bool {
        let (launch, image) = truth.target_of(group);
        let is_of_target = |id: &InstanceId| {
            let has_image = |it: &Machine| image.is_none() || it.instance.image == image;
            self.upgrades.launched.get(id) == Some(&launch)
                && truth.account.machines.get(id).is_some_and(has_image)
        };
        let mut ended =
            truth.cluster.rolls().filter(|it| rulebook::destination(&it.spec) == group && it.is_finished());
        ended.any(|roll| {
            let is_its_launch = |id: &InstanceId| {
                truth
                    .account
                    .machines
                    .get(id)
                    .is_some_and(|it| it.instance.launched_at + CLOCK_SKEW >= roll.created_at)
            };
            // A move, or a NodePool's Roll, goes back if it takes only what a halted one has launched.
            let undoes_it = |other: &Roll| {
                rulebook::source(&other.spec) == group
                    && (other.spec.to.is_some() || other.spec.node_pool.is_some())
                    && other.created_at > roll.created_at
                    && other.status.instances.first().is_some_and(|it| is_its_launch(&it.id))
            };
            (roll.status.halted.is_some() && truth.cluster.rolls().any(undoes_it))
                || (!roll.spec.all
                    && roll.spec.older_than.is_none()
                    && roll.status.instances.iter().any(|it| is_of_target(&it.id)))
        })
    }

    /// Some window lists this kind of work, and none that does has been open from then until now.
    pub(super) fn is_outside_windows(
        &self,
        id: &InstanceId,
        kind: CauseKind,
        since: Timestamp,
        truth: &Truth,
    ) -> bool {
        let mut windows = truth.rules(id).windows;
        windows.retain(|window| window.causes.contains(&kind));
        let times = [since, self.now + CLOCK_SKEW];
        !windows.is_empty() && !windows.iter().any(|it| times.iter().any(|at| rulebook::is_open(it, *at)))
    }

    pub fn saw_policy_read(&mut self, process: &str, at: Timestamp) {
        self.upgrades.began_at.insert(process.to_owned(), at);
    }

    /// The process cannot know of what has changed since.
    fn looked_at(&self, process: &str) -> Timestamp {
        self.upgrades.began_at.get(process).map_or(self.now, |at| (*at).max(self.now - SWEEP)) - STALE
    }

    fn closed_unseen(&self, switch: &str, process: &str) -> bool {
        self.upgrades.closed_since.get(switch).is_none_or(|since| *since >= self.looked_at(process))
    }

    pub(super) fn is_switched_off(&self, id: &InstanceId, kind: CauseKind, truth: &Truth) -> bool {
        !self.closed_switches(truth, Some((kind, truth.pool_of(id)))).is_empty()
            || self.is_outside_windows(id, kind, self.now, truth)
    }

    /// The gates, pauses and stopped Rolls that hold this kind of work on the instance, each since it has.
    pub(super) fn stops_of(
        &self,
        id: &InstanceId,
        kind: CauseKind,
        truth: &Truth,
    ) -> Vec<(Timestamp, String)> {
        let mut stops = self.closed_switches(truth, Some((kind, truth.pool_of(id))));
        stops.retain(|switch| !switch.starts_with(ZONAL_SHIFT));
        if kind == CauseKind::Roll {
            let of_rolls: Option<Vec<_>> = Self::rolls_of(id, truth).map(stop_of).collect();
            stops.extend(of_rolls.into_iter().flatten());
        }
        stops
            .into_iter()
            .map(|it| (self.upgrades.closed_since.get(&it).copied().unwrap_or(self.now), it))
            .collect()
    }

    pub(super) fn note_switches(&mut self, truth: &Truth) {
        let mut closed = self.closed_switches(truth, None);
        closed.extend(truth.cluster.rolls().filter_map(stop_of));
        self.upgrades.closed_since.retain(|switch, _| closed.contains(switch));
        for switch in closed {
            self.upgrades.closed_since.entry(switch).or_insert(self.now);
        }
        for name in truth.cluster.rolls().map(|roll| rulebook::destination(&roll.spec)) {
            let target = truth.target_of(name);
            if self.upgrades.targets.get(name).is_none_or(|(known, _)| *known != target) {
                self.upgrades.targets.insert(name.to_owned(), (target, self.now));
            }
            for member in truth.members_of(name) {
                self.upgrades
                    .launched
                    .entry(member.instance.id.clone())
                    .or_insert_with(|| truth.source_of(member));
            }
        }
        for (id, _) in
            self.admissions.iter().filter(|(_, it)| it.kind == CauseKind::Roll && it.ended_at.is_none())
        {
            let has_to_move = |pod: &Pod| rulebook::must_leave(pod) && !is_skipped(pod, id, truth);
            let is_empty =
                |node: &Node| node.unschedulable && !truth.cluster.pods_on(&node.name).any(has_to_move);
            if truth.cluster.node_of(id).is_some_and(is_empty) {
                self.upgrades.emptied_at.entry(id.clone()).or_insert(self.now);
            }
        }
        for (id, lately) in &self.lately {
            if lately.leaving.ever() && !self.upgrades.left_at.contains_key(id) {
                self.upgrades.left_at.insert(id.clone(), self.now);
            }
            if !lately.unready.holds() && !self.upgrades.ready_at.contains_key(id) {
                self.upgrades.ready_at.insert(id.clone(), self.now);
            }
        }
    }

    pub(super) fn require_switches_open(
        &mut self,
        id: &InstanceId,
        kind: CauseKind,
        process: &str,
        truth: &Truth,
    ) {
        // Taking back an unused replacement is undoing, which nothing holds up.
        if kind == CauseKind::Surplus {
            return;
        }
        let mut closed = self.closed_switches(truth, Some((kind, truth.pool_of(id))));
        let is_urgent = kind == CauseKind::Health && self.has_near_maintenance(id, truth);
        let is_unbound = is_urgent || kind == CauseKind::OtherDrain;
        closed.retain(|switch| !is_unbound || switch == POLICY_PAUSE);
        let mut closed: Vec<_> =
            closed.into_iter().map(|it| (self.closed_unseen(&it, process), it)).collect();
        if !is_unbound && self.is_outside_windows(id, kind, self.now, truth) {
            closed.push((
                !self.is_outside_windows(id, kind, self.looked_at(process), truth),
                "a closed window".into(),
            ));
        }
        let (is_unseen, switch) = closed.iter().min().cloned().unwrap_or_default();
        self.forbid(
            Check::SwitchesAreOpen.unless(is_unseen, Allowance::JustChanged),
            !closed.is_empty(),
            format_args!("admitted {id} for a {kind} past {switch}"),
        );
    }

    /// The Rolls under way that list the instance. An unreadable one may.
    pub(super) fn rolls_of<'a>(id: &InstanceId, truth: &Truth<'a>) -> impl Iterator<Item = &'a Roll> {
        truth.cluster.rolls().filter(move |roll| {
            let is_resumed =
                roll.status.phase == RollPhase::Halted && roll.spec.resumes > roll.status.resumes;
            let is_listed = roll.status.instances.iter().any(|it| it.id == *id);
            roll.unreadable.is_some() || (is_listed && (roll.status.finished_at.is_none() || is_resumed))
        })
    }

    pub(super) fn require_its_roll(&mut self, id: &InstanceId, process: &str, truth: &Truth) {
        let is_seen = |stop: &String| !self.closed_unseen(stop, process);
        let roll = Self::rolls_of(id, truth)
            .min_by_key(|roll| (stop_of(roll).map(|stop| is_seen(&stop)), roll.status.finished_at));
        let stop = roll.map_or(Some("no roll".into()), stop_of);
        self.forbid(
            Check::RollWantsIt.unless(
                roll.is_some() && stop.as_ref().is_some_and(|it| !is_seen(it)),
                Allowance::JustChanged,
            ),
            stop.is_some(),
            format_args!("admitted {id} for {}", stop.unwrap_or_default()),
        );
        let Some(roll) = roll else { return };
        for name in &roll.spec.after {
            let is_unfinished =
                |other: &Roll| other.name == *name && other.status.phase != RollPhase::Succeeded;
            self.forbid(
                Check::RollWantsIt.unless(self.roll_damaged_at(name).is_some(), Allowance::RollDamaged),
                truth.cluster.rolls().any(is_unfinished),
                format_args!("admitted {id} before roll {name} had succeeded"),
            );
        }
        self.note_move(id, roll);
        self.note_canary(id, roll);
        self.require_its_stage(id, roll, process, truth);
    }

    /// Whether a Roll has drained the instance, and has a stage that may keep it.
    pub(super) fn may_be_kept(&self, id: &InstanceId, truth: &Truth) -> bool {
        let keeps = |roll: &Roll| {
            let mut stages = roll.spec.stages.iter().enumerate();
            roll.unreadable.is_some()
                || stages.any(|(at, it)| it.keep_old.unwrap_or(at == 0 && it.soak.is_some()))
        };
        self.admissions.get(id).is_some_and(|it| it.kind == CauseKind::Roll)
            && self.emptied_at(id).is_some()
            && Self::rolls_of(id, truth).any(keeps)
    }

    fn require_its_stage(&mut self, id: &InstanceId, roll: &Roll, process: &str, truth: &Truth) {
        let listed = || roll.status.instances.iter().map(|it| &it.id);
        let others = || listed().filter(|other| *other != id);
        let admission_of = |other: &InstanceId| {
            self.admissions
                .get(other)
                .filter(|it| it.kind == CauseKind::Roll && Some(it.at + CLOCK_SKEW) >= roll.status.started_at)
        };
        let is_taken = |other: &&InstanceId| {
            let is_gone = truth
                .account
                .machines
                .get(*other)
                .is_some_and(|it| it.instance.state == InstanceState::Terminated);
            let backed_out_at = self.progress.backed_out_at.get(*other).copied();
            admission_of(other)
                .is_some_and(|it| it.ended_at.is_none() || (is_gone && backed_out_at < Some(it.at)))
        };
        let moved_at = |other: &InstanceId| {
            let emptied_at = self.emptied_at(other).filter(|_| admission_of(other).is_some());
            emptied_at.into_iter().chain(self.upgrades.left_at.get(other).copied()).min()
        };
        let (taken, is_any_unmoved) =
            (others().filter(is_taken).count(), others().filter(is_taken).any(|it| moved_at(it).is_none()));
        let mut moved_at = Vec::from_iter(others().filter_map(moved_at));
        moved_at.sort();
        let pool = rulebook::destination(&roll.spec);
        let Some(&((ref launch, ref image), changed_at)) = self.upgrades.targets.get(pool) else { return };
        let is_of_target = |instance: &&Instance| {
            rulebook::pool(instance) == Some(pool)
                && listed().all(|old| *old != instance.id)
                && self.upgrades.launched.get(&instance.id) == Some(launch)
                && image.as_ref().is_none_or(|image| instance.image.as_ref() == Some(image))
        };
        let new = Vec::from_iter(truth.account.machines.values().map(|it| &it.instance).filter(is_of_target));
        let canary_at =
            new.iter().filter_map(|instance| self.upgrades.ready_at.get(&instance.id).copied()).min();
        let is_moved = |pod: &Pod| {
            // One that crashes on any node shows nothing about this one.
            let resident = truth.cluster.resident(&pod.name).filter(|it| !it.behaviour.crashing);
            rulebook::must_leave(pod)
                && rulebook::workload_of(pod).is_some()
                && pod.created_at >= roll.created_at
                && resident.is_some_and(|it| it.started_at < self.now - SWEEP)
        };
        let lasts = |it: &&Instance| {
            let (id, lately) = (&it.id, self.lately(&it.id));
            !lately.unready.within(SWEEP, self.now)
                && !lately.leaving.ever()
                && truth
                    .cluster
                    .node_of(id)
                    .is_some_and(|node| truth.cluster.pods_on(&node.name).any(is_moved))
                && self.notices_of(id).next().is_none()
                && truth.cluster.retirement(id).is_none_or(|record| record.status.causes.is_empty())
        };
        // With no new node to go by, one more may go whatever the stage.
        let is_canary = !is_any_unmoved && (taken == 0 || !new.iter().any(lasts));
        let is_forgotten =
            |other| admission_of(other).is_some_and(|it| self.record_lost_at(other) > Some(it.at));
        let case = Check::StageIsOver
            .unless(taken == 1 && others().any(is_forgotten), Allowance::RecordLost)
            .unless(self.roll_damaged_at(&roll.name).is_some(), Allowance::RollDamaged)
            .unless(changed_at >= self.looked_at(process) && taken > 0, Allowance::JustChanged);
        self.forbid(
            case,
            !is_canary && canary_at.is_none(),
            format_args!("admitted {id} before a canary was Ready"),
        );
        // A move takes the nodes that its old pool has gained, which the stored Roll may not list yet.
        let members = truth.members_of(rulebook::source(&roll.spec)).filter(|_| roll.spec.to.is_some());
        let total = listed().count() + members.filter(|it| listed().all(|id| *id != it.instance.id)).count();
        let mut before = 0;
        for (stage, number) in roll.spec.stages.iter().zip(1..) {
            let end = rulebook::end_of_stage(stage.up_to, total);
            let soak = stage.soak.filter(|_| end > before).map(|soak| soak.0).unwrap_or_default();
            let has_soaked = |since: Timestamp| self.now + CLOCK_SKEW * 2 >= since + soak;
            // Nodes that the pool gains after a stage has ended do not open it again.
            let has_ended_with = |(index, at): (usize, &Timestamp)| {
                let is_later = |id: &&InstanceId| {
                    truth
                        .account
                        .machines
                        .get(*id)
                        .is_some_and(|it| it.instance.launched_at + SWEEP > *at + soak)
                };
                let later = listed().filter(is_later).filter(|_| roll.spec.to.is_some()).count();
                has_soaked(*at) && index + 1 >= rulebook::end_of_stage(stage.up_to, total - later)
            };
            let is_over = moved_at.iter().enumerate().any(has_ended_with)
                && canary_at.is_some_and(has_soaked)
                && (!stage.approve || roll.spec.approved >= Some(number));
            // It stays over, also if the instance that ended it comes back.
            let key = (roll.name.clone(), number, changed_at);
            self.upgrades.stages_over.extend(is_over.then(|| key.clone()));
            if taken >= end && !is_canary {
                let is_open = !self.upgrades.stages_over.contains(&key);
                self.forbid(case, is_open, format_args!("admitted {id} before stage {number} was over"));
            }
            before = before.max(end);
        }
    }

    /// When the instance's node was first seen cordoned, with no pod that has to move.
    pub(super) fn emptied_at(&self, id: &InstanceId) -> Option<Timestamp> {
        self.upgrades.emptied_at.get(id).copied()
    }

    /// Since when the pool has launched what it does now, as far as a Roll has seen.
    pub(super) fn target_changed_at(&self, pool: &str) -> Option<Timestamp> {
        self.upgrades.targets.get(pool).map(|(_, since)| *since)
    }

    pub(super) fn check_promotion(&mut self, parameter: &str, image: &str, truth: &Truth) {
        let has_proved = |roll: &Roll| {
            let mut ran = truth.account.machines.values().map(|machine| &machine.instance);
            roll.status.phase == RollPhase::Succeeded
                && roll.spec.promote_to.as_deref() == Some(parameter)
                && ran.any(|it| {
                    it.image.as_deref() == Some(image)
                        && it.launched_at >= roll.created_at
                        && self.upgrades.ready_at.contains_key(&it.id)
                })
        };
        let is_damaged = truth.cluster.rolls().any(|roll| self.roll_damaged_at(&roll.name).is_some());
        self.forbid(
            Check::RollSucceeded.unless(is_damaged, Allowance::RollDamaged),
            !truth.cluster.rolls().any(has_proved),
            format_args!("promoted {image}, which no Roll has proved"),
        );
    }

    pub(super) fn check_new_roll(&mut self, spec: &RollSpec, truth: &Truth) {
        let pool = rulebook::source(spec);
        let member = truth.members_of(pool).map(|it| &it.instance.id).next();
        self.forbid(
            Check::DriftAsksForRoll,
            member.is_some_and(|id| !self.is_ours(id, truth) || truth.rules(id).drift.mode != Mode::Act),
            format_args!("created a Roll of {pool} that nothing asks for"),
        );
    }
}
