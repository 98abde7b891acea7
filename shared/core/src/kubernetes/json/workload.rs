use serde::{Deserialize, de::IgnoredAny};

use super::{NodeSelector, NumberOrText, Wire, WireCondition, WireSelector, nullable, read_through};
use crate::kubernetes::{Deployment, ObjectName, Owner, Pdb, Volume};

pub(super) fn count(number: i64) -> u32 {
    u32::try_from(number.max(0)).unwrap_or(u32::MAX)
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct PdbSpec {
    selector: Option<WireSelector>,
    min_available: Option<NumberOrText>,
    max_unavailable: Option<NumberOrText>,
    unhealthy_pod_eviction_policy: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct PdbStatus {
    observed_generation: i64,
    expected_pods: i64,
    current_healthy: i64,
    desired_healthy: i64,
    disruptions_allowed: i64,
    #[serde(deserialize_with = "nullable")]
    conditions: Vec<WireCondition>,
}

read_through!(Wire<PdbSpec, PdbStatus> => Pdb);

impl Wire<PdbSpec, PdbStatus> {
    fn read(self) -> Result<Pdb, String> {
        let Self { metadata, spec, status } = self;
        let amount = |written: Option<NumberOrText>| written?.into_text().parse().ok();
        let sync_failure = (status.conditions.into_iter())
            .find(|it| it.kind == "DisruptionAllowed" && it.reason.as_deref() == Some("SyncFailed"))
            .map(|it| it.message.unwrap_or_default());
        Ok(Pdb {
            name: metadata.object_name(),
            owner: metadata
                .owner_references
                .into_iter()
                .next()
                .map(|it| Owner { kind: it.kind, name: it.name }),
            version: metadata.resource_version,
            selector: spec.selector.map(WireSelector::read),
            min_available: amount(spec.min_available),
            max_unavailable: amount(spec.max_unavailable),
            always_allows_unready: spec.unhealthy_pod_eviction_policy.as_deref() == Some("AlwaysAllow"),
            // A file written by hand may have neither a generation nor a status.
            observed: sync_failure.is_some()
                || (status.observed_generation >= metadata.generation
                    && (status.observed_generation > 0 || status.expected_pods > 0)),
            sync_failure,
            expected: count(status.expected_pods),
            healthy: count(status.current_healthy),
            desired_healthy: count(status.desired_healthy),
            allowed: count(status.disruptions_allowed),
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DeploymentSpec {
    replicas: Option<i64>,
    paused: bool,
    strategy: WireDeploymentStrategy,
}

#[derive(Default, Deserialize)]
struct WireDeploymentStrategy {
    #[serde(rename = "type")]
    kind: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct DeploymentStatus {
    replicas: i64,
    updated_replicas: i64,
}

read_through!(Wire<DeploymentSpec, DeploymentStatus> => Deployment);

impl Wire<DeploymentSpec, DeploymentStatus> {
    fn read(self) -> Result<Deployment, String> {
        let Self { mut metadata, spec, status } = self;
        Ok(Deployment {
            name: metadata.object_name(),
            replicas: count(spec.replicas.unwrap_or(1)),
            recreate: spec.strategy.kind.as_deref() == Some("Recreate"),
            rolling_out: spec.paused || status.replicas > status.updated_replicas,
            extra_replica_note: metadata.annotations.remove(Deployment::EXTRA_REPLICA_ANNOTATION),
            version: metadata.resource_version,
        })
    }
}

/// A HorizontalPodAutoscaler.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Autoscaler {
    /// Its target, if that is a Deployment.
    pub deployment: Option<ObjectName>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct AutoscalerSpec {
    scale_target_ref: ScaleTarget,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ScaleTarget {
    kind: String,
    name: String,
}

read_through!(Wire<AutoscalerSpec> => Autoscaler);

impl Wire<AutoscalerSpec> {
    fn read(self) -> Result<Autoscaler, String> {
        let ScaleTarget { kind, name } = self.spec.scale_target_ref;
        let is_deployment = kind.eq_ignore_ascii_case("Deployment");
        Ok(Autoscaler {
            deployment: is_deployment.then(|| ObjectName { name, ..self.metadata.object_name() }),
        })
    }
}

/// A PersistentVolumeClaim.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Claim {
    pub name: ObjectName,
    /// The PersistentVolume that it is bound to.
    pub volume: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClaimSpec {
    volume_name: Option<String>,
}

read_through!(Wire<ClaimSpec> => Claim);

impl Wire<ClaimSpec> {
    fn read(self) -> Result<Claim, String> {
        let volume = self.spec.volume_name.filter(|name| !name.is_empty());
        Ok(Claim { name: self.metadata.object_name(), volume })
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PersistentVolume {
    pub name: String,
    /// The claim that its `claimRef` names, while it is bound.
    claim: Option<ObjectName>,
    volume: Volume,
}

impl PersistentVolume {
    pub fn bound_to(self, claim: ObjectName) -> Volume {
        Volume { claim, name: self.name, ..self.volume }
    }

    /// Returns the volume with its claim, or `None` if no claim is bound to it.
    pub fn bound(self) -> Option<Volume> {
        self.claim.clone().map(|claim| self.bound_to(claim))
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct VolumeSpec {
    #[serde(deserialize_with = "nullable")]
    access_modes: Vec<String>,
    node_affinity: VolumeAffinity,
    claim_ref: Option<ClaimReference>,
    local: Option<IgnoredAny>,
    host_path: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ClaimReference {
    namespace: String,
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct VolumeAffinity {
    #[serde(deserialize_with = "nullable")]
    required: NodeSelector,
}

#[derive(Default, Deserialize)]
struct VolumeStatus {
    phase: Option<String>,
}

read_through!(Wire<VolumeSpec, VolumeStatus> => PersistentVolume);

impl Wire<VolumeSpec, VolumeStatus> {
    fn read(self) -> Result<PersistentVolume, String> {
        let Self { metadata, spec, status } = self;
        // The standard key, its beta form and the EBS driver's own all end alike.
        let zones_of = |term: &WireSelector| {
            let on_zone =
                term.match_expressions.iter().find(|e| e.key.ends_with("/zone") && e.operator == "In");
            on_zone.map(|expression| expression.values.clone())
        };
        // One term without a zone allows every zone.
        let terms = spec.node_affinity.required.node_selector_terms;
        let zones = terms.iter().map(zones_of).collect::<Option<Vec<_>>>();
        // `claimRef` stays when the claim is deleted, and is set before the phase says `Bound`.
        let is_unclaimed = matches!(status.phase.as_deref(), Some("Released" | "Failed" | "Available"));
        let claim = spec.claim_ref.filter(|_| !is_unclaimed);
        Ok(PersistentVolume {
            name: metadata.name,
            claim: claim.map(|claim| ObjectName::new(claim.namespace, claim.name)),
            volume: Volume {
                zones: zones.unwrap_or_default().concat(),
                single_writer: !spec.access_modes.iter().any(|mode| mode.ends_with("Many")),
                node_affinity: terms.into_iter().map(WireSelector::read_with_fields).collect(),
                on_host: spec.local.is_some() || spec.host_path.is_some(),
                ..Volume::default()
            },
        })
    }
}

/// A VolumeAttachment.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Attachment {
    pub node: String,
    /// The PersistentVolume's name. Absent for an inline volume.
    pub volume: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct AttachmentSpec {
    node_name: String,
    source: AttachmentSource,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct AttachmentSource {
    persistent_volume_name: Option<String>,
}

read_through!(Wire<AttachmentSpec> => Attachment);

impl Wire<AttachmentSpec> {
    fn read(self) -> Result<Attachment, String> {
        Ok(Attachment { node: self.spec.node_name, volume: self.spec.source.persistent_volume_name })
    }
}
