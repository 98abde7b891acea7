use futures::{StreamExt, future::join_all};
use offramp_core::InstanceId;
use offramp_engine::{Change, Cluster, Feed};
use serde_json::json;

use crate::server::{Server, absent, node, ok, page, plain, status};

#[tokio::test]
async fn a_list_follows_empty_pages_and_starts_again_when_it_expires() {
    let (server, cluster) = Server::replying([
        page(json!([node("stale", 9)]), "t1"),
        status(410, "too old", json!({})),
        page(json!([node("a", 1)]), "t2"),
        page(json!(null), "t3"),
        page(json!([node("b", 2)]), ""),
    ]);
    let names: Vec<_> = cluster.nodes(None).await.unwrap().into_iter().map(|node| node.name).collect();
    assert_eq!(names, ["a", "b"]);
    assert_eq!(
        server.lines()[2..4],
        ["GET /api/v1/nodes?limit=500", "GET /api/v1/nodes?limit=500&continue=t2"]
    );
}

#[tokio::test]
async fn neither_a_failed_page_nor_a_stray_answer_passes_for_a_complete_list() {
    assert!(Server::replying([page(json!([]), "t"), plain(500, "")]).1.pods_on("a").await.is_err());
    assert!(Server::replying([ok(json!({"kind": "Status", "metadata": {}}))]).1.pods_on("a").await.is_err());
}

#[tokio::test]
async fn a_page_is_followed_and_read_to_its_end_wherever_its_metadata_stands() {
    let (metadata, items) = (r#""metadata":{"continue":"t"}"#, format!(r#""items":[{}]"#, node("a", 1)));
    let nodes = async |first: String| {
        let (_, cluster) = Server::replying([plain(200, &first), page(json!([node("b", 2)]), "")]);
        cluster.nodes(None).await.map(|nodes| Vec::from_iter(nodes.into_iter().map(|node| node.name)))
    };
    for whole in [format!("{{{metadata},{items}}}"), format!("{{{items},{metadata}}}")] {
        assert_eq!(nodes(whole).await.unwrap(), ["a", "b"]);
    }
    for broken in [
        format!("{{{metadata},{items}"),
        format!("{{{metadata}}}"),
        format!("{{{items}}}"),
        format!(r#"{{"metadata":{{"continue":7}},{items}}}"#),
        format!(r#"{{"metadata":{{}},{items},{metadata}}}"#),
    ] {
        assert!(nodes(broken).await.unwrap_err().message.contains("cannot read the answer"));
    }
}

#[tokio::test]
async fn a_retirement_that_changes_again_while_it_is_read_has_all_listed_anew() {
    let record = |number, version: &str| json!({"metadata": {"name": InstanceId::numbered(number), "resourceVersion": version}});
    let all = |first| page((0..100).map(|it| record(it, if it == 0 { first } else { "1" })).collect(), "");
    let (server, cluster) =
        Server::replying([all("1"), all("2"), page(json!([record(0, "3")]), ""), all("4")]);
    cluster.retirements().await.unwrap();
    let records = cluster.retirements().await.unwrap();
    assert_eq!((records.len(), records[0].version.as_deref(), server.lines().len()), (100, Some("4"), 4));
}

#[tokio::test]
async fn a_guessed_name_counts_only_if_its_provider_id_agrees() {
    let (server, cluster) = Server::answering(|request| match request.line.as_str() {
        "GET /api/v1/nodes/reused" => ok(node("reused", 2)),
        "GET /api/v1/nodes/custom" => ok(node("custom", 1)),
        "GET /api/v1/nodes?limit=500" => page(json!([node("reused", 2), {"metadata": {"name": "new"}}]), "t"),
        "GET /api/v1/nodes?limit=500&continue=t" => page(json!([node("custom", 1)]), ""),
        _ => absent(),
    });
    let guesses = ["", "other", "reused"].map(String::from);
    let find = async |number| cluster.find_node(&InstanceId::numbered(number), &guesses).await.unwrap();
    assert_eq!(find(1).await.unwrap().name, "custom");
    let so_far = server.lines().len();
    assert_eq!(find(1).await.unwrap().name, "custom");
    assert_eq!(server.lines()[so_far..], ["GET /api/v1/nodes/custom"]);
    assert_eq!(find(3).await, None);
    assert_eq!(server.lines().last().unwrap(), "GET /api/v1/nodes?limit=500&continue=t");
}

#[tokio::test]
async fn searches_at_once_share_a_list_and_its_failure() {
    let ids: Vec<_> = (0..100).map(InstanceId::numbered).collect();
    for (reply, readable) in [(page(json!([]), ""), true), (plain(500, ""), false)] {
        let (server, cluster) = Server::replying([reply]);
        let found = join_all(ids.iter().map(|id| cluster.find_node(id, &[]))).await;
        assert!(found.iter().all(|result| result.is_ok() == readable));
        // The first list began before the others asked, so it proves nothing to them.
        assert_eq!(server.requests().len(), 2);
    }
}

#[tokio::test]
async fn drains_at_once_share_a_list_of_cordoned_nodes_that_began_after_they_asked() {
    let (server, cluster) = Server::replying([page(json!([]), ""), page(json!([node("a", 1)]), "")]);
    let found = join_all((0..10).map(|_| cluster.cordoned_nodes())).await;
    let counts = Vec::from_iter(found.into_iter().map(|nodes| nodes.unwrap().len()));
    assert_eq!((counts, server.requests().len()), (vec![0, 1, 1, 1, 1, 1, 1, 1, 1, 1], 2));
    cluster.cordoned_nodes().await.unwrap();
    assert_eq!(server.requests().len(), 3);
}

#[tokio::test]
async fn a_survey_finds_the_node_column_by_name_or_fails() {
    let owners = json!([{"kind": "DaemonSet", "name": "agent", "controller": true}]);
    let table = |column| {
        ok(json!({
            "metadata": {},
            "columnDefinitions": [{"name": "Restarts"}, {"name": column}],
            "rows": [
                {"cells": [0, "a"], "object": {"metadata": {"name": "web"}}},
                {"cells": [0, "b"], "object": {"metadata": {"name": "agent", "ownerReferences": owners}}},
            ],
        }))
    };
    let mut seen = Vec::new();
    let (_, cluster) = Server::replying([table("Node"), table("Host")]);
    cluster.survey_pods(&mut |pod| seen.push((pod.node, pod.belongs_to_node))).await.unwrap();
    assert_eq!(seen, [("a".to_owned(), false), ("b".to_owned(), true)]);
    assert!(cluster.survey_pods(&mut drop).await.is_err());
}

#[tokio::test]
async fn a_watch_starts_at_the_listed_version_and_fails_on_an_error_event() {
    let event =
        |kind| format!("{}\n", json!({"type": kind, "object": {"metadata": {"name": "p", "uid": "u"}}}));
    let (server, cluster) =
        Server::replying([plain(200, &["MODIFIED", "BOOKMARK", "DELETED", "ERROR"].map(event).concat())]);
    let changes: Vec<_> =
        cluster.watch(Feed::Pods { node: "a".into(), since: "7".into() }).await.unwrap().collect().await;
    assert!(matches!(&changes[..], [Ok(Change::Pod(_)), Ok(Change::PodGone { uid }), Err(_)] if uid == "u"));
    assert!(server.lines()[0].contains("spec.nodeName%3Da&watch=true&resourceVersion=7"));
}
