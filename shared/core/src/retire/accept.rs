//! Whether a notice is ours and still current.

use jiff::{SignedDuration, Timestamp};

use super::{Action, Flow, Halt, Need, Observation, Plan, Planner, caught};
use crate::{
    account::{HookState, Instance, Lifecycle},
    error::{ApiError, ApiErrorKind},
    hook::SHORTEST_BEAT,
    intake::STATE_LAG,
    minutes,
    node_changes::NodeChange,
    notice::{Notice, NoticeKind},
    objects::{Node, Pod},
    ownership::{MANAGED_TAG, Ownership, TERMINATE_HOOK},
    policy::Mode,
    pool::Pool,
    record::{Cause, CauseKind, Outcome, Record},
};

/// EC2 and Auto Scaling may not know a new instance, or its tags, for a moment.
const NEW_INSTANCE_LAG: SignedDuration = minutes(1);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict {
    Take(Box<Cause>),
    /// It is foreign, out of date or switched off.
    Ignore(String),
    /// Our hook holds a node of our cluster that is not tagged for us, so it will go undrained.
    LostTag,
}

enum Stop {
    Verdict(Verdict),
    Halt(Halt),
}

impl<T: Into<Halt>> From<T> for Stop {
    fn from(halt: T) -> Self {
        Self::Halt(halt.into())
    }
}

fn ignore<T>(why: impl Into<String>) -> Result<T, Stop> {
    Err(Stop::Verdict(Verdict::Ignore(why.into())))
}

fn not_yet<T>(why: &str) -> Result<T, Stop> {
    Err(ApiError::cloud(ApiErrorKind::Busy, why).into())
}

/// Asked again and again, like [`plan`](super::plan). A failure means that the notice cannot be judged yet.
pub fn accept(seen: &Observation, record: Record, notice: &Notice, now: Timestamp) -> Plan<Verdict> {
    let mut planner = Planner::new(seen, record, now);
    let verdict = match planner.judge(notice) {
        Ok(cause) => Ok(Verdict::Take(Box::new(cause))),
        Err(Stop::Verdict(verdict)) => Ok(verdict),
        Err(Stop::Halt(halt)) => Err(halt),
    };
    planner.into_plan(verdict)
}

