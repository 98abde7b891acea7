use offramp_core::aws::{NodeGroupVersions, UpdateRequest, UpdateState};
use offramp_engine::{ApiErrorKind, Cloud};
use serde_json::{Value, json};

use super::{cloud, stub::error};

fn request(to: NodeGroupVersions) -> UpdateRequest {
    UpdateRequest { node_group: "web".into(), to, client_token: "token".into() }
}

#[tokio::test]
async fn a_node_group_is_read_with_its_cluster_template_and_recommended_release() {
    let (cloud, stub) = cloud(|asked, _| {
        let body = match asked.path.as_str() {
            "/clusters/demo" => json!({"cluster": {"version": "1.33", "status": "UPDATING"}}),
            "/clusters/demo/node-groups/web" => json!({"nodegroup": {
                "status": "DEGRADED", "amiType": "BOTTLEROCKET_ARM_64", "version": "1.32", "releaseVersion": "1.40.0",
                "launchTemplate": {"id": "lt-1", "name": "web", "version": "2"},
            }}),
            _ if asked.body.contains("Names") => json!({"Parameters": [{"Value": "1.41.0"}]}),
            _ => {
                let template = "<launchTemplateId>lt-1</launchTemplateId><launchTemplateName>web</launchTemplateName>\
                    <defaultVersionNumber>1</defaultVersionNumber><latestVersionNumber>3</latestVersionNumber>";
                let list = format!("<launchTemplates><item>{template}</item></launchTemplates>");
                return (200, format!("<DescribeLaunchTemplatesResponse>{list}</DescribeLaunchTemplatesResponse>"));
            }
        };
        (200, body.to_string())
    })
    .await;
    let found = cloud.node_group("web").await.unwrap().unwrap();
    assert_eq!(
        found.versions().to_string(),
        "Kubernetes 1.32, release 1.40.0, launch template lt-1 version 2"
    );
    let to = found.outdated(&Default::default(), &Default::default()).unwrap().unwrap().to;
    assert_eq!(to.to_string(), "Kubernetes 1.33, release 1.41.0, launch template lt-1 version 3");
    assert!(found.cluster_is_updating && !found.is_busy);
    assert!(stub.asked().last().unwrap().body.contains("/aws-k8s-1.33/arm64/"));
}

#[tokio::test]
async fn an_update_sends_only_the_pinned_versions_and_never_forces() {
    let (cloud, stub) = cloud(|_, _| (200, json!({"update": {"id": "u-1"}}).to_string())).await;
    let custom = NodeGroupVersions {
        launch_template_id: Some("lt-1".into()),
        launch_template_version: Some(7),
        ..NodeGroupVersions::default()
    };
    assert_eq!(cloud.start_update(&request(custom)).await.unwrap(), "u-1");
    assert_eq!(
        stub.asked()[0].body.parse::<Value>().unwrap(),
        json!({"launchTemplate": {"id": "lt-1", "version": "7"}, "clientRequestToken": "token", "force": false})
    );
}

#[tokio::test]
async fn an_update_is_sent_once_and_a_busy_group_is_no_refusal() {
    for (status, code, kind) in [
        (409, "ResourceInUseException", ApiErrorKind::Busy),
        (400, "InvalidParameterException", ApiErrorKind::Refused),
        (500, "ServerException", ApiErrorKind::Unknown),
    ] {
        let (cloud, stub) = cloud(move |asked, _| error(asked, status, code, "no")).await;
        let error = cloud.start_update(&request(NodeGroupVersions::default())).await.unwrap_err();
        assert_eq!((error.kind, stub.asked().len()), (kind, 1));
    }
}

#[tokio::test]
async fn an_ended_update_gives_its_errors_and_an_unknown_status_has_not_ended() {
    let errors =
        json!([{"errorCode": "PodEvictionFailure", "errorMessage": "a pod stays", "resourceIds": ["ip-1"]}]);
    for (update, expected) in [
        (
            json!({"status": "Failed", "errors": errors}),
            UpdateState::Failed(vec!["PodEvictionFailure: a pod stays (ip-1)".into()]),
        ),
        (json!({"status": "Cancelled"}), UpdateState::Failed(Vec::new())),
        (json!({"status": "RollingBack"}), UpdateState::InProgress),
    ] {
        let (cloud, stub) = cloud(move |_, _| (200, json!({"update": update}).to_string())).await;
        assert_eq!(cloud.update_state("web", "u-1").await.unwrap(), expected);
        assert_eq!(stub.asked()[0].path, "/clusters/demo/updates/u-1?nodegroupName=web");
    }
}
