//! A dump of a cluster, as `kubectl get` or `kubectl cluster-info dump` writes it in JSON or YAML.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use offramp_core::{
    Timestamp,
    kubernetes::{
        Deployment, Node, ObjectName, Pdb, Pod, PodPhase, Volume,
        json::{Claim, PersistentVolume},
    },
    policy::Policy,
};
use walkdir::WalkDir;

pub use super::dump::COMMAND;
use super::{
    Input,
    dump::{self, Object},
    owners::Owners,
};
use crate::exit::Problem;

const LIMIT_MIB: u64 = 512;

/// A cluster's objects, each kind sorted by name. Of an object that was dumped twice, the last copy counts.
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
    /// The kinds that came in the API's own lists, such as `Pod` for a `PodList`.
    pub listed_kinds: BTreeSet<String>,
    /// One of its lists is only the first page.
    pub has_further_pages: bool,
    bound_claims: Vec<ObjectName>,
}

pub fn read(paths: &[PathBuf]) -> Result<Snapshot, Problem> {
    let files = paths.iter().map(|path| files_of(path)).collect::<Result<Vec<_>, _>>()?;
    Snapshot::of(files.iter().flatten().map(|path| Input::read(path, LIMIT_MIB)))
}

/// Returns the path itself or, for a directory, the JSON and YAML files below it.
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
            objects.extend(dump::objects(&input?)?);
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
                Object::Other(part) => snapshot.owners.extend([part]),
                Object::Autoscaler(name, autoscaler) => drop(autoscalers.insert(name, autoscaler)),
                Object::Claim(claim) => claims.push(claim),
                Object::Volume(volume) => drop(volumes.insert(volume.name.clone(), volume)),
                Object::Policy(policy) => snapshot.policy = Some(*policy),
                Object::ListOf(kind) => _ = snapshot.listed_kinds.insert(kind),
                Object::FirstPage => snapshot.has_further_pages = true,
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
        snapshot.bound_claims =
            claims.iter().filter(|claim| claim.volume.is_some()).map(|claim| claim.name.clone()).collect();
        let bound = |claim: Claim| Some(volumes.remove(&claim.volume?)?.bound_to(claim.name));
        snapshot.volumes = claims.into_iter().filter_map(bound).collect();
        snapshot.volumes.extend(volumes.into_values().filter_map(PersistentVolume::bound));
        snapshot
    }

    /// Returns the claims that are bound or that one of these pods runs with, and whose volumes the snapshot lacks.
    pub fn claims_without_volumes<'a>(
        &self,
        pods: impl IntoIterator<Item = &'a Pod>,
    ) -> BTreeSet<ObjectName> {
        let running = pods.into_iter().filter(|pod| pod.phase == PodPhase::Running);
        let mut claims: BTreeSet<_> = running.flat_map(Pod::lasting_claims).collect();
        // Beside other volumes, an idle claim's may have been deleted.
        if self.volumes.is_empty() {
            claims.extend(self.bound_claims.iter().cloned());
        }
        self.volumes.iter().for_each(|volume| _ = claims.remove(&volume.claim));
        claims
    }

    /// Returns the time of the latest change to a node or pod. The dump was taken no earlier.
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

/// Sorts the objects by name, and keeps the last copy of each.
fn keep_last_by_name<T, Name: Ord>(objects: &mut Vec<T>, name: impl Fn(&T) -> &Name) {
    objects.reverse();
    objects.sort_by(|one, other| name(one).cmp(name(other)));
    objects.dedup_by(|one, other| name(one) == name(other));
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
            (r#"{"detail-type": "x"}"#, "it holds something with no kind"),
            ("NAME  READY\nweb-1  1/1", "expected Kubernetes objects, as kubectl get writes them"),
            (
                r#"{"items": [{"kind": "Pod", "metadata": {"name": "a", "labels": 7}}]}"#,
                "Pod \"a\": metadata.labels: invalid type",
            ),
            (
                "kind: Pod\nmetadata: {name: a}\nspec: {containers: [{}, {ports: [{hostPort: http}]}]}",
                "Pod \"a\": spec.containers[1].ports[0].hostPort: invalid type",
            ),
            ("kind: Job\nmetadata: {name: a}\nspec: {backoffLimit: []}", "spec.backoffLimit: invalid type"),
            ("kind: Service\nmetadata: {name: a}\nspec: {selector: 7}", "spec.selector: invalid type"),
            ("apiVersion: v1\nitems:\n- {kind: Node, metadata: {name: a}}", "may be cut short"),
            ("kind: PodDistruptionBudgets", "write PodDisruptionBudget"),
            ("kind: pdb", "write PodDisruptionBudget"),
            ("kind: pod", "write Pod"),
            ("kind: Pod Disruption Budget", "only ASCII letters"),
            ("kind: Pod\nmetadata: {generateName: web-}", "metadata.name must be"),
            ("kind: Statefulset", "write StatefulSet"),
        ] {
            let refusal = snapshot(&[text]).unwrap_err();
            assert!(refusal.contains(cause), "{refusal}");
        }
    }

    #[test]
    fn the_first_item_that_is_no_object_ends_the_reading() {
        for start in ["[", "[[", r#"{"items": ["#, ""] {
            let refusal = snapshot(&[&format!(r#"{start}{{"size": 1}}, never read"#)]).unwrap_err();
            assert!(refusal.contains("something with no kind"), "{start} {refusal}");
        }
    }

    #[test]
    fn other_kinds_are_passed_over_even_if_they_are_named_like_ours() {
        let snapshot = snapshot(&["items:
- {apiVersion: v1, kind: Node, metadata: {name: a, uid: ours}}
- {apiVersion: longhorn.io/v1beta2, kind: Node, metadata: {name: a}, status: {conditions: {}}}
- {apiVersion: example.com/v1, kind: Mode, metadata: {name: a}}
- {kind: Role}
- {kind: CronJob}
- {kind: EventList, items: null}"])
        .unwrap();
        assert_eq!(Vec::from_iter(snapshot.nodes.iter().map(|node| &node.uid)), ["ours"]);
    }
}
