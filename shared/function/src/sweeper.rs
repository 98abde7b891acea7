use lambda_runtime::Diagnostic;
use offramp_aws::preflight::{Check, Role};
use offramp_core::{SignedDuration, fleet::summary::FleetSummary, record::wake::WakeUp, seconds};
use offramp_engine::{Api, Sweep};
use serde_json::{Value, json};

use crate::{
    context::Context,
    metrics::{self, Metric},
    notify::{Notifier, NotifySettings},
    runtime::{Function, InvocationDeadline, failure},
    settings::{BadSetting, Variables},
};

/// The time that the sweep leaves for its notifications.
const NOTIFYING: SignedDuration = seconds(12);
const ANSWER: SignedDuration = seconds(1);

pub struct Sweeper {
    context: Context,
    notifier: Notifier,
}

impl Function for Sweeper {
    const ROLE: Role = Role::Sweeper;

    fn new(context: Context, variables: &Variables) -> Result<Self, BadSetting> {
        let settings = NotifySettings::read(variables)?;
        let notifier = Notifier::new(
            settings,
            context.account.clone(),
            &context.settings.scope.cluster,
            context.sweep_queue(),
        );
        Ok(Self { context, notifier })
    }

    fn context(&self) -> &Context {
        &self.context
    }

    async fn invoke(&self, payload: Value, deadline: InvocationDeadline) -> Result<Value, Diagnostic> {
        match payload["Records"].as_array() {
            Some(batch) => self.take_requests(batch, deadline).await,
            None => self.sweep(deadline).await,
        }
    }

    async fn own_checks(&self) -> Vec<Check> {
        let (webhook, switches) = tokio::join!(self.notifier.checks(), self.context.switch_checks());
        [webhook, switches].concat()
    }
}

impl Sweeper {
    /// Handles a sweep queue batch. No message fails: the next sweep covers requests, and the notifier queues retries.
    async fn take_requests(
        &self,
        batch: &[Value],
        deadline: InvocationDeadline,
    ) -> Result<Value, Diagnostic> {
        let decode = |message: &Value| {
            let request = WakeUp::decode(message["body"].as_str().unwrap_or_default());
            request
                .inspect_err(
                    |error| tracing::error!(fault = %error, "dropped a message from the sweep queue"),
                )
                .ok()
        };
        let requests: Vec<_> =
            batch.iter().filter_map(decode).filter(|_| !self.context.settings.shadow).collect();
        let (run, cut_off) = (self.context.run(), deadline.less(ANSWER));
        let answered = async {
            let notifications =
                cut_off.limit(run.engine.take_requests(&requests, deadline.less(NOTIFYING).0)).await;
            self.notifier.send(&notifications.unwrap_or_default(), cut_off).await
        };
        let (failed, failed_again) = tokio::join!(answered, self.notifier.send_again(&requests, cut_off));
        self.count_failures(failed + failed_again);
        Ok(json!({"batchItemFailures": []}))
    }

    fn count_failures(&self, failures: usize) {
        if failures > 0 {
            self.context.emit(&[Metric::count("NotificationFailures", failures)]);
        }
    }

    async fn sweep(&self, deadline: InvocationDeadline) -> Result<Value, Diagnostic> {
        let (run, cut_off) = (self.context.run(), deadline.less(ANSWER));
        let swept = cut_off.limit(run.engine.sweep(deadline.less(NOTIFYING).0)).await;
        let swept = swept.ok_or_else(|| failure("SweepTimedOut", "the sweep did not end in time"))?;
        let unreachable = swept.as_ref().is_err_and(|error| error.api == Api::Cluster);
        self.context.emit(&[Metric::count("ClusterUnreachable", unreachable.into())]);
        let Sweep { summary, notifications } = match swept {
            Ok(sweep) => sweep,
            // An unreachable cluster has its own alarm, so the invocation does not fail.
            Err(error) if unreachable => {
                tracing::error!(fault = %error, "cannot read the cluster; `offramp doctor` says why");
                return Ok(Value::Null);
            }
            Err(error) => return Err(failure("SweepFailed", error.message)),
        };
        // The lines of hundreds of groups, each minute, would be most of the log.
        let shown = json!(FleetSummary {
            groups: Vec::new(),
            empty_groups: Vec::new(),
            totals: None,
            ..summary.clone()
        });
        if let Some(plan) = run.plan() {
            tracing::info!(shadow = true, json.summary = %shown, json.plan = %plan, "sweep");
            return Ok(shown);
        }
        tracing::info!(json.summary = %shown, "sweep");
        self.context.emit(&metrics::of_summary(&summary));
        self.count_failures(self.notifier.send(&notifications, cut_off).await);
        Ok(shown)
    }
}
