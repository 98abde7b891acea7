use futures::future::join_all;
use lambda_runtime::Diagnostic;
use offramp_aws::preflight::Role;
use offramp_core::{
    Timestamp,
    aws::notice::{self, Notice, Parsed},
};
use offramp_engine::{ApiError, Disposition, Handled, MessageError};
use serde_json::{Value, json};

use crate::{
    batch,
    context::Context,
    metrics::Metric,
    runtime::{Function, InvocationDeadline},
    settings::{BadSetting, Variables},
};

pub struct Intake(Context);

impl Function for Intake {
    const ROLE: Role = Role::Intake;

    fn new(context: Context, _: &Variables) -> Result<Self, BadSetting> {
        Ok(Self(context))
    }

    fn context(&self) -> &Context {
        &self.0
    }

    async fn invoke(&self, payload: Value, deadline: InvocationDeadline) -> Result<Value, Diagnostic> {
        batch::work(payload, deadline, async |body, until| {
            if self.0.settings.shadow {
                self.rehearse(body, until).await
            } else {
                self.0
                    .run()
                    .engine
                    .take_event(body, until)
                    .await
                    .inspect(|handled| self.count_unprotected(handled))
            }
        })
        .await
    }
}

impl Intake {
    /// Counts unprotected instances as undrained terminations. They get no record, so nothing else raises the alarm.
    fn count_unprotected(&self, handled: &Handled) {
        let Handled::Notices(notices) = handled else { return };
        let count = notices.iter().filter(|(_, end)| matches!(end, Disposition::Unprotected(_))).count();
        if count > 0 {
            self.0.emit(&[Metric::count("UndrainedTerminations", count)]);
        }
    }

    async fn rehearse(&self, body: &str, until: Timestamp) -> Result<Handled, MessageError> {
        match notice::parse(body, Timestamp::now())
            .map_err(|error| MessageError::Malformed(error.to_string()))?
        {
            Parsed::Irrelevant(reason) => Ok(Handled::Irrelevant(reason)),
            // No wake-up may be sent, so the canary ends here.
            Parsed::Canary => {
                self.0.emit(&[Metric::count("Canary", 1)]);
                Ok(Handled::Canary)
            }
            Parsed::Notices(notices) => {
                let planned = join_all(notices.into_iter().map(|notice| self.log_plan(notice, until))).await;
                planned.into_iter().collect::<Result<(), _>>().map_err(MessageError::Retry)?;
                Ok(Handled::Reconciled)
            }
        }
    }

    async fn log_plan(&self, notice: Notice, until: Timestamp) -> Result<(), ApiError> {
        let (run, instance, shown) = (self.0.run(), notice.instance.clone(), json!(notice));
        let reason = match run.engine.take_notice(notice, until).await? {
            Disposition::Ignored(reason) | Disposition::Unprotected(reason) => {
                tracing::info!(%instance, reason, shadow = true, "ignored a notice");
                return Ok(());
            }
            Disposition::Deferred(reason) => Some(reason),
            Disposition::Taken => None,
        };
        let plan = run.plan().unwrap_or_default();
        tracing::info!(%instance, reason, shadow = true, json.notice = %shown, json.plan = %plan, "plan");
        Ok(())
    }
}
