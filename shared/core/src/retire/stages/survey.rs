//! Before each round of evictions, looks at the workloads of the node's pods and says which pods stay for now.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};

use super::verdicts::Owners;
use crate::{
    blocker::{Blocker, Reason, Step},
    drain::{Candidate, EvictionPlanner, Pace, Turn, Turns, Verdict},
    minutes,
    node_changes::Outlook,
    objects::{Detached, Node, ObjectName, OwnerSpec, Pod, WorkloadRef},
    record::{Drain, Recovery},
    replicas::{Replicas, WarmUp},
    retire::{DrainTerms, Flow, Moves, Need, Planner, Wait, caught},
    seconds,
};

const SURVEY_EVERY: SignedDuration = seconds(2);
/// Where pods are slow to list, surveys come less often, down to this.
const LONGEST_PAUSE: SignedDuration = seconds(8);
/// With less time than this from the notice to the deadline, one successor may not be able to wait for another.
const SHORT_NOTICE: SignedDuration = minutes(5);
/// Of a workload on more nodes, only the cordoned ones are looked up.
const NODES_READ_BY_NAME: usize = 8;

/// What the latest survey has found. The maps of pods go by UID.
#[derive(Debug, Clone, Default)]
pub(super) struct Survey {
    pub due_at: Timestamp,
    /// When a pod that is waited for begins to serve or settles.
    pub changes_at: Option<Timestamp>,
    /// The pods that stay for now.
    pub kept: BTreeMap<String, Blocker>,
    /// The pods to take from their ReplicaSets or, with `None`, to put back.
    pub detachments: Vec<(Pod, Option<Detached>)>,
    verdicts: BTreeMap<String, Verdict>,
    /// The pods whose order had come.
    judged: BTreeSet<String>,
    /// How many evictions each PDB allowed.
    allowed: BTreeMap<ObjectName, u32>,
    /// Kept for one reconcile.
    owners: Owners,
}

impl Survey {
    /// No successor will open its PDB.
    pub fn needs_remedy(&self, pod: &Pod, terms: DrainTerms) -> bool {
        terms.assists() || matches!(self.verdicts.get(&pod.uid), Some(Verdict::Paced { .. }))
    }
}

/// One workload of the node's pods.
pub(super) struct Workload<'a> {
    pub owner: &'a OwnerSpec,
    pub warm_up: WarmUp,
    pub size: u32,
    /// Without the pods of this node that cannot be counted on.
    pub replicas: Replicas<'a>,
    pub candidates: Vec<Candidate<'a>>,
}

impl<'a> Planner<'a> {
    pub(super) fn is_hurried(&self) -> bool {
        self.status().involuntary_deadline().is_some_and(|it| it.at < it.noticed_at + SHORT_NOTICE)
    }

    /// A pod that has no verdict is taken for lost, unless a workload replaces it.
    pub(super) fn is_lost_if_stopped(&self, pod: &Pod) -> bool {
        match self.cursor.scratch.drain.survey.verdicts.get(&pod.uid) {
            Some(verdict) => matches!(verdict, Verdict::NotRunAgain { .. }),
            None => pod.workload().is_none(),
        }
    }

    /// The pods that have yet to be told to stop, and the UIDs of those that no rule or annotation holds back.
    fn pods_to_survey(&self, terms: DrainTerms) -> (Vec<&'a Pod>, BTreeSet<String>) {
        let mut pods = if terms.moves == Moves::AllPods { self.waited_for(terms) } else { Vec::new() };
        let kept = &BTreeMap::new();
        let due = self.eviction_planner(&pods, terms, |planner| {
            EvictionPlanner { kept, ..planner }
                .due()
                .filter(|pod| !pod.is_terminating())
                .map(|pod| pod.uid.clone())
                .collect()
        });
        pods.retain(|pod| !pod.is_terminating());
        (pods, due)
    }

