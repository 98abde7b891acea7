//! The requests that fail while a real node is retired, by Offramp and by its peers.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ValueEnum;
use futures::{StreamExt, TryStreamExt, stream};
use offramp_sandbox::traffic::{BEDS_AT_ONCE, Cause, Drainer, Findings, Tally, Trial, Workload};

use super::figures::at_most;

#[derive(clap::Args)]
pub struct Options {
    /// The causes to run [default: all]
    causes: Vec<Cause>,
    /// Run only these workloads, with no other on their node [default: all]
    #[arg(long, value_delimiter = ',')]
    workloads: Vec<Workload>,
    /// Runs of each trial, whose requests are added up
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// A binary of aws-node-termination-handler, to compare with
    #[arg(long, value_name = "PATH")]
    nth: Option<PathBuf>,
}

fn or_all<T: ValueEnum>(chosen: Vec<T>) -> Vec<T> {
    if chosen.is_empty() { T::value_variants().to_vec() } else { chosen }
}

/// The trials behind one row: Offramp's, kubectl's, and NTH's unless it is left out or has no such cause.
fn row(cause: Cause, workload: Workload, chosen: &[Workload], nth: Option<&PathBuf>) -> [Option<Trial>; 3] {
    let trial = |drainer, sets_of: Cause| {
        let set = sets_of.workload_sets().into_iter().find(|set| set.contains(&workload))?;
        Some(Trial { drainer, workloads: set.iter().copied().filter(|it| chosen.contains(it)).collect() })
    };
    // The peers never back out, so one crash cannot hide the other from them.
    let nth = nth
        .filter(|_| cause != Cause::Roll)
        .and_then(|it| trial(Drainer::Nth(cause, it.clone()), Cause::Hook));
    [trial(Drainer::Offramp(cause), cause), trial(Drainer::Kubectl, Cause::Hook), nth]
}

pub async fn run(options: Options) -> Result<()> {
    let (causes, workloads) = (or_all(options.causes), or_all(options.workloads));
    let nth = options.nth.map(super::nth::find).transpose()?;
    let row = |cause, workload| row(cause, workload, &workloads, nth.as_ref());
    let mut trials = Vec::new();
    for trial in causes.iter().flat_map(|cause| workloads.iter().flat_map(|it| row(*cause, *it))).flatten() {
        if !trials.contains(&trial) {
            trials.push(trial);
        }
    }
    let runs = usize::from(options.runs);
    println!("{} trials, a few at a time. Each takes two or three minutes.", trials.len() * runs);
    let results: Vec<(Trial, Findings)> = stream::iter(std::iter::repeat_n(trials, runs).flatten())
        .map(|trial| tokio::task::spawn_blocking(move || trial.run().map(|findings| (trial, findings))))
        .map(async |running| running.await.context("a trial panicked")?)
        .buffer_unordered(BEDS_AT_ONCE)
        .try_collect()
        .await?;

    println!("Failed and sent requests, and the longest time in which all failed.");
    if nth.is_none() {
        println!(
            "NTH is left out. To compare with it, give the path of its binary: make bench-nodes NTH=PATH"
        );
    }
    let total = |trial: Option<Trial>, workload| {
        let runs = results.iter().filter(|(run, _)| Some(run) == trial.as_ref());
        let tallies = runs.filter_map(|(_, findings)| Some(findings.of(workload)?.requests));
        trial.is_some().then(|| tallies.sum::<Tally>())
    };
    for cause in causes {
        let totals = |workload| row(cause, workload).map(|trial| total(trial, workload));
        println!("\n{cause:34}{:20}{:20}NTH", "Offramp", "kubectl drain");
        for workload in &workloads {
            let [offramp, kubectl, nth] =
                totals(*workload).map(|cell| cell.map_or("-".into(), |it| it.to_string()));
            println!("  {:32}{offramp:20}{kubectl:20}{nth}", workload.title());
        }
        if workloads.contains(&Workload::NoPreStop)
            && let [Some(offramp), Some(kubectl), _] = totals(Workload::NoPreStop)
        {
            at_most("failed with no preStop, against kubectl", offramp.failed as f64, kubectl.failed as f64);
        }
    }
    Ok(())
}
