//! `offramp retire`.

use anyhow::Result;
use offramp_core::{
    InstanceId, Timestamp,
    objects::{KARPENTER_POOL, Node},
    policy::{Policy, Strategy},
    record::{CauseKind, Outcome, Retirement, RetirementStatus},
    text::{clip, count},
};
use offramp_engine::Cluster;
use serde::Serialize;

use super::consent::Consent;
use crate::{
    check::{Report, groups},
    connection::{Connection, Session, Target, follow, live_check, request_time, sweeps},
    exit::{Exit, Problem},
    terminal::{Page, Terminal},
    views::{
        labels::title,
        record::{Commentary, RecordView, has_new_request},
        unreadable::Unreadable,
    },
};

#[derive(clap::Args)]
#[command(
    after_help = "Exits 0 after a clean drain, and 1 if pods were forced or lost, or if it ends otherwise. Run it again to follow on."
)]
pub struct Args {
    /// A node's name or an instance id
    #[arg(value_name = "NODE|INSTANCE")]
    target: String,

    /// Why, for the timeline
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,

    /// Return once it is requested
    #[arg(long)]
    no_wait: bool,

    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Serialize)]
pub struct Plan {
    pub cluster: String,
    pub instance: InstanceId,
    pub node: Option<String>,
    pub group: Option<String>,
    pub steps: Vec<String>,
    pub check: Report,
}

pub async fn run(args: Args, terminal: &Terminal) -> Result<Exit> {
    let session = args.connection.open().await?;
    let target = session.readable_target(&args.target).await?;
    let instance = retirable(&target)?;
    sweeps::warn_of_silence(&session, terminal).await?;
    let is_asked_for = |record: &&Retirement| {
        let status = &record.status;
        let is_being_cancelled = record.spec.cancelled_at.is_some() && record.spec != status.observed_spec;
        has_new_request(record)
            || (status.outcome.is_none() && status.has(CauseKind::Manual) && !is_being_cancelled)
    };
    let (record, news) = match target.record.as_ref().filter(is_asked_for) {
        Some(record) => (record.clone(), "is already being retired"),
        None => {
            let plan = plan(&session, &target, &instance).await?;
            let question = format!("Retire {}?", target.name());
            if !args.consent.agrees(terminal, &plan, |page| plan.draw(page), &question)? {
                return Ok(Exit::Fine);
            }
            let reason = args.reason.as_deref().map(|reason| clip(reason, 1000));
            (
                session.cluster.request_retirement(&instance, reason.as_deref(), request_time()?).await?,
                "is queued for retirement",
            )
        }
    };
    let news = format!("{} {news}.", target.name());
    if args.no_wait || args.consent.dry_run {
        args.consent.report(terminal, &RecordView::from(&record), |page| {
            page.text(format!("{news} Follow it with `offramp explain {instance}`."));
        })?;
        return Ok(Exit::Fine);
    }
    if !terminal.wants_json() {
        let leaving =
            format!("{news} Ctrl-C only stops following; `offramp cancel {instance}` calls it off.");
        terminal.print(terminal.page().text(leaving).gap())?;
    }
    follow_to_end(&session, record, terminal).await
}

fn retirable(target: &Target) -> Result<InstanceId, Problem> {
    let name = target.name();
    let has_left = target.record.as_ref().is_some_and(|record| {
        target.node.is_none()
            && record.status.is_finished()
            && record.status.outcome.is_some_and(Outcome::left)
    });
    match &target.instance {
        _ if has_left => {
            Err(Problem::failure(format!("{name} has already left"), format!("see `offramp explain {name}`")))
        }
        Some(instance) if !target.node.as_ref().is_some_and(Node::is_out_of_scope) => Ok(instance.clone()),
        _ => Err(Problem::failure(
            format!("{name} is an Auto Mode, Fargate or hybrid node, or names no EC2 instance"),
            "drain it with kubectl, and remove it through whatever made it",
        )),
    }
}

async fn plan(session: &Session, target: &Target, instance: &InstanceId) -> Result<Plan> {
    let policy = session.cluster.policy().await?;
    let check = live_check::report(session, target.node.as_ref().as_slice(), &policy, target.group()).await?;
    Ok(Plan {
        cluster: session.name.clone(),
        instance: instance.clone(),
        node: target.node_name().map(str::to_owned),
        group: target.group().map(str::to_owned),
        steps: steps(target.node.as_ref(), target.group(), check.pods, &policy, Timestamp::now()),
        check,
    })
}

