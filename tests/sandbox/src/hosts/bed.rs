//! The namespaces that hold a control plane, its hosts and the functions, with no route out.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use super::{BRIDGE, CLIENT, script};
use crate::{janitor::Janitor, programs};

/// The bed's folder, in the environment of what runs in one.
pub(super) const BED: &str = "OFFRAMP_BED";

pub fn is_in_bed() -> bool {
    env::var_os(BED).is_some()
}

/// This process's cgroup in each hierarchy. It fails with the reason on a machine that cannot have real hosts.
pub fn own_cgroups() -> Result<Vec<PathBuf>> {
    let check = Command::new(script("check.sh")).arg("--cgroups").output()?;
    ensure!(check.status.success(), "{}", String::from_utf8_lossy(&check.stderr).trim());
    Ok(String::from_utf8(check.stdout)?.lines().map(Into::into).collect())
}

/// Runs a program in a new bed, and returns what it printed.
///
/// Processes, mounts and links end with the namespaces. The janitor ends those and removes the cgroups and files.
pub fn run_in_bed(program: &Path, arguments: &[&str]) -> Result<String> {
    let janitor = Janitor::with_cgroups_under(&own_cgroups()?)?;
    // A bed can download nothing.
    programs::installed("hosts")?;
    programs::kubernetes("kubelet").context("real hosts need it beside the control plane's programs")?;

    let cgroups: Vec<_> = janitor.cgroups().iter().map(|cgroup| cgroup.to_string_lossy()).collect();
    let mut bed = janitor.command("unshare");
    bed.args(["--net", "--mount", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"]);
    bed.arg(script("bed.sh")).arg(program).args(arguments);
    let kept = ["PATH", "KUBEBUILDER_ASSETS", "TOOLS_DIR", "OFFRAMP_FUNCTIONS_DIR"];
    bed.envs(kept.into_iter().filter_map(|name| Some((name, env::var_os(name)?))));
    bed.env("CGROUPS", cgroups.join("\n")).env("APP", programs::built("offramp-sandbox-app")?);
    bed.env("BRIDGE", BRIDGE.to_string()).env("CLIENT", CLIENT.to_string());
    let output = bed.stderr(Stdio::piped()).output().context("cannot start a bed")?;
    ensure!(
        output.status.success(),
        "the bed ended with {}:\n{}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}
