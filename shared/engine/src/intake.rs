//! Takes in one notice: proves it ours and current, stores its cause, and makes the first pass.

use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    account::{Group, HookResult, Instance, Lifecycle},
    intake::STATE_LAG,
    marks::{self, Mark},
    minutes,
    notice::{Notice, NoticeKind},
    objects::Node,
    ownership::{MANAGED_TAG, Ownership, TERMINATE_HOOK},
    policy::Mode,
    record::{Cause, CauseKind, Outcome},
    seconds,
    wake::WakeUp,
};
use tracing::Instrument;

use crate::{
    Api, ApiError, ApiErrorKind, Engine, HookState, Result,
    pass::{Pace, Pass},
};

/// A notice that still cannot be judged after this long goes to the dead-letter queue.
const DEFER_FOR: SignedDuration = minutes(24 * 60);
/// A hook that still waits is recovered again after this long.
const SWEEP_INTERVAL: SignedDuration = minutes(1);
/// EC2 and Auto Scaling may not know a new instance, or its tags, for a moment.
const NEW_INSTANCE_LAG: SignedDuration = minutes(1);

/// What became of a notice. In each case its message is done with.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Disposition {
    Taken,
    /// It could not be judged or stored yet, and was passed on in a wake-up.
    Deferred(String),
    /// It is foreign, out of date or switched off.
    Ignored(String),
    /// Our hook holds a node of our cluster that is not tagged for us, so it will go undrained.
    Unprotected(String),
}

/// Why a notice goes no further now.
enum Stop {
    Ignore(String),
    LostTag,
    Defer(ApiError),
}

impl From<ApiError> for Stop {
    fn from(fault: ApiError) -> Self {
        Self::Defer(fault)
    }
}

fn ignore<T>(why: impl Into<String>) -> Result<T, Stop> {
    Err(Stop::Ignore(why.into()))
}

fn not_yet<T>(why: &str) -> Result<T, Stop> {
    Err(Stop::Defer(ApiError::cloud(ApiErrorKind::Busy, why)))
}

impl Engine {
    /// Never waits for a drain. An error means that the notice is neither stored nor passed on.
    pub async fn take_notice(&self, notice: Notice, until: Timestamp) -> Result<Disposition> {
        let span = tracing::error_span!("notice", instance = %notice.instance);
        let mut pass = Pass::new(self, notice.instance.clone(), Pace::Hurried, until);
        let handle = async {
            match pass.accept(&notice).await {
                Ok(()) => pass.run_if_active().await.map(|()| Disposition::Taken),
                Err(Stop::Ignore(why)) => Ok(Disposition::Ignored(why)),
                Err(Stop::LostTag) => Ok(Disposition::Unprotected(format!(
                    "the instance has our hook and not the tag {MANAGED_TAG}. Fix: run `offramp attach`, and keep \
                     the tag in the group's definition"
                ))),
                Err(Stop::Defer(fault)) => self.defer(notice.clone(), fault).await,
            }
        };
        handle.instrument(span).await
    }

    /// Waiting in the wake queue uses up none of a message's tries.
    async fn defer(&self, notice: Notice, fault: ApiError) -> Result<Disposition> {
        let age = self.now().duration_since(notice.at);
        if notice.is_recovered() && age > SWEEP_INTERVAL {
            return Ok(Disposition::Ignored(format!("the next sweep looks again: {fault}")));
        }
        if age > DEFER_FOR {
            return Err(fault);
        }
        let longest = if notice.cause().kind.is_voluntary() { seconds(60) } else { seconds(10) };
        self.cloud
            .wake(&WakeUp::Notice { notice }, seconds(age.as_secs() / 4).clamp(seconds(2), longest))
            .await?;
        Ok(Disposition::Deferred(fault.message))
    }
}

