//! Looks at each pod as a drain would, and groups what it finds by workload.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use offramp_core::{
    Timestamp,
    drain::Verdict,
    kubernetes::{NODE_GROUP_LABEL, Node, ObjectName, Owner, Pdb, Pod, PodIndex, annotations},
    policy::{LocalVolumes, Policy},
    record::blocker::{Blocker, Reason, diagnosis::Surroundings},
    retire::forecast_hold,
    text::some_of,
};

use super::{
    coverage::Coverage,
    inventory::GroupInventory,
    next::next,
    report::{Finding, Kind, PlacedPod, Report, Risk},
    risks::{self, Risks},
    room::unmodelled_constraints,
    verdicts::{Elsewhere, Verdicts, key_of},
    volumes::Storage,
};

pub struct DrainCheck<'a> {
    /// The pods on the nodes to check, and all others of their namespaces.
    pub pods: &'a [Pod],
    pub pdbs: &'a [Pdb],
    pub storage: Storage<'a>,
    pub elsewhere: Elsewhere<'a>,
    pub policy: &'a Policy,
    pub inventory: &'a GroupInventory,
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
        let verdicts = Verdicts::of(self.pods, &self.elsewhere, &coverage);
        let forecast = self.elsewhere.forecast_with(&ruled, self.pods, &index, &verdicts);
        let mut sorted = Vec::from_iter(self.pods);
        sorted.sort_by(|a, b| a.name.cmp(&b.name));
        let mut report = Report { nodes: nodes.len(), ..Report::default() };
        if let Some(gap) = self.inventory.unmatched(self.policy, nodes) {
            report.lacks(gap);
        }
        let mut found = BTreeMap::new();
        let mut add = |finding: Finding, pod: Option<PlacedPod>| {
            let key = (finding.reason, finding.namespace.clone(), finding.workload.clone());
            found.entry(key).or_insert(finding).pods.extend(pod);
        };
        let mut pinned_and_unread = BTreeSet::new();
        let checked = |pod: &Pod| pod.node.as_deref().and_then(|name| by_name.get(name)).copied();
        for pod in sorted.iter().copied().filter(|pod| !pod.is_finished()) {
            let Some((node, rules)) = checked(pod) else { continue };
            let mut findings = Vec::new();
            if pod.belongs_to_node() {
                findings.extend(Blocker::by_annotation(pod, self.now).map(|it| self.blocked(&it, node)));
            } else {
                report.pods += 1;
                report.has_claims |= !pod.claims.is_empty();
                let verdict = verdicts.on(pod, rules);
                if verdict != Verdict::Skip {
                    let lasting = match verdict {
                        Verdict::NotRunAgain { why, can_finish: false } if !pod.is_terminating() => {
                            Some(Blocker::on(pod, Reason::NotRunAgain).about(why))
                        }
                        _ if pod.workload().is_some() && verdicts.names_its_node(pod) => {
                            Some(Blocker::on(pod, Reason::PodsKeepReturning))
                        }
                        _ if forecast.stranded.contains(&pod.name) => {
                            Some(Blocker::on(pod, Reason::NoRoom).about(Blocker::SELECTS_ITS_NODE))
                        }
                        _ => None,
                    };
                    findings.extend(lasting.map(|blocker| self.blocked(&blocker, node)));
                    let not_spared = || Some(self.blocked(&verdicts.cannot_be_spared(pod, verdict)?, node));
                    findings.extend(self.obstacle(pod, node, verdict, &coverage).or_else(not_spared));
                }
                findings.extend(risks.of_pod(pod, node, rules, verdict, &verdicts));
            }
            let is_lifted = |finding: &Finding| finding.reason == Kind::Risk(Risk::PinnedByPdb);
            if findings.iter().any(is_lifted) && verdicts.owner(pod).is_none() {
                pinned_and_unread.insert(key_of(pod));
            }
            for finding in findings {
                add(finding, Some(PlacedPod { name: pod.name.name.clone(), node: node.name.clone() }));
            }
        }
        report.workloads = forecast.workloads;
        let checked_pods = || self.pods.iter().filter(|pod| checked(pod).is_some());
        report.unchecked.extend(unmodelled_constraints(checked_pods()));
        report.unchecked.extend(self.elsewhere.attachment_limits(self.pods, checked_pods()));
        if !pinned_and_unread.is_empty() {
            let names = pinned_and_unread.iter().map(|(namespace, _, name)| format!("{namespace}/{name}"));
            report.lacks(format!(
                "whether a PDB holds {} for good depends on the Deployment's strategy; include deployments",
                some_of(names)
            ));
        }
        let is_whole_cluster = nodes.len() >= self.elsewhere.nodes.len();
        let namespaces: BTreeSet<_> =
            checked_pods().filter(|pod| pod.must_leave()).map(|pod| &pod.name.namespace).collect();
        for pdb in coverage.selecting_nothing() {
            if is_whole_cluster || namespaces.contains(&pdb.name.namespace) {
                add(risks::selects_nothing(pdb), None);
            }
        }
        report.pdbs_with_unseen_pods.clone_from(&coverage.with_unseen_pods);
        report.assumed = verdicts.assumptions(checked_pods());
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
            for (pod, directory) in pods.iter().flat_map(|pod| pod.data_on_node().map(move |it| (pod, it))) {
                let (_, kind, name) = key_of(pod);
                let workload = Owner { kind: kind.to_owned(), name: name.to_owned() };
                let placed = PlacedPod { name: pod.name.name.clone(), node: node.name.clone() };
                add(Finding { workload, ..self.local_volume(&directory, node) }, Some(placed));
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

    fn obstacle(&self, pod: &Pod, node: &Node, verdict: Verdict, coverage: &Coverage<'_>) -> Option<Finding> {
        let pdbs = coverage.pdbs_of(pod);
        let around =
            Surroundings { node: Some(node), pdbs: &pdbs, peers: coverage.peers_of(pod), now: self.now };
        let blocker = around.blocker(pod, None).filter(|blocker| blocker.reason.needs_attention())?;
        let is_lifted = verdict == Verdict::StartNewFirst && blocker.reason == Reason::PdbNeverAllows;
        let held = |blocker: &Blocker| Finding {
            next: self.next(blocker, node, Some((pod, &pdbs))),
            ..self.blocked(blocker, node)
        };
        let lesser = match is_lifted {
            // People check such a group before they have EKS update it.
            true if node.labels.contains_key(NODE_GROUP_LABEL) => {
                let next =
                    "EKS's update of this node group fails, unless a Roll starts it. Offramp starts a new pod first"
                        .into();
                Finding { next, ..held(&blocker) }
            }
            true => risks::pinned(pod, &blocker),
            false if around.awaits_operator(pod, &blocker).is_some() => risks::awaits_operator(pod),
            false => return Some(held(&blocker)),
        };
        Blocker::by_annotation(pod, self.now)
            .as_ref()
            .map(held)
            .or(Some(Finding { pdbs: blocker.pdbs, ..lesser }))
    }

    fn blocked(&self, blocker: &Blocker, node: &Node) -> Finding {
        let itself = |kind: &str, name: &str| Owner { kind: kind.to_owned(), name: name.to_owned() };
        let subject =
            blocker.pod.as_ref().map_or_else(|| itself("Node", &node.name), |pod| itself("Pod", &pod.name));
        Finding {
            reason: Kind::Blocker(blocker.reason),
            namespace: blocker.pod.as_ref().map(|pod| pod.namespace.clone()),
            workload: blocker.owner.clone().unwrap_or(subject),
            problem: match blocker.reason {
                Reason::PodsKeepReturning => {
                    format!("its pod template has nodeName: {}, which no cordon stops", node.name)
                }
                // The workload heads the finding, so the sentence need not name it again.
                _ => Blocker { owner: None, ..blocker.clone() }.problem(),
            },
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
