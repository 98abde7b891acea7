//! A cluster with one attached group, and short ways to act on it and to ask about it.

use std::ops::{Deref, DerefMut};

pub use offramp_core::{
    Amount, CauseKind, InstanceId, SignedDuration, Timestamp,
    aws::{HookResult, InstanceState, Transition, notice::Destination},
    kubernetes::{Node, ObjectName, Owner, Pod, PodPhase, Refusal, Taint, Toleration, node_changes},
    minutes,
    policy::Policy,
    record::{
        EntryKind, Outcome, Phase, RetirementStatus,
        blocker::Reason,
        notification::{Notification, NotificationKind},
    },
    roll::{RollPhase, RollSpec, RollState, RollStatus},
    seconds,
};
pub use offramp_engine::{Api, ApiErrorKind};
pub use offramp_sim::{
    World,
    account::{Ending, Hook, Interruption, ScalingGroup, Stage},
    cluster::{Behaviour, Removal, Way, Workload, pdb},
    world::{CLUSTER, START},
};
use offramp_simulation::Simulation;
pub use offramp_simulation::{InjectedFault, Rule};
pub use serde_json::json;

pub const GROUP: &str = "workers";

pub const DAY: SignedDuration = minutes(24 * 60);

pub type Change<T> = fn(&mut T);

pub struct Scene {
    sim: Simulation,
    pub ids: Vec<InstanceId>,
    /// The instance that the test is about.
    pub first: InstanceId,
}

/// A scale-in, a spot notice and a Health notice for two weeks ahead, each for the first instance.
pub const CAUSES: [(&str, Change<Scene>); 3] = [
    ("hook", |scene| scene.scale_in()),
    ("spot", |scene| scene.interrupt(&scene.first)),
    ("health", |scene| scene.schedule_retirement(DAY * 14)),
];

pub fn workers(size: u32) -> ScalingGroup {
    ScalingGroup::attached(GROUP, CLUSTER, size)
}

pub fn changed(mut group: ScalingGroup, change: impl FnOnce(&mut ScalingGroup)) -> ScalingGroup {
    change(&mut group);
    group
}

pub fn web(replicas: u32) -> Workload {
    Workload::deployment("shop", "web", replicas)
}

/// Annotated so that no new pod is started before one of its pods stops.
pub fn plain(workload: Workload) -> Workload {
    workload.with(|it| it.template.action = Some("Evict".into()))
}

/// Its own rollout lets every pod go at once.
pub fn unpaced(workload: Workload) -> Workload {
    workload.with(|it| it.scale.recreate = true)
}

pub fn refusing(call: &'static str) -> Rule {
    Rule::new(InjectedFault::Fail(ApiErrorKind::Refused)).calls(&[call])
}

/// A Job whose pod is annotated do-not-disrupt.
pub fn marked_job(runs_for: SignedDuration) -> Workload {
    Workload::new("Job", "shop", "report", 1).with(|job| {
        job.template.do_not_disrupt = Some("karpenter.sh/do-not-disrupt".into());
        job.behaviour.runs_for = Some(runs_for);
    })
}

pub fn shop(name: &str) -> ObjectName {
    ObjectName::new("shop", name)
}

impl Scene {
    pub fn of(group: ScalingGroup) -> Self {
        let mut sim = Simulation::default();
        let ids = sim.add_group(group);
        Self { sim, first: ids.first().cloned().unwrap_or(InstanceId::numbered(0)), ids }
    }

    /// Three nodes, with this workload on the first.
    pub fn running(workload: Workload) -> Self {
        let mut scene = Self::of(workers(3));
        scene.put(workload);
        scene
    }

    /// One replica on the first node, under a PDB that can never let it go. No successor may start first.
    pub fn pinned() -> Self {
        let mut scene = Self::running(plain(web(1)));
        scene.protect("web", 1);
        scene
    }

    /// Puts all its replicas on the first node.
    pub fn put(&mut self, workload: Workload) {
        let on = vec![&self.first; workload.scale.replicas as usize];
        self.sim.add_workload(workload, &on);
    }

