//! What the roles for people allow, and what becomes of a record that goes all the same.

use anyhow::Result;
use offramp_core::{
    InstanceId, Timestamp,
    record::{Outcome, blocker::Reason},
};
use offramp_sandbox::{
    RETIREMENTS, Sandbox,
    identity::CLUSTER,
    kubernetes::User,
    sync::until,
    workloads::{App, name_of},
};
use serde_json::{Value, json};

use crate::harness::{
    ROLLS, SWEEP_PAUSE, as_developer, assert_names, bind_developer, blocker, pin_on, scenario,
    spoiling_scenario,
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
            for edit in [
                json!({"ttlAfterFinished": "0s"}),
                json!({"stages": [{"upTo": 1}]}),
                json!({"promoteTo": "/amis/web"}),
            ] {
                assert_refused(requester.patch(&one, json!({"spec": edit})).await, GUARD);
            }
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
fn a_request_and_an_approval_bear_the_callers_name_or_none() {
    as_developer("offramp-requester", async |s| {
        let developer = async |command: &str| s.offramp_as(User::Developer, command).await?.exiting(0);
        let id = &s.add_attached_group("workers", 2).await?[0];
        let path = format!("{RETIREMENTS}/{id}");
        let until_cause = async |cause: &str| {
            until(cause, async || {
                let explained = s.offramp(&format!("explain {id} -o json")).await?.json()?;
                Ok((explained["retirement"]["causes"] == json!([cause])).then_some(()))
            })
            .await
        };
        s.set_policy(json!({"paused": true})).await?;
        developer(&format!("retire {id} --reason disk --yes --no-wait")).await?;
        assert_names(&developer("status").await?, &["manual request by developer"]);
        s.keep_sweeping(SWEEP_PAUSE);
        until_cause("manual request by developer (disk)").await?;
        let first = s.api.get(&path).await?["spec"].take();

        // With kubectl alone, the earlier name stays in the spec, and does not count.
        s.api.patch(&path, json!({"spec": {"cancelledAt": Timestamp::now()}})).await?;
        assert_eq!(s.outcome(id).await?, Outcome::Cancelled);
        s.api.patch(&path, json!({"spec": {"requestedAt": Timestamp::now()}})).await?;
        until_cause("manual request by an unknown user (disk)").await?;
        if s.has_admission_policies().await? {
            try_anothers_name(s, &path, &first).await?;
        }
        developer(&format!("cancel {id} --yes")).await?;
        assert_eq!(s.outcome(id).await?, Outcome::Cancelled);
        developer(&format!("retire {id} --yes --no-wait")).await?;
        s.set_policy(json!({"paused": false})).await?;
        s.retirement_where(id, "its end", |status| {
            status.is_finished() && status.outcome == Some(Outcome::Drained)
        })
        .await?;
        assert_names(&developer("history").await?, &["manual request by developer"]);

        developer("roll workers --all --stage 1,approve --stage 2,approve --yes --no-wait").await?;
        until("an approval to be due", async || Ok(developer("roll workers --approve").await.ok())).await?;
        let roll = format!("{ROLLS}/{}", name_of(&s.api.list(ROLLS).await?[0]));
        s.api.patch(&roll, json!({"spec": {"approved": 2}})).await?;
        let names = [", by developer", "stage 1 by developer", "stage 2 by an unknown user"];
        assert_names(&developer("status --all").await?, &names);
        Ok(())
    });
}

/// `first` is the spec of the developer's earlier request. Not even an administrator may use that name.
async fn try_anothers_name(s: &Sandbox, path: &str, first: &Value) -> Result<()> {
    const GUARD: &str = "may name only you";
    let (requester, administrator) = (s.plane.api(User::Developer)?, s.plane.api(User::Administrator)?);
    let (now, trial) = (Timestamp::now(), format!("{path}?dryRun=All"));
    let forged = json!({"spec": {"requestedAt": now, "requestedBy": {"at": now}}});
    until("the policy", async || Ok(administrator.patch(&trial, forged.clone()).await.err())).await?;
    let respelt = first["requestedAt"].as_str().map(|at| at.replace('Z', "+00:00"));
    for patch in [forged, json!({"spec": first}), json!({"spec": {"requestedAt": respelt}})] {
        assert_refused(administrator.patch(&trial, patch).await, GUARD);
    }
    assert_refused(requester.patch(&trial, json!({"spec": {"requestedBy": {"user": "boss"}}})).await, GUARD);

    let roll = |spec| json!({"apiVersion": "offramp.internal/v1", "kind": "Roll", "metadata": {"name": "named"}, "spec": spec});
    for (field, value) in [("requestedBy", json!("boss")), ("approvedBy", json!({"1": "boss"}))] {
        assert_refused(requester.create(roll(json!({"group": "none", field: value}))).await, GUARD);
    }
    let own = json!({"group": "none", "requestedBy": "developer", "approvedBy": {"1": "developer"}});
    requester.create(roll(own)).await?;
    let named = format!("{ROLLS}/named");
    assert_refused(
        administrator.patch(&named, json!({"spec": {"approvedBy": {"2": "developer"}}})).await,
        GUARD,
    );
    assert_refused(
        requester.patch(&named, json!({"spec": {"requestedBy": null}})).await,
        "only those who may delete",
    );
    administrator.patch(&named, json!({"spec": {"paused": true}})).await?;
    administrator.delete(&named).await
}

#[test]
fn check_does_not_pass_while_a_list_that_it_needs_is_forbidden() {
    spoiling_scenario(async |s| {
        let id = &s.add_attached_group("workers", 2).await?[0];
        let app = s.deploy_on(id, App::new("web"), 1).await?;
        s.add_pdb(app.pdb(json!({"minAvailable": 1})), 1).await?;
        bind_developer(s, "offramp-viewer").await?;
        let path = "/apis/rbac.authorization.k8s.io/v1/clusterroles/offramp-viewer";
        let shipped: Vec<Value> = serde_json::from_value(s.api.get(path).await?["rules"].take())?;
        let check = async || s.offramp_as(User::Developer, "check").await;
        check().await?.exiting(0)?;
        for (resource, words) in [
            ("nodes", r#""nodes""#),
            ("pods", r#""pods""#),
            ("poddisruptionbudgets", r#""poddisruptionbudgets""#),
            ("deployments", "include deployments"),
            ("retirementpolicies", "the policy could not be read"),
        ] {
            let rules = shipped.iter().filter(|rule| rule["resources"][0] != resource);
            s.api.patch(path, json!({"rules": Vec::from_iter(rules)})).await?;
            let code = until(words, async || {
                let said = check().await?;
                let text =
                    [said.stdout, said.stderr].concat().split_whitespace().collect::<Vec<_>>().join(" ");
                Ok(text.contains(words).then_some(said.code))
            })
            .await?;
            assert_eq!(code, Some(1), "without {resource}");
        }
        Ok(())
    });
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
