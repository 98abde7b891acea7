//! A story as text: the setting, the timeline and a summary.

use offramp_core::{
    InstanceId,
    kubernetes::Pdb,
    record::{EntryKind, Outcome, Phase, blocker::Blocker},
    seconds,
    text::{count, some_of},
};
use offramp_sim::{Effect, PodChange};

use super::{
    services::SimulatedService,
    story::{InstanceResult, Reception, Story},
    timeline::Moment,
};
use crate::terminal::{Line, Page, Tone, words};

const ACTOR_WIDTH: usize = 13;
/// How much of an instance's id tells it from the others in the timeline.
const SHORT_ID: usize = 6;

pub fn draw(story: &Story, page: &mut Page) {
    let cluster = if story.from_snapshot { "a simulation of the snapshot" } else { "a simulated cluster" };
    page.heading(format!("Replaying {} on {cluster}", count(story.events.len(), "event")));
    if let [only] = &story.instances[..] {
        setting(only, page.gap());
        if story.from_snapshot || only.workloads.iter().any(|workload| workload.rule.is_some()) {
            crate::views::workloads::draw(&only.workloads, page);
        }
    }
    timeline(story, page.gap());
    summary(story, page.heading("Summary"));
}

fn setting(fate: &InstanceResult, page: &mut Page) {
    let label = |text| Line::toned(Tone::Faint, text).padded(10);
    let group = fate.group.as_ref().map(|group| format!(" in group {group}")).unwrap_or_default();
    page.hang(label("Instance"), format!("{}{group}", fate.instance));
    if let Some(node) = &fate.node {
        page.hang(label("Node"), format!("{node}, with {} to move", count(fate.pods.total, "pod")));
    }
    match &fate.pdbs[..] {
        [] => {}
        [only] => drop(page.hang(label("PDB"), terms(only))),
        several => drop(page.hang(label("PDBs"), some_of(several.iter().map(|pdb| &pdb.name)))),
    }
}

fn terms(pdb: &Pdb) -> String {
    let pods = count(pdb.expected as usize, "pod");
    format!("{} keeps {} of {pods} Ready", pdb.name, pdb.desired_healthy)
}

fn timeline(story: &Story, page: &mut Page) {
    let day = |at: jiff::Timestamp| at.strftime("%Y-%m-%d").to_string();
    let (mut last_day, mut last_time, mut last_actor) = (day(story.started_at), String::new(), "");
    // The line before already gives the cause, or the answer.
    let repeats =
        |m: &&Moment| m.kind == Some(EntryKind::CauseAdded) || m.is_effect_of(EntryKind::HookAnswered);
    let shown: Vec<_> = story.timeline.iter().filter(|moment| !repeats(moment)).collect();
    for (moment, text) in folded(&shown) {
        if day(moment.at) != last_day {
            last_day = day(moment.at);
            last_time.clear();
            page.gap().line(Line::toned(Tone::Faint, &last_day));
        }
        let time = words::clock(moment.at);
        let (is_new_time, is_new_actor) = (time != last_time, moment.actor != last_actor);
        let (actor_tone, tone) = tones(moment);
        let mut label = Line::toned(Tone::Faint, if is_new_time { &time } else { "" }).padded(10);
        let actor = if is_new_time || is_new_actor { moment.actor.as_str() } else { "" };
        label = label.join(Line::toned(actor_tone, actor).padded(ACTOR_WIDTH));
        if story.instances.len() > 1 {
            let id = moment.instance.as_ref().map(short).unwrap_or_default();
            label = label.join(Line::toned(Tone::Faint, id).padded(SHORT_ID + 3));
        }
        page.hang(label, Line::toned(tone, without_domains(moment, in_context(story, moment, text))));
        (last_time, last_actor) = (time, &moment.actor);
    }
}

/// Rewords a timeline entry, which stands alone in a record, so that the reason for backing out appears only once.
fn in_context(story: &Story, moment: &Moment, text: String) -> String {
    let has_undone = || story.timeline.iter().any(|it| it.instance == moment.instance && it.undoes());
    if let Some(reason) = moment.reason_to_give_up().filter(|_| has_undone()) {
        return format!("backing out: {reason}");
    }
    let fate = story.instances.iter().find(|fate| moment.instance.as_ref() == Some(&fate.instance));
    match fate.and_then(|fate| fate.failed_image.as_ref()) {
        Some(held) => text.replace(&held.problem(), &Blocker { detail: None, ..held.clone() }.problem()),
        None => text,
    }
}

fn short(instance: &InstanceId) -> String {
    let id = instance.as_str();
    format!("…{}", &id[id.len() - SHORT_ID..])
}

/// Returns the tones for a line's actor and for its text.
fn tones(moment: &Moment) -> (Tone, Tone) {
    use EntryKind::{Blocked, Drained, Finding, Forced, OutOfService, Warning};
    match moment.kind {
        Some(Drained) => (Tone::Accent, Tone::Good),
        Some(Blocked | Finding | Forced | OutOfService | Warning) => (Tone::Accent, Tone::Warning),
        Some(_) if moment.reason_to_give_up().is_some() => (Tone::Accent, Tone::Warning),
        Some(_) => (Tone::Accent, Tone::Plain),
        None if matches!(moment.effect, Some(Effect::PodFails(_))) => (Tone::Faint, Tone::Bad),
        None if moment.actor == Moment::EVENT => (Tone::Strong, Tone::Strong),
        None => (Tone::Faint, Tone::Faint),
    }
}