    pub(super) fn needs_survey(&self, terms: DrainTerms) -> bool {
        let ((pods, due), last) = (self.pods_to_survey(terms), &self.cursor.scratch.drain.survey);
        // The successor that has opened a PDB may not serve yet.
        let has_opened =
            self.seen.pods.pdbs().iter().any(|pdb| Some(&pdb.allowed) > last.allowed.get(&pdb.name));
        !due.is_subset(&last.judged) || (!pods.is_empty() && (has_opened || self.now >= last.due_at))
    }

    /// Returns whether it has noted a workload that must be stored before any of its pods is evicted.
    pub(super) fn survey(&mut self, node: &Node, terms: DrainTerms, began_at: Timestamp) -> Flow<bool> {
        // The same answers must fit each time that this is asked again, so the clock stands still meanwhile.
        let now = std::mem::replace(&mut self.now, began_at);
        let found = self.look_at_workloads(node, terms);
        self.now = now;
        let (mut survey, recovery) = found?;
        let by_pace = now + (now.duration_since(began_at) * 4).clamp(SURVEY_EVERY, LONGEST_PAUSE);
        survey.due_at = survey.changes_at.map_or(by_pace, |at| at.clamp(now + seconds(1) / 5, by_pace));
        survey.allowed = self.seen.pods.pdbs().iter().map(|pdb| (pdb.name.clone(), pdb.allowed)).collect();
        self.cursor.scratch.drain.survey = Arc::new(survey);
        let before = std::mem::replace(&mut self.record.status.recovery, recovery);
        Ok(terms.may_back_out
            && self.status().recovery.workloads.iter().any(|noted| !before.workloads.contains(noted)))
    }

    fn look_at_workloads(&mut self, node: &Node, terms: DrainTerms) -> Flow<(Survey, Recovery)> {
        let ((pods, judged), mut recovery) = (self.pods_to_survey(terms), self.status().recovery.clone());
        let mut survey = Survey { judged, ..Survey::default() };
        match caught(self.judge_pods(&pods, node, terms, &mut survey, &mut recovery))? {
            Ok(()) => Ok((survey, recovery)),
            Err(error) if terms.may_back_out => Err(error.into()),
            // What is not known allows nothing. These holds too end in time for a deadline.
            Err(error) => {
                let unknown =
                    |pod: &&Pod| Blocker { pod: Some(pod.name.clone()), ..Blocker::by_error(&error) };
                survey.kept = pods.iter().map(|pod| (pod.uid.clone(), unknown(pod))).collect();
                survey.detachments.clear();
                Ok((survey, self.status().recovery.clone()))
            }
        }
    }

