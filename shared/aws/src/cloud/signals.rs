//! CloudWatch alarms, Prometheus queries and ARC's zonal shifts.

use std::collections::BTreeMap;

use http::{Request, header::CONTENT_TYPE};
use offramp_core::{
    Timestamp,
    aws::ZonalShift,
    policy::{QUERY_PATH, signal},
    text::clip,
};
use offramp_engine::{ApiError, ApiErrorKind, Result};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::signed::{self, Signing};
use crate::{Account, account::domain_of};

const ALARMS_A_CALL: usize = 100;

pub(super) async fn read<T: DeserializeOwned>(
    account: &Account,
    action: &str,
    service: &str,
    request: http::Result<Request<String>>,
) -> Result<T> {
    let signing = Signing { service, region: account.region() };
    let (status, body) = signed::send(account, action, request, Some(signing)).await?;
    let failed = |kind, why: String| ApiError::cloud(kind, format!("{action}: {why}"));
    if status.is_success() {
        return serde_json::from_slice(&body)
            .map_err(|error| failed(ApiErrorKind::Unknown, format!("cannot read the answer: {error}")));
    }
    Err(failed(signed::kind_of_failure(status, &body), refusal(status, &body)))
}

/// Returns the status and the message's first line. A signature error goes on to quote the session token.
fn refusal(status: http::StatusCode, body: &[u8]) -> String {
    let body: Value = serde_json::from_slice(body).unwrap_or_default();
    let message = body["message"].as_str().or(body["Message"].as_str()).and_then(|text| text.lines().next());
    format!(
        "HTTP {}{}",
        status.as_u16(),
        message.map(|text| format!(": {}", clip(text, 300))).unwrap_or_default()
    )
}

