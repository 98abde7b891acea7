//! What the real adapter would make of a simulated object: it is written as the API server serves it, and read by
//! the product's own decoder. A field that the decoder drops is thus dropped here too.
//!
//! Each object is taken apart whole, so that a new field does not compile until it is served.

use std::{cell::RefCell, collections::BTreeMap, thread::LocalKey};

use offramp_core::{
    Labels,
    kubernetes::{
        ClaimTemplate, Deployment, KARPENTER_POOL, Lease, Node, NodeClaim, NodeClass, NodeCondition,
        NodePool, ObjectName, OwnerSpec, Pdb, Pod, PoolBudget, Selector, UpdateStrategy, Volume,
        json::{Json, PersistentVolume},
    },
    policy::{Policy, pause::Pause},
    record::Retirement,
    roll::Roll,
};
use offramp_engine::{Change, Listing};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::served_pod;

pub(super) trait Served: Sized {
    fn served(self) -> Self {
        self
    }
}

impl Served for () {}
impl Served for bool {}
impl Served for String {}

impl<T: Served> Served for Option<T> {
    fn served(self) -> Self {
        self.map(T::served)
    }
}

impl<T: Served> Served for Vec<T> {
    fn served(self) -> Self {
        self.into_iter().map(T::served).collect()
    }
}

impl<T: Served> Served for Listing<T> {
    fn served(self) -> Self {
        Self { items: self.items.served(), ..self }
    }
}

impl Served for Change {
    fn served(self) -> Self {
        match self {
            Self::Pod(pod) => Self::Pod(Box::new(pod.served())),
            Self::Pdb(pdb) => Self::Pdb(pdb.served()),
            gone @ (Self::PodGone { .. } | Self::PdbGone(_)) => gone,
        }
    }
}

fn decoded<T>(object: Value) -> T
where
    Json<T>: DeserializeOwned,
{
    serde_json::from_value::<Json<T>>(object).expect("the decoder reads what the API server serves").0
}

/// By name, the object that was served last and what it was read as.
type LastServed<T> = RefCell<BTreeMap<String, (T, T)>>;

/// Most reads find an object unchanged, and an unoptimised build decodes slowly.
fn unless_served<T: Clone + PartialEq>(
    last: &'static LocalKey<LastServed<T>>,
    name: &str,
    object: &T,
    serve: impl FnOnce(T) -> T,
) -> T {
    last.with_borrow_mut(|last| match last.get(name) {
        Some((known, read)) if known == object => read.clone(),
        _ => {
            let read = serve(object.clone());
            last.insert(name.to_owned(), (object.clone(), read.clone()));
            read
        }
    })
}

thread_local! {
    static PODS: LastServed<Pod> = RefCell::default();
    static NODES: LastServed<Node> = RefCell::default();
    static RETIREMENTS: LastServed<Retirement> = RefCell::default();
}

pub(super) fn expressions(Selector(requirements): &Selector) -> Value {
    let written = requirements
        .iter()
        .map(|it| json!({"key": it.key, "operator": format!("{:?}", it.operator), "values": it.values}));
    json!({"matchExpressions": Value::from_iter(written)})
}

pub(super) fn quantities(resources: &offramp_core::kubernetes::Resources) -> Labels {
    resources.iter().map(|(name, thousandths)| (name.clone(), format!("{thousandths}m"))).collect()
}

impl Served for Pod {
    fn served(self) -> Self {
        unless_served(&PODS, &self.name.name, &self, |pod| decoded(served_pod::written(&pod)))
    }
}

impl Served for Node {
    fn served(self) -> Self {
        unless_served(&NODES, &self.name, &self, served_node)
    }
}

fn served_node(node: Node) -> Node {
    let Node {
        name,
        uid,
        version,
        instance,
        created_at,
        deleting,
        labels,
        annotations,
        unschedulable,
        taints,
        conditions,
        boot_id,
        kubelet_version,
        allocatable,
    } = node;
    let conditions = conditions.into_iter().map(|NodeCondition { kind, status, reason, since }| {
            json!({"type": kind, "status": status, "reason": reason, "lastTransitionTime": since})
        });
    decoded(json!({
        "metadata": {
            "name": name, "uid": uid, "resourceVersion": version, "creationTimestamp": created_at,
            "deletionTimestamp": deleting.then_some(created_at), "labels": labels, "annotations": annotations,
        },
        "spec": {
            "providerID": instance.map(|id| format!("aws:///eu-west-1a/{id}")),
            "unschedulable": unschedulable, "taints": taints,
        },
        "status": {
            "conditions": Value::from_iter(conditions), "allocatable": quantities(&allocatable),
            "nodeInfo": {"bootID": boot_id, "kubeletVersion": kubelet_version},
        },
    }))
}

