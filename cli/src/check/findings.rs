//! Looks at each pod as a drain would, and groups what it finds by workload.

use std::collections::BTreeMap;

use offramp_core::{
    Period, SignedDuration, Timestamp,
    blocker::{Blocker, Reason},
    diagnosis::Surroundings,
    marks,
    objects::{Node, ObjectName, Owner, Pdb, Pod, WorkloadRef},
    policy::{LocalVolumes, PodAction, Policy},
    replicas::Replicas,
    seconds,
    text::some_of,
};
use serde::Serialize;

use super::{
    inventory::Inventory,
    volumes::Storage,
    workloads::{Elsewhere, WorkloadForecast},
};

const SPOT_NOTICE: SignedDuration = seconds(120);

pub struct DrainCheck<'a> {
    /// Those on the nodes to check, and all others of their namespaces.
    pub pods: &'a [Pod],
    pub pdbs: &'a [Pdb],
    pub storage: Storage<'a>,
    pub elsewhere: Elsewhere<'a>,
    pub policy: &'a Policy,
    pub inventory: &'a Inventory,
    pub now: Timestamp,
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub nodes: usize,
    /// The pods that a drain would move.
    pub pods: usize,
    /// The group may have further nodes, which were not checked.
    pub partial: bool,
    /// What could not be checked, each with its remedy.
    pub unchecked: Vec<String>,
    /// What would block a drain, worst first.
    pub findings: Vec<Finding>,
    pub warnings: Vec<Finding>,
    pub workloads: Vec<WorkloadForecast>,
    /// One of the pods has a claim, whose volume may be tied to a zone.
    #[serde(skip)]
    pub has_claims: bool,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub reason: Kind,
    /// Absent if the node itself is at issue.
    pub namespace: Option<String>,
    pub workload: Owner,
    pub problem: String,
    pub next: String,
    pub fix: Option<String>,
    pub pdbs: Vec<offramp_core::blocker::PdbFacts>,
    pub pods: Vec<PlacedPod>,
    /// The node that has a claim's volume.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct PlacedPod {
    pub name: String,
    pub node: String,
}

/// Ordered from the worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Risk {
    LocalVolumeDiscarded,
    NoController,
    SlowToStop,
    LocalData,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(untagged)]
pub enum Kind {
    Blocker(Reason),
    Risk(Risk),
}

