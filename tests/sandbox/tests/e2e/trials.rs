//! Rolls that prove an image, and undo themselves when it is bad.

use anyhow::Result;
use offramp_core::{InstanceId, aws::LaunchSource, record::blocker::Reason};
use offramp_sandbox::{Sandbox, identity::CLUSTER, prometheus::Alert, sync::until, workloads::App};
use serde_json::json;

use crate::{
    cases::{is_cordoned, leave, until_tainted},
    harness::{SWEEP_PAUSE, assert_names, blocker, request_retirement, scenario},
    roll_fields::roll_in,
    upgrades::roll_saying,
};

const OLD: &str = "ami-0a0a0a0a0a0a0a0a0";
const BAD: &str = "ami-0b0b0b0b0b0b0b0b0";
const GOOD: &str = "ami-0c0c0c0c0c0c0c0c0";

fn set_alarm(s: &Sandbox, state: &str) {
    s.account.edit(|account| account.alarms.insert("5xx".into(), state.into()));
}

fn serving(s: &Sandbox, group: &str) -> Vec<InstanceId> {
    let ids = s.account.read(|it| Vec::from_iter(it.members_of(group).map(|it| it.instance.id.clone())));
    ids.into_iter().filter(|id| s.is_running(id)).collect()
}

fn parameter(s: &Sandbox, name: &str) -> String {
    s.account.read(|account| account.parameters[name].clone())
}

#[test]
fn a_gate_fails_a_roll_and_one_command_takes_its_nodes_back() {
    scenario(async |s| {
        let old = s.add_attached_group("workers", 2).await?;
        let gate = json!({"name": "errors", "cloudWatchAlarm": "5xx", "haltsRolls": true});
        s.set_policy(json!({"gates": [gate]})).await?;
        set_alarm(s, "OK");
        s.account.edit(|account| {
            account.publish_template_version("workers");
            account.groups.values_mut().for_each(|it| it.group.has_mixed_policy = true);
        });
        s.keep_sweeping(SWEEP_PAUSE);
        s.offramp("roll workers --stage 1,soak=1h,keep-old=false --yes --no-wait").await?.exiting(0)?;
        roll_saying(s, "stage 1 soaks until").await?;
        set_alarm(s, "ALARM");
        let roll = roll_saying(s, "halted with 1 of 2").await?;
        assert_names(
            &roll["status"]["message"].to_string(),
            &["gate errors has closed", "--rollback", "version 1"],
        );
        let canary = serving(s, "workers").into_iter().find(|id| !old.contains(id)).unwrap();
        until_tainted(s, &canary, "offramp/failed-image").await?;
        let failure = "group workers still launches what has failed";
        assert_names(&s.offramp("status -o json").await?.exiting(0)?, &[failure]);
        assert_names(&s.offramp(&format!("doctor --cluster {CLUSTER} -o json")).await?.stdout, &[failure]);

        // The alarm still fires, as it would until the bad node has gone.
        let launch = || s.account.read(|account| account.current_launch("workers"));
        let is_version =
            |wanted| matches!(launch(), Some(LaunchSource::Template { version, .. }) if version == wanted);
        assert_names(&s.offramp("roll workers --rollback --dry-run").await?.exiting(0)?, &["Terraform"]);
        assert!(is_version("2"));
        s.offramp("roll workers --rollback --yes --no-wait").await?.exiting(0)?;
        assert!(!s.offramp("roll workers --rollback --yes").await?.exiting(0)?.contains("This aborts"));
        assert!(
            is_version("1") && s.account.read(|account| account.groups["workers"].group.has_mixed_policy)
        );
        assert_eq!(
            (s.is_running(&canary), s.is_running(&old[1]), s.capacity("workers")),
            (false, true, (2, 4, 2))
        );
        s.offramp("roll workers --rollback --yes").await?.exiting(0)?;
        assert!(is_version("1"));
        assert!(!s.offramp("status -o json").await?.stdout.contains(failure));
        Ok(())
    });
}

