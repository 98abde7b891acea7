//! The RetirementPolicy resource. Doc comments here become its schema's descriptions and the policy reference.

mod gates;
mod json;
pub mod metrics;
pub mod pause;
mod roll_stage;
mod rules;
pub mod signal;
mod treatment;
mod window;
mod workloads;

pub use gates::{Gate, PrometheusQuery, QUERY_PATH, ServicePort};
use jiff::{SignedDuration, Timestamp};
pub use roll_stage::RollStage;
pub use rules::{
    Budget, ConditionPreset, ConditionRule, DrainRules, DriftRules, EmptyRules, HealthRules, HealthTiming,
    LocalVolumes, Mode, RebalanceRules, Remedies, RepairAction, RepairRules, ReplaceRules, Rules, Strategy,
    TrafficRules,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
pub use window::{Day, Window};
pub use workloads::{PodAction, Treatment, WorkloadRule};

use crate::{
    Labels, Period,
    aws::{Group, Instance},
    minutes,
};

/// The name of the only RetirementPolicy that Offramp reads.
pub const POLICY_NAME: &str = "default";

/// How Offramp retires the nodes of this cluster. Every field is optional.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Policy {
    /// Stops voluntary retirements. Spot interruptions and lifecycle hooks go on.
    pub paused: bool,
    /// The same as `paused`, until this time.
    pub paused_until: Option<Timestamp>,
    /// Who paused, when and why. `offramp pause` writes it, and `offramp status` shows it.
    #[schemars(length(max = 1_000))]
    pub pause_note: Option<String>,
    /// Until this time, voluntary retirements stop and drains delete pods gracefully, past their PDBs.
    pub teardown_until: Option<Timestamp>,
    /// Also sets aws-node-termination-handler's taint keys and uses its Event reasons.
    pub nth_compatibility: bool,
    pub history: History,
    #[serde(flatten)]
    pub rules: Rules,
    /// Groups and NodePools whose `repair.mode` is `Act`, unless an override sets it. `offramp attach --repair` writes it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub repair_groups: Vec<String>,
    /// Other rules for some groups. Each changes only the fields that it sets; later ones win.
    pub overrides: Vec<Override>,
}

/// What `offramp history` can tell.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct History {
    /// How long a finished Retirement stays, and never less than an hour. After a day it is a PastRetirement.
    pub keep_for: Period,
}

impl Default for History {
    fn default() -> Self {
        Self { keep_for: Period(minutes(7 * 24 * 60)) }
    }
}

impl History {
    /// Returns how long finished records are kept: at least an hour, since the hourly limits are counted from them.
    pub fn kept_for(&self) -> SignedDuration {
        self.keep_for.0.max(minutes(60))
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Override {
    /// Auto Scaling groups, managed node groups or Karpenter NodePools, by name. Empty: any.
    #[serde(default)]
    pub groups: Vec<String>,
    /// Tags that the group or instance must all have.
    #[serde(default)]
    pub tags: Labels,
    #[serde(flatten)]
    #[schemars(with = "Rules")]
    pub changes: Map<String, Value>,
}

/// The parts of a policy that change its own rules for some machine.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct RuleChanges {
    is_in_repair_groups: bool,
    overrides: Vec<usize>,
}

impl Policy {
    /// Reads a policy's `spec`. The error names the field that is wrong.
    pub fn from_spec(spec: &Value) -> Result<Self, String> {
        if spec.is_null() {
            return Ok(Self::default());
        }
        // Flattening hides the path of an error, so the rules are first read on their own.
        check_rules(spec, "spec")?;
        let policy: Self = read(spec, "spec")?;
        for (index, changed) in policy.overrides.iter().enumerate() {
            let place = format!("spec.overrides[{index}]");
            check_rules(&Value::Object(changed.changes.clone()), &place)?;
        }
        Ok(policy)
    }

    pub fn is_paused(&self, now: Timestamp) -> bool {
        self.paused || self.paused_until.is_some_and(|until| now < until)
    }

    /// Whether a machine's rules depend on its group or its tags.
    pub fn varies_by_group(&self) -> bool {
        !self.overrides.is_empty() || !self.repair_groups.is_empty()
    }

    pub fn in_teardown(&self, now: Timestamp) -> bool {
        self.teardown_until.is_some_and(|until| now < until)
    }

    /// Returns the policy's own rules, and the rules that result from each override.
    pub fn all_rules(&self) -> impl Iterator<Item = Rules> {
        let only = |index| RuleChanges { is_in_repair_groups: false, overrides: vec![index] };
        (0..self.overrides.len()).map(move |index| self.rules_with(&only(index))).chain([self.rules.clone()])
    }

