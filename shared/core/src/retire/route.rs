//! What a retirement does next: its route, and the stages of each route in order.
//!
//! Every reconcile starts at the first stage of its route. A stage whose work is done passes at once, and the first
//! one that has to wait ends the reconcile.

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
    /// The instance is a replacement that was not used, and its pods go back.
    ReturnReplacement,
    RepairByReplacing,
    RepairByRebooting,
    RemoveEmpty,
    /// Someone else drains the node, and a remedy can free a pod.
    Assist,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    CheckAllowed,
    StayKept,
    CheckSpare,
    CheckSwitches,
    CheckHealth,
    RepairStep,
    CheckEmpty,
    CheckDeparture,
    Join,
    CheckHostPaths,
    CheckPods,
    Surge,
    AwaitPlace,
    CheckRoom,
    Preflight,
    DrainHolds,
    Cordon,
    ListPods,
    Evict,
    Drained,
    Detach,
    Recovery,
    Keep,
    TerminateHolds,
    ConfirmNode,
    RecheckEmpty,
    ReleaseHook,
    Reboot,
    Terminate,
    TerminateIfReplaced,
    AwaitDeparture,
    EndAssist,
    FreePods,
    SetOutcome,
    Cancel,
    Undo,
    ReleaseSurge,
    ReleaseUsedSurge,
    LateRecovery,
    Finish,
}

impl Route {
    #[rustfmt::skip]
    pub fn stages(self) -> &'static [Stage] {
        use Stage::*;
        match self {
            Self::Replace =>           &[CheckAllowed, StayKept,
                                         CheckHostPaths, CheckPods, Surge, CheckSwitches, AwaitPlace, Preflight, CheckRoom, DrainHolds,
                                         Cordon, ListPods, Evict, Drained, Detach,
                                         Recovery, Keep, TerminateHolds, ConfirmNode, Terminate],
            Self::ReturnReplacement => &[CheckAllowed, CheckSpare, CheckHostPaths, Preflight, DrainHolds,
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
                                         TerminateHolds, ConfirmNode, ReleaseHook, TerminateIfReplaced, ReleaseUsedSurge, AwaitDeparture],
            Self::Interruption =>      &[CheckDeparture, Cordon, DrainHolds, ListPods, Evict, Drained,
                                         TerminateHolds, ConfirmNode, ReleaseHook, TerminateIfReplaced, ReleaseUsedSurge, AwaitDeparture],
            Self::LaunchHook =>        &[Join],
            Self::InstanceDown =>      &[FreePods, SetOutcome, Undo, ReleaseSurge, LateRecovery, Finish],
            Self::CleanUp =>           &[Undo, ReleaseSurge, LateRecovery, Finish],
            Self::Withdrawn =>         &[Cancel],
            Self::LeaveToWorker =>     &[],
        }
    }

    /// Whether Offramp chose this route, and may back out.
    pub(super) fn is_voluntary(self) -> bool {
        matches!(
            self,
            Self::Replace
                | Self::ReturnReplacement
                | Self::RepairByReplacing
                | Self::RepairByRebooting
                | Self::RemoveEmpty
                | Self::Assist
        )
    }
}
