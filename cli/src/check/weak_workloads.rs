//! The replicated workloads that one node's loss would take to zero.

use std::collections::{HashMap, HashSet};

use offramp_core::{
    blocker::{Blocker, Reason},
    objects::{ObjectName, Pod},
    replicas::Replicas,
};

/// By their serving pods.
#[derive(Default)]
pub struct WeakWorkloads<'a> {
    /// The last Ready pod of a workload, and what is wrong with the others.
    last_ready: HashMap<&'a ObjectName, String>,
    on_one_node: HashSet<&'a ObjectName>,
}

impl<'a> WeakWorkloads<'a> {
    pub fn among(pods: &'a [Pod]) -> Self {
        let (mut owned, mut weak) = (HashMap::<_, Vec<&Pod>>::new(), Self::default());
        for pod in pods {
            pod.workload().into_iter().for_each(|workload| owned.entry(workload).or_default().push(pod));
        }
        for (workload, pods) in owned {
            let replicas = Replicas::of(&workload, pods);
            let serving = Vec::from_iter(replicas.ready());
            match serving[..] {
                [last] => weak.last_ready.extend(replicas.failure().map(|why| (&last.name, why))),
                [first, ..] if serving.iter().all(|pod| pod.node == first.node) => {
                    weak.on_one_node.extend(serving.iter().map(|pod| &pod.name));
                }
                _ => {}
            }
        }
        weak
    }

    pub fn last_ready(&self, pod: &Pod) -> Option<Blocker> {
        Some(Blocker::on(pod, Reason::LastReadyPod).about(self.last_ready.get(&pod.name)?))
    }

    pub fn is_on_one_node(&self, pod: &Pod) -> bool {
        self.on_one_node.contains(&pod.name)
    }
}
