//! `offramp status`: everything that is on its way out, and what holds it.

use std::collections::BTreeMap;

use anyhow::Result;
use offramp_core::{
    SignedDuration, Timestamp,
    fleet::summary::{FleetSummary, GroupSummary},
    minutes,
    pool::PoolKind,
    text::{count, moment, some_of},
};
use offramp_engine::Cluster;
use serde::Serialize;

use crate::{
    connection::{
        Connection, Session, follow,
        sweeps::{last_sweep, silence},
    },
    exit::Exit,
    terminal::{Line, Page, Terminal, Tone, words::relative},
    views::{
        labels::{label, title, toned_label},
        pause::PauseView,
        record::{RecordView, draw_blocker},
        roll::RollView,
        unreadable::Unreadable,
    },
};

const RECENT: SignedDuration = minutes(60);
const SHOWN: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    /// Keep the view up to date until Ctrl-C
    #[arg(short, long)]
    watch: bool,

    /// Show every group and retirement, also those that finished over an hour ago
    #[arg(long)]
    all: bool,

    #[command(flatten)]
    connection: Connection,
}

#[derive(Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct StatusReport {
    pub cluster: String,
    pub paused: bool,
    pub teardown_until: Option<Timestamp>,
    /// The Pauses that have not ended.
    pub pauses: Vec<PauseView>,
    /// When the first of the policy's windows is open, which may be now. Absent if it has none.
    pub next_window: Option<Timestamp>,
    /// The last sweep's summary. Absent before the first sweep.
    pub fleet: Option<FleetSummary>,
    pub rolls: Vec<RollView>,
    pub retirements: Vec<RecordView>,
    /// The Rolls and Retirements that cannot be read. They are in neither list above.
    pub unreadable: Vec<Unreadable>,
}

pub async fn run(args: Args, terminal: &Terminal) -> Result<Exit> {
    let session = args.connection.open().await?;
    session.require_installed().await?;
    let mut status = read(&session).await?;
    terminal.show(&status, |page| status.draw(page, args.all, Timestamp::now()))?;
    while args.watch && !terminal.is_closed() {
        let latest = follow::next(terminal, async || read(&session).await).await?;
        let changed = std::mem::replace(&mut status, latest) != status;
        if terminal.wants_json() {
            if changed {
                terminal.json(&status)?;
            }
        } else if changed || terminal.is_interactive() {
            let mut page = terminal.page();
            status.draw(&mut page, args.all, Timestamp::now());
            terminal.redraw(&page)?;
        }
    }
    Ok(Exit::Fine)
}

async fn read(session: &Session) -> offramp_engine::Result<StatusReport> {
    let cluster = &session.cluster;
    let (policy, fleet, rolls, records) =
        futures::try_join!(cluster.policy(), last_sweep(cluster), cluster.rolls(), cluster.retirements())?;
    let (now, pauses) = (Timestamp::now(), cluster.visible_pauses().await?);
    let windows = policy.all_rules().flat_map(|rules| rules.windows);
    // To the minute, or an open window would change the view at every look.
    let minute = Timestamp::from_second(now.as_second() / 60 * 60).unwrap_or(now);
    Ok(StatusReport {
        pauses: pauses.iter().filter(|pause| !pause.has_ended(now)).map(PauseView::from).collect(),
        next_window: windows.filter_map(|window| window.next_open(minute)).min(),
        cluster: session.name.clone(),
        paused: policy.paused,
        teardown_until: policy.teardown_until.filter(|_| policy.in_teardown(now)),
        fleet,
        rolls: rolls.iter().filter(|roll| roll.unreadable.is_none()).map(RollView::from).collect(),
        retirements: records
            .iter()
            .filter(|record| record.unreadable.is_none())
            .map(RecordView::from)
            .collect(),
        unreadable: Unreadable::among(&records, &rolls),
    })
}

