//! Terminates a group's empty nodes in one call. Each node that has passed its stages waits for the Lease, and says so
//! in its record. Whichever gets it looks at the others again, and takes them along.

use jiff::{SignedDuration, Timestamp};

use super::{capacity_lock, empty};
use crate::{
    InstanceId,
    aws::{Group, Instance, Members, ownership::Ownership},
    error::{Api, ApiErrorKind},
    kubernetes::{Node, annotations},
    pool::PoolId,
    record::{
        Outcome, Record, Termination,
        blocker::{Blocker, Reason, Step},
    },
    retire::{
        calls::{Call, Sent, Store},
        cursor::Wait,
        effects, limits,
        planner::{Flow, Planner},
        requests::{
            DescribeInstances, GetNode, GetNodes, GetRecords, ListPodsOn, Lock, StoreBatch, TakeLock,
        },
    },
    seconds,
};

/// How long the first waits for those that started with it.
const GATHER_FOR: SignedDuration = seconds(1);
/// How long it adds nodes to the call. A slow API server thus makes a smaller call, and not one that outlasts the Lease.
const FILL_FOR: SignedDuration = seconds(8);
const ADDED_AT_ONCE: usize = 12;
/// Auto Scaling's limit.
const MOST_IN_A_CALL: u32 = 100;

pub(super) fn terminate_batch(planner: &mut Planner<'_>, group: &str) -> Flow {
    // After a failed call its blocker stays, since that paces the next try.
    if planner.status().blocked_since.is_none() {
        wait_for_lease(planner);
        planner.store(Store::Required)?;
    }
    let others = match planner.ask_once(TakeLock {
        pool: PoolId::of_group(group).into_owned(),
        only_at: Some(planner.now + GATHER_FOR),
    })? {
        Lock::NoTime => return Wait::Again.end(),
        Lock::Held(others) if !capacity_lock::is_held_up(planner) => others,
        _ => return wait_for_lease(planner).end(),
    };
    // Auto Scaling itself refuses to go below the minimum, so a reading that is a moment old will do.
    let Some(group) =
        capacity_lock::read_group(planner, group, Members::With)?.filter(|it| it.desired > it.min)
    else {
        return planner.withdraw(Outcome::Cancelled, "the group is at its minimum size");
    };
    // A second decrement for an instance that someone else has just terminated would cost another node.
    if !group.has_in_service(planner.id()) {
        return Wait::Until(planner.now + seconds(2)).end();
    }
    if let Some(node) = planner.seen.node()?
        && planner
            .ask(GetNode { name: node.name.clone() })?
            .as_ref()
            .and_then(annotations::do_not_disrupt)
            .is_some()
    {
        return Wait::Again.end();
    }
    empty::back_out_if_occupied(planner)?;
    let room = (group.desired - group.min).min(MOST_IN_A_CALL) as usize - 1;
    let waiting = Vec::from_iter(others.iter().filter(|other| is_waiting(other, group)).take(room));
    let locked_at = planner.answered::<TakeLock>().find_map(|(lock, _)| lock.only_at).unwrap_or(planner.now);
    let joined = take_along(planner, group, &waiting, locked_at + FILL_FOR)?;
    send(planner, &group.name, joined)?.check()
}

/// Sets the blocker with its limit at once, since a second write would conflict with the one of the Lease's holder.
fn wait_for_lease(planner: &mut Planner<'_>) -> Wait {
    let limit = limits::gives_up_at(planner.seen, planner.status());
    planner.wait_for_turn(Blocker::new(Reason::CapacityBusy).then_if(Step::GiveUp, limit), seconds(4))
}

/// Stores the intent in the record of each that may still go, and returns those.
fn take_along<'a>(
    planner: &Planner<'a>,
    group: &Group,
    waiting: &[&Record],
    until: Timestamp,
) -> Flow<Vec<InstanceId>> {
    let instances =
        planner.ask(DescribeInstances { ids: waiting.iter().map(|it| it.instance.clone()).collect() })?;
    let (mut joined, begun) = (Vec::new(), planner.answered::<GetNodes>().count());
    let in_time = waiting
        .chunks(ADDED_AT_ONCE)
        .enumerate()
        .take_while(|(index, _)| *index < begun || planner.now < until);
    for (_, some) in in_time {
        let names = some.iter().filter_map(|other| other.status.node.clone());
        let nodes = planner.ask_within(planner.briefly(Api::Cluster), GetNodes { names: names.collect() })?;
        let pods = planner.ask(ListPodsOn { nodes: nodes.iter().map(|node| node.name.clone()).collect() })?;
        let is_empty =
            |node: &Node| !pods.iter().any(|pod| pod.must_leave() && pod.node.as_ref() == Some(&node.name));
        // Each of their own wake-ups writes the record, so only a fresh one can be stored.
        let fresh =
            planner.ask(GetRecords { instances: some.iter().map(|it| it.instance.clone()).collect() })?;
        let may_go = |other: &&Record| {
            let node = nodes.iter().find(|node| node.instance.as_ref() == Some(&other.instance));
            let instance = instances.iter().find(|instance| instance.id == other.instance);
            is_waiting(other, group)
                && node.is_some_and(|node| is_free(node) && is_empty(node))
                && instance.is_some_and(|it| is_alike(planner, it))
        };
        let stored = store(planner, fresh.iter().filter(may_go), |other| {
            other.record.status.termination = Some(intent(other.now));
        })?;
        joined.extend(stored.iter().map(|other| other.instance.clone()));
    }
    Ok(joined)
}

