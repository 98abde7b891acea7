//! Risks that do not block a drain but may still do harm.

use std::collections::{BTreeMap, HashMap};

use offramp_core::{
    Period, SignedDuration,
    drain::Verdict,
    kubernetes::{Detached, Node, ObjectName, Owner, Pdb, Pod, Taint},
    policy::Rules,
    record::blocker::Blocker,
    seconds,
};

use super::{
    report::{Finding, Kind, Risk},
    verdicts::{Elsewhere, Verdicts},
};
use crate::input::owners::Owners;

const SPOT_NOTICE: SignedDuration = seconds(120);

pub struct Risks<'a> {
    /// By claim, the zones that its volume allows.
    zones: HashMap<&'a ObjectName, &'a [String]>,
    /// By zone, the nodes that take pods.
    open_nodes: BTreeMap<&'a str, Vec<&'a str>>,
    owners: Option<&'a Owners>,
    cordon: Taint,
}

impl<'a> Risks<'a> {
    pub fn of(elsewhere: &Elsewhere<'a>) -> Self {
        let mut open_nodes = BTreeMap::<_, Vec<_>>::new();
        for node in elsewhere.nodes.iter().filter(|node| node.is_ready() && !node.unschedulable) {
            open_nodes.entry(node.zone().unwrap_or_default()).or_default().push(node.name.as_str());
        }
        let zonal = elsewhere.volumes.iter().filter(|volume| !volume.zones.is_empty() && !volume.is_pinned());
        Self {
            zones: zonal.map(|volume| (&volume.claim, &volume.zones[..])).collect(),
            open_nodes,
            owners: elsewhere.owners,
            cordon: Taint {
                key: Taint::UNSCHEDULABLE.to_owned(),
                effect: "NoSchedule".to_owned(),
                ..Taint::default()
            },
        }
    }

    pub fn of_pod(
        &self,
        pod: &'a Pod,
        node: &Node,
        rules: &Rules,
        verdict: Verdict,
        verdicts: &Verdicts<'a>,
    ) -> Vec<Finding> {
        let mut risks = Vec::new();
        let mut warn = |risk, problem: &str, next, fix| risks.push(warning(pod, risk, problem, next, fix));
        if node.zone().is_some() && self.has_no_other_node(pod, node) {
            let next = "they stay Pending until it has one, which only a voluntary retirement launches first";
            let fix = "keep two nodes in that zone, or give it a group of its own";
            warn(Risk::OnlyNodeOfZone, "a volume whose zone has no other node", next, fix);
        }
        if matches!(verdict, Verdict::NotRunAgain { can_finish: true, .. }) && !pod.is_terminating() {
            let next = "a drain waits for them, until drain.giveUpAfter or a deadline. A deadline ends them for good";
            let fix = "none, if they end in time. If the work can safely start again, give a Job retries or a \
                       podFailurePolicy that ignores DisruptionTarget. If it may be lost, set offramp/action=Evict";
            warn(Risk::MustFinish, "work that would not be run again", next, fix);
        }
        // A template that names a replica's node is a finding.
        let can_return = match verdicts.names_its_node(pod) {
            true => pod.workload().is_none(),
            false => pod.owner.is_some() && pod.placement.tolerates(&self.cordon),
        };
        if can_return {
            let next = "their successors can land on the node again, which fails EKS's update with PodEvictionFailure";
            let fix = "tolerate only the taints that they need, each by its key, and set no nodeName";
            warn(Risk::IgnoresCordon, "a way past the cordon", next, fix);
        }
        if verdicts.owner(pod).is_some_and(|owner| owner.has_an_update_for(pod)) {
            let next = "a drain makes them again from their owner's newest revision";
            warn(
                Risk::PendingRevision,
                "an update that has not reached them",
                next,
                "finish or undo that update first",
            );
        }
        if !pod.awaits_target_health && self.owners.is_some_and(|owners| owners.is_ip_target(pod)) {
            let next = "a successor counts as serving before its load balancer sends to it";
            let fix = "label the namespace elbv2.k8s.aws/pod-readiness-gate-inject=enabled, and restart them";
            warn(Risk::NoReadinessGate, "IP targets and no readiness gate", next, fix);
        }
        if verdict == Verdict::StartNewFirst && verdicts.size(pod) > 1 && counts_against_its_successor(pod) {
            let next = "a successor that starts first may land in another domain, and leave them uneven";
            let fix = "add matchLabelKeys: [pod-template-hash] to the constraint";
            warn(Risk::SkewedBySuccessor, "a spread constraint that counts the old pod", next, fix);
        }
        let hook_deadline = rules.drain.hook_deadline;
        if pod.grace >= hook_deadline.0 {
            let problem = format!("a grace period of {}, against {hook_deadline}", Period(pod.grace));
            let next = "a scale-in waits only for drain.hookDeadline, and then the machine goes";
            let fix = "raise drain.hookDeadline in the policy, or shorten terminationGracePeriodSeconds";
            warn(Risk::OutlastsHook, &problem, next, fix);
        }
        if pod.grace >= SPOT_NOTICE && may_be_spot(node) {
            let problem = format!("a grace period of {}", Period(pod.grace));
            let fix = "shorten terminationGracePeriodSeconds, or keep them off spot nodes";
            warn(Risk::SlowToStop, &problem, "a spot notice leaves under 2m to stop", fix);
        }
        if pod.local_data {
            let fix = "use a PersistentVolume for data that must last";
            warn(Risk::LocalData, "an emptyDir volume", "a drain loses its contents", fix);
        }
        risks
    }

    fn has_no_other_node(&self, pod: &Pod, node: &Node) -> bool {
        let has_another = |zone: &String| {
            self.open_nodes.get(zone.as_str()).into_iter().flatten().any(|name| *name != node.name)
        };
        pod.lasting_claims()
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

pub fn pinned(pod: &Pod, blocker: &Blocker) -> Finding {
    let next = "Offramp starts a new pod first, but kubectl drain and an autoscaler's drain hang";
    let fix = match blocker.is_closed_on_purpose() {
        true => "leave the PDB as it is, and ask the resource that owns it for one more replica",
        false => "run one more replica, or give the PDB maxUnavailable: 1",
    };
    warning(pod, Risk::PinnedByPdb, "a PDB that needs every one", next, fix)
}

pub fn selects_nothing(pdb: &Pdb) -> Finding {
    Finding {
        reason: Kind::Risk(Risk::PdbSelectsNothing),
        namespace: Some(pdb.name.namespace.clone()),
        workload: Owner { kind: "PodDisruptionBudget".to_owned(), name: pdb.name.name.clone() },
        problem: "a selector that matches no pod".to_owned(),
        next: "they protect nothing".to_owned(),
        fix: Some("correct the selector or the namespace, unless the workload is scaled to zero".to_owned()),
        pdbs: vec![pdb.into()],
        pods: Vec::new(),
        node: None,
    }
}

/// Whether a spread constraint would still select the pod once it has lost its hash label.
fn counts_against_its_successor(pod: &Pod) -> bool {
    pod.placement.neighbours.iter().flat_map(|it| &it.spread).any(|(term, _)| {
        term.selector.matches(&pod.labels) && term.selector.0.iter().all(|it| it.key != Detached::HASH_LABEL)
    })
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

/// Whether no label rules out that the node is spot. Self-managed nodes often have no such label.
fn may_be_spot(node: &Node) -> bool {
    ["eks.amazonaws.com/capacityType", "karpenter.sh/capacity-type"]
        .iter()
        .filter_map(|label| node.labels.get(*label))
        .all(|capacity| capacity.eq_ignore_ascii_case("spot"))
}
