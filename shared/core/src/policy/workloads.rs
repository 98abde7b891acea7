//! Rules for the pods of particular workloads.

use jiff::SignedDuration;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Labels, Period,
    kubernetes::{Operator, Requirement, Selector},
};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadRule {
    /// What messages call this rule.
    #[schemars(length(min = 1, max = 63))]
    pub name: String,
    /// The namespaces of the pods that it selects. Empty: any.
    #[serde(default)]
    pub namespaces: Vec<String>,
    /// A label selector for those pods. Unset: any.
    pub selector: Option<LabelSelector>,
    /// `Auto` moves a pod no more harshly than its owner's own rollout. `Evict` does too, but never starts a new pod
    /// first, nor waits for a Job or a bare pod. `WaitForCompletion` lets a pod finish. `Skip` leaves it to go with
    /// the machine. `StartNewFirst` starts each of a Deployment's new pods before the old one stops.
    #[serde(default)]
    pub action: PodAction,
    /// Lower goes first, and is gone before the next starts. Unset: 0, or last for a system-critical pod.
    #[schemars(range(min = -1_000_000, max = 1_000_000))]
    pub order: Option<i32>,
    /// How long `WaitForCompletion` waits for a pod. Unset: `drain.giveUpAfter`.
    pub max_wait: Option<Period>,
    /// Replaces `remedies.lastCall` for these pods.
    pub last_call: Option<bool>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum PodAction {
    #[default]
    Auto,
    Evict,
    WaitForCompletion,
    Skip,
    StartNewFirst,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct LabelSelector {
    /// Labels that a pod must all have.
    pub match_labels: Labels,
    /// Requirements that a pod must all meet.
    #[schemars(length(max = 20))]
    pub match_expressions: Vec<LabelExpression>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct LabelExpression {
    /// The label's key.
    #[schemars(length(min = 1))]
    pub key: String,
    /// How it relates to `values`.
    pub operator: LabelOperator,
    /// At least one for `In` and `NotIn`, and else none.
    #[serde(default)]
    pub values: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum LabelOperator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

/// How one pod is moved.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Treatment<'a> {
    /// The name of the rule that selects the pod. With none, the action is the annotation's, or the default.
    pub rule: Option<&'a str>,
    pub action: PodAction,
    pub order: Option<i32>,
    pub max_wait: SignedDuration,
    pub last_call: bool,
}

impl PodAction {
    /// Parses the value of a pod's action annotation.
    pub fn named(text: &str) -> Option<Self> {
        [Self::Auto, Self::Evict, Self::WaitForCompletion, Self::Skip, Self::StartNewFirst]
            .into_iter()
            .find(|action| format!("{action:?}").eq_ignore_ascii_case(text.trim()))
    }
}

impl LabelSelector {
    fn matches(&self, labels: &Labels) -> bool {
        let requirement = |LabelExpression { key, operator, values }: &LabelExpression| Requirement {
            key: key.clone(),
            values: values.clone(),
            operator: match operator {
                LabelOperator::In => Operator::In,
                LabelOperator::NotIn => Operator::NotIn,
                LabelOperator::Exists => Operator::Exists,
                LabelOperator::DoesNotExist => Operator::DoesNotExist,
            },
        };
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && Selector(self.match_expressions.iter().map(requirement).collect()).matches(labels)
    }
}

impl WorkloadRule {
    pub const SKIP_NEEDS_PODS: &str =
        "Skip needs namespaces or a selector, or else every pod would go down with its machine";
    pub const MAX_WAIT_NEEDS_WAITING: &str = "applies only with action WaitForCompletion";
    pub const VALUES_FIT_OPERATOR: &str = "In and NotIn need values, and Exists and DoesNotExist take none";

    pub(super) fn selects(&self, namespace: &str, labels: &Labels) -> bool {
        (self.namespaces.is_empty() || self.namespaces.iter().any(|listed| listed == namespace))
            && self.selector.as_ref().is_none_or(|selector| selector.matches(labels))
    }

    /// Returns the field that is wrong, and why. The CRD has the same rules.
    fn problem(&self) -> Option<(String, &'static str)> {
        let selects_all =
            self.namespaces.is_empty() && self.selector.iter().all(|it| *it == LabelSelector::default());
        let misfit = self.selector.iter().flat_map(|it| &it.match_expressions).position(|expression| {
            matches!(expression.operator, LabelOperator::In | LabelOperator::NotIn)
                == expression.values.is_empty()
        });
        if self.name.is_empty() {
            Some(("name".into(), "must not be empty"))
        } else if self.action == PodAction::Skip && selects_all {
            Some(("action".into(), Self::SKIP_NEEDS_PODS))
        } else if self.max_wait.is_some() && self.action != PodAction::WaitForCompletion {
            Some(("maxWait".into(), Self::MAX_WAIT_NEEDS_WAITING))
        } else {
            misfit.map(|at| (format!("selector.matchExpressions[{at}].values"), Self::VALUES_FIT_OPERATOR))
        }
    }
}

impl Treatment<'_> {
    /// Returns a clause that names the rule or annotation from which the action comes.
    pub fn source(&self) -> String {
        match self.rule {
            Some(name) => format!("rule {name} says"),
            None => format!("its annotation {} says", crate::kubernetes::ACTION_ANNOTATION),
        }
    }
}

/// Validates the workload rules. `place` is their path in the policy, for the error.
pub(super) fn check_workloads(rules: &[WorkloadRule], place: &str) -> Result<(), String> {
    for (index, rule) in rules.iter().enumerate() {
        let is_taken = rules[..index].iter().any(|earlier| earlier.name == rule.name);
        let taken = is_taken.then(|| ("name".to_owned(), "an earlier rule has this name"));
        if let Some((field, why)) = rule.problem().or(taken) {
            return Err(format!("{place}.workloads[{index}].{field}: {why}"));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{kubernetes::Pod, policy::Rules};
    use crate::{policy::Policy, record::blocker::diagnosis::tests::pod};

    #[test]
    fn the_first_rule_that_selects_a_pod_wins_also_over_its_annotation() {
        let spec = json!({"workloads": [
            {"name": "other", "namespaces": ["batch"], "action": "Skip"},
            {"name": "tier", "selector": {"matchExpressions": [{"key": "tier", "operator": "Exists"}]}, "order": 2},
            {"name": "later", "selector": {"matchLabels": {"tier": "db"}}, "action": "StartNewFirst"},
        ]});
        let rules = Policy::from_spec(&spec).unwrap().rules;
        let annotated = Pod { action: Some(" waitForCompletion".into()), ..pod("a") };
        let labelled = Pod { labels: [("tier".into(), "db".into())].into(), ..annotated.clone() };
        let seen = |pod| (rules.treatment(pod).rule, rules.treatment(pod).action, rules.treatment(pod).order);
        assert_eq!(seen(&annotated), (None, PodAction::WaitForCompletion, None));
        assert_eq!(seen(&labelled), (Some("tier"), PodAction::Auto, Some(2)));
    }

    #[test]
    fn a_pod_gets_the_default_if_its_annotation_is_misspelt_or_it_also_asks_not_to_be_disrupted() {
        let misspelt = Pod { action: Some("Skipp".into()), ..pod("a") };
        let torn = Pod { action: Some("Skip".into()), do_not_disrupt: Some("key".into()), ..pod("b") };
        assert_eq!(
            [&misspelt, &torn].map(|pod| Rules::default().treatment(pod).action),
            [PodAction::Auto; 2]
        );
    }

    #[test]
    fn a_wrong_rule_is_named_by_its_field() {
        let expression = json!({"matchExpressions": [{"key": "a", "operator": "In"}]});
        for (rule, field) in [
            (json!({"name": "first"}), "name"),
            (json!({"name": "a", "action": "Drop"}), "action"),
            (json!({"name": "a", "action": "Skip", "selector": {}}), "action"),
            (json!({"name": "a", "maxWait": "1h"}), "maxWait"),
            (json!({"name": "a", "selector": expression}), "selector.matchExpressions[0].values"),
        ] {
            let spec = json!({"overrides": [{"workloads": [{"name": "first"}, rule]}]});
            let error = Policy::from_spec(&spec).unwrap_err();
            assert!(error.starts_with(&format!("spec.overrides[0].workloads[1].{field}: ")), "{error}");
        }
    }
}
