//! Runs a sandbox to play with, the benchmarks or the soak.

mod playground;

fn main() -> anyhow::Result<()> {
    tokio::runtime::Runtime::new()?.block_on(playground::run())
}
