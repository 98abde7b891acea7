//! The calls that failed or were slow: whom each concerned, and for how long it explains a delay.

use std::collections::BTreeMap;

use offramp_core::{InstanceId, SignedDuration, Timestamp, minutes, seconds};
use offramp_engine::{Api, ApiErrorKind};
use offramp_sim::world::Function;

use super::{FRESH, Referee, Truth, admissions::SWEEP};
use crate::{InjectedFault, faults::Request};

/// The engine tries a refused write for 30 minutes, by a clock that may be off.
pub(super) const LASTING_REFUSAL: SignedDuration = seconds(29 * 60);
/// No trouble explains a longer delay.
const LONGEST_AFTERMATH: SignedDuration = minutes(2);

#[derive(Default)]
pub(super) struct Ledger {
    troubles: Vec<Trouble>,
    /// The first and the last time that each write was refused with none accepted between, by its name and subject.
    refusals: BTreeMap<(&'static str, String), (Timestamp, Timestamp)>,
}

pub(super) struct Trouble {
    pub at: Timestamp,
    pub api: Api,
    pub call: &'static str,
    pub fault: InjectedFault,
    pub function: Function,
    /// `None`: the call was about no instance in particular, or its process died with other work in hand.
    instances: Option<Vec<InstanceId>>,
}

impl Trouble {
    pub fn is_failure(&self) -> bool {
        self.fault.is_failure()
    }

    /// What the process had found may not have been stored.
    pub fn may_lose_notes(&self) -> bool {
        self.fault.is_crash() || matches!(self.call, "retirement" | "store_retirement" | "wake")
    }

    fn may_strand_lease(&self) -> bool {
        // The Lease is left to run out while a change of size may still be on its way.
        let may_still_apply = matches!(self.call, "resize" | "launch" | "terminate_member")
            && !matches!(self.fault, InjectedFault::Fail(ApiErrorKind::Refused | ApiErrorKind::Busy));
        self.fault.is_crash() || self.call == "store_lease" || may_still_apply
    }

    /// By when the work that it held up has been taken up again.
    fn until(&self) -> Timestamp {
        let costs_message = self.fault.is_crash() || self.call == "wake";
        self.at
            + match (self.fault, self.function) {
                (InjectedFault::Slow(delay), _) => delay,
                (_, Function::Sweeper) => SWEEP,
                // A queue's visibility timeout, or else the next reconcile, after a call's time limit.
                (_, Function::Intake) => seconds(35),
                (_, Function::Worker) if costs_message => seconds(75),
                (_, Function::Worker) => seconds(20),
            }
    }
}

fn instances_concerned(request: Request, truth: &Truth) -> Option<Vec<InstanceId>> {
    let (subject, machines) = (request.subject, || truth.account.machines.values().map(|it| &it.instance));
    let of_group =
        |name: &str| machines().filter(|it| it.group() == Some(name)).map(|it| it.id.clone()).collect();
    let of_node = |name: &str| Some(vec![truth.cluster.host(name)?.node.instance.clone()?]);
    let named = machines().find(|it| it.id.as_str() == subject);
    match request.name {
        "record_event" => Some(Vec::new()),
        // One call may ask for several.
        "groups" => None,
        "node_claim" | "create_node_claim" | "delete_node_claim" => {
            Some(machines().filter(|it| subject.contains(it.id.as_str())).map(|it| it.id.clone()).collect())
        }
        // It may give back another member's raise.
        "terminate_member" => named?.group().map(of_group),
        "evict" | "delete_pod" | "set_detached" => {
            of_node(truth.cluster.pods().find(|pod| pod.name.name == subject)?.node.as_ref()?)
        }
        _ if !request.batch.is_empty() => Some(request.batch.to_vec()),
        _ if truth.account.groups.contains_key(subject) => Some(of_group(subject)),
        _ => named.map(|it| vec![it.id.clone()]).or_else(|| of_node(subject)),
    }
}

impl Referee {
    pub fn saw_fault(&mut self, request: Request, fault: InjectedFault, function: Function, truth: &Truth) {
        let at = truth.account.now();
        let instances = instances_concerned(request, truth).filter(|_| !fault.is_crash());
        self.trouble.troubles.push(Trouble {
            at,
            api: request.api,
            call: request.name,
            fault,
            function,
            instances,
        });
        if request.is_write && fault == InjectedFault::Fail(ApiErrorKind::Refused) {
            self.trouble.refusals.entry((request.name, request.subject.into())).or_insert((at, at)).1 = at;
        }
    }

