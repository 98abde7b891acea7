//! `offramp replay`: the real engine on a simulated cluster and account, and a virtual clock.

mod assumptions;
mod drawing;
#[cfg(feature = "aws")]
mod live;
mod run;
mod script;
mod services;
mod stage;
mod story;
mod timeline;

use std::path::PathBuf;

use anyhow::{Context, Result};
use offramp_core::kubernetes::Node;

use crate::{
    check::GroupInventory,
    exit::Exit,
    input::{
        self, Input, USUAL_MIB, events,
        samples::{SAMPLES, Sample},
        snapshot,
    },
    terminal::{Line, Terminal, Tone},
};
use script::Script;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  offramp replay spot-interruption
  offramp replay health-retirement --bad-image
  aws sqs receive-message --queue-url URL | offramp replay -
  offramp replay scale-in --snapshot dump.json --node NAME --policy policy.yaml")]
pub struct Args {
    /// Files of events, - for standard input, or the names of built-in samples
    #[arg(value_name = "FILE", required_unless_present = "list")]
    sources: Vec<PathBuf>,

    /// List the built-in samples
    #[arg(long, conflicts_with_all = ["sources", "policy", "snapshot"])]
    list: bool,

    /// Use this RetirementPolicy, as YAML or JSON
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,

    /// Simulate the cluster in this dump from `kubectl get` or `kubectl cluster-info dump` (can be repeated)
    #[arg(long, value_name = "FILE")]
    snapshot: Vec<PathBuf>,

    /// Aim the events at this node of the snapshot, by name or instance id
    #[arg(long, value_name = "NAME", requires = "snapshot")]
    node: Option<String>,

    /// Let new nodes join, but no workload's pod become Ready on them
    #[arg(long)]
    #[cfg_attr(feature = "aws", arg(conflicts_with = "live"))]
    bad_image: bool,

    #[cfg(feature = "aws")]
    #[command(flatten)]
    live: live::Args,
}

#[cfg(feature = "aws")]
impl Args {
    pub fn is_live(&self) -> bool {
        self.live.live
    }
}

#[cfg(feature = "aws")]
pub async fn run_live(args: Args, terminal: &Terminal) -> Result<Exit> {
    live::run(args.live, events::read(&args.sources)?, terminal).await
}

pub fn run(args: Args, terminal: &Terminal) -> Result<Exit> {
    if args.list {
        list_samples(terminal)?;
        return Ok(Exit::Fine);
    }
    let mut script = Script::of(events::read(&args.sources)?)?;
    let policy = args.policy.map(|path| input::policy::read(&Input::read(&path, USUAL_MIB)?)).transpose()?;
    let snapshot = (!args.snapshot.is_empty()).then(|| snapshot::read(&args.snapshot)).transpose()?;
    if let Some(snapshot) = &snapshot {
        script = script.aimed_at(snapshot, args.node.as_deref())?;
    }
    let in_force = policy.as_ref().or(snapshot.as_ref().and_then(|snapshot| snapshot.policy.as_ref()));
    let instances = script.instances();
    let aimed_at = |node: &&Node| node.instance.as_ref().is_some_and(|id| instances.contains(&id));
    let nodes: Vec<_> = snapshot.iter().flat_map(|snapshot| &snapshot.nodes).filter(aimed_at).collect();
    snapshot.iter().flat_map(|snapshot| assumptions::of(snapshot, &nodes)).for_each(|gap| terminal.warn(gap));
    if let Some(policy) = in_force {
        if let Some(gap) = GroupInventory::of_snapshot().unmatched(policy, &nodes) {
            terminal.warn(gap);
        } else if snapshot.is_none() && policy.overrides.iter().any(|it| !it.tags.is_empty()) {
            terminal.warn(
                "the simulated instances lack your AWS tags, so overrides that select by them do not apply",
            );
        }
    }
    let story = offramp_sim::world::block_on(run::play(&script, snapshot, policy, args.bad_image))
        .context("cannot start the simulation")?;
    terminal.show(&story, |page| drawing::draw(&story, page))?;
    Ok(if story.has_malformed_events() { Exit::Finding } else { Exit::Fine })
}

fn list_samples(terminal: &Terminal) -> Result<()> {
    terminal.show(&SAMPLES, |page| {
        let row = |sample: &Sample| vec![Line::toned(Tone::Accent, sample.name), sample.description.into()];
        page.table(&["SAMPLE", "WHAT HAPPENS"], SAMPLES.iter().map(row));
    })
}
