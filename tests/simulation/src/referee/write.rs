//! The engine's writes, as values.

use std::fmt;

use offramp_core::{
    InstanceId, SignedDuration,
    aws::{HookResult, UpdateRequest},
    kubernetes::{Deployment, Event, Lease, Node, NodeClaim, Pod, node_changes::CHANGES_ANNOTATION},
    record::{Retirement, wake::WakeUp},
    roll::{Roll, RollSpec},
};
use offramp_engine::{Api, HookCall, Resize};

use crate::faults::Request;

#[derive(Clone, Copy)]
pub(crate) enum Write<'a> {
    ChangeNode(&'a Node, &'a Node),
    DeleteNode(&'a Node),
    CreateNodeClaim(&'a serde_json::Value),
    DeleteNodeClaim(&'a NodeClaim),
    Evict(&'a Pod),
    DeletePod(&'a Pod, SignedDuration),
    SetDetached(&'a Pod, bool),
    Scale(&'a Deployment, u32),
    StoreRetirement(&'a Retirement),
    DeleteRetirement(&'a Retirement),
    CreateRoll(&'a RollSpec),
    StoreRoll(&'a Roll),
    DeleteRoll(&'a Roll),
    StoreLease(&'a Lease),
    RecordEvent(&'a Event),
    Heartbeat(&'a HookCall),
    Complete(&'a HookCall, HookResult),
    Resize(&'a str, Resize),
    /// The group, the zone and the client token.
    Launch(&'a str, &'a str, &'a str),
    TerminateMember(&'a InstanceId, bool),
    TerminateInstance(&'a InstanceId),
    Reboot(&'a InstanceId),
    /// The parameter and the AMI.
    PutParameter(&'a str, &'a str),
    StartUpdate(&'a UpdateRequest),
    Wake(&'a WakeUp, SignedDuration),
}

impl<'a> Write<'a> {
    pub fn request(self) -> Request<'a> {
        let (api, name, subject): (_, _, &str) = match self {
            Self::ChangeNode(node, _) => (Api::Cluster, "change_node", &node.name),
            Self::DeleteNode(node) => (Api::Cluster, "delete_node", &node.name),
            Self::CreateNodeClaim(manifest) => {
                (Api::Cluster, "create_node_claim", manifest["metadata"]["name"].as_str().unwrap_or_default())
            }
            Self::DeleteNodeClaim(claim) => (Api::Cluster, "delete_node_claim", &claim.name),
            Self::Evict(pod) => (Api::Cluster, "evict", &pod.name.name),
            Self::DeletePod(pod, _) => (Api::Cluster, "delete_pod", &pod.name.name),
            Self::SetDetached(pod, _) => (Api::Cluster, "set_detached", &pod.name.name),
            Self::Launch(group, ..) => (Api::Cloud, "launch", group),
            Self::Scale(deployment, _) => (Api::Cluster, "scale_deployment", &deployment.name.name),
            Self::StoreRetirement(record) => (Api::Cluster, "store_retirement", record.instance.as_str()),
            Self::DeleteRetirement(record) => (Api::Cluster, "delete_retirement", record.instance.as_str()),
            Self::CreateRoll(spec) => (Api::Cluster, "create_roll", super::rulebook::source(spec)),
            Self::StoreRoll(roll) => (Api::Cluster, "store_roll", &roll.name),
            Self::DeleteRoll(roll) => (Api::Cluster, "delete_roll", &roll.name),
            Self::StoreLease(lease) => (Api::Cluster, "store_lease", &lease.name),
            Self::RecordEvent(event) => (Api::Cluster, "record_event", &event.reason),
            Self::Heartbeat(hook) => (Api::Cloud, "heartbeat", hook.instance.as_str()),
            Self::Complete(hook, _) => (Api::Cloud, "complete", hook.instance.as_str()),
            Self::Resize(group, _) => (Api::Cloud, "resize", group),
            Self::TerminateMember(id, _) => (Api::Cloud, "terminate_member", id.as_str()),
            Self::TerminateInstance(id) => (Api::Cloud, "terminate_instance", id.as_str()),
            Self::Reboot(id) => (Api::Cloud, "reboot", id.as_str()),
            Self::PutParameter(name, _) => (Api::Cloud, "put_image_parameter", name),
            Self::StartUpdate(request) => (Api::Cloud, "start_update", &request.node_group),
            Self::Wake(wake_up, _) => (Api::Cloud, "wake", wake_up.instance().map_or("", InstanceId::as_str)),
        };
        Request { api, name, subject, batch: &[], is_write: true }
    }
}

impl fmt::Display for Write<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Request { name, subject, .. } = self.request();
        write!(f, "{name} {subject}")?;
        match self {
            Self::ChangeNode(_, to) => {
                write!(f, " marks=[{}]", to.annotations.get(CHANGES_ANNOTATION).map_or("", String::as_str))
            }
            Self::DeletePod(_, grace) => write!(f, " grace={grace:#}"),
            Self::SetDetached(_, is_detached) => write!(f, " {is_detached}"),
            Self::Launch(_, zone, _) => write!(f, " into {zone}"),
            Self::Scale(from, replicas) => write!(f, " from {} to {replicas}", from.replicas),
            Self::StoreRetirement(Retirement { status, .. }) => {
                let causes: Vec<_> = status.causes.iter().map(|cause| cause.kind).collect();
                let blockers: Vec<_> = status.blockers.iter().map(|blocker| blocker.reason).collect();
                write!(f, " {} for {causes:?} held by {blockers:?}", status.phase)?;
                status
                    .capacity
                    .iter()
                    .try_for_each(|c| write!(f, " raise={:?} lift={:?}", c.raise, c.lift))?;
                status.outcome.iter().try_for_each(|outcome| write!(f, " outcome={outcome}"))
            }
            Self::StoreRoll(roll) => write!(f, " {:?}: {}", roll.status.phase, roll.status.message),
            Self::Complete(hook, result) => write!(f, " {} {result:?}", hook.name),
            Self::Resize(_, size) => write!(f, " desired={:?} max={:?}", size.desired, size.max),
            Self::TerminateMember(_, decrement) => write!(f, " decrement={decrement}"),
            Self::Wake(WakeUp::Reconcile { token, .. }, delay) => {
                write!(f, " link {} in {delay:#}", token.sequence)
            }
            _ => Ok(()),
        }
    }
}
