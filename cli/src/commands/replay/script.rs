//! The events of a replay, parsed and in the order of their times.

use std::collections::BTreeSet;

use offramp_core::{
    InstanceId, Timestamp,
    aws::notice::{self, HookNotice, Malformed, Notice, NoticeKind, Parsed},
    kubernetes::Node,
    text::some_of,
};

use serde_json::json;

use crate::{
    check::groups,
    exit::Problem,
    input::{
        events::InputEvent,
        names::{full_node_name, names_of},
        samples::SAMPLES,
        snapshot::Snapshot,
    },
};

/// The group that the samples name.
pub const USUAL_GROUP: &str = "workers";
const MAX_INSTANCES: usize = 200;
/// When a replay starts if no event has a time: that of the samples, 2026-05-12T09:30:00Z.
const USUAL_START: Timestamp = Timestamp::constant(1_778_578_200, 0);
/// A time later than any real event, 2150-01-01, which marks a notice that had no time.
const UNDATED: Timestamp = Timestamp::constant(5_680_281_600, 0);

pub struct Script {
    pub start: Timestamp,
    pub cues: Vec<Cue>,
}

pub struct Cue {
    pub event: InputEvent,
    pub at: Timestamp,
    pub parsed: Result<Parsed, Malformed>,
}

impl Cue {
    pub fn notices(&self) -> &[Notice] {
        match &self.parsed {
            Ok(Parsed::Notices(notices)) => notices,
            _ => &[],
        }
    }
}

impl Script {
    /// Parses and orders the events. An event with no time arrives with the one before it.
    pub fn of(events: Vec<InputEvent>) -> Result<Self, Problem> {
        let time_of = |event: &InputEvent| match notice::parse(&event.body, UNDATED) {
            Ok(Parsed::Notices(notices)) => {
                notices.first().map(|notice| notice.at).filter(|at| *at < UNDATED)
            }
            _ => None,
        };
        let times: Vec<_> = events.iter().map(time_of).collect();
        let start = times.iter().flatten().min().copied().unwrap_or(USUAL_START);
        let mut at = start;
        let cue = |(event, time): (InputEvent, Option<Timestamp>)| {
            at = time.unwrap_or(at);
            Cue { parsed: notice::parse(&event.body, at), event, at }
        };
        let mut script = Self { start, cues: events.into_iter().zip(times).map(cue).collect() };
        script.cues.sort_by_key(|cue| cue.at);
        match script.instances().len() {
            0..=MAX_INSTANCES => Ok(script),
            count => Err(Problem::misuse(
                format!("the events name {count} instances, and the limit is {MAX_INSTANCES}"),
                "replay them in parts",
            )),
        }
    }

    pub fn notices(&self) -> impl Iterator<Item = &Notice> {
        self.cues.iter().flat_map(Cue::notices)
    }

    pub fn hooks(&self) -> impl Iterator<Item = (&InstanceId, &HookNotice)> {
        self.notices().filter_map(|notice| match &notice.kind {
            NoticeKind::Hook(hook) => Some((&notice.instance, hook)),
            _ => None,
        })
    }

    pub fn instances(&self) -> BTreeSet<&InstanceId> {
        self.notices().map(|notice| &notice.instance).collect()
    }

    /// Points the events at a node of the snapshot. Samples go to its busiest node unless `node` is given.
    pub fn aimed_at(self, snapshot: &Snapshot, node: Option<&str>) -> Result<Self, Problem> {
        let nodes = || snapshot.nodes.iter().filter(|node| node.instance.is_some());
        if nodes().next().is_none() {
            let cause = "the snapshot has no node with an EC2 instance in its spec.providerID";
            return Err(Problem::misuse(cause, format!("make it with: {}", crate::input::snapshot::COMMAND)));
        }
        let named = self.instances();
        let Some(first) = named.first().map(|id| id.to_string()) else { return Ok(self) };
        let choices = format!("give --node one of {}", some_of(nodes().map(|node| &node.name)));
        let is_sample = |cue: &Cue| SAMPLES.iter().any(|sample| sample.body == cue.event.body);
        let target = match node {
            Some(name) => {
                let name = full_node_name(name, nodes().flat_map(names_of))?;
                nodes().find(|node| names_of(node).any(|own| own == name))
            }
            None if nodes().flat_map(|node| &node.instance).any(|id| named.contains(id)) => None,
            None if self.cues.iter().all(is_sample) => busiest(snapshot),
            None => {
                return Err(Problem::misuse(
                    format!("the snapshot has no node of {}", some_of(named)),
                    choices,
                ));
            }
        };
        let target =
            target.or_else(|| nodes().find(|node| node.instance.iter().any(|id| named.contains(id))));
        let Some((node, id)) = target.and_then(|node| Some((node, node.instance.as_ref()?))) else {
            return Ok(self);
        };
        let is_named = named.contains(id);
        let aimed = |cue: Cue| {
            let mut body = cue.event.body.clone();
            // A sample's group is made up, and must not take the node out of its own.
            if let Some(group) = groups::names(node).next().filter(|_| is_sample(&cue)) {
                body = body.replace(&json!(USUAL_GROUP).to_string(), &json!(group).to_string());
            }
            InputEvent { body: if is_named { body } else { body.replace(&first, id.as_str()) }, ..cue.event }
        };
        Self::of(self.cues.into_iter().map(aimed).collect())
    }
}

fn busiest(snapshot: &Snapshot) -> Option<&Node> {
    let mut hosts: Vec<_> =
        snapshot.pods.iter().filter(|pod| pod.must_leave()).flat_map(|pod| &pod.node).collect();
    hosts.sort();
    let load = |name: &String| {
        hosts.partition_point(|host| *host <= name) - hosts.partition_point(|host| *host < name)
    };
    snapshot.nodes.iter().filter(|node| !node.is_out_of_scope()).rev().max_by_key(|node| load(&node.name))
}