impl DrainCheck<'_> {
    pub fn check(&self, nodes: &[&Node]) -> Report {
        let ruled: Vec<_> =
            nodes.iter().map(|node| (*node, self.inventory.rules(self.policy, node))).collect();
        let by_name: BTreeMap<_, _> =
            ruled.iter().map(|(node, rules)| (node.name.as_str(), (*node, rules))).collect();
        let mut counted_pdbs = Vec::new();
        let mut sorted: Vec<Pod> = self.pods.to_vec();
        sorted.sort_by(|a, b| a.name.cmp(&b.name));
        let unchecked = self.inventory.unmatched(self.policy, nodes).into_iter().collect();
        let mut report = Report { nodes: nodes.len(), unchecked, ..Report::default() };
        let mut found = BTreeMap::new();
        let mut add = |finding: Finding, pod: Option<PlacedPod>| {
            let key = (finding.reason, finding.namespace.clone(), finding.workload.clone());
            found.entry(key).or_insert(finding).pods.extend(pod);
        };
        for peers in sorted.chunk_by(|a, b| a.name.namespace == b.name.namespace) {
            let in_namespace = |pdb: &&Pdb| pdb.name.namespace == peers[0].name.namespace;
            let pdbs: Vec<Pdb> =
                self.pdbs.iter().filter(in_namespace).map(|pdb| with_status(pdb, peers)).collect();
            let failing = failing_workloads(peers);
            for pod in peers.iter().filter(|pod| pod.must_leave()) {
                let Some(&(node, rules)) = pod.node.as_deref().and_then(|name| by_name.get(name)) else {
                    continue;
                };
                report.pods += 1;
                report.has_claims |= !pod.claims.is_empty();
                let blocker =
                    Surroundings { node: Some(node), pdbs: &pdbs, peers, now: self.now }.blocker(pod, None);
                let action = self.elsewhere.action_for(pod, rules);
                let is_lifted = |blocker: &Blocker| match action {
                    PodAction::Skip => true,
                    PodAction::StartNewFirst => blocker.reason == Reason::PdbNeverAllows,
                    PodAction::Evict | PodAction::WaitForCompletion => false,
                };
                let blocker =
                    blocker.filter(|blocker| blocker.reason.needs_attention() && !is_lifted(blocker));
                let blocker =
                    blocker.or_else(|| last_ready(pod, &failing).filter(|_| action != PodAction::Skip));
                for finding in blocker.map(|b| self.blocked(&b, node)).into_iter().chain(risks(pod, node)) {
                    add(finding, Some(PlacedPod { name: pod.name.name.clone(), node: node.name.clone() }));
                }
            }
            counted_pdbs.extend(pdbs);
        }
        report.workloads = self.elsewhere.forecast(&ruled, self.pods, &counted_pdbs);
        let mut pods_on = BTreeMap::<_, Vec<&Pod>>::new();
        for pod in sorted.iter().filter(|pod| !pod.is_finished()) {
            pods_on.entry(pod.node.as_deref()).or_default().push(pod);
        }
        // Of an instance's Nodes, the live one is named for its volumes.
        let mut nodes = nodes.to_vec();
        nodes.sort_by(|a, b| b.liveness().cmp(&a.liveness()));
        for node in nodes {
            let pods = pods_on.remove(&Some(node.name.as_str())).unwrap_or_default();
            for claim in self.storage.claims_only_on(node, &pods) {
                add(self.local_volume(&claim, node), None);
                for pod in pods.iter().filter(|pod| pod.claim_names().any(|name| name == claim)) {
                    let placed = PlacedPod { name: pod.name.name.clone(), node: node.name.clone() };
                    add(self.local_volume(&claim, node), Some(placed));
                }
            }
            let holds = some_of(marks::holds(node).map(|(key, _)| key));
            if !holds.is_empty() {
                add(self.blocked(&Blocker::new(Reason::Held).about(holds), node), None);
            }
            if let Some(annotation) = marks::do_not_disrupt(node) {
                add(self.blocked(&Blocker::new(Reason::DoNotDisrupt).about(annotation), node), None);
            }
        }
        (report.findings, report.warnings) =
            found.into_values().partition(|finding| matches!(finding.reason, Kind::Blocker(_)));
        report
    }

    fn blocked(&self, blocker: &Blocker, node: &Node) -> Finding {
        let itself = |kind: &str, name: &str| Owner { kind: kind.to_owned(), name: name.to_owned() };
        let subject =
            blocker.pod.as_ref().map_or_else(|| itself("Node", &node.name), |pod| itself("Pod", &pod.name));
        Finding {
            reason: Kind::Blocker(blocker.reason),
            namespace: blocker.pod.as_ref().map(|pod| pod.namespace.clone()),
            workload: blocker.owner.clone().unwrap_or(subject),
            // The workload heads the finding, so the sentence need not name it again.
            problem: Blocker { owner: None, ..blocker.clone() }.problem(),
            next: self.next(blocker, node),
            fix: blocker.fix(),
            pdbs: blocker.pdbs.clone(),
            pods: Vec::new(),
            node: None,
        }
    }

    fn local_volume(&self, claim: &ObjectName, node: &Node) -> Finding {
        let blocker = Blocker::new(Reason::LocalVolume).about(claim.to_string());
        let held = Finding {
            namespace: Some(claim.namespace.clone()),
            workload: Owner { kind: "PersistentVolumeClaim".to_owned(), name: claim.name.clone() },
            node: Some(node.name.clone()),
            ..self.blocked(&blocker, node)
        };
        match self.inventory.rules(self.policy, node).drain.local_volumes {
            LocalVolumes::Hold => held,
            LocalVolumes::Discard => Finding {
                reason: Kind::Risk(Risk::LocalVolumeDiscarded),
                problem: "a volume that exists only on one node".to_owned(),
                next: "drain.localVolumes is Discard, so a retirement loses the data".to_owned(),
                fix: Some("set drain.localVolumes to Hold where the data must last".to_owned()),
                ..held
            },
        }
    }

    /// What the policy makes of this blocker in a drain.
    fn next(&self, blocker: &Blocker, node: &Node) -> String {
        let rules = self.inventory.rules(self.policy, node);
        let (remedies, give_up) = (&rules.remedies, rules.drain.give_up_after);
        let of_deployment = blocker.is_of_deployment();
        let at_deadline = if remedies.last_call {
            "deletes the pod gracefully just before its deadline"
        } else {
            "loses the pod with the machine"
        };
        let waits = format!("Offramp gives up after {give_up} or, if the instance must go, {at_deadline}");
        match (blocker.reason, remedies.delete_unready_after) {
            (Reason::KubeletDead, _) => {
                format!("Offramp waits {} for the node, then goes on", rules.drain.dead_node_timeout)
            }
            (Reason::Finalizer, _) => {
                format!("a drain waits for it, and a replacement gives up after {give_up}")
            }
            (Reason::Held | Reason::LastReadyPod, _) => {
                format!(
                    "a voluntary retirement waits, and gives up after {give_up}; a deadline ends the wait"
                )
            }
            (Reason::DoNotDisrupt, _) => {
                "replacements and scale-ins wait; a spot interruption does not".to_owned()
            }
            (Reason::LocalVolume, _) => "Offramp starts no voluntary retirement; a scale-in or a spot \
                                         interruption loses the data"
                .to_owned(),
            _ if self.policy.in_teardown(self.now) => {
                "teardown is on, so a drain deletes the pod gracefully".to_owned()
            }
            (Reason::PdbNeverAllows, _) if remedies.extra_replica && of_deployment => {
                format!("Offramp tries an extra replica, where that is safe. Failing that, {waits}")
            }
            (Reason::PdbHeldByUnreadyPods, Some(after)) => {
                format!("Offramp deletes the node's unready pods after {after}. Failing that, {waits}")
            }
            _ => format!("a drain hangs. {waits}"),
        }
    }
}

