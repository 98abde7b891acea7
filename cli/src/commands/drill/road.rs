//! The hops of a drill. Offramp replaces one test node, Auto Scaling scales in another, and the drill only watches.

use std::future::pending;

use offramp_aws::preflight::CheckStatus;
use offramp_core::{
    CauseKind, InstanceId, SignedDuration, Timestamp,
    aws::HookResult,
    kubernetes::Pod,
    record::{Cause, EntryKind, Outcome, RetirementStatus, blocker::Reason},
    text,
};
use offramp_engine::{ApiError, ApiErrorKind, Cloud, Cluster};
use serde_json::json;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::{
    assumptions::Evidence,
    copy::{self, GroupCopy},
    names::{DRILL_KEY, REASON, copy_name},
    report::{Hop, Setback},
    scene::{Ground, POLL, Scene},
    workload::{self, REPLICAS},
};
use crate::{
    commands::doctor,
    connection::installation::Installation,
    terminal::{Line, Terminal, Tone, words::duration},
};

/// A hop's name in JSON, and its description.
type HopName = (&'static str, &'static str);

const JOIN: HopName = ("join", "Two test instances launch and join the cluster");
const PODS: HopName = ("pods", "Three test pods start on them, under a PDB");
const REQUEST: HopName = ("request", "Offramp takes up a request to retire one node");
const REPLACEMENT: HopName = ("replacement", "Its replacement launches and is Ready");
const PDB: HopName = ("pdb", "Its pods are evicted one at a time, as the PDB demands");
const TERMINATION: HopName =
    ("termination", "The moved pods prove stable, and the old instance is terminated");
const HOOK: HopName = ("hook", "A second node is scaled in, and the lifecycle hook holds it");
const EVENT: HopName = ("event", "The hook's event reaches Offramp through EventBridge and SQS");
const DRAIN: HopName = ("drain", "Offramp drains the node");
const ANSWER: HopName = ("answer", "Offramp answers the hook");
const SHUTDOWN: HopName = ("shutdown", "EC2 shuts the instance down");

/// Ctrl-C, a polite kill, and a terminal that closes. From its creation on, none of them ends the process.
pub struct StopSignals([Signal; 3]);

impl StopSignals {
    pub fn catch() -> std::io::Result<Self> {
        Ok(Self([
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
            signal(SignalKind::hangup())?,
        ]))
    }

    async fn received(&mut self) {
        let [interrupt, terminate, hangup] = &mut self.0;
        tokio::select! {
            Some(()) = interrupt.recv() => {}
            Some(()) = terminate.recv() => {}
            Some(()) = hangup.recv() => {}
            else => pending().await,
        }
    }
}

pub struct Road<'a> {
    ground: &'a Ground<'a>,
    installation: &'a Installation,
    terminal: &'a Terminal,
    signals: StopSignals,
    /// How long one hop may take.
    patience: SignedDuration,
    /// When the last hop ended, or the drill last acted.
    since: Timestamp,
    scene: Scene,
    /// The instance that is on its way out, and its retirement.
    leaving: Option<InstanceId>,
    status: RetirementStatus,
    pub hops: Vec<Hop>,
    pub evidence: Evidence,
}

fn setback((hop, description): HopName, cause: impl AsRef<str>, fix: Option<&str>) -> Setback {
    Setback { hop, description, cause: cause.into(), fix: fix.map(Into::into) }
}

/// For a call that the drill itself makes.
fn failed_call(hop: HopName) -> impl Fn(ApiError) -> Setback {
    move |error| {
        let fix = "this call was made as you, not as Offramp; check your own permissions and your cluster's admission rules";
        setback(hop, &error.message, (error.kind == ApiErrorKind::Refused).then_some(fix))
    }
}

fn interrupted(hop: HopName) -> Setback {
    setback(hop, "the drill was interrupted", None)
}

fn entry_at(status: &RetirementStatus, kind: EntryKind) -> Option<Timestamp> {
    status.timeline.iter().find(|entry| entry.kind == kind).map(|entry| entry.at)
}

fn scale_in(status: &RetirementStatus) -> Option<&Cause> {
    status.cause_of(CauseKind::TerminateHook)
}