    fn judge_pods(
        &mut self,
        pods: &[&Pod],
        node: &Node,
        terms: DrainTerms,
        survey: &mut Survey,
        recovery: &mut Recovery,
    ) -> Flow {
        let rules = self.seen.rules_for_pods()?;
        let owners = self.read_owners(pods, self.cursor.scratch.drain.survey.owners.clone())?;
        survey.owners.clone_from(&owners);
        let volumes = self.read_volumes_of_deployments(pods)?;
        let mut here = BTreeMap::<WorkloadRef, Vec<&Pod>>::new();
        for pod in pods {
            match pod.workload() {
                Some(workload) => here.entry(workload).or_default().push(pod),
                None => {
                    _ = survey.verdicts.insert(pod.uid.clone(), self.verdict(pod, pods, &owners, 1, volumes))
                }
            }
        }
        self.keep_what_would_be_lost(pods, terms, survey)?;

        let unknown = OwnerSpec::default();
        let owner_of = |workload: &WorkloadRef| owners.get(workload).unwrap_or(&unknown);
        // Where nothing is owed to a workload, its other pods need not be read.
        here.retain(|workload, its| {
            let goes_freely = |pod: &&Pod| {
                let Some(size) = owner_of(workload).replicas else { return false };
                let verdict = self.verdict(pod, &[], &owners, size, volumes);
                matches!(verdict, Verdict::Paced { pace: Pace::AtMost(down), .. } if down >= size)
                    && (size < 2 || rules.drain.settle_time.0.is_zero())
                    && pod.detached.is_none()
            };
            terms.may_back_out || !its.iter().all(goes_freely)
        });
        let moved = recovery.workloads.iter().filter(|_| terms.may_back_out).map(|noted| &noted.workload);
        let all = self.read_replicas(here.keys().chain(moved).cloned().collect(), &owners)?;
        let mut workloads = Vec::new();
        for (workload, its) in &here {
            let (owner, noted) =
                (owner_of(workload), recovery.workloads.iter().find(|noted| noted.workload == *workload));
            let replicas =
                Replicas::of(workload, all.iter().filter(|pod| self.can_count_on(pod, node, terms)));
            let had = noted.map_or(0, |noted| noted.ready).max(replicas.attached().count() as u32);
            let size = owner.replicas.unwrap_or(had);
            let mut candidates = Vec::new();
            for watched in its {
                let verdict = self.verdict(watched, &[], &owners, size, volumes);
                survey.verdicts.insert(watched.uid.clone(), verdict);
                let pod =
                    replicas.iter().find(|pod| pod.uid == watched.uid && survey.judged.contains(&pod.uid));
                candidates.extend(pod.map(|pod| Candidate { pod, verdict, pdb: self.pdb_of(pod) }));
            }
            workloads.push(Workload { owner, warm_up: WarmUp::of(owner, rules), size, replicas, candidates });
        }
        self.take_turns(&workloads, all, node, terms, survey)?;
        self.track_recovery(recovery, pods, all, &owners, terms)
    }

    fn drain(&self) -> Drain {
        self.status().drain.clone().unwrap_or(Drain::begin(self.now))
    }

    /// Not if it goes with this machine, has come back to it, or is being told to stop whatever its workload needs.
    fn can_count_on(&self, pod: &Pod, node: &Node, terms: DrainTerms) -> bool {
        pod.node.as_ref() != Some(&node.name)
            || (self.must_move(pod)
                && !self.status().drain.as_ref().is_some_and(|drain| drain.is_latecomer(pod))
                && !self.seen.failed_evictions.get(&pod.uid).is_some_and(|call| call.in_flight)
                && self
                    .eviction_planner(&[], terms, |it| it.holds_end_at(pod).is_none_or(|at| self.now < at)))
    }

    /// A drain that cannot back out waits only for a pod that can finish, and not for a stream of them.
    fn keep_what_would_be_lost(&mut self, pods: &[&Pod], terms: DrainTerms, survey: &mut Survey) -> Flow {
        let drain = self.drain();
        let limit = drain.progress_at + self.seen.limits().drain.give_up_after.0;
        for pod in pods {
            let Some(&Verdict::NotRunAgain { why, can_finish }) = survey.verdicts.get(&pod.uid) else {
                continue;
            };
            let lasting = Blocker::on(pod, Reason::NotRunAgain).about(why);
            let completing = Blocker::on(pod, Reason::PodCompleting).about(why);
            let blocker = match (terms.may_back_out, can_finish) {
                (true, true) if self.now >= limit => return self.give_up(&lasting.to_string()),
                (true, true) => completing.then(Step::GiveUp, limit),
                (true, false) => lasting,
                (false, true) if !drain.is_latecomer(pod) => completing,
                (false, _) => continue,
            };
            survey.kept.insert(pod.uid.clone(), blocker);
        }
        Ok(())
    }