impl Planner<'_> {
    fn judge(&mut self, notice: &Notice) -> Result<Cause, Stop> {
        let (seen, mut cause) = (self.seen, notice.cause());
        if cause.hook.is_some() && !seen.scope.owns_hook(&cause.key) {
            return ignore(format!("the hook {} is not in OFFRAMP_HOOKS", cause.key));
        }
        let hook_group = cause.hook.as_ref().map(|hook| hook.group.clone());
        self.read::<()>(Need::RecordAndAccount { hook_group })?;
        if seen.ownership() == Some(Ownership::Foreign) && !self.status().is_active() {
            return self.foreign(notice);
        }
        self.read::<()>(Need::Node)?;
        self.prove_ours(&cause)?;
        self.check_current(notice, &cause)?;
        if cause.kind == CauseKind::InstanceDown && self.went_down_in_good_order()? {
            return ignore("the instance is going down with nothing on it to move");
        }
        let Some(hook) = &mut cause.hook else { return Ok(cause) };
        let call = self.hook_call(&cause.key, hook);
        // A group notices a reclaim late. A second attempt would count the machine again, as undrained.
        if cause.kind == CauseKind::TerminateHook && self.was_seen_off() {
            self.ask::<HookState>(Action::ReleaseHook(call))?;
            return ignore("the instance is down and its retirement is over, so the hook was released");
        }
        if hook.token.is_some() && self.surely_waits(cause.kind, cause.at) {
            (hook.seen_at, hook.heartbeat_at) = (Some(self.now), Some(cause.at.min(self.now)));
            return Ok(cause);
        }
        let answer = caught(self.ask(Action::Heartbeat { hook: call, at: self.now }))?;
        hook.seen_at = self
            .actions
            .iter()
            .find_map(|(action, _)| if let Action::Heartbeat { at, .. } = action { Some(*at) } else { None });
        match answer {
            Ok(HookState::Over) => return ignore("the lifecycle action is no longer waiting"),
            Ok(HookState::Waiting) => hook.heartbeat_at = Some(self.now),
            // Draining on an old copy would be wrong, so the group has to vouch for this one.
            Err(_)
                if seen.lifecycle().is_some_and(|state| !state.waits_for().is_empty())
                    && hook.token.is_some() => {}
            Err(error) => return Err(error.into()),
        }
        if notice.is_recovered() && seen.storage.is_err() && !seen.is_torn_down() {
            // Each sweep would start one more chain of wake-ups, with a deadline of its own.
            return ignore("the hook got a heartbeat, and the next sweep looks again");
        }
        Ok(cause)
    }

    /// A heartbeat would add nothing: the group holds the instance on its way out, and this is the first word of a
    /// hook that has only just begun, or that our own call began.
    fn surely_waits(&self, kind: CauseKind, began_at: Timestamp) -> bool {
        let (seen, status) = (self.seen, self.status());
        let is_held = seen.lifecycle().is_some_and(|it| it.is_terminating() && !it.waits_for().is_empty());
        let is_first = seen.storage.is_ok() && !status.has(kind) && !status.is_finished();
        let is_expected = self.now < began_at + SHORTEST_BEAT || status.termination.is_some();
        kind == CauseKind::TerminateHook && is_held && is_first && is_expected
    }

    /// Its retirement ended with the machine gone, and it has not started since.
    fn was_seen_off(&self) -> bool {
        let status = self.status();
        status.outcome().is_some_and(Outcome::left)
            && self
                .seen
                .instance()
                .is_some_and(|it| it.state.is_down() && status.finished_at() > Some(it.launched_at))
    }

    /// Karpenter, EKS or a warm pool has done its routine work, which is no retirement of ours.
    fn went_down_in_good_order(&self) -> Flow<bool> {
        let is_pooled = self.seen.lifecycle().is_some_and(Lifecycle::is_pooled);
        let is_news = !self.status().is_active() || (is_pooled && !self.status().is_involuntary());
        Ok(match self.seen.node() {
            _ if !is_news || self.seen.storage.is_err() => false,
            Ok(Some(node)) if !node.deleting => {
                let pods = caught(
                    self.read::<Vec<Pod>>(Need::PodsOn { node: node.name.clone(), in_a_hurry: true }),
                )?;
                pods.is_ok_and(|pods| {
                    !pods.iter().any(|pod| pod.must_leave() || pod.was_shut_down_since(self.now))
                })
            }
            node => node.is_ok(),
        })
    }

    fn foreign<T>(&self, notice: &Notice) -> Result<T, Stop> {
        let (scope, instance) = (&self.seen.scope, self.seen.instance());
        let hook = if let NoticeKind::Hook(hook) = &notice.kind { Some(hook.name.as_str()) } else { None };
        // Something, often Terraform, has removed the tag. A hook of another name may have another tool to answer it.
        let lacks_our_tag = |Instance { tags, .. }: &Instance| {
            scope.is_of_cluster(tags)
                && scope.other_cluster(tags).is_none()
                && !tags.contains_key(MANAGED_TAG)
        };
        if hook == Some(TERMINATE_HOOK) && instance.is_some_and(lacks_our_tag) {
            return Err(Stop::Verdict(Verdict::LostTag));
        }
        if hook.is_none()
            && instance.is_some_and(|it| self.now < it.launched_at + NEW_INSTANCE_LAG && it.tags.is_empty())
        {
            return not_yet("the instance is new, and has no tags yet");
        }
        ignore(format!("the instance is not tagged as managed for cluster {}", scope.cluster))
    }

    fn prove_ours(&self, cause: &Cause) -> Result<(), Stop> {
        let seen = self.seen;
        if seen.known_node().is_some_and(Node::is_out_of_scope) {
            return ignore("AWS manages this node");
        }
        match (seen.ownership(), seen.account().error()) {
            (Some(Ownership::Ours), _) => Ok(()),
            (Some(Ownership::Foreign), _) => ignore("the instance is no longer tagged as managed"),
            (Some(Ownership::OursIfItHasOurNode), _) if seen.node()?.is_some() => Ok(()),
            (Some(Ownership::OursIfItHasOurNode), _) => {
                ignore("nothing shows that the instance belongs to this cluster")
            }
            // The one exception: there is no time to wait for EC2, and the Node is in our cluster.
            (None, _) if cause.kind.is_interruption() && seen.node()?.is_some() => Ok(()),
            (None, Some(error)) => Err(error.clone().into()),
            (None, None) if self.now < cause.at + NEW_INSTANCE_LAG => {
                not_yet("EC2 does not list the instance")
            }
            (None, None) => ignore("the instance no longer exists"),
        }
    }

    /// Drops a notice that belongs to an attempt that has ended, or that the policy ignores.
    fn check_current(&self, notice: &Notice, cause: &Cause) -> Result<(), Stop> {
        let (seen, status, now) = (self.seen, self.status(), self.now);
        if let Some(hook) = &cause.hook {
            let is_of_another_group =
                seen.instance().and_then(Instance::group).is_some_and(|group| group != hook.group);
            return if is_of_another_group {
                ignore("the hook's group is not the instance's")
            } else {
                Ok(())
            };
        }
        let instance = match &seen.account().instance {
            Ok(Some(instance)) => instance,
            // Without EC2's word, a notice is trusted only while its two minutes run.
            _ if cause.kind.is_interruption() && cause.deadline.is_some_and(|at| now < at + STATE_LAG) => {
                return Ok(());
            }
            Err(error) => return Err(error.clone().into()),
            Ok(None) => return ignore("the instance no longer exists"),
        };
        if let Some(why) = cause.overtaken_by(instance, now) {
            return ignore(why);
        }
        if instance.state.is_up() {
            let mode = match &notice.kind {
                NoticeKind::StateChange { .. } => return not_yet("EC2 still shows the instance as up"),
                NoticeKind::Health { code, closed: false, .. } => seen.rules()?.health.for_code(code).0,
                NoticeKind::Rebalance if seen.pool().is_some_and(Pool::rebalances_itself) => {
                    return ignore("the group replaces the instance by itself");
                }
                NoticeKind::Rebalance => seen.rules()?.rebalance.mode,
                _ => Mode::Act,
            };
            return if mode == Mode::Ignore {
                ignore("the policy ignores this kind of notice")
            } else {
                Ok(())
            };
        }
        if cause.kind.is_voluntary() {
            return ignore("the instance is already down");
        }
        let has_left = status.is_finished() && status.outcome().is_some_and(|outcome| !outcome.stays());
        let is_settled =
            |node: Option<&Node>| node.is_none_or(|node| has_left && NodeChange::Retiring.is_ours_on(node));
        if !status.is_active() && seen.node().is_ok_and(is_settled) {
            return ignore("the instance is down, and nothing of it is left to drain");
        }
        Ok(())
    }
}
