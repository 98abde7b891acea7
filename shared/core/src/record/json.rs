//! Reads a Retirement and a PastRetirement from the API server's JSON.

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, value::RawValue};

use super::{
    Entry, PastRetirement, PodEntry, Requester, Retirement, RetirementSpec, RetirementStatus,
    blocker::Blocker,
};
use crate::kubernetes::json::{Metadata, Time, nullable, part, read_through};

#[derive(Deserialize)]
struct WireRetirement {
    metadata: Metadata,
    #[serde(default, deserialize_with = "nullable")]
    spec: WireRequest,
    status: Option<Box<RawValue>>,
}

/// A Retirement's spec. People write it, so a time that Kubernetes accepts and we cannot read counts as unset.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WireRequest {
    requested_at: Time,
    requested_by: Value,
    reason: Option<String>,
    cancelled_at: Time,
}

read_through!(WireRetirement => Option<Retirement>);

impl WireRetirement {
    /// Converts the resource. An unreadable status is flagged, not taken for empty: it may hold a hook or a surge.
    fn read(self) -> Result<Option<Retirement>, String> {
        let Self { metadata, spec, status } = self;
        let Ok(instance) = metadata.name.parse() else { return Ok(None) };
        let text = status.as_deref().map_or("{}", RawValue::get);
        let status = serde_json::from_str(text).or_else(|_| salvage(text));
        Ok(Some(Retirement {
            instance,
            version: metadata.version(),
            created_at: metadata.creation_timestamp.0,
            spec: RetirementSpec {
                requested_at: spec.requested_at.0,
                requested_by: Requester::deserialize(spec.requested_by).ok(),
                reason: spec.reason,
                cancelled_at: spec.cancelled_at.0,
            },
            unreadable: status.as_ref().err().cloned(),
            status: status.unwrap_or_default(),
        }))
    }
}

#[derive(Deserialize)]
struct WirePastRetirement {
    spec: ArchivedRetirement,
}

#[derive(Deserialize)]
struct ArchivedRetirement {
    instance: String,
    status: Option<Box<RawValue>>,
}

read_through!(WirePastRetirement => PastRetirement);

impl WirePastRetirement {
    fn read(self) -> Result<PastRetirement, String> {
        let ArchivedRetirement { instance, status } = self.spec;
        let metadata = Metadata::named(instance);
        let retirement = WireRetirement { metadata, spec: WireRequest::default(), status }.read()?;
        retirement
            .map(PastRetirement)
            .ok_or_else(|| "a PastRetirement's spec.instance is no instance id".into())
    }
}

/// Reads a status that does not decode as it stands, or names the field at fault. It is several times slower.
fn salvage(text: &str) -> Result<RetirementStatus, String> {
    let mut status = serde_json::from_str(text).map_err(|error| format!("status: {error}"))?;
    keep_readable::<Blocker>(&mut status, "blockers");
    keep_readable::<Entry>(&mut status, "timeline");
    keep_readable::<PodEntry>(&mut status, "pods");
    part(status, "status")
}

/// Drops the items of a status list that cannot be decoded. A newer version may write them, and they only inform.
fn keep_readable<T: DeserializeOwned>(status: &mut Value, list: &str) {
    if let Some(Value::Array(items)) = status.get_mut(list) {
        items.retain(|item| T::deserialize(item).is_ok());
    }
}
