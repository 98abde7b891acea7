//! Before each round of evictions, looks at the workloads of the node's pods and says which pods stay for now.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};

use super::{
    pace,
    pods::{self, WorkloadView},
    recovery, verdicts,
};
use crate::{
    drain::{
        Candidate, EvictionPlanner, Pace, Verdict,
        replicas::{Replicas, WarmUp},
    },
    error::Api,
    kubernetes::{Node, OwnerSpec, Pod, WorkloadRef},
    record::{
        Recovery,
        blocker::{Blocker, Reason, Step},
    },
    retire::{
        cursor::Survey,
        planner::{Flow, Planner, caught},
        requests::TimeLimit,
        terms::{Moves, Terms},
    },
    seconds,
};

const SURVEY_EVERY: SignedDuration = seconds(2);
/// The longest pause between surveys, which come less often where pods are slow to list.
const LONGEST_PAUSE: SignedDuration = seconds(8);
const SHORTEST_READ: SignedDuration = seconds(3);

/// Returns the pods that are not yet terminating, and the UIDs of those that no rule or annotation holds back.
fn pods_to_survey<'a>(planner: &Planner<'a>, terms: Terms) -> (Vec<&'a Pod>, BTreeSet<String>) {
    let mut pods = if terms.moves == Moves::NoPod { Vec::new() } else { pods::waited_for(planner, terms) };
    pods.retain(|pod| !terms.assists() || pods::gets_successor(planner, pod));
    let kept = &BTreeMap::new();
    let due = pods::eviction_planner(planner, &pods, terms, |planner| {
        EvictionPlanner { kept, ..planner }
            .due()
            .filter(|pod| !pod.is_terminating())
            .map(|pod| pod.uid.clone())
            .collect()
    });
    pods.retain(|pod| !pod.is_terminating());
    (pods, due)
}

pub(super) fn needs_survey(planner: &Planner<'_>, terms: Terms) -> bool {
    let ((pods, due), last) = (pods_to_survey(planner, terms), &planner.cursor.drain.survey);
    let pdbs = planner.seen.pods.pdbs();
    // The successor that has opened a PDB may not serve yet. A PDB that is gone, or unread, holds no pod back.
    let has_opened =
        pdbs.iter().any(|it| it.allowed > 0 && Some(&it.version) != last.pdb_versions.get(&it.name))
            || last.pdb_versions.keys().any(|name| pdbs.iter().all(|pdb| pdb.name != *name));
    !due.is_subset(&last.judged) || (!pods.is_empty() && (has_opened || planner.now >= last.due_at))
}

/// Runs a survey. Returns whether it has noted a workload that must be stored before any of its pods is evicted.
pub(super) fn survey(
    planner: &mut Planner<'_>,
    node: &Node,
    terms: Terms,
    began_at: Timestamp,
) -> Flow<bool> {
    let limit = time_limit(planner, terms);
    // The same answers must fit each time that this is run again, so `now` is fixed meanwhile.
    let now = std::mem::replace(&mut planner.now, began_at);
    let found = look_at_workloads(planner, node, terms);
    planner.now = now;
    let (mut survey, recovery) = found.map_err(|halt| halt.within(limit))?;
    survey.took = now.duration_since(began_at);
    let by_pace = now + (survey.took * 4).clamp(SURVEY_EVERY, LONGEST_PAUSE);
    survey.due_at = survey.changes_at.map_or(by_pace, |at| at.clamp(now + seconds(1) / 5, by_pace));
    survey.pdb_versions =
        planner.seen.pods.pdbs().iter().map(|pdb| (pdb.name.clone(), pdb.version.clone())).collect();
    planner.cursor.unsurveyed_since =
        planner.cursor.unsurveyed_since.or(Some(now)).filter(|_| survey.has_failed);
    planner.cursor.drain.survey = Arc::new(survey);
    let before = std::mem::replace(&mut planner.record.status.recovery, recovery);
    Ok(terms.may_back_out
        && planner.status().recovery.workloads.iter().any(|noted| !before.workloads.contains(noted)))
}

