//! Time limits, retries and paging for every AWS call, and what a failure proves.
//!
//! The SDK's own retry reports only the last attempt. A write that timed out and was then throttled would
//! look as if nothing had been written, so attempts are counted here instead.

use std::{error::Error, time::Duration};

use aws_smithy_runtime_api::client::{orchestrator::HttpResponse, result::SdkError};
use aws_smithy_types::error::metadata::ProvideErrorMetadata;
use offramp_core::text;
use offramp_engine::{ApiError, ApiErrorKind};
use tokio::time::{Instant, sleep, timeout};

/// The error codes that mean "try again later", whatever their HTTP status.
const BUSY_CODES: [&str; 10] = [
    "EC2ThrottledException",
    "KmsThrottled",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestThrottledException",
    "ResourceContention",
    "ScalingActivityInProgress",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
];
pub(crate) const FIRST_PAUSE: Duration = Duration::from_millis(200);

/// A request's name, such as `ec2:DescribeInstances`, and how hard to try it.
#[derive(Debug, Clone, Copy)]
pub struct AwsCall {
    action: &'static str,
    tries: u32,
    try_limit: Duration,
    /// No further try starts after this.
    retry_within: Duration,
}

/// A call that failed.
#[derive(Debug, Clone)]
pub struct CallFailure {
    /// AWS's error code, if it answered.
    pub code: Option<String>,
    pub error: ApiError,
}

impl CallFailure {
    pub fn is(&self, code: &str) -> bool {
        self.code.as_deref() == Some(code)
    }
}

impl From<CallFailure> for ApiError {
    fn from(failure: CallFailure) -> Self {
        failure.error
    }
}

impl AwsCall {
    /// Describes a small read, or a write that does no harm twice. It gives up soon, as a spot notice may be waiting.
    pub const fn repeatable(action: &'static str) -> Self {
        Self { action, tries: 3, try_limit: Duration::from_secs(3), retry_within: Duration::from_secs(4) }
    }

    /// Describes a large read, or a repeatable write, that is retried through more throttling.
    pub const fn patient(action: &'static str) -> Self {
        Self { action, tries: 6, try_limit: Duration::from_secs(12), retry_within: Duration::from_secs(14) }
    }

    /// Describes a write that must never be sent twice.
    pub const fn once(action: &'static str) -> Self {
        Self { action, tries: 1, try_limit: Duration::from_secs(8), retry_within: Duration::ZERO }
    }

    #[must_use]
    pub const fn each_try_within(self, try_limit: Duration) -> Self {
        Self { try_limit, ..self }
    }

    pub async fn send<T, E, F>(self, mut request: impl FnMut() -> F) -> Result<T, CallFailure>
    where
        F: Future<Output = Result<T, SdkError<E, HttpResponse>>>,
        E: ProvideErrorMetadata + Error + 'static,
    {
        let started = Instant::now();
        let (mut tried, mut may_have_landed) = (0, false);
        loop {
            // Boxed, because an SDK future is tens of kilobytes.
            let mut failure = match timeout(self.try_limit, Box::pin(request())).await {
                Ok(Ok(answer)) => return Ok(answer),
                Ok(Err(error)) => self.failure_of(&error),
                Err(_) => self.unknown(&format!("no answer within {} s", self.try_limit.as_secs())),
            };
            tried += 1;
            may_have_landed |= failure.error.kind == ApiErrorKind::Unknown;
            let pause = (FIRST_PAUSE * (1 << (tried - 1))).mul_f64(0.25 + 0.75 * fastrand::f64());
            let is_final = failure.error.kind == ApiErrorKind::Refused;
            if is_final || tried >= self.tries || started.elapsed() + pause > self.retry_within {
                if may_have_landed {
                    failure.error.kind = ApiErrorKind::Unknown;
                }
                return Err(failure);
            }
            tracing::debug!(fault = %failure.error, "trying again");
            sleep(pause).await;
        }
    }

    /// Returns the items of every page. `read` splits a page into its items and the next page's token.
    pub async fn pages<Page, T, E, F>(
        self,
        mut request: impl FnMut(Option<String>) -> F,
        mut read: impl FnMut(Page) -> (Vec<T>, Option<String>),
    ) -> Result<Vec<T>, CallFailure>
    where
        F: Future<Output = Result<Page, SdkError<E, HttpResponse>>>,
        E: ProvideErrorMetadata + Error + 'static,
    {
        let (mut all, mut token) = (Vec::new(), None);
        loop {
            let (items, next) = read(self.send(|| request(token.clone())).await?);
            all.extend(items);
            match next.filter(|next| !next.is_empty()) {
                None => return Ok(all),
                next if next == token => return Err(self.unknown("the same page came twice")),
                next => token = next,
            }
        }
    }

    /// Returns the error for an answer that lacks a field. Skipping the item would make unreadable look like absent.
    pub(crate) fn lacks(self, field: &str) -> ApiError {
        self.unknown(&format!("the answer has no valid {field}")).error
    }

    fn unknown(self, why: &str) -> CallFailure {
        self.failure(None, ApiErrorKind::Unknown, why)
    }

    fn failure(self, code: Option<&str>, kind: ApiErrorKind, why: &str) -> CallFailure {
        let message = format!("{}: {}", self.action, text::clip(why, 600));
        CallFailure { code: code.map(str::to_owned), error: ApiError::cloud(kind, message) }
    }

    fn failure_of<E: ProvideErrorMetadata + Error + 'static>(
        self,
        error: &SdkError<E, HttpResponse>,
    ) -> CallFailure {
        match error {
            SdkError::ServiceError(answer) => {
                let status = answer.raw().status().as_u16();
                let Some(code) = answer.err().code() else { return self.unknown(&format!("HTTP {status}")) };
                // A signature error goes on to quote the whole request, session token included.
                let message = answer.err().message().and_then(|message| message.lines().next());
                let why = message.map_or_else(|| code.to_owned(), |message| format!("{code}: {message}"));
                self.failure(Some(code), kind_of(status, code), &why)
            }
            SdkError::ConstructionFailure(_) => self.failure(None, ApiErrorKind::Refused, &causes(error)),
            _ => self.unknown(&causes(error)),
        }
    }
}

pub(crate) fn kind_of(status: u16, code: &str) -> ApiErrorKind {
    if BUSY_CODES.contains(&code) || status == 429 {
        ApiErrorKind::Busy
    } else if (400..500).contains(&status) && status != 408 && !code.starts_with("RequestTimeout") {
        ApiErrorKind::Refused
    } else {
        ApiErrorKind::Unknown
    }
}

/// Returns an error's chain of causes on one line, without the links that say nothing.
pub fn causes(error: &(dyn Error + 'static)) -> String {
    let mut links: Vec<String> = std::iter::successors(Some(error), |&error| error.source())
        .map(|error| error.to_string().lines().next().unwrap_or_default().to_owned())
        .filter(|link| !["dispatch failure", "other", "io error"].contains(&link.as_str()))
        .collect();
    links.dedup();
    links.join(": ")
}
