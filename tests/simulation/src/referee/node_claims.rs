//! The NodeClaims that the engine creates, and the nodes that it must keep Karpenter off.

use std::collections::BTreeMap;

use offramp_core::{
    CauseKind, InstanceId, SignedDuration, Timestamp,
    kubernetes::{NodeClaim, NodePool, POOL_HASH},
    policy::{RepairAction, Strategy},
    record::Outcome,
    roll::Roll,
};
use offramp_engine::ApiErrorKind;
use serde_json::Value;

use super::{Allowance, Check, FRESH, Referee, Truth, admissions::SWEEP, rulebook, upgrades::stop_of};
use crate::InjectedFault;

#[derive(Default)]
pub(super) struct Ledger {
    /// By name.
    made: BTreeMap<String, Made>,
    /// When each NodePool last had no room for another node.
    full_at: BTreeMap<String, Timestamp>,
    /// Each NodePool's hash, and since when it has had that.
    hashes: BTreeMap<String, (Option<String>, Timestamp)>,
    /// The first instance of each Roll that begins with a soak: the Roll's name, and the soak.
    firsts: BTreeMap<InstanceId, (String, SignedDuration)>,
    consolidations_seen: usize,
}

/// A claim that the engine has created.
struct Made {
    at: Timestamp,
    /// The instance that it is to take over from, and when that was admitted.
    old: InstanceId,
    admitted_at: Timestamp,
    instance: Option<InstanceId>,
    has_registered: bool,
    has_initialized: bool,
    /// The engine went on to cordon the old node.
    was_drained_onto: bool,
    /// It was called unused while the old instance still stayed.
    was_spare: bool,
}

fn is_full(pool: &NodePool, since: Timestamp, truth: &Truth) -> bool {
    let karpenter = &truth.cluster.karpenter;
    let counted = karpenter.living(pool).filter(|claim| claim.created_at <= since).count();
    pool.replicas.is_some()
        || match karpenter.limits.get(&pool.name) {
            Some(limit) => counted >= *limit,
            None => pool.headroom.values().any(|left| *left == 0),
        }
}

/// Whether the manifest has all of the pool's template.
fn is_from_template(manifest: &Value, pool: &NodePool) -> bool {
    let (metadata, spec, template) = (&manifest["metadata"], &manifest["spec"], &pool.template);
    let requirements = spec["requirements"].as_array().map_or(&[][..], Vec::as_slice);
    template.labels.iter().all(|(key, value)| metadata["labels"][key] == **value)
        && (template.annotations.iter().chain(&pool.hashes))
            .all(|(key, value)| metadata["annotations"][key] == **value)
        && template.spec.rest.iter().all(|(key, value)| spec[key] == *value)
        && template.spec.requirements.iter().all(|it| requirements.contains(&serde_json::json!(it)))
        && spec["nodeClassRef"]["name"] == *template.spec.node_class_ref.name
        && metadata["ownerReferences"][0]["uid"] == *pool.uid
}

