//! What the commands draw, whole.

mod empty;
mod harm;

use offramp_core::{
    CauseKind, InstanceId,
    aws::Group,
    fleet::{
        self,
        summary::{CircuitBreaker, CircuitBreakerKind, FleetSummary, GroupSummary},
    },
    kubernetes::Node,
    minutes,
    policy::{Mode, Policy},
    record::{
        Cause, Drain, EntryKind, Outcome, Phase, Record, Retirement,
        blocker::{Blocker, Reason, Step},
    },
    roll::{Roll, RollInstance, RollPhase, RollSpec, RollState, RollStatus},
    seconds,
};
use serde_json::json;

use super::{
    cancel,
    explain::{Explanation, reasons_to_stay},
    retire,
    roll::plan::{GroupPlan, GroupPreview, Outdated, RollPlan},
    status::StatusReport,
};
use crate::{
    check::{
        GroupInventory, Report,
        fixtures::{ago, instance, member_of, node, now, pdb, pod},
    },
    golden::assert_draws,
    views::{
        record::RecordView,
        roll::{RollCommentary, RollView},
    },
};

/// Changes a stored record as the engine would.
fn edit(stored: &mut Retirement, change: impl FnOnce(&mut Record)) {
    let mut record = stored.clone().convert();
    change(&mut record);
    *stored = record.convert();
}

fn note(stored: &mut Retirement, kind: EntryKind, message: &str, at: offramp_core::Timestamp) {
    let mut record: Record = stored.clone().convert();
    stored.status.timeline.push(record.status.note(kind, message, at).clone());
}

fn record(number: u64, cause: CauseKind) -> Retirement {
    let mut record = Retirement::new(InstanceId::numbered(number));
    edit(&mut record, |it| _ = it.status.add_cause(Cause::new(cause, "", ago(6)), ago(6)));
    (record.status.node, record.status.group) = (Some(node(number).name), Some("workers".into()));
    record.status.cause = Some(cause);
    record
}

fn queued(number: u64, cause: CauseKind, blocker: Blocker) -> Retirement {
    let mut record = record(number, cause);
    record.status.blockers.push(blocker);
    record
}

fn blocked(number: u64) -> Retirement {
    let held = |on| Blocker {
        pdbs: vec![(&pdb("ledger", 2, 2, 2)).into()],
        ..Blocker::on(&pod("ledger", on), Reason::PdbNeverAllows)
    };
    let mut record = record(number, CauseKind::TerminateHook);
    let status = &mut record.status;
    status.phase = Phase::Draining;
    status.deadline = Some(now() + minutes(54));
    status.drain = Some(Drain { pods: 5, remaining: 3, ..Drain::default() });
    status.blockers = [1, 2].map(|on| held(on).then(Step::LastCall, now() + minutes(53))).into();
    status.blockers.push(Blocker::on(&pod("web", 1), Reason::WebhookRefuses).about("no\n\u{1b}[2J\"way\""));
    note(&mut record, EntryKind::Blocked, "a PDB holds 2 pods. Next: last call. Fix: change it", ago(5));
    record
}

fn finished(number: u64, minutes_ago: i64) -> Retirement {
    let mut record = record(number, CauseKind::Spot);
    edit(&mut record, |it| {
        it.status.conclude(Outcome::Drained, "the instance went", ago(minutes_ago));
        it.status.finish(ago(minutes_ago));
    });
    record
}

fn roll(states: [RollState; 4]) -> Roll {
    let instance = |(state, number)| RollInstance {
        state,
        blocker: (state == RollState::SetAside).then(|| "a PDB held it for 1h".to_owned()),
        ..RollInstance::waiting(InstanceId::numbered(number), String::new())
    };
    let in_state = |wanted| states.iter().filter(|state| **state == wanted).count() as u32;
    let status = RollStatus {
        phase: RollPhase::Running,
        message: format!(
            "{} of 4 instances replaced; waiting for a replacement node",
            in_state(RollState::Replaced)
        ),
        total: 4,
        replaced: in_state(RollState::Replaced),
        set_aside: in_state(RollState::SetAside),
        instances: states.into_iter().zip(21..).map(instance).collect(),
        started_at: Some(ago(12)),
        ..RollStatus::default()
    };
    Roll {
        name: "batch-x7k2p".into(),
        spec: RollSpec { group: "batch".into(), ..RollSpec::default() },
        status,
        ..Roll::default()
    }
}

