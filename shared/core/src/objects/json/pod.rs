use serde::{Deserialize, de::IgnoredAny};

use super::{
    Condition, FAR_FUTURE, Metadata, NodeSelector, OwnerReference, Time, WireSelector, nullable,
    quantity::{Quantities, resources},
    read_through, time_of,
};
use crate::{
    Labels,
    objects::{
        ACTION_ANNOTATION, Detached, Owner, Placement, Pod, PodBrief, PodPhase, Resources, Toleration,
        marked_do_not_disrupt,
    },
    seconds,
};

const DEFAULT_GRACE_SECONDS: i64 = 30;
/// Kubernetes sets no limit, and a larger number would overflow a date.
const LONGEST_GRACE_SECONDS: i64 = 10 * 365 * 86_400;

#[derive(Deserialize)]
struct WirePod {
    metadata: Metadata,
    #[serde(default, deserialize_with = "nullable")]
    spec: Spec,
    #[serde(default, deserialize_with = "nullable")]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Spec {
    node_name: Option<String>,
    termination_grace_period_seconds: Option<i64>,
    priority: Option<i32>,
    restart_policy: Option<String>,
    #[serde(deserialize_with = "nullable")]
    volumes: Vec<PodVolume>,
    #[serde(deserialize_with = "nullable")]
    node_selector: Labels,
    #[serde(deserialize_with = "nullable")]
    affinity: Affinity,
    #[serde(deserialize_with = "nullable")]
    tolerations: Vec<WireToleration>,
    #[serde(deserialize_with = "nullable")]
    containers: Vec<Container>,
    #[serde(deserialize_with = "nullable")]
    init_containers: Vec<Container>,
    #[serde(deserialize_with = "nullable")]
    overhead: Quantities,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct PodVolume {
    name: String,
    persistent_volume_claim: Option<ClaimSource>,
    ephemeral: Option<IgnoredAny>,
    empty_dir: Option<EmptyDir>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct ClaimSource {
    claim_name: String,
}

#[derive(Deserialize)]
struct EmptyDir {
    medium: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Affinity {
    node_affinity: NodeAffinity,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution", deserialize_with = "nullable")]
    required: NodeSelector,
}

#[derive(Deserialize)]
struct WireToleration {
    key: Option<String>,
    operator: Option<String>,
    value: Option<String>,
    effect: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Container {
    #[serde(deserialize_with = "nullable")]
    resources: Requirements,
    restart_policy: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Requirements {
    #[serde(deserialize_with = "nullable")]
    requests: Quantities,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Status {
    phase: PodPhase,
    #[serde(deserialize_with = "nullable")]
    conditions: Vec<Condition>,
    #[serde(deserialize_with = "nullable")]
    container_statuses: Vec<ContainerStatus>,
    #[serde(deserialize_with = "nullable")]
    init_container_statuses: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    state: ContainerState,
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
}

read_through!(WirePod => Pod);

impl WirePod {
    fn read(self) -> Result<Pod, String> {
        let Self { metadata, spec, status } = self;
        let condition = |kind: &str| status.conditions.iter().find(|condition| condition.kind == kind);
        let states =
            || status.init_container_statuses.iter().chain(&status.container_statuses).map(|c| &c.state);
        let finished = matches!(status.phase, PodPhase::Succeeded | PodPhase::Failed);
        let grace = spec.termination_grace_period_seconds.unwrap_or(DEFAULT_GRACE_SECONDS);
        let claim = |volume: &PodVolume| match (&volume.persistent_volume_claim, volume.ephemeral) {
            (Some(source), _) => Some(source.claim_name.clone()),
            (None, Some(_)) => Some(format!("{}-{}", metadata.name, volume.name)),
            (None, None) => None,
        };
        let on_disk = |dir: &EmptyDir| dir.medium.as_deref().is_none_or(str::is_empty);
        Ok(Pod {
            name: metadata.object_name(),
            node: spec.node_name.clone().filter(|name| !name.is_empty()),
            owner: metadata.owner(),
            owner_api_version: metadata.controller().map_or("apps/v1", |it| &it.api_version).to_owned(),
            controller_uid: metadata.controller().map(|it| it.uid.clone()).unwrap_or_default(),
            detached: metadata.detached(),
            runs_to_completion: matches!(spec.restart_policy.as_deref(), Some("Never" | "OnFailure")),
            action: metadata.annotations.get(ACTION_ANNOTATION).cloned(),
            mirror: metadata.is_mirror(),
            phase: status.phase,
            ready: condition("Ready").is_some_and(|ready| ready.status == "True"),
            ready_changed_at: condition("Ready").and_then(|ready| ready.last_transition_time.0),
            waiting_reason: states().find_map(|state| state.waiting.as_ref()?.reason.clone()),
            unschedulable: condition("PodScheduled")
                .filter(|c| c.status == "False" && c.reason.as_deref() == Some("Unschedulable"))
                .map(|c| c.message.clone().unwrap_or_else(|| "no node fits".to_owned())),
            created_at: metadata.creation_timestamp.0.unwrap_or_default(),
            stops_by: metadata.deletion_timestamp.as_deref().map(|text| time_of(text).unwrap_or(FAR_FUTURE)),
            finished_at: states()
                .filter_map(|state| state.terminated.as_ref()?.finished_at.0)
                .max()
                .filter(|_| finished),
            grace: seconds(grace.clamp(0, LONGEST_GRACE_SECONDS)),
            priority: spec.priority.unwrap_or(0),
            do_not_disrupt: marked_do_not_disrupt(&metadata.annotations),
            claims: spec.volumes.iter().filter_map(claim).collect(),
            local_data: spec.volumes.iter().filter_map(|volume| volume.empty_dir.as_ref()).any(on_disk),
            placement: spec.placement(),
            uid: metadata.uid,
            labels: metadata.labels,
            finalizers: metadata.finalizers,
        })
    }
}

impl Spec {
    fn placement(self) -> Placement {
        let present = |text: Option<String>| text.filter(|text| !text.is_empty());
        // Operators other than `Equal` count as `Exists`, which lets a pending pod keep more nodes.
        let toleration = |wire: WireToleration| Toleration {
            key: present(wire.key),
            value: present(wire.operator)
                .is_none_or(|operator| operator == "Equal")
                .then(|| wire.value.unwrap_or_default()),
            effect: present(wire.effect),
        };
        let terms = self.affinity.node_affinity.required.node_selector_terms;
        Placement {
            node_selector: self.node_selector,
            affinity: terms.into_iter().map(WireSelector::read).collect(),
            tolerations: self.tolerations.into_iter().map(toleration).collect(),
            requests: requests(self.containers, self.init_containers, self.overhead),
        }
    }
}

/// Containers and sidecars run together; other init containers run one at a time, before them.
fn requests(containers: Vec<Container>, init_containers: Vec<Container>, overhead: Quantities) -> Resources {
    let (sidecars, one_at_a_time): (Vec<_>, Vec<_>) =
        init_containers.into_iter().partition(|init| init.restart_policy.as_deref() == Some("Always"));
    let mut total = Resources::new();
    let mut combine = |quantities: Quantities, by: fn(i64, i64) -> i64| {
        for (name, amount) in resources(quantities, 0) {
            let so_far = total.entry(name).or_default();
            *so_far = by(*so_far, amount);
        }
    };
    for container in containers.into_iter().chain(sidecars) {
        combine(container.resources.requests, i64::saturating_add);
    }
    for container in one_at_a_time {
        combine(container.resources.requests, i64::max);
    }
    combine(overhead, i64::saturating_add);
    total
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
        let deployment = self
            .labels
            .get(Detached::HASH_LABEL)
            .filter(|_| controller.kind == "ReplicaSet")
            .and_then(|hash| controller.name.strip_suffix(hash.as_str())?.strip_suffix('-'));
        Some(match deployment {
            Some(name) => Owner { kind: "Deployment".to_owned(), name: name.to_owned() },
            None => Owner { kind: controller.kind.clone(), name: controller.name.clone() },
        })
    }

    fn is_mirror(&self) -> bool {
        self.annotations.contains_key("kubernetes.io/config.mirror")
    }

    /// The brief of the unfinished pod on `node` that this describes.
    pub fn pod_brief(mut self, node: String) -> PodBrief {
        let owner = self.owner();
        PodBrief {
            name: self.object_name(),
            node,
            belongs_to_node: self.is_mirror()
                || owner.as_ref().is_some_and(|owner| owner.kind == "DaemonSet"),
            do_not_disrupt: marked_do_not_disrupt(&self.annotations),
            owner,
            action: self.annotations.remove(ACTION_ANNOTATION),
            created_at: self.creation_timestamp.0.unwrap_or_default(),
            labels: self.labels,
        }
    }
}
