use lambda_runtime::Diagnostic;
use offramp_aws::preflight::{Check, Role};
use offramp_core::{SignedDuration, seconds};
use offramp_engine::{Api, Sweep};
use serde_json::{Value, json};

use crate::{
    context::Context,
    metrics::{self, Metric},
    notify::{Notifier, NotifySettings},
    runtime::{Deadline, Function, failure},
    settings::{BadSetting, Variables},
};

/// What the sweep leaves for its notifications.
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
        let notifier = Notifier::new(settings, context.account.clone(), &context.settings.scope.cluster);
        Ok(Self { context, notifier })
    }

    fn context(&self) -> &Context {
        &self.context
    }

    async fn invoke(&self, _: Value, deadline: Deadline) -> Result<Value, Diagnostic> {
        let (run, cut_off) = (self.context.run(), deadline.less(ANSWER));
        let swept = cut_off.limit(run.engine.sweep(deadline.less(NOTIFYING).0)).await;
        let swept = swept.ok_or_else(|| failure("SweepTimedOut", "the sweep did not end in time"))?;
        let unreachable = swept.as_ref().is_err_and(|fault| fault.api == Api::Cluster);
        self.context.emit(&[Metric::count("ClusterUnreachable", unreachable.into())]);
        let Sweep { summary, notifications } = match swept {
            Ok(sweep) => sweep,
            // That has an alarm of its own, so the function has not failed.
            Err(fault) if unreachable => {
                tracing::error!(%fault, "cannot read the cluster; `offramp doctor` says why");
                return Ok(Value::Null);
            }
            Err(fault) => return Err(failure("SweepFailed", fault.message)),
        };
        let shown = json!(summary);
        if let Some(plan) = run.plan() {
            tracing::info!(shadow = true, json.summary = %shown, json.plan = %plan, "sweep");
            return Ok(shown);
        }
        tracing::info!(json.summary = %shown, "sweep");
        self.context.emit(&metrics::of_summary(&summary));
        let failures = self.notifier.send(&notifications, cut_off).await;
        if failures > 0 {
            self.context.emit(&[Metric::count("NotificationFailures", failures)]);
        }
        Ok(shown)
    }

    async fn own_checks(&self) -> Vec<Check> {
        self.notifier.checks().await
    }
}
