//! Karpenter's controllers for NodeClaims, drift, consolidation and provisioning. They run only for a NodePool whose
//! node class exists. The bridge launches and terminates the instances.

use std::collections::BTreeMap;

use offramp_core::{
    InstanceId, Labels, SignedDuration, Timestamp,
    kubernetes::{
        KARPENTER_POOL, Node, NodeClaim, NodeClaimSpec, NodeClass, NodePool, POOL_HASH, Pod, Taint,
        ZONE_LABEL, node_changes::NO_DISRUPTION_ANNOTATION,
    },
    minutes, seconds,
};
use serde_json::Value;

use super::{
    KubeState,
    nodes::{KARPENTER_TAINT, ready_node, set_taint},
};
use crate::{Actor, account::ZONES};

const LAUNCH_TAKES: SignedDuration = seconds(2);
const REGISTERS_WITHIN: SignedDuration = minutes(15);
/// How long Karpenter makes no claim after one has failed.
const RETRY_AFTER: SignedDuration = minutes(3);
/// The CPU of each node, in thousandths.
const NODE_CPU: i64 = 8_000;

#[derive(Debug, Default)]
pub struct Karpenter {
    /// Offramp has the optional role for NodeClaims.
    pub is_role_installed: bool,
    /// The EC2NodeClasses, by name. The first AMI of each is launched.
    pub classes: BTreeMap<String, NodeClass>,
    /// By NodePool, how many nodes its limit of CPU allows.
    pub limits: BTreeMap<String, usize>,
    /// How long drift takes to show in a NodeClaim, and to leave it.
    pub drift_lag: SignedDuration,
    /// How long an empty node stays. With `None` it stays for ever.
    pub consolidate_after: Option<SignedDuration>,
    /// EC2 has no instance to give.
    pub lacks_capacity: bool,
    /// New instances boot but never join the cluster.
    pub broken_image: bool,
    /// Every instance that consolidation has removed, in order.
    pub consolidated: Vec<InstanceId>,
    claims: BTreeMap<String, Claim>,
    failed_at: Option<Timestamp>,
}

/// A NodeClaim, and what only the simulation knows of it.
#[derive(Debug, Clone, Default)]
pub struct Claim {
    pub shown: NodeClaim,
    pub created_at: Timestamp,
    pub labels: Labels,
    pub annotations: Labels,
    pub spec: NodeClaimSpec,
    /// Its node class's hash when it launched.
    pub class_hash: Option<String>,
    /// Its launch is due, and the bridge has yet to make it.
    pub(crate) is_due: bool,
    /// The drifted claim that Karpenter has made it for.
    succeeds: Option<String>,
    misjudged_since: Option<Timestamp>,
    empty_since: Option<Timestamp>,
}

impl Claim {
    /// Returns the first zone that its requirements allow.
    pub fn zone(&self) -> Option<&'static str> {
        ZONES.into_iter().find(|zone| {
            let mut of_zone = self.spec.requirements.iter().filter(|it| it.key == ZONE_LABEL);
            of_zone.all(|it| it.values.iter().any(|value| value == zone) == (it.operator == "In"))
        })
    }

    /// Gives a Node what registration copies to it. The annotations are copied only once.
    pub(crate) fn dress(&self, node: &mut Node) {
        node.labels.remove(offramp_core::pool::REPLACES_LABEL);
        node.labels.extend(self.labels.clone());
        let taints = self.spec.rest.get("taints").cloned().map(serde_json::from_value::<Vec<Taint>>);
        node.taints = taints.and_then(Result::ok).unwrap_or_default();
        if self.shown.node.is_none() {
            node.annotations.extend(self.annotations.clone());
        }
    }

    fn is_living_in(&self, pool: &NodePool) -> bool {
        !self.shown.deleting && self.shown.pool.as_ref() == Some(&pool.name)
    }
}

