//! Outside signals that voluntary retirements wait for.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::CauseKind;

pub const QUERY_PATH: &str = "/api/v1/query";

#[skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Gate {
    /// What blockers call it.
    #[schemars(length(min = 1, max = 63))]
    pub name: String,
    /// The voluntary causes that wait for it.
    #[serde(default = "all_but_repair")]
    pub causes: Vec<CauseKind>,
    /// A CloudWatch alarm's name. The gate is closed unless that is `OK`.
    #[schemars(length(min = 1, max = 255))]
    pub cloud_watch_alarm: Option<String>,
    /// The gate is closed while this query returns any series.
    pub prometheus: Option<PrometheusQuery>,
    /// If it closes after a Roll has moved pods to new nodes, the Roll fails. One that cannot be read only holds it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub halts_rolls: bool,
}

#[skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PrometheusQuery {
    /// PromQL, such as `ALERTS{alertstate="firing",severity="critical"}`.
    #[schemars(length(min = 1, max = 4_000))]
    pub query: String,
    /// The server's address, without `/api/v1/query`. Requests to Amazon Managed Service for Prometheus are signed.
    #[schemars(length(max = 500), regex(pattern = "^https?://[^/@?# ]+(/[^?# ]*)?$"))]
    pub url: Option<String>,
    /// A Service that is reached through the API server's proxy, as `NAMESPACE/NAME:PORT`. The path before `/api/v1/query`
    /// may follow, such as `/prometheus`.
    #[schemars(
        with = "Option<String>",
        length(max = 300),
        regex(pattern = "^[a-z0-9-]+/[a-z0-9-]+:[a-z0-9-]+(/[A-Za-z0-9_:/-]*)?$")
    )]
    pub service: Option<ServicePort>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ServicePort {
    pub namespace: String,
    /// `NAME:PORT`, as the proxy and RBAC both name it.
    pub name_and_port: String,
    /// The path before `/api/v1/query`: empty, or with a leading slash and no trailing one.
    pub path: String,
}

impl std::str::FromStr for ServicePort {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_label = |part: &str| {
            !part.is_empty() && part.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-')
        };
        let (namespace, rest) = text.split_once('/').unwrap_or_default();
        let (name_and_port, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let is_valid = is_label(namespace)
            && name_and_port.split_once(':').is_some_and(|(name, port)| is_label(name) && is_label(port))
            // With no dot or escape, it cannot lead out of the Service's proxy.
            && path.chars().all(|c| c.is_ascii_alphanumeric() || "_:/-".contains(c));
        if !is_valid {
            return Err(
                "a Service is given as NAMESPACE/NAME:PORT[/PATH], such as monitoring/prometheus:9090".into(),
            );
        }
        let path = path.trim_end_matches('/').trim_end_matches(QUERY_PATH);
        Ok(Self { namespace: namespace.into(), name_and_port: name_and_port.into(), path: path.into() })
    }
}

impl TryFrom<String> for ServicePort {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<ServicePort> for String {
    fn from(service: ServicePort) -> Self {
        format!("{}/{}{}", service.namespace, service.name_and_port, service.path)
    }
}

fn all_but_repair() -> Vec<CauseKind> {
    CauseKind::holdable().filter(|kind| *kind != CauseKind::Repair).collect()
}

impl Gate {
    pub const NEEDS_ONE_SOURCE: &str = "a gate has either cloudWatchAlarm or prometheus";
    pub const NEEDS_ONE_SERVER: &str = "a query has either url or service";
}

pub(super) fn check_gates(gates: &[Gate], place: &str) -> Result<(), String> {
    for (index, gate) in gates.iter().enumerate() {
        let (field, why) = match &gate.prometheus {
            query if query.is_some() == gate.cloud_watch_alarm.is_some() => ("", Gate::NEEDS_ONE_SOURCE),
            Some(query) if query.url.is_some() == query.service.is_some() => {
                (".prometheus", Gate::NEEDS_ONE_SERVER)
            }
            Some(PrometheusQuery { url: Some(url), .. }) if url.contains(['@', '?', '#']) => {
                (".prometheus.url", "a URL holds no credentials and no parameters")
            }
            _ => continue,
        };
        return Err(format!("{place}.gates[{index}]{field}: {why}"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::policy::{Policy, ServicePort};

    #[test]
    fn a_wrong_gate_is_named_by_its_field_and_its_url_is_not_repeated() {
        for (gate, field) in [
            (json!({"name": "a"}), "spec.gates[0]: a gate has either"),
            (json!({"name": "a", "prometheus": {"query": "up"}}), "spec.gates[0].prometheus: a query has"),
            (json!({"name": "a", "prometheus": {"query": "up", "service": "prom"}}), "NAMESPACE/NAME:PORT"),
            (json!({"name": "a", "prometheus": {"query": "up", "url": "https://me:secret@prom"}}), ".url: "),
        ] {
            let error = Policy::from_spec(&json!({"gates": [gate]})).unwrap_err();
            assert!(error.contains(field) && !error.contains("secret"), "{error}");
        }
    }

    #[test]
    fn a_service_may_have_a_path_that_stays_inside_its_proxy() {
        let path =
            |tail: &str| format!("metrics/select:8481{tail}").parse::<ServicePort>().map(|it| it.path).ok();
        assert_eq!(path("").as_deref(), Some(""));
        for tail in
            ["/select/0:1/prometheus", "/select/0:1/prometheus/", "/select/0:1/prometheus/api/v1/query"]
        {
            assert_eq!(path(tail).as_deref(), Some("/select/0:1/prometheus"));
        }
        assert_eq!([path("/../../pods"), path("/%2e%2e"), path("/a?b")], [None, None, None]);
    }
}
