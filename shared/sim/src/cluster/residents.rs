//! The pods, indexed, with the controllers' work queues. A step then costs what has changed, and not what there is.

use std::collections::{BTreeMap, BTreeSet};

use offramp_core::kubernetes::{ObjectName, Owner, Pod, Resources};

use super::Resident;

type Names = BTreeSet<ObjectName>;

#[derive(Debug, Default)]
pub(super) struct Residents {
    all: BTreeMap<ObjectName, Resident>,
    /// The pods, by their owner's namespace and name.
    by_owner: BTreeMap<ObjectName, Names>,
    /// The pods, by node. Those with no node are under the empty name.
    by_node: BTreeMap<String, Tenants>,
    with_claims: Names,
    /// The pods whose kubelet may have something to do.
    pub unsettled: Names,
    /// The owners, with their namespaces, of pods that have changed.
    pub changed_owners: BTreeSet<(String, Owner)>,
    /// The pods that have changed, come or gone since the PDBs were counted.
    pub uncounted: Names,
}

/// One node's pods. The sums leave out those that have finished.
#[derive(Debug, Default)]
pub(super) struct Tenants {
    names: Names,
    pub count: i64,
    pub requests: Resources,
    pub by_owner: BTreeMap<Option<Owner>, i64>,
}

impl Residents {
    pub fn get(&self, name: &ObjectName) -> Option<&Resident> {
        self.all.get(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Resident> {
        self.all.values()
    }

    pub fn in_namespace<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a Resident> {
        let from = self.all.range(ObjectName::new(namespace, "")..);
        from.take_while(move |(name, _)| name.namespace == namespace).map(|(_, resident)| resident)
    }

    pub fn of_owner<'a>(&'a self, owner: &ObjectName) -> impl Iterator<Item = &'a Resident> + use<'a> {
        self.named(self.by_owner.get(owner))
    }

    pub fn on_node<'a>(&'a self, node: &str) -> impl Iterator<Item = &'a Resident> + use<'a> {
        self.named(self.by_node.get(node).map(|tenants| &tenants.names))
    }

    pub fn with_claims(&self) -> impl Iterator<Item = &Resident> {
        self.named(Some(&self.with_claims))
    }

    pub fn named<'a>(&'a self, names: Option<&'a Names>) -> impl Iterator<Item = &'a Resident> {
        names.into_iter().flatten().filter_map(|name| self.all.get(name))
    }

    pub fn tenants(&self, node: &str) -> Option<&Tenants> {
        self.by_node.get(node)
    }

    pub fn unsettle_pods_on(&mut self, node: &str) {
        self.unsettled.extend(self.by_node.get(node).into_iter().flat_map(|it| it.names.iter().cloned()));
    }

    pub fn insert(&mut self, resident: Resident) {
        self.remove(&resident.pod.name);
        self.index(&resident.pod, true);
        self.all.insert(resident.pod.name.clone(), resident);
    }

    pub fn remove(&mut self, name: &ObjectName) -> Option<Resident> {
        self.all.remove(name).inspect(|resident| self.index(&resident.pod, false))
    }

    pub fn edit<T>(&mut self, name: &ObjectName, change: impl FnOnce(&mut Resident) -> T) -> Option<T> {
        let mut resident = self.remove(name)?;
        let result = change(&mut resident);
        self.insert(resident);
        Some(result)
    }

    /// Adds the pod to each index or takes it out, and queues what depends on it.
    fn index(&mut self, pod: &Pod, is_there: bool) {
        let set = |names: &mut Names| match is_there {
            true => names.insert(pod.name.clone()),
            false => names.remove(&pod.name),
        };
        set(&mut self.unsettled);
        self.uncounted.insert(pod.name.clone());
        if !pod.claims.is_empty() {
            set(&mut self.with_claims);
        }
        if let Some(owner) = &pod.owner {
            set(self.by_owner.entry(ObjectName::new(&pod.name.namespace, &owner.name)).or_default());
            self.changed_owners.insert((pod.name.namespace.clone(), owner.clone()));
        }
        let tenants = self.by_node.entry(pod.node.clone().unwrap_or_default()).or_default();
        set(&mut tenants.names);
        if !pod.is_finished() {
            let sign = if is_there { 1 } else { -1 };
            tenants.count += sign;
            *tenants.by_owner.entry(pod.owner.clone()).or_default() += sign;
            for (resource, amount) in &pod.placement.requests {
                *tenants.requests.entry(resource.clone()).or_default() += sign * amount;
            }
        }
    }
}

impl std::ops::Index<&ObjectName> for Residents {
    type Output = Resident;

    fn index(&self, name: &ObjectName) -> &Resident {
        &self.all[name]
    }
}
