//! Events from EC2. The instance comes from the detail, since the ARNs in `resources` are not valid ones.

use jiff::{SignedDuration, Timestamp};

use super::{
    Malformed, Parsed,
    fields::{EventFields, quoted},
};
use crate::{
    aws::{
        InstanceState,
        notice::{Notice, NoticeKind},
    },
    minutes,
};

const WARNING: SignedDuration = minutes(2);
const LONGEST_WARNING: SignedDuration = minutes(24 * 60);

pub fn spot(detail: EventFields, at: Timestamp) -> Result<Parsed, Malformed> {
    let hibernates = detail.text("instance-action") == Some("hibernate");
    notice(detail, at, NoticeKind::Spot { deadline: if hibernates { at } else { at + WARNING } })
}

pub fn capacity_reservation(detail: EventFields, at: Timestamp) -> Result<Parsed, Malformed> {
    // AWS's Capacity Block sample repeats the event's own time here. Believing that would delete every pod
    // at once, past its budget; if it is true, the instance is gone whatever we assume.
    let stated = detail.time("instance-termination-time").filter(|time| *time > at);
    let deadline = stated.unwrap_or(at + WARNING).min(at + LONGEST_WARNING);
    notice(detail, at, NoticeKind::CapacityReservation { deadline })
}

pub fn rebalance(detail: EventFields, at: Timestamp) -> Result<Parsed, Malformed> {
    notice(detail, at, NoticeKind::Rebalance)
}

pub fn state_change(detail: EventFields, at: Timestamp) -> Result<Parsed, Malformed> {
    let state = match detail.required("state")? {
        "stopping" => InstanceState::Stopping,
        "stopped" => InstanceState::Stopped,
        "shutting-down" => InstanceState::ShuttingDown,
        "terminated" => InstanceState::Terminated,
        other => {
            let reason = format!("an instance whose state is {} is not on its way down", quoted(other));
            return Ok(Parsed::Irrelevant(reason));
        }
    };
    notice(detail, at, NoticeKind::StateChange { state })
}

fn notice(detail: EventFields, at: Timestamp, kind: NoticeKind) -> Result<Parsed, Malformed> {
    Ok(Parsed::Notices(vec![Notice { instance: detail.instance("instance-id")?, at, kind }]))
}
