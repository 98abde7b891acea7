//! On the records that the engine leaves in a simulated cluster.

use offramp_core::{
    Amount, CauseKind,
    kubernetes::{Pod, annotations::RETIRE_ANNOTATION},
    record::{Outcome, PodEnd},
};
use offramp_sim::{
    World,
    account::{Interruption, ScalingGroup},
    cluster::{Workload, pdb},
    world::{CLUSTER, START, block_on},
};

use super::*;
use crate::golden::assert_draws;

/// A request moves `web`, and an hour later a spot interruption takes `ledger` past its PDB.
fn night() -> (Vec<Retirement>, Vec<Pod>) {
    let story = async {
        let mut world = World::default();
        let ids = world.add_group(ScalingGroup::attached("workers", CLUSTER, 3));
        world.add_workload(Workload::deployment("shop", "web", 2), &[&ids[0], &ids[2]]);
        world.add_workload(Workload::deployment("shop", "ledger", 1), &[&ids[1]]);
        world.add_pdb(pdb("shop", "ledger", None, Some(Amount::Count(0))));
        let node = world.node(&ids[0]).unwrap().name;
        world.cluster.edit(|it| {
            it.edit_node(&node, |node| {
                _ = node.annotations.insert(RETIRE_ANNOTATION.into(), "bad disk".into())
            })
        });
        world.run_for(minutes(60)).await;
        world.account.edit(|account| account.interrupt(&ids[1], Interruption::Spot));
        world.run_for(minutes(10)).await;
        world.cluster.read(|it| (it.retirements().cloned().collect(), it.pods().cloned().collect()))
    };
    block_on(story).unwrap()
}

fn all() -> Filter {
    Filter { since: START, until: START + minutes(120), ..Filter::default() }
}

#[test]
fn each_pod_has_its_cause_its_end_and_its_recovery() {
    let (records, live) = night();
    let mut history = HistoryTable::of(&[records.clone(), records].concat(), &all(), all().until);
    let ends: Vec<_> = history
        .pods
        .iter()
        .map(|row| (row.cause, row.how, row.outcome, row.recovery_seconds.is_some()))
        .collect();
    assert_eq!(
        ends,
        [
            (Some(CauseKind::Spot), Some(PodEnd::DeletedPastPdb), Some(Outcome::Forced), false),
            (Some(CauseKind::Manual), Some(PodEnd::Evicted), Some(Outcome::Drained), true),
        ]
    );
    history.add_recovery_from(&live);
    assert_eq!(history.pods[0].recovery_seconds, history.pods[1].recovery_seconds);
    assert_draws("history-pods.txt", |page| drawing::pods(&history, minutes(60), page));
    assert_draws("history-retirements.txt", |page| drawing::retirements(&history, minutes(60), page));
}

#[test]
fn each_filter_selects_its_own_retirement() {
    let (records, _) = night();
    let whole = HistoryTable::of(&records, &all(), all().until);
    let (spot, later) = (&whole.pods[0], START + minutes(30));
    for (filter, causes) in [
        (Filter { pod: Some(spot.pod.clone()), ..all() }, &[CauseKind::Spot][..]),
        (Filter { workload: Some(ObjectName::new("shop", "web")), ..all() }, &[CauseKind::Manual]),
        (Filter { workload: object_name("web").ok(), ..all() }, &[CauseKind::Manual]),
        (Filter { pod: object_name(&spot.pod.name).ok(), ..all() }, &[CauseKind::Spot]),
        (Filter { workload: Some(ObjectName::new("other", "web")), ..all() }, &[]),
        (Filter { node: spot.node.clone(), ..all() }, &[CauseKind::Spot]),
        (Filter { node: Some(spot.instance.to_string()), ..all() }, &[CauseKind::Spot]),
        (Filter { group: Some("other".into()), ..all() }, &[]),
        (Filter { since: later, ..all() }, &[CauseKind::Spot]),
        (Filter { until: later, ..all() }, &[CauseKind::Manual]),
    ] {
        let history = HistoryTable::of(&records, &filter, all().until);
        assert_eq!(
            history.retirements.iter().flat_map(|row| row.cause).collect::<Vec<_>>(),
            causes,
            "{filter:?}"
        );
        assert_eq!(history.pods.iter().flat_map(|row| row.cause).collect::<Vec<_>>(), causes, "{filter:?}");
    }
}

#[test]
fn a_time_is_read_as_people_write_it() {
    let read = |text| moment(text, "2026-05-12T09:30:00Z".parse().unwrap()).map(|at| at.to_string());
    for (text, at) in [
        ("2h", "2026-05-12T07:30:00Z"),
        ("03:12", "2026-05-12T03:12:00Z"),
        ("23:00", "2026-05-11T23:00:00Z"),
        ("2026-05-10", "2026-05-10T00:00:00Z"),
        ("2026-05-10 03:12", "2026-05-10T03:12:00Z"),
        ("2026-05-10T03:12+02:00", "2026-05-10T01:12:00Z"),
        ("2026-05-10T03:12[Europe/Berlin]", "2026-05-10T01:12:00Z"),
    ] {
        assert_eq!(read(text).as_deref(), Ok(at));
    }
    assert!(["12", "yesterday", ""].into_iter().all(|text| read(text).is_err()));
}
