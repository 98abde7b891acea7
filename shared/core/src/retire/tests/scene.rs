//! One instance with fixed answers to the planner's reads.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use crate::{
    CauseKind, InstanceId, Labels,
    aws::{
        Group, HookState, Instance, InstanceState, Lifecycle, Member,
        notice::Destination,
        ownership::{MANAGED_TAG, Scope, TERMINATE_HOOK},
    },
    drain::Removal,
    error::{ApiError, ApiErrorKind},
    fleet::traffic::TargetHealth,
    kubernetes::{Eviction, Node, NodeCondition, ObjectName, Pod, Volume, node_changes},
    minutes,
    policy::{Mode, Policy},
    record::{Cause, Hook, Record},
    retire::{
        AwsView, Call, Caller, Move, NodePods, Observation, Sent, plan,
        requests::{Answer, Ask, Lock, Request, WhichNode},
    },
    seconds,
};

pub const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

pub struct Scene {
    pub record: Record,
    pub caller: Caller,
    pub policy: Policy,
    pub instance: Instance,
    pub group: Option<Group>,
    /// What a read that does not wait shows instead.
    pub stale_group: Option<Group>,
    pub node: Result<Option<Node>, ApiError>,
    /// An evicted one is gone at the next change, unless it has a finalizer.
    pub pods: Result<Vec<Pod>, ApiError>,
    pub local_claims: Vec<ObjectName>,
    pub storage: Result<(), ApiError>,
    pub patched: Result<(), ApiError>,
    pub patch_takes: SignedDuration,
    pub lock: Lock,
    pub sent: Sent,
}

pub fn timeout() -> ApiError {
    ApiError::cluster(ApiErrorKind::Unknown, "no answer")
}

impl Scene {
    /// A member of a group, with a Ready Node and one pod.
    pub fn new(kind: CauseKind) -> Self {
        let id: InstanceId = "i-0123456789abcdef0".parse().unwrap();
        let tags = Labels::from([(MANAGED_TAG.into(), "prod".into())]);
        let (mut record, mut cause) = (Record::blank(id.clone()), Cause::new(kind, "", NOW));
        cause.deadline = kind.is_interruption().then_some(NOW + minutes(2));
        if kind == CauseKind::TerminateHook {
            let (token, terms, result, settled_at) = Default::default();
            let (seen_at, heartbeat_at, destination) = (Some(NOW), Some(NOW), Destination::Ec2);
            cause.key = TERMINATE_HOOK.into();
            cause.hook = Some(Hook {
                group: "workers".into(),
                token,
                destination,
                seen_at,
                terms,
                heartbeat_at,
                result,
                settled_at,
            });
        }
        record.status.add_cause(cause.clone(), NOW);
        if kind.is_voluntary() {
            record.status.admit(&cause, NOW);
        }
        let lifecycle = Lifecycle(if cause.hook.is_some() { "Terminating:Wait" } else { "InService" }.into());
        let member = Member {
            id: id.clone(),
            group: "workers".into(),
            lifecycle,
            protected_from_scale_in: false,
            instance_type: "m7i.large".into(),
            zone: "eu-west-1a".into(),
            launch: None,
        };
        let mut policy = Policy::default();
        policy.rules.empty.mode = Mode::Act;
        let ready = NodeCondition { reason: None, kind: "Ready".into(), status: "True".into(), since: None };
        let name = ObjectName { namespace: "shop".into(), name: "web".into() };
        Self {
            record,
            caller: Caller::Worker,
            policy,
            node: Ok(Some(Node {
                name: "node".into(),
                instance: Some(id.clone()),
                conditions: vec![ready],
                ..Node::default()
            })),
            instance: Instance {
                id,
                state: InstanceState::Running,
                launched_at: NOW - minutes(60),
                zone: "eu-west-1a".into(),
                private_dns_name: None,
                tags,
                image: None,
                operated_by_aws: false,
                tags_in_metadata: false,
            },
            group: Some(Group {
                name: "workers".into(),
                min: 0,
                desired: 1,
                max: 3,
                members: vec![member],
                ..Group::default()
            }),
            pods: Ok(vec![Pod {
                name,
                uid: "web".into(),
                action: Some("Evict".into()),
                ready: true,
                grace: seconds(30),
                ..Pod::default()
            }]),
            stale_group: None,
            local_claims: Vec::new(),
            storage: Ok(()),
            patched: Ok(()),
            patch_takes: SignedDuration::ZERO,
            lock: Lock::Held(Vec::new()),
            sent: Sent::Applied,
        }
    }

    pub fn observation(&self) -> Observation {
        let scope = Scope { hooks: vec![TERMINATE_HOOK.into()], ..Scope::of("prod") };
        let mut seen = Observation::new(scope, self.caller, NOW + minutes(1));
        let account = AwsView {
            instance: Ok(Some(self.instance.clone())),
            member: Ok(self.member()),
            group: Ok(self.group.clone()),
            cluster_is_deleting: false,
        };
        seen.set_account(Ok(self.policy.clone()), account);
        seen.set_node(self.node.clone());
        seen.storage.clone_from(&self.storage);
        seen
    }

    fn member(&self) -> Option<Member> {
        self.group.as_ref()?.members.first().cloned()
    }