impl Served for Pdb {
    fn served(self) -> Self {
        let Self {
            name: ObjectName { namespace, name },
            version,
            selector,
            min_available,
            max_unavailable,
            always_allows_unready,
            observed,
            expected,
            healthy,
            desired_healthy,
            allowed,
            sync_failure,
            owner,
        } = self;
        let failure = sync_failure.map(|why| {
            [json!({"type": "DisruptionAllowed", "status": "False", "reason": "SyncFailed", "message": why})]
        });
        decoded(json!({
            "metadata": {
                "namespace": namespace, "name": name, "resourceVersion": version, "generation": 1,
                "ownerReferences": owner.map(|owner| [owner]),
            },
            "spec": {
                "selector": selector.as_ref().map(expressions),
                "minAvailable": min_available, "maxUnavailable": max_unavailable,
                "unhealthyPodEvictionPolicy": always_allows_unready.then_some("AlwaysAllow"),
            },
            "status": {
                "observedGeneration": u8::from(observed), "expectedPods": expected, "currentHealthy": healthy,
                "desiredHealthy": desired_healthy, "disruptionsAllowed": allowed, "conditions": failure,
            },
        }))
    }
}

impl Served for Volume {
    fn served(self) -> Self {
        let Self { claim, name, zones, single_writer, node_affinity, on_host } = self;
        let in_zones = json!({"matchExpressions": [
            {"key": "topology.kubernetes.io/zone", "operator": "In", "values": zones},
        ]});
        let terms: Vec<_> = match zones.is_empty() {
            true => node_affinity.iter().map(expressions).collect(),
            false => vec![in_zones],
        };
        let volume: PersistentVolume = decoded(json!({
            "metadata": {"name": name},
            "spec": {
                "accessModes": [if single_writer { "ReadWriteOnce" } else { "ReadWriteMany" }],
                "claimRef": claim, "nodeAffinity": {"required": {"nodeSelectorTerms": terms}},
                "local": on_host.then(|| json!({"path": "/mnt/disk"})),
            },
            "status": {"phase": "Bound"},
        }));
        volume.bound().expect("a bound volume has its claim")
    }
}

impl Served for Deployment {
    fn served(self) -> Self {
        let Self {
            name: ObjectName { namespace, name },
            version,
            replicas,
            recreate,
            rolling_out,
            extra_replica_note,
        } = self;
        let annotations =
            Labels::from_iter(extra_replica_note.map(|note| (Self::EXTRA_REPLICA_ANNOTATION.into(), note)));
        decoded(json!({
            "metadata": {"namespace": namespace, "name": name, "resourceVersion": version, "annotations": annotations},
            "spec": {"replicas": replicas, "strategy": {"type": if recreate { "Recreate" } else { "RollingUpdate" }}},
            "status": {"replicas": replicas + u32::from(rolling_out), "updatedReplicas": replicas},
        }))
    }
}

impl Served for OwnerSpec {
    fn served(self) -> Self {
        let Self { replicas, min_ready, strategy, selector, creation_failure, spare_retries } = self;
        // An owner that has no size is a Job, or as unknown as a Job with no retry.
        let kind = match (replicas, strategy) {
            (None, _) => "Job",
            (_, None) => "StatefulSet",
            _ => "Deployment",
        };
        let strategy = strategy.map(|strategy| match strategy {
            UpdateStrategy::Recreate => json!({"type": "Recreate"}),
            UpdateStrategy::RollingUpdate { max_unavailable, max_surge } => {
                json!({"rollingUpdate": {"maxUnavailable": max_unavailable, "maxSurge": max_surge}})
            }
        });
        let failure =
            creation_failure.map(|why| [json!({"type": "ReplicaFailure", "status": "True", "message": why})]);
        decoded(json!({
            "kind": kind,
            "spec": {
                "replicas": replicas, "minReadySeconds": min_ready.as_secs(), "strategy": strategy,
                "selector": {"matchLabels": selector}, "backoffLimit": spare_retries,
            },
            "status": {"conditions": failure},
        }))
    }
}

