use std::collections::BTreeSet;

use super::Node;
use crate::Labels;

/// A label selector, or one term of a node affinity. With no requirements it matches everything.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Selector(pub Vec<Requirement>);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Requirement {
    pub key: String,
    pub operator: Operator,
    pub values: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Deserialize)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
}

impl Selector {
    /// Returns the selector for a `matchLabels` map.
    pub fn of(labels: &Labels) -> Self {
        let equals = |(key, value): (&String, &String)| Requirement {
            key: key.clone(),
            operator: Operator::In,
            values: vec![value.clone()],
        };
        Self(labels.iter().map(equals).collect())
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|requirement| requirement.holds(labels.get(&requirement.key)))
    }

    /// Whether this term of a node affinity matches the node. Its `matchFields` can ask for the node's name.
    pub fn matches_node(&self, node: &Node) -> bool {
        let value =
            |key: &String| if key == "metadata.name" { Some(&node.name) } else { node.labels.get(key) };
        self.0.iter().all(|requirement| requirement.holds(value(&requirement.key)))
    }
}

impl Requirement {
    /// Returns the narrowest single requirement that each of these sets of labels meets.
    pub fn covering(sets: &[&Labels]) -> Option<Self> {
        let over = |key: &String| {
            let values: Option<BTreeSet<_>> = sets.iter().map(|labels| labels.get(key).cloned()).collect();
            Some(Self { key: key.clone(), operator: Operator::In, values: Vec::from_iter(values?) })
        };
        sets.first()?.keys().filter_map(over).max_by_key(|requirement| requirement.values.len())
    }

    pub(crate) fn holds(&self, value: Option<&String>) -> bool {
        let listed = value.is_some_and(|value| self.values.contains(value));
        let numbers = || Some((value?.parse::<i64>().ok()?, self.values.first()?.parse::<i64>().ok()?));
        match self.operator {
            Operator::In => listed,
            Operator::NotIn => !listed,
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
            Operator::Gt => numbers().is_some_and(|(have, bound)| have > bound),
            Operator::Lt => numbers().is_some_and(|(have, bound)| have < bound),
        }
    }
}
