//! What people are told when a Roll's status changes.

use jiff::Timestamp;

use crate::{
    notification::{Notification, NotificationKind},
    record::CauseKind,
    roll::{Roll, RollPhase},
    text::printable,
};

/// To be sent once `after` has been stored in place of `before`.
pub fn roll_news(before: &Roll, after: &Roll, now: Timestamp) -> Vec<Notification> {
    let has_become = |phase| before.status.phase != phase && after.status.phase == phase;
    let has_stalled = after.status.phase == RollPhase::Pending && after.is_stalled() && !before.is_stalled();
    let finished = after.status.stages_done.filter(|_| after.status.stages_done > before.status.stages_done);
    let message = &after.status.message;
    let news = [
        finished
            .map(|number| (NotificationKind::StageFinished, format!("stage {number} is over; {message}"))),
        has_become(RollPhase::AwaitingApproval).then(|| (NotificationKind::ApprovalDue, message.clone())),
        has_become(RollPhase::Halted).then(|| (NotificationKind::RollHalted, message.clone())),
        has_stalled.then(|| (NotificationKind::Finding, message.clone())),
    ];
    let notification = |(kind, message)| Notification {
        group: Some(after.spec.group.clone()),
        cause: Some(CauseKind::Roll),
        ..Notification::of_fleet(kind, printable(&format!("roll {}: {message}", after.name)), now)
    };
    news.into_iter().flatten().map(notification).collect()
}
