//! Operators can see why a drain waits, are told, and can watch without acting.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use axum::{
    Json, Router,
    http::{HeaderMap, StatusCode},
    routing::post,
};
use offramp_core::{InstanceId, Timestamp, record::blocker::Reason};
use offramp_sandbox::{
    Sandbox,
    identity::{CLUSTER, arn},
    programs,
    sync::{Task, lock, serve, until},
    workloads::{App, PODS, name_of},
};
use offramp_sim::account::ScalingGroup;
use serde_json::{Value, json};

use crate::harness::{SWEEP_PAUSE, assert_names, blocker, pin_on, scale_in, scenario};

const SECRET_PATH: &str = "/secret-path";

pub struct Webhook {
    received: Arc<Mutex<Vec<Value>>>,
    _server: Task,
}

impl Webhook {
    /// Stores its URL under this ARN, and tells the sweeper.
    pub async fn start(s: &Sandbox, arn: &str) -> Result<Self> {
        let received = Arc::<Mutex<Vec<Value>>>::default();
        let inbox = received.clone();
        let receive = async move |Json(body): Json<Value>| lock(&inbox).push(body);
        let (address, server) = serve(Router::new().route(SECRET_PATH, post(receive))).await?;
        s.aws.put_secret(arn, &format!("http://{address}{SECRET_PATH}"));
        s.sweeper.set("OFFRAMP_WEBHOOK_URL_FROM", arn);
        Ok(Self { received, _server: server })
    }

    pub fn bodies(&self) -> Vec<Value> {
        lock(&self.received).clone()
    }

    pub async fn body_with(&self, text: &str) -> Result<Value> {
        let look =
            async || Ok(lock(&self.received).iter().find(|body| body.to_string().contains(text)).cloned());
        until(&format!("a notification with {text}"), look).await
    }
}

async fn warning_on(s: &Sandbox, object: &str, text: &str) -> Result<String> {
    let path = format!("/api/v1/events?fieldSelector=type%3DWarning,involvedObject.name%3D{object}");
    until(&format!("a warning on {object}"), async || {
        let events = s.api.list(&path).await?;
        Ok(events
            .iter()
            .filter_map(|event| event["message"].as_str())
            .find(|said| said.contains(text))
            .map(Into::into))
    })
    .await
}

#[test]
fn a_blocked_drain_is_named_wherever_an_operator_looks() {
    scenario(async |s| {
        let webhook = Webhook::start(s, &arn("ssm", "parameter/webhook")).await?;
        s.sweeper.set("OFFRAMP_NOTIFY_TOPIC_ARN", &arn("sns", "operators"));
        let id = &s.add_attached_group("workers", 2).await?[0];
        pin_on(s, id, App::new("ledger")).await?;
        let (node, pod) = (s.node_name(id), name_of(&s.pods_of("ledger").await?[0]).to_owned());

        scale_in(s, id)?;
        blocker(s, id, Reason::PdbNeverAllows).await?;
        s.kubectl(&format!("wait --for=condition=Blocked retirement/{id} --timeout=280s"))
            .await?
            .exiting(0)?;
        let facts = [&*pod, "minAvailable: 1"];
        assert_names(&s.offramp("status").await?.stdout, &facts);
        assert_names(&s.offramp(&format!("explain {node}")).await?.stdout, &facts);
        assert_names(&s.kubectl("get retirements").await?.exiting(0)?, &facts);
        assert_names(&warning_on(s, &node, &pod).await?, &facts);
        assert_names(&warning_on(s, &pod, &pod).await?, &facts);

        s.keep_sweeping(SWEEP_PAUSE);
        let told = webhook.body_with("PdbNeverAllows").await?.to_string();
        assert_names(&told, &[id.as_str(), &node, "TerminateHook", &pod, "minAvailable: 1", "deadline"]);
        until("SNS", async || Ok(s.aws.published().into_iter().find(|message| message.contains(&pod))))
            .await?;
        assert_eq!(s.sweep().await?["blockedDrains"], 1);
        assert_eq!(
            lock(&webhook.received).iter().filter(|body| body.to_string().contains("PdbNeverAllows")).count(),
            1
        );
        assert!(!s.sweeper.log().concat().contains(SECRET_PATH));
        Ok(())
    });
}

