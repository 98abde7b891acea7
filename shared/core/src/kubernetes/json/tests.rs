use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Json, PersistentVolume, quantity::thousandths};
use crate::{
    Amount, Labels,
    kubernetes::{Deployment, Node, NodePool, ObjectName, Pdb, Pod, Taint},
    minutes,
    record::Retirement,
    seconds,
};

fn read<T>(value: Value) -> T
where
    Json<T>: DeserializeOwned,
{
    serde_json::from_value::<Json<T>>(value).unwrap().0
}

#[test]
fn quantities_are_read_in_every_notation() {
    for (text, amount) in
        [("2", 2_000), ("500m", 500), ("1.5Ki", 1_536_000), ("1e3", 1_000_000), ("9Ei", i64::MAX)]
    {
        assert_eq!(thousandths(text), Some(amount), "{text}");
    }
    assert_eq!((thousandths("lots"), thousandths("inf")), (None, None));
}

#[test]
fn a_node_keeps_what_is_used_and_drops_other_annotations() {
    let node: Node = read(json!({
        "metadata": {"name": "a", "creationTimestamp": null, "annotations": {"offramp/retire": "why", "x": "y"}},
        "spec": {"providerID": "aws:///eu-west-1a/i-0aaaa1111bbbb2222", "taints": null},
        "status": {
            "conditions": [{"type": "Ready", "status": "Unknown", "lastTransitionTime": "2026-01-02T03:04:05Z"}],
            "allocatable": {"cpu": 2, "hugepages-1Gi": "0"},
            "nodeInfo": {"bootID": ""},
        },
    }));
    assert_eq!(node.instance.as_ref().unwrap().as_str(), "i-0aaaa1111bbbb2222");
    assert_eq!(node.annotations, Labels::from([("offramp/retire".into(), "why".into())]));
    assert_eq!(node.silent_since(), "2026-01-02T03:04:05Z".parse().ok());
    assert_eq!((node.allocatable, node.boot_id), ([("cpu".into(), 2_000)].into(), None));
}

#[test]
fn a_pod_is_read_with_its_deployment_claims_and_requests() {
    let cpu = |amount: &str| json!({"requests": {"cpu": amount}});
    let pod: Pod = read(json!({
        "metadata": {
            "name": "web-5d8-x", "namespace": "shop", "labels": {"pod-template-hash": "5d8"},
            "ownerReferences": [{"kind": "ReplicaSet", "name": "web-5d8", "controller": true}],
        },
        "spec": {
            "volumes": [
                {"name": "data", "persistentVolumeClaim": {"claimName": "db"}},
                {"name": "scratch", "ephemeral": {}},
                {"name": "shm", "emptyDir": {"medium": "Memory"}},
            ],
            "tolerations": [{"key": "gpu", "operator": "Exists"}, {"key": "team", "value": "a"}],
            "containers": [{"resources": cpu("1")}],
            "initContainers": [{"resources": cpu("200m"), "restartPolicy": "Always"}, {"resources": cpu("1100m")}],
        },
        "status": {"phase": "Running", "containerStatuses": [{"state": {"waiting": {"reason": "CrashLoopBackOff"}}}]},
    }));
    assert_eq!(pod.owner.unwrap().to_string(), "Deployment web");
    assert_eq!((pod.claims, pod.local_data), (vec!["db".into(), "web-5d8-x-scratch".into()], false));
    assert_eq!((pod.grace, pod.waiting_reason.as_deref()), (seconds(30), Some("CrashLoopBackOff")));
    assert_eq!(pod.placement.requests["cpu"], 1_300);
    let tolerates = |key: &str, value: &str| {
        pod.placement.tolerates(&Taint { key: key.into(), value: Some(value.into()), ..Taint::default() })
    };
    assert_eq!([tolerates("gpu", "x"), tolerates("team", "a"), tolerates("team", "b")], [true, true, false]);
}

