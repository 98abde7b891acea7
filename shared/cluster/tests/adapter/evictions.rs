use std::time::Duration;

use offramp_core::{kubernetes::Refusal, seconds};
use offramp_engine::{Cluster, Eviction};
use serde_json::json;

use crate::server::{Reply, Server, absent, node, ok, plain, pod, status, throttled};

#[tokio::test(start_paused = true)]
async fn every_answer_is_told_apart_and_none_is_retried() {
    let refused = Eviction::Refused;
    let cause = |reason| json!({"causes": [{"reason": reason}]});
    let budget = json!({"name": "db", "kind": "poddisruptionbudget"});
    let denied = "admission webhook \"guard.example.com\" denied the request: UID not found";
    let broken = "Internal error occurred: failed calling webhook \"guard.example.com\": timeout";
    let rbac = "User \"x\" cannot create resource \"pods/eviction\"";
    let two =
        "This pod has more than one PodDisruptionBudget, which the eviction subresource does not support.";
    let answers = [
        (plain(201, r#"{"status": "Success"}"#), Eviction::Accepted),
        (absent(), Eviction::Gone),
        (
            status(409, "Precondition failed: UID in precondition: old, UID in object meta: new", json!({})),
            Eviction::Gone,
        ),
        (status(429, "Cannot evict pod", cause("DisruptionBudget")), refused(Refusal::Pdb)),
        (throttled(4), refused(Refusal::Throttled { retry_after: Some(seconds(4)) })),
        (status(500, two, json!({})), refused(Refusal::SeveralPdbs)),
        (status(403, "terminating", cause("NamespaceTerminating")), refused(Refusal::NamespaceTerminating)),
        (status(403, rbac, json!({"kind": "pods"})), refused(Refusal::Forbidden(rbac.into()))),
        (status(403, "negative", budget.clone()), refused(Refusal::Failed("negative (403)".into()))),
        (status(409, "modified", budget), refused(Refusal::Failed("modified (409)".into()))),
        (plain(404, "no route"), refused(Refusal::Failed("no route (404)".into()))),
        (status(500, broken, json!({})), refused(Refusal::Webhook(broken.into()))),
    ];
    let webhook =
        |code| (status(code, denied, json!({"name": "db-0"})), refused(Refusal::Webhook(denied.into())));
    for (reply, expected) in answers.into_iter().chain([400, 403, 404, 409, 429].map(webhook)) {
        let (server, cluster) = Server::replying([reply]);
        assert_eq!(cluster.evict(&pod()).await, Ok(expected));
        assert_eq!(server.lines(), ["POST /api/v1/namespaces/shop/pods/db-0/eviction"]);
        assert_eq!(server.requests()[0].body["deleteOptions"], json!({"preconditions": {"uid": "old"}}));
    }
}

#[tokio::test(start_paused = true)]
async fn slow_evictions_are_bounded_and_leave_room_for_reads() {
    let (server, cluster) =
        Server::answering(
            |request| if request.line.starts_with("GET") { ok(node("a", 1)) } else { Reply::Silence },
        );
    let pod = pod();
    let (evictions, ()) =
        futures::join!(futures::future::join_all((0..300).map(|_| cluster.evict(&pod))), async {
            tokio::time::sleep(Duration::from_secs(1)).await;
            assert_eq!(server.requests().len(), 256);
            assert!(cluster.node("a").await.unwrap().is_some());
            assert_eq!(server.requests().len(), 257);
        });
    assert!(
        matches!(&evictions[0], Ok(Eviction::Refused(Refusal::Failed(why))) if why.ends_with("no answer in time"))
    );
}

#[tokio::test]
async fn a_delete_names_the_uid_never_skips_the_grace_period_and_spares_a_successor() {
    let (server, cluster) =
        Server::replying([status(409, "the UID in the precondition (old) does not match", json!({}))]);
    assert_eq!(cluster.delete_pod(&pod(), seconds(0)).await, Ok(Eviction::Gone));
    let options = &server.requests()[0].body;
    assert_eq!(
        (&options["preconditions"]["uid"], &options["gracePeriodSeconds"]),
        (&json!("old"), &json!(1))
    );
}
