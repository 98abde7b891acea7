//! Where each resource lives.

use offramp_core::{API_GROUP, API_VERSION, NAMESPACE};

pub const NODES: &str = "/api/v1/nodes";
pub const NODE_CLAIMS: &str = "/apis/karpenter.sh/v1/nodeclaims";
pub const NODE_CLASSES: &str = "/apis/karpenter.k8s.aws/v1/ec2nodeclasses";
pub const PODS: &str = "/api/v1/pods";
pub const VOLUMES: &str = "/api/v1/persistentvolumes";

/// Escapes a name as one segment of a path.
fn escaped(name: &str) -> String {
    form_urlencoded::byte_serialize(name.as_bytes()).collect()
}

/// Whether an object could have this name. Asking for any other is an error, or worse, a list.
pub fn is_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(['/', '%'])
}

pub fn named(collection: &str, name: &str) -> String {
    format!("{collection}/{}", escaped(name))
}

/// Returns the path of an owner reference's `apiVersion`, or `None` if that is not valid.
pub fn api(version: &str) -> Option<String> {
    match version.split_once('/') {
        None => is_name(version).then(|| named("/api", version)),
        Some((group, version)) => {
            (is_name(group) && is_name(version)).then(|| named(&named("/apis", group), version))
        }
    }
}

pub fn namespaced(api: &str, namespace: &str, resource: &str) -> String {
    format!("{api}/namespaces/{}/{resource}", escaped(namespace))
}

pub fn core(namespace: &str, resource: &str) -> String {
    namespaced("/api/v1", namespace, resource)
}

pub fn pdbs(namespace: Option<&str>) -> String {
    match namespace {
        Some(namespace) => namespaced("/apis/policy/v1", namespace, "poddisruptionbudgets"),
        None => "/apis/policy/v1/poddisruptionbudgets".to_owned(),
    }
}

pub fn leases() -> String {
    namespaced("/apis/coordination.k8s.io/v1", NAMESPACE, "leases")
}

/// Returns the selector for the pods of one node.
pub fn on_node(node: &str) -> String {
    format!("spec.nodeName={node}")
}

/// One of Offramp's own resource types.
#[derive(Clone, Copy)]
pub struct Custom {
    pub kind: &'static str,
    pub plural: &'static str,
}

pub const RETIREMENTS: Custom = Custom { kind: "Retirement", plural: "retirements" };
pub const PAST_RETIREMENTS: Custom = Custom { kind: "PastRetirement", plural: "pastretirements" };
pub const ROLLS: Custom = Custom { kind: "Roll", plural: "rolls" };
pub const PAUSES: Custom = Custom { kind: "Pause", plural: "pauses" };
pub const POLICIES: Custom = Custom { kind: "RetirementPolicy", plural: "retirementpolicies" };

pub fn our_api() -> String {
    format!("/apis/{API_GROUP}/{API_VERSION}")
}

impl Custom {
    pub fn all(self) -> String {
        format!("{}/{}", our_api(), self.plural)
    }

    pub fn one(self, name: &str) -> String {
        named(&self.all(), name)
    }

    pub fn status(self, name: &str) -> String {
        format!("{}/status", self.one(name))
    }
}

/// Returns the resource name of a kind whose plural is regular.
pub fn plural(kind: &str) -> String {
    format!("{}s", kind.to_lowercase())
}
