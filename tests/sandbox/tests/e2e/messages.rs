//! What becomes of messages and settings that are not a drain.

use offramp_core::aws::{HookResult, Transition};
use offramp_sandbox::{identity::CLUSTER, sync::until};
use offramp_sim::account::{Hook, Interruption, ScalingGroup};
use serde_json::{Value, json};

use crate::harness::{assert_names, scale_in, scenario};

#[test]
fn a_malformed_message_ends_alone_in_the_dead_letter_queue() {
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 1).await?[0];
        scale_in(s, id)?;
        s.events.set_max_receives(4);
        s.send([
            "not JSON",
            include_str!("../../../../events/ignored-test-notification.json"),
            r#"{"offramp":"canary"}"#,
        ]);

        assert_eq!(s.hook_answer(id).await?.0, HookResult::Continue);
        s.idle().await?;
        assert_eq!(s.events.dead_letters(), ["not JSON"]);
        assert_eq!(s.wake_ups.dead_letters(), [""; 0]);
        assert_names(&s.intake.log().concat(), &["cannot read a message", "JSON"]);
        Ok(())
    });
}

#[test]
fn another_clusters_events_are_acknowledged_and_change_nothing() {
    scenario(async |s| {
        let theirs = s.add_group(ScalingGroup::attached("theirs", "another", 2)).await?;
        s.account.edit(|account| {
            account.interrupt(&theirs[0], Interruption::Spot);
            account.terminate_member(&theirs[1], true)
        })?;
        until("both events", async || Ok((s.events.sent() >= 2).then_some(()))).await?;
        s.idle().await?;
        s.sweep().await?;
        s.idle().await?;

        assert!(s.aws.calls().iter().all(|call| !call.is_write()), "{:?}", s.aws.calls());
        assert_eq!(s.api.list(offramp_sandbox::RETIREMENTS).await?, [Value::Null; 0]);
        assert_eq!(s.events.dead_letters(), [""; 0]);
        Ok(())
    });
}

#[test]
fn a_node_that_has_lost_our_tag_raises_the_alarm_and_is_not_touched() {
    scenario(async |s| {
        let group = ScalingGroup::plain("stripped", 1)
            .tagged(&format!("kubernetes.io/cluster/{CLUSTER}"), "owned")
            .with_hook(Hook::new("offramp-terminate", Transition::Terminate));
        scale_in(s, &s.add_group(group).await?[0])?;

        let is_metric = |line: &Value| line["UndrainedTerminations"] == 1.0;
        until("the metric", async || {
            Ok(s.intake.log().iter().filter_map(|line| serde_json::from_str(line).ok()).find(is_metric))
        })
        .await?;
        s.idle().await?;
        assert_names(&s.intake.log().concat(), &["will NOT be drained", "offramp/managed", "offramp attach"]);
        assert!(s.aws.calls().iter().all(|call| !call.is_write()), "{:?}", s.aws.calls());
        Ok(())
    });
}

#[test]
fn the_canary_passes_through_both_queues_and_becomes_a_metric() {
    scenario(async |s| {
        s.send([json!({"offramp": "canary"})]);
        s.idle().await?;
        assert_eq!(s.wake_ups.sent(), 1);
        let is_metric = |line: &Value| line["Canary"] == 1.0 && line["_aws"]["CloudWatchMetrics"].is_array();
        until("the metric", async || {
            Ok(s.worker.log().iter().filter_map(|line| serde_json::from_str(line).ok()).find(is_metric))
        })
        .await?;
        Ok(())
    });
}

#[test]
fn a_bad_setting_stops_the_start_and_is_named() {
    scenario(async |s| {
        let settings = [
            ("OFFRAMP_SHADOW", "ture"),
            ("OFFRAMP_WAKE_QUEUE_URL", ""),
            ("OFFRAMP_WEBHOOK_FORMAT", "carrier pigeon"),
        ];
        for (function, (name, value)) in s.functions().into_iter().zip(settings) {
            function.set(name, value);
            assert!(function.invoke(&json!({"Records": []})).await.is_err());
            assert_eq!(function.usage().starts.len(), 0);
            assert_names(&function.log().concat(), &[name]);
        }
        Ok(())
    });
}
