//! Which of one workload's pods on a node may go now, given where its other pods are.
//!
//! Drains do not talk to each other. They rank their nodes in the same way, interrupted ones first and then by name, and
//! each leaves the workload's spare pods to the nodes before it. A node that could not be marked comes last, since the
//! others do not know of its drain.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};

use super::{Pace, Verdict};
use crate::{
    drain::replicas::{Replicas, WarmUp},
    kubernetes::{OwnerSpec, Pdb, Pod, node_changes::Outlook},
    minutes, seconds,
};

/// How soon an eviction is visible, even behind an admission webhook that takes its default timeout of 10 s.
const EVICTION_SHOWS_WITHIN: SignedDuration = seconds(12);
/// The same under a short notice, for a pod whose successor can start only once it has stopped.
const EVICTION_SHOWS_IN_A_HURRY: SignedDuration = seconds(4);
/// How long a drain has to use its turn. That is more than it sleeps, so one that takes longer is blocked.
const TURN_USED_FOR: SignedDuration = seconds(16);
/// The length of a turn, with time for its evictions to show. All drains must agree on it, hurried or not.
const TURN_LAPSES_AFTER: SignedDuration = TURN_USED_FOR.saturating_add(EVICTION_SHOWS_WITHIN);
/// How long an unready pod counts as still starting.
const SLOW_START: SignedDuration = minutes(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    Go,
    /// It stays, and its successor is to be started.
    StartSuccessor,
    Wait,
}

/// A pod on the node whose place in the eviction order has been reached.
#[derive(Debug, Clone, Copy)]
pub struct Candidate<'a> {
    pub pod: &'a Pod,
    pub verdict: Verdict,
    pub pdb: Option<&'a Pdb>,
}

pub struct Turns<'a> {
    /// The workload's pods on all nodes. One that has come back to this node is no successor, and is left out.
    pub replicas: &'a Replicas<'a>,
    pub owner: &'a OwnerSpec,
    pub size: u32,
    pub warm_up: WarmUp,
    /// This node's rank among the draining nodes.
    pub node: (Outlook, &'a str),
    /// The other nodes' outlooks, by name. A missing one counts as `Lasting`.
    pub outlooks: &'a BTreeMap<String, Outlook>,
    /// When the node got its present rank.
    pub cordoned_at: Timestamp,
    /// There may be no time for one successor after another, so all are started at once.
    pub is_hurried: bool,
    pub now: Timestamp,
}

