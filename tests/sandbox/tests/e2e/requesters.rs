//! What the roles for people allow, and what becomes of a record that goes all the same.

use anyhow::Result;
use offramp_core::{InstanceId, blocker::Reason};
use offramp_sandbox::{
    RETIREMENTS, Sandbox, identity::CLUSTER, kubernetes::User, sync::until, workloads::App,
};
use serde_json::{Value, json};

use crate::harness::{
    ROLLS, SWEEP_PAUSE, assert_names, bind_developer, blocker, pin_on, scenario, spoiling_scenario,
};

/// The garbage collector deletes whatever has this.
fn missing_owner() -> Value {
    json!([{"apiVersion": "v1", "kind": "Namespace", "name": "nothing", "uid": "7d0c1f0e-0000-4000-8000-000000000000"}])
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(answer: Result<T>, why: &str) {
    assert_names(&format!("{:#}", answer.expect_err("the write should be refused")), &[why]);
}

#[test]
fn a_requester_cannot_have_a_record_deleted_or_else_the_doctor_says_so() {
    spoiling_scenario(async |s| {
        let admission_check = async || {
            let report: Value = serde_json::from_str(
                &s.offramp(&format!("doctor --cluster {CLUSTER} -o json")).await?.stdout,
            )?;
            let mut checks = report["checks"].as_array().into_iter().flatten();
            anyhow::Ok(checks.find(|check| check["name"] == "admission").cloned().unwrap_or_default())
        };
        if s.has_admission_policies().await? {
            try_each_route(s).await?;
            assert_eq!(admission_check().await?["status"], "passed");
            s.kubectl("delete validatingadmissionpolicybinding offramp-records").await?.exiting(0)?;
        }
        assert_names(&admission_check().await?.to_string(), &["warning", "is not in force"]);
        Ok(())
    });
}

async fn try_each_route(s: &Sandbox) -> Result<()> {
    const GUARD: &str = "only those who may delete";
    bind_developer(s, "offramp-requester").await?;
    let (requester, administrator) = (s.plane.api(User::Developer)?, s.plane.api(User::Administrator)?);
    let name = InstanceId::numbered(1);
    for (kind, all, spec) in [
        ("Retirement", RETIREMENTS, json!({"reason": "a test"})),
        ("Roll", ROLLS, json!({"group": "workers", "ttlAfterFinished": "1d"})),
    ] {
        let one = format!("{all}/{name}");
        let object = json!({"apiVersion": "offramp.internal/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
        let routes = [("ownerReferences", missing_owner()), ("finalizers", json!(["foregroundDeletion"]))];
        for (field, value) in &routes {
            let mut object = object.clone();
            object["metadata"][field] = value.clone();
            let trial = format!("{all}?dryRun=All");
            until("the policy", async || Ok(requester.post(&trial, &object).await.err())).await?;
            assert_refused(requester.create(object).await, GUARD);
        }
        requester.create(object).await?;
        for (field, value) in &routes {
            assert_refused(requester.patch(&one, json!({"metadata": {*field: value}})).await, GUARD);
        }
        let dying = json!({"deletionTimestamp": "2026-01-01T00:00:00Z", "deletionGracePeriodSeconds": 0});
        assert_refused(requester.patch(&one, json!({"metadata": dying})).await, "immutable");
        assert_refused(requester.patch(&format!("{one}/status"), json!({"status": {}})).await, "forbidden");
        assert_refused(requester.delete(&one).await, "forbidden");
        assert_refused(requester.delete(all).await, "forbidden");
        if kind == "Roll" {
            assert_refused(requester.patch(&one, json!({"spec": {"ttlAfterFinished": "0s"}})).await, GUARD);
        }

        // Another's finalizer stays, and stands in the way of no ordinary write.
        let finalizers = |list: Value| json!({"metadata": {"finalizers": list}});
        administrator.patch(&one, finalizers(json!(["example.com/keep"]))).await?;
        requester.patch(&one, json!({"metadata": {"labels": {"team": "shop"}}})).await?;
        administrator.delete(&one).await?;
        assert_refused(requester.patch(&one, finalizers(Value::Null)).await, GUARD);
        administrator.patch(&one, finalizers(Value::Null)).await?;
        assert_eq!(s.api.find(&one).await?, None);
    }
    Ok(())
}

#[test]
fn the_capacity_of_a_record_that_is_collected_in_mid_drain_is_given_back() {
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 3).await?[0];
        pin_on(s, id, App::new("ledger")).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        s.offramp(&format!("retire {id} --yes --no-wait")).await?.exiting(0)?;
        blocker(s, id, Reason::PdbNeverAllows).await?;
        assert_eq!(s.capacity("workers"), (4, 6, 1));

        let orphan = json!({"metadata": {"ownerReferences": missing_owner()}});
        s.plane.api(User::Administrator)?.patch(&format!("{RETIREMENTS}/{id}"), orphan).await?;
        until("the group to be as it was", async || {
            Ok((s.capacity("workers") == (3, 6, 1) && s.marked_nodes().await?.is_empty()).then_some(()))
        })
        .await?;
        assert!(s.is_running(id));
        s.ready_pods("ledger", 1).await.map(drop)
    });
}

