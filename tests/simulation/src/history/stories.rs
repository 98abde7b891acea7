//! Each cause by itself, to be told once cleanly and then once for each fault at each of its writes.

use fastrand::Rng;
use offramp_core::{
    Amount,
    aws::{InstanceState, Transition, ownership::LAUNCH_HOOK},
    minutes,
    policy::Mode,
    record::Outcome,
    seconds,
};
use offramp_sim::{
    account::{Hook, Interruption, ScalingGroup},
    cluster::{Workload, pdb},
    world::CLUSTER,
};

use super::{
    Failure, History,
    happenings::Happening::{self, *},
    pools::{self, APPS, GREEN, Plot, Turn},
    rollback,
    stage::{SHOP, WORKERS, short_limits},
};
use crate::{InjectedFault, Simulation};

#[derive(Debug)]
pub struct Story {
    pub name: &'static str,
    /// Each befalls the first instance, this many seconds after the one before.
    happenings: &'static [(i64, Happening)],
    /// The group is at its maximum.
    full: bool,
    /// The instance holds a single replica under `minAvailable: 1`.
    pinned: bool,
    /// The instance is terminated in the end, whatever the fault.
    leaves: bool,
    /// A Roll halts, and its group is then rolled back.
    rolls_back: bool,
    /// The instance is of a NodePool, or has a managed node group to move to.
    plot: Option<Plot>,
}

const fn story(name: &'static str, happenings: &'static [(i64, Happening)]) -> Story {
    Story { name, happenings, full: false, pinned: false, leaves: true, rolls_back: false, plot: None }
}

/// The story that has a world of its own.
const BY_EKS: &str = "update-by-eks";

pub static STORIES: [Story; 22] = [
    Story { pinned: true, ..story("spot", &[(0, Reclaim(Interruption::Spot))]) },
    story("capacity-reservation", &[(0, Reclaim(Interruption::CapacityReservation))]),
    story("terminate-hook", &[(0, RemoveByName)]),
    Story { leaves: false, ..story("launch-hook", &[(0, ScaleOut)]) },
    Story { leaves: false, ..story("stopped", &[(0, StopOrStart)]) },
    Story { full: true, ..story("health", &[(0, Retirement)]) },
    story("rebalance-then-spot", &[(0, Rebalance), (45, Reclaim(Interruption::Spot))]),
    Story { full: true, ..story("repair", &[(0, KubeletDies)]) },
    Story { pinned: true, ..story("extra-replica", &[(0, Retire)]) },
    Story { full: true, leaves: false, ..story("cancel", &[(0, Retire), (50, Cancel)]) },
    Story { full: true, leaves: false, ..story("no-capacity", &[(0, FailLaunches), (0, Retire)]) },
    story("roll", &[(0, Roll)]),
    story("canary-behind-a-gate", &[(0, CloseGate), (0, CanaryRoll), (240, OpenGates)]),
    story("paused-and-shifted", &[(0, NamedPause), (0, ShiftZone), (0, Retire), (240, OpenGates)]),
    Story {
        leaves: false,
        rolls_back: true,
        ..story("rollback", &[(0, CrashingNodes), (0, CanaryRoll), (0, ScaleOut)])
    },
    story(BY_EKS, &[]),
    story("drift", &[(0, NewImage)]),
    Story { plot: Some(Plot::NodePool), ..story("node-pool", &[(0, Pools(Turn::Canary))]) },
    Story {
        plot: Some(Plot::NodePool),
        leaves: false,
        ..story("node-pool-back-out", &[(0, BadNodes), (0, Pools(Turn::Canary))])
    },
    Story { plot: Some(Plot::Move), ..story("move", &[(0, Pools(Turn::Canary))]) },
    Story { leaves: false, ..story("empty", &[(0, Empty)]) },
    Story { pinned: true, leaves: false, ..story("other-drain", &[(0, Drain)]) },
];

impl Story {
    /// The clean run, and then each fault at each write that it made.
    pub fn variations(&'static self) -> Result<Vec<History>, Failure> {
        let writes = History::Told(self, None).run()?.writes_before_calm;
        let at = |write| {
            [InjectedFault::CrashBefore, InjectedFault::CrashAfter, InjectedFault::LostReply]
                .map(|fault| (write, fault))
        };
        Ok((0..writes).flat_map(at).map(|fault| History::Told(self, Some(fault))).collect())
    }

    pub(super) async fn tell(&self, mut simulation: Simulation) -> Simulation {
        if self.name == BY_EKS {
            return super::node_group_updates::tell(simulation).await;
        }
        let group = ScalingGroup::attached(WORKERS, CLUSTER, 2).limited(1, if self.full { 2 } else { 4 });
        let ids = match self.plot {
            Some(Plot::NodePool) => simulation.add_claimed_pool(pools::held_pool(APPS), 1),
            Some(Plot::Move) => {
                simulation.add_group(ScalingGroup::managed_by_eks(GREEN, CLUSTER, 0).limited(0, 2));
                simulation.add_group(group.limited(0, 2))
            }
            None => simulation.add_group(group.with_hook(Hook::new(LAUNCH_HOOK, Transition::Launch))),
        };
        let (id, one) = (&ids[0], Some(Amount::Count(1)));
        simulation.cluster.edit(|cluster| {
            cluster.policy = short_limits();
            cluster.karpenter.consolidate_after = Some(seconds(30));
            let rules = &mut cluster.policy.rules;
            (rules.repair.mode, rules.remedies.extra_replica, rules.remedies.assist_other_drains) =
                (Mode::Act, true, true);
        });
        if self.happenings.contains(&(0, NewImage)) {
            super::upgrades::act_on_drift(&simulation);
        }
        simulation.add_workload(Workload::deployment(SHOP, "web", 2), &[id, id]);
        simulation.add_pdb(pdb(SHOP, "web", None, one));
        if self.pinned {
            simulation.add_workload(Workload::deployment(SHOP, "pinned", 1), &[id]);
            simulation.add_pdb(pdb(SHOP, "pinned", one, None));
        }
        for (after, happening) in self.happenings {
            simulation.run_for(seconds(*after)).await;
            happening.befall(&mut simulation, id, &mut Rng::with_seed(1));
        }
        let ended = |world: &offramp_sim::World| {
            let finished = world.cluster.read(|cluster| {
                let ended = |outcome| outcome != Outcome::Joined || !self.leaves;
                cluster.retirements().any(|record| record.status.outcome.is_some_and(ended))
                    && cluster.rolls().all(|roll| roll.is_finished())
            });
            finished && world.is_idle()
        };
        if self.rolls_back && simulation.run_until(minutes(60), ended).await {
            rollback::roll_back(&mut simulation).await;
        }
        let ended = simulation.run_until(minutes(60), ended).await;
        if self.rolls_back {
            simulation.require_end(rollback::shortfall(&simulation, WORKERS));
        }
        let state = simulation.account.read(|account| account.machines[id].instance.state);
        let has_left = matches!(state, InstanceState::ShuttingDown | InstanceState::Terminated);
        // A back-out must keep the node that the pods return to.
        let is_short = !ended || if self.leaves { !has_left } else { has_left && self.plot.is_some() };
        simulation
            .require_end(is_short.then(|| format!("the story did not reach its end: {id} is {state:?}")));
        super::happenings::clear_up(&mut simulation);
        simulation
    }
}
