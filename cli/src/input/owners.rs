//! What a check needs to know beyond the pods: their owners, and the load balancers that send to them.

use std::collections::{BTreeMap, BTreeSet};

use offramp_core::{
    Labels,
    kubernetes::{ObjectName, OwnerSpec, Pod, json::Json, rbac},
};
use serde::Deserialize;
use serde_json::Value;

use super::fields;

pub const TARGET_GROUP_BINDING: &str = "TargetGroupBinding";

/// The owners and Services read from a snapshot or a live cluster. Any may be missing.
#[derive(Debug, Default)]
pub struct Owners {
    /// The owners, by name and kind.
    pub known: BTreeMap<(ObjectName, String), KnownOwner>,
    /// The installation lacks the role for starting a successor.
    pub none_may_overlap: bool,
    /// By node, how many volumes it can attach through the strictest of its CSI drivers.
    pub attachment_limits: BTreeMap<String, u64>,
    selectors_of_services: BTreeMap<ObjectName, Labels>,
    /// The Services whose pods are a load balancer's targets, by IP address.
    bound_services: BTreeSet<ObjectName>,
}

#[derive(Debug, Default)]
pub struct KnownOwner {
    pub spec: OwnerSpec,
    /// For a StatefulSet or similar: the revision from which it recreates pods, and the first ordinal to get it.
    pub update: Option<(String, u64)>,
    /// The `nodeName` of its pod template.
    pub node_name: Option<String>,
}

/// One object, reduced as soon as it is read.
pub enum Part {
    Owner(ObjectName, String, Box<KnownOwner>),
    Service(ObjectName, Labels),
    BoundService(ObjectName),
    AttachmentLimit(String, u64),
}

#[derive(Deserialize)]
struct Service {
    spec: Option<ServiceSpec>,
}

#[derive(Deserialize)]
struct ServiceSpec {
    selector: Option<Labels>,
}

/// Whether a drain reads the whole of such an owner, and not just its size.
pub fn is_read_whole(kind: &str) -> bool {
    rbac::OWNERS
        .iter()
        .any(|grant| grant.resource.strip_suffix('s').is_some_and(|it| it.eq_ignore_ascii_case(kind)))
}

impl Part {
    /// Reduces an object. Returns `None` if it has no part in a check.
    pub fn of(kind: &str, object: &Value) -> Result<Option<Self>, String> {
        let text = |pointer| object.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        let named = |pointer| ObjectName::new(text("/metadata/namespace"), text(pointer));
        Ok(match kind {
            "Service" => fields::read::<Service>(object)?
                .spec
                .and_then(|spec| spec.selector)
                .map(|selector| Self::Service(named("/metadata/name"), selector)),
            "CSINode" => {
                let drivers = object["spec"]["drivers"].as_array().into_iter().flatten();
                let limit = drivers.filter_map(|driver| driver["allocatable"]["count"].as_u64()).min();
                limit.map(|limit| Self::AttachmentLimit(text("/metadata/name").to_owned(), limit))
            }
            TARGET_GROUP_BINDING => {
                (text("/spec/targetType") == "ip").then(|| Self::BoundService(named("/spec/serviceRef/name")))
            }
            // In the API's own lists, only the list has a kind.
            _ if is_read_whole(kind) && object.is_object() && object["kind"] != kind => {
                let mut object = object.clone();
                object["kind"] = kind.into();
                Self::of(kind, &object)?
            }
            _ if is_read_whole(kind) => {
                let partition =
                    object.pointer("/spec/updateStrategy/rollingUpdate/partition").and_then(Value::as_u64);
                let revision = Some(text("/status/updateRevision")).filter(|it| !it.is_empty());
                let update = revision.map(|revision| (revision.to_owned(), partition.unwrap_or(0)));
                let node_name = Some(text("/spec/template/spec/nodeName")).filter(|it| !it.is_empty());
                let Json(spec) = fields::read(object)?;
                let owner = KnownOwner { spec, update, node_name: node_name.map(str::to_owned) };
                Some(Self::Owner(named("/metadata/name"), kind.to_owned(), Box::new(owner)))
            }
            _ => None,
        })
    }
}

impl Extend<Part> for Owners {
    fn extend<Parts: IntoIterator<Item = Part>>(&mut self, parts: Parts) {
        for part in parts {
            match part {
                Part::Owner(name, kind, owner) => _ = self.known.insert((name, kind), *owner),
                Part::Service(name, selector) => _ = self.selectors_of_services.insert(name, selector),
                Part::BoundService(name) => _ = self.bound_services.insert(name),
                Part::AttachmentLimit(node, limit) => _ = self.attachment_limits.insert(node, limit),
            }
        }
    }
}

impl Owners {
    pub fn namespaces_with_ip_targets(&self) -> BTreeSet<&str> {
        self.bound_services.iter().map(|name| name.namespace.as_str()).collect()
    }

    pub fn is_ip_target(&self, pod: &Pod) -> bool {
        if self.bound_services.is_empty() {
            return false;
        }
        let from = self.bound_services.range(ObjectName::new(&pod.name.namespace, "")..);
        let selectors = from
            .take_while(|name| name.namespace == pod.name.namespace)
            .filter_map(|name| self.selectors_of_services.get(name));
        selectors
            .filter(|it| !it.is_empty())
            .any(|it| it.iter().all(|(key, value)| pod.labels.get(key) == Some(value)))
    }
}

impl KnownOwner {
    /// Whether the pod's successor would be made from a newer template than the pod was.
    pub fn has_an_update_for(&self, pod: &Pod) -> bool {
        let ordinal = pod.name.name.rsplit('-').next().and_then(|it| it.parse::<u64>().ok());
        // A CloneSet's pods have only the end of the revision's name.
        self.update.as_ref().zip(pod.revision()).is_some_and(|((newest, partition), own)| {
            !newest.ends_with(own.as_str()) && ordinal.is_none_or(|ordinal| ordinal >= *partition)
        })
    }
}
