//! Starts a function and passes it its invocations.

use std::{process::ExitCode, time::Duration};

use lambda_runtime::{Diagnostic, LambdaEvent, service_fn};
use offramp_aws::{Account, preflight};
use offramp_core::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tracing::{Instrument, Level};

use crate::{
    context::Context,
    logs,
    settings::{BadSetting, Settings, Variables},
};

pub trait Function: Sized {
    const ROLE: preflight::Role;

    fn new(context: Context, variables: &Variables) -> Result<Self, BadSetting>;

    fn context(&self) -> &Context;

    async fn invoke(&self, payload: Value, deadline: InvocationDeadline) -> Result<Value, Diagnostic>;

    /// Returns the function's own preflight checks, besides those of AWS and the cluster.
    async fn own_checks(&self) -> Vec<preflight::Check> {
        Vec::new()
    }
}

/// When Lambda will kill the invocation.
#[derive(Debug, Clone, Copy)]
pub struct InvocationDeadline(pub Timestamp);

impl InvocationDeadline {
    /// Returns a deadline that is earlier by a margin, but by no more than a quarter of the time that is left.
    pub fn less(self, margin: SignedDuration) -> Self {
        let left = self.0.duration_since(Timestamp::now()).max(SignedDuration::ZERO);
        Self(self.0 - margin.min(left / 4))
    }

    /// Runs `work` until the deadline. Returns `None` if time ran out first.
    pub async fn limit<T>(self, work: impl Future<Output = T>) -> Option<T> {
        let left = Duration::try_from(self.0.duration_since(Timestamp::now())).unwrap_or_default();
        tokio::time::timeout(left, work).await.ok()
    }
}

/// Returns an invocation's error, under a name that stays the same from release to release.
pub fn failure(name: &str, message: impl Into<String>) -> Diagnostic {
    Diagnostic { error_type: name.to_owned(), error_message: message.into() }
}

pub fn serve<F: Function>() -> ExitCode {
    let variables: Variables = std::env::vars_os().collect();
    let settings = Settings::read(&variables);
    logs::start(settings.as_ref().map_or(Level::ERROR, |settings| settings.log_level));
    let _function = tracing::info_span!("function", function = F::ROLE.name()).entered();
    // One thread: the work is waiting on sockets, and Lambda grants these functions less than a core.
    let served = settings.map_err(Into::into).and_then(|settings| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(run::<F>(settings, &variables))
    });
    served.map_or_else(
        |error| {
            tracing::error!("cannot run: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

async fn run<F: Function>(settings: Settings, variables: &Variables) -> Result<(), lambda_runtime::Error> {
    let function = F::new(Context::new(settings, Account::from_environment().await?), variables)?;
    if variables.optional("AWS_LAMBDA_RUNTIME_API", |_| Ok(()))?.is_none() {
        return Err("AWS_LAMBDA_RUNTIME_API is not set; this program runs only as a Lambda function".into());
    }
    lambda_runtime::run(service_fn(|event: LambdaEvent<Value>| {
        let span = tracing::info_span!("invocation", request = event.context.request_id);
        invoke(&function, event).instrument(span)
    }))
    .await
}

async fn invoke<F: Function>(function: &F, event: LambdaEvent<Value>) -> Result<Value, Diagnostic> {
    if preflight::is_request(&event.payload) {
        let (mut checks, own) = tokio::join!(function.context().checks(F::ROLE), function.own_checks());
        checks.extend(own);
        return Ok(json!(preflight::PreflightReport::new(F::ROLE, checks)));
    }
    let answer = match Timestamp::try_from(event.context.deadline()) {
        Ok(deadline) => function.invoke(event.payload, InvocationDeadline(deadline)).await,
        Err(error) => Err(failure("BadInvocation", format!("its deadline is not a time: {error}"))),
    };
    answer.inspect_err(|failed| tracing::error!(fault = failed.error_message, "the invocation failed"))
}
