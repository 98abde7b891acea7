//! Takes a roll from stage to stage: watches the new nodes during a soak, and waits for an approval.

use std::collections::BTreeSet;

use super::{Fleet, Machine, Machines, Records};
use crate::{
    drain::replicas::Replicas,
    fleet::repair,
    kubernetes::{Pod, WorkloadRef},
    minutes,
    roll::{Roll, RollInstance, RollPhase, RollState, Soak},
    seconds,
    text::{clip, moment, printable},
};

/// The most workloads that a Roll watches, which keeps the resource small.
const WATCHED_WORKLOADS: usize = 300;

/// Returns the group's instances in service that have started since the roll did, and that it is not to replace.
pub fn new_machines<'a, 'b>(
    roll: &Roll,
    old: &[RollInstance],
    machines: &'a Machines<'b>,
) -> Vec<&'a Machine<'b>> {
    let old: BTreeSet<_> = old.iter().map(|instance| &instance.id).collect();
    let is_new = |machine: &&Machine<'_>| {
        machine.member.is_some_and(|member| member.group == roll.spec.group)
            && machine.in_service()
            && Some(machine.instance.launched_at) > roll.status.started_at
            && !old.contains(&machine.instance.id)
    };
    machines.values().filter(is_new).collect()
}

/// Whether a pod on a new node fails for its workload's own reasons: its revision fails on old nodes too, or is being
/// rolled out and is Ready nowhere.
fn is_bad_release(pod: &Pod, workload: &WorkloadRef, pods: &[Pod], new: &[&Machine<'_>]) -> bool {
    let replicas = Replicas::of(workload, pods);
    let alike = || replicas.iter().filter(|other| other.revision() == pod.revision());
    let is_on_old_node = |pod: &Pod| !new.iter().any(|machine| pod.node.as_deref() == Some(machine.name()));
    alike().any(|other| !other.ready && other.failure_reason().is_some() && is_on_old_node(other))
        || (workload.has_replica_sets()
            && !alike().any(|other| other.ready)
            && replicas.ready().next().is_some())
}

impl Fleet<'_> {
    /// Advances the roll through its stages. Returns why it must halt, if it must.
    pub(super) fn step_stages(&self, roll: &mut Roll, records: &Records) -> Option<String> {
        self.note_moved_workloads(roll, records);
        while let Some((number, stage)) = roll.stage().map(|(number, stage)| (number, stage.clone())) {
            let adds_instances = roll.end_of_stage(number) > roll.end_of_stage(number - 1);
            let length = stage.soak.filter(|_| adds_instances).map(|soak| soak.0).unwrap_or_default();
            let since = roll.status.soak.map(|soak| soak.since.min(self.now));
            let since = since.or_else(|| self.has_replaced(roll, number).then_some(self.now))?;
            let soak = *roll.status.soak.insert(Soak { since, until: since + length });
            if (stage.soak.is_some() || stage.approve) && !roll.status.instances.is_empty() {
                let pods = self.readings.pods_on_new_nodes.get(&roll.name);
                if let Some(why) = self.soak_failure(roll, records, soak, pods.map_or(&[], Vec::as_slice)) {
                    return Some(printable(&clip(&format!("after stage {number}, {why}"), 1_000)));
                }
                let is_approved = !stage.approve || roll.spec.approved >= Some(number);
                if self.now < soak.until || !is_approved || pods.is_none() {
                    return None;
                }
            }
            (roll.status.stages_done, roll.status.soak) = (Some(number), None);
        }
        roll.status.moved.clear();
        None
    }

    /// Whether the stage's instances have gone, and there is a new node to watch, unless none is on its way.
    fn has_replaced(&self, roll: &Roll, number: u32) -> bool {
        let instances = &roll.status.instances;
        let count = |state| instances.iter().filter(|instance| instance.state == state).count();
        let has_enough =
            count(RollState::Replaced) >= roll.end_of_stage(number) || count(RollState::Waiting) == 0;
        let new = new_machines(roll, instances, self.machines);
        let is_launching = self.inventory.groups.get(&roll.spec.group).is_some_and(|group| {
            let serving = group.members.iter().filter(|member| member.lifecycle.in_service());
            !group.weighted && serving.count() < group.desired as usize
        });
        let awaits_node = is_launching || new.iter().any(|machine| self.is_booting(machine));
        has_enough
            && count(RollState::Retiring) == 0
            && (!awaits_node
                || count(RollState::Replaced) == 0
                || new.iter().any(|machine| machine.is_ready()))
    }

    fn is_booting(&self, machine: &Machine<'_>) -> bool {
        repair::is_booting(machine.instance, machine.node, &machine.rules, self.now)
    }

    /// Adds to `status.moved` the workloads that a drain found Ready on an old node, or that are Ready on a new one.
    fn note_moved_workloads(&self, roll: &mut Roll, records: &Records) {
        if !roll.watches_new_nodes() {
            return;
        }
        let retiring = roll.status.instances.iter().filter(|instance| instance.state == RollState::Retiring);
        let evicted = retiring.filter_map(|it| records.status(&it.id)).flat_map(|it| &it.recovery.workloads);
        let pods = self.readings.pods_on_new_nodes.get(&roll.name).map_or(&[][..], Vec::as_slice);
        let of_pods = |ready| {
            let pods = pods
                .iter()
                .filter(move |pod| pod.ready == ready && pod.must_leave() && !pod.is_terminating());
            pods.filter_map(Pod::workload).collect::<BTreeSet<_>>()
        };
        let evicted: Vec<_> = evicted.map(|noted| noted.workload.clone()).collect();
        for workload in evicted.into_iter().chain(&of_pods(true) - &of_pods(false)) {
            if roll.status.moved.len() < WATCHED_WORKLOADS && !roll.status.moved.contains(&workload) {
                roll.status.moved.push(workload);
            }
        }
    }

    fn soak_failure(&self, roll: &Roll, records: &Records, soak: Soak, pods: &[Pod]) -> Option<String> {
        let mut new = new_machines(roll, &roll.status.instances, self.machines);
        // A node that AWS takes away says nothing about its image.
        new.retain(|machine| {
            !records.status(&machine.instance.id).is_some_and(|it| it.is_active() && it.is_involuntary())
        });
        if let Some(machine) = new.iter().find(|machine| !machine.is_ready() && !self.is_booting(machine)) {
            return Some(format!("the new node {} is not Ready", machine.name()));
        }
        let mut unready = pods.iter().filter(|pod| !pod.ready && !pod.is_terminating() && !pod.is_finished());
        unready.find_map(|pod| {
            let machine = new.iter().find(|machine| pod.node.as_deref() == Some(machine.name()))?;
            let workload = pod.workload().filter(|workload| roll.status.moved.contains(workload))?;
            if is_bad_release(pod, &workload, pods, &new) {
                return None;
            }
            // A pod that came later, as in a scale-up, has as long to start as an evicted one.
            let patience = machine.rules.drain.recovery_timeout.0.max(minutes(1));
            let was_ready =
                pod.ready_changed_at.is_some_and(|at| at > soak.since.max(pod.created_at + seconds(30)));
            let state = match pod.failure_reason() {
                // One throttled pull is tried again by the next sweep.
                Some(reason) if reason.contains("Image") && self.now < pod.created_at + minutes(1) => {
                    return None;
                }
                Some(reason) => format!("is in {reason}"),
                None if was_ready || self.now >= pod.created_at + patience => "is not Ready".to_owned(),
                None => return None,
            };
            Some(format!(
                "{workload} has stopped being Ready: pod {} {state} on {}",
                pod.name.name,
                machine.name()
            ))
        })
    }

    /// Returns the phase and the message for a roll that waits between two stages.
    pub(super) fn wait_at_stage(&self, roll: &Roll) -> Option<(RollPhase, String)> {
        let ((number, stage), soak) = roll.stage().zip(roll.status.soak)?;
        Some(if self.now < soak.until {
            (RollPhase::Soaking, format!("stage {number} soaks until {}", moment(soak.until)))
        } else if stage.approve && roll.spec.approved < Some(number) {
            let command = format!("offramp roll {} --approve", roll.spec.group);
            (RollPhase::AwaitingApproval, format!("stage {number} awaits approval: run `{command}`"))
        } else {
            (RollPhase::Soaking, format!("stage {number} ends once the new nodes' pods can be read"))
        })
    }
}
