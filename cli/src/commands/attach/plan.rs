//! What attaching or detaching a group changes. Each plan holds only what is still to do, in a safe order.

use std::fmt;

use offramp_core::{
    InstanceId,
    aws::{
        Group, Instance,
        ownership::{LAUNCH_HOOK, MANAGED_TAG, Scope, TERMINATE_HOOK},
    },
    kubernetes::Node,
    policy::{Mode, Policy, Rules},
    pool::PoolKind,
    record::Retirement,
    text,
};
use serde::Serialize;

use crate::connection::fleet::{GroupState, LAUNCHING, TERMINATING, is_tagged};

/// The hooks' heartbeat timeout in seconds. An unanswered hook costs this long and does no harm.
pub const HEARTBEAT_TIMEOUT: i32 = 300;
pub const DEFAULT_RESULT: &str = "CONTINUE";

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(tag = "action", rename_all = "camelCase")]
pub enum GroupChange {
    TagGroup,
    /// Tags the group without passing the tag on to new instances.
    TagGroupOnly,
    TagInstances {
        instances: Vec<InstanceId>,
    },
    PutHook {
        hook: &'static str,
        transition: &'static str,
    },
    SwitchRepairOn,
    RemoveRepairOverride,
    DeleteHook {
        hook: &'static str,
    },
    UntagInstances {
        instances: Vec<InstanceId>,
    },
    UntagGroup,
}

impl fmt::Display for GroupChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TagGroup => write!(f, "tag the group and its future instances {MANAGED_TAG}"),
            Self::TagGroupOnly => write!(f, "tag the group, and not its instances, {MANAGED_TAG}"),
            Self::TagInstances { instances } => write!(f, "tag {}", text::count(instances.len(), "instance")),
            Self::PutHook { hook, .. } => {
                write!(f, "set the hook {hook} ({HEARTBEAT_TIMEOUT} s, then {DEFAULT_RESULT})")
            }
            Self::SwitchRepairOn => write!(f, "switch repair on, by adding it to the policy's repairGroups"),
            Self::RemoveRepairOverride => write!(f, "take it out of the policy's repairGroups"),
            Self::DeleteHook { hook } => write!(f, "delete the hook {hook}"),
            Self::UntagInstances { instances } => {
                write!(f, "untag {}", text::count(instances.len(), "instance"))
            }
            Self::UntagGroup => write!(f, "remove the group's tag {MANAGED_TAG}"),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct AttachPlan {
    pub group: String,
    #[serde(skip_serializing_if = "PoolKind::is_default")]
    pub kind: PoolKind,
    pub changes: Vec<GroupChange>,
    pub notes: Vec<String>,
    /// The YAML that a NodePool's owner is to add to its EC2NodeClass.
    #[serde(rename = "nodeClassLines", skip_serializing_if = "Vec::is_empty")]
    pub node_class_lines: Vec<String>,
    /// A reason to ask before going ahead.
    pub doubt: Option<String>,
    /// Why the group is not changed, or not fully.
    pub error: Option<String>,
}

impl AttachPlan {
    fn new(state: &GroupState, scope: &Scope) -> Self {
        let error = state.other_cluster(scope).map(|other| {
            format!(
                "its tags, or an instance's, name the cluster {other}; check --cluster, or correct the tags"
            )
        });
        Self { group: state.group.name.clone(), error, ..Self::default() }
    }

    pub fn tag(&mut self, instances: &[Instance], scope: &Scope) {
        let instances = instances_where(instances, scope, false);
        self.changes.extend((!instances.is_empty()).then_some(GroupChange::TagInstances { instances }));
    }

    pub fn untag(&mut self, instances: &[Instance], scope: &Scope) {
        let instances = instances_where(instances, scope, true);
        self.changes.extend((!instances.is_empty()).then_some(GroupChange::UntagInstances { instances }));
    }

    /// Has the pool repaired, unless it is already. `rules_in` gives its rules under a policy.
    pub fn switch_repair_on(&mut self, policy: &Policy, rules_in: impl Fn(&Policy) -> Rules) {
        let listed = Policy { repair_groups: vec![self.group.clone()], ..policy.clone() };
        match rules_in(&listed).repair.mode {
            _ if self.error.is_some() || rules_in(policy).repair.mode == Mode::Act => {}
            Mode::Act => self.changes.push(GroupChange::SwitchRepairOn),
            mode => {
                self.error = Some(format!(
                    "repair stays off, as an override in the policy sets its repair.mode to {mode:?}; change that override"
                ));
            }
        }
    }

    pub fn switch_repair_off(&mut self, policy: &Policy) {
        if policy.repair_groups.contains(&self.group) {
            self.changes.push(GroupChange::RemoveRepairOverride);
        }
    }

