//! A pod's owner: a Deployment, a StatefulSet, a Job, or a custom resource that is shaped like one.

use serde::{Deserialize, de::IgnoredAny};

use super::{NumberOrText, WireCondition, nullable, read_through, workload::count};
use crate::{
    Amount, Labels,
    kubernetes::{OwnerSpec, UpdateStrategy},
    seconds,
};

const DEFAULT_BACKOFF_LIMIT: i64 = 6;
/// What a container exits with on SIGKILL, or on a SIGTERM that it does not handle.
const EXIT_CODES_OF_EVICTION: [i32; 2] = [137, 143];

#[derive(Deserialize)]
struct WireOwner {
    #[serde(default)]
    kind: String,
    #[serde(default, deserialize_with = "nullable")]
    spec: WireOwnerSpec,
    #[serde(default, deserialize_with = "nullable")]
    status: WireOwnerStatus,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WireOwnerSpec {
    replicas: Option<i64>,
    /// The pods that a StrimziPodSet lists.
    pods: Option<Vec<IgnoredAny>>,
    min_ready_seconds: Option<i64>,
    #[serde(deserialize_with = "nullable")]
    selector: OwnerSelector,
    #[serde(deserialize_with = "nullable")]
    strategy: WireUpdateStrategy,
    backoff_limit: Option<i64>,
    backoff_limit_per_index: Option<i64>,
    #[serde(deserialize_with = "nullable")]
    pod_failure_policy: FailurePolicy,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct OwnerSelector {
    #[serde(deserialize_with = "nullable")]
    match_labels: Labels,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WireUpdateStrategy {
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(deserialize_with = "nullable")]
    rolling_update: RollingUpdate,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct RollingUpdate {
    max_unavailable: Option<NumberOrText>,
    max_surge: Option<NumberOrText>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct FailurePolicy {
    #[serde(deserialize_with = "nullable")]
    rules: Vec<FailureRule>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct FailureRule {
    action: String,
    #[serde(deserialize_with = "nullable")]
    on_pod_conditions: Vec<WireCondition>,
    on_exit_codes: Option<ExitCodes>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ExitCodes {
    operator: String,
    #[serde(deserialize_with = "nullable")]
    values: Vec<i32>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireOwnerStatus {
    failed: Option<i64>,
    terminating: Option<i64>,
    #[serde(deserialize_with = "nullable")]
    conditions: Vec<WireCondition>,
}

impl FailureRule {
    /// Whether the rule matches an evicted pod. The exit code is not known beforehand, so a rule on codes counts only
    /// if it would fail the Job.
    fn applies_to_eviction(&self) -> bool {
        let may_match = |codes: &ExitCodes| {
            EXIT_CODES_OF_EVICTION.iter().any(|code| codes.values.contains(code) == (codes.operator == "In"))
        };
        self.on_pod_conditions.iter().any(|it| it.kind == "DisruptionTarget" && it.status != "False")
            || (self.action.starts_with("Fail") && self.on_exit_codes.as_ref().is_some_and(may_match))
    }
}

impl WireUpdateStrategy {
    fn read(self) -> UpdateStrategy {
        // Unlike a PDB's, these percentages may be over 100.
        let amount = |written: Option<NumberOrText>| {
            written.map_or(Amount::Percent(25), |it| it.into_text().parse().unwrap_or(Amount::Percent(100)))
        };
        match self.kind.as_deref() {
            Some("Recreate") => UpdateStrategy::Recreate,
            _ => UpdateStrategy::RollingUpdate {
                max_unavailable: amount(self.rolling_update.max_unavailable),
                max_surge: amount(self.rolling_update.max_surge),
            },
        }
    }
}

read_through!(WireOwner => OwnerSpec);

impl WireOwner {
    fn spare_retries(&self) -> u32 {
        let Self { spec, status, .. } = self;
        let rule = spec.pod_failure_policy.rules.iter().find(|rule| rule.applies_to_eviction());
        let used = status.failed.unwrap_or(0).saturating_add(status.terminating.unwrap_or(0));
        match (rule.map(|rule| rule.action.as_str()), spec.backoff_limit_per_index) {
            (Some("Ignore"), _) => u32::MAX,
            (Some("FailJob" | "FailIndex"), _) | (_, Some(0)) => 0,
            (_, Some(_)) if spec.backoff_limit.is_none() => u32::MAX,
            _ => count(spec.backoff_limit.unwrap_or(DEFAULT_BACKOFF_LIMIT).saturating_sub(used)),
        }
    }

    fn read(self) -> Result<OwnerSpec, String> {
        if self.kind == "Job" {
            return Ok(OwnerSpec { spare_retries: self.spare_retries(), ..OwnerSpec::default() });
        }
        let Self { kind, spec, status } = self;
        let failure =
            status.conditions.into_iter().find(|it| it.kind == "ReplicaFailure" && it.status == "True");
        Ok(OwnerSpec {
            replicas: Some(spec.pods.map_or(count(spec.replicas.unwrap_or(1)), |pods| pods.len() as u32)),
            min_ready: crate::basics::time::bounded(seconds(spec.min_ready_seconds.unwrap_or(0))),
            strategy: (kind == "Deployment").then(|| spec.strategy.read()),
            selector: spec.selector.match_labels,
            creation_failure: failure.map(|it| it.message.unwrap_or_default()),
            spare_retries: 0,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::kubernetes::json::Json;

    fn read(kind: &str, spec: Value, status: Value) -> OwnerSpec {
        serde_json::from_value::<Json<OwnerSpec>>(json!({"kind": kind, "spec": spec, "status": status}))
            .unwrap()
            .0
    }

    #[test]
    fn a_jobs_spare_retries_follow_its_limit_and_its_failure_policy() {
        let on_disruption = |action| json!({"rules": [{"action": action, "onPodConditions": [{"type": "DisruptionTarget"}]}]});
        let on_codes = |operator, code| json!({"rules": [{"action": "FailJob", "onExitCodes": {"operator": operator, "values": [code]}}]});
        for (spec, failed, expected) in [
            (json!({}), 0, 6),
            (json!({"backoffLimit": 0}), 0, 0),
            (json!({"backoffLimit": 3}), 3, 0),
            (json!({"backoffLimit": 0, "podFailurePolicy": on_disruption("Ignore")}), 0, u32::MAX),
            (json!({"podFailurePolicy": on_disruption("FailJob")}), 0, 0),
            (json!({"podFailurePolicy": on_codes("In", 42)}), 1, 5),
            (json!({"podFailurePolicy": on_codes("NotIn", 42)}), 0, 0),
            (json!({"backoffLimitPerIndex": 0, "backoffLimit": 100}), 0, 0),
        ] {
            assert_eq!(
                read("Job", spec.clone(), json!({"failed": failed})).spare_retries,
                expected,
                "{spec}"
            );
        }
    }

    #[test]
    fn only_a_deployment_that_surges_overlaps_its_pods() {
        let rolling =
            |surge: Value| json!({"replicas": 2, "strategy": {"rollingUpdate": {"maxSurge": surge}}});
        for (kind, spec, expected) in [
            ("Deployment", json!({}), 1),
            ("Deployment", rolling(json!("200%")), 2),
            ("Deployment", rolling(json!(0)), 0),
            ("Deployment", json!({"strategy": {"type": "Recreate"}}), 0),
            ("Rollout", json!({"strategy": {"canary": {}}}), 0),
        ] {
            assert_eq!(read(kind, spec.clone(), Value::Null).max_surge(), expected, "{kind} {spec}");
        }
        assert_eq!(read("StrimziPodSet", json!({"pods": [{}, {}, {}]}), Value::Null).replicas, Some(3));
    }
}
