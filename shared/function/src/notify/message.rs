//! The JSON form of a notification. Receivers depend on it: add fields, and change none within a version.

use std::collections::BTreeMap;

use offramp_core::{
    CauseKind, InstanceId, Timestamp,
    record::{
        Outcome,
        blocker::{Blocker, Reason},
        notification::{Notification, NotificationKind},
    },
    text,
};
use serde_json::{Value, json};

const VERSION: u32 = 1;
/// The most notifications of one sweep that are sent singly. More become a digest.
const HANDFUL: usize = 5;
const BLOCKERS_SHOWN: usize = 10;
const BLOCKERS_IN_TEXT: usize = 3;
const DIGEST_LINES: usize = 15;
/// The line limit in a digest for notifications of harm. These lines stay whole, as they name the pods and claims.
const DIGEST_HARM_LINES: usize = 30;
/// The size limit of a digest, which leaves room for the rest within SNS's 256 KiB.
const DIGEST_BYTES: usize = 200_000;

pub fn messages(cluster: &str, notifications: &[Notification]) -> Vec<Value> {
    if notifications.len() > HANDFUL {
        return vec![digest(cluster, notifications)];
    }
    notifications.iter().map(|notification| single(cluster, notification)).collect()
}

/// Returns the important notifications. Those about one instance become one, under the headline of the most urgent.
pub fn important(notifications: &[Notification]) -> Vec<Notification> {
    let mut merged: Vec<Notification> = Vec::new();
    for next in notifications.iter().filter(|notification| notification.important) {
        let Some(earlier) =
            merged.iter_mut().find(|it| it.instance.is_some() && it.instance == next.instance)
        else {
            merged.push(next.clone());
            continue;
        };
        let message = format!("{}. Then: {}", earlier.message, next.message);
        if urgency(next) < urgency(earlier) {
            *earlier = next.clone();
        }
        earlier.message = message;
    }
    merged
}

fn single(cluster: &str, notification: &Notification) -> Value {
    let mut message = json!({"version": VERSION, "cluster": cluster});
    if let (Some(message), Value::Object(fields)) = (message.as_object_mut(), json!(notification)) {
        message.extend(fields);
    }
    message["blockers"] = notification.blockers.iter().take(BLOCKERS_SHOWN).map(blocker).collect();
    message["title"] = json!(format!("{cluster}: {}", headline(notification)));
    message["text"] = json!(lines(notification).iter().map(|line| tidy(line)).collect::<Vec<_>>().join("\n"));
    message["counts"] = json!(BTreeMap::from([(notification.kind, 1)]));
    message["notifications"] = json!([]);
    message
}

fn blocker(blocker: &Blocker) -> Value {
    let mut shown = json!(blocker);
    shown["problem"] = json!(blocker.problem());
    shown["fix"] = json!(blocker.fix());
    shown
}

/// Returns one message for many notifications. It has every field of a single one, so that one template serves both.
fn digest(cluster: &str, all: &[Notification]) -> Value {
    let mut all: Vec<_> = all.iter().collect();
    all.sort_by_key(|notification| (urgency(notification), notification.at));
    let mut counts = BTreeMap::new();
    for notification in &all {
        *counts.entry(notification.kind).or_insert(0) += 1;
    }
    let mut words = BTreeMap::new();
    for notification in &all {
        *words.entry((!left_harmed(notification), notification.kind, word(notification))).or_insert(0) += 1;
    }
    let summary: Vec<_> = words.iter().map(|((.., word), count)| format!("{count} {word}")).collect();
    let summary = summary.join(", ");
    let limit = |n: &Notification| if names_harm(n) { DIGEST_HARM_LINES } else { DIGEST_LINES };
    let mut lines = vec![summary.clone()];
    for (_, n) in all.iter().enumerate().take_while(|(index, n)| *index < limit(n)) {
        let line = tidy(&format!("{}: {}", headline(n), n.message));
        lines.push(if names_harm(n) { line } else { text::clip(&line, 190) });
    }
    let left_out = all.len() + 1 - lines.len();
    if left_out > 0 {
        lines.push(format!("and {left_out} more; `offramp status` lists them"));
    }
    let harmed = match all.iter().filter(|notification| left_harmed(notification)).count() {
        0 => String::new(),
        number => format!(", {} not drained cleanly", text::count(number, "node")),
    };
    let mut bytes = json!(lines).to_string().len();
    let listed = all.iter().map(|notification| single(cluster, notification)).take_while(|message| {
        bytes += message.to_string().len();
        bytes <= DIGEST_BYTES
    });
    json!({
        "version": VERSION,
        "cluster": cluster,
        "kind": "Digest",
        "at": all.iter().map(|notification| notification.at).max(),
        "message": summary,
        "instance": null, "node": null, "group": null, "cause": null, "deadline": null, "outcome": null,
        "blockers": [],
        "important": all.iter().any(|notification| notification.important),
        "title": format!("{cluster}: {} notifications{harmed}", all.len()),
        "text": lines.join("\n"),
        "counts": counts,
        "notifications": listed.collect::<Vec<_>>(),
    })
}

/// Returns a notification's rank in a digest. What needs a person comes first, and so survives a cut.
fn urgency(notification: &Notification) -> u8 {
    match notification.kind {
        NotificationKind::Brake | NotificationKind::RollHalted => 0,
        _ if left_harmed(notification) => 1,
        NotificationKind::Forced => 2,
        NotificationKind::GaveUp | NotificationKind::Blocked | NotificationKind::ApprovalDue => 3,
        NotificationKind::Finding
        | NotificationKind::StageFinished
        | NotificationKind::RollFinished
        | NotificationKind::Switch => 4,
        NotificationKind::Started | NotificationKind::Finished => 5,
    }
}

