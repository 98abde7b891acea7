//! Gathers what the engine's verdict on each pod depends on.

use std::{
    borrow::Cow,
    collections::{BTreeSet, HashMap},
};

use offramp_core::{
    drain::{Pace, PodFacts, Verdict, replicas::Replicas},
    kubernetes::{Node, ObjectName, OwnerSpec, Pod, UpdateStrategy, Volume},
    policy::Rules,
    record::blocker::{Blocker, Reason},
    text::some_of,
};

use super::coverage::Coverage;
use crate::input::owners::{KnownOwner, Owners};

/// A Job's `backoffLimit`, unless it sets one.
const USUAL_RETRIES: u32 = 6;

/// What is known of the rest of the cluster. Each part may be empty.
#[derive(Default, Clone, Copy)]
pub struct Elsewhere<'a> {
    pub nodes: &'a [Node],
    pub owners: Option<&'a Owners>,
    pub volumes: &'a [Volume],
}

/// A workload's namespace, kind and name.
pub type Key<'a> = (&'a str, &'a str, &'a str);

pub fn key_of(pod: &Pod) -> Key<'_> {
    let (kind, name) = pod.owner.as_ref().map_or(("Pod", &pod.name.name), |it| (&it.kind, &it.name));
    (&pod.name.namespace, kind, name)
}

/// The pods of one owner that are neither finished nor stopping.
#[derive(Default)]
struct Siblings<'a> {
    owner: Option<&'a KnownOwner>,
    live: Vec<&'a Pod>,
    ready: usize,
    /// How many of the pods their controller counts, which leaves out detached ones.
    attached: u32,
    /// What keeps one of them from being Ready.
    failure: Option<String>,
}

pub struct Verdicts<'a> {
    siblings: HashMap<Key<'a>, Siblings<'a>>,
    /// The number of live pods, by Job and node.
    job_pods: HashMap<(Key<'a>, Option<&'a str>), u32>,
    /// The volumes, by claim.
    volumes: HashMap<&'a ObjectName, &'a Volume>,
    coverage: &'a Coverage<'a>,
    none_may_overlap: bool,
}

impl<'a> Verdicts<'a> {
    pub fn of(pods: &'a [Pod], elsewhere: &Elsewhere<'a>, coverage: &'a Coverage<'a>) -> Self {
        let (mut siblings, mut job_pods) = (HashMap::<_, Siblings>::new(), HashMap::new());
        for pod in pods {
            let its = siblings.entry(key_of(pod)).or_default();
            if !pod.is_finished() && !pod.is_terminating() {
                its.live.push(pod);
                its.attached += u32::from(pod.detached.is_none());
                its.ready += usize::from(pod.ready);
                if pod.is_of_job() {
                    *job_pods.entry((key_of(pod), pod.node.as_deref())).or_default() += 1;
                }
            }
        }
        for its in siblings.values_mut().filter(|its| its.ready < its.live.len()) {
            let workload = its.live.first().and_then(|pod| pod.workload());
            its.failure = workload.and_then(|it| Replicas::of(&it, its.live.iter().copied()).failure());
        }
        for ((name, kind), owner) in elsewhere.owners.iter().flat_map(|owners| &owners.known) {
            siblings.entry((&name.namespace, kind, &name.name)).and_modify(|its| its.owner = Some(owner));
        }
        Self {
            siblings,
            job_pods,
            volumes: elsewhere.volumes.iter().map(|it| (&it.claim, it)).collect(),
            coverage,
            none_may_overlap: elsewhere.owners.is_some_and(|it| it.none_may_overlap),
        }
    }

    fn siblings(&self, pod: &'a Pod) -> &Siblings<'a> {
        &self.siblings[&key_of(pod)]
    }

    pub fn owner(&self, pod: &'a Pod) -> Option<&'a KnownOwner> {
        self.siblings(pod).owner
    }

    /// Whether the owner's template binds each new pod to the node that this pod is on.
    pub fn names_its_node(&self, pod: &'a Pod) -> bool {
        self.owner(pod).is_some_and(|owner| owner.node_name.is_some() && owner.node_name == pod.node)
    }

    pub fn ready(&self, pod: &'a Pod) -> usize {
        self.siblings(pod).ready
    }

    pub fn size(&self, pod: &'a Pod) -> u32 {
        let its = self.siblings(pod);
        its.owner.and_then(|owner| owner.spec.replicas).unwrap_or(its.attached)
    }

    pub fn on(&self, pod: &'a Pod, rules: &Rules) -> Verdict {
        let (replicas, pdbs) = (self.size(pod), self.coverage.pdbs_of(pod));
        let usual = || OwnerSpec {
            replicas: Some(replicas),
            strategy: (key_of(pod).1 == "Deployment").then(UpdateStrategy::default),
            spare_retries: USUAL_RETRIES,
            ..OwnerSpec::default()
        };
        let volumes = pod.lasting_claims().filter_map(|claim| self.volumes.get(&claim).copied().cloned());
        let facts = PodFacts {
            pod,
            action: rules.treatment(pod).action,
            owner: &self.owner(pod).map_or_else(|| Cow::Owned(usual()), |owner| Cow::Borrowed(&owner.spec)),
            replicas,
            on_node: self.job_pods.get(&(key_of(pod), pod.node.as_deref())).copied().unwrap_or(1),
            pdb: pdbs.first(),
            volumes: &Vec::from_iter(volumes),
            overlap_has_failed: self.none_may_overlap,
        };
        facts.verdict()
    }

    /// Returns how many of the workload's pods a drain at this pace keeps serving.
    pub fn floor(&self, pod: &'a Pod, pace: Pace) -> usize {
        let by_pace = match pace {
            Pace::Pdb => self.coverage.pdbs_of(pod).iter().map(|pdb| pdb.desired_healthy).max().unwrap_or(0),
            Pace::AtMost(down) => self.size(pod).saturating_sub(down),
        };
        by_pace.max(u32::from(self.size(pod) > 1)) as usize
    }

    /// Returns a blocker if the workload cannot spare this pod until a failing one recovers, and no successor can start
    /// beside it.
    pub fn cannot_be_spared(&self, pod: &'a Pod, verdict: Verdict) -> Option<Blocker> {
        let Verdict::Paced { pace, stops_first: Some(_) } = verdict else { return None };
        let why = self
            .siblings(pod)
            .failure
            .as_ref()
            .filter(|_| pod.is_up() && self.ready(pod) <= self.floor(pod, pace))?;
        Some(Blocker::on(pod, Reason::LastReadyPod).about(why))
    }

    /// Returns a sentence on which of these pods' owners were not read, and what is assumed of them.
    pub fn assumptions(&self, pods: impl Iterator<Item = &'a Pod>) -> Option<String> {
        let unread: BTreeSet<_> =
            pods.filter(|pod| pod.must_leave() && self.owner(pod).is_none()).map(key_of).collect();
        assumed(unread)
    }
}

/// Returns a sentence on the defaults assumed for unread Deployments and Jobs. Other owners need only a size.
pub fn assumed<'a>(unread: impl IntoIterator<Item = Key<'a>>) -> Option<String> {
    let unread = unread.into_iter().filter(|(_, kind, _)| matches!(*kind, "Deployment" | "Job"));
    let names = some_of(unread.map(|(namespace, kind, name)| format!("{kind} {namespace}/{name}")));
    (!names.is_empty())
        .then(|| format!("Kubernetes's default update strategy and backoffLimit are assumed for {names}"))
}
