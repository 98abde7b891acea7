//! What the next sweep would make of one machine, by the sweep's own decisions.
//!
//! What only a look at the whole fleet or at other services can tell is taken to be clear: the budget, the circuit
//! breakers, gates, zonal shifts, instance refreshes and EC2's status checks.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;

use super::{Fleet, Inventory, Machine, Machines, PinnedVolumes, PodCensus, Readings, Records};
use crate::{
    CauseKind,
    kubernetes::{Node, Pod, PodBrief, Volume},
    policy::{Mode, Policy, Rules, pause::Pause, signal::GateState},
    record::{
        Cause, Record,
        blocker::{Blocker, Reason, Step},
    },
};

/// The most blockers in a prospect: enough for a wait that is followed by a window and then by a Pause.
const MOST_BLOCKERS: usize = 4;

/// One reading of a cluster, which can be asked about any number of its machines.
pub struct Preview<'a> {
    pub now: Timestamp,
    policy: &'a Policy,
    inventory: Inventory,
    readings: Readings,
    /// The pods by node.
    pods: BTreeMap<String, Vec<PodBrief>>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Prospect {
    pub cause: Cause,
    /// What holds it now, and then what would as each of those ends.
    pub blockers: Vec<Blocker>,
    /// The names of the gates that it has to pass.
    pub gates: Vec<String>,
}

impl<'a> Preview<'a> {
    /// Builds a preview. `pods` must include those on the nodes to be asked about, and those that wait for a node.
    pub fn new(
        now: Timestamp,
        policy: &'a Policy,
        nodes: &[Node],
        pods: &[Pod],
        volumes: &[Volume],
        pauses: &[Pause],
    ) -> Self {
        let volumes = volumes.iter().filter(|volume| volume.is_pinned()).cloned().collect();
        let mut pinned = PinnedVolumes { volumes, ..PinnedVolumes::default() };
        pinned.add_claims_of(pods);
        let pending = pods.iter().filter(|pod| pod.node.is_none() && !pod.is_finished());
        let readings = Readings {
            pending_pods: Some(pending.cloned().collect()),
            volumes: Some(Ok(pinned)),
            pauses: Some(Ok(pauses.to_vec())),
            zonal_shifts: Some(Ok(Vec::new())),
            ..Readings::default()
        };
        let inventory = Inventory { nodes: nodes.to_vec(), ..Inventory::default() };
        Self { now, policy, inventory, readings, pods: BTreeMap::new() }
            .with_pods(pods.iter().filter_map(Pod::brief))
    }

    #[must_use]
    pub fn with_pods(mut self, pods: impl IntoIterator<Item = PodBrief>) -> Self {
        pods.into_iter().for_each(|pod| self.pods.entry(pod.node.clone()).or_default().push(pod));
        self
    }

    /// Returns the prospect of a manual request made now.
    pub fn request(&mut self, machine: &Machine<'_>) -> Prospect {
        self.prospect(machine, Cause::new(CauseKind::Manual, "", self.now), &Records::default())
    }

    /// Returns the prospect of each cause that a sweep would find, or would if its mode were not `Ignore`.
    pub fn findings(&mut self, machine: &Machine<'_>, record: Option<Record>) -> Vec<Prospect> {
        let looking =
            with_rules(machine, |rules| (rules.repair.mode, rules.empty.mode) = (Mode::Report, Mode::Report));
        let mut records = only(record);
        self.with_fleet(&looking, self.now, |fleet| fleet.find_causes(&mut records, &[]));
        let open = records.status(&machine.instance.id).filter(|status| !status.is_finished());
        let causes = open.map(|status| status.causes.clone()).unwrap_or_default();
        causes.into_iter().map(|cause| self.prospect(machine, cause, &records)).collect()
    }

    /// Returns what keeps an empty node, and what still would under `empty.mode: Act`. A pending pod keeps only the
    /// first node that it fits, as in a sweep.
    pub fn while_empty(&mut self, machine: &Machine<'_>, record: Option<Record>) -> Vec<Blocker> {
        let records = only(record);
        let open = records.status(&machine.instance.id).filter(|status| !status.is_finished());
        let found = open.and_then(|status| status.cause_of(CauseKind::Empty));
        // The stored blockers also cover AWS and the rest of the fleet.
        let mut blockers = match open.filter(|status| found.is_some() || status.is_active()) {
            Some(status) if status.is_active() => return status.blockers.clone(),
            Some(status) => status.blockers.clone(),
            None if !machine.is_ready() => {
                return vec![Blocker::new(Reason::NotInService).about("not Ready")];
            }
            None => Vec::new(),
        };
        if blockers.iter().all(|blocker| blocker.next.is_some() || blocker.reason.comes_from_mode()) {
            let cause = found.cloned().unwrap_or_else(|| Cause::new(CauseKind::Empty, "", self.now));
            let acting = with_rules(machine, |rules| rules.empty.mode = Mode::Act);
            let even_then = self.prospect(&acting, cause.clone(), &records).blockers.pop();
            let foreseen = self.prospect(machine, cause, &records).blockers;
            for blocker in foreseen.into_iter().chain(even_then.filter(|blocker| blocker.next.is_none())) {
                if blockers.iter().all(|known| known.reason != blocker.reason) {
                    blockers.push(blocker);
                }
            }
        }
        if let Some(pending) = &mut self.readings.pending_pods {
            pending.retain(|pod| blockers.iter().all(|blocker| blocker.pod.as_ref() != Some(&pod.name)));
        }
        blockers
    }

    fn prospect(&mut self, machine: &Machine<'_>, cause: Cause, records: &Records) -> Prospect {
        let (mut blockers, mut next_at) = (Vec::new(), Some(self.now));
        while let Some(at) = next_at.filter(|_| blockers.len() < MOST_BLOCKERS)
            && let Some(blocker) =
                self.with_fleet(machine, at, |fleet| fleet.own_blocker(records, machine, &cause))
        {
            next_at = blocker.next.filter(|next| next.step == Step::Start).map(|next| next.at);
            blockers.push(blocker);
        }
        let gates = machine.rules.gates.iter().filter(|gate| gate.causes.contains(&cause.kind));
        Prospect { blockers, gates: gates.map(|gate| gate.name.clone()).collect(), cause }
    }

    fn with_fleet<T>(
        &mut self,
        machine: &Machine<'_>,
        now: Timestamp,
        ask: impl FnOnce(&Fleet<'_>) -> T,
    ) -> T {
        let (machines, mut census) =
            (Machines::from([(&machine.instance.id, machine.clone())]), PodCensus::default());
        self.pods.get(machine.name()).into_iter().flatten().cloned().for_each(census.counter(&machines, now));
        self.readings.pods = Some(census);
        self.readings.gates =
            machine.rules.gates.iter().filter_map(|gate| Some((gate.signal()?, GateState::Open))).collect();
        let Self { policy, inventory, readings, .. } = self;
        ask(&Fleet {
            now,
            policy,
            teardown: policy.in_teardown(now),
            inventory,
            machines: &machines,
            readings,
        })
    }
}

fn only(record: Option<Record>) -> Records {
    Records { all: record.into_iter().map(|it| (it.instance.clone(), it)).collect(), ..Records::default() }
}

fn with_rules<'a>(machine: &Machine<'a>, change: impl FnOnce(&mut Rules)) -> Machine<'a> {
    let mut rules = (*machine.rules).clone();
    change(&mut rules);
    Machine { rules: Arc::new(rules), ..*machine }
}