impl StatusReport {
    pub fn draw(&self, page: &mut Page, all: bool, now: Timestamp) {
        self.draw_fleet(page, now);
        self.unreadable.iter().for_each(|object| object.draw(page));
        let limit = if all { usize::MAX } else { SHOWN };
        if let Some(fleet) = &self.fleet {
            draw_groups(page, &fleet.groups, limit);
            draw_versions(page, &fleet.groups, limit);
        }
        let is_shown =
            |finished: Option<Timestamp>| all || finished.is_none_or(|at| now.duration_since(at) <= RECENT);
        for roll in self.rolls.iter().filter(|roll| is_shown(roll.finished_at)) {
            roll.draw(page.gap(), now);
        }
        let shown = self.retirements.iter().filter(|record| is_shown(record.finished_at));
        let (mut finished, open): (Vec<_>, Vec<_>) = shown.partition(|record| record.finished_at.is_some());
        let (mut active, queued): (Vec<_>, Vec<_>) =
            open.into_iter().partition(|record| record.started_at.is_some());
        if active.is_empty() && queued.is_empty() {
            page.gap().text("No node is on its way out.");
        }

        active.sort_by_key(|record| {
            (!record.is_blocked(), record.deadline.unwrap_or(Timestamp::MAX), record.started_at)
        });
        for record in active.iter().take(limit) {
            page.gap().text(title(record.name(), Some(&record.instance), record.group.as_deref()));
            page.hang("  ", record.progress(now));
            record.draw_blockers(page, 1, now);
            record.harm.draw(page);
        }
        if active.len() > limit {
            left_out(page.gap(), active.len() - limit, "under way");
        }

        draw_queue(page, &queued, limit, now);

        finished.sort_by_key(|record| std::cmp::Reverse(record.finished_at));
        if !finished.is_empty() {
            page.heading(if all { "Finished" } else { "Finished in the last hour" });
            let row = |record: &&RecordView| {
                let when = relative(record.finished_at.unwrap_or(now), now);
                vec![
                    Line::from("  ").join(record.name()),
                    record.result(),
                    format!("{}, {when}", record.main_cause()).into(),
                ]
            };
            page.table(&[], finished.iter().take(limit).map(row));
            left_out(page, finished.len().saturating_sub(limit), "finished");
        }
    }

    fn draw_fleet(&self, page: &mut Page, now: Timestamp) {
        let mut line = Line::toned(Tone::Strong, &self.cluster);
        if let Some(fleet) = &self.fleet {
            let mut facts = vec![count(fleet.nodes, "node")];
            facts.extend((fleet.unhealthy_nodes > 0).then(|| format!("{} unhealthy", fleet.unhealthy_nodes)));
            facts.extend((fleet.empty_nodes > 0).then(|| format!("{} empty", fleet.empty_nodes)));
            facts.push(format!("budget {} of {} in use", fleet.budget_used, fleet.budget));
            facts.push(format!("swept {}", relative(fleet.swept_at.min(now), now)));
            line = line.join(format!("  {}", facts.join(", ")));
        }
        page.text(line);
        if let Some(silence) = silence(self.fleet.as_ref(), now) {
            page.hang(toned_label(Tone::Bad, "Silent"), silence);
        }
        if self.paused {
            page.hang(
                toned_label(Tone::Warning, "Paused"),
                "only spot and hooks are handled until `offramp resume`",
            );
        }
        self.pauses.iter().for_each(|pause| pause.draw(page, now));
        if let Some(at) = self.next_window {
            let opens = format!("the next opens {}, at {}", relative(at, now), moment(at));
            page.hang(label("Window"), if at <= now { "one is open".to_owned() } else { opens });
        }
        if let Some(until) = self.teardown_until {
            let text = format!("drains bypass PDBs until {}, or `offramp teardown --end`", moment(until));
            page.hang(toned_label(Tone::Warning, "Teardown"), text);
        }
        for breaker in self.fleet.iter().flat_map(|fleet| &fleet.brakes) {
            page.hang(toned_label(Tone::Bad, "Breaker"), &breaker.message);
        }
        for failure in self.fleet.iter().flat_map(|fleet| &fleet.failed_images) {
            page.hang(toned_label(Tone::Bad, "Image"), failure);
        }
        for warning in self.fleet.iter().flat_map(|fleet| &fleet.status_check_warnings) {
            page.hang(toned_label(Tone::Warning, "EC2"), warning);
        }
        for drift in self.fleet.iter().flat_map(|fleet| &fleet.drift) {
            page.hang(label("Drift"), &drift.message);
        }
    }
}

