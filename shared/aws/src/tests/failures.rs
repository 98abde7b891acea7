use offramp_core::{InstanceId, aws::HookResult};
use offramp_engine::{ApiErrorKind, Cloud, HookCall, HookState, Resize};

use super::{
    cloud,
    stub::{HANG, error, query_answer},
};
use crate::preflight::{CheckStatus, Role, aws_checks};

const TOKEN: &str = "00000000-0000-4000-8000-000000000003";

fn hook(token: Option<&str>) -> HookCall {
    HookCall {
        instance: InstanceId::numbered(1),
        group: "workers".into(),
        name: "drain".into(),
        token: token.map(Into::into),
    }
}

#[tokio::test]
async fn unrepeatable_writes_are_sent_once_and_only_a_clear_answer_proves_nothing_was_written() {
    for (status, code, kind) in [
        (400, "Throttling", ApiErrorKind::Busy),
        (503, "RequestLimitExceeded", ApiErrorKind::Busy),
        (400, "ScalingActivityInProgress", ApiErrorKind::Busy),
        (500, "ResourceContention", ApiErrorKind::Busy),
        (400, "ValidationError", ApiErrorKind::Refused),
        (403, "AccessDenied", ApiErrorKind::Refused),
        (400, "RequestTimeout", ApiErrorKind::Unknown),
        (500, "InternalFailure", ApiErrorKind::Unknown),
        (503, "ServiceUnavailable", ApiErrorKind::Unknown),
        (403, "", ApiErrorKind::Unknown),
    ] {
        let (cloud, stub) = cloud(move |asked, _| match code {
            "" => (status, "<html>a proxy's page</html>".into()),
            _ => error(asked, status, code, "no"),
        })
        .await;
        let id = InstanceId::numbered(1);
        let resize = Resize { desired: Some(2), max: None };
        let answers = [
            cloud.resize("workers", resize).await,
            cloud.terminate_member(&id, true).await,
            cloud.reboot(&id).await,
        ];
        assert_eq!(answers.map(|answer| answer.unwrap_err().kind), [kind; 3], "{status} {code}");
        assert_eq!(stub.asked().len(), 3, "{status} {code}");
        assert!(!stub.asked()[0].form().contains_key("MaxSize"));
    }
}

#[tokio::test]
async fn a_later_refusal_does_not_hide_an_attempt_that_may_have_landed() {
    let (cloud, stub) = cloud(|asked, earlier| match earlier {
        0 => error(asked, 500, "InternalFailure", "oops"),
        _ => error(asked, 403, "UnauthorizedOperation", "no"),
    })
    .await;
    assert_eq!(
        cloud.terminate_instance(&InstanceId::numbered(1)).await.unwrap_err().kind,
        ApiErrorKind::Unknown
    );
    assert_eq!(stub.asked().len(), 2);
}

#[tokio::test]
async fn a_throttled_read_is_tried_a_few_times_and_never_reads_as_empty() {
    let (cloud, stub) = cloud(|asked, _| error(asked, 503, "RequestLimitExceeded", "slow down")).await;
    let error = cloud.instances(&[InstanceId::numbered(1)]).await.unwrap_err();
    assert_eq!(error.message, "ec2:DescribeInstances: RequestLimitExceeded: slow down");
    assert_eq!((error.kind, stub.asked().len()), (ApiErrorKind::Busy, 3));
}

#[tokio::test(start_paused = true)]
async fn a_silent_server_ends_in_an_unknown_result() {
    let (cloud, _stub) = cloud(|_, _| (HANG, String::new())).await;
    assert_eq!(
        cloud.terminate_member(&InstanceId::numbered(1), true).await.unwrap_err().kind,
        ApiErrorKind::Unknown
    );
    assert_eq!(cloud.cluster_state().await.unwrap_err().kind, ApiErrorKind::Unknown);
}

#[tokio::test]
async fn a_quoted_request_never_reaches_the_message() {
    let quoted = "The signature does not match.\nx-amz-security-token:made-up-session";
    let (cloud, _stub) = cloud(move |asked, _| error(asked, 403, "InvalidSignatureException", quoted)).await;
    let message = cloud.cluster_state().await.unwrap_err().message;
    assert_eq!(message, "eks:DescribeCluster: InvalidSignatureException: The signature does not match.");
}

#[tokio::test]
async fn a_hook_is_named_by_a_sound_token_or_else_by_its_instance() {
    let (cloud, stub) = cloud(|asked, _| query_answer(asked, "")).await;
    assert_eq!(cloud.complete(&hook(Some(TOKEN)), HookResult::Abandon).await, Ok(HookState::Waiting));
    assert_eq!(cloud.heartbeat(&hook(Some("short"))).await, Ok(HookState::Waiting));
    assert_eq!(cloud.complete(&hook(None), HookResult::Continue).await, Ok(HookState::Waiting));
    let fields = ["LifecycleActionToken", "InstanceId", "LifecycleActionResult"];
    let sent: Vec<_> = stub.asked().iter().map(|asked| fields.map(|name| asked.field(name))).collect();
    let id = "i-00000000000000001";
    assert_eq!(sent, [[TOKEN, "", "ABANDON"], ["", id, ""], ["", id, "CONTINUE"]]);
}

#[tokio::test]
async fn only_a_validation_error_means_that_a_hook_is_over() {
    let (cloud, _stub) = cloud(|asked, earlier| match earlier {
        0 => error(asked, 400, "ValidationError", "No active Lifecycle Action found"),
        _ => error(asked, 403, "AccessDenied", "no"),
    })
    .await;
    assert_eq!(cloud.heartbeat(&hook(None)).await, Ok(HookState::Over));
    assert_eq!(cloud.heartbeat(&hook(None)).await.unwrap_err().kind, ApiErrorKind::Refused);
}

#[tokio::test]
async fn a_preflight_tells_a_missing_permission_from_a_missing_route() {
    let (cloud, stub) = cloud(|asked, _| match asked.field("Action").as_str() {
        "DescribeInstances" => (502, String::new()),
        "DescribeAutoScalingGroups" => query_answer(asked, ""),
        _ => error(asked, 403, "AccessDeniedException", "no"),
    })
    .await;
    let checks = aws_checks(&cloud, Role::Sweeper, true).await;
    let seen: Vec<_> = checks.iter().map(|check| check.status).collect();
    assert_eq!(seen, [CheckStatus::Failed, CheckStatus::Failed, CheckStatus::Passed]);
    assert!(checks[0].fix.as_ref().unwrap().contains("role"));
    assert!(checks[1].fix.as_ref().unwrap().contains("com.amazonaws.eu-west-1.ec2"));
    assert!(stub.asked().iter().all(|asked| !asked.header("x-amz-target").contains("SendMessage")));
}
