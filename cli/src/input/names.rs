//! Checks of names on the command line.

use std::collections::BTreeSet;

use offramp_core::{aws::ownership::Scope, kubernetes::Node, pool::PoolId, text::some_of};

use crate::exit::Problem;

pub fn cluster_name(text: &str) -> Result<String, &'static str> {
    if Scope::is_cluster_name(text) {
        Ok(text.to_owned())
    } else {
        Err("give the cluster's name, not its ARN")
    }
}

pub fn pool_name(text: &str) -> Result<PoolId<'static>, &'static str> {
    let pool = PoolId::of_argument(text).into_owned();
    if pool.name.trim().is_empty() { Err("write a group's name, or nodepool/NAME") } else { Ok(pool) }
}

/// Reads a pool's name for a filter, which knows groups and NodePools by their names alone.
pub fn bare_pool_name(text: &str) -> Result<String, &'static str> {
    pool_name(text).map(|pool| pool.name.into_owned())
}

/// Reads a name for a new Kubernetes object.
pub fn new_object_name(text: &str) -> Result<String, &'static str> {
    let is_label = |label: &str| {
        label.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-')
            && !(label.is_empty() || label.starts_with('-') || label.ends_with('-'))
    };
    let is_valid = text.len() <= 253 && text.split('.').all(is_label);
    is_valid.then(|| text.to_owned()).ok_or("use lower-case letters, digits and -, such as release-freeze")
}

/// Refuses a name that does not exist, and adds the nearest of those that do to the cause.
pub fn unknown_name(
    cause: &str,
    name: &str,
    known: impl IntoIterator<Item: AsRef<str>>,
    fix: &str,
) -> Problem {
    let distance = |known: &str| {
        let forms = [known, first_part(known), known.rsplit('/').next().unwrap_or(known)];
        forms.into_iter().map(|form| strsim::osa_distance(name, form)).min()
    };
    match known.into_iter().min_by_key(|known| distance(known.as_ref())) {
        Some(nearest) => Problem::misuse(format!("{cause}; the nearest name is {}", nearest.as_ref()), fix),
        None => Problem::misuse(cause, fix),
    }
}

/// Returns a node's name without its domain, which commands take too.
pub fn first_part(name: &str) -> &str {
    name.split('.').next().unwrap_or(name)
}

/// Returns the node's name and its instance's id.
pub fn names_of(node: &Node) -> impl Iterator<Item = &str> {
    [node.name.as_str()].into_iter().chain(node.instance.as_ref().map(|id| id.as_str()))
}

/// Returns the one of these node names and instance ids that a person means. A name's first part is enough.
pub fn full_node_name<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Result<&'a str, Problem> {
    let known = BTreeSet::from_iter(known);
    let longer = Vec::from_iter(known.iter().copied().filter(|it| first_part(it) == name));
    match (known.get(name), &longer[..]) {
        (Some(&full), _) | (None, &[full]) => Ok(full),
        (None, []) => Err(no_such_node(name, known)),
        (None, _) => {
            Err(Problem::misuse(format!("{name} could mean {}", some_of(&longer)), "give the whole name"))
        }
    }
}

pub fn no_such_node<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Problem {
    let fix = "give a name from `kubectl get nodes`, or an instance id";
    unknown_name(&format!("there is no node {name}"), name, known, fix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_goes_by_its_first_part_unless_another_shares_that() {
        let known = ["ip-10-0-0-1.ec2.internal", "ip-10-0-0-11.ec2.internal", "gpu.east", "gpu.west"];
        let meant = |name| full_node_name(name, known).map_err(|problem| problem.cause);
        assert_eq!((meant("ip-10-0-0-1"), meant("gpu.west")), (Ok(known[0]), Ok(known[3])));
        assert_eq!(meant("gpu").unwrap_err(), "gpu could mean gpu.east, gpu.west");
        assert!(
            meant("ip-10-0-0-111").unwrap_err().ends_with("; the nearest name is ip-10-0-0-11.ec2.internal")
        );
    }

    #[test]
    fn a_node_pool_is_nearest_to_its_bare_name() {
        let problem = unknown_name("no group", "apps", ["apis", "nodepool/apps"], "");
        assert_eq!((&*problem.cause, problem.status), ("no group; the nearest name is nodepool/apps", 2));
    }

    #[test]
    fn a_new_name_must_be_one_that_kubernetes_takes() {
        let names = ["freeze-2027.1", "Freeze", "a b", "-a", "a.", ""];
        assert_eq!(
            names.map(|name| new_object_name(name).is_ok()),
            [true, false, false, false, false, false]
        );
    }
}
