//! Handles the invalid parts of an answer.
//!
//! One invalid entry must neither fail its list nor pass for absent. So it is logged, and read in the way that makes
//! Offramp do less.

use offramp_core::{InstanceId, Timestamp, text::clip};
use offramp_engine::Result;

use crate::call::AwsCall;

/// The latest time that is accepted. It leaves room to add any period without overflow.
const FAR_FUTURE: Timestamp = Timestamp::constant(100_000_000_000, 0);

pub(super) fn timestamp(time: Option<aws_smithy_types::DateTime>) -> Option<Timestamp> {
    let latest = FAR_FUTURE.as_nanosecond();
    Timestamp::from_nanosecond(time?.as_nanos().clamp(0, latest)).ok()
}

pub(super) fn report(call: AwsCall, subject: &str, field: &str) {
    tracing::warn!(subject = clip(subject, 255), fault = call.lacks(field).message, "an entry is absurd");
}

/// Returns the value, or else logs the field and returns `stand_in`.
pub(super) fn or_else<T>(value: Option<T>, stand_in: T, call: AwsCall, subject: &str, field: &str) -> T {
    value.unwrap_or_else(|| {
        report(call, subject, field);
        stand_in
    })
}

pub(super) fn instance_id(call: AwsCall, id: Option<&str>) -> Option<InstanceId> {
    let parsed = id.and_then(|id| id.parse().ok());
    if parsed.is_none() {
        report(call, id.unwrap_or_default(), "instance id");
    }
    parsed
}

/// Drops the entries without an id or name. Fails if one could be something that was asked for and is missing.
pub(super) fn identified<T>(call: AwsCall, entries: Vec<Option<T>>, asked_for: usize) -> Result<Vec<T>> {
    let listed = entries.len();
    let known: Vec<T> = entries.into_iter().flatten().collect();
    if known.len() < listed.min(asked_for) { Err(call.lacks("id or name")) } else { Ok(known) }
}
