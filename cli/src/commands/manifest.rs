//! `offramp manifest`.

use anyhow::Result;
use offramp_core::policy::ServicePort;
use serde_json::json;

use crate::{
    exit::Exit,
    manifest::{access, admission, extra_replica, node_pools, required, start_new_first, yaml},
    terminal::Terminal,
};

#[derive(clap::Args)]
#[command(after_help = "Install or upgrade with: offramp manifest | kubectl apply -f -")]
pub struct Args {
    /// Let Offramp's functions only read, for shadow mode, in which they log what they would do
    #[arg(long)]
    shadow: bool,

    /// Also let the functions scale Deployments, for the policy's remedies.extraReplica
    #[arg(long)]
    extra_replica: bool,

    /// Also let the functions create and delete Karpenter's NodeClaims, to roll NodePools and replace their nodes first
    #[arg(long, conflicts_with = "no_admission_policy")]
    node_pools: bool,

    /// Leave out the role that relabels pods. A single replica then stops before its new pod starts
    #[arg(long)]
    no_start_new_first: bool,

    /// Include that role, which is the default
    #[arg(long, conflicts_with = "no_start_new_first")]
    start_new_first: bool,

    /// Also let the functions query this Prometheus Service, for the policy's gates; may be repeated
    #[arg(long, value_name = "NAMESPACE/NAME:PORT")]
    prometheus_service: Vec<ServicePort>,
    /// Leave out each ValidatingAdmissionPolicy, which Kubernetes 1.29 does not have, and so the role that relabels pods
    #[arg(long)]
    no_admission_policy: bool,
}

pub fn run(args: &Args, terminal: &Terminal) -> Result<Exit> {
    let mut objects = required();
    if !args.no_admission_policy {
        objects.extend(admission::objects());
    }
    if args.extra_replica {
        objects.extend(extra_replica(!args.no_admission_policy));
    }
    if args.node_pools {
        objects.extend(node_pools());
    }
    if !args.no_start_new_first && !args.no_admission_policy {
        objects.extend(start_new_first());
    } else if args.start_new_first {
        terminal.warn("the role for starting a successor first is left out, since only its admission policy keeps it narrow");
    }
    objects.extend(args.prometheus_service.iter().flat_map(access::prometheus_service));
    if args.shadow {
        objects = access::for_shadow_mode(objects);
    }
    if terminal.wants_json() {
        terminal.json(&json!({"apiVersion": "v1", "kind": "List", "items": objects}))?;
    } else {
        terminal.document(&yaml(&objects)?)?;
    }
    Ok(Exit::Fine)
}
