//! Asks for the Rolls that a plan has, and joins those that are under way.

use anyhow::Result;
use offramp_core::{
    Period, minutes,
    pool::PoolId,
    roll::{Roll, RollSpec},
    text::count,
};
use offramp_engine::Cluster;

use super::{
    args::Args,
    command::RollCommand,
    follow,
    output::has_ended,
    plan::{self, RollPlan},
};
use crate::{
    connection::sweeps::{self, CommandEffect},
    exit::{Exit, Problem},
    views::roll::subject,
};

/// How long a finished Roll is kept. Unlike one from a GitOps sync, it is not created again once deleted.
const KEPT_FOR: Period = Period(minutes(24 * 60));
/// How long a finished Roll of several steps is kept. After a weekend it must still say why it halted.
const STAGED_KEPT_FOR: Period = Period(minutes(7 * 24 * 60));

pub async fn run(command: RollCommand<'_>) -> Result<Exit> {
    let RollCommand { session, args, pools, to, all, terminal } = command;
    let (mut under_way, mut specs, mut order) = (Vec::new(), Vec::new(), Vec::new());
    for pool in pools {
        let is_in_the_way =
            |roll: &&Roll| !has_ended(roll) && [pool].into_iter().chain(to).any(|it| it.is_changed_by(roll));
        match all.iter().find(is_in_the_way) {
            Some(roll) => {
                let has_same_pools =
                    pool.is_source_of(roll) && to.is_none_or(|to| to.is_destination_of(roll));
                reattach(args, roll, has_same_pools)?;
                order.push(roll.spec.pool());
                under_way.push(roll.clone());
            }
            None => {
                order.push(pool.id.clone());
                specs.push(RollSpec { to: to.map(|to| to.id.clone().into()), ..spec_of(args, &pool.id) });
            }
        }
    }
    let mut plan = plan::make(session, specs, terminal).await?;
    plan.require_no_refusal()?;
    if args.in_order {
        plan.chain(&order);
    }
    carry_out(command, &plan, under_way).await
}

pub fn spec_of(args: &Args, pool: &PoolId<'_>) -> RollSpec {
    let has_steps = !args.stage.is_empty() || args.in_order || args.all_groups || args.to.is_some();
    RollSpec {
        all: args.all,
        older_than: args.older_than,
        stages: args.stage.clone(),
        by_zone: args.by_zone,
        ttl_after_finished: Some(if has_steps { STAGED_KEPT_FOR } else { KEPT_FOR }),
        ..RollSpec::of(pool)
    }
}

/// Shows the plan and asks. It then creates the plan's Rolls, and follows them with those under way.
pub async fn carry_out(command: RollCommand<'_>, plan: &RollPlan, mut rolls: Vec<Roll>) -> Result<Exit> {
    let RollCommand { session, args, terminal, .. } = command;
    let wanted = plan.groups.iter().filter(|group| group.has_work()).count();
    if wanted == 0 && rolls.is_empty() {
        args.consent.report(terminal, plan, |page| plan.draw(page))?;
        return Ok(Exit::Fine);
    }
    let question = format!("Roll {} in {}?", count(wanted, "group"), session.name);
    if wanted == 0 {
        plan.groups.iter().filter_map(|it| it.refusal.as_ref()).for_each(|why| terminal.warn(why));
    } else if !args.consent.agrees(terminal, plan, |page| plan.draw(page), &question)? {
        return Ok(Exit::Fine);
    }
    create(command, plan, &mut rolls).await?;
    follow::as_asked(command, rolls).await
}

/// Adds the plan's Rolls to these.
pub async fn create(command: RollCommand<'_>, plan: &RollPlan, rolls: &mut Vec<Roll>) -> Result<()> {
    let RollCommand { session, terminal, .. } = command;
    let user = session.cluster.user_name().await;
    for group in plan.groups.iter().filter(|group| group.has_work()) {
        let earlier = rolls.iter().filter(|roll| group.spec.after.contains(&roll.spec.pool().argument()));
        let spec = RollSpec {
            after: earlier.map(|roll| roll.name.clone()).collect(),
            requested_by: user.clone(),
            ..group.spec.clone()
        };
        rolls.push(session.cluster.create_roll(&spec).await?);
    }
    if plan.groups.iter().any(|group| group.has_work()) {
        sweeps::act_now(session, CommandEffect::NeedsSweep, terminal).await;
    }
    Ok(())
}

/// Checks that the roll under way covers the request. Following a narrower one would report a false success.
pub fn reattach(args: &Args, roll: &Roll, has_same_pools: bool) -> Result<(), Problem> {
    let spec = &roll.spec;
    let covers_age = args.older_than.is_none_or(|asked| spec.older_than.is_some_and(|age| age <= asked));
    let difference = if !has_same_pools {
        ""
    } else if (!args.stage.is_empty() && args.stage != spec.stages) || (args.by_zone && !spec.by_zone) {
        " with other stages"
    } else if spec.all || spec.to.is_some() || (!args.all && covers_age) {
        return Ok(());
    } else {
        " that replaces fewer instances"
    };
    Err(Problem::failure(
        format!("a roll of {}{difference} is under way", subject(&spec.pool(), spec.to.as_ref())),
        format!("follow it with `{}`, or end it with --abort, and then start yours", roll.command()),
    ))
}
