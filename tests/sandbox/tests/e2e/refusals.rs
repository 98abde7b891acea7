//! The API server's many ways of saying no to an eviction.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result};
use offramp_cluster::{KubeCluster, KubeconfigConnector};
use offramp_core::record::{Outcome, blocker::Reason};
use offramp_engine::{Cluster, Eviction};
use offramp_sandbox::{
    Sandbox,
    kubernetes::User,
    sync::until,
    workloads::{App, PODS, is_ready, is_stopping, name_of},
};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::harness::{assert_names, pin_on, scale_in, scenario, spoiling_scenario};

#[test]
fn a_stale_uid_evicts_and_deletes_nothing() {
    scenario(async |s| {
        let node = s.node_name(&s.add_attached_group("workers", 1).await?[0]);
        let connector =
            KubeconfigConnector::load(Some(&s.plane.kubeconfig(User::Administrator)), None).await?;
        let cluster = KubeCluster::new(Arc::new(connector));
        s.api.create(App::new("db").pod("db-0", &node)).await?;
        let stale = cluster.pods_on(&node).await?.items.pop().context("no pod")?;
        s.api.delete_with(&format!("{PODS}/db-0"), json!({"gracePeriodSeconds": 0})).await?;
        s.api.create(App::new("db").pod("db-0", &node)).await?;
        s.ready_pods("db", 1).await?;

        assert_eq!(cluster.evict(&stale).await?, Eviction::Gone);
        assert_eq!(cluster.delete_pod(&stale, offramp_core::seconds(30)).await?, Eviction::Gone);
        assert!(!is_stopping(&s.api.get(&format!("{PODS}/db-0")).await?));
        Ok(())
    });
}

#[test]
fn a_deletion_that_failed_is_taken_back_once_the_pod_is_evicted() {
    spoiling_scenario(async |s| {
        let id = &s.add_attached_group("workers", 2).await?[0];
        pin_on(s, id, App::new("ledger")).await?;
        let pod = name_of(&s.pods_of("ledger").await?[0]).to_owned();
        let _socket = add_silent_webhook(s, "default", ("DELETE", "pods"), 1).await?;
        let path = format!("{PODS}/{pod}");
        let trial = async || Ok(s.api.delete_with(&path, json!({"dryRun": ["All"]})).await.err());
        until("the webhook", trial).await?;

        scale_in(s, id)?;
        s.kubectl(&format!("annotate pod {pod} offramp/ignore-pdb=true")).await?.exiting(0)?;
        let deleting =
            async || Ok(s.retirement(id).await?.and_then(|it| it.drain).filter(|it| it.forced == 1));
        until("the deletion to be recorded", deleting).await?;
        s.kubectl(&format!("annotate pod {pod} offramp/ignore-pdb-")).await?.exiting(0)?;
        s.kubectl("delete pdb ledger").await?.exiting(0)?;

        assert_eq!(s.outcome(id).await?, Outcome::Drained);
        let explained = s.offramp(&format!("explain {id}")).await?.exiting(0)?;
        assert_names(&explained, &["evicted after all"]);
        Ok(())
    });
}

/// An admission webhook on a socket of our own that never answers. Returns that socket.
async fn add_silent_webhook(
    s: &Sandbox,
    namespace: &str,
    rule: (&str, &str),
    timeout: u32,
) -> Result<TcpListener> {
    let socket = TcpListener::bind("127.0.0.1:0").await?;
    s.api
        .create(json!({
            "apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration",
            "metadata": {"name": namespace},
            "webhooks": [{
                "name": "guard.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None",
                "timeoutSeconds": timeout,
                "clientConfig": {"url": format!("https://{}/", socket.local_addr()?)},
                "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
                "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": [rule.0], "resources": [rule.1]}],
            }],
        }))
        .await?;
    Ok(socket)
}

fn trial_eviction(namespace: &str) -> (String, Value) {
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": namespace}});
    (format!("/api/v1/namespaces/{namespace}/pods/{namespace}/eviction?dryRun=All"), eviction)
}

