//! What decides whether a successor starts first, and how long it must serve.

use anyhow::Result;
use offramp_core::record::{Outcome, blocker::Reason};
use offramp_sandbox::{
    Sandbox,
    identity::CLUSTER,
    kubernetes::User,
    sync::until,
    workloads::{App, name_of},
};
use serde_json::{Value, json};

use crate::{
    cases::{fill, fire_hook, hook_continues, leave, one_node_each, run_beside, running_on},
    harness::{
        SWEEP_PAUSE, as_developer, assert_names, bind_developer, blocker, request_retirement, scenario,
        spoiling_scenario,
    },
};

/// Whether a pod of this application has been taken from its ReplicaSet.
fn was_detached(s: &Sandbox, app: &str) -> Result<bool> {
    let mut requests = s.audit.requests()?.into_iter();
    Ok(requests.any(|it| it.verb == "patch" && it.code() == 200 && it.uri.contains(&format!("/pods/{app}-"))))
}

#[test]
fn a_single_replica_stays_until_its_successor_has_settled_unless_its_action_is_evict() {
    scenario(async |s| {
        let plainly = json!({"name": "plain", "namespaces": ["default"], "action": "Evict"});
        let ids = one_node_each(
            s,
            [
                ("brief", json!({"drain": {"settleTime": "1s"}})),
                ("long", json!({"drain": {"settleTime": "9m"}})),
                ("plain", json!({"drain": {"settleTime": "1s"}, "workloads": [plainly]})),
            ],
        )
        .await?;
        let [brief, long, plain] = &ids;
        fill(s, &ids).await?;
        request_retirement(s, long).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        s.ready_pods("long", 2).await?;
        request_retirement(s, brief).await?;
        request_retirement(s, plain).await?;

        leave(s, &[brief, plain]).await?;
        assert_eq!((was_detached(s, "brief")?, was_detached(s, "plain")?), (true, false));
        blocker(s, long, Reason::ReplicaStarting).await?;
        assert_eq!(running_on(s, long).await?, ["long"]);
        Ok(())
    });
}

#[test]
fn without_the_role_or_with_the_last_releases_a_node_is_still_drained_and_the_doctor_names_the_lack() {
    spoiling_scenario(async |s| {
        let doctor = async |words: &str| {
            until(words, async || {
                let report: Value =
                    s.offramp(&format!("doctor --cluster {CLUSTER} -o json")).await?.stdout.parse()?;
                let mut checks = report["checks"].as_array().into_iter().flatten();
                Ok(checks
                    .find(|check| check.to_string().contains(words))
                    .map(|check| check["status"].clone()))
            })
            .await
        };
        // Applying a manifest removes nothing.
        s.kubectl("delete --ignore-not-found clusterrole,clusterrolebinding offramp-start-new-first")
            .await?
            .exiting(0)?;
        s.install("--no-start-new-first").await?;
        assert_eq!(doctor("a single replica stops before its successor starts").await?, "warning");
        let ids = one_node_each(
            s,
            ["chosen", "hooked"].map(|group| (group, json!({"drain": {"settleTime": "0s"}}))),
        )
        .await?;
        fill(s, &ids).await?;
        bind_developer(s, "offramp-viewer").await?;
        let report: Value = s.offramp_as(User::Developer, "check -o json").await?.stdout.parse()?;
        let chosen = &report["workloads"][0];
        assert_eq!((&chosen["verdict"], &chosen["lowestReady"]), (&json!("Paced"), &json!(0)), "{report}");
        request_retirement(s, &ids[0]).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        assert_eq!(s.outcome(&ids[0]).await?, Outcome::Drained);
        assert!(!was_detached(s, "chosen")?);

        let role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/offramp";
        let mut rules: Vec<Value> = serde_json::from_value(s.api.get(role).await?["rules"].take())?;
        rules.retain(|rule| !["apps", "batch"].iter().any(|group| rule["apiGroups"][0] == *group));
        s.api.patch(role, json!({"rules": rules})).await?;
        let status = "/spec/versions/0/schema/openAPIV3Schema/properties/status/properties";
        let fields = [
            "unreadySince",
            "recovery/properties/settledAt",
            "drain/properties/shutDown",
            "drain/properties/withoutOverlap",
        ];
        let mut older =
            Vec::from(fields.map(|field| json!({"op": "remove", "path": format!("{status}/{field}")})));
        older.push(json!({"op": "replace", "path": "/spec/names/categories/1", "value": format!("{}2", offramp_core::SCHEMA_CATEGORY)}));
        s.kubectl(&format!("patch crd retirements.offramp.internal --type=json -p {}", json!(older)))
            .await?
            .exiting(0)?;
        assert_eq!(doctor("may not get deployments").await?, "failed");
        assert_eq!(doctor("from an older release").await?, "failed");

        fire_hook(s, &ids[1])?;
        hook_continues(s, &ids[1]).await?;
        assert!(s.evictions()?.iter().any(|it| it.code() == 201 && it.uri.contains("/hooked-")));
        Ok(())
    });
}

#[test]
fn the_role_for_relabelling_a_pod_cannot_change_its_finalizers() {
    scenario(async |s| {
        let [id] = &one_node_each(s, [("workers", json!({}))]).await?;
        run_beside(s, id, App::new("web")).await?;
        let pod = name_of(&s.pods_of("web").await?[0]).to_owned();
        // kubectl reads a pod before it patches it, which the functions do not.
        s.kubectl("create role read-pods --verb=get --resource=pods").await?.exiting(0)?;
        s.kubectl("create rolebinding read-pods --role=read-pods --user=relabeller").await?.exiting(0)?;
        let patch = json!({"metadata": {"finalizers": ["example.com/keep"]}});
        let command =
            format!("patch pod {pod} --as=relabeller --as-group=offramp --dry-run=server --patch={patch}");
        let refusal = if s.has_admission_policies().await? { "Offramp may only" } else { "cannot patch" };
        until("the refusal", async || Ok(s.kubectl(&command).await?.stderr.contains(refusal).then_some(())))
            .await
    });
}

#[test]
fn a_viewers_check_goes_by_each_owner() {
    as_developer("offramp-viewer", async |s| {
        let id = &s.add_attached_group("workers", 1).await?[0];
        let mut recreated = App::new("recreated").deployment(1);
        recreated["spec"]["strategy"] = json!({"type": "Recreate"});
        let mut template = App::new("backup").template;
        template["spec"]["restartPolicy"] = json!("Never");
        let job = json!({
            "apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "backup", "namespace": "default"},
            "spec": {"backoffLimit": 0, "template": template},
        });
        for object in [recreated, App::new("web").deployment(1), job] {
            s.ready_pods(name_of(&s.api.create(object).await?), 1).await?;
        }
        let report = s.offramp_as(User::Developer, "check -o json").await?.json()?;
        let verdicts = report["workloads"].as_array().into_iter().flatten().map(|it| &it["verdict"]);
        assert_eq!(
            (Vec::from_iter(verdicts), &report["assumed"]),
            (vec![&json!("Paced"), &json!("StartNewFirst"), &json!("NotRunAgain")], &Value::Null)
        );
        for command in [format!("explain {id}"), format!("retire {id} --dry-run")] {
            assert_names(
                &s.offramp(&command).await?.exiting(0)?,
                &["new pod first", "Recreate", "no retry left"],
            );
        }
        Ok(())
    });
}
