use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use offramp_core::{InstanceId, SignedDuration, seconds};
use offramp_engine::Clock;
use offramp_sim::{
    Account, Journal,
    account::{ScalingGroup, Timings},
};
use serde_json::{Value, json};

use crate::{
    aws::Aws,
    hosts::Hosts,
    identity::{ACCOUNT_ID, CLUSTER, Principal},
    kubernetes::{Api, Audit, ControlPlane, Controllers, Kubelet, Nodes, User, serve_updates},
    lambda::{self, Function, Queue},
    sync::{Task, lock, until},
};

const POLICY: &str = "/apis/offramp.internal/v1/retirementpolicies/default";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    /// Messages wait as long as they would in SQS.
    Real,
    /// They wait a fifteenth of that. No message comes back while its invocation still runs. Few
    /// processes run at once, so that a slow machine is not made slower.
    Quick,
}

/// One installation in one account, on a control plane that may serve others before and after it.
pub struct Sandbox {
    pub plane: Arc<ControlPlane>,
    /// As the system, so it is not in the audit.
    pub api: Api,
    pub audit: Audit,
    pub kubelet: Arc<Kubelet>,
    pub nodes: Arc<Nodes>,
    pub account: Arc<Account>,
    /// What the account did, in words.
    pub journal: Journal,
    pub aws: Arc<Aws>,
    pub endpoint: String,
    pub events: Arc<Queue>,
    pub wake_ups: Arc<Queue>,
    pub sweep_requests: Arc<Queue>,
    pub intake: Arc<Function>,
    pub worker: Arc<Function>,
    pub sweeper: Arc<Function>,
    pub(crate) command_lines: std::sync::Mutex<Vec<String>>,
    concurrency: usize,
    intake_mapping: std::sync::Mutex<Option<Task>>,
    tasks: std::sync::Mutex<Vec<Task>>,
}

impl Sandbox {
    /// Sweeps happen only on request. The queues' and functions' limits are those of infra/sam.
    pub async fn start(plane: Arc<ControlPlane>, pace: Pace) -> Result<Self> {
        let (haste, concurrency) = if pace == Pace::Quick { (15, 8) } else { (1, 1250) };
        let events = Queue::new("offramp-events", seconds(30), 30, haste);
        let wake_ups = Queue::new("offramp-wake", seconds(70), 13, haste);
        let sweep_requests = Queue::new("offramp-sweep", seconds(70), 13, haste);

        let journal = Journal::recording();
        let account = Arc::new(Account::new(Clock::System, journal.clone()));
        let moment = SignedDuration::from_millis(200);
        account.edit(|account| {
            account.timings = Timings {
                reaction: moment,
                pending: moment,
                boot: moment,
                shutdown: moment,
                health_check: seconds(2),
                launch_retry: seconds(2),
            };
        });
        let aws = Aws::new(
            account.clone(),
            plane.clone(),
            [events.clone(), wake_ups.clone(), sweep_requests.clone()],
        );
        let (endpoint, server) = aws.serve().await?;

        let function = |principal: Principal, timeout| {
            let settings = [
                ("OFFRAMP_CLUSTER".into(), CLUSTER.into()),
                ("OFFRAMP_FUNCTION".into(), principal.name().into()),
                ("OFFRAMP_WAKE_QUEUE_URL".into(), format!("{endpoint}/{ACCOUNT_ID}/{}", wake_ups.name)),
                (
                    "OFFRAMP_SWEEP_QUEUE_URL".into(),
                    format!("{endpoint}/{ACCOUNT_ID}/{}", sweep_requests.name),
                ),
            ];
            let variables = principal.environment(&endpoint).into_iter().chain(settings);
            Function::new(principal, Duration::from_secs(timeout), plane.clone(), variables)
                .inspect(|function| aws.deploy(function.clone()))
        };
        let (intake, worker) = (function(Principal::Intake, 20)?, function(Principal::Worker, 60)?);
        let sweeper = function(Principal::Sweeper, 55)?;

        let api = plane.api(User::System)?;
        let kubelet = Kubelet::new(api.clone());
        let hosts =
            (plane.controllers == Controllers::ForRealHosts).then(|| Hosts::new(&plane)).transpose()?;
        let nodes = Nodes::new(api.clone(), account.clone(), kubelet.clone(), hosts);
        let tasks = vec![
            server,
            nodes.run(),
            Task::spawn(serve_updates(api.clone(), account.clone())),
            Task::spawn(relay_changes(account.clone(), aws.clone(), events.clone(), nodes.clone())),
            lambda::map(sweep_requests.clone(), sweeper.clone(), 2),
            lambda::map(wake_ups.clone(), worker.clone(), concurrency),
        ];
        let tasks = tasks
            .into_iter()
            .chain((plane.controllers == Controllers::On).then(|| kubelet.run()))
            .collect::<Vec<_>>()
            .into();
        let audit = plane.audit();
        let intake_mapping = Some(lambda::map(events.clone(), intake.clone(), concurrency)).into();
        let sandbox = Self {
            plane,
            api,
            audit,
            kubelet,
            nodes,
            account,
            journal,
            aws,
            endpoint,
            events,
            wake_ups,
            sweep_requests,
            command_lines: Default::default(),
            concurrency,
            intake_mapping,
            intake,
            worker,
            sweeper,
            tasks,
        };
        if pace == Pace::Quick {
            sandbox.skip_root_certificates();
        }
        Ok(sandbox)
    }

