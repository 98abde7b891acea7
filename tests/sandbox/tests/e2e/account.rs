//! The commands that reach both the cluster and the account, and the metrics that a drain leaves.

use jiff::Timestamp;
use offramp_core::record::Outcome;
use offramp_sandbox::{identity::CLUSTER, sync::until, workloads::App};
use serde_json::{Value, json};

use crate::harness::{assert_names, scale_in, scenario};

#[test]
fn a_live_replay_changes_nothing_without_yes() {
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 2).await?[0];
        s.deploy_on(id, App::new("web").plainly_evicted(), 1).await?;
        let event = json!({
            "source": "aws.ec2", "detail-type": "EC2 Spot Instance Interruption Warning",
            "time": Timestamp::now(), "detail": {"instance-id": id, "instance-action": "terminate"},
        });
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, event.to_string())?;
        let replay = format!("replay {} --live --cluster {CLUSTER}", file.path().display());

        let plan = s.offramp(&replay).await?.exiting(0)?;
        assert_names(&plan, &["would evict pod default/web-", "Nothing was changed"]);
        s.set("OFFRAMP_SHADOW", "true");
        s.offramp(&format!("{replay} --yes")).await?.exiting(1)?;
        s.set("OFFRAMP_SHADOW", "false");
        s.offramp(&format!("replay {} --yes", file.path().display())).await?.exiting(2)?;
        assert!(s.audit.requests()?.iter().all(|request| !request.is_write()));
        assert!(s.aws.calls().iter().all(|call| !call.is_write()));

        assert_names(
            &s.offramp(&format!("{replay} --yes")).await?.exiting(0)?,
            &["done began evictions, with 1 pod to move"],
        );
        s.retirement_where(id, "the worker to end the drain", |status| {
            status
                .conditions
                .iter()
                .any(|condition| condition.kind == "Drained" && condition.status == "True")
        })
        .await?;
        assert!(s.pods_on(id).await?.is_empty());
        Ok(())
    });
}

#[test]
fn attach_switches_repair_on_until_detach_whatever_policy_is_applied() {
    scenario(async |s| {
        s.add_attached_group("workers", 1).await?;
        s.add_attached_group("gpu", 1).await?;
        let apply = async |overrides: Value| {
            let policy = json!({
                "apiVersion": "offramp.internal/v1", "kind": "RetirementPolicy",
                "metadata": {"name": "default"}, "spec": {"overrides": overrides},
            });
            s.apply_manifest(&policy.to_string()).await
        };
        let modes = async || {
            s.sweep().await?;
            let groups = s.offramp("status -o json").await?.json()?["fleet"]["groups"].take();
            anyhow::Ok(json!([groups[0]["repair"], groups[1]["repair"]]))
        };
        apply(json!([])).await?;
        for _ in 0..2 {
            s.offramp(&format!("attach --cluster {CLUSTER} workers --repair")).await?.exiting(0)?;
        }
        apply(json!([{"groups": ["gpu"], "budget": {"nodes": 2}}])).await?;
        assert_eq!(modes().await?, json!(["Report", "Act"]));
        s.offramp(&format!("detach --cluster {CLUSTER} workers")).await?.exiting(0)?;
        let policy = s.api.get("/apis/offramp.internal/v1/retirementpolicies/default").await?;
        assert_eq!(policy["spec"]["repairGroups"], json!([]));
        Ok(())
    });
}

#[test]
fn a_drain_is_logged_under_its_instance_and_measured_once() {
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 2).await?[0];
        s.deploy_on(id, App::new("web"), 2).await?;
        scale_in(s, id)?;
        assert_eq!(s.outcome(id).await?, Outcome::Drained);
        s.sweep().await?;

        let lines = until("the last lines", async || {
            let log = s.functions().into_iter().flat_map(|function| function.log());
            let lines: Vec<Value> = log.map(|line| serde_json::from_str(&line)).collect::<Result<_, _>>()?;
            let has = |metric| lines.iter().any(|line| line[metric].is_number());
            Ok((has("Retirements") && has("StuckDrains")).then_some(lines))
        })
        .await?;
        let with = |field: &'static str| lines.iter().filter(move |line| !line[field].is_null());
        for metric in
            ["FirstEvictionSeconds", "DrainSeconds", "Retirements", "ClusterUnreachable", "StuckDrains"]
        {
            assert_eq!(with(metric).count(), 1, "{metric}");
        }
        assert!(
            with("Retirements").all(|line| line["Cause"] == "TerminateHook" && line["Outcome"] == "Drained")
        );
        assert!(with("event").count() >= 5 && with("event").all(|line| line["instance"] == id.as_str()));
        Ok(())
    });
}