fn left_harmed(notification: &Notification) -> bool {
    notification.outcome.is_some_and(Outcome::is_harmful)
}

fn names_harm(notification: &Notification) -> bool {
    left_harmed(notification) || notification.kind == NotificationKind::Forced
}

/// Returns what a digest counts the notification as.
fn word(notification: &Notification) -> &'static str {
    match notification.kind {
        _ if left_harmed(notification) => "not drained cleanly",
        _ if notification.outcome == Some(Outcome::LeftCordoned) => "left cordoned",
        NotificationKind::Started => "started",
        NotificationKind::Blocked => "blocked",
        NotificationKind::Forced => "with pods stopped by force",
        NotificationKind::Finished => "finished",
        NotificationKind::GaveUp => "not retired",
        NotificationKind::Finding => "with a warning",
        NotificationKind::Brake => "stopped by a circuit breaker",
        NotificationKind::StageFinished => "done with a stage",
        NotificationKind::ApprovalDue => "awaiting approval",
        NotificationKind::RollHalted => "halted",
        NotificationKind::RollFinished => "done rolling",
        NotificationKind::Switch => "switched on or off",
    }
}

/// Returns what happened in a few words. They come before the node's name, since an email's subject is cut short.
fn headline(notification: &Notification) -> String {
    let node = match (&notification.headline, &notification.node, &notification.instance) {
        (Some(headline), ..) => return tidy(headline),
        (None, Some(node), Some(instance)) => format!("{node} ({instance})"),
        (None, _, instance) => instance.as_ref().map(ToString::to_string).unwrap_or_default(),
    };
    let interruption = notification.cause.filter(|cause| cause.is_interruption());
    tidy(&match (notification.kind, notification.outcome) {
        (NotificationKind::Started, _) => format!("retiring {node}"),
        (NotificationKind::Blocked, _) => match interruption {
            Some(cause) => format!("{cause}, and the drain is blocked on {node}"),
            None => format!("the drain is blocked on {node}"),
        },
        (NotificationKind::Forced, _) => format!("pods were stopped by force on {node}"),
        (_, Some(Outcome::Drained)) => format!("drained and removed {node}"),
        (_, Some(Outcome::Forced)) if notification.cause == Some(CauseKind::Repair) => {
            format!("a repair removed the unhealthy node {node}")
        }
        (_, Some(Outcome::Forced)) => format!("pods or data came to harm on {node}"),
        (_, Some(Outcome::Undrained)) => format!("pods went down with {node}"),
        (_, Some(Outcome::Unrecovered)) => format!("a workload did not recover from the drain of {node}"),
        (_, Some(Outcome::LeftCordoned)) => format!("cordoned, but could not remove {node}"),
        (_, Some(Outcome::GaveUp)) => format!("gave up on retiring {node}"),
        (_, Some(Outcome::NeverJoined)) => format!("a new instance never joined the cluster: {node}"),
        (_, Some(Outcome::Joined | Outcome::Survived | Outcome::Recovered | Outcome::Cancelled)) => {
            format!("no longer retiring {node}")
        }
        (_, Some(Outcome::Reported) | None) if notification.important => format!("please look at {node}"),
        (_, Some(Outcome::Reported) | None) => format!("a note on {node}"),
    })
}

fn lines(notification: &Notification) -> Vec<String> {
    let mut lines = vec![notification.message.clone()];
    let serious: Vec<_> = notification.blockers.iter().filter(|it| it.reason.needs_attention()).collect();
    for blocker in serious.iter().take(BLOCKERS_IN_TEXT) {
        for line in
            [Some(blocker.problem()), blocker.fix().map(|fix| format!("Fix: {fix}"))].into_iter().flatten()
        {
            if !lines.iter().any(|earlier| earlier.contains(&line)) {
                lines.push(line);
            }
        }
    }
    if serious.len() > BLOCKERS_IN_TEXT {
        lines.push(format!("and {} more", serious.len() - BLOCKERS_IN_TEXT));
    }
    // Any other message names its group and its cause itself.
    if let Some(instance) = &notification.instance {
        let deadline = notification.deadline.filter(|_| notification.outcome.is_none());
        let facts = [
            notification.cause.map(|cause| format!("Cause: {cause}")),
            notification.group.as_ref().map(|group| format!("Group: {group}")),
            deadline.map(|deadline| format!("Deadline: {}", text::moment(deadline))),
            Some(format!("Details: `offramp explain {instance}`")),
        ];
        lines.extend(facts.into_iter().flatten());
    }
    lines
}

/// Makes a line printable, so that outside text cannot add a line, and clips it. A headline and two timeline entries fit.
fn tidy(line: &str) -> String {
    text::clip(&text::printable(line), 2_800)
}

/// Returns one message of each shape that a template must handle.
pub fn samples() -> Vec<Value> {
    let breaker =
        Notification::of_fleet(NotificationKind::Brake, "a sample", "a \"sample\"", Timestamp::UNIX_EPOCH);
    let blocked = Notification {
        kind: NotificationKind::Blocked,
        instance: Some(InstanceId::numbered(1)),
        node: Some("node".into()),
        group: Some("group".into()),
        cause: Some(CauseKind::Spot),
        deadline: Some(breaker.at),
        blockers: vec![Blocker::new(Reason::PdbNeverAllows)],
        headline: None,
        ..breaker.clone()
    };
    vec![single("sample", &blocked), single("sample", &breaker), digest("sample", &[blocked])]
}
