//! What a sweep keeps of all pods.

use std::collections::HashMap;

use jiff::Timestamp;

use super::Machines;
use crate::{
    kubernetes::PodBrief,
    policy::{PodAction, Rules},
    record::blocker::{Blocker, Reason, Step},
};

/// A summary of the pods on each node that has any that would have to leave or asks not to be disrupted.
#[derive(Debug, Default)]
pub struct PodCensus(HashMap<String, Residents>);

#[derive(Debug, Default)]
struct Residents {
    must_leave: bool,
    /// The blocker of the pod that is protected longest.
    protected: Option<Blocker>,
    to_complete: Vec<PodBrief>,
}

impl PodCensus {
    /// Returns a closure that adds a pod to this census.
    pub fn counter<'a>(
        &'a mut self,
        machines: &'a Machines<'_>,
        now: Timestamp,
    ) -> impl FnMut(PodBrief) + Send + 'a {
        let rules =
            machines.values().filter_map(|machine| Some((machine.node?.name.as_str(), &*machine.rules)));
        let rules: HashMap<&str, &Rules> = rules.collect();
        move |pod| {
            let protected = Blocker::on_node_of(&pod, now);
            if pod.belongs_to_node && protected.is_none() {
                return;
            }
            let action = rules.get(pod.node.as_str()).map(|rules| rules.treatment_of_brief(&pod).action);
            let to_complete =
                (action == Some(PodAction::WaitForCompletion) && !pod.belongs_to_node).then(|| pod.clone());
            let residents = self.0.entry(pod.node).or_default();
            let ends_at = |blocker: &Blocker| blocker.next.map_or(Timestamp::MAX, |next| next.at);
            residents.protected = protected.into_iter().chain(residents.protected.take()).max_by_key(ends_at);
            residents.must_leave |= !pod.belongs_to_node;
            residents.to_complete.extend(to_complete);
        }
    }

    pub fn is_empty(&self, node: &str) -> bool {
        self.0.get(node).is_none_or(|residents| !residents.must_leave)
    }

    /// Returns the blocker of a pod on this node that asks not to be disrupted.
    pub fn protected_pod(&self, node: &str) -> Option<&Blocker> {
        self.0.get(node)?.protected.as_ref()
    }

    /// Returns the blocker of the pod whose completion is waited for longest. Pods created more than `maxWait` after
    /// `since` do not count, or a stream of them would hold the node for ever.
    pub(super) fn completing(
        &self,
        node: &str,
        rules: &Rules,
        since: Timestamp,
        now: Timestamp,
    ) -> Option<Blocker> {
        let blocker = |pod: &PodBrief| {
            let treatment = rules.treatment_of_brief(pod);
            let limit = since.max(pod.created_at) + treatment.max_wait;
            (pod.created_at < since + treatment.max_wait && now < limit).then(|| Blocker {
                pod: Some(pod.name.clone()),
                owner: pod.owner.clone(),
                ..Blocker::new(Reason::PodCompleting).about(treatment.source()).then(Step::Start, limit)
            })
        };
        self.0.get(node)?.to_complete.iter().filter_map(blocker).max_by_key(|it| it.next.map(|next| next.at))
    }
}
