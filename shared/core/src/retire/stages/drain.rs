//! The one drain, whatever the cause: which pods it waits for, and when it is over.

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;

use super::{evict::Watch, survey::Survey};
use crate::{
    Period,
    blocker::{Blocker, Reason},
    error::ApiError,
    node_changes,
    objects::{Node, ObjectName, Pod},
    policy::PodAction,
    record::{CauseKind, EntryKind, Outcome},
    retire::{Cache, DrainTerms, Flow, Moves, Need, Planner, Wait, caught, route::Route},
    seconds,
    text::{count, some_of},
    traffic::TargetHealth,
};

/// What the drain's stages have found in this reconcile.
#[derive(Debug, Clone, Default)]
pub(in crate::retire) struct DrainProgress {
    pub(super) cordon_error: Option<ApiError>,
    /// `None`: not known, so each wait for traffic runs to its limit.
    pub(super) targets: Option<TargetHealth>,
    /// The node is cordoned but not excluded, since this target group has no other healthy target.
    pub(super) last_target_of: Option<String>,
    pub(super) has_pods_to_move: bool,
    pub(super) watch: Option<Watch>,
    pub(super) survey: Arc<Survey>,
    /// The pods of this round's deletions that no earlier call can have deleted.
    pub(super) first_deletions: BTreeSet<ObjectName>,
    /// An earlier reconcile found the node drained too.
    was_drained: bool,
}

impl<'a> Planner<'a> {
    /// Runs a stage of the drain, unless there is no Node for this route to drain.
    pub(in crate::retire) fn on_node(
        &mut self,
        route: Route,
        stage: impl FnOnce(&mut Self, &Node) -> Flow,
    ) -> Flow {
        let is_to_drain = |node: &&Node| match route {
            // A dead kubelet can stop no pod.
            Route::RepairByRebooting => node.is_ready(),
            Route::Assist => node_changes::cordoned_by_another(node),
            _ => true,
        };
        self.node_at_start()?.filter(is_to_drain).map_or(Ok(()), |node| stage(self, node))
    }

    /// Done once evictions may begin.
    pub(in crate::retire) fn list_pods(&mut self, node: &Node, terms: DrainTerms) -> Flow {
        self.record.status.ensure_drain(self.now);
        let only_waits = !terms.holds_instance && !self.status().has_usable_surge();
        let cache = match (terms.moves, self.status().is_drained()) {
            (Moves::AllPods, false) => Cache::IfOccupied,
            (Moves::AllPods, true) if only_waits => Cache::IfVacant,
            (Moves::NoPod, _) => Cache::IfVacant,
            _ => Cache::Never,
        };
        self.cursor.scratch.drain.targets = self.read_targets(terms)?;
        self.read::<()>(Need::NodePods(cache))?;
        self.count_pods(terms);
        let pods = &self.seen.pods;
        if let Some(pod) = pods.iter().find(|pod| pod.must_leave()).filter(|_| terms.moves == Moves::NoPod) {
            return self.withdraw(CauseKind::Empty, Outcome::Cancelled, &format!("pod {} arrived", pod.name));
        }
        let has_pods_to_move = !(pods.is_fresh || cache == Cache::IfVacant)
            || !self.waited_for(terms).is_empty()
            || self.objects_go_by(terms).is_some();
        self.cursor.scratch.drain.has_pods_to_move = has_pods_to_move;
        let is_excluded = self.cursor.scratch.drain.last_target_of.is_none();
        if has_pods_to_move && is_excluded { self.await_traffic_stop(node) } else { Ok(()) }
    }

    pub(super) fn action_for(&self, pod: &Pod) -> PodAction {
        self.seen.certain_rules().map(|rules| rules.treatment(pod).action).unwrap_or_default()
    }