/// Only an event brings the hook's token. Without one, Offramp found the hook by looking.
fn delivered(status: &RetirementStatus) -> Option<&Cause> {
    scale_in(status).filter(|cause| cause.hook.as_ref().is_some_and(|hook| hook.token.is_some()))
}

fn is_at_full_strength(scene: &Scene) -> bool {
    scene.usable_nodes().count() >= copy::SIZE as usize && scene.ready_pods().count() == REPLICAS
}

impl<'a> Road<'a> {
    pub fn new(
        ground: &'a Ground<'a>,
        installation: &'a Installation,
        terminal: &'a Terminal,
        signals: StopSignals,
        patience: SignedDuration,
    ) -> Self {
        let (scene, leaving, status, hops, evidence) = Default::default();
        let since = Timestamp::now();
        Self {
            ground,
            installation,
            terminal,
            signals,
            patience,
            since,
            scene,
            leaving,
            status,
            hops,
            evidence,
        }
    }

    pub async fn travel(&mut self, copy: &GroupCopy, image: &str) -> Result<(), Setback> {
        self.set_up(copy, image).await?;
        let replaced = self.replace().await;
        self.evidence.replaced = std::mem::take(&mut self.status);
        replaced?;
        self.scale_in().await
    }

    /// No signal cuts a call short here, since what it creates could then appear after the clean-up.
    async fn set_up(&mut self, copy: &GroupCopy, image: &str) -> Result<(), Setback> {
        let Ground { site, cluster, .. } = self.ground;
        self.evidence.zones = copy.subnets.len();
        self.evidence.zonal_shifts =
            Some(site.cloud().zonal_shifts(&[copy_name(&site.name)]).await.map(drop));
        self.pause(JOIN, async {}).await?;
        self.since = Timestamp::now();
        copy.create(site).await.map_err(failed_call(JOIN))?;
        self.hop(JOIN, |scene, _| (scene.usable_nodes().count() >= copy::SIZE as usize).then(Timestamp::now))
            .await?;
        workload::create(cluster, image).await.map_err(failed_call(PODS))?;
        self.hop(PODS, |scene, _| is_at_full_strength(scene).then(Timestamp::now)).await
    }

    async fn replace(&mut self) -> Result<(), Setback> {
        let (ground, id) = (self.ground, self.choose(REQUEST)?);
        let requested_at = self.since.round(jiff::Unit::Millisecond).unwrap_or(self.since);
        ground
            .cluster
            .request_retirement(&id, Some(REASON), requested_at)
            .await
            .map_err(failed_call(REQUEST))?;
        let start = Timestamp::now();
        let swept = self.pause(REQUEST, ground.sweep()).await?.transpose();
        self.evidence.sweep =
            swept.map(|it| it.map(|answer| (answer, Timestamp::now().duration_since(start))));
        self.hop(REQUEST, |_, status| status.started_at).await?;

        let replaced_at = |status: &RetirementStatus| entry_at(status, EntryKind::ReplacementReady);
        self.wait(REPLACEMENT, |_, status| replaced_at(status).or(Some(status.drain.as_ref()?.started_at)))
            .await?;
        // Where Offramp drains first, the replacement comes with the termination.
        if let Some(at) = replaced_at(&self.status) {
            self.arrive(REPLACEMENT, at);
        }
        self.hop(PDB, |_, status| status.drain.as_ref()?.drained_at).await?;
        let is_over =
            |scene: &Scene, status: &RetirementStatus| status.is_finished() && is_at_full_strength(scene);
        self.hop(TERMINATION, |scene, status| is_over(scene, status).then(Timestamp::now)).await
    }

    async fn scale_in(&mut self) -> Result<(), Setback> {
        let id = self.choose(HOOK)?;
        self.ground.site.cloud().terminate_member(&id, true).await.map_err(failed_call(HOOK))?;
        self.hop(HOOK, |scene, status| {
            let mut members = scene.group.iter().flat_map(|group| &group.members);
            let is_held = members.any(|member| member.id == id && !member.lifecycle.waits_for().is_empty());
            delivered(status)
                .map(|cause| cause.at)
                .or((is_held || scale_in(status).is_some()).then(Timestamp::now))
        })
        .await?;
        self.hop(EVENT, |_, status| delivered(status)?.hook.as_ref()?.seen_at.or(status.started_at)).await?;
        self.hop(DRAIN, |_, status| status.drain.as_ref()?.drained_at).await?;
        self.hop(ANSWER, |_, status| {
            scale_in(status)?
                .hook
                .as_ref()
                .filter(|hook| hook.result == Some(HookResult::Continue))?
                .settled_at
        })
        .await?;
        self.hop(SHUTDOWN, |scene, _| scene.instances.iter().all(|it| it.id != id).then(Timestamp::now)).await
    }