impl<'a> Turns<'a> {
    /// Returns each candidate's turn, in order.
    pub fn of(&self, candidates: &[Candidate<'_>]) -> Vec<Turn> {
        let mut queue: Vec<_> = candidates.iter().enumerate().collect();
        // A pod that its PDB holds for good must not keep the others behind it. Otherwise the order does not change, so
        // that an eviction that is still on its way is of a pod at the front.
        queue.sort_by_key(|(_, Candidate { pod, pdb, .. })| {
            let is_stuck = pod.detached.is_none() && pdb.is_some_and(Pdb::never_allows);
            (is_stuck, self.serves(pod), pod.created_at, &pod.uid)
        });
        let (mut turns, mut going) = (vec![Turn::Go; candidates.len()], BTreeSet::new());
        let mut detached = self.replicas.iter().filter(|pod| pod.detached.is_some()).count() as u32;
        for (index, candidate) in queue.into_iter().filter(|(_, it)| it.pod.ready) {
            let pod = candidate.pod;
            let may_go =
                self.has_one_to_spare(candidate, going.len() as u32) && self.is_outlasted(candidate, &going);
            turns[index] = if self.wants_successor(candidate, may_go, going.len() as u32, detached) {
                detached += 1;
                Turn::StartSuccessor
            } else if may_go {
                going.insert(pod.uid.as_str());
                Turn::Go
            } else {
                Turn::Wait
            };
        }
        turns
    }

    /// Returns the turns while the node is a load balancer's last healthy target. With `externalTrafficPolicy: Local`
    /// only a node that runs a pod is healthy, so a workload that runs nowhere else gets a successor.
    pub fn while_all_stay(&self, candidates: &[Candidate<'_>]) -> Vec<Turn> {
        let mut needs_one =
            self.replicas.iter().all(|pod| pod.detached.is_none() && self.rank_of(pod) == self.node);
        let turn = |candidate: &Candidate<'_>| match candidate.verdict {
            _ if !candidate.pod.ready => Turn::Go,
            Verdict::Paced { stops_first: Some(_), .. } => Turn::Wait,
            _ if std::mem::take(&mut needs_one) => Turn::StartSuccessor,
            _ => Turn::Wait,
        };
        candidates.iter().map(turn).collect()
    }

    /// Returns how many pods the workload is to have serving again once a detached one has gone.
    pub fn serving_before(&self) -> u32 {
        let earlier = self.replicas.iter().filter_map(|pod| Some(pod.detached.as_ref()?.ready_before));
        earlier.fold(self.serving(), u32::min)
    }

    fn serves(&self, pod: &Pod) -> bool {
        self.warm_up.serves(pod, self.now)
    }

    fn outlook_of(&self, pod: &'a Pod) -> (Outlook, &'a str) {
        match pod.node.as_deref().unwrap_or_default() {
            name if name == self.node.1 => self.node,
            name => (self.outlooks.get(name).copied().unwrap_or(Outlook::Lasting), name),
        }
    }

    /// Returns the rank of the pod's node, as that node's own drain sees it.
    fn rank_of(&self, pod: &'a Pod) -> (Outlook, &'a str) {
        match self.outlook_of(pod) {
            (Outlook::Contested, name) => (Outlook::Retiring, name),
            rank => rank,
        }
    }

    /// Counts the serving pods. This node's count from when they are Ready, since those not yet serving go first.
    fn serving(&self) -> u32 {
        self.replicas.ready().filter(|pod| self.serves(pod) || self.rank_of(pod) == self.node).count() as u32
    }

    /// Returns the node of each Ready pod that another drain of ours is about to move.
    fn rivals(&self) -> impl Iterator<Item = (Outlook, &'a str)> {
        let ranks = self.replicas.ready().map(|pod| self.rank_of(pod));
        ranks.filter(|rank| rank.0 <= Outlook::Unmarked && *rank != self.node)
    }

    pub fn has_rivals(&self) -> bool {
        self.rivals().next().is_some()
    }

    /// Whether any eviction elsewhere that was decided on before this node's cordon is visible by now.
    fn is_cordon_known(&self, verdict: Verdict) -> bool {
        let loses_time = self.is_hurried && verdict.stops_first().is_some();
        self.now
            >= self.cordoned_at + if loses_time { EVICTION_SHOWS_IN_A_HURRY } else { EVICTION_SHOWS_WITHIN }
    }

    /// Returns when a pod last began to serve, or the time of the cordon if that is later.
    fn quiet_since(&self) -> Timestamp {
        self.replicas
            .iter()
            .filter_map(|pod| self.warm_up.serves_at(pod))
            .fold(self.cordoned_at, Timestamp::max)
    }

    /// Returns how many pods on other nodes are to go first.
    fn ahead(&self) -> u32 {
        if self.now < self.quiet_since() + TURN_LAPSES_AFTER {
            return self.rivals().filter(|rank| *rank < self.node).count() as u32;
        }
        // The turn then rotates by the clock, since two drains may be unblocked at the same moment.
        let (others, slot) = (BTreeSet::from_iter(self.rivals()), TURN_LAPSES_AFTER.as_secs());
        let (second, place) = (self.now.as_second(), others.range(..self.node).count() as i64);
        let is_ours =
            second / slot % (others.len() as i64 + 1) == place && second % slot < TURN_USED_FOR.as_secs();
        if is_ours { 0 } else { self.rivals().count() as u32 }
    }

    /// Whether enough would still serve without this pod, and the `going` ones before it.
    fn has_one_to_spare(&self, &Candidate { pod, verdict, pdb }: &Candidate<'_>, going: u32) -> bool {
        let floor = match (verdict, pdb) {
            (Verdict::Paced { pace: Pace::AtMost(down), .. }, _) => self.size.saturating_sub(down),
            (Verdict::Paced { .. }, Some(pdb)) => return self.may_leave_it_to(pdb, going),
            _ => self.size,
        };
        // A workload that was short already is to be left no shorter.
        let floor = pod.detached.as_ref().map_or(floor, |was| floor.min(was.ready_before));
        let may_be_unseen =
            (self.has_rivals() || self.node.0 == Outlook::Unmarked) && !self.is_cordon_known(verdict);
        floor == 0 || (!may_be_unseen && self.serving() > floor + going + self.ahead())
    }

    /// Whether the PDB is protection enough. The API server holds all drains to it, but counts a successor from when
    /// it is Ready, which one that is starting may be by the time of the eviction.
    fn may_leave_it_to(&self, pdb: &Pdb, going: u32) -> bool {
        let serving = self.serving();
        let mut spare = pdb.allowed.saturating_sub(self.replicas.ready().count() as u32 - serving);
        // Its status may be older than the list of pods.
        if pdb.expected == self.size {
            spare = spare.min(serving.saturating_sub(pdb.desired_healthy));
        }
        // Another drain's eviction can be on its way for longer than a successor takes to be Ready.
        let is_steady =
            self.replicas.iter().count() as u32 == serving && (self.is_hurried || self.ahead() == 0);
        pdb.allowed == 0 || is_steady || going + self.ahead() < spare
    }

    /// Whether a settled pod will stay longer than this one, or the workload is too small to need one.
    fn is_outlasted(&self, &Candidate { pod, verdict, .. }: &Candidate<'_>, going: &BTreeSet<&str>) -> bool {
        let settles_at = |pod| self.warm_up.settles_at(pod).unwrap_or(Timestamp::MAX);
        let outlasts = |other: &'a Pod| {
            let lasts = match self.outlook_of(other) {
                (Outlook::Lasting, _) => true,
                (Outlook::Contested | Outlook::Uncertain, _) => false,
                rank if rank == self.node => other.uid != pod.uid && !going.contains(other.uid.as_str()),
                rank => rank > self.node && self.is_cordon_known(verdict),
            };
            lasts && settles_at(other) <= self.now.max(settles_at(pod))
        };
        let least = if verdict == Verdict::StartNewFirst { 1 } else { 2 };
        self.size < least || self.replicas.ready().any(outlasts)
    }

