//! Finds the pods that a selector matches without scanning all, since a namespace may hold tens of thousands.

use std::collections::HashMap;

use super::{Operator, Pod, Selector};

#[derive(Default)]
pub struct PodIndex<'a> {
    by_namespace: HashMap<&'a str, Vec<&'a Pod>>,
    /// The pods by namespace, label key and label value.
    by_label: HashMap<(&'a str, &'a str, &'a str), Vec<&'a Pod>>,
}

impl<'a> PodIndex<'a> {
    pub fn of(pods: impl IntoIterator<Item = &'a Pod>) -> Self {
        let mut index = Self::default();
        for pod in pods {
            let namespace = pod.name.namespace.as_str();
            index.by_namespace.entry(namespace).or_default().push(pod);
            for (key, value) in &pod.labels {
                index.by_label.entry((namespace, key, value)).or_default().push(pod);
            }
        }
        index
    }

    pub fn matching(&self, namespace: &str, selector: &Selector) -> Vec<&'a Pod> {
        let narrowing = selector.0.iter().filter(|requirement| requirement.operator == Operator::In);
        let lists_of = |requirement: &'_ super::Requirement| -> Vec<Vec<&'a Pod>> {
            let values = std::collections::BTreeSet::from_iter(&requirement.values);
            let list = |value: &String| self.by_label.get(&(namespace, &*requirement.key, &**value)).cloned();
            values.into_iter().filter_map(list).collect()
        };
        let count = |requirement: &&super::Requirement| -> usize {
            let list =
                |value: &String| self.by_label.get(&(namespace, &*requirement.key, &**value)).map(Vec::len);
            requirement.values.iter().filter_map(list).sum()
        };
        let mut pods = match narrowing.min_by_key(count) {
            Some(narrowest) => lists_of(narrowest).concat(),
            None => self.by_namespace.get(namespace).cloned().unwrap_or_default(),
        };
        pods.retain(|pod| selector.matches(&pod.labels));
        pods
    }

    /// Returns the pods that a PDB covers.
    pub fn covered_by(&self, pdb: &super::Pdb) -> Vec<&'a Pod> {
        pdb.selector.as_ref().map(|selector| self.matching(&pdb.name.namespace, selector)).unwrap_or_default()
    }
}
