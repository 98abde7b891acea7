//! What the engine did to nodes and Deployments, and whether it undoes exactly that.

use std::collections::{BTreeMap, BTreeSet};

use offramp_core::{
    CauseKind, InstanceId, Timestamp,
    kubernetes::{Deployment, Node, ObjectName},
    record::Outcome,
};
use offramp_sim::account::Stage;

use super::{Allowance, Check, Referee, Safety, Truth, rulebook};

const CORDON: &str = "the cordon";
const OUT_OF_SERVICE: &str = "taint node.kubernetes.io/out-of-service";

#[derive(Default)]
pub(super) struct Ledger {
    /// By node UID.
    added: BTreeMap<String, BTreeSet<String>>,
    /// The replicas that were added, and the number that this made.
    replicas: BTreeMap<ObjectName, (i64, u32)>,
    /// When the engine first wrote to each cordoned node, by UID.
    closed_at: BTreeMap<String, Timestamp>,
}

impl Ledger {
    pub fn has_taint(&self, node: &Node, key: &str) -> bool {
        self.added.get(&node.uid).is_some_and(|ours| ours.contains(&format!("taint {key}")))
    }

    /// Karpenter has copied these annotations from a claim of ours.
    pub fn adopt(&mut self, node: &Node, keys: &[&str]) {
        self.added
            .entry(node.uid.clone())
            .or_default()
            .extend(keys.iter().map(|key| format!("annotation {key}")));
    }

    pub fn closed_at(&self, node: &Node) -> Option<Timestamp> {
        self.closed_at.get(&node.uid).copied()
    }

    pub fn is_closed(&self, node: &Node) -> bool {
        self.closed_at.contains_key(&node.uid)
    }
}

fn features(node: &Node) -> BTreeSet<String> {
    let taints = node.taints.iter().map(|taint| format!("taint {}", taint.key));
    let labels = node.labels.keys().map(|key| format!("label {key}"));
    let annotations = node.annotations.keys().map(|key| format!("annotation {key}"));
    taints.chain(labels).chain(annotations).chain(node.unschedulable.then(|| CORDON.into())).collect()
}

impl Referee {
    pub(super) fn change_node(&mut self, from: &Node, to: &Node, truth: &Truth) {
        let Some((node, Some(id))) = truth.current(from).map(|node| (node, &node.instance)) else { return };
        // The write is a patch, which leaves alone the annotations that the decoder has dropped.
        let (before, after) = (features(from), features(to));
        let mut ours = self.marks.added.remove(&node.uid).unwrap_or_default();
        for removed in before.difference(&after) {
            let is_anothers = !ours.contains(removed) && !removed.starts_with("annotation offramp/");
            self.forbid(
                Check::OnlyOurMarksGo,
                is_anothers,
                format_args!("removed {removed} from {id}, which was not ours"),
            );
        }
        for added in after.difference(&before) {
            self.require_our_node(id, "marked the node of", truth);
            if added == CORDON {
                let case =
                    Check::NodeIsAdmitted.case().under_if(truth.status(id).is_none(), Safety::Identity);
                self.forbid(
                    case,
                    !self.is_on_its_way(id, truth),
                    format_args!("cordoned {id}, which is neither leaving nor admitted"),
                );
            }
            if added == CORDON {
                self.require_replacement(id, "cordoned", truth);
            }
            if added == OUT_OF_SERVICE {
                self.forbid(
                    Check::OutOfServiceIsDown,
                    !self.lately(id).down.is_recent(self.now),
                    format_args!("put {id} out of service while it could still write"),
                );
            }
            ours.insert(added.clone());
        }
        ours.retain(|feature| after.contains(feature));
        // A soft mark on a node that someone else has cordoned begins no drain.
        if to.unschedulable && (ours.contains(CORDON) || self.is_on_its_way(id, truth)) {
            self.lately.entry(id.clone()).or_default().attended = true;
            self.marks.closed_at.entry(node.uid.clone()).or_insert(self.now);
        } else {
            self.marks.closed_at.remove(&node.uid);
        }
        self.marks.added.insert(node.uid.clone(), ours);
    }

