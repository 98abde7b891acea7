//! What a voluntary drain would do to each workload, when the nodes go one at a time.

use std::collections::{BTreeMap, HashMap};

use offramp_core::{
    objects::{Deployment, Node, Owner, Pdb, Pod, PodIndex, Volume},
    policy::{PodAction, Rules},
    room::Room,
};
use serde::Serialize;

use super::{actions::Actions, coverage::Coverage};

/// What is known of the rest of the cluster. Each list may be empty.
#[derive(Default, Clone, Copy)]
pub struct Elsewhere<'a> {
    pub nodes: &'a [Node],
    pub deployments: &'a [Deployment],
    pub volumes: &'a [Volume],
}

#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadForecast {
    pub namespace: String,
    pub workload: Owner,
    /// The rule in the policy that selects its pods.
    pub rule: Option<String>,
    /// What is done, after any refusal.
    pub action: PodAction,
    pub order: Option<i32>,
    pub ready: usize,
    /// The fewest that would be Ready at any moment.
    pub lowest_ready: usize,
    /// The most pods of one node that would fit on no other. They need the replacement.
    pub pods_without_room: usize,
    /// Why the action is not the one that was asked for.
    pub refusal: Option<String>,
}

/// A workload's namespace, kind and name.
type Key<'a> = (&'a str, &'a str, &'a str);

fn key_of(pod: &Pod) -> Key<'_> {
    let (kind, name) = pod.owner.as_ref().map_or(("Pod", &pod.name.name), |it| (&it.kind, &it.name));
    (&pod.name.namespace, kind, name)
}

fn before_any_drain(pod: &Pod, rules: &Rules, actions: &Actions<'_>, ready: usize) -> WorkloadForecast {
    let (treatment, (namespace, kind, name)) = (rules.treatment(pod), key_of(pod));
    let (action, refusal) = actions.for_pod(pod, rules);
    WorkloadForecast {
        namespace: namespace.to_owned(),
        workload: Owner { kind: kind.to_owned(), name: name.to_owned() },
        rule: treatment.rule.map(str::to_owned),
        action,
        order: treatment.order,
        ready,
        lowest_ready: ready,
        pods_without_room: 0,
        refusal,
    }
}

impl Elsewhere<'_> {
    /// `pods` are those on the nodes, and all others of their namespaces.
    pub fn forecast(&self, nodes: &[(&Node, Rules)], pods: &[Pod], pdbs: &[Pdb]) -> Vec<WorkloadForecast> {
        let (index, actions) = (PodIndex::of(pods), Actions::of(self.deployments, self.volumes));
        self.forecast_with(nodes, pods, &index, &Coverage::of(pods, &index, pdbs), &actions)
    }

    pub(super) fn forecast_with(
        &self,
        nodes: &[(&Node, Rules)],
        pods: &[Pod],
        index: &PodIndex<'_>,
        coverage: &Coverage<'_>,
        actions: &Actions<'_>,
    ) -> Vec<WorkloadForecast> {
        let (mut pods_on, mut counts) =
            (BTreeMap::<&str, Vec<&Pod>>::new(), HashMap::<Key, (usize, usize)>::new());
        for pod in pods.iter().filter(|pod| !pod.is_finished() && !pod.is_terminating()) {
            pods_on.entry(pod.node.as_deref().unwrap_or_default()).or_default().push(pod);
            let (live, ready) = counts.entry(key_of(pod)).or_default();
            (*live, *ready) = (*live + 1, *ready + usize::from(pod.ready));
        }
        let room = Room::of(self.nodes, &pods_on, self.volumes);
        let mut forecasts = BTreeMap::new();
        for (node, rules) in nodes {
            let mut leaving = pods_on.get(node.name.as_str()).cloned().unwrap_or_default();
            leaving.retain(|pod| pod.must_leave());
            leaving.sort_by_key(|pod| key_of(pod));
            let returning: Vec<_> = leaving.iter().copied().filter(|pod| pod.workload().is_some()).collect();
            let homeless =
                room.as_ref().map(|room| room.homeless(node, &returning, index)).unwrap_or_default();
            for here in leaving.chunk_by(|one, other| key_of(one) == key_of(other)) {
                let (pod, key) = (here[0], key_of(here[0]));
                let (live, ready) = counts[&key];
                let (forecast, floor) = forecasts.entry(key).or_insert_with(|| {
                    let pdbs = coverage.pdbs_of(pod);
                    let by_pdb = pdbs.iter().map(|pdb| pdb.desired_healthy as usize);
                    let floor = by_pdb.fold(usize::from(live > 1 && pod.workload().is_some()), usize::max);
                    (before_any_drain(pod, rules, actions, ready), floor.min(ready))
                });
                let left = ready - here.iter().filter(|pod| pod.ready).count();
                forecast.lowest_ready = forecast.lowest_ready.min(match forecast.action {
                    PodAction::StartNewFirst | PodAction::WaitForCompletion => ready,
                    PodAction::Skip => left,
                    PodAction::Auto | PodAction::Evict => left.max(*floor),
                });
                let without_room = homeless.iter().filter(|pod| key_of(pod) == key).count();
                forecast.pods_without_room = forecast.pods_without_room.max(without_room);
            }
        }
        forecasts.into_values().map(|(forecast, _)| forecast).collect()
    }
}

