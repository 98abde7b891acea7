//! What joins the account to the cluster: kubelets that register, the cloud controller, the load balancer
//! controller, Karpenter, and EKS's own drain of a managed node group.

use std::collections::{BTreeMap, BTreeSet};

use offramp_core::{
    InstanceId, Labels, Timestamp,
    aws::{HookResult, InstanceState, TargetState, ownership::Scope},
    kubernetes::{KARPENTER_POOL, Node, ZONE_LABEL, node_changes},
};
use offramp_engine::HookCall;

use crate::{
    Account, Actor, Kube,
    account::{AccountState, EKS_TERMINATE_HOOK, Machine},
    cluster::{Claim, Host, KubeState, others_evict, ready_node},
};

#[derive(Debug, Default)]
pub(super) struct Bridge {
    /// The target groups that the load balancer controller fills with nodes.
    pub(super) balanced: Vec<String>,
    /// The boot that each kubelet last ran in, and whether the machine is still on. A kubelet registers only
    /// when it starts.
    kubelets: BTreeMap<InstanceId, (u32, bool)>,
    /// The first node seen of each group, which later ones resemble.
    models: BTreeMap<String, Node>,
    /// Karpenter's instances for whose pods it has launched another.
    succeeded: BTreeSet<InstanceId>,
}

enum Link {
    Join {
        node: Box<Node>,
        fresh: bool,
    },
    Restart {
        node: String,
        boot_id: String,
    },
    PowerOff(String),
    RemoveNode(String),
    LoseVolumes(InstanceId),
    Drain(String, Actor),
    Provision(InstanceId),
    /// A NodeClaim gets an instance with these tags.
    Launch(Box<Claim>, Labels),
    ForgetClaim(String),
    Terminate(InstanceId),
    Release(HookCall),
    Register(String, InstanceId),
    Deregister(String, InstanceId),
}

fn boot_id(machine: &Machine) -> String {
    format!("boot-{}", machine.boots)
}

fn family(machine: &Machine) -> Option<&str> {
    machine.instance.group().or(machine.instance.karpenter_pool())
}

impl Bridge {
    pub(super) fn sync(&mut self, account: &Account, cluster: &Kube, scope: &Scope) {
        loop {
            let links = account.read(|account| cluster.read(|cluster| self.links(account, cluster, scope)));
            if links.is_empty() && !super::eks_updates::do_duties(account, cluster) {
                return;
            }
            links.into_iter().for_each(|link| apply(link, account, cluster));
        }
    }

    fn links(&mut self, account: &AccountState, cluster: &KubeState, scope: &Scope) -> Vec<Link> {
        let mut hosts = BTreeMap::<&InstanceId, &Host>::new();
        for (id, host) in cluster.hosts().filter_map(|host| Some((host.node.instance.as_ref()?, host))) {
            let live = hosts.entry(id).or_insert(host);
            if live.node.name != host.node.name && live.node.liveness() < host.node.liveness() {
                *live = host;
            }
        }
        let claims = cluster.karpenter.claims();
        let mut links = Vec::from_iter(claims.filter_map(|claim| claim_link(claim, account, cluster, scope)));
        for (id, machine) in &account.machines {
            let host = hosts.get(id).copied();
            links.extend(self.kubelet_link(machine, host, scope, cluster));
            links.extend(drain_links(machine, host, cluster));
            let is_draining = |host: &Host| host.node.unschedulable && !host.node.deleting;
            if machine.instance.karpenter_pool().is_some()
                && cluster.karpenter.claim_of(id).is_none()
                && host.is_some_and(is_draining)
                && cluster.pods().any(|pod| pod.unschedulable.is_some())
                && cluster.removals.iter().any(|removal| removal.instance.as_ref() == Some(id))
                && self.succeeded.insert(id.clone())
            {
                links.push(Link::Provision(id.clone()));
            }
            let is_gone =
                matches!(machine.instance.state, InstanceState::ShuttingDown | InstanceState::Terminated);
            if is_gone && cluster.local_volumes_on(id).next().is_some() {
                links.push(Link::LoseVolumes(id.clone()));
            }
            for (arn, targets) in
                self.balanced.iter().filter_map(|arn| account.target_groups.get_key_value(arn))
            {
                let registered = targets.state(id).is_some_and(|state| state != TargetState::Draining);
                match (host.is_some_and(|host| host.balanced), registered) {
                    (true, false) => links.push(Link::Register(arn.clone(), id.clone())),
                    (false, true) => links.push(Link::Deregister(arn.clone(), id.clone())),
                    _ => {}
                }
            }
        }
        links
    }

