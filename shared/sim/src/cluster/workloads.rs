//! The controllers that replace pods.

use offramp_core::{
    SignedDuration,
    kubernetes::{
        Deployment, Detached, Node, ObjectName, Owner, OwnerSpec, Pdb, Pod, PodPhase, Toleration,
        UpdateStrategy, Volume, WorkloadRef,
    },
    seconds,
};

use super::{Behaviour, KubeState, Resident, Way};
use crate::{Actor, Effect, labels};

/// A Deployment, StatefulSet, DaemonSet or Job. Any other kind of owner acts as a Deployment does.
#[derive(Debug, Clone)]
pub struct Workload {
    pub owner: Owner,
    /// Its pods are copies of this one.
    pub template: Pod,
    pub behaviour: Behaviour,
    /// Its name and replicas, whatever its kind.
    pub scale: Deployment,
    /// Each pod of a StatefulSet gets a volume in the zone where it first runs.
    pub volumes: bool,
    /// Those volumes are local: each is on the node where its pod first runs.
    pub local_volumes: bool,
    /// Its kind has a scale subresource, and the role may read it.
    pub has_scale: bool,
    /// A HorizontalPodAutoscaler targets it.
    pub autoscaled: bool,
    /// Its `minReadySeconds`.
    pub min_ready: SignedDuration,
    /// A Deployment's update strategy, unless `scale` says `Recreate`.
    pub strategy: UpdateStrategy,
    /// A ResourceQuota allows it only this many pods, detached ones included.
    pub quota: Option<usize>,
    /// How many of a Job's pods have run to their end. The Job remembers that after they are gone.
    pub succeeded: usize,
    /// A Job's `backoffLimit`, less the pods that have been taken from it. Below zero it has failed.
    pub retries: i64,
    /// The `nodeName` of its template. No scheduler sees its pods, so no cordon stops them.
    node_name: Option<String>,
    /// Pods of an earlier revision are being replaced, one at a time and the new one first.
    rolling_out: bool,
}

impl Workload {
    /// Returns a workload whose pods have the label `app=NAME`.
    pub fn new(kind: &str, namespace: &str, name: &str, replicas: u32) -> Self {
        let owner = Owner { kind: kind.into(), name: name.into() };
        let name = ObjectName::new(namespace, name);
        let hash = (kind == "Deployment").then_some((Detached::HASH_LABEL, "first"));
        let template = Pod {
            name: name.clone(),
            labels: labels(&[("app", name.name.as_str())].into_iter().chain(hash).collect::<Vec<_>>()),
            owner: Some(owner.clone()),
            owner_api_version: if kind == "Job" { "batch/v1" } else { "apps/v1" }.into(),
            runs_to_completion: kind == "Job",
            grace: seconds(30),
            ..Pod::default()
        };
        let scale = Deployment { name, replicas, ..Deployment::default() };
        Self {
            owner,
            template,
            behaviour: Behaviour::default(),
            scale,
            volumes: false,
            local_volumes: false,
            has_scale: true,
            autoscaled: false,
            min_ready: SignedDuration::ZERO,
            strategy: UpdateStrategy::default(),
            quota: None,
            succeeded: 0,
            retries: 6,
            node_name: None,
            rolling_out: false,
        }
    }

    pub fn deployment(namespace: &str, name: &str, replicas: u32) -> Self {
        Self::new("Deployment", namespace, name, replicas)
    }

    pub fn stateful_set(namespace: &str, name: &str, replicas: u32) -> Self {
        Self { volumes: true, ..Self::new("StatefulSet", namespace, name, replicas) }
    }

    /// Returns a StatefulSet with local volumes. Its pod `NAME-0` has the claim `data-NAME-0`, and so on.
    pub fn local_stateful_set(namespace: &str, name: &str, replicas: u32) -> Self {
        Self { local_volumes: true, ..Self::stateful_set(namespace, name, replicas) }
    }

    /// Returns a DaemonSet whose pods have only the tolerations that Kubernetes adds.
    pub fn daemon_set(namespace: &str, name: &str) -> Self {
        let tolerated =
            ["not-ready", "unreachable", "disk-pressure", "memory-pressure", "pid-pressure", "unschedulable"];
        let toleration =
            |name| Toleration { key: Some(format!("node.kubernetes.io/{name}")), ..Toleration::default() };
        Self::new("DaemonSet", namespace, name, 0)
            .with(|set| set.template.placement.tolerations = tolerated.map(toleration).into())
    }

