//! What Offramp assumes about AWS and no test without an account can show, and what a drill saw of each.

use offramp_core::{
    SignedDuration,
    record::{EntryKind, LaunchFallback, RetirementStatus},
    seconds, text,
};
use offramp_engine::{ApiError, ApiErrorKind};
use serde_json::Value;

use super::report::{
    AwsAssumption,
    Proof::{self, DidNotHold, Held, NotTested},
};

/// Half of the sweeper's time limit.
const SWEEP_WITHIN: SignedDuration = seconds(27);
const NOT_REACHED: &str = "The drill did not get that far.";
const NAME_THE_ROLES: &str =
    "If a permission is missing, name your nodes' IAM roles in the stack's NodeRoleArns.";

#[derive(Debug, Default)]
pub struct Evidence {
    pub zones: usize,
    /// The retirement of the node that was replaced, as last seen.
    pub replaced: RetirementStatus,
    /// `LaunchInstances` returned an instance.
    pub launched_into_zone: bool,
    pub sweep: Option<Result<(Value, SignedDuration), ApiError>>,
    pub zonal_shifts: Option<Result<(), ApiError>>,
}

type Judged = (Proof, Option<String>);

fn because(proof: Proof, detail: impl Into<String>) -> Judged {
    (proof, Some(detail.into()))
}

impl Evidence {
    pub fn assumptions(&self) -> Vec<AwsAssumption> {
        let all = [
            (
                "launchInstances",
                "Offramp's role may launch into a chosen zone with LaunchInstances",
                self.launch(),
            ),
            (
                "launchRaisesDesiredCapacity",
                "LaunchInstances raises the desired capacity",
                because(NotTested, "Offramp raises it if AWS does not, and the drill cannot tell who did."),
            ),
            (
                "launchInManagedGroup",
                "LaunchInstances works in an EKS managed node group",
                because(NotTested, "The copy is a plain Auto Scaling group."),
            ),
            (
                "raiseMaximum",
                "Offramp's role may raise the maximum of a group that has a launch template",
                self.maximum(),
            ),
            ("zonalShifts", "Offramp can read ARC's list of zonal shifts", self.shifts()),
            (
                "managedNodeRepair",
                "A managed node with a dead kubelet is replaced without waiting for EKS's hook",
                because(NotTested, "The drill stops no kubelet."),
            ),
            (
                "sweepTime",
                "Offramp's check of the whole cluster fits well within its 55 s on Lambda",
                self.sweep_time(),
            ),
        ];
        let assumption = |(name, description, (result, detail)): (_, _, Judged)| AwsAssumption {
            name,
            description,
            result,
            detail: detail.map(Into::into),
        };
        all.into_iter().map(assumption).collect()
    }

    /// Quotes the timeline's first entry of this kind.
    fn quote(&self, kind: EntryKind) -> Option<String> {
        let entry = self.replaced.timeline.iter().find(|entry| entry.kind == kind)?;
        Some(format!("Offramp reported: {}.", entry.message.trim_end_matches('.')))
    }

    fn launch(&self) -> Judged {
        let said = self.quote(EntryKind::Remedy).unwrap_or_default();
        match self.replaced.launch_fallback {
            _ if self.launched_into_zone => (Held, None),
            Some(LaunchFallback::WithoutLaunchInstances) => because(
                DidNotHold,
                format!("{said} {NAME_THE_ROLES} With ZonalLaunch=false this is expected."),
            ),
            Some(LaunchFallback::AnyZone) => because(NotTested, said),
            _ if self.zones < 2 => because(NotTested, "The group has one zone, so Offramp does not call it."),
            _ if self.replaced.drain.is_some() => because(NotTested, "Offramp did not call it."),
            _ => because(NotTested, NOT_REACHED),
        }
    }

    fn maximum(&self) -> Judged {
        match self.quote(EntryKind::Warning) {
            Some(said) if self.replaced.launch_fallback == Some(LaunchFallback::DrainFirst) => {
                because(DidNotHold, format!("{said} {NAME_THE_ROLES}"))
            }
            _ if self.launched_into_zone || self.quote(EntryKind::ReplacementReady).is_some() => (Held, None),
            _ if self.replaced.drain.is_some() => {
                because(NotTested, "Your policy drains before it launches.")
            }
            _ => because(NotTested, NOT_REACHED),
        }
    }

    fn shifts(&self) -> Judged {
        match &self.zonal_shifts {
            None => because(NotTested, NOT_REACHED),
            Some(Ok(())) => because(Held, "It was read with your credentials."),
            Some(Err(error))
                if error.kind == ApiErrorKind::Unknown
                    && error.message.contains("cannot read the answer") =>
            {
                because(DidNotHold, &error.message)
            }
            Some(Err(error)) => because(NotTested, &error.message),
        }
    }

    fn sweep_time(&self) -> Judged {
        let (answer, took) = match &self.sweep {
            None => return because(NotTested, NOT_REACHED),
            Some(Err(error)) => return because(NotTested, &error.message),
            Some(Ok(swept)) => swept,
        };
        let Some(nodes) = answer["nodes"].as_u64() else {
            let why = answer["errorMessage"].as_str().unwrap_or("it could not read the cluster");
            return because(DidNotHold, format!("It failed: {why}"));
        };
        let timed =
            format!("It took {:.1} s for {}.", took.as_secs_f64(), text::count(nodes as usize, "node"));
        match *took <= SWEEP_WITHIN {
            true => because(Held, timed),
            false => because(DidNotHold, format!("{timed} Raise the stack's SweeperMemory.")),
        }
    }
}