/// Gives this namespace's evictions a priority level of few seats, and keeps them all taken.
async fn throttle(s: &Sandbox, namespace: &str) -> Result<()> {
    let version = "flowcontrol.apiserver.k8s.io/v1";
    let limited = json!({"nominalConcurrencyShares": 1, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}});
    let level = json!({"type": "Limited", "limited": limited});
    let schema = json!({
        "priorityLevelConfiguration": {"name": "few-seats"},
        "matchingPrecedence": 2,
        "rules": [{
            "subjects": [{"kind": "Group", "group": {"name": "system:authenticated"}}],
            "resourceRules": [{"verbs": ["*"], "apiGroups": [""], "resources": ["pods/eviction"], "namespaces": [namespace]}],
        }],
    });
    for (kind, spec) in [("PriorityLevelConfiguration", level), ("FlowSchema", schema)] {
        s.api
            .create(
                json!({"apiVersion": version, "kind": kind, "metadata": {"name": "few-seats"}, "spec": spec}),
            )
            .await?;
    }
    let (api, (path, eviction)) = (s.plane.api(User::Administrator)?, trial_eviction(namespace));
    let socket = add_silent_webhook(s, namespace, ("CREATE", "pods/eviction"), 10).await?;
    s.in_background(async move {
        let _socket = socket;
        loop {
            let (api, path, eviction) = (api.clone(), path.clone(), eviction.clone());
            tokio::spawn(async move { api.post(&path, &eviction).await });
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    });
    Ok(())
}

#[test]
fn each_refusal_gets_its_own_reason_and_other_pods_go() {
    spoiling_scenario(async |s| {
        let id = &s.add_attached_group("workers", 2).await?[0];
        let expected = BTreeMap::from([
            ("budget", Reason::PdbNeverAllows),
            ("closing", Reason::NamespaceTerminating),
            ("forbidden", Reason::EvictionForbidden),
            ("guarded", Reason::WebhookRefuses),
            ("overlap", Reason::PdbsOverlap),
            ("throttled", Reason::Throttled),
        ]);
        for name in expected.keys().chain(&["free"]) {
            let has_own_namespace = ["closing", "guarded", "throttled"].contains(name);
            if has_own_namespace {
                s.api
                    .create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}))
                    .await?;
            }
            let app = App::new(name).in_namespace(if has_own_namespace { name } else { "default" });
            s.api.create(app.pod(name, &s.node_name(id))).await?;
        }
        until("Ready pods", async || Ok(s.pods_on(id).await?.iter().all(is_ready).then_some(()))).await?;

        s.add_pdb(App::new("budget").pdb(json!({"minAvailable": 1})), 1).await?;
        for name in ["overlap-a", "overlap-b"] {
            let mut pdb = App::new("overlap").pdb(json!({"minAvailable": 0}));
            pdb["metadata"]["name"] = name.into();
            s.add_pdb(pdb, 1).await?;
        }
        let role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/offramp";
        let mut rules = s.api.get(role).await?["rules"].take();
        for rule in
            rules.as_array_mut().into_iter().flatten().filter(|rule| rule["resources"][0] == "pods/eviction")
        {
            rule["resourceNames"] =
                expected.keys().chain(&["free"]).filter(|name| **name != "forbidden").copied().collect();
        }
        s.api.patch(role, json!({"rules": rules})).await?;
        // Without this, the namespace's controller would delete the pod before Offramp met it.
        let _keeper = add_silent_webhook(s, "closing", ("DELETE", "pods"), 1).await?;
        throttle(s, "throttled").await?;
        let _guard = add_silent_webhook(s, "guarded", ("CREATE", "pods/eviction"), 1).await?;
        let (path, eviction) = trial_eviction("guarded");
        until("the webhooks", async || Ok(s.api.post(&path, &eviction).await.err())).await?;
        s.api.delete("/api/v1/namespaces/closing").await?;
        let (path, eviction) = trial_eviction("closing");
        until("the namespace to close", async || Ok(s.api.post(&path, &eviction).await.err())).await?;

        scale_in(s, id)?;
        let status = s
            .retirement_where(id, "a reason for each pod", |status| {
                let named = status
                    .blockers
                    .iter()
                    .filter_map(|blocker| Some((&*blocker.pod.as_ref()?.name, blocker.reason)));
                named.collect::<BTreeMap<_, _>>() == expected
            })
            .await?;
        let overlap =
            status.blockers.iter().find(|blocker| blocker.reason == Reason::PdbsOverlap).context("none")?;
        assert_eq!(overlap.pdbs.iter().map(|pdb| &*pdb.name).collect::<Vec<_>>(), ["overlap-a", "overlap-b"]);
        assert_eq!((s.pods_of("free").await?.len(), s.hook_ending(id)), (0, None));
        Ok(())
    });
}