/// Returns the time limit for each read of a survey. Intake leaves a slow read to the worker. Under a short notice the
/// worker waits until a pod has to go regardless: a read that is given up and made again only adds to the load.
fn time_limit(planner: &Planner<'_>, terms: Terms) -> Option<TimeLimit> {
    let time = if !terms.watches {
        SHORTEST_READ
    } else if pods::is_hurried(planner) {
        let pods = pods_to_survey(planner, terms).0;
        let first_goes_at = pods.iter().filter_map(|pod| holds_end_at(planner, pod, terms)).min()?;
        first_goes_at.duration_since(planner.now).max(SHORTEST_READ)
    } else {
        return None;
    };
    Some(TimeLimit { api: Api::Cluster, time })
}

fn holds_end_at(planner: &Planner<'_>, pod: &Pod, terms: Terms) -> Option<Timestamp> {
    pods::eviction_planner(planner, &[], terms, |it| it.holds_end_at(pod))
}

/// Whether the pod goes whatever becomes of its workload.
pub(super) fn has_no_time(planner: &Planner<'_>, pod: &Pod, terms: Terms) -> bool {
    holds_end_at(planner, pod, terms).is_some_and(|at| planner.now >= at)
}

fn look_at_workloads(planner: &mut Planner<'_>, node: &Node, terms: Terms) -> Flow<(Survey, Recovery)> {
    let ((pods, judged), mut recovery) = (pods_to_survey(planner, terms), planner.status().recovery.clone());
    let mut survey = Survey { judged, ..Survey::default() };
    match caught(judge_pods(planner, &pods, node, terms, &mut survey, &mut recovery))? {
        Ok(()) => Ok((survey, recovery)),
        Err(error) if terms.may_back_out => Err(error.into()),
        // If the workloads cannot be read, all pods stay. These holds too end in time for a deadline.
        Err(error) => {
            let unknown = |pod: &&Pod| Blocker { pod: Some(pod.name.clone()), ..Blocker::by_error(&error) };
            survey.kept = pods.iter().map(|pod| (pod.uid.clone(), unknown(pod))).collect();
            survey.detachments.clear();
            survey.has_failed = true;
            Ok((survey, planner.status().recovery.clone()))
        }
    }
}

