//! Data on a machine, and whether the records tell the truth about the harm that the world saw.

use std::{collections::BTreeMap, fmt};

use offramp_core::{
    CauseKind, InstanceId, Timestamp,
    kubernetes::{ObjectName, Pod},
    policy::LocalVolumes,
    record::{Outcome, PodEnd, Retirement, RetirementStatus},
    roll::{Roll, RollPhase, RollState},
};
use offramp_sim::cluster::{Removal, Way};

use super::{Allowance, Check, FRESH, Referee, Truth, rulebook, workloads::is_skipped};

#[derive(Default)]
pub(super) struct Ledger {
    /// When each instance's latest attempt ended. What came before is accounted for.
    closed_at: BTreeMap<InstanceId, Timestamp>,
    /// The first harm with which each instance left.
    left_with: BTreeMap<InstanceId, (Timestamp, String)>,
    /// By UID, the killed pods whose Node was deleted while an empty Node of the same instance stood in its place.
    masked: std::collections::BTreeSet<String>,
    /// When each Roll first listed its instances. What happened before is not that roll's.
    rolls_began: BTreeMap<String, Timestamp>,
}

struct Harm<'a> {
    at: Timestamp,
    name: &'a ObjectName,
    what: &'static str,
    /// The policy allows it, so it only has to be named.
    is_allowed: bool,
    /// Why the engine could not know of it.
    unknown: Option<Allowance>,
    /// Why the engine could not note the name.
    unnamed: Option<Allowance>,
}

impl fmt::Display for Harm<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.name, self.what)
    }
}

fn names(status: &RetirementStatus, name: &ObjectName) -> bool {
    let listed = status.drain.as_ref().is_some_and(|drain| {
        let pods = [&drain.deleted_pods, &drain.disrupted_pods, &drain.lost_pods];
        pods.into_iter().flatten().chain(drain.local_volumes.iter().flatten()).any(|listed| listed == name)
    });
    let is_in_history = status.pods.iter().any(|entry| entry.pod == *name && entry.how == Some(PodEnd::Lost));
    listed
        || is_in_history
        || status.outcome_reason.as_ref().is_some_and(|reason| reason.contains(&name.to_string()))
}

/// Something still ties the volume to the machine: its Node, or the name that the machine is known by.
fn is_traceable(claim: &ObjectName, id: &InstanceId, truth: &Truth) -> bool {
    let is_its_node = |name| truth.cluster.host(name).is_some_and(|it| it.node.instance.as_ref() == Some(id));
    host_names(claim, truth).any(|name| Some(name) == dns_name(id, truth) || is_its_node(name))
}

/// A local volume is tied to a name that the machine has, perhaps from an earlier holder of its address.
pub(super) fn is_named_by_a_volume(id: &InstanceId, truth: &Truth) -> bool {
    let local = truth.cluster.volumes.values().filter(|volume| volume.on_host);
    local.flat_map(|it| host_names(&it.claim, truth)).any(|name| Some(name) == dns_name(id, truth))
}

fn dns_name<'a>(id: &InstanceId, truth: &Truth<'a>) -> Option<&'a String> {
    truth.account.machines.get(id)?.instance.private_dns_name.as_ref()
}

fn host_names<'a>(claim: &ObjectName, truth: &Truth<'a>) -> impl Iterator<Item = &'a String> + use<'a> {
    let terms = truth.cluster.volumes.get(claim).into_iter().flat_map(|volume| &volume.node_affinity);
    terms.flat_map(|term| &term.0).flat_map(|requirement| &requirement.values)
}

impl Referee {
    /// Chosen work must leave alone the local volumes of this pod, or with none, those of the whole machine.
    pub(super) fn spare_volumes(&mut self, id: &InstanceId, pod: Option<&Pod>, deed: &str, truth: &Truth) {
        let is_by_choice =
            !self.is_forced_out(id, truth) && self.admitted_for(id) != Some(CauseKind::OtherDrain);
        if !is_by_choice || truth.rules(id).drain.local_volumes != LocalVolumes::Hold {
            return;
        }
        let is_hit = |claim: &ObjectName| {
            pod.is_none_or(|pod| {
                rulebook::lasting_claims(pod).chain(rulebook::directories(pod)).any(|own| own == *claim)
            })
        };
        let hit = truth.cluster.local_volumes_on(id).filter(|(claim, _)| is_hit(claim));
        // No read can rule out a claim that is bound just before the write.
        let with_excuses = |(claim, since): (&ObjectName, Timestamp)| {
            (self.is_recent(Some(since)), !is_traceable(claim, id, truth), claim.to_string())
        };
        let worst = hit.map(with_excuses).min();
        let (is_new, is_untraceable, claim) = worst.clone().unwrap_or_default();
        self.forbid(
            Check::LocalVolumeIsSpared
                .unless(is_new, Allowance::JustChanged)
                .unless(is_untraceable, Allowance::UntraceableVolume),
            worst.is_some(),
            format_args!("{deed} {id} by choice, which has the only copy of {claim}"),
        );
    }

