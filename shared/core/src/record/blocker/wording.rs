//! The sentences for each blocker: what is wrong, what happens next, and the fix.

use std::fmt;

use super::{Blocker, PdbFacts, Reason, Step};
use crate::{
    kubernetes::{IGNORE_PDB_ANNOTATION, Pdb, Pod},
    text::{moment, printable},
};

// How the detail of `PdbNeverAllows` starts where the PDB is closed on purpose.
const CLOSED_BY_OWNER: &str = "its owner, ";
const GUARDS_RESOURCE: &str = "it guards ";
// How it ends where the remedy for it has been tried.
const EXTRA_REPLICA_FAILED: &str = "remedies.extraReplica has not helped";

impl Blocker {
    /// The detail of `NoRoom` for a pod that no other node can ever take.
    pub const SELECTS_ITS_NODE: &str = "it selects this very node";

    /// Adds what keeps this pod's PDB closed: the resource that it is closed for, if any, and `cause`.
    #[must_use]
    pub(crate) fn with_why_it_is_closed(self, pod: &Pod, pdb: &Pdb, cause: Option<&str>) -> Self {
        let purpose = match (&pdb.owner, &pod.owner) {
            (Some(owner), _) => {
                Some(format!("{CLOSED_BY_OWNER}{owner}, has closed it and would undo an edit"))
            }
            // Such a pod is not a replica but unique, as a game server is.
            (None, Some(owner)) if pod.is_operators() && owner.name == pod.name.name => {
                Some(format!("{GUARDS_RESOURCE}{owner}, for which no other pod can stand in"))
            }
            _ => None,
        };
        let parts: Vec<_> = purpose.as_deref().into_iter().chain(cause).collect();
        if parts.is_empty() { self } else { self.about(parts.join("; ")) }
    }

    /// Adds that the policy allows an extra replica already, so that the fix does not ask for that.
    pub(crate) fn note_extra_replica_failed(&mut self) {
        if !self.has_extra_replica_failed() {
            let parts: Vec<_> = self.detail.as_deref().into_iter().chain([EXTRA_REPLICA_FAILED]).collect();
            self.detail = Some(parts.join("; "));
        }
    }

    fn has_extra_replica_failed(&self) -> bool {
        self.detail.as_ref().is_some_and(|detail| detail.ends_with(EXTRA_REPLICA_FAILED))
    }

    /// Whether an operator keeps the PDB closed to protect something, so that loosening it is no fix.
    pub fn is_closed_on_purpose(&self) -> bool {
        let detail = self.detail.as_deref().unwrap_or_default();
        self.reason == Reason::PdbNeverAllows
            && [CLOSED_BY_OWNER, GUARDS_RESOURCE].iter().any(|start| detail.starts_with(start))
    }

