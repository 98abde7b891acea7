//! Finds the lifecycle actions whose event never came.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};

use super::Inventory;
use crate::{
    InstanceId,
    aws::{
        Group, LifecycleHook, Member,
        notice::{Destination, HookNotice, Notice, NoticeKind},
        ownership::{Ownership, Scope},
    },
    record::Record,
    seconds,
};

/// How long the group may still show an instance as waiting after our answer.
const ANSWER_LAG: SignedDuration = seconds(30);

impl Inventory {
    /// Returns the instances that have a group's tag but are not among its members. A group does not list its warm
    /// pool, nor an instance that waits in a hook on its way there, even one that has gone down meanwhile.
    pub fn unlisted_members(&self) -> Vec<InstanceId> {
        let members = self.groups.values().flat_map(|group| &group.members);
        let listed: BTreeSet<_> = members.map(|member| &member.id).collect();
        let unlisted = self.instances.values().filter(|it| it.group().is_some() && !listed.contains(&it.id));
        unlisted.map(|instance| instance.id.clone()).collect()
    }

    /// Returns the group's members, listed or not, that wait in some hook and may be ours.
    pub fn waiting_in_hooks<'a>(
        &self,
        scope: &Scope,
        group: &'a Group,
        unlisted: &'a [Member],
    ) -> Vec<&'a Member> {
        let members = group.members.iter().chain(unlisted.iter().filter(|member| member.group == group.name));
        let may_be_ours =
            |member: &&Member| scope.judge(self.instances.get(&member.id), Some(group)) != Ownership::Foreign;
        members.filter(|member| !member.lifecycle.waits_for().is_empty()).filter(may_be_ours).collect()
    }
}

/// Returns a notice for each of our hooks that may hold the member and is on no record. The lifecycle state does not
/// say which hook waits; a heartbeat then shows it.
pub fn lost_hooks(
    scope: &Scope,
    member: &Member,
    hooks: &[LifecycleHook],
    records: &[Record],
    now: Timestamp,
) -> Vec<Notice> {
    let causes = records.iter().filter(|it| it.instance == member.id).flat_map(|it| it.status.causes());
    let is_seen_to = |name: &str| {
        let mut known =
            causes.clone().filter(|cause| cause.key == name).filter_map(|cause| cause.hook.as_ref());
        known.any(|hook| hook.settled_at.is_none_or(|at| now < at + ANSWER_LAG))
    };
    let destination = match &member.lifecycle {
        state if state.is_terminating() => Destination::Ec2,
        state if state.is_pooled() => Destination::WarmPool,
        _ => Destination::Group,
    };
    let notice = |hook: &LifecycleHook| {
        let (group, name) = (member.group.clone(), hook.name.clone());
        let hook = HookNotice { transition: hook.transition, group, name, token: None, destination };
        Notice { instance: member.id.clone(), at: now, kind: NoticeKind::Hook(hook) }
    };
    let ours = hooks.iter().filter(|hook| scope.owns_hook(&hook.name) && !is_seen_to(&hook.name));
    ours.filter(|hook| member.lifecycle.waits_for().contains(&hook.transition)).map(notice).collect()
}
