use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex, OnceLock},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use serde_json::Value;
use tokio::sync::Notify;

use super::{
    CoreShare,
    environment::{Environment, Log},
};
use crate::{
    identity::Principal,
    kubernetes::ControlPlane,
    programs,
    sync::{PATIENCE, lock},
};

/// What a function has used so far.
#[derive(Debug, Clone, Default)]
pub struct Usage {
    pub invocations: usize,
    pub running: usize,
    pub killed: usize,
    pub billed: Duration,
    /// From each process's start until it asked for work.
    pub starts: Vec<Duration>,
    /// In bytes resident: the peak of any process, and that of the one that ran last.
    pub peak_memory: u64,
    pub latest_memory: u64,
}

/// A Lambda function: as many warm processes as it has had invocations at once.
pub struct Function {
    pub principal: Principal,
    pub program: PathBuf,
    pub timeout: Duration,
    plane: Arc<ControlPlane>,
    variables: Mutex<BTreeMap<String, String>>,
    idle: Mutex<Vec<Environment>>,
    usage: Mutex<Usage>,
    log: Log,
    kill: Notify,
    /// After `idle`, since its cgroups can go only once their processes have.
    share: OnceLock<CoreShare>,
}

impl Function {
    pub fn new(
        principal: Principal,
        timeout: Duration,
        plane: Arc<ControlPlane>,
        variables: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            program: programs::function(principal.name(), plane.janitor.folder())?,
            principal,
            timeout,
            plane,
            variables: Mutex::new(variables.into_iter().collect()),
            idle: Mutex::default(),
            usage: Mutex::default(),
            log: Log::default(),
            kill: Notify::new(),
            share: OnceLock::new(),
        }))
    }

    pub fn name(&self) -> String {
        format!("offramp-{}", self.principal.name())
    }

    pub fn variables(&self) -> BTreeMap<String, String> {
        lock(&self.variables).clone()
    }

    /// As on Lambda, the next invocation starts cold.
    pub fn set(&self, name: &str, value: &str) {
        lock(&self.variables).insert(name.into(), value.into());
        self.go_cold();
    }

    /// Holds each process to this share from its first invocation on. A function has one share for life.
    pub fn limit_to(&self, share: CoreShare) {
        self.share.get_or_init(|| share);
        self.go_cold();
    }

    pub fn share(&self) -> Option<&CoreShare> {
        self.share.get()
    }

    pub fn go_cold(&self) {
        lock(&self.idle).clear();
    }

    /// Kills every process that is handling an invocation.
    pub fn kill(&self) {
        self.kill.notify_waiters();
    }

    pub fn log(&self) -> Vec<String> {
        lock(&self.log).clone()
    }

    pub fn usage(&self) -> Usage {
        lock(&self.usage).clone()
    }

    pub async fn invoke(&self, payload: &Value) -> Result<Value> {
        lock(&self.usage).running += 1;
        let start = Instant::now();
        let answer = tokio::select! {
            answer = self.run(payload) => answer,
            () = self.kill.notified() => {
                lock(&self.usage).killed += 1;
                Err(anyhow!("it was killed"))
            }
        };
        if let Err(error) = &answer {
            lock(&self.log).push(format!("The invocation failed: {error:#}"));
        }
        let mut usage = lock(&self.usage);
        usage.running -= 1;
        usage.invocations += 1;
        usage.billed += start.elapsed();
        answer.with_context(|| format!("{} failed", self.name()))
    }

    async fn run(&self, payload: &Value) -> Result<Value> {
        let variables = self.variables();
        let warm = lock(&self.idle).pop();
        let mut environment = match warm {
            Some(environment) => environment,
            None => self.start().await?,
        };
        let answer = environment.invoke(payload.to_string(), self.timeout).await?;
        let mut usage = lock(&self.usage);
        usage.latest_memory = environment.peak_memory().unwrap_or_default();
        usage.peak_memory = usage.peak_memory.max(usage.latest_memory);
        // A process that was busy when a setting changed must not serve again.
        if *lock(&self.variables) == variables {
            lock(&self.idle).push(environment);
        }
        Ok(serde_json::from_str(&answer?)?)
    }

    async fn start(&self) -> Result<Environment> {
        let name = self.name();
        let mut command = self.plane.janitor.command(&self.program);
        command.envs(self.variables()).envs([
            ("AWS_LAMBDA_FUNCTION_NAME", &*name),
            ("AWS_LAMBDA_FUNCTION_VERSION", "$LATEST"),
            ("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", "512"),
            ("AWS_LAMBDA_LOG_STREAM_NAME", &format!("{:032x}", fastrand::u128(..))),
        ]);
        let start = Instant::now();
        let environment =
            tokio::time::timeout(PATIENCE, Environment::start(&name, command.into(), &self.log));
        let environment = environment.await??;
        lock(&self.usage).starts.push(start.elapsed());
        if let Some(share) = self.share() {
            share.confine(environment.process_id().context("it has ended")?)?;
        }
        Ok(environment)
    }
}