    pub(super) fn saw_accepted(&mut self, request: Request) {
        let is_lasting =
            |(first, last): &(Timestamp, Timestamp)| last.duration_since(*first) >= LASTING_REFUSAL;
        self.trouble.refusals.retain(|(name, subject), span| {
            *name != request.name || subject != request.subject || is_lasting(span)
        });
    }

    /// A process was killed between two calls.
    pub fn saw_kill(&mut self, function: Function, at: Timestamp) {
        let (api, fault) = (Api::Cluster, InjectedFault::CrashBefore);
        self.trouble.troubles.push(Trouble { at, api, call: "", fault, function, instances: None });
    }

    fn refusal(&self, name: &'static str, subject: &str) -> Option<(Timestamp, Timestamp)> {
        self.trouble.refusals.get(&(name, subject.to_owned())).copied()
    }

    pub(super) fn last_refused_at(&self, names: &[&'static str], subject: &str) -> Option<Timestamp> {
        names.iter().filter_map(|name| Some(self.refusal(name, subject)?.1)).max()
    }

    /// One of these writes to this subject was refused for as long as the engine tries any.
    pub(super) fn was_refused_for_good(&self, names: &[&'static str], subject: &str) -> bool {
        let mut spans = names.iter().filter_map(|name| self.refusal(name, subject));
        spans.any(|(first, last)| last.duration_since(first) >= LASTING_REFUSAL)
    }

    /// The latest comes first.
    pub(super) fn troubles_since(&self, since: Timestamp) -> impl Iterator<Item = &Trouble> {
        self.trouble.troubles.iter().rev().take_while(move |trouble| trouble.at >= since)
    }

    pub(super) fn troubles_of(&self, id: &InstanceId, since: Timestamp) -> impl Iterator<Item = &Trouble> {
        self.troubles_since(since).filter(move |it| it.instances.as_ref().is_none_or(|ids| ids.contains(id)))
    }

    /// The failures in the work on this instance, which the sweeper has no part in once it has begun.
    pub(super) fn failures_of(&self, id: &InstanceId, since: Timestamp) -> impl Iterator<Item = &Trouble> {
        self.troubles_of(id, since).filter(|it| it.is_failure() && it.function != Function::Sweeper)
    }

    pub(super) fn has_failed_since(&self, id: &InstanceId, since: Timestamp) -> bool {
        self.failures_of(id, since).next().is_some()
    }

    /// A call of intake's or a worker's about this instance has failed or been slow since then.
    pub(super) fn has_troubled_since(&self, id: &InstanceId, since: Timestamp) -> bool {
        self.troubles_of(id, since).any(|it| it.function != Function::Sweeper && it.call != "wake")
    }

    /// A failure has kept intake or a worker from this instance at some time since then.
    pub(super) fn was_set_back_since(&self, id: &InstanceId, since: Timestamp) -> bool {
        self.was_set_back_between(id, since, self.now)
    }

    pub(super) fn was_set_back_between(&self, id: &InstanceId, from: Timestamp, to: Timestamp) -> bool {
        self.failures_of(id, from - LONGEST_AFTERMATH).any(|it| it.until() >= from && it.at <= to)
    }

    pub(super) fn was_sweep_held_up_since(&self, since: Timestamp) -> bool {
        self.troubles_since(since - LONGEST_AFTERMATH).any(|it| {
            it.is_failure()
                && it.until() >= since
                && (it.function == Function::Sweeper || it.may_strand_lease())
        })
    }

    /// The cluster was failing calls about this instance at that time.
    pub(super) fn was_unrecordable(&self, id: &InstanceId, then: Timestamp) -> bool {
        self.failures_of(id, then - FRESH)
            .any(|it| it.at <= then && it.api == Api::Cluster && !it.fault.is_crash())
    }

    /// AWS has failed a call about this instance since then, or been slow with one.
    pub(super) fn was_cloud_dark_since(&self, id: &InstanceId, since: Timestamp) -> bool {
        self.troubles_of(id, since).any(|it| it.api == Api::Cloud)
    }
}
