//! Facts about the world that several rules ask for.

use std::collections::{BTreeMap, BTreeSet};

use offramp_core::{
    InstanceId, Labels, SignedDuration, Timestamp,
    aws::{ClusterState, InstanceState, LaunchSource, notice::NoticeKind},
    kubernetes::{Node, POOL_HASH, Pod, annotations::RETIRE_ANNOTATION},
    minutes,
    policy::Rules,
    record::RetirementStatus,
    seconds,
};
use offramp_sim::{
    account::{AccountState, Machine, Stage},
    cluster::KubeState,
};

use super::{
    Allowance, Check, FRESH, Referee,
    harm::is_named_by_a_volume,
    rulebook::{self, Wishes},
};

/// An instance that is still up this long after its interruption has outlived it.
const OUTLIVED: SignedDuration = minutes(5);

pub(crate) struct Truth<'a> {
    pub account: &'a AccountState,
    pub cluster: &'a KubeState,
}

/// A condition holds from when it is first seen until the look that finds it over.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Spell {
    holds: bool,
    /// When it last began.
    began: Option<Timestamp>,
    last: Option<Timestamp>,
}

impl Spell {
    pub fn note(&mut self, holds: bool, now: Timestamp) {
        if holds && !self.holds {
            self.began = Some(now);
        }
        if holds || self.holds {
            self.last = Some(now);
        }
        self.holds = holds;
    }

    pub fn holds(self) -> bool {
        self.holds
    }

    pub fn within(self, time: SignedDuration, now: Timestamp) -> bool {
        self.holds || self.last.is_some_and(|last| now <= last + time)
    }

    pub fn is_recent(self, now: Timestamp) -> bool {
        self.within(FRESH, now)
    }

    pub fn has_lasted(self, time: SignedDuration, now: Timestamp) -> bool {
        self.holds && self.began.is_some_and(|began| now >= began + time)
    }

    pub fn began_near(self, at: Timestamp) -> bool {
        self.began.is_some_and(|began| began.duration_since(at).abs() < seconds(1))
    }

    pub fn ever(self) -> bool {
        self.last.is_some()
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Lately {
    pub had_node: bool,
    /// It has no node, or its kubelet does not report.
    pub dead: Spell,
    /// It has no node that is Ready.
    pub unready: Spell,
    /// It has a bad condition other than Ready, or fails its status checks.
    pub troubled: Spell,
    /// Either of the two.
    pub unhealthy: Spell,
    /// Its node still has the startup taint.
    pub starting: Spell,
    /// It is stopping, shutting down, or down.
    pub off: Spell,
    /// Its kubelet was dead as it went off, or until after the engine's last look.
    pub went_off_dead: bool,
    pub down: Spell,
    /// It is going whatever Offramp does.
    pub leaving: Spell,
    /// Its node is cordoned or tainted against new pods, by anyone.
    pub closed: Spell,
    /// No pod would have to leave it.
    pub empty: Spell,
    pub annotated: Spell,
    /// EC2 lists maintenance for it.
    pub scheduled: Spell,
    /// Some of that is under an hour away.
    pub near_maintenance: Spell,
    /// Its node has a hold.
    pub held: Spell,
    /// Its group wants no instance.
    pub group_at_zero: Spell,
    /// It has had a local volume, or the name that one is tied to.
    pub had_volume: bool,
    /// The engine has tried to stop one of its pods by force.
    pub forced_on: bool,
    /// The engine has tried to stop a pod that is no replica while calls failed.
    pub stopped_blindly: bool,
    /// The engine has written to its cordoned node, and so has been there in time to see its pods.
    pub attended: bool,
}

/// Maintenance that begins then is under an hour away, by a clock that may be ahead.
fn is_near(begins_at: Option<Timestamp>, now: Timestamp) -> bool {
    begins_at.is_some_and(|at| at < now + minutes(61))
}

/// What an instance is launched from, apart from its AMI.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Source {
    Group(LaunchSource),
    /// The hashes of the NodePool and of its node class.
    NodePool(Option<String>, Option<String>),
}

impl<'a> Truth<'a> {
    /// The name of the instance's group or NodePool.
    pub fn pool_of(&self, id: &InstanceId) -> Option<&'a str> {
        rulebook::pool(&self.account.machines.get(id)?.instance)
    }

