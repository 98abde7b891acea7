//! Runs a sandbox to play with, the benchmarks or the soak.

mod bench;
mod soak;
mod trial;

use clap::Parser;
use offramp_sandbox::playground::{self, Start};

/// Offramp's deployed system, on loopback.
#[derive(Parser)]
enum Command {
    /// Leave a sandbox running until Ctrl-C
    Run {
        /// Start with a cluster in which Offramp is not installed
        #[arg(long)]
        fresh: bool,
    },
    /// Measure the functions beside kubectl drain and a tight loop
    Bench(bench::Options),
    /// Count the requests that fail on real nodes, beside kubectl drain. Needs root on Linux
    BenchNodes(bench::requests::Options),
    /// Retire one real node under traffic, and print what was measured as JSON
    #[command(hide = true)]
    Trial { json: String },
    /// Retire many nodes while functions are killed and the API server restarts
    Soak(soak::Options),
}

fn main() -> anyhow::Result<()> {
    let command = Command::parse();
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(async {
        match command {
            Command::Run { fresh } => {
                playground::run(if fresh { Start::Fresh } else { Start::Installed }).await
            }
            Command::Bench(options) => bench::run(options).await,
            Command::BenchNodes(options) => bench::requests::run(options).await,
            Command::Trial { json } => trial::run(serde_json::from_str(&json)?).await,
            Command::Soak(options) => soak::run(options).await,
        }
    });
    // Otherwise it would wait for a pending read of standard input.
    runtime.shutdown_background();
    result
}
