//! A dump of a cluster, as `kubectl get` or `kubectl cluster-info dump` writes it in JSON or YAML.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::{Path, PathBuf},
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
use serde::{
    Deserialize, Deserializer,
    de::{
        self, DeserializeOwned,
        value::{MapAccessDeserializer, SeqAccessDeserializer},
    },
};
use serde_json::{Map, Value};
use walkdir::WalkDir;

use super::{
    Input,
    owners::{Owners, Part},
};
use crate::exit::Problem;

const LIMIT_MIB: u64 = 512;
/// The command that makes a snapshot.
pub const COMMAND: &str = "kubectl get nodes,pods,pdb,deploy,sts,jobs,hpa,pvc,pv -A -o json";

/// Each kind is sorted by name. An object that was dumped twice counts once, as it was last.
#[derive(Debug, Default)]
pub struct Snapshot {
    pub nodes: Vec<Node>,
    pub pods: Vec<Pod>,
    pub pdbs: Vec<Pdb>,
    /// The Deployments that a HorizontalPodAutoscaler targets.
    pub autoscaled: BTreeSet<ObjectName>,
    pub deployments: Vec<Deployment>,
    pub owners: Owners,
    pub volumes: Vec<Volume>,
    pub policy: Option<Policy>,
}

pub fn read(paths: &[PathBuf]) -> Result<Snapshot, Problem> {
    let files = paths.iter().map(|path| files_of(path)).collect::<Result<Vec<_>, _>>()?;
    Snapshot::of(files.iter().flatten().map(|path| Input::read(path, LIMIT_MIB)))
}

/// The path itself or, for a directory, the JSON and YAML files below it.
fn files_of(path: &Path) -> Result<Vec<PathBuf>, Problem> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let problem = |cause: String| {
        Problem::misuse(format!("{}: {cause}", path.display()), format!("make it with: {COMMAND}"))
    };
    let is_hidden = |entry: &walkdir::DirEntry| {
        entry.depth() > 0 && entry.file_name().as_encoded_bytes().starts_with(b".")
    };
    let is_dump = |file: &PathBuf| {
        file.is_file()
            && file
                .extension()
                .is_some_and(|it| ["json", "yaml", "yml"].iter().any(|known| it.eq_ignore_ascii_case(known)))
    };
    let entries = WalkDir::new(path).sort_by_file_name().into_iter().filter_entry(|entry| !is_hidden(entry));
    let mut files: Vec<_> = entries
        .map(|entry| entry.map(walkdir::DirEntry::into_path).map_err(|error| problem(error.to_string())))
        .collect::<Result<_, _>>()?;
    files.retain(is_dump);
    if files.is_empty() {
        Err(problem("the directory has no JSON or YAML file".to_owned()))
    } else {
        Ok(files)
    }
}

impl Snapshot {
    pub fn of(inputs: impl IntoIterator<Item = Result<Input, Problem>>) -> Result<Self, Problem> {
        let mut objects = Vec::new();
        for input in inputs {
            let input = input?;
            let problem = |cause| {
                Problem::misuse(format!("{}: {cause}", input.name()), format!("make it with: {COMMAND}"))
            };
            let documents: Vec<ListOrArray> = input.documents()?;
            if documents.is_empty() {
                return Err(problem("it is empty".to_owned()));
            }
            for ListOrArray(document) in documents {
                objects.extend(document.objects().map_err(problem)?);
            }
        }
        Ok(Self::linked(objects))
    }

    fn linked(objects: Vec<Object>) -> Self {
        let (mut snapshot, mut pods) = (Self::default(), Vec::new());
        let (mut claims, mut volumes, mut autoscalers) = (Vec::new(), BTreeMap::new(), BTreeMap::new());
        for object in objects {
            match object {
                Object::Node(node) => snapshot.nodes.push(*node),
                Object::Pod(pod) => pods.push(pod),
                Object::Pdb(pdb) => snapshot.pdbs.push(pdb),
                Object::Deployment(deployment, owner) => {
                    snapshot.deployments.push(deployment);
                    snapshot.owners.extend(owner);
                }
                Object::Other(part) => snapshot.owners.extend(part),
                Object::Autoscaler(name, autoscaler) => drop(autoscalers.insert(name, autoscaler)),
                Object::Claim(claim) => claims.push(claim),
                Object::Volume(volume) => drop(volumes.insert(volume.name.clone(), volume)),
                Object::Policy(policy) => snapshot.policy = Some(*policy),
            }
        }
        keep_last_by_name(&mut snapshot.nodes, |it| &it.name);
        // Pods are large, so they are sorted in their boxes.
        keep_last_by_name(&mut pods, |it| &it.name);
        snapshot.pods = pods.into_iter().map(|pod| *pod).collect();
        keep_last_by_name(&mut snapshot.pdbs, |it| &it.name);
        keep_last_by_name(&mut snapshot.deployments, |it| &it.name);
        keep_last_by_name(&mut claims, |it| &it.name);
        snapshot.autoscaled = autoscalers.into_values().filter_map(|it| it.deployment).collect();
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
        let pods = self
            .pods
            .iter()
            .flat_map(|pod| [Some(pod.created_at), pod.ready_changed_at, pod.restarted_at, pod.finished_at]);
        conditions.chain(nodes).chain(pods).flatten().max().unwrap_or_default()
    }
}

