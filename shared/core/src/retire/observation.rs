//! What has been read for a reconcile. Every reading keeps its error, so that no failure is taken for an absence.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{
    cursor::Cursor,
    node_pods::NodePods,
    requests::{Answer, Ask, Request},
    sending::Sending,
};
use crate::{
    CauseKind,
    aws::{
        Group, Instance, Lifecycle, Member,
        ownership::{Ownership, Scope},
    },
    drain::{FailedEviction, Removal, sole_pdb},
    error::{ApiError, ApiErrorKind, ApiResult},
    kubernetes::{Eviction, Node, Refusal, node_changes::Outlook},
    policy::{Policy, Rules},
    pool::{Arrival, Departure, Pool},
    record::{Cause, Record, events::Dialect},
    seconds,
};

const INTERRUPTED_IN_A_STORM: usize = 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    /// The intake function: one round of evictions, no waiting, and nothing that needs the fleet Lease.
    Intake,
    Worker,
}

/// What AWS says of the instance.
#[derive(Debug, Clone)]
pub struct AwsView {
    pub instance: ApiResult<Option<Instance>>,
    pub member: ApiResult<Option<Member>>,
    /// The instance's group, without its members.
    pub group: ApiResult<Option<Group>>,
    /// EKS reports the cluster as deleting or gone.
    pub cluster_is_deleting: bool,
}

#[derive(Debug, Clone)]
pub struct Observation {
    pub scope: Scope,
    pub caller: Caller,
    /// When this invocation has to be done.
    pub until: Timestamp,
    /// When the invocation before this one took the retirement up.
    pub previous_reconcile: Option<Timestamp>,
    /// An error while the record cannot be read or stored. Only involuntary work goes on then, from a copy.
    pub storage: ApiResult<()>,
    /// How many of the drain's claims the stored record has.
    pub stored_claims: usize,

    account: AwsView,
    policy: ApiResult<Policy>,
    rules: ApiResult<Rules>,
    rules_for_pods: ApiResult<Rules>,
    node: ApiResult<Option<Node>>,
    pub pods: NodePods,

    // What this invocation has learned from its own calls.
    /// Many nodes are being drained at once, so calls to the API server that can wait are put off.
    pub is_in_a_storm: bool,
    /// The latest refusal for each pod, by UID.
    pub failed_evictions: BTreeMap<String, FailedEviction>,
    /// When a cordon last got no answer.
    pub slow_cordon: Option<(Timestamp, ApiError)>,
    /// How many reconciles have begun.
    pub(super) reconciles: u32,

    // What this reconcile has asked for.
    pub(super) cursor: Cursor,
    pub(super) answers: Vec<(Request, ApiResult<Answer>)>,
    /// The Node as the current stage found it, if it has changed since.
    pub(super) node_before: Option<Node>,
    /// The last of `answers` has yet to be entered in the record.
    pub(super) is_just_answered: bool,
    /// Answers to evictions and deletions that have yet to be entered in the record.
    pub(super) removals: Vec<(Removal, Eviction)>,
    /// The route ran out of time.
    pub timed_out: Option<ApiError>,
}

/// How to look for an instance's Node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeLookup {
    pub names: Vec<String>,
    /// Whether to skip the list of all Nodes if none of the names fits.
    pub trusts_absence: bool,
    /// Whether to skip it also if the Node that fits is not Ready.
    pub trusts_unready: bool,
}

impl AwsView {
    pub fn unread() -> Self {
        let unread = ApiError::cloud(ApiErrorKind::Unknown, "not read yet");
        Self {
            instance: Err(unread.clone()),
            member: Err(unread.clone()),
            group: Err(unread),
            cluster_is_deleting: false,
        }
    }

    pub fn error(&self) -> Option<&ApiError> {
        self.instance.as_ref().err().or(self.member.as_ref().err()).or(self.group.as_ref().err())
    }
}

impl Observation {
    /// Returns an observation with nothing read yet.
    pub fn new(scope: Scope, caller: Caller, until: Timestamp) -> Self {
        let unread = ApiError::cluster(ApiErrorKind::Unknown, "not read yet");
        Self {
            scope,
            caller,
            until,
            previous_reconcile: None,
            storage: Ok(()),
            stored_claims: 0,
            account: AwsView::unread(),
            policy: Err(unread.clone()),
            rules: Err(unread.clone()),
            rules_for_pods: Err(unread.clone()),
            node: Err(unread),
            pods: NodePods::default(),
            is_in_a_storm: false,
            failed_evictions: BTreeMap::new(),
            slow_cordon: None,
            reconciles: 0,
            cursor: Cursor::default(),
            answers: Vec::new(),
            node_before: None,
            is_just_answered: false,
            removals: Vec::new(),
            timed_out: None,
        }
    }

    pub fn set_account(&mut self, policy: ApiResult<Policy>, account: AwsView) {
        (self.policy, self.account) = (policy, account);
        self.resolve_rules();
    }

