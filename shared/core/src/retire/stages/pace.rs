//! Decides which replicas stay for now, and for how long that can help.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::{
    pods::{self, WorkloadView},
    recovery, start_new_first,
};
use crate::{
    drain::{
        Candidate, Turn, Turns,
        replicas::{Replicas, WarmUp},
    },
    kubernetes::{Node, Pod, WorkloadRef, node_changes::Outlook},
    record::{
        EntryKind, Record,
        blocker::{Blocker, Reason, Step},
    },
    retire::{
        cursor::{OwnerSpecs, Survey, Wait},
        planner::{Flow, Planner, caught},
        requests::{GetNodes, GetRecord, ListCordonedNodes, ListNodes},
        terms::Terms,
    },
    text::some_of,
};

/// The most nodes of a workload that are read by name. Of the rest, only the cordoned ones are looked up.
const NODES_READ_BY_NAME: usize = 8;

pub(super) fn take_turns(
    planner: &mut Planner<'_>,
    workloads: &[WorkloadView<'_>],
    all: &[Pod],
    node: &Node,
    terms: Terms,
    survey: &mut Survey,
) -> Flow {
    let outlooks = read_outlooks(planner, workloads, node, terms)?;
    let last_target_of = planner.cursor.drain.last_target_of.clone();
    let turns_of = |workload: &WorkloadView<'_>| {
        let turns = turns_for(planner, workload, node, &outlooks);
        if last_target_of.is_some() {
            turns.while_all_stay(&workload.candidates)
        } else {
            turns.of(&workload.candidates)
        }
    };
    let all_turns: Vec<_> = workloads.iter().map(turns_of).collect();
    let is_unproven =
        terms.may_back_out && is_new_node_unproven(planner, workloads, &all_turns, all, &survey.owners);
    let mut out_of_turn = BTreeSet::new();
    for (workload, turns) in workloads.iter().zip(all_turns) {
        // Beside another drain a turn comes by itself, and so does the successor of a pod that is stopping.
        let its = workload.candidates.first().and_then(|it| it.pod.workload());
        let is_in_flight =
            |pod: &Pod| planner.seen.failed_evictions.get(&pod.uid).is_some_and(|it| it.in_flight);
        let is_stopping = |pod: &Pod| {
            (pod.stops_by > Some(planner.now) || is_in_flight(pod))
                && its.as_ref().is_some_and(|it| it.owns(pod))
        };
        let is_idle = turns.iter().all(|turn| *turn == Turn::Wait)
            && !turns_for(planner, workload, node, &outlooks).has_rivals()
            && !all.iter().any(is_stopping);
        let helps_until = if terms.may_back_out || terms.assists() {
            None
        } else {
            Some(waiting_helps_until(planner, workload, is_idle)?)
        };
        let failure = workload.replicas.failure();
        for (candidate, turn) in workload.candidates.iter().zip(turns) {
            let (pod, now) = (candidate.pod, planner.now);
            let stops_first = candidate.verdict.stops_first().is_some();
            let waiting = match &failure {
                Some(why) => Blocker::on(pod, Reason::LastReadyPod).about(why),
                None if let Some(group) = &last_target_of => {
                    Blocker::on(pod, Reason::LastHealthyTarget).about(group)
                }
                None => Blocker::on(pod, Reason::ReplicaStarting),
            };
            let blocker = match turn {
                _ if helps_until.is_some_and(|at| now >= at) => {
                    out_of_turn.extend(its.clone().filter(|_| turn != Turn::Go));
                    continue;
                }
                Turn::Go
                    if terms.may_back_out
                        && start_new_first::lacks_role_for_its_rule(planner.seen, pod, workload.owner) =>
                {
                    Some(
                        Blocker::on(pod, Reason::StartNewFirstRefused).about("its Deployment cannot be read"),
                    )
                }
                Turn::Go if stops_first && is_unproven && pod.ready => {
                    Some(Blocker::on(pod, Reason::NewNodeUnproven))
                }
                Turn::Go => None,
                Turn::StartSuccessor | Turn::Wait => Some(waiting.then_if(Step::Evict, helps_until)),
            };
            survey.kept.extend(blocker.map(|blocker| (pod.uid.clone(), blocker)));
            let ready_before = (turn == Turn::StartSuccessor)
                .then(|| turns_for(planner, workload, node, &outlooks).serving_before());
            survey.detachments.extend(start_new_first::detachment(
                planner,
                candidate,
                workload,
                ready_before,
                terms,
            )?);
        }
    }
    if !out_of_turn.is_empty() {
        let workloads = some_of(out_of_turn);
        planner.note(
            EntryKind::Warning,
            format!("no new pod of {workloads} is Ready, but Offramp can wait no longer"),
        );
    }
    let changes = survey.owners.iter().filter_map(|(workload, owner)| {
        Replicas::of(workload, all).next_change(WarmUp::of(owner, planner.seen.limits()), planner.now)
    });
    survey.changes_at = changes.min().filter(|_| !survey.kept.is_empty());
    Ok(())
}

