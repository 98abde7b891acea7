//! What a retirement would do, from the same decisions that would carry it out.

use jiff::Timestamp;

use super::{
    limits,
    node_pods::NodePods,
    observation::{AwsView, Caller, Observation},
    planner::Planner,
    route::Route,
    stages::{blockers, extra_replica, pods, terminate},
    terms::Terms,
};
use crate::{
    CauseKind, InstanceId, Period,
    aws::{Group, ownership::Scope},
    drain::{Bypass, Removal},
    fleet::Machine,
    kubernetes::{Node, Pdb, Pod, Refusal},
    minutes,
    policy::{Policy, Strategy},
    pool::{Departure, Pool},
    record::{
        Cause, Drain, Record,
        blocker::{Blocker, Reason, Step},
    },
};

/// What a voluntary retirement would do if it were admitted now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Forecast {
    /// The group is scaled up first, and the drain waits for the new node.
    pub surges: bool,
    /// Whether `surges` depends on free room below a maximum that Offramp may not raise.
    pub depends_on_room: bool,
    /// The instance has a Node to drain.
    pub drains: bool,
    /// How the instance is ended, or `None` if it is left running.
    pub departure: Option<Departure>,
}

/// What a drain that begins now would do if one blocker held it up for good.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct HoldForecast {
    /// What any drain tries first.
    pub remedy: Option<Remedy>,
    /// How a voluntary retirement's wait ends, and after how long.
    pub limit: Option<(Step, Period)>,
    /// A spot interruption deletes the pod gracefully before the machine goes.
    pub has_last_call: bool,
    pub do_not_disrupt_holds: Holds,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Holds {
    Nothing,
    VoluntaryRetirements,
    ScaleInsToo,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Remedy {
    Teardown,
    IgnorePdb,
    ExtraReplica,
    DeleteUnready(Period),
}

/// Returns the observation for a forecast, which assumes that the instance is Offramp's and so needs no scope.
fn observation(policy: Policy, account: AwsView, node: Option<&Node>, now: Timestamp) -> Observation {
    let mut seen = Observation::new(Scope::of(""), Caller::Worker, now);
    seen.set_account(Ok(policy), account);
    seen.set_node(Ok(node.cloned()));
    seen
}

fn started_for(cause: Cause, instance: InstanceId) -> Record {
    let mut record = Record::blank(instance);
    record.status.add_cause(cause.clone(), cause.at);
    if cause.kind.is_voluntary() {
        record.status.admit(&cause, cause.at);
    }
    record
}

pub fn forecast(machine: &Machine<'_>, cause: CauseKind, now: Timestamp) -> Forecast {
    let account = AwsView {
        instance: Ok(Some(machine.instance.clone())),
        member: Ok(machine.member.cloned()),
        group: Ok(machine.group.map(|group| Group { members: Vec::new(), ..group.clone() })),
        cluster_is_deleting: false,
    };
    let policy = Policy { rules: (*machine.rules).clone(), ..Policy::default() };
    let seen = observation(policy, account, machine.node, now);
    let planner =
        Planner::new(&seen, started_for(Cause::new(cause, "", now), machine.instance.id.clone()), now);
    let route = if cause == CauseKind::Empty { Route::RemoveEmpty } else { Route::Replace };
    let surges = Terms::of(route, &seen, planner.status(), now).replaces_first && machine.group.is_some();
    let depends_on_room = cause != CauseKind::Empty
        && machine.rules.replace.strategy == Strategy::ReplaceFirst
        && machine.pool().is_some_and(Pool::surge_depends_on_room);
    Forecast {
        surges,
        depends_on_room,
        drains: machine.node.is_some(),
        departure: terminate::departure(planner.seen, surges || cause == CauseKind::Empty).ok().flatten(),
    }
}

/// Forecasts a drain that `blocker` holds up. `policy` has the node's own rules and no overrides, and `pod` is the one
/// that is held, if any.
pub fn forecast_hold(
    policy: Policy,
    node: &Node,
    blocker: &Blocker,
    pod: Option<(&Pod, &[Pdb])>,
    now: Timestamp,
) -> HoldForecast {
    let mut seen = observation(policy, AwsView::unread(), Some(node), now);
    if let Some((pod, pdbs)) = pod {
        seen.pods = NodePods::new(vec![pod.clone()], true);
        seen.pods.add_pdbs(pdbs.to_vec());
        seen.note_refusal(&Removal::Evict(pod.clone()), Refusal::Pdb, false, now);
    }
    let draining_for = |route, cause| {
        let mut record = started_for(cause, node.instance.clone().unwrap_or(InstanceId::numbered(0)));
        record.status.drain = Some(Drain::begin(now));
        (Terms::of(route, &seen, &record.status, now), Planner::new(&seen, record, now))
    };
    let (terms, voluntary) = draining_for(Route::Replace, Cause::new(CauseKind::Manual, "", now));
    let (interrupted_terms, interrupted) = draining_for(
        Route::Interruption,
        Cause { deadline: Some(now + minutes(2)), ..Cause::new(CauseKind::Spot, "", now) },
    );
    let (pods, after) = (Vec::from_iter(seen.pods.iter()), |at: Timestamp| Period(at.duration_since(now)));
    let around = seen.pods.surroundings(Some(node), &[], now);
    let (deletions, blockers) = pods::eviction_planner(&voluntary, &pods, terms, |planner| {
        (planner.round().deletions, planner.blockers(&around))
    });
    let (hook_terms, hooked) =
        draining_for(Route::Interruption, Cause::new(CauseKind::TerminateHook, "", now));
    let in_a_scale_in =
        pods::eviction_planner(&hooked, &pods, hook_terms, |planner| planner.blockers(&around));
    let remedy = match blockers.first().and_then(|blocker| blocker.next) {
        _ if deletions.iter().any(|deletion| deletion.bypass == Bypass::Teardown) => Some(Remedy::Teardown),
        _ if deletions.iter().any(|deletion| deletion.bypass == Bypass::Annotated) => Some(Remedy::IgnorePdb),
        _ if extra_replica::tries_extra_replica(&seen, now, blocker) => Some(Remedy::ExtraReplica),
        Some(next) if next.step == Step::DeleteUnready => Some(Remedy::DeleteUnready(after(next.at))),
        _ => None,
    };
    HoldForecast {
        remedy,
        limit: blockers::drain_limit(&voluntary, node, limits::gives_up_at(&seen, voluntary.status()), terms)
            .map(|(step, at)| (step, after(at))),
        has_last_call: pods::eviction_planner(&interrupted, &pods, interrupted_terms, |planner| {
            pods.iter().any(|pod| planner.has_last_call(pod))
        }),
        do_not_disrupt_holds: if in_a_scale_in.iter().any(|it| it.reason == Reason::DoNotDisrupt) {
            Holds::ScaleInsToo
        } else if terms.honours_do_not_disrupt || blocker.pod.is_none() {
            // A node's own annotation holds up admission, whether it is Ready or not.
            Holds::VoluntaryRetirements
        } else {
            Holds::Nothing
        },
    }
}
