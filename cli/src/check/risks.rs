//! What lets a drain end and may still hurt.

use std::collections::{BTreeMap, HashMap};

use offramp_core::{
    Period, SignedDuration,
    objects::{Node, ObjectName, Owner, Pod},
    seconds,
};

use super::{
    report::{Finding, Kind, Risk},
    workloads::Elsewhere,
};

const SPOT_NOTICE: SignedDuration = seconds(120);

pub struct Risks<'a> {
    /// By claim, the zones that its volume allows.
    zones: HashMap<&'a ObjectName, &'a [String]>,
    /// By zone, the nodes that take pods.
    open_nodes: BTreeMap<&'a str, Vec<&'a str>>,
}

impl<'a> Risks<'a> {
    pub fn of(elsewhere: &Elsewhere<'a>) -> Self {
        let mut open_nodes = BTreeMap::<_, Vec<_>>::new();
        for node in elsewhere.nodes.iter().filter(|node| node.is_ready() && !node.unschedulable) {
            open_nodes.entry(node.zone().unwrap_or_default()).or_default().push(node.name.as_str());
        }
        let zonal = elsewhere.volumes.iter().filter(|volume| !volume.zones.is_empty() && !volume.is_pinned());
        Self { zones: zonal.map(|volume| (&volume.claim, &volume.zones[..])).collect(), open_nodes }
    }

    pub fn of_pod(&self, pod: &Pod, node: &Node) -> Vec<Finding> {
        let mut risks = Vec::new();
        if node.zone().is_some() && self.has_no_other_node(pod, node) {
            let next = "they stay Pending until it has one, which only a voluntary retirement launches first";
            let fix = "keep two nodes in that zone, or give it a group of its own";
            risks.push(warning(
                pod,
                Risk::OnlyNodeOfZone,
                "a volume whose zone has no other node",
                next,
                fix,
            ));
        }
        if pod.owner.is_none() {
            let fix = "run them under a Deployment, StatefulSet or Job";
            risks.push(warning(
                pod,
                Risk::NoController,
                "no controller",
                "nothing starts them again after a drain",
                fix,
            ));
        }
        if pod.grace >= SPOT_NOTICE && may_be_spot(node) {
            let problem = format!("a grace period of {}", Period(pod.grace));
            let fix = "shorten terminationGracePeriodSeconds, or keep them off spot nodes";
            risks.push(warning(
                pod,
                Risk::SlowToStop,
                &problem,
                "a spot notice leaves under 2m to stop",
                fix,
            ));
        }
        if pod.local_data {
            let fix = "use a PersistentVolume for data that must last";
            risks.push(warning(
                pod,
                Risk::LocalData,
                "an emptyDir volume",
                "a drain loses its contents",
                fix,
            ));
        }
        risks
    }

    fn has_no_other_node(&self, pod: &Pod, node: &Node) -> bool {
        let has_another = |zone: &String| {
            self.open_nodes.get(zone.as_str()).into_iter().flatten().any(|name| *name != node.name)
        };
        pod.claim_names()
            .filter_map(|claim| self.zones.get(&claim))
            .any(|zones| !zones.iter().any(has_another))
    }
}

pub fn awaits_operator(pod: &Pod) -> Finding {
    let next =
        "a drain ends only if their operator moves them, as most do after a cordon or a refused eviction";
    let fix = "none, if the operator is running and handles node drains";
    warning(pod, Risk::AwaitsOperator, "a PDB that stays closed", next, fix)
}

pub fn replicas_on_one_node(pod: &Pod) -> Finding {
    let next = "a voluntary drain keeps one Ready, but a spot interruption takes them together";
    let fix = "spread them with topologySpreadConstraints, and add a PDB";
    warning(pod, Risk::ReplicasOnOneNode, "all replicas on one node and no PDB", next, fix)
}

fn warning(pod: &Pod, risk: Risk, problem: &str, next: &str, fix: &str) -> Finding {
    Finding {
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
    }
}

/// Self-managed nodes often have no label that tells.
fn may_be_spot(node: &Node) -> bool {
    ["eks.amazonaws.com/capacityType", "karpenter.sh/capacity-type"]
        .iter()
        .filter_map(|label| node.labels.get(*label))
        .all(|capacity| capacity.eq_ignore_ascii_case("spot"))
}
