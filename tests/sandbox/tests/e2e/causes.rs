//! What the policy says of each cause: Health notices, rebalance recommendations, faults and empty nodes.

use anyhow::Result;
use offramp_core::{
    InstanceId, Timestamp, minutes,
    record::{Outcome, blocker::Reason},
};
use offramp_sandbox::{Sandbox, sync::until};

use serde_json::{Value, json};

use crate::{
    cases::{group_of, leave, one_node_each, override_each, stay},
    harness::{SWEEP_PAUSE, age, annotate, scenario, schedule_event},
};

#[test]
fn a_health_notice_is_acted_on_when_its_mode_and_timing_say_so() {
    scenario(async |s| {
        const REBOOT: &str = "AWS_EC2_SYSTEM_REBOOT_MAINTENANCE_SCHEDULED";
        let health = |rules: Value| json!({"health": rules});
        let reboots_are_reported = health(json!({"events": [{"code": REBOOT, "mode": "Report"}]}));
        let ids = one_node_each(
            s,
            [
                ("other-code", reboots_are_reported.clone()),
                ("this-code", reboots_are_reported),
                ("ignored", health(json!({"mode": "Ignore"}))),
                ("reported", health(json!({"mode": "Report"}))),
                ("code-ignored", health(json!({"events": [{"code": REBOOT, "mode": "Ignore"}]}))),
                (
                    "code-acted-on",
                    health(json!({"mode": "Ignore", "events": [{"code": REBOOT, "mode": "Act"}]})),
                ),
                ("late", health(json!({"before": "1d"}))),
                ("early", health(json!({"before": "1d", "events": [{"code": REBOOT, "before": "20d"}]}))),
            ],
        )
        .await?;
        let [other_code, this_code, ignored, reported, code_ignored, code_acted_on, late, early] = &ids;
        ids[1..].iter().for_each(|id| schedule_event(s, id, "system-reboot"));
        schedule_event(s, other_code, "instance-retirement");
        s.keep_sweeping(SWEEP_PAUSE);

        leave(s, &[other_code, code_acted_on, early]).await?;
        stay(s, &[this_code, reported], Reason::ReportOnly).await?;
        stay(s, &[late], Reason::NotDue).await?;
        for id in [ignored, code_ignored] {
            let is_open = s.retirement(id).await?.is_some_and(|status| !status.is_finished());
            assert!(s.is_running(id) && !is_open && s.capacity(&group_of(s, id)).2 == 0, "{id}");
        }
        Ok(())
    });
}

#[test]
fn rebalance_recommendations_are_followed_up_to_the_hourly_limit() {
    scenario(async |s| {
        let limited = ("limited", json!({"rebalance": {"maxPerHour": 1}}));
        let mode = |mode| json!({"rebalance": {"mode": mode}});
        override_each(s, &[limited, ("reported", mode("Report")), ("ignored", mode("Ignore"))]).await?;
        let ignored = &s.add_attached_group("ignored", 1).await?[0];
        s.account.edit(|account| account.recommend_rebalance(ignored));
        let (limited, reported) =
            (s.add_attached_group("limited", 2).await?, s.add_attached_group("reported", 1).await?);
        s.keep_sweeping(SWEEP_PAUSE);
        s.account.edit(|account| account.recommend_rebalance(&limited[0]));
        leave(s, &[&limited[0]]).await?;
        for id in [&limited[1], &reported[0]] {
            s.account.edit(|account| account.recommend_rebalance(id));
            assert_eq!((s.outcome(id).await?, s.is_running(id)), (Outcome::Reported, true));
        }
        assert_eq!(["limited", "reported", "ignored"].map(|group| s.capacity(group).2), [1, 0, 0]);
        assert!(s.retirement(ignored).await?.is_none());
        Ok(())
    });
}

/// Gives a Ready node a further condition, as a node agent would have this many minutes ago.
async fn report(s: &Sandbox, id: &InstanceId, [kind, status, reason]: [&str; 3], ago: i64) -> Result<()> {
    let since = Timestamp::now() - minutes(ago);
    let conditions = json!([
        s.node(id).await?["status"]["conditions"][0],
        {"type": kind, "status": status, "reason": reason, "lastTransitionTime": since},
    ]);
    let path = format!("/api/v1/nodes/{}/status", s.node_name(id));
    s.api.patch(&path, json!({"status": {"conditions": conditions}})).await.map(drop)
}

fn repair(mut rules: Value) -> Value {
    rules["mode"] = json!("Act");
    json!({"repair": rules})
}

const DEADLOCK: [&str; 3] = ["KernelDeadlock", "True", "DockerHung"];