    pub fn set_node(&mut self, node: ApiResult<Option<Node>>) {
        let before = std::mem::replace(&mut self.node, node);
        self.node_before = self.node_before.take().or(before.ok().flatten());
        if let (Ok(Some(group)), Ok(Some(node))) = (&mut self.account.group, &self.node)
            && group.node_group().is_none()
        {
            group.learn_node_group(node);
            if group.node_group().is_some() {
                self.resolve_rules();
            }
        }
    }

    fn resolve_rules(&mut self) {
        self.rules = self
            .policy
            .as_ref()
            .map(|policy| policy.rules_of(self.instance(), self.group()))
            .map_err(Clone::clone);
        let needs_account = self.policy().is_some_and(Policy::varies_by_group);
        let unread = self.account.instance.as_ref().err().or(self.account.group.as_ref().err());
        let certain =
            unread.filter(|_| needs_account).map_or_else(|| self.rules.clone(), |error| Err(error.clone()));
        // Rules from earlier in this invocation are better than none: at a deadline, they still spare a skipped pod.
        if certain.is_ok() || self.rules_for_pods.is_err() {
            self.rules_for_pods = certain;
        }
    }

    /// Forgets what the last reconcile asked for.
    pub fn begin_reconcile(&mut self) {
        self.reconciles += 1;
        let Cursor { moves, unsurveyed_since, .. } = self.cursor;
        self.follow(Cursor { moves: moves.wrapping_add(1), unsurveyed_since, ..Cursor::default() });
    }

    /// Takes over a plan's cursor, and marks all answers so far as processed.
    pub fn follow(&mut self, cursor: Cursor) {
        if cursor.moves != self.cursor.moves {
            (self.answers, self.node_before) = Default::default();
        }
        (self.cursor, self.is_just_answered, self.timed_out) = (cursor, false, None);
        self.removals.clear();
    }

    /// Takes many interrupted nodes for a storm. A worker's own batch may be too small to show one.
    pub fn note_cordoned_nodes(&mut self, nodes: &[Node]) {
        let interrupted = nodes.iter().filter(|node| Outlook::of(node) == Outlook::Interrupted);
        self.is_in_a_storm |= interrupted.count() >= INTERRUPTED_IN_A_STORM;
    }

    pub fn note_answer(&mut self, request: Request, answer: ApiResult<Answer>) {
        self.answers.push((request, answer));
        self.is_just_answered = true;
    }

    /// Returns the request that was answered since the last plan, if it is of this kind.
    pub(super) fn just_answered<R: Ask>(&self) -> Option<(&R, ApiResult<&R::Answer>)> {
        as_answered(self.answers.last().filter(|_| self.is_just_answered)?)
    }

    pub fn note_removals(&mut self, answers: Vec<(Removal, Eviction)>, now: Timestamp) {
        for (removal, answer) in answers {
            match &answer {
                Eviction::Refused(refusal) => self.note_refusal(&removal, refusal.clone(), false, now),
                Eviction::Accepted | Eviction::Gone => _ = self.failed_evictions.remove(&removal.pod().uid),
            }
            self.pods.note_answer(&removal, &answer, now);
            self.removals.push((removal, answer));
        }
    }

    /// Takes note of a call that is left in flight.
    pub fn note_slow_removal(&mut self, removal: &Removal, now: Timestamp) {
        let earlier = self.failed_evictions.get(&removal.pod().uid).map(|failed| failed.refusal.clone());
        self.note_refusal(removal, earlier.unwrap_or_else(Sending::no_answer_yet), true, now);
    }

    pub(super) fn note_refusal(
        &mut self,
        removal: &Removal,
        refusal: Refusal,
        in_flight: bool,
        at: Timestamp,
    ) {
        let (pod, was_deletion) = (removal.pod(), matches!(removal, Removal::Delete(_)));
        let pdb_version = sole_pdb(pod, self.pods.pdbs()).map(|pdb| pdb.version.clone());
        self.failed_evictions
            .insert(pod.uid.clone(), FailedEviction { refusal, at, pdb_version, was_deletion, in_flight });
    }

    pub fn node(&self) -> ApiResult<Option<&Node>> {
        self.node.as_ref().map(Option::as_ref).map_err(Clone::clone)
    }

    /// Returns the Node, or `None` if it is absent or unreadable. The next three do likewise.
    pub fn known_node(&self) -> Option<&Node> {
        self.node.as_ref().ok()?.as_ref()
    }

    pub fn instance(&self) -> Option<&Instance> {
        self.account.instance.as_ref().ok()?.as_ref()
    }

    pub fn group(&self) -> Option<&Group> {
        self.account.group.as_ref().ok()?.as_ref()
    }

    pub(super) fn lifecycle(&self) -> Option<&Lifecycle> {
        Some(&self.account.member.as_ref().ok()?.as_ref()?.lifecycle)
    }

