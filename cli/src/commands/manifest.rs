//! `offramp manifest`.

use anyhow::Result;
use serde_json::json;

use crate::{
    exit::Exit,
    manifest::{access, admission, required, yaml},
    terminal::Terminal,
};

#[derive(clap::Args)]
#[command(after_help = "Install or upgrade with: offramp manifest | kubectl apply -f -")]
pub struct Args {
    /// Also let the functions scale Deployments, for the policy's remedies.extraReplica
    #[arg(long)]
    extra_replica: bool,

    /// Leave out the ValidatingAdmissionPolicy, which Kubernetes 1.29 does not have
    #[arg(long)]
    no_admission_policy: bool,
}

pub fn run(args: &Args, terminal: &Terminal) -> Result<Exit> {
    let mut objects = required();
    if !args.no_admission_policy {
        objects.extend(admission::objects());
    }
    if args.extra_replica {
        objects.extend(access::extra_replica());
    }
    if terminal.wants_json() {
        terminal.json(&json!({"apiVersion": "v1", "kind": "List", "items": objects}))?;
    } else {
        terminal.document(&yaml(&objects)?)?;
    }
    Ok(Exit::Fine)
}
