use offramp_core::{
    aws::Group,
    kubernetes::{Node, ObjectName, Owner, Pdb, Pod, PodPhase, Volume, ZONE_LABEL},
    minutes,
    policy::Policy,
    record::blocker::Reason,
};
use serde_json::json;

use super::{
    DrainCheck, Elsewhere, GroupInventory, Kind, Report, Risk, Storage, by_name,
    fixtures::{member_of, node, now, pdb, pod},
    groups,
};
use crate::golden::assert_draws;

fn check(nodes: &[Node], pods: &[Pod], pdbs: &[Pdb], policy: &Policy) -> Report {
    DrainCheck {
        pods,
        pdbs,
        storage: Storage::default(),
        elsewhere: Default::default(),
        policy,
        inventory: &GroupInventory::of_snapshot(),
        now: now(),
    }
    .check(&nodes.iter().collect::<Vec<_>>())
}

/// No successor can start beside it.
fn stateful(app: &str, on: u64) -> Pod {
    Pod { owner: Some(Owner { kind: "StatefulSet".into(), name: app.into() }), ..pod(app, on) }
}

fn reasons(report: &Report) -> Vec<Kind> {
    report.findings.iter().map(|finding| finding.reason).collect()
}

#[test]
fn findings_come_by_workload_and_worst_first_and_then_the_warnings() {
    let crashing =
        |on| Pod { ready: false, waiting_reason: Some("CrashLoopBackOff".into()), ..pod("cart", on) };
    let pods = [
        Pod { do_not_disrupt: Some("karpenter.sh/do-not-disrupt".into()), ..pod("backup", 1) },
        crashing(1),
        crashing(2),
        stateful("ledger", 2),
        Pod { owner: None, local_data: true, ..pod("debug\u{1b}[2J", 1) },
        Pod { grace: minutes(10), ..pod("queue", 2) },
    ];
    let report = check(
        &[node(1), node(2)],
        &pods,
        &[pdb("cart", 1, 0, 2), pdb("ledger", 1, 1, 1)],
        &Policy::default(),
    );
    assert_draws("check-findings.txt", |page| report.draw(page));
}

#[test]
fn pods_that_can_go_stay_behind_or_run_elsewhere_are_no_finding() {
    let pods = [
        pod("web", 1),
        pod("ledger", 2),
        Pod {
            owner: Some(Owner { kind: "DaemonSet".into(), name: "agent".into() }),
            local_data: true,
            ..pod("agent", 1)
        },
        Pod { phase: PodPhase::Succeeded, owner: None, ..pod("job", 1) },
    ];
    let pdbs = [pdb("web", 1, 1, 2), pdb("ledger", 1, 1, 1), pdb("agent", 1, 1, 1)];
    let report = check(&[node(1)], &pods, &pdbs, &Policy::default());
    assert_eq!((report.pods, report.findings.len(), report.warnings.len()), (1, 0, 0));
}

#[test]
fn a_pdb_without_a_status_is_judged_by_its_pods() {
    let uncounted = [Pdb { observed: false, ..pdb("web", 1, 0, 0) }];
    let of = |pods: &[Pod]| reasons(&check(&[node(1)], pods, &uncounted, &Policy::default()));
    assert_eq!(of(&[stateful("web", 1)]), [Kind::Blocker(Reason::PdbNeverAllows)]);
    assert_eq!(of(&[pod("web", 1), pod("web", 2)]), []);
}

#[test]
fn what_happens_next_follows_the_rules_of_the_nodes_group() {
    let policy =
        Policy::from_spec(&json!({"overrides": [{"groups": ["db"], "remedies": {"extraReplica": true}}]}))
            .unwrap();
    let web = [Pod { action: Some("Evict".into()), ..pod("web", 1) }];
    let next = |node| check(&[node], &web, &[pdb("web", 1, 1, 1)], &policy).findings.remove(0).next;
    let labels = [("eks.amazonaws.com/nodegroup".into(), "db".into())].into();
    assert!(next(Node { labels, ..node(1) }).starts_with("Offramp tries an extra replica"));
    assert!(next(node(1)).starts_with("a drain hangs"));
}

