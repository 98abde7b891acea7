//! What a newcomer waits for.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use offramp_sandbox::programs;

use super::figures::{at_most, heading, show};

pub fn run() -> Result<()> {
    heading("demo: make demo in an empty target folder, two jobs at a time, with the crates downloaded");
    let target = tempfile::tempdir()?;
    let mut shell = Command::new("bash");
    shell.args(["-c", "TIMEFORMAT='%R %U %S'; time make demo"]).current_dir(programs::repository());
    shell.env("CARGO_TARGET_DIR", target.path()).env("CARGO_BUILD_JOBS", "2").env("LC_ALL", "C");
    let output = shell.output()?;
    let log = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "make demo failed:\n{log}");
    let times =
        log.lines().last().unwrap_or_default().split(' ').map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    let [elapsed, user, system] = times.try_into().ok().context("bash did not print its times")?;
    show("processor time", "s", [user + system]);
    at_most("seconds", elapsed, 120.0);
    Ok(())
}
