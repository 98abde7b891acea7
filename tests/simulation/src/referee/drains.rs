//! Evictions, deletions and the answers to hooks.

use offramp_core::{
    CauseKind, InstanceId, SignedDuration, Timestamp,
    aws::{HookResult, Transition},
    kubernetes::{Node, Pod},
    minutes,
    policy::PodAction,
    seconds,
};
use offramp_engine::{Api, HookCall};
use offramp_sim::account::{Action, Ending};

use super::{
    Allowance, CLOCK_SKEW, Check, FRESH, Referee, Safety, Truth, rulebook,
    workloads::{is_last_run, is_skipped},
};

/// Events carry whole seconds, and two clocks may each be three seconds off.
pub(super) const ROUNDING: SignedDuration = seconds(8);
/// An answer has to be in before the hook's own limit.
const HOOK_MARGIN: SignedDuration = minutes(2);
const TEARDOWN_WAIT: SignedDuration = minutes(5);
/// The calls that find a hook, prove it ours, carry its work on and answer it.
const KEEP_A_HOOK_ALIVE: &[&str] = &[
    "heartbeat",
    "complete",
    "wake",
    "hooks",
    "instances",
    "members",
    "groups",
    "groups_tagged",
    "instances_tagged",
];
/// A calm spell of this length before a hook expires is enough to send a heartbeat.
const LAST_HEARTBEAT: SignedDuration = seconds(30);

impl Referee {
    /// The earliest time at which a terminate hook may be answered with pods still there.
    fn deadline(&self, action: &Action, truth: &Truth) -> Timestamp {
        let torn_down =
            truth.account.groups.get(&action.group).is_none_or(|g| rulebook::is_torn_down(&g.group));
        let limit = truth
            .rules(&action.instance)
            .drain
            .hook_deadline
            .0
            .min(action.hook.global_timeout() - HOOK_MARGIN);
        let limit =
            if torn_down || self.is_cut_by_teardown(action) { limit.min(TEARDOWN_WAIT) } else { limit };
        action.started_at + limit - ROUNDING
    }

    /// A teardown shortens the wait of a hook that it has met.
    fn is_cut_by_teardown(&self, action: &Action) -> bool {
        self.teardown_at.is_some_and(|at| at + FRESH >= action.started_at)
    }

    /// When each hook of ours that holds the instance began and each reclaim was announced, and when it is due.
    pub(super) fn deadlines(&self, id: &InstanceId, truth: &Truth) -> Vec<(Timestamp, Timestamp)> {
        let hooks = truth.account.actions().filter(|action| {
            action.instance == *id
                && action.hook.transition == Transition::Terminate
                && self.scope.hooks.contains(&action.hook.name)
        });
        hooks
            .map(|action| (action.started_at, self.deadline(action, truth)))
            .chain(self.reclaims(id, truth))
            .collect()
    }

    /// Whether the instance is going anyway, or holds a place in the budget.
    pub(super) fn is_on_its_way(&self, id: &InstanceId, truth: &Truth) -> bool {
        let is_ahead = self.admissions.get(id).is_some_and(|it| it.is_ahead());
        (self.admitted_for(id).is_some() && !is_ahead) || self.is_forced_out(id, truth)
    }

    /// Checks that the pod may be touched at all, and returns its instance.
    pub(super) fn disturb(&mut self, given: &Pod, truth: &Truth) -> Option<InstanceId> {
        let pod = truth.cluster.pod(&given.name).filter(|pod| pod.uid == given.uid)?;
        let id = truth.cluster.host(pod.node.as_ref()?)?.node.instance.clone()?;
        self.require_our_node(&id, "removed a pod from", truth);
        self.spare_volumes(&id, Some(pod), "removed a pod from", truth);
        if pod.do_not_disrupt.is_some()
            || is_last_run(pod, &id, truth)
            || truth.wishes(&id, pod).action == PodAction::WaitForCompletion
        {
            self.lately.entry(id.clone()).or_default().forced_on = true;
        }
        // A Job that cannot be read is taken to have no retry left.
        if rulebook::workload_of(pod).is_none() && self.has_failed_since(&id, self.now - FRESH) {
            self.lately.entry(id.clone()).or_default().stopped_blindly = true;
        }
        self.forbid(
            Check::PodsNodeIsLeaving,
            !self.is_on_its_way(&id, truth),
            format_args!("removed {} from {id}, which is not leaving", pod.name),
        );
        self.forbid(
            Check::NodeAgentStays,
            rulebook::is_node_agent(pod),
            format_args!("removed {}, which belongs to its node", pod.name),
        );
        Some(id)
    }

    pub(super) fn delete_pod(&mut self, pod: &Pod, grace: SignedDuration, truth: &Truth) {
        let Some(id) = self.disturb(pod, truth) else { return };
        self.lately.entry(id.clone()).or_default().forced_on = true;
        self.require_no_stop(&id, pod, truth);
        if self.lately(&id).down.is_recent(self.now) {
            return;
        }
        self.forbid(
            Check::GraceIsKept,
            grace.is_zero() && !pod.grace.is_zero(),
            format_args!("deleted {} with no grace while {id} was up", pod.name),
        );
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
        let last_call = truth.wishes(&id, pod).last_call && deadlines.any(halfway);
        drop(deadlines);
        let unready_since = pod.ready_changed_at.unwrap_or(pod.created_at);
        let unready = !pod.ready
            && remedies
                .delete_unready_after
                .is_some_and(|after| self.now + CLOCK_SKEW >= unready_since + after.0);
        self.forbid(
            Check::DeletionIsAllowed.unless(self.is_stranded(&id, pod, truth), Allowance::BackingOut),
            !(last_call || unready || self.was_teardown_lately()),
            format_args!("deleted {} on {id} with no right to", pod.name),
        );
    }