    /// Returns a Job of one pod, which succeeds this long after it was bound.
    pub fn job(namespace: &str, name: &str, runs_for: SignedDuration) -> Self {
        Self::new("Job", namespace, name, 1).with(|job| job.behaviour.runs_for = Some(runs_for))
    }

    /// Makes its pods tolerate every taint, and so a cordon.
    #[must_use]
    pub fn tolerating_all(self) -> Self {
        self.with(|it| it.template.placement.tolerations.push(Toleration::default()))
    }

    #[must_use]
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn key(&self) -> (String, Owner) {
        (self.scale.name.namespace.clone(), self.owner.clone())
    }

    fn is(&self, kind: &str) -> bool {
        self.owner.kind == kind
    }

    fn wants(&self, node: &Node) -> bool {
        let placement = &self.template.placement;
        placement.selects(node) && node.hard_taints().all(|taint| placement.tolerates(taint))
    }

    fn ordinal_name(&self, ordinal: u32) -> ObjectName {
        ObjectName::new(&self.scale.name.namespace, format!("{}-{ordinal}", self.owner.name))
    }
}

enum Want {
    Named(ObjectName),
    Any { node: Option<String> },
    Fewer(ObjectName),
}

/// Returns five characters that look like the ones Kubernetes picks.
fn suffix(serial: u64) -> String {
    const LETTERS: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
    let spread = serial.wrapping_mul(2_654_435_761);
    (0..5).map(|place| char::from(LETTERS[(spread / 27_u64.pow(place) % 27) as usize])).collect()
}

impl KubeState {
    pub fn workloads(&self) -> impl Iterator<Item = &Workload> {
        self.workloads.values()
    }

    /// Queues a workload for the controllers to look at again.
    pub(super) fn queue_workload(&mut self, key: (String, Owner)) {
        self.residents.changed_owners.insert(key);
        self.has_new_specs = true;
    }

    pub(super) fn workload_of(&self, pod: &Pod) -> Option<&Workload> {
        self.workloads.get(&(pod.name.namespace.clone(), pod.owner.clone()?))
    }

    pub fn workload(&self, of: &WorkloadRef) -> Option<&Workload> {
        self.workloads.get(&(of.namespace.clone(), Owner { kind: of.kind.clone(), name: of.name.clone() }))
    }

    /// Returns what Offramp's role can read of the workload.
    pub fn spec_of(&self, workload: &Workload) -> OwnerSpec {
        let (scale, is_deployment) = (&workload.scale, workload.is("Deployment"));
        if workload.is("Job") {
            return OwnerSpec {
                spare_retries: workload.retries.clamp(0, u32::MAX.into()) as u32,
                ..OwnerSpec::default()
            };
        }
        if !workload.has_scale || !(is_deployment || workload.is("StatefulSet")) {
            return OwnerSpec {
                replicas: workload.has_scale.then_some(scale.replicas),
                ..OwnerSpec::default()
            };
        }
        let counted = self.pods_of(workload).filter(|pod| pod.detached.is_none() && !pod.is_terminating());
        let is_refused = self.is_at_quota(workload) && counted.count() < scale.replicas as usize;
        OwnerSpec {
            replicas: Some(scale.replicas),
            min_ready: workload.min_ready,
            strategy: is_deployment.then_some(if scale.recreate {
                UpdateStrategy::Recreate
            } else {
                workload.strategy
            }),
            creation_failure: is_refused.then(|| "exceeded quota: pods".into()),
            ..OwnerSpec::default()
        }
    }

    fn is_at_quota(&self, workload: &Workload) -> bool {
        workload
            .quota
            .is_some_and(|most| self.pods_of(workload).filter(|pod| !pod.is_finished()).count() >= most)
    }

    /// Counts a removed pod as a failure of its Job, if it has one.
    pub(super) fn count_failure(&mut self, pod: &Pod) {
        let key =
            pod.owner.clone().filter(|_| pod.is_of_job() && !pod.is_finished() && !pod.is_terminating());
        if let Some(job) = key.and_then(|owner| self.workloads.get_mut(&(pod.name.namespace.clone(), owner)))
        {
            job.retries -= 1;
        }
    }

