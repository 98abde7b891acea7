//! Messages on the wake queue and the sweep queue. They outlive an upgrade, so every version must stay readable.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    InstanceId,
    aws::notice::Notice,
    kubernetes::Event,
    record::{Record, RetirementStatus, Token},
};

const VERSION: u32 = 1;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum WakeUp {
    /// A test message that shows that both queues and both functions work.
    Canary,
    /// A notice that is not yet known to be ours, or that a sweep recovered.
    Notice { notice: Notice },
    /// Kubernetes Events to write. It is never sent, but a queue may still hold one.
    Events { events: Vec<Event> },
    /// The next reconcile of several retirements. It is never sent, but a queue may still hold one.
    Wave { tokens: BTreeMap<InstanceId, Token> },
    /// A request for an admission: a retirement has been queued, or a place in the budget has come free.
    Admit { at: Timestamp },
    /// A request for a whole sweep, because a person's command has changed something.
    Sweep,
    /// A request to send notifications at once, because a record reports harm.
    Notify,
    /// Messages that a channel has not taken yet, in order.
    Undelivered { channel: Channel, since: Timestamp, messages: Vec<serde_json::Value> },
    /// The next reconcile of a retirement.
    #[serde(rename = "pass")]
    Reconcile {
        instance: InstanceId,
        token: Token,
        /// A copy to work from while the record cannot be read, so that hooks are held through an outage.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        copy: Option<Box<RetirementStatus>>,
        /// Notices that the copy has and the record may not.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        unstored: Vec<Notice>,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Channel {
    Sns,
    Webhook,
}

#[derive(Debug, thiserror::Error)]
pub enum WakeUpError {
    #[error("not a wake-up: {0}")]
    Malformed(#[from] serde_json::Error),
    #[error("wake-up version {0} comes from a newer Offramp; upgrade, then redrive the dead-letter queue")]
    TooNew(u32),
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    body: T,
}

impl WakeUp {
    pub fn reconcile(record: &Record, token: Token, unstored: Vec<Notice>) -> Self {
        let copy = record.status.copy().map(|copy| Box::new(copy.into()));
        Self::Reconcile { instance: record.instance.clone(), token, copy, unstored }
    }

    pub fn encode(&self) -> Result<String, WakeUpError> {
        Ok(serde_json::to_string(&Versioned { version: VERSION, body: self })?)
    }

    pub fn decode(body: &str) -> Result<Self, WakeUpError> {
        let Versioned { version, body } = serde_json::from_str::<Versioned<serde_json::Value>>(body)?;
        if version > VERSION { Err(WakeUpError::TooNew(version)) } else { Ok(serde_json::from_value(body)?) }
    }

    pub fn instance(&self) -> Option<&InstanceId> {
        match self {
            Self::Notice { notice } => Some(&notice.instance),
            Self::Reconcile { instance, .. } => Some(instance),
            _ => None,
        }
    }

    /// Whether it goes on the sweep queue.
    pub fn is_for_sweeper(&self) -> bool {
        matches!(self, Self::Admit { .. } | Self::Sweep | Self::Notify | Self::Undelivered { .. })
    }
}
