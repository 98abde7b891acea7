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
    kubernetes::annotations::RETIRE_ANNOTATION,
    record::{
        Outcome,
        blocker::{Blocker, Reason},
    },
};
use offramp_sandbox::{
    Pace, RETIREMENTS, Sandbox,
    kubernetes::{ControlPlane, Controllers, User},
    programs,
    sync::{lock, until},
    workloads::App,
};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::names::Witness;

pub const ROLLS: &str = "/apis/offramp.internal/v1/rolls";
pub const SWEEP_PAUSE: Duration = Duration::from_millis(700);

/// However many tests cargo starts at once. A test mostly waits, so two cores do for these.
static PLANES_AT_ONCE: Semaphore = Semaphore::const_new(4);
static IDLE_PLANES: Mutex<Vec<Arc<ControlPlane>>> = Mutex::new(Vec::new());

/// Pods are trusted as soon as they are Ready, which spares each drain half a minute.
///
/// The test must put back whatever it changes beyond what `ControlPlane::reset` removes.
pub fn scenario(test: impl AsyncFnOnce(&Sandbox) -> Result<()>) {
    run(without_settling(test), true);
}

/// For a test of the defaults.
pub fn scenario_with_no_policy(test: impl AsyncFnOnce(&Sandbox) -> Result<()>) {
    run(test, true);
}

fn without_settling(
    test: impl AsyncFnOnce(&Sandbox) -> Result<()>,
) -> impl AsyncFnOnce(&Sandbox) -> Result<()> {
    async |s| {
        s.set_policy(json!({"drain": {"settleTime": "0s"}})).await?;
        test(s).await
    }
}

/// For a test that leaves its control plane unfit for others.
pub fn spoiling_scenario(test: impl AsyncFnOnce(&Sandbox) -> Result<()>) {
    run(without_settling(test), false);
}

/// For a test in which the developer has one of the shipped roles.
pub fn as_developer(role: &str, test: impl AsyncFnOnce(&Sandbox) -> Result<()>) {
    scenario(async |s| {
        bind_developer(s, role).await?;
        test(s).await?;
        s.kubectl("delete clusterrolebinding developer").await?.exiting(0).map(drop)
    });
}

pub async fn bind_developer(s: &Sandbox, role: &str) -> Result<()> {
    s.kubectl(&format!("create clusterrolebinding developer --clusterrole={role} --user=developer"))
        .await?
        .exiting(0)?;
    let api = s.plane.api(User::Developer)?;
    until("the binding", async || Ok(api.get(RETIREMENTS).await.ok().map(drop))).await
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
    let witness = Witness::start(&sandbox, &test_name()).await?;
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
    witness.confirm(&sandbox).await?;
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

/// Such as `drains::a_launch_hook_waits_for_the_node_to_be_ready`. Cargo names each test's thread after it.
fn test_name() -> String {
    std::thread::current().name().unwrap_or("test").to_owned()
}

/// For `make test-iam`, which holds the shipped roles against them.
fn record_calls(sandbox: &Sandbox) -> Result<()> {
    let folder = programs::repository().join("target/sandbox-calls");
    fs::create_dir_all(&folder)?;
    let calls = sandbox.aws.calls().into_iter().filter(|call| call.by.is_function());
    let lines =
        calls.map(|call| json!({"function": call.by.name(), "action": call.action}).to_string() + "\n");
    let test = test_name().replace("::", "-");
    Ok(fs::write(folder.join(format!("{test}.jsonl")), lines.collect::<String>())?)
}

/// For a test in which nothing may happen between a command and the test's own next sweep.
pub fn keep_commands_from_sweeping(s: &Sandbox) {
    s.aws.deny_to_operator("sqs:SendMessage");
}

/// One replica under `minAvailable: 1`, which gets no successor to free it.
pub async fn pin_on(s: &Sandbox, id: &InstanceId, app: App) -> Result<()> {
    let app = s.deploy_on(id, app.plainly_evicted(), 1).await?;
    s.add_pdb(app.pdb(json!({"minAvailable": 1})), 1).await
}

/// Waits until the instance's record has a blocker with this reason.
pub async fn blocker(s: &Sandbox, id: &InstanceId, reason: Reason) -> Result<Blocker> {
    let find = |blockers: &[Blocker]| blockers.iter().find(|blocker| blocker.reason == reason).cloned();
    let status =
        s.retirement_where(id, &format!("{reason:?}"), |status| find(&status.blockers).is_some()).await?;
    find(&status.blockers).ok_or_else(|| anyhow!("no such blocker"))
}

/// Waits until an attempt has been given up, and returns why.
pub async fn given_up(s: &Sandbox, id: &InstanceId) -> Result<String> {
    until(&format!("{id} to be given up"), async || {
        let timeline = s.retirement(id).await?.unwrap_or_default().timeline;
        Ok(timeline
            .into_iter()
            .find(|entry| entry.outcome == Some(Outcome::GaveUp))
            .map(|entry| entry.message))
    })
    .await
}

/// Moves every time in the instance's record back, in place of a wait too long for a test.
pub async fn age(s: &Sandbox, id: &InstanceId, by: SignedDuration) -> Result<()> {
    age_object(s, &format!("{RETIREMENTS}/{id}"), by).await
}

/// The same for the status of any object.
pub async fn age_object(s: &Sandbox, path: &str, by: SignedDuration) -> Result<()> {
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
    let path = format!("{path}/status");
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
    annotate(s, id, RETIRE_ANNOTATION, Some("a test")).await
}

/// Sets or removes an annotation of the instance's node.
pub async fn annotate(s: &Sandbox, id: &InstanceId, key: &str, value: Option<&str>) -> Result<()> {
    patch_node(s, id, json!({"metadata": {"annotations": {key: value}}})).await
}

pub async fn patch_node(s: &Sandbox, id: &InstanceId, patch: Value) -> Result<()> {
    s.api.patch(&format!("/api/v1/nodes/{}", s.node_name(id)), patch).await.map(drop)
}

/// Schedules maintenance, under one of EC2's codes, for two weeks from now.
pub fn schedule_event(s: &Sandbox, id: &InstanceId, code: &str) {
    let in_two_weeks = Timestamp::now() + SignedDuration::from_hours(14 * 24);
    s.account.edit(|account| account.schedule_event(std::slice::from_ref(id), code, in_two_weeks));
}

#[track_caller]
pub fn assert_names(text: &str, parts: &[&str]) {
    let unwrapped = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for part in parts {
        assert!(unwrapped.contains(part), "{part:?} is not in:\n{text}");
    }
}