    /// Asks first if the plan changes a pool in which a retirement is under way.
    pub fn doubt_while_retiring(&mut self, retirements: &[Retirement]) {
        let retiring = retirements
            .iter()
            .filter(|r| r.status.is_active() && r.status.group.as_ref() == Some(&self.group));
        let retiring = text::some_of(retiring.map(|retirement| &retirement.instance));
        if !self.changes.is_empty() && !retiring.is_empty() {
            self.doubt =
                Some(format!("Offramp is retiring {retiring}, and could no longer finish or undo that"));
        }
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Wanted<'a> {
    pub launch_hook: bool,
    pub node_group_hook: bool,
    /// The current policy, if repair is to be switched on.
    pub repair: Option<&'a Policy>,
}

/// Returns a warning if no instance of the group is a node. A bastion or a runner can share the cluster's tags.
pub fn doubt_about_repair(group: &Group, nodes: &[Node]) -> Option<String> {
    group
        .is_foreign_to(nodes)
        .then(|| "none of its instances is a node, so repair would replace them all".to_owned())
}

/// Plans attaching a group. The tag comes first, because without it IAM lets nobody answer the hook.
pub fn attach(state: &GroupState, propagates: bool, scope: &Scope, wanted: Wanted<'_>) -> AttachPlan {
    let mut plan = AttachPlan::new(state, scope);
    if state.group.deleting {
        plan.notes.push("it is being deleted".into());
    }
    if plan.error.is_some() || state.group.deleting {
        return plan;
    }
    if !state.tag_sets().any(|tags| scope.is_of_cluster(tags) || is_tagged(tags, scope)) {
        plan.doubt = Some(format!(
            "no tag shows that it belongs to {}, and repair replaces instances that never join",
            scope.cluster
        ));
    }
    let is_group_tagged = is_tagged(&state.group.tags, scope);
    if state.has_tags_in_metadata() {
        plan.changes.extend((!is_group_tagged || propagates).then_some(GroupChange::TagGroupOnly));
        plan.notes.push(format!(
            "its instances have their tags in instance metadata, where a key such as {MANAGED_TAG} would fail every \
             launch; without that tag, repair cannot reboot them"
        ));
    } else {
        plan.changes.extend((!is_group_tagged || !propagates).then_some(GroupChange::TagGroup));
        plan.tag(&state.instances, scope);
    }

    let left_to_eks = state.group.node_group().is_some() && !wanted.node_group_hook;
    let terminate_hook = !left_to_eks || state.hook(TERMINATE_HOOK).is_some();
    if !terminate_hook {
        let note = "EKS drains a managed node group on scale-in, for 15 minutes at most; --node-group-hook adds ours";
        plan.notes.push(note.into());
    }
    for (hook, transition, is_wanted) in
        [(TERMINATE_HOOK, TERMINATING, terminate_hook), (LAUNCH_HOOK, LAUNCHING, wanted.launch_hook)]
    {
        let is_set = state.hook(hook).is_some_and(|found| {
            (found.lifecycle_transition(), found.heartbeat_timeout(), found.default_result())
                == (Some(transition), Some(HEARTBEAT_TIMEOUT), Some(DEFAULT_RESULT))
        });
        plan.changes.extend((is_wanted && !is_set).then_some(GroupChange::PutHook { hook, transition }));
    }
    if let Some(policy) = wanted.repair {
        plan.switch_repair_on(policy, |policy| policy.rules_of(None, Some(&state.group)));
    }
    plan
}

/// Plans detaching a group. Its tag goes last, so that `--all` still finds a group that was left half done.
pub fn detach(state: &GroupState, scope: &Scope, policy: &Policy, retirements: &[Retirement]) -> AttachPlan {
    let mut plan = AttachPlan::new(state, scope);
    // Our own tag on another cluster's group is a mistake that detaching puts right.
    if is_tagged(&state.group.tags, scope) {
        plan.error = None;
    }
    if plan.error.is_some() {
        return plan;
    }
    let hooks = [TERMINATE_HOOK, LAUNCH_HOOK].into_iter().filter(|hook| state.hook(hook).is_some());
    plan.changes.extend(hooks.map(|hook| GroupChange::DeleteHook { hook }));
    let has_hooks = !plan.changes.is_empty();
    plan.switch_repair_off(policy);
    plan.untag(&state.instances, scope);
    plan.changes.extend(is_tagged(&state.group.tags, scope).then_some(GroupChange::UntagGroup));

    let waiting = state.group.members.iter().filter(|member| !member.lifecycle.waits_for().is_empty());
    let waiting = text::some_of(waiting.map(|member| &member.id));
    if has_hooks && !waiting.is_empty() {
        plan.doubt = Some(format!("a hook holds {waiting}, which deleting the hook would terminate at once"));
    } else {
        plan.doubt_while_retiring(retirements);
    }
    plan
}

fn instances_where(instances: &[Instance], scope: &Scope, tagged: bool) -> Vec<InstanceId> {
    let instances = instances.iter().filter(|instance| is_tagged(&instance.tags, scope) == tagged);
    instances.map(|instance| instance.id.clone()).collect()
}

#[cfg(test)]
mod tests {
    use offramp_core::aws::{Lifecycle, Member};

    use super::*;
    use crate::connection::fleet::tests::{MANAGED, OF_DEMO, hook, workers};

    const PUT_TERMINATE: GroupChange = GroupChange::PutHook { hook: TERMINATE_HOOK, transition: TERMINATING };