#[test]
fn status_puts_blocked_drains_first_and_folds_a_queue() {
    use RollState::*;
    let waiting =
        |number| queued(number, CauseKind::Health, Blocker::new(Reason::BudgetFull).about("the cluster"));
    let mut spot = record(2, CauseKind::Spot);
    spot.status.phase = Phase::Terminating;
    let records = [spot, blocked(1), finished(3, 4), finished(4, 90)].into_iter().chain((5..10).map(waiting));
    let breaker = CircuitBreaker {
        scope_kind: Default::default(),
        kind: CircuitBreakerKind::HourlyLimit,
        scope: None,
        message: "10 repairs in the last hour".into(),
    };
    let status = StatusReport {
        cluster: "prod".into(),
        paused: true,
        paused_until: None,
        pause_note: Some("by dana at 2026-05-12 09:25:00 UTC: checkout is down".into()),
        teardown_until: None,
        pauses: vec![crate::views::pause::PauseView {
            name: "freeze".into(),
            spec: serde_json::from_value(serde_json::json!({
                "by": "release-team", "reason": "the sale", "until": ago(-600), "groups": ["web"], "causes": ["Roll"],
            }))
            .unwrap(),
        }],
        next_window: Some(ago(-90)),
        fleet: Some(FleetSummary {
            swept_at: now() - seconds(20),
            nodes: 40,
            budget: 4,
            budget_used: 4,
            brakes: vec![breaker],
            ..FleetSummary::default()
        }),
        rolls: vec![RollView::from(&roll([Replaced, SetAside, Retiring, Waiting]))],
        retirements: records.map(|record| RecordView::from(&record)).collect(),
        unreadable: Vec::new(),
    };
    assert_draws("status-busy.txt", |page| status.draw(page, false, now()));
}

fn ended_roll(name: &str, phase: RollPhase, minutes_ago: i64) -> Roll {
    let mut roll = Roll { name: name.into(), ..roll([RollState::Replaced; 4]) };
    roll.status.started_at = Some(ago(minutes_ago + 5));
    roll.status.halted = (phase == RollPhase::Halted).then(|| "a crash loop".into());
    roll.set_phase(phase, "To go on, run `offramp roll batch --resume`".into(), ago(minutes_ago));
    roll
}

#[test]
fn status_fits_a_screen_when_nothing_is_wrong() {
    let group = |number| GroupSummary {
        name: format!("workers-{number}"),
        size: 3,
        repair: Some(if number == 0 { Mode::Act } else { Mode::Report }),
        kubelets: [("v1.34.3-eks-3a1b2c4".into(), 3)].into(),
        images: [("ami-0a0a0a0a0a0a0a0a0".into(), 3)].into(),
        ..GroupSummary::default()
    };
    let rolls =
        [ended_roll("batch-1", RollPhase::Halted, 30), ended_roll("batch-2", RollPhase::Succeeded, 2)];
    let status = StatusReport {
        cluster: "prod".into(),
        fleet: Some(FleetSummary {
            swept_at: now() - seconds(20),
            nodes: 120,
            budget: 12,
            groups: (0..40).map(group).collect(),
            ..FleetSummary::default()
        }),
        rolls: rolls.iter().map(RollView::from).collect(),
        retirements: (3..50).map(|number| RecordView::from(&finished(number, number as i64))).collect(),
        ..StatusReport::default()
    };
    assert_draws("status-quiet.txt", |page| {
        status.draw(page, false, now());
        assert!(page.plain().lines().count() <= 24 && !page.plain().contains("--resume"), "{}", page.plain());
    });
}

#[test]
fn a_roll_does_not_ask_for_what_has_just_been_done() {
    let mut halted = ended_roll("batch-1", RollPhase::Halted, 1);
    let mut waiting = roll([RollState::Replaced; 4]);
    waiting.spec.stages = vec!["1,approve".parse().unwrap()];
    waiting.set_phase(RollPhase::AwaitingApproval, "run `offramp roll batch --approve`".into(), now());
    assert!(
        [&halted, &waiting].into_iter().all(|roll| RollView::from(roll).message.contains("offramp roll"))
    );
    (halted.spec.resumes, waiting.spec.approved) = (Some(1), Some(1));
    for view in [&halted, &waiting].map(RollView::from) {
        assert_eq!((view.phase, &*view.message), (RollPhase::Running, "4 of 4 instances replaced"));
    }
}

#[test]
fn status_does_not_pass_off_silent_functions_as_a_quiet_cluster() {
    let fleet = Some(FleetSummary { swept_at: ago(45), nodes: 3, budget: 1, ..FleetSummary::default() });
    let status = StatusReport {
        cluster: "prod".into(),
        fleet,
        teardown_until: Some(ago(-30)),
        ..StatusReport::default()
    };
    assert_draws("status-silent.txt", |page| status.draw(page, false, now()));
}

