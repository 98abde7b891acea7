//! What AWS, an autoscaler and people do to a world.

use fastrand::Rng;
use offramp_core::{
    InstanceId, SignedDuration,
    aws::{InstanceState, notice::Destination},
    kubernetes::{
        Node, ObjectName, Taint,
        annotations::{self, HOLD_PREFIX, RETIRE_ANNOTATION},
        node_changes::EXCLUDE_LABEL,
    },
    minutes,
    policy::Mode,
    record::Outcome,
    roll::RollSpec,
    seconds,
};
use offramp_sim::{
    Actor, World,
    account::{AccountState, Interruption, Machine, ScalingGroup, Stage},
    cluster::{Behaviour, KubeState, Way, Workload},
};

use super::{
    damage, pools,
    stage::{BAD_CONDITION, SHOP, WORKERS, another_name},
    upgrades,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Happening {
    Reclaim(Interruption),
    /// A spot warning that nothing follows.
    FalseAlarm,
    Rebalance,
    Retirement,
    Maintenance,
    EventClosed,
    ScaleIn,
    /// By two or three at once.
    ScaleInFar,
    ScaleOut,
    /// As Cluster Autoscaler removes a node.
    RemoveByName,
    TerminateThroughEc2,
    StopOrStart,
    Reboot,
    RootVolumeSwap,
    ZoneRebalance,
    Refresh,
    DeleteGroup,
    Suspend,
    BreakImage,
    FailLaunches,
    KubeletDies,
    KubeletRecovers,
    Impair,
    DeleteNode,
    Retire,
    Annotate,
    Cancel,
    Roll,
    PauseRoll,
    AbortRoll,
    Empty,
    ScaleDeployment,
    Drain,
    Cordon,
    Uncordon,
    MarkNode,
    Pause,
    Teardown,
    Junk,
    /// The instance comes back under another host name.
    RegisterAgain,
    Flap,
    BadCondition,
    ConditionClears,
    AgentDeleted,
    DamageRecord,
    DeleteRecord,
    DamageRoll,
    DamageLease,
    /// Nodes join from now on, and no workload's pod becomes Ready on them.
    BadNodes,
    /// Nodes join from now on, and pods on them crash 3 s or 20 s after each start.
    CrashingNodes,
    RollOut,
    Hold,
    LiftHolds,
    /// A new AMI behind an SSM parameter, which only drift acts on.
    NewImage,
    /// A canary with a soak, and then the rest.
    CanaryRoll,
    /// With random stages, by zone, or after another.
    StagedRoll,
    Approve,
    ResumeRoll,
    CloseGate,
    OpenGates,
    NamedPause,
    ShiftZone,
    Pools(pools::Turn),
    /// An earlier event comes once more.
    Echo,
}

use Happening::*;

#[rustfmt::skip]
const WEIGHTS: [(Happening, u32); 56] = [
    (Reclaim(Interruption::Spot), 8), (Reclaim(Interruption::SpotStop), 1), (Reclaim(Interruption::CapacityReservation), 1),
    (FalseAlarm, 1), (Rebalance, 4), (Retirement, 6), (Maintenance, 2), (EventClosed, 3), (ScaleIn, 6), (ScaleOut, 5), (RemoveByName, 4),
    (TerminateThroughEc2, 2), (StopOrStart, 2), (Reboot, 1), (RootVolumeSwap, 1), (ZoneRebalance, 1), (Refresh, 1),
    (DeleteGroup, 1), (Suspend, 1), (BreakImage, 2), (FailLaunches, 2), (KubeletDies, 5), (KubeletRecovers, 2), (Impair, 1),
    (DeleteNode, 1), (Retire, 8), (Annotate, 2), (Cancel, 6), (Roll, 4), (PauseRoll, 1), (AbortRoll, 2), (Empty, 2),
    (ScaleDeployment, 2), (Drain, 2), (Cordon, 2), (Uncordon, 2), (MarkNode, 2), (Pause, 1), (Teardown, 1), (Junk, 1), (Echo, 3),
    (RegisterAgain, 1), (Flap, 2), (BadCondition, 3), (ConditionClears, 2), (AgentDeleted, 2), (DamageRecord, 3), (DeleteRecord, 2),
    (DamageRoll, 1), (DamageLease, 2), (BadNodes, 5), (RollOut, 2), (Hold, 3), (LiftHolds, 1),
    (ScaleInFar, 4), (CrashingNodes, 6),
];

/// Added to those, in a history of upgrades.
#[rustfmt::skip]
const UPGRADE_WEIGHTS: [(Happening, u32); 9] = [
    (NewImage, 12), (CanaryRoll, 10), (StagedRoll, 35), (Approve, 6), (ResumeRoll, 10), (CloseGate, 10), (OpenGates, 5),
    (NamedPause, 10), (ShiftZone, 6),
];

pub(super) struct Storm {
    focus: InstanceId,
    weights: Vec<(Happening, u32)>,
    random: Rng,
}

impl Storm {
    pub fn new(focus: InstanceId, has_upgrades: bool, random: Rng) -> Self {
        let weights =
            WEIGHTS.into_iter().chain(UPGRADE_WEIGHTS.into_iter().filter(|_| has_upgrades)).collect();
        Self { focus, weights, random }
    }

    pub fn strike(&mut self, world: &mut World) {
        let mut mark = self.random.u32(..self.weights.iter().map(|(_, weight)| weight).sum::<u32>());
        let passed =
            |(_, weight): &&(Happening, u32)| mark.checked_sub(*weight).map(|rest| mark = rest).is_none();
        let happening = self.weights.iter().find(passed).map_or(Junk, |(happening, _)| *happening);
        let alive: Vec<_> = world.account.read(|account| {
            let alive = account.machines.values().filter(|m| m.instance.state != InstanceState::Terminated);
            alive.map(|machine| machine.instance.id.clone()).collect()
        });
        let target = match self.random.u8(..6) {
            0..3 if alive.contains(&self.focus) => Some(&self.focus),
            3 => alive.last(),
            _ => self.random.choice(&alive),
        };
        if let Some(id) = target {
            happening.befall(world, id, &mut self.random);
        }
    }
}

impl Happening {
    pub fn befall(self, world: &mut World, id: &InstanceId, random: &mut Rng) {
        world.journal.note(world.now(), Actor::Outside, Some(id), format_args!("{self:?}"));
        let group = world.account.read(|account| account.group_of(id).map(|group| group.group.name.clone()));
        let group = group.as_deref().unwrap_or(WORKERS);
        world.account.edit(|account| self.in_account(account, id, group, random));
        world.cluster.edit(|cluster| self.in_cluster(cluster, id, group, random));
        upgrades::befall(self, world, group, random);
        if let Pools(turn) = self {
            turn.befall(world, id, random);
        }
        let earlier = world.receipts.iter().filter(|receipt| receipt.message.body.contains("detail-type"));
        let body = match self {
            Junk => Some("not an event".to_owned()),
            Echo => random.choice(earlier.collect::<Vec<_>>()).map(|receipt| receipt.message.body.clone()),
            _ => None,
        };
        if let Some(body) = body {
            world.send_event(body);
        }
    }

    /// Whatever AWS refuses just does not happen.
    fn in_account(self, account: &mut AccountState, id: &InstanceId, name: &str, random: &mut Rng) {
        let (now, ids) = (account.now(), std::slice::from_ref(id));
        let desired = account.groups.get(name).map_or(0, |group| group.group.desired);
        let Some(machine) = account.machines.get(id).cloned() else { return };
        let (running, in_service) = (machine.booted, machine.stage() == Some(Stage::InService));
        let mut edit_group =
            |change: fn(&mut ScalingGroup)| account.groups.get_mut(name).into_iter().for_each(change);
        match self {
            Suspend if random.bool() => edit_group(|group| group.group.suspended.push("Launch".into())),
            Suspend => edit_group(|group| group.group.suspended.push("Terminate".into())),
            BreakImage => edit_group(|group| group.broken_image = true),
            FailLaunches => {
                edit_group(|group| group.launch_failure = Some("InsufficientInstanceCapacity".into()))
            }
            Refresh => {
                edit_group(|group| group.refreshing = true);
                account.publish_template_version(name);
            }
            Roll | CanaryRoll | StagedRoll => account.publish_template_version(name),
            Reclaim(how) => account.interrupt(id, how),
            FalseAlarm if machine.reclaim.is_none() => {
                account.interrupt(id, Interruption::Spot);
                account.machines.insert(id.clone(), machine);
            }
            Rebalance if running => account.recommend_rebalance(id),
            Retirement if running => {
                drop(account.schedule_event(ids, "instance-retirement", now + minutes(20_000)))
            }
            Maintenance if running => {
                drop(account.schedule_event(ids, "system-reboot", now + seconds(random.i64(30..400))))
            }
            EventClosed => machine.scheduled.iter().for_each(|event| account.close_event(event)),
            ScaleIn => drop(account.set_desired(name, desired.saturating_sub(1))),
            ScaleInFar => {
                let least = account.groups.get(name).map_or(0, |group| group.group.min);
                let _ = account.set_desired(name, desired.saturating_sub(random.u32(2..=3)).max(least));
            }
            ScaleOut => drop(account.set_desired(name, desired + random.u32(1..=2))),
            RemoveByName if in_service => drop(account.terminate_member(id, random.u8(..4) != 0)),
            TerminateThroughEc2 => drop(account.terminate_instance(id)),
            StopOrStart => drop(account.stop_instance(id).or_else(|_| account.start_instance(id))),
            Reboot => drop(account.reboot(id)),
            RootVolumeSwap if in_service => account.send_away(id, Destination::Group, "a new root volume"),
            ZoneRebalance if in_service => account.supersede(id),
            DeleteGroup => account.delete_group(name),
            Impair if running => {
                drop(account.machines.insert(id.clone(), Machine { impaired_since: Some(now), ..machine }))
            }
            _ => {}
        }
    }

    fn in_cluster(self, cluster: &mut KubeState, id: &InstanceId, group: &str, random: &mut Rng) {
        let now = cluster.now();
        let rolls: Vec<_> = cluster.rolls().map(|roll| roll.name.clone()).collect();
        let mut edit_rolls =
            |change: fn(&mut RollSpec)| rolls.iter().for_each(|name| cluster.edit_roll(name, change));
        match self {
            PauseRoll => edit_rolls(|spec| spec.paused = !spec.paused),
            AbortRoll => edit_rolls(|spec| spec.aborted = true),
            Roll => cluster.edit_roll(&format!("roll-{}", rolls.len()), |spec| spec.group = group.into()),
            Retire => cluster.edit_retirement(id, |spec| spec.requested_at = Some(now)),
            Cancel => {
                let open = cluster.retirements().filter(|record| !record.status.is_finished());
                if let Some(id) =
                    random.choice(open.map(|record| record.instance.clone()).collect::<Vec<_>>())
                {
                    cluster.edit_retirement(&id, |spec| spec.cancelled_at = Some(now));
                }
            }
            Empty => {
                cluster.policy.rules.empty.mode = Mode::Act;
                cluster.edit_workload(&ObjectName::new(SHOP, "web"), |web| web.scale.replicas = 1);
            }
            ScaleDeployment => {
                let name = ObjectName::new(SHOP, ["web", "pinned"][random.usize(..2)]);
                cluster.edit_workload(&name, |workload| workload.scale.replicas = random.u32(1..=4));
            }
            BadNodes => cluster.startup.fails_pods = Some("CrashLoopBackOff".into()),
            CrashingNodes => cluster.startup.crashes_pods_after = Some(seconds([3, 20][random.usize(..2)])),
            RollOut => {
                let behaviour = Behaviour { crashing: random.u8(..3) == 0, ..Behaviour::default() };
                cluster.roll_out(&ObjectName::new(SHOP, "web"), behaviour);
            }
            Hold => {
                let (name, step) = (
                    cluster.node_of(id).map(|node| node.name.clone()),
                    ["drain", "terminate"][random.usize(..2)],
                );
                let hold = |node: &mut Node| {
                    drop(node.annotations.insert(format!("{HOLD_PREFIX}shards"), step.into()))
                };
                name.iter().for_each(|name| cluster.edit_node(name, hold));
            }
            LiftHolds => lift_holds(cluster),
            DamageRecord => damage::record(cluster, id, random),
            DeleteRecord if cluster.retirement(id).is_some() => cluster.remove_retirement(id),
            DamageRoll => {
                random.choice(&rolls).into_iter().for_each(|name| damage::roll(cluster, name, random))
            }
            DamageLease => damage::lease(cluster, random),
            RegisterAgain
                if cluster
                    .node_of(id)
                    .and_then(|node| cluster.host(&node.name))
                    .is_some_and(|host| host.silent_since.is_none()) =>
            {
                cluster.register_again(id, &another_name(id, random));
            }
            Pause => cluster.policy.paused = !cluster.policy.paused,
            Teardown => cluster.policy.teardown_until = Some(now + minutes(5)),
            _ => {
                if let Some(name) = cluster.node_of(id).map(|node| node.name.clone()) {
                    self.on_node(cluster, &name);
                }
            }
        }
    }

    fn on_node(self, cluster: &mut KubeState, name: &str) {
        let mut edit = |change: fn(&mut Node)| cluster.edit_node(name, change);
        match self {
            Cordon => edit(|node| node.unschedulable = true),
            Uncordon => edit(|node| node.unschedulable = false),
            Annotate => {
                edit(|node| drop(node.annotations.insert(RETIRE_ANNOTATION.into(), "it is noisy".into())))
            }
            MarkNode => edit(|node| {
                node.labels.insert(EXCLUDE_LABEL.into(), "true".into());
                node.taints.push(Taint {
                    key: "theirs".into(),
                    effect: "PreferNoSchedule".into(),
                    ..Taint::default()
                });
            }),
            Drain => cluster.drain_by(name, Actor::Outside),
            ConditionClears => {
                edit(|node| node.conditions.retain(|condition| condition.kind != BAD_CONDITION))
            }
            BadCondition => cluster.set_condition(name, BAD_CONDITION, "True"),
            Flap => cluster.flap(name, seconds(50)),
            AgentDeleted => {
                let agent =
                    cluster.pods_on(name).find(|pod| pod.belongs_to_node()).map(|pod| pod.name.clone());
                agent.iter().for_each(|agent| cluster.remove_pod(agent, seconds(1), Way::ByAnother));
            }
            KubeletDies => cluster.stop_kubelet(name),
            KubeletRecovers => cluster.revive_kubelet(name),
            DeleteNode => cluster.delete_node(name),
            _ => {}
        }
    }
}

fn lift_holds(cluster: &mut KubeState) {
    let held = cluster.nodes().filter(|node| annotations::holds(node).next().is_some());
    for name in held.map(|node| node.name.clone()).collect::<Vec<_>>() {
        cluster.edit_node(&name, |node| node.annotations.retain(|key, _| !key.starts_with(HOLD_PREFIX)));
    }
}

pub(super) fn flapping(world: &World) -> Vec<InstanceId> {
    world.cluster.read(|cluster| {
        cluster
            .hosts()
            .filter(|host| host.is_flapping())
            .filter_map(|host| host.node.instance.clone())
            .collect()
    })
}

/// People put right what only they can. NodeChanges and sizes stay as they are, for the referee to judge.
pub(super) fn clear_up(world: &mut World) {
    world.journal.note(world.now(), Actor::Outside, None, "the storm is over");
    upgrades::clear_up(world);
    pools::clear_up(world);
    let nodeless: Vec<_> = world.account.read(|account| account.machines.keys().cloned().collect());
    let is_served = |cluster: &KubeState, id| {
        cluster.node_of(id).and_then(|node| cluster.host(&node.name)).is_some_and(|host| host.is_powered())
    };
    let nodeless: Vec<_> = nodeless.iter().filter(|id| !world.cluster.read(|it| is_served(it, id))).collect();
    world.account.edit(|account| {
        for group in account.groups.values_mut() {
            (group.broken_image, group.launch_failure) = (false, None);
            group.group.suspended.clear();
        }
        for machine in account.machines.values_mut() {
            (machine.joins, machine.impaired_since) = (true, None);
        }
        for id in nodeless {
            if account.machines[id].booted {
                let _ = account.reboot(id);
            }
        }
    });
    world.cluster.edit(|cluster| {
        cluster.policy.paused = false;
        cluster.suspend_cron_jobs();
        cluster.mend_nodes();
        cluster.edit_workload(&ObjectName::new(SHOP, "web"), |web| web.behaviour.crashing = false);
        lift_holds(cluster);
        cluster.remove_pod(&ObjectName::new(SHOP, "bare"), seconds(1), Way::ByAnother);
        for name in cluster.nodes().map(|node| node.name.clone()).collect::<Vec<_>>() {
            cluster.revive_kubelet(&name);
        }
        for name in cluster.pdbs().map(|pdb| pdb.name.clone()).collect::<Vec<_>>() {
            cluster.delete_pdb(&name);
        }
        for name in cluster.workloads().map(|workload| workload.scale.name.clone()).collect::<Vec<_>>() {
            cluster.edit_workload(&name, |Workload { behaviour, template, .. }| {
                (behaviour.refusal, behaviour.eviction_takes, behaviour.deletion_takes) =
                    (None, SignedDuration::ZERO, SignedDuration::ZERO);
                template.placement.tolerations.retain(|toleration| toleration.key.is_some());
            });
        }
        for name in
            cluster.rolls().filter(|roll| roll.spec.paused).map(|roll| roll.name.clone()).collect::<Vec<_>>()
        {
            cluster.edit_roll(&name, |spec| spec.paused = false);
        }
    });
}

/// A member that was left cordoned with no replacement counts against the budget until a person sees to it.
pub(super) fn terminate_left_cordoned(world: &World) {
    let left: Vec<_> = world.cluster.read(|cluster| {
        let left = cluster.retirements().filter(|record| {
            record.status.outcome == Some(Outcome::LeftCordoned)
                && record.status.capacity.as_ref().is_none_or(|capacity| capacity.replacement.is_none())
        });
        left.map(|record| record.instance.clone()).collect()
    });
    for id in &left {
        // It is refused for an instance in no group.
        let _ = world.account.edit(|account| account.terminate_member(id, false));
    }
}
