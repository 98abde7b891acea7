//! The faults of a storm.

use fastrand::Rng;
use offramp_core::{SignedDuration, seconds};
use offramp_engine::{Api, ApiErrorKind};

use crate::{InjectedFault, Rule, Simulation, wire::hash};

const RARE_WRITES: &[&str] = &[
    "resize",
    "terminate_member",
    "terminate_instance",
    "reboot",
    "complete",
    "change_node",
    "scale_deployment",
    "launch",
    "set_detached",
];

/// Faults that last the whole storm. Each history has only some kinds, so that no kind hides another's work.
pub(super) fn set_climate(simulation: &mut Simulation, random: &mut Rng) {
    let rules = [
        (Rule::new(InjectedFault::CrashBefore).writes(), 0.02),
        (Rule::new(InjectedFault::CrashAfter).writes(), 0.02),
        (Rule::new(InjectedFault::LostReply).writes(), 0.05),
        (Rule::new(InjectedFault::CrashBefore).calls(RARE_WRITES), 0.25),
        (Rule::new(InjectedFault::CrashAfter).calls(RARE_WRITES), 0.25),
        (Rule::new(InjectedFault::LostReply).calls(RARE_WRITES), 0.4),
        (Rule::new(InjectedFault::Fail(ApiErrorKind::Unknown)).calls(RARE_WRITES), 0.4),
        (Rule::new(InjectedFault::Fail(ApiErrorKind::Refused)).calls(RARE_WRITES), 0.2),
        (Rule::new(InjectedFault::Fail(ApiErrorKind::Busy)).api(Api::Cloud), 0.15),
        (Rule::new(InjectedFault::Fail(ApiErrorKind::Busy)).api(Api::Cluster), 0.05),
        (Rule::new(InjectedFault::Fail(ApiErrorKind::Unknown)), 0.03),
        (Rule::new(InjectedFault::Timeout), 0.01),
        (Rule::new(InjectedFault::Slow(seconds(random.i64(1..=3)))), 0.05),
        (Rule::new(InjectedFault::Stale(seconds(random.i64(1..=5)))), 0.5),
        (Rule::new(InjectedFault::Duplicate).times(8), 0.3),
    ];
    for (rule, chance) in rules {
        if random.u8(..4) == 0 {
            simulation.inject(rule.chance(chance * (0.25 + random.f64())));
        }
    }
    if random.u8(..3) == 0 {
        let seed = random.u64(..);
        simulation.skew = Box::new(move |process| {
            SignedDuration::from_millis(
                Rng::with_seed(hash(seed, &[process.name.as_bytes()])).i64(-3_000..=3_000),
            )
        });
    }
    if random.bool() {
        let mut random = random.fork();
        simulation.courier = Box::new(move |_| {
            let copies = [0, 1, 1, 1, 2, 3][random.usize(..6)];
            let delay = |_| {
                let longest = [0, 2, 30, 400][random.usize(..4)];
                seconds(random.i64(0..=longest))
            };
            (0..copies).map(delay).collect()
        });
    }
}

/// An outage, or a restart.
pub(super) fn squall(simulation: &mut Simulation, random: &mut Rng) {
    const READS: [&str; 12] = [
        "pods_of",
        "owner",
        "pods_on",
        "cached_pods_on",
        "find_node",
        "node",
        "nodes",
        "pdbs",
        "policy",
        "retirement",
        "store_retirement",
        "store_lease",
    ];
    let failure = [
        InjectedFault::Timeout,
        InjectedFault::Fail(ApiErrorKind::Unknown),
        InjectedFault::Fail(ApiErrorKind::Refused),
    ];
    let outage = Rule::new(failure[random.usize(..3)]).lasting(seconds(random.i64(5..400)));
    match random.u8(..11) {
        0..3 => {
            simulation.cluster.edit(|cluster| cluster.end_watches());
            simulation.inject(outage.api(Api::Cluster));
        }
        3 => simulation.inject(outage.calls(&[READS[random.usize(..READS.len())]])),
        4 => simulation.inject(outage.api(Api::Cloud)),
        5 => simulation.inject(outage.calls(&["instances", "instances_tagged", "instance_statuses"])),
        6 => simulation.inject(outage.calls(&["groups", "groups_tagged", "members", "hooks", "activities"])),
        7 => simulation.kill_processes(),
        // One write is refused for as long as the storm lasts, as by a policy that lacks one permission.
        _ => simulation.inject(
            Rule::new(InjectedFault::Fail(ApiErrorKind::Refused))
                .calls(&[RARE_WRITES[random.usize(..RARE_WRITES.len())]]),
        ),
    }
}
