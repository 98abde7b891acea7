//! Counts the Ready pods of the workloads that a replay moves.

use std::collections::BTreeSet;

use offramp_core::kubernetes::WorkloadRef;
use offramp_sim::World;
use serde::Serialize;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SimulatedService {
    pub workload: WorkloadRef,
    /// The number of Ready pods at the start.
    pub ready: usize,
    pub fewest_ready: usize,
}

impl SimulatedService {
    /// Returns the workloads that have a Ready pod on one of these nodes.
    pub fn all_on<'a>(nodes: impl Iterator<Item = &'a str>, world: &World) -> Vec<Self> {
        let workloads: BTreeSet<_> = world.cluster.read(|cluster| {
            let pods = nodes.flat_map(|node| cluster.pods_on(node));
            pods.filter(|pod| pod.is_up()).filter_map(|pod| pod.workload()).collect()
        });
        let service = |workload| {
            let ready = ready_pods(&workload, world);
            Self { workload, ready, fewest_ready: ready }
        };
        workloads.into_iter().map(service).collect()
    }

    pub fn count(&mut self, world: &World) {
        self.fewest_ready = self.fewest_ready.min(ready_pods(&self.workload, world));
    }
}

fn ready_pods(workload: &WorkloadRef, world: &World) -> usize {
    world.cluster.read(|cluster| {
        cluster.pods_in(&workload.namespace).filter(|pod| pod.is_up() && workload.owns(pod)).count()
    })
}
