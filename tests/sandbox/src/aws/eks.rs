use offramp_core::aws::{ClusterState, NodeGroupVersions, UpdateRequest, UpdateState};
use offramp_sim::{Account, account::AccountState};
use serde_json::{Value, json};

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
        ["clusters", _, "node-groups", _, "update-version"] => "UpdateNodegroupVersion",
        ["clusters", _, "updates", _] => "DescribeUpdate",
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
            "version": state.eks.cluster_version,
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
            let settings = &group.node_group_settings;
            let template = settings
                .template
                .as_ref()
                .map(|(id, version)| json!({"id": id, "version": version.to_string()}));
            Ok(json!({"nodegroup": {
                "nodegroupName": name, "status": status, "resources": resources, "nodeRepairConfig": repair,
                "amiType": settings.ami_type, "version": settings.version, "releaseVersion": settings.release,
                "launchTemplate": template,
            }}))
        }
        ["clusters", _, "updates", id] => {
            let (status, errors) = match state.update_state(id)? {
                UpdateState::InProgress => ("InProgress", Vec::new()),
                UpdateState::Successful => ("Successful", Vec::new()),
                UpdateState::Failed(errors) => ("Failed", errors),
            };
            let errors = errors.iter().filter_map(|error| error.split_once(": "));
            let errors = errors.map(|(code, message)| json!({"errorCode": code, "errorMessage": message}));
            Ok(json!({"update": {"id": id, "status": status, "errors": Value::from_iter(errors)}}))
        }
        _ => Err(Refusal::unknown(&path.join("/"))),
    }
}

pub fn start_update(account: &Account, path: &[&str], body: &Value) -> Answer {
    let text = |field: &Value| field.as_str().map(str::to_owned);
    let to = NodeGroupVersions {
        version: text(&body["version"]),
        release_version: text(&body["releaseVersion"]),
        launch_template_id: text(&body["launchTemplate"]["id"]),
        launch_template_version: text(&body["launchTemplate"]["version"]).and_then(|it| it.parse().ok()),
    };
    let node_group = path.get(3).copied().unwrap_or_default().to_owned();
    let request =
        UpdateRequest { node_group, to, client_token: text(&body["clientRequestToken"]).unwrap_or_default() };
    let id = account.edit(|account| account.start_update(&request, body["force"] == true))?;
    Ok(json!({"update": {"id": id, "status": "InProgress"}}))
}

/// Answers SSM's `GetParameters`. Only the recommended releases of the cluster's version exist.
pub fn recommended_releases(state: &AccountState, body: &Value) -> Value {
    let prefix = format!("/aws/service/eks/optimized-ami/{}/", state.eks.cluster_version);
    let names = body["Names"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let known =
        names.filter(|name| name.starts_with(&prefix) && name.ends_with("/recommended/release_version"));
    json!({"Parameters": Value::from_iter(known.map(|name| json!({"Name": name, "Value": state.eks.recommended_release})))})
}
