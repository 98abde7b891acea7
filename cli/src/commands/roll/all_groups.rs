//! `--all-groups`: one Roll for each pool that is outdated, each after the one before.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use offramp_core::{
    fleet::summary::GroupSummary,
    kubernetes::{KARPENTER_POOL, Node},
    pool::PoolId,
    roll::{Precedence, Roll, RollPhase, precedence},
    text::{count, some_of},
};

use super::{
    command::RollCommand,
    names::NamedPool,
    output::has_ended,
    plan::{self, GroupPlan},
    start,
};
use crate::{
    check::groups,
    connection::{Session, sweeps::last_sweep},
    exit::{Exit, Problem},
};

pub async fn run(command: RollCommand<'_>) -> Result<Exit> {
    let RollCommand { session, args, all, terminal, .. } = command;
    let unswept = || {
        Problem::failure(
            "Offramp's functions have not listed the groups yet",
            "wait a minute, or run `offramp doctor --cluster NAME`",
        )
    };
    let mut listed = last_sweep(&session.cluster).await?.ok_or_else(unswept)?.groups;
    // The smallest first, as a bad image does least harm there. EKS's updates cannot be stopped, so they go last.
    listed.sort_by_key(|group| (group.node_group.is_some(), group.size));
    let under_way =
        Vec::from_iter(all.iter().filter(|it| !has_ended(it) && it.unreadable.is_none()).cloned());
    let roll_of = |group: &GroupSummary| {
        let names = [group.pool().argument(), group.argument()];
        let pools = names.each_ref().map(|name| NamedPool::of(PoolId::of_argument(name)));
        under_way.iter().find(|roll| pools.iter().any(|pool| pool.is_changed_by(roll)))
    };
    // EKS's updates take no stages.
    for roll in listed.iter().filter(|group| group.node_group.is_none()).filter_map(roll_of) {
        start::reattach(args, roll, true)?;
    }
    let specs = listed.iter().filter(|group| roll_of(group).is_none()).map(|group| {
        let mut spec = start::spec_of(args, &PoolId::of_argument(&group.argument()));
        if group.node_group.is_some() {
            (spec.stages, spec.by_zone, spec.older_than) = (Vec::new(), false, None);
        }
        spec
    });
    let mut plan = plan::make(session, specs.collect(), terminal).await?;
    for group in &mut plan.groups {
        group.refusal = group.refusal.take().or_else(|| why_halted(group, all));
        let asked = start::spec_of(args, &group.spec.pool());
        group.notes.extend(
            (asked != group.spec)
                .then(|| "--stage, --by-zone and --older-than do not apply to EKS's update.".to_owned()),
        );
    }
    // One that waits for a person would hold all the others.
    let ahead = under_way.iter().filter(|roll| !matches!(precedence(roll, all), Precedence::Stalled(_)));
    let planned = Vec::from_iter(plan.groups.iter().map(|it| it.spec.pool().into_owned()));
    plan.chain(&Vec::from_iter(ahead.map(|roll| roll.spec.pool()).chain(planned)));
    plan.left_out = left_out(session, &listed, session.nodes().await?).await;
    let exit = start::carry_out(command, &plan, under_way).await?;
    let leaves_work = plan.groups.iter().any(|group| group.refusal.is_some() && group.is_outdated());
    Ok(if leaves_work && !args.consent.dry_run { Exit::Finding } else { exit })
}

/// Returns why not to try what has halted the pool's last Roll. Only a person who names the pool asks for that.
fn why_halted(group: &GroupPlan, all: &[Roll]) -> Option<String> {
    let pool = NamedPool::of(group.spec.pool());
    let last = all.iter().rfind(|roll| pool.is_changed_by(roll) && roll.status.started_at.is_some())?;
    let target = group
        .preview
        .as_ref()
        .map(|it| &it.target)
        .or(group.update.as_ref().and_then(|it| it.target.as_ref()));
    let has_changed = target.is_some_and(|it| it != last.present_target());
    (last.status.phase == RollPhase::Halted && (last.spec.to.is_some() || !has_changed))
        .then(|| format!("its roll {} has {}", last.name, last.status.message))
}

/// Returns a sentence for each set of nodes that is in none of the listed pools.
async fn left_out(session: &Session, listed: &[GroupSummary], nodes: &[Node]) -> Vec<String> {
    let known: BTreeSet<_> = listed.iter().flat_map(|it| [it.pool().argument(), it.argument()]).collect();
    let in_scope = nodes.iter().filter(|node| !node.is_out_of_scope());
    let inventory = session.inventory(&Vec::from_iter(in_scope.filter_map(|it| it.instance.clone()))).await;
    let mut by_reason = BTreeMap::<String, Vec<&str>>::new();
    for node in nodes {
        let instance = node.instance.as_ref().and_then(|id| inventory.get(id)).map(|(instance, ..)| instance);
        let of_node_pool = node.labels.get(KARPENTER_POOL).map(|name| PoolId::of_node_pool(name));
        let group = instance.and_then(|it| it.group()).or(groups::names(node).next());
        let pool = of_node_pool.or(group.map(PoolId::of_group));
        let why = match pool {
            Some(pool) if node.is_out_of_scope() => pool.auto_mode_refusal(),
            None if node.is_out_of_scope() => "Fargate and hybrid nodes are not Offramp's".to_owned(),
            Some(pool) if known.contains(&pool.argument()) => continue,
            Some(pool) => format!("Offramp does not manage {pool}: run `offramp attach {}`", pool.argument()),
            None if instance.is_some() => "nothing would replace an instance that is in no group".to_owned(),
            // Only AWS knows a plain group's nodes.
            None => continue,
        };
        by_reason.entry(why).or_default().push(&node.name);
    }
    let sentence = |(why, names): (String, Vec<&str>)| {
        format!("{} ({}): {why}", count(names.len(), "node"), some_of(names))
    };
    by_reason.into_iter().map(sentence).collect()
}
