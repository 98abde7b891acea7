use serde::Deserialize;

use super::{
    FAR_FUTURE, Metadata, OwnerReference, Time, Wire, WireCondition, nullable,
    pod_spec::{PodVolume, WirePodSpec},
    read_through, time_of,
};
use crate::{
    kubernetes::{
        ACTION_ANNOTATION, Detached, IGNORE_PDB_ANNOTATION, Owner, Pod, PodBrief, PodPhase,
        pod::{ROLLOUT_HASH_LABEL, do_not_disrupt},
    },
    seconds,
};

/// The annotation that lists the emptyDir volumes whose contents may be lost.
const DISPOSABLE_VOLUMES: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";
const COUNTS_AS_DAEMON_SET_POD: &str = "cluster-autoscaler.kubernetes.io/daemonset-pod";
/// The exit code of a container that got SIGKILL.
const KILLED: i32 = 137;
const DEFAULT_GRACE_SECONDS: i64 = 30;
/// The longest grace period that is read. Kubernetes sets no limit, and a larger number would overflow a date.
const LONGEST_GRACE_SECONDS: i64 = 10 * 365 * 86_400;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WirePodStatus {
    phase: PodPhase,
    reason: Option<String>,
    start_time: Time,
    #[serde(deserialize_with = "nullable")]
    conditions: Vec<WireCondition>,
    #[serde(deserialize_with = "nullable")]
    container_statuses: Vec<ContainerStatus>,
    #[serde(deserialize_with = "nullable")]
    init_container_statuses: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct ContainerStatus {
    state: ContainerState,
    #[serde(deserialize_with = "nullable")]
    last_state: ContainerState,
    restart_count: u32,
}

#[derive(Default, Deserialize)]
struct ContainerState {
    waiting: Option<StateDetail>,
    terminated: Option<StateDetail>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct StateDetail {
    reason: Option<String>,
    finished_at: Time,
    exit_code: i32,
}

read_through!(Wire<WirePodSpec, WirePodStatus> => Pod);

impl Wire<WirePodSpec, WirePodStatus> {
    fn read(self) -> Result<Pod, String> {
        let Self { metadata, spec, status } = self;
        let condition = |kind: &str| status.conditions.iter().find(|condition| condition.kind == kind);
        let containers = || status.init_container_statuses.iter().chain(&status.container_statuses);
        let states = || containers().map(|container| &container.state);
        let ends = || states().filter_map(|state| state.terminated.as_ref());
        // A container that ran out of memory has the same exit code.
        let is_kill =
            |end: &StateDetail| end.exit_code == KILLED && end.reason.as_deref() != Some("OOMKilled");
        let finished = matches!(status.phase, PodPhase::Succeeded | PodPhase::Failed);
        let grace = spec.termination_grace_period_seconds.unwrap_or(DEFAULT_GRACE_SECONDS);
        let claim = |volume: &PodVolume| match (&volume.persistent_volume_claim, volume.ephemeral) {
            (Some(source), _) => Some(source.claim_name.clone()),
            (None, Some(_)) => Some(format!("{}-{}", metadata.name, volume.name)),
            (None, None) => None,
        };
        let is_shut_down = matches!(status.reason.as_deref(), Some("Terminated" | "NodeShutdown"))
            || condition("DisruptionTarget")
                .is_some_and(|it| it.message.as_deref().is_some_and(|why| why.contains("node shutdown")));
        let has_own =
            |(key, ours): &&(&str, &str)| metadata.annotations.get(*key).is_some_and(|value| value != ours);
        let annotation = |key: &str| metadata.annotations.get(key).map_or("", String::as_str);
        let is_disposable = |volume: &PodVolume| {
            annotation("cluster-autoscaler.kubernetes.io/safe-to-evict") == "true"
                || annotation(DISPOSABLE_VOLUMES).split(',').any(|name| name.trim() == volume.name)
        };
        let (do_not_disrupt, protected_until) = do_not_disrupt(&metadata.annotations, status.start_time.0);
        Ok(Pod {
            name: metadata.object_name(),
            node: spec.node_name.clone().filter(|name| !name.is_empty()),
            owner: metadata.owner(),
            owner_api_version: metadata.owner_api_version().to_owned(),
            controller_uid: metadata.controller().map(|it| it.uid.clone()).unwrap_or_default(),
            detached: metadata.detached(),
            runs_to_completion: matches!(spec.restart_policy.as_deref(), Some("Never" | "OnFailure")),
            action: metadata.annotations.get(ACTION_ANNOTATION).cloned(),
            ignores_pdb: annotation(IGNORE_PDB_ANNOTATION).eq_ignore_ascii_case("true"),
            tied_to_node: metadata.is_tied_to_node(),
            phase: status.phase,
            started_at: status.start_time.0,
            ready: condition("Ready").is_some_and(|ready| ready.status == "True"),
            ready_changed_at: condition("Ready").and_then(|ready| ready.last_transition_time.0),
            has_no_probe: !spec.has_readiness_probe(),
            restarts: containers().fold(0, |sum, container| sum.saturating_add(container.restart_count)),
            restarted_at: containers()
                .filter_map(|it| it.last_state.terminated.as_ref()?.finished_at.0)
                .max(),
            waiting_reason: states().find_map(|state| state.waiting.as_ref()?.reason.clone()),
            unschedulable: condition("PodScheduled")
                .filter(|c| c.status == "False" && c.reason.as_deref() == Some("Unschedulable"))
                .map(|c| c.message.clone().unwrap_or_else(|| "no node fits".to_owned())),
            created_at: metadata.creation_timestamp.0.unwrap_or_default(),
            stops_by: metadata.deletion_timestamp.as_deref().map(|text| time_of(text).unwrap_or(FAR_FUTURE)),
            finished_at: ends().filter_map(|end| end.finished_at.0).max().filter(|_| finished),
            was_killed: metadata.deletion_timestamp.is_some() && ends().any(is_kill),
            was_shut_down: finished && is_shut_down,
            grace: seconds(grace.clamp(0, LONGEST_GRACE_SECONDS)),
            priority: spec.priority.unwrap_or(0),
            pre_stop_sleep: spec.pre_stop_sleep(),
            awaits_target_health: spec
                .readiness_gates
                .iter()
                .any(|gate| gate.condition_type.starts_with("target-health.")),
            do_not_disrupt,
            protected_until,
            claims: spec.volumes.iter().filter_map(claim).collect(),
            ephemeral_claims: spec
                .volumes
                .iter()
                .filter(|it| it.ephemeral.is_some())
                .filter_map(claim)
                .collect(),
            has_named_resource_claim: spec.has_named_resource_claim(),
            own_argo_annotations: Detached::ARGO_ANNOTATIONS
                .iter()
                .filter(has_own)
                .map(|(key, _)| (*key).to_owned())
                .collect(),
            local_data: spec
                .volumes
                .iter()
                .any(|volume| volume.is_empty_dir_on_disk() && !is_disposable(volume)),
            host_paths: spec.written_host_paths(),
            placement: spec.placement(&metadata.labels),
            uid: metadata.uid,
            labels: metadata.labels,
            finalizers: metadata.finalizers,
        })
    }
}

impl Metadata {
    fn controller(&self) -> Option<&OwnerReference> {
        self.owner_references.iter().find(|owner| owner.controller == Some(true))
    }

    fn detached(&self) -> Option<Detached> {
        self.annotations.get(Detached::ANNOTATION)?.parse().ok()
    }

    fn owner(&self) -> Option<Owner> {
        if let Some(detached) = self.detached() {
            return Some(Owner { kind: "Deployment".to_owned(), name: detached.deployment });
        }
        let controller = self.controller()?;
        let above = self.above_replica_set("Deployment", Detached::HASH_LABEL);
        let above = above.or_else(|| self.above_replica_set("Rollout", ROLLOUT_HASH_LABEL));
        above.or_else(|| Some(Owner { kind: controller.kind.clone(), name: controller.name.clone() }))
    }

    /// Returns the owner of the pod's ReplicaSet, whose name is that owner's plus the hash in `label`.
    fn above_replica_set(&self, kind: &str, label: &str) -> Option<Owner> {
        let replica_set = self.controller().filter(|it| it.kind == "ReplicaSet")?;
        let name = replica_set.name.strip_suffix(self.labels.get(label)?.as_str())?.strip_suffix('-')?;
        Some(Owner { kind: kind.to_owned(), name: name.to_owned() })
    }

    fn owner_api_version(&self) -> &str {
        match self.above_replica_set("Rollout", ROLLOUT_HASH_LABEL) {
            Some(_) => "argoproj.io/v1alpha1",
            None => self.controller().map_or("apps/v1", |it| &it.api_version),
        }
    }

    fn is_tied_to_node(&self) -> bool {
        self.annotations.contains_key("kubernetes.io/config.mirror")
            || self.annotations.get(COUNTS_AS_DAEMON_SET_POD).is_some_and(|value| value == "true")
    }

    /// Returns the [`PodBrief`] of the unfinished pod on `node` that this metadata describes.
    pub fn pod_brief(mut self, node: String) -> PodBrief {
        let owner = self.owner();
        // Metadata has no start time. A retirement looks at the whole pod before it drains.
        let (do_not_disrupt, protected_until) = do_not_disrupt(&self.annotations, self.creation_timestamp.0);
        PodBrief {
            name: self.object_name(),
            node,
            belongs_to_node: self.is_tied_to_node() || owner.as_ref().is_some_and(Owner::is_per_node),
            do_not_disrupt,
            protected_until,
            owner,
            action: self.annotations.remove(ACTION_ANNOTATION),
            created_at: self.creation_timestamp.0.unwrap_or_default(),
            labels: self.labels,
        }
    }
}
