//! What the next sweep would make of one machine, by the sweep's own decisions.
//!
//! What only a look at the whole fleet or at other services can tell is taken to be clear: the budget, the circuit
//! breakers, gates, zonal shifts, instance refreshes and EC2's status checks.

use std::sync::Arc;

use jiff::Timestamp;

use super::{Fleet, Inventory, Machine, Machines, PinnedVolumes, PodCensus, Readings, Records};
use crate::{
    blocker::{Blocker, Step},
    gate::GateState,
    objects::{Node, Pod, Volume},
    pause::Pause,
    policy::{Mode, Policy},
    record::{Cause, CauseKind, Record},
};

/// Enough for a wait that is followed by a window and then by a Pause.
const MOST_BLOCKERS: usize = 4;

pub struct Preview<'a> {
    pub now: Timestamp,
    pub policy: &'a Policy,
    pub machine: Machine<'a>,
    pub record: Option<Record>,
    pub nodes: &'a [Node],
    /// At least those on its node, and those that wait for one.
    pub pods: &'a [Pod],
    pub volumes: &'a [Volume],
    pub pauses: &'a [Pause],
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Prospect {
    pub cause: Cause,
    /// What holds it now, and then what would as each of those ends.
    pub blockers: Vec<Blocker>,
    /// The names of the gates that it has to pass.
    pub gates: Vec<String>,
}

impl Preview<'_> {
    /// For a request that a person made now.
    pub fn request(&self) -> Prospect {
        self.prospect(Cause::new(CauseKind::Manual, "", self.now), &Records::default())
    }

    /// For the causes that a sweep would find, and those that it would if their mode were not `Ignore`.
    pub fn findings(&self) -> Vec<Prospect> {
        let (id, mut rules) = (&self.machine.instance.id, (*self.machine.rules).clone());
        (rules.repair.mode, rules.empty.mode) = (Mode::Report, Mode::Report);
        let mut records = Records::default();
        records.all.extend(self.record.clone().map(|record| (id.clone(), record)));
        let looking = Machine { rules: Arc::new(rules), ..self.machine };
        self.with_fleet(looking, self.now, |fleet| fleet.find_causes(&mut records));
        let open = records.status(id).filter(|status| !status.is_finished());
        let causes = open.map(|status| status.causes.clone()).unwrap_or_default();
        causes.into_iter().map(|cause| self.prospect(cause, &records)).collect()
    }

    fn prospect(&self, cause: Cause, records: &Records) -> Prospect {
        let blocker_at = |at| {
            self.with_fleet(self.machine.clone(), at, |fleet| {
                fleet.own_blocker(records, &self.machine, &cause)
            })
        };
        let then = |blocker: &Blocker| blocker_at(blocker.next.filter(|next| next.step == Step::Start)?.at);
        let blockers = std::iter::successors(blocker_at(self.now), then).take(MOST_BLOCKERS).collect();
        let gates = self.machine.rules.gates.iter().filter(|gate| gate.causes.contains(&cause.kind));
        Prospect { blockers, gates: gates.map(|gate| gate.name.clone()).collect(), cause }
    }

    fn with_fleet<T>(&self, machine: Machine<'_>, now: Timestamp, ask: impl FnOnce(&Fleet<'_>) -> T) -> T {
        let (name, mut census) = (machine.name().to_owned(), PodCensus::default());
        let gates =
            machine.rules.gates.iter().filter_map(|gate| Some((gate.signal()?, GateState::Open))).collect();
        let machines = Machines::from([(&machine.instance.id, machine)]);
        let here = || self.pods.iter().filter(|pod| pod.node.as_ref() == Some(&name));
        here().filter_map(Pod::brief).for_each(census.counter(&machines, now));
        let claims = here().filter(|pod| !pod.belongs_to_node()).flat_map(Pod::claim_names).collect();
        let volumes = self.volumes.iter().filter(|volume| volume.is_pinned()).cloned().collect();
        let pending = self.pods.iter().filter(|pod| pod.node.is_none() && !pod.is_finished());
        let readings = Readings {
            pods: Some(census),
            pending_pods: Some(pending.cloned().collect()),
            volumes: Some(Ok(PinnedVolumes { volumes, claims: [(name.clone(), claims)].into() })),
            pauses: Some(Ok(self.pauses.to_vec())),
            gates,
            zonal_shifts: Some(Ok(Vec::new())),
            ..Readings::default()
        };
        ask(&Fleet {
            now,
            policy: self.policy,
            teardown: self.policy.in_teardown(now),
            inventory: &Inventory { nodes: self.nodes.to_vec(), ..Inventory::default() },
            machines: &machines,
            readings: &readings,
        })
    }
}
