//! The options of `offramp roll`.

use offramp_core::{Period, policy::RollStage, pool::PoolId};

use crate::{commands::consent::Consent, connection::Connection, input::names::pool_name};

const START: &str = "Starting a roll";
const STEER: &str = "Steering a roll";

#[derive(clap::Args)]
#[command(after_help = "Examples:
  offramp roll workers --dry-run           Show which nodes are outdated, and why
  offramp roll workers                     Replace them
  offramp roll workers --stage 1,soak=30m  Replace one, watch it for 30 minutes, then do the rest
  offramp roll blue --to nodepool/apps     Move every node of a group to a NodePool
  offramp roll --all-groups                Replace whatever is outdated in the cluster
  offramp roll workers --abort             Stop, and put the remaining old nodes back in use
  offramp roll workers --rollback          Go back to the previous AMI

Ctrl-C only stops the output, and the same command shows the progress again.
Exits 0 once every node has been drained cleanly and replaced, and otherwise 1.")]
pub struct Args {
    /// Auto Scaling groups, managed node groups, or nodepool/NAME
    #[arg(value_name = "GROUP", required_unless_present = "all_groups", value_parser = pool_name)]
    pub(super) groups: Vec<PoolId<'static>>,

    /// Every outdated group and NodePool, one after the other
    #[arg(long, conflicts_with_all = ["groups", "to", "rollback"])]
    pub(super) all_groups: bool,

    /// Make the request and exit, without showing the progress
    #[arg(long)]
    pub(super) no_wait: bool,

    /// Move every node to this other group, or nodepool/NAME
    #[arg(long, help_heading = START, value_name = "GROUP", value_parser = pool_name, conflicts_with_all = ["all", "older_than", "by_zone", "in_order"])]
    pub(super) to: Option<PoolId<'static>>,

    /// Replace every node, outdated or not
    #[arg(long, help_heading = START, conflicts_with = "control")]
    pub(super) all: bool,

    /// Also replace nodes older than this, such as 14d
    #[arg(long, help_heading = START, value_name = "DURATION", conflicts_with_all = ["all", "control"])]
    pub(super) older_than: Option<Period>,

    /// End a stage once this many nodes are new, such as 1 or 25%; may be repeated. Add ,soak=30m to watch the new nodes for
    /// that long, or ,approve to wait for --approve. The first stage keeps its old nodes through a soak; ,keep-old and
    /// ,keep-old=false change that
    #[arg(long, help_heading = START, value_name = "STAGE", conflicts_with = "control")]
    pub(super) stage: Vec<RollStage>,

    /// Finish one zone before the next begins
    #[arg(long, help_heading = START, conflicts_with = "control")]
    pub(super) by_zone: bool,

    /// Begin each group only once the one before it has succeeded
    #[arg(long, help_heading = START, conflicts_with = "control")]
    pub(super) in_order: bool,

    /// Go on after a stage that waits for approval
    #[arg(long, help_heading = STEER, group = "control")]
    pub(super) approve: bool,

    /// Begin no further drain; those that have evicted a pod finish
    #[arg(long, help_heading = STEER, group = "control")]
    pub(super) pause: bool,

    /// Go on after --pause, or after a failure has halted the roll
    #[arg(long, help_heading = STEER, group = "control")]
    pub(super) resume: bool,

    /// End the roll, and put the old nodes that are left back in use
    #[arg(long, help_heading = STEER, group = "control")]
    pub(super) abort: bool,

    /// Set the group back to its previous launch template or AMI, with your AWS credentials, and replace the new nodes.
    /// After --to, move the nodes back
    #[arg(long, help_heading = STEER, group = "control")]
    pub(super) rollback: bool,

    #[command(flatten)]
    pub(super) consent: Consent,
    #[command(flatten)]
    pub(super) connection: Connection,
}
