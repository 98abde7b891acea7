//! Leases, with the notes that Offramp keeps on them.

use serde::Deserialize;

use super::{Metadata, Time, nullable, read_through};
use crate::{kubernetes::Lease, seconds};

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
