use offramp_core::{
    Labels,
    kubernetes::{ObjectName, Owner, Pod, Selector, Volume},
    policy::pause::Pause,
};

use super::*;
use crate::commands::empty::{Empties, EmptyCheck};

#[derive(Default)]
struct Cluster {
    nodes: Vec<Node>,
    occupied: Vec<String>,
    pods: Vec<Pod>,
    volumes: Vec<Volume>,
    pauses: Vec<Pause>,
    records: Option<Vec<Retirement>>,
}

#[cfg(test)]
impl Cluster {
    fn empties(&self, policy: serde_json::Value) -> Empties {
        let policy = &Policy::from_spec(&policy).unwrap();
        let check = EmptyCheck {
            nodes: &self.nodes,
            occupied: &self.occupied.iter().cloned().collect(),
            preview: fleet::Preview::new(now(), policy, &self.nodes, &self.pods, &self.volumes, &self.pauses),
            inventory: &GroupInventory::default(),
            records: self.records.as_deref(),
            policy,
        };
        check.empties()
    }

    /// A line for each node.
    fn reasons(&self, policy: serde_json::Value) -> Vec<String> {
        let of_node = |node: &serde_json::Value| {
            let blockers = node["blockers"].as_array().unwrap().iter();
            Vec::from_iter(blockers.map(|blocker| blocker["reason"].as_str().unwrap())).join(", ")
        };
        json!(self.empties(policy))["empty"].as_array().unwrap().iter().map(of_node).collect()
    }
}

fn acting() -> serde_json::Value {
    json!({"empty": {"mode": "Act"}})
}

fn not_due(number: u64) -> Retirement {
    queued(number, CauseKind::Empty, Blocker::new(Reason::NotDue).then(Step::Start, now() + minutes(4)))
}

#[test]
fn empty_names_every_switch_that_is_off_and_what_else_would_hold_a_node() {
    let marked = Node { annotations: [("offramp/do-not-disrupt".into(), "true".into())].into(), ..node(2) };
    let nodes = vec![node(1), marked, node(3), Node { instance: None, ..node(4) }];
    let cluster = Cluster { nodes, occupied: vec![node(3).name], ..Cluster::default() };
    assert_draws("empty-uninstalled.txt", |page| cluster.empties(json!({})).draw(page, now()));
}

#[test]
fn empty_goes_by_the_sweeps_records() {
    let mut leaving = record(3, CauseKind::Empty);
    (leaving.status.started_at, leaving.status.phase) = (Some(now()), Phase::Draining);
    let at_minimum = queued(2, CauseKind::Empty, Blocker::new(Reason::MinimumSize).about("workers"));
    let records = Some(vec![not_due(1), at_minimum, leaving]);
    let cluster = Cluster { nodes: [1, 2, 3].map(node).into(), records, ..Cluster::default() };
    assert_draws("empty-acting.txt", |page| cluster.empties(acting()).draw(page, now()));
}

#[test]
fn empty_names_a_local_volume_and_leaves_out_the_former_node_of_a_busy_instance() {
    let labels = Labels::from([("kubernetes.io/hostname".into(), node(1).name)]);
    let volume = Volume {
        claim: ObjectName::new("shop", "archive"),
        node_affinity: vec![Selector::of(&labels)],
        on_host: true,
        ..Volume::default()
    };
    let former = Node { name: "former".into(), conditions: Vec::new(), ..node(2) };
    let cluster = Cluster {
        nodes: vec![Node { labels, ..node(1) }, node(2), former],
        occupied: vec![node(2).name],
        volumes: vec![volume],
        records: Some(Vec::new()),
        ..Cluster::default()
    };
    assert_draws("empty-local-volume.txt", |page| cluster.empties(acting()).draw(page, now()));
}

#[test]
fn empty_promises_no_removal_that_something_holds_once_the_node_is_due() {
    let window = json!([{"days": ["Sat"], "start": "03:00", "duration": "1h", "causes": ["Empty"]}]);
    for records in [vec![], vec![not_due(1)]] {
        let mut cluster = Cluster { nodes: vec![node(1)], records: Some(records), ..Cluster::default() };
        for (policy, expected) in [
            (acting(), "NotDue"),
            (json!({"empty": {"mode": "Report"}}), "NotDue, ReportOnly"),
            (json!({"empty": {"mode": "Act"}, "paused": true}), "NotDue, Paused"),
            (json!({"empty": {"mode": "Act"}, "windows": window}), "NotDue, OutsideWindow"),
        ] {
            assert_eq!(cluster.reasons(policy), [expected]);
        }
        cluster.pauses.push(Pause { name: "freeze".into(), ..Pause::default() });
        assert_eq!(cluster.reasons(acting()), ["NotDue, HeldByPause"]);
    }
}

#[test]
fn empty_has_a_pending_pod_keep_one_node() {
    let pods = vec![Pod { name: ObjectName::new("shop", "web"), ..Pod::default() }];
    let cluster = Cluster { nodes: [1, 2].map(node).into(), pods, ..Cluster::default() };
    assert_eq!(cluster.reasons(acting()), ["NotDue, PendingPods", "NotDue"]);
}

#[test]
fn empty_names_a_daemon_set_pod_that_asks_not_to_be_disrupted() {
    let agent = Pod {
        node: Some(node(1).name),
        owner: Some(Owner { kind: "DaemonSet".into(), name: "backup".into() }),
        do_not_disrupt: Some("offramp/do-not-disrupt".into()),
        ..Pod::default()
    };
    let cluster = Cluster { nodes: [1, 2].map(node).into(), pods: vec![agent], ..Cluster::default() };
    assert_eq!(cluster.reasons(acting()), ["NotDue, DoNotDisrupt", "NotDue"]);
}