    /// Describes what is in the way. Like every sentence here, it is one line and safe to print.
    pub fn problem(&self) -> String {
        let pod = match (&self.pod, &self.owner) {
            (Some(pod), Some(owner)) => format!("pod {pod} ({owner})"),
            (Some(pod), None) => format!("pod {pod}"),
            (None, _) => "the node".to_owned(),
        };
        let pdbs = self.pdbs.iter().map(PdbFacts::to_string).collect::<Vec<_>>().join(" and ");
        let pdbs = if pdbs.is_empty() { "its PDB" } else { &pdbs };
        let detail = self.detail.as_deref().unwrap_or("no detail");
        let aside = self.detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default();
        printable(&match self.reason {
            Reason::ClusterUnreadable => format!("calls to the Kubernetes API fail{aside}"),
            Reason::CloudUnreadable => format!("calls to AWS fail{aside}"),
            Reason::PdbNeverAllows if self.is_closed_on_purpose() => {
                format!("{pod} is held by {pdbs}{aside}")
            }
            Reason::PdbNeverAllows => {
                format!("{pod} is held by {pdbs}, which can never allow an eviction{aside}")
            }
            Reason::PdbsOverlap => format!("{pod} cannot be evicted because several PDBs select it: {pdbs}"),
            Reason::PdbHeldByUnreadyPods => {
                format!("{pod} is held by {pdbs}, whose pods are not Ready{aside}")
            }
            Reason::ReplacementUnschedulable => {
                format!("{pod} is held by {pdbs} while a replacement cannot be scheduled{aside}")
            }
            Reason::EvictionForbidden => format!("Offramp may not evict {pod}{aside}"),
            Reason::WebhookRefuses => format!("an admission webhook stops the eviction of {pod}{aside}"),
            Reason::EvictionUnanswered => format!("the API server does not answer the eviction of {pod}"),
            Reason::ImageFailed => {
                let see = self.detail.as_ref().map(|detail| format!(". See {detail}")).unwrap_or_default();
                format!("pods have failed on a new node of this group, so Offramp launches no more{see}")
            }
            Reason::LocalVolume if self.names_host_path() => {
                format!("the node has the only copy of the data in {detail}")
            }
            Reason::LocalVolume => format!("the node has the only copy of the data of PersistentVolumeClaim {detail}"),
            Reason::PodsKeepReturning => format!("{pod} came to the node during the drain{aside}"),
            Reason::LastReadyPod => {
                format!("{pod} is not evicted while too few other pods of its workload are Ready{aside}")
            }
            Reason::StartNewFirstRefused => {
                format!("Offramp may not start a new pod before {pod} stops{aside}")
            }
            Reason::LowerOrderFirst => format!("{pod} waits until the pods that a rule orders before it have been evicted"),
            Reason::ReplicaStarting => {
                format!("{pod} waits for other pods of its workload to be Ready{aside}")
            }
            Reason::NewNodeUnproven => {
                format!(
                    "{pod} must stop before its replacement starts, so it waits until other moved pods stay Ready"
                )
            }
            Reason::NotRunAgain => format!("{pod} would not be run again if it were evicted: {detail}"),
            Reason::NoRoom => format!("no other node has room for {pod}{aside}"),
            Reason::NodeNotReady => "the node has stopped being Ready, and may come back".to_owned(),
            Reason::PodCompleting => format!("waiting for {pod} to complete, as {detail}"),
            Reason::WorkloadRecovering => format!("waiting for {detail}"),
            Reason::KeptForSoak => format!(
                "the drained node is kept until the soak of roll {detail} is over, so that its pods can return"
            ),
            Reason::Held => format!("the node is held by the annotation {detail}"),
            Reason::Finalizer => format!("{pod} is held by the finalizer {detail}"),
            Reason::KubeletDead => {
                format!("{pod} stays Terminating, because the node's kubelet does not respond")
            }
            Reason::DoNotDisrupt => format!("{pod} is annotated {detail}"),
            Reason::NoNodeInZone => {
                format!("{pod} has a volume in {detail}, where no other node could run it")
            }
            Reason::LastHealthyTarget => format!("the instance is the last healthy target of {detail}"),
            Reason::GroupSuspended => format!("the Auto Scaling group's {detail} process is suspended"),
            Reason::CallRefused => format!("an API call was refused{aside}"),
            Reason::PdbProgressing => format!("{pod} is evicted as soon as {pdbs} allows"),
            Reason::OperatorMoving => format!("{pod} waits for its operator to move it{aside}"),
            Reason::EvictionFailed => format!("the eviction of {pod} failed and will be tried again{aside}"),
            Reason::Throttled => format!("the API server is throttling the eviction of {pod}"),
            Reason::NamespaceTerminating => format!("{pod} goes with its namespace, which is being deleted"),
            Reason::PodStopping => format!("{pod} is stopping"),
            Reason::CriticalGoesLast => format!("{pod} is system-critical, so it is evicted last"),
            Reason::NodeJoining => format!("the instance is not a Ready node yet{aside}"),
            Reason::ReplacementJoining => format!("waiting for a replacement node{aside}"),
            Reason::CapacityBusy => format!("waiting to change the group's capacity{aside}"),
            Reason::TrafficStopping => {
                format!("waiting for load balancers to stop sending new traffic{aside}")
            }
            Reason::TargetDraining => format!("waiting for load balancers to deregister the instance{aside}"),
            Reason::VolumeAttached => format!("waiting for volumes to detach{aside}"),
            Reason::FlushDelay => "giving the node's DaemonSet pods time to send their last logs and metrics".to_owned(),
            Reason::RepairSettling => format!("waiting to see whether the node recovers after {detail}"),
            Reason::EmptyRecheck => "the node is cordoned, and Offramp checks once more that it is empty".to_owned(),
            Reason::InstanceLeaving => format!("waiting for the instance to shut down{aside}"),
            Reason::ReportOnly => format!("only reported, because {detail} is Report"),
            Reason::SwitchedOff => format!("not acted on, because {detail} is Ignore"),
            Reason::NotDue => self.detail.as_deref().unwrap_or("it is too early to start").to_owned(),
            Reason::Paused => format!("{detail} is paused"),
            Reason::Teardown => "teardown is on, so Offramp replaces no node".to_owned(),
            Reason::OutsideWindow => "no maintenance window is open".to_owned(),
            Reason::HeldByPause => format!("held by Pause {detail}"),
            Reason::GateClosed => format!("gate {detail}"),
            Reason::ZonalShift => format!("nothing starts during a zonal shift{aside}"),
            Reason::RollStage => format!("waiting for its turn{aside}"),
            Reason::BudgetFull => format!("the budget of {detail} allows no more nodes out of service at once"),
            Reason::PoolBudget => format!("the disruption budget of NodePool {detail} allows no more nodes out of service"),
            Reason::Brake => format!("a circuit breaker has tripped{aside}"),
            Reason::GroupUpdating => format!("the group is busy with {detail}"),
            Reason::NotInService => format!("the instance is {detail}, not in service"),
            Reason::MinimumSize => format!("group {detail} would fall below its minimum size"),
            Reason::ScaleInProtected => "the instance is protected from scale-in".to_owned(),
            Reason::TooYoung => "the node is younger than empty.minAge".to_owned(),
            Reason::PendingPods => format!("pending {pod} could run here"),
            Reason::SweepLimit => {
                "other empty nodes go first, as empty.maxPerSweep and Auto Scaling limit how many go each minute".to_owned()
            }
            Reason::NoGroup => "the instance is in no group".to_owned(),
        })
    }

