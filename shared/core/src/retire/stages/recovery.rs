//! Notes what a drain moves, and has a voluntary one wait until all of it has settled.

use jiff::{SignedDuration, Timestamp};

use super::{budget_place, verdicts};
use crate::{
    drain::replicas::{Evictions, Replicas, WarmUp},
    kubernetes::{Node, Pod},
    policy::DrainRules,
    record::{
        EntryKind, EvictedWorkload, Outcome, Recovery,
        blocker::{Blocker, Reason, Step},
    },
    retire::{
        causes,
        cursor::{OwnerSpecs, Wait},
        observation::Observation,
        planner::{Flow, Planner, REQUEUE_AFTER, caught},
        terms::Terms,
    },
    text::some_of,
};

/// A workload that has not recovered, and why.
struct Shortfall {
    noted: EvictedWorkload,
    state: String,
    /// When the wait for it ends.
    limit: Timestamp,
    /// A new pod has plainly failed, so there is no wait.
    has_failed: bool,
    /// Its pods serve, and have only to settle.
    serves: bool,
    /// When one of its pods next settles.
    changes_at: Option<Timestamp>,
}

fn recovery_timeout(seen: &Observation) -> SignedDuration {
    seen.limits().drain.recovery_timeout.0
}

/// Returns how long a successor is waited for. Pods are paced even if the wait for recovery is switched off.
pub(super) fn recovery_patience(seen: &Observation) -> SignedDuration {
    Some(recovery_timeout(seen))
        .filter(|it| !it.is_zero())
        .unwrap_or(DrainRules::default().recovery_timeout.0)
}

/// Tracks the moved workloads during the drain, and backs out if one fails. `leaving` are the pods yet to be evicted,
/// and `all` those of their workloads. A drain that cannot back out notes only the workloads of unknown size.
pub(super) fn track_recovery(
    planner: &mut Planner<'_>,
    recovery: &mut Recovery,
    leaving: &[&Pod],
    all: &[Pod],
    owners: &OwnerSpecs,
    terms: Terms,
) -> Flow {
    let Some(drain) = planner.status().drain.clone() else { return Ok(()) };
    let is_here =
        |pod: &&Pod| pod.ready && !drain.is_latecomer(pod) && leaving.iter().any(|it| it.uid == pod.uid);
    let is_tracked =
        |workload: &_| terms.may_back_out || owners.get(workload).is_none_or(|it| it.replicas.is_none());
    for workload in leaving.iter().filter_map(|pod| pod.workload()) {
        if !recovery.workloads.iter().any(|noted| noted.workload == workload) && is_tracked(&workload) {
            recovery.workloads.push(EvictedWorkload {
                workload,
                ready: 0,
                on_node: 0,
                revisions: Vec::new(),
            });
        }
    }
    let mut short = Vec::new();
    for noted in recovery.workloads.iter_mut().filter(|noted| is_tracked(&noted.workload)) {
        let replicas = Replicas::of(&noted.workload, all);
        let here: Vec<_> = replicas.attached().filter(is_here).collect();
        let (ready, on_node) =
            (replicas.attached().filter(|pod| pod.ready).count() as u32, here.len() as u32);
        // Another drain may have taken a pod from its ReplicaSet, and that one serves too.
        let ready =
            replicas.iter().filter_map(|pod| Some(pod.detached.as_ref()?.ready_before)).fold(ready, u32::max);
        // Until a pod has gone, whatever changes is not this drain's doing.
        if on_node >= noted.on_node {
            let revisions =
                std::collections::BTreeSet::from_iter(here.iter().filter_map(|pod| pod.revision().cloned()));
            (noted.ready, noted.on_node, noted.revisions) = (ready, on_node, Vec::from_iter(revisions));
        } else {
            // A workload that was short when its first pod went may have become whole since.
            if leaving.iter().any(|pod| noted.workload.owns(pod)) {
                // A pod between two crashes does not count.
                let since = planner.now - planner.seen.limits().drain.settle_time.0;
                let sound = || replicas.ready().filter(|pod| pod.restarted_at <= Some(since));
                let began_at = planner.status().started_at().unwrap_or(drain.started_at);
                let attached = sound().filter(|pod| pod.detached.is_none());
                // A detached pod counts until its successor does.
                let old = sound()
                    .filter(|pod| !pod.is_made_since(began_at) && (pod.detached.is_none() || is_here(pod)));
                noted.ready = noted.ready.max(attached.count().max(old.count()) as u32);
            }
            short.extend(shortfall(
                planner,
                noted,
                &replicas,
                owners,
                noted.on_node - on_node,
                drain.progress_at,
            ));
        }
    }
    recovery.workloads.retain(|noted| noted.on_node > 0);
    if terms.may_back_out && !recovery_timeout(planner.seen).is_zero() {
        back_out_if_failed(planner, &short)
    } else {
        Ok(())
    }
}

