//! Puts into words what the planner would do about a blocker.

use offramp_core::{
    record::blocker::{Reason, Step},
    retire::{HoldForecast, Holds, Remedy},
};

pub fn next(reason: Reason, forecast: HoldForecast) -> String {
    let HoldForecast { remedy, limit, has_last_call, do_not_disrupt_holds } = forecast;
    let gives_up = limit.map_or("waits".to_owned(), |(_, after)| format!("gives up after {after}"));
    let at_deadline = match has_last_call {
        true => "deletes the pod gracefully just before its deadline",
        false => "loses the pod with the machine",
    };
    let waits = format!("Offramp {gives_up} or, if the instance must go, {at_deadline}");
    match (reason, limit, remedy) {
        (Reason::LocalVolume, ..) => {
            "Offramp starts no voluntary retirement; a scale-in or a spot interruption loses the data"
                .to_owned()
        }
        (Reason::NotRunAgain, ..) => {
            "a voluntary retirement gives up; a scale-in or a spot interruption ends the pod".to_owned()
        }
        (Reason::NoRoom, ..) => {
            "a voluntary retirement gives up; a scale-in or a spot interruption leaves the pod Pending"
                .to_owned()
        }
        (Reason::PodsKeepReturning, ..) => {
            "each eviction brings another pod to the node, so a voluntary retirement gives up; once the node has \
             gone, none can run"
                .to_owned()
        }
        (Reason::DoNotDisrupt, ..) => match do_not_disrupt_holds {
            Holds::ScaleInsToo => "replacements and scale-ins wait; a spot interruption does not",
            Holds::VoluntaryRetirements => "replacements wait; a scale-in or a spot interruption does not",
            Holds::Nothing => "nothing waits for it while the node is not Ready",
        }
        .to_owned(),
        (Reason::Held | Reason::LastReadyPod, ..) => {
            format!("a voluntary retirement waits, and {gives_up}; a deadline ends the wait")
        }
        (_, Some((Step::GoOn, after)), _) => format!("Offramp waits {after} for the node, then goes on"),
        (Reason::Finalizer | Reason::KubeletDead, ..) => {
            format!("a drain waits for it, and a replacement {gives_up}")
        }
        (.., Some(Remedy::Teardown)) => "teardown is on, so a drain deletes the pod gracefully".to_owned(),
        (.., Some(Remedy::IgnorePdb)) => "it is annotated offramp/ignore-pdb, so a drain deletes it gracefully".to_owned(),
        (.., Some(Remedy::ExtraReplica)) => {
            format!("Offramp tries an extra replica, where that is safe. Failing that, {waits}")
        }
        (.., Some(Remedy::DeleteUnready(after))) => {
            format!("Offramp deletes the node's unready pods after {after}. Failing that, {waits}")
        }
        (.., None) => format!("a drain hangs. {waits}"),
    }
}
