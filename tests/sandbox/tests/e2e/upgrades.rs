//! Upgrades that nobody watches.

use anyhow::Result;
use offramp_core::{
    aws::ZonalShift,
    record::{Outcome, blocker::Reason},
};
use offramp_sandbox::{
    Sandbox,
    prometheus::{Alert, FIRING},
    sync::until,
    workloads::App,
};
use serde_json::{Value, json};

use crate::harness::{ROLLS, SWEEP_PAUSE, assert_names, blocker, request_retirement, scenario};

pub async fn roll_saying(s: &Sandbox, words: &str) -> Result<Value> {
    let says =
        |roll: &Value| roll["status"]["message"].as_str().is_some_and(|message| message.contains(words));
    until(words, async || Ok(s.api.list(ROLLS).await?.into_iter().find(says))).await
}

#[test]
fn one_command_upgrades_three_groups_in_order() {
    scenario(async |s| {
        let groups = ["system", "web", "batch"];
        let mut old = Vec::new();
        for group in groups {
            old.extend(s.add_attached_group(group, 1).await?);
            s.account.edit(|account| account.publish_template_version(group));
        }
        s.set_policy(json!({"budget": {"nodes": 3}})).await?;
        s.deploy_on(&old[1], App::new("web"), 2).await?;
        let command = "roll system web batch --in-order --stage 1,soak=2s --by-zone";
        let plan = s.offramp(&format!("{command} --dry-run")).await?.exiting(0)?;
        assert_names(
            &plan,
            &["After system", "After web", "then a soak of 2s", "Zones eu-west-1a", "about 6m"],
        );

        s.keep_sweeping(SWEEP_PAUSE);
        s.offramp(&format!("{command} --yes")).await?.exiting(0)?;
        let mut times = Vec::new();
        for id in &old {
            times.extend(s.retirement(id).await?.into_iter().flat_map(|it| [it.started_at, it.finished_at]));
        }
        assert!(times.len() == 6 && times.is_sorted() && !old.iter().any(|id| s.is_running(id)), "{times:?}");
        s.kubectl("wait rolls --all --for=condition=Ready --timeout=5s").await?.exiting(0)?;
        s.ready_pods("web", 2).await.map(drop)
    });
}

