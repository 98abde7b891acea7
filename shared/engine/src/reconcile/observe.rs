//! Reads the record, the policy and the account, with which every reconcile starts.

use std::time::Duration;

use futures::{FutureExt, future::OptionFuture, join};
use offramp_core::{
    aws::{Group, Instance},
    retire::{AwsView, Caller},
    seconds,
};
use tokio::time::timeout;

use super::Reconciler;
use crate::{Api, Members, Result, batch::Reads};

/// How long the other reads of a wake-up wait to see whether its record still needs them.
const HEAD_START: Duration = Duration::from_millis(300);

impl Reconciler<'_> {
    pub(super) async fn read_record_and_account(&mut self) {
        let record = self.store.read(self.seen.until).shared();
        let the_rest = async {
            // Many wake-ups have been superseded, and AWS throttles calls.
            let (mut group, mut reads) = (self.hook_group.clone(), &self.engine.reads);
            if self.seen.caller == Caller::Worker
                && let Ok(Ok(Some(record))) = timeout(HEAD_START, record.clone()).await
            {
                if self.store.has_nothing_to_do_for(&record.status) {
                    return None;
                }
                group = record.status.group().map(str::to_owned);
                reads = if record.status.is_unhurried() { &self.engine.patient_reads } else { reads };
            }
            Some(join!(
                self.briefly(Api::Cluster, self.engine.reads.policy()),
                self.read_account(reads, group.as_deref())
            ))
        };
        let (stored, the_rest) = join!(record.clone(), the_rest);
        drop(record);
        if let Some((policy, account)) = the_rest {
            self.seen.set_account(policy, account);
        }
        self.store.adopt(stored, &mut self.seen);
    }

    /// Reads what AWS says of the instance, with a short time limit because a spot drain can go ahead without it. The
    /// expected group is read in parallel, and counts only if the instance then names it.
    async fn read_account(&self, reads: &Reads, expected_group: Option<&str>) -> AwsView {
        let (engine, id, status) = (self.engine, &self.store.record.instance, &self.store.record.status);
        let is_pressing = self.seen.caller == Caller::Intake || status.is_interrupted();
        let limit =
            (self.seen.until.duration_since(engine.now()) / 8).min(seconds(if is_pressing { 2 } else { 6 }));
        let read_group = |name| engine.within(Api::Cloud, limit, reads.group(name));
        let (instance, member, expected, cluster_is_deleting) = join!(
            engine.within(Api::Cloud, limit, reads.instance(id)),
            engine.within(Api::Cloud, limit, reads.member(id)),
            OptionFuture::from(expected_group.map(read_group)),
            engine.within(Api::Cloud, limit, reads.cluster_is_deleting().map(Ok)),
        );
        let name = (member.as_ref().ok().and_then(Option::as_ref).map(|member| member.group.as_str()))
            .or(instance.as_ref().ok().and_then(Option::as_ref).and_then(Instance::group))
            .or(self.hook_group.as_deref())
            .or(status.causes().iter().find_map(|cause| Some(cause.hook.as_ref()?.group.as_str())));
        let group = match (name, expected.filter(|_| name == expected_group)) {
            (None, _) => instance.clone().and(member.clone()).map(|_| None),
            (_, Some(read)) => read,
            (Some(name), None) => engine.within(Api::Cloud, limit, reads.group(name)).await,
        };
        AwsView { instance, member, group, cluster_is_deleting: cluster_is_deleting.unwrap_or(false) }
    }

    pub(super) async fn read_group(&self, name: &str, members: Members) -> Result<Option<Group>> {
        let mut group = self.engine.cloud.groups(&[name.to_owned()], members).await?.pop();
        if let Some((group, node)) = group.as_mut().zip(self.seen.known_node()) {
            group.learn_node_group(node);
        }
        Ok(group)
    }
}
