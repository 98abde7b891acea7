//! The ways to drain nodes that are compared.

use std::{collections::BTreeSet, path::Path, time::Duration};

use anyhow::{Context, Result};
use futures::future::try_join_all;
use offramp_core::{InstanceId, SignedDuration, Timestamp, seconds};
use offramp_sandbox::{
    Sandbox,
    kubernetes::{Api, Request, User},
    sync::until,
    workloads::{PODS, name_of},
};
use offramp_sim::account::Interruption;
use serde_json::json;
use tokio::sync::Semaphore;

use super::{
    figures::seconds_between,
    nth::{Nth, Settings},
};

/// More would only spend the API server's time on TLS handshakes.
const CONNECTIONS: usize = 110;
const RETRY: Duration = Duration::from_millis(50);

/// A spot instance lasts two minutes from its notice.
const RUN_LIMIT: SignedDuration = seconds(118);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Drainer<'a> {
    Offramp,
    Nth(&'a Path, Settings),
    Kubectl,
    /// No rate limit, no record and no AWS: about the best that the control plane allows.
    TightLoop,
}

impl<'a> Drainer<'a> {
    /// With NTH, if there is one, between them.
    pub fn offramp_and_floor(nth: Option<&'a Path>) -> Vec<Self> {
        let peers = nth
            .into_iter()
            .flat_map(|it| [Self::Nth(it, Settings::Defaults), Self::Nth(it, Settings::Tuned)]);
        [Self::Offramp].into_iter().chain(peers).chain([Self::TightLoop]).collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Offramp => "Offramp",
            Self::Nth(_, Settings::Defaults) => "NTH with its defaults",
            Self::Nth(_, Settings::Tuned) => "NTH, tuned",
            Self::Kubectl => "kubectl drain",
            Self::TightLoop => "tight loop",
        }
    }

    pub fn is_tuned_nth(self) -> bool {
        matches!(self, Self::Nth(_, Settings::Tuned))
    }

    pub fn reads_events(self) -> bool {
        matches!(self, Self::Offramp | Self::Nth(..))
    }
}

/// What sets off a drainer that reads events.
#[derive(Clone, Copy)]
pub enum Notice {
    TerminateHook,
    Spot,
}

pub struct Run {
    pub started_at: Timestamp,
    /// Until the last pod was gone.
    pub seconds: f64,
    /// Until then, too.
    pub requests: Vec<Request>,
    /// Those still there at [`RUN_LIMIT`], where the run was cut off.
    pub pods_left: usize,
}

pub struct Race<'a> {
    s: &'a Sandbox,
    notice: Notice,
    /// Kept between runs, as a warm function keeps its connections.
    api: Api,
    connections: Semaphore,
}

impl<'a> Race<'a> {
    pub fn new(s: &'a Sandbox, notice: Notice) -> Result<Self> {
        Ok(Self {
            s,
            notice,
            api: s.plane.api(User::Administrator)?,
            connections: Semaphore::new(CONNECTIONS),
        })
    }

    /// What this returns must be kept for as long as the drainer is to work.
    pub async fn ready(&self, drainer: Drainer<'_>) -> Result<Option<Nth<'a>>> {
        match drainer {
            Drainer::Nth(program, settings) => Nth::start(self.s, program, settings).await.map(Some),
            _ => Ok(None),
        }
    }

    /// Drains instances that hold this many pods in all.
    pub async fn run(&self, drainer: Drainer<'_>, ids: &[InstanceId], pods: usize) -> Result<Run> {
        let s = self.s;
        let nodes: BTreeSet<_> = ids.iter().map(|id| s.node_name(id)).collect();
        let (audit, earlier, started_at) = (s.plane.audit(), s.kubelet.departures().len(), Timestamp::now());
        self.start(drainer, ids).await?;
        let end = until("the last pod to go", async || {
            let mut gone = s.kubelet.departures().split_off(earlier);
            gone.retain(|pod| nodes.contains(&pod.node));
            let cut_off = Some(started_at + RUN_LIMIT).filter(|limit| Timestamp::now() > *limit);
            Ok(gone.get(pods - 1).map(|pod| (pod.gone_at, 0)).or(cut_off.map(|at| (at, pods - gone.len()))))
        });
        let (ended_at, pods_left) = end.await?;
        let requests = audit.requests()?.into_iter().filter(|request| request.at <= ended_at).collect();
        Ok(Run { started_at, seconds: seconds_between(started_at, ended_at), requests, pods_left })
    }

    pub async fn start(&self, drainer: Drainer<'_>, ids: &[InstanceId]) -> Result<()> {
        let s = self.s;
        match (drainer, self.notice) {
            (Drainer::Kubectl, _) => {
                let node = s.node_name(ids.first().context("no instance")?);
                s.kubectl(&format!("drain {node} --force --ignore-daemonsets")).await?.exiting(0)?;
            }
            (Drainer::TightLoop, _) => {
                drop(try_join_all(ids.iter().map(|id| self.drain(s.node_name(id)))).await?)
            }
            (_, Notice::TerminateHook) => {
                s.account.edit(|account| ids.iter().try_for_each(|id| account.terminate_member(id, true)))?
            }
            (_, Notice::Spot) => {
                s.account.edit(|account| ids.iter().for_each(|id| account.interrupt(id, Interruption::Spot)))
            }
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
                Some(kube::Error::Api(status)) if status.code == 404 => return Ok(()),
                Some(kube::Error::Api(status)) if status.code == 429 => tokio::time::sleep(RETRY).await,
                _ => return Err(error),
            }
        }
    }
}
