//! Real hosts: a kubelet, containerd and kube-proxy for each instance, in namespaces of their own inside a bed.

mod bed;

use std::{
    collections::BTreeMap,
    env,
    fs::{self, File},
    net::Ipv4Addr,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result, bail, ensure};
pub use bed::{is_in_bed, own_cgroups, run_in_bed};
use serde_json::Value;
use tokio::process::{Child, Command};

use crate::{kubernetes::ControlPlane, programs, sync::lock, workloads::name_of};

/// The bed's address, where the hosts find the API server.
pub const BRIDGE: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);
/// A second address of the bed, whose ports are all left to requests.
pub const CLIENT: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 254);
/// The image that `bed.sh` builds, and every host has.
pub const IMAGE: &str = "localhost/app:1";

/// The last bytes of the addresses that `host.sh` has routes for.
const NUMBERS: std::ops::RangeInclusive<u8> = 2..=40;

fn script(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("hosts").join(name)
}

struct Host {
    number: u8,
    process: Child,
}

pub struct Hosts {
    plane: Arc<ControlPlane>,
    settings: [(&'static str, PathBuf); 4],
    unused_numbers: Mutex<std::ops::RangeInclusive<u8>>,
    /// By the name of their Node.
    running: Mutex<BTreeMap<String, Host>>,
}

impl Hosts {
    pub(crate) fn new(plane: &Arc<ControlPlane>) -> Result<Self> {
        let kubeconfig = plane.janitor.folder().join("hosts.kubeconfig");
        fs::write(&kubeconfig, plane.kubeconfig_over_bridge())?;
        let settings = [
            ("KUBECONFIG", kubeconfig),
            ("TOOLS", programs::installed("hosts")?),
            ("KUBELET", programs::kubernetes("kubelet")?),
            ("KUBE_PROXY", programs::kubernetes("kube-proxy")?),
        ];
        Ok(Self { plane: plane.clone(), settings, unused_numbers: NUMBERS.into(), running: Mutex::default() })
    }

    /// Starts a host that registers with this Node's name, labels and provider id. Each start has a new disk and
    /// address.
    pub(crate) fn switch_on(&self, node: &Value) -> Result<()> {
        let number = lock(&self.unused_numbers).next().context("the bed has no address left for a host")?;
        let labels = node["metadata"]["labels"].as_object().into_iter().flatten();
        let labels: Vec<_> =
            labels.filter_map(|(key, value)| Some(format!("{key}={}", value.as_str()?))).collect();
        let log = File::create(self.log(number))?;
        let mut command = Command::from(self.plane.janitor.command(script("host.sh")));
        command.envs(["PATH", bed::BED].into_iter().filter_map(|name| Some((name, env::var_os(name)?))));
        command.envs(self.settings.clone()).env("DISK", self.log(number).with_extension("disk")).envs([
            ("NUMBER", &*number.to_string()),
            ("NAME", name_of(node)),
            ("PROVIDER_ID", node["spec"]["providerID"].as_str().unwrap_or_default()),
            ("LABELS", &labels.join(",")),
        ]);
        let process = command.stdout(log.try_clone()?).stderr(log).kill_on_drop(true).spawn()?;
        lock(&self.running).insert(name_of(node).into(), Host { number, process });
        Ok(())
    }

    pub(crate) async fn cut_power(&self, node: &str) -> Result<()> {
        let Some(host) = lock(&self.running).remove(node) else { return Ok(()) };
        // The link goes first, or the kernel would close the host's connections in good order.
        ip(&format!("link delete host{}", host.number)).await
    }

    /// The names of the hosts that have power. It fails with the end of its log if one has ended by itself.
    pub fn running(&self) -> Result<Vec<String>> {
        let mut running = lock(&self.running);
        for (name, host) in running.iter_mut() {
            if let Some(status) = host.process.try_wait()? {
                bail!("the host {name} ended with {status}:\n{}", self.end_of_log(host.number));
            }
        }
        Ok(running.keys().cloned().collect())
    }

    /// From now on, the bed's requests to a Service go through this host's kube-proxy.
    pub async fn route_services_through(&self, node: &str) -> Result<()> {
        let number = lock(&self.running).get(node).with_context(|| format!("{node} has no power"))?.number;
        ip(&format!("route replace 10.96.0.0/16 via 10.77.0.{number}")).await
    }

    /// The latest log lines of each host that has power.
    pub fn report(&self) -> String {
        let running = lock(&self.running);
        running.iter().map(|(name, host)| format!("--- {name}\n{}\n", self.end_of_log(host.number))).collect()
    }

    fn log(&self, number: u8) -> PathBuf {
        self.plane.janitor.folder().join(format!("host{number}.log"))
    }

    fn end_of_log(&self, number: u8) -> String {
        let log = fs::read_to_string(self.log(number)).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(20)..].join("\n")
    }
}

async fn ip(arguments: &str) -> Result<()> {
    let output = Command::new("ip").args(arguments.split(' ')).output().await?;
    ensure!(output.status.success(), "ip {arguments}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
