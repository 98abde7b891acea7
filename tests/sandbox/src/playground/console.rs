//! The playground in a terminal, left running until Ctrl-C.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{GROUP, HELP, Playground, Start};
use crate::{
    Pace, Sandbox,
    identity::{CLUSTER, Principal},
    kubernetes::{ControlPlane, Controllers, Delays, User},
    programs,
};

const CLOCK: &str = "\
Three things are faster here than on AWS:

  Offramp looks over the cluster every 5 s. Deployed, it does so once a minute.
  An instance boots or stops within a second. On EC2 that takes minutes.
  EKS waits 5 s before it lets a managed node go. On AWS it waits a minute or more.

All else takes real time, such as a spot notice's two minutes and the 30 s for a moved pod to prove stable.";

pub async fn run(start: Start) -> Result<()> {
    let sandbox = Sandbox::start(Arc::new(ControlPlane::start(Controllers::On).await?), Pace::Real).await?;
    sandbox.kubelet.set_delays(Delays::REAL);
    if start == Start::Installed {
        sandbox.install("").await?;
    }
    let playground = Playground::furnish(&sandbox, start).await?;

    let first = match start {
        Start::Fresh => "offramp check".to_owned(),
        Start::Installed => format!("offramp doctor --cluster {CLUSTER}\n  offramp status --watch"),
    };
    println!("The sandbox is up. In another shell:\n\n  . {}", write_settings(&sandbox)?);
    println!("  kubectl get nodes,pods\n  {first}\n\n{}", playground.members(GROUP));
    println!(
        "\n{CLOCK}\n\n{HELP}\n\nChat messages appear here too. Ctrl-C stops everything and removes its files."
    );
    tokio::select! {
        result = converse(&playground) => result,
        () = narrate(&playground) => Ok(()),
    }
}

/// Writes the file that points a shell's `kubectl` and `offramp` at the sandbox. Returns its path.
pub fn write_settings(sandbox: &Sandbox) -> Result<String> {
    let folders = [programs::built("offramp")?, programs::kubernetes("kubectl")?];
    let folders = std::env::join_paths(folders.iter().filter_map(|program| program.parent()))?;
    let kubeconfig = sandbox.plane.kubeconfig(User::Administrator);
    let mut script = format!(
        "unset AWS_PROFILE\nexport PATH='{}':\"$PATH\"\nexport KUBECONFIG='{}'\n",
        folders.display(),
        kubeconfig.display()
    );
    for (name, value) in Principal::Operator.environment(&sandbox.endpoint) {
        script += &format!("export {name}='{value}'\n");
    }
    let path = sandbox.plane.janitor.folder().join("env.sh");
    std::fs::write(&path, script)?;
    Ok(path.display().to_string())
}

async fn converse(playground: &Playground<'_>) -> Result<()> {
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    while let Some(line) = lines.next_line().await? {
        println!("{}", playground.obey(&line).await.unwrap_or_else(|error| error.to_string()));
    }
    std::future::pending().await
}

async fn narrate(playground: &Playground<'_>) {
    let (mut lines_shown, mut messages_shown) = (0, 0);
    loop {
        let (lines, messages) = (playground.sandbox.journal.lines(), playground.chat());
        lines[lines_shown..].iter().for_each(|line| println!("{line}"));
        for message in &messages[messages_shown..] {
            println!("\n{}", String::from_iter(message.lines().map(|line| format!("chat | {line}\n"))));
        }
        (lines_shown, messages_shown) = (lines.len(), messages.len());
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}