#[test]
fn quotes_newlines_and_escape_codes_from_a_pod_stay_text() {
    scenario(async |s| {
        let webhook = Webhook::start(s, &arn("secretsmanager", "secret:webhook")).await?;
        let id = &s.add_attached_group("workers", 2).await?[0];
        // The names of pods and PDBs are checked by Kubernetes. An owner's is free text.
        let mut pod = App::new("odd").pod("odd", &s.node_name(id));
        let owner = "say \"hi\"\nforged\u{1b}[31m\\";
        pod["metadata"]["ownerReferences"] = json!([{"apiVersion": "example.com/v1", "kind": "Odd", "name": owner, "uid": "1", "controller": true}]);
        s.api.create(pod).await?;
        s.add_pdb(App::new("odd").pdb(json!({"minAvailable": 1})), 1).await?;

        scale_in(s, id)?;
        assert_eq!(
            blocker(s, id, Reason::PdbNeverAllows).await?.owner.map(|owner| owner.kind).as_deref(),
            Some("Odd")
        );
        s.keep_sweeping(SWEEP_PAUSE);
        let told = webhook.body_with("forged").await?;
        for shown in [
            s.offramp("status").await?.stdout,
            s.offramp(&format!("explain {id}")).await?.stdout,
            s.offramp("check").await?.exiting(1)?,
            s.kubectl("get retirements").await?.exiting(0)?,
            warning_on(s, &s.node_name(id), "forged").await?,
            told["text"].as_str().unwrap_or_default().to_owned(),
        ] {
            assert_names(&shown, &["\"hi\"", "forged"]);
            assert!(!shown.contains('\u{1b}') && !shown.contains("\nforged"), "{shown:?}");
        }
        for line in s.functions().iter().flat_map(|function| function.log()) {
            assert!(serde_json::from_str::<Value>(&line).is_ok(), "{line:?}");
        }
        s.api.delete_with(&format!("{PODS}/odd"), json!({"gracePeriodSeconds": 0})).await
    });
}

#[test]
fn a_shadow_run_of_every_sample_writes_nothing() {
    scenario(async |s| {
        s.set("OFFRAMP_SHADOW", "true");
        s.set_policy(json!({"repair": {"mode": "Act", "after": "0s"}, "empty": {"mode": "Act", "after": "0s", "minAge": "0s"}})).await?;
        let ids: Vec<InstanceId> =
            (1..=5).map(|n| format!("i-0a1b2c3d4e5f6000{n}").parse()).collect::<Result<_, _>>()?;
        s.account.edit(|account| account.add_group_of(ScalingGroup::attached("workers", CLUSTER, 5), &ids));
        s.nodes_settled().await?;
        s.deploy_on(&ids[0], App::new("web"), 2).await?;
        s.nodes.kill_kubelet(&ids[4]);

        let now = Timestamp::now().strftime("%FT%T").to_string();
        for file in std::fs::read_dir(programs::repository().join("events"))? {
            let path = file?.path();
            if path.extension().is_some_and(|extension| extension == "json")
                && !path.ends_with("malformed.json")
            {
                s.send([std::fs::read_to_string(path)?.replace("2026-05-12T09:30:00", &now)]);
            }
        }
        scale_in(s, &ids[1])?;
        assert!(s.events.sent() > 20);
        s.idle().await?;
        s.sweep().await?;
        s.idle().await?;

        assert_names(&s.intake.log().concat(), &["\"plan\"", "evict"]);
        assert_names(&s.sweeper.log().concat(), &["\"summary\""]);
        let requests = s.audit.requests()?;
        assert!(!requests.is_empty() && requests.iter().all(|request| !request.is_write()), "{requests:#?}");
        assert!(s.aws.calls().iter().all(|call| !call.is_write()), "{:#?}", s.aws.calls());
        assert_eq!(s.events.dead_letters(), [""; 0]);
        Ok(())
    });
}

#[test]
fn a_webhook_gets_its_secret_headers_and_is_tried_again_with_no_sweep_until_it_takes_the_message() {
    scenario(async |s| {
        let attempts = Arc::<Mutex<Vec<(HeaderMap, Value)>>>::default();
        let inbox = attempts.clone();
        let receive = async move |headers: HeaderMap, Json(body): Json<Value>| {
            lock(&inbox).push((headers, body));
            if lock(&inbox).len() <= 4 { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::ACCEPTED }
        };
        let (address, _server) = serve(Router::new().fallback(receive)).await?;
        let (secret, key) = (arn("secretsmanager", "secret:pager"), "GenieKey made-up-key");
        s.aws.put_secret(
            &secret,
            &json!({"url": format!("http://{address}"), "headers": {"Authorization": key}}).to_string(),
        );
        s.sweeper.set("OFFRAMP_WEBHOOK_URL_FROM", &secret);

        let id = &s.add_attached_group("workers", 2).await?[0];
        pin_on(s, id, App::new("ledger")).await?;
        scale_in(s, id)?;
        blocker(s, id, Reason::PdbNeverAllows).await?;
        s.sweep().await?;
        let is_taken = |(_, body): &(HeaderMap, Value)| body.to_string().contains("PdbNeverAllows");
        until("the message to be taken", async || {
            Ok(lock(&attempts).iter().skip(4).any(is_taken).then_some(()))
        })
        .await?;
        assert!(lock(&attempts).iter().all(|(headers, _)| headers["authorization"] == key));
        assert!(!s.sweeper.log().concat().contains("made-up-key"));
        Ok(())
    });
}