fn judge_pods(
    planner: &mut Planner<'_>,
    pods: &[&Pod],
    node: &Node,
    terms: Terms,
    survey: &mut Survey,
    recovery: &mut Recovery,
) -> Flow {
    let rules = planner.seen.rules_for_pods()?;
    let mut known = planner.cursor.drain.survey.owners.clone();
    known.retain(|owner, _| owner.kind != "Job");
    let owners = verdicts::read_owners(planner, pods, known)?;
    survey.owners.clone_from(&owners);
    // Only a Deployment's volumes have a part in a verdict.
    let volumes = verdicts::read_lasting_volumes(
        planner,
        pods.iter().copied().filter(|pod| pod.deployment().is_some()),
    )?;
    let mut here = BTreeMap::<WorkloadRef, Vec<&Pod>>::new();
    for pod in pods {
        match pod.workload() {
            Some(workload) => here.entry(workload).or_default().push(pod),
            None => {
                _ = survey.verdicts.insert(
                    pod.uid.clone(),
                    verdicts::verdict(planner.seen, planner.status(), pod, pods, &owners, 1, volumes),
                )
            }
        }
    }
    keep_what_would_be_lost(planner, pods, terms, survey)?;

    let unknown = OwnerSpec::default();
    let owner_of = |workload: &WorkloadRef| owners.get(workload).unwrap_or(&unknown);
    // If a workload needs no pacing, or there is no time for it, its other pods need not be read.
    here.retain(|workload, its| {
        let goes_freely = |pod: &&Pod| {
            let Some(size) = owner_of(workload).replicas else { return false };
            let verdict = verdicts::verdict(planner.seen, planner.status(), pod, &[], &owners, size, volumes);
            let needs_no_pacing = matches!(verdict, Verdict::Paced { pace: Pace::AtMost(down), .. } if down >= size)
                && (size < 2 || rules.drain.settle_time.0.is_zero())
                && pod.detached.is_none();
            needs_no_pacing
                || (has_no_time(planner, pod, terms) && !matches!(verdict, Verdict::NotRunAgain { .. }))
        };
        terms.may_back_out || !its.iter().all(goes_freely)
    });
    let moved = recovery.workloads.iter().filter(|_| terms.may_back_out).map(|noted| &noted.workload);
    let all = verdicts::read_replicas(planner, here.keys().chain(moved).cloned().collect(), &owners)?;
    let mut workloads = Vec::new();
    for (workload, its) in &here {
        let (owner, noted) =
            (owner_of(workload), recovery.workloads.iter().find(|noted| noted.workload == *workload));
        let replicas =
            Replicas::of(workload, all.iter().filter(|pod| can_count_on(planner, pod, node, terms)));
        let had = noted.map_or(0, |noted| noted.ready).max(replicas.attached().count() as u32);
        let size = owner.replicas.unwrap_or(had);
        let mut candidates = Vec::new();
        for watched in its {
            let verdict =
                verdicts::verdict(planner.seen, planner.status(), watched, &[], &owners, size, volumes);
            survey.verdicts.insert(watched.uid.clone(), verdict);
            let pod = replicas.iter().find(|pod| pod.uid == watched.uid && survey.judged.contains(&pod.uid));
            candidates.extend(pod.map(|pod| Candidate {
                pod,
                verdict,
                pdb: pods::pdb_of(planner.seen, pod),
            }));
        }
        workloads.push(WorkloadView { owner, warm_up: WarmUp::of(owner, rules), size, replicas, candidates });
    }
    pace::take_turns(planner, &workloads, all, node, terms, survey)?;
    recovery::track_recovery(planner, recovery, pods, all, &owners, terms)
}

/// Whether the pod counts as a replica: not if it is skipped, came back to this node, or is being stopped regardless.
fn can_count_on(planner: &Planner<'_>, pod: &Pod, node: &Node, terms: Terms) -> bool {
    pod.node.as_ref() != Some(&node.name)
        || (pods::must_move(planner.seen, pod)
            && !planner.status().drain.as_ref().is_some_and(|drain| drain.is_latecomer(pod))
            && !planner.seen.failed_evictions.get(&pod.uid).is_some_and(|call| call.in_flight)
            && !has_no_time(planner, pod, terms))
}

/// Holds the pods that nothing would run again. A drain that cannot back out holds only those that can finish and are
/// not latecomers.
fn keep_what_would_be_lost(
    planner: &mut Planner<'_>,
    pods: &[&Pod],
    terms: Terms,
    survey: &mut Survey,
) -> Flow {
    let drain = pods::drain_so_far(planner.status(), planner.now);
    let limit = drain.progress_at + planner.seen.limits().drain.give_up_after.0;
    for pod in pods {
        let Some(&Verdict::NotRunAgain { why, can_finish }) = survey.verdicts.get(&pod.uid) else {
            continue;
        };
        let lasting = Blocker::on(pod, Reason::NotRunAgain).about(why);
        let completing = Blocker::on(pod, Reason::PodCompleting).about(why);
        let blocker = match (terms.may_back_out, can_finish) {
            (true, true) if planner.now >= limit => return planner.give_up(&lasting.to_string()),
            (true, true) => completing.then(Step::GiveUp, limit),
            (true, false) => lasting,
            (false, true) if !drain.is_latecomer(pod) => completing,
            (false, _) => continue,
        };
        survey.kept.insert(pod.uid.clone(), blocker);
    }
    Ok(())
}
