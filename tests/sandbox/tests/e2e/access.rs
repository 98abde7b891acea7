//! Signing in to the cluster, and what happens without access.

use anyhow::Result;
use offramp_core::{
    aws::{HookResult, Transition, ZonalShift, ownership::TERMINATE_HOOK},
    record::{LaunchFallback, Outcome},
    seconds,
};
use offramp_sandbox::{
    Sandbox,
    identity::{CLUSTER, Principal},
    sync::until,
    workloads::App,
};
use offramp_sim::account::{Hook, ScalingGroup};
use serde_json::{Value, json};

use crate::harness::{SWEEP_PAUSE, assert_names, request_retirement, scale_in, scenario};

fn failed_checks(report: &Value) -> Vec<String> {
    let checks = report["checks"].as_array().expect("a preflight report lists its checks");
    checks.iter().filter(|check| check["status"] == "failed").map(Value::to_string).collect()
}

#[test]
fn with_a_badly_signed_token_the_hook_is_held_until_access_returns() {
    scenario(async |s| {
        let hook =
            Hook { heartbeat_timeout: seconds(60), ..Hook::new(TERMINATE_HOOK, Transition::Terminate) };
        let id = &s.add_group(ScalingGroup::attached("workers", CLUSTER, 2).with_hook(hook)).await?[0];
        s.deploy_on(id, App::new("web"), 1).await?;
        s.set("AWS_SECRET_ACCESS_KEY", "not the secret");

        scale_in(s, id)?;
        let heartbeats =
            || s.machine(id).actions().iter().map(|action| action.heartbeats.len()).sum::<usize>();
        until("a chain of wake-ups", async || {
            Ok((s.worker.usage().invocations >= 3 && heartbeats() > 0).then_some(()))
        })
        .await?;
        let requests = s.audit.requests()?;
        assert!(!requests.is_empty() && requests.iter().all(|request| request.code() == 401), "{requests:?}");
        assert_eq!(s.hook_ending(id), None);

        for function in s.functions() {
            function.set("AWS_SECRET_ACCESS_KEY", &function.principal.secret_key());
        }
        assert_eq!(s.hook_answer(id).await?.0, HookResult::Continue);
        assert_eq!(s.evictions()?.len(), 1);
        Ok(())
    });
}

#[test]
fn the_doctor_names_each_gate_that_cannot_be_read() {
    scenario(async |s| {
        s.account.edit(|account| account.alarms.insert("errors".into(), "ALARM".into()));
        s.set_policy(json!({"gates": [
            {"name": "firing", "cloudWatchAlarm": "errors"},
            {"name": "misspelt", "cloudWatchAlarm": "erors"},
            {"name": "unrouted", "prometheus": {"url": "http://127.0.0.1:9", "query": "up == 0"}},
        ]}))
        .await?;
        let diagnosis = s.offramp(&format!("doctor --cluster {CLUSTER}")).await?.exiting(1)?;
        assert_names(&diagnosis, &["firing can be read", "no alarm called erors", "unrouted cannot be read"]);
        Ok(())
    });
}

/// The doctor's checks of one name.
async fn diagnosis(s: &Sandbox, name: &str) -> Result<String> {
    let report: Value = s.offramp(&format!("doctor --cluster {CLUSTER} -o json")).await?.stdout.parse()?;
    let checks = report["checks"].as_array().into_iter().flatten();
    Ok(checks.filter(|check| check["name"] == name).map(Value::to_string).collect())
}