impl Referee {
    /// The claims that were made since the instance's latest admission.
    fn claims_for<'a>(&'a self, id: &'a InstanceId) -> impl Iterator<Item = (&'a String, &'a Made)> {
        let admitted_at = self.admissions.get(id).map(|it| it.at);
        self.node_claims
            .made
            .iter()
            .filter(move |(_, it)| it.old == *id && Some(it.admitted_at) == admitted_at)
    }

    pub(super) fn was_claimed_for(&self, id: &InstanceId) -> bool {
        self.claims_for(id).next().is_some()
    }

    /// A claim of ours launched it, and the instance that it was for was still there when its attempt ended.
    pub(super) fn is_unused_claim(&self, id: &InstanceId) -> bool {
        self.node_claims.made.values().any(|it| {
            let admission = self.admissions.get(&it.old).filter(|admission| admission.at == it.admitted_at);
            let ended_at = admission.map_or(it.at, |admission| admission.ended_at.unwrap_or(self.now));
            let since_then = self.now.duration_since(ended_at) + SWEEP * 2;
            it.instance.as_ref() == Some(id)
                && (it.was_spare || !self.lately(&it.old).leaving.has_lasted(since_then, self.now))
        })
    }

    pub(super) fn create_node_claim(&mut self, manifest: &Value, process: &str, truth: &Truth) {
        let (metadata, karpenter) = (&manifest["metadata"], &truth.cluster.karpenter);
        let name = metadata["name"].as_str().unwrap_or_default();
        if !karpenter.is_role_installed || karpenter.claim(name).is_some() {
            return;
        }
        self.require_lease(process, "created a NodeClaim", truth);
        let old = metadata["labels"]["offramp/replaces"].as_str().and_then(|id| id.parse().ok());
        let pool = metadata["labels"]["karpenter.sh/nodepool"].as_str();
        let is_admitted = |id: &InstanceId| {
            let kind = self.admitted_for(id);
            kind.is_some_and(|it| {
                !matches!(it, CauseKind::Empty | CauseKind::Surplus | CauseKind::OtherDrain)
            }) && self.destination_of(id, truth).as_deref() == pool
        };
        let found = old.filter(is_admitted).zip(pool.and_then(|name| truth.cluster.node_pool(name)));
        self.forbid(
            Check::ClaimIsAdmitted,
            found.is_none(),
            format_args!("created NodeClaim {name} in {pool:?}, where no admitted retirement needs one"),
        );
        let Some((old, pool)) = found else { return };
        self.require_ours(&old, "claimed a node for", truth);

        // After a failed call, a claim that Karpenter has deleted looks like one that was never created.
        let is_lost = |(name, it): (&String, &Made)| {
            karpenter.claim(name).is_none() && self.has_failed_since(&old, it.at - FRESH)
        };
        let is_repeated = self.was_claimed_for(&old);
        let case = Check::ClaimedOnce
            .unless(is_repeated && self.claims_for(&old).all(is_lost), Allowance::CallsFailed);
        self.forbid(case, is_repeated, format_args!("created a second NodeClaim for {old}"));

        // No read can rule out a claim of Karpenter's own that comes just before the write.
        let is_new = |it: &&offramp_sim::cluster::Claim| {
            self.is_recent(Some(it.created_at)) && !self.node_claims.made.contains_key(&it.shown.name)
        };
        let is_raced = karpenter.living(pool).any(|it| is_new(&it));
        self.forbid(
            Check::ClaimFitsPool.unless(is_raced, Allowance::JustChanged),
            is_full(pool, self.now, truth),
            format_args!("created NodeClaim {name} although NodePool {} is full", pool.name),
        );
        let changed_at = self.node_claims.hashes.get(&pool.name).map(|(_, at)| *at);
        self.forbid(
            Check::ClaimFitsPool.unless(self.is_recent(changed_at), Allowance::JustChanged),
            !is_from_template(manifest, pool),
            format_args!("created NodeClaim {name} without its pool's template"),
        );
        let admitted_at = self.admissions.get(&old).map_or(self.now, |it| it.at);
        let made = Made {
            at: self.now,
            old,
            admitted_at,
            instance: None,
            has_registered: false,
            has_initialized: false,
            was_drained_onto: false,
            was_spare: false,
        };
        self.node_claims.made.insert(name.to_owned(), made);
    }

    pub(super) fn delete_node_claim(&mut self, given: &NodeClaim, process: &str, truth: &Truth) {
        let claim = truth.cluster.karpenter.claim(&given.name).filter(|it| it.shown.uid == given.uid);
        let Some(claim) = claim else { return };
        self.forbid(
            Check::InstanceIsOurs,
            !self.node_claims.made.contains_key(&given.name),
            format_args!("deleted NodeClaim {}, which is not ours", given.name),
        );
        if let Some(id) = &claim.shown.instance {
            self.require_drained(id, "deleted the NodeClaim of", process, truth);
        }
    }

    /// Its NodePool had no room for a claim, and so launches for its pods only once it has gone.
    pub(super) fn goes_before_its_claim(&self, id: &InstanceId, truth: &Truth) -> bool {
        let full_at = truth.pool_of(id).and_then(|pool| self.node_claims.full_at.get(pool));
        !self.is_moving(id)
            && !self.was_claimed_for(id)
            && full_at.zip(self.admissions.get(id)).is_some_and(|(at, admission)| *at >= admission.at)
    }

    /// By choice, a node whose replacement is to come from a NodePool is left alone until that has initialized.
    pub(super) fn require_replacement(&mut self, id: &InstanceId, deed: &str, truth: &Truth) {
        let Some(admission) = self.admissions.get(id).copied().filter(|_| self.is_by_choice(id, truth))
        else {
            return;
        };
        let pool = self.destination_of(id, truth).and_then(|name| truth.cluster.node_pool(&name));
        let rules = truth.rules(id);
        // A reboot needs no replacement, and the pods have moved by the time that it turns out not to help.
        let reboots = admission.kind == CauseKind::Repair
            && rules.repair.actions.first() == Some(&RepairAction::Reboot);
        let asks_for_one = rules.replace.strategy == Strategy::ReplaceFirst
            && !reboots
            && !self.is_unused_claim(id)
            && truth.cluster.karpenter.is_role_installed
            && !matches!(admission.kind, CauseKind::Empty | CauseKind::Surplus | CauseKind::OtherDrain)
            && !self.goes_before_its_claim(id, truth);
        if pool.is_none() || !(asks_for_one || self.is_moving(id)) {
            return;
        }
        let (is_claimed, is_replaced) =
            (self.was_claimed_for(id), self.claims_for(id).any(|(_, it)| it.has_initialized));
        // A refusal looks like a missing role.
        let was_refused = admission.kind != CauseKind::Roll
            && self.failures_of(id, admission.at).any(|it| {
                it.call.ends_with("node_claim") && it.fault == InjectedFault::Fail(ApiErrorKind::Refused)
            });
        // Karpenter may delete a claim before the engine has learnt that it exists.
        let is_unconfirmed = self.failures_of(id, admission.at).any(|it| {
            it.call == "create_node_claim"
                && matches!(it.fault, InjectedFault::CrashAfter | InjectedFault::LostReply)
        });
        let was_unready = admission.kind == CauseKind::Repair
            && self.lately(id).unready.within(self.now.duration_since(admission.at) + SWEEP, self.now);
        let case = Check::OldNodeGoesLast
            .unless(was_refused && (!is_claimed || is_unconfirmed), Allowance::CallsFailed)
            .unless(was_unready, Allowance::NodeUnready)
            .unless(self.has_near_maintenance(id, truth), Allowance::NearMaintenance);
        self.forbid(case, !is_replaced, format_args!("{deed} {id} before a NodeClaim had taken over"));
        for made in
            self.node_claims.made.values_mut().filter(|it| it.old == *id && it.admitted_at == admission.at)
        {
            made.was_drained_onto = true;
        }
    }

    pub(super) fn note_canary(&mut self, id: &InstanceId, roll: &Roll) {
        let is_untouched =
            |other: &InstanceId| !self.lately(other).leaving.ever() && !self.admissions.contains_key(other);
        let is_first = roll.status.instances.iter().all(|it| is_untouched(&it.id));
        if let Some(soak) = roll.spec.stages.first().and_then(|stage| stage.soak).filter(|_| is_first) {
            self.node_claims.firsts.insert(id.clone(), (roll.name.clone(), soak.0));
        }
    }

    pub(super) fn watch_claims(&mut self, truth: &Truth) {
        let (now, karpenter, ledger) = (self.now, &truth.cluster.karpenter, &mut self.node_claims);
        for pool in &truth.cluster.node_pools {
            // It was full until this look, if it was at the last one.
            let was_full = ledger.full_at.get(&pool.name) == Some(&Timestamp::MAX);
            if is_full(pool, now, truth) != was_full {
                ledger.full_at.insert(pool.name.clone(), if was_full { now } else { Timestamp::MAX });
            }
            let hash = pool.hashes.get(POOL_HASH);
            if ledger.hashes.get(&pool.name).is_none_or(|(known, _)| known.as_ref() != hash) {
                ledger.hashes.insert(pool.name.clone(), (hash.cloned(), now));
            }
        }
        for (name, made) in &mut ledger.made {
            let Some(claim) = karpenter.claim(name).map(|it| &it.shown) else { continue };
            made.instance.clone_from(&claim.instance);
            let status = claim.instance.as_ref().and_then(|id| truth.status(id));
            made.was_spare |= status.is_some_and(|it| it.has(CauseKind::Surplus))
                && self.lately.get(&made.old).is_some_and(|it| !it.leaving.holds());
            made.has_initialized |= claim.initialized;
            let host = claim.node.as_ref().and_then(|node| truth.cluster.host(node));
            if let Some(host) = host.filter(|_| !std::mem::replace(&mut made.has_registered, true)) {
                self.marks.adopt(&host.node, &["karpenter.sh/do-not-disrupt", "offramp/marks"]);
            }
        }
        let seen = std::mem::replace(&mut ledger.consolidations_seen, karpenter.consolidated.len());
        for id in &karpenter.consolidated[seen..] {
            let need = self.need_for(id, truth);
            let is_unmarkable = need.as_ref().is_some_and(|(of, _)| {
                self.failures_of(id, now - SWEEP)
                    .chain(self.failures_of(of, now - SWEEP))
                    .any(|it| it.call == "change_node")
            });
            let is_lost = need.as_ref().is_some_and(|(of, _)| {
                self.record_lost_at(of).max(self.record_lost_at(id))
                    >= self.admissions.get(of).map(|it| it.at)
            });
            self.forbid(
                Check::NeededNodeStays
                    .unless(is_unmarkable, Allowance::CallsFailed)
                    .unless(is_lost, Allowance::RecordLost),
                need.is_some(),
                format_args!("Karpenter consolidated {id}, {}", need.map_or("", |(_, why)| why)),
            );
        }
    }

    /// Its attempt runs, with nothing decided, and nothing else takes the instance.
    fn is_under_way(&self, id: &InstanceId, truth: &Truth) -> bool {
        self.admissions.get(id).is_some_and(|it| it.ended_at.is_none())
            && truth.status(id).is_some_and(|status| status.outcome.is_none())
            && self.notices_of(id).all(|it| !it.notice.cause().kind.is_involuntary())
    }

    /// Returns the retirement that needs this node, and what for.
    fn need_for(&self, id: &InstanceId, truth: &Truth) -> Option<(InstanceId, &'static str)> {
        let is_closed = truth.cluster.node_of(id).is_some_and(|node| self.marks.is_closed(node));
        let may_back_out = self
            .admitted_for(id)
            .is_some_and(|it| !matches!(it, CauseKind::Empty | CauseKind::Surplus | CauseKind::OtherDrain));
        if may_back_out && is_closed && self.is_under_way(id, truth) {
            return Some((id.clone(), "which a back-out would need"));
        }
        let mut replacements = self.claims_for(id).filter_map(|(_, it)| it.instance.as_ref());
        if self.awaits_its_pods(id, truth) && !replacements.any(|new| self.is_held_in_place(new, truth)) {
            return Some((id.clone(), "to which pods were about to come back"));
        }
        let made = self.node_claims.made.values().find(|it| it.instance.as_ref() == Some(id))?;
        let old = &made.old;
        if self.admissions.get(old).is_none_or(|it| it.at != made.admitted_at)
            || self.admissions.contains_key(id)
        {
            return None;
        }
        if self.is_under_way(old, truth) && !self.lately(old).leaving.ever() {
            return Some((old.clone(), "which is a replacement"));
        }
        let (name, soak) = self.node_claims.firsts.get(old)?;
        let roll = truth.cluster.rolls().find(|it| it.name == *name && !it.is_finished())?;
        let is_on_trial = stop_of(roll).is_none()
            && self.roll_damaged_at(name).is_none()
            && truth.status(old).is_some_and(|it| it.outcome.is_none_or(|it| it == Outcome::Drained))
            && self.target_changed_at(rulebook::destination(&roll.spec)) < Some(made.at)
            && self.emptied_at(old).is_some_and(|at| self.now < at + *soak);
        is_on_trial.then(|| (old.clone(), "which is a canary"))
    }

    /// Its drain was backed out, and the replacement that took its pods is yet to be retired.
    pub(super) fn awaits_its_pods(&self, id: &InstanceId, truth: &Truth) -> bool {
        let is_surplus = |new: &InstanceId| {
            !self.lately(new).leaving.ever()
                && truth.status(new).is_some_and(|it| it.has(CauseKind::Surplus) && !it.is_finished())
        };
        self.claims_for(id).any(|(_, it)| it.was_drained_onto && it.instance.as_ref().is_some_and(is_surplus))
    }

    /// A claim whose old instance has stayed is gone again, unless its node cannot be retired.
    pub(super) fn leftover_claims(&mut self, truth: &Truth) {
        let unused = self.node_claims.made.iter().filter(|(_, it)| !self.lately(&it.old).leaving.ever());
        let judge = |(name, made): (&String, &Made)| {
            let is_there = truth.cluster.karpenter.claim(name).is_some_and(|it| !it.shown.deleting);
            let new = made.instance.as_ref();
            let is_held = new
                .is_some_and(|id| self.is_held_in_place(id, truth) || self.capacity.unretirable.contains(id));
            let lost_at = self.record_lost_at(&made.old).max(new.and_then(|id| self.record_lost_at(id)));
            let is_refused = self.was_refused_for_good(&["delete_node_claim"], name)
                || new.is_some_and(|id| self.is_interminable(id, truth));
            let case = Check::ClaimIsReturned
                .unless(lost_at >= Some(made.admitted_at), Allowance::RecordLost)
                .unless(is_refused, Allowance::LastingRefusal)
                .unless(
                    is_there && new.is_some_and(|id| self.lately(id).off.ever()),
                    Allowance::InstanceStays,
                );
            (case, is_there && !is_held && !self.may_stay_cordoned(&made.old, truth), name.clone())
        };
        for (case, is_left, name) in Vec::from_iter(unused.map(judge)) {
            self.forbid(case, is_left, format_args!("left the unused NodeClaim {name}"));
        }
    }
}