/// Sorts them, and keeps the last copy of each.
fn keep_last_by_name<T, Name: Ord>(objects: &mut Vec<T>, name: impl Fn(&T) -> &Name) {
    objects.reverse();
    objects.sort_by(|one, other| name(one).cmp(name(other)));
    objects.dedup_by(|one, other| name(one) == name(other));
}

/// A list, or a single object.
#[derive(Deserialize)]
struct Document {
    items: Option<Vec<Item>>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// A document, or a bare array as from `jq .items`.
struct ListOrArray(Document);

impl<'de> Deserialize<'de> for ListOrArray {
    // An untagged enum would hold the whole dump as a tree.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Shape;
        impl<'de> de::Visitor<'de> for Shape {
            type Value = Document;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("Kubernetes objects, as kubectl get writes them with -o json or -o yaml")
            }

            fn visit_map<A: de::MapAccess<'de>>(self, fields: A) -> Result<Document, A::Error> {
                Document::deserialize(MapAccessDeserializer::new(fields))
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, items: A) -> Result<Document, A::Error> {
                Ok(Document {
                    items: Some(Vec::deserialize(SeqAccessDeserializer::new(items))?),
                    rest: Map::new(),
                })
            }
        }
        deserializer.deserialize_any(Shape).map(Self)
    }
}

/// Reduced as soon as it is read, so that a large dump is never held as a tree.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
enum Item {
    Read(Vec<Object>),
    /// In the API's own lists, only the list has a kind.
    WithoutKind(Value),
}

enum Object {
    Node(Box<Node>),
    Pod(Box<Pod>),
    Pdb(Pdb),
    Deployment(Deployment, Option<Part>),
    Autoscaler(ObjectName, Autoscaler),
    Claim(Claim),
    Volume(PersistentVolume),
    Policy(Box<Policy>),
    Other(Option<Part>),
}

impl Document {
    fn objects(self) -> Result<Vec<Object>, String> {
        let rest = Value::Object(self.rest);
        let kind = rest["kind"].as_str().unwrap_or_default();
        let Some(items) = self.items else {
            return Ok(vec![object(kind, &rest)?]);
        };
        let mut objects = Vec::new();
        for item in items {
            match item {
                Item::Read(read) => objects.extend(read),
                Item::WithoutKind(value) => {
                    objects.push(object(kind.strip_suffix("List").unwrap_or_default(), &value)?)
                }
            }
        }
        Ok(objects)
    }
}

impl TryFrom<Value> for Item {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match value["kind"].as_str() {
            Some(_) if value["items"].is_array() => {
                Document::deserialize(value).map_err(|error| error.to_string())?.objects().map(Self::Read)
            }
            Some(kind) => Ok(Self::Read(vec![object(kind, &value)?])),
            None => Ok(Self::WithoutKind(value)),
        }
    }
}

/// To Kubernetes a null is an absent field. kubectl writes hardly any, so they are looked for only after a failure.
fn object(kind: &str, value: &Value) -> Result<Object, String> {
    fn without_nulls(value: &Value) -> Value {
        match value {
            Value::Object(fields) => fields
                .iter()
                .filter(|(_, it)| !it.is_null())
                .map(|(key, it)| (key.clone(), without_nulls(it)))
                .collect(),
            Value::Array(items) => items.iter().map(without_nulls).collect(),
            other => other.clone(),
        }
    }
    as_written(kind, value).or_else(|_| as_written(kind, &without_nulls(value)))
}