    fn harm_to<'a>(&self, removal: &'a Removal, id: &InstanceId, truth: &Truth) -> Option<Harm<'a>> {
        let Removal { at, pod, way, bound_at, .. } = removal;
        // What is done while no record can be stored is kept in one process, and goes if that fails.
        let unrecordable = || self.was_unrecordable(id, *at).then_some(Allowance::CallsFailed);
        let (what, unknown, unnamed) = match way {
            _ if !rulebook::must_leave(pod) => return None,
            Way::Deleted(_) => ("was deleted past its PDB", unrecordable(), None),
            Way::Evicted if rulebook::is_protected(pod, *at) => {
                ("was evicted despite do-not-disrupt", unrecordable(), None)
            }
            Way::Evicted if self.workloads.last_runs.contains(&pod.uid) => {
                ("was evicted, and nothing runs it again", unrecordable(), None)
            }
            Way::Killed if self.lately(id).off.began_near(*at) && !is_skipped(pod, id, truth) => {
                let shown_at = self.shown_at(pod);
                let is_known = shown_at.is_some_and(|shown_at| !self.has_failed_since(id, shown_at));
                // It came to a drained node, and went with it before any look could be taken or stored.
                let is_late = self.found_drained_at(id).is_some_and(|drained_at| *bound_at >= drained_at);
                let is_masked = shown_at.is_none() && self.harm.masked.contains(&pod.uid);
                let unknown = (is_late && !is_known)
                    .then_some(Allowance::LatePod)
                    .or(is_masked.then_some(Allowance::MaskedPod));
                // A list that could not be stored is in one wake-up only, and another may finish first.
                let is_unstored = |shown_at: Timestamp| {
                    self.failures_of(id, shown_at - FRESH)
                        .any(|it| it.at <= shown_at + FRESH && it.may_lose_notes())
                };
                // Until the machine goes, a record has only the first few names.
                // The engine must both list the pods and learn from EC2 that they are dead.
                let lists = self.times_shown_since(pod, *at);
                let is_unlisted =
                    self.failures_of(id, *at).any(|it| it.at <= *at + FRESH && it.call == "instances")
                        || (lists.is_empty() && self.was_set_back_between(id, *at, *at + FRESH));
                // No list since its death could be stored, or none since the record that named it was lost.
                let lists = match self.record_lost_at(id).filter(|lost_at| Some(*lost_at) > shown_at) {
                    Some(lost_at) => self.times_shown_since(pod, lost_at),
                    None => lists,
                };
                let is_forgotten = !lists.is_empty() && lists.into_iter().all(is_unstored);
                let unnamed = match shown_at.filter(|_| self.lately(id).attended) {
                    Some(shown_at) => (is_unstored(shown_at) || is_unlisted || is_forgotten)
                        .then_some(Allowance::CallsFailed),
                    None => Some(Allowance::UnseenPod),
                };
                ("died with the machine", unknown, unnamed)
            }
            _ => return None,
        };
        Some(Harm { at: *at, name: &pod.name, what, is_allowed: false, unknown, unnamed })
    }

    pub(super) fn note_masked_pods(&mut self, truth: &Truth) {
        for Removal { pod, instance, .. } in truth.cluster.removals.iter().filter(|it| it.way == Way::Killed)
        {
            let has_other_node = instance.as_ref().is_some_and(|id| truth.cluster.node_of(id).is_some());
            if has_other_node && truth.cluster.nodes().all(|node| pod.node.as_ref() != Some(&node.name)) {
                self.harm.masked.insert(pod.uid.clone());
            }
        }
    }

    /// The harm since the instance's last attempt ended, or its record was last taken from the engine.
    fn harms<'a>(&self, id: &InstanceId, truth: &Truth<'a>) -> Vec<Harm<'a>> {
        let since =
            self.harm.closed_at.get(id).copied().max(self.record_lost_at(id)).unwrap_or(Timestamp::MIN);
        let removals =
            truth.cluster.removals.iter().filter(|it| it.at > since && it.instance.as_ref() == Some(id));
        let volumes =
            truth.cluster.lost_volumes.iter().filter(|lost| lost.at > since && lost.instance == *id);
        let lost = volumes.map(|lost| Harm {
            at: lost.at,
            name: &lost.claim,
            what: "lost its volume",
            is_allowed: truth.rules(id).drain.local_volumes == LocalVolumes::Discard,
            unknown: (!is_traceable(&lost.claim, id, truth)).then_some(Allowance::UntraceableVolume),
            unnamed: self.has_failed_since(id, lost.at - FRESH).then_some(Allowance::CallsFailed),
        });
        removals.filter_map(|removal| self.harm_to(removal, id, truth)).chain(lost).collect()
    }

    /// Holds an attempt that has just finished against the world.
    pub(super) fn check_outcome(
        &mut self,
        Retirement { instance: id, status, .. }: &Retirement,
        truth: &Truth,
    ) {
        // One that never started is of a machine that went without Offramp.
        let Some(outcome) = status.outcome.filter(|_| status.started_at.is_some()) else { return };
        let mut harms = self.harms(id, truth);
        harms.retain(|harm| {
            outcome.left() || !matches!(harm.what, "died with the machine" | "lost its volume")
        });
        let grave = harms.iter().filter(|harm| !harm.is_allowed).min_by_key(|harm| harm.unknown);
        if outcome == Outcome::Drained {
            self.forbid(
                Check::HarmIsInOutcome.case().excused_by(grave.and_then(|harm| harm.unknown)),
                grave.is_some(),
                format_args!(
                    "recorded {id} as Drained, and {}",
                    grave.map(Harm::to_string).unwrap_or_default()
                ),
            );
        }
        for harm in &harms {
            self.forbid(
                Check::HarmIsNamed.case().excused_by(harm.unknown.or(harm.unnamed)),
                !names(status, harm.name),
                format_args!("recorded {id} as {outcome}, without saying that {harm}"),
            );
        }
        if outcome == Outcome::Forced {
            self.require_harm(id, !harms.is_empty(), truth);
        }
        if let Some(harm) = grave.filter(|harm| outcome.left() && harm.unknown.is_none()) {
            self.harm.left_with.entry(id.clone()).or_insert((harm.at, harm.to_string()));
        }
        self.harm.closed_at.insert(id.clone(), self.now);
        // The node is back in service, so no drain of it has begun.
        if outcome.stays() {
            self.lately.entry(id.clone()).or_default().attended = false;
        }
    }

    /// A forced stop is recorded before it is tried, and a volume's loss before the machine is gone.
    fn require_harm(&mut self, id: &InstanceId, is_harmed: bool, truth: &Truth) {
        let lately = self.lately(id);
        let was_at_risk = lately.forced_on || lately.had_volume;
        let since = self.harm.closed_at.get(id).copied().unwrap_or(Timestamp::MIN);
        let stop_failed = self.failures_of(id, since).any(|it| matches!(it.call, "evict" | "delete_pod"));
        // A slow deletion was sent all the same, even if an earlier eviction has overtaken it.
        let sent_deletion = self.troubles_of(id, since).any(|it| it.call == "delete_pod");
        // The termination of a stopped instance may tell of the pods that died when it stopped.
        let died_with_it = |it: &Removal| {
            it.way == Way::Killed
                && it.instance.as_ref() == Some(id)
                && rulebook::must_leave(&it.pod)
                && lately.off.began_near(it.at)
        };
        let had_lost_pods =
            self.harm.left_with.contains_key(id) || truth.cluster.removals.iter().any(died_with_it);
        // No kubelet says whether a pod that was bound to a machine that is off has ever run.
        let had_stray_pod = truth.cluster.removals.iter().any(|it| {
            it.instance.as_ref() == Some(id)
                && lately.off.has_lasted(self.now.duration_since(it.bound_at), self.now)
        });
        let case = Check::ForcedMeansHarm
            .unless(lately.went_off_dead || had_stray_pod, Allowance::NodeUnready)
            .unless(stop_failed || sent_deletion || lately.stopped_blindly, Allowance::CallsFailed);
        self.forbid(
            case,
            !(is_harmed || was_at_risk || had_lost_pods),
            format_args!("recorded {id} as Forced, and nothing came to harm"),
        );
    }

    pub(super) fn check_roll(&mut self, roll: &Roll, truth: &Truth) {
        let stored =
            truth.cluster.rolls().find(|stored| stored.name == roll.name && stored.version == roll.version);
        let Some(stored) = stored else { return };
        self.forbid(
            Check::UnreadableIsKept,
            stored.unreadable.is_some(),
            format_args!("overwrote the unreadable Roll {}", roll.name),
        );
        if roll.status.instances.is_empty() {
            return;
        }
        let began_at = *self.harm.rolls_began.entry(roll.name.clone()).or_insert(self.now);
        if roll.status.phase != RollPhase::Succeeded || stored.is_finished() {
            return;
        }
        self.require_all_moved(roll, truth);
        for instance in &roll.status.instances {
            let id = &instance.id;
            let unrecorded = || {
                self.harms(id, truth)
                    .iter()
                    .find(|harm| !harm.is_allowed && harm.unknown.is_none() && harm.at >= began_at)
                    .map(ToString::to_string)
            };
            let recorded = self
                .harm
                .left_with
                .get(id)
                .filter(|(at, _)| *at >= began_at && self.record_lost_at(id).is_none());
            let is_there = instance.state != RollState::Replaced || !self.lately(id).leaving.ever();
            // EKS drains these itself, so only a notice can have Offramp look at their pods.
            let is_unseen = roll.status.update.is_some()
                && !is_there
                && recorded.is_none()
                && !truth.status(id).is_some_and(|it| it.is_active() && !self.is_recent(it.started_at));
            let harm = recorded
                .map(|(_, harm)| harm.clone())
                .or_else(unrecorded)
                .map(|harm| format!("on {id} {harm}"));
            let flaw = harm.or(is_there.then(|| format!("{id} is still there")));
            self.forbid(
                Check::RollSucceeded.unless(is_unseen, Allowance::UnseenPod),
                flaw.is_some(),
                format_args!("roll {} succeeded, and {}", roll.name, flaw.unwrap_or_default()),
            );
        }
    }
}