    /// Describes what a person can do, if anything.
    pub fn fix(&self) -> Option<String> {
        let detail = self.detail.as_deref().unwrap_or_default();
        let pod = self.pod.as_ref().map(|pod| format!("-n {} {}", pod.namespace, pod.name));
        let namespace = self.pod.as_ref().map_or("NAMESPACE", |pod| &pod.namespace);
        Some(printable(&match self.reason {
            _ if self.is_on_dead_node() => return None,
            Reason::ClusterUnreadable
            | Reason::CloudUnreadable
            | Reason::EvictionForbidden
            | Reason::CallRefused => "run `offramp doctor --cluster NAME`".to_owned(),
            Reason::PdbNeverAllows if self.is_closed_on_purpose() => {
                "leave the PDB as it is, and check that resource's health, size and disruption settings"
                    .to_owned()
            }
            Reason::PdbNeverAllows => match pod.filter(|_| self.next.is_some()) {
                Some(pod) => format!(
                    "{}. To accept the downtime, run `kubectl annotate pod {pod} {IGNORE_PDB_ANNOTATION}=true`",
                    self.fix_for_pinned_pod()
                ),
                None => self.fix_for_pinned_pod().to_owned(),
            },
            Reason::PdbsOverlap => "narrow the selectors so that one PDB covers each pod".to_owned(),
            Reason::PdbHeldByUnreadyPods => {
                "fix the unready pods, set `unhealthyPodEvictionPolicy: AlwaysAllow` on the PDB, or set \
                 remedies.deleteUnreadyAfter in the policy"
                    .to_owned()
            }
            Reason::ReplacementUnschedulable => {
                format!("add capacity that the pending pod fits; see `kubectl get pods -n {namespace}`")
            }
            Reason::WebhookRefuses => "check that the webhook is up, and what it requires of an eviction".to_owned(),
            Reason::EvictionUnanswered => {
                "look for an admission webhook on pods/eviction that hangs".to_owned()
            }
            Reason::ImageFailed => {
                let command = match detail.split(':').next().unwrap_or_default().split_once(' ') {
                    Some(("node", name)) => format!("offramp retire {name}"),
                    Some(("the", of)) => format!("offramp roll {} --resume", of.trim_start_matches("roll of ")),
                    other => format!("kubectl delete retirement {}", other.unwrap_or_default().1),
                };
                format!("give the group another AMI or launch template version, or try again with `{command}`")
            }
            Reason::LocalVolume if self.names_host_path() => {
                "move the data to a claim, mount the directory read-only, or set drain.localVolumes to Discard in \
                 the policy"
                    .to_owned()
            }
            Reason::LocalVolume => {
                "move the data and delete the claim, or set drain.localVolumes to Discard in the policy"
                    .to_owned()
            }
            Reason::PodsKeepReturning => {
                "keep its owner's pods off cordoned nodes: narrow their tolerations, or drop their nodeName"
                    .to_owned()
            }
            Reason::LastReadyPod => {
                format!("get its other pods Ready; see `kubectl get pods -n {namespace} -o wide`")
            }
            Reason::StartNewFirstRefused if detail.contains("denied") => {
                "exempt the Kubernetes group `offramp` from that admission rule".to_owned()
            }
            Reason::StartNewFirstRefused => "run `offramp manifest | kubectl apply -f -`".to_owned(),
            Reason::NotRunAgain => format!(
                "let it end, or allow its eviction with `kubectl annotate pod {} offramp/action=Evict`",
                pod.unwrap_or_default()
            ),
            Reason::NoRoom if detail == Self::SELECTS_ITS_NODE => {
                "select nodes by a label that others have too, and not by this one's name".to_owned()
            }
            Reason::NoRoom => {
                "add a node that it fits, raise the group's maximum size, or loosen its node selector"
                    .to_owned()
            }
            Reason::Held => {
                format!("wait for whoever set it to remove it, or run `kubectl annotate node NODE {detail}-`")
            }
            Reason::Finalizer => "check the controller that owns the finalizer".to_owned(),
            Reason::KubeletDead if self.next.is_some() => {
                "restart the kubelet, or terminate the instance".to_owned()
            }
            Reason::KubeletDead => "restart the kubelet, or retire the node with `offramp retire`".to_owned(),
            Reason::DoNotDisrupt => match pod {
                Some(pod) => format!("let it finish, or run `kubectl annotate pod {pod} {detail}-`"),
                None => format!("remove the annotation {detail} from the node"),
            },
            Reason::NoNodeInZone => format!("add a node in {detail}, or give the group that one zone"),
            Reason::LastHealthyTarget => {
                "make another target healthy, for example with a second replica".to_owned()
            }
            Reason::GroupSuspended => {
                format!("resume it: `aws autoscaling resume-processes --scaling-processes {detail}`")
            }
            Reason::ReportOnly | Reason::SwitchedOff => format!("set {detail} to Act in the policy"),
            Reason::Paused if detail.starts_with("roll") => {
                "run `offramp roll --resume` for its group".to_owned()
            }
            Reason::Paused => "run `offramp resume`".to_owned(),
            Reason::HeldByPause => {
                format!("wait, or run `offramp resume {}`", detail.split(' ').next().unwrap_or_default())
            }
            Reason::BudgetFull => "wait, or raise budget.nodes in the policy".to_owned(),
            Reason::Brake => {
                "find what the unhealthy nodes have in common; `offramp retire NODE` still replaces one".to_owned()
            }
            Reason::MinimumSize => "lower the group's minimum size".to_owned(),
            Reason::ScaleInProtected => "remove the instance's scale-in protection".to_owned(),
            Reason::NoGroup => "set replace.terminateUngrouped in the policy".to_owned(),
            _ => return None,
        }))
    }