/// Enters the call's outcome in the other nodes' records. One that cannot be stored learns it from the group.
/// Returns what became of this instance's own termination.
pub(super) fn after_batch<'a>(
    planner: &mut Planner<'a>,
    call: &Call,
    group: &str,
    sent: &'a Sent,
) -> Flow<&'a Sent> {
    let stored = planner.answered::<StoreBatch>().take_while(|(batch, _)| has_intents(batch));
    let joined = Vec::from_iter(stored.filter_map(|(_, stored)| stored.ok()).flatten());
    store(planner, joined.iter().copied(), |other| effects::take_effect(other, call, sent))?;
    match (planner.writes().nth(1), sent) {
        (Some((_, alone)), _) => Ok(alone),
        // One instance that has left, or one too many for the minimum, has all of them refused.
        (None, Sent::Rejected(error)) if error.kind != ApiErrorKind::Busy && !joined.is_empty() => {
            send(planner, group, Vec::new())
        }
        (None, _) => Ok(sent),
    }
}

fn is_waiting(Record { instance, spec, status, .. }: &Record, group: &Group) -> bool {
    let member = group.members.iter().find(|member| member.id == *instance);
    member.is_some_and(|member| member.lifecycle.in_service() && !member.protected_from_scale_in)
        && status.is_blocked_by(Reason::CapacityBusy)
        && status.is_active()
        && status.removes_empty_node()
        && !status.is_involuntary()
        && status.outcome().is_none()
        && status.surge.is_none()
        && status.termination.is_none()
        && spec.cancelled_at.is_none()
}

fn is_free(node: &Node) -> bool {
    node.unschedulable
        && annotations::holds(node).next().is_none()
        && annotations::do_not_disrupt(node).is_none()
}

/// Whether this reconcile's own checks of ownership, the policy and Pauses hold for that member of its group too.
fn is_alike(planner: &Planner<'_>, instance: &Instance) -> bool {
    let (seen, group) = (planner.seen, planner.seen.group());
    instance.state.is_up()
        && seen.scope.judge(Some(instance), group) != Ownership::Foreign
        && seen
            .policy()
            .is_some_and(|it| it.changes_of(Some(instance), group) == it.changes_of(seen.instance(), group))
}

fn intent(at: Timestamp) -> Termination {
    Termination { at, decrement: true, confirmed: false }
}

fn has_intents(batch: &StoreBatch) -> bool {
    batch.records.iter().any(|(record, _)| record.status.has_unknown_resize())
}

/// Changes and stores other nodes' records, and returns those that were stored. A record that has changed since it was
/// read is left out.
fn store<'a>(
    planner: &Planner<'a>,
    records: impl Iterator<Item = &'a Record>,
    change: impl Fn(&mut Planner<'a>),
) -> Flow<&'a [Record]> {
    let changed = |record: &Record| {
        let mut other = Planner::new(planner.seen, record.clone(), planner.now);
        change(&mut other);
        other.record.status.summarise(planner.now);
        (other.record.status != record.status).then(|| (other.record, record.status.last_entry()))
    };
    let records: Vec<_> = records.filter_map(changed).collect();
    if records.is_empty() {
        return Ok(&[]);
    }
    // A replay has later times, and is the same request if it starts from the same versions.
    let versions = |it: &StoreBatch| {
        Vec::from_iter(it.records.iter().map(|(record, _)| (record.instance.clone(), record.version.clone())))
    };
    Ok(planner.ask_unless(None, StoreBatch { records }, |one, other| versions(one) == versions(other))?)
}

fn send<'a>(planner: &mut Planner<'a>, group: &str, others: Vec<InstanceId>) -> Flow<&'a Sent> {
    let intent = intent(planner.now);
    let call = Call::TerminateBatch { group: group.to_owned(), others };
    planner.write_once(call, |status| status.termination = Some(intent))
}
