//! The objects in one file of a snapshot. Each is reduced as soon as it is read, so that a large dump is never held
//! as a tree.

use std::fmt;

use offramp_core::{
    kubernetes::{
        Deployment, Node, ObjectName, Pdb, Pod,
        json::{Autoscaler, Claim, Json, PersistentVolume},
    },
    policy::{POLICY_NAME, Policy},
    text::clip,
};
use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeOwned, IgnoredAny},
};
use serde_json::{Map, Value};

use super::{Input, fields, owners::Part};
use crate::exit::Problem;

/// The command that makes a snapshot.
pub const COMMAND: &str = "kubectl get nodes,pods,pdb,deploy,sts,jobs,hpa,pvc,pv -A -o json";
const NO_KIND: &str = "it holds something with no kind, which is not a Kubernetes object";
/// The kinds whose misspellings are errors, since a check could wrongly pass without such an object.
const KINDS: [&str; 9] = [
    "Node",
    "Pod",
    "PodDisruptionBudget",
    "Deployment",
    "StatefulSet",
    "Job",
    "HorizontalPodAutoscaler",
    "PersistentVolumeClaim",
    "PersistentVolume",
];

pub enum Object {
    Node(Box<Node>),
    Pod(Box<Pod>),
    Pdb(Pdb),
    Deployment(Deployment, Option<Part>),
    Autoscaler(ObjectName, Autoscaler),
    Claim(Claim),
    Volume(PersistentVolume),
    Policy(Box<Policy>),
    Other(Part),
    /// One of the API's own lists, which shows that this kind was asked for even if there is none.
    ListOf(String),
    /// The first page of a list that has more.
    FirstPage,
}

pub fn objects(input: &Input) -> Result<Vec<Object>, Problem> {
    let remake = format!("make it with: {COMMAND}");
    let problem = |cause: &str| Problem::misuse(format!("{}: {cause}", input.name()), &remake);
    let documents: Vec<DumpEntry> =
        input.documents().map_err(|error| match error.cause.ends_with(NO_KIND) {
            true => Problem::misuse(error.cause, &remake),
            false => error,
        })?;
    if documents.is_empty() {
        return Err(problem("it is empty"));
    }
    let mut objects = Vec::new();
    for document in documents {
        match document {
            // Unlike JSON, YAML that ends early is still sound.
            DumpEntry::UnclosedList(_) if !input.is_json() => {
                return Err(problem("its list lacks the closing `kind: List`, so it may be cut short"));
            }
            DumpEntry::Read(read) | DumpEntry::UnclosedList(read) => objects.extend(read),
            DumpEntry::WithoutKind(_) => return Err(problem(NO_KIND)),
        }
    }
    Ok(objects)
}

/// A document or an item: an object, a list, or a bare array as from `jq .items`.
enum DumpEntry {
    Read(Vec<Object>),
    /// A list with the `apiVersion` that kubectl writes before the items, but not the `kind` that it writes after them.
    UnclosedList(Vec<Object>),
    /// An object without a kind, as JSON. In the API's own lists only the list has a kind, which may come last.
    WithoutKind(String),
}

impl DumpEntry {
    fn into_objects(self, kind_of_items: &str) -> Result<Vec<Object>, String> {
        match self {
            Self::Read(objects) | Self::UnclosedList(objects) => Ok(objects),
            Self::WithoutKind(json) => {
                let value = serde_json::from_str(&json).map_err(|error| error.to_string())?;
                object(kind_of_items, &value).map(Vec::from_iter)
            }
        }
    }

    fn of(value: &Value, items: Option<Vec<Self>>) -> Result<Self, String> {
        let kind = value["kind"].as_str();
        let Some(items) = items else {
            return match kind {
                // Go writes an empty list's items as null.
                Some(kind) if kind.ends_with("List") => Self::of(value, Some(Vec::new())),
                Some(kind) => object(kind, value).map(Vec::from_iter).map(Self::Read),
                None if value["metadata"].is_object() => Ok(Self::WithoutKind(value.to_string())),
                None => Err(NO_KIND.to_owned()),
            };
        };
        let kind_of_items = kind.and_then(|kind| kind.strip_suffix("List")).unwrap_or_default();
        let mut objects = vec![Object::ListOf(kind_of_items.to_owned())];
        if value["metadata"]["continue"].as_str().is_some_and(|token| !token.is_empty()) {
            objects.push(Object::FirstPage);
        }
        for item in items {
            objects.extend(item.into_objects(kind_of_items)?);
        }
        let is_unclosed = kind.is_none() && value["apiVersion"].is_string();
        Ok(if is_unclosed { Self::UnclosedList(objects) } else { Self::Read(objects) })
    }
}

