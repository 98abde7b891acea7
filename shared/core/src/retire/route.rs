//! What a retirement does next: its route, and the stages of each route in order.
//!
//! Every reconcile starts at the first stage of its route. A stage whose work is done passes at once, and the first
//! one that has to wait ends the reconcile.

use super::{Flow, Planner};
use crate::{
    annotations::HeldStep,
    policy::RepairAction,
    record::{CauseKind, Outcome},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// The outcome is decided.
    CleanUp,
    /// EC2 says that the machine is off.
    InstanceDown,
    /// The instance is leaving, and waits in our terminate hook.
    TerminateHook,
    /// The instance is leaving, and nothing of ours holds it.
    Interruption,
    LaunchHook,
    /// No cause is left.
    Withdrawn,
    /// Intake leaves voluntary work to the worker.
    LeaveToWorker,
    Replace,
    RepairByReplacing,
    RepairByRebooting,
    RemoveEmpty,
    /// Someone else drains the node, and a remedy can free a pod.
    Assist,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    CheckAllowed,
    CheckSwitches,
    CheckHealth,
    RepairStep,
    CheckEmpty,
    CheckDeparture,
    Join,
    CheckHostPaths,
    CheckPods,
    Surge,
    CheckRoom,
    Preflight,
    DrainHolds,
    Cordon,
    ListPods,
    Evict,
    Drained,
    Detach,
    Recovery,
    TerminateHolds,
    ConfirmNode,
    RecheckEmpty,
    ReleaseHook,
    Reboot,
    Terminate,
    AwaitDeparture,
    EndAssist,
    FreePods,
    SetOutcome,
    Undo,
    ReleaseSurge,
    LateRecovery,
    Finish,
}

impl Route {
    #[rustfmt::skip]
    pub fn stages(self) -> &'static [Stage] {
        use Stage::*;
        match self {
            Self::Replace =>           &[CheckAllowed, CheckHostPaths, CheckPods, Surge, CheckSwitches, Preflight, CheckRoom, DrainHolds,
                                         Cordon, ListPods, Evict, Drained, Detach,
                                         Recovery, TerminateHolds, ConfirmNode, Terminate],
            Self::RepairByReplacing => &[CheckAllowed, CheckHealth, RepairStep,
                                         CheckHostPaths, CheckPods, Surge, CheckSwitches, Preflight, CheckRoom, DrainHolds,
                                         Cordon, ListPods, Evict, Drained, Detach,
                                         Recovery, TerminateHolds, ConfirmNode, CheckHealth, Terminate],
            Self::RepairByRebooting => &[CheckAllowed, CheckHealth, RepairStep, CheckPods, CheckSwitches, Preflight, DrainHolds,
                                         Cordon, ListPods, Evict, Drained, Detach,
                                         TerminateHolds, ConfirmNode, Reboot],
            Self::RemoveEmpty =>       &[CheckAllowed, CheckEmpty, CheckSwitches, DrainHolds,
                                         Cordon, ListPods, Evict, Drained, Detach,
                                         TerminateHolds, RecheckEmpty, Terminate],
            Self::Assist =>            &[CheckAllowed, ListPods, Evict, Drained, EndAssist],
            Self::TerminateHook =>     &[CheckDeparture, Cordon, DrainHolds, ListPods, Evict, Drained, Detach,
                                         TerminateHolds, ConfirmNode, ReleaseHook, Terminate, ReleaseSurge, AwaitDeparture],
            Self::Interruption =>      &[CheckDeparture, Cordon, DrainHolds, ListPods, Evict, Drained,
                                         TerminateHolds, ConfirmNode, ReleaseHook, Terminate, ReleaseSurge, AwaitDeparture],
            Self::LaunchHook =>        &[Join],
            Self::InstanceDown =>      &[FreePods, SetOutcome, Undo, ReleaseSurge, LateRecovery, Finish],
            Self::CleanUp =>           &[Undo, ReleaseSurge, LateRecovery, Finish],
            Self::Withdrawn | Self::LeaveToWorker => &[],
        }
    }

    /// Offramp decided on it, and may back out.
    pub(super) fn is_voluntary(self) -> bool {
        matches!(
            self,
            Self::Replace
                | Self::RepairByReplacing
                | Self::RepairByRebooting
                | Self::RemoveEmpty
                | Self::Assist
        )
    }

    pub(super) fn is_involuntary(self) -> bool {
        matches!(self, Self::TerminateHook | Self::Interruption)
    }
}

