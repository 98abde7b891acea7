//! A process group and a scratch folder that cannot outlive their owner.
//!
//! A shell waits on a pipe from this process. However we end, by a drop, a panic, Ctrl-C or SIGKILL, the pipe
//! closes, and the shell kills the group and removes the folder.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    net::TcpListener,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result};

/// A cgroup can be removed only once its processes have ended, and a frozen one's do not end.
const CLEAN_UP: &str = r#"read -r _; kill -s KILL -- "-$1"; folder=$2; shift 2
    for cgroup; do
        for _ in $(seq 300); do
            [ -d "$cgroup" ] || break
            find "$@" -name freezer.state | while read -r state; do echo THAWED >"$state"; done
            find "$cgroup" -depth -type d -exec rmdir {} + || sleep 0.2
        done
    done
    rm -rf "$folder" || { sleep 1; rm -rf "$folder"; }"#;

pub struct Janitor {
    folder: PathBuf,
    cgroups: Vec<PathBuf>,
    /// Keeps the group's id taken for as long as it is not reaped.
    leader: Child,
    shell: Child,
}

impl Janitor {
    pub fn new() -> Result<Self> {
        Self::with_cgroups_under(&[])
    }

    /// It also makes a cgroup, named as its folder, under each of these, and removes it with all below it.
    pub fn with_cgroups_under(parents: &[PathBuf]) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("offramp-sandbox-").tempdir()?;
        let name = folder.path().file_name().context("the folder has no name")?;
        let cgroups: Vec<_> = parents.iter().map(|parent| parent.join(name)).collect();
        let leader = waiting_on_pipe("cat").spawn()?;
        let shell = waiting_on_pipe("sh")
            .args(["-c", CLEAN_UP, "janitor", &leader.id().to_string()])
            .arg(folder.path())
            .args(&cgroups)
            .spawn()?;
        let janitor = Self { folder: folder.keep(), cgroups, leader, shell };
        for cgroup in &janitor.cgroups {
            std::fs::create_dir(cgroup).with_context(|| format!("cannot make {}", cgroup.display()))?;
        }
        Ok(janitor)
    }

    pub fn cgroups(&self) -> &[PathBuf] {
        &self.cgroups
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The processor seconds that the group's living processes and this one have used, by program. Empty
    /// without Linux's `/proc`.
    pub fn processor_seconds(&self) -> BTreeMap<String, f64> {
        const TICKS_A_SECOND: f64 = 100.0;
        let used = |entry: std::fs::DirEntry| {
            let stat = std::fs::read_to_string(entry.path().join("stat")).ok()?;
            let ((id, name), rest) =
                stat.rsplit_once(") ").and_then(|(head, rest)| Some((head.split_once(" (")?, rest)))?;
            let field = |index| rest.split(' ').nth(index)?.parse::<u32>().ok();
            let is_ours = field(2)? == self.leader.id() || id.parse() == Ok(std::process::id());
            is_ours.then_some((name.to_owned(), f64::from(field(11)? + field(12)?) / TICKS_A_SECOND))
        };
        let processes = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let mut seconds = BTreeMap::new();
        for (name, time) in
            processes.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).filter_map(used)
        {
            *seconds.entry(name).or_default() += time;
        }
        seconds
    }

    /// A command in the group. It inherits no variable, and so no credentials, proxy or kubeconfig.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.process_group(self.leader.id().cast_signed()).stdin(Stdio::null());
        command.env_clear().env("HOME", &self.folder).current_dir(&self.folder);
        command
    }
}

fn waiting_on_pipe(program: &str) -> Command {
    let mut command = Command::new(program);
    // A group of its own keeps the terminal's Ctrl-C away from it.
    command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    command
}

impl Drop for Janitor {
    fn drop(&mut self) {
        // Waiting closes the pipe first.
        let _ = self.shell.wait();
        let _ = self.leader.wait();
    }
}

/// For servers that must be told their port. It lies below the range that outgoing connections take theirs
/// from, so it stays free while its server restarts.
pub fn free_port() -> Result<u16> {
    std::iter::repeat_with(|| fastrand::u16(15_000..32_000))
        .take(200)
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .context("no loopback port is free")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_processes_and_its_folder_end_with_it() {
        let janitor = Janitor::new().unwrap();
        let folder = janitor.folder().to_owned();
        let mut sleeper = janitor.command("/bin/sleep").arg("600").spawn().unwrap();
        drop(janitor);
        assert!(!sleeper.wait().unwrap().success());
        assert!(!folder.exists());
    }
}
