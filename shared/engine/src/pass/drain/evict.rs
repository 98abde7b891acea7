//! Carries out one round of evictions and deletions, and records what it does to the pods.

use offramp_core::{
    Period, SignedDuration,
    drain::{Bypass, Deletion, Round},
    objects::{Node, Pod, Refusal},
    record::{Drain, EntryKind},
    seconds,
    text::{count, some_of},
};

use super::{Pace, Pass, RESERVE, View};
use crate::{
    Eviction, Result, events,
    removals::{Answer, Removal, Sending},
};

const SLOW_ROUND: SignedDuration = seconds(2);

impl Pass<'_> {
    pub(super) async fn carry_out(&mut self, round: Round, view: &mut View, node: &Node) -> Result<()> {
        self.record_harm(&round).await?;
        let (asked_at, lanes) = (self.now(), round.lanes.len());
        // An eviction that is cut off has to be sent again.
        let last_start = self.until - RESERVE - seconds(if self.is_strained { 3 } else { 2 });
        let sending =
            Sending { until: last_start.min(asked_at + seconds(12)), is_intake: self.pace == Pace::Hurried };
        let answers = self.removals.send(round, sending, view.pdbs()).await;
        self.is_strained |= lanes > 1 && self.now() > asked_at + SLOW_ROUND;
        answers.into_iter().for_each(|answer| self.take_answer(answer, view, node));
        Ok(())
    }

    pub(super) fn take_answer(&mut self, (removal, answer): Answer, view: &mut View, node: &Node) {
        let now = self.now();
        match (removal, answer) {
            (_, Eviction::Refused(Refusal::Failed(_) | Refusal::Unanswered))
            | (Removal::Delete(_), Eviction::Refused(_)) => {}
            (Removal::Evict(pod), Eviction::Refused(_)) => {
                // Unless an earlier call has stopped it, the pod may yet finish in its own time.
                if view.pods().any(|known| known.uid == pod.uid && !known.is_terminating()) {
                    self.status_mut()
                        .drain
                        .iter_mut()
                        .for_each(|drain| drain.disrupted_pods.retain(|name| *name != pod.name));
                }
            }
            (Removal::Evict(pod), Eviction::Gone) => {
                view.now_stopping(&Pod { ready: false, ..pod }, seconds(0), now)
            }
            (Removal::Evict(pod), Eviction::Accepted) => {
                view.now_stopping(&pod, pod.grace, now);
                self.events.push(self.dialect().evicted(&pod, node, now));
                self.record_eviction(&pod);
            }
            (Removal::Delete(Deletion { pod, grace, bypass }), _) => {
                view.now_stopping(&pod, grace, now);
                let message = format!(
                    "{}: Offramp deleted the pod with a grace period of {}",
                    title(bypass),
                    Period(grace)
                );
                self.events.push(events::deleted(&pod, message, now));
            }
        }
    }

    fn record_eviction(&mut self, pod: &Pod) {
        let now = self.now();
        let Some(drain) = &mut self.status_mut().drain else { return };
        drain.count_eviction(pod, now);
        if drain.first_eviction_at.is_none() {
            drain.first_eviction_at = Some(now);
            let pods = drain.pods;
            self.status_mut()
                .note(EntryKind::Evicting, format!("evicting {}", count(pods as usize, "pod")), now)
                .pods = Some(pods);
        }
        if let Some(key) = &pod.do_not_disrupt {
            let message = format!("evicted {} although it is annotated {key}", pod.name);
            self.status_mut().note(EntryKind::Forced, message, now).pods = Some(1);
        }
    }

    /// Stored before the calls, so that no crash leaves harm unrecorded.
    async fn record_harm(&mut self, round: &Round) -> Result<()> {
        let (now, before) = (self.now(), self.status().drain.clone());
        let status = self.status_mut();
        for bypass in [Bypass::LastCall, Bypass::Teardown, Bypass::Unready] {
            let drain = status.drain.get_or_insert(Drain::begin(now));
            let pods = round
                .deletions
                .iter()
                .filter(|deletion| deletion.bypass == bypass)
                .map(|deletion| &deletion.pod);
            let pods: Vec<_> = pods.filter(|pod| drain.delete_past_pdb(&pod.name)).collect();
            if pods.is_empty() {
                continue;
            }
            drain.last_call |= bypass == Bypass::LastCall;
            if pods.iter().any(|pod| !drain.is_latecomer(pod)) {
                drain.advance(now);
            }
            let (held, names) = (count(pods.len(), "held pod"), some_of(pods.iter().map(|pod| &pod.name)));
            let message = format!("{}: deleting {held} gracefully: {names}", title(bypass));
            status.note(EntryKind::Forced, message, now).pods = Some(pods.len() as u32);
        }
        let protected = round.lanes.iter().flatten().filter(|pod| pod.do_not_disrupt.is_some());
        let drain = status.drain.get_or_insert(Drain::begin(now));
        drain.disrupted_pods.extend(protected.map(|pod| pod.name.clone()));
        if self.status().drain != before { self.save().await } else { Ok(()) }
    }
}

fn title(bypass: Bypass) -> &'static str {
    match bypass {
        Bypass::LastCall => "last call",
        Bypass::Teardown => "teardown",
        Bypass::Unready => "unready for too long",
    }
}
