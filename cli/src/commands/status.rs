//! `offramp status`: what is happening and what holds it up, then the groups, then what has just finished.

use std::collections::BTreeMap;

use anyhow::Result;
use offramp_core::{
    SignedDuration, Timestamp,
    fleet::summary::{FleetSummary, GroupSummary},
    minutes,
    policy::Mode,
    pool::PoolKind,
    roll::RollPhase,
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
// With nothing wrong, these keep the page within 24 lines.
const GROUPS_SHOWN: usize = 8;
const FINISHED_SHOWN: usize = 5;
const DRIFT_SHOWN: usize = 2;

#[derive(clap::Args)]
pub struct Args {
    /// Keep the view up to date until Ctrl-C
    #[arg(short, long)]
    watch: bool,

    /// Show every group with its AMIs, and all that has finished in the last day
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
    /// When that pause ends by itself, if it does.
    pub paused_until: Option<Timestamp>,
    pub pause_note: Option<String>,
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
        paused: policy.is_paused(now),
        paused_until: policy.paused_until.filter(|until| !policy.paused && now < *until),
        pause_note: policy.pause_note.clone().filter(|_| policy.is_paused(now)),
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
        let limit = |usual| if all { usize::MAX } else { usual };
        self.draw_retirements(page, limit(SHOWN), now);
        let is_recent = |at: Timestamp| all || now.duration_since(at) <= RECENT;
        let (present, past): (Vec<_>, Vec<_>) = self.rolls.iter().partition(|roll| match roll.phase {
            _ if self.is_superseded(roll) => false,
            RollPhase::Succeeded | RollPhase::Aborted => all,
            RollPhase::Incomplete | RollPhase::Refused => roll.finished_at.is_none_or(is_recent),
            _ => true,
        });
        present.iter().for_each(|roll| roll.draw(page.gap(), now));
        if let Some(fleet) = &self.fleet {
            draw_groups(page, &fleet.groups, limit(GROUPS_SHOWN));
            let is_rolling =
                |name: &str| self.rolls.iter().any(|it| it.group == name && it.finished_at.is_none());
            for drift in fleet.drift.iter().filter(|it| !is_rolling(&it.group)).take(limit(DRIFT_SHOWN)) {
                page.hang(label("Outdated"), &drift.message);
            }
        }
        let of_rolls = past.into_iter().filter_map(|roll| {
            let score = format!("{} of {} replaced", roll.replaced, roll.total);
            Some((roll.finished_at?, format!("Roll of {}", roll.subject()), roll.state(), score))
        });
        let of_nodes = (self.retirements.iter())
            .filter_map(|it| Some((it.finished_at?, it.name().to_owned(), it.result(), it.main_cause())));
        let mut finished = Vec::from_iter(of_rolls.chain(of_nodes).filter(|(at, ..)| is_recent(*at)));
        finished.sort_by_key(|(at, ..)| std::cmp::Reverse(*at));
        if !finished.is_empty() {
            let (shown, hidden) =
                (limit(FINISHED_SHOWN), finished.len().saturating_sub(limit(FINISHED_SHOWN)));
            let row = |(at, name, result, detail): (Timestamp, String, Line, String)| {
                vec![Line::from("  ").join(name), result, format!("{detail}, {}", relative(at, now)).into()]
            };
            page.heading(if all { "Finished" } else { "Finished in the last hour" });
            page.table(&[], finished.into_iter().take(shown).map(row));
            left_out(page, hidden, "finished");
        }
    }

    /// Whether a later Roll of its pool has run, so that its advice is out of date.
    fn is_superseded(&self, roll: &RollView) -> bool {
        let mut of_pool = self.rolls.iter().filter(|it| (&it.group, it.kind) == (&roll.group, roll.kind));
        roll.finished_at.is_some()
            && of_pool.any(|it| it.name != roll.name && it.started_at >= roll.finished_at)
    }

    fn draw_retirements(&self, page: &mut Page, limit: usize, now: Timestamp) {
        let open = self.retirements.iter().filter(|record| record.finished_at.is_none());
        let (mut active, queued): (Vec<_>, Vec<_>) = open.partition(|record| record.started_at.is_some());
        if active.is_empty() && queued.is_empty() {
            page.gap().text("No node is being retired.");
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
    }

    fn draw_fleet(&self, page: &mut Page, now: Timestamp) {
        let mut line = Line::toned(Tone::Strong, &self.cluster);
        if let Some(fleet) = &self.fleet {
            let mut facts = vec![count(fleet.nodes, "node")];
            facts.extend((fleet.unhealthy_nodes > 0).then(|| format!("{} unhealthy", fleet.unhealthy_nodes)));
            facts.extend((fleet.empty_nodes > 0).then(|| format!("{} empty", fleet.empty_nodes)));
            facts.push(format!("budget {} at a time", fleet.budget));
            facts.push(match relative(fleet.swept_at.min(now), now).as_str() {
                "now" => "checked just now".to_owned(),
                when => format!("checked {when}"),
            });
            line = line.join(format!("  {}", facts.join(", ")));
        }
        page.text(line);
        if let Some(silence) = silence(self.fleet.as_ref(), now) {
            page.hang(toned_label(Tone::Bad, "Stale"), silence);
        }
        if self.paused {
            let end = self.paused_until.map_or("`offramp resume`".to_owned(), moment);
            self.pause_note.iter().for_each(|note| _ = page.hang(toned_label(Tone::Warning, "Paused"), note));
            page.hang(
                toned_label(Tone::Warning, if self.pause_note.is_some() { "" } else { "Paused" }),
                format!("until {end}, Offramp drains nodes only for spot interruptions and scale-ins"),
            );
        }
        self.pauses.iter().for_each(|pause| pause.draw(page, now));
        if let Some(at) = self.next_window {
            let opens = format!("the next maintenance window opens {}, at {}", relative(at, now), moment(at));
            page.hang(
                label("Window"),
                if at <= now { "a maintenance window is open".to_owned() } else { opens },
            );
        }
        if let Some(until) = self.teardown_until {
            let text = format!("drains bypass PDBs until {}, or `offramp teardown --end`", moment(until));
            page.hang(toned_label(Tone::Warning, "Teardown"), text);
        }
        for breaker in self.fleet.iter().flat_map(|fleet| &fleet.brakes) {
            page.hang(toned_label(Tone::Bad, "Repair"), format!("has stopped: {}", breaker.message));
        }
        for failure in self.fleet.iter().flat_map(|fleet| &fleet.failed_images) {
            page.hang(toned_label(Tone::Bad, "Image"), failure);
        }
        for warning in self.fleet.iter().flat_map(|fleet| &fleet.status_check_warnings) {
            page.hang(toned_label(Tone::Warning, "EC2"), warning);
        }
    }
}

/// Draws the table of groups. Those with work come first, and then those with a kubelet that most nodes do not have or
/// with several AMIs, so that the end of an upgrade shows among many groups.
fn draw_groups(page: &mut Page, groups: &[GroupSummary], limit: usize) {
    let mut kubelets = BTreeMap::<String, usize>::new();
    for (version, nodes) in groups.iter().flat_map(|group| &group.kubelets) {
        let total = kubelets.entry(version.clone()).or_default();
        *total = total.saturating_add(*nodes);
    }
    let usual = kubelets.iter().max_by_key(|(_, nodes)| **nodes).map(|(version, _)| version);
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|group| {
        let is_quiet = [group.outdated, group.unhealthy, group.budget_used] == [0; 3];
        (is_quiet, group.kubelets.keys().all(|it| Some(it) == usual), group.images.len() < 2)
    });
    let has_images = limit == usize::MAX || groups.iter().any(|group| group.images.len() > 1);
    let row = |group: &&GroupSummary| {
        let kind = match (group.kind, &group.node_group) {
            (PoolKind::NodePool, _) => "Karpenter",
            (PoolKind::AutoScalingGroup, Some(_)) => "managed",
            (PoolKind::AutoScalingGroup, None) => "self-managed",
        };
        let unhealthy = (group.unhealthy > 0).then(|| format!(" ({} unhealthy)", group.unhealthy));
        let outdated = match group.outdated {
            // Only EKS knows a managed node group's next release.
            0 if group.node_group.is_some() => Line::toned(Tone::Faint, "unknown"),
            0 => Line::toned(Tone::Faint, "0"),
            count => Line::toned(Tone::Warning, count.to_string()),
        };
        let cells = [
            Line::from(group.argument()),
            kind.into(),
            Line::from(group.size.to_string()).and(Tone::Bad, unhealthy.unwrap_or_default()),
            outdated,
            group.repair.map_or("", |mode| if mode == Mode::Act { "on" } else { "off" }).into(),
            versions(&group.kubelets),
        ];
        cells.into_iter().chain(has_images.then(|| versions(&group.images))).collect()
    };
    if groups.is_empty() {
        return;
    }
    let headers = ["GROUP", "KIND", "NODES", "OUTDATED", "REPAIR", "KUBELET"].into_iter();
    let headers = Vec::from_iter(headers.chain(has_images.then_some("AMI")));
    page.gap().table(&headers, groups.iter().take(limit).map(row));
    if groups.len() > limit {
        left_out(page, groups.len() - limit, "groups");
        page.hang(label("Kubelets"), versions(&kubelets));
    }
}

/// Returns the one version, or each with its number of nodes.
fn versions(counts: &BTreeMap<String, usize>) -> Line {
    if counts.len() < 2 {
        return Line::from(counts.keys().next().map_or("", String::as_str));
    }
    let each = Vec::from_iter(counts.iter().map(|(version, nodes)| format!("{version} ({nodes})")));
    Line::toned(Tone::Warning, each.join(", "))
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
            None => drop(page.hang(label("Next"), "starts within a minute")),
        }
    }
    left_out(page, alike.values().skip(limit).map(Vec::len).sum(), "queued");
}

fn left_out(page: &mut Page, number: usize, state: &str) {
    if number > 0 {
        page.hang("  ", Line::toned(Tone::Faint, format!("and {number} more {state}; --all shows them")));
    }
}