#[test]
fn what_happens_next_follows_the_pods_own_rule_for_last_call() {
    let rule = json!({"name": "ledger", "selector": {"matchLabels": {"app": "ledger"}}, "lastCall": false});
    let policy = Policy::from_spec(&json!({"workloads": [rule]})).unwrap();
    let next =
        |app| check(&[node(1)], &[stateful(app, 1)], &[pdb(app, 1, 1, 1)], &policy).findings.remove(0).next;
    assert!(next("ledger").ends_with("loses the pod with the machine"));
    assert!(next("web").ends_with("just before its deadline"));
}

#[test]
fn what_waits_for_do_not_disrupt_follows_what_is_annotated_and_the_state_of_the_node() {
    const KEY: &str = "karpenter.sh/do-not-disrupt";
    let backup = Pod { do_not_disrupt: Some(KEY.into()), ..pod("backup", 1) };
    let agent =
        Pod { owner: Some(Owner { kind: "DaemonSet".into(), name: "agent".into() }), ..backup.clone() };
    let annotated = Node { annotations: [(KEY.into(), "true".into())].into(), ..node(1) };
    let teardown = Policy { teardown_until: Some(now() + minutes(5)), ..Policy::default() };
    let (both, voluntary) = ("replacements and scale-ins wait;", "replacements wait;");
    for (node, pod, policy, expected) in [
        (node(1), backup.clone(), Policy::default(), both),
        (node(1), backup.clone(), teardown, voluntary),
        (node(1), agent, Policy::default(), voluntary),
        (annotated, pod("web", 1), Policy::default(), voluntary),
        (Node { conditions: Vec::new(), ..node(1) }, backup, Policy::default(), "nothing waits"),
    ] {
        let findings = check(&[node], &[pod], &[], &policy).findings;
        assert!(findings[0].next.starts_with(expected), "{} is not {expected}", findings[0].next);
    }
}

#[test]
fn a_long_grace_period_is_no_risk_on_a_node_known_to_be_on_demand() {
    let on_demand =
        Node { labels: [("karpenter.sh/capacity-type".into(), "on-demand".into())].into(), ..node(1) };
    let slow = [Pod { grace: minutes(5), ..pod("queue", 1) }];
    assert!(check(&[on_demand], &slow, &[], &Policy::default()).warnings.is_empty());
}

#[test]
fn a_misspelt_node_or_group_never_passes() {
    let nodes = [node(1), node(2)];
    let id = nodes[1].instance.as_ref().unwrap().to_string();
    assert_eq!(by_name(&[id.clone(), nodes[1].name.clone()], &nodes).unwrap(), [&nodes[1]]);
    assert!(by_name(&[id, "typo".into()], &nodes).unwrap_err().cause.starts_with("there is no node typo;"));
    assert!(groups::require_members("typo", &nodes, groups::labelled("typo", &nodes)).is_err());
}

#[test]
fn an_instance_id_means_its_live_node_whatever_the_order() {
    let former = Node { name: "former".into(), conditions: Vec::new(), ..node(1) };
    let id = [former.instance.as_ref().unwrap().to_string()];
    for nodes in [[former.clone(), node(1)], [node(1), former]] {
        assert_eq!(by_name(&id, &nodes).unwrap(), [&node(1)]);
    }
}

#[test]
fn overrides_go_by_the_instance_and_its_group_or_are_named_as_unmatched() {
    let policy = Policy::from_spec(&json!({"overrides": [
        {"tags": {"team": "data"}, "remedies": {"extraReplica": true}},
        {"groups": ["db"], "remedies": {"lastCall": false}},
    ]}))
    .unwrap();
    let facts = |inventory: &GroupInventory| {
        let remedies = inventory.rules(&policy, &node(1)).remedies;
        (remedies.extra_replica, remedies.last_call, inventory.undecided(&policy, &node(1)))
    };
    let db = Group { name: "db".into(), tags: [("team".into(), "data".into())].into(), ..Group::default() };
    assert_eq!(facts(&member_of(db)), (true, false, vec![]));
    assert_eq!(facts(&member_of(Group { name: "web".into(), ..Group::default() })), (false, true, vec![]));
    let mut unread = GroupInventory::unread("no credentials");
    assert_eq!(facts(&unread), (false, true, vec![0, 1]));
    unread.recorded.insert(node(1).instance.unwrap(), "db".into());
    assert_eq!(facts(&unread), (false, false, vec![0]));
    let unchecked = check(&[node(1)], &[], &[], &policy).unchecked;
    assert!(unchecked[0].contains("overrides[0]") && unchecked[0].contains("overrides[1]"), "{unchecked:?}");
}

