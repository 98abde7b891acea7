//! Why a pod does not leave, or would not.

use jiff::{SignedDuration, Timestamp};

use crate::{
    Amount,
    kubernetes::{Node, Pdb, Pod, PodPhase, Refusal},
    minutes,
    record::blocker::{Blocker, PdbFacts, Reason},
    seconds,
};

/// How long a pod may be unready before it counts as stuck.
const SLOW_START: SignedDuration = minutes(5);
/// How long a kubelet may take beyond the grace period.
const STOP_SLACK: SignedDuration = seconds(30);

pub struct Surroundings<'a> {
    pub node: Option<&'a Node>,
    pub pdbs: &'a [Pdb],
    /// The other pods of the namespaces concerned. Without them, an unhealthy PDB counts as making progress.
    pub peers: &'a [Pod],
    pub now: Timestamp,
}

impl Surroundings<'_> {
    /// Returns what holds this pod, or would hold it in a voluntary drain. `None` if it can go.
    pub fn blocker(&self, pod: &Pod, refusal: Option<&Refusal>) -> Option<Blocker> {
        let obstacle = self.obstacle(pod, refusal);
        if pod.is_terminating() || obstacle.as_ref().is_some_and(|blocker| blocker.reason.needs_attention()) {
            return obstacle;
        }
        let protected = Blocker::by_annotation(pod, self.now);
        protected.or(self.kubelet_is_silent().then(|| Blocker::on(pod, Reason::KubeletDead))).or(obstacle)
    }

    /// Returns what in Kubernetes holds this pod: a PDB, a refused eviction or a termination under way.
    pub fn obstacle(&self, pod: &Pod, refusal: Option<&Refusal>) -> Option<Blocker> {
        if let Some(stops_by) = pod.stops_by {
            return Some(self.while_stopping(pod, stops_by));
        }
        let on = |reason| Blocker::on(pod, reason);
        match refusal {
            None => self.by_pdbs(pod),
            Some(Refusal::Pdb) => {
                self.by_pdbs(pod).or_else(|| Some(self.naming_pdbs(pod, Reason::PdbProgressing)))
            }
            Some(Refusal::SeveralPdbs) => Some(self.naming_pdbs(pod, Reason::PdbsOverlap)),
            Some(Refusal::Throttled { .. }) => Some(on(Reason::Throttled)),
            Some(Refusal::NamespaceTerminating) => Some(on(Reason::NamespaceTerminating)),
            Some(Refusal::Forbidden(message)) => Some(on(Reason::EvictionForbidden).about(message)),
            Some(Refusal::Webhook(message)) => Some(on(Reason::WebhookRefuses).about(message)),
            Some(Refusal::Unanswered) => Some(on(Reason::EvictionUnanswered)),
            Some(Refusal::Failed(message)) => Some(on(Reason::EvictionFailed).about(message)),
        }
    }

    /// Returns an `OperatorMoving` blocker if an operator is likely to move this pod itself, although its PDB or a
    /// webhook refuses the eviction. Some react to the cordon, and others to the refused request.
    pub fn awaits_operator(&self, pod: &Pod, obstacle: &Blocker) -> Option<Blocker> {
        let waiting = |why: &str| Blocker { reason: Reason::OperatorMoving, ..obstacle.clone().about(why) };
        if obstacle.reason == Reason::WebhookRefuses {
            let message = obstacle.detail.as_deref().filter(|it| !it.contains("failed calling webhook"))?;
            return pod.is_operators().then(|| waiting(message));
        }
        let pdb = self.pdbs.iter().find(|pdb| pdb.covers(pod)).filter(|pdb| pdb.sync_failure.is_none())?;
        let can_take_over = |peer: &Pod| {
            peer.name.namespace == pod.name.namespace
                && peer.owner == pod.owner
                && peer.node != pod.node
                && peer.is_up()
                && !pdb.covers(peer)
        };
        let is_virtual_machine =
            pod.owner.as_ref().is_some_and(|owner| owner.kind == "VirtualMachineInstance");
        if obstacle.reason != Reason::PdbNeverAllows {
            None
        } else if pod.owner_api_version.starts_with("longhorn.io/") {
            Some(waiting("Longhorn removes its PDB once the node is cordoned and its data is safe"))
        } else if pdb.pins_a_role(pod) && self.peers.iter().any(can_take_over) {
            Some(waiting(
                "its PDB protects one role, such as the primary, which another replica can take over",
            ))
        } else {
            let is_rolled_by_request = pdb.expected > 1 || is_virtual_machine;
            (pdb.owner.is_some() && pod.is_operators() && is_rolled_by_request)
                .then(|| waiting("the operator keeps its PDB closed, and may answer an eviction itself"))
        }
    }

    fn kubelet_is_silent(&self) -> bool {
        self.node.is_some_and(|node| node.silent_since().is_some())
    }

    fn while_stopping(&self, pod: &Pod, stops_by: Timestamp) -> Blocker {
        let is_overdue = self.now > stops_by + STOP_SLACK;
        match pod.finalizers.first() {
            Some(finalizer) if is_overdue && !self.kubelet_is_silent() => {
                Blocker::on(pod, Reason::Finalizer).about(finalizer)
            }
            _ if is_overdue || self.kubelet_is_silent() => Blocker::on(pod, Reason::KubeletDead),
            _ => Blocker::on(pod, Reason::PodStopping),
        }
    }

    fn naming_pdbs(&self, pod: &Pod, reason: Reason) -> Blocker {
        let pdbs = self.pdbs.iter().filter(|pdb| pdb.covers(pod)).map(PdbFacts::from).collect();
        Blocker { pdbs, ..Blocker::on(pod, reason) }
    }

    /// Returns the blocker that the pod's PDBs cause, by the API server's rules for an eviction.
    fn by_pdbs(&self, pod: &Pod) -> Option<Blocker> {
        if pod.phase == PodPhase::Pending || pod.is_finished() {
            return None;
        }
        let held = |reason| self.naming_pdbs(pod, reason);
        let mut covering = self.pdbs.iter().filter(|pdb| pdb.covers(pod));
        let pdb = covering.next()?;
        if covering.next().is_some() {
            return Some(held(Reason::PdbsOverlap));
        }
        let lets_unready_go =
            pdb.always_allows_unready || (pdb.healthy >= pdb.desired_healthy && pdb.desired_healthy > 0);
        if (!pod.ready && lets_unready_go) || (pdb.observed && pdb.allowed > 0) {
            return None;
        }
        let held_by_unready = |stuck: &Pod| {
            let state =
                stuck.waiting_reason.as_deref().map_or("not Ready".into(), |reason| format!("in {reason}"));
            held(Reason::PdbHeldByUnreadyPods).about(format!("{} is {state}", stuck.name.name))
        };
        let peers = || {
            self.peers.iter().filter(|peer| pdb.covers(peer) && !peer.is_terminating() && !peer.is_finished())
        };
        // An integer `minAvailable` expects finished pods too, which will never be healthy again.
        let counts_pods = matches!(pdb.min_available, Some(Amount::Count(_)));
        let finished =
            || self.peers.iter().filter(|peer| counts_pods && peer.is_finished() && pdb.covers(peer)).count();
        let never = |why: Option<&str>| held(Reason::PdbNeverAllows).with_why_it_is_closed(pod, pdb, why);
        Some(if !pdb.observed {
            held(Reason::PdbProgressing)
        } else if let Some(why) = &pdb.sync_failure {
            never(Some(why))
        } else if self.is_stuck(pod) {
            held_by_unready(pod)
        } else if pdb.expected == 0 {
            never(Some("it counts no pods, as their controller has no scale subresource"))
        } else if pdb.desired_healthy as usize + finished() >= pdb.expected as usize {
            never(None)
        } else if let Some(why) = peers().find_map(|peer| peer.unschedulable.as_ref()) {
            held(Reason::ReplacementUnschedulable).about(why)
        } else {
            peers()
                .find(|peer| self.is_stuck(peer))
                .map_or_else(|| held(Reason::PdbProgressing), held_by_unready)
        })
    }

    fn is_stuck(&self, pod: &Pod) -> bool {
        let unready_since = pod.ready_changed_at.unwrap_or(pod.created_at);
        !pod.ready && (pod.failure_reason().is_some() || self.now > unready_since + SLOW_START)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::kubernetes::{ObjectName, Owner, Selector};

    pub(crate) const NOW: Timestamp = Timestamp::UNIX_EPOCH;

    pub(crate) fn pod(name: &str) -> Pod {
        Pod {
            name: ObjectName::new("shop", name),
            uid: name.into(),
            owner: Some(Owner { kind: "Deployment".into(), name: "web".into() }),
            phase: PodPhase::Running,
            ready: true,
            grace: seconds(30),
            ..Pod::default()
        }
    }

    pub(crate) fn pdb(expected: u32, healthy: u32, desired_healthy: u32) -> Pdb {
        Pdb {
            name: ObjectName::new("shop", "web"),
            selector: Some(Selector::default()),
            min_available: Some(Amount::Count(desired_healthy)),
            observed: true,
            expected,
            healthy,
            desired_healthy,
            allowed: healthy.saturating_sub(desired_healthy),
            ..Pdb::default()
        }
    }

    fn blocker(pod: &Pod, pdbs: &[Pdb], peers: &[Pod]) -> Option<Blocker> {
        Surroundings { node: None, pdbs, peers, now: NOW }.blocker(pod, None)
    }

    #[test]
    fn a_pinned_replica_is_explained_in_full() {
        assert_eq!(
            blocker(&pod("web-1"), &[pdb(1, 1, 1)], &[]).unwrap().to_string(),
            "pod shop/web-1 (Deployment web) is held by PDB web (minAvailable: 1; 1 of 1 healthy, needs 1), which can \
             never allow an eviction. Fix: run more replicas, give the PDB `maxUnavailable: 1`, or set remedies.extraReplica in the policy and apply `offramp manifest --extra-replica`"
        );
    }

    #[test]
    fn a_closed_pdb_is_judged_by_its_other_pods() {
        let reason = |peer: Pod| blocker(&pod("web-1"), &[pdb(2, 1, 1)], &[peer]).unwrap().reason;
        let starting = Pod { ready: false, ..pod("web-2") };
        assert_eq!(reason(starting.clone()), Reason::PdbProgressing);
        let crashing = Pod { waiting_reason: Some("CrashLoopBackOff".into()), ..starting.clone() };
        assert_eq!(reason(crashing), Reason::PdbHeldByUnreadyPods);
        let without_room = Pod { unschedulable: Some("0/3 nodes are available".into()), ..starting };
        assert_eq!(reason(without_room), Reason::ReplacementUnschedulable);
    }

    #[test]
    fn pods_that_the_api_server_lets_go_have_no_blocker() {
        let unready = Pod { ready: false, ..pod("web-1") };
        assert_eq!(blocker(&pod("web-1"), &[pdb(2, 2, 1)], &[]), None);
        assert_eq!(blocker(&unready, &[pdb(2, 1, 1)], &[]), None);
        assert_eq!(blocker(&unready, &[Pdb { always_allows_unready: true, ..pdb(2, 0, 1) }], &[]), None);
        assert_eq!(blocker(&Pod { phase: PodPhase::Pending, ..unready }, &[pdb(1, 0, 1)], &[]), None);
    }

    #[test]
    fn a_finalizer_is_blamed_only_after_the_grace_period() {
        let stopping =
            |stops_by| Pod { stops_by: Some(stops_by), finalizers: vec!["a/b".into()], ..pod("web-1") };
        assert_eq!(blocker(&stopping(NOW), &[], &[]).unwrap().reason, Reason::PodStopping);
        assert_eq!(blocker(&stopping(NOW - minutes(1)), &[], &[]).unwrap().reason, Reason::Finalizer);
    }
}