impl Planner<'_> {
    pub(super) fn choose_route(&mut self) -> Flow<Route> {
        if self.status().outcome().is_none() {
            self.seen.node()?;
        }
        if self.seen.storage.is_ok() && self.is_worker() {
            self.resolve_unknown_writes()?;
        }
        let status = self.status();
        Ok(match status.admitted_for().filter(|kind| status.has(*kind)) {
            _ if status.outcome().is_some() => Route::CleanUp,
            _ if self.is_down() => Route::InstanceDown,
            _ if self.is_leaving() && status.has_open_hook(CauseKind::TerminateHook) => Route::TerminateHook,
            _ if self.is_leaving() => Route::Interruption,
            _ if status.has(CauseKind::LaunchHook) => Route::LaunchHook,
            None => Route::Withdrawn,
            Some(_) if !self.is_worker() => Route::LeaveToWorker,
            Some(kind) => {
                // Nothing voluntary is done on a partial view.
                self.seen.storage.clone()?;
                self.seen.rules()?;
                match kind {
                    CauseKind::OtherDrain => Route::Assist,
                    CauseKind::Empty => Route::RemoveEmpty,
                    CauseKind::Repair if self.repair_action() == Some(RepairAction::Reboot) => {
                        Route::RepairByRebooting
                    }
                    CauseKind::Repair => Route::RepairByReplacing,
                    _ => Route::Replace,
                }
            }
        })
    }

    pub(super) fn run_stage(&mut self, route: Route, index: usize) -> Flow {
        let terms = self.terms_of(route);
        let Some(stage) = route.stages().get(index) else {
            return if route == Route::Withdrawn {
                self.conclude(Outcome::Cancelled, "its cause no longer applies")
            } else {
                Ok(())
            };
        };
        match stage {
            Stage::CheckAllowed => self.check_allowed(terms),
            Stage::CheckSwitches => self.check_switches(),
            Stage::CheckHealth => self.check_health(),
            Stage::RepairStep => self.take_repair_step(),
            Stage::CheckEmpty => self.check_empty(),
            Stage::CheckDeparture => self.check_departure(),
            Stage::Join => self.await_join(),
            Stage::CheckHostPaths => self.on_node(route, Self::check_host_paths),
            Stage::CheckPods => self.on_node(route, |planner, node| planner.check_pods(node, terms)),
            Stage::CheckRoom => self.on_node(route, |planner, node| planner.check_room_for_pods(node, terms)),
            Stage::Surge => self.surge(),
            Stage::Preflight => self.on_node(route, |planner, node| planner.preflight(node, terms)),
            Stage::DrainHolds => self.await_holds(HeldStep::Drain),
            Stage::TerminateHolds => self.await_holds(HeldStep::Terminate),
            Stage::Recovery => self.await_recovery(terms),
            Stage::LateRecovery => self.await_late_recovery(),
            Stage::Cordon => self.on_node(route, |planner, node| planner.cordon(node, route)),
            Stage::ListPods => self.on_node(route, |planner, node| planner.list_pods(node, terms)),
            Stage::Evict => self.on_node(route, |planner, node| planner.evict(node, terms)),
            Stage::Drained => self.on_node(route, |planner, node| planner.declare_drained(node, terms)),
            Stage::Detach => self.on_node(route, Self::await_detach),
            Stage::ConfirmNode => self.on_node(route, |planner, _| planner.confirm_node(terms)),
            Stage::RecheckEmpty => self.recheck_empty(),
            Stage::ReleaseHook => self.release_terminate_hooks(),
            Stage::Reboot => self.reboot(),
            Stage::Terminate => self.terminate(route),
            Stage::AwaitDeparture => self.await_departure(),
            Stage::EndAssist => self.end_assist(),
            Stage::FreePods => self.free_pods(),
            Stage::SetOutcome => self.set_outcome(),
            Stage::Undo => self.undo(),
            Stage::ReleaseSurge => self.release_surge(route),
            Stage::Finish => self.finish(),
        }
    }
}