    /// Counts a pod that has run to its end as a success of its Job, if it has one.
    pub(super) fn count_success(&mut self, name: &ObjectName) {
        let pod = self.pod(name).filter(|pod| pod.is_of_job() && !pod.is_terminating());
        let key = pod.and_then(|pod| Some((name.namespace.clone(), pod.owner.clone()?)));
        if let Some(job) = key.and_then(|key| self.workloads.get_mut(&key)) {
            job.succeeded += 1;
        }
    }

    /// Adds what a dump says of a pod's owner.
    pub fn import_owner(&mut self, of: &WorkloadRef, dumped: &OwnerSpec, node_name: Option<String>) {
        let key = (of.namespace.clone(), Owner { kind: of.kind.clone(), name: of.name.clone() });
        if let Some(workload) = self.workloads.get_mut(&key) {
            (workload.min_ready, workload.retries) = (dumped.min_ready, dumped.spare_retries.into());
            (workload.strategy, workload.node_name) = (dumped.strategy.unwrap_or_default(), node_name);
        }
    }

    /// Gives a Deployment a new revision, whose pods behave in this way.
    pub fn roll_out(&mut self, name: &ObjectName, behaviour: Behaviour) {
        let hash = format!("revision{}", self.next_version());
        for workload in self.workloads.values_mut().filter(|it| it.scale.name == *name && it.is("Deployment"))
        {
            workload.template.labels.insert(Detached::HASH_LABEL.into(), hash.clone());
            (workload.behaviour, workload.rolling_out) = (behaviour.clone(), true);
            self.residents.changed_owners.insert(workload.key());
        }
    }

    pub(super) fn set_detached(&mut self, pod: &Pod, detached: Option<&Detached>) {
        if self.pod(&pod.name).is_none_or(|current| current.uid != pod.uid) {
            return;
        }
        self.edit_pod(&pod.name, |Resident { pod: current, .. }| {
            current.labels.remove(Detached::HASH_LABEL);
            let hash = pod.detached.as_ref().filter(|_| detached.is_none()).map(|was| was.hash.clone());
            current.labels.extend(hash.map(|hash| (Detached::HASH_LABEL.to_owned(), hash)));
            current.detached = detached.cloned();
        });
        let how = if detached.is_some() { "released" } else { "adopted" };
        self.note(
            Actor::Kubernetes,
            pod.node.as_deref(),
            format_args!("pod {} is {how} by its ReplicaSet", pod.name),
        );
        if detached.is_none() {
            self.journal.tag(|| Effect::PodAdopted);
        }
    }

    pub fn deployment(&self, name: &ObjectName) -> Option<&Deployment> {
        let found =
            self.workloads().find(|workload| workload.is("Deployment") && workload.scale.name == *name);
        found.map(|workload| &workload.scale)
    }

    /// Changes a workload. A changed behaviour also applies to its existing pods.
    pub fn edit_workload(&mut self, name: &ObjectName, change: impl FnOnce(&mut Workload)) {
        let version = self.next_version();
        let Some(workload) = self.workloads.values_mut().find(|workload| workload.scale.name == *name) else {
            return;
        };
        change(workload);
        workload.scale.version = version.to_string();
        let workload = workload.clone();
        for name in self.pods_of(&workload).map(|pod| pod.name.clone()).collect::<Vec<_>>() {
            self.residents.edit(&name, |resident| resident.behaviour = workload.behaviour.clone());
        }
        self.queue_workload(workload.key());
    }

    fn pods_of<'a>(&'a self, workload: &'a Workload) -> impl Iterator<Item = &'a Pod> {
        let pods =
            self.residents.of_owner(&ObjectName::new(&workload.scale.name.namespace, &workload.owner.name));
        pods.map(|resident| &resident.pod).filter(|pod| pod.owner.as_ref() == Some(&workload.owner))
    }