#[cfg(test)]
mod tests {
    use offramp_core::policy::Policy;
    use serde_json::json;

    use super::*;
    use crate::check::fixtures::{node, pdb, pod};

    fn replicas(app: &str, on: &[u64]) -> Vec<Pod> {
        let numbered = |(index, on): (usize, &u64)| Pod {
            name: offramp_core::objects::ObjectName::new("shop", format!("{app}{index}")),
            ..pod(app, *on)
        };
        on.iter().enumerate().map(numbered).collect()
    }

    #[test]
    fn each_workload_dips_as_far_as_its_pdb_its_rule_and_its_last_ready_pod_allow() {
        let spec = json!({"workloads": [{"name": "calm", "selector": {"matchExpressions": [
            {"key": "app", "operator": "In", "values": ["gateway", "legacy"]}]}, "action": "StartNewFirst"}]});
        let rules = Policy::from_spec(&spec).unwrap().rules;
        let apps = [
            ("api", &[1, 1, 1, 2][..]),
            ("gateway", &[1]),
            ("legacy", &[1]),
            ("solo", &[1]),
            ("web", &[1; 5]),
        ];
        let pods: Vec<_> = apps.iter().flat_map(|(app, on)| replicas(app, on)).collect();
        let deployments =
            [Deployment { name: pods[5].deployment().unwrap(), recreate: true, ..Deployment::default() }];
        let elsewhere = Elsewhere { deployments: &deployments, ..Elsewhere::default() };
        let forecasts = elsewhere.forecast(&[(&node(1), rules)], &pods, &[pdb("api", 3, 4, 4)]);
        let dips: Vec<_> =
            forecasts.iter().map(|it| (it.ready, it.lowest_ready, it.rule.is_some())).collect();
        assert_eq!(dips, [(4, 3, false), (1, 1, true), (1, 0, true), (1, 0, false), (5, 1, false)]);
        assert!(forecasts[2].refusal.as_ref().unwrap().contains("Recreate"));
    }

    #[test]
    fn pods_take_the_room_that_is_left_one_after_another() {
        let nodes = [1, 2].map(|number| Node { allocatable: [("cpu".into(), 4_000)].into(), ..node(number) });
        let mut pods = replicas("web", &[1, 1, 1, 2]);
        pods.iter_mut().for_each(|pod| pod.placement.requests = [("cpu".into(), 1_300)].into());
        let elsewhere = Elsewhere { nodes: &nodes, ..Elsewhere::default() };
        assert_eq!(elsewhere.forecast(&[(&nodes[0], Rules::default())], &pods, &[])[0].pods_without_room, 1);
    }
}