    fn kubelet_link(
        &mut self,
        machine: &Machine,
        host: Option<&Host>,
        scope: &Scope,
        cluster: &KubeState,
    ) -> Option<Link> {
        let (id, state) = (&machine.instance.id, (machine.boots, machine.booted));
        let seen = self.kubelets.get(id).copied();
        if seen == Some(state) {
            let gone =
                |host: &&Host| machine.instance.state == InstanceState::Terminated && !host.node.is_ready();
            return host.filter(gone).map(|host| Link::RemoveNode(host.node.name.clone()));
        }
        self.kubelets.insert(id.clone(), state);
        if let (Some(host), Some(family)) = (host, family(machine)) {
            self.models.entry(family.into()).or_insert_with(|| host.node.clone());
        }
        match host.map(|host| host.node.name.clone()) {
            Some(node) if !machine.booted => Some(Link::PowerOff(node)),
            Some(node) => {
                (seen.is_some() && machine.joins).then(|| Link::Restart { node, boot_id: boot_id(machine) })
            }
            None if machine.booted && machine.joins && scope.is_of_cluster(&machine.instance.tags) => {
                let created_at = if seen.is_some() { cluster.now() } else { machine.instance.launched_at };
                let mut node = Box::new(self.node_for(machine, created_at));
                cluster.karpenter.claim_of(id).into_iter().for_each(|claim| claim.dress(&mut node));
                Some(Link::Join { node, fresh: seen.is_some() })
            }
            None => None,
        }
    }

    fn node_for(&self, machine: &Machine, created_at: Timestamp) -> Node {
        let instance = &machine.instance;
        let name = instance.private_dns_name.clone().unwrap_or_else(|| instance.id.to_string());
        let mut node = ready_node(&name, &instance.id, &instance.zone, created_at);
        node.boot_id = Some(boot_id(machine));
        node.labels.extend(instance.karpenter_pool().map(|pool| (KARPENTER_POOL.into(), pool.into())));
        if let Some(model) = family(machine).and_then(|family| self.models.get(family)) {
            let model = node_changes::with_changes(model, &node_changes::NodeChanges::new())
                .unwrap_or_else(|| model.clone());
            let own = |key: &str| {
                [ZONE_LABEL, node_changes::EXCLUDE_LABEL, "kubernetes.io/hostname"].contains(&key)
            };
            let passing =
                |key: &str| ["kubernetes.io/", "karpenter.sh/", "Autoscaler"].iter().any(|p| key.contains(p));
            node.labels.extend(model.labels.into_iter().filter(|(key, _)| !own(key)));
            node.taints = model.taints.into_iter().filter(|taint| !passing(&taint.key)).collect();
            node.allocatable = model.allocatable;
        }
        node
    }
}

pub(super) fn pool_tags(pool: &str, scope: &Scope) -> Labels {
    crate::labels(&[(KARPENTER_POOL, pool), ("eks:eks-cluster-name", &scope.cluster)])
}

fn claim_link(claim: &Claim, account: &AccountState, cluster: &KubeState, scope: &Scope) -> Option<Link> {
    let Some(id) = &claim.shown.instance else {
        let pool = claim.shown.pool.as_ref().filter(|_| claim.is_due)?;
        return Some(Link::Launch(Box::new(claim.clone()), pool_tags(pool, scope)));
    };
    match account.machines.get(id)?.instance.state {
        _ if cluster.node_of(id).is_some() => None,
        InstanceState::Terminated => Some(Link::ForgetClaim(claim.shown.name.clone())),
        InstanceState::ShuttingDown => None,
        _ => claim.shown.deleting.then(|| Link::Terminate(id.clone())),
    }
}

