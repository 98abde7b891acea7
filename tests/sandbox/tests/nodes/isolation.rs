//! A bed leaves the machine as it found it, and says so plainly where it cannot run.

use std::{
    fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};
use offramp_sandbox::{
    hosts::own_cgroups,
    programs,
    sync::until,
    traffic::{Drainer, Trial, Workload, room_for_bed},
};

const CHECK: &str = include_str!("../../hosts/check.sh");

/// What a kubelet, kube-proxy or containerd would change, left to itself.
fn machine_state() -> Result<String> {
    const LOOK: &str = "cat /proc/self/mountinfo; hostname; ip -brief link; ip route
        ls -d /var/lib/kubelet /var/lib/cni /var/log/pods /run/netns/* /sys/fs/cgroup/*/kubepods
        grep . /sys/module/nf_conntrack/parameters/hashsize; cd /proc/sys
        grep . vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops kernel/keys/root_max* \
            net/ipv4/ip_forward net/ipv4/icmp_ratemask net/netfilter/nf_conntrack_max";
    Ok(String::from_utf8(Command::new("sh").args(["-c", LOOK]).output()?.stdout)?)
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// The command lines of the processes that are in a cgroup of this name, or work in a folder of this name.
fn processes_of(bed: &str) -> Vec<String> {
    let command = |process: PathBuf| {
        let read = |file| fs::read_to_string(process.join(file)).unwrap_or_default();
        let folder = fs::read_link(process.join("cwd")).unwrap_or_default();
        (read("cgroup").contains(bed) || folder.to_string_lossy().contains(bed)).then(|| read("cmdline"))
    };
    entries(Path::new("/proc")).into_iter().filter_map(command).collect()
}

#[test]
#[ignore = "needs root: make test-nodes"]
fn a_bed_changes_nothing_outside_and_is_gone_after_a_sigkill() -> Result<()> {
    let _room = room_for_bed(1)?;
    tokio::runtime::Runtime::new()?.block_on(async {
        let (parents, before, scratch) = (own_cgroups()?, machine_state()?, tempfile::tempdir()?);
        let trial =
            serde_json::to_string(&Trial { drainer: Drainer::Kubectl, workloads: vec![Workload::Single] })?;
        let mut owner = tokio::process::Command::new(programs::built("offramp-sandbox")?);
        let mut owner =
            owner.args(["trial", &trial]).env("TMPDIR", scratch.path()).kill_on_drop(true).spawn()?;
        let bed = until("a server in a container", async || {
            ensure!(owner.try_wait()?.is_none(), "the trial ended early");
            let bed = entries(scratch.path()).pop().and_then(|it| Some(it.file_name()?.to_str()?.to_owned()));
            Ok(bed.filter(|bed| processes_of(bed).iter().any(|command| command.contains("--listen-after"))))
        })
        .await?;
        let cgroups: Vec<_> = parents.iter().map(|parent| parent.join(&bed)).collect();
        assert!(cgroups.iter().all(|cgroup| cgroup.is_dir()));
        assert!(processes_of(&bed).iter().any(|command| command.contains("kube-apiserver")));
        assert_eq!(machine_state()?, before);

        owner.kill().await?;
        until("its files, cgroups and processes to go", async || {
            let is_left = !entries(scratch.path()).is_empty() || cgroups.iter().any(|cgroup| cgroup.exists());
            Ok((!is_left && processes_of(&bed).is_empty()).then_some(()))
        })
        .await?;
        assert_eq!(machine_state()?, before);
        Ok(())
    })
}

fn refusal(command: &mut Command) -> Result<String> {
    let output = command.current_dir("/").output()?;
    ensure!(!output.status.success(), "it was not refused");
    Ok(String::from_utf8(output.stderr)?)
}

#[test]
#[ignore = "needs root: make test-nodes"]
fn without_root_or_cgroup_v1_the_reason_is_given() -> Result<()> {
    const NOBODY: u32 = 65534;
    assert!(refusal(Command::new("bash").args(["-c", CHECK]).uid(NOBODY))?.contains("they need root"));

    let only_v2 =
        format!("mount -t tmpfs none /proc; mkdir /proc/self; echo 0::/ >/proc/self/cgroup\n{CHECK}");
    let message = refusal(Command::new("unshare").args(["--mount", "bash", "-ec", &only_v2]))?;
    assert!(message.contains("cgroup v2 is not supported"), "{message}");
    Ok(())
}