impl Karpenter {
    pub fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.claims.values()
    }

    pub fn claim(&self, name: &str) -> Option<&Claim> {
        self.claims.get(name)
    }

    pub fn claim_of(&self, instance: &InstanceId) -> Option<&Claim> {
        self.claims().find(|claim| claim.shown.instance.as_ref() == Some(instance))
    }

    pub fn class_of(&self, spec: &NodeClaimSpec) -> Option<&NodeClass> {
        self.classes.get(&spec.node_class_ref.name)
    }

    /// Returns the pool's claims that are not being deleted.
    pub fn living<'a>(&'a self, pool: &'a NodePool) -> impl Iterator<Item = &'a Claim> {
        self.claims().filter(|claim| claim.is_living_in(pool))
    }
}

/// Whether a standing budget lets no node go for this reason.
fn is_held(pool: &NodePool, reason: &str) -> bool {
    pool.budgets.iter().any(|it| {
        it.nodes.trim_end_matches('%') == "0"
            && it.schedule.is_none()
            && (it.reasons.is_empty() || it.reasons.iter().any(|named| named == reason))
    })
}

/// Returns the claim that Karpenter would make from the pool's template.
fn claim_from(pool: &NodePool, zone: &str) -> Claim {
    let (mut labels, mut spec) = (pool.template.labels.clone(), pool.template.spec.clone());
    labels.insert(KARPENTER_POOL.into(), pool.name.clone());
    spec.requirements.push(offramp_core::kubernetes::ClaimRequirement {
        key: ZONE_LABEL.into(),
        operator: "In".into(),
        values: vec![zone.into()],
    });
    let annotations = pool.template.annotations.clone().into_iter().chain(pool.hashes.clone()).collect();
    Claim { labels, annotations, spec, ..Claim::default() }
}

impl KubeState {
    pub fn node_pool(&self, name: &str) -> Option<&NodePool> {
        self.node_pools.iter().find(|pool| pool.name == name)
    }

    /// Has the pool's node class select this AMI.
    pub fn publish_pool_image(&mut self, pool: &str, image: &str) {
        let Some(class) = self.node_pool(pool).map(|it| it.template.spec.node_class_ref.name.clone()) else {
            return;
        };
        self.karpenter.classes.entry(class).and_modify(|class| class.images = vec![image.into()]);
    }

    /// Changes the pool's template, and so its hash.
    pub fn edit_pool_template(
        &mut self,
        pool: &str,
        change: impl FnOnce(&mut offramp_core::kubernetes::ClaimTemplate),
    ) {
        let hash = self.next_version().to_string();
        if let Some(pool) = self.node_pools.iter_mut().find(|it| it.name == pool) {
            change(&mut pool.template);
            pool.hashes.insert(POOL_HASH.into(), hash);
        }
    }

    fn add_claim(&mut self, name: String, mut claim: Claim) {
        self.note(Actor::Karpenter, None, format_args!("NodeClaim {name} is created"));
        claim.created_at = self.now();
        claim.shown = NodeClaim {
            name: name.clone(),
            uid: self.next_uid(),
            pool: claim.labels.get(KARPENTER_POOL).cloned(),
            progress: Some("it is not launched".into()),
            hashes: claim
                .annotations
                .clone()
                .into_iter()
                .filter(|(key, _)| key.starts_with(POOL_HASH))
                .collect(),
            ..NodeClaim::default()
        };
        self.karpenter.claims.insert(name, claim);
    }

    fn add_own_claim(&mut self, pool: &str, claim: Claim) -> String {
        let name = format!("{pool}-{}", self.next_version());
        self.add_claim(name.clone(), claim);
        name
    }

    /// Gives a running instance of the pool the claim that launched it.
    pub(crate) fn adopt(&mut self, pool: &NodePool, instance: &InstanceId, zone: &str) {
        let name = self.add_own_claim(&pool.name, claim_from(pool, zone));
        self.mark_launched(&name, instance);
    }