impl<'de> Deserialize<'de> for DumpEntry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Shape)
    }
}

struct Shape;

impl<'de> de::Visitor<'de> for Shape {
    type Value = DumpEntry;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Kubernetes objects, as kubectl get writes them with -o json or -o yaml")
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut fields: A) -> Result<DumpEntry, A::Error> {
        let (mut kept, mut items) = (Map::new(), None);
        while let Some(key) = fields.next_key::<String>()? {
            match key.as_str() {
                "items" => items = fields.next_value()?,
                "apiVersion" | "kind" | "metadata" | "spec" | "status" => {
                    kept.insert(key, fields.next_value()?);
                }
                _ => _ = fields.next_value::<IgnoredAny>()?,
            }
        }
        DumpEntry::of(&Value::Object(kept), items).map_err(de::Error::custom)
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<DumpEntry, A::Error> {
        let mut objects = Vec::new();
        while let Some(item) = items.next_element::<DumpEntry>()? {
            objects.extend(item.into_objects("").map_err(de::Error::custom)?);
        }
        Ok(DumpEntry::Read(objects))
    }
}

/// Reads one object. Returns `None` if it has no part in a check or a replay.
fn object(kind: &str, value: &Value) -> Result<Option<Object>, String> {
    fn typed<T>(value: &Value) -> Result<T, String>
    where
        Json<T>: DeserializeOwned,
    {
        fields::read(value).map(|Json(object)| object)
    }

    let field = |name: &str| value["metadata"][name].as_str().unwrap_or_default();
    let named = |error: String| clip(&format!("{kind} {:?}: {error}", field("name")), 300);
    // A custom resource may share its kind with one of Kubernetes's own, as Longhorn's Node does.
    let is_custom = value["apiVersion"].as_str().is_some_and(|version| version.contains('.'));
    let other = || Part::of(kind, value).map(|part| part.map(Object::Other)).map_err(named);
    let object = match kind {
        "" => return Err(NO_KIND.to_owned()),
        "RetirementPolicy" if field("name") == POLICY_NAME => typed(value).map(Box::new).map(Object::Policy),
        _ if is_custom => return other(),
        _ if !kind.bytes().all(|it| it.is_ascii_alphanumeric()) => {
            Err("a kind has only ASCII letters and digits".to_owned())
        }
        // Objects of one name count as one.
        "Node" | "Pod" | "PodDisruptionBudget" if field("name").is_empty() => {
            Err("metadata.name must be text, and not empty".to_owned())
        }
        "Node" => typed(value).map(Box::new).map(Object::Node),
        "Pod" => typed(value).map(Box::new).map(Object::Pod),
        "PodDisruptionBudget" => typed(value).map(Object::Pdb),
        "Deployment" => typed(value).and_then(|it| Ok(Object::Deployment(it, Part::of(kind, value)?))),
        "HorizontalPodAutoscaler" => {
            typed(value).map(|it| Object::Autoscaler(ObjectName::new(field("namespace"), field("name")), it))
        }
        "PersistentVolumeClaim" => typed(value).map(Object::Claim),
        "PersistentVolume" => typed(value).map(Object::Volume),
        _ => match meant_by(kind) {
            Some(meant) => Err(format!("Kubernetes has no such kind; write {meant}")),
            None => return other(),
        },
    };
    object.map(Some).map_err(named)
}

/// Returns the kind that this one misspells or abbreviates, as `pdb` does.
fn meant_by(kind: &str) -> Option<&'static str> {
    let is_meant = |known: &&str| {
        let initials: String = known.chars().filter(char::is_ascii_uppercase).collect();
        let slips = 1 + known.len() / 10;
        kind.eq_ignore_ascii_case(&initials)
            || (kind.len().abs_diff(known.len()) <= slips
                && strsim::osa_distance(&kind.to_lowercase(), &known.to_lowercase()) <= slips)
    };
    KINDS.into_iter().find(is_meant).filter(|_| !KINDS.contains(&kind))
}
