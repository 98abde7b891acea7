//! What would hold up a drain, found before there is one.

mod coverage;
mod findings;
#[cfg(test)]
pub mod fixtures;
mod gaps;
pub mod groups;
mod inventory;
mod next;
mod report;
mod risks;
mod room;
#[cfg(test)]
mod tests;
mod verdicts;
mod volumes;

mod workloads;

use offramp_core::kubernetes::{Node, live_nodes};

pub use findings::DrainCheck;
pub use gaps::unlisted_nodes;
pub use inventory::GroupInventory;
#[cfg(feature = "aws")]
pub use inventory::assumed_in_service;
pub use report::{Finding, Kind, Report, Risk};
pub use room::unmodelled_constraints;
pub use verdicts::{Elsewhere, assumed, key_of};
pub use volumes::Storage;
pub use workloads::{UnderDeadline, WorkloadForecast};

use crate::{
    exit::Problem,
    input::names::{full_node_name, names_of},
};

/// Returns the nodes with these names or instance ids, or all nodes if none is given.
pub fn by_name<'a>(names: &[String], nodes: &'a [Node]) -> Result<Vec<&'a Node>, Problem> {
    let in_full = |name: &String| full_node_name(name, nodes.iter().flat_map(names_of));
    let (names, live) = (names.iter().map(in_full).collect::<Result<Vec<_>, _>>()?, live_nodes(nodes));
    let goes_by = |node: &Node, name: &str| {
        let serves = |id: &offramp_core::InstanceId| id.as_str() == name && live[id].name == node.name;
        node.name == name || node.instance.as_ref().is_some_and(serves)
    };
    Ok(nodes.iter().filter(|node| names.is_empty() || names.iter().any(|name| goes_by(node, name))).collect())
}
