//! Each row changes a fleet of one healthy machine, and says what a sweep makes of that.

use jiff::Timestamp;

use super::*;
use crate::{
    aws::{
        Group, LaunchSource, Lifecycle, LifecycleHook, Transition,
        notice::NoticeKind,
        ownership::{MANAGED_TAG, Scope, TERMINATE_HOOK},
    },
    kubernetes::annotations::RETIRE_ANNOTATION,
    policy::Mode,
    record::Cause,
    retire::tests::scene::{NOW, Scene},
};

struct World {
    inventory: Inventory,
    policy: Policy,
    records: Vec<Record>,
    rolls: Vec<Roll>,
}

type Row = (fn(&mut World), &'static str);

fn check(rows: &[Row], outcome: impl Fn(&mut World, &Scope) -> String) {
    let scope = Scope { hooks: vec![TERMINATE_HOOK.into()], ..Scope::of("prod") };
    for (index, (arrange, expected)) in rows.iter().enumerate() {
        let Scene { instance, group, node, .. } = Scene::new(CauseKind::Manual);
        let inventory = Inventory {
            instances: [(instance.id.clone(), instance)].into(),
            groups: group.into_iter().map(|group| (group.name.clone(), group)).collect(),
            nodes: node.into_iter().flatten().collect(),
        };
        let mut world =
            World { inventory, policy: Policy::default(), records: Vec::new(), rolls: Vec::new() };
        arrange(&mut world);
        assert_eq!(outcome(&mut world, &scope), *expected, "row {index}");
    }
}

impl World {
    fn group(&mut self) -> &mut Group {
        self.inventory.groups.get_mut("workers").unwrap()
    }

    fn queue(&mut self, kind: CauseKind) {
        let mut record = Record::blank(self.group().members[0].id.clone());
        record.status.add_cause(Cause::new(kind, "", NOW), NOW);
        self.records.push(record);
    }

    fn add_roll(&mut self, name: &str, started_at: Option<Timestamp>) {
        let mut roll = Roll { name: name.into(), ..Roll::default() };
        (roll.spec.group, roll.status.started_at) = ("workers".into(), started_at);
        self.rolls.push(roll);
    }

    fn enter(&mut self, state: &str) {
        self.group().members[0].lifecycle = Lifecycle(state.into());
    }

    fn give_away(&mut self) {
        let mut instances = self.inventory.instances.values_mut();
        instances.next().unwrap().tags.insert(MANAGED_TAG.into(), "staging".into());
    }
}

#[test]
fn a_sweep_reads_only_what_some_decision_needs() {
    const TO_ADMIT: &str = "pods, volumes, pauses, shifts, group";
    let rows: &[Row] = &[
        (|_| {}, ""),
        (|it| it.queue(CauseKind::Health), TO_ADMIT),
        (|it| it.add_roll("roll", Some(NOW)), TO_ADMIT),
        (
            |it| _ = it.inventory.nodes[0].annotations.insert(RETIRE_ANNOTATION.into(), "true".into()),
            TO_ADMIT,
        ),
        (|it| it.policy.rules.empty.mode = Mode::Report, "pods, pending"),
        (|it| it.inventory.nodes[0].unschedulable = true, "shifts"),
        (|it| it.queue(CauseKind::Repair), ""),
        (
            |it| {
                it.policy.rules.repair.mode = Mode::Act;
                it.inventory.nodes[0].conditions.clear();
            },
            "volumes, pauses, shifts, group",
        ),
        (
            |it| {
                it.queue(CauseKind::Health);
                it.enter("Standby");
            },
            "",
        ),
    ];
    check(rows, |World { inventory, policy, records, rolls }, scope| {
        let needs =
            Needs::of(Reach::Sweep, inventory, &inventory.machines(scope, policy), records, rolls, None);
        let all = [
            (needs.pods, "pods"),
            (needs.pending_pods, "pending"),
            (needs.volumes, "volumes"),
            (needs.pauses, "pauses"),
            (needs.zonal_shifts, "shifts"),
            (!needs.groups.is_empty(), "group"),
        ];
        all.iter().filter(|(is_needed, _)| *is_needed).map(|(_, name)| *name).collect::<Vec<_>>().join(", ")
    });
}

#[test]
fn a_roll_waits_is_refused_or_lists_its_instances() {
    const UNMANAGED: &str = "Refused: Offramp manages no group called workers: run `offramp attach` first";
    let rows: &[Row] = &[
        (|_| {}, "Running: replacing 0 instances"),
        (
            |it| it.group().launch = Some(LaunchSource::Configuration("v2".into())),
            "Running: replacing 1 instance",
        ),
        (|it| it.inventory.groups.clear(), UNMANAGED),
        (World::give_away, UNMANAGED),
        (|it| it.add_roll("first", Some(NOW)), "Refused: the roll first is already replacing this group"),
        (|it| it.add_roll("before", None), "Pending: waits for roll before"),
        (|it| it.group().max = 0, "Refused: workers is being deleted or has a maximum size of 0"),
    ];
    check(rows, |world, scope| {
        world.add_roll("new", None);
        let mut roll = world.rolls.pop().unwrap();
        roll.spec.after.extend(world.rolls.iter().filter(|it| it.awaits_start()).map(|it| it.name.clone()));
        let start = RollStart { now: NOW, scope, inventory: &world.inventory, rolls: &world.rolls };
        if start.is_due(&mut roll) {
            start.begin(&mut roll, crate::pool::Launcher::Group(&world.inventory.groups["workers"], &[]));
        }
        format!("{:?}: {}", roll.status.phase, roll.status.message)
    });
}

#[test]
fn a_hook_is_lost_if_it_is_ours_and_no_record_has_it() {
    let rows: &[Row] = &[
        (|_| {}, ""),
        (|it| it.enter("Terminating:Wait"), "offramp-terminate to Ec2"),
        (|it| it.enter("Warmed:Pending:Wait"), "offramp-terminate to WarmPool"),
        (|it| it.enter("Pending:Wait"), ""),
        (
            |it| {
                it.enter("Terminating:Wait");
                it.give_away();
            },
            "",
        ),
        (
            |it| {
                it.enter("Terminating:Wait");
                it.records.push(Scene::new(CauseKind::TerminateHook).record);
            },
            "",
        ),
    ];
    let hooks = [TERMINATE_HOOK, "backup"].map(|name| LifecycleHook {
        name: name.into(),
        transition: Transition::Terminate,
        heartbeat_timeout: minutes(5),
        global_timeout: minutes(500),
    });
    check(rows, |World { inventory, records, .. }, scope| {
        let waiting = inventory.waiting_in_hooks(scope, &inventory.groups["workers"], &[]);
        let lost = waiting.iter().flat_map(|member| lost_hooks(scope, member, &hooks, records, NOW));
        lost.map(|notice| match notice.kind {
            NoticeKind::Hook(hook) => format!("{} to {:?}", hook.name, hook.destination),
            other => format!("{other:?}"),
        })
        .collect()
    });
}