    pub fn protect(&mut self, app: &str, min_available: u32) {
        self.add_pdb(pdb("shop", app, Some(Amount::Count(min_available)), None));
    }

    pub fn set_policy(&self, spec: serde_json::Value) {
        self.cluster.edit(|cluster| cluster.policy = Policy::from_spec(&spec).unwrap());
    }

    pub fn trust_ready_pods(&self) {
        self.set_policy(json!({"drain": {"settleTime": "0s"}}));
    }

    pub fn edit_group(&self, change: impl FnOnce(&mut ScalingGroup)) {
        self.account.edit(|account| change(account.groups.get_mut(GROUP).unwrap()));
    }

    pub fn scale_in(&self) {
        self.account.edit(|account| account.terminate_member(&self.first, true)).unwrap();
    }

    pub fn interrupt(&self, id: &InstanceId) {
        self.account.edit(|account| account.interrupt(id, Interruption::Spot));
    }

    pub fn request(&self, id: &InstanceId) {
        let now = self.now();
        self.cluster.edit(|cluster| cluster.edit_retirement(id, |spec| spec.requested_at = Some(now)));
    }

    pub fn cancel(&self, id: &InstanceId) {
        let now = self.now();
        self.cluster.edit(|cluster| cluster.edit_retirement(id, |spec| spec.cancelled_at = Some(now)));
    }

    pub fn pause(&self, name: &str, spec: offramp_core::policy::pause::PauseSpec) {
        let pause = offramp_core::policy::pause::Pause { name: name.into(), spec, unreadable: None };
        self.cluster.edit(|cluster| cluster.pauses.insert(name.into(), pause));
    }

    pub fn edit_roll(&self, name: &str, change: impl FnOnce(&mut RollSpec)) {
        self.cluster.edit(|cluster| {
            cluster.edit_roll(name, |spec| {
                spec.group = GROUP.into();
                change(spec);
            });
        });
    }

    pub fn publish_and_roll(&self) {
        self.account.edit(|account| account.publish_template_version(GROUP));
        self.edit_roll("roll", |_| {});
    }

    pub fn roll(&self, name: &str) -> RollStatus {
        self.cluster.read(|cluster| cluster.rolls().find(|roll| roll.name == name).unwrap().status.clone())
    }

    /// Announces an event for the first instance.
    pub fn schedule_retirement(&self, after: SignedDuration) {
        let ids = std::slice::from_ref(&self.first);
        self.account
            .edit(|account| account.schedule_event(ids, "instance-retirement", account.now() + after));
    }

    pub fn advise_rebalance(&self) {
        self.account.edit(|account| account.recommend_rebalance(&self.first));
    }

    pub fn set_condition(&self, kind: &str, status: &str) {
        let name = self.node_name(&self.first);
        self.cluster.edit(|cluster| cluster.set_condition(&name, kind, status));
    }

    pub fn edit_node(&self, id: &InstanceId, change: impl FnOnce(&mut Node)) {
        let name = self.node_name(id);
        self.cluster.edit(|cluster| cluster.edit_node(&name, change));
    }

    /// Starts a pod on the first node, which nothing replaces and which may be evicted. It has the label `app=APP`.
    pub fn start_pod(&self, app: &str, name: &str, change: impl FnOnce(&mut Pod)) {
        let mut pod = Pod {
            name: shop(name),
            node: Some(self.node_name(&self.first)),
            owner: None,
            action: Some("Evict".into()),
            phase: PodPhase::Running,
            ready: true,
            created_at: self.now(),
            ..Workload::deployment("shop", app, 1).template
        };
        change(&mut pod);
        self.cluster.edit(|cluster| cluster.add_pod(pod, Behaviour::default()));
    }

    pub fn pod_of(&self, app: &str) -> ObjectName {
        let of_app = |pod: &&Pod| pod.labels.get("app").is_some_and(|label| label == app);
        self.cluster.read(|cluster| cluster.pods().find(of_app).unwrap().name.clone())
    }