/// Shortens `ip-10-0-0-11.eu-west-1.compute.internal` to `ip-10-0-0-11`, except where it may be part of a command.
fn without_domains(moment: &Moment, text: String) -> String {
    if matches!(moment.kind, Some(EntryKind::Finding | EntryKind::Blocked)) {
        return text;
    }
    let is_node = |word: &str| word.starts_with("ip-") && word.ends_with(".internal");
    let words = text.split(' ').map(|word| word.split('.').next().filter(|_| is_node(word)).unwrap_or(word));
    words.collect::<Vec<_>>().join(" ")
}

/// Merges the lines of pods to which the same thing happens at the same time.
fn folded<'a>(timeline: &'a [&'a Moment]) -> impl Iterator<Item = (&'a Moment, String)> {
    let gist = |moment: &'a Moment| Some((moment.pod_change()?.1, moment.at, moment.instance.as_ref()));
    timeline.chunk_by(move |a, b| gist(a).is_some() && gist(a) == gist(b)).map(|run| {
        let Some((_, change)) = run[0].pod_change() else { return (run[0], run[0].message.clone()) };
        let pods = some_of(run.iter().filter_map(|moment| moment.pod_change()).map(|(pod, _)| pod));
        let (one, several) = match change {
            PodChange::Evicted => ("is evicted", "are evicted"),
            PodChange::Deleted => ("is deleted", "are deleted"),
            PodChange::Gone => ("is gone", "are gone"),
            PodChange::Killed => ("dies with its machine", "die with their machine"),
            PodChange::Ready => ("is Ready", "are Ready"),
        };
        (run[0], format!("{pods} {}", if run.len() == 1 { one } else { several }))
    })
}

fn summary(story: &Story, page: &mut Page) {
    page.table(
        &[],
        story
            .instances
            .iter()
            .map(|fate| vec![Line::from(format!("  {}", fate.instance)), ending(story, fate)]),
    );
    services(&story.services, page);
    let with = |result| story.events.iter().filter(move |event| event.result == result);
    for (result, word) in [(Reception::Handled, "handled"), (Reception::Ignored, "ignored")] {
        let number = with(result).count();
        if number > 0 && (result == Reception::Ignored || story.instances.is_empty()) {
            page.hang("  ", format!("{} {word}.", count(number, "event")));
        }
    }
    if story.has_malformed_events() {
        let number = count(with(Reception::Malformed).count(), "malformed event");
        let places = some_of(with(Reception::Malformed).map(|event| &event.source));
        page.hang("  ", Line::toned(Tone::Bad, number).join(format!(": {places}")));
    }
}

fn services(services: &[SimulatedService], page: &mut Page) {
    if services.is_empty() {
        return;
    }
    let down = some_of(services.iter().filter(|it| it.fewest_ready == 0).map(|it| &it.workload));
    let headline = match down.is_empty() {
        true => Line::toned(Tone::Good, "No service was down."),
        false => Line::toned(Tone::Bad, format!("Down for a time: {down}.")),
    };
    let lows = services.iter().map(|it| format!("{} of {} in {}", it.fewest_ready, it.ready, it.workload));
    page.hang("  ", headline.join(format!(" The fewest Ready pods at any moment were {}.", some_of(lows))));
}

fn ending(story: &Story, fate: &InstanceResult) -> Line {
    let has_backed_out = fate.gave_up && fate.phase == Some(Phase::Queued);
    let (word, tone) = match (fate.outcome, fate.phase) {
        (Some(outcome @ (Outcome::Drained | Outcome::Joined)), _) => (outcome.to_string(), Tone::Good),
        (Some(outcome @ (Outcome::Undrained | Outcome::Unrecovered | Outcome::NeverJoined)), _) => {
            (outcome.to_string(), Tone::Bad)
        }
        (Some(outcome @ (Outcome::Forced | Outcome::GaveUp)), _) => (outcome.to_string(), Tone::Warning),
        (Some(outcome), _) => (outcome.to_string(), Tone::Strong),
        (None, _) if has_backed_out => ("Backed out, and still running".to_owned(), Tone::Warning),
        (None, Some(phase)) => (format!("Still {phase}"), Tone::Warning),
        (None, None) => return Line::from("Left alone."),
    };
    let pods = &fate.pods;
    let ways = [
        (if has_backed_out { pods.stayed } else { 0 }, "stayed"),
        (pods.evicted, "evicted"),
        (pods.deleted, "deleted past a PDB"),
        (pods.lost, "lost with the machine"),
    ];
    let ways: Vec<_> =
        ways.iter().filter(|(n, _)| *n > 0).map(|(n, way)| format!("{} {way}", count(*n, "pod"))).collect();
    let took = fate.drain_seconds.filter(|_| fate.outcome == Some(Outcome::Drained));
    let took = took.map(|length| format!(" in {}", words::duration(seconds(length)))).unwrap_or_default();
    let own =
        story.timeline.iter().filter(|it| has_backed_out && it.instance.as_ref() == Some(&fate.instance));
    let failure = own.rev().find_map(|it| Some(without_domains(it, it.reason_to_give_up()?.to_owned())));
    let why = failure
        .or(fate.message.clone().filter(|_| ways.is_empty() || fate.outcome != Some(Outcome::Drained)));
    let facts: Vec<_> = why.into_iter().chain((!ways.is_empty()).then(|| ways.join(", "))).collect();
    let colon = if facts.is_empty() { "" } else { ": " };
    Line::toned(tone, word).join(format!("{took}{colon}{}.", facts.join("; ")))
}
