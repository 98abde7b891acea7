//! What a voluntary drain would do to each workload, when the nodes go one at a time.

use std::collections::{BTreeMap, HashSet};

use offramp_core::{
    drain::{Pace, Verdict},
    kubernetes::{
        ACTION_ANNOTATION, Node, ObjectName, Owner, Pdb, Pod, PodIndex,
        room::{self, Room},
    },
    policy::{PodAction, Rules},
};
use serde::Serialize;

use super::{
    coverage::Coverage,
    verdicts::{Elsewhere, Verdicts, key_of},
};

#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadForecast {
    pub namespace: String,
    pub workload: Owner,
    /// The rule in the policy that selects its pods.
    pub rule: Option<String>,
    /// The action that is asked for, after any refusal.
    pub action: PodAction,
    pub order: Option<i32>,
    /// How a drain moves its pods: the name of the engine's verdict.
    pub verdict: &'static str,
    /// For `Paced` without a PDB: how many may be down at once.
    pub max_down: Option<u32>,
    /// Why no successor starts first, or why a pod would not be run again.
    pub why: Option<&'static str>,
    pub ready: usize,
    /// The fewest pods that would be Ready at any moment.
    pub lowest_ready: usize,
    /// The most pods of one node that would fit on no other. They need the replacement.
    pub pods_without_room: usize,
    /// Why the action is not the one that was asked for.
    pub refusal: Option<String>,
    /// For `NotRunAgain`: whether the pod runs to completion.
    #[serde(skip)]
    pub can_finish: bool,
    /// What the deadline changes. Set only in a replay of a hook or an interruption.
    #[serde(skip)]
    pub under_deadline: Option<UnderDeadline>,
}

/// How a deadline changes a workload's drain.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct UnderDeadline {
    /// The machine goes before any of its pods is told to stop.
    pub is_undrained: bool,
    /// Fewer pods stay Ready than the verdict allows.
    pub is_rushed: bool,
    /// The number of pods whose successors start first.
    pub overlapped: usize,
    /// The number of pods that are deleted despite their PDB.
    pub deleted: usize,
    /// The number of pods that are lost with the machine.
    pub lost: usize,
}

pub(super) struct DrainForecast<'a> {
    pub workloads: Vec<WorkloadForecast>,
    /// The pods that have room neither on another node nor on a replacement.
    pub stranded: HashSet<&'a ObjectName>,
}

fn before_any_drain(pod: &Pod, rules: &Rules, verdict: Verdict, ready: usize) -> WorkloadForecast {
    let (treatment, (namespace, kind, name)) = (rules.treatment(pod), key_of(pod));
    let can_finish = matches!(verdict, Verdict::NotRunAgain { can_finish: true, .. });
    let (verdict, max_down, why) = match verdict {
        Verdict::Skip => ("Skip", None, None),
        Verdict::Evict => ("Evict", None, None),
        Verdict::WaitForCompletion => ("WaitForCompletion", None, None),
        Verdict::NotRunAgain { why, .. } => ("NotRunAgain", None, Some(why)),
        Verdict::StartNewFirst => ("StartNewFirst", None, None),
        Verdict::Paced { pace: Pace::Pdb, stops_first } => ("Paced", None, stops_first),
        Verdict::Paced { pace: Pace::AtMost(down), stops_first } => ("Paced", Some(down), stops_first),
    };
    let misspelt =
        pod.action.as_ref().filter(|text| treatment.rule.is_none() && PodAction::named(text).is_none());
    let refusal = match (misspelt, why) {
        (Some(text), _) => Some(format!(
            "{ACTION_ANNOTATION} is {text:?}, and must be Auto, Evict, WaitForCompletion, Skip or StartNewFirst"
        )),
        (_, Some(why)) if treatment.action == PodAction::StartNewFirst => {
            Some(format!("StartNewFirst is refused: {why}"))
        }
        _ => None,
    };
    WorkloadForecast {
        namespace: namespace.to_owned(),
        workload: Owner { kind: kind.to_owned(), name: name.to_owned() },
        rule: treatment.rule.map(str::to_owned),
        action: if refusal.is_some() { PodAction::Auto } else { treatment.action },
        order: treatment.order,
        verdict,
        max_down,
        why,
        ready,
        lowest_ready: ready,
        pods_without_room: 0,
        refusal,
        can_finish,
        under_deadline: None,
    }
}

impl Elsewhere<'_> {
    /// Forecasts each workload's drain. `pods` are those on the nodes, and all others of their namespaces.
    pub fn forecast(&self, nodes: &[(&Node, Rules)], pods: &[Pod], pdbs: &[Pdb]) -> Vec<WorkloadForecast> {
        let index = PodIndex::of(pods);
        let coverage = Coverage::of(pods, &index, pdbs);
        self.forecast_with(nodes, pods, &index, &Verdicts::of(pods, self, &coverage)).workloads
    }

    pub(super) fn forecast_with<'a>(
        &self,
        nodes: &[(&Node, Rules)],
        pods: &'a [Pod],
        index: &PodIndex<'_>,
        verdicts: &Verdicts<'a>,
    ) -> DrainForecast<'a> {
        let pods_on = room::live_pods_by_node(pods);
        let room = Room::of(self.nodes, &pods_on, self.volumes);
        let (mut forecasts, mut stranded) = (BTreeMap::new(), HashSet::new());
        for (node, rules) in nodes {
            let mut leaving = pods_on.get(node.name.as_str()).cloned().unwrap_or_default();
            leaving.retain(|pod| pod.must_leave());
            leaving.sort_by_key(|pod| key_of(pod));
            let mut moving = leaving.clone();
            moving.retain(|pod| room::needs_room(pod) && rules.treatment(pod).action != PodAction::Skip);
            let without_room =
                room.as_ref().map(|room| room.without_room(node, &moving, index)).unwrap_or_default();
            let pinned = room::unhelped_by_a_replacement(node, &moving);
            let has_no_place = |pod: &&Pod| {
                without_room.iter().any(|it| it.name == pod.name) || room::selects_only(pod, node, self.nodes)
            };
            stranded.extend(pinned.into_iter().filter(has_no_place).map(|pod| &pod.name));
            for here in leaving.chunk_by(|one, other| key_of(one) == key_of(other)) {
                let (pod, key) = (here[0], key_of(here[0]));
                let (verdict, ready) = (verdicts.on(pod, rules), verdicts.ready(pod));
                let forecast =
                    forecasts.entry(key).or_insert_with(|| before_any_drain(pod, rules, verdict, ready));
                let left = ready - here.iter().filter(|pod| pod.ready).count();
                forecast.lowest_ready = forecast.lowest_ready.min(match verdict {
                    Verdict::Skip | Verdict::Evict => left,
                    Verdict::Paced { pace, .. } => left.max(verdicts.floor(pod, pace)),
                    _ => ready,
                });
                let without_room = without_room.iter().filter(|pod| key_of(pod) == key).count();
                forecast.pods_without_room = forecast.pods_without_room.max(without_room);
            }
        }
        DrainForecast { workloads: forecasts.into_values().collect(), stranded }
    }
}
