//! Stages, gates, windows, Pauses, drift and zonal shifts in a history.

use fastrand::Rng;
use offramp_core::{
    Amount, CauseKind, Period,
    aws::ZonalShift,
    minutes,
    policy::{
        Gate, Mode, PrometheusQuery, RollStage, Window,
        pause::{Pause, PauseSpec},
    },
    roll::RollSpec,
    seconds,
};
use offramp_sim::World;

use super::happenings::Happening::{self, *};

const ALARM: &str = "errors";
const QUERY: &str = "ALERTS";

fn stage(up_to: Amount, soak: i64, approve: bool) -> RollStage {
    RollStage { up_to, soak: Some(Period(minutes(soak))), approve, keep_old: approve.then_some(true) }
}

fn add_gates(world: &World) {
    let gate = |name: &str, cloud_watch_alarm, prometheus| Gate {
        name: name.into(),
        causes: vec![CauseKind::Manual, CauseKind::Health, CauseKind::Roll, CauseKind::Empty],
        cloud_watch_alarm,
        prometheus,
        halts_rolls: name == "service",
    };
    let query = |url, service| Some(PrometheusQuery { query: QUERY.into(), url, service });
    let gates = vec![
        gate("alarm", Some(ALARM.into()), None),
        gate("url", None, query(Some("http://prometheus".into()), None)),
        gate("service", None, query(None, "monitoring/prometheus:9090".parse().ok())),
    ];
    world.cluster.edit(|cluster| cluster.policy.rules.gates = gates);
    open_gates(world);
}

fn open_gates(world: &World) {
    world.cluster.edit(|cluster| cluster.series.insert(QUERY.into(), Vec::new()));
    world.account.edit(|account| {
        account.alarms.insert(ALARM.into(), "OK".into());
        account.series.insert(QUERY.into(), Vec::new());
        account.zonal_shifts.clear();
    });
}

pub(super) fn set_up(world: &World, random: &mut Rng) {
    if random.u8(..3) == 0 {
        add_gates(world);
    }
    if random.u8(..3) == 0 {
        act_on_drift(world);
    }
}

/// A window that closes during the storm, and one in another time zone that may open during it.
pub(super) fn add_windows(world: &World, random: &mut Rng) {
    use CauseKind::{Empty, Health, Manual, Rebalance, Repair, Roll};
    let mut causes = vec![Health, Roll];
    causes.extend([Manual, Repair, Rebalance, Empty].into_iter().filter(|_| random.bool()));
    let windows = [("UTC", -5..0), ("Pacific/Kiritimati", 2..12)].map(|(zone, opens_in)| {
        let opens_at = (world.now() + minutes(random.i64(opens_in))).in_tz(zone).expect("the zone exists");
        let spec = serde_json::json!({
            "start": opens_at.strftime("%H:%M").to_string(),
            "days": [opens_at.strftime("%a").to_string()],
            "timeZone": zone,
            "duration": format!("{}m", random.u8(3..8)),
            "causes": causes,
        });
        serde_json::from_value::<Window>(spec).expect("the window is valid")
    });
    world.cluster.edit(|cluster| cluster.policy.rules.windows = windows.into());
}

pub(super) fn act_on_drift(world: &World) {
    world.cluster.edit(|cluster| {
        let drift = &mut cluster.policy.rules.drift;
        (drift.mode, drift.stages) = (Mode::Act, vec![stage(Amount::Count(1), 2, false)]);
    });
}

pub(super) fn befall(happening: Happening, world: &World, group: &str, random: &mut Rng) {
    let (now, rolls) = (world.now(), roll_names(world));
    let edit_rolls = |change: fn(&mut RollSpec)| {
        world.cluster.edit(|cluster| rolls.iter().for_each(|name| cluster.edit_roll(name, change)));
    };
    let mut spec = RollSpec {
        group: group.into(),
        stages: vec![stage(Amount::Count(1), 2, false)],
        promote_to: Some("/amis/next".into()),
        ..RollSpec::default()
    };
    match happening {
        NewImage => world
            .account
            .edit(|account| account.publish_image(group, &format!("ami-{:017x}", random.u32(..)))),
        CanaryRoll | StagedRoll => {
            if happening == StagedRoll {
                spec.stages.push(stage(Amount::Percent(50), random.i64(0..4), random.bool()));
                spec.stages.drain(..random.usize(..=2));
                spec.by_zone = random.bool();
                spec.after.extend(random.choice(&rolls).filter(|_| random.bool()).cloned());
            }
            world
                .cluster
                .edit(|cluster| cluster.edit_roll(&format!("roll-{}", rolls.len()), |new| *new = spec));
        }
        Approve => edit_rolls(|spec| spec.approved = Some(spec.approved.unwrap_or(0) + 1)),
        ResumeRoll => edit_rolls(|spec| spec.resumes = Some(spec.resumes.unwrap_or(0) + 1)),
        CloseGate => {
            add_gates(world);
            match random.u8(..4) {
                0 => drop(world.account.edit(|account| account.alarms.insert(ALARM.into(), "ALARM".into()))),
                1 => world.account.edit(|account| account.alarms.clear()),
                2 => world.account.edit(|account| account.series.clear()),
                _ => drop(
                    world
                        .cluster
                        .edit(|cluster| cluster.series.insert(QUERY.into(), vec!["ALERTS{}".into()])),
                ),
            }
        }
        OpenGates => open_gates(world),
        NamedPause => {
            let spec = PauseSpec {
                from: random.bool().then(|| now + seconds(random.i64(0..90))),
                until: Some(now + minutes(random.i64(3..20))),
                groups: Vec::from_iter(random.bool().then(|| group.to_owned())),
                causes: Vec::from_iter(random.bool().then_some(CauseKind::Roll)),
                ..PauseSpec::default()
            };
            let name = format!("pause-{}", random.u8(..2));
            world
                .cluster
                .edit(|cluster| cluster.pauses.insert(name.clone(), Pause { name, spec, unreadable: None }));
        }
        ShiftZone => world.account.edit(|account| {
            let shifted = account.groups.get_mut(group).filter(|_| random.bool()).map(|scaling| {
                scaling.group.zonal_shift_enabled = true;
                group.to_owned()
            });
            account.zonal_shifts.push(ZonalShift { group: shifted, away_from: "euw1-az1".into() });
        }),
        _ => {}
    }
}

fn roll_names(world: &World) -> Vec<String> {
    world.cluster.read(|cluster| cluster.rolls().map(|roll| roll.name.clone()).collect())
}

/// Pauses end by themselves. A staged Roll is not left paused, since it may be keeping nodes.
pub(super) fn clear_up(world: &World) {
    world.cluster.edit(|cluster| cluster.policy.rules.windows.clear());
    open_gates(world);
    for name in roll_names(world) {
        world.cluster.edit(|cluster| {
            cluster.edit_roll(&name, |spec| {
                (spec.approved, spec.paused) = (Some(u32::MAX), spec.paused && spec.stages.is_empty())
            })
        });
    }
}