fn as_written(kind: &str, value: &Value) -> Result<Object, String> {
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
        "Deployment" => typed(value).and_then(|it| Ok(Object::Deployment(it, Part::of(kind, value)?))),
        "HorizontalPodAutoscaler" => {
            typed(value).map(|it| Object::Autoscaler(ObjectName::new(field("namespace"), field("name")), it))
        }
        "PersistentVolumeClaim" => typed(value).map(Object::Claim),
        "PersistentVolume" => typed(value).map(Object::Volume),
        "RetirementPolicy" if field("name") == POLICY_NAME => typed(value).map(Box::new).map(Object::Policy),
        _ => Part::of(kind, value).map(Object::Other),
    };
    object.map_err(|error| clip(&format!("{kind} {:?}: {error}", field("name")), 300))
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
    fn an_object_of_any_kind_that_was_dumped_twice_counts_as_it_was_last() {
        let dump = |mark: &str| {
            let metadata = format!("metadata: {{name: a, namespace: x, uid: {mark}}}");
            format!(
                "items:
- {{kind: Node, {metadata}}}
- {{kind: Pod, {metadata}}}
- {{kind: PodDisruptionBudget, {metadata}, spec: {{selector: {{matchLabels: {{app: {mark}}}}}}}}}
- {{kind: Deployment, {metadata}, spec: {{strategy: {{type: {mark}}}}}}}
- {{kind: HorizontalPodAutoscaler, {metadata}, spec: {{scaleTargetRef: {{kind: Deployment, name: {mark}}}}}}}
- {{kind: PersistentVolumeClaim, {metadata}, spec: {{volumeName: {mark}}}}}
- {{kind: PersistentVolume, metadata: {{name: {mark}}}}}"
            )
        };
        let (first, last) = (dump("RollingUpdate"), dump("Recreate"));
        let shown = |files: &[&str]| format!("{:?}", snapshot(files).unwrap());
        assert_eq!(shown(&[&first, &last]), shown(&[&last]));
        assert_eq!(shown(&[&last, &first]), shown(&[&first]));
        assert_ne!(shown(&[&first]), shown(&[&last]));
    }

    #[test]
    fn arrays_and_cluster_info_dumps_give_the_pods_of_a_plain_list() {
        let pod = |name: &str| format!(r#"{{"kind": "Pod", "metadata": {{"name": "{name}"}}}}"#);
        let list =
            |name: &str| format!(r#"{{"kind": "PodList", "items": [{{"metadata": {{"name": "{name}"}}}}]}}"#);
        let log = |text: &str| {
            format!(
                "==== START logs for container c of pod x/a ====\n{text}==== END logs for container c of pod x/a ====\n"
            )
        };
        for dump in [
            format!("[{}, {}]", pod("a"), pod("b")),
            format!("[{}, {}]", list("a"), list("b")),
            format!("- {}\n- {}", pod("a"), pod("b")),
            format!("{}\n{}{}{}", list("a"), log(&format!("{}\n\0[[", pod("logged"))), log(""), list("b")),
            format!("kind: Pod\nmetadata: {{name: a}}\n{}---\n{}\n", log("a: b: c\n"), list("b")),
            format!("{}\n{}\n==== START logs for container c of pod x/a ====\ncut o", list("a"), list("b")),
        ] {
            let names: Vec<_> =
                snapshot(&[&dump]).unwrap().pods.into_iter().map(|pod| pod.name.name).collect();
            assert_eq!(names, ["a", "b"], "{dump}");
        }
        let broken = snapshot(&[&format!("{}\n{}{{]", list("a"), log("one\ntwo\n"))]).unwrap_err();
        assert!(broken.starts_with("dump:6:"), "{broken}");
    }

    #[test]
    fn a_directory_is_read_without_its_logs_and_hidden_files() {
        let directory = tempfile::tempdir().unwrap();
        let paths = [directory.path().to_owned()];
        assert!(read(&paths).unwrap_err().cause.ends_with("the directory has no JSON or YAML file"));
        std::fs::create_dir_all(paths[0].join("shop/web-1")).unwrap();
        for (name, text) in [
            ("nodes.json", r#"{"kind": "NodeList", "items": [{"metadata": {"name": "n"}}]}"#),
            ("shop/pods.yaml", "kind: Pod\nmetadata: {name: web-1}"),
            ("shop/._pods.yaml", "\0"),
            ("shop/web-1/logs.txt", "ready"),
        ] {
            std::fs::write(paths[0].join(name), text).unwrap();
        }
        let snapshot = read(&paths).unwrap();
        assert_eq!((snapshot.nodes.len(), snapshot.pods.len()), (1, 1));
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
            ("NAME  READY\nweb-1  1/1", "expected Kubernetes objects, as kubectl get writes them"),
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