    pub fn is_cordoned(&self, id: &InstanceId) -> bool {
        self.node(id).is_some_and(|node| node.unschedulable)
    }

    /// The instance that was launched to take over from the first.
    pub fn replacement(&self) -> InstanceId {
        self.status().capacity.unwrap().replacement.unwrap()
    }

    pub fn was_told(&self, words: &str) -> bool {
        self.notifications.iter().any(|told| told.message.contains(words))
    }

    /// The record and its last notification both give this outcome, and name what was harmed.
    #[track_caller]
    pub fn assert_harm(&self, outcome: Outcome, name: &impl ToString) {
        let (status, name) = (self.status(), name.to_string());
        assert_eq!(status.outcome, Some(outcome), "{}", status.message);
        assert!(status.outcome_reason.as_ref().unwrap().contains(&name), "{:?}", status.outcome_reason);
        assert!(!status.conditions.iter().any(|is| is.kind == "Drained" && is.status == "True"));
        let is_the_end = |told: &&Notification| {
            told.kind == NotificationKind::Finished && told.instance.as_ref() == Some(&self.first)
        };
        let told = self.notifications.iter().rfind(is_the_end);
        assert!(
            told.is_some_and(|told| told.outcome == Some(outcome) && told.message.contains(&name)),
            "{told:?}"
        );
    }

    pub fn node_name(&self, id: &InstanceId) -> String {
        self.node(id).unwrap().name
    }

    pub fn kill_kubelet(&self, id: &InstanceId) {
        let name = self.node_name(id);
        self.cluster.edit(|cluster| cluster.stop_kubelet(&name));
    }

    pub fn annotate(&self, id: &InstanceId, key: &str) {
        let name = self.node_name(id);
        self.cluster
            .edit(|c| c.edit_node(&name, |node| drop(node.annotations.insert(key.into(), "true".into()))));
    }

    pub fn status(&self) -> RetirementStatus {
        self.status_of(&self.first)
    }

    pub fn status_of(&self, id: &InstanceId) -> RetirementStatus {
        self.retirement(id).unwrap().status
    }

    pub fn reasons(&self, id: &InstanceId) -> Vec<Reason> {
        self.status_of(id).blockers.iter().map(|blocker| blocker.reason).collect()
    }

    /// The first record's timeline entries of one kind.
    pub fn entries(&self, kind: EntryKind) -> Vec<(Timestamp, String)> {
        let timeline = self.status().timeline.into_iter();
        timeline.filter(|entry| entry.kind == kind).map(|entry| (entry.at, entry.message)).collect()
    }

    pub fn told(&self, kind: NotificationKind) -> Vec<String> {
        self.notifications.iter().filter(|told| told.kind == kind).map(|told| told.message.clone()).collect()
    }

    /// How this instance's hooks of ours ended.
    pub fn answers(&self, id: &InstanceId) -> Vec<(HookResult, Timestamp)> {
        self.account.read(|account| {
            let ours = account
                .ended_actions
                .iter()
                .filter(|(a, _)| a.instance == *id && a.hook.name.starts_with("offramp"));
            ours.map(|(_, ending)| match ending {
                Ending::Answered(result, at) => (*result, *at),
                other => panic!("a hook was not answered: {other:?}"),
            })
            .collect()
        })
    }

    /// The one answer that the first instance's hook got.
    pub fn answer(&self) -> (HookResult, Timestamp) {
        let answers = self.answers(&self.first);
        assert_eq!(answers.len(), 1, "{answers:?}");
        answers[0]
    }

    pub fn removals(&self, app: &str) -> Vec<Removal> {
        let of_app = |removal: &&Removal| removal.pod.labels.get("app").is_some_and(|label| label == app);
        self.cluster.read(|cluster| cluster.removals.iter().filter(of_app).cloned().collect())
    }