#[test]
fn a_firing_alert_stops_a_roll_that_goes_on_when_it_clears() {
    scenario(async |s| {
        let alert = Alert::start(s).await?;
        let old = s.add_attached_group("workers", 2).await?;
        s.set_policy(
            json!({"gates": [{"name": "alerts", "prometheus": {"url": alert.url, "query": FIRING}}]}),
        )
        .await?;
        s.account.edit(|account| account.publish_template_version("workers"));
        alert.set_firing(false).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        s.offramp("roll workers --stage 1,approve --yes --no-wait").await?.exiting(0)?;
        roll_saying(s, "Prometheus has just started").await?;
        assert_eq!(s.capacity("workers").2, 0);
        alert.age();
        roll_saying(s, "stage 1 awaits approval").await?;

        alert.set_firing(true).await?;
        s.offramp("roll workers --approve").await?.exiting(0)?;
        roll_saying(s, r#"gate alerts is closed: its query returns ALERTS{alertname="CheckoutFailing""#)
            .await?;
        s.sweep().await?;
        assert_eq!(s.capacity("workers").2, 1);

        alert.set_firing(false).await?;
        s.offramp("roll workers").await?.exiting(0)?;
        assert!(!old.iter().any(|id| s.is_running(id)));
        Ok(())
    });
}

#[test]
fn a_gate_reads_prometheus_through_its_service() {
    scenario(async |s| {
        let alert = Alert::start(s).await?;
        alert.serve_as(s, "alerts").await?;
        s.install("--prometheus-service default/alerts:9090").await?;
        let gate = json!({"name": "alerts", "prometheus": {"service": "default/alerts:9090/prometheus", "query": FIRING}});
        s.set_policy(json!({"gates": [gate]})).await?;
        let id = s.add_attached_group("workers", 2).await?.remove(0);
        alert.set_firing(true).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        request_retirement(s, &id).await?;
        let closed_by = async |words: &str| {
            until(words, async || {
                Ok(blocker(s, &id, Reason::GateClosed).await?.problem().contains(words).then_some(()))
            })
            .await
        };
        closed_by("CheckoutFailing").await?;
        alert.set_firing(false).await?;
        closed_by("Prometheus has just started").await?;
        alert.age();
        assert_eq!(s.outcome(&id).await?, Outcome::Drained);
        Ok(())
    });
}

#[test]
fn a_bad_canary_halts_the_roll_with_one_node_replaced() {
    scenario(async |s| {
        let old = s.add_attached_group("workers", 3).await?;
        let drift = json!({"mode": "Act", "stages": [{"upTo": 1, "soak": "10m", "keepOld": false}]});
        s.set_policy(json!({"budget": {"nodes": 3}, "drift": drift})).await?;
        s.account.edit(|account| account.publish_image("workers", "ami-0b0b0b0b0b0b0b0b0"));
        s.keep_sweeping(SWEEP_PAUSE);
        roll_saying(s, "stage 1 soaks until").await?;

        let members = s
            .account
            .read(|it| it.members_of("workers").map(|it| it.instance.id.clone()).collect::<Vec<_>>());
        let canary = members.iter().find(|id| !old.contains(id)).unwrap();
        s.nodes.kill_kubelet(canary);
        let canary = s.node_name(canary);
        let roll = roll_saying(s, "halted with 1 of 3").await?;
        let message = roll["status"]["message"].as_str().unwrap_or_default();
        assert_names(message, &[&format!("the new node {canary} is not Ready"), "To go back", "ami-0a0a"]);
        s.kubectl("wait rolls --all --for=condition=Stalled --timeout=5s").await?.exiting(0)?;
        s.sweep().await?;
        assert_eq!((s.api.list(ROLLS).await?.len(), s.capacity("workers").2), (1, 1));
        assert_names(
            &s.offramp("status").await?.exiting(0)?,
            &["2 outdated instances", "The last Roll to replace them"],
        );

        s.offramp("roll workers --resume").await?.exiting(0)?;
        until("the roll to be resumed", async || {
            Ok(s.api.list(ROLLS).await?[0]["status"].get("resumedAt").map(drop))
        })
        .await
    });
}

#[test]
fn a_shift_two_pauses_and_gates_each_hold_a_retirement_by_themselves() {
    scenario(async |s| {
        let ids = s.add_attached_group("workers", 2).await?;
        let by_service =
            json!({"name": "alerts", "prometheus": {"service": "default/prometheus:9090", "query": "up"}});
        let by_alarm = json!({"name": "errors", "cloudWatchAlarm": "5xx"});
        s.set_policy(json!({"gates": [by_service]})).await?;
        s.offramp("pause incident --reason outage").await?.exiting(0)?;
        s.offramp("pause freeze --for 2h --group workers --cause manual").await?.exiting(0)?;
        let again = s.offramp("pause freeze").await?;
        assert_eq!(again.code, Some(1));
        assert_names(&again.stderr, &["offramp resume freeze"]);
        assert_names(
            &s.offramp("status").await?.exiting(0)?,
            &["incident, by ", "outage", "(only Manual) in workers"],
        );
        s.account.edit(|it| it.zonal_shifts.push(ZonalShift { group: None, away_from: "euw1-az2".into() }));
        s.keep_sweeping(SWEEP_PAUSE);
        request_retirement(s, &ids[0]).await?;
        let held_by = async |reason, words: &str| {
            until(words, async || {
                Ok(blocker(s, &ids[0], reason).await?.problem().contains(words).then_some(()))
            })
            .await
        };

        held_by(Reason::ZonalShift, "away from euw1-az2").await?;
        s.account.edit(|account| account.zonal_shifts.clear());
        held_by(Reason::HeldByPause, "incident").await?;
        s.offramp("resume incident").await?.exiting(0)?;
        held_by(Reason::HeldByPause, "freeze").await?;
        s.offramp("resume freeze").await?.exiting(0)?;
        held_by(Reason::GateClosed, "--prometheus-service").await?;
        s.install("--prometheus-service default/prometheus:9090").await?;
        held_by(Reason::GateClosed, r#""prometheus" not found"#).await?;
        s.set_policy(json!({"gates": [by_alarm]})).await?;
        held_by(Reason::GateClosed, "no alarm called 5xx").await?;
        s.account.edit(|account| account.alarms.insert("5xx".into(), "ALARM".into()));
        held_by(Reason::GateClosed, "5xx is in ALARM").await?;
        assert_eq!(s.capacity("workers").2, 0);
        s.account.edit(|account| account.alarms.insert("5xx".into(), "OK".into()));
        assert_eq!(s.outcome(&ids[0]).await?, Outcome::Drained);
        Ok(())
    });
}

#[test]
fn a_wrong_gate_or_time_zone_is_refused_when_it_is_applied() {
    scenario(async |s| {
        let window = |zone| json!({"windows": [{"start": "22:00", "duration": "4h", "timeZone": zone}]});
        let gate = |url| json!({"gates": [{"name": "a", "prometheus": {"query": "up", "url": url}}]});
        for (spec, field) in [
            (window("Berlin"), "spec.windows[0].timeZone"),
            (window("Local"), "spec.windows[0].timeZone"),
            (json!({"gates": [{"name": "a"}]}), "spec.gates[0]"),
            (gate("https://me:secret@prometheus"), "spec.gates[0].prometheus.url"),
        ] {
            assert_names(&format!("{:#}", s.set_policy(spec).await.unwrap_err()), &[field]);
        }
        s.set_policy(window("Europe/Berlin")).await?;
        assert_names(&s.offramp("status").await?.exiting(0)?, &["Window"]);
        Ok(())
    });
}
