use offramp_core::{InstanceId, kubernetes::Node, policy::Policy};
use offramp_engine::{ApiErrorKind, Cluster};
use serde_json::json;

use crate::server::{Reply, Server, absent, node, ok, plain, status, throttled};

#[tokio::test(start_paused = true)]
async fn a_failed_write_says_whether_it_may_have_landed_and_is_not_repeated() {
    let failure = |code| status(code, "no", json!({}));
    for (reply, kind) in [
        (failure(409), ApiErrorKind::Conflict),
        (absent(), ApiErrorKind::Conflict),
        (throttled(1), ApiErrorKind::Busy),
        (failure(403), ApiErrorKind::Refused),
        (failure(422), ApiErrorKind::Refused),
        (failure(500), ApiErrorKind::Unknown),
        (plain(502, "<html>"), ApiErrorKind::Unknown),
        (plain(200, "{\"metadata\":"), ApiErrorKind::Unknown),
        (Reply::Reset, ApiErrorKind::Unknown),
        (Reply::Silence, ApiErrorKind::Unknown),
    ] {
        let (server, cluster) = Server::replying([reply]);
        let node = Node { name: "a".into(), ..Node::default() };
        let error = cluster.change_node(&node, &node).await.unwrap_err();
        assert_eq!((error.kind, server.requests().len()), (kind, 1), "{error}");
        assert!(error.message.starts_with("PATCH /api/v1/nodes/a: "), "{error}");
    }
}

#[tokio::test]
async fn a_401_renews_the_client_and_is_retried_once() {
    let (server, cluster) = Server::replying([plain(401, ""), ok(node("a", 1))]);
    assert!(cluster.node("a").await.unwrap().is_some());
    assert_eq!(server.invalidations(), 1);

    let (server, cluster) = Server::replying([plain(401, "")]);
    assert_eq!(cluster.node("a").await.unwrap_err().kind, ApiErrorKind::Refused);
    assert_eq!(server.requests().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_read_outlives_one_broken_connection_and_brief_throttling() {
    let (server, cluster) = Server::replying([Reply::Reset, throttled(2), ok(node("a", 1))]);
    assert!(cluster.node("a").await.unwrap().is_some());
    assert_eq!(server.invalidations(), 1);

    let (server, cluster) = Server::replying([throttled(2)]);
    assert_eq!(cluster.node("a").await.unwrap_err().kind, ApiErrorKind::Busy);
    assert_eq!(server.requests().len(), 2);
}

#[tokio::test]
async fn a_missing_resource_type_is_not_a_missing_record() {
    let instance = InstanceId::numbered(1);
    assert_eq!(Server::replying([absent()]).1.retirement(&instance).await, Ok(None));
    for reply in
        [plain(404, "404 page not found"), status(404, "could not find the requested resource", json!({}))]
    {
        let (_, cluster) = Server::replying([reply]);
        let error = cluster.retirement(&instance).await.unwrap_err();
        assert!(error.kind == ApiErrorKind::Refused && error.message.contains("offramp manifest"), "{error}");
        assert_eq!(cluster.retirements().await.unwrap_err().kind, ApiErrorKind::Refused);
        assert_eq!(cluster.node("a").await.unwrap_err().kind, ApiErrorKind::Refused);
        assert_eq!(cluster.policy().await, Ok(Policy::default()));
        assert_eq!(cluster.node_pools().await, Ok(Vec::new()));
    }
}

#[tokio::test]
async fn an_invalid_policy_is_an_error_that_names_its_field() {
    let (_, cluster) = Server::replying([ok(json!({"spec": {"repair": {"mode": "Maybe"}}}))]);
    let error = cluster.policy().await.unwrap_err();
    assert!(error.message.contains("spec.repair.mode"), "{error}");
}
