//! What a hand edit or a restore does to Offramp's stored objects.

use fastrand::Rng;
use offramp_core::{
    InstanceId, Timestamp,
    fleet::summary::FLEET_LEASE,
    record::{Outcome, Phase},
};
use offramp_sim::cluster::KubeState;

const UNREADABLE: &str = "unknown variant `Paused`";

/// At either end of what a date can be, or merely far off.
fn absurd_date(random: &mut Rng) -> Timestamp {
    [Timestamp::MAX, Timestamp::MIN, Timestamp::constant(4_070_908_800, 0)][random.usize(..3)]
}

/// Changes no fact that only the record holds, such as what was raised: no engine could tell those from true ones.
pub(super) fn record(cluster: &mut KubeState, id: &InstanceId, random: &mut Rng) {
    let (date, kind) = (absurd_date(random), random.u8(..7));
    cluster.damage_retirement(id, |record| {
        let status = &mut record.status;
        match kind {
            0 | 1 => record.unreadable = Some(UNREADABLE.into()),
            _ if status.timeline.is_empty() || status.is_finished() => {
                status.outcome.get_or_insert(Outcome::Cancelled);
                (status.phase, status.finished_at) = (Phase::Finished, Some(date));
            }
            2 => (status.looked_at, status.blocked_since) = (Some(date), Some(date)),
            3 => status.drain.iter_mut().for_each(|drain| (drain.progress_at, drain.pods) = (date, u32::MAX)),
            4 => status.capacity.iter_mut().for_each(|capacity| capacity.changed_at = date),
            5 => status.token.iter_mut().for_each(|token| token.sequence = u64::MAX),
            _ => status.timeline.iter_mut().for_each(|entry| (entry.at, entry.number) = (date, u32::MAX)),
        }
    });
}

pub(super) fn roll(cluster: &mut KubeState, name: &str, random: &mut Rng) {
    let (date, is_unreadable) = (absurd_date(random), random.bool());
    cluster.damage_roll(name, |roll| {
        let status = &mut roll.status;
        status.started_at.iter_mut().chain(&mut status.finished_at).for_each(|at| *at = date);
        status.total = u32::MAX;
        roll.unreadable = roll.unreadable.take().or(is_unreadable.then(|| UNREADABLE.into()));
    });
}

pub(super) fn lease(cluster: &mut KubeState, random: &mut Rng) {
    let date = absurd_date(random);
    match random.u8(..4) {
        0 => cluster.remove_lease(FLEET_LEASE),
        1 => cluster.damage_lease(FLEET_LEASE, |lease| {
            (lease.note, lease.surges) = (Some("{".into()), Some("[1]".into()))
        }),
        _ => cluster.damage_lease(FLEET_LEASE, |lease| {
            (lease.holder, lease.until) = (Some("gone".into()), Some(date))
        }),
    }
}

pub(super) fn is_any_unreadable(cluster: &KubeState) -> bool {
    cluster.retirements().any(|record| record.unreadable.is_some())
        || cluster.rolls().any(|roll| roll.unreadable.is_some())
}

pub(super) fn delete_unreadable(cluster: &mut KubeState) {
    let records = cluster.retirements().filter(|record| record.unreadable.is_some());
    for id in records.map(|record| record.instance.clone()).collect::<Vec<_>>() {
        cluster.remove_retirement(&id);
    }
    let rolls = cluster.rolls().filter(|roll| roll.unreadable.is_some());
    for name in rolls.map(|roll| roll.name.clone()).collect::<Vec<_>>() {
        cluster.remove_roll(&name);
    }
}
