use lambda_runtime::Diagnostic;
use offramp_aws::preflight::{self, CheckStatus, Role};
use offramp_core::Timestamp;
use offramp_engine::{Handled, MessageError};
use serde_json::Value;

use crate::{
    batch,
    context::Context,
    metrics::Metric,
    runtime::{Function, InvocationDeadline},
    settings::{BadSetting, Variables},
};

pub struct Worker(Context);

impl Function for Worker {
    const ROLE: Role = Role::Worker;

    fn new(context: Context, _: &Variables) -> Result<Self, BadSetting> {
        Ok(Self(context))
    }

    fn context(&self) -> &Context {
        &self.0
    }

    async fn invoke(&self, payload: Value, deadline: InvocationDeadline) -> Result<Value, Diagnostic> {
        batch::work(payload, deadline, async |body, until| self.take(body, until).await).await
    }
}

impl Worker {
    async fn take(&self, body: &str, until: Timestamp) -> Result<Handled, MessageError> {
        // A preflight sends this to prove that it can. It is no canary: it skipped the events queue.
        if body == preflight::REQUEST {
            return Ok(Handled::Reconciled);
        }
        let handled = self.0.run().engine.take_wake_up(body, until).await?;
        if matches!(handled, Handled::Canary) {
            self.0.emit(&[Metric::count("Canary", 1)]);
            let checks = InvocationDeadline(until).limit(self.0.cluster_checks()).await.unwrap_or_default();
            for check in checks.iter().filter(|check| check.status == CheckStatus::Failed) {
                tracing::error!(
                    check = check.name,
                    fault = check.detail,
                    fix = check.fix,
                    "a preflight check failed"
                );
            }
        }
        Ok(handled)
    }
}
