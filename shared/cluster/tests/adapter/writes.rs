use offramp_core::{
    InstanceId, Timestamp,
    kubernetes::{Event, Lease, Node, Subject, json::Json},
    record::Retirement,
};
use offramp_engine::Cluster;
use serde_json::json;

use crate::server::{Server, absent, node, ok, pod, status};

#[tokio::test]
async fn a_node_patch_is_conditional_and_holds_only_what_differs() {
    let mut from = Node { name: "a".into(), version: "7".into(), ..Node::default() };
    from.labels.extend([("kept".into(), "1".into()), ("dropped".into(), "1".into())]);
    let mut to = Node { unschedulable: true, ..from.clone() };
    to.labels.remove("dropped");
    let (server, cluster) = Server::replying([ok(node("a", 1))]);
    cluster.change_node(&from, &to).await.unwrap();
    let patch = json!({"metadata": {"resourceVersion": "7", "labels": {"dropped": null}}, "spec": {"unschedulable": true}});
    assert_eq!(server.requests()[0].body, patch);
}

#[tokio::test]
async fn a_new_record_is_created_and_then_given_its_status_at_that_version() {
    let record = Retirement::new(InstanceId::numbered(1));
    let stored = |version| ok(json!({"metadata": {"name": record.instance, "resourceVersion": version}}));
    let (server, cluster) = Server::replying([stored("1"), stored("2")]);
    assert_eq!(cluster.store_retirement(&record).await.unwrap().version.as_deref(), Some("2"));
    let update = &server.requests()[1];
    assert_eq!(
        update.line,
        format!(
            "PUT /apis/offramp.internal/v1/retirements/{}/status?fieldValidation=Strict",
            record.instance
        )
    );
    assert_eq!(update.body["metadata"]["resourceVersion"], "1");
}

#[tokio::test]
async fn a_lease_reads_back_with_the_end_that_it_was_given() {
    let (_, cluster) = Server::answering(|request| ok(request.body.clone()));
    for until in
        [Timestamp::UNIX_EPOCH + offramp_core::minutes(1), "2999-01-01T00:00:00.123456Z".parse().unwrap()]
    {
        let lease = Lease {
            name: "fleet".into(),
            version: None,
            holder: Some("me".into()),
            until: Some(until),
            note: Some("{}".into()),
            surges: Some("{}".into()),
        };
        assert_eq!(cluster.store_lease(&lease).await, Ok(lease));
    }
    let Json::<Lease>(released) =
        serde_json::from_value(json!({"metadata": {}, "spec": {"holderIdentity": ""}})).unwrap();
    assert_eq!((released.holder, released.until), (None, None));
}

#[tokio::test]
async fn an_event_has_a_name_of_its_own_and_may_be_written_twice() {
    let about = Subject::Pod { name: pod().name, uid: "0123456789".into() };
    let event = Event {
        about,
        key: "held-1".into(),
        warning: true,
        reason: "R".into(),
        message: "m".into(),
        at: Timestamp::UNIX_EPOCH,
    };
    let (server, cluster) = Server::replying([status(409, "already exists", json!({}))]);
    assert_eq!(cluster.record_event(&event).await, Ok(()));
    assert_eq!(server.lines(), ["POST /api/v1/namespaces/shop/events"]);
    assert_eq!(server.requests()[0].body["metadata"]["name"], "db-0.01234567.held-1");
}

#[tokio::test]
async fn a_policy_change_creates_the_policy_and_survives_a_race_to_do_so() {
    let (server, cluster) =
        Server::replying([absent(), status(409, "exists", json!({})), ok(json!({"spec": {"paused": true}}))]);
    assert!(cluster.change_policy(json!({"paused": true})).await.unwrap().paused);
    let methods: Vec<_> = server.lines().iter().map(|line| line[..4].to_owned()).collect();
    assert_eq!(methods, ["PATC", "POST", "PATC"]);
}

#[tokio::test]
async fn a_repair_group_that_someone_adds_meanwhile_is_kept() {
    let theirs = json!({"metadata": {"resourceVersion": "5"}, "spec": {"repairGroups": ["theirs"]}});
    let (server, cluster) =
        Server::replying([absent(), status(409, "exists", json!({})), ok(theirs), ok(json!({}))]);
    cluster.switch_repair("ours", true).await.unwrap();
    assert_eq!(
        server.requests()[3].body,
        json!({"metadata": {"resourceVersion": "5"}, "spec": {"repairGroups": ["theirs", "ours"]}})
    );
}
