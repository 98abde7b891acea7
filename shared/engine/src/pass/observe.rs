//! What a pass reads before each step. Every reading keeps its error, so that none passes for an absence.

use std::time::Duration;

use futures::{FutureExt, join};
use offramp_core::{
    InstanceId,
    account::{Group, Instance, Lifecycle, Member},
    minutes,
    objects::Node,
    ownership::Ownership,
    policy::Rules,
    record::{Cause, CauseKind, Phase},
    seconds,
};
use tokio::time::timeout;

use super::Pass;
use crate::{Api, ApiError, ApiErrorKind, Result};

/// How long the other reads of a wake-up wait to see whether its record still needs them.
const HEAD_START: Duration = Duration::from_millis(300);

pub(crate) struct Account {
    pub instance: Result<Option<Instance>>,
    pub member: Result<Option<Member>>,
    /// Without its members.
    pub group: Result<Option<Group>>,
    /// EKS reports the cluster as deleting or gone.
    pub cluster_is_going: bool,
}

impl Account {
    pub fn unread() -> Self {
        let unread = ApiError::cloud(ApiErrorKind::Unknown, "not read yet");
        Self {
            instance: Err(unread.clone()),
            member: Err(unread.clone()),
            group: Err(unread),
            cluster_is_going: false,
        }
    }

    pub fn fault(&self) -> Option<ApiError> {
        self.instance.as_ref().err().or(self.member.as_ref().err()).or(self.group.as_ref().err()).cloned()
    }
}

