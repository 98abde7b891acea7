//! `check` and `replay` on the same small snapshots: what the one foresees, the other does.

#![allow(clippy::unwrap_used)]

use serde_json::{Value, json};

use crate::snapshots::{node, none, object, on_snapshot, owned, pdb, pods, with};

/// The findings, the warnings after a `?`, and then the verdict and how far the workload dips.
fn check(objects: &[Value]) -> String {
    let check = on_snapshot("check node-1", objects);
    let report = check.json();
    let reasons = |list: &str, mark: &str| {
        Vec::from_iter(report[list].as_array().unwrap().iter().map(|it| format!("{mark}{}", it["reason"])))
    };
    assert_eq!(check.status, i32::from(report["findings"] != json!([])));
    let workload = &report["workloads"][0];
    let verdict = format!("{} {}", workload["verdict"], workload["lowestReady"]);
    [reasons("findings", ""), reasons("warnings", "?"), vec![verdict]].concat().join(" ").replace('"', "")
}

/// Whether a retirement by choice takes the node.
fn leaves(objects: &[Value]) -> bool {
    on_snapshot("replay health-retirement --node node-1", objects).json()["instances"][0]["outcome"]
        == "Drained"
}

#[track_caller]
fn assert_cases(cases: &[(Vec<Value>, &str, bool)]) {
    let found = cases.iter().map(|(objects, ..)| (check(objects), leaves(objects)));
    let expected = cases.iter().map(|(_, said, leaves)| ((*said).to_owned(), *leaves));
    assert_eq!(Vec::from_iter(found), Vec::from_iter(expected));
}

#[test]
fn replicas_dip_as_far_as_their_pdb_or_their_own_rollout_allows() {
    let deployment = |on: &[usize], owner| owned("Deployment", on, none(), owner);
    let quorum = || owned("StatefulSet", &[1, 1, 2], none(), none());
    let annotated = |action| {
        owned("Deployment", &[1], json!({"metadata.annotations": {"offramp/action": action}}), none())
    };
    assert_cases(&[
        (quorum(), "Paced 2", true),
        ([quorum(), pdb(json!({"spec.minAvailable": 1}))].concat(), "Paced 1", true),
        (pods("Cluster", &[1, 1, 2], none()), "Paced 2", true),
        (deployment(&[1; 8], none()), "Paced 6", true),
        (deployment(&[1; 4], json!({"spec.strategy.rollingUpdate.maxUnavailable": "100%"})), "Paced 1", true),
        (deployment(&[1], none()), "StartNewFirst 1", true),
        (deployment(&[1], json!({"spec.strategy.type": "Recreate"})), "Paced 0", true),
        (annotated("Evict"), "Paced 0", true),
        (annotated("Skipp"), "StartNewFirst 1", true),
        (
            [deployment(&[1], none()), pdb(json!({"spec.minAvailable": 1}))].concat(),
            "?PinnedByPdb StartNewFirst 1",
            true,
        ),
        (
            [deployment(&[1], none()), pdb(json!({"spec.maxUnavailable": 0}))].concat(),
            "PdbNeverAllows Paced 1",
            false,
        ),
    ]);
}

#[test]
fn a_pinned_replica_still_fails_the_check_of_a_group_that_eks_updates() {
    let managed = with(node(1), json!({"metadata.labels": {"eks.amazonaws.com/nodegroup": "general"}}));
    let objects =
        [owned("Deployment", &[1], none(), none()), pdb(json!({"spec.minAvailable": 1})), vec![managed]];
    assert_eq!(check(&objects.concat()), "PdbNeverAllows StartNewFirst 1");
}

#[test]
fn what_would_not_be_run_again_is_named_and_keeps_its_node() {
    let once = || json!({"spec.restartPolicy": "Never"});
    let job = |on: &[usize], limit| owned("Job", on, once(), json!({"spec.backoffLimit": limit}));
    assert_cases(&[
        (job(&[1], 0), "?MustFinish NotRunAgain 1", false),
        (job(&[1, 1], 1), "?MustFinish NotRunAgain 2", false),
        (job(&[1, 2], 1), "Evict 1", true),
        (pods("Workflow", &[1], once()), "?MustFinish NotRunAgain 1", false),
        (pods("", &[1], none()), "NotRunAgain NotRunAgain 1", false),
        (pods("", &[1], json!({"metadata.annotations": {"offramp/action": "Evict"}})), "Evict 0", true),
    ]);
}

