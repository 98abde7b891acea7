//! The benchmarks of docs/development/benchmarks.md. A missed target is printed, and is no error.

mod admission;
mod bulk;
mod commands;
mod copies;
mod demo;
mod drainers;
mod drains;
mod figures;
mod fleet;
mod functions;
pub mod nth;
mod objects;
mod production;
mod profile;
mod readers;
pub mod requests;
pub mod roll;
mod roll_loop;
mod snapshots;
mod storm;
mod sweeps;

use std::{path::PathBuf, process::Command, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use clap::ValueEnum;
use futures::{StreamExt, TryStreamExt, stream};
use offramp_core::InstanceId;
use offramp_sandbox::{
    Pace, Sandbox,
    kubernetes::{ControlPlane, Controllers, Delays},
    programs,
};
use serde_json::{Value, json};

use self::{drains::Peers, fleet::Fleet};

/// Added to each call in the runs that stand for Lambda's place in the network.
const ROUND_TRIP: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
enum Benchmark {
    /// Function start, and the size of binaries and zips
    Start,
    /// 110 pods, no PDB
    Pods,
    /// 5 pods under maxUnavailable: 1
    Pdb,
    /// From the last pod's end to CONTINUE
    Continue,
    /// The billed time of a blocked drain
    Blocked,
    /// From a notice, or a free place in the budget, until a replacement is asked for
    Admission,
    /// From the start of each command that steers until it has its effect
    Commands,
    /// Pods, pdb and continue with 20 ms added to each call, and what a sweep and a drain use
    Distant,
    /// 200 spot notices at once, with objects of real size, on each function's share of a core
    Storm,
    /// Rolls of 50 nodes, beside a tight loop and Karpenter's own drift (needs Go)
    Roll,
    /// From the message to the first eviction, among 3,000 nodes
    FirstEviction,
    /// 500 empty nodes among 3,000, under throttling
    Empty,
    /// One Health event that names 500 instances
    Health,
    /// Sweeps of 5,000 nodes and 50,000 pods of real size, without and with 1,000 finished records
    Sweep,
    /// 30 scrapes at once, on that cluster
    Exporter,
    /// check, status, history, explain and roll --dry-run on that cluster, beside kubectl get
    Reads,
    /// A sweep that starts 200 Rolls on that cluster
    ManyRolls,
    /// check and replay on 5,000 and 50,000 pods
    Snapshots,
    /// make demo, from an empty target folder
    Demo,
}

#[derive(clap::Args)]
pub struct Options {
    /// The benchmarks to run [default: all]
    names: Vec<Benchmark>,
    /// Runs of each slow measurement. Quick ones get five times as many
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// Divide the large clusters by this, for a trial
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=50))]
    shrink: u16,
    /// A binary of aws-node-termination-handler, to compare with
    #[arg(long, value_name = "PATH")]
    nth: Option<PathBuf>,
}

pub async fn run(options: Options) -> Result<()> {
    let mut names =
        if options.names.is_empty() { Benchmark::value_variants().to_vec() } else { options.names };
    names.sort();
    names.dedup();
    let needs_5000 = names.iter().any(|name| (Benchmark::Sweep..=Benchmark::ManyRolls).contains(name));
    if needs_5000 || names.contains(&Benchmark::Storm) {
        production::core_shares().context(
            "storm, sweep, exporter, reads and many-rolls cannot run here. Name others, as in BENCH='pods pdb'",
        )?;
    }
    let (runs, shrink) = (options.runs.into(), options.shrink.into());
    let nth = options.nth.map(nth::find).transpose()?;
    let nth = nth.as_deref();
    let (small, large) = names.split_at(names.partition_point(|name| *name < Benchmark::Storm));
    println!("Medians, with the lowest and the highest value and the number of runs.");
    // An old etcd has the API server decode every object for each consistent list.
    let etcd = Command::new(programs::kubernetes("etcd")?).arg("--version").output()?.stdout;
    println!("{}", String::from_utf8_lossy(&etcd).lines().next().unwrap_or_default());
    if nth.is_none() {
        println!("NTH is left out. To compare with it, give the path of its binary: make bench NTH=PATH");
    }

    if !small.is_empty() {
        let (plane, peers) =
            (Arc::new(ControlPlane::start(Controllers::On).await?), Peers::KubectlAnd { nth });
        for name in small {
            plane.reset().await?;
            let s = &installed(plane.clone()).await?;
            let result = match name {
                Benchmark::Start => functions::start(s, runs * 5).await,
                Benchmark::Pods => drains::many_pods(s, peers, runs).await,
                Benchmark::Pdb => drains::under_pdb(s, peers, runs).await,
                Benchmark::Continue => drains::last_pod_to_continue(s, runs * 5).await,
                Benchmark::Blocked => functions::blocked_hour(s).await,
                Benchmark::Admission => admission::run(s, runs).await,
                Benchmark::Commands => commands::run(s, runs).await,
                _ => distant(s, runs).await,
            };
            result.inspect_err(|_| println!("{}", s.report()))?;
        }
    }
    if large.contains(&Benchmark::Roll) {
        roll::run(shrink).await?;
    }
    if large.contains(&Benchmark::Storm) {
        storm::storms(runs, shrink).await?;
    }
    if large.iter().any(|name| (Benchmark::FirstEviction..=Benchmark::Health).contains(name)) {
        let s = &installed(Arc::new(ControlPlane::start(Controllers::Off).await?)).await?;
        among_3000(s, large, nth, runs, shrink).await.inspect_err(|_| println!("{}", s.report()))?;
    }
    if needs_5000 {
        figures::heading("A large cluster, with objects of real size");
        let (s, ids) = &production::start(5000 / shrink).await?;
        among_5000(s, &ids[0], large, runs, shrink).await.inspect_err(|_| println!("{}", s.report()))?;
    }
    if large.contains(&Benchmark::Snapshots) {
        snapshots::run(runs, shrink)?;
    }
    if large.contains(&Benchmark::Demo) {
        demo::run()?;
    }
    Ok(())
}