#[test]
fn an_absurd_grace_period_leaves_the_pod_terminating_and_dates_in_range() {
    let pod: Pod = read(json!({
        "metadata": {"name": "p", "deletionTimestamp": "318857-05-20T17:46:39Z"},
        "spec": {"terminationGracePeriodSeconds": i64::MAX},
    }));
    assert!(pod.stops_by.unwrap().checked_add(pod.grace).is_ok());
}

#[test]
fn a_pdb_selector_is_absent_empty_or_read_as_widely_as_it_can_be() {
    let pod: Pod = read(json!({"metadata": {"name": "p"}}));
    let pdb = |spec: Value| {
        read::<Pdb>(json!({"metadata": {"name": "b"}, "spec": spec, "status": {"disruptionsAllowed": -1}}))
    };
    assert!(!pdb(json!({})).covers(&pod));
    assert!(pdb(json!({"selector": {}})).covers(&pod));
    assert!(
        !pdb(json!({"selector": {"matchExpressions": [{"key": "a", "operator": "Exists"}]}})).covers(&pod)
    );
    assert!(pdb(json!({"selector": {"matchExpressions": [{"key": "a", "operator": "Novel"}]}})).covers(&pod));
    let strict = pdb(json!({"maxUnavailable": 0, "minAvailable": "100%"}));
    assert_eq!(
        (strict.max_unavailable, strict.min_available),
        (Some(Amount::Count(0)), Some(Amount::Percent(100)))
    );
    assert_eq!(strict.allowed, 0);
}

#[test]
fn a_volume_is_tied_to_zones_only_if_every_term_names_one() {
    let zone = json!({"matchExpressions": [{"key": "topology.ebs.csi.aws.com/zone", "operator": "In", "values": ["a"]}]});
    let volume = |terms: Value| {
        let spec = json!({"accessModes": ["ReadWriteOnce"], "nodeAffinity": {"required": {"nodeSelectorTerms": terms}}});
        read::<PersistentVolume>(json!({"metadata": {"name": "v"}, "spec": spec}))
            .bound_to(ObjectName::default())
    };
    assert_eq!((volume(json!([zone])).zones, volume(json!([zone])).single_writer), (vec!["a".into()], true));
    assert!(volume(json!([zone, {}])).zones.is_empty());
}

#[test]
fn a_deployment_rolls_out_while_an_old_replica_is_left_but_not_while_it_grows() {
    let rolling = |status: Value| {
        read::<Deployment>(json!({"metadata": {"name": "d"}, "spec": {"replicas": 2}, "status": status}))
            .rolling_out
    };
    assert!(rolling(json!({"replicas": 2, "updatedReplicas": 1})));
    assert!(!rolling(json!({"replicas": 1, "updatedReplicas": 1})));
}

#[test]
fn a_pool_budget_with_an_unreadable_duration_always_applies() {
    let budgets = json!([{"nodes": "0", "schedule": "@daily", "duration": "1h30m0s"}, {"schedule": "@daily", "duration": "?"}]);
    let pool: NodePool =
        read(json!({"metadata": {"name": "p"}, "spec": {"disruption": {"budgets": budgets}}}));
    assert_eq!(pool.budgets[0].duration, Some(minutes(90)));
    assert_eq!((pool.budgets[1].nodes.as_str(), &pool.budgets[1].schedule), ("10%", &None));
}

#[test]
fn a_retirement_survives_an_odd_request_and_a_newer_blocker_but_not_an_unknown_cause() {
    assert_eq!(read::<Option<Retirement>>(json!({"metadata": {"name": "my-node"}})), None);
    let metadata = json!({"name": "i-0aaaa1111bbbb2222"});
    let record: Option<Retirement> = read(json!({
        "metadata": metadata,
        "spec": {"requestedAt": "9999-12-31T23:59:59Z"},
        "status": {"blockers": [{"reason": "Novel"}, {"reason": "Paused"}]},
    }));
    assert_eq!(
        record.map(|record| (record.spec.requested_at, record.status.blockers.len())),
        Some((None, 1))
    );
    let unknown = json!({"metadata": metadata, "status": {"causes": [{"kind": "Novel"}]}});
    let error =
        serde_json::from_value::<Json<Option<Retirement>>>(unknown).unwrap().0.unwrap().unreadable.unwrap();
    assert!(error.starts_with("status.causes[0].kind"), "{error}");
}

