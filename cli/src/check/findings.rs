//! Looks at each pod as a drain would, and groups what it finds by workload.

use std::collections::{BTreeMap, HashMap};

use offramp_core::{
    Timestamp, annotations,
    blocker::{Blocker, Reason},
    diagnosis::Surroundings,
    objects::{Node, ObjectName, Owner, Pdb, Pod, PodIndex},
    policy::{LocalVolumes, PodAction, Policy},
    retire::forecast_hold,
    text::some_of,
};

use super::{
    actions::Actions,
    coverage::Coverage,
    inventory::Inventory,
    next::next,
    report::{Finding, Kind, PlacedPod, Report, Risk},
    risks::{self, Risks},
    room::unmodelled_constraints,
    volumes::Storage,
    weak_workloads::WeakWorkloads,
    workloads::Elsewhere,
};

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

impl DrainCheck<'_> {
    pub fn check(&self, nodes: &[&Node]) -> Report {
        let ruled: Vec<_> =
            nodes.iter().map(|node| (*node, self.inventory.rules(self.policy, node))).collect();
        let by_name: HashMap<_, _> =
            ruled.iter().map(|(node, rules)| (node.name.as_str(), (*node, rules))).collect();
        let index = PodIndex::of(self.pods);
        let (coverage, risks) = (Coverage::of(self.pods, &index, self.pdbs), Risks::of(&self.elsewhere));
        let workloads = WeakWorkloads::among(self.pods);
        let actions = Actions::of(self.elsewhere.deployments, self.elsewhere.volumes);
        let mut sorted = Vec::from_iter(self.pods);
        sorted.sort_by(|a, b| a.name.cmp(&b.name));
        let unchecked = self.inventory.unmatched(self.policy, nodes).into_iter().collect();
        let mut report = Report { nodes: nodes.len(), unchecked, ..Report::default() };
        let mut found = BTreeMap::new();
        let mut add = |finding: Finding, pod: Option<PlacedPod>| {
            let key = (finding.reason, finding.namespace.clone(), finding.workload.clone());
            found.entry(key).or_insert(finding).pods.extend(pod);
        };
        let checked = |pod: &Pod| pod.node.as_deref().and_then(|name| by_name.get(name)).copied();
        for pod in sorted.iter().copied().filter(|pod| !pod.is_finished()) {
            let Some((node, rules)) = checked(pod) else { continue };
            let mut findings = Vec::new();
            if pod.belongs_to_node() {
                findings.extend(Blocker::by_annotation(pod, self.now).map(|it| self.blocked(&it, node)));
            } else {
                report.pods += 1;
                report.has_claims |= !pod.claims.is_empty();
                let (action, _) = actions.for_pod(pod, rules);
                if action != PodAction::Skip {
                    let last_ready = || Some(self.blocked(&workloads.last_ready(pod)?, node));
                    findings.extend(self.obstacle(pod, node, action, &coverage).or_else(last_ready));
                }
                let is_exposed = workloads.is_on_one_node(pod) && coverage.pdbs_of(pod).is_empty();
                findings.extend(is_exposed.then(|| risks::replicas_on_one_node(pod)));
                findings.extend(risks.of_pod(pod, node));
            }
            for finding in findings {
                add(finding, Some(PlacedPod { name: pod.name.name.clone(), node: node.name.clone() }));
            }
        }
        report.workloads = self.elsewhere.forecast_with(&ruled, self.pods, &index, &coverage, &actions);
        report
            .unchecked
            .extend(unmodelled_constraints(self.pods.iter().filter(|pod| checked(pod).is_some())));
        let mut pods_on = HashMap::<_, Vec<&Pod>>::new();
        for pod in sorted.iter().copied().filter(|pod| !pod.is_finished()) {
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
            let holds = some_of(annotations::holds(node).map(|(key, _)| key));
            if !holds.is_empty() {
                add(self.blocked(&Blocker::new(Reason::Held).about(holds), node), None);
            }
            if let Some(annotation) = annotations::do_not_disrupt(node) {
                add(self.blocked(&Blocker::new(Reason::DoNotDisrupt).about(annotation), node), None);
            }
        }
        (report.findings, report.warnings) =
            found.into_values().partition(|finding| matches!(finding.reason, Kind::Blocker(_)));
        report
    }

    fn obstacle(
        &self,
        pod: &Pod,
        node: &Node,
        action: PodAction,
        coverage: &Coverage<'_>,
    ) -> Option<Finding> {
        let pdbs = coverage.pdbs_of(pod);
        let around =
            Surroundings { node: Some(node), pdbs: &pdbs, peers: coverage.peers_of(pod), now: self.now };
        let blocker = around.blocker(pod, None).filter(|blocker| blocker.reason.needs_attention())?;
        let is_lifted = action == PodAction::StartNewFirst && blocker.reason == Reason::PdbNeverAllows;
        let held = |blocker: &Blocker| Finding {
            next: self.next(blocker, node, Some((pod, &pdbs))),
            ..self.blocked(blocker, node)
        };
        if !is_lifted && around.awaits_operator(pod, &blocker).is_none() {
            return Some(held(&blocker));
        }
        let protected = Blocker::by_annotation(pod, self.now).as_ref().map(held);
        protected.or((!is_lifted).then(|| Finding { pdbs: blocker.pdbs, ..risks::awaits_operator(pod) }))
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
            next: self.next(blocker, node, None),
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

    fn next(&self, blocker: &Blocker, node: &Node, pod: Option<(&Pod, &[Pdb])>) -> String {
        let (rules, teardown_until) = (self.inventory.rules(self.policy, node), self.policy.teardown_until);
        let policy = Policy { rules, teardown_until, ..Policy::default() };
        next(blocker.reason, forecast_hold(policy, node, blocker, pod, self.now))
    }
}
