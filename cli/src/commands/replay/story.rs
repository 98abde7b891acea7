//! The result of a replay. Its JSON form is the output of `-o json`.

use std::collections::{BTreeMap, BTreeSet};

use offramp_core::{
    CauseKind, InstanceId, Timestamp,
    aws::{
        InstanceState, Transition,
        notice::{Destination, Notice, NoticeKind, Parsed},
    },
    kubernetes::{ObjectName, Pdb, Pod, live_nodes},
    record::{
        EntryKind, Outcome, Phase, RetirementStatus,
        blocker::{Blocker, Reason},
    },
    text::moment,
};
use offramp_engine::{Disposition, Handled};
use offramp_sim::{
    Actor, Effect, Line, PodChange, World,
    cluster::{KubeState, Removal, Way},
    world::Function,
};
use serde::Serialize;

use super::{
    script::{Cue, Script},
    services::SimulatedService,
    timeline::{self, Moment},
};
use crate::{
    check::{Elsewhere, UnderDeadline, WorkloadForecast, key_of},
    input::owners::{KnownOwner, Owners},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Story {
    pub started_at: Timestamp,
    #[serde(skip)]
    pub from_snapshot: bool,
    pub events: Vec<StoryVerdict>,
    pub instances: Vec<InstanceResult>,
    /// Each workload's Ready pods. They are counted only with a bad image, since that reads the pods at every step.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<SimulatedService>,
    pub timeline: Vec<Moment>,
}

/// What intake made of one event.
#[derive(Serialize)]
pub struct StoryVerdict {
    pub source: String,
    pub result: Reception,
    pub reason: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Reception {
    Handled,
    Ignored,
    Malformed,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct InstanceResult {
    pub instance: InstanceId,
    pub node: Option<String>,
    pub group: Option<String>,
    /// The retirement's phase. Absent, like the fields after it, if the instance had no retirement.
    pub phase: Option<Phase>,
    pub outcome: Option<Outcome>,
    pub message: Option<String>,
    /// The time from its first event until the last pod had left.
    pub drain_seconds: Option<i64>,
    pub pods: StoryPods,
    /// What `offramp check` forecasts for its node, adjusted for the deadline of a hook or an interruption.
    pub workloads: Vec<WorkloadForecast>,
    /// An earlier attempt backed out, and its cause has gone back to the queue.
    #[serde(skip)]
    pub gave_up: bool,
    /// What keeps its retirement queued, if pods have failed on a replacement.
    #[serde(skip)]
    pub failed_image: Option<Blocker>,
    /// The budgets that covered its pods at the start.
    #[serde(skip)]
    pub pdbs: Vec<Pdb>,
}

#[derive(Default, Serialize)]
pub struct StoryPods {
    /// The number of pods that had to leave at the start.
    pub total: usize,
    pub evicted: usize,
    /// The number that were deleted despite their PDB.
    pub deleted: usize,
    /// The number that were still running when the machine went off.
    pub lost: usize,
    /// The number that nobody stopped.
    #[serde(skip)]
    pub stayed: usize,
}

/// How one event of the script was delivered.
pub struct Delivery {
    /// How many lines the journal had before it.
    pub place: usize,
    pub message: Option<u64>,
}

impl Story {
    pub fn opening(script: &Script, world: &World, from_snapshot: bool) -> Self {
        let instances = script.instances().into_iter().map(|id| InstanceResult::before(id, world)).collect();
        Self {
            started_at: script.start,
            from_snapshot,
            events: Vec::new(),
            instances,
            services: Vec::new(),
            timeline: Vec::new(),
        }
    }

    pub fn has_malformed_events(&self) -> bool {
        self.events.iter().any(|event| event.result == Reception::Malformed)
    }

    pub fn complete(
        &mut self,
        script: &Script,
        deliveries: &[Delivery],
        world: &World,
        records: BTreeMap<InstanceId, RetirementStatus>,
    ) {
        let named = script.instances();
        let journal = world.journal.lines();
        let failed: BTreeSet<_> = journal
            .iter()
            .filter_map(|line| if let Some(Effect::PodFails(pod)) = &line.effect { Some(pod) } else { None })
            .collect();
        // Successors run on instances that no event names.
        let is_of_successor = |line: &Line| match &line.effect {
            Some(Effect::Pod(_, PodChange::Ready) | Effect::PodFails(_)) => true,
            Some(Effect::Pod(pod, _)) => failed.contains(pod),
            _ => false,
        };
        let matters = |line: &&Line| match line.actor {
            Actor::Lambda | Actor::Call => false,
            _ => line.instance.as_ref().is_some_and(|id| named.contains(id)) || is_of_successor(line),
        };
        let ends = deliveries.iter().skip(1).map(|delivery| delivery.place).chain([journal.len()]);
        for ((cue, delivery), end) in script.cues.iter().zip(deliveries).zip(ends) {
            self.receive(cue, delivery.message.and_then(|id| handled(world, id)));
            for line in journal[delivery.place..end].iter().filter(matters) {
                let instance = line.instance.clone().filter(|id| named.contains(id));
                let (actor, message) = (line.actor.to_string(), line.text.clone());
                timeline::insert(
                    &mut self.timeline,
                    Moment {
                        at: line.at,
                        actor,
                        instance,
                        kind: line.entry,
                        effect: line.effect.clone(),
                        message,
                    },
                );
            }
        }
        for fate in &mut self.instances {
            fate.set_outcome(records.get(&fate.instance), &self.timeline, world);
        }
    }

    fn receive(&mut self, cue: &Cue, handled: Option<&Handled>) {
        let mut tell = |instance: Option<&InstanceId>, message| {
            let (actor, instance) = (Moment::EVENT.to_owned(), instance.cloned());
            self.timeline.push(Moment { at: cue.at, actor, instance, kind: None, effect: None, message });
        };
        let source = cue.event.label.clone();
        let (result, reason) = match &cue.parsed {
            Err(why) => {
                tell(None, format!("{source} is malformed, and would become a dead letter: {why}"));
                (Reception::Malformed, Some(why.to_string()))
            }
            Ok(Parsed::Irrelevant(why)) => {
                tell(None, format!("{source} is ignored: {why}"));
                (Reception::Ignored, Some(why.clone()))
            }
            Ok(Parsed::Canary) => {
                tell(None, "a canary passes through both queues".to_owned());
                (Reception::Handled, None)
            }
            Ok(Parsed::Notices(notices)) => {
                let reasons: Vec<_> =
                    notices.iter().map(|notice| why_ignored(handled, &notice.instance)).collect();
                for (notice, reason) in notices.iter().zip(&reasons) {
                    let ignored = reason.map(|why| format!(" (ignored: {why})")).unwrap_or_default();
                    tell(Some(&notice.instance), describe(notice) + &ignored);
                }
                match reasons.into_iter().collect::<Option<Vec<_>>>() {
                    Some(all) => (Reception::Ignored, all.first().map(|why| (*why).to_owned())),
                    None => (Reception::Handled, None),
                }
            }
        };
        self.events.push(StoryVerdict { source, result, reason });
    }
}

impl InstanceResult {
    fn before(id: &InstanceId, world: &World) -> Self {
        let node =
            world.cluster.read(|cluster| live_nodes(cluster.nodes()).get(id).map(|node| node.name.clone()));
        let (total, pdbs) = world.cluster.read(|cluster| {
            let pods: Vec<&Pod> =
                node.iter().flat_map(|node| cluster.pods_on(node)).filter(|p| p.must_leave()).collect();
            (
                pods.len(),
                cluster.pdbs().filter(|pdb| pods.iter().any(|pod| pdb.covers(pod))).cloned().collect(),
            )
        });
        let group =
            world.account.read(|account| Some(account.machines.get(id)?.instance.group()?.to_owned()));
        let workloads = world.cluster.read(|cluster| forecast(cluster, node.as_deref(), group.as_deref()));
        let pods = StoryPods { total, ..StoryPods::default() };
        let instance = id.clone();
        Self {
            instance,
            node,
            group,
            phase: None,
            outcome: None,
            message: None,
            drain_seconds: None,
            pods,
            workloads,
            gave_up: false,
            failed_image: None,
            pdbs,
        }
    }

    fn set_outcome(&mut self, record: Option<&RetirementStatus>, timeline: &[Moment], world: &World) {
        if let Some(record) = record {
            (self.phase, self.outcome) = (Some(record.phase), record.outcome);
            self.message = Some(record.message.clone()).filter(|message| !message.is_empty());
            self.gave_up =
                record.earlier_episodes.last().is_some_and(|it| it.outcome == Some(Outcome::GaveUp));
            self.failed_image = record.blockers.iter().find(|it| it.reason == Reason::ImageFailed).cloned();
            self.node = self.node.take().or(record.node.clone());
            self.group = self.group.take().or(record.group.clone());
        }
        let mut own = timeline.iter().filter(|moment| moment.instance.as_ref() == Some(&self.instance));
        let (first, drained) = (own.next(), own.find(|moment| moment.kind == Some(EntryKind::Drained)));
        self.drain_seconds =
            first.zip(drained).map(|(first, drained)| drained.at.duration_since(first.at).as_secs());
        world.cluster.read(|cluster| {
            let here = cluster
                .removals
                .iter()
                .filter(|removal| self.node.is_some() && removal.pod.node == self.node);
            if record.and_then(|record| record.cause).is_some_and(CauseKind::is_involuntary) {
                self.workloads.iter_mut().for_each(|workload| put_under_deadline(workload, here.clone()));
            }
            let (mut ways, mut lost) = (BTreeMap::<&ObjectName, Way>::new(), BTreeSet::new());
            for removal in here {
                match removal.way {
                    Way::Killed => drop(lost.insert(&removal.pod.name)),
                    way => drop(ways.entry(&removal.pod.name).or_insert(way)),
                }
            }
            ways.retain(|name, _| !lost.contains(name));
            self.pods.evicted = ways.values().filter(|way| **way == Way::Evicted).count();
            self.pods.deleted = ways.values().filter(|way| matches!(way, Way::Deleted(_))).count();
            self.pods.lost = lost.len();
            self.pods.stayed = self.pods.total.saturating_sub(ways.len() + lost.len());
        });
    }
}

/// Sets `under_deadline` from how the node's pods left in the replay, since what fits depends on timing.
fn put_under_deadline<'a>(forecast: &mut WorkloadForecast, removals: impl Iterator<Item = &'a Removal>) {
    let key = (&*forecast.namespace, &*forecast.workload.kind, &*forecast.workload.name);
    let its: Vec<_> = removals.filter(|removal| key_of(&removal.pod) == key).collect();
    let pods = |test: fn(&Removal) -> bool| {
        BTreeSet::from_iter(its.iter().filter(|it| test(it)).map(|it| &it.pod.uid)).len()
    };
    let lowest_ready = its.iter().map(|it| it.ready_siblings).fold(forecast.ready, usize::min);
    forecast.under_deadline = Some(UnderDeadline {
        is_undrained: its.first().is_some_and(|it| it.way == Way::Killed),
        is_rushed: lowest_ready < forecast.lowest_ready,
        overlapped: pods(|it| it.pod.detached.is_some()),
        deleted: pods(|it| matches!(it.way, Way::Deleted(_))),
        lost: pods(|it| it.way == Way::Killed),
    });
    forecast.lowest_ready = lowest_ready;
}

fn forecast(cluster: &KubeState, node: Option<&str>, group: Option<&str>) -> Vec<WorkloadForecast> {
    let (nodes, pods): (Vec<_>, Vec<_>) =
        (cluster.nodes().cloned().collect(), cluster.pods().cloned().collect());
    let mut owners = Owners::default();
    owners.known.extend(cluster.workloads().map(|workload| {
        let owner = KnownOwner { spec: cluster.spec_of(workload), ..KnownOwner::default() };
        ((workload.scale.name.clone(), workload.owner.kind.clone()), owner)
    }));
    let volumes: Vec<_> = cluster.volumes.values().cloned().collect();
    let rules = cluster.policy.rules_for(group.as_slice(), &[]);
    let drained: Vec<_> =
        nodes.iter().filter(|it| Some(it.name.as_str()) == node).map(|it| (it, rules.clone())).collect();
    let pdbs: Vec<_> = cluster.pdbs().cloned().collect();
    Elsewhere { nodes: &nodes, owners: Some(&owners), volumes: &volumes }.forecast(&drained, &pods, &pdbs)
}

fn handled(world: &World, message: u64) -> Option<&Handled> {
    let mut receipts = world.receipts.iter().filter(|receipt| receipt.function == Function::Intake);
    receipts.rfind(|receipt| receipt.message.id == message)?.result.as_ref().ok()
}

fn why_ignored<'a>(handled: Option<&'a Handled>, instance: &InstanceId) -> Option<&'a str> {
    let Handled::Notices(dispositions) = handled? else { return None };
    match &dispositions.iter().find(|(id, _)| id == instance)?.1 {
        Disposition::Ignored(why) | Disposition::Unprotected(why) => Some(why),
        Disposition::Taken | Disposition::Deferred(_) => None,
    }
}

