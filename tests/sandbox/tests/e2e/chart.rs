//! The Helm chart, and functions that are newer than the cluster's definitions.

use anyhow::Result;
use offramp_core::{account::HookResult, record::Outcome};
use offramp_sandbox::{Output, RETIREMENTS, Sandbox, programs, sync::until, workloads::App};
use serde_json::{Value, json};

use crate::harness::{assert_names, scale_in, spoiling_scenario};

const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
const POLICY: &str = "/apis/offramp.internal/v1/retirementpolicies/default";
const PODS_FIELD: &str = "/spec/versions/0/schema/openAPIV3Schema/properties/status/properties/pods";

async fn helm(s: &Sandbox, flags: &str, mut values: Value) -> Result<Output> {
    let chart = programs::repository().join("infra/helm/offramp");
    values["admissionPolicy"] = s.has_admission_policies().await?.into();
    let arguments = format!("upgrade --install offramp {} -n kube-system -f - {flags}", chart.display());
    s.tool("helm", &arguments, &values.to_string()).await
}

/// As the first release defined Retirements, as far as these tests can tell.
async fn make_definition_older(s: &Sandbox) -> Result<()> {
    let older =
        json!([{"op": "remove", "path": PODS_FIELD}, {"op": "remove", "path": "/spec/names/categories"}]);
    s.kubectl(&format!("patch crd retirements.offramp.internal --type=json -p {older}")).await?.exiting(0)?;
    until("the older definition to be served", async || {
        let discovery = s.api.get("/apis/offramp.internal/v1").await?;
        let is_older = |it: &Value| it["name"] == "retirements" && it["categories"].is_null();
        Ok(discovery["resources"].as_array().into_iter().flatten().any(is_older).then_some(()))
    })
    .await
}

#[test]
fn the_chart_installs_with_its_policy_and_upgrades_and_an_uninstall_keeps_the_records() {
    spoiling_scenario(async |s| {
        // The namespace stays and is adopted: no controller here would finish its deletion.
        let admission = if s.has_admission_policies().await? { ",validatingadmissionpolicies" } else { "" };
        s.kubectl(&format!(
            "delete crd,clusterroles,clusterrolebindings{admission} -l app.kubernetes.io/name=offramp"
        ))
        .await?
        .exiting(0)?;
        assert!(s.api.list(DEFINITIONS).await?.is_empty());

        let misspelt = helm(s, "", json!({"policy": {"repair": {"mode": "On"}}})).await?;
        assert_names(&misspelt.stderr, &["/policy/repair/mode"]);
        let exporter = json!({"enabled": true, "image": {"repository": "offramp"}, "grafanaDashboard": {"enabled": true}});
        helm(s, "--take-ownership", json!({"policy": {"budget": {"nodes": 2}}, "exporter": exporter}))
            .await?
            .exiting(0)?;
        assert_eq!(s.api.get(POLICY).await?["spec"]["budget"]["nodes"], 2);
        s.api.get("/apis/apps/v1/namespaces/kube-system/deployments/offramp-exporter").await?;
        let as_exporter = "auth can-i --as system:serviceaccount:kube-system:offramp-exporter";
        s.kubectl(&format!("{as_exporter} list retirements")).await?.exiting(0)?;
        s.kubectl(&format!("{as_exporter} patch retirements")).await?.exiting(1)?;

        let id = &s.add_attached_group("workers", 2).await?[0];
        s.deploy_on(id, App::new("web"), 1).await?;
        scale_in(s, id)?;
        assert_eq!(s.outcome(id).await?, Outcome::Drained);

        helm(s, "", json!({"policy": {"budget": {"nodes": 3}}})).await?.exiting(0)?;
        assert_eq!(s.api.get(POLICY).await?["spec"]["budget"]["nodes"], 3);
        s.tool("helm", "uninstall offramp -n kube-system", "").await?.exiting(0)?;
        assert_eq!(s.api.list(RETIREMENTS).await?.len(), 1);
        assert_eq!(s.api.get(POLICY).await?["spec"]["budget"]["nodes"], 3);
        Ok(())
    });
}

#[test]
fn older_definitions_are_reported_hold_up_no_hook_and_are_updated_when_the_chart_adopts_them() {
    spoiling_scenario(async |s| {
        make_definition_older(s).await?;
        let ids = s.add_attached_group("workers", 3).await?;
        s.deploy_on(&ids[0], App::new("web"), 1).await?;
        scale_in(s, &ids[0])?;
        assert_eq!(s.hook_answer(&ids[0]).await?.0, HookResult::Continue);
        assert_eq!(s.evictions()?.len(), 1);
        let logs = s.functions().map(|function| function.log().concat()).concat();
        assert_names(&logs, &["from an older release"]);
        assert_names(&s.offramp("doctor --cluster sandbox").await?.exiting(1)?, &["from an older release"]);

        helm(s, "--take-ownership --force-conflicts", json!({})).await?.exiting(0)?;
        let definition = s.api.get(&format!("{DEFINITIONS}/retirements.offramp.internal")).await?;
        assert!(definition.pointer(PODS_FIELD).is_some());
        s.deploy_on(&ids[1], App::new("api"), 1).await?;
        scale_in(s, &ids[1])?;
        s.retirement_where(&ids[1], "its pods", |status| !status.pods.is_empty()).await.map(drop)
    });
}
