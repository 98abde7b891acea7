//! What lets a voluntary retirement start: budgets, windows, gates, Pauses and annotations.

use jiff::tz::TimeZone;
use offramp_core::{
    Timestamp, minutes,
    record::{Outcome, blocker::Reason},
};
use offramp_sandbox::{RETIREMENTS, identity::CLUSTER, sync::until, workloads::App};
use offramp_sim::account::ScalingGroup;
use serde_json::json;

use crate::{
    cases::{create, is_cordoned, leave, one_node_each, override_each, run_beside, stay, until_tainted},
    harness::{SWEEP_PAUSE, annotate, assert_names, blocker, patch_node, request_retirement, scenario},
};

#[test]
fn a_budget_limits_how_many_nodes_are_replaced_at_once() {
    scenario(async |s| {
        let cases = [("two", json!({"budget": {"nodes": 2}})), ("one", json!({"budget": {"maxNodes": 1}}))];
        override_each(s, &cases).await?;
        let (two, one) = (s.add_attached_group("two", 3).await?, s.add_attached_group("one", 2).await?);
        for id in two.iter().chain(&one) {
            // Those that start keep their place.
            annotate(s, id, "hold.offramp/test", Some("drain")).await?;
            request_retirement(s, id).await?;
        }
        s.keep_sweeping(SWEEP_PAUSE);
        stay(s, &[&two[0], &two[1], &one[0]], Reason::Held).await?;
        stay(s, &[&two[2], &one[1]], Reason::BudgetFull).await?;
        until_tainted(s, &two[2], "offramp/next").await?;
        assert_eq!((s.capacity("two").2, s.capacity("one").2), (2, 1));
        Ok(())
    });
}

#[test]
fn windows_and_gates_hold_only_what_they_cover() {
    scenario(async |s| {
        let lately = Timestamp::now() - minutes(10);
        let (utc, tokyo) = (lately.to_zoned(TimeZone::UTC), lately.in_tz("Asia/Tokyo")?);
        let [start, start_in_tokyo] = [&utc, &tokyo].map(|at| at.strftime("%H:%M").to_string());
        let [today, tomorrow] = [utc.clone(), utc.tomorrow()?].map(|at| at.strftime("%a").to_string());
        let window = |change: &[(&str, serde_json::Value)]| {
            let mut window = json!({"start": start, "duration": "1h", "causes": ["Manual"]});
            change.iter().for_each(|(field, value)| window[field] = value.clone());
            json!({"windows": [window]})
        };
        let gate =
            |cause| json!({"gates": [{"name": "errors", "cloudWatchAlarm": "5xx", "causes": [cause]}]});
        let in_tokyo = [("start", json!(start_in_tokyo)), ("timeZone", json!("Asia/Tokyo"))];
        let ids = one_node_each(
            s,
            [
                ("today", window(&[("days", json!([today]))])),
                ("tomorrow", window(&[("days", json!([tomorrow]))])),
                ("over", window(&[("duration", json!("5m"))])),
                ("over-for-rolls", window(&[("duration", json!("5m")), ("causes", json!(["Roll"]))])),
                ("tokyo", window(&in_tokyo)),
                ("later", window(&in_tokyo[..1])),
                ("gated", gate("Manual")),
                ("gated-for-rolls", gate("Roll")),
            ],
        )
        .await?;
        s.account.edit(|account| account.alarms.insert("5xx".into(), "ALARM".into()));
        for id in &ids {
            request_retirement(s, id).await?;
        }
        s.keep_sweeping(SWEEP_PAUSE);

        let [today, tomorrow, over, over_for_rolls, tokyo, later, gated, gated_for_rolls] = &ids;
        leave(s, &[today, over_for_rolls, tokyo, gated_for_rolls]).await?;
        stay(s, &[tomorrow, over, later], Reason::OutsideWindow).await?;
        stay(s, &[gated], Reason::GateClosed).await
    });
}

#[test]
fn a_pause_holds_its_groups_and_causes_between_its_times() {
    scenario(async |s| {
        let groups = ["paused", "not-yet", "ended", "for-rolls", "other"];
        let ids = one_node_each(s, groups.map(|group| (group, json!({})))).await?;
        let [paused, not_yet, ended, for_rolls, other] = &ids;
        let (earlier, later) = (Timestamp::now() - minutes(60), Timestamp::now() + minutes(60));
        for flags in [
            format!(
                "paused --group paused --from {earlier} --until {later} --cause manual --reason failover"
            ),
            format!("not-yet --group not-yet --from {later}"),
            "for-rolls --group for-rolls --cause roll --for 1h".to_owned(),
        ] {
            s.offramp(&format!("pause {flags}")).await?.exiting(0)?;
        }
        create(s, "Pause", "ended", json!({"groups": ["ended"], "until": earlier})).await?;
        for id in &ids {
            request_retirement(s, id).await?;
        }
        s.keep_sweeping(SWEEP_PAUSE);

        leave(s, &[not_yet, ended, for_rolls, other]).await?;
        stay(s, &[paused], Reason::HeldByPause).await?;
        let explanation = s.offramp(&format!("explain {paused}")).await?.exiting(0)?;
        assert_names(&explanation, &["failover", "administrator"]);
        let pauses = s.offramp("status -o json").await?.json()?["pauses"].take();
        let ends = [&pauses[0], &pauses[2]].map(|pause| pause["until"].as_str().unwrap_or_default().parse());
        assert!(
            ends.into_iter().all(|end| end
                .is_ok_and(|end: Timestamp| (later - minutes(1)..later + minutes(20)).contains(&end))),
            "{pauses}"
        );
        Ok(())
    });
}

