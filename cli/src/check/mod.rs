//! `offramp check`: what would hold up a drain, found before there is one.

mod findings;
#[cfg(test)]
pub mod fixtures;
pub mod groups;
#[cfg(test)]
mod tests;
mod view;
mod volumes;

use std::path::PathBuf;

use anyhow::Result;
use offramp_core::objects::Node;

pub use findings::{Report, Scene};
pub use volumes::Storage;

use crate::{
    exit::{Exit, Problem},
    instances::live_nodes,
    snapshot,
    terminal::Terminal,
};

#[derive(clap::Args)]
#[command(after_help = "Changes nothing. Exits 1 if a drain would be blocked; warnings alone exit 0.")]
pub struct Args {
    /// Node names or instance ids [default: every node]
    #[arg(value_name = "NODE")]
    pub nodes: Vec<String>,

    /// Only the nodes of this Auto Scaling group, managed node group or Karpenter NodePool
    #[arg(long, conflicts_with = "nodes")]
    pub group: Option<String>,

    /// Read a dump from `kubectl get -o json` or `-o yaml` in place of a cluster (- for standard input)
    #[arg(long, value_name = "FILE")]
    #[cfg_attr(feature = "aws", arg(conflicts_with = "Connection"))]
    #[cfg_attr(not(feature = "aws"), arg(required = true))]
    snapshot: Vec<PathBuf>,

    #[cfg(feature = "aws")]
    #[command(flatten)]
    pub connection: crate::cluster::Connection,
}

pub fn run(args: &Args, terminal: &Terminal) -> Result<Exit> {
    #[cfg(feature = "aws")]
    if args.snapshot.is_empty() {
        return crate::block_on(crate::cluster::check(args, terminal));
    }
    let dump = snapshot::read(&args.snapshot)?;
    if dump.pods.is_empty() && (dump.volumes.is_empty() || dump.nodes.is_empty()) {
        let fix = format!("make it with: {}", snapshot::COMMAND);
        return Err(Problem::misuse("the snapshot has no pods, so there is nothing to check", fix).into());
    }
    if dump.pdbs.is_empty() {
        terminal.warn(format!(
            "the snapshot has no PDBs; if the cluster has, make it with: {}",
            snapshot::COMMAND
        ));
    }
    let now = dump.latest_change();
    let unchecked = dump.lacks_for_volumes().map(|lacking| {
        format!(
            "volumes could not be checked, as the snapshot has no {lacking}; make it with: {}",
            snapshot::COMMAND
        )
    });
    let mut nodes = dump.nodes;
    // A dump of pods and PDBs alone still says which nodes there are.
    let listed: std::collections::BTreeSet<_> = nodes.iter().map(|node| node.name.clone()).collect();
    let named: std::collections::BTreeSet<_> = dump.pods.iter().filter_map(|pod| pod.node.clone()).collect();
    nodes.extend(named.difference(&listed).map(|name| Node { name: name.clone(), ..Node::default() }));
    let chosen = match &args.group {
        Some(group) => groups::require_members(group, &nodes, groups::labelled(group, &nodes))?,
        None => by_name(&args.nodes, &nodes)?,
    };
    let policy = dump.policy.unwrap_or_default();
    let scene = Scene {
        pods: &dump.pods,
        pdbs: &dump.pdbs,
        storage: Storage::new(&dump.volumes, &nodes),
        policy: &policy,
        group: args.group.as_deref(),
        now,
    };
    show(&Report { unchecked: unchecked.into_iter().collect(), ..scene.check(&chosen) }, terminal)
}

/// All nodes if no name is given.
pub fn by_name<'a>(names: &[String], nodes: &'a [Node]) -> Result<Vec<&'a Node>, Problem> {
    let live = live_nodes(nodes);
    let goes_by = |node: &Node, name: &String| {
        let serves = |id: &offramp_core::InstanceId| id.as_str() == name && live[id].name == node.name;
        node.name == *name || node.instance.as_ref().is_some_and(serves)
    };
    if let Some(name) = names.iter().find(|name| !nodes.iter().any(|node| goes_by(node, name))) {
        return Err(no_such_node(name));
    }
    Ok(nodes.iter().filter(|node| names.is_empty() || names.iter().any(|name| goes_by(node, name))).collect())
}

pub fn no_such_node(name: &str) -> Problem {
    Problem::misuse(
        format!("there is no node {name}"),
        "give a name from `kubectl get nodes`, or an instance id",
    )
}

pub fn show(report: &Report, terminal: &Terminal) -> Result<Exit> {
    terminal.show(report, |page| report.draw(page))?;
    Ok(if report.findings.is_empty() { Exit::Fine } else { Exit::Finding })
}