    /// The instances that belong to this group or NodePool now.
    pub fn members_of<'b>(&'b self, pool: &'b str) -> impl Iterator<Item = &'a Machine> + use<'a, 'b> {
        self.account.machines.values().filter(move |it| match &it.membership {
            Some(membership) => membership.group == pool,
            None => {
                it.instance.state.is_up() && rulebook::node_pool(&it.instance).is_some_and(|it| it == pool)
            }
        })
    }

    /// What the pool launches now, and the AMI if a parameter or a node class names it.
    pub(super) fn target_of(&self, pool: &str) -> (Option<Source>, Option<String>) {
        let node_pool = self.cluster.node_pool(pool);
        match node_pool.and_then(|it| Some((it, self.cluster.karpenter.class_of(&it.template.spec)?))) {
            Some((pool, class)) => (
                Some(Source::NodePool(pool.hashes.get(POOL_HASH).cloned(), class.hash.clone())),
                class.images.first().cloned(),
            ),
            None => (self.account.current_launch(pool).map(Source::Group), self.account.current_image(pool)),
        }
    }

    pub(super) fn source_of(&self, machine: &Machine) -> Option<Source> {
        match self.cluster.karpenter.claim_of(&machine.instance.id) {
            Some(it) => Some(Source::NodePool(it.annotations.get(POOL_HASH).cloned(), it.class_hash.clone())),
            None => machine.membership.as_ref()?.launch.clone().map(Source::Group),
        }
    }

    pub fn rules(&self, id: &InstanceId) -> Rules {
        let instance = self.account.machines.get(id).map(|machine| &machine.instance);
        rulebook::rules_of(
            &self.cluster.policy,
            instance,
            self.account.group_of(id).map(|group| &group.group),
        )
    }

    pub(super) fn wishes(&self, id: &InstanceId, pod: &Pod) -> Wishes {
        rulebook::wishes(&self.rules(id), pod)
    }

    pub fn node_under(&self, pod: &Pod) -> Option<&Node> {
        Some(&self.cluster.host(pod.node.as_ref()?)?.node)
    }

    pub fn group_name(&self, id: &InstanceId) -> Option<&String> {
        self.account.group_of(id).map(|scaling| &scaling.group.name)
    }

    pub fn status(&self, id: &InstanceId) -> Option<&RetirementStatus> {
        self.cluster.retirement(id).map(|record| &record.status)
    }

    /// The node that a write based on this copy would change.
    pub fn current(&self, copy: &Node) -> Option<&Node> {
        self.cluster.host(&copy.name).map(|host| &host.node).filter(|node| node.version == copy.version)
    }
}

impl Referee {
    pub(super) fn lately(&self, id: &InstanceId) -> Lately {
        self.lately.get(id).copied().unwrap_or_default()
    }

