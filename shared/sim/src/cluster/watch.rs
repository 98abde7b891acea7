//! Watches of pods and PDBs.

use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use offramp_core::kubernetes::{ObjectName, Pdb, Pod};
use offramp_engine::{Change, Feed};

use super::KubeState;

#[derive(Debug, Default)]
pub(super) struct Feeds {
    watchers: Vec<(Feed, UnboundedSender<Change>)>,
    /// The deleted pods, each with the version at which it went, for watches that start from an earlier one.
    gone_pods: Vec<(u64, Option<String>, String)>,
    gone_pdbs: Vec<(u64, ObjectName)>,
}

fn shows_pod(feed: &Feed, on: Option<&String>) -> bool {
    matches!(feed, Feed::Pods { node, .. } if Some(node) == on)
}

fn shows_pdb(feed: &Feed, name: &ObjectName) -> bool {
    matches!(feed, Feed::Pdbs { namespace, .. } if namespace.as_ref().is_none_or(|only| *only == name.namespace))
}

impl Feeds {
    fn send(&mut self, shows: impl Fn(&Feed) -> bool, change: impl Fn() -> Change) {
        self.watchers
            .retain(|(feed, to)| !to.is_closed() && (!shows(feed) || to.unbounded_send(change()).is_ok()));
    }

    pub(super) fn pod_changed(&mut self, pod: &Pod) {
        self.send(|feed| shows_pod(feed, pod.node.as_ref()), || Change::Pod(Box::new(pod.clone())));
    }

    pub(super) fn pod_gone(&mut self, pod: Pod, version: u64) {
        self.send(|feed| shows_pod(feed, pod.node.as_ref()), || Change::PodGone { uid: pod.uid.clone() });
        self.gone_pods.push((version, pod.node, pod.uid));
    }

    pub(super) fn pdb_changed(&mut self, pdb: &Pdb) {
        self.send(|feed| shows_pdb(feed, &pdb.name), || Change::Pdb(pdb.clone()));
    }

    pub(super) fn pdb_gone(&mut self, name: &ObjectName, version: u64) {
        self.send(|feed| shows_pdb(feed, name), || Change::PdbGone(name.clone()));
        self.gone_pdbs.push((version, name.clone()));
    }
}

impl KubeState {
    /// Starts a watch. It begins with what changed since the listing, each object in its latest state.
    pub(super) fn watch(&mut self, feed: Feed) -> UnboundedReceiver<Change> {
        let (Feed::Pods { since, .. } | Feed::Pdbs { since, .. }) = &feed;
        let since = since.parse().unwrap_or(0);
        let mut missed = Vec::new();
        for (version, node, uid) in &self.feeds.gone_pods {
            if *version > since && shows_pod(&feed, node.as_ref()) {
                missed.push((*version, Change::PodGone { uid: uid.clone() }));
            }
        }
        for (version, name) in &self.feeds.gone_pdbs {
            if *version > since && shows_pdb(&feed, name) {
                missed.push((*version, Change::PdbGone(name.clone())));
            }
        }
        let pods =
            self.residents.iter().filter(|r| r.version > since && shows_pod(&feed, r.pod.node.as_ref()));
        missed.extend(pods.map(|resident| (resident.version, Change::Pod(Box::new(resident.pod.clone())))));
        let pdbs = self.budgets.values().filter(|b| b.version > since && shows_pdb(&feed, &b.pdb.name));
        missed.extend(pdbs.map(|budget| (budget.version, Change::Pdb(budget.pdb.clone()))));
        missed.sort_by_key(|(version, _)| *version);

        let (sender, receiver) = unbounded();
        if missed.into_iter().all(|(_, change)| sender.unbounded_send(change).is_ok()) {
            self.feeds.watchers.push((feed, sender));
        }
        receiver
    }

    /// Ends every watch, as a restart of the API server does.
    pub fn end_watches(&mut self) {
        self.feeds.watchers.clear();
    }
}