fn warned(report: &Report) -> Vec<(Kind, &str)> {
    report.warnings.iter().map(|warning| (warning.reason, warning.workload.name.as_str())).collect()
}

#[test]
fn a_primary_that_a_replica_can_relieve_is_a_warning_and_a_lone_one_a_finding() {
    let instance = |role, on| Pod {
        owner: Some(Owner { kind: "Cluster".into(), name: "orders".into() }),
        owner_api_version: "postgresql.cnpg.io/v1".into(),
        ..pod(role, on)
    };
    let of = |pods: &[Pod]| check(&[node(1)], pods, &[pdb("primary", 1, 1, 1)], &Policy::default());
    let relieved = of(&[instance("primary", 1), instance("replica", 2)]);
    assert_eq!(
        (reasons(&relieved), warned(&relieved)),
        (vec![], vec![(Kind::Risk(Risk::AwaitsOperator), "orders")])
    );
    for others in [vec![], vec![instance("replica", 1)], vec![Pod { ready: false, ..instance("replica", 2) }]]
    {
        let alone = of(&[others, vec![instance("primary", 1)]].concat());
        assert_eq!(reasons(&alone), [Kind::Blocker(Reason::PdbNeverAllows)]);
    }
}

#[test]
fn a_pdb_that_cannot_sync_or_expects_a_failed_pod_never_opens() {
    let fix = |pods: &[Pod], pdb| {
        let mut report = check(&[node(1)], pods, &[pdb], &Policy::default());
        assert_eq!(reasons(&report), [Kind::Blocker(Reason::PdbNeverAllows)]);
        report.findings.remove(0).fix.unwrap()
    };
    let failed = Pod { phase: PodPhase::Failed, ready: false, ..stateful("web", 2) };
    assert!(fix(&[stateful("web", 1), failed], pdb("web", 1, 1, 2)).contains("maxUnavailable"));
    let unsynced = Pdb { sync_failure: Some("no scale".into()), allowed: 0, ..pdb("web", 1, 2, 2) };
    for pdb in [unsynced, pdb("web", 0, 0, 0)] {
        assert!(fix(&[pod("web", 1), pod("web", 2)], pdb).contains("minAvailable"));
    }
}

#[test]
fn an_annotation_counts_until_it_runs_out_and_on_a_node_agent_too() {
    let marked = |app, until| Pod {
        do_not_disrupt: Some("karpenter.sh/do-not-disrupt".into()),
        protected_until: until,
        ..pod(app, 1)
    };
    let agent = Pod {
        owner: Some(Owner { kind: "DaemonSet".into(), name: "recorder".into() }),
        ..marked("recorder", None)
    };
    let pods = [marked("new", Some(now() + minutes(1))), marked("old", Some(now() - minutes(1))), agent];
    let report = check(&[node(1)], &pods, &[], &Policy::default());
    assert_eq!(report.findings.iter().map(|it| &it.workload.name).collect::<Vec<_>>(), ["recorder", "new"]);
}

#[test]
fn a_zones_only_node_is_a_warning_and_replicas_on_one_node_are_none() {
    let in_zone =
        |number, zone: &str| Node { labels: [(ZONE_LABEL.into(), zone.into())].into(), ..node(number) };
    let pods = [
        pod("resolver", 1),
        Pod { node: Some(node(1).name), ..pod("resolver", 2) },
        Pod { claims: vec!["data".into()], ..pod("queue", 1) },
    ];
    let volumes =
        [Volume { claim: ObjectName::new("shop", "data"), zones: vec!["a".into()], ..Volume::default() }];
    let with = |other_zone, pdbs: &[Pdb]| {
        let nodes = [in_zone(1, "a"), in_zone(2, other_zone)];
        let elsewhere = Elsewhere { nodes: &nodes, volumes: &volumes, ..Elsewhere::default() };
        let (policy, inventory) = (&Policy::default(), &GroupInventory::of_snapshot());
        DrainCheck {
            pods: &pods,
            pdbs,
            storage: Storage::default(),
            elsewhere,
            policy,
            inventory,
            now: now(),
        }
        .check(&[&nodes[0]])
    };
    assert_eq!(warned(&with("b", &[])), [(Kind::Risk(Risk::OnlyNodeOfZone), "queue")]);
    assert_eq!(warned(&with("a", &[pdb("resolver", 1, 2, 2)])), []);
}