/// The workloads that have one Ready pod left, each with what is wrong with the others.
fn failing_workloads(peers: &[Pod]) -> BTreeMap<WorkloadRef, String> {
    let mut owned = BTreeMap::<_, Vec<&Pod>>::new();
    for pod in peers {
        pod.workload().into_iter().for_each(|workload| owned.entry(workload).or_default().push(pod));
    }
    let failure = |(workload, pods): (WorkloadRef, Vec<&Pod>)| {
        let replicas = Replicas::of(&workload, pods);
        Some((workload, replicas.failure().filter(|_| replicas.serving().count() == 1)?))
    };
    owned.into_iter().filter_map(failure).collect()
}

fn last_ready(pod: &Pod, failing: &BTreeMap<WorkloadRef, String>) -> Option<Blocker> {
    let why = failing.get(&pod.workload().filter(|_| pod.is_serving())?)?;
    Some(Blocker::on(pod, Reason::LastReadyPod).about(why))
}

/// A PDB that its controller has not counted yet is counted here, so that it cannot pass unseen.
fn with_status(pdb: &Pdb, peers: &[Pod]) -> Pdb {
    if pdb.observed {
        return pdb.clone();
    }
    let covered =
        || peers.iter().filter(|pod| pdb.covers(pod) && !pod.is_finished() && !pod.is_terminating());
    let (expected, healthy) = (covered().count(), covered().filter(|pod| pod.ready).count());
    let desired = match (pdb.min_available, pdb.max_unavailable) {
        (Some(least), _) => least.rounded_up(expected),
        (None, Some(most)) => expected.saturating_sub(most.rounded_up(expected)),
        (None, None) => 0,
    };
    let [expected, healthy, desired_healthy] = [expected, healthy, desired].map(|count| count as u32);
    let allowed = healthy.saturating_sub(desired_healthy);
    Pdb { observed: true, expected, healthy, desired_healthy, allowed, ..pdb.clone() }
}

fn risks(pod: &Pod, node: &Node) -> Vec<Finding> {
    let warning = |risk, problem: &str, next: &str, fix: &str| Finding {
        reason: Kind::Risk(risk),
        namespace: Some(pod.name.namespace.clone()),
        workload: pod
            .owner
            .clone()
            .unwrap_or_else(|| Owner { kind: "Pod".to_owned(), name: pod.name.name.clone() }),
        problem: problem.to_owned(),
        next: next.to_owned(),
        fix: Some(fix.to_owned()),
        pdbs: Vec::new(),
        pods: Vec::new(),
        node: None,
    };
    let mut risks = Vec::new();
    if pod.owner.is_none() {
        let fix = "run them under a Deployment, StatefulSet or Job";
        risks.push(warning(
            Risk::NoController,
            "no controller",
            "nothing starts them again after a drain",
            fix,
        ));
    }
    if pod.grace >= SPOT_NOTICE && may_be_spot(node) {
        let problem = format!("a grace period of {}", Period(pod.grace));
        let fix = "shorten terminationGracePeriodSeconds, or keep them off spot nodes";
        risks.push(warning(Risk::SlowToStop, &problem, "a spot notice leaves under 2m to stop", fix));
    }
    if pod.local_data {
        let fix = "use a PersistentVolume for data that must last";
        risks.push(warning(Risk::LocalData, "an emptyDir volume", "a drain loses its contents", fix));
    }
    risks
}

/// Self-managed nodes often have no label that tells.
fn may_be_spot(node: &Node) -> bool {
    ["eks.amazonaws.com/capacityType", "karpenter.sh/capacity-type"]
        .iter()
        .filter_map(|label| node.labels.get(*label))
        .all(|capacity| capacity.eq_ignore_ascii_case("spot"))
}