    /// What one reconcile writes to the cluster and to AWS, and then its outcome or what it waits for.
    pub fn reconcile(&mut self, mut now: Timestamp) -> String {
        let (mut seen, mut story) = (self.observation(), Vec::new());
        seen.begin_reconcile();
        loop {
            let planned = plan(&seen, self.record.clone(), now);
            self.record = planned.record;
            seen.follow(planned.cursor);
            match planned.next {
                Move::Ask(request, _) => {
                    let answer = self.answer(&request, &mut seen, &mut now, &mut story);
                    seen.note_answer(request, answer);
                }
                Move::Done(_) => break,
                Move::Failed(error) => panic!("{error}"),
            }
        }
        let status = &self.record.status;
        story.extend(status.outcome().map(|outcome| format!("ends {outcome}")));
        story.extend(status.blockers.first().map(|blocker| format!("waits: {:?}", blocker.reason)));
        story.join(", ")
    }

    fn answer(
        &mut self,
        request: &Request,
        seen: &mut Observation,
        now: &mut Timestamp,
        story: &mut Vec<String>,
    ) -> Result<Answer, ApiError> {
        Ok(match request {
            Request::ObservePods(it) => {
                seen.pods = NodePods::new(self.pods.clone()?, true);
                it.answer(())
            }
            Request::AwaitPodChanges(it) => {
                *now = it.until;
                self.pods
                    .iter_mut()
                    .for_each(|pods| pods.retain(|pod| !pod.is_terminating() || !pod.finalizers.is_empty()));
                seen.pods = NodePods::new(self.pods.clone()?, false);
                it.answer(())
            }
            Request::ListPodsOn(it) => it.answer(self.pods.clone()?),
            Request::ListPodsIn(it) => it.answer(self.pods.clone()?),
            Request::ListCachedPodsOn(it) => it.answer(Vec::new()),
            Request::GetOwners(it) => it.answer(BTreeMap::new()),
            Request::ListNodes(it) => it.answer(Vec::from_iter(self.node.clone()?).into()),
            Request::GetNode(it) => it.answer(self.node.clone()?),
            Request::DescribeInstances(it) => it.answer(Vec::new()),
            Request::GetNodeClaim(_) => {
                return Err(ApiError::cluster(ApiErrorKind::Refused, "no role for NodePools"));
            }
            Request::ListNodePools(it) => it.answer(Vec::new()),
            Request::GetVolumes(it) => it.answer(Vec::new()),
            Request::ListPinnedVolumes(it) => {
                let on_host =
                    |claim: &ObjectName| Volume { claim: claim.clone(), on_host: true, ..Volume::default() };
                it.answer(Vec::from_iter(self.local_claims.iter().map(on_host)).into())
            }
            Request::ListPauses(it) => it.answer(Vec::new().into()),
            Request::FindLivelierNode(it) => it.answer(false),
            Request::ReadTargetHealth(it) => it.answer(Some(TargetHealth::default())),
            Request::DescribeHooks(it) => it.answer(Vec::new()),
            Request::DescribeGroup(it) => {
                it.answer(self.stale_group.clone().filter(|_| it.not_before.is_none()).or(self.group.clone()))
            }
            Request::TakeLock(it) => it.answer(self.lock.clone()),
            Request::Unlock(it) => it.answer(()),
            Request::AwaitResize(it) => it.answer(()),
            Request::FlushWarnings(it) => it.answer(()),
            Request::SendHeartbeat(it) => it.answer(HookState::Waiting),
            Request::StoreRecord(it) => {
                self.record.status.identify(seen.instance(), seen.known_node());
                it.answer(())
            }
            Request::PatchNode(it) => {
                *now += self.patch_takes;
                self.patched.clone()?;
                if let (WhichNode::Own { .. }, Ok(Some(node))) = (&it.node, &mut self.node) {
                    let changes = it.patch.applied_to(&node_changes::ours(node));
                    let patched = node_changes::with_changes(node, &changes).unwrap_or(node.clone());
                    if patched.unschedulable != node.unschedulable {
                        story.push(if patched.unschedulable { "cordon" } else { "uncordon" }.into());
                    }
                    *node = patched;
                    seen.set_node(self.node.clone());
                }
                it.answer(())
            }
            Request::RemovePods(it) => {
                for pod in it.round.lanes.iter().flatten() {
                    story.push(format!("evict {}", pod.name));
                    let same = self.pods.iter_mut().flatten().filter(|other| other.uid == pod.uid);
                    same.for_each(|pod| pod.stops_by = Some(NOW + pod.grace));
                    seen.note_removals(vec![(Removal::Evict(pod.clone()), Eviction::Accepted)], NOW);
                }
                it.answer(())
            }
            Request::WriteOnce(it) => {
                story.push(match &it.call {
                    Call::ScaleUp { size, .. } => format!("scale to {:?}, max {:?}", size.desired, size.max),
                    Call::LowerMaxSize { size, .. } => format!("lower max to {:?}", size.max),
                    Call::CompleteHook { result, .. } => format!("answer {result:?}"),
                    Call::TerminateBatch { others, .. } => format!("terminate with {} others", others.len()),
                    other => format!("{other:?}"),
                });
                it.answer(self.sent.clone())
            }
            other => panic!("the scene has no answer to {other:?}"),
        })
    }
}
