//! Plain HTTP reads, signed where they go to AWS. Amazon Managed Service for Prometheus has no SDK for queries, and
//! one read each of CloudWatch and ARC is not worth theirs in every function.

use std::time::{Duration, SystemTime};

use aws_credential_types::provider::ProvideCredentials;
use aws_sigv4::{
    http_request::{SignableBody, SignableRequest, SigningSettings, sign},
    sign::v4::SigningParams,
};
use aws_types::service_config::ServiceConfigKey;
use http::StatusCode;
use offramp_engine::{ApiError, ApiErrorKind, Result};
use reqwest::Client;

use crate::{
    Account,
    account::domain_of,
    call::{FIRST_PAUSE, causes, kind_of},
};

const TIME_LIMIT: Duration = Duration::from_secs(4);
const LONGEST_BODY: usize = 4 << 20;

/// A service's signing name and region.
pub struct Signing<'a> {
    pub service: &'a str,
    pub region: &'a str,
}

/// Returns the endpoint that the service's SDK would use: its own setting, that of all services, or the region's.
pub fn endpoint(account: &Account, service_id: &str, host_prefix: &str) -> String {
    let (config, region) = (account.config(), account.region());
    let key =
        ServiceConfigKey::builder().service_id(service_id).env("AWS_ENDPOINT_URL").profile("endpoint_url");
    let own =
        config.service_config().zip(key.build().ok()).and_then(|(settings, key)| settings.load_config(key));
    if let Some(url) = own.as_deref().or(config.endpoint_url()) {
        return url.trim_end_matches('/').to_owned();
    }
    // In GovCloud, CloudWatch's usual endpoint is its FIPS one.
    let has_one_name = service_id == "CloudWatch" && region.starts_with("us-gov-");
    let fips = if config.use_fips() == Some(true) && !has_one_name { "-fips" } else { "" };
    format!("https://{host_prefix}{fips}.{region}.{}", domain_of(region))
}

/// Sends a request, and once more after throttling or a server error. It follows no redirect. `what` begins each error.
pub async fn send(
    account: &Account,
    what: &str,
    request: http::Result<http::Request<String>>,
    signing: Option<Signing<'_>>,
) -> Result<(StatusCode, Vec<u8>)> {
    let failed = |why: String| ApiError::cloud(ApiErrorKind::Unknown, format!("{what}: {why}"));
    let mut request = request.map_err(|error| failed(error.to_string()))?;
    if let Some(signing) = signing {
        add_signature(account, &mut request, signing).await.map_err(failed)?;
    }
    let client = account.http().map_err(|error| failed(causes(error)))?;
    let (status, body) = exchange(client, request.clone()).await.map_err(failed)?;
    if status.is_success() || kind_of_failure(status, &body) == ApiErrorKind::Refused {
        return Ok((status, body));
    }
    tokio::time::sleep(FIRST_PAUSE).await;
    exchange(client, request).await.map_err(failed)
}

/// Classifies a failure. AWS's JSON protocols may show throttling only in the body's `__type`, with status 400.
pub fn kind_of_failure(status: StatusCode, body: &[u8]) -> ApiErrorKind {
    let body: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
    let code = body["__type"].as_str().and_then(|name| name.rsplit('#').next());
    kind_of(status.as_u16(), code.unwrap_or_default())
}

async fn exchange(client: &Client, request: http::Request<String>) -> Result<(StatusCode, Vec<u8>), String> {
    let unsent = |error: reqwest::Error| causes(&error.without_url());
    let mut request = reqwest::Request::try_from(request).map_err(unsent)?;
    *request.timeout_mut() = Some(TIME_LIMIT);
    let mut response = client.execute(request).await.map_err(unsent)?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(unsent)? {
        body.extend_from_slice(&chunk);
        if body.len() > LONGEST_BODY {
            return Err("the answer is over 4 MiB".into());
        }
    }
    Ok((response.status(), body))
}

async fn add_signature(
    account: &Account,
    request: &mut http::Request<String>,
    Signing { service, region }: Signing<'_>,
) -> Result<(), String> {
    let provider = account.config().credentials_provider().ok_or("there are no AWS credentials")?;
    let identity = provider.provide_credentials().await.map_err(|error| causes(&error))?.into();
    let params = SigningParams::builder().identity(&identity).region(region).name(service);
    let params = params.time(SystemTime::now()).settings(SigningSettings::default()).build();
    let params = params.map_err(|error| error.to_string())?.into();
    let headers =
        request.headers().iter().filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
    let body = SignableBody::Bytes(request.body().as_bytes());
    let signed = SignableRequest::new(request.method().as_str(), request.uri().to_string(), headers, body)
        .and_then(|signable| sign(signable, &params))
        .map_err(|_| "the request cannot be signed")?;
    signed.into_parts().0.apply_to_request_http1x(request);
    Ok(())
}

#[cfg(test)]
mod tests {
    use aws_config::{Region, SdkConfig};
    use aws_types::service_config::LoadServiceConfig;

    use super::*;

    /// A configuration that acts as if `AWS_ENDPOINT_URL_CLOUDWATCH` were set.
    #[derive(Debug)]
    struct OwnEndpoint;

    impl LoadServiceConfig for OwnEndpoint {
        fn load_config(&self, key: ServiceConfigKey<'_>) -> Option<String> {
            ((key.env(), key.service_id()) == ("AWS_ENDPOINT_URL", "CloudWatch"))
                .then(|| "http://127.0.0.1:1/".into())
        }
    }

    #[test]
    fn an_endpoint_follows_the_sdks_settings() {
        let config = |region| SdkConfig::builder().region(Region::from_static(region));
        for (config, expected) in [
            (
                config("cn-north-1"),
                ["https://monitoring.cn-north-1.amazonaws.com.cn", "https://arc.cn-north-1.amazonaws.com.cn"],
            ),
            (
                config("us-east-2").use_fips(true),
                [
                    "https://monitoring-fips.us-east-2.amazonaws.com",
                    "https://arc-fips.us-east-2.amazonaws.com",
                ],
            ),
            (
                config("us-gov-west-1").use_fips(true),
                [
                    "https://monitoring.us-gov-west-1.amazonaws.com",
                    "https://arc-fips.us-gov-west-1.amazonaws.com",
                ],
            ),
            (
                config("us-east-2").endpoint_url("http://127.0.0.1:2").service_config(OwnEndpoint),
                ["http://127.0.0.1:1", "http://127.0.0.1:2"],
            ),
        ] {
            let account = Account::new(&config.build()).unwrap();
            assert_eq!(
                [endpoint(&account, "CloudWatch", "monitoring"), endpoint(&account, "ARC", "arc")],
                expected
            );
        }
    }
}
