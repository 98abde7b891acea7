//! Large clusters. They are slow to fill, so one cluster grows from each measurement to the next.

use std::{ops::Range, path::Path};

use anyhow::{Context, Result};
use offramp_core::{InstanceId, Timestamp};
use offramp_sandbox::{
    Sandbox,
    sync::until,
    workloads::{App, PODS},
};
use serde_json::{Value, json};

use super::{
    create_all,
    drainers::{Drainer, Notice, Race},
    figures::{at_least, heading, seconds_between, show},
};

pub struct Fleet<'a> {
    pub s: &'a Sandbox,
    /// They are named `group-1` and so on.
    pub groups: usize,
    group_size: usize,
    /// Those that are not leaving.
    pub busy: Vec<InstanceId>,
    /// The numbers of each one's pods.
    pub pods: Range<usize>,
}

/// Pod 0 belongs to a DaemonSet, and the rest to ReplicaSets.
fn pod(id: &InstanceId, node: &str, index: usize) -> Value {
    let mut pod = App::new("load").pod(&format!("{id}-{index}"), node);
    let kind = if index == 0 { "DaemonSet" } else { "ReplicaSet" };
    pod["metadata"]["ownerReferences"] = json!([{"apiVersion": "apps/v1", "kind": kind, "name": format!("load-{index}"), "uid": "1", "controller": true}]);
    pod
}

impl<'a> Fleet<'a> {
    pub fn new(s: &'a Sandbox, group_size: usize, pods: Range<usize>) -> Self {
        Self { s, groups: 0, group_size, busy: Vec::new(), pods }
    }

    pub async fn add(&mut self, nodes: usize, pods: Range<usize>) -> Result<Vec<InstanceId>> {
        let (s, mut ids) = (self.s, Vec::new());
        while ids.len() < nodes {
            self.groups += 1;
            let size = self.group_size.min(nodes - ids.len()).try_into()?;
            ids.extend(s.add_attached_group(&format!("group-{}", self.groups), size).await?);
        }
        create_all(
            s,
            ids.iter().flat_map(|id| pods.clone().map(move |index| pod(id, &s.node_name(id), index))),
        )
        .await?;
        Ok(ids)
    }

    pub async fn grow_to(&mut self, nodes: usize) -> Result<()> {
        let added = self.add(nodes.saturating_sub(self.busy.len()), self.pods.clone()).await?;
        self.busy.extend(added);
        Ok(())
    }

    /// No kubelet runs here, so the benchmark ends an instance's pods itself.
    pub async fn delete_pods(&self, id: &InstanceId) -> Result<()> {
        for index in 0..self.pods.end {
            self.s.api.delete_with(&format!("{PODS}/{id}-{index}"), json!({"gracePeriodSeconds": 0})).await?;
        }
        Ok(())
    }

    /// With an etcd older than 3.4.31, the API server reads every pod to list those of one node.
    pub async fn first_eviction(&mut self, nth: Option<&Path>, runs: usize) -> Result<f64> {
        let (s, nodes) = (self.s, self.busy.len());
        heading(&format!("first-eviction: warm, among {nodes} nodes and {} pods", nodes * self.pods.len()));
        let (race, mut offramp) = (Race::new(s, Notice::TerminateHook)?, f64::NAN);
        for drainer in Drainer::offramp_and_floor(nth) {
            let (_running, mut waits) = (race.ready(drainer).await?, Vec::new());
            for _ in 0..=runs {
                waits.push(self.time_first_eviction(&race, drainer).await?);
            }
            let median = show(drainer.name(), "ms", waits.split_off(1));
            if drainer == Drainer::Offramp {
                offramp = median;
            } else if drainer.is_tuned_nth() {
                at_least("times faster than tuned NTH", median / offramp, 1.0);
            }
        }
        Ok(offramp)
    }

    async fn time_first_eviction(&mut self, race: &Race<'_>, drainer: Drainer<'_>) -> Result<f64> {
        let (s, id) = (self.s, self.busy.pop().context("too few nodes")?);
        if matches!(drainer, Drainer::Nth(..)) {
            // After a message it pauses for up to two seconds, and is then in a long poll, which is its best case.
            tokio::time::sleep(std::time::Duration::from_millis(2000 + fastrand::u64(..1000))).await;
        }
        let (audit, started_at) = (s.plane.audit(), Timestamp::now());
        race.start(drainer, std::slice::from_ref(&id)).await?;
        let first = async || Ok(audit.requests()?.into_iter().find(|request| request.evicts().is_some()));
        let wait = seconds_between(started_at, until("an eviction", first).await?.at) * 1000.0;
        self.delete_pods(&id).await?;
        if drainer == Drainer::Offramp {
            s.hook_answer(&id).await?;
            let rests = async || Ok((s.events.is_empty() && s.worker.usage().running == 0).then_some(()));
            until("the functions to rest", rests).await?;
        } else {
            // It goes without an event, which would be the next thing that is handled.
            s.api.delete(&format!("/api/v1/nodes/{}", s.node_name(&id))).await?;
            s.account.edit(|account| {
                let machine = account.machines.remove(&id).filter(|_| !drainer.reads_events());
                let group = machine.and_then(|it| account.groups.get_mut(it.instance.group()?));
                group.into_iter().for_each(|group| group.group.desired -= 1);
            });
        }
        Ok(wait)
    }
}
