//! Data on a machine, and whether the records tell the truth about the harm that the world saw.

use std::{collections::BTreeMap, fmt};

use offramp_core::{
    InstanceId, Timestamp,
    objects::{ObjectName, Pod},
    policy::LocalVolumes,
    record::{CauseKind, Outcome, Retirement, RetirementStatus},
    roll::{Roll, RollPhase, RollState},
};
use offramp_sim::cluster::{Removal, Way};

use super::{FRESH, Referee, Safety, Truth, workloads::is_skipped};

#[derive(Default)]
pub(super) struct Ledger {
    /// When each instance's latest attempt ended. What came before is accounted for.
    closed_at: BTreeMap<InstanceId, Timestamp>,
    /// The first harm with which each instance left.
    left_with: BTreeMap<InstanceId, (Timestamp, String)>,
    /// When the engine first wrote to each Roll. What happened before is not that roll's.
    /// By UID, the killed pods whose Node was deleted while an empty Node of the same instance stood in its place.
    masked: std::collections::BTreeSet<String>,
    rolls_began: BTreeMap<String, Timestamp>,
}

struct Harm<'a> {
    at: Timestamp,
    name: &'a ObjectName,
    what: &'static str,
    /// The policy allows it, so it only has to be named.
    is_allowed: bool,
    /// The engine was in a position to note the name.
    is_nameable: bool,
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
    listed || status.outcome_reason.as_ref().is_some_and(|reason| reason.contains(&name.to_string()))
}

/// Something still ties the volume to the machine: its Node, or the name that the machine is known by.
fn is_traceable(claim: &ObjectName, id: &InstanceId, truth: &Truth) -> bool {
    let dns_name =
        truth.account.machines.get(id).and_then(|machine| machine.instance.private_dns_name.as_ref());
    let terms = truth.cluster.volumes.get(claim).into_iter().flat_map(|volume| &volume.node_affinity);
    let mut names = terms.flat_map(|term| &term.0).flat_map(|requirement| &requirement.values);
    names.any(|name| Some(name) == dns_name || truth.cluster.host(name).is_some())
}

impl Referee {
    /// Chosen work must leave alone the local volumes of this pod, or with none, those of the whole machine.
    pub(super) fn spare_volumes(&mut self, id: &InstanceId, pod: Option<&Pod>, deed: &str, truth: &Truth) {
        // No read can rule out a claim that is bound just before the write.
        let mut known = truth.cluster.local_volumes_on(id).filter(|(_, since)| !self.is_recent(Some(*since)));
        let hit = known.find(|(claim, _)| pod.is_none_or(|pod| pod.claim_names().any(|own| own == **claim)));
        let Some((claim, _)) = hit.filter(|(claim, _)| is_traceable(claim, id, truth)) else { return };
        let is_voluntary =
            !self.is_forced_out(id, truth) && self.admitted_for(id) != Some(CauseKind::OtherDrain);
        if is_voluntary && truth.rules(id).drain.local_volumes == LocalVolumes::Hold {
            self.report(
                Safety::WorkloadsSurvive,
                format_args!("{deed} {id} by choice, which has the only copy of {claim}"),
            );
        }
    }

