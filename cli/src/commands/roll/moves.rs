//! Whether the pods of a move could run on its new nodes.

use std::collections::BTreeMap;

use aws_sdk_eks::types::{Nodegroup, TaintEffect};
use offramp_core::{
    aws::Group,
    kubernetes::{Node, Pod, Taint},
    pool::{DeclaredNode, Launcher, NewNodes, PoolId},
};

use crate::connection::{
    Session,
    pools::{PoolReading, nodes_of},
};

/// The most workloads that a refusal names.
const NAMED: usize = 10;

/// Returns what is known of the nodes that `to` would launch, if anything is.
pub async fn new_nodes<'a>(
    session: &Session,
    from: Option<&PoolReading>,
    (to, reading): (&PoolId<'_>, Option<&'a PoolReading>),
    nodes: &'a [Node],
) -> Option<NewNodes<'a>> {
    let present = || NewNodes::like(nodes_of(to, reading, nodes));
    match reading.map(PoolReading::launcher) {
        Some(Launcher::NodePool(claimed)) => Some(NewNodes::OfNodePool(&claimed.pool)),
        Some(Launcher::Group(group, _)) => match present() {
            None => {
                Some(NewNodes::Declared(declared(session, from.and_then(PoolReading::group), group).await))
            }
            present => present,
        },
        // Karpenter chooses each node's size and labels anew, so those that it has prove nothing.
        None if to.node_pool().is_some() => None,
        None => present().or_else(|| {
            Some(NewNodes::Declared(DeclaredNode { name: to.name.to_string(), ..Default::default() }))
        }),
    }
}

async fn declared(session: &Session, from: Option<&Group>, to: &Group) -> DeclaredNode {
    let describe = async |group: Option<&Group>| {
        let (account, cluster) = session.account().await.ok()?;
        let cluster = cluster.or(group?.tags.get("eks:cluster-name").map(String::as_str))?;
        account.node_group(cluster, group?.node_group()?).await.ok()?
    };
    let mut declared = DeclaredNode::of(to);
    if let Some(new) = describe(Some(to)).await {
        add_node_group(&mut declared, new, describe(from).await);
    }
    declared
}

/// Adds what EKS gives the nodes of `new`. A label that it gives only those of `old` is one that they lack.
fn add_node_group(declared: &mut DeclaredNode, new: Nodegroup, old: Option<Nodegroup>) {
    declared.labels.extend(new.labels.unwrap_or_default());
    declared.lacks.extend(old.and_then(|old| old.labels).unwrap_or_default().into_keys());
    declared.taints.extend(new.taints.into_iter().flatten().filter_map(|taint| {
        let effect = match taint.effect? {
            TaintEffect::NoSchedule => "NoSchedule",
            TaintEffect::NoExecute => "NoExecute",
            _ => return None,
        };
        Some(Taint { key: taint.key?, value: taint.value, effect: effect.into(), time_added: None })
    }));
}

/// Names each workload on the `old` nodes that could not run on the new ones.
pub fn why_pods_cannot_move(
    pods: &[Pod],
    old: &[&Node],
    new: &NewNodes<'_>,
    to: &PoolId<'_>,
) -> Option<String> {
    let old: BTreeMap<_, _> = old.iter().map(|node| (&node.name, *node)).collect();
    let hindrance = |pod: &Pod| {
        let (owner, node) = (pod.owner.as_ref()?, old.get(pod.node.as_ref()?)?);
        let why = new.why_no_place(pod, node)?;
        Some(((pod.name.namespace.clone(), owner.clone()), format!("pod {} ({owner}) {why}", pod.name)))
    };
    let moving = pods.iter().filter(|pod| pod.must_leave() && !pod.is_terminating());
    let found: BTreeMap<_, _> = moving.filter_map(hindrance).collect();
    let more = found.len().checked_sub(NAMED).filter(|more| *more > 0).map(|more| format!("and {more} more"));
    let named = Vec::from_iter(found.into_values().take(NAMED).chain(more));
    (!named.is_empty()).then(|| {
        format!(
            "not every pod could run on the nodes of {to}: {}. Fix: change those workloads, or the new nodes",
            named.join("; ")
        )
    })
}

/// Says how far the check of the pods goes.
pub fn basis(new: Option<&NewNodes<'_>>, to: &PoolId<'_>) -> String {
    let checked = match new {
        Some(NewNodes::Like(_)) => format!("Every pod could run on the nodes that {to} has"),
        Some(NewNodes::OfNodePool(_)) => format!("The template of {to} rules no pod out"),
        Some(NewNodes::Declared(_)) => {
            format!(
                "There is no node of {to} to check the pods against yet, and nothing suggests that they cannot run there"
            )
        }
        None => format!("Whether the pods could run in {to} is not known"),
    };
    format!("{checked}. Each new node is checked again before any eviction.")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::fixtures::{node, pod};

    #[test]
    fn a_node_group_has_the_labels_and_taints_that_eks_knows() {
        let (mut old, mut web, to) = (node(1), pod("web", 1), PoolId::of_group("green"));
        old.labels.insert("tier".into(), "web".into());
        web.placement.node_selector = [("tier".into(), "web".into())].into();
        let labelled = || Nodegroup::builder().labels("tier", "web");
        let why = |new: Nodegroup| {
            let mut declared = DeclaredNode::default();
            add_node_group(&mut declared, new, Some(labelled().build()));
            why_pods_cannot_move(std::slice::from_ref(&web), &[&old], &NewNodes::Declared(declared), &to)
        };
        assert_eq!(why(labelled().build()), None);
        assert!(
            why(Nodegroup::builder().build())
                .unwrap()
                .contains("pod shop/web-1 (Deployment web) selects tier=web")
        );
        let taint = aws_sdk_eks::types::Taint::builder().key("gpu").effect(TaintEffect::NoSchedule).build();
        assert!(why(labelled().taints(taint).build()).unwrap().contains("does not tolerate the taint gpu"));
    }
}
