//! Persistent volumes, and which of them exist on one machine only.

use std::collections::BTreeSet;

use super::{Node, ObjectName, Operator, Requirement, Selector};
use crate::InstanceId;

/// A bound PersistentVolumeClaim and its volume.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Volume {
    pub claim: ObjectName,
    /// The PersistentVolume's name.
    pub name: String,
    /// The zones that its node affinity allows; none means any.
    pub zones: Vec<String>,
    /// Its only access modes are `ReadWriteOnce` or `ReadWriteOncePod`.
    pub single_writer: bool,
    /// The terms of its required node affinity, of which one must match. `matchFields` are among them.
    pub node_affinity: Vec<Selector>,
    /// Its source is `local` or `hostPath`.
    pub on_host: bool,
}

/// What is needed of a machine to tell whether a volume is tied to it.
#[derive(Debug, Clone, Default)]
pub struct Host<'a> {
    pub node: Option<&'a Node>,
    /// The names that its Node has, had or would have. A volume outlives the Node that it names.
    pub names: Vec<String>,
    /// The claims of its pods, without those of DaemonSets.
    pub claims: BTreeSet<ObjectName>,
}

impl Requirement {
    /// Whether it selects particular machines, and not a zone or a type that a new machine could have too.
    fn picks_machines(&self) -> bool {
        const SHARED_ENDINGS: [&str; 7] =
            ["/zone", "/zone-id", "/region", "/os", "/arch", "/instance-type", "/outpost-id"];
        self.operator == Operator::In
            && !SHARED_ENDINGS.iter().any(|ending| self.key.ends_with(ending))
            && !self.key.starts_with("topology.ebs.csi.aws.com/")
    }
}

impl Host<'_> {
    /// Adds the names of all the instance's Nodes. One that has registered again keeps its earlier Nodes' disks.
    pub fn add_names_of(&mut self, instance: &InstanceId, nodes: &[Node]) {
        let its = nodes.iter().filter(|node| node.instance.as_ref() == Some(instance));
        self.names.extend(its.map(|node| node.name.clone()));
    }

    /// Returns the claims whose data is lost with this machine. `nodes` are the cluster's.
    pub fn local_claims(&self, volumes: &[Volume], nodes: &[Node]) -> Vec<ObjectName> {
        let local = volumes.iter().filter(|volume| volume.is_only_on(self, nodes));
        local.map(|volume| volume.claim.clone()).collect()
    }

    fn is_called(&self, name: &str) -> bool {
        self.node.is_some_and(|node| node.name == name) || self.names.iter().any(|own| own == name)
    }

    fn matches(&self, term: &Selector) -> bool {
        let names_it = |requirement: &Requirement| {
            requirement.picks_machines() && requirement.values.iter().any(|value| self.is_called(value))
        };
        term.0.iter().any(names_it) || self.node.is_some_and(|node| term.matches(&node.labels))
    }
}

impl Volume {
    /// Whether it may exist on one machine only. False for a zonal volume, which any node of its zone can attach.
    pub fn is_pinned(&self) -> bool {
        let picks_machines = |term: &Selector| term.0.iter().any(Requirement::picks_machines);
        self.on_host || (!self.node_affinity.is_empty() && self.node_affinity.iter().all(picks_machines))
    }

    /// Whether it is a `hostPath` volume with no node affinity, whose data is wherever its pod runs.
    pub fn follows_its_pod(&self) -> bool {
        self.on_host && self.node_affinity.is_empty()
    }

    /// Whether it is pinned, and this machine may be the one.
    pub fn is_pinned_to(&self, host: &Host<'_>) -> bool {
        if self.follows_its_pod() {
            return host.claims.contains(&self.claim);
        }
        self.is_pinned() && self.node_affinity.iter().any(|term| host.matches(term))
    }

    /// Whether its node affinity may match other machines too, so that [`Self::is_only_on`] needs the other Nodes.
    pub fn may_be_shared_with(&self, host: &Host<'_>) -> bool {
        let names_only_it = |requirement: &Requirement| {
            requirement.picks_machines() && requirement.values.iter().all(|value| host.is_called(value))
        };
        !self.on_host && !self.node_affinity.iter().all(|term| term.0.iter().any(names_only_it))
    }

    /// Whether its data is lost with this machine. `nodes` are the cluster's.
    pub fn is_only_on(&self, host: &Host<'_>, nodes: &[Node]) -> bool {
        let is_another_home = |node: &Node| {
            let is_own =
                host.is_called(&node.name) || host.node.is_some_and(|own| own.instance == node.instance);
            let other = Host { node: Some(node), ..Host::default() };
            !is_own && self.node_affinity.iter().any(|term| other.matches(term))
        };
        self.is_pinned_to(host) && !(self.may_be_shared_with(host) && nodes.iter().any(is_another_home))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(number: u64, name: &str) -> Node {
        let labels = [
            ("kubernetes.io/hostname", name),
            ("topology.kubernetes.io/zone", name),
            ("openebs.io/nodeid", &format!("disk-{number}")),
            ("rack", "7"),
        ];
        let labels = labels.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
        Node { name: name.into(), instance: Some(InstanceId::numbered(number)), labels, ..Node::default() }
    }

    fn requiring(key: &str, values: &[&str]) -> Volume {
        let values = values.iter().map(|value| (*value).to_owned()).collect();
        let term = Selector(vec![Requirement { key: key.into(), operator: Operator::In, values }]);
        Volume { node_affinity: vec![term], ..Volume::default() }
    }

    #[test]
    fn a_volume_is_local_when_no_other_machine_could_have_it() {
        let nodes = [node(1, "a"), node(2, "b")];
        let host = Host { node: Some(&nodes[0]), names: vec!["former".into()], ..Host::default() };
        let on_host = |volume| Volume { on_host: true, ..volume };
        for (volume, is_local) in [
            (requiring("kubernetes.io/hostname", &["a"]), true),
            (requiring("kubernetes.io/hostname", &["former"]), true),
            (requiring("kubernetes.io/hostname", &["a", "gone"]), true),
            (requiring("metadata.name", &["a"]), true),
            (requiring("openebs.io/nodeid", &["disk-1"]), true),
            (on_host(requiring("rack", &["7"])), true),
            (requiring("kubernetes.io/hostname", &["b"]), false),
            (requiring("kubernetes.io/hostname", &["a", "b"]), false),
            (requiring("metadata.name", &["a", "b"]), false),
            (requiring("rack", &["7"]), false),
            (requiring("topology.kubernetes.io/zone", &["a"]), false),
            (on_host(Volume::default()), false),
            (Volume::default(), false),
        ] {
            assert_eq!(volume.is_only_on(&host, &nodes), is_local, "{volume:?}");
        }
    }

    #[test]
    fn a_host_path_without_affinity_is_where_its_pod_runs() {
        let volume = Volume { claim: ObjectName::new("shop", "data"), on_host: true, ..Volume::default() };
        assert!(volume.is_only_on(&Host { claims: [volume.claim.clone()].into(), ..Host::default() }, &[]));
    }
}
