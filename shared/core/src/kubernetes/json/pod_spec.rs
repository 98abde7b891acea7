//! A pod's `spec`, and what it asks of the scheduler.

use jiff::SignedDuration;
use serde::{Deserialize, de::IgnoredAny};

use super::{
    NodeSelector, WireSelector, nullable,
    quantity::{Quantities, resources},
};
use crate::{
    Labels,
    kubernetes::{Neighbours, Placement, PodsInDomain, Resources, Selector, Toleration},
    seconds,
};

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct WirePodSpec {
    pub node_name: Option<String>,
    pub termination_grace_period_seconds: Option<i64>,
    pub priority: Option<i32>,
    pub restart_policy: Option<String>,
    #[serde(deserialize_with = "nullable")]
    pub volumes: Vec<PodVolume>,
    #[serde(deserialize_with = "nullable")]
    node_selector: Labels,
    #[serde(deserialize_with = "nullable")]
    affinity: Affinity,
    #[serde(deserialize_with = "nullable")]
    topology_spread_constraints: Vec<Term>,
    #[serde(deserialize_with = "nullable")]
    tolerations: Vec<WireToleration>,
    #[serde(deserialize_with = "nullable")]
    containers: Vec<Container>,
    #[serde(deserialize_with = "nullable")]
    init_containers: Vec<Container>,
    #[serde(deserialize_with = "nullable")]
    resources: Requirements,
    #[serde(deserialize_with = "nullable")]
    overhead: Quantities,
    #[serde(deserialize_with = "nullable")]
    resource_claims: Vec<ResourceClaim>,
    scheduler_name: Option<String>,
    #[serde(deserialize_with = "nullable")]
    pub readiness_gates: Vec<ReadinessGate>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct ReadinessGate {
    pub condition_type: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct PodVolume {
    pub name: String,
    pub persistent_volume_claim: Option<ClaimSource>,
    pub ephemeral: Option<IgnoredAny>,
    empty_dir: Option<EmptyDir>,
    host_path: Option<HostPath>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct HostPath {
    path: String,
    #[serde(rename = "type")]
    kind: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct VolumeMount {
    name: String,
    read_only: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct ClaimSource {
    pub claim_name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ResourceClaim {
    resource_claim_name: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct EmptyDir {
    medium: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Affinity {
    #[serde(deserialize_with = "nullable")]
    node_affinity: Required<NodeSelector>,
    #[serde(deserialize_with = "nullable")]
    pod_affinity: Required<Vec<Term>>,
    #[serde(deserialize_with = "nullable")]
    pod_anti_affinity: Required<Vec<Term>>,
}

#[derive(Default, Deserialize)]
#[serde(bound = "T: Deserialize<'de> + Default")]
struct Required<T> {
    #[serde(
        rename = "requiredDuringSchedulingIgnoredDuringExecution",
        default,
        deserialize_with = "nullable"
    )]
    required: T,
}

/// A term of a pod affinity, or a spread constraint.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Term {
    label_selector: Option<WireSelector>,
    #[serde(deserialize_with = "nullable")]
    match_label_keys: Vec<String>,
    topology_key: String,
    #[serde(deserialize_with = "nullable")]
    namespaces: Vec<IgnoredAny>,
    namespace_selector: Option<IgnoredAny>,
    max_skew: u32,
    when_unsatisfiable: Option<String>,
    min_domains: Option<u32>,
    node_taints_policy: Option<String>,
    node_affinity_policy: Option<String>,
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
    #[serde(deserialize_with = "nullable")]
    ports: Vec<Port>,
    #[serde(deserialize_with = "nullable")]
    lifecycle: WireLifecycle,
    readiness_probe: Option<IgnoredAny>,
    #[serde(deserialize_with = "nullable")]
    volume_mounts: Vec<VolumeMount>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Requirements {
    #[serde(deserialize_with = "nullable")]
    requests: Quantities,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Port {
    host_port: u32,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WireLifecycle {
    pre_stop: serde_json::Value,
}

impl Container {
    /// Whether this init container keeps running beside the other containers.
    fn is_sidecar(&self) -> bool {
        self.restart_policy.as_deref() == Some("Always")
    }
}

impl PodVolume {
    pub fn is_empty_dir_on_disk(&self) -> bool {
        self.empty_dir.as_ref().is_some_and(|dir| dir.medium.as_deref().is_none_or(str::is_empty))
    }
}

impl HostPath {
    /// Whether the path is a directory that can hold a pod's data. Sockets, devices and system files are often mounted
    /// without `readOnly`, but every node has them.
    fn can_keep_data(&self) -> bool {
        const OF_THE_SYSTEM: [&str; 8] =
            ["/dev", "/etc", "/lib", "/proc", "/run", "/sys", "/usr/share", "/var/run"];
        matches!(self.kind.as_deref(), None | Some("" | "Directory" | "DirectoryOrCreate"))
            && !OF_THE_SYSTEM.iter().any(|directory| std::path::Path::new(&self.path).starts_with(directory))
    }
}

impl WirePodSpec {
    pub fn written_host_paths(&self) -> Vec<String> {
        let mounts = || self.containers.iter().chain(&self.init_containers).flat_map(|it| &it.volume_mounts);
        let is_written =
            |volume: &&PodVolume| mounts().any(|it| it.name == volume.name && it.read_only != Some(true));
        let sources = self.volumes.iter().filter(is_written).filter_map(|volume| volume.host_path.as_ref());
        sources.filter(|source| source.can_keep_data()).map(|source| source.path.clone()).collect()
    }

    pub fn has_named_resource_claim(&self) -> bool {
        self.resource_claims.iter().any(|claim| claim.resource_claim_name.is_some())
    }

    pub fn has_readiness_probe(&self) -> bool {
        self.containers.iter().any(|container| container.readiness_probe.is_some())
    }

    /// Returns the longest sleep of a `preStop` hook, as an action or in a command.
    pub fn pre_stop_sleep(&self) -> Option<SignedDuration> {
        let sleep = |container: &Container| {
            let hook = &container.lifecycle.pre_stop;
            let command =
                hook["exec"]["command"].as_array().into_iter().flatten().filter_map(|word| word.as_str());
            let mut words =
                command.flat_map(|word| word.split([' ', ';', '/'])).skip_while(|word| *word != "sleep");
            let in_command = words.nth(1).and_then(|length| length.trim_end_matches('s').parse().ok());
            hook["sleep"]["seconds"].as_i64().or(in_command)
        };
        let sidecars = self.init_containers.iter().filter(|init| init.is_sidecar());
        self.containers
            .iter()
            .chain(sidecars)
            .filter_map(sleep)
            .max()
            .map(|length| crate::basics::time::bounded(seconds(length)))
    }

    pub fn placement(mut self, labels: &Labels) -> Placement {
        let present = |text: Option<String>| text.filter(|text| !text.is_empty());
        // Operators other than `Equal` count as `Exists`, which lets a pending pod keep more nodes.
        let toleration = |wire: WireToleration| Toleration {
            key: present(wire.key),
            value: present(wire.operator)
                .is_none_or(|operator| operator == "Equal")
                .then(|| wire.value.unwrap_or_default()),
            effect: present(wire.effect),
        };
        let neighbours = self.take_neighbours(labels);
        let terms = self.affinity.node_affinity.required.node_selector_terms;
        Placement {
            node_selector: self.node_selector,
            affinity: terms.into_iter().map(WireSelector::read_with_fields).collect(),
            tolerations: self.tolerations.into_iter().map(toleration).collect(),
            requests: requests(self.containers, self.init_containers, self.resources, self.overhead),
            neighbours: (neighbours != Neighbours::default()).then(|| Box::new(neighbours)),
        }
    }

    fn take_neighbours(&mut self, labels: &Labels) -> Neighbours {
        let has_host_port = self.containers.iter().flat_map(|it| &it.ports).any(|port| port.host_port > 0);
        let mut unmodelled = [
            (has_host_port, "hostPort"),
            (!self.resource_claims.is_empty(), "resourceClaims"),
            (self.scheduler_name.as_deref().is_some_and(|name| name != "default-scheduler"), "schedulerName"),
        ]
        .into_iter()
        .find_map(|(applies, field)| applies.then_some(field));
        let mut read = |terms: &mut Vec<Term>| -> Vec<(PodsInDomain, u32)> {
            let required =
                terms.drain(..).filter(|it| it.when_unsatisfiable.as_deref() != Some("ScheduleAnyway"));
            let modelled = required.filter(|term| {
                let field = term.unmodelled();
                unmodelled = unmodelled.or(field);
                field.is_none()
            });
            modelled.filter_map(|term| term.read(labels)).collect()
        };
        let without_skew =
            |terms: Vec<(PodsInDomain, u32)>| terms.into_iter().map(|(term, _)| term).collect();
        Neighbours {
            apart_from: without_skew(read(&mut self.affinity.pod_anti_affinity.required)),
            beside: without_skew(read(&mut self.affinity.pod_affinity.required)),
            spread: read(&mut self.topology_spread_constraints),
            unmodelled,
        }
    }
}

impl Term {
    fn unmodelled(&self) -> Option<&'static str> {
        [
            (!self.namespaces.is_empty(), "namespaces"),
            (self.namespace_selector.is_some(), "namespaceSelector"),
            (self.min_domains.is_some_and(|domains| domains > 1), "minDomains"),
            (self.node_taints_policy.as_deref() == Some("Honor"), "nodeTaintsPolicy"),
            (self.node_affinity_policy.as_deref() == Some("Ignore"), "nodeAffinityPolicy"),
        ]
        .into_iter()
        .find_map(|(applies, field)| applies.then_some(field))
    }

    /// Converts the term, and returns it with its `maxSkew`. `None` if it has no selector, and so matches no pod.
    fn read(self, labels: &Labels) -> Option<(PodsInDomain, u32)> {
        let mut selector = self.label_selector?.read();
        let shared = labels.iter().filter(|(key, _)| self.match_label_keys.contains(key));
        selector.0.extend(Selector::of(&shared.map(|(key, value)| (key.clone(), value.clone())).collect()).0);
        Some((PodsInDomain { selector, topology_key: self.topology_key }, self.max_skew))
    }
}

/// Returns the pod's effective requests. Containers and sidecars run together; each other init container runs before
/// them, beside the sidecars that precede it. Pod-level requests replace the containers' total.
fn requests(
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    of_pod: Requirements,
    overhead: Quantities,
) -> Resources {
    fn combine(total: &mut Resources, more: Resources, by: fn(i64, i64) -> i64) {
        for (name, amount) in more {
            let so_far = total.entry(name).or_default();
            *so_far = by(*so_far, amount);
        }
    }

    let (mut total, mut while_starting) = (Resources::new(), Resources::new());
    for init in init_containers {
        let (is_sidecar, mut asked) = (init.is_sidecar(), resources(init.resources.requests, 0));
        if is_sidecar {
            combine(&mut total, asked, i64::saturating_add);
        } else {
            combine(&mut asked, total.clone(), i64::saturating_add);
            combine(&mut while_starting, asked, i64::max);
        }
    }
    for container in containers {
        combine(&mut total, resources(container.resources.requests, 0), i64::saturating_add);
    }
    combine(&mut total, while_starting, i64::max);
    combine(&mut total, resources(of_pod.requests, 0), |_, whole| whole);
    combine(&mut total, resources(overhead, 0), i64::saturating_add);
    total
}
