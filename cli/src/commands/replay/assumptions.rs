//! What a replay on a snapshot cannot know.

use std::collections::BTreeSet;

use offramp_core::{
    Period, SignedDuration, Timestamp,
    kubernetes::{Node, ObjectName, Pod},
    seconds,
    text::some_of,
};

use crate::{
    check::{Elsewhere, assumed, key_of, unmodelled_constraints},
    input::snapshot::Snapshot,
};

/// Kubernetes' default grace period, which says nothing of how long a pod takes to stop.
const USUAL_GRACE: SignedDuration = seconds(30);

/// The finalizer that Kubernetes puts on each pod of a Job, and removes by itself.
const JOB_TRACKING: &str = "batch.kubernetes.io/job-tracking";

/// Whether the pod is still there after its grace period has ended.
pub fn is_overdue(pod: &Pod, now: Timestamp) -> bool {
    pod.stops_by.is_some_and(|at| at < now)
}

/// Returns a sentence for each thing that may differ when these nodes are really drained.
pub fn of(snapshot: &Snapshot, nodes: &[&Node]) -> Vec<String> {
    let is_there = |pod: &&Pod| nodes.iter().any(|node| pod.node.as_ref() == Some(&node.name));
    let pods: Vec<_> = snapshot.pods.iter().filter(is_there).filter(|pod| pod.must_leave()).collect();
    let slowest = pods.iter().filter(|pod| pod.grace > USUAL_GRACE).max_by_key(|pod| pod.grace);
    let stopping = slowest.map(|pod| {
        format!(
            "pods stop here within seconds of their preStop sleep, but {} may take up to {}",
            pod.name,
            Period(pod.grace)
        )
    });
    let is_held = |pod: &&&Pod| snapshot.pdbs.iter().any(|pdb| pdb.never_allows() && pdb.covers(pod));
    let of_operators = pods.iter().filter(is_held).filter(|pod| pod.deployment().is_none());
    let held: BTreeSet<_> = of_operators.map(|pod| &pod.name).collect();
    let operators = (!held.is_empty()).then(|| {
        format!("no operator or webhook runs here, and one may move {} past its closed PDB", some_of(held))
    });
    let claims = some_of(snapshot.claims_without_volumes(pods.iter().copied()));
    let volumes = (!claims.is_empty()).then(|| {
        format!("the snapshot has no PersistentVolume for {claims}, so none ties a pod to a node or zone")
    });
    let now = snapshot.latest_change();
    let finalizers: BTreeSet<_> = pods
        .iter()
        .filter(|pod| !is_overdue(pod, now))
        .flat_map(|pod| &pod.finalizers)
        .filter(|finalizer| *finalizer != JOB_TRACKING)
        .collect();
    let finalizers = (!finalizers.is_empty())
        .then(|| format!("a controller is taken to remove the finalizer {} at once", some_of(finalizers)));
    let elsewhere = Elsewhere { owners: Some(&snapshot.owners), ..Elsewhere::default() };
    let attachments = elsewhere.attachment_limits(&snapshot.pods, pods.iter().copied());
    let is_dumped = |(namespace, kind, name): &(&str, &str, &str)| {
        snapshot.owners.known.contains_key(&(ObjectName::new(*namespace, *name), (*kind).to_owned()))
    };
    let unread: BTreeSet<_> = pods.iter().map(|pod| key_of(pod)).filter(|key| !is_dumped(key)).collect();
    let owners = assumed(unread).map(|it| format!("{it}, which the snapshot lacks"));
    [stopping, operators, owners, volumes, finalizers, attachments, unmodelled_constraints(pods.into_iter())]
        .into_iter()
        .flatten()
        .collect()
}
