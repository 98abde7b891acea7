//! The account behind the engine's trait. Calls take no time and never fail by themselves.

use std::collections::BTreeMap;

use async_trait::async_trait;
use offramp_core::{
    InstanceId, SignedDuration,
    aws::{
        Activity, ClusterState, Group, HookResult, Instance, InstanceStatus, Launch, LaunchSource,
        LaunchTemplate, LifecycleHook, Member, NodeGroup, Target, UpdateRequest, UpdateState, ZonalShift,
        ownership::TagMatch,
    },
    record::wake::WakeUp,
    seconds,
};
use offramp_engine::{ApiError, ApiErrorKind, Cloud, HookCall, HookState, Members, Resize, Result};

use super::{Account, AccountState, AwsError, Hook, Machine, ScalingGroup, TargetGroup};

const ACTIVITY_PAGE: usize = 100;

impl From<AwsError> for ApiError {
    fn from(error: AwsError) -> Self {
        let is_busy = error.code == "ResourceInUseException";
        Self::cloud(if is_busy { ApiErrorKind::Busy } else { ApiErrorKind::Refused }, error.to_string())
    }
}

impl AccountState {
    fn named<'a>(&'a self, ids: &'a [InstanceId]) -> impl Iterator<Item = &'a Machine> {
        ids.iter().filter_map(|id| self.machines.get(id)).filter(|machine| self.is_listed(machine))
    }
}

impl Account {
    fn of_group<T: Default>(&self, name: &str, look: impl FnOnce(&ScalingGroup) -> T) -> Result<T> {
        Ok(self.read(|account| account.groups.get(name).map(look).unwrap_or_default()))
    }
}

#[async_trait]
impl Cloud for Account {
    async fn cluster_state(&self) -> Result<ClusterState> {
        Ok(self.called("cluster_state").read(|account| account.cluster_state))
    }

    async fn instances(&self, ids: &[InstanceId]) -> Result<Vec<Instance>> {
        Ok(self.called("instances").read(|account| account.named(ids).map(|m| m.instance.clone()).collect()))
    }

    async fn instances_tagged(&self, tag: &TagMatch) -> Result<Vec<Instance>> {
        Ok(self.called("instances_tagged").read(|account| {
            account
                .listed()
                .map(|m| &m.instance)
                .filter(|instance| tag.matches(&instance.tags))
                .cloned()
                .collect()
        }))
    }

    async fn instance_statuses(&self, only: Option<&InstanceId>) -> Result<Vec<InstanceStatus>> {
        Ok(self.called("instance_statuses").read(|account| {
            let asked = |machine: &&Machine| only.is_none_or(|id| *id == machine.instance.id);
            account.listed().filter(asked).filter_map(Machine::instance_status).collect()
        }))
    }

    async fn members(&self, ids: &[InstanceId]) -> Result<Vec<Member>> {
        Ok(self.called("members").read(|account| account.named(ids).filter_map(Machine::member).collect()))
    }

    async fn groups(&self, names: &[String], members: Members) -> Result<Vec<Group>> {
        Ok(self
            .called("groups")
            .read(|account| names.iter().filter_map(|name| account.describe_group(name, members)).collect()))
    }

    async fn groups_tagged(&self, tag: &TagMatch) -> Result<Vec<Group>> {
        Ok(self.called("groups_tagged").read(|account| {
            let tagged = account.groups.iter().filter(|(_, group)| tag.matches(&group.group.tags));
            tagged.filter_map(|(name, _)| account.describe_group(name, Members::With)).collect()
        }))
    }

    async fn hooks(&self, group: &str) -> Result<Vec<LifecycleHook>> {
        self.called("hooks").of_group(group, |group| group.hooks.iter().map(Hook::described).collect())
    }

    async fn activities(&self, group: &str) -> Result<Vec<Activity>> {
        self.called("activities")
            .of_group(group, |group| group.activities.iter().rev().take(ACTIVITY_PAGE).cloned().collect())
    }

    async fn launch_templates(&self, group: &Group) -> Result<Vec<LaunchTemplate>> {
        let uses = |template: &&LaunchTemplate| {
            let mut sources =
                group.launch.iter().chain(group.launch_overrides.iter().map(|(_, source)| source));
            sources.any(|source| matches!(source, LaunchSource::Template { id, .. } if *id == template.id))
        };
        Ok(self
            .called("launch_templates")
            .read(|account| account.templates.values().filter(uses).cloned().collect()))
    }

    async fn zonal_shifts(&self, groups: &[String]) -> Result<Vec<ZonalShift>> {
        let applies = |shift: &&ZonalShift| shift.group.as_ref().is_none_or(|group| groups.contains(group));
        Ok(self.read(|account| account.zonal_shifts.iter().filter(applies).cloned().collect()))
    }

