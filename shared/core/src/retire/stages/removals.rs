//! Enters in the record what each round of evictions and deletions does to its pods.

use std::collections::BTreeMap;

use super::{pods, unmade_deletions};
use crate::{
    Period,
    drain::{Bypass, Deletion, Removal, Round},
    kubernetes::{Eviction, Pod, Refusal},
    record::{EntryKind, PodEnd, events},
    retire::{cursor::DrainProgress, planner::Planner, terms::Terms},
    text::{count, some_of},
};

/// Records a round's harm before its calls, so that no crash leaves it unrecorded. Returns whether there is any.
pub(super) fn record_harm(planner: &mut Planner<'_>, round: &Round, terms: Terms) -> bool {
    let pods = round.lanes.iter().flatten().chain(round.deletions.iter().map(|deletion| &deletion.pod));
    // A list that lags shows a pod again, whose eviction has since spent its Job's last retry.
    let pods = pods.filter(|pod| !planner.status().has_evicted(pod));
    let lost: Vec<_> =
        pods.clone().filter(|pod| !terms.assists() && pods::is_lost_if_stopped(planner, pod)).collect();
    let limit_of = |pod| pods::eviction_planner(planner, &[], terms, |planner| planner.completion_limit(pod));
    let (cut_short, timed_out): (Vec<_>, Vec<_>) =
        pods.filter_map(|pod| Some((pod, limit_of(pod)?))).partition(|(_, limit)| planner.now < *limit);
    for (pod, _) in timed_out {
        planner.note(
            EntryKind::Warning,
            format!("pod {} has not completed within maxWait, and is evicted", pod.name),
        );
    }
    // Also harm that is in the record already, which may have come in a wake-up and not be stored.
    let does_harm = !round.deletions.is_empty()
        || !cut_short.is_empty()
        || !lost.is_empty()
        || round.lanes.iter().flatten().any(|pod| pod.protected_by(planner.now).is_some());
    for deletion in &round.deletions {
        planner.cursor.drain.never_deleted.remove(&deletion.pod.name);
    }
    let (status, now) = (&mut planner.record.status, planner.now);
    let first_deletions = &mut planner.cursor.drain.first_deletions;
    first_deletions.clear();
    for bypass in [Bypass::LastCall, Bypass::Teardown, Bypass::Unready, Bypass::BackOut, Bypass::Annotated] {
        let drain = status.ensure_drain(now);
        let pods =
            round.deletions.iter().filter(|deletion| deletion.bypass == bypass).map(|deletion| &deletion.pod);
        let pods: Vec<_> = pods.filter(|pod| drain.delete_past_pdb(&pod.name)).collect();
        if pods.is_empty() {
            continue;
        }
        first_deletions.extend(pods.iter().map(|pod| pod.name.clone()));
        drain.last_call |= bypass == Bypass::LastCall;
        if pods.iter().any(|pod| !drain.is_latecomer(pod)) {
            drain.advance(now);
        }
        let (held, names) = (count(pods.len(), "pod"), some_of(pods.iter().map(|pod| &pod.name)));
        let message =
            format!("{}, so Offramp deletes {held} gracefully despite any PDB: {names}", title(bypass));
        status.note(EntryKind::Forced, message, now).pods = Some(pods.len() as u32);
    }
    let drain = status.ensure_drain(now);
    let protected = round.lanes.iter().flatten().filter(|pod| pod.protected_by(now).is_some());
    let disrupted = protected.chain(cut_short.into_iter().map(|(pod, _)| pod)).chain(lost);
    planner.cursor.drain.first_disruptions = disrupted
        .map(|pod| pod.name.clone())
        .filter(|pod| drain.disrupted_pods.insert(pod.clone()))
        .collect();
    does_harm
}

/// Takes back what [`record_harm`] has just recorded, since the round is not sent.
pub(super) fn forget_harm(planner: &mut Planner<'_>) {
    let DrainProgress { first_deletions, first_disruptions, .. } = &planner.cursor.drain;
    let drain = planner.record.status.ensure_drain(planner.now);
    first_deletions.iter().for_each(|pod| drain.forget_deletion(pod));
    drain.disrupted_pods.retain(|pod| !first_disruptions.contains(pod));
}

