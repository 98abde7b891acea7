use offramp_core::{
    account::Group,
    blocker::Reason,
    minutes,
    objects::{Node, Owner, Pdb, Pod, PodPhase},
    policy::Policy,
};
use serde_json::json;

use super::{
    DrainCheck, Inventory, Report, Storage, by_name,
    findings::Kind,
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
        inventory: &Inventory::of_snapshot(),
        now: now(),
    }
    .check(&nodes.iter().collect::<Vec<_>>())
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
        pod("ledger", 2),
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
    assert_eq!(of(&[pod("web", 1)]), [Kind::Blocker(Reason::PdbNeverAllows)]);
    assert_eq!(of(&[pod("web", 1), pod("web", 2)]), []);
}

#[test]
fn what_happens_next_follows_the_rules_of_the_nodes_group() {
    let policy =
        Policy::from_spec(&json!({"overrides": [{"groups": ["db"], "remedies": {"extraReplica": true}}]}))
            .unwrap();
    let next =
        |node| check(&[node], &[pod("web", 1)], &[pdb("web", 1, 1, 1)], &policy).findings.remove(0).next;
    let labels = [("eks.amazonaws.com/nodegroup".into(), "db".into())].into();
    assert!(next(Node { labels, ..node(1) }).starts_with("Offramp tries an extra replica"));
    assert!(next(node(1)).starts_with("a drain hangs"));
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
    assert_eq!(by_name(&[id, "typo".into()], &nodes).unwrap_err().cause, "there is no node typo");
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
    let facts = |inventory: &Inventory| {
        let remedies = inventory.rules(&policy, &node(1)).remedies;
        (remedies.extra_replica, remedies.last_call, inventory.undecided(&policy, &node(1)))
    };
    let db = Group { name: "db".into(), tags: [("team".into(), "data".into())].into(), ..Group::default() };
    assert_eq!(facts(&member_of(db)), (true, false, vec![]));
    assert_eq!(facts(&member_of(Group { name: "web".into(), ..Group::default() })), (false, true, vec![]));
    let mut unread = Inventory::unread("no credentials");
    assert_eq!(facts(&unread), (false, true, vec![0, 1]));
    unread.recorded.insert(node(1).instance.unwrap(), "db".into());
    assert_eq!(facts(&unread), (false, false, vec![0]));
    let unchecked = check(&[node(1)], &[], &[], &policy).unchecked;
    assert!(unchecked[0].contains("overrides[0]") && unchecked[0].contains("overrides[1]"), "{unchecked:?}");
}