    fn harm_to<'a>(&self, removal: &'a Removal, id: &InstanceId) -> Option<Harm<'a>> {
        let Removal { at, pod, way, bound_at, .. } = removal;
        let shown_at = self.shown_at(pod);
        let (what, is_nameable) = match way {
            Way::Deleted(_) => ("was deleted past its PDB", true),
            Way::Evicted
                if pod.do_not_disrupt.is_some() && pod.protected_until.is_none_or(|end| *at < end) =>
            {
                ("was evicted despite do-not-disrupt", true)
            }
            Way::Killed if self.lately(id).off.began_near(*at) => {
                // It came to a drained node, and went with it before any look could be taken or stored.
                let is_late = self.found_drained_at(id).is_some_and(|drained_at| *bound_at >= drained_at);
                let is_known = shown_at.is_some_and(|shown_at| !self.failed_between(shown_at, self.now));
                if is_late && !is_known {
                    return None;
                }
                // A list that could not be stored is in one wake-up only, and another may finish first.
                let is_kept = is_known && !shown_at.is_some_and(|shown_at| self.was_unrecordable(shown_at));
                ("died with the machine", is_kept && self.lately(id).attended)
            }
            _ => return None,
        };
        // What is done while no record can be stored is kept in one process, and goes if that fails.
        let is_unrecordable = *way != Way::Killed && self.was_unrecordable(*at);
        (pod.must_leave() && !is_unrecordable).then_some(Harm {
            at: *at,
            name: &pod.name,
            what,
            is_allowed: false,
            is_nameable,
        })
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
        let lost = volumes.filter(|lost| is_traceable(&lost.claim, id, truth)).map(|lost| Harm {
            at: lost.at,
            name: &lost.claim,
            what: "lost its volume",
            is_allowed: truth.rules(id).drain.local_volumes == LocalVolumes::Discard,
            is_nameable: !self.failed_between(lost.at - FRESH, self.now),
        });
        let removals = removals.filter(|it| it.way != Way::Killed || !is_skipped(&it.pod, id, truth));
        let is_masked = |pod: &Pod| self.shown_at(pod).is_none() && self.harm.masked.contains(&pod.uid);
        let removals = removals.filter(|it| it.way != Way::Killed || !is_masked(&it.pod));
        removals.filter_map(|removal| self.harm_to(removal, id)).chain(lost).collect()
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
        let grave = harms.iter().find(|harm| !harm.is_allowed);
        let is_beyond_doubt = self.failures.is_empty()
            && !self.lately(id).dead.began_before(self.lately(id).off)
            && !self.is_damaged();
        if let Some(harm) = grave.filter(|_| outcome == Outcome::Drained) {
            self.report(Safety::TrueRecord, format_args!("recorded {id} as Drained, and {harm}"));
        } else if let Some(harm) = harms.iter().find(|harm| harm.is_nameable && !names(status, harm.name)) {
            self.report(
                Safety::TrueRecord,
                format_args!("recorded {id} as {outcome}, without saying that {harm}"),
            );
        } else if outcome == Outcome::Forced
            && harms.is_empty()
            && is_beyond_doubt
            && !self.harm.closed_at.contains_key(id)
            && !self.was_at_risk(id, truth)
        {
            self.report(
                Safety::TrueRecord,
                format_args!("recorded {id} as Forced, and nothing came to harm"),
            );
        }
        if let Some(harm) = grave.filter(|_| outcome.left()) {
            self.harm.left_with.entry(id.clone()).or_insert((harm.at, harm.to_string()));
        }
        self.harm.closed_at.insert(id.clone(), self.now);
    }

    /// A forced stop is recorded before it is tried, and a volume's loss before the machine is gone.
    fn was_at_risk(&self, id: &InstanceId, truth: &Truth) -> bool {
        self.lately(id).forced_on || truth.cluster.volumes.values().any(|volume| volume.on_host)
    }

    pub(super) fn check_roll(&mut self, roll: &Roll, truth: &Truth) {
        let stored =
            truth.cluster.rolls().find(|stored| stored.name == roll.name && stored.version == roll.version);
        let Some(stored) = stored else { return };
        if stored.unreadable.is_some() {
            self.report(Safety::Contained, format_args!("overwrote the unreadable Roll {}", roll.name));
        }
        let began_at = *self.harm.rolls_began.entry(roll.name.clone()).or_insert(self.now);
        if roll.status.phase != RollPhase::Succeeded || stored.is_finished() {
            return;
        }
        for instance in &roll.status.instances {
            let id = &instance.id;
            let unrecorded = || {
                self.harms(id, truth)
                    .iter()
                    .find(|harm| !harm.is_allowed && harm.at >= began_at)
                    .map(ToString::to_string)
            };
            let recorded = self
                .harm
                .left_with
                .get(id)
                .filter(|(at, _)| *at >= began_at && self.record_lost_at(id).is_none());
            if let Some(harm) = recorded.map(|(_, harm)| harm.clone()).or_else(unrecorded) {
                self.report(
                    Safety::TrueRecord,
                    format_args!("roll {} succeeded, and on {id} {harm}", roll.name),
                );
            } else if instance.state != RollState::Replaced || !self.lately(id).leaving.ever() {
                self.report(
                    Safety::TrueRecord,
                    format_args!("roll {} succeeded, and {id} is still there", roll.name),
                );
            }
        }
    }
}
