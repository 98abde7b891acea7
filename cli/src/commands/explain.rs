//! `offramp explain`: one node's timeline, and what it waits for or why it stays.

use anyhow::Result;
use offramp_core::{
    InstanceId, Timestamp,
    fleet::empty::node_blocker,
    marks,
    objects::Node,
    policy::{Mode, Rules},
    record::{Entry, Outcome},
    text::count,
};
use offramp_engine::Cluster;
use serde::Serialize;

use crate::{
    check::{Report, no_such_node},
    connection::{Connection, live_check, sweeps},
    exit::Exit,
    terminal::{Line, Page, Terminal, Tone, words::relative},
    views::{
        labels::{label, title},
        record::{RecordView, draw_entry},
        unreadable::Unreadable,
    },
};

#[derive(clap::Args)]
pub struct Args {
    /// A node's name or an instance id
    #[arg(value_name = "NODE|INSTANCE")]
    target: String,

    #[command(flatten)]
    connection: Connection,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub node: Option<String>,
    pub instance: Option<InstanceId>,
    pub group: Option<String>,
    pub retirement: Option<RecordView>,
    pub timeline: Vec<Entry>,
    /// For a node that is not on its way out.
    pub stays_because: Vec<String>,
    /// What a drain of such a node would meet.
    pub check: Option<Report>,
    /// Its own record if that cannot be read, and every such Roll, since any may be its group's.
    pub unreadable: Vec<Unreadable>,
}

pub async fn run(args: Args, terminal: &Terminal) -> Result<Exit> {
    let session = args.connection.open().await?;
    let target = session.target(&args.target).await?;
    if target.node.is_none() && target.record.is_none() {
        return Err(no_such_node(&args.target).into());
    }
    let readable = target.record.as_ref().filter(|record| record.unreadable.is_none());
    let mut explanation = Explanation {
        unreadable: Unreadable::among(target.record.as_slice(), &session.cluster.rolls().await?),
        node: target.node_name().map(str::to_owned),
        instance: target.instance.clone(),
        group: target.group().map(str::to_owned),
        retirement: readable.map(RecordView::from),
        timeline: target.record.iter().flat_map(|record| record.status.timeline.clone()).collect(),
        ..Explanation::default()
    };
    let view = explanation.retirement.as_ref();
    let stays =
        view.is_none_or(|view| view.finished_at.is_some() && view.outcome.is_some_and(Outcome::stays));
    if let Some(node) = target.node.as_ref().filter(|_| stays) {
        let policy = session.cluster.policy().await?;
        let inventory = session.inventory_for_overrides(&policy, &[node]).await.with_records(&target.record);
        let check = live_check::report(&session, &[node], &policy, &inventory).await?;
        let rules = inventory.rules(&policy, node);
        explanation.stays_because = match (&target.record, readable) {
            (Some(_), None) => {
                vec!["It gets no voluntary retirement while its record cannot be read.".into()]
            }
            _ => reasons_to_stay(node, &check, &rules, Timestamp::now()),
        };
        explanation.check = Some(check);
    }
    sweeps::warn_of_silence(&session, terminal).await?;
    terminal.show(&explanation, |page| explanation.draw(page, Timestamp::now()))?;
    Ok(Exit::Fine)
}

pub fn reasons_to_stay(node: &Node, check: &Report, rules: &Rules, now: Timestamp) -> Vec<String> {
    if node.is_out_of_scope() {
        return vec![
            "Offramp leaves it alone: it is an Auto Mode, Fargate or hybrid node, or names no EC2 instance."
                .into(),
        ];
    }
    const IF_MANAGED: &str = "if Offramp manages its instance (see `offramp doctor`)";
    let mut reasons = Vec::new();
    if node.annotations.get(marks::RETIRE_ANNOTATION).is_some_and(|value| value != "false") {
        reasons.push(format!(
            "It is annotated {}, which a sweep takes up {IF_MANAGED}.",
            marks::RETIRE_ANNOTATION
        ));
    }
    let health = node.unready_since().map(|since| (relative(since, now), since + rules.repair.after.0));
    reasons.push(match (health, rules.repair.mode) {
        (None, _) => "It is Ready, and Offramp has no open notice or request for it.".to_owned(),
        (Some((since, _)), Mode::Ignore) => {
            format!("It stopped being Ready {since}, but repair.mode is Ignore.")
        }
        (Some((since, due)), mode) => {
            let when = if due > now { relative(due, now) } else { "at the next sweep".to_owned() };
            let what =
                if mode == Mode::Act { "queued for repair" } else { "reported (repair.mode is Report)" };
            format!("It stopped being Ready {since}. It is {what} {when}, {IF_MANAGED}.")
        }
    });
    let (pods, volume) = (check.pods, check.findings.iter().find(|finding| finding.node.is_some()));
    reasons.push(match node_blocker(node, &rules.empty, now, &[], now) {
        _ if pods > 0 => format!("It runs {}, so it is not empty.", count(pods, "pod")),
        Some(blocker) => format!("It is empty, but {}. See `offramp empty`.", blocker.problem()),
        None => match volume {
            Some(finding) => format!("It is empty, but {}.", finding.problem),
            None => format!("It is empty, which a sweep takes up {IF_MANAGED}."),
        },
    });
    if marks::cordoned_by_another(node) {
        reasons.push("Someone else has cordoned it. Offramp leaves that cordon alone.".to_owned());
    }
    reasons
}

impl Explanation {
    pub fn draw(&self, page: &mut Page, now: Timestamp) {
        let name =
            self.node.as_deref().or(self.instance.as_ref().map(InstanceId::as_str)).unwrap_or_default();
        page.text(title(name, self.instance.as_ref(), self.group.as_deref()));
        let open = self.retirement.as_ref().filter(|record| record.finished_at.is_none());
        match (&self.retirement, open) {
            (_, Some(record)) => drop(page.hang("  ", record.progress(now))),
            (Some(record), None) => {
                let when = relative(record.finished_at.unwrap_or(now), now);
                page.hang("  ", record.result().join(format!("  {}, {when}", record.main_cause())));
            }
            (None, _) => {}
        }
        self.retirement.iter().for_each(|record| record.harm.draw(page));
        self.unreadable.iter().for_each(|object| object.draw(page));

        let date = |entry: &Entry| entry.at.strftime("%Y-%m-%d").to_string();
        for day in self.timeline.chunk_by(|a, b| date(a) == date(b)) {
            page.gap().text(
                Line::toned(Tone::Strong, "Timeline").and(Tone::Faint, format!("  {} UTC", date(&day[0]))),
            );
            day.iter().for_each(|entry| draw_entry(page, entry));
        }

        if let Some(record) = open {
            page.heading("Now");
            if record.causes.len() > 1 {
                page.hang(label("Causes"), record.causes.join("; "));
            }
            record.draw_blockers(page, usize::MAX, now);
            if record.blockers.is_empty() {
                let next = if record.started_at.is_some() {
                    "for nothing: it is moving on"
                } else {
                    "for the next sweep"
                };
                page.hang(label("Waiting"), next);
            }
        }
        if !self.stays_because.is_empty() {
            page.heading("Why it stays");
            for reason in &self.stays_because {
                page.hang("  - ", reason);
            }
        }
        if let Some(check) = &self.check {
            page.heading("If it were drained now");
            check.draw_details(page);
            if check.findings.is_empty() && check.unchecked.is_empty() {
                page.hang("  ", Line::toned(Tone::Good, "Nothing would block the drain."));
            }
        }
    }
}
