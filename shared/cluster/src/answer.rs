//! What the API server's answers mean.

use std::{fmt, time::Duration};

use http::{StatusCode, header, response::Parts};
use offramp_core::{
    API_GROUP,
    kubernetes::{Refusal, json::Json},
    text::clip,
};
use offramp_engine::{ApiError, ApiErrorKind, Eviction, Result};
use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeOwned},
};
use tokio::task::spawn_blocking;

pub(crate) const INSTALL: &str = "run `offramp manifest | kubectl apply -f -`";
pub(crate) const OUTDATED: &str =
    "Offramp's resource definitions are from an older release, and would drop fields";

pub struct ApiAnswer {
    call: String,
    pub code: StatusCode,
    pub retry_after: Option<Duration>,
    body: Vec<u8>,
    /// The `Status` object of a failure. Empty for a success.
    failure: ApiStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ApiStatus {
    message: String,
    details: Details,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Details {
    name: String,
    kind: String,
    causes: Vec<StatusCause>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StatusCause {
    reason: String,
}

struct UpToMetadata<'a, T>(&'a mut Option<T>);

impl<'de, T: Deserialize<'de>> de::Visitor<'de> for UpToMetadata<'_, T> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        while let Some(key) = fields.next_key::<String>()? {
            if key == "metadata" {
                *self.0 = Some(fields.next_value()?);
                break;
            }
            fields.next_value::<de::IgnoredAny>()?;
        }
        Ok(())
    }
}

fn unreadable(call: &str, error: &dyn fmt::Display) -> ApiError {
    let why = clip(&error.to_string(), 400);
    ApiError::cluster(ApiErrorKind::Unknown, format!("{call}: cannot read the answer: {why}"))
}

impl ApiAnswer {
    pub fn new(call: String, head: &Parts, body: Vec<u8>) -> Self {
        let seconds = |value: &http::HeaderValue| value.to_str().ok()?.parse::<u16>().ok();
        let retry_after = head.headers.get(header::RETRY_AFTER).and_then(seconds);
        let plain = |_| ApiStatus {
            message: String::from_utf8_lossy(&body).trim().to_owned(),
            ..ApiStatus::default()
        };
        let failure = if head.status.is_success() {
            ApiStatus::default()
        } else {
            serde_json::from_slice(&body).unwrap_or_else(plain)
        };
        let retry_after = retry_after.map(|seconds| Duration::from_secs(seconds.into()));
        Self { call, code: head.status, retry_after, body, failure }
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        self.succeeded()?;
        serde_json::from_slice(&self.body).map_err(|error| unreadable(&self.call, &error))
    }

