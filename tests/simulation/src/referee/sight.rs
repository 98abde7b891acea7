//! Which pods the API server has shown to the engine, and so which ones it could not have known of.

use std::collections::{BTreeMap, BTreeSet};

use offramp_core::{InstanceId, Timestamp, kubernetes::Pod};

use super::{Referee, Truth, rulebook};

#[derive(Default)]
pub(super) struct Ledger {
    /// The latest consistent list of each node.
    lists: BTreeMap<String, List>,
    /// When each pod was in a list of its node, by UID.
    shown: BTreeMap<String, Vec<Timestamp>>,
    /// When each instance's node was first listed while cordoned and with no pod to leave.
    found_drained: BTreeMap<InstanceId, Timestamp>,
}

#[derive(Default)]
struct List {
    /// When each process asked, and the UIDs that it got. Only lists of a cordoned node are kept.
    by_process: BTreeMap<String, (Timestamp, BTreeSet<String>)>,
}

impl Referee {
    pub fn saw_list(&mut self, process: &str, node: &str, pods: &[Pod], is_consistent: bool, truth: &Truth) {
        let (now, sight) = (truth.account.now(), &mut self.sight);
        let must_leave = || pods.iter().filter(|pod| rulebook::must_leave(pod));
        for pod in must_leave() {
            sight.shown.entry(pod.uid.clone()).or_default().push(now);
        }
        let Some(node) = truth.cluster.host(node).map(|host| &host.node) else { return };
        if !node.unschedulable {
            sight.lists.remove(&node.name);
            node.instance.iter().for_each(|id| _ = sight.found_drained.remove(id));
            return;
        }
        let uids: BTreeSet<_> = must_leave().map(|pod| pod.uid.clone()).collect();
        if let Some(id) = node.instance.as_ref().filter(|_| uids.is_empty()) {
            sight.found_drained.entry(id.clone()).or_insert(now);
        }
        if is_consistent {
            sight
                .lists
                .entry(node.name.clone())
                .or_default()
                .by_process
                .insert(process.to_owned(), (now, uids));
        }
    }

    /// It came after this process's last list, which was fresh, consistent and of a cordoned node.
    pub(super) fn slipped_in(&self, pod: &Pod, process: &str) -> bool {
        let list = pod.node.as_ref().and_then(|node| self.sight.lists.get(node)?.by_process.get(process));
        list.is_some_and(|(at, uids)| self.is_recent(Some(*at)) && !uids.contains(&pod.uid))
    }

    pub(super) fn shown_at(&self, pod: &Pod) -> Option<Timestamp> {
        self.sight.shown.get(&pod.uid)?.first().copied()
    }

    pub(super) fn times_shown_since(&self, pod: &Pod, since: Timestamp) -> Vec<Timestamp> {
        self.sight.shown.get(&pod.uid).into_iter().flatten().copied().filter(|at| *at >= since).collect()
    }

    pub(super) fn found_drained_at(&self, id: &InstanceId) -> Option<Timestamp> {
        self.sight.found_drained.get(id).copied()
    }
}
