//! How a roll would go: its stages and zones, what it waits for, and how long it takes.

use std::collections::{BTreeMap, BTreeSet};

use offramp_core::{
    CauseKind, Period, SignedDuration, Timestamp, minutes,
    policy::{RollStage, Rules, pause::Pause},
    roll::{RollSpec, stage_ends},
    text::count,
};
use serde::Serialize;

use crate::{
    terminal::{Line, Page, Tone, words::duration},
    views::pause::PauseView,
};

/// An estimate, not a measurement, for one node: a launch, a drain, and the workloads' recovery.
const A_NODE_TAKES: SignedDuration = minutes(6);
/// The part of that for which it holds a place in the budget, if its replacement boots ahead.
const A_DRAIN_TAKES: SignedDuration = minutes(2);

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Schedule {
    /// How many instances are replaced by the end of each stage. Empty without AWS access.
    stage_ends: Vec<usize>,
    /// The zones in order, if the roll goes by zone.
    zones: Vec<String>,
    gates: Vec<String>,
    /// The Pauses that hold the roll.
    pauses: Vec<PauseView>,
    /// How long the roll should take, with soaks but without waits for approvals, gates and windows.
    estimate: Option<Period>,
}

/// The instances to replace, according to AWS.
pub struct RollWork<'a> {
    pub instances: usize,
    pub at_once: usize,
    /// How many may be under way, with those that boot ahead.
    pub under_way: usize,
    /// How many of the instances each zone has.
    pub zones: &'a BTreeMap<String, usize>,
}

/// Returns how many instances go between one wait for all of them and the next: the canary, a stage or a zone.
pub fn steps(spec: &RollSpec, instances: usize, zones: &BTreeMap<String, usize>) -> Vec<usize> {
    let zone_ends = zones.values().filter(|_| spec.by_zone).scan(0, |end, size| {
        *end += size;
        Some(*end)
    });
    let ends = stage_ends(&spec.stages, instances).into_iter().chain(zone_ends);
    let ends = BTreeSet::from_iter(ends.chain([0, instances.min(1), instances]));
    ends.iter().zip(ends.iter().skip(1)).map(|(from, to)| to - from).collect()
}

/// Returns the most instances that run beyond the pool's size, if `under_way` replacements do at once. The nodes that
/// a stage has kept are still there when the next begins.
pub fn extra_instances(stages: &[RollStage], instances: usize, under_way: usize) -> usize {
    let (mut most, mut done, mut kept_before) = (0, 0, 0);
    for (end, index) in stage_ends(stages, instances).into_iter().chain([instances]).zip(0..) {
        let keeps = stages.get(index).is_some_and(|stage| stage.keeps_old(index as u32 + 1));
        let kept = if keeps { end - done } else { 0 };
        most = most.max(kept_before + kept.max(under_way.min(end - done)));
        (done, kept_before) = (end, kept);
    }
    most
}

impl Schedule {
    /// `pauses` are those that hold the roll.
    pub fn of<'a>(
        spec: &RollSpec,
        work: Option<RollWork<'_>>,
        rules: &Rules,
        pauses: impl Iterator<Item = &'a Pause>,
    ) -> Self {
        let gates = rules.gates.iter().filter(|gate| gate.causes.contains(&CauseKind::Roll));
        let mut schedule = Self {
            gates: gates.map(|gate| gate.name.clone()).collect(),
            pauses: pauses.map(PauseView::from).collect(),
            ..Self::default()
        };
        let Some(RollWork { instances, at_once, under_way, zones }) = work else { return schedule };
        schedule.stage_ends = stage_ends(&spec.stages, instances);
        schedule.zones.extend(zones.keys().filter(|_| spec.by_zone).cloned());
        let times = |time: SignedDuration, count: usize| {
            time.saturating_mul(i32::try_from(count).unwrap_or(i32::MAX))
        };
        let time_of = |step: usize| {
            let drains = times(A_DRAIN_TAKES, step.div_ceil(at_once.max(1)) - 1).saturating_add(A_NODE_TAKES);
            drains.max(times(A_NODE_TAKES, step.div_ceil(under_way.max(1))))
        };
        let work = steps(spec, instances, zones)
            .into_iter()
            .map(time_of)
            .fold(SignedDuration::ZERO, SignedDuration::saturating_add);
        let ends = [0].iter().chain(&schedule.stage_ends).zip(&schedule.stage_ends);
        let soaks =
            spec.stages.iter().zip(ends).filter(|(_, (from, to))| to > from).filter_map(|(it, _)| it.soak);
        schedule.estimate = Some(Period(soaks.fold(work, |sum, soak| sum.saturating_add(soak.0))));
        schedule
    }

    pub fn draw(&self, page: &mut Page, spec: &RollSpec, now: Timestamp) {
        let mut rows = Vec::from_iter((!spec.after.is_empty()).then(|| ("After", spec.after.join(", "))));
        for (index, stage) in spec.stages.iter().enumerate() {
            let size =
                self.stage_ends.get(index).map_or(stage.up_to.to_string(), |end| count(*end, "instance"));
            let ends = &self.stage_ends;
            let adds_none = index > 0 && ends.get(index).is_some_and(|end| ends.get(index - 1) == Some(end));
            let soak = match stage.soak {
                Some(_) if adds_none => ", with no soak since it adds no instance".to_owned(),
                Some(soak) => format!(", then a soak of {soak}"),
                None => String::new(),
            };
            let approval = if stage.approve { ", then your approval" } else { "" };
            let kept = if stage.keeps_old(index as u32 + 1) && stage.soak.is_some() && !adds_none {
                ". Its old nodes stay until the soak ends"
            } else {
                ""
            };
            rows.push(("Stage", format!("{}: up to {size}{soak}{approval}{kept}", index + 1)));
        }
        rows.extend((!self.zones.is_empty()).then(|| ("Zones", self.zones.join(", then "))));
        rows.extend((!self.gates.is_empty()).then(|| ("Gates", self.gates.join(", "))));
        let pace = duration(A_NODE_TAKES);
        rows.extend(self.estimate.map(|time| {
            ("Time", format!("about {} if a node takes {pace} and nothing holds it", duration(time.0)))
        }));
        if !rows.is_empty() || !self.pauses.is_empty() {
            page.gap();
        }
        for (name, text) in rows {
            page.hang(Line::toned(Tone::Faint, format!("  {name:<6}")), text);
        }
        self.pauses.iter().for_each(|pause| pause.draw(page, now));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kept_nodes_count_among_the_extra_instances() {
        let extra = |stages: &[&str]| {
            extra_instances(&Vec::from_iter(stages.iter().map(|it| it.parse().unwrap())), 100, 4)
        };
        assert_eq!(extra(&[]), 4);
        assert_eq!(extra(&["1,soak=1m"]), 5);
        assert_eq!(extra(&["25%,soak=1m"]), 29);
        assert_eq!(extra(&["25%,soak=1m,keep-old=false"]), 4);
        assert_eq!(extra(&["100%,soak=1m"]), 100);
    }
}
