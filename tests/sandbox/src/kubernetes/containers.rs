//! What a simulated pod's container does, and how a kubelet reports it.

use std::{collections::BTreeMap, iter, time::Duration};

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

/// A pod annotation: how many milliseconds the pod takes to become Ready. With no probe, it is Pending until then.
pub const READY_AFTER_MS: &str = "sandbox/ready-after-ms";
/// A pod annotation: how many milliseconds the pod takes to stop. It is killed if its grace period is shorter.
pub const STOP_AFTER_MS: &str = "sandbox/stop-after-ms";
/// A pod annotation: the pod crashes too soon to be seen Ready.
pub const CRASH_LOOP: &str = "sandbox/crash-loop";
/// A pod annotation: the same, but only on nodes whose AMI's id starts with this.
pub const CRASH_ON_IMAGE: &str = "sandbox/crash-on-image";
/// A pod annotation: the container crashes this many milliseconds after each start.
pub const CRASH_AFTER_MS: &str = "sandbox/crash-after-ms";
/// A pod annotation: after this many milliseconds of being Ready, the pod fails its probe for good.
pub const UNREADY_AFTER_MS: &str = "sandbox/unready-after-ms";
/// A pod annotation: the pod fails on any node but those that it lists, and only there. Unless another annotation
/// says how, it never becomes Ready.
pub const READY_ONLY_ON: &str = "sandbox/ready-only-on";
/// A pod annotation: once deleted, the pod does not stop until the annotation is removed.
pub const HOLD: &str = "sandbox/hold";

/// A kubelet leaves this long between SIGTERM and SIGKILL, even if preStop has used up the grace period.
const LEAST_GRACE: Duration = Duration::from_secs(2);
const KILLED: u8 = 137;
const TERMINATED: u8 = 143;

