//! Many small cases side by side in one sandbox: each is a group with an override of its own.

use anyhow::{Context, Result, ensure};
use offramp_core::{InstanceId, aws::HookResult, record::blocker::Reason};
use offramp_sandbox::{
    Sandbox,
    sync::until,
    workloads::{App, is_stopping},
};
use serde_json::{Value, json};

use crate::harness::blocker;

/// Applies a policy with these overrides, by group, in which the groups share no limit.
pub async fn override_each(s: &Sandbox, cases: &[(&str, Value)]) -> Result<()> {
    let overrides = cases.iter().filter(|(_, rules)| *rules != json!({})).map(|(group, rules)| {
        let mut rules = rules.clone();
        rules["groups"] = json!([group]);
        rules
    });
    s.set_policy(json!({
        "budget": {"nodes": 100, "maxNodes": 100},
        "repair": {"maxUnhealthy": "100%", "maxPerHour": 100},
        "overrides": Value::from_iter(overrides),
    }))
    .await
}

/// Applies the overrides, and adds a group of one instance for each.
pub async fn one_node_each<const N: usize>(
    s: &Sandbox,
    cases: [(&str, Value); N],
) -> Result<[InstanceId; N]> {
    override_each(s, &cases).await?;
    let mut ids = Vec::new();
    for (group, _) in cases {
        ids.extend(s.add_attached_group(group, 1).await?);
    }
    ids.try_into().ok().context("a group has not one member")
}

pub fn group_of(s: &Sandbox, id: &InstanceId) -> String {
    s.machine(id).instance.group().unwrap_or("none").to_owned()
}

/// Runs one replica that can only be in the instance's group.
pub async fn run_beside(s: &Sandbox, id: &InstanceId, app: App) -> Result<App> {
    let app = app.only_in(&group_of(s, id));
    s.api.create(app.deployment(1)).await?;
    s.ready_pods(app.name(), 1).await?;
    Ok(app)
}

/// The same on each instance, with an application that is named after its group.
pub async fn fill(s: &Sandbox, ids: &[InstanceId]) -> Result<()> {
    let runs = ids.iter().map(|id| run_beside(s, id, App::new(&group_of(s, id))));
    futures::future::try_join_all(runs).await.map(drop)
}

/// Has the group replace the instance, which fires its terminate hook.
pub fn fire_hook(s: &Sandbox, id: &InstanceId) -> Result<()> {
    Ok(s.account.edit(|account| account.terminate_member(id, false))?)
}

/// The applications that have a pod on the node which has not been told to stop, in order.
pub async fn running_on(s: &Sandbox, id: &InstanceId) -> Result<Vec<String>> {
    let pods = s.pods_on(id).await?;
    let running = pods.iter().filter(|pod| !is_stopping(pod));
    Ok(running.filter_map(|pod| pod["metadata"]["labels"]["app"].as_str().map(Into::into)).collect())
}

pub async fn until_running_on(s: &Sandbox, id: &InstanceId, apps: &[&str]) -> Result<()> {
    until(&format!("only {apps:?} on {id}"), async || Ok((running_on(s, id).await? == apps).then_some(())))
        .await
}

pub async fn is_cordoned(s: &Sandbox, id: &InstanceId) -> Result<bool> {
    Ok(s.node(id).await?["spec"]["unschedulable"] == true)
}

pub async fn until_tainted(s: &Sandbox, id: &InstanceId, key: &str) -> Result<()> {
    until(&format!("the taint {key} on {id}"), async || {
        let node = s.node(id).await?;
        Ok(node["spec"]["taints"].as_array().into_iter().flatten().any(|it| it["key"] == key).then_some(()))
    })
    .await
}

/// Waits until each instance has been terminated.
pub async fn leave(s: &Sandbox, ids: &[&InstanceId]) -> Result<()> {
    for id in ids {
        let what = format!("{id} of {} to leave", group_of(s, id));
        until(&what, async || Ok((!s.is_running(id)).then_some(()))).await?;
    }
    Ok(())
}

/// Waits until each has this blocker, and then finds it in service.
pub async fn stay(s: &Sandbox, ids: &[&InstanceId], reason: Reason) -> Result<()> {
    for id in ids {
        let group = group_of(s, id);
        blocker(s, id, reason).await.with_context(|| format!("in group {group}"))?;
        ensure!(s.is_running(id) && !is_cordoned(s, id).await?, "{id} of {group} is out of service");
    }
    Ok(())
}

/// Waits until the instance has this blocker, and then finds its hook unanswered.
pub async fn hook_waits(s: &Sandbox, id: &InstanceId, reason: Reason) -> Result<()> {
    blocker(s, id, reason).await?;
    ensure!(s.hook_ending(id).is_none(), "the hook of {} has ended", group_of(s, id));
    Ok(())
}

pub async fn hook_continues(s: &Sandbox, id: &InstanceId) -> Result<()> {
    let (result, _) = s.hook_answer(id).await?;
    ensure!(result == HookResult::Continue, "the hook of {} got {result:?}", group_of(s, id));
    Ok(())
}

/// One of Offramp's resources.
pub async fn create(s: &Sandbox, kind: &str, name: &str, spec: Value) -> Result<()> {
    let object =
        json!({"apiVersion": "offramp.internal/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    s.api.create(object).await.map(drop)
}
