//! The events that the account emits, shaped as EventBridge delivers them.

use offramp_core::{
    InstanceId, Timestamp,
    aws::{InstanceState, ScheduledEvent, Transition, notice::Destination},
};
use serde_json::{Value, json};

use super::{ACCOUNT_ID, AccountState, Action, Interruption, REGION};

fn whole_seconds(at: Timestamp) -> String {
    at.strftime("%Y-%m-%dT%H:%M:%SZ").to_string()
}

fn instance_arn(id: &InstanceId) -> Value {
    json!([format!("arn:aws:ec2:{REGION}:{ACCOUNT_ID}:instance/{id}")])
}

impl AccountState {
    fn emit(&mut self, source: &str, kind: &str, resources: Value, detail: Value) {
        let mut event = json!({
            "version": "0",
            "id": self.next_uuid(),
            "detail-type": kind,
            "source": source,
            "account": ACCOUNT_ID,
            "time": whole_seconds(self.now()),
            "region": REGION,
        });
        (event["resources"], event["detail"]) = (resources, detail);
        self.emitted.push(event);
    }

    pub(super) fn emit_state_change(&mut self, id: &InstanceId, state: InstanceState) {
        let detail = json!({"instance-id": id, "state": state});
        self.emit("aws.ec2", "EC2 Instance State-change Notification", instance_arn(id), detail);
    }

    pub(super) fn emit_interruption(&mut self, id: &InstanceId, how: Interruption, at: Timestamp) {
        let action = if how == Interruption::SpotStop { "stop" } else { "terminate" };
        let mut detail = json!({"instance-id": id, "instance-action": action});
        let kind = if how == Interruption::CapacityReservation {
            detail["instance-termination-time"] = whole_seconds(at).into();
            "EC2 Capacity Reservation Instance Interruption Warning"
        } else {
            "EC2 Spot Instance Interruption Warning"
        };
        self.emit("aws.ec2", kind, instance_arn(id), detail);
    }

    pub(super) fn emit_rebalance(&mut self, id: &InstanceId) {
        self.emit(
            "aws.ec2",
            "EC2 Instance Rebalance Recommendation",
            instance_arn(id),
            json!({"instance-id": id}),
        );
    }

    pub(super) fn emit_health(&mut self, ids: &[InstanceId], event: &ScheduledEvent, closed: bool) {
        let code = match event.code.as_str() {
            "instance-stop" => "AWS_EC2_INSTANCE_STOP_SCHEDULED",
            "instance-reboot" => "AWS_EC2_INSTANCE_REBOOT_MAINTENANCE_SCHEDULED",
            "system-reboot" => "AWS_EC2_SYSTEM_REBOOT_MAINTENANCE_SCHEDULED",
            "system-maintenance" => "AWS_EC2_INSTANCE_NETWORK_MAINTENANCE_SCHEDULED",
            _ => "AWS_EC2_INSTANCE_RETIREMENT_SCHEDULED",
        };
        let (status, entity_status) = if closed { ("closed", "RESOLVED") } else { ("upcoming", "PENDING") };
        let entities: Vec<_> =
            ids.iter().map(|id| json!({"entityValue": id, "status": entity_status})).collect();
        let detail = json!({
            "eventArn": format!("arn:aws:health:{REGION}::event/EC2/{code}/{}", event.id),
            "service": "EC2",
            "eventTypeCode": code,
            "eventTypeCategory": "scheduledChange",
            "eventScopeCode": "ACCOUNT_SPECIFIC",
            "communicationId": format!("{}-1", self.next_serial()),
            "statusCode": status,
            "startTime": event.not_before.unwrap_or(self.now()).strftime("%a, %d %b %Y %H:%M:%S GMT").to_string(),
            "eventRegion": REGION,
            "affectedEntities": entities,
            "affectedAccount": ACCOUNT_ID,
            "page": "1",
            "totalPages": "1",
            "backupEvent": "false",
        });
        self.emit("aws.health", "AWS Health Event", json!(ids), detail);
    }

    pub(super) fn emit_action(&mut self, action: &Action, from_warm_pool: bool) {
        let (kind, transition) = match action.hook.transition {
            Transition::Launch => {
                ("EC2 Instance-launch Lifecycle Action", "autoscaling:EC2_INSTANCE_LAUNCHING")
            }
            Transition::Terminate => {
                ("EC2 Instance-terminate Lifecycle Action", "autoscaling:EC2_INSTANCE_TERMINATING")
            }
        };
        let origin = match action.hook.transition {
            _ if from_warm_pool => "WarmPool",
            Transition::Launch => "EC2",
            Transition::Terminate => "AutoScalingGroup",
        };
        let destination = match action.destination {
            Destination::Ec2 => "EC2",
            Destination::Group => "AutoScalingGroup",
            Destination::WarmPool => "WarmPool",
        };
        let mut detail = json!({
            "LifecycleActionToken": action.token,
            "AutoScalingGroupName": action.group,
            "LifecycleHookName": action.hook.name,
            "EC2InstanceId": action.instance,
            "LifecycleTransition": transition,
            "Origin": origin,
            "Destination": destination,
        });
        if origin == destination {
            detail["Action"] = "ReplaceRootVolume".into();
        }
        let arn = format!(
            "arn:aws:autoscaling:{REGION}:{ACCOUNT_ID}:autoScalingGroup:00000000-0000-4000-8000-000000000000:\
             autoScalingGroupName/{}",
            action.group
        );
        self.emit("aws.autoscaling", kind, json!([arn]), detail);
    }
}