    fn attaching(state: &GroupState, wanted: Wanted<'_>) -> AttachPlan {
        attach(state, true, &Scope::of("demo"), wanted)
    }

    fn attached() -> GroupState {
        workers(&[OF_DEMO, MANAGED], &[MANAGED], &[hook(TERMINATE_HOOK, TERMINATING, 300, "CONTINUE")])
    }

    #[test]
    fn tags_come_before_the_hook_and_nothing_is_done_twice() {
        let plan = attaching(&workers(&[], &[OF_DEMO], &[]), Wanted::default());
        let instances = vec![InstanceId::numbered(1)];
        assert_eq!(
            plan.changes,
            [GroupChange::TagGroup, GroupChange::TagInstances { instances }, PUT_TERMINATE]
        );
        assert_eq!(plan.doubt, None);
        assert_eq!(attaching(&attached(), Wanted::default()).changes, []);
    }

    #[test]
    fn a_group_with_tags_in_instance_metadata_keeps_the_tag_to_itself() {
        let mut state = workers(&[OF_DEMO], &[], &attached().hooks);
        state.instances[0].tags_in_metadata = true;
        let changes = |state: &GroupState, propagates| {
            attach(state, propagates, &Scope::of("demo"), Wanted::default()).changes
        };
        assert_eq!(changes(&state, false), [GroupChange::TagGroupOnly]);
        state.group.tags = attached().group.tags;
        assert_eq!(
            (changes(&state, true), changes(&state, false)),
            (vec![GroupChange::TagGroupOnly], vec![])
        );
    }

    #[test]
    fn a_hook_or_tag_that_has_drifted_is_set_again() {
        let state =
            GroupState { hooks: vec![hook(TERMINATE_HOOK, TERMINATING, 300, "ABANDON")], ..attached() };
        assert_eq!(
            attach(&state, false, &Scope::of("demo"), Wanted::default()).changes,
            [GroupChange::TagGroup, PUT_TERMINATE]
        );
    }

    #[test]
    fn another_clusters_group_is_refused_and_an_unmarked_one_is_doubted() {
        for tag in
            [(MANAGED_TAG, "prod"), ("eks:cluster-name", "prod"), ("kubernetes.io/cluster/prod", "owned")]
        {
            for state in [workers(&[tag], &[], &attached().hooks), workers(&[], &[tag], &attached().hooks)] {
                for plan in [
                    attaching(&state, Wanted::default()),
                    detach(&state, &Scope::of("demo"), &Policy::default(), &[]),
                ] {
                    assert!(
                        plan.changes.is_empty() && plan.error.unwrap().contains("cluster prod"),
                        "{tag:?}"
                    );
                }
            }
        }
        assert!(attaching(&workers(&[], &[], &[]), Wanted::default()).doubt.is_some());
    }

    #[test]
    fn a_managed_node_group_gets_the_hook_only_on_request() {
        let state = workers(&[MANAGED, ("eks:nodegroup-name", "apps")], &[MANAGED], &[]);
        assert_eq!(attaching(&state, Wanted::default()).changes, []);
        assert_eq!(
            attaching(&state, Wanted { node_group_hook: true, ..Wanted::default() }).changes,
            [PUT_TERMINATE]
        );
    }

    #[test]
    fn repair_is_switched_on_and_off_unless_an_override_decides_it() {
        let policy = |spec| Policy::from_spec(&spec).unwrap();
        let plan =
            |policy: &Policy| attaching(&attached(), Wanted { repair: Some(policy), ..Wanted::default() });
        assert_eq!(plan(&Policy::default()).changes, [GroupChange::SwitchRepairOn]);
        let listed = policy(serde_json::json!({"repairGroups": ["workers"]}));
        assert_eq!(plan(&listed).changes, []);
        let detaching = detach(&attached(), &Scope::of("demo"), &listed, &[]);
        assert!(detaching.changes.contains(&GroupChange::RemoveRepairOverride));
        let theirs =
            policy(serde_json::json!({"overrides": [{"groups": ["workers"], "repair": {"mode": "Ignore"}}]}));
        assert!(plan(&theirs).error.unwrap().contains("repair.mode to Ignore"));
    }

    #[test]
    fn detaching_is_doubted_while_a_node_is_on_its_way_out() {
        let doubt = |state: &GroupState, retirements| {
            detach(state, &Scope::of("demo"), &Policy::default(), retirements).doubt
        };
        let mut state = attached();
        assert_eq!(doubt(&state, &[]), None);
        let mut retirement = [Retirement::new(InstanceId::numbered(1))];
        retirement[0].status.group = Some("workers".into());
        retirement[0].status.started_at = Some(jiff::Timestamp::UNIX_EPOCH);
        assert!(doubt(&state, &retirement).unwrap().contains("is retiring"));
        state.group.members.push(Member {
            id: InstanceId::numbered(1),
            group: "workers".into(),
            lifecycle: Lifecycle("Terminating:Wait".into()),
            protected_from_scale_in: false,
            instance_type: String::new(),
            zone: "eu-west-1a".into(),
            launch: None,
        });
        assert!(doubt(&state, &[]).unwrap().contains("a hook holds"));
    }
}