/// Records the answers to a round. Pods harmed alike share one entry, since each is also an Event and a notification.
pub(in crate::retire) fn record_removals(
    planner: &mut Planner<'_>,
    removals: &[(Removal, Eviction)],
    terms: Terms,
) {
    let mut harmed = BTreeMap::<_, Vec<_>>::new();
    for (removal, answer) in removals {
        let is_repeat = planner.status().has_evicted(removal.pod());
        record_removal(planner, removal, answer);
        if let (Removal::Evict(pod), Eviction::Accepted) = (removal, answer)
            && let Some(harm) = harm_of_evicting(planner, pod, terms).filter(|_| !is_repeat)
        {
            harmed.entry(harm).or_default().push(&pod.name);
        }
    }
    for (harm, names) in harmed {
        let which = if names.len() == 1 { "it" } else { "each" };
        let message = format!("evicted {} although {which} {harm}", some_of(&names));
        planner.record.status.note(EntryKind::Forced, message, planner.now).pods = Some(names.len() as u32);
    }
}

fn harm_of_evicting(planner: &Planner<'_>, pod: &Pod, terms: Terms) -> Option<String> {
    let is_lost = !terms.assists() && pods::is_lost_if_stopped(planner, pod);
    let annotated = pod.protected_by(planner.now).map(|key| format!("is annotated {key}"));
    annotated.or(is_lost.then(|| "will not be run again".to_owned()))
}

fn record_removal(planner: &mut Planner<'_>, removal: &Removal, answer: &Eviction) {
    let (seen, now) = (planner.seen, planner.now);
    let was_evicted = planner.status().has_evicted(removal.pod());
    if *answer == Eviction::Accepted {
        unmade_deletions::take_back(planner, removal);
        let how = if matches!(removal, Removal::Evict(_)) { PodEnd::Evicted } else { PodEnd::DeletedPastPdb };
        planner.record.status.note_pod_end(removal.pod(), how, now);
    }
    let Some(drain) = &mut planner.record.status.drain else { return };
    match (removal, answer) {
        // It had left by itself, and the list was behind.
        (Removal::Delete(Deletion { pod, .. }), Eviction::Gone)
            if planner.cursor.drain.first_deletions.remove(&pod.name) =>
        {
            drain.forget_deletion(&pod.name);
        }
        (Removal::Evict(pod), Eviction::Gone) if planner.cursor.drain.first_disruptions.remove(&pod.name) => {
            drain.disrupted_pods.remove(&pod.name);
        }
        (_, Eviction::Gone | Eviction::Refused(Refusal::Failed(_) | Refusal::Unanswered))
        | (Removal::Delete(_), Eviction::Refused(_)) => {}
        (Removal::Evict(pod), Eviction::Refused(_)) => {
            // Unless an earlier call has stopped it, the pod may yet finish in its own time.
            if !was_evicted && seen.pods.iter().any(|known| known.uid == pod.uid && !known.is_terminating()) {
                drain.disrupted_pods.remove(&pod.name);
            }
        }
        (Removal::Evict(pod), Eviction::Accepted) => {
            planner.events.extend(seen.known_node().map(|node| seen.dialect().evicted(pod, node, now)));
            drain.count_eviction(pod, now);
            if drain.first_eviction_at.is_none() {
                let pods = drain.pods;
                drain.first_eviction_at = Some(now);
                let message = format!("began evictions, with {} to move", count(pods as usize, "pod"));
                planner.record.status.note(EntryKind::Evicting, message, now).pods = Some(pods);
            }
        }
        (Removal::Delete(Deletion { pod, grace, bypass }), Eviction::Accepted) => {
            let message = format!(
                "{}, so Offramp deleted the pod with a grace period of {}",
                title(*bypass),
                Period(*grace)
            );
            planner.events.push(events::deleted(pod, message, now));
        }
    }
}

fn title(bypass: Bypass) -> &'static str {
    match bypass {
        Bypass::LastCall => "the instance is about to go",
        Bypass::Teardown => "teardown is on",
        Bypass::Unready => "remedies.deleteUnreadyAfter has passed",
        Bypass::BackOut => "the new node is being removed, and has pods that are not Ready",
        Bypass::Annotated => "someone has set the annotation offramp/ignore-pdb",
    }
}
