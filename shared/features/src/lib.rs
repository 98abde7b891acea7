//! Empty on purpose: see this crate's manifest.
