//! The one verdict on each pod: how any drain moves it, whatever the cause and wherever its siblings are.

use crate::{
    kubernetes::{OwnerSpec, Pdb, Pod, UpdateStrategy, Volume},
    policy::PodAction,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// It goes with the machine.
    Skip,
    /// It is no service's replica, and will be run again or may be lost.
    Evict,
    /// A rule or its annotation lets it finish, for `maxWait`.
    WaitForCompletion,
    /// Nothing would run it again, for this reason. No voluntary drain ends it, and others wait if it can finish.
    NotRunAgain { why: &'static str, can_finish: bool },
    /// It stays until its successor serves.
    StartNewFirst,
    /// It goes in turn with its workload's other pods. `stops_first` says why no successor can start beside it.
    Paced { pace: Pace, stops_first: Option<&'static str> },
}

impl Verdict {
    /// Returns why a replica has to stop before its successor can start, if it does.
    pub fn stops_first(self) -> Option<&'static str> {
        if let Self::Paced { stops_first, .. } = self { stops_first } else { None }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    /// As fast as its PDB allows.
    Pdb,
    /// No more than this many of the workload's pods may be down, over all nodes.
    AtMost(u32),
}

/// All that a verdict depends on.
#[derive(Debug, Clone, Copy)]
pub struct PodFacts<'a> {
    pub pod: &'a Pod,
    pub action: PodAction,
    pub owner: &'a OwnerSpec,
    /// How many pods its owner wants or, if that cannot be read, has had.
    pub replicas: u32,
    /// How many pods of its owner are on its node, itself included.
    pub on_node: u32,
    /// One of the PDBs that cover it.
    pub pdb: Option<&'a Pdb>,
    /// Any list that has the volumes of its claims.
    pub volumes: &'a [Volume],
    /// Starting a new pod first has been tried for its owner, and has failed.
    pub overlap_has_failed: bool,
}

impl PodFacts<'_> {
    pub fn verdict(&self) -> Verdict {
        match self.action {
            PodAction::Skip => Verdict::Skip,
            PodAction::WaitForCompletion => Verdict::WaitForCompletion,
            PodAction::Evict if self.pod.workload().is_none() => Verdict::Evict,
            _ if self.pod.workload().is_none() => self.without_workload(),
            _ => self.of_replica(),
        }
    }

    fn without_workload(&self) -> Verdict {
        let (pod, can_finish) = (self.pod, self.pod.runs_to_completion || self.pod.is_of_job());
        let why = match &pod.owner {
            None => "it has no controller",
            Some(_) if !pod.is_of_job() => "its controller runs it once",
            Some(_) if self.owner.spare_retries >= self.on_node => return Verdict::Evict,
            Some(_) => "its Job has no retry left",
        };
        Verdict::NotRunAgain { why, can_finish }
    }

    fn of_replica(&self) -> Verdict {
        let stops_first = self.overlap_objection();
        let is_pinned =
            self.pdb.is_some_and(|pdb| pdb.min_available.is_some() && pdb.desired_healthy >= self.replicas);
        let wants_successor = self.action == PodAction::StartNewFirst || self.replicas == 1 || is_pinned;
        if wants_successor && stops_first.is_none() {
            return Verdict::StartNewFirst;
        }
        let pace = if self.pdb.is_some() { Pace::Pdb } else { Pace::AtMost(self.max_unavailable().max(1)) };
        Verdict::Paced { pace, stops_first }
    }

    fn max_unavailable(&self) -> u32 {
        let is_stateful = self.pod.owner.as_ref().is_some_and(|owner| owner.kind == "StatefulSet");
        match self.owner.strategy {
            Some(UpdateStrategy::Recreate) => self.replicas,
            Some(UpdateStrategy::RollingUpdate { max_unavailable, .. }) => {
                max_unavailable.rounded_down(self.replicas as usize) as u32
            }
            None if is_stateful => 1,
            None => self.replicas / 4,
        }
    }

    /// Returns why no second copy is started while the pod runs. Only a rule or an annotation overrides what its owner
    /// or its PDB implies.
    fn overlap_objection(&self) -> Option<&'static str> {
        let is_implied = self.action != PodAction::StartNewFirst;
        let asks_first = |pdb: &Pdb| {
            pdb.sync_failure.is_some()
                || pdb.max_unavailable.is_some_and(|amount| amount.rounded_up(100) == 0)
        };
        let recreates = self.owner.strategy == Some(UpdateStrategy::Recreate);
        second_copy_objection(self.pod, recreates, self.volumes).or_else(|| {
            first_that_applies([
                (self.action == PodAction::Evict, "its action is Evict"),
                (self.owner.strategy.is_none(), "its Deployment cannot be read"),
                (is_implied && self.owner.max_surge() == 0, "its own rollout starts no extra pod"),
                (is_implied && self.pdb.is_some_and(asks_first), "its PDB allows no disruption at all"),
                (self.overlap_has_failed, "a new pod could not be started beside it"),
            ])
        })
    }
}

