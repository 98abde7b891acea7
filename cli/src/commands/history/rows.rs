//! The attempts and the pods in the records, as far as a filter selects them.

use std::{cmp::Reverse, collections::BTreeSet};

use offramp_core::{
    CauseKind, InstanceId, SignedDuration, Timestamp,
    kubernetes::{ObjectName, Owner, Pod},
    minutes,
    record::{EntryKind, Outcome, PodEnd, PodEntry, Retirement, RetirementStatus, blocker::Reason},
    seconds,
};
use serde::Serialize;

/// How soon after a pod's end another must be created to count as its successor.
const SUCCEEDS_WITHIN: SignedDuration = minutes(10);

/// The namespace of a name that was given without one.
pub const ANY_NAMESPACE: &str = "";

pub fn is_meant(wanted: &ObjectName, namespace: &str, name: &str) -> bool {
    wanted.name == name && [ANY_NAMESPACE, namespace].contains(&wanted.namespace.as_str())
}

#[derive(Debug, Clone, Default)]
pub struct Filter {
    pub pod: Option<ObjectName>,
    pub workload: Option<ObjectName>,
    pub node: Option<String>,
    pub group: Option<String>,
    pub since: Timestamp,
    pub until: Timestamp,
}

/// The retirements and the pods of a period, the latest first.
#[derive(Debug, Serialize)]
pub struct HistoryTable {
    pub since: Timestamp,
    pub until: Timestamp,
    pub retirements: Vec<RetirementRow>,
    pub pods: Vec<PodRow>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RetirementRow {
    pub instance: InstanceId,
    pub node: Option<String>,
    pub group: Option<String>,
    pub cause: Option<CauseKind>,
    /// The cause in words, with its detail and who asked.
    pub why: String,
    pub started_at: Timestamp,
    /// When the attempt finished. This and `outcome` are absent while it is under way.
    pub finished_at: Option<Timestamp>,
    pub outcome: Option<Outcome>,
    pub message: String,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PodRow {
    pub pod: ObjectName,
    pub workload: Option<Owner>,
    pub instance: InstanceId,
    pub node: Option<String>,
    pub group: Option<String>,
    pub cause: Option<CauseKind>,
    /// The cause in words, with its detail.
    pub why: String,
    /// How the pod ended. This and `at` are absent while it is still on the node.
    pub how: Option<PodEnd>,
    pub at: Option<Timestamp>,
    pub held_by: Option<Reason>,
    pub held_seconds: i64,
    /// The time from the pod's end until its workload had as many Ready pods as before.
    pub recovery_seconds: Option<i64>,
    /// Whether `recovery_seconds` comes from the running pods, and not from the record.
    pub recovery_is_estimated: bool,
    /// The outcome of the attempt.
    pub outcome: Option<Outcome>,
}

impl Filter {
    fn selects(&self, record: &Retirement) -> bool {
        let is_node =
            |name: &String| record.status.node.as_ref() == Some(name) || record.instance.as_str() == name;
        self.node.as_ref().is_none_or(is_node)
            && self.group.as_ref().is_none_or(|it| record.status.group.as_ref() == Some(it))
    }

    fn selects_pod(&self, entry: &PodEntry) -> bool {
        let ObjectName { namespace, name } = &entry.pod;
        let is_owner = |wanted: &ObjectName| {
            entry.owner.as_ref().is_some_and(|owner| is_meant(wanted, namespace, &owner.name))
        };
        self.pod.as_ref().is_none_or(|wanted| is_meant(wanted, namespace, name))
            && self.workload.as_ref().is_none_or(is_owner)
            && self.overlaps(entry.seen_at, entry.ended_at)
    }

    fn overlaps(&self, from: Timestamp, to: Option<Timestamp>) -> bool {
        from <= self.until && to.is_none_or(|to| to >= self.since)
    }
}

impl HistoryTable {
    pub fn of(records: &[Retirement], filter: &Filter, now: Timestamp) -> Self {
        let (mut retirements, mut pods, mut seen) = (Vec::new(), Vec::new(), BTreeSet::new());
        for record in records
            .iter()
            .filter(|it| filter.selects(it) && seen.insert((&it.instance, it.status.finished_at)))
        {
            let entries: Vec<_> =
                record.status.pods.iter().filter(|entry| filter.selects_pod(entry)).collect();
            let mut attempts = attempts_in(record);
            pods.extend(entries.iter().map(|entry| pod_row(record, entry, &attempts, now)));
            let names_pods = filter.pod.is_some() || filter.workload.is_some();
            attempts.retain(|it| {
                filter.overlaps(it.started_at, it.finished_at)
                    && (!names_pods || entries.iter().any(|entry| it.saw(entry)))
            });
            retirements.extend(attempts);
        }
        retirements.sort_by_key(|row| Reverse((row.finished_at.unwrap_or(Timestamp::MAX), row.started_at)));
        pods.sort_by(|a, b| (b.at.unwrap_or(now), &a.pod).cmp(&(a.at.unwrap_or(now), &b.pod)));
        Self { since: filter.since, until: filter.until, retirements, pods }
    }

    /// Estimates missing recovery times from the running pods. An involuntary retirement does not wait to record them.
    pub fn add_recovery_from(&mut self, live: &[Pod]) {
        let mut successors: Vec<_> = live.iter().filter(|pod| pod.is_up() && pod.owner.is_some()).collect();
        successors.sort_by_key(|pod| pod.created_at);
        for row in self
            .pods
            .iter_mut()
            .rev()
            .filter(|row| row.recovery_seconds.is_none() && row.how != Some(PodEnd::Stayed))
        {
            let Some(ended_at) = row.at else { continue };
            let is_soon =
                |at: Timestamp| (seconds(-2)..=SUCCEEDS_WITHIN).contains(&at.duration_since(ended_at));
            let took_over = |pod: &&Pod| {
                pod.name.namespace == row.pod.namespace
                    && pod.owner == row.workload
                    && is_soon(pod.created_at)
            };
            let ready_at = successors
                .iter()
                .position(took_over)
                .and_then(|index| successors.remove(index).ready_changed_at);
            row.recovery_seconds =
                ready_at.filter(|at| is_soon(*at)).map(|at| at.duration_since(ended_at).as_secs().max(0));
            row.recovery_is_estimated = row.recovery_seconds.is_some();
        }
    }
}

impl RetirementRow {
    fn saw(&self, entry: &PodEntry) -> bool {
        entry.seen_at.as_second() >= self.started_at.as_second()
            && self.finished_at.is_none_or(|at| entry.seen_at <= at)
    }
}

/// Returns a row for each attempt that started work. A launch hook whose node joined is left out.
fn attempts_in(Retirement { instance, status, .. }: &Retirement) -> Vec<RetirementRow> {
    let earlier = status
        .earlier_episodes
        .iter()
        .map(|it| (it.started_at, it.finished_at, it.outcome, it.admitted_for, ""));
    let present =
        (status.started_at, status.finished_at, status.outcome, status.cause, status.message.as_str());
    let row = |(started_at, finished_at, outcome, cause, message): (
        Option<_>,
        Option<Timestamp>,
        Option<Outcome>,
        _,
        &str,
    )| {
        let ending = status
            .timeline
            .iter()
            .find(|entry| entry.kind == EntryKind::Finished && Some(entry.at) == finished_at);
        let message = ending.and_then(|entry| entry.ending_reason()).unwrap_or(message);
        let cause = ending.and_then(|entry| entry.cause).or(cause);
        Some(RetirementRow {
            instance: instance.clone(),
            node: status.node.clone(),
            group: status.group.clone(),
            cause,
            why: why(status, cause, finished_at),
            started_at: started_at.filter(|_| outcome != Some(Outcome::Joined))?,
            finished_at,
            outcome: outcome.filter(|_| finished_at.is_some()),
            message: message.to_owned(),
        })
    };
    earlier.chain([present]).filter_map(row).collect()
}

/// Returns the cause as the timeline last worded it by that time.
fn why(status: &RetirementStatus, cause: Option<CauseKind>, by: Option<Timestamp>) -> String {
    let added = status.timeline.iter().rev().find(|it| {
        it.kind == EntryKind::CauseAdded
            && it.cause == cause
            && by.is_none_or(|at| it.at.as_second() <= at.as_second())
    });
    let kind = || cause.map_or_else(|| "an unknown cause".to_owned(), |cause| cause.to_string());
    added.map_or_else(kind, |it| it.message.clone())
}

fn pod_row(record: &Retirement, entry: &PodEntry, attempts: &[RetirementRow], now: Timestamp) -> PodRow {
    let status = &record.status;
    PodRow {
        pod: entry.pod.clone(),
        workload: entry.owner.clone(),
        instance: record.instance.clone(),
        node: status.node.clone(),
        group: status.group.clone(),
        cause: entry.cause,
        why: why(status, entry.cause, entry.ended_at),
        how: entry.how,
        at: entry.ended_at,
        held_by: entry.held_by,
        held_seconds: entry
            .held_by
            .map_or(0, |_| entry.ended_at.unwrap_or(now).duration_since(entry.seen_at).as_secs().max(0)),
        recovery_seconds: entry
            .ready_again_at
            .zip(entry.ended_at)
            .map(|(ready, ended)| ready.duration_since(ended).as_secs()),
        recovery_is_estimated: false,
        outcome: attempts.iter().rfind(|it| it.saw(entry)).and_then(|it| it.outcome),
    }
}
