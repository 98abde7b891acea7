use offramp_core::kubernetes::WorkloadRef;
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

async fn size(cluster: &impl Cluster, api_version: &str, kind: &str) -> Option<u32> {
    cluster.owner(&workload(api_version, kind)).await.unwrap().replicas
}

#[tokio::test]
async fn a_built_in_workload_takes_one_request_and_wants_no_pod_once_it_is_gone() {
    let spec = json!({"kind": "StatefulSet", "spec": {"replicas": 3, "minReadySeconds": 20}});
    let (server, cluster) = Server::replying([ok(spec), absent()]);
    let owner = cluster.owner(&workload("apps/v1", "StatefulSet")).await.unwrap();
    assert_eq!((owner.replicas, owner.min_ready.as_secs()), (Some(3), 20));
    assert_eq!(size(&cluster, "apps/v1", "StatefulSet").await, Some(0));
    assert!(server.lines()[0].contains("/apis/apps/v1/namespaces/shop/statefulsets/web"));
}

#[tokio::test]
async fn a_role_that_may_not_read_the_owner_still_gets_its_size() {
    let (server, cluster) = Server::replying([plain(403, "forbidden"), ok(json!({"spec": {"replicas": 3}}))]);
    assert_eq!(size(&cluster, "apps/v1", "Deployment").await, Some(3));
    assert!(server.lines()[1].contains("/deployments/web/scale"));
}

#[tokio::test]
async fn a_custom_resource_with_no_size_set_has_none() {
    let resources =
        json!({"resources": [{"name": "sets", "kind": "Set"}, {"name": "sets/scale", "kind": "Scale"}]});
    let unset = plain(500, "Internal error occurred: the spec replicas field \".spec.size\" does not exist");
    let (_server, cluster) = Server::replying([ok(resources), unset]);
    assert_eq!(size(&cluster, "db.example/v1", "Set").await, None);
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
    assert_eq!(size(&cluster, "db.example/v1", "Cluster").await, Some(2));
    assert!(server.lines()[1].contains("/apis/db.example/v1/namespaces/shop/clusters/web/scale"));
    for api_version in ["db.example/v1", "removed.example/v1", "a/../../b"] {
        assert_eq!(size(&cluster, api_version, "PodSet").await, None);
    }
    assert_eq!(server.lines().len(), 4);
}