    /// An unoptimised build spends most of a cold start on the machine's root certificates.
    pub fn skip_root_certificates(&self) {
        self.set("SSL_CERT_FILE", &self.plane.janitor.folder().join("server.crt").display().to_string());
    }

    /// From now on, new Nodes and EC2's instances have all the fields that they have on AWS.
    pub fn use_real_sizes(&self) {
        self.nodes.use_real_sizes();
        self.aws.use_real_sizes();
    }

    pub fn functions(&self) -> [&Arc<Function>; 3] {
        [&self.intake, &self.worker, &self.sweeper]
    }

    /// Changes a setting of all three functions.
    pub fn set(&self, name: &str, value: &str) {
        self.functions().iter().for_each(|function| function.set(name, value));
    }

    /// While it is off, the events queue is left to another consumer.
    pub fn switch_intake(&self, on: bool) {
        *lock(&self.intake_mapping) =
            on.then(|| lambda::map(self.events.clone(), self.intake.clone(), self.concurrency));
    }

    /// Runs `work` for as long as the sandbox lasts.
    pub fn in_background(&self, work: impl Future<Output = ()> + Send + 'static) {
        lock(&self.tasks).push(Task::spawn(work));
    }

    pub async fn sweep(&self) -> Result<Value> {
        self.sweeper.invoke(&scheduled_event()).await
    }

    /// A sweep that fails is in the sweeper's log, and the next one is its retry.
    pub fn keep_sweeping(&self, pause: Duration) {
        let sweeper = self.sweeper.clone();
        self.in_background(async move {
            loop {
                let start = Instant::now();
                let _ = sweeper.invoke(&scheduled_event()).await;
                // On a busy machine, sweeps must still leave the fleet Lease free most of the time.
                tokio::time::sleep(pause.max(start.elapsed() * 2)).await;
            }
        });
    }

    /// Puts messages on the events queue.
    pub fn send(&self, bodies: impl IntoIterator<Item = impl ToString>) {
        self.events.send(bodies.into_iter().map(|body| body.to_string()), SignedDuration::ZERO);
    }

    /// Returns once its members are Ready nodes.
    pub async fn add_group(&self, group: ScalingGroup) -> Result<Vec<InstanceId>> {
        let members = self.account.edit(|account| account.add_group(group));
        self.nodes_settled().await?;
        Ok(members)
    }

    /// A group that has Offramp's tag and terminate hook.
    pub async fn add_attached_group(&self, name: &str, size: u32) -> Result<Vec<InstanceId>> {
        self.add_group(ScalingGroup::attached(name, CLUSTER, size)).await
    }

    pub async fn nodes_settled(&self) -> Result<()> {
        until("the nodes to follow their instances", async || {
            Ok(self.nodes.are_settled().await?.then_some(()))
        })
        .await
    }

    /// Creates the policy, or merges `spec` into it.
    pub async fn set_policy(&self, spec: Value) -> Result<()> {
        let policy = json!({
            "apiVersion": "offramp.internal/v1", "kind": "RetirementPolicy",
            "metadata": {"name": "default"}, "spec": spec,
        });
        match self.api.find(POLICY).await? {
            Some(_) => self.api.patch(POLICY, policy).await.map(drop),
            None => self.api.create(policy).await.map(drop),
        }
    }
}

fn scheduled_event() -> Value {
    json!({"source": "aws.events", "detail-type": "Scheduled Event", "time": jiff::Timestamp::now(), "detail": {}})
}

/// Does EventBridge's part. It applies no patterns, so intake also gets the events that they would hold back.
async fn relay_changes(account: Arc<Account>, aws: Arc<Aws>, events: Arc<Queue>, nodes: Arc<Nodes>) {
    loop {
        account.changed().await;
        let delivered = account.take_events().into_iter().filter(|event| aws.stack.delivers(event));
        events.send(delivered.map(|event| event.to_string()), SignedDuration::ZERO);
        nodes.look_again();
    }
}