/// Returns the workload's shortfall, unless it has recovered. `pods` of it have gone, the last at `ended_at`.
fn shortfall(
    planner: &Planner<'_>,
    noted: &EvictedWorkload,
    replicas: &Replicas<'_>,
    owners: &OwnerSpecs,
    pods: u32,
    ended_at: Timestamp,
) -> Option<Shortfall> {
    let (owner, now) = (owners.get(&noted.workload).cloned().unwrap_or_default(), planner.now);
    let warm_up = WarmUp::of(&owner, planner.seen.limits());
    let began_at = planner.status().drain.as_ref().map_or(ended_at, |drain| drain.started_at);
    let due_at = ended_at + recovery_timeout(planner.seen);
    // A StatefulSet makes a successor, under the same name, only once the old pod's object has gone.
    let is_namesake = |pod: &&Pod| planner.status().has_seen(&pod.name);
    let ended_at =
        replicas.iter().filter(is_namesake).map(|pod| pod.created_at).fold(ended_at, Timestamp::max);
    let evictions = Evictions { began_at, ended_at, due_at, pods };
    let have_recovered_by = |at| replicas.have_recovered(noted, owner.replicas, evictions, warm_up, at);
    if have_recovered_by(now) {
        return None;
    }
    let ready = replicas.attached().filter(|pod| pod.ready).count() as u32;
    let (wanted, failure) =
        (noted.ready.min(owner.replicas.unwrap_or(u32::MAX)), replicas.plain_failure(noted, began_at, now));
    let time_to_settle =
        if ready >= wanted { warm_up.min_ready + warm_up.settle_time } else { SignedDuration::ZERO };
    Some(Shortfall {
        noted: noted.clone(),
        has_failed: failure.is_some(),
        serves: have_recovered_by(now + warm_up.settle_time),
        state: format!(
            "{ready} of {wanted} Ready; {}",
            failure.unwrap_or_else(|| replicas.shortfall(warm_up, now))
        ),
        limit: due_at + time_to_settle,
        changes_at: replicas.next_change(warm_up, now),
    })
}

fn note_ready_again(planner: &mut Planner<'_>, noted: &EvictedWorkload, replicas: &Replicas<'_>) {
    let mut ready_at: Vec<_> = replicas
        .attached()
        .filter(|pod| pod.ready)
        .map(|pod| pod.ready_changed_at.unwrap_or(planner.now))
        .collect();
    ready_at.sort();
    if let Some(at) = (noted.ready as usize).checked_sub(1).and_then(|last| ready_at.get(last)) {
        planner.record.status.note_ready_again(&noted.workload, planner.now.min(*at));
    }
}

/// Returns the workloads that have not recovered after the drain. All are checked each time, since they must serve
/// together. Pods on `drained` are about to go, and do not count.
fn shortfalls(planner: &mut Planner<'_>, drained: Option<&Node>, since: Timestamp) -> Flow<Vec<Shortfall>> {
    let (noted, owners) = (
        planner.status().recovery.workloads.clone(),
        verdicts::read_owners(planner, &[], OwnerSpecs::new())?,
    );
    let all = verdicts::read_replicas(
        planner,
        noted.iter().map(|noted| noted.workload.clone()).collect(),
        &owners,
    )?;
    let mut short = Vec::new();
    for noted in &noted {
        let lasting =
            all.iter().filter(|pod| drained.is_none_or(|node| pod.node.as_ref() != Some(&node.name)));
        let replicas = Replicas::of(&noted.workload, lasting);
        match shortfall(planner, noted, &replicas, &owners, noted.on_node, since) {
            Some(shortfall) => short.push(shortfall),
            None => note_ready_again(planner, noted, &replicas),
        }
    }
    if short.is_empty() {
        planner.record.status.recovery.settled_at = Some(planner.now);
        planner.note(EntryKind::WorkloadsReady, "the moved workloads are Ready again");
    }
    Ok(short)
}