    /// Describes what happens at the time in `next` if nothing changes. A time can follow the sentence.
    pub fn next_step(&self) -> Option<String> {
        let step = self.next?.step;
        let what = match (step, self.reason) {
            (Step::GoOn, _) if self.is_on_dead_node() => "Offramp stops waiting and terminates the instance",
            (Step::GoOn, Reason::TrafficStopping) => "Offramp stops waiting and begins to evict",
            (Step::GoOn, Reason::TargetDraining | Reason::VolumeAttached) => {
                "Offramp stops waiting and lets the instance terminate"
            }
            (Step::GoOn, Reason::FlushDelay) => "Offramp lets the instance terminate",
            (Step::GoOn, Reason::EmptyRecheck) => "if it is, Offramp terminates the instance",
            (Step::GoOn, Reason::RepairSettling) => {
                "if it does not, Offramp tries the next of repair.actions"
            }
            (Step::GoOn, _) => "Offramp stops waiting",
            (Step::LastCall, _) => "Offramp deletes the pod gracefully despite any PDB",
            (Step::DeleteUnready, _) => "Offramp deletes the unready pod gracefully",
            (Step::InstanceGoes, _) => "EC2 takes the instance back",
            (Step::AnswerHook, _) => "Offramp stops holding the instance in its lifecycle hook",
            (Step::GiveUp, _) => "Offramp gives up and keeps the node in service",
            (Step::LeaveCordoned, _) => "Offramp gives up and leaves the node cordoned",
            (Step::Start, _) => "Offramp can start",
            (Step::Evict, _) => "Offramp evicts the pod",
            (Step::ReportUnrecovered, _) => "Offramp stops waiting and reports the workload",
        };
        let is_last_resort = matches!(
            step,
            Step::LastCall | Step::AnswerHook | Step::GiveUp | Step::LeaveCordoned | Step::ReportUnrecovered
        );
        let lead = if is_last_resort && self.reason.is_routine() { "this should pass; if not, " } else { "" };
        Some(format!("{lead}{what}"))
    }

