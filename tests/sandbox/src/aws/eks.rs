use offramp_core::aws::ClusterState;
use offramp_sim::account::AccountState;
use serde_json::json;

use super::{
    VPC,
    wire::{Answer, Refusal},
};
use crate::{
    identity::{CLUSTER, arn},
    kubernetes::ControlPlane,
};

/// EKS is a REST service, so the path says what the action is.
pub fn action(path: &[&str]) -> &'static str {
    match path {
        ["clusters", _] => "DescribeCluster",
        ["clusters", _, "node-groups", _] => "DescribeNodegroup",
        _ => "Unknown",
    }
}

pub fn answer(state: &AccountState, plane: &ControlPlane, path: &[&str]) -> Answer {
    let cluster = path.get(1).copied().unwrap_or_default();
    if cluster != CLUSTER || state.cluster_state == ClusterState::Gone {
        return Err(Refusal::not_found(format!("No cluster found for name: {cluster}.")));
    }
    match path {
        ["clusters", _] => Ok(json!({"cluster": {
            "name": CLUSTER,
            "arn": arn("eks", &format!("cluster/{CLUSTER}")),
            "status": if state.cluster_state == ClusterState::Active { "ACTIVE" } else { "DELETING" },
            "endpoint": plane.url(),
            "certificateAuthority": {"data": plane.authority()},
            "zonalShiftConfig": {"enabled": state.zonal_shifts.iter().any(|shift| shift.group.is_none())},
            "accessConfig": {"authenticationMode": "API"},
            "resourcesVpcConfig": {"vpcId": VPC, "endpointPublicAccess": true, "publicAccessCidrs": ["0.0.0.0/0"]},
        }})),
        ["clusters", _, "node-groups", name] => {
            let group = state.groups.values().find(|group| group.group.node_group() == Some(name));
            let group =
                group.ok_or_else(|| Refusal::not_found(format!("No node group found for name: {name}.")))?;
            let status = match (group.group.deleting, group.updating) {
                (true, _) => "DELETING",
                (_, true) => "UPDATING",
                _ => "ACTIVE",
            };
            let resources = json!({"autoScalingGroups": [{"name": group.group.name}]});
            let repair = json!({"enabled": group.eks_repairs});
            Ok(
                json!({"nodegroup": {"nodegroupName": name, "status": status, "resources": resources, "nodeRepairConfig": repair}}),
            )
        }
        _ => Err(Refusal::unknown(&path.join("/"))),
    }
}