#[test]
fn a_rollback_in_mid_soak_aborts_the_roll_and_sets_the_parameter_back() {
    scenario(async |s| {
        let old = s.add_attached_group("workers", 1).await?.remove(0);
        s.deploy_on(&old, App::new("web"), 2).await?;
        s.account.edit(|account| account.publish_image("workers", BAD));
        assert_names(&s.offramp("roll workers --rollback --yes").await?.stderr, &["no Roll says what"]);
        s.keep_sweeping(SWEEP_PAUSE);
        s.offramp("roll workers --stage 1,soak=1h --yes --no-wait").await?.exiting(0)?;
        blocker(s, &old, Reason::KeptForSoak).await?;
        assert!(is_cordoned(s, &old).await? && s.pods_on(&old).await?.is_empty());

        s.offramp("roll workers --rollback --yes").await?.exiting(0)?;
        s.ready_pods("web", 2).await?;
        assert_eq!((parameter(s, "/amis/workers").as_str(), serving(s, "workers")), (OLD, vec![old.clone()]));
        assert_eq!((s.pods_on(&old).await?.len(), s.capacity("workers").0), (2, 1));
        Ok(())
    });
}

#[test]
fn a_good_image_passes_from_staging_to_production_and_a_bad_one_does_not() {
    scenario(async |s| {
        let mut old = Vec::new();
        for group in ["staging", "production"] {
            old.extend(s.add_attached_group(group, 1).await?);
            s.account.edit(|account| account.publish_image(group, OLD));
        }
        let policy = |soak| {
            let stages = json!([{"upTo": 1, "soak": soak}]);
            json!({"drift": {"mode": "Act"}, "overrides": [{
                "groups": ["staging"],
                "drift": {"stages": stages, "promoteTo": "/amis/production"},
                "gates": [{"name": "errors", "cloudWatchAlarm": "5xx", "haltsRolls": true}],
            }]})
        };
        s.set_policy(policy("1h")).await?;
        set_alarm(s, "OK");
        s.account.edit(|account| account.publish_image("staging", BAD));
        s.keep_sweeping(SWEEP_PAUSE);
        roll_saying(s, "stage 1 soaks until").await?;
        set_alarm(s, "ALARM");
        let halted = roll_in(s, "staging", "Halted").await?;
        s.sweep().await?;
        assert_eq!((parameter(s, "/amis/production").as_str(), s.capacity("production").2), (OLD, 0));
        assert!(s.is_running(&old[0]) && !is_cordoned(s, &old[0]).await?);

        set_alarm(s, "OK");
        s.set_policy(policy("2s")).await?;
        s.account.edit(|account| account.publish_image("staging", GOOD));
        // Drift would otherwise wait for an hour after its last Roll.
        s.api.delete(&halted).await?;
        leave(s, &[&old[0]]).await?;
        roll_saying(s, &format!("/amis/production is set to {GOOD}")).await?;
        roll_in(s, "production", "Succeeded").await?;
        let images =
            Vec::from_iter(serving(s, "production").iter().filter_map(|id| s.machine(id).instance.image));
        assert_eq!(images, [GOOD]);
        Ok(())
    });
}

#[test]
fn a_query_of_a_misspelt_metric_keeps_its_gate_closed() {
    scenario(async |s| {
        let alert = Alert::start(s).await?;
        alert.set_firing(false).await?;
        alert.age();
        let gate =
            |query| json!({"gates": [{"name": "down", "prometheus": {"url": alert.url, "query": query}}]});
        s.set_policy(gate("sum by (job) (upp) == 0 or ALERTS")).await?;
        let id = s.add_attached_group("workers", 2).await?.remove(0);
        s.keep_sweeping(SWEEP_PAUSE);
        request_retirement(s, &id).await?;
        let is_named = async || -> Result<_> {
            Ok(blocker(s, &id, Reason::GateClosed)
                .await?
                .problem()
                .contains("no metric called upp")
                .then_some(()))
        };
        until("the metric to be named", is_named).await?;
        s.set_policy(gate("sum by (job) (up) == 0 or ALERTS")).await?;
        leave(s, &[&id]).await
    });
}
