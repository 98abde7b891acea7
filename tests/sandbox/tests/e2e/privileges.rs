//! The admission policies, tried on each part of an object, and the roles for shadow mode.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use offramp_sandbox::{
    Output, Sandbox,
    kubernetes::User,
    sync::until,
    workloads::{App, PODS},
};
use serde_json::{Value, json};

use crate::harness::{ROLLS, assert_names, bind_developer, scale_in, spoiling_scenario};

/// The API server itself sets these, or refuses a change.
const SERVERS_METADATA: [&str; 10] = [
    "name",
    "namespace",
    "uid",
    "selfLink",
    "generation",
    "resourceVersion",
    "managedFields",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
];

fn owner(api_version: &str, kind: &str) -> Value {
    json!([{"apiVersion": api_version, "kind": kind, "name": "nothing", "uid": "5b1e0c2d-0000-4000-8000-000000000000"}])
}

fn other_metadata() -> Value {
    json!({
        "generateName": "other-",
        "labels": {"team": "other"},
        "annotations": {"note": "other"},
        "finalizers": ["example.com/keep"],
        "ownerReferences": owner("v1", "Namespace"),
    })
}

fn keys(map: &Value) -> impl Iterator<Item = &str> {
    map.as_object().into_iter().flatten().map(|(key, _)| key.as_str())
}

async fn patch_as_functions(s: &Sandbox, object: &str, patch: &Value) -> Result<Output> {
    s.kubectl(&format!("patch {object} --as=function --as-group=offramp --dry-run=server -p {patch}")).await
}

/// Tries each field of `changes` alone. Only the policy's own words count as a refusal.
async fn assert_each_refused(s: &Sandbox, object: &str, part: &str, changes: &Value) -> Result<()> {
    for field in keys(changes) {
        let said = patch_as_functions(s, object, &json!({part: {field: changes[field]}})).await?;
        assert_names(&said.stderr, &["Offramp may only", &format!("not change its {part}")]);
    }
    Ok(())
}

#[test]
fn each_admission_policy_refuses_all_that_it_does_not_list() {
    spoiling_scenario(async |s| {
        s.install("--extra-replica").await?;
        let id = &s.add_attached_group("workers", 1).await?[0];
        s.deploy_on(id, App::new("web").annotated("kept", "yes"), 1).await?;
        let pod = s.pods_of("web").await?[0]["metadata"]["name"].as_str().context("no name")?.to_owned();
        // kubectl reads an object before it patches it, which the functions do not.
        s.kubectl("create role read --verb=get --resource=pods").await?.exiting(0)?;
        s.kubectl("create rolebinding read --role=read --user=function").await?.exiting(0)?;
        let refusal = if s.has_admission_policies().await? { "Offramp may only" } else { "cannot patch" };
        let label = json!({"metadata": {"labels": {"team": "other"}}});
        let is_refused = async |object: &str| {
            Ok(patch_as_functions(s, object, &label).await?.stderr.contains(refusal).then_some(()))
        };
        until("the pods' role", async || is_refused(&format!("pod/{pod}")).await).await?;
        // Kubernetes 1.29 has no policies, and so gets no role for pods.
        if s.has_admission_policies().await? {
            until("the Deployments' policy", async || is_refused("deployment/web").await).await?;
            try_a_deployment(s).await?;
            try_a_pod(s, &pod).await?;
            try_a_future_field_of_a_roll(s).await?;
            try_future_fields_of_kubernetes(s).await?;
        }
        Ok(())
    });
}

async fn try_a_deployment(s: &Sandbox) -> Result<()> {
    let spec = json!({
        "template": {"spec": {"serviceAccountName": "other"}},
        "strategy": {"rollingUpdate": {"maxSurge": 7}},
        "paused": true,
        "minReadySeconds": 7,
        "revisionHistoryLimit": 7,
        "progressDeadlineSeconds": 7000,
    });
    let api = s.api.get("/openapi/v3/apis/apps/v1").await?;
    for (kind, tried, rest) in [
        ("io.k8s.api.apps.v1.DeploymentSpec", &spec, &["replicas", "selector"][..]),
        ("io.k8s.apimachinery.pkg.apis.meta.v1.ObjectMeta", &other_metadata(), &SERVERS_METADATA[..]),
    ] {
        let all = BTreeSet::from_iter(keys(&api["components"]["schemas"][kind]["properties"]));
        assert_eq!(all, keys(tried).chain(rest.iter().copied()).collect(), "try each field of {kind}");
    }
    assert_each_refused(s, "deployment/web", "spec", &spec).await?;
    assert_each_refused(s, "deployment/web", "metadata", &other_metadata()).await?;
    let scale = json!({"metadata": {"annotations": {"offramp/extra-replica": "1"}}, "spec": {"replicas": 2}});
    patch_as_functions(s, "deployment/web", &scale).await?.exiting(0).map(drop)
}

