//! Lifecycle actions, which have the same fields with or without an EventBridge envelope.

use jiff::Timestamp;

use super::{
    Malformed, Parsed,
    fields::{EventFields, quoted},
};
use crate::aws::{
    Transition,
    notice::{Destination, HookNotice, Notice, NoticeKind},
};

pub const TEST_NOTIFICATION: &str = "autoscaling:TEST_NOTIFICATION";

/// Parses a lifecycle action. `announced` is the transition that the envelope names, if there is one.
pub fn action(
    fields: EventFields,
    announced: Option<Transition>,
    at: Timestamp,
) -> Result<Parsed, Malformed> {
    if ["Event", "LifecycleTransition"].iter().any(|name| fields.text(name) == Some(TEST_NOTIFICATION)) {
        return Ok(test());
    }
    let transition = match (fields.required("LifecycleTransition"), announced) {
        (Ok(Transition::LAUNCHING), _) => Transition::Launch,
        (Ok(Transition::TERMINATING), _) => Transition::Terminate,
        (Ok(other), _) => {
            return Err(Malformed(format!("the LifecycleTransition {} is unknown", quoted(other))));
        }
        (Err(missing), announced) => announced.ok_or(missing)?,
    };
    let destination = match (fields.text("Destination"), transition) {
        (Some("WarmPool"), _) => Destination::WarmPool,
        (Some("AutoScalingGroup"), _) | (_, Transition::Launch) => Destination::Group,
        (_, Transition::Terminate) => Destination::Ec2,
    };
    let instance = fields.instance("EC2InstanceId")?;
    let hook = HookNotice {
        transition,
        group: fields.required("AutoScalingGroupName")?.to_owned(),
        name: fields.required("LifecycleHookName")?.to_owned(),
        token: fields.name("LifecycleActionToken")?.map(str::to_owned),
        destination,
    };
    Ok(Parsed::Notices(vec![Notice { instance, at, kind: NoticeKind::Hook(hook) }]))
}

pub fn test() -> Parsed {
    Parsed::Irrelevant("Auto Scaling is testing a hook's target".to_owned())
}