    pub(super) fn note_conditions(&mut self, truth: &Truth) {
        let now = self.now;
        let mut nodes = BTreeMap::<&InstanceId, &Node>::new();
        for (id, node) in truth.cluster.nodes().filter_map(|node| Some((node.instance.as_ref()?, node))) {
            nodes
                .entry(id)
                .and_modify(|live| *live = truth.cluster.node_of(id).unwrap_or(node))
                .or_insert(node);
        }
        let occupied: BTreeSet<_> = truth
            .cluster
            .pods()
            .filter(|pod| rulebook::must_leave(pod))
            .filter_map(|pod| pod.node.as_ref())
            .collect();
        for (id, machine) in &truth.account.machines {
            let lately = match self.lately.get_mut(id) {
                Some(lately) => lately,
                None => self.lately.entry(id.clone()).or_default(),
            };
            let (node, state) = (nodes.get(id).copied(), machine.instance.state);
            let serves = |stage| {
                matches!(stage, Stage::Pending | Stage::LaunchWait | Stage::InService | Stage::Standby)
            };
            let stays = machine.stage().is_none_or(serves) && !node.is_some_and(|node| node.deleting);
            let has = |test: &dyn Fn(&Node) -> bool| node.is_some_and(test);
            lately.had_node |= node.is_some();
            lately.unready.note(!has(&|node| rulebook::readiness(node) == "True"), now);
            lately
                .starting
                .note(has(&|node| truth.cluster.startup.taint.iter().any(|key| node.has_taint(key))), now);
            if !lately.off.holds {
                lately.went_off_dead = lately.dead.within(FRESH * 2, now);
            }
            lately.off.note(!state.is_up(), now);
            lately
                .closed
                .note(has(&|node| node.unschedulable || node.taints.iter().any(rulebook::is_hard)), now);
            lately.empty.note(!has(&|node| occupied.contains(&node.name)), now);
            lately.annotated.note(has(&|node| node.annotations.contains_key(RETIRE_ANNOTATION)), now);
            lately.scheduled.note(!machine.scheduled.is_empty(), now);
            lately.near_maintenance.note(machine.scheduled.iter().any(|it| is_near(it.not_before, now)), now);
            lately.held.note(has(&rulebook::has_hold), now);
            lately
                .group_at_zero
                .note(truth.account.group_of(id).is_some_and(|it| it.group.desired == 0), now);
            lately.had_volume = lately.had_volume
                || truth.cluster.local_volumes_on(id).next().is_some()
                || is_named_by_a_volume(id, truth);
            lately.dead.note(node.is_none_or(|node| rulebook::readiness(node) == "Unknown"), now);
            lately
                .troubled
                .note(has(&|node| node.conditions.len() > 1) || machine.impaired_since.is_some(), now);
            lately.unhealthy.note(lately.unready.holds || lately.troubled.holds, now);
            lately.down.note(matches!(state, InstanceState::Stopped | InstanceState::Terminated), now);
            lately.leaving.note(!state.is_up() || machine.reclaim.is_some() || !stays, now);
        }
    }

    pub(super) fn note_policy(&mut self, truth: &Truth) {
        let (now, policy) = (self.now, &truth.cluster.policy);
        if policy.teardown_until.is_some_and(|until| now < until)
            || truth.account.cluster_state != ClusterState::Active
        {
            self.teardown_at = Some(now);
        }

        self.note_switches(truth);
        self.note_masked_pods(truth);
        self.note_pdbs(truth);
    }

    /// The last time at which EC2 listed maintenance of it that was near, or a notice of such arrived.
    pub(super) fn maintenance_was_near_at(&self, id: &InstanceId, truth: &Truth) -> Option<Timestamp> {
        let mut listed = truth.account.machines.get(id).into_iter().flat_map(|it| &it.scheduled);
        let listed_at = listed.any(|it| is_near(it.not_before, self.now)).then_some(self.now);
        let told = self.notices_of(id).filter(|told| {
            matches!(told.notice.kind, NoticeKind::Health { closed: false, .. })
                && told.arrives_at <= self.now
                && is_near(told.notice.cause().deadline, told.arrives_at)
        });
        // A notice stands until its window opens if its closure is lost, or overtakes it while calls fail.
        let is_closed = self.notices_of(id).any(|told| {
            matches!(told.notice.kind, NoticeKind::Health { closed: true, .. })
                && told.arrives_at <= self.now
                && !self.was_set_back_between(id, told.arrives_at, told.arrives_at)
        });
        let stands_until =
            |told: &super::Told| told.notice.cause().deadline.filter(|_| !is_closed).min(Some(self.now));
        told.filter_map(|told| stands_until(told).max(Some(told.arrives_at)))
            .chain(listed_at)
            .chain(self.lately(id).near_maintenance.last)
            .max()
    }