#[test]
fn repair_goes_by_the_listed_conditions_and_presets() {
    scenario(async |s| {
        let gpu = repair(
            json!({"conditions": [{"type": "Gpu", "status": "False", "reasons": ["Xid79"], "after": "1m"}]}),
        );
        let detector = repair(json!({"presets": ["NodeProblemDetector"]}));
        let agent = repair(json!({"presets": ["EksNodeMonitoringAgent"]}));
        let cases = [
            ("listed", gpu.clone(), ["Gpu", "False", "Xid79"], 2),
            ("other-reason", gpu.clone(), ["Gpu", "False", "Xid13"], 60),
            ("other-status", gpu.clone(), ["Gpu", "True", "Xid79"], 60),
            ("other-type", gpu, DEADLOCK, 60),
            ("detector", detector.clone(), DEADLOCK, 11),
            (
                "ignored",
                json!({"repair": {"mode": "Ignore", "presets": ["NodeProblemDetector"]}}),
                DEADLOCK,
                11,
            ),
            (
                "notified",
                repair(json!({"presets": ["NodeProblemDetector"], "actions": ["Notify", "Replace"]})),
                DEADLOCK,
                11,
            ),
            ("vetoed", detector, DEADLOCK, 11),
            ("patient", repair(json!({"presets": ["NodeProblemDetector"], "after": "1h"})), DEADLOCK, 11),
            ("agent", agent.clone(), ["KernelReady", "False", "Bug"], 31),
            ("agent-waits", agent, ["KernelReady", "False", "Bug"], 11),
        ];
        let ids = one_node_each(s, cases.clone().map(|(group, rules, ..)| (group, rules))).await?;
        let [
            listed,
            other_reason,
            other_status,
            other_type,
            detector,
            ignored,
            notified,
            vetoed,
            patient,
            agent,
            agent_waits,
        ] = &ids;
        annotate(s, vetoed, "karpenter.sh/do-not-repair", Some("true")).await?;
        for (id, (_, _, condition, ago)) in ids.iter().zip(cases) {
            report(s, id, condition, ago).await?;
        }
        s.keep_sweeping(SWEEP_PAUSE);

        leave(s, &[listed, detector, agent]).await?;
        stay(s, &[vetoed], Reason::DoNotDisrupt).await?;
        stay(s, &[patient, agent_waits], Reason::NotDue).await?;
        stay(s, &[notified], Reason::RepairSettling).await?;
        assert_eq!(s.capacity("notified").2, 0);
        age(s, notified, minutes(11)).await?;
        leave(s, &[notified]).await?;
        for id in [other_reason, other_status, other_type, ignored] {
            assert!(s.is_running(id) && s.retirement(id).await?.is_none(), "{id}");
        }
        Ok(())
    });
}

#[test]
fn repair_stops_at_each_groups_own_limits() {
    scenario(async |s| {
        let limit = |field: &str| repair(json!({"presets": ["NodeProblemDetector"], field: 1}));
        override_each(s, &[("outage", limit("maxUnhealthy")), ("hourly", limit("maxPerHour"))]).await?;
        // Or whole zones would be unhealthy.
        s.add_attached_group("healthy", 2).await?;
        let (outage, hourly) =
            (s.add_attached_group("outage", 2).await?, s.add_attached_group("hourly", 2).await?);
        for (id, ago) in outage.iter().chain(&hourly).zip([11, 11, 12, 11]) {
            report(s, id, DEADLOCK, ago).await?;
        }
        s.keep_sweeping(SWEEP_PAUSE);
        leave(s, &[&hourly[0]]).await?;
        stay(s, &[&outage[0], &outage[1], &hourly[1]], Reason::Brake).await?;
        assert_eq!((s.capacity("outage").2, s.capacity("hourly").2), (0, 1));
        Ok(())
    });
}

#[test]
fn empty_nodes_go_when_they_are_due_and_only_so_many_in_a_sweep() {
    scenario(async |s| {
        let empty =
            |after, age| json!({"empty": {"mode": "Act", "after": after, "minAge": age, "maxPerSweep": 1}});
        let cases = [
            ("lately", empty("1h", "0s")),
            ("young", empty("0s", "1h")),
            ("due", empty("0s", "0s")),
            ("reported", json!({"empty": {"mode": "Report", "after": "0s", "minAge": "0s"}})),
        ];
        override_each(s, &cases).await?;
        let (lately, young) =
            (s.add_attached_group("lately", 1).await?, s.add_attached_group("young", 1).await?);
        let (due, reported) =
            (s.add_attached_group("due", 3).await?, s.add_attached_group("reported", 1).await?);

        for (sweeps, id) in (1..).zip(&due[..2]) {
            s.sweep().await?;
            until("its end", async || Ok(s.retirement(id).await?.filter(|it| it.is_finished()))).await?;
            s.idle().await?;
            assert_eq!(s.capacity("due").0, 3 - sweeps);
        }
        stay(s, &[&reported[0]], Reason::ReportOnly).await?;
        stay(s, &[&lately[0]], Reason::NotDue).await?;
        stay(s, &[&young[0]], Reason::TooYoung).await
    });
}