    /// Picks the next instance to leave, from the copy's members alone.
    fn choose(&mut self, hop: HopName) -> Result<InstanceId, Setback> {
        (self.leaving, self.since) = (self.scene.busiest(), Timestamp::now());
        self.leaving.clone().ok_or_else(|| setback(hop, "no test node is left", None))
    }

    /// Runs `work` unless a signal has come or comes first.
    async fn pause<T>(&mut self, hop: HopName, work: impl Future<Output = T>) -> Result<T, Setback> {
        tokio::select! {
            biased;
            () = self.signals.received() => Err(interrupted(hop)),
            result = work => Ok(result),
        }
    }

    async fn hop(
        &mut self,
        hop: HopName,
        ended_at: impl Fn(&Scene, &RetirementStatus) -> Option<Timestamp>,
    ) -> Result<(), Setback> {
        let at = self.wait(hop, ended_at).await?;
        self.arrive(hop, at);
        Ok(())
    }

    /// The times come from three clocks, and an event's has whole seconds, so a short hop can seem to end before it began.
    fn arrive(&mut self, (name, description): HopName, at: Timestamp) {
        let hop = Hop { name, description, took: at.duration_since(self.since).max(SignedDuration::ZERO) };
        self.since = self.since.max(at);
        self.hops.push(hop);
    }

    async fn wait(
        &mut self,
        hop: HopName,
        ended_at: impl Fn(&Scene, &RetirementStatus) -> Option<Timestamp>,
    ) -> Result<Timestamp, Setback> {
        self.terminal.note(self.terminal.notes().hang(Line::toned(Tone::Faint, "Now: "), hop.1));
        let limit = Timestamp::now().saturating_add(self.patience).unwrap_or(Timestamp::MAX);
        loop {
            let unread = match self.look().await {
                Err(error) if error.kind == ApiErrorKind::Refused => return Err(failed_call(hop)(error)),
                looked => looked.err(),
            };
            self.check_safety(hop).await?;
            if let Some(at) = ended_at(&self.scene, &self.status) {
                return Ok(at);
            }
            self.check_progress(hop).await?;
            if Timestamp::now() > limit {
                return Err(self.overdue(hop, unread).await);
            }
            self.pause(hop, tokio::time::sleep(POLL)).await?;
        }
    }

    async fn look(&mut self) -> offramp_engine::Result<()> {
        if let Some(id) = &self.leaving {
            self.status = self.ground.cluster.retirement(id).await?.map(|it| it.status).unwrap_or_default();
        }
        let launch = self.status.capacity.as_ref().and_then(|it| it.zonal_launch.as_ref());
        self.evidence.launched_into_zone |= launch.is_some_and(|launch| launch.instance.is_some());
        self.scene = self.ground.look().await?;
        Ok(())
    }

    /// Fails if the drill is no longer apart from the rest of the cluster, or Offramp has done what it must not.
    async fn check_safety(&self, hop: HopName) -> Result<(), Setback> {
        if let Some(node) = self.scene.nodes.iter().find(|node| !node.has_taint(DRILL_KEY)) {
            // The clean-up moves whatever has landed, with or without this cordon.
            let cordon = json!({"spec": {"unschedulable": true}});
            let _ = self.ground.cluster.patch_object(format!("/api/v1/nodes/{}", node.name), cordon).await;
            let cause = format!("the test node {} lacks the taint {DRILL_KEY}", node.name);
            return Err(setback(
                hop,
                cause,
                Some("drill a group whose AMI and user data leave the kubelet's taints alone"),
            ));
        }
        if let Some(pod) = self.scene.strangers.first() {
            let cause = format!("pod {} tolerates every taint, and has landed on a test node", pod.name);
            return Err(setback(hop, cause, Some("run the drill again while that workload starts no pods")));
        }
        if self.leaving.is_some() && self.scene.ready_pods().count() < REPLICAS - 1 {
            return Err(setback(hop, "fewer test pods were Ready than their PDB demands", None));
        }
        match self.status.outcome {
            None | Some(Outcome::Drained) => Ok(()),
            Some(_) => Err(setback(hop, format!("Offramp reported: {}", self.status.message), None)),
        }
    }

