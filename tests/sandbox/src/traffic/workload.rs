//! The services that trials run, as their owners would write them.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{hosts::IMAGE, kubernetes::GROUP_LABEL, workloads::App};

/// The group of the node that is retired. Pods prefer it, so they move to a replacement where there is one.
pub const RETIRING_GROUP: &str = "workers";

const PRE_STOP_SECONDS: u32 = 5;
/// Longer than the preStop, since kube-proxy falls back on stopping pods, which would hide an outage.
const START_SECONDS: u32 = 10;

/// Unless it says otherwise, each is a Deployment of three with no PDB. Its server has a readiness probe and a
/// preStop sleep, is slow to start, and finishes its open requests.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub enum Workload {
    /// Three replicas
    Replicas,
    /// Three replicas under maxUnavailable: 1
    Pdb,
    /// One replica
    Single,
    /// A StatefulSet of three, with two on the node
    StatefulSet,
    /// No probe. It listens before it is Ready, or its own rollouts would lose requests
    NoProbe,
    /// No preStop, under maxUnavailable: 1. It exits at once on SIGTERM
    NoPreStop,
    /// No probe, and on any other node it crashes after 3 s
    CrashEarly,
    /// On any other node it crashes after 20 s
    CrashLate,
    /// On any other node it crashes after 150 s, about a minute into the soak that its Roll then has
    CrashInSoak,
}

impl Workload {
    pub const SOUND: &[Self] =
        &[Self::Replicas, Self::Pdb, Self::Single, Self::StatefulSet, Self::NoProbe, Self::NoPreStop];
    pub const CRASHING: &[Self] = &[Self::CrashEarly, Self::CrashLate];

    /// Of its objects, and their label `app`.
    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Replicas => "3 replicas, no PDB",
            Self::Pdb => "3 replicas, PDB",
            Self::Single => "1 replica",
            Self::StatefulSet => "StatefulSet, 2 of 3 on the node",
            Self::NoProbe => "3 replicas, no probe",
            Self::NoPreStop => "3 replicas, PDB, no preStop",
            Self::CrashEarly => "bad image, crash after 3 s",
            Self::CrashLate => "bad image, crash after 20 s",
            Self::CrashInSoak => "bad image, crash in the soak",
        }
    }

    pub fn replicas(self) -> usize {
        if self == Self::Single { 1 } else { 3 }
    }

    /// How many of them begin on the node that stays.
    pub fn replicas_elsewhere(self) -> usize {
        usize::from(self == Self::StatefulSet)
    }

    pub fn crashes_after(self) -> Option<u32> {
        match self {
            Self::CrashEarly => Some(3),
            Self::CrashLate => Some(20),
            Self::CrashInSoak => Some(150),
            _ => None,
        }
    }

    fn app(self, old_node: &str) -> App {
        let has_probe = !matches!(self, Self::NoProbe | Self::CrashEarly);
        let mut arguments = vec![format!("--listen-after={}", if has_probe { START_SECONDS } else { 0 })];
        if let Some(seconds) = self.crashes_after() {
            arguments.extend([format!("--crash-after={seconds}"), format!("--good-node={old_node}")]);
        }
        let mut container = json!({
            "name": "main", "image": IMAGE, "imagePullPolicy": "Never",
            // With no request it gets the least share there is, and the kubelet beside it starves it on a busy machine.
            "resources": {"requests": {"cpu": "50m"}},
            "env": [{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
        });
        if has_probe {
            container["readinessProbe"] =
                json!({"httpGet": {"port": 8080}, "periodSeconds": 1, "timeoutSeconds": 5});
        }
        if self == Self::NoPreStop {
            arguments.push("--exit-at-once".into());
        } else {
            container["lifecycle"] = json!({"preStop": {"sleep": {"seconds": PRE_STOP_SECONDS}}});
        }
        if self == Self::NoProbe {
            // A pod is not Ready until this ends. On a busy machine it would otherwise be Ready before it listens.
            container["lifecycle"]["postStart"] = json!({"sleep": {"seconds": START_SECONDS}});
        }
        container["args"] = arguments.into();
        let mut app = App::new(&self.name()).preferring(GROUP_LABEL, RETIRING_GROUP);
        app.template["spec"]["containers"] = json!([container]);
        app.template["spec"]["dnsPolicy"] = "Default".into();
        app
    }

    /// Its Deployment or StatefulSet, with only the replicas that begin on the node that stays.
    pub fn owner(self, old_node: &str) -> Value {
        if self != Self::StatefulSet {
            return self.app(old_node).deployment(self.replicas_elsewhere());
        }
        let mut set = self.app(old_node).stateful_set();
        set["spec"]["replicas"] = self.replicas_elsewhere().into();
        set["spec"]["podManagementPolicy"] = "Parallel".into();
        set
    }

    pub fn owner_path(self) -> String {
        let resource = if self == Self::StatefulSet { "statefulsets" } else { "deployments" };
        format!("/apis/apps/v1/namespaces/default/{resource}/{}", self.name())
    }

    pub fn pdb(self) -> Option<Value> {
        matches!(self, Self::Pdb | Self::NoPreStop)
            .then(|| App::new(&self.name()).pdb(json!({"maxUnavailable": 1})))
    }

    pub fn service(self) -> Value {
        json!({
            "apiVersion": "v1", "kind": "Service", "metadata": {"name": self.name(), "namespace": "default"},
            "spec": {"selector": {"app": self.name()}, "ports": [{"port": 80, "targetPort": 8080}]},
        })
    }
}
