//! One bad thing stays one bad thing: a hanging webhook, a refused cordon, an absurd record or Lease.

use std::sync::Arc;

use anyhow::Result;
use offramp_core::{InstanceId, Timestamp, record::Outcome, seconds};
use offramp_sandbox::{
    RETIREMENTS, Sandbox,
    kubernetes::{READY_AFTER_MS, User},
    sync::until,
    workloads::{App, PODS, is_stopping},
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::harness::{SWEEP_PAUSE, assert_names, request_retirement, scale_in, scenario, spoiling_scenario};

const ADMISSION: &str = "admissionregistration.k8s.io/v1";

/// Delivers a spot notice late, and returns its deadline.
fn interrupt_in(s: &Sandbox, id: &InstanceId, left: i64) -> Result<Timestamp> {
    let deadline = Timestamp::now() + seconds(left);
    let mut event: Value = serde_json::from_str(include_str!("../../../../events/spot-interruption.json"))?;
    (event["time"], event["detail"]["instance-id"]) = (json!(deadline - seconds(120)), json!(id));
    s.send([event]);
    Ok(deadline)
}

async fn all_told_to_stop(s: &Sandbox, id: &InstanceId, deadline: Timestamp) -> Result<()> {
    until("every pod to be told to stop", async || {
        let are_told = s.pods_on(id).await?.iter().all(is_stopping);
        assert!(are_told || Timestamp::now() < deadline, "a pod of {id} had no signal by the deadline");
        Ok(are_told.then_some(()))
    })
    .await
}

/// It finishes the TLS handshake, for which the API server has a shorter time limit, and then says nothing.
async fn hang_evictions_of(s: &Sandbox, pod: &str) -> Result<()> {
    let file = |name| s.plane.janitor.folder().join(name);
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let tls = rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let tls = tls.with_no_client_auth().with_single_cert(
        vec![CertificateDer::from_pem_file(file("server.crt"))?],
        PrivateKeyDer::from_pem_file(file("server.key"))?,
    )?;
    let (tls, socket) =
        (tokio_rustls::TlsAcceptor::from(Arc::new(tls)), TcpListener::bind("127.0.0.1:0").await?);
    let webhook = json!({
        "name": "guard.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None", "timeoutSeconds": 30,
        "clientConfig": {"url": format!("https://{}/", socket.local_addr()?), "caBundle": s.plane.authority()},
        "matchConditions": [{"name": "one-pod", "expression": format!("request.name == '{pod}'")}],
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/eviction"]}],
    });
    let kind = "ValidatingWebhookConfiguration";
    s.api.create(json!({"apiVersion": ADMISSION, "kind": kind, "metadata": {"name": "guard"}, "webhooks": [webhook]})).await?;
    let (path, eviction) = (
        format!("{PODS}/{pod}/eviction?dryRun=All"),
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}),
    );
    let is_in_force = until("the webhook", async || Ok(s.api.post(&path, &eviction).await.err()));
    tokio::select! {
        first = socket.accept() => drop(first?),
        failure = is_in_force => return Err(failure?),
    }
    s.in_background(async move {
        let mut held = Vec::new();
        while let Ok((stream, _)) = socket.accept().await {
            held.push(tls.accept(stream).await);
        }
    });
    Ok(())
}

#[test]
fn a_hanging_eviction_costs_its_pod_no_last_call_and_its_neighbours_no_time() {
    spoiling_scenario(async |s| {
        let id = &s.add_attached_group("workers", 3).await?[0];
        let web = s.deploy_on(id, App::new("web").annotated(READY_AFTER_MS, "500"), 8).await?;
        s.add_pdb(web.pdb(json!({"maxUnavailable": 1})), 8).await?;
        s.api.create(App::new("stuck").plainly_evicted().pod("stuck", &s.node_name(id))).await?;
        s.ready_pods("stuck", 1).await?;
        hang_evictions_of(s, "stuck").await?;

        all_told_to_stop(s, id, interrupt_in(s, id, 80)?).await?;
        let requests = s.audit.requests()?;
        let deletions: Vec<_> = requests.iter().filter(|request| request.verb == "delete").collect();
        assert!(
            !deletions.is_empty() && deletions.iter().all(|it| it.uri.contains("/stuck")),
            "{deletions:?}"
        );
        assert_eq!(s.evictions()?.iter().filter(|request| request.code() == 201).count(), 8);
        Ok(())
    });
}