    /// Fails if waiting cannot help.
    async fn check_progress(&self, hop: HopName) -> Result<(), Setback> {
        let is_refusal = |reason| matches!(reason, Reason::CallRefused | Reason::EvictionForbidden);
        if let Some(blocker) = self.status.blockers.iter().find(|blocker| is_refusal(blocker.reason)) {
            let fix = "deploy the stack and apply the manifest again to restore Offramp's permissions; then look for \
                       an SCP, a permissions boundary or an admission rule that denies the call";
            return Err(setback(hop, blocker.problem(), Some(fix)));
        }
        if hop == EVENT && self.status.is_finished() {
            return Err(self.lost_event().await);
        }
        if hop == HOOK && self.scene.instances.iter().all(|it| Some(&it.id) != self.leaving.as_ref()) {
            return Err(setback(
                hop,
                "Auto Scaling terminated the instance without waiting for a lifecycle hook",
                None,
            ));
        }
        if hop == JOIN && self.scene.instances.len() < copy::SIZE as usize {
            let site = self.ground.site;
            // An earlier copy had the same name, and its activities are still listed.
            let activities = site.cloud().activities(&copy_name(&site.name)).await.unwrap_or_default();
            let mut failures =
                activities.into_iter().filter(|it| it.started_at >= self.since).filter_map(|it| it.failure);
            if let Some(failure) = failures.next() {
                return Err(setback(hop, format!("Auto Scaling could not launch: {failure}"), None));
            }
        }
        match self
            .scene
            .test_pods
            .iter()
            .find(|pod| pod.waiting_reason.as_deref() == Some("ImagePullBackOff"))
        {
            Some(_) => Err(setback(
                hop,
                "the test nodes cannot pull the pods' image",
                Some("name a pause image in your own registry with --image"),
            )),
            None => Ok(()),
        }
    }

    async fn lost_event(&self) -> Setback {
        let cause = match scale_in(&self.status) {
            Some(_) => "no event came, and Offramp found the waiting instance only by its regular check",
            None => "no event came",
        };
        let checks = doctor::check_routes(self.ground.site, self.installation).await;
        match checks.into_iter().find(|check| check.status == CheckStatus::Failed) {
            Some(fault) => setback(EVENT, format!("{cause}: {}", fault.detail), fault.fix.as_deref()),
            None => setback(
                EVENT,
                format!("{cause}. The rules and queues look right"),
                Some(
                    "look at the EventBridge rule's metric FailedInvocations, and at the intake function's log",
                ),
            ),
        }
    }

    async fn overdue(&self, hop: HopName, unread: Option<ApiError>) -> Setback {
        let late = |why: &str| format!("this did not happen within {}: {why}", duration(self.patience));
        let why_not_ready = |pod: &Pod| pod.unschedulable.clone().or(pod.waiting_reason.clone());
        let (why, fix) = match (unread, self.status.blockers.first()) {
            (Some(error), _) => (error.message, None),
            (_, Some(blocker)) => (blocker.problem(), blocker.fix()),
            _ if hop == EVENT => return self.lost_event().await,
            _ if hop == JOIN => (
                format!(
                    "{} launched, and {} joined",
                    text::count(self.scene.instances.len(), "instance"),
                    self.scene.usable_nodes().count()
                ),
                Some("check that the group's newest launch template version makes working nodes".into()),
            ),
            _ if hop == PODS && self.scene.test_pods.is_empty() => (
                "no pod was created".into(),
                Some(
                    "run `kubectl get events -n offramp` to see which admission rule or quota refused them"
                        .into(),
                ),
            ),
            _ => (
                self.scene
                    .test_pods
                    .iter()
                    .find_map(why_not_ready)
                    .unwrap_or_else(|| "Offramp gave no reason".into()),
                Some("run `offramp doctor`, and read the functions' log".into()),
            ),
        };
        setback(hop, late(&why), fix.as_deref())
    }
}
