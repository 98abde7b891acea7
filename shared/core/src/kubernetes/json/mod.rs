//! Reads Kubernetes JSON into Offramp's own types: `serde_json::from_str::<Json<Pod>>(text)`.
//!
//! Only the fields in use are read. An odd value is read in the way that makes Offramp do less, so that one object does
//! not make a whole list unreadable.

mod karpenter;
mod lease;
mod node;
mod owner;
mod pod;
mod pod_spec;
mod quantity;
#[cfg(test)]
mod tests;
mod workload;

use jiff::Timestamp;
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, IntoDeserializer},
};
use serde_json::Value;
pub use workload::{Attachment, Autoscaler, Claim, PersistentVolume};

use super::{ObjectName, Operator, Requirement, Selector};
use crate::Labels;

/// A `T` read from its Kubernetes form.
///
/// `T` is a Node, NodePool, NodeClaim, NodeClass, Pod, Pdb, Deployment, OwnerSpec, [`Claim`], [`PersistentVolume`], [`Attachment`],
/// [`Autoscaler`], Lease, Roll or Policy, or an `Option<Retirement>`, which is `None` for a resource that is
/// not named by an instance id.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Json<T>(pub T);

/// Implements `Deserialize` for `Json<$target>` through a wire struct and its conversion.
macro_rules! read_through {
    ($wire:ty => $target:ty) => {
        impl<'de> serde::Deserialize<'de> for $crate::kubernetes::json::Json<$target> {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let wire = <$wire>::deserialize(deserializer)?;
                wire.read().map(Self).map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use read_through;

/// The shape that most objects share.
#[derive(Deserialize)]
#[serde(bound = "Spec: Deserialize<'de> + Default, Status: Deserialize<'de> + Default")]
struct Wire<Spec, Status = Unused> {
    metadata: Metadata,
    #[serde(default, deserialize_with = "nullable")]
    spec: Spec,
    #[serde(default, deserialize_with = "nullable")]
    status: Status,
}

#[derive(Default, Deserialize)]
struct Unused {}

/// An object's `metadata`.
#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Metadata {
    pub(crate) name: String,
    namespace: Option<String>,
    uid: String,
    resource_version: String,
    pub(crate) generation: i64,
    pub(crate) creation_timestamp: Time,
    deletion_timestamp: Option<String>,
    #[serde(deserialize_with = "nullable")]
    labels: Labels,
    #[serde(deserialize_with = "nullable")]
    annotations: Labels,
    #[serde(deserialize_with = "nullable")]
    owner_references: Vec<OwnerReference>,
    #[serde(deserialize_with = "nullable")]
    finalizers: Vec<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct OwnerReference {
    api_version: String,
    uid: String,
    kind: String,
    name: String,
    controller: Option<bool>,
}

impl Metadata {
    pub(crate) fn named(name: String) -> Self {
        Self { name, ..Self::default() }
    }

    fn object_name(&self) -> ObjectName {
        ObjectName::new(self.namespace.as_deref().unwrap_or("default"), &self.name)
    }

    pub(crate) fn version(&self) -> Option<String> {
        Some(self.resource_version.clone()).filter(|version| !version.is_empty())
    }
}

/// Reads `null` as the default, as Go writes an empty list or map.
pub fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(input: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}

/// The latest time that is read. It leaves room to add any period without overflow.
const FAR_FUTURE: Timestamp = Timestamp::constant(100_000_000_000, 0);

fn time_of(text: &str) -> Option<Timestamp> {
    text.parse().ok().map(|at: Timestamp| at.clamp(Timestamp::UNIX_EPOCH, FAR_FUTURE))
}

/// Reads the spec or the status of one of Offramp's resources. An error names the field.
pub(crate) fn part<T: DeserializeOwned + Default>(value: Value, field: &str) -> Result<T, String> {
    let read: Result<Option<T>, _> = serde_path_to_error::deserialize(value);
    read.map(Option::unwrap_or_default)
        .map_err(|error| format!("{field}.{}: {}", error.path(), error.inner()))
}

/// A time that is absent if it cannot be read.
#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(from = "Option<String>")]
pub(crate) struct Time(pub Option<Timestamp>);

impl From<Option<String>> for Time {
    fn from(text: Option<String>) -> Self {
        Self(text.as_deref().and_then(time_of))
    }
}

#[derive(Deserialize)]
#[serde(untagged)]
enum NumberOrText {
    Number(serde_json::Number),
    Text(String),
}

impl NumberOrText {
    fn into_text(self) -> String {
        match self {
            Self::Number(number) => number.to_string(),
            Self::Text(text) => text,
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WireCondition {
    #[serde(rename = "type")]
    kind: String,
    status: String,
    reason: Option<String>,
    message: Option<String>,
    last_transition_time: Time,
}

/// A label selector, or a term of a node selector.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WireSelector {
    #[serde(deserialize_with = "nullable")]
    match_labels: Labels,
    #[serde(deserialize_with = "nullable")]
    match_expressions: Vec<Expression>,
    #[serde(deserialize_with = "nullable")]
    match_fields: Vec<Expression>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Expression {
    key: String,
    operator: String,
    #[serde(deserialize_with = "nullable")]
    values: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct NodeSelector {
    #[serde(deserialize_with = "nullable")]
    node_selector_terms: Vec<WireSelector>,
}

impl WireSelector {
    /// Converts a term of a node affinity, including its `matchFields`.
    fn read_with_fields(mut self) -> Selector {
        self.match_expressions.append(&mut self.match_fields);
        self.read()
    }

    /// Converts the selector. An unknown operator counts as met, so a PDB covers more and a pending pod fits more.
    fn read(self) -> Selector {
        let mut selector = Selector::of(&self.match_labels);
        selector.0.extend(self.match_expressions.into_iter().filter_map(|expression| {
            let operator: Result<_, serde::de::value::Error> =
                Operator::deserialize(expression.operator.into_deserializer());
            Some(Requirement { key: expression.key, operator: operator.ok()?, values: expression.values })
        }));
        selector
    }
}
