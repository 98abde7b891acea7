use offramp_core::account::TargetState;
use offramp_sim::account::AccountState;
use serde_json::{Value, json};

use super::{
    VPC,
    wire::{Answer, Form, Refusal},
};

pub fn answer(state: &AccountState, action: &str, form: &Form) -> Answer {
    match action {
        "DescribeTargetGroups" => {
            let (page, next) = form.page(state.target_groups.keys(), "PageSize", 400, 400)?;
            let groups = page.iter().map(|arn| {
                json!({"TargetGroupArn": arn, "VpcId": VPC, "TargetType": "instance", "LoadBalancerArns": ["balancer"]})
            });
            Ok(json!({"TargetGroups": Value::from_iter(groups), "NextMarker": next}))
        }
        "DescribeTargetHealth" => {
            let group = state.target_groups.get(form.need("TargetGroupArn")?);
            let group = group.ok_or_else(|| Refusal::new("TargetGroupNotFound", "Target group not found"))?;
            let targets = group.targets().into_iter().map(|target| {
                let state = match target.state {
                    TargetState::Healthy => "healthy",
                    TargetState::Unhealthy => "unhealthy",
                    TargetState::Draining => "draining",
                    TargetState::Unused => "unused",
                };
                json!({"Target": {"Id": target.instance, "Port": 30080}, "TargetHealth": {"State": state}})
            });
            Ok(json!({"TargetHealthDescriptions": Value::from_iter(targets)}))
        }
        _ => Err(Refusal::unknown(action)),
    }
}
