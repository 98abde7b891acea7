//! Worlds with a NodePool that Karpenter runs, or with two pools between which the nodes move.

use fastrand::Rng;
use offramp_core::{
    Amount, InstanceId, Period,
    kubernetes::{NodePool, PoolBudget},
    minutes,
    policy::RollStage,
    pool::PoolId,
    roll::RollSpec,
    seconds,
};
use offramp_engine::ApiErrorKind;
use offramp_sim::{Actor, World, account::ScalingGroup, world::CLUSTER};

use super::{
    happenings::Happening,
    stage::{self, WORKERS, one_in},
};
use crate::{InjectedFault, Rule, Simulation};

/// Two in seven of the seeds from this one on have such a world. The earlier seeds keep their histories.
pub const FIRST_SEED_WITH_POOLS: u64 = 94_000_000;
pub(super) const APPS: &str = "apps";
pub(super) const GREEN: &str = "green";
const CLAIM_CALLS: &[&str] = &["create_node_claim", "delete_node_claim", "delete_node", "node_claim"];

/// What people and Karpenter do to pools.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    /// A Roll with one canary, which moves the nodes if there is a second pool.
    Canary,
    /// The same, with random stages or none.
    Roll,
    /// The Rolls are aborted, and the nodes moved or rolled back.
    GoBack,
    NewImage,
    NewTemplate,
    NoCapacity,
    BreakImage,
    /// Karpenter finds a node underused.
    Consolidate,
    DeleteClaim,
    /// The budget that holds Karpenter's own drift is removed.
    LiftHold,
}

#[rustfmt::skip]
const TURNS: [(Happening, u32); 13] = [
    (Happening::Pools(Turn::Roll), 3), (Happening::Pools(Turn::GoBack), 3), (Happening::Pools(Turn::NewImage), 2),
    (Happening::Pools(Turn::NewTemplate), 1), (Happening::Pools(Turn::NoCapacity), 1),
    (Happening::Pools(Turn::BreakImage), 1), (Happening::Pools(Turn::Consolidate), 8),
    (Happening::Pools(Turn::DeleteClaim), 1), (Happening::Pools(Turn::LiftHold), 1), (Happening::Approve, 2),
    (Happening::ResumeRoll, 2), (Happening::Retire, 2), (Happening::Cancel, 2),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Plot {
    NodePool,
    Move,
}

impl Plot {
    pub fn of(seed: u64) -> Option<Self> {
        [Self::NodePool, Self::Move]
            .get((seed % 7) as usize)
            .copied()
            .filter(|_| seed >= FIRST_SEED_WITH_POOLS)
    }
}

/// A NodePool that leaves its drift to Offramp.
pub(super) fn held_pool(name: &str) -> NodePool {
    let hold = PoolBudget { nodes: "0".into(), reasons: vec!["Drifted".into()], ..PoolBudget::default() };
    let mut pool = NodePool { name: name.into(), budgets: vec![hold], ..NodePool::default() };
    pool.template.labels.insert("tier".into(), name.into());
    pool.template.spec.rest.insert("expireAfter".into(), "Never".into());
    pool
}

fn add_pool(world: &mut World, name: &str, size: usize, room: usize, random: &mut Rng) -> Vec<InstanceId> {
    let mut pool = held_pool(name);
    pool.budgets.push(PoolBudget { nodes: random.u8(1..=3).to_string(), ..PoolBudget::default() });
    pool.replicas = (size > 0 && one_in(random, 12)).then_some(size as u32);
    let ids = world.add_claimed_pool(pool, size);
    let limit = one_in(random, 5).then(|| (name.to_owned(), size + room + random.usize(..3)));
    world.cluster.edit(|cluster| {
        cluster.karpenter.limits.extend(limit);
        cluster.karpenter.drift_lag = seconds(random.i64(0..300));
        cluster.karpenter.consolidate_after = (!one_in(random, 4)).then(|| seconds(random.i64(20..90)));
    });
    ids
}

/// Adds the pools, and returns the instances of the one that is to be rolled.
pub(super) fn add(world: &mut World, plot: Plot, random: &mut Rng) -> Vec<InstanceId> {
    let size = random.u32(1..=3);
    let old = match (plot, random.u8(..4)) {
        (Plot::NodePool, _) | (_, 0) => add_pool(world, APPS, size as usize, 0, random),
        (_, 1) => world.add_group(ScalingGroup::managed_by_eks(WORKERS, CLUSTER, size).limited(0, size + 2)),
        _ => {
            let mut group = stage::workers(world, random);
            group.group.min = 0;
            world.add_group(group)
        }
    };
    let (first, room) = (u32::from(one_in(random, 4)), old.len() as u32 + random.u32(..3));
    match (plot, random.u8(..3)) {
        (Plot::NodePool, 0) => drop(world.add_group(ScalingGroup::attached(WORKERS, CLUSTER, 1))),
        (Plot::NodePool, _) => {}
        (_, 0) => drop(add_pool(world, GREEN, first as usize, old.len(), random)),
        (_, 1) => {
            drop(world.add_group(ScalingGroup::attached(GREEN, CLUSTER, first).limited(0, first + room)))
        }
        _ => drop(
            world.add_group(ScalingGroup::managed_by_eks(GREEN, CLUSTER, first).limited(0, first + room)),
        ),
    }
    if one_in(random, 20) {
        world.cluster.edit(|cluster| cluster.karpenter.is_role_installed = false);
    }
    old
}

/// The turns of one history, drawn apart from its other happenings.
pub(super) struct Turns(Rng);

impl Turns {
    /// Most histories begin with a Roll.
    pub fn begin(simulation: &mut Simulation, focus: &InstanceId, is_rough: bool, mut random: Rng) -> Self {
        let faults = [
            InjectedFault::CrashBefore,
            InjectedFault::CrashAfter,
            InjectedFault::LostReply,
            InjectedFault::Fail(ApiErrorKind::Unknown),
            InjectedFault::Fail(ApiErrorKind::Refused),
        ];
        for fault in faults.into_iter().filter(|_| is_rough && one_in(&mut random, 6)) {
            simulation.inject(Rule::new(fault).calls(CLAIM_CALLS).chance(0.25));
        }
        if !one_in(&mut random, 5) {
            let turn = if random.bool() { Turn::Canary } else { Turn::Roll };
            Happening::Pools(turn).befall(simulation, focus, &mut random);
        }
        Self(random)
    }

    /// Lets the work get on, and then perhaps takes a turn.
    pub async fn take(&mut self, simulation: &mut Simulation) {
        let random = &mut self.0;
        simulation.run_for(seconds(random.i64(0..120))).await;
        let turns = TURNS.into_iter().flat_map(|(turn, weight)| (0..weight).map(move |_| turn));
        let nodes =
            simulation.cluster.read(|it| Vec::from_iter(it.nodes().filter_map(|it| it.instance.clone())));
        if let Some((turn, id)) =
            random.choice(Vec::from_iter(turns)).zip(random.choice(nodes)).filter(|_| random.bool())
        {
            turn.befall(simulation, &id, random);
        }
    }
}

fn pool_id<'a>(world: &World, name: &'a str) -> Option<PoolId<'a>> {
    let is_group = world.account.read(|account| account.groups.contains_key(name));
    let is_node_pool = world.cluster.read(|cluster| cluster.node_pool(name).is_some());
    is_node_pool.then(|| PoolId::of_node_pool(name)).or(is_group.then(|| PoolId::of_group(name)))
}

