use offramp_core::objects::WorkloadRef;
use offramp_engine::Cluster;
use serde_json::json;

use crate::server::{Server, absent, ok, plain};

fn workload(api_version: &str, kind: &str) -> WorkloadRef {
    WorkloadRef {
        namespace: "shop".into(),
        kind: kind.into(),
        name: "web".into(),
        api_version: api_version.into(),
    }
}

#[tokio::test]
async fn a_built_in_workloads_size_takes_one_request_and_is_zero_once_it_is_gone() {
    let (server, cluster) =
        Server::replying([ok(json!({"spec": {"replicas": 3}})), ok(json!({"spec": {}})), absent()]);
    for expected in [3, 0, 0] {
        assert_eq!(cluster.desired_replicas(&workload("apps/v1", "StatefulSet")).await, Ok(Some(expected)));
    }
    assert!(server.lines()[0].contains("/apis/apps/v1/namespaces/shop/statefulsets/web/scale"));
}

#[tokio::test]
async fn an_operators_kind_is_found_by_discovery_and_may_have_no_scale() {
    let resources = [
        ("clusters", "Cluster"),
        ("clusters/status", "Cluster"),
        ("clusters/scale", "Scale"),
        ("podsets", "PodSet"),
    ];
    let discovery =
        || ok(json!({"resources": resources.map(|(name, kind)| json!({"name": name, "kind": kind}))}));
    let scale = ok(json!({"spec": {"replicas": 2}}));
    let (server, cluster) =
        Server::replying([discovery(), scale, discovery(), plain(404, "404 page not found")]);
    assert_eq!(cluster.desired_replicas(&workload("db.example/v1", "Cluster")).await, Ok(Some(2)));
    assert!(server.lines()[1].contains("/apis/db.example/v1/namespaces/shop/clusters/web/scale"));
    for api_version in ["db.example/v1", "removed.example/v1", "a/../../b"] {
        assert_eq!(cluster.desired_replicas(&workload(api_version, "PodSet")).await, Ok(None));
    }
    assert_eq!(server.lines().len(), 4);
}
