//! Does in the cluster what EKS's updates of managed node groups need.

use offramp_core::InstanceId;

use crate::{
    Account, Actor, Kube,
    account::{AccountState, EksDuty},
    cluster::{KubeState, others_evict},
};

/// Returns whether anything has changed.
pub(super) fn do_duties(account: &Account, cluster: &Kube) -> bool {
    let mut has_changed = false;
    for (update, duty) in account.read(AccountState::eks_duties) {
        let is_done = match &duty {
            EksDuty::AwaitReady(new) => {
                cluster.read(|it| new.iter().all(|id| it.node_of(id).is_some_and(|node| node.is_ready())))
            }
            EksDuty::Drain { old, next } => {
                has_changed |= set_cordons(cluster, old, true) | begin_drain(cluster, next);
                cluster
                    .read(|it| it.node_of(next).is_none_or(|node| !it.pods_on(&node.name).any(others_evict)))
            }
            EksDuty::Uncordon(old) => {
                has_changed |= set_cordons(cluster, old, false);
                true
            }
        };
        if is_done {
            account.edit(|account| account.finish_duty(&update, &duty));
        }
        has_changed |= is_done;
    }
    has_changed
}

fn set_cordons(cluster: &Kube, ids: &[InstanceId], on: bool) -> bool {
    let to_change = |cluster: &KubeState| {
        let nodes = ids.iter().filter_map(|id| cluster.node_of(id)).filter(|node| node.unschedulable != on);
        Vec::from_iter(nodes.map(|node| node.name.clone()))
    };
    let names = cluster.read(to_change);
    for name in &names {
        cluster.edit(|cluster| cluster.edit_node(name, |node| node.unschedulable = on));
    }
    !names.is_empty()
}

fn begin_drain(cluster: &Kube, id: &InstanceId) -> bool {
    let undrained = |cluster: &KubeState| {
        let host = cluster.host(&cluster.node_of(id)?.name)?;
        host.drained_by.is_none().then(|| host.node.name.clone())
    };
    cluster.read(undrained).map(|name| cluster.edit(|cluster| cluster.drain_by(&name, Actor::Eks))).is_some()
}