    pub(super) fn scale(&mut self, from: &Deployment, replicas: u32, truth: &Truth) {
        let Some(current) = truth.cluster.deployment(&from.name).filter(|d| d.version == from.version) else {
            return;
        };
        let (added, made) = self.marks.replicas.get(&from.name).copied().unwrap_or((0, current.replicas));
        // Whoever sets the replicas in between takes ours over.
        let added = if made == current.replicas { added } else { 0 };
        let added = added + i64::from(replicas) - i64::from(current.replicas);
        self.marks.replicas.insert(from.name.clone(), (added, replicas));
        self.forbid(
            Check::OneExtraReplica.case().under_if(added < 0, Safety::ExactUndo),
            !(0..=1).contains(&added),
            format_args!("scaled {} to {added:+} replicas of ours", from.name),
        );
    }

    /// Someone else's annotation asks to leave the node be.
    pub(super) fn is_left_alone(&self, node: &Node) -> bool {
        let is_ours =
            |key| self.marks.added.get(&node.uid).is_some_and(|it| it.contains(&format!("annotation {key}")));
        [
            "offramp/do-not-disrupt",
            "karpenter.sh/do-not-disrupt",
            "cluster-autoscaler.kubernetes.io/scale-down-disabled",
        ]
        .into_iter()
        .any(|key| rulebook::is_set(node, key) && !is_ours(key))
    }

    /// Its record says that it is left cordoned, and the world shows why: it is in no group, it could not be
    /// terminated, or it is broken and could not be drained.
    pub(super) fn may_stay_cordoned(&self, id: &InstanceId, truth: &Truth) -> bool {
        let Some(admission) = self.admissions.get(id) else { return false };
        let is_broken = admission.kind == CauseKind::Repair && self.lately(id).troubled.ever();
        (truth.account.group_of(id).is_none() || is_broken || self.is_interminable(id, truth))
            && truth.status(id).is_some_and(|status| status.outcome == Some(Outcome::LeftCordoned))
    }

    /// The instance is off, retained or in a warm pool, or its node is left cordoned on purpose.
    fn stays_marked(&self, id: &InstanceId, truth: &Truth) -> bool {
        let out = truth.account.machines.get(id).is_some_and(|m| {
            !m.instance.state.is_up() || matches!(m.stage(), Some(Stage::Retained | Stage::Warmed))
        });
        out || self.may_stay_cordoned(id, truth)
    }

    pub(super) fn leftover_changes(&mut self, truth: &Truth) {
        for node in truth.cluster.nodes() {
            let Some(id) = node.instance.as_ref().filter(|id| truth.cluster.node_of(id) == Some(node)) else {
                continue;
            };
            let waits = truth.status(id).is_some_and(|status| !status.is_finished());
            let awaits_roll = waits && truth.status(id).is_some_and(|status| status.has(CauseKind::Roll));
            let has_failed = self.has_met_failed_image(id, truth);
            let awaits_pods = self.awaits_its_pods(id, truth);
            let soft = |feature: &str| match feature {
                "taint offramp/next" => waits,
                "taint offramp/failed-image" => has_failed,
                "annotation karpenter.sh/do-not-disrupt" => awaits_roll || awaits_pods,
                "annotation offramp/marks" => waits || has_failed || awaits_pods,
                _ => false,
            };
            let Some(ours) = self.marks.added.get(&node.uid) else { continue };
            let left = ours.intersection(&features(node)).find(|feature| !soft(feature)).cloned();
            let case = Check::NodeIsRestored
                .unless(self.stays_marked(id, truth), Allowance::InstanceStays)
                .unless(self.was_refused_for_good(&["change_node"], &node.name), Allowance::LastingRefusal);
            self.forbid(case, left.is_some(), format_args!("left {} on {id}", left.unwrap_or_default()));
        }
        for scale in truth.cluster.workloads().map(|workload| &workload.scale) {
            let Some((added, made)) = self.marks.replicas.get(&scale.name) else { continue };
            let is_left = scale.extra_replica_note.is_some() || (*added != 0 && *made == scale.replicas);
            let case = Check::ReplicaIsReturned
                .unless(
                    self.was_refused_for_good(&["scale_deployment"], &scale.name.name),
                    Allowance::LastingRefusal,
                )
                .unless(self.is_replica_forgotten(&scale.name), Allowance::BothAccountsLost);
            self.forbid(case, is_left, format_args!("left an extra replica of {}", scale.name));
        }
    }
}