    pub(super) fn account(&self) -> &AwsView {
        &self.account
    }

    pub(super) fn policy(&self) -> Option<&Policy> {
        self.policy.as_ref().ok()
    }

    pub fn dialect(&self) -> Dialect {
        self.policy().map_or(Dialect::Offramp, Dialect::of)
    }

    pub fn pool(&self) -> Option<Pool<'_>> {
        Pool::of(self.instance(), self.group())
    }

    pub(super) fn arrival(&self) -> Option<Arrival> {
        self.pool().map(Pool::arrival)
    }

    pub(super) fn leaves_by_node_deletion(&self) -> bool {
        self.pool().is_some_and(|pool| pool.departure(false) == Departure::DeleteNode)
    }

    pub fn rules(&self) -> ApiResult<&Rules> {
        self.rules.as_ref().map_err(Clone::clone)
    }

    /// Returns the rules to take limits from, which are the defaults if the policy is unreadable.
    pub(super) fn limits(&self) -> &Rules {
        static DEFAULTS: std::sync::LazyLock<Rules> = std::sync::LazyLock::new(Rules::default);
        self.rules.as_ref().unwrap_or(&DEFAULTS)
    }

    /// Returns the rules, if all that could select an override was read too. Only these say what is done to a pod.
    pub fn rules_for_pods(&self) -> ApiResult<&Rules> {
        self.rules_for_pods.as_ref().map_err(Clone::clone)
    }

    pub fn certain_rules(&self) -> Option<&Rules> {
        self.rules_for_pods().ok()
    }

    /// Returns whose the instance is, or `None` if too little could be read to tell.
    pub(super) fn ownership(&self) -> Option<Ownership> {
        let verdict = self.scope.judge(self.instance(), self.group());
        let is_fully_read = self.account.instance.is_ok() && self.account.group.is_ok();
        let is_anything_known = self.instance().is_some() || self.group().is_some();
        (verdict != Ownership::Foreign || (is_fully_read && is_anything_known)).then_some(verdict)
    }

    /// Whether the cluster, or this instance's group, is being deleted.
    pub(super) fn is_torn_down(&self) -> bool {
        self.account.cluster_is_deleting || self.group().is_some_and(Group::is_torn_down)
    }

    /// Whether teardown applies, in which drains delete past PDBs and voluntary work stops.
    pub(super) fn in_teardown(&self, now: Timestamp) -> bool {
        self.account.cluster_is_deleting || self.policy().is_some_and(|policy| policy.in_teardown(now))
    }

    /// Whether EC2 says that the machine is pending or running, or `None` if that is unknown.
    pub(super) fn is_up(&self) -> Option<bool> {
        self.instance().map(|instance| instance.state.is_up())
    }

    /// Whether EC2 confirms that the machine is off.
    pub(super) fn is_confirmed_down(&self) -> bool {
        self.instance().is_some_and(|instance| instance.state.is_down())
    }

    /// Whether no earlier invocation reconciled it in this minute. It limits costly lists of all Nodes to one a minute.
    pub(super) fn is_first_reconcile_this_minute(&self, now: Timestamp) -> bool {
        self.previous_reconcile.is_none_or(|at| at.as_second() / 60 != now.as_second() / 60)
    }

    /// Returns how to look for the Node. Only a full list shows that there is none, which is not worth its cost each
    /// time while a launch hook waits, or after an instance has been let go.
    pub fn node_lookup(&self, record: &Record, now: Timestamp) -> NodeLookup {
        let (status, mut names) = (&record.status, record.instance.usual_node_names(self.instance()));
        if let Some(known) = &status.node {
            names.retain(|name| name != known);
            names.insert(0, known.clone());
        }
        let has_time = |(cause, _): (&Cause, _)| {
            cause.kind == CauseKind::LaunchHook && cause.deadline.is_some_and(|at| now + seconds(30) < at)
        };
        let is_joining = status.has(CauseKind::LaunchHook)
            && !status.is_involuntary()
            && status.open_hooks().all(has_time);
        let is_let_go = status.is_let_go() && status.node.is_some() && status.open_hooks().next().is_none();
        let only_waits = self.caller == Caller::Worker
            && (is_joining || is_let_go)
            && !self.is_first_reconcile_this_minute(now);
        // A machine that is going down cannot register again under another name. One that drains can.
        let has_final_name = self.is_up() == Some(false) && status.node.is_some();
        NodeLookup {
            names,
            trusts_absence: has_final_name || only_waits,
            trusts_unready: has_final_name || (only_waits && status.drain.is_none()),
        }
    }
}

/// Returns the request with its answer, if it is of this kind.
pub(super) fn as_answered<R: Ask>(
    (request, answer): &(Request, ApiResult<Answer>),
) -> Option<(&R, ApiResult<&R::Answer>)> {
    Some((R::within(request)?, answer.as_ref().map(Answer::to::<R>).map_err(Clone::clone).transpose()?))
}