#[test]
fn each_do_not_disrupt_annotation_keeps_its_node() {
    const ON_PODS: [(&str, &str); 6] = [
        ("offramp/do-not-disrupt", "true"),
        ("karpenter.sh/do-not-disrupt", "true"),
        ("karpenter.sh/do-not-disrupt", "1h"),
        ("karpenter.sh/do-not-evict", "true"),
        ("cluster-autoscaler.kubernetes.io/safe-to-evict", "false"),
        ("cluster-autoscaler.kubernetes.io/safe-to-evict", "on-completion"),
    ];
    const ON_NODES: [&str; 3] = [
        "offramp/do-not-disrupt",
        "karpenter.sh/do-not-disrupt",
        "cluster-autoscaler.kubernetes.io/scale-down-disabled",
    ];
    scenario(async |s| {
        let [expired, agent] = &one_node_each(s, [("expired", json!({})), ("agent", json!({}))]).await?;
        run_beside(s, expired, App::new("expired").annotated("karpenter.sh/do-not-disrupt", "1s")).await?;
        let daemon = App::new("agent").only_in("agent").annotated("offramp/do-not-disrupt", "true");
        s.api.create(daemon.daemon_set()).await?;
        s.ready_pods("agent", 1).await?;
        let ids = s.add_attached_group("workers", 9).await?;
        for (id, (key, value)) in ids.iter().zip(ON_PODS) {
            s.deploy_on(id, App::new(id.as_str()).annotated(key, value), 1).await?;
        }
        let nodes = || ids[ON_PODS.len()..].iter().zip(ON_NODES);
        for (id, key) in nodes() {
            annotate(s, id, key, Some("true")).await?;
        }
        for id in ids.iter().chain([expired, agent]) {
            request_retirement(s, id).await?;
        }
        s.keep_sweeping(SWEEP_PAUSE);

        leave(s, &[expired]).await?;
        stay(s, &Vec::from_iter(ids.iter().chain([agent])), Reason::DoNotDisrupt).await?;
        assert_eq!((s.capacity("workers").2, s.capacity("agent").2), (0, 0));
        for (id, key) in nodes() {
            annotate(s, id, key, None).await?;
        }
        leave(s, &Vec::from_iter(&ids[ON_PODS.len()..])).await
    });
}

#[test]
fn an_override_goes_by_tags_and_the_taint_of_a_zonal_shift_holds_everything() {
    scenario(async |s| {
        let gate = json!({"name": "errors", "cloudWatchAlarm": "missing"});
        s.set_policy(json!({"overrides": [{"tags": {"team": "bank"}, "gates": [gate]}]})).await?;
        let tagged = |team| ScalingGroup::attached(team, CLUSTER, 1).tagged("team", team);
        let (bank, shop) = (&s.add_group(tagged("bank")).await?[0], &s.add_group(tagged("shop")).await?[0]);
        let taint = json!({"key": "eks-arc-zonal-shift/impaired-zone", "effect": "NoSchedule"});
        patch_node(s, bank, json!({"spec": {"taints": [taint]}})).await?;
        request_retirement(s, bank).await?;
        request_retirement(s, shop).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        stay(s, &[shop], Reason::ZonalShift).await?;

        patch_node(s, bank, json!({"spec": {"taints": []}})).await?;
        leave(s, &[shop]).await?;
        stay(s, &[bank], Reason::GateClosed).await
    });
}

#[test]
fn a_retirement_that_kubectl_asks_for_and_cancels_leaves_the_node_as_it_was() {
    const EXCLUSION: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 1).await?[0];
        annotate(s, id, "hold.offramp/test", Some("terminate")).await?;
        patch_node(s, id, json!({"metadata": {"labels": {EXCLUSION: "false"}}})).await?;
        let before = s.node(id).await?;
        create(s, "Retirement", id.as_str(), json!({"requestedAt": Timestamp::now(), "reason": "slow disk"}))
            .await?;
        s.keep_sweeping(SWEEP_PAUSE);

        blocker(s, id, Reason::Held).await?;
        until_tainted(s, id, "offramp/retiring").await?;
        let marked = s.node(id).await?["metadata"].take();
        assert!(is_cordoned(s, id).await? && marked["labels"][EXCLUSION] == "true");
        assert_names(&marked["annotations"]["offramp/marks"].to_string(), &["cordon"]);
        assert_names(&s.offramp(&format!("explain {id}")).await?.exiting(0)?, &["slow disk"]);

        s.api
            .patch(&format!("{RETIREMENTS}/{id}"), json!({"spec": {"cancelledAt": Timestamp::now()}}))
            .await?;
        assert_eq!(s.outcome(id).await?, Outcome::Cancelled);
        until("the replacement to go", async || Ok((s.capacity("workers").0 == 1).then_some(()))).await?;
        let after = s.node(id).await?;
        for part in ["/spec", "/metadata/labels", "/metadata/annotations"] {
            assert_eq!(after.pointer(part), before.pointer(part));
        }
        Ok(())
    });
}
