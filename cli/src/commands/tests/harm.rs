//! Harm, local volumes and damaged records.

use offramp_core::{Timestamp, kubernetes::ObjectName};

use super::*;
use crate::views::unreadable::Unreadable;

fn ended(outcome: Outcome, why: &str, drain: Drain) -> Retirement {
    let mut record = record(1, CauseKind::Manual);
    record.status.drain = Some(Drain { drained_at: Some(ago(2)), ..drain });
    edit(&mut record, |it| {
        it.status.conclude(outcome, why, ago(1));
        it.status.finish(ago(1));
        it.status.summarise(ago(1));
    });
    record
}

fn harmful() -> Drain {
    let named = |name| ObjectName::new("shop", name);
    Drain {
        forced: 1,
        deleted_pods: [named("ledger-0")].into(),
        disrupted_pods: [named("backup-x2")].into(),
        local_volumes: Some(vec![named("data-ledger-0")]),
        ..Drain::default()
    }
}

#[test]
fn retire_succeeds_only_after_a_clean_drain() {
    for (outcome, group, keeps_ungrouped, drain, succeeds) in [
        (Outcome::Drained, Some("workers"), false, Drain::default(), true),
        (Outcome::Forced, Some("workers"), false, harmful(), false),
        (Outcome::Undrained, Some("workers"), false, Drain::default(), false),
        (Outcome::LeftCordoned, None, true, Drain::default(), true),
        (Outcome::LeftCordoned, None, true, harmful(), false),
        (Outcome::LeftCordoned, None, false, Drain::default(), false),
        (Outcome::LeftCordoned, Some("workers"), true, Drain::default(), false),
    ] {
        let mut status = ended(outcome, "it ended", drain).status;
        status.group = group.map(str::to_owned);
        assert_eq!(retire::ended_cleanly(&status, keeps_ungrouped), succeeds, "{status:?}");
    }
}

#[test]
fn explain_names_the_pods_and_claims_that_came_to_harm() {
    let record = ended(Outcome::Forced, "the instance went", harmful());
    let explanation = Explanation {
        instance: Some(record.instance.clone()),
        retirement: Some(RecordView::from(&record)),
        ..Explanation::default()
    };
    assert_draws("explain-harm.txt", |page| explanation.draw(page, now()));
}

#[test]
fn status_names_unreadable_objects_and_the_harm_of_a_roll() {
    let why = || Some("its status has a date that is out of range".to_owned());
    let records = [Retirement { unreadable: why(), ..Retirement::new(InstanceId::numbered(1)) }];
    let rolls = [Roll { name: "web-4q8zt".into(), unreadable: why(), ..Roll::default() }];
    let mut harmed = roll([RollState::Replaced; 4]);
    harmed.status.instances[1].harm = Some("shop/ledger-0 was deleted past its PDB".into());
    harmed.set_phase(RollPhase::Incomplete, "4 of 4 instances replaced".into(), now());
    let status = StatusReport {
        cluster: "prod".into(),
        fleet: Some(FleetSummary { swept_at: now(), ..FleetSummary::default() }),
        rolls: vec![RollView::from(&harmed)],
        unreadable: Unreadable::among(&records, &rolls),
        ..StatusReport::default()
    };
    assert_draws("status-damaged.txt", |page| status.draw(page, false, now()));
}

#[test]
fn the_farthest_dates_and_largest_counts_can_be_drawn() {
    let (mut record, mut roll) = (blocked(1), roll([RollState::Replaced; 4]));
    (record.status.started_at, record.status.deadline) = (Some(Timestamp::MIN), Some(Timestamp::MAX));
    record.status.drain = Some(Drain { pods: 1, remaining: u32::MAX, ..Drain::default() });
    record.status.blockers = vec![Blocker::new(Reason::NotDue).then(Step::Start, Timestamp::MAX)];
    (roll.status.started_at, roll.status.total) = (Some(Timestamp::MIN), u32::MAX);
    let status = StatusReport {
        fleet: Some(FleetSummary { swept_at: Timestamp::MIN, ..FleetSummary::default() }),
        rolls: vec![RollView::from(&roll)],
        retirements: vec![RecordView::from(&record)],
        ..StatusReport::default()
    };
    assert_draws("status-absurd.txt", |page| status.draw(page, true, now()));
}
