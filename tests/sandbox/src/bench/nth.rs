//! aws-node-termination-handler in queue mode, against the sandbox.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use offramp_sandbox::{
    Sandbox,
    identity::{ACCOUNT_ID, Principal, REGION},
    kubernetes::User,
};
use tokio::process::{Child, Command};

/// Queue mode asks nothing of the metadata service. Its monitors are switched off all the same.
const QUEUE_MODE: &str = "--enable-sqs-termination-draining --node-name=none --managed-tag=offramp/managed
    --enable-spot-interruption-draining=false --enable-scheduled-event-draining=false
    --enable-asg-lifecycle-draining=false --metadata-url=http://127.0.0.1:9";
/// A worker for each node, and no rate limit to speak of. With `--use-apiserver-cache` it evicts nothing unless it
/// also writes an Event for each pod.
const TUNED: &str = "--workers=250 --kube-api-qps=5000 --kube-api-burst=10000 --log-level=error";
/// NTH reads its token from a pod's fixed path, so it gets a mount namespace with a /run of its own.
const AS_IN_A_POD: &str = r#"account=/var/run/secrets/kubernetes.io/serviceaccount
    mount -t tmpfs none /run && mkdir -p $account && cp nth-token $account/token && cp nth-ca $account/ca.crt && exec "$@""#;
/// Its first long poll begins after two seconds.
const START_UP: Duration = Duration::from_millis(2500);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Settings {
    Defaults,
    Tuned,
}

/// Its absolute path, since it runs in another folder.
pub fn find(program: PathBuf) -> Result<PathBuf> {
    program.canonicalize().with_context(|| format!("cannot find {}", program.display()))
}

/// It has the events queue to itself until it is dropped.
pub struct Nth<'a> {
    s: &'a Sandbox,
    process: Child,
}

impl<'a> Nth<'a> {
    pub async fn start(s: &'a Sandbox, program: &Path, settings: Settings) -> Result<Self> {
        let folder = s.plane.janitor.folder();
        fs::write(folder.join("nth-token"), s.plane.token(User::Administrator))?;
        fs::write(folder.join("nth-ca"), s.plane.authority_pem())?;
        let log = File::create(folder.join("nth.log"))?;

        let mut command = Command::from(s.plane.janitor.command("/usr/bin/unshare"));
        command.args(["--mount", "--map-root-user", "/bin/sh", "-c", AS_IN_A_POD, "sh"]).arg(program);
        command.args(QUEUE_MODE.split_whitespace()).args([
            format!("--queue-url={}/{ACCOUNT_ID}/{}", s.endpoint, s.events.name),
            format!("--aws-endpoint={}", s.endpoint),
            format!("--aws-region={REGION}"),
        ]);
        command.args(TUNED.split_whitespace().filter(|_| settings == Settings::Tuned));
        command.envs(Principal::Operator.environment(&s.endpoint)).envs([
            ("PATH", "/usr/bin:/bin"),
            ("KUBERNETES_SERVICE_HOST", "127.0.0.1"),
            ("KUBERNETES_SERVICE_PORT", &s.plane.port().to_string()),
        ]);
        let process = command.stdout(log.try_clone()?).stderr(log).kill_on_drop(true).spawn();
        let mut nth = Self { s, process: process.context("NTH is run with unshare, on Linux")? };
        s.switch_intake(false);
        // It acts on a tick of one second, so an event must come at any point of that second.
        tokio::time::sleep(START_UP + Duration::from_millis(fastrand::u64(..1000))).await;
        ensure!(
            nth.process.try_wait()?.is_none(),
            "NTH ended:\n{}",
            fs::read_to_string(folder.join("nth.log"))?
        );
        Ok(nth)
    }
}

impl Drop for Nth<'_> {
    fn drop(&mut self) {
        self.s.switch_intake(true);
    }
}
