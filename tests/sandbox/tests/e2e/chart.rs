//! The Helm chart, and functions that are newer than the cluster's definitions.

use std::fs;

use anyhow::Result;
use offramp_core::{aws::HookResult, record::Outcome};
use offramp_sandbox::{Output, RETIREMENTS, Sandbox, programs, sync::until, workloads::App};
use serde_json::{Value, json};

use crate::harness::{assert_names, scale_in, scenario, spoiling_scenario};

const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
const POLICY: &str = "/apis/offramp.internal/v1/retirementpolicies/default";
const PODS_FIELD: &str = "/spec/versions/0/schema/openAPIV3Schema/properties/status/properties/pods";

const CHART: &str = "infra/helm/offramp";
/// As 0.1.0 was released. It made its first policy as a hook.
const RELEASED_CHART: &str = "tests/sandbox/tests/e2e/released/offramp-0.1.0.tgz";

#[derive(Clone, Copy)]
struct Release<'a> {
    s: &'a Sandbox,
    helm: &'a str,
    name: &'a str,
    chart: &'a str,
}

impl<'a> Release<'a> {
    fn new(s: &'a Sandbox, helm: &'a str) -> Self {
        Self { s, helm, name: "offramp", chart: CHART }
    }

    async fn with_values(self, command: &str, mut values: Value) -> Result<Output> {
        let chart = programs::repository().join(self.chart);
        values["admissionPolicy"] = self.s.has_admission_policies().await?.into();
        let arguments = format!("{command} {} {} -n kube-system -f -", self.name, chart.display());
        self.s.tool(self.helm, &arguments, &values.to_string()).await
    }

    async fn upgrade(self, flags: &str, values: Value) -> Result<Output> {
        self.with_values(&format!("upgrade --install {flags}"), values).await
    }

    async fn run(self, command: &str, revision: &str) -> Result<()> {
        let arguments = format!("{command} {} {revision} -n kube-system", self.name);
        self.s.tool(self.helm, &arguments, "").await?.exiting(0).map(drop)
    }

    /// Upgrades to a policy that the last manifest lacks. Helm 3 must refuse, and name the step that it takes.
    async fn adopt_policy(self, values: Value) -> Result<()> {
        if self.helm == "helm3" {
            let refused = self.upgrade("", values.clone()).await?;
            assert_names(&refused.stderr, &["-s templates/policy.yaml | kubectl replace -f -"]);
            let policy = self.with_values("template -s templates/policy.yaml", values.clone()).await?;
            fs::write(self.s.plane.janitor.folder().join("policy.yaml"), policy.exiting(0)?)?;
            self.s.kubectl("replace -f policy.yaml").await?.exiting(0)?;
        }
        self.upgrade("", values).await?.exiting(0).map(drop)
    }

    /// Leaves only the namespace, marked as this release's: no controller here would finish its deletion.
    async fn clear_cluster(self) -> Result<()> {
        let s = self.s;
        let mut kinds = "crd,clusterroles,clusterrolebindings,roles,rolebindings".to_owned();
        if s.has_admission_policies().await? {
            kinds += ",validatingadmissionpolicies,validatingadmissionpolicybindings";
        }
        s.kubectl(&format!("delete {kinds} -n offramp -l app.kubernetes.io/name=offramp"))
            .await?
            .exiting(0)?;
        assert!(s.api.list(DEFINITIONS).await?.is_empty());
        let metadata = json!({
            "labels": {"app.kubernetes.io/managed-by": "Helm"},
            "annotations": {"meta.helm.sh/release-name": self.name, "meta.helm.sh/release-namespace": "kube-system"},
        });
        s.api
            .patch("/api/v1/namespaces/offramp?fieldManager=helm", json!({"metadata": metadata}))
            .await
            .map(drop)
    }
}

fn repairing() -> Value {
    json!({"policy": {"repair": {"mode": "Act"}}})
}

fn pausing() -> Value {
    json!({"policy": {"paused": true}})
}

