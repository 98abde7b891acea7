//! What a voluntary retirement would do, from the same decisions that would carry it out.

use jiff::Timestamp;

use super::{Departure, Observation, Planner};
use crate::{
    InstanceId,
    error::ApiError,
    record::{Cause, CauseKind, Record},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Forecast {
    /// The group is scaled up first, and the drain waits for the new node.
    pub surges: bool,
    /// The instance has a Node to drain.
    pub drains: bool,
    /// `None`: the instance is left running.
    pub departure: Option<Departure>,
}

/// For a retirement that is admitted now. The error is that of a reading that it would need.
pub fn forecast(
    seen: &Observation,
    instance: &InstanceId,
    cause: CauseKind,
    now: Timestamp,
) -> Result<Forecast, ApiError> {
    seen.account().error().cloned().map_or(Ok(()), Err)?;
    let (mut record, cause) = (Record::blank(instance.clone()), Cause::new(cause, "", now));
    record.status.add_cause(cause.clone(), now);
    record.status.admit(&cause, now);
    let planner = Planner::new(seen, record, now);
    let surges = cause.kind != CauseKind::Empty && planner.needs_replacement(seen.rules()?);
    Ok(Forecast { surges, drains: seen.node()?.is_some(), departure: planner.departure(surges)? })
}