/// Draws the table of groups, with those that are held back first.
fn draw_groups(page: &mut Page, groups: &[GroupSummary], limit: usize) {
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|group| {
        (group.held_by.is_none(), group.outdated + group.unhealthy + group.budget_used == 0)
    });
    let number =
        |tone, number: usize| Line::toned(if number > 0 { tone } else { Tone::Faint }, number.to_string());
    let row = |group: &&GroupSummary| {
        vec![
            Line::from(group.argument()),
            group.size.to_string().into(),
            number(Tone::Warning, group.outdated),
            number(Tone::Bad, group.unhealthy),
            format!("{} of {}", group.budget_used, group.budget).into(),
            group.held_by.clone().unwrap_or_default().into(),
        ]
    };
    if !groups.is_empty() {
        page.gap().table(
            &["GROUP", "SIZE", "OUTDATED", "UNHEALTHY", "BUDGET", "HELD BY"],
            groups.iter().take(limit).map(row),
        );
        left_out(page, groups.len().saturating_sub(limit), "groups");
    }
}

/// Draws what each group runs. Those with a kubelet that most nodes do not have come first, and then those with
/// several AMIs, so that the end of an upgrade shows among many groups.
fn draw_versions(page: &mut Page, groups: &[GroupSummary], limit: usize) {
    let mut kubelets = BTreeMap::<String, usize>::new();
    for (version, nodes) in groups.iter().flat_map(|group| &group.kubelets) {
        let total = kubelets.entry(version.clone()).or_default();
        *total = total.saturating_add(*nodes);
    }
    let usual = kubelets.iter().max_by_key(|(_, nodes)| **nodes).map(|(version, _)| version);
    let mut groups = Vec::from_iter(groups.iter().filter(|it| it.kubelets.len() + it.images.len() > 0));
    groups.sort_by_key(|group| (group.kubelets.keys().all(|it| Some(it) == usual), group.images.len() < 2));
    let versions = |counts: &BTreeMap<String, usize>| {
        if counts.len() < 2 {
            return Line::from(counts.keys().next().map_or("", String::as_str));
        }
        let each = Vec::from_iter(counts.iter().map(|(version, nodes)| format!("{version} ({nodes})")));
        Line::toned(Tone::Warning, each.join(", "))
    };
    let row = |group: &&GroupSummary| {
        let kind = match (group.kind, &group.node_group) {
            (PoolKind::NodePool, _) => "Karpenter",
            (PoolKind::AutoScalingGroup, Some(_)) => "managed",
            (PoolKind::AutoScalingGroup, None) => "self-managed",
        };
        vec![Line::from(group.argument()), kind.into(), versions(&group.kubelets), versions(&group.images)]
    };
    if groups.is_empty() {
        return;
    }
    page.gap().table(&["GROUP", "KIND", "KUBELET", "IMAGE"], groups.iter().take(limit).map(row));
    if groups.len() > limit {
        left_out(page, groups.len() - limit, "groups");
        page.hang(label("Kubelets"), versions(&kubelets));
    }
}

/// Draws the queued retirements. Hundreds may wait for the same thing, so those are shown as one.
fn draw_queue(page: &mut Page, queued: &[&RecordView], limit: usize, now: Timestamp) {
    let mut alike = BTreeMap::<_, Vec<&RecordView>>::new();
    for record in queued {
        alike
            .entry((record.cause, &record.requested_by, record.blockers.first().map(|view| &view.problem)))
            .or_default()
            .push(record);
    }
    for records in alike.values().take(limit) {
        let first = records[0];
        let why = if records.len() == 1 && !first.causes.is_empty() {
            first.causes.join(", ")
        } else {
            first.main_cause()
        };
        page.gap().text(
            Line::toned(Tone::Strong, format!("{} queued", count(records.len(), "node")))
                .join(format!("  {why}")),
        );
        let names = records.iter().map(|record| record.name());
        page.hang(
            label("Nodes"),
            if limit == usize::MAX { names.collect::<Vec<_>>().join(", ") } else { some_of(names) },
        );
        let soonest = records
            .iter()
            .filter_map(|record| record.blockers.first())
            .min_by_key(|view| view.blocker.next.map(|next| next.at));
        match soonest {
            Some(view) => draw_blocker(page, &view.blocker, 0, now),
            None => drop(page.hang(label("Waiting"), "for the next sweep")),
        }
    }
    left_out(page, alike.values().skip(limit).map(Vec::len).sum(), "queued");
}

fn left_out(page: &mut Page, number: usize, state: &str) {
    if number > 0 {
        page.hang("  ", Line::toned(Tone::Faint, format!("and {number} more {state}; --all shows them")));
    }
}
