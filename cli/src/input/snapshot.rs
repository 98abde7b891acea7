//! A dump of a cluster, as `kubectl get -o json` or `-o yaml` writes it.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use offramp_core::{
    Timestamp,
    objects::{
        Deployment, Node, ObjectName, Pdb, Pod, PodPhase, Volume,
        json::{Autoscaler, Claim, Json, PersistentVolume},
    },
    policy::{POLICY_NAME, Policy},
    text::clip,
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use super::Input;
use crate::exit::Problem;

const LIMIT_MIB: u64 = 512;
/// The command that makes a snapshot.
pub const COMMAND: &str = "kubectl get nodes,pods,pdb,deploy,hpa,pvc,pv -A -o json";

/// Each kind is sorted by name. An object that was dumped twice counts once, as it was last.
#[derive(Debug, Default)]
pub struct Snapshot {
    pub nodes: Vec<Node>,
    pub pods: Vec<Pod>,
    pub pdbs: Vec<Pdb>,
    /// The Deployments that a HorizontalPodAutoscaler targets.
    pub autoscaled: BTreeSet<offramp_core::objects::ObjectName>,
    pub deployments: Vec<Deployment>,
    pub volumes: Vec<Volume>,
    pub policy: Option<Policy>,
}

pub fn read(paths: &[PathBuf]) -> Result<Snapshot, Problem> {
    Snapshot::of(paths.iter().map(|path| Input::read(path, LIMIT_MIB)))
}

impl Snapshot {
    pub fn of(inputs: impl IntoIterator<Item = Result<Input, Problem>>) -> Result<Self, Problem> {
        let mut objects = BTreeMap::new();
        for input in inputs {
            let input = input?;
            let problem = |cause| {
                Problem::misuse(format!("{}: {cause}", input.name()), format!("make it with: {COMMAND}"))
            };
            let documents: Vec<Document> = input.documents()?;
            if documents.is_empty() {
                return Err(problem("it is empty".to_owned()));
            }
            for document in documents {
                objects.extend(document.objects().map_err(problem)?);
            }
        }
        Ok(Self::linked(objects.into_values()))
    }

    fn linked(objects: impl Iterator<Item = Object>) -> Self {
        let mut snapshot = Self::default();
        let (mut claims, mut volumes) = (Vec::new(), BTreeMap::new());
        for object in objects {
            match object {
                Object::Node(node) => snapshot.nodes.push(*node),
                Object::Pod(pod) => snapshot.pods.push(*pod),
                Object::Pdb(pdb) => snapshot.pdbs.push(pdb),
                Object::Deployment(deployment) => snapshot.deployments.push(deployment),
                Object::Autoscaler(autoscaler) => snapshot.autoscaled.extend(autoscaler.deployment),
                Object::Claim(claim) => claims.push(claim),
                Object::Volume(volume) => drop(volumes.insert(volume.name.clone(), volume)),
                Object::Policy(policy) => snapshot.policy = Some(*policy),
                Object::Other => {}
            }
        }
        let bound = |claim: Claim| Some(volumes.remove(&claim.volume?)?.bound_to(claim.name));
        snapshot.volumes = claims.into_iter().filter_map(bound).collect();
        snapshot.volumes.extend(volumes.into_values().filter_map(PersistentVolume::bound));
        snapshot
    }

    /// The kind of object without which it cannot be told which volumes exist only on one node.
    pub fn lacks_for_volumes(&self) -> Option<&'static str> {
        if self.volumes.is_empty() {
            let has_claims =
                self.pods.iter().any(|pod| pod.phase == PodPhase::Running && !pod.claims.is_empty());
            return has_claims.then_some("PersistentVolumes");
        }
        (self.nodes.is_empty() && self.volumes.iter().any(Volume::is_pinned)).then_some("Nodes")
    }

    /// The latest change of a node or pod. The dump was taken no earlier.
    pub fn latest_change(&self) -> Timestamp {
        let conditions = self.nodes.iter().flat_map(|node| &node.conditions).map(|condition| condition.since);
        let nodes = self.nodes.iter().map(|node| Some(node.created_at));
        let pods =
            self.pods.iter().flat_map(|pod| [Some(pod.created_at), pod.ready_changed_at, pod.finished_at]);
        conditions.chain(nodes).chain(pods).flatten().max().unwrap_or_default()
    }
}

