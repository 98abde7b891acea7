//! Before each round of evictions, looks at the workloads of the node's pods and says which pods stay for now.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};

use super::verdicts::Owners;
use crate::{
    blocker::{Blocker, Reason, Step},
    drain::{Candidate, EvictionPlanner, Pace, Verdict},
    minutes,
    objects::{Detached, Node, ObjectName, OwnerSpec, Pod, WorkloadRef},
    record::{Drain, Recovery},
    replicas::{Replicas, WarmUp},
    retire::{DrainTerms, Flow, Moves, Planner, caught},
    seconds,
};

const SURVEY_EVERY: SignedDuration = seconds(2);
/// Where pods are slow to list, surveys come less often, down to this.
const LONGEST_PAUSE: SignedDuration = seconds(8);
/// With less time than this from the notice to the deadline, one successor may not be able to wait for another.
const SHORT_NOTICE: SignedDuration = minutes(5);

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
    /// The version of each PDB, which may close and open again between two surveys.
    pdb_versions: BTreeMap<ObjectName, String>,
    /// Kept for one reconcile, but for Jobs, since each eviction spends a retry.
    pub owners: Owners,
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
        self.deadline().is_some_and(|it| it.at < it.noticed_at + SHORT_NOTICE)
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
        let pdbs = self.seen.pods.pdbs();
        // The successor that has opened a PDB may not serve yet. A PDB that is gone, or unread, holds no pod back.
        let has_opened =
            pdbs.iter().any(|it| it.allowed > 0 && Some(&it.version) != last.pdb_versions.get(&it.name))
                || last.pdb_versions.keys().any(|name| pdbs.iter().all(|pdb| pdb.name != *name));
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
        survey.pdb_versions =
            self.seen.pods.pdbs().iter().map(|pdb| (pdb.name.clone(), pdb.version.clone())).collect();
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
        let mut known = self.cursor.scratch.drain.survey.owners.clone();
        known.retain(|owner, _| owner.kind != "Job");
        let owners = self.read_owners(pods, known)?;
        survey.owners.clone_from(&owners);
        // Only a Deployment's volumes have a part in a verdict.
        let volumes =
            self.read_lasting_volumes(pods.iter().copied().filter(|pod| pod.deployment().is_some()))?;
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

    pub(super) fn drain(&self) -> Drain {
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
}
