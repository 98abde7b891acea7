//! No message is acknowledged before its work is done, stored or passed on, and no good one is set aside.

use offramp_core::{
    CauseKind, Timestamp,
    aws::{
        Transition,
        notice::{self, Notice, NoticeKind, Parsed},
    },
    policy::Mode,
    record::{Cause, RetirementStatus, Status, wake::WakeUp},
};
use offramp_engine::{HookCall, MessageError};
use offramp_sim::{
    Message,
    account::Stage,
    world::{Function, Receipt},
};

use super::{Allowance, CLOCK_SKEW, Check, Referee, Told, Truth, rulebook};

#[derive(Default)]
pub(super) struct Ledger {
    events_read: u64,
    /// By message id.
    parsed: std::collections::BTreeMap<u64, Vec<Notice>>,
    dead_letters: usize,
}

fn notices_in(message: &Message) -> Option<Vec<Notice>> {
    match notice::parse(&message.body, message.sent_at).ok()? {
        Parsed::Notices(notices) => Some(notices),
        _ => Some(Vec::new()),
    }
}

/// The status has this very cause, or has closed it since the notice.
fn knows(status: &RetirementStatus, cause: &Cause, now: Timestamp) -> bool {
    let is_it = |known: &Cause| known.is_same(cause);
    let is_open = if status.is_finished() {
        Status::from(status.clone()).standing_causes().any(is_it)
    } else {
        status.causes.iter().any(is_it)
    };
    let closed =
        status.closed_causes.iter().filter(|closed| closed.kind == cause.kind && closed.key == cause.key);
    is_open
        || closed.into_iter().any(|closed| {
            closed.closed_at + CLOCK_SKEW >= cause.at
                || closed.retry_at.is_some_and(|at| now < at + CLOCK_SKEW)
        })
}

fn carries(wake_up: &WakeUp, notice: &Notice, now: Timestamp) -> bool {
    let cause = notice.cause();
    let is_it = |other: &Notice| other.at >= notice.at && other.cause().is_same(&cause);
    wake_up.instance() == Some(&notice.instance)
        && match wake_up {
            WakeUp::Notice { notice } => is_it(notice),
            WakeUp::Reconcile { copy, unstored, .. } => {
                unstored.iter().any(is_it) || copy.as_ref().is_some_and(|copy| knows(copy, &cause, now))
            }
            _ => false,
        }
}

impl Referee {
    pub(super) fn read_queues(&mut self, truth: &Truth) {
        let (events, wake) = (&truth.account.event_queue, &truth.account.wake_queue);
        let read = std::mem::replace(&mut self.messages.events_read, events.sent);
        for message in events.messages.iter().filter(|message| message.id > read) {
            let notices = notices_in(message).unwrap_or_default();
            self.messages.parsed.insert(message.id, notices.clone());
            for told in notices.into_iter().map(|notice| Told { notice, arrives_at: message.visible_at }) {
                self.expect_cordon(&told);
                self.notices.push(told);
            }
        }
        let dead = events.dead_letters.len() + wake.dead_letters.len();
        if std::mem::replace(&mut self.messages.dead_letters, dead) != dead {
            let good_events = events.dead_letters.iter().filter(|message| notices_in(message).is_some());
            let good_wake_ups =
                wake.dead_letters.iter().filter(|message| WakeUp::decode(&message.body).is_ok());
            for message in good_events.chain(good_wake_ups) {
                self.forbid(
                    Check::GoodMessageIsTaken,
                    true,
                    format_args!("a good message is a dead letter: {}", message.body),
                );
            }
        }
    }

    /// The cause that a notice still calls for.
    fn owed(&self, notice: &Notice, truth: &Truth) -> Option<CauseKind> {
        let id = &notice.instance;
        let machine = truth.account.machines.get(id).filter(|_| self.is_ours(id, truth))?;
        let serving = machine.booted && machine.stage().is_none_or(|stage| stage == Stage::InService);
        let serving = serving && machine.instance.launched_at < notice.at && !self.lately(id).leaving.ever();
        let owed = |kind, still: bool| still.then_some(kind);
        match &notice.kind {
            NoticeKind::Spot { deadline } => {
                owed(CauseKind::Spot, machine.instance.state.is_up() && self.now < *deadline)
            }
            NoticeKind::CapacityReservation { deadline } => {
                owed(CauseKind::CapacityReservation, machine.instance.state.is_up() && self.now < *deadline)
            }
            NoticeKind::Hook(hook) => {
                let (group, name, token) = (hook.group.clone(), hook.name.clone(), hook.token.clone());
                let waits =
                    truth.account.action(&HookCall { instance: id.clone(), group, name, token }).is_some();
                let kind = if hook.transition == Transition::Launch {
                    CauseKind::LaunchHook
                } else {
                    CauseKind::TerminateHook
                };
                // One with no token comes from a sweep, and every sweep sends it again.
                owed(kind, waits && hook.token.is_some() && self.scope.hooks.contains(&hook.name))
            }
            NoticeKind::Health { closed: false, code, .. } => {
                let heeded = rulebook::health_mode(&truth.rules(id), code) != Mode::Ignore;
                owed(CauseKind::Health, serving && heeded && !machine.scheduled.is_empty())
            }
            NoticeKind::Rebalance => {
                let is_groups = truth.account.group_of(id).is_some_and(|group| {
                    group.group.capacity_rebalancing || rulebook::node_group(&group.group).is_some()
                });
                owed(
                    CauseKind::Rebalance,
                    serving && !is_groups && truth.rules(id).rebalance.mode != Mode::Ignore,
                )
            }
            _ => None,
        }
    }

    pub fn judge_receipt(&mut self, receipt: &Receipt, truth: &Truth) {
        let Receipt { function, message, result, .. } = receipt;
        let notices = match (function, result) {
            (Function::Intake, Err(MessageError::Malformed(why))) => {
                let is_good = notices_in(message).is_some();
                return self.forbid(
                    Check::GoodMessageIsTaken,
                    is_good,
                    format_args!("refused a good message: {why}"),
                );
            }
            (Function::Intake, Ok(_)) => self.messages.parsed.remove(&message.id).unwrap_or_default(),
            (Function::Worker, Ok(_)) if !message.body.contains(r#""type":"pass""#) => {
                match WakeUp::decode(&message.body) {
                    Ok(WakeUp::Notice { notice }) => vec![notice],
                    _ => return,
                }
            }
            _ => return,
        };
        for notice in notices {
            let (id, Some(kind)) = (&notice.instance, self.owed(&notice, truth)) else { continue };
            let stored = truth.status(id).is_some_and(|status| knows(status, &notice.cause(), self.now));
            // A record that is taken away may have had it, and an unreadable one gets no chosen work.
            let is_unreadable =
                truth.cluster.retirement(id).is_some_and(|record| record.unreadable.is_some());
            let is_lost = (is_unreadable && matches!(kind, CauseKind::Health | CauseKind::Rebalance))
                || self.is_recent(self.record_lost_at(id));
            let others =
                truth.account.wake_queue.messages.iter().filter(|other| other.body.contains(id.as_str()));
            let mut wake_ups = others.filter_map(|other| WakeUp::decode(&other.body).ok());
            let passed_on = stored || wake_ups.any(|wake_up| carries(&wake_up, &notice, self.now));
            self.forbid(
                Check::NoticeIsStored.unless(is_lost, Allowance::RecordLost),
                !passed_on,
                format_args!("acknowledged and dropped the {kind} of {id}"),
            );
        }
    }
}