/// It comes last on its control plane, which stays distant.
async fn distant(s: &Sandbox, runs: usize) -> Result<()> {
    figures::heading(
        "distant: from here to the storm, 20 ms are added to each call to AWS and the API server",
    );
    s.plane.move_away(ROUND_TRIP).await?;
    s.aws.delay(ROUND_TRIP);
    functions::cost(s).await?;
    drains::many_pods(s, Peers::None, runs).await?;
    drains::last_pod_to_continue(s, runs * 3).await?;
    drains::under_pdb(s, Peers::None, runs).await
}

/// Busy nodes have one pod each: see `Fleet::first_eviction`.
async fn among_3000(
    s: &Sandbox,
    names: &[Benchmark],
    nth: Option<&std::path::Path>,
    runs: usize,
    shrink: usize,
) -> Result<()> {
    let mut fleet = Fleet::new(s, 250, 1..2);
    fleet.grow_to(2500 / shrink).await?;
    if names.contains(&Benchmark::Health) {
        bulk::health_event(&fleet, 500 / shrink).await?;
    }
    if names.contains(&Benchmark::Empty) {
        bulk::empty_nodes(&mut fleet, 500 / shrink).await?;
    }
    if names.contains(&Benchmark::FirstEviction) {
        fleet.grow_to(3000 / shrink).await?;
        figures::at_most("milliseconds", fleet.first_eviction(nth, runs * 3).await?, 150.0);
    }
    Ok(())
}

async fn among_5000(
    s: &Sandbox,
    id: &InstanceId,
    names: &[Benchmark],
    runs: usize,
    shrink: usize,
) -> Result<()> {
    // The commands and the exporter show what a sweep has found.
    s.sweep().await?;
    let without_records =
        if names.contains(&Benchmark::Sweep) { Some(sweeps::plain(s, runs).await?) } else { None };
    sweeps::add_records(s, 1000 / shrink).await?;
    if let Some(without_records) = without_records {
        sweeps::with_records(s, runs, &without_records).await?;
    }
    if names.contains(&Benchmark::Exporter) {
        readers::exporter(s, runs).await?;
    }
    if names.contains(&Benchmark::Reads) {
        readers::commands(s, &s.node_name(id), runs).await?;
    }
    if names.contains(&Benchmark::ManyRolls) {
        sweeps::with_rolls(s).await?;
    }
    Ok(())
}

async fn installed(plane: Arc<ControlPlane>) -> Result<Sandbox> {
    let sandbox = Sandbox::start(plane, Pace::Real).await?;
    sandbox.kubelet.set_delays(Delays::NONE);
    sandbox.install("").await?;
    // The benchmarks time Offramp's own work, so no pod is given time to settle.
    sandbox.set_policy(json!({"drain": {"settleTime": "0s"}})).await?;
    Ok(sandbox)
}

async fn create_all(s: &Sandbox, objects: impl Iterator<Item = Value>) -> Result<()> {
    stream::iter(objects)
        .map(Ok)
        .try_for_each_concurrent(32, async |object| s.api.create(object).await.map(drop))
        .await
}
