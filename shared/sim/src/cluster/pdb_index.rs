//! Which PDBs a pod may concern, so that a change to one pod does not look at every PDB.

use std::collections::{BTreeMap, BTreeSet};

use offramp_core::kubernetes::{ObjectName, Operator, Pdb, Pod, Requirement};

type PdbNames = BTreeSet<ObjectName>;

/// A namespace, with a label's key and value unless the selector needs no particular one.
type Key = (String, Option<(String, String)>);

/// An index of PDBs by label and by pod. It may name one that has changed or gone, so its answers are candidates.
#[derive(Debug, Default)]
pub(super) struct PdbIndex {
    by_label: BTreeMap<Key, PdbNames>,
    /// The PDBs that have counted each pod.
    by_pod: BTreeMap<ObjectName, PdbNames>,
}

impl PdbIndex {
    /// Files the PDB under the label that it shares with the fewest others.
    pub fn add(&mut self, pdb: &Pdb) {
        let namespace = &pdb.name.namespace;
        let keys_of = |requirement: &Requirement| -> Vec<Key> {
            let key = |value: &String| (namespace.clone(), Some((requirement.key.clone(), value.clone())));
            requirement.values.iter().map(key).collect()
        };
        let others = |keys: &Vec<Key>| -> usize {
            keys.iter().filter_map(|key| self.by_label.get(key)).map(PdbNames::len).sum()
        };
        let requirements = pdb.selector.iter().flat_map(|selector| &selector.0);
        let rarest = requirements.filter(|it| it.operator == Operator::In).map(keys_of).min_by_key(others);
        for key in rarest.unwrap_or_else(|| vec![(namespace.clone(), None)]) {
            self.by_label.entry(key).or_default().insert(pdb.name.clone());
        }
    }

    pub fn candidates(&self, pod: &Pod) -> BTreeSet<&ObjectName> {
        let labels = pod.labels.iter().map(|(key, value)| Some((key.clone(), value.clone())));
        let keys = labels.chain([None]).map(|label| (pod.name.namespace.clone(), label));
        keys.filter_map(|key| self.by_label.get(&key)).flatten().collect()
    }

    pub fn remember(&mut self, pod: &ObjectName, pdb: &ObjectName) {
        self.by_pod.entry(pod.clone()).or_default().insert(pdb.clone());
    }

    /// Removes the pod from the index, and returns the PDBs that had counted it.
    pub fn forget(&mut self, pod: &ObjectName) -> PdbNames {
        self.by_pod.remove(pod).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use offramp_core::kubernetes::Selector;

    use super::*;
    use crate::labels;

    fn pdb(name: &str, selector: Selector) -> Pdb {
        Pdb { name: ObjectName::new("shop", name), selector: Some(selector), ..Pdb::default() }
    }

    #[test]
    fn names_each_pdb_that_covers_a_pod_and_few_others() {
        let app = |operator, values: &[&str]| {
            let values = values.iter().map(|value| value.to_string()).collect();
            Selector(vec![Requirement { key: "name".into(), operator, values }])
        };
        let mut index = PdbIndex::default();
        for name in ["first", "cart", "web"] {
            index.add(&pdb(name, Selector::of(&labels(&[("instance", "shop"), ("name", name)]))));
        }
        index.add(&pdb("all", Selector::default()));
        index.add(&pdb("either", app(Operator::In, &["cart", "web"])));
        index.add(&pdb("not-cart", app(Operator::NotIn, &["cart"])));
        let candidates = |namespace| {
            let labels = labels(&[("instance", "shop"), ("name", "web")]);
            let pod = Pod { name: ObjectName::new(namespace, "web-1"), labels, ..Pod::default() };
            index.candidates(&pod).into_iter().map(|name| name.name.clone()).collect::<Vec<_>>()
        };
        assert_eq!(candidates("shop"), ["all", "either", "first", "not-cart", "web"]);
        assert!(candidates("other").is_empty());
    }
}