    pub(super) fn delete_node(&mut self, node: &Node, process: &str, truth: &Truth) {
        let Some(id) = &node.instance else { return };
        self.require_ours(id, "deleted the node of", truth);
        if truth.cluster.node_of(id).is_some_and(|live| live.uid == node.uid) {
            self.require_drained(id, "deleted the node of", process, truth);
        }
        self.spare_volumes(id, None, "deleted the node of", truth);
        if !truth.cluster.node_of(id).is_some_and(|live| live.deleting) {
            self.require_replacement(id, "deleted the node of", truth);
            self.end_move(id, true, truth);
        }
        self.require_recovered(id, !self.goes_before_its_claim(id, truth), truth);
        self.forbid(
            Check::NodeIsAdmitted,
            !self.is_on_its_way(id, truth),
            format_args!("deleted the node of {id}, which was not admitted"),
        );
    }

    pub(super) fn touch_hook(&mut self, hook: &HookCall, truth: &Truth) {
        self.require_ours(&hook.instance, "called a hook of", truth);
        self.forbid(
            Check::HookIsOurs,
            !self.scope.hooks.contains(&hook.name),
            format_args!("called the hook {}, which is not ours", hook.name),
        );
    }

    /// No eviction can move a pod that comes back, and with no PDB it is not worth holding a forced exit for.
    fn is_stray(&self, id: &InstanceId, pod: &Pod, truth: &Truth) -> bool {
        self.is_latecomer(pod, truth)
            && !truth.cluster.pdbs().any(|pdb| rulebook::covers(pdb, pod))
            && self.is_forced_out(id, truth)
    }

    /// Reports a running instance that is let go while live pods are on it.
    pub(super) fn require_drained(&mut self, id: &InstanceId, deed: &str, process: &str, truth: &Truth) {
        let lately = self.lately(id);
        let is_up = truth.account.machines.get(id).is_some_and(|machine| machine.instance.state.is_up());
        let Some(node) = truth.cluster.node_of(id).filter(|_| is_up && !lately.down.is_recent(self.now))
        else {
            return;
        };
        let is_exposed = |pod: &&Pod| {
            rulebook::must_leave(pod)
                && truth.cluster.resident(&pod.name).is_some_and(|resident| !resident.was_killed())
                && !is_skipped(pod, id, truth)
        };
        let pods = truth.cluster.pods_on(&node.name).filter(is_exposed);
        let worst = pods
            .map(|pod| (self.slipped_in(pod, process) || self.is_stray(id, pod, truth), pod.name.to_string()))
            .min();
        let (is_late, pod) = worst.clone().unwrap_or_default();
        // A repair writes off the pods of a node that is not Ready, since its kubelet may stop none.
        let is_written_off =
            self.admitted_for(id) == Some(CauseKind::Repair) && lately.unready.is_recent(self.now);
        let is_blind = self.failures_of(id, self.now - FRESH).any(|it| it.api == Api::Cluster);
        let case = Check::NodeIsDrained
            .unless(is_written_off || lately.dead.is_recent(self.now), Allowance::NodeUnready)
            .unless(is_late, Allowance::LatePod)
            .under_if(is_blind, Safety::UnreadableIsNotAbsent);
        self.forbid(case, worst.is_some(), format_args!("{deed} {id} while {pod} was on it"));
    }

    pub(super) fn complete(&mut self, hook: &HookCall, result: HookResult, process: &str, truth: &Truth) {
        self.touch_hook(hook, truth);
        let Some(action) = truth.account.action(hook) else { return };
        let (id, lately) = (&action.instance, self.lately(&action.instance));
        if action.hook.transition == Transition::Launch {
            let is_useless = lately.unhealthy.is_recent(self.now) || lately.starting.is_recent(self.now);
            if result == HookResult::Abandon {
                self.forbid(
                    Check::AbandonedNodeIsUseless,
                    !is_useless,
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
                .is_some_and(|it| !it.group.retains_on_abandon && !rulebook::is_torn_down(&it.group))
            && !self.is_cut_by_teardown(action)
        {
            let node = truth.cluster.node_of(id).filter(|_| !lately.off.holds());
            for pod in node
                .into_iter()
                .flat_map(|node| truth.cluster.pods_on(&node.name))
                .filter(|pod| rulebook::must_leave(pod))
            {
                if !self.is_stray(id, pod, truth) {
                    self.require_told(id, pod, action.started_at, truth);
                }
            }
        }
    }

    /// No hook of ours may expire, even with the cluster down, unless the calls that keep it alive kept failing.
    pub(super) fn watch_hooks(&mut self, truth: &Truth) {
        let ended = &truth.account.ended_actions;
        for (action, ending) in &ended[std::mem::replace(&mut self.progress.hooks_seen, ended.len())..] {
            let Action { instance: id, hook, .. } = action;
            if !self.scope.hooks.contains(&hook.name) || !self.is_ours(id, truth) {
                continue;
            }
            let failures =
                self.troubles_of(id, action.started_at.max(self.now - hook.heartbeat_timeout)).filter(|it| {
                    it.fault.is_crash() || (it.is_failure() && KEEP_A_HOOK_ALIVE.contains(&it.call))
                });
            let has_kept_failing = failures.count() >= 3
                && (self.was_set_back_since(id, self.now - LAST_HEARTBEAT)
                    || self.was_sweep_held_up_since(self.now - LAST_HEARTBEAT));
            self.forbid(
                Check::HookIsKeptAlive.unless(has_kept_failing, Allowance::CallsFailed),
                matches!(ending, Ending::TimedOut(_)),
                format_args!("hook {} of {id} was left to expire", hook.name),
            );
        }
    }
}