#[test]
fn roles_that_may_not_list_volumes_are_told_so() {
    spoiling_scenario(async |s| {
        let id = &s.add_attached_group("workers", 1).await?[0];
        s.add_local_claim(id, "archive").await?;
        bind_developer(s, "offramp-viewer").await?;
        let check = async || s.offramp_as(User::Developer, "check").await;
        assert_names(&check().await?.exiting(1)?, &["default/archive", "with no pod"]);
        assert_names(&s.offramp_as(User::Developer, "empty").await?.exiting(0)?, &["default/archive"]);

        for role in ["offramp", "offramp-viewer"] {
            let path = format!("/apis/rbac.authorization.k8s.io/v1/clusterroles/{role}");
            let mut rules = s.api.get(&path).await?["rules"].take();
            for rule in rules
                .as_array_mut()
                .into_iter()
                .flatten()
                .filter(|it| it["resources"][0] == "persistentvolumes")
            {
                rule["verbs"] = json!(["get"]);
            }
            s.api.patch(&path, json!({"rules": rules})).await?;
        }
        let is_blind = |said: &String| said.contains("volumes could not be checked");
        let blind =
            until("the older role", async || Ok(Some(check().await?.exiting(1)?).filter(is_blind))).await?;
        assert_names(&blind, &["the check does not pass"]);
        let diagnosis = s.offramp(&format!("doctor --cluster {CLUSTER}")).await?.exiting(1)?;
        assert_names(&diagnosis, &["may not list persistentvolumes"]);
        Ok(())
    });
}

#[test]
fn a_forecast_says_when_the_role_may_not_list_pauses() {
    spoiling_scenario(async |s| {
        const WARNING: &str = "may not list pauses";
        s.add_attached_group("workers", 1).await?;
        bind_developer(s, "offramp-viewer").await?;
        let warnings = async |command| {
            let output = s.offramp_as(User::Developer, command).await?;
            let warnings = output.stderr.clone();
            output.exiting(0).map(|_| warnings)
        };
        assert!(!warnings("empty").await?.contains(WARNING));

        let path = "/apis/rbac.authorization.k8s.io/v1/clusterroles/offramp-viewer";
        let mut rules: Vec<Value> = serde_json::from_value(s.api.get(path).await?["rules"].take())?;
        rules.retain(|rule| rule["resources"][0] != "pauses");
        s.api.patch(path, json!({"rules": rules})).await?;
        until("the narrower role", async || Ok(warnings("empty").await?.contains(WARNING).then_some(())))
            .await?;
        assert_names(&warnings("roll workers --dry-run").await?, &[WARNING]);
        Ok(())
    });
}
