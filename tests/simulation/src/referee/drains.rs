//! Evictions, deletions and the answers to hooks.

use offramp_core::{
    InstanceId, SignedDuration, Timestamp,
    account::HookResult,
    minutes,
    notice::Transition,
    objects::{Node, Pod},
    policy::PodAction,
    record::CauseKind,
    seconds,
};
use offramp_engine::{Api, HookCall};
use offramp_sim::account::{Action, Ending};

use super::{CLOCK_SKEW, FRESH, Referee, Safety, Truth, workloads::is_skipped};

/// Events carry whole seconds, and two clocks may each be three seconds off.
const ROUNDING: SignedDuration = seconds(8);
/// An answer has to be in before the hook's own limit.
const HOOK_MARGIN: SignedDuration = minutes(2);
const TEARDOWN_WAIT: SignedDuration = minutes(5);

impl Referee {
    /// The earliest time at which a terminate hook may be answered with pods still there.
    fn deadline(&self, action: &Action, truth: &Truth) -> Timestamp {
        let torn_down =
            truth.account.groups.get(&action.group).is_none_or(|g| g.group.deleting || g.group.max == 0);
        let limit = truth
            .rules(&action.instance)
            .drain
            .hook_deadline
            .0
            .min(action.hook.global_timeout() - HOOK_MARGIN);
        let limit = if torn_down || self.teardown_at.is_some() { limit.min(TEARDOWN_WAIT) } else { limit };
        action.started_at + limit - ROUNDING
    }

    /// Whether the instance is going anyway, or holds a place in the budget.
    pub(super) fn is_on_its_way(&self, id: &InstanceId, truth: &Truth) -> bool {
        self.admitted_for(id).is_some() || self.is_forced_out(id, truth)
    }

    /// Checks that the pod may be touched at all, and returns its instance.
    pub(super) fn disturb(&mut self, given: &Pod, truth: &Truth) -> Option<InstanceId> {
        let pod = truth.cluster.pod(&given.name).filter(|pod| pod.uid == given.uid)?;
        let id = truth.cluster.host(pod.node.as_ref()?)?.node.instance.clone()?;
        self.require_our_node(&id, "removed a pod from", truth);
        self.spare_volumes(&id, Some(pod), "removed a pod from", truth);
        if pod.do_not_disrupt.is_some()
            || truth.rules(&id).treatment(pod).action == PodAction::WaitForCompletion
        {
            self.lately.entry(id.clone()).or_default().forced_on = true;
        }
        if !self.is_on_its_way(&id, truth) {
            self.report(
                Safety::Identity,
                format_args!("removed {} from {id}, which is not leaving", pod.name),
            );
        }
        if pod.belongs_to_node() {
            self.report(Safety::Identity, format_args!("removed {}, which belongs to its node", pod.name));
        }
        Some(id)
    }

    pub(super) fn delete_pod(&mut self, pod: &Pod, grace: SignedDuration, truth: &Truth) {
        let Some(id) = self.disturb(pod, truth) else { return };
        self.lately.entry(id.clone()).or_default().forced_on = true;
        if self.lately(&id).down.is_recent(self.now) {
            return;
        }
        if grace.is_zero() && !pod.grace.is_zero() {
            self.report(
                Safety::PdbsHold,
                format_args!("deleted {} with no grace while {id} was up", pod.name),
            );
        }
        let remedies = truth.rules(&id).remedies;
        let retains = truth.account.group_of(&id).is_some_and(|group| group.group.retains_on_abandon);
        let is_forced_out = self.is_forced_out(&id, truth);
        let ended = truth.account.ended_actions.iter().map(|(action, _)| action).filter(|_| is_forced_out);
        let hooks = truth.account.actions().chain(ended).filter(|action| action.instance == id && !retains);
        let hooks = hooks.filter(|action| action.hook.transition == Transition::Terminate);
        let mut deadlines = hooks
            .map(|action| (action.started_at, self.deadline(action, truth)))
            .chain(self.reclaims(&id, truth));
        let halfway =
            |(from, to): (Timestamp, Timestamp)| self.now + ROUNDING >= from + to.duration_since(from) / 2;
        let last_call = truth.rules(&id).treatment(pod).last_call && deadlines.any(halfway);
        drop(deadlines);
        let unready_since = pod.ready_changed_at.unwrap_or(pod.created_at);
        let unready = !pod.ready
            && remedies
                .delete_unready_after
                .is_some_and(|after| self.now + CLOCK_SKEW >= unready_since + after.0);
        let teardown = self.teardown_at.is_some_and(|at| self.now <= at + FRESH + minutes(1));
        if !(last_call || unready || teardown) {
            self.report(Safety::PdbsHold, format_args!("deleted {} on {id} with no right to", pod.name));
        }
    }

