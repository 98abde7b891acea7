//! Sets each group back to what it launched before, and rolls it.

use std::time::Duration;

use anyhow::Result;
use offramp_aws::AwsCloud;
use offramp_core::{
    aws::Group,
    pool::{LaunchSettings, PoolId, Revert},
    roll::{Roll, RollSpec},
    text::count,
};
use offramp_engine::{Cloud, Cluster, Members};
use serde_json::json;

use super::{command::RollCommand, follow, output::has_ended, start};
use crate::{
    connection::sweeps::{self, CommandEffect},
    exit::{Exit, Problem},
    terminal::{Line, Page, Tone},
};

/// How often, a second apart, AWS is asked whether the change shows.
const CHECKS: usize = 60;

pub(super) async fn run(command: RollCommand<'_>, groups: &[&str]) -> Result<Exit> {
    let RollCommand { session, args, all, terminal, .. } = command;
    let befores = groups.iter().map(|group| launched_before(group, all)).collect::<Result<Vec<_>, _>>()?;
    let (account, cluster) = session
        .account()
        .await
        .map_err(|_| by_hand(&"there are no working AWS credentials", groups[0], befores[0]))?;
    let cloud = AwsCloud::new(account.clone(), cluster.unwrap_or_default());
    let nodes = session.cluster.nodes(None).await?;
    let mut reverts = Vec::new();
    for (name, before) in groups.iter().zip(befores) {
        let (group, revert) =
            read(&cloud, name, before).await.map_err(|error| by_hand(&error, name, before))?;
        if group.is_foreign_to(&nodes) {
            let why = format!("no instance of it in this AWS account is a node of {}", session.name);
            return Err(by_hand(&why, name, before).into());
        }
        if !revert.can_be_made() {
            let fix = format!("{revert}, and run `offramp roll {name}`");
            return Err(Problem::failure(format!("{name} has to be set back by hand"), fix).into());
        }
        reverts.push(revert);
    }
    let is_in_the_way =
        |roll: &&Roll| groups.iter().any(|it| roll.concerns(&PoolId::of_group(it))) && !has_ended(roll);
    // One that goes back already, or will once it starts, is followed, and not begun again.
    let is_needed = |roll: &Roll| {
        (roll.status.goes_back || (roll.awaits_start() && roll.spec.to.is_none()))
            && reverts.iter().any(|it| it.group == roll.pool().name && it.is_empty())
    };
    let under_way = Vec::from_iter(all.iter().filter(is_in_the_way).filter(|roll| !is_needed(roll)));
    let question = format!("Roll back {} in {}?", count(reverts.len(), "group"), session.name);
    let plan = json!({"cluster": session.name, "reverts": reverts});
    if !args.consent.agrees(terminal, &plan, |page| draw(page, &reverts, &under_way), &question)? {
        return Ok(Exit::Fine);
    }

    for roll in &under_way {
        session.cluster.change_roll(&roll.name, json!({"aborted": true})).await?;
    }
    for revert in &reverts {
        account.revert(revert).await.map_err(|error| by_hand(&error, &revert.group, &revert.to))?;
        await_change(&cloud, revert).await?;
    }
    let rolls = follow::until_aborted(command, &under_way).await?;
    let (requested_by, mut back) = (session.cluster.user_name().await, Vec::new());
    for group in groups.iter().map(|name| PoolId::of_group(name)) {
        let spec = RollSpec { requested_by: requested_by.clone(), ..start::spec_of(args, &group) };
        // Drift may have begun one meanwhile.
        back.push(match rolls.iter().filter(is_in_the_way).find(|roll| roll.pool() == group) {
            Some(roll) => roll.clone(),
            None => session.cluster.create_roll(&spec).await?,
        });
    }
    sweeps::act_now(session, CommandEffect::NeedsSweep, terminal).await;
    follow::as_asked(command, back).await
}

fn launched_before<'a>(group: &str, all: &'a [Roll]) -> Result<&'a LaunchSettings, Problem> {
    let mut its = all.iter().rev().filter(|roll| roll.pool() == PoolId::of_group(group));
    its.find_map(|roll| roll.status.launched_before.as_ref()).ok_or_else(|| {
        Problem::failure(
            format!("no Roll says what {group} launched before"),
            format!("check the group's name, or set its launch template back yourself and run `offramp roll {group}`"),
        )
    })
}

fn by_hand(why: &impl std::fmt::Display, group: &str, before: &LaunchSettings) -> Problem {
    Problem::failure(
        format!("cannot set {group} back: {why}"),
        format!("use credentials that may change it, or set it to {before} and run `offramp roll {group}`"),
    )
}

async fn read(cloud: &AwsCloud, name: &str, before: &LaunchSettings) -> Result<(Group, Revert)> {
    let Some(group) = cloud.groups(&[name.to_owned()], Members::With).await?.pop() else {
        anyhow::bail!("this AWS account and region have no such group");
    };
    // The earlier version may name its AMI by a parameter that has changed too.
    let mut with_both = group.clone();
    with_both.launch_overrides.push((None, before.source()));
    let revert = Revert::of(&group, &cloud.launch_templates(&with_both).await?, before);
    Ok((group, revert))
}

/// Waits until reads show the change, since a Roll that began on an earlier one would replace the wrong nodes.
async fn await_change(cloud: &AwsCloud, revert: &Revert) -> Result<()> {
    for _ in 0..CHECKS {
        if read(cloud, &revert.group, &revert.to).await?.1.is_empty() {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    let why = "AWS took the change and does not show it; the AMI may be deregistered";
    Err(by_hand(&why, &revert.group, &revert.to).into())
}

fn draw(page: &mut Page, reverts: &[Revert], under_way: &[&Roll]) {
    for revert in reverts {
        page.gap().text(Line::toned(Tone::Strong, &revert.group).join(format!("  back to {}", revert.to)));
        for roll in under_way.iter().filter(|roll| roll.concerns(&PoolId::of_group(&revert.group))) {
            page.hang("  ", format!("This aborts the roll {}.", roll.name));
        }
        match revert.is_empty() {
            true => page.hang("  ", "It launches that already."),
            false => page.hang("  ", format!("This will {revert}.")),
        };
        if let Some(alias) = &revert.stops_following {
            page.hang("  ", format!("It then ignores newer versions until you set it to {alias} again."));
        }
        if revert.parameter.is_some() {
            page.hang("  ", "That reaches every group whose template names the parameter.");
        }
        page.hang("  ", "A Roll then replaces any node that differs.");
    }
    let warning = "Make the same change in your Terraform or template, or its next apply will undo this.";
    page.gap().text(Line::toned(Tone::Warning, warning));
}