/// By an admission policy, or by RBAC where Kubernetes has none.
async fn refuse_cordons(s: &Sandbox, id: &InstanceId) -> Result<()> {
    if !s.has_admission_policies().await? {
        let role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/offramp";
        let mut rules = s.api.get(role).await?["rules"].take();
        for rule in rules.as_array_mut().into_iter().flatten().filter(|rule| rule["resources"][0] == "nodes")
        {
            rule["verbs"] = json!(["get", "list"]);
        }
        return s.api.patch(role, json!({"rules": rules})).await.map(drop);
    }
    let nodes =
        json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["nodes"]});
    let policy = json!({
        "matchConstraints": {"resourceRules": [nodes]},
        "validations": [{"expression": "request.userInfo.username == 'system'"}],
    });
    let binding = json!({"policyName": "frozen", "validationActions": ["Deny"]});
    for (kind, spec) in [("ValidatingAdmissionPolicy", policy), ("ValidatingAdmissionPolicyBinding", binding)]
    {
        s.api
            .create(
                json!({"apiVersion": ADMISSION, "kind": kind, "metadata": {"name": "frozen"}, "spec": spec}),
            )
            .await?;
    }
    let (api, path) =
        (s.plane.api(User::Administrator)?, format!("/api/v1/nodes/{}?dryRun=All", s.node_name(id)));
    until("the policy", async || {
        Ok(api.patch(&path, json!({"spec": {"unschedulable": true}})).await.err().map(drop))
    })
    .await
}

#[test]
fn pods_are_told_to_stop_in_time_although_the_cordon_is_refused() {
    spoiling_scenario(async |s| {
        let ids = s.add_attached_group("workers", 3).await?;
        s.set_policy(json!({"drain": {"hookDeadline": "55s"}})).await?;
        refuse_cordons(s, &ids[0]).await?;
        for number in 0..6 {
            s.api
                .create(
                    App::new("web")
                        .plainly_evicted()
                        .pod(&format!("web-{number}"), &s.node_name(&ids[number % 2])),
                )
                .await?;
        }
        s.ready_pods("web", 6).await?;

        let (spot_deadline, hook_deadline) = (interrupt_in(s, &ids[0], 60)?, Timestamp::now() + seconds(55));
        scale_in(s, &ids[1])?;
        all_told_to_stop(s, &ids[1], hook_deadline).await?;
        all_told_to_stop(s, &ids[0], spot_deadline).await?;
        for id in &ids[..2] {
            assert_ne!(s.node(id).await?["spec"]["unschedulable"], true);
        }
        Ok(())
    });
}

#[test]
fn records_with_absurd_dates_are_reported_and_stop_no_other_work() {
    scenario(async |s| {
        let odd = s.add_attached_group("odd", 2).await?;
        let id = &s.add_attached_group("workers", 2).await?[0];
        for (odd, date) in odd.iter().zip(["9999-12-30T00:00:00Z", "9999-12-31T23:59:59Z"]) {
            s.api.create(json!({"apiVersion": "offramp.internal/v1", "kind": "Retirement", "metadata": {"name": odd}})).await?;
            let status = json!({"phase": "Finished", "outcome": "Cancelled", "finishedAt": date});
            s.api.patch(&format!("{RETIREMENTS}/{odd}/status"), json!({"status": status})).await?;
        }
        request_retirement(s, id).await?;
        assert_names(&s.sweep().await?["unreadable"].to_string(), &[odd[1].as_str()]);
        s.keep_sweeping(SWEEP_PAUSE);
        assert_eq!(s.outcome(id).await?, Outcome::Drained);
        assert!(!s.is_running(id) && odd.iter().all(|odd| s.is_running(odd)));

        let fix = format!("kubectl delete retirement {}", odd[1]);
        for command in ["status".to_owned(), format!("explain {}", odd[1])] {
            assert_names(&s.offramp(&command).await?.exiting(0)?, &["cannot be read", &fix]);
        }
        let refused = s.offramp(&format!("retire {} --yes", odd[1])).await?;
        assert_eq!(refused.code, Some(1));
        assert_names(&refused.stderr, &[&fix]);
        Ok(())
    });
}

#[test]
fn a_fleet_lease_that_is_dated_in_the_future_is_taken_over() {
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 2).await?[0];
        s.api
            .create(json!({
                "apiVersion": "coordination.k8s.io/v1", "kind": "Lease",
                "metadata": {"name": "fleet", "namespace": "offramp"},
                "spec": {"holderIdentity": "gone", "leaseDurationSeconds": 40, "renewTime": "2099-01-01T00:00:00.000000Z"},
            }))
            .await?;
        request_retirement(s, id).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        assert_eq!(s.outcome(id).await?, Outcome::Drained);
        assert!(!s.is_running(id));
        Ok(())
    });
}
