//! The workloads that a drain would touch, as a table.

use std::cmp::Reverse;

use offramp_core::{policy::PodAction, text::count};

use crate::{
    check::{UnderDeadline, WorkloadForecast},
    terminal::{Line, Page, Tone},
};

const ROWS: usize = 15;

pub fn draw(workloads: &[WorkloadForecast], page: &mut Page) {
    let mut notable = Vec::from_iter(workloads);
    if notable.is_empty() {
        return;
    }
    notable.sort_by_key(|it| {
        (
            Reverse((it.refusal.is_some() || it.pods_without_room > 0, it.lowest_ready < it.ready)),
            it.lowest_ready,
        )
    });
    let row = |it: &&WorkloadForecast| {
        let tone = if it.lowest_ready == 0 && it.ready > 0 { Tone::Warning } else { Tone::Faint };
        vec![
            Line::from(format!("{} {}/{}", it.workload.kind, it.namespace, it.workload.name)),
            Line::from(it.ready.to_string()),
            Line::toned(tone, it.lowest_ready.to_string()),
            Line::from(notes(it).join("; ")),
        ]
    };
    page.gap()
        .table(&["WORKLOAD", "READY", "FEWEST READY", "HOW IT MOVES"], notable.iter().take(ROWS).map(row));
    if notable.len() > ROWS {
        page.text(format!("and {} more; `-o json` lists all", notable.len() - ROWS));
    }
}

fn notes(workload: &WorkloadForecast) -> Vec<String> {
    let WorkloadForecast { rule, action, order, pods_without_room, refusal, .. } = workload;
    let order = order.map(|order| format!(", order {order}")).unwrap_or_default();
    let treatment = match rule {
        Some(rule) => Some(format!("rule {rule}: {action:?}{order}")),
        None => (*action != PodAction::Auto).then(|| format!("annotated {action:?}")),
    };
    let room = (*pods_without_room > 0)
        .then(|| format!("no room on the other nodes for {}", count(*pods_without_room, "pod")));
    let others = [treatment, refusal.clone(), room].into_iter().flatten();
    let moves = match workload.under_deadline {
        Some(course) => under_deadline(workload, course),
        None => vec![verdict_in_words(workload)],
    };
    moves.into_iter().chain(others).collect()
}

fn verdict_in_words(workload: &WorkloadForecast) -> String {
    let WorkloadForecast { verdict, max_down, why, lowest_ready, refusal, .. } = workload;
    // One that a deadline alone takes down still moves at its pace until then.
    let is_down = *lowest_ready == 0 && workload.under_deadline.is_none_or(|it| !it.is_rushed);
    match (*verdict, max_down, why.filter(|_| refusal.is_none())) {
        ("Skip", ..) => "goes with the machine".into(),
        ("Evict", ..) => "evicted".into(),
        ("WaitForCompletion", ..) => "is waited for".into(),
        ("StartNewFirst", ..) => "new pod first".into(),
        ("NotRunAgain", ..) => {
            let then = match (workload.under_deadline.is_some(), workload.can_finish) {
                (false, false) => {
                    "it blocks a planned replacement, such as a roll; a scale-in or a spot interruption evicts it"
                }
                (false, true) => {
                    "it is waited for; a scale-in or a spot interruption evicts it at its deadline"
                }
                (true, false) => "it is evicted for good",
                (true, true) => "it is waited for until the deadline nears, then evicted for good",
            };
            format!("{}, so {then}", why.unwrap_or("nothing would run it again"))
        }
        (_, _, Some(why)) if is_down => format!("stops first: {why}"),
        (_, Some(down), _) => format!("{down} at a time"),
        (_, None, _) => "as its PDB allows".into(),
    }
}

fn under_deadline(workload: &WorkloadForecast, course: UnderDeadline) -> Vec<String> {
    if course.is_undrained {
        return vec!["goes with the machine".into()];
    }
    let overlapped = if workload.verdict == "Paced" { course.overlapped } else { 0 };
    let pods = |number, what| (number > 0).then(|| format!("{} {what}", count(number, "pod")));
    let harm = [pods(course.deleted, "deleted past a PDB"), pods(course.lost, "lost with the machine")];
    // That verdict's wording already mentions the deadline.
    let is_rushed =
        course.is_rushed && workload.verdict != "NotRunAgain" && course.deleted + course.lost == 0;
    let notes = [
        Some(verdict_in_words(workload)),
        (overlapped > 0).then(|| format!("new pod first for {overlapped}")),
        is_rushed.then(|| "evicted when the wait runs out".to_owned()),
    ];
    notes.into_iter().chain(harm).flatten().collect()
}
