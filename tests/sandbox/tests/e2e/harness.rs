//! Gives each test a fresh account and functions, and an emptied control plane to itself.

use std::{
    fs,
    panic::AssertUnwindSafe,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Result, anyhow};
use futures::FutureExt;
use offramp_core::{
    InstanceId, SignedDuration, Timestamp,
    annotations::RETIRE_ANNOTATION,
    blocker::{Blocker, Reason},
};
use offramp_sandbox::{
    Pace, RETIREMENTS, Sandbox,
    kubernetes::{ControlPlane, Controllers},
    programs,
    sync::{lock, until},
    workloads::App,
};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

pub const SWEEP_PAUSE: Duration = Duration::from_millis(700);

/// However many tests cargo starts at once.
static PLANES_AT_ONCE: Semaphore = Semaphore::const_new(2);
static IDLE_PLANES: Mutex<Vec<Arc<ControlPlane>>> = Mutex::new(Vec::new());

/// The test must put back whatever it changes beyond what `ControlPlane::reset` removes.
pub fn scenario(test: impl AsyncFnOnce(&Sandbox) -> Result<()>) {
    run(test, true);
}

/// For a test that leaves its control plane unfit for others.
pub fn spoiling_scenario(test: impl AsyncFnOnce(&Sandbox) -> Result<()>) {
    run(test, false);
}

fn run(test: impl AsyncFnOnce(&Sandbox) -> Result<()>, reuse: bool) {
    let waiting = tokio::runtime::Builder::new_current_thread().build();
    let _turn = waiting.map(|runtime| runtime.block_on(PLANES_AT_ONCE.acquire()));
    // The runtime's end stops the functions, and comes before anyone else gets the control plane.
    let result =
        tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| runtime.block_on(play(test)));
    match result {
        Ok(plane) => lock(&IDLE_PLANES).extend(reuse.then_some(plane)),
        Err(error) => panic!("{error:#}"),
    }
}

async fn play(test: impl AsyncFnOnce(&Sandbox) -> Result<()>) -> Result<Arc<ControlPlane>> {
    let sandbox = start().await?;
    let result = AssertUnwindSafe(test(&sandbox)).catch_unwind().await;
    if let Err(error) = result.unwrap_or_else(|_| Err(anyhow!("an assertion failed"))) {
        println!("{}", sandbox.report());
        for record in sandbox.api.list(RETIREMENTS).await.unwrap_or_default() {
            println!("--- {}\n{}", record["metadata"]["name"], record["status"]);
        }
        return Err(error);
    }
    for line in sandbox.functions().iter().flat_map(|function| function.log()) {
        assert!(
            !line.contains("k8s-aws-v1.") && !line.contains("made/up+session"),
            "a token is in the log: {line}"
        );
    }
    record_calls(&sandbox)?;
    Ok(sandbox.plane.clone())
}

async fn start() -> Result<Sandbox> {
    let idle = lock(&IDLE_PLANES).pop();
    if let Some(plane) = idle {
        plane.reset().await?;
        return Sandbox::start(plane, Pace::Quick).await;
    }
    let sandbox = Sandbox::start(Arc::new(ControlPlane::start(Controllers::On).await?), Pace::Quick).await?;
    sandbox.install("").await?;
    Ok(sandbox)
}

/// For `make test-iam`, which holds the shipped roles against them.
fn record_calls(sandbox: &Sandbox) -> Result<()> {
    let folder = programs::repository().join("target/sandbox-calls");
    fs::create_dir_all(&folder)?;
    let calls = sandbox.aws.calls().into_iter().filter(|call| call.by.is_function());
    let lines =
        calls.map(|call| json!({"function": call.by.name(), "action": call.action}).to_string() + "\n");
    let test = std::thread::current().name().unwrap_or("test").replace("::", "-");
    Ok(fs::write(folder.join(format!("{test}.jsonl")), lines.collect::<String>())?)
}

/// One replica under `minAvailable: 1`.
pub async fn pin_on(s: &Sandbox, id: &InstanceId, app: App) -> Result<()> {
    let app = s.deploy_on(id, app, 1).await?;
    s.add_pdb(app.pdb(json!({"minAvailable": 1})), 1).await
}

/// Waits until the instance's record has a blocker with this reason.
pub async fn blocker(s: &Sandbox, id: &InstanceId, reason: Reason) -> Result<Blocker> {
    let find = |blockers: &[Blocker]| blockers.iter().find(|blocker| blocker.reason == reason).cloned();
    let status =
        s.retirement_where(id, &format!("{reason:?}"), |status| find(&status.blockers).is_some()).await?;
    find(&status.blockers).ok_or_else(|| anyhow!("no such blocker"))
}

/// Moves every time in the instance's record back, in place of a wait too long for a test.
pub async fn age(s: &Sandbox, id: &InstanceId, by: SignedDuration) -> Result<()> {
    fn shift(value: &mut Value, by: SignedDuration) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| shift(item, by)),
            Value::Object(fields) => fields.values_mut().for_each(|field| shift(field, by)),
            Value::String(text) => {
                *text = text.parse().map_or(text.clone(), |at: Timestamp| (at - by).to_string())
            }
            _ => {}
        }
    }
    let path = format!("{RETIREMENTS}/{id}/status");
    until("a write that meets no conflict", async || {
        let mut record = s.api.get(&path).await?;
        shift(&mut record["status"], by);
        Ok(s.api.patch(&path, record).await.ok().map(drop))
    })
    .await
}

/// Scales in by naming the instance, as Cluster Autoscaler does. That fires its terminate hook.
pub fn scale_in(s: &Sandbox, id: &InstanceId) -> Result<()> {
    Ok(s.account.edit(|account| account.terminate_member(id, true))?)
}

/// Asks for a retirement as `kubectl annotate` would.
pub async fn request_retirement(s: &Sandbox, id: &InstanceId) -> Result<()> {
    let annotation = json!({"metadata": {"annotations": {RETIRE_ANNOTATION: "a test"}}});
    s.api.patch(&format!("/api/v1/nodes/{}", s.node_name(id)), annotation).await.map(drop)
}

#[track_caller]
pub fn assert_names(text: &str, parts: &[&str]) {
    let unwrapped = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for part in parts {
        assert!(unwrapped.contains(part), "{part:?} is not in:\n{text}");
    }
}