    pub(super) fn create_node_claim(&mut self, manifest: &Value) -> serde_json::Result<()> {
        let field = |name: &str| serde_json::from_value::<Labels>(manifest["metadata"][name].clone());
        let name: String = serde_json::from_value(manifest["metadata"]["name"].clone())?;
        let (labels, annotations) = (field("labels")?, field("annotations")?);
        let spec = serde_json::from_value(manifest["spec"].clone())?;
        if !self.karpenter.claims.contains_key(&name) {
            self.add_claim(name, Claim { labels, annotations, spec, ..Claim::default() });
        }
        Ok(())
    }

    /// Begins a claim's deletion, which takes its Node and its instance with it.
    pub fn delete_node_claim(&mut self, name: &str, why: &str) {
        let Some(claim) = self.karpenter.claims.get_mut(name).filter(|it| !it.shown.deleting) else { return };
        (claim.shown.deleting, claim.is_due) = (true, false);
        let instance = claim.shown.instance.clone();
        let text = format_args!("NodeClaim {name} is deleted: {why}");
        self.journal.note(self.now(), Actor::Karpenter, instance.as_ref(), text);
        if instance.is_none() {
            self.forget_claim(name);
        }
    }

    pub(crate) fn forget_claim(&mut self, name: &str) {
        self.karpenter.claims.remove(name);
    }

    pub(crate) fn mark_launched(&mut self, name: &str, instance: &InstanceId) {
        let Karpenter { claims, classes, .. } = &mut self.karpenter;
        let Some(claim) = claims.get_mut(name) else { return };
        let class = classes.get(&claim.spec.node_class_ref.name).cloned().unwrap_or_default();
        (claim.is_due, claim.class_hash) = (false, class.hash);
        (claim.shown.instance, claim.shown.image) = (Some(instance.clone()), class.images.first().cloned());
        claim.shown.progress = Some("it is not registered".into());
    }

    /// Returns the claim's Node if Karpenter may choose to remove it. A cordon does not hold it.
    fn disruptable_node(&self, claim: &Claim) -> Option<&Node> {
        let node = self.node_of(claim.shown.instance.as_ref()?)?;
        let is_free = claim.shown.initialized
            && !claim.shown.deleting
            && claim.shown.node.as_ref() == Some(&node.name)
            && !node.has_taint(KARPENTER_TAINT)
            && node.annotations.get(NO_DISRUPTION_ANNOTATION).is_none_or(|value| value != "true")
            && !self.pods_on(&node.name).any(|pod| pod.must_leave() && pod.do_not_disrupt.is_some());
        is_free.then_some(node)
    }

    /// Removes the instance's node as underused, unless something keeps Karpenter off it.
    pub fn consolidate(&mut self, instance: &InstanceId) {
        let Some(claim) = self.karpenter.claim_of(instance) else { return };
        let pool = claim.shown.pool.as_ref().and_then(|name| self.node_pool(name));
        if pool.is_some_and(|it| it.replicas.is_none() && !is_held(it, "Underutilized"))
            && self.disruptable_node(claim).is_some()
        {
            let name = claim.shown.name.clone();
            self.karpenter.consolidated.push(instance.clone());
            self.delete_node_claim(&name, "consolidation");
        }
    }

    pub(super) fn step_karpenter(&mut self) -> bool {
        if self.karpenter.classes.is_empty() && self.karpenter.claims.is_empty() {
            return false;
        }
        let names = Vec::from_iter(self.karpenter.claims.keys().cloned());
        let mut moved = false;
        for name in &names {
            moved |= self.step_lifecycle(name) || self.step_drift(name) || self.step_emptiness(name);
        }
        let has_class = |pool: &&NodePool| self.karpenter.class_of(&pool.template.spec).is_some();
        for pool in Vec::from_iter(self.node_pools.iter().filter(has_class).cloned()) {
            moved |= self.step_size(&pool) || self.step_own_drift(&pool);
        }
        for pool in &mut self.node_pools {
            let Some(limit) = self.karpenter.limits.get(&pool.name) else { continue };
            // Only a claim that has launched counts.
            let used = self.karpenter.living(pool).filter(|it| it.shown.instance.is_some()).count();
            pool.headroom = [("cpu".into(), limit.saturating_sub(used) as i64 * NODE_CPU)].into();
        }
        moved
    }

