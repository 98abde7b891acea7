//! What the answers of CloudWatch and Prometheus mean for a gate.

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::Value;

use crate::{
    CauseKind, Labels, minutes,
    policy::{Gate, PrometheusQuery, Rules},
    text::{clip, moment, printable},
};

pub const RUNTIME_PATH: &str = "/api/v1/status/runtimeinfo";
/// How long after Prometheus starts an empty answer is not trusted. An alert is pending for its `for`, often 15m.
const WARM_UP: SignedDuration = minutes(20);

/// The alarm or query that a gate reads. Gates with the same one share one reading.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Signal {
    Alarm(String),
    Query(PrometheusQuery),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum GateState {
    Open,
    /// The gate is closed, for this reason.
    Closed(String),
    /// The gate cannot be read, for this reason. It holds retirements as a closed gate does.
    Unreadable(String),
}

impl Gate {
    pub fn signal(&self) -> Option<Signal> {
        self.cloud_watch_alarm.clone().map(Signal::Alarm).or(self.prometheus.clone().map(Signal::Query))
    }
}

impl Rules {
    pub(crate) fn gates_for(&self, cause: CauseKind) -> impl Iterator<Item = &Gate> {
        self.gates.iter().filter(move |gate| gate.causes.contains(&cause))
    }
}

impl GateState {
    /// Returns the gate's state for an alarm. `state` is the alarm's, or `None` if CloudWatch has no such alarm.
    pub fn of_alarm(name: &str, state: Option<&str>) -> Self {
        match state {
            Some("OK") => Self::Open,
            Some("INSUFFICIENT_DATA") => Self::unreadable(format!(
                "alarm {name} has no data. If its metric is silent while all is well, set TreatMissingData to notBreaching"
            )),
            Some(state) => Self::closed(&format!("alarm {name} is in {state}")),
            None => Self::unreadable(format!("CloudWatch has no alarm called {name}")),
        }
    }

    pub fn of_series(series: &[String]) -> Self {
        match series {
            [] => Self::Open,
            [only] => Self::closed(&format!("its query returns {only}")),
            [first, ..] => {
                Self::closed(&format!("its query returns {} series, such as {first}", series.len()))
            }
        }
    }

    /// Returns the state of a gate whose query names a metric that the server does not know.
    pub fn of_unknown_metric(name: &str) -> Self {
        Self::unreadable(format!(
            "Prometheus has had no metric called {name} for a week. Correct the name, or write {{__name__=\"{name}\"}} \
             if it may be absent"
        ))
    }

    pub fn unreadable(why: impl std::fmt::Display) -> Self {
        Self::Unreadable(printable(&clip(&why.to_string(), 380)))
    }

    fn closed(why: &str) -> Self {
        Self::Closed(printable(&clip(why, 400)))
    }
}