impl Pass<'_> {
    pub async fn read_record_and_account(&mut self) {
        let (engine, id) = (self.engine, self.id());
        let record = self.limited(Api::Cluster, engine.retirement(id)).shared();
        let the_rest = async {
            // Many wake-ups have been overtaken, and AWS rations its calls.
            if self.token.is_some()
                && let Ok(Ok(Some(record))) = timeout(HEAD_START, record.clone()).await
                && self.has_nothing_to_do_for(&record.status)
            {
                return None;
            }
            Some(join!(self.limited(Api::Cluster, engine.reads.policy()), self.read_account()))
        };
        let (stored, the_rest) = join!(record.clone(), the_rest);
        drop(record);
        if let Some(the_rest) = the_rest {
            (self.policy, self.account) = the_rest;
        }
        self.adopt(stored);
        self.previous_look = self.previous_look.or(self.stored.looked_at);
    }

    /// AWS gets little time, because a spot drain can go ahead without it.
    async fn read_account(&self) -> Account {
        let (engine, id) = (self.engine, self.id());
        let is_pressing = self.pace == super::Pace::Hurried || self.is_interrupted();
        let limit = (self.until.duration_since(self.now()) / 8).min(seconds(if is_pressing { 2 } else { 6 }));
        let (instance, member, cluster_is_going) = join!(
            engine.within(Api::Cloud, limit, engine.reads.instance(id)),
            engine.within(Api::Cloud, limit, engine.reads.member(id)),
            engine.within(Api::Cloud, limit, async { Ok(engine.reads.cluster_is_going().await) }),
        );
        let hooks_group =
            self.status().causes.iter().find_map(|cause| Some(cause.hook.as_ref()?.group.as_str()));
        let name = (member.as_ref().ok().and_then(Option::as_ref).map(|member| member.group.as_str()))
            .or(instance.as_ref().ok().and_then(Option::as_ref).and_then(Instance::group))
            .or(self.group_hint.as_deref())
            .or(hooks_group);
        let group = match name {
            Some(name) => engine.within(Api::Cloud, limit, engine.reads.group(name)).await,
            None => instance.clone().and(member.clone()).map(|_| None),
        };
        Account { instance, member, group, cluster_is_going: cluster_is_going.unwrap_or(false) }
    }

    pub async fn read_node(&mut self) {
        let mut guesses = self.id().usual_node_names(self.instance());
        if let Some(known) = &self.status().node {
            guesses.retain(|guess| guess != known);
            guesses.insert(0, known.clone());
        }
        // Listing a large cluster takes longer than one read.
        let limit = (self.until.duration_since(self.now()) / 3).min(seconds(15));
        self.node = self.engine.within(Api::Cluster, limit, self.find_node(&guesses)).await;
        if let (Ok(Some(group)), Ok(Some(node))) = (&mut self.account.group, &self.node) {
            group.learn_node_group(node);
        }
    }

    async fn find_node(&self, guesses: &[String]) -> Result<Option<Node>> {
        let cluster = &self.engine.cluster;
        // A machine that is going down cannot register again under another name.
        let has_final_name =
            self.instance().is_some_and(|instance| !instance.state.is_up()) && self.status().node.is_some();
        if has_final_name || (self.absence_only_means_wait() && !self.is_first_look_this_minute()) {
            let node = self.node_by_name(self.id(), guesses).await?;
            // While it drains, an instance whose Node has gone quiet may have registered again.
            if has_final_name || self.status().drain.is_none() || node.as_ref().is_none_or(Node::is_ready) {
                return Ok(node);
            }
        }
        let found = cluster.find_node(self.id(), guesses).await?;
        if let Some(instance) = self.instance().filter(|_| found.is_none())
            && let Some(name) = self.unproven_node(instance).await?
        {
            let doubt = format!("node {name} may be this instance, but has no spec.providerID to prove it");
            return Err(ApiError::cluster(ApiErrorKind::Refused, doubt));
        }
        Ok(found)
    }

    /// A Ready node that has this running instance's name, and no provider id.
    pub(super) async fn unproven_node(&self, instance: &Instance) -> Result<Option<String>> {
        let name =
            instance.private_dns_name.as_deref().filter(|name| !name.is_empty() && instance.state.is_up());
        let Some(name) = name else { return Ok(None) };
        let node = self.engine.cluster.node(name).await?;
        Ok(node.filter(|node| node.instance.is_none() && node.is_ready()).map(|node| node.name))
    }

    /// A name is only a guess, which the provider id must confirm.
    pub(super) async fn node_by_name(&self, id: &InstanceId, names: &[String]) -> Result<Option<Node>> {
        for name in names {
            let node = self.engine.cluster.node(name).await?;
            if node.as_ref().is_some_and(|node| node.instance.as_ref() == Some(id)) {
                return Ok(node);
            }
        }
        Ok(None)
    }

    /// Only a full list shows that an instance has no node. That is not worth having at every look while a
    /// launch hook waits, or after an instance has been let go.
    fn absence_only_means_wait(&self) -> bool {
        let status = self.status();
        let has_time = |(cause, _): (&Cause, _)| {
            cause.kind == CauseKind::LaunchHook
                && cause.deadline.is_some_and(|at| self.now() + seconds(30) < at)
        };
        let is_gated =
            status.phase == Phase::Joining && !status.is_involuntary() && status.open_hooks().all(has_time);
        let is_let_go = status.phase == Phase::Terminating
            && status.node.is_some()
            && status.open_hooks().next().is_none();
        self.pace == super::Pace::Patient && (is_gated || is_let_go)
    }

    pub(super) fn is_first_look_this_minute(&self) -> bool {
        self.previous_look.is_none_or(|at| at.as_second() / 60 != self.now().as_second() / 60)
    }

    pub fn node(&self) -> Result<Option<&Node>> {
        self.node.as_ref().map(Option::as_ref).map_err(Clone::clone)
    }

    /// `None` also if it could not be read.
    pub fn instance(&self) -> Option<&Instance> {
        self.account.instance.as_ref().ok()?.as_ref()
    }

    /// `None` also if it could not be read.
    pub fn group(&self) -> Option<&Group> {
        self.account.group.as_ref().ok()?.as_ref()
    }

    /// `None` also if it could not be read.
    pub fn lifecycle(&self) -> Option<&Lifecycle> {
        Some(&self.account.member.as_ref().ok()?.as_ref()?.lifecycle)
    }

    pub fn rules(&self) -> Result<Rules> {
        Ok(self.policy.as_ref().map_err(Clone::clone)?.rules_of(self.instance(), self.group()))
    }

    /// The rules, if all that could select an override was read too.
    pub(super) fn certain_rules(&self) -> Option<Rules> {
        let needs_account = self.policy.as_ref().is_ok_and(|policy| !policy.overrides.is_empty());
        let is_read = self.account.instance.is_ok() && self.account.group.is_ok();
        self.rules().ok().filter(|_| is_read || !needs_account)
    }

    /// `None`: what could be read proves neither.
    pub fn ownership(&self) -> Option<Ownership> {
        let verdict = self.engine.scope.judge(self.instance(), self.group());
        let is_fully_read = self.account.instance.is_ok() && self.account.group.is_ok();
        let is_anything_known = self.instance().is_some() || self.group().is_some();
        (verdict != Ownership::Foreign || (is_fully_read && is_anything_known)).then_some(verdict)
    }

    pub(super) fn is_interrupted(&self) -> bool {
        self.status().is_interrupted()
    }

    pub(super) fn is_karpenters(&self) -> bool {
        self.instance().is_some_and(|instance| instance.karpenter_pool().is_some())
    }

    /// The cluster, or this instance's group, is being taken down.
    pub fn is_torn_down(&self) -> bool {
        self.account.cluster_is_going || self.group().is_some_and(Group::is_torn_down)
    }

    /// Drains delete past PDBs, and chosen work stops.
    pub(super) fn in_teardown(&self) -> bool {
        self.account.cluster_is_going
            || self.policy.as_ref().is_ok_and(|policy| policy.in_teardown(self.now()))
    }

    /// EC2 confirms that the machine is off.
    pub(super) fn is_confirmed_down(&self) -> bool {
        self.instance().is_some_and(|instance| instance.state.is_down())
    }

    /// EC2 does not know a new instance at once, and forgets a terminated one only after a while.
    pub(super) fn is_down(&self) -> bool {
        let is_forgotten = matches!((&self.account.instance, &self.account.member), (Ok(None), Ok(None)))
            && self.status().started_at.is_some_and(|at| self.now() > at + minutes(2));
        self.is_confirmed_down() || is_forgotten
    }

    /// The instance leaves whatever we do now.
    pub(super) fn is_going(&self) -> bool {
        let status = self.status();
        let is_back = status.has_open_hook(CauseKind::LaunchHook)
            && status
                .causes
                .iter()
                .filter(|cause| cause.kind.is_involuntary())
                .all(|cause| cause.hook.is_some() && cause.open_hook().is_none());
        let is_taken_by_others = self.lifecycle().is_some_and(Lifecycle::is_terminating)
            || self.instance().is_some_and(|instance| !instance.state.is_up());
        (status.is_involuntary() && !is_back)
            || status.termination.as_ref().is_some_and(|termination| termination.confirmed)
            || (is_taken_by_others && status.admitted_for.is_some())
    }
}
