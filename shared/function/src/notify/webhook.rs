//! Posts to a URL that is itself a secret. No error here holds the URL, its host, a header or the server's answer.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Duration};

use offramp_aws::{Account, call::AwsCall};
use reqwest::{
    Client, StatusCode, Url,
    header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue},
    redirect,
};
use serde::de::IgnoredAny;
use serde_json::Value;

use super::{Failure, format::MessageFormat, settings::UrlSource};

const TRIES: u32 = 2;
const TRY_LIMIT: Duration = Duration::from_secs(3);
/// The pause between messages. Slack takes one a second.
const PAUSE: Duration = Duration::from_secs(1);

pub struct Webhook {
    pub account: Arc<Account>,
    pub source: UrlSource,
    pub format: MessageFormat,
}

pub struct Endpoint<'a> {
    client: Client,
    url: Url,
    headers: HeaderMap,
    /// The stored values that a template may use, such as PagerDuty's routing key.
    secrets: Value,
    format: &'a MessageFormat,
}

impl Webhook {
    /// Returns the endpoint. It reads the URL each time, so a rotated one counts from the next sweep.
    pub async fn open(&self) -> Result<Endpoint<'_>, Failure> {
        let stored = self.stored().await?;
        let url = read_url(&stored).map_err(Failure::lasting)?;
        let secrets = serde_json::from_str::<Value>(&stored).unwrap_or_default();
        let headers = read_headers(&secrets["headers"]).map_err(Failure::lasting)?;
        let client = Client::builder().redirect(redirect::Policy::none()).timeout(TRY_LIMIT);
        let client = if is_loopback(&url) { client.no_proxy() } else { client };
        let client = client.user_agent(concat!("offramp/", env!("CARGO_PKG_VERSION"))).build();
        let client = client.map_err(|error| Failure::lasting(format!("cannot set up HTTPS: {error}")))?;
        Ok(Endpoint { client, url, headers, secrets, format: &self.format })
    }

    async fn stored(&self) -> Result<String, Failure> {
        let stored = match &self.source {
            UrlSource::Parameter(arn) => {
                let client = aws_sdk_ssm::Client::new(&arn.config(self.account.config()));
                let request = client.get_parameter().name(&arn.text).with_decryption(true);
                let answer = AwsCall::repeatable("ssm:GetParameter").send(|| request.clone().send()).await;
                answer.map(|answer| answer.parameter.and_then(|parameter| parameter.value))
            }
            UrlSource::Secret(arn) => {
                let client = aws_sdk_secretsmanager::Client::new(&arn.config(self.account.config()));
                let request = client.get_secret_value().secret_id(&arn.text);
                let answer = AwsCall::repeatable("secretsmanager:GetSecretValue")
                    .send(|| request.clone().send())
                    .await;
                answer.map(|answer| answer.secret_string)
            }
        };
        stored.map(Option::unwrap_or_default).map_err(|failure| failure.error.into())
    }
}

impl Endpoint<'_> {
    pub async fn post(&self, message: &Value) -> Result<(), Failure> {
        let body = self.format.body(message, &self.secrets).map_err(Failure::lasting)?;
        // A template leaves a notification out by giving nothing for it.
        if body.trim().is_empty() {
            return Ok(());
        }
        let is_json = serde_json::from_str::<IgnoredAny>(&body).is_ok();
        let content_type = if is_json { "application/json" } else { "text/plain; charset=utf-8" };
        let mut tried = 0;
        loop {
            let request = self
                .client
                .post(self.url.clone())
                .header(CONTENT_TYPE, content_type)
                .headers(self.headers.clone())
                .body(body.clone());
            let (why, may_pass) = match request.send().await.map(|answer| answer.status()) {
                Ok(status) if status.is_success() => return Ok(()),
                Ok(status) if status.is_redirection() => {
                    (format!("HTTP {status}; store the final URL"), false)
                }
                Ok(status) => (
                    format!("HTTP {status}"),
                    status.is_server_error()
                        || matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT),
                ),
                Err(error) if error.is_timeout() => {
                    (format!("no answer within {} s", TRY_LIMIT.as_secs()), true)
                }
                Err(error) if error.is_connect() => {
                    ("cannot connect: check DNS, route and certificate".into(), true)
                }
                Err(_) => ("the connection broke".into(), true),
            };
            tried += 1;
            if !may_pass || tried == TRIES {
                return Err(Failure { why, may_pass });
            }
            tokio::time::sleep(PAUSE).await;
        }
    }
}

/// Reads the URL, stored alone or under `url` in the JSON object that the Secrets Manager console makes.
fn read_url(stored: &str) -> Result<Url, String> {
    let object = serde_json::from_str::<Value>(stored).unwrap_or_default();
    let url = Url::parse(object["url"].as_str().unwrap_or(stored).trim());
    let url = url.map_err(|_| r#"the stored value is not a URL; store the URL alone, or {"url": "..."}"#)?;
    if url.scheme() == "https" || (url.scheme() == "http" && is_loopback(&url)) {
        Ok(url)
    } else {
        Err("the stored URL does not begin with https://".into())
    }
}

/// Reads headers from an object or its JSON text, since the Secrets Manager console stores only text under a key.
fn read_headers(stored: &Value) -> Result<HeaderMap, &'static str> {
    const PROBLEM: &str = r#"the stored headers are not valid; store them as "headers": {"NAME": "VALUE"}"#;
    let pairs = match stored {
        Value::Null => return Ok(HeaderMap::new()),
        Value::String(text) => serde_json::from_str::<BTreeMap<String, String>>(text),
        object => serde_json::from_value(object.clone()),
    };
    let header = |(name, value): (String, String)| {
        let mut value = HeaderValue::try_from(value.trim()).ok()?;
        value.set_sensitive(true);
        Some((HeaderName::try_from(name.trim()).ok()?, value))
    };
    pairs.ok().and_then(|pairs| pairs.into_iter().map(header).collect()).ok_or(PROBLEM)
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_are_read_in_both_forms_and_a_bad_one_is_not_shown() {
        let good = serde_json::json!({"Authorization": "GenieKey s3cret\n"});
        for stored in [good.to_string().into(), good] {
            assert_eq!(read_headers(&stored).unwrap()["authorization"], "GenieKey s3cret");
        }
        for bad in [r#"{"a b": "s3cret"}"#, r#"{"a": "s3cret\nb: c"}"#, r#"["s3cret"]"#, "s3cret"] {
            assert!(!read_headers(&bad.into()).unwrap_err().contains("s3cret"));
        }
    }

    #[test]
    fn plain_http_is_for_loopback_only() {
        for good in [
            "https://a.example/x\n",
            r#"{"url": "https://a.example/x"}"#,
            "http://127.0.0.1:1/",
            "http://[::1]/",
        ] {
            assert!(read_url(good).is_ok(), "{good}");
        }
        for bad in [
            "http://a.example/s3cret",
            "http://127.0.0.1.example/s3cret",
            "ftp://localhost/s3cret",
            "s3cret",
            "",
        ] {
            assert!(!read_url(bad).unwrap_err().contains("s3cret"), "{bad}");
        }
    }
}