    fn fail_claim(&mut self, name: &str, why: &str) {
        self.karpenter.failed_at = Some(self.now());
        self.delete_node_claim(name, why);
    }

    fn step_lifecycle(&mut self, name: &str) -> bool {
        let Some(claim) = self.karpenter.claims.get(name) else { return false };
        let shown = &claim.shown;
        let Some(instance) = &shown.instance else {
            if claim.is_due || !self.timer.reached(claim.created_at + LAUNCH_TAKES) {
                return false;
            }
            if self.karpenter.lacks_capacity
                || claim.zone().and(self.karpenter.class_of(&claim.spec)).is_none()
            {
                self.fail_claim(name, "no instance can be launched");
            } else {
                self.karpenter.claims.entry(name.into()).and_modify(|claim| claim.is_due = true);
            }
            return true;
        };
        let Some(node) = self.node_of(instance) else {
            let is_overdue = !shown.deleting && self.timer.reached(claim.created_at + REGISTERS_WITHIN);
            if is_overdue {
                self.fail_claim(name, "no node has registered");
            }
            return is_overdue;
        };
        let has_started = node.is_ready() && !self.startup.taint.iter().any(|key| node.has_taint(key));
        let node_name = node.name.clone();
        if node.deleting != shown.deleting {
            self.delete_node(&node_name);
            self.delete_node_claim(name, "its Node is deleted");
        } else if shown.node.is_none() || (has_started && !shown.initialized) {
            self.karpenter.claims.entry(name.into()).and_modify(|Claim { shown, .. }| {
                shown.node.get_or_insert(node_name);
                shown.initialized = has_started;
                shown.progress = (!has_started).then(|| "it is not initialized".into());
            });
        } else {
            return false;
        }
        true
    }