    /// Parses the body on another thread, which leaves the runtime's one thread free to send and receive.
    pub async fn parse_in_background<T: DeserializeOwned + Send + 'static>(self) -> Result<T> {
        let call = self.call.clone();
        spawn_blocking(move || self.parse()).await.map_err(|error| unreadable(&call, &error))?
    }

    /// Reads no further than `metadata`, which a list of a built-in kind has before its items.
    pub fn parse_metadata<T: DeserializeOwned>(&self) -> Result<T> {
        self.succeeded()?;
        let mut metadata = None;
        let read =
            serde_json::Deserializer::from_slice(&self.body).deserialize_map(UpToMetadata(&mut metadata));
        // Stopping early is an error to the deserializer.
        metadata.ok_or_else(|| {
            let error = read.err().unwrap_or_else(|| de::Error::missing_field("metadata"));
            unreadable(&self.call, &error)
        })
    }

    pub fn object<T>(&self) -> Result<T>
    where
        Json<T>: DeserializeOwned,
    {
        self.parse().map(|Json(object)| object)
    }

    /// Returns the series in an answer from Prometheus through the API server's proxy.
    pub fn series(&self) -> Result<Vec<String>> {
        let refused = |why| ApiError::cluster(ApiErrorKind::Refused, why);
        match offramp_core::policy::signal::series_in(&self.body) {
            Some(series) => series.map_err(refused),
            None if self.code == StatusCode::FORBIDDEN => Err(refused(format!(
                "{}. Fix: apply `offramp manifest --prometheus-service`",
                self.message()
            ))),
            None => {
                self.succeeded().and(Err(refused("the Service does not answer as Prometheus does".into())))
            }
        }
    }

    pub fn warmed_up(&self) -> Result<()> {
        offramp_core::policy::signal::warmed_up(&self.body, offramp_core::Timestamp::now())
            .map_err(|why| ApiError::cluster(ApiErrorKind::Refused, why))
    }

    pub fn succeeded(&self) -> Result<()> {
        if self.code.is_success() { Ok(()) } else { Err(self.error()) }
    }

    /// Checks the answer to a delete by UID. It also succeeds if the object is gone, or another has its name.
    pub fn deleted(&self) -> Result<()> {
        if self.is_gone() { Ok(()) } else { self.succeeded() }
    }

    /// Whether the object with the UID that the call named is gone.
    pub fn is_gone(&self) -> bool {
        self.is_absent() || self.is_another_uid()
    }

    /// Whether this is a 404 that names an object. One that names none is about the resource type, or is from a proxy.
    pub fn is_absent(&self) -> bool {
        self.code == StatusCode::NOT_FOUND && !self.failure.details.name.is_empty() && !self.is_from_webhook()
    }

    pub fn is_not_installed(&self) -> bool {
        self.code == StatusCode::NOT_FOUND && self.failure.details.name.is_empty() && !self.is_from_webhook()
    }

    /// Whether this is the permanent error that the scale of a custom resource with no size set returns.
    pub fn lacks_replicas_field(&self) -> bool {
        self.code == StatusCode::INTERNAL_SERVER_ERROR && self.failure.message.contains("replicas field")
    }

    pub fn lacks_namespace(&self) -> bool {
        self.is_absent() && self.failure.details.kind == "namespaces"
    }

    pub fn namespace_is_terminating(&self) -> bool {
        self.has_cause("NamespaceTerminating")
    }

    fn has_cause(&self, reason: &str) -> bool {
        self.failure.details.causes.iter().any(|cause| cause.reason == reason)
    }

    fn is_another_uid(&self) -> bool {
        self.code == StatusCode::CONFLICT && self.failure.message.contains("UID") && !self.is_from_webhook()
    }

    /// Whether admission control refused the call. A webhook picks its own status, so only the wording shows that.
    fn is_from_webhook(&self) -> bool {
        ["admission webhook \"", "failed calling webhook \"", "ValidatingAdmissionPolicy '"]
            .iter()
            .any(|wording| self.failure.message.contains(wording))
    }

    fn message(&self) -> String {
        clip(&self.failure.message, 600)
    }

    pub fn error(&self) -> ApiError {
        let said = || format!("{} ({})", self.message(), self.code.as_u16());
        let (kind, why) = match self.code.as_u16() {
            _ if self.is_from_webhook() => (ApiErrorKind::Refused, said()),
            404 if self.lacks_namespace() => {
                (ApiErrorKind::Refused, format!("{}; {INSTALL}", self.message()))
            }
            404 if self.is_absent() => (ApiErrorKind::Conflict, said()),
            404 if self.call.contains(&format!("/apis/{API_GROUP}/")) => {
                (ApiErrorKind::Refused, format!("Offramp's resources are not installed; {INSTALL}"))
            }
            400 | 422 if self.failure.message.contains("strict decoding error") => (
                ApiErrorKind::Refused,
                format!("{OUTDATED}; {INSTALL}, or upgrade the chart: {}", self.message()),
            ),
            401 => (ApiErrorKind::Refused, "the cluster does not accept these credentials (401)".to_owned()),
            409 => (ApiErrorKind::Conflict, said()),
            410 | 429 => (ApiErrorKind::Busy, said()),
            408 => (ApiErrorKind::Unknown, said()),
            400..500 => (ApiErrorKind::Refused, said()),
            _ => (ApiErrorKind::Unknown, said()),
        };
        let error = ApiError::cluster(kind, format!("{}: {why}", self.call));
        ApiError { status: Some(self.code.as_u16()), ..error }
    }

    pub fn eviction(&self) -> Result<Eviction> {
        let about_budget = self.failure.details.kind.starts_with("poddisruptionbudget");
        Ok(Eviction::Refused(match self.code.as_u16() {
            200..300 => return Ok(Eviction::Accepted),
            _ if self.is_from_webhook() => Refusal::Webhook(self.message()),
            _ if !about_budget && self.is_gone() => return Ok(Eviction::Gone),
            401 => return Err(self.error()),
            403 if self.namespace_is_terminating() => Refusal::NamespaceTerminating,
            403 if !about_budget => Refusal::Forbidden(self.message()),
            429 if self.has_cause("DisruptionBudget") => Refusal::Pdb,
            429 => Refusal::Throttled { retry_after: self.retry_after.and_then(|wait| wait.try_into().ok()) },
            500 if self.failure.message.contains("more than one PodDisruptionBudget") => Refusal::SeveralPdbs,
            code => Refusal::Failed(format!("{} ({code})", self.message())),
        }))
    }
}