#[test]
fn a_pod_that_no_other_node_can_take_is_a_finding_and_keeps_its_node() {
    let placed = |changes| owned("Deployment", &[1], changes, none());
    let term = |term| {
        placed(
            json!({"spec.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms": [term]}),
        )
    };
    let among = |key, names: &[&str]| json!([{"key": key, "operator": "In", "values": names}]);
    assert_cases(&[
        (
            placed(json!({"spec.nodeSelector": {"kubernetes.io/hostname": "node-1"}})),
            "NoRoom StartNewFirst 1",
            false,
        ),
        (term(json!({"matchFields": among("metadata.name", &["node-1"])})), "NoRoom StartNewFirst 1", false),
        (
            term(json!({"matchExpressions": among("kubernetes.io/hostname", &["node-1", "gone"])})),
            "NoRoom StartNewFirst 1",
            false,
        ),
        (
            term(json!({"matchExpressions": among("kubernetes.io/hostname", &["node-1", "node-2"])})),
            "StartNewFirst 1",
            true,
        ),
    ]);
}

#[test]
fn a_stateful_sets_directory_is_a_local_volume_and_a_pods_own_scratch_disk_is_none() {
    let mounting = |kind, is_read_only| {
        let mounts = json!([{"name": "app", "volumeMounts": [{"name": "data", "mountPath": "/data", "readOnly": is_read_only}]}]);
        owned(
            kind,
            &[1],
            json!({"spec.volumes": [{"name": "data", "hostPath": {"path": "/mnt/ledger"}}], "spec.containers": mounts}),
            none(),
        )
    };
    let on_disk = |kind, source| {
        let here = json!([{"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["node-1"]}]}]);
        let volume =
            json!({"spec.local.path": "/mnt/disk", "spec.nodeAffinity.required.nodeSelectorTerms": here});
        let disk = vec![
            object("PersistentVolume", "disk", volume),
            object("PersistentVolumeClaim", "app-0-data", json!({"spec.volumeName": "disk"})),
        ];
        [owned(kind, &[1], json!({"spec.volumes": [with(json!({"name": "data"}), source)]}), none()), disk]
            .concat()
    };
    assert_cases(&[
        (mounting("StatefulSet", false), "LocalVolume Paced 0", false),
        (mounting("StatefulSet", true), "Paced 0", true),
        (mounting("Deployment", false), "StartNewFirst 1", true),
        (on_disk("Deployment", json!({"ephemeral": {}})), "StartNewFirst 1", true),
        (on_disk("StatefulSet", json!({"ephemeral": {}})), "Paced 0", true),
        (
            on_disk("StatefulSet", json!({"persistentVolumeClaim.claimName": "app-0-data"})),
            "LocalVolume Paced 0",
            false,
        ),
    ]);
}

#[test]
fn a_pending_revision_a_missing_readiness_gate_and_a_spread_that_counts_the_old_pod_are_warnings() {
    let updated = |kind, revision, partition| {
        owned(
            kind,
            &[1, 2],
            none(),
            json!({"status.updateRevision": revision, "spec.updateStrategy.rollingUpdate.partition": partition}),
        )
    };
    let balanced = |target, selected, of_pods| {
        let binding = object(
            "TargetGroupBinding",
            "web",
            json!({"spec.targetType": target, "spec.serviceRef.name": "web"}),
        );
        [
            owned("Deployment", &[1, 2], of_pods, none()),
            vec![binding, object("Service", "web", json!({"spec.selector": {"app": selected}}))],
        ]
        .concat()
    };
    let gate = |kind| json!({"spec.readinessGates": [{"conditionType": kind}]});
    let spread = |changes, least| {
        let usual = json!({"maxSkew": 1, "topologyKey": "host", "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {"matchLabels": {"app": "app"}}});
        let of_pods = json!({"spec.topologySpreadConstraints": [with(usual, changes)]});
        [owned("Deployment", &[1, 2, 3], of_pods, none()), pdb(json!({"spec.minAvailable": least}))].concat()
    };
    for (objects, warning, is_expected) in [
        (updated("StatefulSet", "app-new", 0), "?PendingRevision", true),
        (updated("CloneSet", "app-new", 0), "?PendingRevision", true),
        (updated("StatefulSet", "app-old", 0), "?PendingRevision", false),
        (updated("StatefulSet", "app-new", 1), "?PendingRevision", false),
        (balanced("ip", "app", none()), "?NoReadinessGate", true),
        (balanced("ip", "app", gate("example.com/warm")), "?NoReadinessGate", true),
        (balanced("ip", "app", gate("target-health.elbv2.k8s.aws/web")), "?NoReadinessGate", false),
        (balanced("ip", "other", none()), "?NoReadinessGate", false),
        (balanced("instance", "app", none()), "?NoReadinessGate", false),
        (spread(none(), 3), "?SkewedBySuccessor", true),
        (spread(json!({"matchLabelKeys": ["pod-template-hash"]}), 3), "?SkewedBySuccessor", false),
        (spread(json!({"whenUnsatisfiable": "ScheduleAnyway"}), 3), "?SkewedBySuccessor", false),
        (spread(none(), 2), "?SkewedBySuccessor", false),
    ] {
        assert_eq!(check(&objects).contains(warning), is_expected, "{warning} for {objects:?}");
    }
}

#[test]
fn a_snapshot_without_owners_says_what_it_assumes() {
    let alone = [pods("Deployment", &[1], none()), vec![json!({"kind": "PodDisruptionBudgetList"})]].concat();
    assert_eq!((check(&alone), leaves(&alone)), ("StartNewFirst 1".into(), true));
    assert!(on_snapshot("check", &alone).json()["assumed"].to_string().contains("Deployment shop/app"));
    assert!(on_snapshot("replay scale-in", &alone).stderr.contains("assumed"));
    assert_eq!(
        on_snapshot("check", &owned("Deployment", &[1], none(), none())).json()["assumed"],
        Value::Null
    );
}

#[test]
fn pods_take_the_room_that_is_left_one_after_another() {
    let large = json!({"spec.containers": [{"name": "app", "resources": {"requests": {"cpu": "1500m"}}}]});
    let report = on_snapshot("check node-1", &owned("Deployment", &[1, 1, 2, 2, 3], large, none())).json();
    assert_eq!((&report["workloads"][0]["podsWithoutRoom"], &report["findings"]), (&json!(1), &json!([])));
}

#[test]
fn a_null_is_an_absent_field() {
    let of_pods = json!({"metadata.uid": null, "spec.volumes": [{"name": null}]});
    let objects = owned("Deployment", &[1], of_pods, json!({"spec.paused": null}));
    assert_eq!(
        check(&[objects, vec![with(node(1), json!({"spec.unschedulable": null}))]].concat()),
        "StartNewFirst 1"
    );
}

#[test]
fn a_template_that_names_its_node_is_a_finding_and_keeps_that_node() {
    let naming = |kind, node| owned(kind, &[1], none(), json!({"spec.template.spec.nodeName": node}));
    assert_cases(&[
        (naming("Deployment", "node-1"), "PodsKeepReturning StartNewFirst 1", false),
        (naming("StatefulSet", "node-1"), "PodsKeepReturning Paced 0", false),
        (naming("Deployment", ""), "StartNewFirst 1", true),
    ]);
    assert_eq!(check(&naming("Job", "node-1")), "?IgnoresCordon Evict 0");
}

#[test]
fn a_pod_that_tolerates_the_cordon_is_a_warning_and_comes_back_to_the_emptiest_node() {
    let requesting = |cpu| json!([{"name": "app", "resources": {"requests": {"cpu": cpu}}}]);
    let busy = |number: usize| {
        let changes = json!({"metadata.name": format!("busy-{number}"), "spec.containers": requesting("3")});
        pods("DaemonSet", &[number], changes)
    };
    for (toleration, returns) in [
        (json!({"operator": "Exists"}), true),
        (json!({"operator": "Exists", "effect": "NoSchedule"}), true),
        (json!({"operator": "Exists", "key": "node.kubernetes.io/unschedulable"}), true),
        (json!({"operator": "Exists", "effect": "NoExecute"}), false),
        (json!({"operator": "Exists", "key": "CriticalAddonsOnly"}), false),
    ] {
        let of_pods = json!({"spec.tolerations": [toleration], "spec.containers": requesting("200m")});
        let objects = [owned("Deployment", &[1], of_pods, none()), busy(2), busy(3)].concat();
        assert_eq!(check(&objects).contains("?IgnoresCordon"), returns, "{toleration}");
        // Any other pod shuns the node for Offramp's own soft taint.
        if toleration == json!({"operator": "Exists"}) || !returns {
            let story = on_snapshot("replay scale-in --node node-1", &objects).stdout;
            assert_eq!(story.contains("keep coming back"), returns, "{toleration}: {story}");
        }
    }
}

#[test]
fn a_pod_that_counts_as_a_daemon_sets_stays_on_its_node() {
    let marked = |value| {
        pods(
            "",
            &[1],
            json!({"metadata.annotations": {"cluster-autoscaler.kubernetes.io/daemonset-pod": value}}),
        )
    };
    assert_cases(&[
        (marked("true"), "null null", true),
        (marked("false"), "NotRunAgain NotRunAgain 1", false),
    ]);
    let story = on_snapshot("replay scale-in --node node-1", &marked("true")).json();
    assert_eq!(story["instances"][0]["pods"], json!({"total": 0, "evicted": 0, "deleted": 0, "lost": 0}));
}

#[test]
fn only_a_finalizer_that_has_kept_a_pod_past_its_time_holds_a_drain_and_either_is_named() {
    let finalized = |deleted_at: Value| {
        let changes =
            json!({"metadata.finalizers": ["shop.example/backup"], "metadata.deletionTimestamp": deleted_at});
        owned("StatefulSet", &[1], changes, none())
    };
    let (stuck, running) = (finalized(json!("2025-12-31T00:00:00Z")), finalized(Value::Null));
    assert_cases(&[(stuck.clone(), "Finalizer null null", false), (running.clone(), "Paced 0", true)]);
    let replay = |objects| on_snapshot("replay scale-in --node node-1", objects);
    assert!(replay(&stuck).stdout.contains("held by the finalizer shop.example/backup"));
    assert!(replay(&running).stderr.contains("shop.example/backup"));
}

#[test]
fn nobody_is_told_to_loosen_a_pdb_that_is_closed_on_purpose() {
    let owner = |kind: &str, version: &str, name: &str| json!({"metadata.ownerReferences": [{"apiVersion": version, "kind": kind, "name": name, "controller": true}]});
    let closed = |changes| vec![with(pdb(changes).remove(0), json!({"spec.minAvailable": 1}))];
    let unsynced = json!({"status.conditions": [{"type": "DisruptionAllowed", "reason": "SyncFailed"}]});
    let (of_database, game) =
        (owner("Database", "db.example/v1", "orders"), owner("GameServer", "agones.dev/v1", "app-0"));
    for (objects, list, words) in [
        (
            [owned("StatefulSet", &[1], none(), none()), closed(of_database.clone())],
            "findings",
            "its owner, Database orders, has closed it and would undo an edit",
        ),
        ([owned("Deployment", &[1], none(), none()), closed(of_database)], "warnings", "PinnedByPdb"),
        ([pods("", &[1], game.clone()), closed(none())], "findings", "it guards GameServer app-0"),
        ([pods("", &[1], game), closed(unsynced)], "findings", "it guards GameServer app-0"),
    ] {
        let said = on_snapshot("check", &objects.concat()).json()[list][0].to_string();
        assert!(said.contains(words) && said.contains("leave the PDB as it is"), "{said}");
        assert!(!said.contains("maxUnavailable") && !said.contains("give the PDB"), "{said}");
    }
    let longhorn = pods("", &[1], owner("InstanceManager", "longhorn.io/v1beta2", "app-0"));
    assert_eq!(check(&[longhorn, closed(none())].concat()), "?AwaitsOperator Paced 1");
}

#[test]
fn a_pdb_that_selects_nothing_and_a_grace_period_that_outlasts_a_hook_are_warnings() {
    let guarded = |changes| [owned("Deployment", &[1, 2], none(), none()), pdb(changes)].concat();
    let slow = |seconds: u32, deadline| {
        let policy = json!({"kind": "RetirementPolicy", "metadata": {"name": "default"}, "spec": {"drain": {"hookDeadline": deadline}}});
        let of_pods = json!({"spec.terminationGracePeriodSeconds": seconds});
        [owned("Deployment", &[1, 2], of_pods, none()), vec![policy]].concat()
    };
    for (objects, warning, is_expected) in [
        (guarded(json!({"spec.selector.matchLabels.app": "ap"})), "PdbSelectsNothing", true),
        (guarded(json!({"spec.selector": null})), "PdbSelectsNothing", true),
        (guarded(json!({"metadata.namespace": "default"})), "PdbSelectsNothing", true),
        (guarded(json!({"spec.selector": {}})), "PdbSelectsNothing", false),
        (slow(7200, "1h"), "OutlastsHook", true),
        (slow(7200, "3h"), "OutlastsHook", false),
        (slow(600, "1h"), "OutlastsHook", false),
    ] {
        let check = on_snapshot("check", &objects);
        assert_eq!((check.status, check.stdout.contains(warning)), (0, is_expected), "{objects:?}");
    }
}
