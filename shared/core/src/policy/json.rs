//! Reads a Pause and the RetirementPolicy from the API server's JSON.

use serde::Deserialize;
use serde_json::Value;

use super::{Policy, pause::Pause};
use crate::kubernetes::json::{Metadata, part, read_through};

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