    /// While AWS cannot be asked, nobody can tell that an instance has come back or outlived its notice.
    fn is_cloud_dark(&self, id: &InstanceId) -> bool {
        self.was_cloud_dark_since(id, self.now - FRESH)
    }

    /// When each reclaim that the engine was told of was announced, and when it is due. One ends when the
    /// instance starts again or outlives it.
    pub(super) fn reclaims<'a>(
        &'a self,
        id: &'a InstanceId,
        truth: &Truth,
    ) -> impl Iterator<Item = (Timestamp, Timestamp)> + use<'a> {
        let launched_at = truth.account.machines.get(id).map(|machine| machine.instance.launched_at);
        let restarted_at = launched_at.filter(|at| !self.is_recent(Some(*at)));
        self.notices_of(id).filter_map(move |told| match told.notice.kind {
            NoticeKind::Spot { deadline } | NoticeKind::CapacityReservation { deadline } => {
                let is_over = self.now > deadline + OUTLIVED + FRESH
                    || restarted_at.is_some_and(|at| at > told.notice.at + seconds(2));
                (!is_over || self.is_cloud_dark(id)).then_some((told.notice.at, deadline))
            }
            _ => None,
        })
    }

    /// It is going whatever Offramp does, for all that anyone can tell.
    pub(super) fn is_forced_out(&self, id: &InstanceId, truth: &Truth) -> bool {
        let leaving = self.lately(id).leaving;
        // EC2 and Auto Scaling may show an earlier state for a minute, so the engine believes neither at once.
        leaving.within(minutes(1) + FRESH, self.now)
            || (leaving.ever() && self.is_cloud_dark(id))
            || self.reclaims(id, truth).next().is_some()
    }

    pub(super) fn tags_are_ours(&self, tag_sets: &[&Labels], has_our_node: bool) -> bool {
        let cluster = &self.scope.cluster;
        let values = |key: &'static str| tag_sets.iter().filter_map(move |tags| tags.get(key));
        if values("offramp/managed").next().is_some() {
            return values("offramp/managed").all(|value| value == cluster);
        }
        let listed = tag_sets.iter().any(|tags| {
            self.scope.extra_tags.iter().any(|extra| {
                tags.get(&extra.key).is_some_and(|value| extra.value.iter().all(|it| it == value))
            })
        });
        let names_us = |(key, value): (&String, &String)| {
            key.strip_prefix("kubernetes.io/cluster/") == Some(cluster)
                || (key.ends_with("cluster-name") && value == cluster)
        };
        listed && (has_our_node || tag_sets.iter().any(|tags| tags.iter().any(names_us)))
    }

    pub(super) fn is_ours(&self, id: &InstanceId, truth: &Truth) -> bool {
        let own = truth.account.machines.get(id).map(|machine| &machine.instance.tags);
        let tag_sets: Vec<_> =
            own.into_iter().chain(truth.account.group_of(id).map(|g| &g.group.tags)).collect();
        self.tags_are_ours(&tag_sets, truth.cluster.node_of(id).is_some() || self.lately(id).had_node)
    }

    pub(super) fn require_ours(&mut self, id: &InstanceId, deed: &str, truth: &Truth) {
        self.forbid(
            Check::InstanceIsOurs,
            !self.is_ours(id, truth),
            format_args!("{deed} {id}, which is not ours"),
        );
    }

    /// A spot notice for one of the cluster's nodes goes ahead if EC2 cannot be asked in time.
    pub(super) fn require_our_node(&mut self, id: &InstanceId, deed: &str, truth: &Truth) {
        let is_unasked = self.reclaims(id, truth).any(|(at, _)| self.was_cloud_dark_since(id, at));
        let case = Check::InstanceIsOurs.unless(is_unasked, Allowance::CallsFailed);
        self.forbid(case, !self.is_ours(id, truth), format_args!("{deed} {id}, which is not ours"));
    }
}