    async fn alarm_states(&self, names: &[String]) -> Result<BTreeMap<String, String>> {
        let mut alarms = self.called("alarm_states").read(|account| account.alarms.clone());
        alarms.retain(|name, _| names.contains(name));
        Ok(alarms)
    }

    async fn query_prometheus(&self, url: &str, query: &str) -> Result<Vec<String>> {
        let unknown = || ApiError::cloud(ApiErrorKind::Unknown, format!("{url} does not answer"));
        self.called("query_prometheus").read(|account| account.series.get(query).cloned().ok_or_else(unknown))
    }

    async fn is_refreshing(&self, group: &str) -> Result<bool> {
        self.called("is_refreshing").of_group(group, |group| group.refreshing)
    }

    async fn is_node_group_busy(&self, node_group: &str) -> Result<bool> {
        let busy = |group: &ScalingGroup| {
            group.node_group.as_deref().or(group.group.node_group()) == Some(node_group)
                && (group.updating || group.group.deleting)
        };
        Ok(self.called("is_node_group_busy").read(|account| account.groups.values().any(busy)))
    }

    async fn node_group(&self, name: &str) -> Result<Option<NodeGroup>> {
        Ok(self.called("node_group").read(|account| account.describe_node_group(name)))
    }

    async fn start_update(&self, request: &UpdateRequest) -> Result<String> {
        Ok(self.called("start_update").edit(|account| account.start_update(request, false))?)
    }

    async fn update_state(&self, _: &str, id: &str) -> Result<UpdateState> {
        Ok(self.called("update_state").read(|account| account.update_state(id))?)
    }

    async fn target_groups(&self) -> Result<Vec<String>> {
        Ok(self.called("target_groups").read(|account| account.target_groups.keys().cloned().collect()))
    }

    async fn targets(&self, target_group: &str) -> Result<Vec<Target>> {
        Ok(self.called("targets").read(|account| {
            account.target_groups.get(target_group).map(TargetGroup::targets).unwrap_or_default()
        }))
    }

    async fn heartbeat(&self, hook: &HookCall) -> Result<HookState> {
        // The timer that was set for the old expiry finds the new one.
        Ok(self.called("heartbeat").edit_aside(|account| account.heartbeat(hook)))
    }

    async fn complete(&self, hook: &HookCall, result: HookResult) -> Result<HookState> {
        Ok(self.called("complete").edit(|account| account.complete(hook, result)))
    }

    async fn resize(&self, group: &str, size: Resize) -> Result<()> {
        Ok(self.called("resize").edit(|account| account.resize(group, size))?)
    }

    async fn launch(&self, group: &str, zone: &str, client_token: &str) -> Result<Launch> {
        Ok(self.called("launch").edit(|account| account.launch_instances(group, zone, client_token))?)
    }

    async fn terminate_member(&self, instance: &InstanceId, decrement: bool) -> Result<()> {
        Ok(self.called("terminate_member").edit(|account| account.terminate_member(instance, decrement))?)
    }

    async fn terminate_members(&self, group: &str, instances: &[InstanceId]) -> Result<()> {
        self.called("terminate_members").edit(|account| {
            account.validate_terminations(group, instances)?;
            Ok(instances.iter().try_for_each(|instance| account.terminate_member(instance, true))?)
        })
    }

    async fn terminate_instance(&self, instance: &InstanceId) -> Result<()> {
        Ok(self.called("terminate_instance").edit(|account| account.terminate_instance(instance))?)
    }

    async fn reboot(&self, instance: &InstanceId) -> Result<()> {
        Ok(self.called("reboot").edit(|account| account.reboot(instance))?)
    }

    async fn put_image_parameter(&self, name: &str, image: &str) -> Result<()> {
        self.called("put_image_parameter").edit(|account| account.put_image_parameter(name, image));
        Ok(())
    }

    async fn wake(&self, wake_up: &WakeUp, delay: SignedDuration) -> Result<()> {
        let refused = |message: String| ApiError::cloud(ApiErrorKind::Refused, message);
        if !(0..=900).contains(&delay.as_secs()) {
            return Err(refused(format!("InvalidParameterValue: DelaySeconds is {}", delay.as_secs())));
        }
        let body = wake_up.encode().map_err(|error| refused(error.to_string()))?;
        self.called("wake").edit_aside(|account| {
            let now = account.now();
            let queue =
                if wake_up.is_for_sweeper() { &mut account.sweep_queue } else { &mut account.wake_queue };
            queue.send(body, seconds(delay.as_secs()), now);
        });
        self.announce();
        Ok(())
    }
}