    /// Adds a workload whose pods have run for an hour: the first ones on the nodes named, the others wherever
    /// the scheduler puts them.
    pub fn add_workload(&mut self, mut workload: Workload, nodes: &[&str]) {
        workload.scale.version = self.next_version().to_string();
        self.workloads.insert(workload.key(), workload.clone());
        self.queue_workload(workload.key());
        let mut named = nodes.iter().map(|node| (*node).to_owned());
        let since = self.stamp() - seconds(3_600);
        for want in self.wants_of(&workload, &[]) {
            let Some(mut pod) = self.pod_for(&workload, want) else { continue };
            pod.node = pod.node.take().or_else(|| named.next()).or_else(|| self.best_node(&pod));
            pod.created_at = since;
            if let Some(node) = pod.node.as_ref().and_then(|node| self.hosts.get(node)) {
                for claim in pod.claim_names().filter(|_| !workload.local_volumes) {
                    let zones = node.node.zone().map(Into::into).into_iter().collect();
                    let name = format!("pv-{}-{}", claim.namespace, claim.name);
                    self.volumes.entry(claim.clone()).or_insert(Volume {
                        claim,
                        name,
                        zones,
                        single_writer: true,
                        ..Volume::default()
                    });
                }
                let crashing = workload.behaviour.crashing;
                (pod.phase, pod.ready, pod.ready_changed_at) = (PodPhase::Running, !crashing, Some(since));
                pod.waiting_reason = crashing.then(|| "CrashLoopBackOff".into());
            }
            self.add_pod(pod, workload.behaviour.clone());
        }
    }

    /// Imports a dump of a real cluster. Each owner becomes a workload that keeps as many pods as it has in the dump,
    /// and pods that are not Ready stay so.
    pub fn import(&mut self, nodes: Vec<Node>, pods: Vec<Pod>, pdbs: Vec<Pdb>) {
        self.is_imported = true;
        nodes.into_iter().for_each(|node| self.add_node(node));
        for pod in pods {
            let running_unready = pod.phase == PodPhase::Running && !pod.ready;
            let crashing = !pod.is_terminating() && (running_unready || pod.waiting_reason.is_some());
            let usual = Behaviour::default();
            let stops_in = usual.stops_in + pod.pre_stop_sleep.unwrap_or_default();
            let behaviour = Behaviour { crashing, stops_in, ..usual };
            if let Some(owner) = pod.owner.as_ref().filter(|_| pod.must_leave() && !pod.is_terminating()) {
                let fresh = Workload::new(&owner.kind, &pod.name.namespace, &owner.name, 0);
                let workload = self.workloads.entry(fresh.key()).or_insert_with(|| Workload {
                    // A successor gets ephemeral volumes of its own, wherever it lands.
                    template: Pod {
                        claims: pod.lasting_claims().map(|claim| claim.name).collect(),
                        ephemeral_claims: Vec::new(),
                        ..pod.clone()
                    },
                    behaviour: behaviour.clone(),
                    ..fresh
                });
                workload.scale.replicas += 1;
                workload.behaviour.crashing &= crashing;
            }
            self.add_pod(pod, behaviour);
        }
        self.add_pdbs(pdbs);
    }

    /// Adds what a dump says of a Deployment itself.
    pub fn import_deployment(&mut self, dumped: &Deployment, autoscaled: bool) {
        let version = self.next_version().to_string();
        let owner = Owner { kind: "Deployment".into(), name: dumped.name.name.clone() };
        if let Some(workload) = self.workloads.get_mut(&(dumped.name.namespace.clone(), owner)) {
            workload.scale = Deployment {
                replicas: workload.scale.replicas,
                version,
                extra_replica_note: None,
                ..dumped.clone()
            };
            workload.autoscaled = autoscaled;
        }
    }