pub fn steps(
    node: Option<&Node>,
    group: Option<&str>,
    pods: usize,
    policy: &Policy,
    now: Timestamp,
) -> Vec<String> {
    let rules = groups::rules(policy, node, group);
    let wait = if policy.paused {
        "Wait for `offramp resume`, as Offramp is paused, and then for a place in the budget."
    } else if policy.in_teardown(now) {
        "Wait for teardown to end, and then for a place in the budget."
    } else if rules.windows.iter().any(|window| window.causes.contains(&CauseKind::Manual)) {
        "Wait for a maintenance window and a place in the budget."
    } else {
        "Wait for a place in the budget."
    };
    let drain = format!(
        "Take it out of its load balancers, cordon it, and evict {}, respecting PDBs.",
        count(pods, "pod")
    );
    let steps: &[&str] = match node {
        None => &[
            wait,
            "Terminate the instance, if Offramp manages it. It is no node of this cluster, so nothing is drained.",
        ],
        Some(node) if node.labels.contains_key(KARPENTER_POOL) => {
            &[wait, &drain, "Delete the Node, so that Karpenter terminates the instance."]
        }
        Some(_) if rules.replace.strategy == Strategy::ReplaceFirst => &[
            wait,
            "If its group can grow by one instance, add one and wait until that is a Ready node.",
            &drain,
            if rules.replace.terminate_ungrouped {
                "Terminate the instance."
            } else {
                "Terminate the instance, unless it is in no group."
            },
        ],
        Some(_) => &[wait, &drain, "Terminate the instance, so that its group replaces it."],
    };
    steps.iter().map(|step| (*step).to_owned()).collect()
}

impl Plan {
    pub fn draw(&self, page: &mut Page) {
        let name = self.node.as_deref().unwrap_or(self.instance.as_str());
        page.text(title(name, Some(&self.instance), self.group.as_deref()));
        page.heading(format!("Plan, in {}", self.cluster));
        for (index, step) in self.steps.iter().enumerate() {
            page.hang(format!("  {}. ", index + 1), step);
        }
        self.check.draw_details(page);
    }
}

async fn follow_to_end(session: &Session, mut record: Retirement, terminal: &Terminal) -> Result<Exit> {
    let instance = record.instance.clone();
    let mut commentary = Commentary::after(&record);
    loop {
        let mut page = terminal.page();
        commentary.draw_news(&mut page, &record);
        if !terminal.wants_json() {
            terminal.print(&page)?;
        }
        if let Some(unreadable) = Unreadable::retirement(&record) {
            return Err(Problem::from(unreadable).into());
        }
        if ending(&record).is_some() {
            let view = RecordView::from(&record);
            terminal.show(&view, |page| view.harm.draw(page))?;
            return Ok(if ended_cleanly(&record.status) { Exit::Fine } else { Exit::Finding });
        }
        let latest = follow::next(terminal, async || session.record(&instance).await).await?;
        record = latest.ok_or_else(|| {
            Problem::failure(format!("the record of {instance} was deleted"), "run it again")
        })?;
    }
}

/// An instance in no group is meant to be left running. Any other that is left so was meant to go.
pub fn ended_cleanly(status: &RetirementStatus) -> bool {
    match status.outcome {
        Some(Outcome::Drained) => true,
        Some(Outcome::LeftCordoned) => {
            let is_drained = status.conditions.iter().any(|it| it.kind == "Drained" && it.status == "True");
            is_drained
                && status.outcome_reason.as_ref().is_some_and(|why| why.starts_with(Outcome::LEFT_UNGROUPED))
        }
        _ => false,
    }
}

/// How the request ended, even if another cause has since begun a new episode.
pub fn ending(record: &Retirement) -> Option<Outcome> {
    let status = &record.status;
    match status.outcome {
        _ if has_new_request(record) => None,
        Some(outcome) => status.is_finished().then_some(outcome),
        None if status.has(CauseKind::Manual) || status.is_active() => None,
        None => Some(Outcome::Cancelled),
    }
}