/// Returns why the wait is over although these workloads have not recovered, if it is.
fn failure(seen: &Observation, now: Timestamp, short: &[Shortfall]) -> Option<String> {
    let first = short.iter().find(|it| it.has_failed).or(short.iter().find(|it| now >= it.limit))?;
    let others = short.iter().filter(|it| it.has_failed || now >= it.limit).map(|it| &it.noted.workload);
    let others = some_of(others.filter(|it| **it != first.noted.workload));
    let others = if others.is_empty() { others } else { format!("; nor did {others}") };
    let timeout = seen.limits().drain.recovery_timeout;
    let when = if first.has_failed { String::new() } else { format!(" within {timeout}") };
    Some(format!("{} did not recover{when}: {}{others}", first.noted.workload, first.state))
}

/// Gives up if a workload has failed to recover. That uncordons the node, so that the pods can return to it.
fn back_out_if_failed(planner: &mut Planner<'_>, short: &[Shortfall]) -> Flow {
    let Some(why) = failure(planner.seen, planner.now, short) else { return Ok(()) };
    planner.record.status.recovery.failure = Some(crate::text::clip(&why, 1_000));
    planner.give_up(&why)
}

/// Waits for these workloads, and is done if there are none.
fn wait_for_recovery(planner: &mut Planner<'_>, short: &[Shortfall], since: Timestamp, step: Step) -> Flow {
    let blocker = |Shortfall { noted, state, limit, .. }: &Shortfall| {
        Blocker::new(Reason::WorkloadRecovering)
            .about(format!("{} to recover: {state}", noted.workload))
            .then(step, *limit)
    };
    let changes = short.iter().flat_map(|it| [Some(it.limit), it.changes_at]).flatten();
    let Some(changes_at) = changes.min() else { return Ok(()) };
    planner.record.status.set_blockers(short.iter().map(blocker).collect(), planner.now);
    let pause =
        (planner.now.duration_since(since) / 4).clamp(SignedDuration::from_millis(500), REQUEUE_AFTER);
    // A pod that is Ready needs no further look until its time has come.
    let is_only_settling = short.iter().all(|it| it.changes_at.is_some());
    Wait::Until(changes_at.min(planner.now + if is_only_settling { REQUEUE_AFTER } else { pause })).end()
}

fn awaits_recovery(planner: &Planner<'_>) -> bool {
    let status = planner.status();
    !status.recovery.workloads.is_empty()
        && status.admitted_for().is_some()
        && !recovery_timeout(planner.seen).is_zero()
        && !status.is_urgent(planner.now)
}

/// Is done once every workload has settled, or the instance has to go first.
pub(super) fn await_recovery(planner: &mut Planner<'_>, terms: Terms) -> Flow {
    let applies = awaits_recovery(planner)
        && terms.may_back_out
        && !causes::goes_before_its_replacement(planner.seen, planner.status());
    let Some(drained_at) = planner.status().drained_at().filter(|_| applies) else { return Ok(()) };
    // While something else holds the instance, a workload that falls short again gets its whole time.
    let since = planner.status().recovery.settled_at.map_or(drained_at, |at| at.max(drained_at));
    let short = shortfalls(planner, planner.seen.known_node(), since)?;
    back_out_if_failed(planner, &short)?;
    if short.iter().all(|it| it.serves) {
        budget_place::pass_place_on(planner)?;
    }
    wait_for_recovery(planner, &short, since, Step::GiveUp)
}

/// Waits for the moved workloads when it is too late to back out, so that the retirement keeps its place in the budget.
pub(super) fn await_late_recovery(planner: &mut Planner<'_>, terms: Terms) -> Flow {
    let has_gone_ahead = planner.status().outcome().is_some_and(|it| it.left() || it == Outcome::Recovered);
    let has_settled = planner.status().recovery.settled_at.is_some();
    if !awaits_recovery(planner) || has_settled || !has_gone_ahead || planner.seen.in_teardown(planner.now) {
        return Ok(());
    }
    if !terms.watches {
        return Wait::Again.end();
    }
    let since = *planner.record.status.recovery.waiting_since.get_or_insert(planner.now);
    let is_overdue = planner.now >= since + recovery_timeout(planner.seen);
    let failure = match caught(shortfalls(planner, None, since))? {
        Ok(short) if let Some(why) = failure(planner.seen, planner.now, &short) => Some(why),
        Ok(short) => return wait_for_recovery(planner, &short, since, Step::ReportUnrecovered),
        Err(error) if is_overdue => {
            let workloads = planner.status().recovery.workloads.iter().map(|noted| &noted.workload);
            Some(format!("Offramp could not check whether {} recovered: {error}", some_of(workloads)))
        }
        Err(error) => return Err(error.into()),
    };
    failure.iter().for_each(|why| planner.record.status.report_unrecovered(why, planner.now));
    Ok(())
}