    fn wants_of(&self, workload: &Workload, pods: &[&Pod]) -> Vec<Want> {
        let replicas = workload.scale.replicas as usize;
        if workload.is("DaemonSet") {
            let bare = |node: &&Node| {
                workload.wants(node) && !pods.iter().any(|pod| pod.node.as_ref() == Some(&node.name))
            };
            return self
                .nodes()
                .filter(bare)
                .map(|node| Want::Any { node: Some(node.name.clone()) })
                .collect();
        }
        if workload.is("StatefulSet") {
            let missing =
                (0..).map(|ordinal| workload.ordinal_name(ordinal)).filter(|name| self.pod(name).is_none());
            return missing.take(replicas.saturating_sub(pods.len())).map(Want::Named).collect();
        }
        let counts = |pod: &&&Pod| !pod.is_terminating() && (!pod.is_finished() || workload.is("Job"));
        let count = pods.iter().filter(counts).count();
        let is_old = |pod: &Pod| workload.rolling_out && pod.revision() != workload.template.revision();
        let surges = pods.iter().filter(counts).any(|pod| is_old(pod));
        let may_step = surges && pods.iter().filter(counts).all(|pod| pod.ready || is_old(pod));
        let replicas = replicas + usize::from(surges && replicas > 0 && !(may_step && count > replicas));
        let surplus = pods.iter().filter(counts).filter(|_| count > replicas);
        let rank = |pod: &&&Pod| (may_step && is_old(pod), pod.node.is_none(), !pod.ready, pod.created_at);
        match surplus.max_by_key(rank) {
            Some(pod) => vec![Want::Fewer(pod.name.clone())],
            None if workload.retries < 0 || workload.succeeded >= replicas || self.is_at_quota(workload) => {
                Vec::new()
            }
            None => (count..replicas).map(|_| Want::Any { node: None }).collect(),
        }
    }

    fn pod_for(&mut self, workload: &Workload, want: Want) -> Option<Pod> {
        let template = &workload.template;
        let (name, node) = match want {
            Want::Fewer(name) => {
                self.remove_pod(&name, template.grace, Way::ByAnother);
                return None;
            }
            Want::Named(name) => (name, None),
            Want::Any { node } => {
                self.pods_named += 1;
                let name = format!("{}-{}", workload.owner.name, suffix(self.pods_named));
                (ObjectName::new(&template.name.namespace, name), node)
            }
        };
        // A StatefulSet's claims end in the name of their pod.
        let own_claim = |claim: &String| {
            claim.strip_suffix(&template.name.name).map(|start| format!("{start}{}", name.name))
        };
        let claims = match (workload.volumes, workload.is("StatefulSet")) {
            (true, _) => vec![format!("data-{}", name.name)],
            (false, true) => template
                .claims
                .iter()
                .map(|claim| own_claim(claim).unwrap_or_else(|| claim.clone()))
                .collect(),
            (false, false) => template.claims.clone(),
        };
        Some(Pod {
            name,
            node: node.or_else(|| workload.node_name.clone()),
            claims,
            uid: String::new(),
            phase: PodPhase::Pending,
            ready: false,
            ready_changed_at: None,
            restarts: 0,
            restarted_at: None,
            waiting_reason: None,
            unschedulable: None,
            detached: None,
            protected_until: template
                .protected_until
                .map(|until| self.stamp() + until.duration_since(template.created_at)),
            created_at: self.stamp(),
            ..template.clone()
        })
    }

    pub(super) fn step_workloads(&mut self) -> bool {
        let mut due = std::mem::take(&mut self.residents.changed_owners);
        let wanting = |key| {
            let workload = self.workloads.get(key)?;
            let pods: Vec<_> = self.pods_of(workload).filter(|pod| pod.detached.is_none()).collect();
            // With no scheduler in between, an eviction and its successor could chase each other in no time at all.
            let is_new = |pod: &&Pod| !self.timer.reached(pod.created_at + seconds(1));
            if workload.node_name.is_some() && pods.iter().any(is_new) {
                return None;
            }
            let wants = self.wants_of(workload, &pods);
            (!wants.is_empty()).then(|| (workload.clone(), wants))
        };
        let wanted: Vec<_> = due.iter().filter_map(wanting).collect();
        // A DaemonSet follows the nodes too, and a workload that names its node the clock.
        let names_node =
            |key: &(String, Owner)| self.workloads.get(key).is_some_and(|it| it.node_name.is_some());
        due.retain(|key| key.1.kind == "DaemonSet" || names_node(key));
        self.residents.changed_owners = due;
        let moved = !wanted.is_empty();
        for (workload, wants) in wanted {
            for want in wants {
                if let Some(pod) = self.pod_for(&workload, want) {
                    self.add_pod(pod, workload.behaviour.clone());
                }
            }
        }
        moved
    }
}