/// Returns why two copies of this pod must not run at once, or no second one can be started.
pub fn second_copy_objection(pod: &Pod, recreates: bool, volumes: &[Volume]) -> Option<&'static str> {
    let has_single_writer =
        |claim| volumes.iter().any(|volume| volume.claim == claim && volume.single_writer);
    first_that_applies([
        (pod.deployment().is_none(), "only a Deployment can run a second copy of a pod"),
        (recreates, "its strategy is Recreate, so two copies must not run"),
        (pod.lasting_claims().any(has_single_writer), "it has a single-writer volume"),
        (pod.has_named_resource_claim, "it uses a ResourceClaim by name"),
    ])
}

fn first_that_applies<const N: usize>(objections: [(bool, &'static str); N]) -> Option<&'static str> {
    objections.into_iter().find_map(|(applies, objection)| applies.then_some(objection))
}

#[cfg(test)]
mod tests {
    use PodAction::Auto;

    use super::*;
    use crate::{
        Amount,
        kubernetes::{ObjectName, Owner},
        record::blocker::diagnosis::tests::{pdb, pod},
    };

    fn owned_by(kind: &str) -> Pod {
        let owner = (!kind.is_empty()).then(|| Owner { kind: kind.into(), name: "web".into() });
        Pod { owner, ..pod("web-1") }
    }

    fn deployment(replicas: u32, max_unavailable: Amount, max_surge: u32) -> OwnerSpec {
        let strategy = UpdateStrategy::RollingUpdate { max_unavailable, max_surge: Amount::Count(max_surge) };
        OwnerSpec { replicas: Some(replicas), strategy: Some(strategy), ..OwnerSpec::default() }
    }

    fn usual(replicas: u32) -> OwnerSpec {
        deployment(replicas, Amount::Percent(25), 1)
    }

    /// The verdict in short, with `!` for a pod that has to stop first.
    fn judge(pod: &Pod, action: PodAction, owner: &OwnerSpec, pdb: Option<Pdb>) -> String {
        let volumes =
            [Volume { claim: ObjectName::new("shop", "data"), single_writer: true, ..Volume::default() }];
        let (replicas, pdb) = (owner.replicas.unwrap_or(8), pdb.as_ref());
        let facts = PodFacts {
            pod,
            action,
            owner,
            replicas,
            on_node: 2,
            pdb,
            volumes: &volumes,
            overlap_has_failed: false,
        };
        match facts.verdict() {
            Verdict::Paced { pace, stops_first } => format!("{pace:?}{}", stops_first.map_or("", |_| "!")),
            Verdict::NotRunAgain { can_finish, .. } => if can_finish { "Awaited" } else { "Kept" }.into(),
            other => format!("{other:?}"),
        }
    }

    #[test]
    fn a_replica_goes_at_the_pace_of_its_pdb_or_of_its_owners_rollout() {
        let sized = |replicas| OwnerSpec { replicas: Some(replicas), ..OwnerSpec::default() };
        let recreated = OwnerSpec { strategy: Some(UpdateStrategy::Recreate), ..sized(3) };
        for (kind, owner, pdb, expected) in [
            ("Deployment", usual(3), None, "AtMost(1)"),
            ("Deployment", usual(11), None, "AtMost(2)"),
            ("Deployment", deployment(9, Amount::Count(0), 1), None, "AtMost(1)"),
            ("Deployment", deployment(9, Amount::Percent(100), 0), None, "AtMost(9)!"),
            ("Deployment", recreated, None, "AtMost(3)!"),
            ("Deployment", usual(3), Some(pdb(3, 3, 1)), "Pdb"),
            ("StatefulSet", sized(12), None, "AtMost(1)!"),
            ("StatefulSet", sized(12), Some(pdb(12, 12, 8)), "Pdb!"),
            ("CloneSet", sized(12), None, "AtMost(3)!"),
            ("Cluster", OwnerSpec::default(), None, "AtMost(2)!"),
        ] {
            assert_eq!(judge(&owned_by(kind), Auto, &owner, pdb), expected, "{kind} {owner:?}");
        }
    }

    #[test]
    fn a_single_or_pinned_replica_gets_its_successor_first_where_two_may_run() {
        let web = owned_by("Deployment");
        let with_disk = Pod { claims: vec!["data".into()], ..web.clone() };
        let with_scratch = Pod { ephemeral_claims: vec!["data".into()], ..with_disk.clone() };
        let with_device = Pod { has_named_resource_claim: true, ..web.clone() };
        let asks =
            || Some(Pdb { min_available: None, max_unavailable: Some(Amount::Count(0)), ..pdb(1, 1, 1) });
        let never_surges = deployment(1, Amount::Count(1), 0);
        for (pod, action, owner, pdb, expected) in [
            (&web, Auto, usual(1), None, "StartNewFirst"),
            (&web, Auto, usual(3), Some(pdb(3, 3, 3)), "StartNewFirst"),
            (&with_scratch, Auto, usual(1), None, "StartNewFirst"),
            (&web, Auto, usual(1), asks(), "Pdb!"),
            (&web, Auto, never_surges.clone(), None, "AtMost(1)!"),
            (&with_disk, Auto, usual(1), None, "AtMost(1)!"),
            (&with_device, Auto, usual(1), None, "AtMost(1)!"),
            (&web, PodAction::Evict, usual(1), None, "AtMost(1)!"),
            (&web, PodAction::StartNewFirst, usual(5), asks(), "StartNewFirst"),
            (&web, PodAction::StartNewFirst, never_surges, None, "StartNewFirst"),
            (&with_disk, PodAction::StartNewFirst, usual(1), None, "AtMost(1)!"),
        ] {
            assert_eq!(judge(pod, action, &owner, pdb), expected, "{action:?} {owner:?} {pod:?}");
        }
    }

    #[test]
    fn what_would_not_be_run_again_is_not_evicted_unless_its_action_says_so() {
        let once = |kind| Pod { runs_to_completion: true, ..owned_by(kind) };
        for (pod, action, spare_retries, expected) in [
            (owned_by(""), Auto, 0, "Kept"),
            (once(""), Auto, 0, "Awaited"),
            (once("Workflow"), Auto, 0, "Awaited"),
            (once("Job"), Auto, 0, "Awaited"),
            (once("Job"), Auto, 1, "Awaited"),
            (once("Job"), Auto, 2, "Evict"),
            (once("Job"), PodAction::StartNewFirst, 0, "Awaited"),
            (once("Job"), PodAction::Evict, 0, "Evict"),
            (owned_by(""), PodAction::Evict, 0, "Evict"),
            (owned_by(""), PodAction::Skip, 0, "Skip"),
            (once("Job"), PodAction::WaitForCompletion, 6, "WaitForCompletion"),
        ] {
            let owner = OwnerSpec { spare_retries, ..OwnerSpec::default() };
            assert_eq!(judge(&pod, action, &owner, None), expected, "{action:?} {:?}", pod.owner);
        }
    }
}
