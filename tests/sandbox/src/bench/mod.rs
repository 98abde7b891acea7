//! The benchmarks of docs/performance.md. A missed target is printed, and is no error.

mod drainers;
mod drains;
mod figures;
mod fleet;
mod functions;
mod profile;
mod storm;

use std::sync::Arc;

use anyhow::Result;
use clap::ValueEnum;
use futures::{StreamExt, TryStreamExt, stream};
use offramp_sandbox::{
    Pace, Sandbox,
    kubernetes::{ControlPlane, Controllers},
};
use serde_json::Value;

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
    /// 200 spot notices at once, beside 50 blocked drains
    Storm,
    /// From the message to the first eviction, among 3,000 nodes
    FirstEviction,
    /// Sweeps of 500 and of 5,000 nodes, and the first eviction among 50,000 pods
    Sweep,
    /// 500 empty nodes among 3,000, under throttling
    Empty,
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
}

pub async fn run(options: Options) -> Result<()> {
    let mut names =
        if options.names.is_empty() { Benchmark::value_variants().to_vec() } else { options.names };
    names.sort();
    names.dedup();
    let (runs, shrink) = (options.runs.into(), options.shrink.into());
    let (small, large) = names.split_at(names.partition_point(|name| *name < Benchmark::Storm));
    println!("Medians, with the lowest and the highest value and the number of runs.");

    if !small.is_empty() {
        let plane = Arc::new(ControlPlane::start(Controllers::On).await?);
        for name in small {
            plane.reset().await?;
            let s = &installed(plane.clone()).await?;
            let result = match name {
                Benchmark::Start => functions::start(s, runs * 5).await,
                Benchmark::Pods => drains::many_pods(s, runs).await,
                Benchmark::Pdb => drains::under_pdb(s, runs).await,
                Benchmark::Continue => drains::last_pod_to_continue(s, runs * 5).await,
                _ => functions::blocked_hour(s).await,
            };
            result.inspect_err(|_| println!("{}", s.report()))?;
        }
    }
    if large.contains(&Benchmark::Storm) {
        storm::storms(runs, shrink).await?;
    }
    let without_controllers =
        async || installed(Arc::new(ControlPlane::start(Controllers::Off).await?)).await;
    if large.iter().any(|name| matches!(name, Benchmark::FirstEviction | Benchmark::Empty)) {
        let s = &without_controllers().await?;
        fleet::among_3000(s, large, runs, shrink).await.inspect_err(|_| println!("{}", s.report()))?;
    }
    if large.contains(&Benchmark::Sweep) {
        let s = &without_controllers().await?;
        fleet::sweeps(s, runs, shrink).await.inspect_err(|_| println!("{}", s.report()))?;
    }
    Ok(())
}

async fn installed(plane: Arc<ControlPlane>) -> Result<Sandbox> {
    let sandbox = Sandbox::start(plane, Pace::Real).await?;
    // What `offramp manifest` prints, without a release build of the command.
    let mut objects: Vec<_> =
        include_str!("../../../../infra/kubernetes/offramp.yaml").split("\n---\n").collect();
    if !sandbox.has_admission_policies().await? {
        objects.retain(|object| !object.contains("\nkind: ValidatingAdmissionPolicy"));
    }
    sandbox.apply_manifest(&objects.join("\n---\n")).await?;
    Ok(sandbox)
}

async fn create_all(s: &Sandbox, objects: impl Iterator<Item = Value>) -> Result<()> {
    stream::iter(objects)
        .map(Ok)
        .try_for_each_concurrent(32, async |object| s.api.create(object).await.map(drop))
        .await
}