    fn wants_successor(&self, candidate: &Candidate<'_>, may_go: bool, going: u32, detached: u32) -> bool {
        let &Candidate { pod, verdict, pdb } = candidate;
        let has_surge_left = self.is_hurried || detached < self.owner.max_surge().max(1);
        match verdict {
            _ if pod.detached.is_some() || !has_surge_left => false,
            Verdict::StartNewFirst => !may_go && self.replicas.attached().count() as u32 <= self.size + going,
            Verdict::Paced { stops_first: None, .. } if self.is_hurried => {
                !may_go || pdb.is_some_and(|pdb| pdb.allowed <= going)
            }
            Verdict::Paced { stops_first: None, .. } => !may_go && going == 0 && self.is_at_a_standstill(),
            _ => false,
        }
    }

    /// Whether waiting is useless: what is missing was missing before the drain, or is on nodes that will not last.
    fn is_at_a_standstill(&self) -> bool {
        let is_on_its_way = |pod: &Pod| {
            !self.warm_up.has_settled(pod, self.now)
                && (pod.is_made_since(self.cordoned_at)
                    || (pod.trouble().is_none() && self.now < pod.created_at + SLOW_START))
        };
        self.now >= self.quiet_since() + TURN_LAPSES_AFTER
            && self.ahead() == 0
            && !self.replicas.iter().any(is_on_its_way)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        kubernetes::Detached,
        record::blocker::diagnosis::tests::{NOW, pdb, pod},
    };

    const ONE: Verdict = Verdict::Paced { pace: Pace::AtMost(1), stops_first: None };
    const STATEFUL: Verdict = Verdict::Paced { pace: Pace::AtMost(1), stops_first: Some("it is stateful") };
    const BY_PDB: Verdict = Verdict::Paced { pace: Pace::Pdb, stops_first: None };

    /// A word is a pod's node and its state: settled, `+` serving, `~` Ready, `-` starting, `!` long broken, `d`
    /// detached or `?` starting in place of one that the PDB still counts. Node `m` is this one. Offramp drains `a` and `z` too, someone else drains `x`, both drain `b` and `y`, and
    /// `o` lasts.
    fn turns(words: &str, size: u32, verdict: Verdict, second: i64, is_hurried: bool) -> String {
        let now = NOW + seconds(second);
        let described = |(index, word): (usize, &str)| {
            let (node, state) = word.split_at(1);
            let age =
                [("+", 10), ("~", 1), ("-", 0)].iter().find(|(it, _)| *it == state).map_or(9_000, |it| it.1);
            let was = || Detached {
                deployment: "web".into(),
                hash: "h".into(),
                replica_set_uid: "".into(),
                ready_before: size,
            };
            Pod {
                node: Some(node.into()),
                created_at: now - seconds(age),
                ready: !matches!(state, "-" | "!" | "?"),
                detached: (state == "d").then(was),
                ..pod(&index.to_string())
            }
        };
        let pods: Vec<_> = words.split(' ').enumerate().map(described).collect();
        let outlooks = [
            ("a", Outlook::Retiring),
            ("z", Outlook::Retiring),
            ("x", Outlook::Uncertain),
            ("b", Outlook::Contested),
            ("y", Outlook::Contested),
        ];
        let healthy = pods.iter().filter(|pod| pod.ready).count() + words.matches('?').count();
        let budget = pdb(size, healthy as u32, size - 1);
        let here = pods.iter().filter(|pod| pod.node.as_deref() == Some("m"));
        let candidates: Vec<_> =
            here.map(|pod| Candidate { pod, verdict, pdb: (verdict == BY_PDB).then_some(&budget) }).collect();
        let turns = Turns {
            replicas: &Replicas::of(&pods[0].workload().unwrap(), &pods),
            owner: &OwnerSpec::default(),
            size,
            warm_up: WarmUp { settle_time: seconds(30), ..WarmUp::default() },
            node: (Outlook::Retiring, "m"),
            outlooks: &outlooks.map(|(name, outlook)| (name.to_owned(), outlook)).into(),
            cordoned_at: NOW,
            is_hurried,
            now,
        };
        Vec::from_iter(turns.of(&candidates).iter().map(|turn| format!("{turn:?}"))).join(" ")
    }