fn launch(claim: &Claim, tags: Labels, account: &Account, cluster: &Kube) {
    let (image, joins) = cluster.read(|KubeState { karpenter, .. }| {
        (karpenter.class_of(&claim.spec).and_then(|it| it.images.first().cloned()), !karpenter.broken_image)
    });
    let id = account.edit(|account| {
        let id = account.unused_id();
        account.run_instance(&id, claim.zone().unwrap_or_default(), tags);
        account.machines.entry(id.clone()).and_modify(|it| (it.joins, it.instance.image) = (joins, image));
        id
    });
    cluster.edit(|cluster| cluster.mark_launched(&claim.shown.name, &id));
}

fn drain_links(machine: &Machine, host: Option<&Host>, cluster: &KubeState) -> Vec<Link> {
    let id = &machine.instance.id;
    let drained = || host.is_none_or(|host| !cluster.pods_on(&host.node.name).any(others_evict));
    if let Some(action) = machine.actions().iter().find(|action| action.hook.name == EKS_TERMINATE_HOOK) {
        let (group, name) = (action.group.clone(), action.hook.name.clone());
        return match host.filter(|host| host.drained_by.is_none()) {
            Some(host) => vec![Link::Drain(host.node.name.clone(), Actor::Eks)],
            None if drained() => {
                vec![Link::Release(HookCall { instance: id.clone(), group, name, token: None })]
            }
            None => Vec::new(),
        };
    }
    let Some(host) = host.filter(|host| host.node.deleting) else { return Vec::new() };
    if host.drained_by != Some(Actor::Karpenter) {
        let successor =
            (!drained() && cluster.karpenter.claim_of(id).is_none()).then(|| Link::Provision(id.clone()));
        return [Link::Drain(host.node.name.clone(), Actor::Karpenter)]
            .into_iter()
            .chain(successor)
            .collect();
    }
    let leaving = matches!(machine.instance.state, InstanceState::ShuttingDown | InstanceState::Terminated);
    let done = !leaving && (host.node.silent_since().is_some() || drained());
    done.then(|| Link::Terminate(id.clone())).into_iter().collect()
}

fn apply(link: Link, account: &Account, cluster: &Kube) {
    match link {
        Link::Join { node, fresh: true } => cluster.edit(|cluster| cluster.join(*node)),
        Link::Join { node, fresh: false } => cluster.edit(|cluster| cluster.add_node(*node)),
        Link::LoseVolumes(id) => cluster.edit(|cluster| cluster.lose_volumes_of(&id)),
        Link::Restart { node, boot_id } => cluster.edit(|cluster| {
            cluster.edit_node(&node, |node| node.boot_id = Some(boot_id));
            cluster.start_kubelet(&node);
        }),
        Link::PowerOff(node) => cluster.edit(|cluster| cluster.power_off(&node)),
        Link::RemoveNode(node) => cluster.edit(|cluster| cluster.remove_node(&node)),
        Link::Drain(node, actor) => cluster.edit(|cluster| cluster.drain_by(&node, actor)),
        Link::Provision(like) => account.edit(|account| {
            let (id, model) = (account.unused_id(), account.machines[&like].instance.clone());
            account.run_instance(&id, &model.zone, model.tags);
        }),
        Link::Launch(claim, tags) => launch(&claim, tags, account, cluster),
        Link::ForgetClaim(name) => cluster.edit(|cluster| cluster.forget_claim(&name)),
        Link::Terminate(id) => account.edit(|account| account.set_state(&id, InstanceState::ShuttingDown)),
        Link::Release(hook) => drop(account.edit(|account| account.complete(&hook, HookResult::Continue))),
        Link::Register(arn, id) => account.edit(|account| account.register(&arn, &id)),
        Link::Deregister(arn, id) => account.edit(|account| account.deregister(&arn, &id)),
    }
}
