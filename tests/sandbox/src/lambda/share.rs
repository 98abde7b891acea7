//! The share of a core that Lambda gives each process of a function, as a quota of cgroup v1.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};

use crate::janitor::Janitor;

/// The memory that buys one whole core.
const MB_A_CORE: u32 = 1769;
const PERIOD_MICROSECONDS: u32 = 20_000;
/// Sixteen times an ordinary thread's weight. On Lambda, no control plane competes for a function's share.
const WEIGHT: &str = "16384";

pub struct CoreShare {
    pub memory_mb: u32,
    /// Owns a cgroup below this process's own, which holds one more for each process.
    janitor: Janitor,
}

impl CoreShare {
    /// Fails with the reason on a machine that cannot set a quota.
    pub fn bought_by(memory_mb: u32) -> Result<Self> {
        let janitor = own_cgroup().and_then(|own| Janitor::with_cgroups_under(&[own])).context(
            "cannot limit a function's processor time, which needs root on Linux with cgroup v1's cpu controller",
        )?;
        fs::write(janitor.cgroups()[0].join("cpu.shares"), WEIGHT)?;
        Ok(Self { memory_mb, janitor })
    }

    pub fn cores(&self) -> f64 {
        f64::from(self.memory_mb) / f64::from(MB_A_CORE)
    }

    pub(super) fn confine(&self, process: u32) -> Result<()> {
        let cgroup = self.janitor.cgroups()[0].join(process.to_string());
        fs::create_dir_all(&cgroup)?;
        for (file, value) in [
            ("cpu.cfs_period_us", PERIOD_MICROSECONDS),
            ("cpu.cfs_quota_us", PERIOD_MICROSECONDS * self.memory_mb / MB_A_CORE),
            ("cgroup.procs", process),
        ] {
            let path = cgroup.join(file);
            fs::write(&path, value.to_string())
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }
}

fn own_cgroup() -> Result<PathBuf> {
    let hierarchies = fs::read_to_string("/proc/self/cgroup").context("this system has no cgroups")?;
    let of_cpu = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let has_cpu = controllers.split(',').any(|name| name == "cpu");
        has_cpu.then(|| PathBuf::from(format!("/sys/fs/cgroup/{controllers}{path}")))
    };
    let cgroup = hierarchies.lines().find_map(of_cpu).context("no v1 hierarchy has that controller")?;
    ensure!(cgroup.join("cpu.cfs_quota_us").exists(), "{} has no cpu.cfs_quota_us", cgroup.display());
    Ok(cgroup)
}