/// A list, or a single object.
#[derive(Deserialize)]
#[serde(expecting = "Kubernetes objects, as kubectl get writes them with -o json or -o yaml")]
struct Document {
    items: Option<Vec<Item>>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// Reduced as soon as it is read, so that a large dump is never held as a tree.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
enum Item {
    Read(Key, Object),
    /// In the API's own lists, only the list has a kind.
    WithoutKind(Value),
}

type Key = (String, ObjectName);

enum Object {
    Node(Box<Node>),
    Pod(Box<Pod>),
    Pdb(Pdb),
    Deployment(Deployment),
    Autoscaler(Autoscaler),
    Claim(Claim),
    Volume(PersistentVolume),
    Policy(Box<Policy>),
    Other,
}

impl Document {
    fn objects(self) -> Result<Vec<(Key, Object)>, String> {
        let rest = Value::Object(self.rest);
        let kind = rest["kind"].as_str().unwrap_or_default();
        let Some(items) = self.items else {
            return Ok(vec![object(kind, &rest)?]);
        };
        let objects = items.into_iter().map(|item| match item {
            Item::Read(key, object) => Ok((key, object)),
            Item::WithoutKind(value) => object(kind.strip_suffix("List").unwrap_or_default(), &value),
        });
        objects.collect()
    }
}

impl TryFrom<Value> for Item {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match value["kind"].as_str() {
            Some(kind) => object(kind, &value).map(|(key, object)| Self::Read(key, object)),
            None => Ok(Self::WithoutKind(value)),
        }
    }
}

fn object(kind: &str, value: &Value) -> Result<(Key, Object), String> {
    fn typed<T>(value: &Value) -> serde_json::Result<T>
    where
        Json<T>: DeserializeOwned,
    {
        Json::deserialize(value).map(|Json(object)| object)
    }

    let field = |name: &str| value["metadata"][name].as_str().unwrap_or_default();
    let object = match kind {
        "" => return Err("it holds something with no kind, which is not a Kubernetes object".to_owned()),
        "Node" => typed(value).map(Box::new).map(Object::Node),
        "Pod" => typed(value).map(Box::new).map(Object::Pod),
        "PodDisruptionBudget" => typed(value).map(Object::Pdb),
        "Deployment" => typed(value).map(Object::Deployment),
        "HorizontalPodAutoscaler" => typed(value).map(Object::Autoscaler),
        "PersistentVolumeClaim" => typed(value).map(Object::Claim),
        "PersistentVolume" => typed(value).map(Object::Volume),
        "RetirementPolicy" if field("name") == POLICY_NAME => typed(value).map(Box::new).map(Object::Policy),
        _ => Ok(Object::Other),
    };
    let object = object.map_err(|error| clip(&format!("{kind} {:?}: {error}", field("name")), 300))?;
    Ok(((kind.to_owned(), ObjectName::new(field("namespace"), field("name"))), object))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn snapshot(files: &[&str]) -> Result<Snapshot, String> {
        Snapshot::of(files.iter().map(|text| Input::from_bytes("dump", *text)))
            .map_err(|problem| problem.cause)
    }

    #[test]
    fn lists_single_objects_and_several_files_add_up_without_doubles() {
        let snapshot = snapshot(&[
            "items:\n- {kind: Pod, metadata: {name: b, namespace: x}}\n- {kind: Service}\nkind: List",
            r#"{"kind": "PodList", "items": [{"metadata": {"name": "a", "namespace": "x"}}]}"#,
            "kind: Pod\nmetadata: {name: b, namespace: x, uid: later}\n---\nkind: Node\nmetadata: {name: n}",
        ])
        .unwrap();
        let pods: Vec<_> =
            snapshot.pods.iter().map(|pod| (pod.name.name.as_str(), pod.uid.as_str())).collect();
        assert_eq!(pods, [("a", ""), ("b", "later")]);
        assert_eq!(snapshot.nodes[0].name, "n");
    }

    #[test]
    fn claims_find_their_volumes_and_autoscalers_their_deployments() {
        let snapshot = snapshot(&["items:
- {kind: PersistentVolumeClaim, metadata: {name: data, namespace: x}, spec: {volumeName: pv-1}}
- {kind: PersistentVolume, metadata: {name: pv-1}, spec: {accessModes: [ReadWriteOnce]}}
- {kind: Deployment, metadata: {name: web, namespace: x}}
- {kind: HorizontalPodAutoscaler, metadata: {namespace: x}, spec: {scaleTargetRef: {kind: Deployment, name: web}}}"])
        .unwrap();
        let claim = ObjectName::new("x", "data");
        assert_eq!(
            snapshot.volumes,
            [Volume { claim, name: "pv-1".into(), single_writer: true, ..Volume::default() }]
        );
        assert!(snapshot.autoscaled.contains(&snapshot.deployments[0].name));
    }

    #[test]
    fn what_is_no_dump_is_refused_with_the_reason() {
        for (text, cause) in [
            ("", "dump: it is empty"),
            (r#"{"detail-type": "x"}"#, "dump: it holds something with no kind"),
            ("NAME  READY\nweb-1  1/1", "dump:1:1: "),
            (
                r#"{"items": [{"kind": "Pod", "metadata": {"name": "a", "labels": 7}}]}"#,
                "Pod \"a\": invalid type",
            ),
        ] {
            let refusal = snapshot(&[text]).unwrap_err();
            assert!(refusal.contains(cause), "{refusal}");
        }
    }
}