impl Served for NodePool {
    fn served(self) -> Self {
        let Self { name, uid, budgets, replicas, headroom, hashes, template } = self;
        let ClaimTemplate { labels, annotations, spec } = template;
        let budgets = budgets.into_iter().map(|PoolBudget { nodes, reasons, schedule, duration }| {
            let duration = duration.map(|duration| format!("{}m", duration.as_mins()));
            json!({"nodes": nodes, "reasons": reasons, "schedule": schedule, "duration": duration})
        });
        decoded(json!({
            "metadata": {"name": name, "uid": uid, "annotations": hashes},
            "spec": {
                "replicas": replicas, "limits": quantities(&headroom),
                "disruption": {"budgets": Value::from_iter(budgets)},
                "template": {"metadata": {"labels": labels, "annotations": annotations}, "spec": spec},
            },
        }))
    }
}

impl Served for NodeClaim {
    fn served(self) -> Self {
        // The decoder words its progress from the conditions.
        let Self {
            name,
            uid,
            pool,
            deleting,
            instance,
            node,
            image,
            initialized,
            drift,
            hashes,
            progress: _,
        } = self;
        let steps =
            [("Launched", instance.is_some()), ("Registered", node.is_some()), ("Initialized", initialized)];
        let conditions = (steps.into_iter())
            .map(|(kind, is_done)| json!({"type": kind, "status": if is_done { "True" } else { "Unknown" }}))
            .chain(drift.map(|reason| json!({"type": "Drifted", "status": "True", "reason": reason})));
        decoded(json!({
            "metadata": {
                "name": name, "uid": uid, "deletionTimestamp": deleting.then_some(offramp_sim::world::START),
                "labels": Labels::from_iter(pool.map(|pool| (KARPENTER_POOL.into(), pool))), "annotations": hashes,
            },
            "status": {
                "providerID": instance.map(|id| format!("aws:///eu-west-1a/{id}")),
                "imageID": image, "nodeName": node, "conditions": Value::from_iter(conditions),
            },
        }))
    }
}

impl Served for NodeClass {
    fn served(self) -> Self {
        let Self { hash, images } = self;
        let annotations =
            Labels::from_iter(hash.map(|it| ("karpenter.k8s.aws/ec2nodeclass-hash".into(), it)));
        decoded(json!({
            "metadata": {"name": "class", "annotations": annotations},
            "status": {"amis": Value::from_iter(images.iter().map(|id| json!({"id": id})))},
        }))
    }
}

impl Served for Lease {
    fn served(self) -> Self {
        let Self { name, version, holder, until, note, surges } = self;
        let notes = [(Self::NOTE_ANNOTATION, note), (Self::SURGES_ANNOTATION, surges)];
        let annotations: Labels =
            notes.into_iter().filter_map(|(key, text)| Some((key.into(), text?))).collect();
        decoded(json!({
            "metadata": {"name": name, "resourceVersion": version.unwrap_or_default(), "annotations": annotations},
            "spec": {"holderIdentity": holder, "renewTime": until, "leaseDurationSeconds": 0},
        }))
    }
}

/// The simulation's policies are read from their specs when they are set.
impl Served for Policy {}

impl Served for Retirement {
    fn served(self) -> Self {
        unless_served(&RETIREMENTS, self.instance.as_str(), &self, |record| {
            let Self { instance, version, created_at, spec, status, unreadable } = record;
            let stored: Option<Self> = decoded(json!({
                "metadata": {
                    "name": instance, "resourceVersion": version.unwrap_or_default(), "creationTimestamp": created_at,
                },
                "spec": spec, "status": status,
            }));
            let stored = stored.expect("it is named by its instance");
            Self { unreadable: unreadable.or(stored.unreadable), ..stored }
        })
    }
}

impl Served for Roll {
    fn served(self) -> Self {
        let Self { name, version, generation, created_at, spec, status, unreadable } = self;
        let stored: Self = decoded(json!({
            "metadata": {
                "name": name, "resourceVersion": version.unwrap_or_default(), "generation": generation,
                "creationTimestamp": created_at,
            },
            "spec": spec, "status": status,
        }));
        Self { unreadable: unreadable.or(stored.unreadable), ..stored }
    }
}

impl Served for Pause {
    fn served(self) -> Self {
        let Self { name, spec, unreadable } = self;
        let stored: Self = decoded(json!({"metadata": {"name": name}, "spec": spec}));
        Self { unreadable: unreadable.or(stored.unreadable), ..stored }
    }
}
