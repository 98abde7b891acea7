//! The stages of a route. Each is a function that returns `Ok` once its work is done.

mod agents;
mod assignments;
mod batch;
pub(super) mod blockers;
mod budget_place;
pub(super) mod capacity_lock;
pub(super) mod cleanup;
mod cordon;
mod drain;
mod empty;
mod evict;
pub(super) mod extra_replica;
mod foresight;
mod holds;
mod involuntary;
mod join;
mod keep;
mod local_volumes;
mod node_claim;
mod outcome;
mod pace;
pub(super) mod pods;
mod preflight;
mod recovery;
mod release_surge;
pub(super) mod removals;
pub(super) mod repair;
mod replacement;
mod restore;
mod start_new_first;
mod surge;
mod survey;
mod switches;
pub(super) mod terminate;
mod transfer;
mod unmade_deletions;
mod verdicts;
mod voluntary;
mod waits;
mod zones;

use super::{
    planner::{Flow, Planner},
    route::{Route, Stage},
    terms::Terms,
};
use crate::{
    kubernetes::{Node, annotations::HeldStep, node_changes},
    record::Outcome,
};

pub(super) fn run_stage(planner: &mut Planner<'_>, route: Route, index: usize) -> Flow {
    let Some(stage) = route.stages().get(index) else { return Ok(()) };
    let terms = Terms::of(route, planner.seen, planner.status(), planner.now);
    // A dead kubelet can stop no pod for a reboot, and only someone else's cordon is a drain to assist.
    let is_to_drain = |node: &&Node| {
        (node.is_ready() || !terms.reboots) && (node_changes::cordoned_by_another(node) || !terms.assists())
    };
    let mut on_node = |stage: fn(&mut Planner<'_>, &Node, Terms) -> Flow| {
        planner.node_at_start()?.filter(is_to_drain).map_or(Ok(()), |node| stage(planner, node, terms))
    };
    match stage {
        Stage::CheckAllowed => voluntary::check_allowed(planner, terms),
        Stage::StayKept => keep::stay_kept(planner, terms),
        Stage::CheckSpare => voluntary::check_spare(planner),
        Stage::CheckSwitches => switches::check_switches(planner, terms),
        Stage::CheckHealth => repair::check_health(planner, terms),
        Stage::RepairStep => repair::take_repair_step(planner),
        Stage::CheckEmpty => empty::check_empty(planner),
        Stage::CheckDeparture => involuntary::check_departure(planner),
        Stage::Join => join::await_join(planner),
        Stage::CheckHostPaths => on_node(|planner, node, _| local_volumes::check_host_paths(planner, node)),
        Stage::CheckPods => on_node(foresight::check_pods),
        Stage::CheckRoom => on_node(foresight::check_room_for_pods),
        Stage::Surge => surge::surge(planner, terms),
        Stage::AwaitPlace => budget_place::await_place(planner),
        Stage::Preflight => on_node(preflight::preflight),
        Stage::DrainHolds => holds::await_holds(planner, HeldStep::Drain, terms),
        Stage::Cordon => on_node(cordon::cordon),
        Stage::ListPods => on_node(drain::list_pods),
        Stage::Evict => on_node(evict::evict),
        Stage::Drained => on_node(drain::declare_drained),
        Stage::Detach => on_node(|planner, node, _| waits::await_detach(planner, node)),
        Stage::Recovery => recovery::await_recovery(planner, terms),
        Stage::Keep => keep::keep(planner, terms),
        Stage::TerminateHolds => holds::await_holds(planner, HeldStep::Terminate, terms),
        Stage::ConfirmNode => on_node(|planner, _, terms| drain::confirm_node(planner, terms)),
        Stage::RecheckEmpty => empty::recheck_empty(planner),
        Stage::ReleaseHook => involuntary::release_terminate_hooks(planner),
        Stage::Reboot => repair::reboot(planner),
        Stage::Terminate => terminate::terminate(planner, terms),
        Stage::TerminateIfReplaced => terminate::terminate_if_replaced(planner, terms),
        Stage::AwaitDeparture => involuntary::await_departure(planner),
        Stage::EndAssist => planner.withdraw(Outcome::Recovered, "Offramp's help is no longer needed"),
        Stage::FreePods => involuntary::free_pods(planner),
        Stage::SetOutcome => outcome::set_outcome(planner),
        Stage::Cancel => planner.conclude(Outcome::Cancelled, "its cause no longer applies"),
        Stage::Undo => cleanup::undo(planner, terms),
        Stage::ReleaseSurge => release_surge::release_surge(planner, terms),
        Stage::ReleaseUsedSurge => release_surge::release_used_surge(planner, terms),
        Stage::LateRecovery => recovery::await_late_recovery(planner, terms),
        Stage::Finish => cleanup::finish(planner),
    }
}
