//! `offramp check`: what would hold up a drain, found before there is one.

use std::path::PathBuf;

use anyhow::Result;
use offramp_core::kubernetes::Node;

#[cfg(feature = "aws")]
use crate::connection::{Connection, known_pools, live_check};
use crate::{
    check::{DrainCheck, Elsewhere, GroupInventory, Report, Storage, by_name, groups, unlisted_nodes},
    exit::{Exit, Problem},
    input::snapshot,
    terminal::Terminal,
};

#[derive(clap::Args)]
#[command(
    after_help = "Changes nothing. Exits 1 if a drain would be blocked, or if part of the cluster could not be seen. Warnings alone exit 0."
)]
pub struct Args {
    /// Node names or instance ids [default: every node]
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,

    /// Only the nodes of this Auto Scaling group, managed node group or Karpenter NodePool
    #[arg(long, conflicts_with = "nodes", value_parser = crate::input::names::bare_pool_name)]
    group: Option<String>,

    /// Read a dump from `kubectl get` or `kubectl cluster-info dump` in place of a cluster (a file, a directory, or - for standard input)
    #[arg(long, value_name = "FILE")]
    #[cfg_attr(feature = "aws", arg(conflicts_with = "Connection"))]
    #[cfg_attr(not(feature = "aws"), arg(required = true))]
    snapshot: Vec<PathBuf>,

    #[cfg(feature = "aws")]
    #[command(flatten)]
    connection: Connection,
}

#[cfg(feature = "aws")]
impl Args {
    pub fn is_live(&self) -> bool {
        self.snapshot.is_empty()
    }
}

#[cfg(feature = "aws")]
pub async fn run_live(args: &Args, terminal: &Terminal) -> Result<Exit> {
    let session = args.connection.open().await?;
    let nodes = session.nodes().await?;
    let (selected, partial) = match &args.group {
        Some(group) => {
            let (members, partial) = live_check::members(&session, group, nodes, terminal).await?;
            if members.is_empty() {
                known_pools::require_bare_name(&session, group).await?;
            }
            (groups::require_members(group, nodes, members)?, partial)
        }
        None => (by_name(&args.nodes, nodes)?, false),
    };
    let visible = session.visible_policy(terminal).await?;
    let policy = visible.clone().unwrap_or_default();
    let mut inventory = session.inventory_for_overrides(&policy, &selected).await;
    if let Some(group) = args.group.as_ref().filter(|_| partial) {
        inventory
            .recorded
            .extend(selected.iter().filter_map(|node| Some((node.instance.clone()?, group.clone()))));
    }
    let mut report = live_check::report(&session, &selected, &policy, &inventory).await?;
    if visible.is_none() {
        report.lacks(
            "the policy could not be read, so its rules were not checked; ask for the role offramp-viewer",
        );
    }
    if partial {
        report.lacks(
            "the group may have more nodes than Offramp's records name; give AWS credentials that may describe it, \
             or leave out --group",
        );
    }
    show(&report, terminal)
}

pub fn run(args: &Args, terminal: &Terminal) -> Result<Exit> {
    let dump = snapshot::read(&args.snapshot)?;
    if dump.pods.iter().all(|pod| pod.node.is_none()) && (dump.volumes.is_empty() || dump.nodes.is_empty()) {
        let fix = format!("make it with: {}", snapshot::COMMAND);
        let cause = "the snapshot has no pods on any node, so there is nothing to check";
        return Err(Problem::misuse(cause, fix).into());
    }
    // A dump of pods and PDBs alone still says which nodes there are.
    let mut unlisted = unlisted_nodes(&dump);
    let by_name_alone = unlisted.iter().map(|name| Node { name: (*name).clone(), ..Node::default() });
    let nodes: Vec<_> = dump.nodes.iter().cloned().chain(by_name_alone).collect();
    let selected = match &args.group {
        Some(group) => groups::require_members(group, &nodes, groups::labelled(group, &nodes))?,
        None => by_name(&args.nodes, &nodes)?,
    };
    unlisted.retain(|name| args.nodes.is_empty() || selected.iter().any(|node| node.name == **name));
    let policy = dump.policy.clone().unwrap_or_default();
    let check = DrainCheck {
        pods: &dump.pods,
        pdbs: &dump.pdbs,
        storage: Storage::new(&dump.volumes, &nodes),
        elsewhere: Elsewhere { nodes: &nodes, owners: Some(&dump.owners), volumes: &dump.volumes },
        policy: &policy,
        inventory: &GroupInventory::of_snapshot(),
        now: dump.latest_change(),
    };
    let mut report = check.check(&selected);
    report.add_gaps_of(&dump, &selected, &unlisted);
    report.assumed = report
        .assumed
        .map(|it| format!("{it}, which the snapshot lacks; make it with: {}", snapshot::COMMAND));
    // The process is about to end, and freeing a large cluster's objects one by one would only delay that.
    std::mem::forget((dump.pods, dump.pdbs, dump.deployments, dump.owners));
    show(&report, terminal)
}

fn show(report: &Report, terminal: &Terminal) -> Result<Exit> {
    terminal.show(report, |page| report.draw(page))?;
    Ok(if report.passes() { Exit::Fine } else { Exit::Finding })
}