    pub(super) fn delete_node(&mut self, node: &Node, truth: &Truth) {
        let Some(id) = &node.instance else { return };
        self.require_ours(id, "deleted the node of", truth);
        self.spare_volumes(id, None, "deleted the node of", truth);
        self.require_recovered(id, true, truth);
        if !self.is_on_its_way(id, truth) {
            self.report(Safety::Budget, format_args!("deleted the node of {id}, which was not admitted"));
        }
    }

    pub(super) fn touch_hook(&mut self, hook: &HookCall, truth: &Truth) {
        self.require_ours(&hook.instance, "called a hook of", truth);
        if !self.scope.hooks.contains(&hook.name) {
            self.report(Safety::OnlyOurs, format_args!("called the hook {}, which is not ours", hook.name));
        }
    }

    /// Reports an instance that is let go while live pods are on it.
    pub(super) fn require_drained(&mut self, id: &InstanceId, deed: &str, process: &str, truth: &Truth) {
        let lately = self.lately(id);
        let up = truth.account.machines.get(id).is_some_and(|machine| machine.instance.state.is_up());
        let Some(node) = truth.cluster.node_of(id) else { return };
        let is_exposed =
            |pod: &&Pod| truth.cluster.resident(&pod.name).is_some_and(|resident| resident.is_exposed());
        // No eviction can move a pod that comes back, and with no PDB it is not worth holding a forced exit for.
        let is_stray = |pod: &Pod| {
            let came_back = truth
                .cluster
                .resident(&pod.name)
                .is_some_and(|it| self.marks.came_after_cordon(node, it.started_at));
            came_back && !truth.cluster.pdbs().any(|pdb| pdb.covers(pod)) && self.is_forced_out(id, truth)
        };
        let mut pods = truth.cluster.pods_on(&node.name).filter(is_exposed);
        let Some(pod) = pods
            .find(|pod| !self.slipped_in(pod, process) && !is_stray(pod) && !is_skipped(pod, id, truth))
            .map(|pod| &pod.name)
        else {
            return;
        };
        // A repair writes off the pods of a node that is not Ready, since its kubelet may stop none.
        let is_written_off =
            self.admitted_for(id) == Some(CauseKind::Repair) && lately.unready.is_recent(self.now);
        if up && !is_written_off && !lately.dead.is_recent(self.now) && !lately.down.is_recent(self.now) {
            let blind = self.failures_since(self.now - FRESH).any(|(api, _)| api == Api::Cluster);
            let rule = if blind { Safety::UnreadableIsNotAbsent } else { Safety::DrainedBeforeRelease };
            self.report(rule, format_args!("{deed} {id} while {pod} was on it"));
        }
    }

    pub(super) fn complete(&mut self, hook: &HookCall, result: HookResult, process: &str, truth: &Truth) {
        self.touch_hook(hook, truth);
        let Some(action) = truth.account.action(hook) else { return };
        let (id, lately) = (&action.instance, self.lately(&action.instance));
        if action.hook.transition == Transition::Launch {
            let is_useless = lately.unhealthy.is_recent(self.now) || lately.starting.is_recent(self.now);
            if result == HookResult::Abandon && !is_useless {
                self.report(
                    Safety::UnreadableIsNotAbsent,
                    format_args!("abandoned {id}, whose node is Ready"),
                );
            }
        } else if self.now < self.deadline(action, truth)
            && !self.reclaims(id, truth).any(|(_, due)| self.now + ROUNDING >= due)
        {
            self.require_drained(id, "released the hook of", process, truth);
        } else if self.now >= self.deadline(action, truth)
            && truth
                .account
                .group_of(id)
                .is_some_and(|it| !it.group.retains_on_abandon && !it.group.is_torn_down())
            && self.teardown_at.is_none()
        {
            let node = truth.cluster.node_of(id).filter(|_| !lately.off.holds());
            for pod in node
                .into_iter()
                .flat_map(|node| truth.cluster.pods_on(&node.name))
                .filter(|pod| pod.must_leave())
            {
                self.require_told(id, pod, action.started_at, truth);
            }
        }
    }

    /// No hook of ours may expire, even with the cluster down, unless AWS or Lambda kept failing.
    pub(super) fn watch_hooks(&mut self, truth: &Truth) {
        let ended = &truth.account.ended_actions;
        for (action, ending) in &ended[std::mem::replace(&mut self.progress.hooks_seen, ended.len())..] {
            let Ending::TimedOut(at) = ending else { continue };
            let failures = self.failures_since(*at - action.hook.heartbeat_timeout);
            let excused = failures.filter(|(api, fault)| *api == Api::Cloud || fault.is_crash()).count() >= 3;
            if !excused
                && self.scope.hooks.contains(&action.hook.name)
                && self.is_ours(&action.instance, truth)
            {
                let what =
                    format_args!("hook {} of {} was left to expire", action.hook.name, action.instance);
                self.report(Safety::DrainedBeforeRelease, what);
            }
        }
    }
}
