//! The options of `offramp roll`.

use offramp_core::{Period, policy::RollStage, pool::PoolId};

use crate::{commands::consent::Consent, connection::Connection, input::names::pool_name};

#[derive(clap::Args)]
#[command(
    after_help = "The functions do the work: leaving changes nothing, and the same command follows on.\n\
                        Exits 0 once every instance is replaced after a clean drain, and 1 if a roll ends otherwise."
)]
pub struct Args {
    /// Auto Scaling groups, managed node groups, or nodepool/NAME
    #[arg(value_name = "GROUP", required_unless_present = "all_groups", value_parser = pool_name)]
    pub(super) groups: Vec<PoolId<'static>>,

    /// Every group and NodePool that is outdated, one after the other
    #[arg(long, conflicts_with_all = ["groups", "to", "rollback"])]
    pub(super) all_groups: bool,

    /// Move every node to this other group, or nodepool/NAME
    #[arg(long, value_name = "GROUP", value_parser = pool_name, conflicts_with_all = ["all", "older_than", "by_zone", "in_order"])]
    pub(super) to: Option<PoolId<'static>>,

    /// Replace every instance, outdated or not
    #[arg(long, conflicts_with = "control")]
    pub(super) all: bool,

    /// Also replace instances older than this, such as 14d
    #[arg(long, value_name = "DURATION", conflicts_with_all = ["all", "control"])]
    pub(super) older_than: Option<Period>,

    /// A stage, such as 1,soak=30m or 25%,approve; give it once for each. What is left goes last. A
    /// first stage with a soak keeps its old nodes until that ends
    #[arg(
        long,
        value_name = "UP_TO[,soak=DURATION][,approve][,keep-old[=false]]",
        conflicts_with = "control"
    )]
    pub(super) stage: Vec<RollStage>,
    /// Finish one zone before the next begins
    #[arg(long, conflicts_with = "control")]
    pub(super) by_zone: bool,
    /// Begin each group only once the one before it has succeeded
    #[arg(long, conflicts_with = "control")]
    pub(super) in_order: bool,
    /// Approve the stage that awaits it
    #[arg(long, group = "control")]
    pub(super) approve: bool,
    /// Start no further instance; those under way finish
    #[arg(long, group = "control")]
    pub(super) pause: bool,

    /// Go on with a paused or halted roll
    #[arg(long, group = "control")]
    pub(super) resume: bool,

    /// End the roll, and undo what it did to instances that are still there
    #[arg(long, group = "control")]
    pub(super) abort: bool,

    /// Set the group back to what it launched before its last roll, with your AWS credentials, and replace the new nodes.
    /// After a move, move the nodes back
    #[arg(long, group = "control")]
    pub(super) rollback: bool,

    /// Return once it is requested
    #[arg(long)]
    pub(super) no_wait: bool,

    #[command(flatten)]
    pub(super) consent: Consent,
    #[command(flatten)]
    pub(super) connection: Connection,
}
