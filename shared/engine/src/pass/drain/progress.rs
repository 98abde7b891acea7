//! Keeps the record's account of a drain: counts, blockers and its end.

use std::collections::BTreeSet;

use jiff::Timestamp;
use offramp_core::{
    Period,
    blocker::{Blocker, Reason, Step},
    objects::{Node, Pod},
    record::EntryKind,
    seconds,
    text::{count, some_of},
};

use super::{Pass, Purpose, View};
use crate::{Result, events};

impl Pass<'_> {
    pub(super) fn count_pods(&mut self, view: &View, purpose: Purpose) {
        let now = self.now();
        let pods = self.waited_for(view, purpose);
        let machine_is_going = self.instance().is_some_and(|instance| !instance.state.is_up());
        let kubelet_is_dead =
            self.node().is_ok_and(|node| node.is_some_and(|node| node.silent_since().is_some()));
        let Some(drain) = &mut self.status_mut().drain else { return };
        drain.count(&pods, now);
        if machine_is_going || kubelet_is_dead {
            drain.lose(pods.iter().map(|pod| pod.name.clone()));
        }
        if !pods.is_empty() && !drain.dead_node {
            drain.drained_at = None;
            drain.cut_short |= machine_is_going;
        }
    }

    /// Once a pod is gone, only the record knows which volumes to wait for.
    pub(super) async fn save_claims(&mut self) -> Result<()> {
        let claims = |status: &offramp_core::record::RetirementStatus| {
            status.drain.as_ref().map_or(0, |drain| drain.claims.len())
        };
        if claims(self.status()) != claims(&self.stored) {
            self.save().await?;
        }
        Ok(())
    }

    /// Sets a blocker for each pod that is still there. Only a thorough look reads the PDBs' other pods.
    pub(super) async fn explain(
        &mut self,
        view: &View,
        node: &Node,
        purpose: Purpose,
        written_off_at: Option<Timestamp>,
        is_thorough: bool,
    ) {
        let (now, pods) = (self.now(), self.waited_for(view, purpose));
        let is_stalled =
            self.status().drain.as_ref().is_some_and(|drain| now > drain.progress_at + seconds(5));
        let peers = if is_thorough && is_stalled { self.read_peers(view, &pods).await } else { None };
        let surroundings = view.surroundings(Some(node), peers.as_deref().unwrap_or_default(), now);
        let mut blockers = self.with_planner(&pods, view, purpose, |planner| planner.blockers(&surroundings));
        // A pod that is stopping has a limit of its own, but a stream of them has none.
        let is_overdue = self.chosen_limit().is_some_and(|at| now >= at);
        let is_late = |pod: &&&Pod| {
            is_overdue && self.status().drain.as_ref().is_some_and(|drain| drain.is_latecomer(pod))
        };
        for pod in pods.iter().filter(is_late) {
            blockers.retain(|blocker| blocker.pod.as_ref() != Some(&pod.name));
            blockers.push(Blocker::on(pod, Reason::PodsKeepReturning));
        }
        let limit =
            written_off_at.map(|at| (Step::GoOn, at)).or(self.chosen_limit().map(|at| (Step::GiveUp, at)));
        let earlier = &self.status().blockers;
        for blocker in &mut blockers {
            let before = earlier.iter().find(|before| before.pod == blocker.pod);
            let needed_peers = |before: &&Blocker| {
                matches!(before.reason, Reason::PdbHeldByUnreadyPods | Reason::ReplacementUnschedulable)
            };
            if let Some(before) = before
                .filter(needed_peers)
                .filter(|_| peers.is_none() && blocker.reason == Reason::PdbProgressing)
            {
                (blocker.reason, blocker.detail) = (before.reason, before.detail.clone());
            }
            let was_reported = before.is_some_and(|before| before.reason == blocker.reason);
            if !was_reported && self.extra_replica_is_untried(blocker) {
                blocker.reason = Reason::PdbProgressing;
            }
            if let Some((step, at)) = limit.filter(|(_, at)| {
                blocker.next.is_none_or(|next| *at < next.at) && blocker.reason != Reason::PodStopping
            }) {
                *blocker = blocker.clone().then(step, at);
            }
        }
        let is_news = |blocker: &&Blocker| {
            blocker.reason.needs_attention() && !earlier.iter().any(|before| before.is_same(blocker))
        };
        let on_its_pod = |blocker: &Blocker| {
            Some(events::held(pods.iter().find(|pod| Some(&pod.name) == blocker.pod.as_ref())?, blocker, now))
        };
        let new_events: Vec<_> = blockers.iter().take(20).filter(is_news).filter_map(on_its_pod).collect();
        self.events.extend(new_events);
        if self.is_torn_down() {
            self.count_other_nodes_progress(view, &blockers);
        }
        self.status_mut().set_blockers(blockers, now);
    }

    /// The nodes of a group that is being deleted take turns under one PDB. While its pods move on any of
    /// them, none has stalled.
    fn count_other_nodes_progress(&mut self, view: &View, blockers: &[Blocker]) {
        let is_progressing = |pod: &&Pod| {
            blockers.iter().any(|b| b.reason == Reason::PdbProgressing && b.pod.as_ref() == Some(&pod.name))
        };
        let moving =
            view.pdbs().iter().filter(|pdb| view.pods().filter(is_progressing).any(|pod| pdb.covers(pod)));
        let mut versions: Vec<_> = moving.map(|pdb| pdb.version.clone()).collect();
        versions.sort();
        let now = self.now();
        if let Some(drain) = self.status_mut().drain.as_mut().filter(|_| !versions.is_empty()) {
            if drain.pdb_versions != versions {
                drain.advance(now);
            }
            drain.pdb_versions = versions;
        }
    }

    /// The pods of the namespaces in which a PDB is short of healthy pods.
    async fn read_peers(&self, view: &View, pods: &[&Pod]) -> Option<Vec<Pod>> {
        let unwell = view.pdbs().iter().filter(|pdb| pdb.allowed == 0 && pdb.healthy < pdb.expected);
        let unwell = unwell.filter(|pdb| pods.iter().any(|pod| pdb.covers(pod) && !pod.is_terminating()));
        let mut peers = Vec::new();
        for namespace in unwell.map(|pdb| &pdb.name.namespace).collect::<BTreeSet<_>>() {
            peers.extend(
                self.limited(crate::Api::Cluster, self.engine.cluster.pods_in(namespace)).await.ok()?,
            );
        }
        Some(peers)
    }

    /// Other Events wait for the end of the pass, so as not to compete with evictions.
    pub(super) async fn flush_warnings(&mut self) {
        let warnings = self.events.extract_if(.., |event| event.warning).collect();
        self.engine.write_events(warnings, self.now() + seconds(1)).await;
    }

    pub(super) fn write_pods_off(&mut self) {
        let now = self.now();
        let Some(drain) = self.status_mut().drain.as_mut().filter(|drain| !drain.dead_node) else { return };
        (drain.dead_node, drain.drained_at) = (true, Some(now));
        drain.lose(drain.remaining_pods.clone());
        let (left, names) = (drain.remaining, some_of(&drain.lost_pods));
        let message =
            format!("the kubelet is dead, so {} cannot be waited for: {names}", count(left as usize, "pod"));
        self.status_mut().note(EntryKind::Forced, message, now).pods = Some(left);
    }

    pub(super) fn declare_drained(&mut self, view: &View, node: &Node, purpose: Purpose) {
        let now = self.now();
        let machine_is_up = self.instance().is_some_and(|instance| instance.state.is_up());
        // A refusal of the step after the drain keeps its age, by which its retries slow down.
        if !(self.was_drained() && self.status().is_blocked_by(Reason::CallRefused)) {
            self.status_mut().set_blockers(Vec::new(), now);
        }
        let Some(drain) = self.status_mut().drain.as_mut().filter(|_| purpose != Purpose::Assist) else {
            return;
        };
        let left: Vec<_> = view.pods().filter(|pod| pod.must_leave()).collect();
        let returning: BTreeSet<_> = left.iter().filter_map(|pod| drain.keeps_returning(pod)).collect();
        if drain.remaining == 0 && machine_is_up && node.silent_since().is_none() {
            (drain.cut_short, drain.dead_node, drain.lost_pods) = (false, false, BTreeSet::new());
        }
        drain.cut_short |= !returning.is_empty();
        drain.lose(left.iter().map(|pod| pod.name.clone()));
        let is_news = drain.drained_at.is_none();
        drain.drained_at.get_or_insert(now);
        if is_news && returning.is_empty() {
            let message = match drain.pods {
                0 => format!("{} has no pods to move", node.name),
                pods => format!(
                    "{} left {} in {}",
                    count(pods as usize, "pod"),
                    node.name,
                    Period(now.duration_since(drain.started_at))
                ),
            };
            self.status_mut().note(EntryKind::Drained, message, now);
        }
        for owner in returning {
            self.note(EntryKind::Warning, format!("pods of {owner} keep coming back to the cordoned node, and are left there; narrow their tolerations"));
        }
    }
}