impl Pass<'_> {
    async fn accept(&mut self, notice: &Notice) -> Result<(), Stop> {
        let mut cause = notice.cause();
        if let NoticeKind::Hook(hook) = &notice.kind {
            if !self.engine.scope.owns_hook(&hook.name) {
                return ignore(format!("the hook {} is not in OFFRAMP_HOOKS", hook.name));
            }
            self.group_hint = Some(hook.group.clone());
        }
        self.read_record_and_account().await;
        if self.ownership() == Some(Ownership::Foreign) && !self.status().is_active() {
            return self.foreign(notice);
        }
        self.read_node().await;
        self.prove_ours(&cause)?;
        self.check_current(notice, &cause)?;
        if cause.kind == CauseKind::InstanceDown && self.went_down_in_good_order().await {
            return ignore("the instance is going down with nothing on it to move");
        }
        if let Some(hook) = &mut cause.hook {
            let call = self.hook_call(&cause.key, hook);
            hook.seen_at = Some(self.now());
            // A group notices a reclaim late. A second episode would count the machine again, as undrained.
            if cause.kind == CauseKind::TerminateHook && self.was_seen_off() {
                self.limited(Api::Cloud, self.engine.cloud.complete(&call, HookResult::Continue)).await?;
                return ignore("the instance is down and its retirement is over, so the hook was released");
            }
            match self.limited(Api::Cloud, self.engine.cloud.heartbeat(&call)).await {
                Ok(HookState::Over) => return ignore("the lifecycle action is no longer waiting"),
                Ok(HookState::Waiting) => hook.heartbeat_at = Some(self.now()),
                // Draining on an old copy would be wrong, so the group has to vouch for this one.
                Err(_)
                    if self.lifecycle().is_some_and(|state| !state.waits_for().is_empty())
                        && hook.token.is_some() => {}
                Err(fault) => return Err(fault.into()),
            }
        }
        self.store_cause(notice, cause).await
    }

    /// Its retirement ended with the machine gone, and it has not started since.
    fn was_seen_off(&self) -> bool {
        let (status, instance) = (self.status(), self.instance());
        status.outcome.is_some_and(Outcome::left)
            && instance.is_some_and(|i| i.state.is_down() && status.finished_at > Some(i.launched_at))
    }

    /// Karpenter, EKS or a warm pool has done its routine work, which is no retirement of ours.
    async fn went_down_in_good_order(&self) -> bool {
        let is_pooled = self.lifecycle().is_some_and(Lifecycle::is_pooled);
        let is_news = !self.status().is_active() || (is_pooled && !self.status().is_involuntary());
        is_news
            && self.records.is_ok()
            && (self.node().is_ok_and(|node| node.is_some_and(|node| node.deleting))
                || self.limited(Api::Cluster, self.node_has_pods()).await == Ok(false))
    }

    /// Our hook on an untagged node of our cluster means that something, often Terraform, removed the tag.
    /// A hook of another name may have another tool to answer it.
    fn has_lost_its_tag(&self, notice: &Notice) -> bool {
        let scope = &self.engine.scope;
        matches!(&notice.kind, NoticeKind::Hook(hook) if hook.name == TERMINATE_HOOK)
            && self.instance().is_some_and(|Instance { tags, .. }| {
                scope.is_of_cluster(tags)
                    && scope.other_cluster(tags).is_none()
                    && !tags.contains_key(MANAGED_TAG)
            })
    }

    fn foreign(&self, notice: &Notice) -> Result<(), Stop> {
        if self.has_lost_its_tag(notice) {
            return Err(Stop::LostTag);
        }
        let is_new = |instance: &Instance| self.now() < instance.launched_at + NEW_INSTANCE_LAG;
        let lacks_tags = self.instance().is_some_and(|instance| is_new(instance) && instance.tags.is_empty());
        if lacks_tags && !matches!(notice.kind, NoticeKind::Hook(_)) {
            return not_yet("the instance is new, and has no tags yet");
        }
        ignore(format!("the instance is not tagged as managed for cluster {}", self.engine.scope.cluster))
    }

    fn prove_ours(&self, cause: &Cause) -> Result<(), Stop> {
        if self.node().is_ok_and(|node| node.is_some_and(Node::is_out_of_scope)) {
            return ignore("AWS manages this node");
        }
        let is_interruption = cause.kind.is_interruption();
        match (self.ownership(), self.account.fault()) {
            (Some(Ownership::Ours), _) => Ok(()),
            (Some(Ownership::Foreign), _) => ignore("the instance is no longer tagged as managed"),
            (Some(Ownership::OursIfItHasOurNode), _) if self.node()?.is_some() => Ok(()),
            (Some(Ownership::OursIfItHasOurNode), _) => {
                ignore("nothing shows that the instance belongs to this cluster")
            }
            // The one exception: there is no time to wait for EC2, and the Node is in our cluster.
            (None, _) if is_interruption && self.node()?.is_some() => Ok(()),
            (None, Some(fault)) => Err(fault.into()),
            (None, None) if self.now() < cause.at + NEW_INSTANCE_LAG => {
                not_yet("EC2 does not list the instance")
            }
            (None, None) => ignore("the instance no longer exists"),
        }
    }

    /// Drops a notice that belongs to an episode that has ended, or that the policy ignores.
    fn check_current(&self, notice: &Notice, cause: &Cause) -> Result<(), Stop> {
        let now = self.now();
        if let NoticeKind::Hook(hook) = &notice.kind {
            let is_of_another_group =
                self.instance().and_then(|i| i.group()).is_some_and(|group| group != hook.group);
            return if is_of_another_group {
                ignore("the hook's group is not the instance's")
            } else {
                Ok(())
            };
        }
        let is_interruption = cause.kind.is_interruption();
        let instance = match &self.account.instance {
            Ok(Some(instance)) => instance,
            // Without EC2's word, a notice is trusted only while its two minutes run.
            Err(_) | Ok(None) if is_interruption && cause.deadline.is_some_and(|at| now < at + STATE_LAG) => {
                return Ok(());
            }
            Err(fault) => return Err(fault.clone().into()),
            Ok(None) => return ignore("the instance no longer exists"),
        };
        if let Some(why) = cause.overtaken_by(instance, now) {
            return ignore(why);
        }
        if instance.state.is_up() {
            let mode = match &notice.kind {
                NoticeKind::StateChange { .. } => return not_yet("EC2 still shows the instance as up"),
                NoticeKind::Health { code, closed: false, .. } => self.rules()?.health.for_code(code).0,
                NoticeKind::Rebalance if self.group().is_some_and(Group::rebalances_itself) => {
                    return ignore("the group replaces the instance by itself");
                }
                NoticeKind::Rebalance => self.rules()?.rebalance.mode,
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
        let has_left =
            self.status().is_finished() && self.status().outcome.is_some_and(|outcome| !outcome.stays());
        let is_settled = |node: Option<&Node>| {
            node.is_none_or(|node| has_left && marks::ours(node).contains(&Mark::Retiring))
        };
        if !self.status().is_active() && self.node().is_ok_and(is_settled) {
            return ignore("the instance is down, and nothing of it is left to drain");
        }
        Ok(())
    }

    async fn store_cause(&mut self, notice: &Notice, cause: Cause) -> Result<(), Stop> {
        loop {
            let now = self.now();
            if matches!(notice.kind, NoticeKind::Health { closed: true, .. }) {
                self.close_health_cause(&cause);
            } else if !self.status_mut().add_cause(cause.clone(), now) {
                return ignore("it is a late copy of a notice that has been dealt with");
            }
            if cause.kind.is_voluntary() {
                match self.commit().await {
                    Err(fault) if fault.kind == ApiErrorKind::Conflict => self.reload().await?,
                    stored => return Ok(stored?),
                }
                continue;
            }
            // The first step stores it, together with what it is about to do.
            self.unstored.push(notice.clone());
            if notice.is_recovered() && self.records.is_err() && !self.is_torn_down() {
                // Each sweep would start one more chain, with a deadline of its own. The heartbeat is enough.
                return ignore("the hook got a heartbeat, and the next sweep looks again");
            }
            return Ok(());
        }
    }

    /// A closure may overtake the notice that it closes, so it is remembered even if nothing is open.
    fn close_health_cause(&mut self, closure: &Cause) {
        let (now, status) = (self.now(), self.status_mut());
        let why = "AWS has closed the Health event";
        if status.causes.iter().any(|cause| cause.is_same(closure) && cause.at > closure.at) {
            return;
        }
        status.withdraw(|cause| cause.is_same(closure), Outcome::Cancelled, why, now);
        if status.closed(closure.kind, &closure.key).is_none() {
            status.close(closure, closure.at, None);
        }
        if status.timeline.is_empty() {
            status.conclude(Outcome::Cancelled, why);
            status.finish(now);
            status.notified = status.last_entry();
        }
    }
}
