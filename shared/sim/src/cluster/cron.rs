//! The CronJob controller.

use offramp_core::{SignedDuration, Timestamp, kubernetes::Owner};

use super::{KubeState, Way, Workload};

/// How many Jobs are kept, finished or not, so that a long run stays small.
const KEPT: u64 = 4;

#[derive(Debug)]
pub(super) struct CronJob {
    job: Workload,
    every: SignedDuration,
    next_at: Timestamp,
    runs: u64,
}

impl CronJob {
    fn owner(&self, run: u64) -> Owner {
        Owner { kind: "Job".into(), name: format!("{}-{run}", self.job.owner.name) }
    }
}

impl KubeState {
    /// Starts a copy of the Job at once and then at each interval. Each copy is a new owner, named `NAME-1`,
    /// `NAME-2` and so on, and all their pods have the label `app=NAME`.
    pub fn add_cron_job(&mut self, job: Workload, every: SignedDuration) {
        self.cron_jobs.push(CronJob { job, every, next_at: self.now(), runs: 0 });
    }

    /// Stops all CronJobs. The Jobs that have started run on.
    pub fn suspend_cron_jobs(&mut self) {
        self.cron_jobs.clear();
    }

    pub(super) fn step_cron_jobs(&mut self) -> bool {
        let Some(cron) = self.cron_jobs.iter_mut().find(|cron| self.timer.reached(cron.next_at)) else {
            return false;
        };
        (cron.runs, cron.next_at) = (cron.runs + 1, cron.next_at + cron.every);
        let (owner, expired) = (cron.owner(cron.runs), cron.owner(cron.runs.saturating_sub(KEPT)));
        let mut job = cron.job.clone();
        job.scale.name.name.clone_from(&owner.name);
        (job.template.owner, job.owner) = (Some(owner.clone()), owner.clone());
        let namespace = job.scale.name.namespace.clone();
        let left = self.pods_in(&namespace).filter(|pod| pod.owner.as_ref() == Some(&expired));
        for (name, grace) in left.map(|pod| (pod.name.clone(), pod.grace)).collect::<Vec<_>>() {
            self.remove_pod(&name, grace, Way::ByAnother);
        }
        self.workloads.remove(&(namespace.clone(), expired));
        self.workloads.insert((namespace.clone(), owner.clone()), job);
        self.queue_workload((namespace, owner));
        true
    }
}
