//! CloudWatch metrics, written to the log in the embedded metric format.

use offramp_core::{
    CauseKind, Timestamp,
    fleet::summary::FleetSummary,
    record::{Entry, EntryKind, Outcome, Retirement},
};
use serde_json::{Value, json};

#[derive(Debug, Clone, PartialEq)]
pub struct Metric {
    name: &'static str,
    value: f64,
    unit: &'static str,
    /// Further dimensions. The metric is published by cluster alone, and again by cluster and these.
    dimensions: Vec<(&'static str, String)>,
}

impl Metric {
    pub fn count(name: &'static str, count: usize) -> Self {
        Self { name, value: count as f64, unit: "Count", dimensions: Vec::new() }
    }

    fn seconds(name: &'static str, from: Timestamp, to: Timestamp) -> Self {
        Self {
            name,
            value: to.duration_since(from).as_secs_f64().max(0.0),
            unit: "Seconds",
            dimensions: Vec::new(),
        }
    }
}

pub fn emit(cluster: &str, metrics: &[Metric]) {
    if !metrics.is_empty() {
        crate::logs::print(document(cluster, metrics, Timestamp::now()));
    }
}

fn document(cluster: &str, metrics: &[Metric], now: Timestamp) -> Value {
    let mut document = json!({"Cluster": cluster});
    let mut directives = Vec::new();
    for metric in metrics {
        document[metric.name] = json!(metric.value);
        let mut dimensions = vec![vec!["Cluster"]];
        if !metric.dimensions.is_empty() {
            dimensions.push(["Cluster"].into_iter().chain(metric.dimensions.iter().map(|d| d.0)).collect());
        }
        for (name, value) in &metric.dimensions {
            document[name] = json!(value);
        }
        let listed = [json!({"Name": metric.name, "Unit": metric.unit})];
        directives.push(json!({"Namespace": "Offramp", "Dimensions": dimensions, "Metrics": listed}));
    }
    document["_aws"] = json!({"Timestamp": now.as_millisecond(), "CloudWatchMetrics": directives});
    document
}

pub fn of_entry(retirement: &Retirement, entry: &Entry) -> Vec<Metric> {
    let status = &retirement.status;
    let since = |name, from: Option<Timestamp>| from.map(|from| Metric::seconds(name, from, entry.at));
    match entry.kind {
        EntryKind::Evicting => {
            let forced_at =
                status.causes.iter().filter(|cause| cause.kind.is_involuntary()).map(|cause| cause.at).min();
            since("FirstEvictionSeconds", forced_at.or(status.started_at)).into_iter().collect()
        }
        EntryKind::Drained => {
            let clean = status.drain.as_ref().filter(|drain| drain.is_clean());
            since("DrainSeconds", clean.map(|drain| drain.started_at)).into_iter().collect()
        }
        EntryKind::Forced => vec![Metric::count("PodsForced", entry.pods.unwrap_or(1) as usize)],
        EntryKind::Finished => {
            let cause = entry.cause.map(|cause| format!("{cause:?}"));
            let outcome = entry.outcome.map(|outcome| outcome.to_string());
            let dimensions = [("Cause", cause), ("Outcome", outcome)]
                .map(|(name, value)| (name, value.unwrap_or_else(|| "None".to_owned())))
                .into();
            let retirements = Metric { dimensions, ..Metric::count("Retirements", 1) };
            // A dead node's pods were down before its repair began, so that is no reason for an alarm.
            let is_plain_repair = entry.cause == Some(CauseKind::Repair)
                && status.drain.as_ref().is_some_and(|drain| {
                    drain.dead_node
                        && drain.forced == 0
                        && drain.local_volumes.as_ref().is_none_or(Vec::is_empty)
                });
            let harmed = match entry.outcome {
                Some(Outcome::Forced) if !is_plain_repair => Some(Metric::count("ForcedTerminations", 1)),
                Some(Outcome::Undrained) => Some(Metric::count("UndrainedTerminations", 1)),
                _ => None,
            };
            let volumes = status.drain.as_ref().and_then(|drain| drain.local_volumes.as_ref());
            let lost =
                volumes.filter(|claims| !claims.is_empty() && entry.outcome.is_some_and(Outcome::left));
            let lost = lost.map(|claims| Metric::count("LocalVolumesLost", claims.len()));
            [Some(retirements), harmed, lost].into_iter().flatten().collect()
        }
        _ => Vec::new(),
    }
}

/// Returns the metrics of a sweep's summary, zeros included, so that an alarm clears.
pub fn of_summary(summary: &FleetSummary) -> [Metric; 8] {
    [
        Metric::count("ActiveRetirements", summary.active_retirements),
        Metric::count("BlockedDrains", summary.blocked_drains),
        Metric::count("StuckDrains", summary.stuck_drains),
        Metric::count("UnhealthyNodes", summary.unhealthy_nodes),
        Metric::count("UnrepairedNodes", summary.unrepaired_nodes),
        Metric::count("EmptyNodes", summary.empty_nodes),
        Metric::count("BrakesTripped", summary.brakes.len()),
        Metric::count("UnreadableObjects", summary.unreadable.len()),
    ]
}

#[cfg(test)]
mod tests {
    use offramp_core::{
        InstanceId,
        kubernetes::ObjectName,
        record::{Cause, Drain},
        seconds,
    };

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::UNIX_EPOCH + seconds(second)
    }