    fn drift_of(&self, claim: &Claim) -> Option<&'static str> {
        let (pool, image) = (self.node_pool(claim.shown.pool.as_ref()?)?, claim.shown.image.as_ref()?);
        let class = self.karpenter.class_of(&pool.template.spec)?;
        let reasons = [
            (claim.annotations.get(POOL_HASH) != pool.hashes.get(POOL_HASH), "NodePoolDrifted"),
            (claim.class_hash != class.hash, "NodeClassDrift"),
            (!class.images.contains(image), "AMIDrift"),
        ];
        reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
    }

    fn step_drift(&mut self, name: &str) -> bool {
        let drift = self.karpenter.claims.get(name).and_then(|claim| self.drift_of(claim));
        let Some(claim) = self.karpenter.claims.get_mut(name) else { return false };
        claim.misjudged_since =
            (claim.shown.drift.as_deref() != drift).then(|| claim.misjudged_since.unwrap_or(self.timer.now));
        let is_due =
            claim.misjudged_since.is_some_and(|at| self.timer.reached(at + self.karpenter.drift_lag));
        if is_due {
            claim.shown.drift = drift.map(Into::into);
        }
        is_due
    }

    fn step_emptiness(&mut self, name: &str) -> bool {
        let Some((claim, after)) = self.karpenter.claims.get(name).zip(self.karpenter.consolidate_after)
        else {
            return false;
        };
        let is_awaited = claim.succeeds.as_ref().is_some_and(|old| self.karpenter.claims.contains_key(old));
        let empty =
            self.disruptable_node(claim).filter(|node| !self.pods_on(&node.name).any(Pod::must_leave));
        let since = (empty.is_some() && !is_awaited).then(|| claim.empty_since.unwrap_or(self.now()));
        let (instance, before) = (claim.shown.instance.clone(), self.karpenter.consolidated.len());
        self.karpenter.claims.entry(name.into()).and_modify(|claim| claim.empty_since = since);
        if let Some(instance) = instance.filter(|_| since.is_some_and(|at| self.timer.reached(at + after))) {
            self.consolidate(&instance);
        }
        self.karpenter.consolidated.len() > before
    }

    fn may_claim(&self, pool: &NodePool) -> bool {
        self.karpenter.limits.get(&pool.name).is_none_or(|limit| self.karpenter.living(pool).count() < *limit)
            && self.karpenter.failed_at.is_none_or(|at| self.timer.reached(at + RETRY_AFTER))
    }

    fn would_run(&self, pod: &Pod, claim: &Claim) -> bool {
        let Some(zone) = claim.zone() else { return false };
        let mut node = ready_node("", &InstanceId::numbered(0), zone, self.now());
        claim.dress(&mut node);
        pod.placement.fits(&node) && self.has_volumes_at(pod, &node)
    }

    /// Keeps a static pool at its size, and gives another a node for a pod that no claim on its way will take.
    fn step_size(&mut self, pool: &NodePool) -> bool {
        let living = Vec::from_iter(self.karpenter.living(pool));
        let mut choices = ZONES.into_iter().map(|zone| claim_from(pool, zone));
        let wanted = match pool.replicas.map(|replicas| replicas as usize) {
            Some(replicas) if living.len() > replicas => {
                let newest = living.iter().max_by_key(|it| it.created_at).map(|it| it.shown.name.clone());
                newest.iter().for_each(|name| self.delete_node_claim(name, "the pool has a fixed size"));
                return true;
            }
            Some(replicas) if living.len() < replicas => {
                choices.min_by_key(|new| living.iter().filter(|it| it.zone() == new.zone()).count())
            }
            Some(_) => None,
            None => {
                let has_no_place = |pod: &&Pod| {
                    pod.unschedulable.is_some()
                        && pod.must_leave()
                        && !pod.is_terminating()
                        && !living.iter().any(|it| !it.shown.initialized && self.would_run(pod, it))
                        && self.best_node(pod).is_none()
                };
                let pending = Vec::from_iter(self.pods_on("").filter(has_no_place));
                (!pending.is_empty())
                    .then(|| choices.find(|new| pending.iter().any(|pod| self.would_run(pod, new))))
                    .flatten()
            }
        };
        let wanted = wanted.filter(|_| self.may_claim(pool));
        wanted.map(|claim| self.add_own_claim(&pool.name, claim)).is_some()
    }

    /// Replaces the drifted nodes one at a time, unless a budget holds that. Once begun, no annotation calls it off.
    fn step_own_drift(&mut self, pool: &NodePool) -> bool {
        let node_of = |claim: &Claim| self.node_of(claim.shown.instance.as_ref()?);
        let is_begun = |claim: &&Claim| node_of(claim).is_some_and(|node| node.has_taint(KARPENTER_TAINT));
        let begun = self.karpenter.living(pool).find(is_begun);
        if let Some((old, node)) =
            begun.and_then(|it| Some((it.shown.name.clone(), node_of(it)?.name.clone())))
        {
            let successor = self.karpenter.living(pool).find(|it| it.succeeds.as_ref() == Some(&old));
            match successor.map(|it| it.shown.initialized) {
                Some(false) => return false,
                Some(true) => self.delete_node_claim(&old, "it has drifted"),
                None => self.edit_node(&node, |node| set_taint(node, KARPENTER_TAINT, false)),
            }
            return true;
        }
        if is_held(pool, "Drifted") || pool.replicas.is_some() {
            return false;
        }
        let next = self.karpenter.living(pool).filter(|it| it.shown.drift.is_some()).find_map(|claim| {
            let new = Claim { succeeds: Some(claim.shown.name.clone()), ..claim_from(pool, claim.zone()?) };
            Some((self.disruptable_node(claim)?.name.clone(), new))
        });
        let Some((node, new)) = next.filter(|_| self.may_claim(pool)) else { return false };
        self.edit_node(&node, |node| set_taint(node, KARPENTER_TAINT, true));
        self.add_own_claim(&pool.name, new);
        true
    }
}
