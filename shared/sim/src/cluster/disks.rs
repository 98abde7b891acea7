//! Local volumes, whose data is on one machine and goes with it.

use offramp_core::{
    InstanceId, Timestamp,
    kubernetes::{ObjectName, Pod, Selector, Volume},
};

use super::KubeState;
use crate::{Actor, labels};

const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LostVolume {
    pub at: Timestamp,
    pub claim: ObjectName,
    pub instance: InstanceId,
}

impl KubeState {
    /// Binds the claim to a `local` PersistentVolume on this node.
    pub fn add_local_volume(&mut self, claim: ObjectName, node: &str) {
        let volume = Volume {
            claim: claim.clone(),
            name: format!("local-{}-{}", claim.namespace, claim.name),
            single_writer: true,
            node_affinity: vec![Selector::of(&labels(&[(HOSTNAME_LABEL, node)]))],
            on_host: true,
            ..Volume::default()
        };
        self.volumes.insert(claim.clone(), volume);
        self.put_on_disk(claim, node);
    }

    fn put_on_disk(&mut self, claim: ObjectName, node: &str) {
        let instance = self.hosts.get(node).and_then(|host| host.node.instance.clone());
        self.disks.extend(instance.map(|instance| (claim, (instance, self.timer.now))));
    }

    /// Binds a scheduled pod's local volumes, as `WaitForFirstConsumer` does. A node that reuses the name of a lost
    /// volume's node gives that volume a new, empty disk.
    pub(super) fn bind_local_volumes(&mut self, pod: &Pod) {
        for (directory, node) in pod.data_on_node().zip(pod.node.iter().cycle()) {
            if !self.disks.contains_key(&directory) {
                self.put_on_disk(directory, node);
            }
        }
        let is_local = self.workload_of(pod).is_some_and(|workload| workload.local_volumes);
        let Some(node) = pod.node.as_deref().filter(|_| is_local) else { return };
        for claim in pod.claim_names() {
            if !self.volumes.contains_key(&claim) {
                self.add_local_volume(claim, node);
            } else if !self.disks.contains_key(&claim) {
                self.put_on_disk(claim, node);
            }
        }
    }

    /// Returns the bound claims and `hostPath` directories whose data is on this machine, and since when it is there.
    pub fn local_volumes_on<'a>(
        &'a self,
        instance: &'a InstanceId,
    ) -> impl Iterator<Item = (&'a ObjectName, Timestamp)> {
        let here = self.disks.iter().filter(move |(_, (home, _))| home == instance);
        let is_kept = |name: &ObjectName| self.volumes.contains_key(name) || name.name.contains(':');
        here.filter(move |(claim, _)| is_kept(claim)).map(|(claim, (_, since))| (claim, *since))
    }

    /// Deletes the claim and its volume, as a person does who gives the data up.
    pub fn delete_claim(&mut self, claim: &ObjectName) {
        self.volumes.remove(claim);
        self.disks.remove(claim);
    }

    /// Deletes the pod's ephemeral claims, as the garbage collector does.
    pub(super) fn delete_ephemeral_claims(&mut self, pod: &Pod) {
        pod.ephemeral_claim_names().for_each(|claim| self.delete_claim(&claim));
    }

    /// Destroys the data on this machine. The claims stay bound, so their pods stay Pending.
    pub(crate) fn lose_volumes_of(&mut self, instance: &InstanceId) {
        let at = self.now();
        for claim in self.local_volumes_on(instance).map(|(claim, _)| claim.clone()).collect::<Vec<_>>() {
            self.disks.remove(&claim);
            self.journal.note(at, Actor::Ec2, Some(instance), format_args!("the volume of {claim} is lost"));
            self.lost_volumes.push(LostVolume { at, claim, instance: instance.clone() });
        }
    }
}
