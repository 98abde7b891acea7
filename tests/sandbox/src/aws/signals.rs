//! CloudWatch's alarms and ARC's zonal shifts.

use offramp_sim::account::{AccountState, REGION};
use serde_json::{Value, json};

use super::wire::{Answer, Refusal};
use crate::identity::{ACCOUNT_ID, CLUSTER};

/// Every alarm is a composite one, which comes back only if its type is asked for. The region has no log alarms.
pub fn alarms(state: &AccountState, body: &Value) -> Answer {
    let lists =
        |field: &str, value: &str| body[field].as_array().is_some_and(|all| all.contains(&json!(value)));
    if lists("AlarmTypes", "LogAlarm") {
        return Err(Refusal::invalid("LogAlarm is not among the values of AlarmTypes"));
    }
    let asked = state
        .alarms
        .iter()
        .filter(|(name, _)| lists("AlarmNames", name) && lists("AlarmTypes", "CompositeAlarm"));
    let alarms = asked.map(|(name, state)| json!({"AlarmName": name, "StateValue": state}));
    Ok(json!({"MetricAlarms": null, "CompositeAlarms": Value::from_iter(alarms), "NextToken": null}))
}

/// What is optional comes as `null`, also for another party's resource in the region.
pub fn managed_resources(state: &AccountState) -> Value {
    let items = state.zonal_shifts.iter().map(|shift| {
        let arn = match &shift.group {
            Some(name) => format!(
                "arn:aws:autoscaling:{REGION}:{ACCOUNT_ID}:autoScalingGroup:1:autoScalingGroupName/{name}"
            ),
            None => format!("arn:aws:eks:{REGION}:{ACCOUNT_ID}:cluster/{CLUSTER}"),
        };
        json!({"arn": arn, "autoshifts": null, "zonalShifts": [{"appliedStatus": "APPLIED", "awayFrom": shift.away_from}]})
    });
    let theirs = json!({"arn": null, "zonalShifts": null, "autoshifts": null});
    json!({"items": Value::from_iter(items.chain([theirs])), "nextToken": null})
}
