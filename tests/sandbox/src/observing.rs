//! Looking at a sandbox, and waiting for things to happen in it.

use anyhow::{Context, Result};
use offramp_core::{
    InstanceId, Timestamp,
    aws::{HookResult, InstanceState},
    record::{Outcome, RetirementStatus},
};
use offramp_sim::account::{Ending, Machine};
use serde_json::{Value, json};

use crate::{
    Sandbox,
    hosts::Hosts,
    karpenter,
    kubernetes::{HOLD, Request, node_name},
    sync::until,
    workloads::{PDBS, PODS, is_ready, is_stopping},
};

pub const RETIREMENTS: &str = "/apis/offramp.internal/v1/retirements";

impl Sandbox {
    pub fn machine(&self, id: &InstanceId) -> Machine {
        self.account.read(|account| account.machines[id].clone())
    }

    pub fn is_running(&self, id: &InstanceId) -> bool {
        self.machine(id).instance.state == InstanceState::Running
    }

    pub fn node_name(&self, id: &InstanceId) -> String {
        node_name(&self.machine(id).instance).into()
    }

    pub async fn node(&self, id: &InstanceId) -> Result<Value> {
        self.api.get(&format!("/api/v1/nodes/{}", self.node_name(id))).await
    }

    /// A group's desired capacity, its maximum, and how many instances it has launched.
    pub fn capacity(&self, group: &str) -> (u32, u32, usize) {
        self.account.read(|account| {
            let group = &account.groups[group];
            (group.group.desired, group.group.max, group.launches)
        })
    }

    /// The nodes that are cordoned, tainted, or marked by Offramp.
    pub async fn marked_nodes(&self) -> Result<Vec<Value>> {
        let mut nodes = self.api.list("/api/v1/nodes").await?;
        nodes.retain(|node| {
            let marks = [&node["metadata"]["annotations"], &node["metadata"]["labels"], &node["spec"]];
            let marks = marks.map(Value::to_string).concat();
            ["offramp/", "unschedulable", "exclude-from", "scale-down"]
                .iter()
                .any(|mark| marks.contains(mark))
        });
        Ok(nodes)
    }

    /// Without those that were deleted and have stopped, whose objects linger for a moment.
    async fn pods(&self, path: &str) -> Result<Vec<Value>> {
        let has_ended = |pod: &Value| matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"));
        let mut pods = self.api.list(path).await?;
        pods.retain(|pod| !(is_stopping(pod) && has_ended(pod)));
        Ok(pods)
    }

    pub async fn pods_of(&self, app: &str) -> Result<Vec<Value>> {
        self.pods(&format!("{PODS}?labelSelector=app%3D{app}")).await
    }

    pub async fn pods_on(&self, id: &InstanceId) -> Result<Vec<Value>> {
        self.pods(&format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{}", self.node_name(id))).await
    }

    /// Waits until the application has exactly this many pods, all of them Ready.
    pub async fn ready_pods(&self, app: &str, count: usize) -> Result<Vec<Value>> {
        until(&format!("{count} Ready pods of {app}"), async || {
            let pods = self.pods_of(app).await?;
            Ok((pods.len() == count && pods.iter().all(|pod| is_ready(pod) && !is_stopping(pod)))
                .then_some(pods))
        })
        .await
    }

    /// Waits until a pod of the default namespace has been told to stop.
    pub async fn stopping_pod(&self, name: &str) -> Result<Value> {
        let path = format!("{PODS}/{name}");
        until(&format!("{name} to be told to stop"), async || {
            Ok(Some(self.api.get(&path).await?).filter(is_stopping))
        })
        .await
    }

    /// Lets a pod with the `HOLD` annotation stop.
    pub async fn release(&self, name: &str) -> Result<()> {
        self.api
            .patch(&format!("{PODS}/{name}"), json!({"metadata": {"annotations": {HOLD: null}}}))
            .await
            .map(drop)
    }

    /// Creates a PDB in the default namespace, and waits until it has counted this many healthy pods.
    pub async fn add_pdb(&self, pdb: Value, healthy: usize) -> Result<()> {
        let path = format!("{PDBS}/{}", crate::workloads::name_of(&self.api.create(pdb).await?));
        until(&path, async || {
            let status = &self.api.get(&path).await?["status"];
            Ok((status["observedGeneration"] == 1 && status["currentHealthy"] == healthy).then_some(()))
        })
        .await
    }

    /// Every attempt so far, refused ones too.
    pub fn evictions(&self) -> Result<Vec<Request>> {
        Ok(self.audit.requests()?.into_iter().filter(|request| request.evicts().is_some()).collect())
    }

    pub async fn retirement(&self, id: &InstanceId) -> Result<Option<RetirementStatus>> {
        let found = self.api.find(&format!("{RETIREMENTS}/{id}")).await?;
        let status = found.map(|mut found| found["status"].take()).filter(|status| !status.is_null());
        Ok(status.map(serde_json::from_value).transpose()?)
    }

    /// Waits until the instance's record passes the test.
    pub async fn retirement_where(
        &self,
        id: &InstanceId,
        what: &str,
        test: impl Fn(&RetirementStatus) -> bool,
    ) -> Result<RetirementStatus> {
        until(&format!("{id}: {what}"), async || Ok(self.retirement(id).await?.filter(&test))).await
    }

    /// Waits until the retirement is over.
    pub async fn outcome(&self, id: &InstanceId) -> Result<Outcome> {
        self.retirement_where(id, "the end", RetirementStatus::is_finished)
            .await?
            .outcome
            .context("no outcome")
    }

    /// How the instance's latest lifecycle action ended, if one has.
    pub fn hook_ending(&self, id: &InstanceId) -> Option<Ending> {
        self.account.read(|account| {
            account
                .ended_actions
                .iter()
                .rfind(|(action, _)| action.instance == *id)
                .map(|(_, ending)| *ending)
        })
    }

    /// Waits until the instance's hook has its answer.
    pub async fn hook_answer(&self, id: &InstanceId) -> Result<(HookResult, Timestamp)> {
        match until(&format!("{id}: the hook's answer"), async || Ok(self.hook_ending(id))).await? {
            Ending::Answered(result, at) => Ok((result, at)),
            ending => anyhow::bail!("the hook of {id} got no answer: {ending:?}"),
        }
    }

    /// Waits until all queues are empty.
    pub async fn idle(&self) -> Result<()> {
        until("empty queues", async || {
            Ok([&self.events, &self.wake_ups, &self.sweep_requests]
                .iter()
                .all(|queue| queue.is_empty())
                .then_some(()))
        })
        .await
    }

    /// What a person needs to see when something has gone wrong.
    pub fn report(&self) -> String {
        let last = |lines: Vec<String>| lines[lines.len().saturating_sub(60)..].join("\n");
        let logs =
            self.functions().map(|function| format!("--- {}\n{}\n", function.name(), last(function.log())));
        let account = last(self.journal.lines().iter().map(ToString::to_string).collect());
        let servers = self.plane.check().err().map(|error| error.to_string()).unwrap_or_default();
        let hosts = self.nodes.hosts.as_ref().map(Hosts::report).unwrap_or_default();
        let karpenter = last(self.plane.log_of(karpenter::PROGRAM));
        let karpenter =
            if karpenter.is_empty() { karpenter } else { format!("--- Karpenter\n{karpenter}\n") };
        format!("--- the account\n{account}\n{}{karpenter}{hosts}{servers}", logs.concat())
    }
}
