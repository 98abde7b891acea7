//! Reads a Roll from the API server's JSON.

use serde::Deserialize;
use serde_json::Value;

use super::Roll;
use crate::kubernetes::json::{Metadata, part, read_through};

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
