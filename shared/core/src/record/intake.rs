//! Turns a notice into a cause, and tells whether a cause still applies to the instance.

use jiff::{SignedDuration, Timestamp};

use crate::{
    CauseKind,
    aws::{
        Instance, InstanceState, Transition,
        notice::{Notice, NoticeKind},
    },
    kubernetes::Node,
    minutes,
    pool::{Pool, PoolId},
    record::{Cause, Hook, Outcome, STATE_LAG, Status},
    seconds,
};

/// How long after its interruption deadline an instance that still runs counts as having survived it.
const OUTLIVED_AFTER: SignedDuration = minutes(5);
/// The tolerance between an event's time and a launch time, which different clocks round to the second.
const CLOCK_SLACK: SignedDuration = seconds(2);

impl Notice {
    /// Whether it is for a hook that a sweep found waiting, whose token is therefore unknown.
    pub fn is_recovered(&self) -> bool {
        matches!(&self.kind, NoticeKind::Hook(hook) if hook.token.is_none())
    }

    pub fn cause(&self) -> Cause {
        let cause = |kind, key: &str| Cause::new(kind, key, self.at);
        match &self.kind {
            NoticeKind::Spot { deadline } => {
                Cause { deadline: Some(*deadline), ..cause(CauseKind::Spot, "") }
            }
            NoticeKind::CapacityReservation { deadline } => {
                Cause { deadline: Some(*deadline), ..cause(CauseKind::CapacityReservation, "") }
            }
            NoticeKind::Rebalance => cause(CauseKind::Rebalance, ""),
            NoticeKind::StateChange { .. } => cause(CauseKind::InstanceDown, ""),
            NoticeKind::Health { event, code, starts_at, .. } => {
                Cause { deadline: *starts_at, ..cause(CauseKind::Health, event).with_detail(code) }
            }
            NoticeKind::Hook(notice) => {
                let kind = match notice.transition {
                    Transition::Launch => CauseKind::LaunchHook,
                    Transition::Terminate => CauseKind::TerminateHook,
                };
                let hook = Hook {
                    group: notice.group.clone(),
                    token: notice.token.clone(),
                    destination: notice.destination,
                    seen_at: None,
                    terms: None,
                    heartbeat_at: None,
                    result: None,
                    settled_at: None,
                };
                Cause { hook: Some(hook), ..cause(kind, &notice.name) }
            }
        }
    }
}

impl Cause {
    /// Returns why this cause, which came from a notice, has stopped applying to an instance that is up.
    pub fn overtaken_by(&self, instance: &Instance, now: Timestamp) -> Option<&'static str> {
        let is_interruption = self.kind.is_interruption();
        let ends_with_restart = is_interruption
            || matches!(self.kind, CauseKind::InstanceDown | CauseKind::Health | CauseKind::Rebalance);
        let is_running = instance.state == InstanceState::Running;
        if !instance.state.is_up() || !ends_with_restart {
            None
        } else if self.at + CLOCK_SLACK < instance.launched_at {
            Some("the instance has been started again since")
        } else if is_interruption && is_running && self.deadline.is_some_and(|at| now > at + OUTLIVED_AFTER) {
            Some("the instance is still running after the announced interruption")
        } else if self.kind == CauseKind::InstanceDown && is_running && now > self.at + STATE_LAG {
            Some("the instance is running")
        } else {
            None
        }
    }

    /// Whether it is maintenance that has begun and leaves the instance alive, and so is over after a reboot.
    pub(crate) fn is_done_by_reboot(&self, now: Timestamp) -> bool {
        self.kind == CauseKind::Health
            && self.deadline.is_some_and(|opens| now >= opens)
            && self.detail.as_ref().is_some_and(|code| code.contains("MAINTENANCE"))
    }
}

impl Status {
    /// Applies an accepted notice to the causes. Returns `false` for a late copy of one that has been dealt with.
    pub fn take_notice(&mut self, notice: &Notice, cause: &Cause, now: Timestamp) -> bool {
        if !matches!(notice.kind, NoticeKind::Health { closed: true, .. }) {
            // Maintenance that is heard of only after its window has opened may be long over, so it is not urgent.
            let is_new = self.closed(cause.kind, &cause.key).is_none();
            let at = cause.window_opens_at().filter(|opens| is_new && *opens <= now).unwrap_or(cause.at);
            return self.add_cause(Cause { at, ..cause.clone() }, now);
        }
        // A closure may arrive before the notice that it closes, so it is remembered even if nothing is open.
        let (why, was_blank) = ("AWS has closed the Health event", self.is_blank());
        if !self.causes.iter().any(|known| known.is_same(cause) && known.at > cause.at) {
            self.withdraw(|known| known.is_same(cause), Outcome::Cancelled, why, now);
            if self.closed(cause.kind, &cause.key).is_none() {
                self.close(cause, cause.at, None);
            }
        }
        if was_blank {
            self.conclude(Outcome::Cancelled, why, now);
            self.mark_notified();
        }
        true
    }

    /// Withdraws the causes that later events have ended, such as a restart or a reboot.
    pub fn drop_overtaken_causes(&mut self, instance: &Instance, node: Option<&Node>, now: Timestamp) {
        while let Some((cause, why)) =
            self.causes.iter().find_map(|cause| Some((cause.clone(), cause.overtaken_by(instance, now)?)))
        {
            let outcome = if cause.kind.is_involuntary() { Outcome::Survived } else { Outcome::Cancelled };
            self.withdraw(|known| known.is_same(&cause), outcome, why, now);
        }
        if node.is_some_and(|node| self.has_rebooted(node)) {
            let why = "the node has come back from its maintenance reboot";
            self.withdraw(|cause| cause.is_done_by_reboot(now), Outcome::Recovered, why, now);
        }
    }

    pub fn has_rebooted(&self, node: &Node) -> bool {
        node.is_ready() && self.boot_id.is_some() && node.boot_id.is_some() && node.boot_id != self.boot_id
    }

    /// Records the instance's group, node and boot id.
    pub fn identify(&mut self, instance: Option<&Instance>, node: Option<&Node>) {
        let hook_group =
            self.causes.iter().find_map(|cause| cause.hook.as_ref()).map(|hook| hook.group.as_str());
        let group = instance.and_then(Instance::group).map(PoolId::of_group);
        if let Some(pool) =
            group.or(Pool::of(instance, None).map(Pool::id)).or(hook_group.map(PoolId::of_group))
        {
            (self.group, self.group_kind) = (Some(pool.name.into_owned()), pool.kind);
        }
        if let Some(node) = node {
            self.node = Some(node.name.clone());
            self.boot_id = self.boot_id.take().or(node.boot_id.clone());
        }
    }
}