#[test]
fn a_pods_protection_is_read_in_each_form_that_karpenter_and_the_autoscaler_take() {
    let (karpenter, autoscaler) =
        ("karpenter.sh/do-not-disrupt", "cluster-autoscaler.kubernetes.io/safe-to-evict");
    let started: jiff::Timestamp = "2026-01-02T03:00:00Z".parse().unwrap();
    // Whether it is protected 89 and 91 minutes after its start.
    for (key, value, start, expected) in [
        (karpenter, "true", Some(started), [true, true]),
        (karpenter, "1h30m", Some(started), [true, false]),
        (karpenter, "1.5h", Some(started), [true, false]),
        (karpenter, "1h30m", None, [true, true]),
        (karpenter, "soon", Some(started), [false, false]),
        (karpenter, "-5m", Some(started), [false, false]),
        (autoscaler, "on-completion", Some(started), [true, true]),
        (autoscaler, "true", Some(started), [false, false]),
    ] {
        let pod: Pod = read(
            json!({"metadata": {"name": "a", "annotations": {key: value}}, "status": {"startTime": start}}),
        );
        assert_eq!(
            [89, 91].map(|age| pod.protected_by(started + crate::minutes(age)).is_some()),
            expected,
            "{value}"
        );
    }
}

#[test]
fn only_a_directory_that_a_stateful_sets_pod_writes_to_keeps_data_on_the_node() {
    for (kind, source, read_only, expected) in [
        ("StatefulSet", json!({"path": "/mnt/ledger"}), false, true),
        ("StatefulSet", json!({"path": "/devices", "type": "DirectoryOrCreate"}), false, true),
        ("StatefulSet", json!({"path": "/mnt/ledger"}), true, false),
        ("StatefulSet", json!({"path": "/opt/agent.sock", "type": "Socket"}), false, false),
        ("StatefulSet", json!({"path": "/var/run/datadog"}), false, false),
        ("StatefulSet", json!({"path": "/etc/localtime"}), false, false),
        ("ReplicaSet", json!({"path": "/mnt/cache"}), false, false),
    ] {
        let owner = json!({"kind": kind, "name": "ledger", "controller": true});
        let container = json!({"volumeMounts": [{"name": "data", "readOnly": read_only}]});
        let pod: Pod = read(json!({
            "metadata": {"namespace": "shop", "name": "ledger-0", "ownerReferences": [owner]},
            "spec": {"volumes": [{"name": "data", "hostPath": source}], "containers": [container]},
        }));
        assert_eq!(pod.data_on_node().count(), usize::from(expected), "{kind} {source}");
    }
}

#[test]
fn an_init_container_runs_beside_the_sidecars_before_it_and_a_sidecars_sleep_counts() {
    let asking = |cpu: &str| json!({"resources": {"requests": {"cpu": cpu}}});
    let sleeping = |seconds: u32| json!({"preStop": {"sleep": {"seconds": seconds}}});
    let (mut sidecar, mut init) = (asking("300m"), asking("2"));
    (sidecar["restartPolicy"], sidecar["lifecycle"]) = (json!("Always"), sleeping(20));
    init["lifecycle"] = sleeping(90);
    for (order, cpu) in [([&sidecar, &init], 2_300), ([&init, &sidecar], 2_000)] {
        let spec = json!({"containers": [asking("1")], "initContainers": order});
        let pod: Pod = read(json!({"metadata": {"name": "web"}, "spec": spec}));
        assert_eq!((pod.placement.requests["cpu"], pod.pre_stop_sleep), (cpu, Some(seconds(20))));
    }
}
