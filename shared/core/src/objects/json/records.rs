//! The objects in which Offramp keeps its own state.

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Metadata, Time, nullable, read_through};
use crate::{
    blocker::Blocker,
    objects::Lease,
    pause::Pause,
    policy::Policy,
    record::{Entry, PastRetirement, PodEntry, Requester, Retirement, RetirementSpec},
    roll::Roll,
    seconds,
};

#[derive(Deserialize)]
struct WireRetirement {
    metadata: Metadata,
    #[serde(default, deserialize_with = "nullable")]
    spec: Request,
    #[serde(default)]
    status: Value,
}

/// People write this, so a time that Kubernetes accepts and we cannot read counts as unset.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Request {
    requested_at: Time,
    requested_by: Value,
    reason: Option<String>,
    cancelled_at: Time,
}

read_through!(WireRetirement => Option<Retirement>);

impl WireRetirement {
    /// An unreadable status is flagged, and never taken for an empty one: it may hold a hook or extra capacity.
    fn read(self) -> Result<Option<Retirement>, String> {
        let Self { metadata, spec, mut status } = self;
        let Ok(instance) = metadata.name.parse() else { return Ok(None) };
        keep_readable::<Blocker>(&mut status, "blockers");
        keep_readable::<Entry>(&mut status, "timeline");
        keep_readable::<PodEntry>(&mut status, "pods");
        let status = part(status, "status");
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
    #[serde(default)]
    status: Value,
}

read_through!(WirePastRetirement => PastRetirement);

impl WirePastRetirement {
    fn read(self) -> Result<PastRetirement, String> {
        let ArchivedRetirement { instance, status } = self.spec;
        let metadata = Metadata { name: instance, ..Metadata::default() };
        let retirement = WireRetirement { metadata, spec: Request::default(), status }.read()?;
        retirement
            .map(PastRetirement)
            .ok_or_else(|| "a PastRetirement's spec.instance is no instance id".into())
    }
}

/// A newer version may know kinds of blockers and entries that this one does not. They only inform.
fn keep_readable<T: DeserializeOwned>(status: &mut Value, list: &str) {
    if let Some(Value::Array(items)) = status.get_mut(list) {
        items.retain(|item| T::deserialize(item).is_ok());
    }
}

fn part<T: DeserializeOwned + Default>(value: Value, field: &str) -> Result<T, String> {
    let read: Result<Option<T>, _> = serde_path_to_error::deserialize(value);
    read.map(Option::unwrap_or_default)
        .map_err(|error| format!("{field}.{}: {}", error.path(), error.inner()))
}

#[derive(Deserialize)]
struct WireRoll {
    metadata: Metadata,
    #[serde(default)]
    spec: Value,
    #[serde(default)]
    status: Value,
}

read_through!(WireRoll => Roll);

impl WireRoll {
    fn read(self) -> Result<Roll, String> {
        let Self { metadata, spec, status } = self;
        let parts = part(spec, "spec").and_then(|spec| Ok((spec, part(status, "status")?)));
        let unreadable = parts.as_ref().err().cloned();
        let (spec, status) = parts.unwrap_or_default();
        Ok(Roll {
            version: metadata.version(),
            generation: metadata.generation,
            created_at: metadata.creation_timestamp.0.unwrap_or_default(),
            spec,
            status,
            name: metadata.name,
            unreadable,
        })
    }
}

#[derive(Deserialize)]
struct WirePause {
    metadata: Metadata,
    #[serde(default)]
    spec: Value,
}

read_through!(WirePause => Pause);

impl WirePause {
    fn read(self) -> Result<Pause, String> {
        let spec = part(self.spec, "spec");
        let unreadable = spec.as_ref().err().cloned();
        Ok(Pause { name: self.metadata.name, spec: spec.unwrap_or_default(), unreadable })
    }
}

#[derive(Deserialize)]
struct WirePolicy {
    #[serde(default)]
    spec: Value,
}

read_through!(WirePolicy => Policy);

impl WirePolicy {
    fn read(self) -> Result<Policy, String> {
        Policy::from_spec(&self.spec).map_err(|error| format!("the RetirementPolicy is invalid: {error}"))
    }
}

#[derive(Deserialize)]
struct WireLease {
    metadata: Metadata,
    #[serde(default, deserialize_with = "nullable")]
    spec: LeaseSpec,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct LeaseSpec {
    holder_identity: Option<String>,
    renew_time: Time,
    lease_duration_seconds: Option<i32>,
}

read_through!(WireLease => Lease);

impl WireLease {
    fn read(self) -> Result<Lease, String> {
        let Self { mut metadata, spec } = self;
        let duration = seconds(spec.lease_duration_seconds.unwrap_or(0).into());
        Ok(Lease {
            version: metadata.version(),
            holder: spec.holder_identity.filter(|holder| !holder.is_empty()),
            until: spec.renew_time.0.map(|renewed| renewed + duration),
            note: metadata.annotations.remove(Lease::NOTE_ANNOTATION),
            surges: metadata.annotations.remove(Lease::SURGES_ANNOTATION),
            name: metadata.name,
        })
    }
}

impl Lease {
    pub const NOTE_ANNOTATION: &str = "offramp/note";
    pub const SURGES_ANNOTATION: &str = "offramp/surges";
}