/// In AWS's JSON protocols, a list with nothing in it may be absent or `null`.
type List<T> = Option<Vec<T>>;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Alarms {
    metric_alarms: List<Alarm>,
    composite_alarms: List<Alarm>,
    log_alarms: List<Alarm>,
    next_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Alarm {
    alarm_name: String,
    state_value: String,
}

pub async fn alarm_states(account: &Account, names: &[String]) -> Result<BTreeMap<String, String>> {
    let mut states = states_of(account, names, &["MetricAlarm", "CompositeAlarm"]).await?;
    let missing: Vec<_> = names.iter().filter(|name| !states.contains_key(*name)).cloned().collect();
    match states_of(account, &missing, &["LogAlarm"]).await {
        // A region without log alarms may refuse the type.
        Err(error) if error.kind == ApiErrorKind::Refused => {}
        log_alarms => states.extend(log_alarms?),
    }
    Ok(states)
}

async fn states_of(account: &Account, names: &[String], types: &[&str]) -> Result<BTreeMap<String, String>> {
    let mut states = BTreeMap::new();
    for names in names.chunks(ALARMS_A_CALL) {
        let mut body = json!({"AlarmNames": names, "AlarmTypes": types});
        loop {
            let request = Request::post(signed::endpoint(account, "CloudWatch", "monitoring") + "/")
                .header(CONTENT_TYPE, "application/x-amz-json-1.0")
                .header("x-amz-target", "GraniteServiceVersion20100801.DescribeAlarms")
                .body(body.to_string());
            let page: Alarms = read(account, "cloudwatch:DescribeAlarms", "monitoring", request).await?;
            let alarms = [page.metric_alarms, page.composite_alarms, page.log_alarms].into_iter().flatten();
            states.extend(alarms.flatten().map(|alarm| (alarm.alarm_name, alarm.state_value)));
            let Some(token) = page.next_token.filter(|token| !token.is_empty()) else { break };
            body["NextToken"] = json!(token);
        }
    }
    Ok(states)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ManagedResources {
    items: List<ManagedResource>,
    next_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ManagedResource {
    arn: Option<String>,
    zonal_shifts: List<Shift>,
    autoshifts: List<Shift>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Shift {
    applied_status: String,
    away_from: String,
}

/// Returns the zonal shifts of these groups, and of `cluster`, which is given if it has zonal shift enabled. They are
/// polled because events can be lost, and none reports an expiry.
pub async fn zonal_shifts(
    account: &Account,
    cluster: Option<&str>,
    groups: &[String],
) -> Result<Vec<ZonalShift>> {
    let mut shifts = Vec::new();
    let mut next_page = (cluster.is_some() || !groups.is_empty()).then(String::new);
    while let Some(page) = next_page {
        let url = format!(
            "{}/managedresources?maxResults=100{page}",
            signed::endpoint(account, "ARC Zonal Shift", "arc-zonal-shift")
        );
        let request = Request::get(url).body(String::new());
        let page: ManagedResources =
            read(account, "arc-zonal-shift:ListManagedResources", "arc-zonal-shift", request).await?;
        for ManagedResource { arn, zonal_shifts, autoshifts } in page.items.into_iter().flatten() {
            let arn = arn.unwrap_or_default();
            let group = match arn.split_once(":autoScalingGroupName/") {
                Some((_, name)) if groups.iter().any(|group| group == name) => Some(name.to_owned()),
                None if cluster.is_some_and(|name| {
                    arn.contains(":eks:") && arn.ends_with(&format!(":cluster/{name}"))
                }) =>
                {
                    None
                }
                _ => continue,
            };
            let applied = zonal_shifts
                .into_iter()
                .chain(autoshifts)
                .flatten()
                .filter(|shift| shift.applied_status == "APPLIED");
            shifts
                .extend(applied.map(|shift| ZonalShift { group: group.clone(), away_from: shift.away_from }));
        }
        next_page = page.next_token.filter(|token| !token.is_empty()).map(|token| form("&nextToken", &token));
    }
    Ok(shifts)
}

fn form(key: &str, value: &str) -> String {
    format!("{key}={}", form_urlencoded::byte_serialize(value.as_bytes()).collect::<String>())
}

/// Returns the region of a workspace's regional, FIPS, dual-stack or VPC endpoint. No other host is sent a signature.
fn managed_region(url: &str) -> Option<&str> {
    let host = url.strip_prefix("https://")?.split('/').next()?;
    let is_interface = host.starts_with("vpce-");
    let host = if is_interface { host.split_once('.')?.1 } else { host };
    let (service, rest) = host.split_once('.')?;
    let (region, domain) = rest.split_once('.')?;
    let is_of_aws = match is_interface {
        true => domain.strip_prefix("vpce.") == Some(domain_of(region)),
        false => [domain_of(region), "api.aws"].contains(&domain),
    };
    // Anyone may own a bucket, whose host has `s3` in the region's place.
    let is_region = region.split_once('-').is_some_and(|(area, _)| area.chars().all(char::is_alphabetic));
    (matches!(service, "aps-workspaces" | "aps-workspaces-fips") && is_region && is_of_aws).then_some(region)
}

pub async fn query_prometheus(account: &Account, url: &str, query: &str) -> Result<Vec<String>> {
    // The console shows a workspace's address with the path.
    let server = url.trim_end_matches('/').trim_end_matches(QUERY_PATH);
    let request = Request::post(format!("{server}{QUERY_PATH}"))
        .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
        .body(form("query", query));
    let signing = managed_region(url).map(|region| Signing { service: "aps", region });
    let (status, body) = signed::send(account, url, request, signing).await?;
    let foreign = || Err(format!("{url} does not answer as Prometheus does ({})", refusal(status, &body)));
    let refused = |why: String| ApiError::cloud(ApiErrorKind::Refused, why);
    let series = signal::series_in(&body).unwrap_or_else(foreign).map_err(refused)?;
    // A managed workspace has no start time.
    if series.is_empty() && managed_region(url).is_none() {
        let request = Request::get(format!("{server}{}", signal::RUNTIME_PATH)).body(String::new());
        let (_, body) = signed::send(account, url, request, None).await?;
        signal::warmed_up(&body, Timestamp::now()).map_err(refused)?;
    }
    Ok(series)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_workspace_of_aws_gets_a_signature() {
        for host in [
            "aps-workspaces.eu-west-1.amazonaws.com",
            "aps-workspaces.eu-west-1.api.aws",
            "aps-workspaces-fips.eu-west-1.amazonaws.com",
            "vpce-0a1b-c2d3.aps-workspaces.eu-west-1.vpce.amazonaws.com",
        ] {
            assert_eq!(
                managed_region(&format!("https://{host}/workspaces/ws-1")),
                Some("eu-west-1"),
                "{host}"
            );
        }
        for other in [
            "https://aps-workspaces.eu-west-1.amazonaws.com.example.com/workspaces/ws-1",
            "https://aps-workspaces.s3.amazonaws.com/workspaces/ws-1",
            "https://aps-workspaces.s3-eu-west-1.amazonaws.com/workspaces/ws-1",
            "https://vpce-0a1b-c2d3.vpce-svc-4e5f.eu-west-1.vpce.amazonaws.com/workspaces/ws-1",
            "http://aps-workspaces.eu-west-1.amazonaws.com/workspaces/ws-1",
            "https://prometheus.example.com/aps-workspaces.eu-west-1.amazonaws.com",
        ] {
            assert_eq!(managed_region(other), None, "{other}");
        }
    }
}