async fn try_a_pod(s: &Sandbox, name: &str) -> Result<()> {
    let pod = &format!("pod/{name}");
    // The API server lets nothing else of a running pod's spec change.
    let before = s.api.get(&format!("{PODS}/{name}")).await?;
    let mut tolerations = before["spec"]["tolerations"].as_array().cloned().unwrap_or_default();
    tolerations.push(json!({"operator": "Exists"}));
    let spec = json!({
        "containers": [{"name": "main", "image": "other"}],
        "activeDeadlineSeconds": 1,
        "tolerations": tolerations,
    });
    assert_each_refused(s, pod, "spec", &spec).await?;
    assert_each_refused(s, pod, "metadata", &other_metadata()).await?;
    let removals = json!({"labels": {"app": null}, "annotations": {"kept": null}});
    assert_each_refused(s, pod, "metadata", &removals).await?;
    let detach = json!({"metadata": {"labels": {"pod-template-hash": null}, "ownerReferences": null}});
    patch_as_functions(s, pod, &detach).await?.exiting(0)?;

    // The collector leaves an owner alone that it cannot look up.
    let mut operated = App::new("operated").template;
    operated["metadata"] =
        json!({"name": "operated", "ownerReferences": owner("example.com/v1", "Database")});
    (operated["apiVersion"], operated["kind"]) = (json!("v1"), json!("Pod"));
    s.api.post(PODS, &operated).await?;
    assert_each_refused(s, "pod/operated", "metadata", &json!({"ownerReferences": null})).await
}

async fn try_a_future_field_of_a_roll(s: &Sandbox) -> Result<()> {
    let root = "/spec/versions/0/schema/openAPIV3Schema/properties";
    let newer = ["spec/properties/future", "future"]
        .map(|path| json!({"op": "add", "path": format!("{root}/{path}"), "value": {"type": "string"}}));
    s.kubectl(&format!("patch crd rolls.offramp.internal --type=json -p {}", json!(newer)))
        .await?
        .exiting(0)?;
    bind_developer(s, "offramp-requester").await?;
    let requester = s.plane.api(User::Developer)?;
    let roll = json!({"apiVersion": "offramp.internal/v1", "kind": "Roll", "metadata": {"name": "web"}, "spec": {"group": "workers"}});
    requester.create(roll).await?;
    let trial = format!("{ROLLS}/web?dryRun=All");
    for (field, patch) in [
        ("spec.future", json!({"spec": {"future": "yes"}})),
        ("future", json!({"future": "yes"})),
        ("spec.forDrift", json!({"spec": {"forDrift": true}})),
    ] {
        // Until the newer definition is served, the field is dropped.
        let refusal = until(field, async || Ok(requester.patch(&trial, patch.clone()).await.err())).await?;
        assert_names(&format!("{refusal:#}"), &[&format!("may change its {field}")]);
        s.plane.api(User::Administrator)?.patch(&trial, patch).await?;
    }
    requester.patch(&trial, json!({"spec": {"paused": true, "approved": 1}})).await.map(drop)
}

/// No test can add a field to a built-in kind, so each policy is pointed at a kind that takes any field.
async fn try_future_fields_of_kubernetes(s: &Sandbox) -> Result<()> {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    s.api
        .create(json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": "futures.example.org"},
            "spec": {
                "group": "example.org", "scope": "Cluster", "names": {"kind": "Future", "plural": "futures"},
                "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
            },
        }))
        .await?;
    let future =
        json!({"apiVersion": "example.org/v1", "kind": "Future", "metadata": {"name": "next"}, "spec": {}});
    until("the kind", async || Ok(s.api.create(future.clone()).await.ok())).await?;
    s.kubectl("create clusterrolebinding future --clusterrole=cluster-admin --user=function")
        .await?
        .exiting(0)?;
    let rule = json!({"apiGroups": ["example.org"], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["futures"]});
    for policy in ["offramp-extra-replica", "offramp-start-new-first"] {
        let path = format!("/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies/{policy}");
        s.api.patch(&path, json!({"spec": {"matchConstraints": {"resourceRules": [rule]}}})).await?;
        for patch in [json!({"spec": {"future": 1}}), json!({"future": 1})] {
            until(&format!("{policy} to refuse {patch}"), async || {
                let said =
                    patch_as_functions(s, "futures.example.org/next --type=merge", &patch).await?.stderr;
                Ok((said.contains(policy) && said.contains("Offramp may only")).then_some(()))
            })
            .await?;
        }
        s.api.delete(&path).await?;
    }
    Ok(())
}

#[test]
fn shadow_mode_plans_and_passes_its_preflight_with_roles_that_only_read() {
    spoiling_scenario(async |s| {
        s.install("--extra-replica").await?;
        s.install("--extra-replica --shadow").await?;
        until("roles that only read", async || {
            let rules = s.kubectl("auth can-i --list -n offramp --as=function --as-group=offramp").await?;
            let writes = ["create", "update", "patch", "delete"];
            let rules = rules.exiting(0)?;
            // Everyone may ask who they are and what they may do.
            let mut granted = rules.lines().filter(|rule| !rule.starts_with("selfsubject"));
            Ok(granted.all(|rule| writes.iter().all(|verb| !rule.contains(verb))).then_some(()))
        })
        .await?;
        let preflight =
            async || anyhow::Ok(s.worker.invoke(&json!({"offramp": "preflight"})).await?.to_string());
        assert_names(&preflight().await?, &["may not create pods/eviction"]);

        s.set("OFFRAMP_SHADOW", "true");
        s.set_policy(json!({"remedies": {"extraReplica": true}})).await?;
        assert_names(&preflight().await?, &["RBAC are correct"]);
        let id = &s.add_attached_group("workers", 2).await?[0];
        s.deploy_on(id, App::new("web"), 2).await?;
        scale_in(s, id)?;
        s.sweep().await?;
        until("a plan and a sweep in the logs", async || {
            let has_planned = s.intake.log().concat().contains("withheld");
            Ok((has_planned && s.sweeper.log().concat().contains("\"summary\"")).then_some(()))
        })
        .await?;
        let requests = s.audit.requests()?;
        assert!(requests.iter().all(|request| request.code() != 403), "{requests:#?}");
        Ok(())
    });
}