#[test]
fn explain_draws_the_timeline_and_every_blocker() {
    let record = blocked(1);
    let explanation = Explanation {
        node: record.status.node.clone(),
        instance: Some(record.instance.clone()),
        retirement: Some(RecordView::from(&record)),
        timeline: record.status.timeline,
        ..Explanation::default()
    };
    assert_draws("explain-blocked.txt", |page| explanation.draw(page, now()));
}

#[cfg(test)]
fn preview<T>(
    node: &Node,
    inventory: &GroupInventory,
    policy: serde_json::Value,
    ask: impl FnOnce(fleet::Preview<'_>, &fleet::Machine<'_>) -> T,
) -> T {
    let policy = &Policy::from_spec(&policy).unwrap();

    inventory.with_machine(policy, &InstanceId::numbered(1), Some(node), |machine| {
        ask(fleet::Preview::new(now(), policy, &[], &[], &[], &[]), &machine)
    })
}

fn staying(node: &Node, policy: serde_json::Value) -> Vec<String> {
    preview(node, &GroupInventory::default(), policy, |mut preview, machine| {
        reasons_to_stay(node, &preview.findings(machine, None), 0, now())
    })
}

#[test]
fn explain_knows_the_conditions_that_the_policy_repairs() {
    let mut node = node(1);
    let ready = node.conditions[0].clone();
    node.conditions.push(offramp_core::kubernetes::NodeCondition { kind: "KernelDeadlock".into(), ..ready });
    let policy = json!({"paused": true, "repair": {"mode": "Act", "presets": ["NodeProblemDetector"]}});
    let reason = staying(&node, policy).remove(0);
    assert!(reason.contains("KernelDeadlock") && reason.ends_with("Offramp is paused."), "{reason}");
}

#[test]
fn explain_says_why_a_node_stays() {
    let mut node = Node { unschedulable: true, ..node(1) };
    (node.conditions[0].status, node.conditions[0].since) = ("Unknown".into(), Some(ago(4)));
    let explanation = Explanation {
        stays_because: staying(&node, json!({})),
        node: Some(node.name),
        check: Some(Report::default()),
        ..Explanation::default()
    };
    assert_draws("explain-staying.txt", |page| explanation.draw(page, now()));
}

#[test]
fn a_new_request_is_not_taken_for_the_end_of_the_attempt_before() {
    let mut record = finished(1, 4);
    assert_eq!(retire::ending(&record), Some(Outcome::Drained));
    record.spec.requested_at = Some(now());
    let view = RecordView::from(&record);
    assert_eq!((view.phase, view.cause, view.outcome), (Phase::Queued, Some(CauseKind::Manual), None));
    assert_eq!(retire::ending(&record), None);
    edit(&mut record, |it| it.observe_spec(now()));
    assert_eq!(retire::ending(&record), None);
}

#[test]
fn following_a_retirement_prints_only_news() {
    let mut record = blocked(1);
    record.status.blockers.truncate(1);
    let mut commentary = crate::views::record::Commentary::after(&record);
    assert_draws("retire-following.txt", |page| {
        commentary.draw_news(page, &record);
        commentary.draw_news(page, &record);
        note(&mut record, EntryKind::Drained, "drained the node of 5 pods", now());
        record.status.drain = Some(Drain { pods: 5, ..Drain::default() });
        record.status.blockers = vec![Blocker::new(Reason::FlushDelay)];
        commentary.draw_news(page, &record);
    });
}

#[test]
fn an_involuntary_retirement_cannot_be_cancelled() {
    assert!(cancel::too_late(&blocked(1).status).unwrap().contains("scale-in"));
    assert_eq!(cancel::too_late(&record(1, CauseKind::Health).status), None);
}

#[test]
fn the_removal_of_an_unused_replacement_cannot_be_cancelled() {
    assert!(
        cancel::too_late(&record(1, CauseKind::Surplus).status).unwrap().contains("one instance too many")
    );
}

