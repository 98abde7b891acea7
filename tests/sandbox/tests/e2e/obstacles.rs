//! Clusters in which a successor cannot start beside its pod, or does not come up.

use anyhow::Result;
use offramp_core::{InstanceId, record::Outcome};
use offramp_sandbox::{
    Sandbox,
    kubernetes::CRASH_LOOP,
    sync::until,
    workloads::{App, DEPLOYMENTS, PODS},
};
use serde_json::{Value, json};

use crate::{
    harness::{SWEEP_PAUSE, assert_names, given_up, request_retirement, scale_in, scenario},
    workloads::fewest_ready,
};

/// The single replica is moved by a plain eviction, and the record quotes the refusal.
async fn moves_plainly(s: &Sandbox, id: &InstanceId, app: &str, refusal: &str) -> Result<()> {
    scale_in(s, id)?;
    assert_eq!(s.outcome(id).await?, Outcome::Drained);
    let timeline = s.retirement(id).await?.unwrap_or_default().timeline;
    let told: Vec<_> = timeline.iter().map(|entry| &*entry.message).collect();
    assert_names(&told.join("\n"), &["the old one is evicted first", refusal]);
    let pod = s.ready_pods(app, 1).await?.remove(0);
    assert_ne!(pod["spec"]["nodeName"], s.node_name(id));
    assert_eq!(pod["metadata"]["ownerReferences"][0]["kind"], "ReplicaSet");
    Ok(())
}

async fn until_refused(s: &Sandbox, pod: Value, refusal: &str) -> Result<()> {
    until(refusal, async || {
        let error = s.api.post(&format!("{PODS}?dryRun=All"), &pod).await.err();
        Ok(error.filter(|error| format!("{error:#}").contains(refusal)).map(drop))
    })
    .await
}

#[test]
fn a_quota_that_refuses_the_successor_leads_to_a_plain_eviction() {
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 2).await?[0];
        let app = s.deploy_on(id, App::new("gateway"), 1).await?;
        s.api
            .create(json!({
                "apiVersion": "v1", "kind": "ResourceQuota",
                "metadata": {"name": "one-pod", "namespace": "default"}, "spec": {"hard": {"pods": "1"}},
            }))
            .await?;
        until_refused(s, app.pod("second", ""), "exceeded quota").await?;
        moves_plainly(s, id, "gateway", "exceeded quota").await
    });
}

#[test]
fn a_rule_against_ownerless_pods_leads_to_a_plain_eviction_and_freezes_no_replica_set() {
    const REFUSAL: &str = "every pod needs an owner";
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 2).await?[0];
        let app = s.deploy_on(id, App::new("owned"), 1).await?;
        // It concerns this application alone, so it can stay.
        let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE", "UPDATE"], "resources": ["pods"]});
        let policy = json!({
            "matchConstraints": {"resourceRules": [rule], "objectSelector": {"matchLabels": {"app": "owned"}}},
            "validations": [{"expression": "has(object.metadata.ownerReferences)", "reason": "Forbidden", "message": REFUSAL}],
        });
        let binding = json!({"policyName": "owners", "validationActions": ["Deny"]});
        for (kind, spec) in
            [("ValidatingAdmissionPolicy", policy), ("ValidatingAdmissionPolicyBinding", binding)]
        {
            let version = "admissionregistration.k8s.io/v1";
            s.api.create(json!({"apiVersion": version, "kind": kind, "metadata": {"name": "owners"}, "spec": spec})).await?;
        }
        until_refused(s, app.pod("bare", ""), REFUSAL).await?;

        moves_plainly(s, id, "owned", REFUSAL).await?;
        s.api.patch(&format!("{DEPLOYMENTS}/owned"), json!({"spec": {"replicas": 2}})).await?;
        s.ready_pods("owned", 2).await.map(drop)
    });
}

#[test]
fn a_stateful_set_whose_pending_revision_fails_loses_one_pod_and_keeps_its_node() {
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 1).await?[0];
        let mut set = App::new("vault").stateful_set();
        (set["spec"]["replicas"], set["spec"]["updateStrategy"]) = (json!(3), json!({"type": "OnDelete"}));
        s.api.create(set).await?;
        s.ready_pods("vault", 3).await?;
        let (path, edited) = (
            "/apis/apps/v1/namespaces/default/statefulsets/vault",
            App::new("vault").annotated(CRASH_LOOP, ""),
        );
        s.api.patch(path, json!({"spec": {"template": edited.template}})).await?;

        s.keep_sweeping(SWEEP_PAUSE);
        let attempt = async {
            request_retirement(s, id).await?;
            assert_names(&given_up(s, id).await?, &["StatefulSet default/vault", "CrashLoopBackOff"]);
            Ok(())
        };
        assert_eq!(fewest_ready(s, "vault", attempt).await?, 2);
        assert!(s.is_running(id));
        Ok(())
    });
}