fn stages(turn: Turn, random: &mut Rng) -> Vec<RollStage> {
    let stage = |up_to, soak, approve, keep_old| RollStage {
        up_to,
        soak: Some(Period(minutes(soak))),
        approve,
        keep_old,
    };
    let mut stages = vec![stage(Amount::Count(1), 2, false, None)];
    if turn != Turn::Canary {
        stages[0].keep_old = Some(random.bool());
        stages.push(stage(Amount::Percent(50), random.i64(0..4), random.bool(), Some(random.bool())));
        stages.truncate(random.usize(..=2));
    }
    stages
}

impl Turn {
    pub fn befall(self, world: &World, id: &InstanceId, random: &mut Rng) {
        let (old, green) = (pool_id(world, APPS).or(pool_id(world, WORKERS)), pool_id(world, GREEN));
        let rolls = world.cluster.read(|it| Vec::from_iter(it.rolls().map(|roll| roll.name.clone())));
        let image = format!("ami-{:017x}", random.u32(..));
        world.cluster.edit(|cluster| match self {
            Self::Canary | Self::Roll | Self::GoBack => {
                let (mut from, mut to) = (old, green);
                match (self, &to) {
                    (Self::GoBack, Some(_)) => std::mem::swap(&mut from, &mut to),
                    (Self::GoBack, None) => {
                        cluster.publish_pool_image(APPS, offramp_sim::account::FIRST_IMAGE)
                    }
                    (_, None) => cluster.publish_pool_image(APPS, &image),
                    _ => {}
                }
                for name in rolls.iter().filter(|_| self == Self::GoBack) {
                    cluster.edit_roll(name, |spec| spec.aborted = true);
                }
                let Some(from) = from else { return };
                let spec =
                    RollSpec { to: to.map(Into::into), stages: stages(self, random), ..RollSpec::of(&from) };
                cluster.edit_roll(&format!("roll-{}", rolls.len()), |new| *new = spec);
            }
            Self::NewImage => [APPS, GREEN].iter().for_each(|pool| cluster.publish_pool_image(pool, &image)),
            Self::NewTemplate => cluster.edit_pool_template([APPS, GREEN][random.usize(..2)], |template| {
                template.labels.insert("release".into(), image);
            }),
            Self::NoCapacity => cluster.karpenter.lacks_capacity = true,
            Self::BreakImage => cluster.karpenter.broken_image = true,
            Self::Consolidate => cluster.consolidate(id),
            Self::DeleteClaim => {
                let names = Vec::from_iter(cluster.karpenter.claims().map(|it| it.shown.name.clone()));
                random
                    .choice(names)
                    .iter()
                    .for_each(|name| cluster.delete_node_claim(name, "a person asks for it"));
            }
            Self::LiftHold => {
                cluster
                    .node_pools
                    .iter_mut()
                    .for_each(|pool| pool.budgets.retain(|it| it.reasons.is_empty()));
            }
        });
    }
}

/// Launches work again.
pub(super) fn clear_up(world: &World) {
    if world.cluster.read(|cluster| cluster.karpenter.classes.is_empty()) {
        return;
    }
    world.journal.note(world.now(), Actor::Outside, None, "Karpenter can launch again");
    world.cluster.edit(|cluster| {
        (cluster.karpenter.lacks_capacity, cluster.karpenter.broken_image) = (false, false);
    });
}