    fn take_turns(
        &mut self,
        workloads: &[Workload<'_>],
        all: &[Pod],
        node: &Node,
        terms: DrainTerms,
        survey: &mut Survey,
    ) -> Flow {
        let outlooks = self.read_outlooks(workloads, node, terms)?;
        let last_target_of = self.cursor.scratch.drain.last_target_of.clone();
        let turns_of = |workload: &Workload<'_>| {
            let turns = self.turns(workload, node, &outlooks);
            if last_target_of.is_some() {
                turns.while_all_stay(&workload.candidates)
            } else {
                turns.of(&workload.candidates)
            }
        };
        let all_turns: Vec<_> = workloads.iter().map(turns_of).collect();
        let is_unproven =
            terms.may_back_out && self.is_new_node_unproven(workloads, &all_turns, all, &survey.owners);
        for (workload, turns) in workloads.iter().zip(all_turns) {
            let helps_until =
                if terms.may_back_out { None } else { Some(self.waiting_helps_until(workload)?) };
            for (candidate, turn) in workload.candidates.iter().zip(turns) {
                let (pod, now) = (candidate.pod, self.now);
                let stops_first = matches!(candidate.verdict, Verdict::Paced { stops_first: Some(_), .. });
                let waiting = match workload.replicas.failure() {
                    Some(why) => Blocker::on(pod, Reason::LastReadyPod).about(why),
                    None if let Some(group) = &last_target_of => {
                        Blocker::on(pod, Reason::LastHealthyTarget).about(group)
                    }
                    None => Blocker::on(pod, Reason::ReplicaStarting),
                };
                let blocker = match turn {
                    _ if helps_until.is_some_and(|at| now >= at) => continue,
                    Turn::Go if terms.may_back_out && self.lacks_role_for_its_rule(pod, workload.owner) => {
                        Some(
                            Blocker::on(pod, Reason::StartNewFirstRefused)
                                .about("its Deployment cannot be read"),
                        )
                    }
                    Turn::Go if stops_first && is_unproven && pod.ready => {
                        Some(Blocker::on(pod, Reason::NewNodeUnproven))
                    }
                    Turn::Go => None,
                    Turn::StartSuccessor | Turn::Wait => Some(waiting.then_if(Step::Evict, helps_until)),
                };
                survey.kept.extend(blocker.map(|blocker| (pod.uid.clone(), blocker)));
                let ready_before = (turn == Turn::StartSuccessor)
                    .then(|| self.turns(workload, node, &outlooks).serving_before());
                survey.detachments.extend(self.detachment(candidate, workload, ready_before)?);
            }
        }
        let changes = survey.owners.iter().filter_map(|(workload, owner)| {
            Replicas::of(workload, all).next_change(WarmUp::of(owner, self.seen.limits()), self.now)
        });
        survey.changes_at = changes.min().filter(|_| !survey.kept.is_empty());
        Ok(())
    }