fn turns_for<'t>(
    planner: &Planner<'_>,
    workload: &'t WorkloadView<'t>,
    node: &'t Node,
    outlooks: &'t BTreeMap<String, Outlook>,
) -> Turns<'t> {
    let (outlook, began_at) =
        (Outlook::of_draining(node), planner.status().drain.as_ref().map_or(planner.now, |it| it.started_at));
    let interruptions = planner.status().causes.iter().filter(|it| it.kind.is_interruption());
    let interrupted_at = interruptions.map(|it| it.at.min(planner.now)).min();
    Turns {
        replicas: &workload.replicas,
        owner: workload.owner,
        size: workload.size,
        warm_up: workload.warm_up,
        node: (outlook, &node.name),
        outlooks,
        cordoned_at: interrupted_at.map_or(began_at, |at| at.max(began_at)),
        is_hurried: pods::is_hurried(planner),
        now: planner.now,
    }
}

/// Reads the outlooks of the other nodes of each workload that would lose a pod if all those nodes lasted.
fn read_outlooks(
    planner: &Planner<'_>,
    workloads: &[WorkloadView<'_>],
    node: &Node,
    terms: Terms,
) -> Flow<BTreeMap<String, Outlook>> {
    let (mut names, mut cordoned, mut takes_unready) = (BTreeSet::new(), &[][..], false);
    for workload in workloads {
        let turns = turns_for(planner, workload, node, &BTreeMap::new()).of(&workload.candidates);
        let going = || workload.candidates.iter().zip(&turns).filter(|(_, turn)| **turn == Turn::Go);
        takes_unready |= terms.may_back_out && going().any(|(it, _)| !it.pod.ready);
        if going().any(|(it, _)| it.pod.ready) {
            let others: BTreeSet<_> = workload
                .replicas
                .ready()
                .filter_map(|pod| pod.node.clone())
                .filter(|name| *name != node.name)
                .collect();
            let is_widespread = others.len() > NODES_READ_BY_NAME;
            if is_widespread {
                cordoned = planner.ask(ListCordonedNodes)?;
            }
            if !(is_widespread && planner.seen.is_in_a_storm) {
                names.extend(others.into_iter().take(NODES_READ_BY_NAME));
            }
        }
    }
    names.extend(takes_unready.then(|| node.name.clone()));
    names.retain(|name| cordoned.iter().all(|node| node.name != *name));
    let mut nodes = Vec::from_iter(cordoned);
    if !names.is_empty() {
        nodes.extend(planner.ask(GetNodes { names: names.clone() })?);
    }
    // Its pods are unready only because the node is, which the next reconcile will see.
    if node.is_ready() && nodes.iter().any(|fresh| fresh.name == node.name && !fresh.is_ready()) {
        return Wait::Again.end();
    }
    let mut outlooks: BTreeMap<_, _> = names.into_iter().map(|name| (name, Outlook::Uncertain)).collect();
    // What keeps this node from being marked may well do the same to others.
    let reads_records = Outlook::of_draining(node) == Outlook::Unmarked;
    for other in nodes {
        let outlook = match Outlook::of(other) {
            Outlook::Lasting if reads_records && may_be_draining(planner, other)? => Outlook::Unmarked,
            Outlook::Uncertain if reads_records && may_be_draining(planner, other)? => Outlook::Contested,
            outlook => outlook,
        };
        outlooks.insert(other.name.clone(), outlook);
    }
    Ok(outlooks)
}

/// Whether the node's Retirement has a drain under way, or cannot be read.
fn may_be_draining(planner: &Planner<'_>, node: &Node) -> Flow<bool> {
    let Some(instance) = node.instance.clone() else { return Ok(false) };
    let is_draining = |Record { status, .. }: &Record| status.is_draining() && status.outcome().is_none();
    Ok(caught(planner.ask(GetRecord { instance }))?.map_or(true, |it| it.as_ref().is_some_and(is_draining)))
}

/// Whether pods that can be moved at no risk are on their way, and none has settled where the others would go.
fn is_new_node_unproven(
    planner: &Planner<'_>,
    workloads: &[WorkloadView<'_>],
    turns: &[Vec<Turn>],
    all: &[Pod],
    owners: &OwnerSpecs,
) -> bool {
    let (began_at, surge) =
        (pods::drain_so_far(planner.status(), planner.now).started_at, planner.status().surge.as_ref());
    let new_node = surge.and_then(|surge| surge.replacement()).map(|it| &it.node);
    let is_setting_out = |(candidate, turn): (&Candidate<'_>, &Turn)| {
        let is_held = candidate.pdb.is_some_and(|pdb| pdb.allowed == 0)
            || planner.seen.failed_evictions.contains_key(&candidate.pod.uid);
        let overlaps = candidate.verdict.stops_first().is_none();
        *turn == Turn::StartSuccessor || (*turn == Turn::Go && overlaps && candidate.pod.ready && !is_held)
    };
    let mut is_under_way =
        workloads.iter().zip(turns).any(|(it, turns)| it.candidates.iter().zip(turns).any(is_setting_out));
    let was_serving = |workload: &WorkloadRef| {
        planner.status().recovery.workloads.iter().any(|it| it.workload == *workload)
    };
    for (workload, owner) in owners.iter().filter(|(it, owner)| owner.max_surge() > 0 && was_serving(it)) {
        let (warm_up, replicas) = (WarmUp::of(owner, planner.seen.limits()), Replicas::of(workload, all));
        for pod in replicas.iter().filter(|pod| pod.is_made_since(began_at)) {
            let has_settled = warm_up.has_settled(pod, planner.now);
            if has_settled && new_node.is_none_or(|name| pod.node.as_ref() == Some(name)) {
                return false;
            }
            is_under_way |=
                !has_settled && planner.now < began_at + recovery::recovery_patience(planner.seen);
        }
    }
    is_under_way
}

/// Returns when to stop waiting for a successor. That is at once if no node is left for it, or if it keeps landing on
/// this node.
fn waiting_helps_until(
    planner: &Planner<'_>,
    WorkloadView { replicas, warm_up, .. }: &WorkloadView<'_>,
    is_idle: bool,
) -> Flow<Timestamp> {
    let drain = pods::drain_so_far(planner.status(), planner.now);
    let unsettled = || replicas.attached().filter(|pod| !warm_up.has_settled(pod, planner.now));
    // However long something else has held the drain up, a successor that is only now due gets its time.
    let idle_since = if is_idle { drain.progress_at.max(drain.started_at) } else { planner.now };
    let since = unsettled().map(|pod| pod.created_at.max(drain.started_at)).min().unwrap_or(idle_since);
    let is_scaled_to_zero = planner.seen.group().is_some_and(|group| group.desired == 0)
        && unsettled().any(|pod| pod.unschedulable.is_some())
        && !planner.ask(ListNodes)?.iter().any(|node| Outlook::of(node) == Outlook::Lasting);
    Ok(
        if is_scaled_to_zero
            || replicas.iter().any(|pod| pods::successors_land_here(planner.seen, planner.status(), pod))
        {
            since.min(planner.now)
        } else {
            since + recovery::recovery_patience(planner.seen) + warm_up.min_ready + warm_up.settle_time
        },
    )
}
