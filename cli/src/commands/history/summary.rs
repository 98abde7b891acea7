//! A period's retirements by cause and outcome, and the workloads that blocked them longest.

use std::{cmp::Reverse, collections::BTreeMap};

use offramp_core::{fleet::summary::Total, kubernetes::Owner, record::blocker::Reason};
use serde::Serialize;

use super::rows::{PodRow, RetirementRow};

const WORKLOADS: usize = 10;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    pub outcomes: Vec<Total>,
    pub blocked_longest: Vec<BlockingWorkload>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BlockingWorkload {
    pub namespace: String,
    pub workload: Owner,
    pub nodes: usize,
    /// The sum, over those nodes, of the longest that one of its pods was held.
    pub seconds: i64,
    /// What held the pod that was held longest.
    pub held_by: Option<Reason>,
}

impl Summary {
    pub fn of(retirements: &[RetirementRow], pods: &[PodRow]) -> Self {
        let mut counts = BTreeMap::<_, u64>::new();
        for key in retirements.iter().filter_map(|row| Some((row.cause, row.outcome?))) {
            *counts.entry(key).or_default() += 1;
        }
        let mut held = BTreeMap::<_, BTreeMap<_, (i64, Option<Reason>)>>::new();
        for row in pods.iter().filter(|row| row.held_seconds > 0) {
            let workload = row
                .workload
                .clone()
                .unwrap_or_else(|| Owner { kind: "Pod".into(), name: row.pod.name.clone() });
            let longest =
                held.entry((&row.pod.namespace, workload)).or_default().entry(&row.instance).or_default();
            *longest = (row.held_seconds, row.held_by).max(*longest);
        }
        let mut blocked_longest: Vec<_> = (held.into_iter())
            .map(|((namespace, workload), by_node)| BlockingWorkload {
                namespace: namespace.clone(),
                workload,
                nodes: by_node.len(),
                seconds: by_node.values().map(|(seconds, _)| seconds).sum(),
                held_by: by_node.values().max().and_then(|(_, reason)| *reason),
            })
            .collect();
        blocked_longest.sort_by_key(|it| Reverse(it.seconds));
        blocked_longest.truncate(WORKLOADS);
        let outcomes =
            counts.into_iter().map(|((cause, outcome), count)| Total { cause, outcome, count }).collect();
        Self { outcomes, blocked_longest }
    }
}