    fn turns<'t>(
        &self,
        workload: &'t Workload<'t>,
        node: &'t Node,
        outlooks: &'t BTreeMap<String, Outlook>,
    ) -> Turns<'t> {
        let outlook = if self.status().is_interrupted() { Outlook::Interrupted } else { Outlook::Retiring };
        Turns {
            replicas: &workload.replicas,
            owner: workload.owner,
            size: workload.size,
            warm_up: workload.warm_up,
            node: (outlook, &node.name),
            outlooks,
            cordoned_at: self.status().drain.as_ref().map_or(self.now, |drain| drain.started_at),
            is_hurried: self.is_hurried(),
            now: self.now,
        }
    }

    /// The other nodes of those workloads that would lose a pod if all of them lasted.
    fn read_outlooks(
        &self,
        workloads: &[Workload<'_>],
        node: &Node,
        terms: DrainTerms,
    ) -> Flow<BTreeMap<String, Outlook>> {
        let (mut names, mut with_cordoned, mut takes_unready) = (BTreeSet::new(), false, false);
        for workload in workloads {
            let turns = self.turns(workload, node, &BTreeMap::new()).of(&workload.candidates);
            let going = || workload.candidates.iter().zip(&turns).filter(|(_, turn)| **turn == Turn::Go);
            takes_unready |= terms.may_back_out && going().any(|(it, _)| !it.pod.ready);
            if going().any(|(it, _)| it.pod.ready) {
                let others: BTreeSet<_> = workload
                    .replicas
                    .ready()
                    .filter_map(|pod| pod.node.clone())
                    .filter(|name| *name != node.name)
                    .collect();
                with_cordoned |= others.len() > NODES_READ_BY_NAME;
                names.extend(others.into_iter().take(NODES_READ_BY_NAME));
            }
        }
        names.extend(takes_unready.then(|| node.name.clone()));
        if names.is_empty() {
            return Ok(BTreeMap::new());
        }
        let nodes = self.read::<Vec<Node>>(Need::NodesNamed { names: names.clone(), with_cordoned })?;
        // Its pods are unready only because the node is, which the next reconcile will see.
        if node.is_ready() && nodes.iter().any(|fresh| fresh.name == node.name && !fresh.is_ready()) {
            return Wait::Again.end();
        }
        let gone = names.into_iter().map(|name| (name, Outlook::Uncertain));
        Ok(gone.chain(nodes.iter().map(|node| (node.name.clone(), Outlook::of(node)))).collect())
    }

    /// Pods that can be moved at no risk are on their way, and none has settled where the others would go.
    fn is_new_node_unproven(
        &self,
        workloads: &[Workload<'_>],
        turns: &[Vec<Turn>],
        all: &[Pod],
        owners: &Owners,
    ) -> bool {
        let (began_at, surge) = (self.drain().started_at, self.status().surge.as_ref());
        let new_node = surge.and_then(|surge| surge.replacement()).map(|it| &it.node);
        let is_setting_out = |(candidate, turn): (&Candidate<'_>, &Turn)| {
            let is_held = candidate.pdb.is_some_and(|pdb| pdb.allowed == 0)
                || self.seen.failed_evictions.contains_key(&candidate.pod.uid);
            let overlaps = !matches!(candidate.verdict, Verdict::Paced { stops_first: Some(_), .. });
            *turn == Turn::StartSuccessor
                || (*turn == Turn::Go && overlaps && candidate.pod.ready && !is_held)
        };
        let mut is_under_way = workloads
            .iter()
            .zip(turns)
            .any(|(it, turns)| it.candidates.iter().zip(turns).any(is_setting_out));
        let was_serving = |workload: &WorkloadRef| {
            self.status().recovery.workloads.iter().any(|it| it.workload == *workload)
        };
        for (workload, owner) in owners.iter().filter(|(it, owner)| owner.max_surge() > 0 && was_serving(it))
        {
            let (warm_up, replicas) = (WarmUp::of(owner, self.seen.limits()), Replicas::of(workload, all));
            for pod in replicas.iter().filter(|pod| pod.is_made_since(began_at)) {
                let has_settled = warm_up.has_settled(pod, self.now);
                if has_settled && new_node.is_none_or(|name| pod.node.as_ref() == Some(name)) {
                    return false;
                }
                is_under_way |= !has_settled && self.now < began_at + self.recovery_patience();
            }
        }
        is_under_way
    }

    /// A successor that has not come by then is not coming. Nor is one that no node is left for, or that keeps
    /// landing on this node.
    fn waiting_helps_until(&self, Workload { replicas, warm_up, .. }: &Workload<'_>) -> Flow<Timestamp> {
        let drain = self.drain();
        let unsettled = || replicas.attached().filter(|pod| !warm_up.has_settled(pod, self.now));
        let since =
            unsettled().map(|pod| pod.created_at.max(drain.started_at)).min().unwrap_or(drain.progress_at);
        let is_scaled_to_zero = self.seen.group().is_some_and(|group| group.desired == 0)
            && unsettled().any(|pod| pod.unschedulable.is_some())
            && !self.read::<Vec<Node>>(Need::Nodes)?.iter().any(|node| Outlook::of(node) == Outlook::Lasting);
        let is_returning = |pod: &Pod| {
            drain.keeps_returning(pod).is_some() && replicas.iter().any(|it| it.workload() == pod.workload())
        };
        Ok(if is_scaled_to_zero || self.seen.pods.iter().any(is_returning) {
            since.min(self.now)
        } else {
            since + self.recovery_patience() + warm_up.min_ready + warm_up.settle_time
        })
    }
}