    /// The pods that a shutdown of the machine has stopped since this retirement's causes arose.
    pub(super) fn shut_down<'p>(&self, pods: impl Iterator<Item = &'p Pod>) -> Vec<ObjectName> {
        let since = self.status().causes.iter().map(|cause| cause.at).min().unwrap_or(self.now);
        let stopped =
            pods.filter(|pod| pod.was_shut_down_since(since) && self.action_for(pod) != PodAction::Skip);
        stopped.map(|pod| pod.name.clone()).collect()
    }

    /// It has to leave before the machine does, and no rule says otherwise.
    pub(super) fn must_move(&self, pod: &Pod) -> bool {
        pod.must_leave() && self.action_for(pod) != PodAction::Skip
    }

    pub(super) fn waited_for(&self, terms: DrainTerms) -> Vec<&'a Pod> {
        let (pods, status) = (&self.seen.pods, self.status());
        // Holding a hook would not save pods that only come back. Their PDB is the one reason to try.
        let drain = status
            .drain
            .as_ref()
            .filter(|_| status.has(CauseKind::TerminateHook) && !status.is_interrupted());
        let is_left = |pod: &Pod| {
            drain.is_some_and(|drain| drain.keeps_returning(pod).is_some()) && !pods.may_have_pdb(pod)
        };
        let to_move = pods.iter().filter(|pod| self.must_move(pod) && !is_left(pod));
        to_move.filter(|pod| !terms.assists() || self.has_remedy_for(pod)).collect()
    }

    /// Until when the machine stays for the objects of pods that have stopped. Only its kubelet removes them at once.
    pub(super) fn objects_go_by(&self, terms: DrainTerms) -> Option<Timestamp> {
        let due = self.seen.pods.iter().filter_map(Pod::removal_due_by);
        // The node's clock may be ahead.
        let near = due.filter(|at| (self.now..self.now + seconds(10)).contains(at) && *at != self.now);
        near.max().filter(|_| terms.releases())
    }

    pub(super) fn count_pods(&mut self, terms: DrainTerms) {
        let (pods, machine_is_going) = (self.waited_for(terms), self.seen.is_up() == Some(false));
        let kubelet_is_dead = self.seen.known_node().is_some_and(|node| node.silent_since().is_some());
        // A pod that keeps returning is not waited for, and is lost all the same.
        let at_stake = if terms.assists() {
            pods.clone()
        } else {
            self.seen.pods.iter().filter(|pod| self.must_move(pod)).collect()
        };
        let on_node: Vec<_> = self.seen.pods.iter().filter(|pod| pod.must_leave()).collect();
        if self.status().drain.is_some() && terms.moves != Moves::NoPod {
            self.record.status.note_pods(if terms.assists() { &pods } else { &on_node }, self.now);
        }
        for pod in self.seen.pods.iter().filter(|pod| pod.was_killed && !pod.belongs_to_node()) {
            let message = format!("pod {} did not stop within its grace period, and was killed", pod.name);
            self.note(EntryKind::Warning, message);
        }
        let shut_down = self.shut_down(self.seen.pods.iter());
        let Some(drain) = &mut self.record.status.drain else { return };
        drain.count(&pods, self.now);
        drain.note_shutdown(shut_down);
        if machine_is_going || kubelet_is_dead {
            drain.lose(at_stake.iter().map(|pod| pod.name.clone()));
        }
        if !pods.is_empty() && !drain.dead_node {
            drain.drained_at = None;
            drain.cut_short |= machine_is_going;
        }
    }

    /// A consistent list has just shown nothing left to wait for. Where nothing is let go on the strength of it,
    /// that list may be a cached one.
    pub(in crate::retire) fn declare_drained(&mut self, node: &Node, terms: DrainTerms) -> Flow {
        let (seen, now) = (self.seen, self.now);
        if let Some(group) = self.cursor.scratch.drain.last_target_of.clone() {
            // A node that counts as drained would wait without a limit.
            self.record.status.drain.iter_mut().for_each(|drain| drain.drained_at = None);
            return self.wait_for(Blocker::new(Reason::LastHealthyTarget).about(group));
        }
        // The cleanup tries again.
        let _ = caught(self.remove_extra_replicas(&[]))?;
        let _ = self.note_local_volumes(&Vec::from_iter(seen.pods.iter()))?;
        self.cursor.scratch.drain.was_drained = self.status().is_drained();
        // A refusal of the step after the drain keeps its age, by which its retries slow down.
        if !(self.status().is_drained() && self.status().is_blocked_by(Reason::CallRefused)) {
            self.record.status.set_blockers(Vec::new(), now);
        }
        let (left, skipped): (Vec<_>, Vec<_>) =
            seen.pods.iter().filter(|pod| pod.must_leave()).partition(|pod| self.must_move(pod));
        if let Some(drain) = self.record.status.drain.as_mut().filter(|_| !terms.assists()) {
            let returning: BTreeSet<_> = left.iter().filter_map(|pod| drain.keeps_returning(pod)).collect();
            drain.left_schedulable = !node.unschedulable
                && self.cursor.scratch.drain.cordon_error.is_some()
                && seen.is_up() != Some(false);
            let is_alive = seen.is_up() == Some(true) && node.silent_since().is_none();
            if drain.remaining == 0 && is_alive && !drain.node_changed && !drain.shut_down {
                (drain.cut_short, drain.dead_node, drain.lost_pods) = (false, false, BTreeSet::new());
            }
            drain.cut_short |= !returning.is_empty();
            drain.lose(left.iter().map(|pod| pod.name.clone()));
            let is_news = drain.drained_at.is_none();
            drain.drained_at.get_or_insert(now);
            if is_news && returning.is_empty() {
                let message = match drain.pods as usize {
                    0 => format!("{} has no pods to move", node.name),
                    pods => format!(
                        "drained {} of {} in {}",
                        node.name,
                        count(pods, "pod"),
                        Period(now.duration_since(drain.started_at))
                    ),
                };
                let names = some_of(skipped.iter().map(|pod| &pod.name));
                let skipped = if skipped.is_empty() { names } else { format!("; skipped: {names}") };
                self.record.status.note(EntryKind::Drained, message + &skipped, now);
            }
            for owner in returning {
                let message = format!(
                    "pods of {owner} keep coming back to the cordoned node, and are left there; narrow their tolerations"
                );
                self.note(EntryKind::Warning, message);
            }
        }
        // Pods could still land on a node that is not cordoned, so it is let go no sooner than it has to be.
        self.cursor
            .scratch
            .drain
            .cordon_error
            .clone()
            .filter(|_| terms.holds_instance)
            .map_or(Ok(()), |error| Err(error.into()))
    }

    /// A Node looks Ready for a while after its instance has registered under another name. If it had pods, they
    /// could not have stopped without a kubelet. If it had none, only a list of all Nodes can tell.
    pub(in crate::retire) fn confirm_node(&mut self, terms: DrainTerms) -> Flow {
        let status = self.status();
        let is_decisive = terms.releases() || !self.cursor.scratch.drain.was_drained;
        if !is_decisive
            || status.termination.is_some()
            || status.drain.as_ref().is_some_and(|drain| drain.pods > 0)
        {
            return Ok(());
        }
        let has_another = caught(self.read::<bool>(Need::LivelierNode))?;
        if has_another == Ok(&false) {
            return Ok(());
        }
        self.record.status.drain.iter_mut().for_each(|drain| drain.drained_at = None);
        has_another?;
        Wait::Again.end()
    }
}