    /// Returns the rules for a group that has these names and these sets of tags.
    pub fn rules_for(&self, names: &[&str], tag_sets: &[&Labels]) -> Rules {
        self.rules_with(&self.changes_for(names, tag_sets))
    }

    /// Returns the rules for an instance, given what is known of it and of its group.
    pub fn rules_of(&self, instance: Option<&Instance>, group: Option<&Group>) -> Rules {
        self.rules_with(&self.changes_of(instance, group))
    }

    pub(crate) fn changes_of(&self, instance: Option<&Instance>, group: Option<&Group>) -> RuleChanges {
        let names = [
            group.map(|group| group.name.as_str()),
            group.and_then(Group::node_group),
            instance.and_then(Instance::group),
            instance.and_then(Instance::karpenter_pool),
        ];
        let tag_sets = [group.map(|group| &group.tags), instance.map(|instance| &instance.tags)];
        self.changes_for(
            &names.into_iter().flatten().collect::<Vec<_>>(),
            &tag_sets.into_iter().flatten().collect::<Vec<_>>(),
        )
    }

    fn changes_for(&self, names: &[&str], tag_sets: &[&Labels]) -> RuleChanges {
        let applies = |changed: &Override| {
            (changed.groups.is_empty() || changed.groups.iter().any(|group| names.contains(&group.as_str())))
                && changed
                    .tags
                    .iter()
                    .all(|(key, value)| tag_sets.iter().any(|tags| tags.get(key) == Some(value)))
        };
        RuleChanges {
            is_in_repair_groups: self.repair_groups.iter().any(|group| names.contains(&group.as_str())),
            overrides: (0..self.overrides.len()).filter(|index| applies(&self.overrides[*index])).collect(),
        }
    }

    fn rules_with(&self, changes: &RuleChanges) -> Rules {
        let mut own = self.rules.clone();
        if changes.is_in_repair_groups {
            own.repair.mode = Mode::Act;
        }
        changes.overrides.iter().fold(own, |rules, index| {
            let merged = serde_json::to_value(&rules).and_then(|mut merged| {
                merge(&mut merged, &self.overrides[*index].changes);
                serde_json::from_value(merged)
            });
            // `from_spec` has checked every override.
            merged.unwrap_or(rules)
        })
    }
}

fn check_rules(value: &Value, place: &str) -> Result<(), String> {
    let rules: Rules = read(value, place)?;
    workloads::check_workloads(&rules.workloads, place).and(gates::check_gates(&rules.gates, place))
}

fn read<T: serde::de::DeserializeOwned>(value: &Value, place: &str) -> Result<T, String> {
    serde_path_to_error::deserialize(value)
        .map_err(|error| format!("{place}.{}: {}", error.path(), error.inner()))
}

fn merge(base: &mut Value, changes: &Map<String, Value>) {
    let Value::Object(base) = base else { return };
    for (key, change) in changes {
        match (base.get_mut(key), change) {
            (Some(inner @ Value::Object(_)), Value::Object(change)) => merge(inner, change),
            _ => drop(base.insert(key.clone(), change.clone())),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Amount;

    #[test]
    fn an_override_changes_only_its_fields_and_only_its_groups() {
        let policy = Policy::from_spec(&json!({
            "repair": {"after": "5m"},
            "overrides": [
                {"groups": ["gpu"], "repair": {"mode": "Act"}},
                {"tags": {"team": "db"}, "budget": {"nodes": 2}},
            ],
        }))
        .unwrap();
        let gpu = policy.rules_for(&["gpu"], &[]);
        assert_eq!((gpu.repair.mode, gpu.repair.after.to_string().as_str()), (Mode::Act, "5m"));
        assert_eq!(gpu.budget.nodes, Amount::Percent(10));
        let db = policy.rules_for(&["db"], &[&Labels::from([("team".into(), "db".into())])]);
        assert_eq!((db.repair.mode, db.budget.nodes), (Mode::Report, Amount::Count(2)));
    }

    #[test]
    fn a_listed_group_is_repaired_unless_an_override_says_otherwise() {
        let overrides = json!([{"groups": ["db"], "repair": {"mode": "Ignore"}}, {"groups": ["web"], "repair": {"after": "1m"}}]);
        let policy =
            Policy::from_spec(&json!({"repairGroups": ["web", "db"], "overrides": overrides})).unwrap();
        let modes = ["web", "db", "other"].map(|group| policy.rules_for(&[group], &[]).repair.mode);
        assert_eq!(modes, [Mode::Act, Mode::Ignore, Mode::Report]);
    }

    #[test]
    fn a_wrong_value_is_named_by_its_path() {
        let error = Policy::from_spec(&json!({"overrides": [{"empty": {"after": "soon"}}]})).unwrap_err();
        assert!(error.starts_with("spec.overrides[0].empty.after: \"soon\""), "{error}");
    }
}