    fn metrics(kind: EntryKind, change: impl FnOnce(&mut Retirement)) -> Vec<Metric> {
        let mut retirement = Retirement::new(InstanceId::numbered(1));
        retirement.status.started_at = Some(at(40));
        change(&mut retirement);
        let (cause, outcome) = (Some(CauseKind::InstanceDown), Some(Outcome::Undrained));
        of_entry(
            &retirement,
            &Entry { number: 1, at: at(100), kind, message: String::new(), pods: Some(4), cause, outcome },
        )
    }

    #[test]
    fn the_first_eviction_counts_from_the_earliest_forced_cause_or_else_from_admission() {
        let after = |causes: &[(CauseKind, i64)]| {
            let causes = causes.iter().map(|&(kind, second)| Cause::new(kind, "", at(second))).collect();
            metrics(EntryKind::Evicting, |retirement| retirement.status.causes = causes)[0].value
        };
        assert_eq!(after(&[(CauseKind::Health, 0)]), 60.0);
        assert_eq!(
            after(&[(CauseKind::Health, 0), (CauseKind::Spot, 98), (CauseKind::TerminateHook, 95)]),
            5.0
        );
        assert_eq!(after(&[(CauseKind::Spot, 101)]), 0.0);
    }

    #[test]
    fn forced_pods_are_counted_and_other_entries_are_not() {
        assert_eq!(metrics(EntryKind::Forced, |_| ()), [Metric::count("PodsForced", 4)]);
        assert_eq!(metrics(EntryKind::Cordoned, |_| ()), []);
    }

    #[test]
    fn only_a_drain_that_harmed_no_pod_is_timed() {
        let timed = |drain| metrics(EntryKind::Drained, |retirement| retirement.status.drain = Some(drain));
        let clean = Drain::begin(at(70));
        assert_eq!(timed(clean.clone()), [Metric::seconds("DrainSeconds", at(70), at(100))]);
        assert_eq!(timed(Drain { forced: 1, ..clean.clone() }), []);
        assert_eq!(timed(Drain { disrupted_pods: [ObjectName::new("shop", "backup")].into(), ..clean }), []);
    }

    #[test]
    fn a_forced_end_is_counted_and_a_local_volume_only_if_its_machine_went() {
        let mut retirement = Retirement::new(InstanceId::numbered(1));
        let local_volumes = Some(["a", "b"].map(|name| ObjectName::new("shop", name)).into());
        retirement.status.drain = Some(Drain { local_volumes, ..Drain::default() });
        let entry = retirement.status.edit(|status| status.note(EntryKind::Finished, "", at(100)).clone());
        let besides_the_count =
            |outcome| of_entry(&retirement, &Entry { outcome: Some(outcome), ..entry.clone() }).split_off(1);
        assert_eq!(
            besides_the_count(Outcome::Forced),
            [Metric::count("ForcedTerminations", 1), Metric::count("LocalVolumesLost", 2)]
        );
        assert_eq!(besides_the_count(Outcome::Survived), []);
    }

    #[test]
    fn the_repair_of_a_dead_node_counts_as_forced_only_if_it_loses_a_local_volume() {
        let is_counted = |cause, claims: &[&str]| {
            let mut retirement = Retirement::new(InstanceId::numbered(1));
            let local_volumes = Some(claims.iter().map(|name| ObjectName::new("shop", *name)).collect());
            retirement.status.drain = Some(Drain { dead_node: true, local_volumes, ..Drain::default() });
            let entry =
                retirement.status.edit(|status| status.note(EntryKind::Finished, "", at(100)).clone());
            of_entry(&retirement, &Entry { outcome: Some(Outcome::Forced), cause: Some(cause), ..entry })
                .contains(&Metric::count("ForcedTerminations", 1))
        };
        assert!(!is_counted(CauseKind::Repair, &[]));
        assert!(is_counted(CauseKind::Repair, &["data"]) && is_counted(CauseKind::Spot, &[]));
    }

    #[test]
    fn a_sweep_counts_what_it_cannot_read() {
        let summary = FleetSummary { unreadable: vec!["a Roll".into()], ..FleetSummary::default() };
        assert!(of_summary(&summary).contains(&Metric::count("UnreadableObjects", 1)));
    }

    #[test]
    fn an_undrained_end_is_counted_twice_over_in_the_embedded_format() {
        let finished = metrics(EntryKind::Finished, |_| ());
        assert_eq!(
            document("demo", &finished, at(1)),
            json!({
                "Cluster": "demo", "Cause": "InstanceDown", "Outcome": "Undrained",
                "Retirements": 1.0, "UndrainedTerminations": 1.0,
                "_aws": {"Timestamp": 1000, "CloudWatchMetrics": [
                    {"Namespace": "Offramp", "Dimensions": [["Cluster"], ["Cluster", "Cause", "Outcome"]],
                     "Metrics": [{"Name": "Retirements", "Unit": "Count"}]},
                    {"Namespace": "Offramp", "Dimensions": [["Cluster"]],
                     "Metrics": [{"Name": "UndrainedTerminations", "Unit": "Count"}]},
                ]},
            })
        );
    }
}
