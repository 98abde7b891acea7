//! What happened, in order and in words.

use std::{
    fmt,
    sync::{Arc, Mutex},
};

use offramp_core::{InstanceId, Timestamp, kubernetes::ObjectName, record::EntryKind};
use serde::Serialize;

use crate::live::lock;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Actor {
    Offramp,
    Ec2,
    AutoScaling,
    Eks,
    LoadBalancer,
    Kubernetes,
    Karpenter,
    Lambda,
    /// A person, an autoscaler, or whatever else a test plays.
    Outside,
    /// A single call by the engine, or a fault injected into one.
    Call,
}

impl fmt::Display for Actor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Offramp => "offramp",
            Self::Ec2 => "ec2",
            Self::AutoScaling => "autoscaling",
            Self::Eks => "eks",
            Self::LoadBalancer => "balancer",
            Self::Kubernetes => "kubernetes",
            Self::Karpenter => "karpenter",
            Self::Lambda => "lambda",
            Self::Outside => "outside",
            Self::Call => "call",
        })
    }
}

/// What a line reports, for readers that sort or fold lines.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Effect {
    Pod(ObjectName, PodChange),
    /// Its containers do not get to run.
    PodFails(ObjectName),
    /// A pod that stayed beside its successor is its ReplicaSet's again.
    PodAdopted,
    HookAnswered,
    /// `TerminateInstanceInAutoScalingGroup` took the instance out of service.
    TerminationAccepted,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PodChange {
    Evicted,
    Deleted,
    Gone,
    /// Its machine went off.
    Killed,
    Ready,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Line {
    pub at: Timestamp,
    pub actor: Actor,
    pub instance: Option<InstanceId>,
    /// The entry's kind, if the line is from a retirement's timeline.
    pub entry: Option<EntryKind>,
    #[serde(skip)]
    pub effect: Option<Effect>,
    pub text: String,
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let instance = self.instance.as_ref().map_or("", InstanceId::as_str);
        write!(f, "{} {:11} {instance:19} {}", self.at.strftime("%T%.3f"), self.actor, self.text)
    }
}

/// A handle on one list of lines. The default keeps nothing, and so formats nothing.
#[derive(Debug, Clone, Default)]
pub struct Journal(Option<Arc<Mutex<Vec<Line>>>>);

impl Journal {
    pub fn recording() -> Self {
        Self(Some(Arc::default()))
    }

    pub fn is_recording(&self) -> bool {
        self.0.is_some()
    }

    pub fn note(&self, at: Timestamp, actor: Actor, instance: Option<&InstanceId>, text: impl fmt::Display) {
        self.push(|| Line {
            at,
            actor,
            instance: instance.cloned(),
            entry: None,
            effect: None,
            text: text.to_string(),
        });
    }

    /// Sets the effect of the line that was just noted.
    pub(crate) fn tag(&self, effect: impl FnOnce() -> Effect) {
        if let Some(lines) = &self.0
            && let Some(line) = lock(lines).last_mut()
        {
            line.effect = Some(effect());
        }
    }

    pub(crate) fn push(&self, line: impl FnOnce() -> Line) {
        if let Some(lines) = &self.0 {
            lock(lines).push(line());
        }
    }

    pub fn lines(&self) -> Vec<Line> {
        self.0.as_ref().map(|lines| lock(lines).clone()).unwrap_or_default()
    }
}

impl fmt::Display for Journal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lines().iter().try_for_each(|line| writeln!(f, "{line}"))
    }
}
