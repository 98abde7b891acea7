//! The three ways to drain nodes that are compared.

use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use offramp_core::{InstanceId, Timestamp};
use offramp_sandbox::{
    Sandbox,
    kubernetes::{Api, Request, User},
    sync::until,
    workloads::{PODS, name_of},
};
use offramp_sim::account::Interruption;
use serde_json::json;
use tokio::sync::Semaphore;

use super::figures::seconds_between;

/// More would only spend the API server's time on TLS handshakes.
const CONNECTIONS: usize = 110;
const RETRY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Drainer {
    /// From a terminate hook's event.
    Hook,
    /// From a spot notice.
    Spot,
    Kubectl,
    /// No rate limit, no record and no AWS: about the best that the control plane allows.
    TightLoop,
}

pub struct Run {
    pub started_at: Timestamp,
    /// Until the last pod was gone.
    pub seconds: f64,
    /// Until then, too.
    pub requests: Vec<Request>,
}

pub struct Race<'a> {
    s: &'a Sandbox,
    /// Kept between runs, as a warm function keeps its connections.
    api: Api,
    connections: Semaphore,
}

impl<'a> Race<'a> {
    pub fn new(s: &'a Sandbox) -> Result<Self> {
        Ok(Self { s, api: s.plane.api(User::Administrator)?, connections: Semaphore::new(CONNECTIONS) })
    }

    /// Drains instances that hold this many pods in all.
    pub async fn run(&self, drainer: Drainer, ids: &[InstanceId], pods: usize) -> Result<Run> {
        let s = self.s;
        let nodes: Vec<_> = ids.iter().map(|id| s.node_name(id)).collect();
        let (audit, earlier, started_at) = (s.plane.audit(), s.kubelet.departures().len(), Timestamp::now());
        self.start(drainer, ids).await?;
        let gone_at = until("the last pod to go", async || {
            let departures = s.kubelet.departures().split_off(earlier);
            Ok(departures.iter().filter(|pod| nodes.contains(&pod.node)).nth(pods - 1).map(|pod| pod.gone_at))
        });
        let gone_at = gone_at.await?;
        let requests = audit.requests()?.into_iter().filter(|request| request.at <= gone_at).collect();
        Ok(Run { started_at, seconds: seconds_between(started_at, gone_at), requests })
    }

    pub async fn start(&self, drainer: Drainer, ids: &[InstanceId]) -> Result<()> {
        let s = self.s;
        match drainer {
            Drainer::Hook => {
                s.account.edit(|account| ids.iter().try_for_each(|id| account.terminate_member(id, true)))?
            }
            Drainer::Spot => {
                s.account.edit(|account| ids.iter().for_each(|id| account.interrupt(id, Interruption::Spot)))
            }
            Drainer::Kubectl => {
                let node = s.node_name(ids.first().context("no instance")?);
                s.kubectl(&format!("drain {node} --force --ignore-daemonsets")).await?.exiting(0)?;
            }
            Drainer::TightLoop => drop(try_join_all(ids.iter().map(|id| self.drain(s.node_name(id)))).await?),
        }
        Ok(())
    }

    async fn drain(&self, node: String) -> Result<()> {
        let connection = self.connections.acquire().await?;
        self.api.patch(&format!("/api/v1/nodes/{node}"), json!({"spec": {"unschedulable": true}})).await?;
        let pods = self
            .api
            .list(&format!("/api/v1/pods?resourceVersion=0&fieldSelector=spec.nodeName%3D{node}"))
            .await?;
        drop(connection);
        try_join_all(pods.iter().map(|pod| self.evict(name_of(pod)))).await.map(drop)
    }

    async fn evict(&self, pod: &str) -> Result<()> {
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}});
        loop {
            let connection = self.connections.acquire().await?;
            let Err(error) = self.api.post(&format!("{PODS}/{pod}/eviction"), &eviction).await else {
                return Ok(());
            };
            drop(connection);
            match error.downcast_ref() {
                Some(kube::Error::Api(status)) if status.code == 429 => tokio::time::sleep(RETRY).await,
                _ => return Err(error),
            }
        }
    }
}
