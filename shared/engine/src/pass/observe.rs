//! What a pass reads before each step. Every reading keeps its error, so that none passes for an absence.

use futures::join;
use offramp_core::{
    account::{Group, Instance, Lifecycle, Member},
    minutes,
    objects::Node,
    ownership::Ownership,
    policy::Rules,
    record::CauseKind,
    seconds,
};

use super::Pass;
use crate::{Api, Fault, FaultKind, Result};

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
        let unread = Fault::cloud(FaultKind::Unknown, "not read yet");
        Self {
            instance: Err(unread.clone()),
            member: Err(unread.clone()),
            group: Err(unread),
            cluster_is_going: false,
        }
    }

    pub fn fault(&self) -> Option<Fault> {
        self.instance.as_ref().err().or(self.member.as_ref().err()).or(self.group.as_ref().err()).cloned()
    }
}

impl Pass<'_> {
    pub async fn read_record_and_account(&mut self) {
        let (engine, id) = (self.engine, self.id());
        let (record, policy, account) = join!(
            self.limited(Api::Cluster, engine.cluster.retirement(id)),
            self.limited(Api::Cluster, engine.cluster.policy()),
            self.read_account(),
        );
        (self.policy, self.account) = (policy, account);
        self.adopt(record);
    }

    /// AWS gets little time, because a spot drain can go ahead without it.
    async fn read_account(&self) -> Account {
        let (engine, id) = (self.engine, self.id());
        let is_pressing = self.pace == super::Pace::Hurried || self.status().has(CauseKind::Spot);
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
        let dns_name = self.instance().and_then(|instance| instance.private_dns_name.as_deref());
        let short_name = dns_name.and_then(|name| name.split('.').next());
        let mut guesses: Vec<String> = Vec::new();
        for guess in [self.status().node.as_deref(), dns_name, Some(self.id().as_str()), short_name]
            .into_iter()
            .flatten()
        {
            if !guess.is_empty() && !guesses.iter().any(|known| known == guess) {
                guesses.push(guess.to_owned());
            }
        }
        // Listing a large cluster takes longer than one read.
        let limit = (self.until.duration_since(self.now()) / 3).min(seconds(15));
        let find = self.engine.cluster.find_node(self.id(), &guesses);
        self.node = self.engine.within(Api::Cluster, limit, find).await;
    }

    pub fn node(&self) -> Result<Option<&Node>> {
        self.node.as_ref().map(Option::as_ref).map_err(Clone::clone)
    }

    /// `None` also if it could not be read.
    pub fn instance(&self) -> Option<&Instance> {
        self.account.instance.as_ref().ok()?.as_ref()
    }

    /// `None` also if it could not be read.
    pub(super) fn group(&self) -> Option<&Group> {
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
                .filter(|cause| cause.kind.is_forced())
                .all(|cause| cause.hook.is_some() && cause.open_hook().is_none());
        let is_taken_by_others = self.lifecycle().is_some_and(Lifecycle::is_terminating)
            || self.instance().is_some_and(|instance| !instance.state.is_up());
        (status.is_forced() && !is_back)
            || status.termination.as_ref().is_some_and(|termination| termination.confirmed)
            || (is_taken_by_others && status.admitted_for.is_some())
    }
}