#[test]
fn the_doctor_asks_arc_only_where_zonal_shift_is_on() {
    scenario(async |s| {
        const ACTION: &str = "arc-zonal-shift:ListManagedResources";
        s.add_attached_group("workers", 1).await?;
        let arc_calls = || s.aws.calls().iter().filter(|call| call.action == ACTION).count();
        assert!(!diagnosis(s, "aws").await?.contains("failed") && arc_calls() == 0);

        s.account.edit(|it| it.zonal_shifts.push(ZonalShift { group: None, away_from: "euw1-az2".into() }));
        assert!(!diagnosis(s, "aws").await?.contains("failed") && arc_calls() == 1);
        s.aws.deny(ACTION);
        assert_names(&diagnosis(s, "aws").await?, &["failed", ACTION]);

        s.account.edit(|account| {
            account.zonal_shifts.clear();
            account.groups.values_mut().for_each(|it| it.group.zonal_shift_enabled = true);
        });
        assert_names(&diagnosis(s, "aws").await?, &["failed", ACTION]);
        Ok(())
    });
}

#[test]
fn a_fleet_that_may_not_run_instances_is_no_lack_of_capacity_and_the_doctor_quotes_it() {
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 3).await?[2];
        assert_names(&diagnosis(s, "launches").await?, &["passed"]);
        s.aws.deny("ec2:RunInstances");
        request_retirement(s, id).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        let status = s.retirement_where(id, "a fallback", |status| status.launch_fallback.is_some()).await?;
        assert_eq!(status.launch_fallback, Some(LaunchFallback::WithoutLaunchInstances));
        assert_eq!(s.outcome(id).await?, Outcome::Drained);
        let words = [
            "warning",
            id.as_str(),
            "UnauthorizedOperation: No policy allows ec2:RunInstances",
            "NodeRoleArns",
        ];
        assert_names(&diagnosis(s, "launches").await?, &words);
        Ok(())
    });
}

#[test]
fn attach_and_the_doctor_warn_where_eks_repairs_too() {
    scenario(async |s| {
        const WARNING: &str = "EKS repairs the nodes of both too";
        for (name, eks_repairs) in [("both", true), ("ours", false)] {
            let mut group = ScalingGroup::managed_by_eks(name, CLUSTER, 1);
            group.eks_repairs = eks_repairs;
            s.add_group(group).await?;
        }
        assert_eq!(diagnosis(s, "repair").await?, "");
        let attached =
            s.offramp(&format!("attach --cluster {CLUSTER} --all --repair --yes")).await?.exiting(0)?;
        for said in [attached, diagnosis(s, "repair").await?] {
            assert_names(&said, &[WARNING]);
            assert!(!said.contains("nodes of ours"), "{said}");
        }
        Ok(())
    });
}

#[test]
fn the_preflight_names_a_missing_rbac_verb_and_a_missing_access_entry() {
    scenario(async |s| {
        let preflight = json!({"offramp": "preflight"});
        for function in s.functions() {
            assert_eq!(failed_checks(&function.invoke(&preflight).await?), [""; 0]);
        }

        let path = "/apis/rbac.authorization.k8s.io/v1/clusterroles/offramp";
        let shipped = s.api.get(path).await?["rules"].take();
        let rules = shipped
            .as_array()
            .into_iter()
            .flatten()
            .filter(|rule| rule["resources"] != json!(["pods/eviction"]));
        s.api.patch(path, json!({"rules": rules.collect::<Vec<_>>()})).await?;
        let failures = async || anyhow::Ok(failed_checks(&s.worker.invoke(&preflight).await?));
        let failed =
            until("a failed check", async || Ok(Some(failures().await?).filter(|all| !all.is_empty())))
                .await?;
        assert_eq!(failed.len(), 1);
        assert_names(&failed[0], &["create pods/eviction", "offramp manifest"]);
        let diagnosis = s.offramp(&format!("doctor --cluster {CLUSTER}")).await?.exiting(1)?;
        assert_names(&diagnosis, &["may not create pods/eviction"]);

        s.api.patch(path, json!({"rules": shipped})).await?;
        until("the verb to be back", async || anyhow::Ok(failures().await?.is_empty().then_some(()))).await?;

        s.worker.set("AWS_ACCESS_KEY_ID", &Principal::Stranger.access_key());
        s.worker.set("AWS_SECRET_ACCESS_KEY", &Principal::Stranger.secret_key());
        assert_names(&failures().await?.concat(), &["access entry"]);
        Ok(())
    });
}
