//! A person answers a halted Roll as `offramp roll GROUP --rollback` does.

use offramp_core::{
    minutes,
    pool::Revert,
    roll::{Roll, RollPhase},
};
use offramp_sim::{Actor, World, account::AccountState};

use crate::Simulation;

fn rolls_of(world: &World, group: &str) -> Vec<Roll> {
    world.cluster.read(|cluster| cluster.rolls().filter(|roll| roll.spec.group == group).cloned().collect())
}

fn is_under_way(roll: &Roll) -> bool {
    !roll.is_finished() || roll.is_to_resume()
}

/// Sets the group back, unless it is gone or has to be set back by hand.
fn revert(account: &mut AccountState, roll: &Roll) -> Option<()> {
    let (to, templates) =
        (roll.status.launched_before.as_ref()?, Vec::from_iter(account.templates.values().cloned()));
    let group = &mut account.groups.get_mut(&roll.spec.group)?.group;
    let revert = Some(Revert::of(group, &templates, to)).filter(Revert::can_be_made)?;
    if revert.sets_version {
        group.launch = Some(to.source());
    }
    if let Some((parameter, image)) = revert.parameter.as_ref().zip(to.image.as_ref()) {
        account.put_image_parameter(parameter, image);
    }
    Some(())
}

/// Returns whether a Roll had halted, and its group has been set back.
pub(super) async fn roll_back(simulation: &mut Simulation) -> bool {
    let halted = simulation.cluster.read(|cluster| {
        let halted = cluster.rolls().filter(|roll| roll.status.halted.is_some());
        halted.max_by_key(|roll| roll.status.started_at).cloned()
    });
    let Some(halted) = halted.filter(|roll| simulation.account.edit(|it| revert(it, roll)).is_some()) else {
        return false;
    };
    let group = &halted.spec.group;
    simulation.journal.note(simulation.now(), Actor::Outside, None, format_args!("{group} is rolled back"));
    let aborted =
        Vec::from_iter(rolls_of(simulation, group).into_iter().filter(is_under_way).map(|it| it.name));
    simulation.cluster.edit(|cluster| {
        // The earlier image was sound. The nodes that have the bad one stay bad.
        (cluster.startup.fails_pods, cluster.startup.crashes_pods_after) = (None, None);
        aborted.iter().for_each(|name| cluster.edit_roll(name, |spec| spec.aborted = true));
    });
    simulation.account.edit(|account| account.groups.get_mut(group).map(|it| it.broken_image = false));
    let have_ended = |world: &World| {
        !rolls_of(world, group).iter().any(|it| is_under_way(it) && aborted.contains(&it.name))
    };
    // The person may tire of waiting, and drift may have begun a Roll meanwhile.
    if simulation.run_until(minutes(15), have_ended).await
        && !rolls_of(simulation, group).iter().any(is_under_way)
    {
        simulation.cluster.edit(|cluster| cluster.edit_roll("rollback", |spec| spec.group.clone_from(group)));
    }
    true
}

/// Says what is wrong, unless the rollback has succeeded, and took what the halted Roll had launched and nothing else.
pub(super) fn shortfall(world: &World, group: &str) -> Option<String> {
    let rolls = rolls_of(world, group);
    let back = rolls.iter().map(|roll| &roll.status).find(|status| status.goes_back);
    let is_done = back.is_some_and(|it| {
        it.phase == RollPhase::Succeeded && it.total > 0 && it.instances.iter().all(|it| it.suspect)
    });
    let is_restored = world.account.read(|account| {
        let mut launches = account.members_of(group).filter_map(|it| it.membership.as_ref());
        launches.all(|it| it.launch == account.current_launch(group))
    });
    (!is_done || !is_restored).then(|| format!("the group is not rolled back: {back:?}"))
}
