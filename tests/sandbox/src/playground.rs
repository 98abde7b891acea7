//! A sandbox with something in it, left running until Ctrl-C.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use offramp_sandbox::{
    Pace, Sandbox,
    identity::Principal,
    kubernetes::{ControlPlane, Controllers, Delays, READY_AFTER_MS, User},
    programs,
    workloads::App,
};
use offramp_sim::account::Interruption;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

const GROUP: &str = "workers";
const HELP: &str = "\
Type here what AWS should do:

  scale N             set the group's desired capacity
  spot INSTANCE       interrupt a spot instance
  degrade INSTANCE    schedule its retirement in two weeks
  crash INSTANCE      kill its kubelet
  publish             add a launch template version, for `offramp roll workers`
  log                 show the functions' latest log lines";

pub async fn run() -> Result<()> {
    let sandbox = Sandbox::start(Arc::new(ControlPlane::start(Controllers::On).await?), Pace::Real).await?;
    sandbox.kubelet.set_delays(Delays::REAL);
    sandbox.install("").await?;
    let instances = sandbox.add_attached_group(GROUP, 4).await?;
    let web = App::new("web").annotated(READY_AFTER_MS, "3000");
    for object in [web.deployment(12), web.pdb(json!({"maxUnavailable": 1})), App::new("agent").daemon_set()]
    {
        sandbox.api.create(object).await?;
    }
    sandbox.keep_sweeping(Duration::from_secs(5));

    println!("The sandbox is up. In another shell:\n\n  . {}", write_settings(&sandbox)?);
    println!("  kubectl get nodes,pods\n  offramp status --watch\n\nThe group {GROUP} has:\n");
    instances.iter().for_each(|id| println!("  {id}  {}", sandbox.node_name(id)));
    println!("\n{HELP}\n\nCtrl-C stops everything and removes its files.");
    tokio::select! {
        result = converse(&sandbox) => result,
        () = narrate(&sandbox) => Ok(()),
    }
}

/// Returns the file's path.
fn write_settings(sandbox: &Sandbox) -> Result<String> {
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

async fn converse(sandbox: &Sandbox) -> Result<()> {
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    while let Some(line) = lines.next_line().await? {
        if let Err(error) = obey(sandbox, &line) {
            println!("{error}");
        }
    }
    std::future::pending().await
}

fn obey(sandbox: &Sandbox, line: &str) -> Result<()> {
    let instance = |text: &str| {
        let id = text.parse()?;
        anyhow::ensure!(
            sandbox.account.read(|account| account.machines.contains_key(&id)),
            "There is no {id}."
        );
        Ok(id)
    };
    let account = &sandbox.account;
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["scale", count] => {
            count.parse().map(|n| account.edit(|account| account.set_desired(GROUP, n)))??
        }
        ["spot", id] => {
            instance(id).map(|id| account.edit(|account| account.interrupt(&id, Interruption::Spot)))?
        }
        ["degrade", id] => {
            let (ids, at) =
                ([instance(id)?], jiff::Timestamp::now() + jiff::SignedDuration::from_hours(14 * 24));
            account.edit(|account| account.schedule_event(&ids, "instance-retirement", at));
        }
        ["crash", id] => sandbox.nodes.kill_kubelet(&instance(id)?),
        ["publish"] => account.edit(|account| account.publish_template_version(GROUP)),
        ["log"] => println!("{}", sandbox.report()),
        [] => {}
        _ => println!("{HELP}"),
    }
    Ok(())
}

async fn narrate(sandbox: &Sandbox) {
    let mut shown = 0;
    loop {
        let lines = sandbox.journal.lines();
        lines[shown..].iter().for_each(|line| println!("{line}"));
        shown = lines.len();
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}