/// Whether the cluster's policy repairs, and whether it is paused.
async fn in_force(s: &Sandbox) -> Result<(bool, bool)> {
    let spec = &s.api.get(POLICY).await?["spec"];
    Ok((spec["repair"]["mode"] == "Act", spec["paused"] == true))
}

async fn changes_arrive(release: Release<'_>) -> Result<()> {
    release.clear_cluster().await?;
    release.upgrade("", repairing()).await?.exiting(0)?;
    assert_eq!(in_force(release.s).await?, (true, false));
    release.upgrade("", pausing()).await?.exiting(0)?;
    assert_eq!(in_force(release.s).await?, (false, true));
    release.run("rollback", "1").await?;
    assert_eq!(in_force(release.s).await?, (true, false));
    Ok(())
}

async fn policy_arrives(s: &Sandbox, helm: &str, version: &str) -> Result<()> {
    assert_names(&s.tool(helm, "version --short", "").await?.exiting(0)?, &[version]);
    let release = Release::new(s, helm);
    changes_arrive(release).await?;
    release.run("uninstall", "").await?;
    assert_eq!(in_force(s).await?, (true, false));
    release.adopt_policy(pausing()).await?;
    assert_eq!(in_force(s).await?, (false, true));
    release.run("uninstall", "").await?;

    // Under another name, the policy's definition is not the release's until it has to change.
    let renamed = Release { name: "platform", ..release };
    changes_arrive(renamed).await?;
    let definition = format!("{DEFINITIONS}/retirementpolicies.offramp.internal?fieldManager=helm");
    s.api.patch(&definition, json!({"spec": {"names": {"categories": ["older"]}}})).await?;
    assert_names(&renamed.upgrade("", pausing()).await?.stderr, &["ownership"]);
    let flags = if helm == "helm3" { "--take-ownership" } else { "--take-ownership --force-conflicts" };
    renamed.upgrade(flags, pausing()).await?.exiting(0)?;
    assert_eq!(s.api.get(&definition).await?["spec"]["names"]["categories"][0], "offramp");
    renamed.run("uninstall", "").await?;

    release.clear_cluster().await?;
    let exporter = json!({"enabled": true, "image": {"repository": "offramp"}});
    let older = json!({"policy": repairing()["policy"], "exporter": exporter});
    Release { chart: RELEASED_CHART, ..release }.upgrade("", older).await?.exiting(0)?;
    assert_eq!(in_force(s).await?, (true, false));
    release.adopt_policy(json!({"policy": pausing()["policy"], "exporter": exporter})).await?;
    assert_eq!(in_force(s).await?, (false, true));
    assert_eq!(s.api.get(POLICY).await?["metadata"]["annotations"]["helm.sh/hook"], Value::Null);
    // The released definition lacks this field.
    release.upgrade("", json!({"policy": {"drain": {"settleTime": "7s"}}})).await?.exiting(0)?;
    assert_eq!(s.api.get(POLICY).await?["spec"]["drain"]["settleTime"], "7s");
    assert_eq!(in_force(s).await?, (false, false));
    Ok(())
}

#[test]
fn a_changed_policy_arrives_with_helm_3() {
    spoiling_scenario(async |s| policy_arrives(s, "helm3", "v3.").await);
}

#[test]
fn a_changed_policy_arrives_with_helm_4() {
    spoiling_scenario(async |s| policy_arrives(s, "helm", "v4.").await);
}

#[test]
fn what_argo_cd_renders_has_no_hook_and_each_definition_once() {
    scenario(async |s| {
        let rendered = Release::new(s, "helm3").with_values("template --include-crds", pausing()).await?;
        let rendered = rendered.exiting(0)?;
        assert!(!rendered.contains("helm.sh/hook"));
        let objects = || rendered.split("\n---\n");
        let of_kind = |kind: &str| {
            let line = format!("kind: {kind}");
            Vec::from_iter(objects().filter(|object| object.lines().any(|it| it == line)))
        };
        let (definitions, policies) = (of_kind("CustomResourceDefinition"), of_kind("RetirementPolicy"));
        assert_eq!((definitions.len(), policies.len()), (s.api.list(DEFINITIONS).await?.len(), 1));
        assert!(definitions.iter().chain(&policies).all(|object| object.contains("Prune=false")));
        Ok(())
    });
}

