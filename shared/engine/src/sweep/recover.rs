//! Makes up for lost messages: hooks whose event never came, and retirements whose wake-up never did.

use std::collections::BTreeSet;

use futures::{StreamExt, stream};
use jiff::SignedDuration;
use offramp_core::{
    account::{Group, Member},
    fleet::Inventory,
    notice::{Destination, HookNotice, Notice, NoticeKind, Transition},
    ownership::Ownership,
    record::Record,
    seconds,
    wake::WakeUp,
};

use crate::Engine;

/// Longer than a worker's run and the longest wait between two reconciles.
const OVERDUE_AFTER: SignedDuration = seconds(100);
/// The group may still show an instance as waiting after our answer.
const ANSWER_LAG: SignedDuration = seconds(30);
const PARALLEL_CALLS: usize = 8;

impl Engine {
    pub(super) async fn revive(&self, records: &[Record]) {
        let is_overdue = |record: &&Record| {
            record.status.is_active()
                && record.status.reconciled_at().is_none_or(|at| self.now() > at + OVERDUE_AFTER)
        };
        self.wake_records(records.iter().filter(is_overdue)).await;
    }

    pub(crate) fn wake_up_for(&self, record: &Record) -> WakeUp {
        WakeUp::reconcile(record, self.token_after(record.status.token()), Vec::new())
    }

    /// A wake-up that cannot be sent is sent by a later sweep.
    pub(crate) async fn wake_all(&self, wake_ups: Vec<WakeUp>) {
        self.wake_after(wake_ups.into_iter().map(|wake_up| (wake_up, SignedDuration::ZERO)).collect()).await;
    }

    pub(crate) async fn wake_after(&self, wake_ups: Vec<(WakeUp, SignedDuration)>) {
        let send = |(wake_up, delay): (WakeUp, SignedDuration)| async move {
            if let Err(error) = self.cloud.wake(&wake_up, delay).await {
                tracing::warn!(fault = %error, instance = wake_up.instance().map(|id| id.as_str()), "could not send a wake-up");
            }
        };
        stream::iter(wake_ups).for_each_concurrent(PARALLEL_CALLS, send).await;
    }

    /// The state does not say which hook waits, so each of ours that could is passed on as a notice. Its
    /// heartbeat then shows whether it does.
    pub(super) async fn recover_hooks(&self, inventory: &Inventory, records: &[Record]) {
        let pooled = self.pooled_members(inventory).await;
        let pooled = &pooled;
        let recover = |group| async move {
            let group: &Group = group;
            let may_be_ours = |member: &&Member| {
                self.scope.judge(inventory.instances.get(&member.id), Some(group)) != Ownership::Foreign
            };
            let waiting: Vec<_> = group
                .members
                .iter()
                .chain(pooled.iter().filter(|member| member.group == group.name))
                .filter(|m| !m.lifecycle.waits_for().is_empty())
                .filter(may_be_ours)
                .collect();
            if waiting.is_empty() {
                return;
            }
            let hooks = match self.cloud.hooks(&group.name).await {
                Ok(hooks) => hooks,
                Err(error) => {
                    tracing::warn!(fault = %error, group = group.name, "could not look for lost hooks");
                    return;
                }
            };
            let mut wake_ups = Vec::new();
            for member in waiting {
                let status =
                    records.iter().find(|record| record.instance == member.id).map(|record| &record.status);
                let is_seen_to = |name: &str| {
                    let known =
                        status.iter().flat_map(|status| status.causes()).filter(|cause| cause.key == name);
                    known
                        .filter_map(|cause| cause.hook.as_ref())
                        .any(|hook| hook.settled_at.is_none_or(|at| self.now() < at + ANSWER_LAG))
                };
                let ours =
                    hooks.iter().filter(|hook| self.scope.owns_hook(&hook.name) && !is_seen_to(&hook.name));
                let possible = ours.filter(|hook| member.lifecycle.waits_for().contains(&hook.transition));
                wake_ups.extend(
                    possible.map(|hook| self.lost_notice(group, member, &hook.name, hook.transition)),
                );
            }
            self.wake_all(wake_ups).await;
        };
        let groups: Vec<_> = inventory.groups.values().map(recover).collect();
        stream::iter(groups).for_each_concurrent(PARALLEL_CALLS, |group| group).await;
    }

    /// A group does not list its warm pool, nor an instance that waits in a hook on its way there, even one
    /// that has gone down meanwhile.
    async fn pooled_members(&self, inventory: &Inventory) -> Vec<Member> {
        let members = inventory.groups.values().flat_map(|group| &group.members);
        let listed: BTreeSet<_> = members.map(|member| &member.id).collect();
        let unlisted = inventory
            .instances
            .values()
            .filter(|instance| instance.group().is_some() && !listed.contains(&instance.id));
        let ids: Vec<_> = unlisted.map(|instance| instance.id.clone()).collect();
        self.cloud.members(&ids).await.unwrap_or_else(|error| {
            tracing::warn!(fault = %error, "could not look for lost hooks in warm pools");
            Vec::new()
        })
    }

    fn lost_notice(&self, group: &Group, member: &Member, name: &str, transition: Transition) -> WakeUp {
        let destination = match &member.lifecycle {
            state if state.is_terminating() => Destination::Ec2,
            state if state.is_pooled() => Destination::WarmPool,
            _ => Destination::Group,
        };
        let hook = HookNotice {
            transition,
            group: group.name.clone(),
            name: name.to_owned(),
            token: None,
            destination,
        };
        WakeUp::Notice {
            notice: Notice { instance: member.id.clone(), at: self.now(), kind: NoticeKind::Hook(hook) },
        }
    }
}