    pub fn ways(&self, app: &str) -> Vec<Way> {
        self.removals(app).iter().map(|removal| removal.way).collect()
    }

    pub fn is_up(&self, id: &InstanceId) -> bool {
        self.account.read(|account| account.machines[id].instance.state.is_up())
    }

    pub fn still_up(&self) -> usize {
        self.ids.iter().filter(|id| self.is_up(id)).count()
    }

    /// The group's desired capacity and maximum.
    pub fn size(&self) -> (u32, u32) {
        self.account.read(|account| (account.groups[GROUP].group.desired, account.groups[GROUP].group.max))
    }

    pub fn launches(&self) -> usize {
        self.account.read(|account| account.groups[GROUP].launches)
    }

    pub fn is_unchanged(&self, id: &InstanceId) -> bool {
        self.node(id).is_some_and(|node| !node.unschedulable && node_changes::ours(&node).is_empty())
    }

    pub fn writes(&self) -> Vec<&'static str> {
        let writes = self.all_calls().into_iter().filter(|call| call.is_write && call.name != "store_lease");
        writes.map(|call| call.name).collect()
    }

    pub async fn run_to(
        &mut self,
        id: &InstanceId,
        limit: SignedDuration,
        is_there: impl Fn(&RetirementStatus) -> bool,
    ) {
        let reached = self
            .run_until(limit, |world| world.retirement(id).is_some_and(|record| is_there(&record.status)));
        assert!(reached.await, "the retirement did not get there in time");
    }

    pub async fn run_to_phase(&mut self, phase: Phase) {
        self.run_to(&self.first.clone(), minutes(180), |status| status.phase == phase).await;
    }

    /// Runs until a Node that was not there at the start has registered, and returns its instance.
    pub async fn run_to_new_node(&mut self) -> InstanceId {
        let known = self.ids.clone();
        let newcomer = |world: &World| {
            world
                .cluster
                .read(|c| c.nodes().filter_map(|node| node.instance.clone()).find(|id| !known.contains(id)))
        };
        assert!(self.run_until(minutes(20), |world| newcomer(world).is_some()).await, "no node joined");
        newcomer(self).unwrap()
    }

    pub async fn run_to_first_removal(&mut self) {
        let has_begun = |world: &World| world.cluster.read(|cluster| !cluster.removals.is_empty());
        assert!(self.run_until(minutes(60), has_begun).await, "no pod was told to stop");
    }

    /// Runs until the first instance's retirement has ended, and returns the fewest Ready pods that `app` had.
    pub async fn fewest_ready(&mut self, app: &str) -> usize {
        let (first, mut fewest) = (self.first.clone(), usize::MAX);
        let ended = self.run_until(minutes(120), |world| {
            fewest = fewest.min(world.cluster.read(|cluster| cluster.ready_replicas(&shop(app))));
            world.retirement(&first).is_some_and(|record| record.status.is_finished())
        });
        assert!(ended.await, "the retirement did not end");
        fewest
    }

    pub fn ready(&self, app: &str) -> usize {
        self.cluster.read(|cluster| cluster.ready_replicas(&shop(app)))
    }

    /// No workload's pod becomes Ready on a node that joins from now on.
    pub fn spoil_image(&self, reason: &str) {
        self.cluster.edit(|cluster| cluster.startup.fails_pods = Some(reason.into()));
    }

    /// Runs until all is quiet, and checks that no rule was broken and nothing is left over.
    pub async fn finish(&mut self) {
        self.settle().await;
        self.assert_safe();
    }
}

#[track_caller]
pub fn assert_near(at: Timestamp, expected: Timestamp, slack: SignedDuration) {
    assert!(
        at >= expected - seconds(1) && at <= expected + slack,
        "{at} is not within {slack:#} after {expected}"
    );
}

impl Deref for Scene {
    type Target = Simulation;

    fn deref(&self) -> &Simulation {
        &self.sim
    }
}

impl DerefMut for Scene {
    fn deref_mut(&mut self) -> &mut Simulation {
        &mut self.sim
    }
}