#[derive(Deserialize)]
#[serde(tag = "status", rename_all = "lowercase", rename_all_fields = "camelCase")]
enum QueryAnswer {
    Success {
        data: Data,
        #[serde(default)]
        warnings: Vec<String>,
        /// Whether the result is incomplete. VictoriaMetrics sets this instead of a warning.
        #[serde(default)]
        is_partial: bool,
    },
    Error {
        error: String,
    },
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Data {
    result_type: String,
    result: Value,
}

#[derive(Deserialize)]
struct Series {
    metric: Labels,
}

/// Returns the series in an `/api/v1/query` response, in PromQL notation. `None` if the body is no such response.
pub fn series_in(body: &[u8]) -> Option<Result<Vec<String>, String>> {
    let (data, warnings, is_partial) = match serde_json::from_slice(body).ok()? {
        QueryAnswer::Success { data, warnings, is_partial } => (data, warnings, is_partial),
        QueryAnswer::Error { error } => return Some(Err(format!("Prometheus says: {error}"))),
    };
    if !matches!(data.result_type.as_str(), "vector" | "matrix") {
        return Some(Err(format!("the query gives a {}, and must give series", data.result_type)));
    }
    let series: Vec<Series> = serde_json::from_value(data.result).ok()?;
    // Some versions of Prometheus and Thanos put mere hints among the warnings.
    let warning = warnings.iter().map(String::as_str).find(|warning| !warning.starts_with("PromQL info"));
    let doubt = warning.or(is_partial.then_some("the server marks it as partial"));
    if let Some(doubt) = doubt.filter(|_| series.is_empty()) {
        return Some(Err(format!("the answer may be incomplete: {doubt}")));
    }
    let written = |Series { mut metric }| {
        let name = metric.remove("__name__").unwrap_or_default();
        let labels: Vec<_> = metric.iter().map(|(key, value)| format!("{key}={value:?}")).collect();
        format!("{name}{{{}}}", labels.join(","))
    };
    Some(Ok(series.into_iter().map(written).collect()))
}

/// Fails if Prometheus started too recently for an empty answer to be trusted. `body` is from [`RUNTIME_PATH`]. A
/// server that does not say when it started is trusted.
pub fn warmed_up(body: &[u8], now: Timestamp) -> Result<(), String> {
    let body: Value = serde_json::from_slice(body).unwrap_or_default();
    let started_at = Timestamp::deserialize(&body["data"]["startTime"]).ok();
    match started_at.and_then(|at| at.checked_add(WARM_UP).ok()).filter(|warm_at| now < *warm_at) {
        Some(warm_at) => {
            Err(format!("Prometheus has just started, and may miss alerts until {}", moment(warm_at)))
        }
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(kind: &str, result: Value, warnings: &[&str]) -> Result<Vec<String>, String> {
        let body = json!({"status": "success", "data": {"resultType": kind, "result": result}, "warnings": warnings});
        series_in(body.to_string().as_bytes()).unwrap()
    }

    #[test]
    fn only_a_whole_and_empty_answer_opens_a_gate() {
        assert_eq!(read("vector", json!([]), &[]), Ok(vec![]));
        let zero = json!([{"metric": {"__name__": "up", "job": "web"}, "value": [1, "0"]}]);
        assert_eq!(read("vector", zero, &[]), Ok(vec![r#"up{job="web"}"#.into()]));
        assert!(read("vector", json!([]), &["a store is down"]).unwrap_err().ends_with("a store is down"));
        assert!(read("scalar", json!([1, "0"]), &[]).unwrap_err().contains("must give series"));
        assert_eq!(series_in(b"<html>Sign in</html>"), None);
        assert_eq!(series_in(br#"{"status": "success"}"#), None);
    }

    #[test]
    fn a_hint_is_no_warning_and_a_partial_answer_needs_none() {
        let hint = "PromQL info: metric might not be a counter";
        assert_eq!(read("vector", json!([]), &[hint]), Ok(vec![]));
        assert!(read("vector", json!([]), &[hint, "a store is down"]).is_err());
        for is_partial in [true, false] {
            let data = json!({"resultType": "vector", "result": []});
            let body = json!({"status": "success", "isPartial": is_partial, "data": data});
            assert_eq!(series_in(body.to_string().as_bytes()).unwrap().is_err(), is_partial);
        }
    }

    #[test]
    fn only_an_alarm_that_is_ok_opens_its_gate() {
        for (state, is_open) in [
            (Some("OK"), true),
            (Some("INSUFFICIENT_DATA"), false),
            (Some("ALARM"), false),
            (Some("NEW"), false),
            (None, false),
        ] {
            assert_eq!(GateState::of_alarm("errors", state) == GateState::Open, is_open, "{state:?}");
        }
    }

    #[test]
    fn an_empty_answer_counts_once_the_server_has_run_for_a_while() {
        let info =
            json!({"status": "success", "data": {"startTime": "2026-03-02T11:00:00.25+01:00"}}).to_string();
        let at = |time: &str| format!("2026-03-02T{time}:00Z").parse().unwrap();
        assert!(
            warmed_up(info.as_bytes(), at("10:19")).unwrap_err().ends_with("until 2026-03-02 10:20:00 UTC")
        );
        assert_eq!(warmed_up(info.as_bytes(), at("10:21")), Ok(()));
        for silent in ["404 page not found", r#"{"status": "error", "error": "not implemented"}"#] {
            assert_eq!(warmed_up(silent.as_bytes(), at("10:00")), Ok(()));
        }
    }
}