#[test]
fn the_plan_of_a_retirement_follows_the_policy_and_the_owner() {
    let steps = |inventory: &GroupInventory, policy| {
        preview(&node(1), inventory, policy, |mut it, machine| {
            retire::steps(
                &mut it,
                machine,
                inventory.get(&InstanceId::numbered(1)).is_some(),
                &Report { pods: 3, ..Report::default() },
            )
        })
    };
    let tags = [("team".into(), "data".into())].into();
    let member = member_of(Group { name: "workers".into(), max: 3, tags, ..Group::default() });
    let plan = retire::RetirePlan {
        cluster: "prod".into(),
        instance: InstanceId::numbered(1),
        node: Some(node(1).name),
        group: Some("workers".into()),
        steps: steps(&member, json!({"paused": true})),
        check: Report::default(),
    };
    assert_draws("retire-plan.txt", |page| plan.draw(page));
    let drain_first = || {
        let replace = json!({"strategy": "DrainFirst"});
        json!({"overrides": [{"tags": {"team": "data"}, "replace": replace}, {"groups": ["a"], "replace": replace}]})
    };
    let in_pool =
        steps(&GroupInventory::new(vec![instance("karpenter.sh/nodepool", "b")], Vec::new()), drain_first());
    assert!(in_pool[1].starts_with("Create a NodeClaim in b"), "{in_pool:?}");
    for (inventory, end) in [
        (member, "Terminate the instance, so that its group replaces it."),
        (
            GroupInventory::new(vec![instance("team", "data")], Vec::new()),
            "Leave the instance running, as it is in no group.",
        ),
        (
            GroupInventory::new(vec![instance("karpenter.sh/nodepool", "a")], Vec::new()),
            "Delete the Node, so that Karpenter terminates the instance.",
        ),
    ] {
        let steps = steps(&inventory, drain_first());
        // Only a group's member goes before its workloads have recovered.
        let (ends, waits) = if end.starts_with("Terminate") { (2, 3) } else { (3, 2) };
        assert!(
            steps.len() == 4 && steps[ends] == end && steps[waits].starts_with("Wait up to 10m"),
            "{steps:?}"
        );
    }
    let unread = steps(&GroupInventory::unread("no credentials"), drain_first());
    assert!(unread[1].starts_with("Unknown") && unread[4].starts_with("Unknown"), "{unread:?}");
}

#[test]
fn the_plan_of_a_roll_says_which_instances_and_why() {
    use super::roll::schedule::Schedule;
    let reason = "has launch template web version 2; the group uses launch template web version 3";
    let outdated = |number| Outdated {
        id: InstanceId::numbered(number),
        node: Some(node(number).name),
        reason: reason.into(),
    };
    let group = |name: &str, preview| GroupPlan {
        spec: RollSpec { group: name.into(), ..RollSpec::default() },
        preview,
        ..GroupPlan::default()
    };
    let current = || GroupPreview {
        target: "launch template db version 1".into(),
        size: 5,
        at_once: 1,
        ..GroupPreview::default()
    };
    let mut staged =
        group("api", Some(GroupPreview { instances: [3, 4, 5, 6].map(outdated).into(), ..current() }));
    staged.spec.stages = ["1,soak=30m", "50%,approve"].map(|stage| stage.parse().unwrap()).into();
    staged.spec.after = vec!["web".into()];
    let gate = serde_json::json!({"gates": [{"name": "errors", "cloudWatchAlarm": "api-5xx"}]});
    let rules = offramp_core::policy::Policy::from_spec(&gate).unwrap().rules;
    staged.schedule =
        Schedule::of(&staged.spec, staged.preview.as_ref().map(GroupPreview::work), &rules, [].iter());
    let groups = vec![
        group(
            "web",
            Some(GroupPreview {
                instances: [1, 2].map(outdated).into(),
                extra_instances: 2,
                replacing: 2,
                raises_maximum: Some(5),
                ..current()
            }),
        ),
        group("db", Some(current())),
        GroupPlan { waits_for: Some("a maintenance window"), ..group("batch", None) },
        staged,
    ];
    assert_eq!(groups.iter().map(GroupPlan::has_work).collect::<Vec<_>>(), [true, false, true, true]);
    assert_draws("roll-plan.txt", |page| RollPlan { groups, ..RollPlan::default() }.draw(page));
}

#[test]
fn following_a_roll_prints_only_news_with_an_estimate() {
    use RollState::*;
    let looks = [
        [Replaced, Retiring, Waiting, Waiting],
        [Replaced, Retiring, Waiting, Waiting],
        [Replaced, Replaced, SetAside, Retiring],
    ];
    let mut commentary = RollCommentary::default();
    assert_draws("roll-following.txt", |page| {
        for (states, minute) in looks.into_iter().zip(0..) {
            commentary.draw_news(page, &RollView::from(&roll(states)), now() + minutes(minute * 5));
        }
    });
}