    /// Whether its pod is on a dead node, whose pods are waited for only briefly.
    fn is_on_dead_node(&self) -> bool {
        self.pod.is_some() && self.next.is_some_and(|next| next.step == Step::GoOn)
    }

    /// Whether the detail names a `hostPath`. No claim's name has a colon; see
    /// [`crate::kubernetes::Pod::data_on_node`].
    fn names_host_path(&self) -> bool {
        self.detail.as_ref().is_some_and(|detail| detail.contains(':'))
    }

    /// Returns the fix for `PdbNeverAllows`. More replicas help only against a `minAvailable` that they can exceed.
    fn fix_for_pinned_pod(&self) -> &'static str {
        if self.pdbs.iter().any(|pdb| pdb.sync_failed || pdb.expected == 0) {
            return "give the PDB a whole number in `minAvailable`, which needs no scale subresource, or narrow \
                    its selector";
        }
        let replicas_help =
            self.pdbs.iter().all(|pdb| pdb.rule.starts_with("minAvailable") && !pdb.rule.ends_with("100%"));
        match (replicas_help, self.is_of_deployment()) {
            (true, true) if self.has_extra_replica_failed() => {
                "run more replicas, or give the PDB `maxUnavailable: 1`; `offramp explain` says what stopped the \
                 extra replica"
            }
            (true, true) => {
                "run more replicas, give the PDB `maxUnavailable: 1`, or set remedies.extraReplica in the policy \
                 and apply `offramp manifest --extra-replica`"
            }
            (true, false) => "run more replicas, or give the PDB `maxUnavailable: 1`",
            (false, _) => "give the PDB `maxUnavailable: 1`",
        }
    }
}

/// Writes the problem, what happens next and the fix, on one line.
impl fmt::Display for Blocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.problem())?;
        if let Some((step, next)) = self.next_step().zip(self.next) {
            write!(f, ". Next: {step} at {}", moment(next.at))?;
        }
        self.fix().map_or(Ok(()), |fix| write!(f, ". Fix: {fix}"))
    }
}

impl fmt::Display for PdbFacts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, rule, expected, healthy, desired_healthy, .. } = self;
        if self.sync_failed {
            return write!(f, "PDB {name} ({rule}; SyncFailed)");
        }
        write!(f, "PDB {name} ({rule}; {healthy} of {expected} healthy, needs {desired_healthy})")
    }
}
