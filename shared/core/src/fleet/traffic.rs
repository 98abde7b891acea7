//! One reading of the load balancers, shared by all retirements so that calls do not grow with their number.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::{
    InstanceId,
    aws::{CLASSIC_PREFIX, Target, TargetState},
    record::Record,
    seconds,
};

/// The Lease that is held to read the load balancers for all retirements. Its note is the reading.
pub const TRAFFIC_LEASE: &str = "traffic";

/// The note on the traffic Lease.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct TrafficReading {
    /// When the reading was complete.
    pub at: Timestamp,
    /// Every instance that was retiring then.
    pub instances: BTreeMap<InstanceId, TargetHealth>,
}

/// An instance's state in the load balancers. Each field names one target group in which it has that state.
#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct TargetHealth {
    pub serving: Option<String>,
    pub draining: Option<String>,
    /// A target group that would have no healthy target left if the retiring instances went.
    pub last_healthy: Option<String>,
}

impl TargetHealth {
    pub fn registered_in(&self) -> Option<&str> {
        self.serving.as_deref().or(self.draining.as_deref())
    }
}

/// Returns the pause between two readings, which keeps within the API's rate however many groups there are.
pub fn pause_between_readings(target_groups: usize) -> SignedDuration {
    SignedDuration::from_millis(target_groups as i64 * 60).max(seconds(1))
}

impl TrafficReading {
    /// Returns a blank reading that covers `asking` and the instances of these retirements that are under way, and
    /// those of them that will stop serving.
    pub fn begin(asking: &InstanceId, active: &[Record], at: Timestamp) -> (Self, BTreeSet<InstanceId>) {
        let is_leaving = |it: &&Record| it.status.is_involuntary() || it.status.admitted_for().is_some();
        // An unused replacement yields, or it and the node that needs it would wait for each other.
        // So does a move that has yet to launch, since an unused replacement may have the room that it waits for.
        let yields = |Record { status, .. }: &&Record| {
            (status.returns_replacement() || (status.move_to().is_some() && !status.has_surge()))
                && !status.is_involuntary()
                && !status.is_draining()
        };
        let mut leaving: BTreeSet<_> =
            active.iter().filter(is_leaving).map(|it| &it.instance).chain([asking]).cloned().collect();
        let instances = leaving.iter().map(|id| (id.clone(), TargetHealth::default())).collect();
        active.iter().filter(yields).for_each(|record| _ = leaving.remove(&record.instance));
        (Self { at, instances }, leaving)
    }

    /// Adds one target group. `leaving` are the instances that will stop serving. `registered_by_group` says
    /// that an instance's Auto Scaling group put it there, and so ignores the exclusion label and takes it
    /// out on termination.
    pub fn add(
        &mut self,
        arn: &str,
        targets: &[Target],
        leaving: &BTreeSet<InstanceId>,
        registered_by_group: impl Fn(&InstanceId) -> bool,
    ) {
        let name = || {
            Some(match arn.strip_prefix(CLASSIC_PREFIX) {
                Some(name) => format!("Classic Load Balancer {name}"),
                None => format!("target group {}", arn.split('/').nth(1).unwrap_or(arn)),
            })
        };
        let stays = |it: &&Target| it.state == TargetState::Healthy && !leaving.contains(&it.instance);
        let staying = targets.iter().filter(stays).count();
        for target in targets {
            let Some(standing) = self.instances.get_mut(&target.instance) else { continue };
            match target.state {
                TargetState::Draining => standing.draining = name(),
                TargetState::Unused => {}
                _ if registered_by_group(&target.instance) => {}
                TargetState::Healthy | TargetState::Unhealthy => standing.serving = name(),
            }
            if target.state == TargetState::Healthy && staying == usize::from(stays(&target)) {
                standing.last_healthy = name();
            }
        }
    }
}
