//! Which instances and hooks are ours to touch.

use std::{fmt, str::FromStr};

use crate::{
    Labels,
    aws::{Group, Instance},
};

pub const MANAGED_TAG: &str = "offramp/managed";
pub const TERMINATE_HOOK: &str = "offramp-terminate";
/// The terminate hook and the launch hook that EKS puts on a managed node group.
pub const EKS_HOOKS: [&str; 2] = ["Terminate-LC-Hook", "Launch-LC-Hook"];
pub const LAUNCH_HOOK: &str = "offramp-launch";

/// Tags whose value names an instance's cluster.
const CLUSTER_NAME_TAGS: [&str; 3] = ["aws:eks:cluster-name", "eks:cluster-name", "eks:eks-cluster-name"];
const CLUSTER_KEY_PREFIX: &str = "kubernetes.io/cluster/";

/// A tag, written `key` or `key=value`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TagMatch {
    pub key: String,
    pub value: Option<String>,
}

impl TagMatch {
    pub fn matches(&self, tags: &Labels) -> bool {
        tags.get(&self.key).is_some_and(|value| self.value.as_ref().is_none_or(|wanted| wanted == value))
    }
}

impl FromStr for TagMatch {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, value) = text.split_once('=').map_or((text, None), |(key, value)| (key, Some(value)));
        if key.trim().is_empty() || text.contains(['*', '?']) {
            return Err(format!("{text:?} is not a tag; write key or key=value, without wildcards"));
        }
        Ok(Self { key: key.trim().to_owned(), value: value.map(|value| value.trim().to_owned()) })
    }
}

impl fmt::Display for TagMatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.key)?;
        self.value.as_ref().map_or(Ok(()), |value| write!(f, "={value}"))
    }
}

/// Splits a comma-separated setting, such as a list of tags or hooks.
pub fn split_list(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// What one installation may touch.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Scope {
    pub cluster: String,
    pub extra_tags: Vec<TagMatch>,
    pub hooks: Vec<String>,
    /// A Roll may start EKS's own update of a managed node group.
    pub node_group_updates: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ownership {
    Ours,
    /// It has one of the extra tags and no cluster's tag, so only a Node of our cluster can prove it.
    OursIfItHasOurNode,
    Foreign,
}

impl Scope {
    /// Returns the default scope for a cluster.
    pub fn of(cluster: impl Into<String>) -> Self {
        Self {
            cluster: cluster.into(),
            extra_tags: Vec::new(),
            hooks: vec![TERMINATE_HOOK.into(), LAUNCH_HOOK.into()],
            node_group_updates: false,
        }
    }

    /// Whether EKS would take this as a cluster's name.
    pub fn is_cluster_name(text: &str) -> bool {
        let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
        is_plain && text.len() <= 100 && text.starts_with(|c: char| c.is_ascii_alphanumeric())
    }

    pub fn owns_hook(&self, name: &str) -> bool {
        self.hooks.iter().any(|hook| hook == name)
    }

    /// Returns the tags by which to look for instances and groups that may be ours.
    pub fn search_tags(&self) -> Vec<TagMatch> {
        let managed = TagMatch { key: MANAGED_TAG.into(), value: Some(self.cluster.clone()) };
        [managed].into_iter().chain(self.extra_tags.iter().cloned()).collect()
    }

    /// Returns the tags by which to look for all of the cluster's instances and groups, ours or not.
    pub fn cluster_tags(&self) -> Vec<TagMatch> {
        let named = |key: &&str| TagMatch { key: (*key).into(), value: Some(self.cluster.clone()) };
        let keyed = TagMatch { key: format!("{CLUSTER_KEY_PREFIX}{}", self.cluster), value: None };
        CLUSTER_NAME_TAGS.iter().chain(&[MANAGED_TAG]).map(named).chain([keyed]).collect()
    }

    /// Returns another cluster that these tags name. One named only in a key counts unless ours is named too.
    pub fn other_cluster<'a>(&self, tags: &'a Labels) -> Option<&'a str> {
        let values = CLUSTER_NAME_TAGS.iter().chain(&[MANAGED_TAG]).filter_map(|key| tags.get(*key));
        let keys = tags.keys().filter_map(|key| key.strip_prefix(CLUSTER_KEY_PREFIX));
        let keys = keys.filter(|_| !self.is_of_cluster(tags));
        values.map(String::as_str).chain(keys).find(|name| *name != self.cluster)
    }

    /// Whether these tags name our cluster, in any of the usual ways.
    pub fn is_of_cluster(&self, tags: &Labels) -> bool {
        tags.contains_key(&format!("{CLUSTER_KEY_PREFIX}{}", self.cluster))
            || CLUSTER_NAME_TAGS.iter().any(|key| tags.get(*key) == Some(&self.cluster))
    }

    /// Decides ownership by tags. Any sign of another cluster outweighs every sign that the instance is ours.
    pub fn judge(&self, instance: Option<&Instance>, group: Option<&Group>) -> Ownership {
        let tag_sets = || instance.map(|i| &i.tags).into_iter().chain(group.map(|g| &g.tags));
        let names_another = |tags: &Labels| self.other_cluster(tags).is_some();
        if instance.is_some_and(|i| i.operated_by_aws) || tag_sets().any(names_another) {
            Ownership::Foreign
        } else if tag_sets().any(|tags| tags.contains_key(MANAGED_TAG)) {
            Ownership::Ours
        } else if !tag_sets().any(|tags| self.extra_tags.iter().any(|extra| extra.matches(tags))) {
            Ownership::Foreign
        } else if tag_sets().any(|tags| self.is_of_cluster(tags)) {
            Ownership::Ours
        } else {
            Ownership::OursIfItHasOurNode
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(tags: &[(&str, &str)]) -> Ownership {
        let scope = Scope { extra_tags: vec!["nth".parse().unwrap()], ..Scope::of("demo") };
        let tags = tags.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        scope.judge(None, Some(&Group { tags, ..Group::default() }))
    }

    #[test]
    fn the_managed_tag_must_name_our_cluster() {
        assert_eq!(judge(&[(MANAGED_TAG, "demo")]), Ownership::Ours);
        assert_eq!(judge(&[(MANAGED_TAG, "other"), ("nth", "")]), Ownership::Foreign);
        assert_eq!(judge(&[(MANAGED_TAG, "demo"), ("eks:cluster-name", "other")]), Ownership::Foreign);
        assert_eq!(judge(&[("kubernetes.io/cluster/demo", "owned")]), Ownership::Foreign);
        let (ours, other) =
            (("kubernetes.io/cluster/demo", "shared"), ("kubernetes.io/cluster/other", "owned"));
        assert_eq!(judge(&[(MANAGED_TAG, "demo"), other]), Ownership::Foreign);
        assert_eq!(judge(&[(MANAGED_TAG, "demo"), other, ours]), Ownership::Ours);
    }

    #[test]
    fn an_extra_tag_counts_only_with_proof_of_the_cluster() {
        assert_eq!(judge(&[("nth", ""), ("kubernetes.io/cluster/demo", "owned")]), Ownership::Ours);
        assert_eq!(judge(&[("nth", "")]), Ownership::OursIfItHasOurNode);
        assert_eq!(judge(&[("nth", ""), ("aws:eks:cluster-name", "other")]), Ownership::Foreign);
    }
}
