//! Restores Retirements that were deleted while their group was still larger because of them.

use offramp_core::{
    InstanceId,
    record::{Record, SurgeBackup},
    seconds,
};

use crate::{
    ApiError, ApiErrorKind, Engine, Members, Result,
    lease::{Held, Urgency},
};

impl Engine {
    /// Notes on the Lease what a stored record is about to add, if the Lease can be taken at once.
    pub(crate) async fn back_up(&self, record: &Record) -> Result<()> {
        let Some((lease, _)) = self.lease_and_records(self.now() + seconds(1), Urgency::Reconcile).await?
        else {
            return Err(ApiError::cluster(ApiErrorKind::Busy, "the fleet Lease is held"));
        };
        let written = lease.write_ahead(record).await;
        lease.release(None).await;
        written
    }

    /// Restores deleted records from the Lease. One that cannot be restored stays there for the next holder.
    pub(crate) async fn restore_deleted_records(&self, lease: &Held, records: &mut Vec<Record>) {
        let unresolved = lease.surges().unresolved(records);
        for (instance, name) in unresolved {
            if let Ok(Some(group)) = self.reads.group(&name).await {
                lease.surges().resolve(&instance, &group, self.now());
            }
        }
        let orphaned = lease.surges().compare(records);
        for (instance, surge) in orphaned {
            let successor = records.iter().find(|record| record.instance == instance).cloned();
            match self.restore(&instance, successor, surge).await {
                Ok(record) => {
                    tracing::warn!(%instance, "restored a deleted Retirement, to release its surge");
                    lease.surges().note(&record);
                    if let Err(error) = lease.store_surges().await {
                        tracing::warn!(fault = %error, %instance, "could not note the restored Retirement on the Lease");
                    }
                    self.wake_all(
                        record.status.is_active().then(|| self.wake_up_for(&record)).into_iter().collect(),
                    )
                    .await;
                    records.retain(|other| other.instance != instance);
                    records.push(record);
                }
                Err(error) => {
                    tracing::warn!(fault = %error, %instance, "could not restore a deleted Retirement")
                }
            }
        }
    }

    async fn restore(
        &self,
        instance: &InstanceId,
        successor: Option<Record>,
        surge: SurgeBackup,
    ) -> Result<Record> {
        let names: Vec<_> = surge.group().map(str::to_owned).into_iter().collect();
        let group = self.cloud.groups(&names, Members::With).await?.pop();
        let members: Vec<_> =
            group.iter().flat_map(|group| &group.members).map(|member| member.id.clone()).collect();
        let instances = self.cloud.instances(&members).await?;
        let mut record = successor.unwrap_or_else(|| Record::blank(instance.clone()));
        surge.restore(&mut record, group.as_ref(), &instances, self.now());
        self.store_record(record).await
    }
}