#[derive(Clone, Deserialize)]
pub(super) struct Pod {
    pub metadata: Metadata,
    pub spec: Spec,
    pub status: Status,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Metadata {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub resource_version: String,
    pub deletion_timestamp: Option<Timestamp>,
    deletion_grace_period_seconds: Option<u64>,
    #[serde(default)]
    pub annotations: BTreeMap<String, String>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Spec {
    pub node_name: Option<String>,
    restart_policy: String,
    containers: Vec<Value>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Status {
    pub phase: String,
    start_time: Option<Timestamp>,
    #[serde(default)]
    conditions: Vec<Value>,
    #[serde(default)]
    container_statuses: Vec<Value>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Container {
    Running { ready: bool, restarts: u32 },
    BackingOff { restarts: u32 },
    Ended { code: u8 },
}

/// A state, and how long after the one before it comes.
pub(super) type Change = (Duration, Container);

/// A container's first restart is almost at once. Then the wait doubles from 10 s to five minutes.
fn back_off(restarts: u32) -> Duration {
    Duration::from_secs(restarts.checked_sub(1).map_or(1, |doublings| (10 << doublings.min(5)).min(300)))
}

impl Pod {
    pub fn is_on(&self, node: &str) -> bool {
        self.spec.node_name.as_deref() == Some(node)
    }

    pub fn has_ended(&self) -> bool {
        matches!(&*self.status.phase, "Succeeded" | "Failed")
    }

    fn duration(&self, annotation: &str) -> Option<Duration> {
        self.metadata.annotations.get(annotation)?.parse().ok().map(Duration::from_millis)
    }

    /// The pod as it behaves on a node with this AMI.
    pub fn on_image(mut self, image: &str) -> Self {
        if self.metadata.annotations.get(CRASH_ON_IMAGE).is_some_and(|start| image.starts_with(start)) {
            self.metadata.annotations.insert(CRASH_LOOP.into(), String::new());
        }
        self
    }

    /// From when it is bound until it is deleted. A crash loop has no end.
    pub fn life(&self) -> Box<dyn Iterator<Item = Change> + Send> {
        let good_nodes = self.metadata.annotations.get(READY_ONLY_ON);
        let is_on_good_node = good_nodes.map(|nodes| nodes.split(',').any(|node| self.is_on(node)));
        let [crash_after, unready_after] = [CRASH_AFTER_MS, UNREADY_AFTER_MS]
            .map(|name| self.duration(name).filter(|_| is_on_good_node != Some(true)));
        let ready_after = self.duration(READY_AFTER_MS).unwrap_or_default();
        if self.metadata.annotations.contains_key(CRASH_LOOP)
            || (is_on_good_node == Some(false) && crash_after.or(unready_after).is_none())
        {
            return Box::new(iter::once((ready_after, Container::BackingOff { restarts: 7 })));
        }
        // With no probe, a pod is Ready whenever its container runs.
        let has_probe = self.spec.containers.iter().any(|container| container["readinessProbe"].is_object());
        let (pending, warming) =
            if has_probe { (Duration::ZERO, ready_after) } else { (ready_after, Duration::ZERO) };
        let is_restarted = self.spec.restart_policy != "Never";
        let run = move |restarts: u32| {
            let running = |ready| Container::Running { ready, restarts };
            let mut moments = vec![(Duration::ZERO, running(warming.is_zero()))];
            moments.extend((!warming.is_zero()).then(|| (warming, running(true))));
            moments.extend(unready_after.map(|after| (warming + after, running(false))));
            if let Some(crash) = crash_after {
                moments.retain(|(at, _)| *at < crash);
                moments.push((
                    crash,
                    if is_restarted {
                        Container::BackingOff { restarts }
                    } else {
                        Container::Ended { code: 1 }
                    },
                ));
            }
            let (mut wait, mut last) = (restarts.checked_sub(1).map_or(pending, back_off), Duration::ZERO);
            moments.into_iter().map(move |(at, state)| {
                (std::mem::take(&mut wait) + at - std::mem::replace(&mut last, at), state)
            })
        };
        Box::new((0..if crash_after.is_some() && is_restarted { u32::MAX } else { 1 }).flat_map(run))
    }

    /// How it ends, and how long after its deletion.
    pub fn ending(&self) -> Change {
        let grace = Duration::from_secs(self.metadata.deletion_grace_period_seconds.unwrap_or_default());
        let sleeps = self
            .spec
            .containers
            .iter()
            .filter_map(|it| it["lifecycle"]["preStop"]["sleep"]["seconds"].as_u64());
        let pre_stop = Duration::from_secs(sleeps.max().unwrap_or_default()).min(grace);
        let (needed, left) =
            (self.duration(STOP_AFTER_MS).unwrap_or_default(), (grace - pre_stop).max(LEAST_GRACE));
        // A server ends in good order on SIGTERM, while work that is meant to finish has failed.
        let on_sigterm = if self.spec.restart_policy == "Always" { 0 } else { TERMINATED };
        (
            pre_stop + needed.min(left),
            Container::Ended { code: if needed > left { KILLED } else { on_sigterm } },
        )
    }

    /// The status that a kubelet writes next.
    pub fn status_with(&self, container: Container, now: Timestamp) -> Value {
        let before = self.status.container_statuses.first().unwrap_or(&Value::Null);
        let restarts_so_far = before["restartCount"].as_u64().unwrap_or_default();
        let exit = |code: u8| {
            let reason = if code == 0 { "Completed" } else { "Error" };
            json!({"terminated": {"exitCode": code, "reason": reason, "finishedAt": now}})
        };
        let (phase, ready, restarts, state, last_state) = match container {
            Container::Running { ready, restarts } => {
                let goes_on =
                    before["state"]["running"].is_object() && restarts_so_far == u64::from(restarts);
                let state =
                    if goes_on { before["state"].clone() } else { json!({"running": {"startedAt": now}}) };
                ("Running", ready, restarts.into(), state, before["lastState"].clone())
            }
            Container::BackingOff { restarts } => (
                "Running",
                false,
                restarts.into(),
                json!({"waiting": {"reason": "CrashLoopBackOff"}}),
                exit(1),
            ),
            Container::Ended { code } => {
                let phase = if code == 0 { "Succeeded" } else { "Failed" };
                (phase, false, restarts_so_far, exit(code), before["lastState"].clone())
            }
        };
        let mut conditions = self.status.conditions.clone();
        for (kind, holds) in [("PodScheduled", true), ("Ready", ready)] {
            let status = if holds { "True" } else { "False" };
            conditions.retain(|condition| condition["type"] != kind || condition["status"] == status);
            if !conditions.iter().any(|condition| condition["type"] == kind) {
                conditions.push(json!({"type": kind, "status": status, "lastTransitionTime": now}));
            }
        }
        json!({
            "phase": phase,
            "startTime": self.status.start_time.unwrap_or(now),
            "conditions": conditions,
            "containerStatuses": [{
                "name": "main", "image": "app", "imageID": "", "ready": ready, "restartCount": restarts,
                "state": state, "lastState": last_state,
            }],
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{Container::*, *};

    fn pod(annotations: Value, container: Value) -> Pod {
        serde_json::from_value(json!({
            "metadata": {
                "name": "a", "namespace": "default", "uid": "1", "resourceVersion": "1",
                "annotations": annotations, "deletionGracePeriodSeconds": 30,
            },
            "spec": {"nodeName": "new", "restartPolicy": "Always", "containers": [container]},
            "status": {"phase": "Pending"},
        }))
        .unwrap()
    }

    fn life(annotations: Value, has_probe: bool) -> Vec<(u64, Container)> {
        let pod = pod(annotations, if has_probe { json!({"readinessProbe": {}}) } else { json!({}) });
        pod.life().take(6).map(|(after, state)| (after.as_secs(), state)).collect()
    }

    fn running(ready: bool, restarts: u32) -> Container {
        Running { ready, restarts }
    }

    #[test]
    fn with_no_probe_a_crash_loop_is_ready_between_crashes() {
        let cycle = |wait, restarts| [(wait, running(true, restarts)), (3, BackingOff { restarts })];
        assert_eq!(
            life(json!({CRASH_AFTER_MS: "3000"}), false),
            [cycle(0, 0), cycle(1, 1), cycle(10, 2)].concat()
        );
        assert_eq!([2, 5, 6, 99].map(|restarts| back_off(restarts).as_secs()), [20, 160, 300, 300]);
    }

    #[test]
    fn with_a_probe_it_is_ready_only_if_it_lasts_long_enough() {
        let crashing = |after: &str| life(json!({READY_AFTER_MS: "5000", CRASH_AFTER_MS: after}), true);
        let (start, crash) = ((0, running(false, 0)), BackingOff { restarts: 0 });
        assert_eq!(crashing("20000")[..3], [start, (5, running(true, 0)), (15, crash)]);
        assert_eq!(crashing("3000")[..3], [start, (3, crash), (1, running(false, 1))]);
    }

    #[test]
    fn a_pod_fails_only_away_from_its_good_nodes() {
        let failing = |good: &str| life(json!({UNREADY_AFTER_MS: "15000", READY_ONLY_ON: good}), true);
        assert_eq!(failing("old"), [(0, running(true, 0)), (15, running(false, 0))]);
        assert_eq!(failing("old,new"), [(0, running(true, 0))]);
        assert_eq!(life(json!({READY_ONLY_ON: "old"}), true), [(0, BackingOff { restarts: 7 })]);
    }

    #[test]
    fn a_pod_is_killed_at_the_end_of_its_grace_period_or_two_seconds_after_its_pre_stop() {
        for (pre_stop, needs, ends_after, code) in
            [(5, 3, 8, 0), (5, 60, 30, KILLED), (30, 60, 32, KILLED), (30, 1, 31, 0)]
        {
            let container = json!({"lifecycle": {"preStop": {"sleep": {"seconds": pre_stop}}}});
            let pod = pod(json!({STOP_AFTER_MS: format!("{needs}000")}), container);
            assert_eq!(pod.ending(), (Duration::from_secs(ends_after), Ended { code }));
        }
    }
}