    #[test]
    fn pods_go_one_by_one_as_their_successors_serve_and_the_last_once_one_has_settled() {
        for (pods, verdict, expected) in [
            ("m m m", ONE, "Go Wait Wait"),
            ("m m o-", ONE, "Wait Wait"),
            ("m m o~", ONE, "Wait Wait"),
            ("m m o+", ONE, "Go Wait"),
            ("m o+ o+", ONE, "Wait"),
            ("m o o+", ONE, "Go"),
            ("m m- m", ONE, "Wait Go Wait"),
            ("m m o~", BY_PDB, "Wait Wait"),
            ("m m o+", BY_PDB, "Go Wait"),
        ] {
            assert_eq!(turns(pods, 3, verdict, 15, false), expected, "{pods}");
        }
    }

    #[test]
    fn a_single_replica_stays_until_its_successor_has_settled() {
        for (pods, expected) in
            [("m", "StartSuccessor"), ("md o-", "Wait"), ("md o+", "Wait"), ("md x", "Wait"), ("md o", "Go")]
        {
            assert_eq!(turns(pods, 1, Verdict::StartNewFirst, 15, false), expected, "{pods}");
        }
        assert_eq!(turns("m", 1, STATEFUL, 0, false), "Go");
    }

    #[test]
    fn drains_take_turns_and_one_that_is_held_up_loses_its_turn() {
        for (pods, second, expected) in [
            ("m z o", 11, "Wait"),
            ("m z o", 12, "Go"),
            ("a m o", 12, "Wait"),
            ("a m o", 29, "Go"),
            ("m z o", 29, "Wait"),
            ("a m o", 45, "Wait"),
            ("m z o", 57, "Go"),
            ("m z z", 12, "Go"),
            ("a a m", 500, "Wait"),
            ("m x x", 500, "Wait"),
            ("b m o", 12, "Wait"),
            ("m y o", 11, "Wait"),
            ("m y o", 12, "Go"),
            ("m y y", 12, "Wait"),
        ] {
            assert_eq!(turns(pods, 3, STATEFUL, second, false), expected, "{pods} at {second}");
        }
    }

    #[test]
    fn a_pdb_is_not_trusted_with_two_drains_while_a_successor_could_reopen_it() {
        for (pods, expected) in
            [("m z o", "Go"), ("a m o", "Wait"), ("a m o o-", "Wait"), ("m z o o-", "Go"), ("m z o?", "Wait")]
        {
            assert_eq!(turns(pods, 3, BY_PDB, 15, false), expected, "{pods}");
        }
    }

    #[test]
    fn successors_start_early_in_a_hurry_and_where_waiting_would_change_nothing() {
        assert_eq!(turns("m m m", 3, ONE, 0, true), "Go StartSuccessor StartSuccessor");
        assert_eq!(turns("m m m", 3, BY_PDB, 0, true), "Go StartSuccessor StartSuccessor");
        assert_eq!(turns("m m m", 3, STATEFUL, 0, true), "Go Wait Wait");
        assert_eq!([3, 4].map(|second| turns("m z", 2, STATEFUL, second, true)), ["Wait", "Go"]);
        assert_eq!([11, 12].map(|second| turns("md z o-", 2, ONE, second, true)), ["Wait", "Go"]);
        for pods in ["m x x", "m o o!"] {
            assert_eq!([25, 30].map(|second| turns(pods, 3, ONE, second, false)), ["Wait", "StartSuccessor"]);
        }
        assert_eq!(turns("m o o-", 3, ONE, 500, false), "Wait");
    }
}