#[test]
fn the_role_for_node_claims_comes_only_on_request_and_with_its_policies() {
    scenario(async |s| {
        let chart = format!("template {}", programs::repository().join(CHART).display());
        let helm = async |flags: &str| s.tool("helm", &format!("{chart} {flags}"), "").await;
        let manifest = async |flags: &str| s.offramp(&format!("manifest {flags}")).await;
        for printed in [helm("").await?, manifest("").await?] {
            assert!(!printed.exiting(0)?.contains("name: offramp-node-"));
        }
        for printed in [helm("--set nodePools=true").await?, manifest("--node-pools").await?] {
            let parts =
                ["policyName: offramp-node-claims", "policyName: offramp-node-pools", "ec2nodeclasses"];
            assert_names(&printed.exiting(0)?, &parts);
        }
        let refused = helm("--set nodePools=true,admissionPolicy=false").await?;
        assert_names(&refused.stderr, &["nodePools needs admissionPolicy"]);
        manifest("--node-pools --no-admission-policy").await?.exiting(2).map(drop)
    });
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
        let release = Release::new(s, "helm");
        release.clear_cluster().await?;
        let misspelt = release.upgrade("", json!({"policy": {"repair": {"mode": "On"}}})).await?;
        assert_names(&misspelt.stderr, &["/policy/repair/mode"]);
        let exporter = json!({"enabled": true, "image": {"repository": "offramp"}, "grafanaDashboard": {"enabled": true}});
        release
            .upgrade("", json!({"policy": {"budget": {"nodes": 2}}, "exporter": exporter}))
            .await?
            .exiting(0)?;
        assert_eq!(s.api.get(POLICY).await?["spec"]["budget"]["nodes"], 2);
        s.api.get("/apis/apps/v1/namespaces/kube-system/deployments/offramp-exporter").await?;
        let as_exporter = "auth can-i --as system:serviceaccount:kube-system:offramp-exporter";
        s.kubectl(&format!("{as_exporter} list retirements")).await?.exiting(0)?;
        s.kubectl(&format!("{as_exporter} patch retirements")).await?.exiting(1)?;
        s.kubectl(&format!("{as_exporter} list pods")).await?.exiting(1)?;

        let id = &s.add_attached_group("workers", 2).await?[0];
        s.deploy_on(id, App::new("web"), 1).await?;
        scale_in(s, id)?;
        assert_eq!(s.outcome(id).await?, Outcome::Drained);

        release.upgrade("", json!({"policy": {"budget": {"nodes": 3}}, "shadow": true})).await?.exiting(0)?;
        for role in ["offramp", "offramp-start-new-first"] {
            let role = s.api.find(&format!("/apis/rbac.authorization.k8s.io/v1/clusterroles/{role}")).await?;
            assert!(!role.unwrap_or_default()["rules"].to_string().contains("patch"));
        }
        assert_eq!(s.api.get(POLICY).await?["spec"]["budget"]["nodes"], 3);
        release.run("uninstall", "").await?;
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

        Release::new(s, "helm").upgrade("--take-ownership --force-conflicts", json!({})).await?.exiting(0)?;
        let definition = s.api.get(&format!("{DEFINITIONS}/retirements.offramp.internal")).await?;
        assert!(definition.pointer(PODS_FIELD).is_some());
        s.deploy_on(&ids[1], App::new("api"), 1).await?;
        scale_in(s, &ids[1])?;
        s.retirement_where(&ids[1], "its pods", |status| !status.pods.is_empty()).await.map(drop)
    });
}