fn describe(notice: &Notice) -> String {
    let left = |deadline: &Timestamp| crate::terminal::words::duration(deadline.duration_since(notice.at));
    match &notice.kind {
        NoticeKind::Spot { deadline } if *deadline == notice.at => {
            "the spot instance hibernates now".to_owned()
        }
        NoticeKind::Spot { deadline } => format!("EC2 takes the spot instance back in {}", left(deadline)),
        NoticeKind::CapacityReservation { deadline } => {
            format!("EC2 takes the reserved capacity back in {}", left(deadline))
        }
        NoticeKind::Rebalance => "EC2 says that an interruption is likely".to_owned(),
        NoticeKind::StateChange { state: InstanceState::Stopping | InstanceState::Stopped } => {
            "EC2 reports a stop".to_owned()
        }
        NoticeKind::StateChange { .. } => "EC2 reports a termination".to_owned(),
        NoticeKind::Health { code, closed: true, .. } => format!("AWS Health closes {code}"),
        NoticeKind::Health { code, starts_at: Some(at), .. } => {
            format!("AWS Health announces {code} for {}", moment(*at))
        }
        NoticeKind::Health { code, .. } => format!("AWS Health reports {code}"),
        NoticeKind::Hook(hook) => {
            let what = match (hook.transition, hook.destination) {
                (Transition::Launch, Destination::WarmPool) => "launches the instance into its warm pool",
                (Transition::Launch, _) => "launches the instance",
                (Transition::Terminate, Destination::Ec2) => "wants to terminate the instance",
                (Transition::Terminate, Destination::WarmPool) => "returns the instance to its warm pool",
                (Transition::Terminate, Destination::Group) => "swaps the instance's root volume",
            };
            format!("group {} {what}", hook.group)
        }
    }
}
