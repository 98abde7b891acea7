use offramp_core::aws::{CLASSIC_PREFIX, TargetState};
use offramp_sim::account::AccountState;
use serde_json::{Value, json};

use super::{
    VPC,
    wire::{Answer, Form, Refusal},
};

pub fn answer(state: &AccountState, action: &str, form: &Form) -> Answer {
    match action {
        "DescribeTargetGroups" => {
            let (page, next) = form.page(
                state.target_groups.keys().filter(|id| !id.starts_with(CLASSIC_PREFIX)),
                "PageSize",
                400,
                400,
            )?;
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
        "DescribeLoadBalancers" => {
            let names = state.target_groups.keys().filter_map(|id| id.strip_prefix(CLASSIC_PREFIX));
            let (page, next) = form.page(names, "PageSize", 400, 400)?;
            let balancers = page.iter().map(|name| json!({"LoadBalancerName": name, "VPCId": VPC}));
            Ok(json!({"LoadBalancerDescriptions": Value::from_iter(balancers), "NextMarker": next}))
        }
        "DescribeInstanceHealth" => {
            let balancer =
                state.target_groups.get(&format!("{CLASSIC_PREFIX}{}", form.need("LoadBalancerName")?));
            let balancer = balancer
                .ok_or_else(|| Refusal::new("LoadBalancerNotFound", "There is no such load balancer"))?;
            let instances = balancer.targets().into_iter().map(|target| {
                let (state, description) = match target.state {
                    TargetState::Healthy => ("InService", "N/A"),
                    TargetState::Draining => ("InService", "Instance deregistration currently in progress."),
                    TargetState::Unhealthy | TargetState::Unused => {
                        ("OutOfService", "Instance has failed health checks.")
                    }
                };
                json!({"InstanceId": target.instance, "State": state, "Description": description})
            });
            Ok(json!({"InstanceStates": Value::from_iter(instances)}))
        }
        _ => Err(Refusal::unknown(action)),
    }
}
