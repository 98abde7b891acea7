//! Lists the Retirements without reading the finished ones over and over. They are most of the list, for a day each.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use futures::future::try_join_all;
use offramp_core::{InstanceId, record::Retirement};
use offramp_engine::Result;

use crate::{
    paths::RETIREMENTS,
    transport::{ApiCall, Transport},
};

/// With fewer Retirements, a whole list costs no more than the calls that would spare it.
const WORTH_KEEPING: usize = 100;
/// With more changes, a whole list is cheaper than reading each.
const READ_BY_NAME: usize = 24;

type ByInstance = BTreeMap<InstanceId, Arc<Retirement>>;

/// The latest list, if it was a long one.
#[derive(Default)]
pub struct RetirementList(Mutex<ByInstance>);

impl RetirementList {
    /// Returns exactly what one consistent list would.
    pub async fn read(&self, api: &Transport) -> Result<Vec<Retirement>> {
        let known = self.latest().clone();
        let records = match brought_up_to_date(&known, api).await? {
            Some(records) => records,
            None => list(ApiCall::get(RETIREMENTS.all()), api).await?,
        };
        let kept = records.iter().filter(|_| records.len() >= WORTH_KEEPING);
        *self.latest() = kept.map(|record| (record.instance.clone(), record.clone())).collect();
        Ok(records.into_iter().map(Arc::unwrap_or_clone).collect())
    }

    fn latest(&self) -> MutexGuard<'_, ByInstance> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn list(call: ApiCall, api: &Transport) -> Result<Vec<Arc<Retirement>>> {
    Ok(api.list_some(call, |record: Option<Retirement>| record.map(Arc::new)).await?.items)
}

/// Lists the versions, and reads the Retirements that have changed. Returns `None` if a whole list is needed.
async fn brought_up_to_date(known: &ByInstance, api: &Transport) -> Result<Option<Vec<Arc<Retirement>>>> {
    if known.is_empty() {
        return Ok(None);
    }
    let versions = api.versions(RETIREMENTS.all()).await?.into_iter();
    let versions: Vec<(InstanceId, _)> =
        versions.filter_map(|(name, version)| Some((name.parse().ok()?, Some(version)))).collect();
    let unchanged =
        |(id, version): &(InstanceId, _)| known.get(id).filter(|it| it.version == *version).cloned();
    if versions.iter().filter(|listed| unchanged(listed).is_none()).count() > READ_BY_NAME {
        return Ok(None);
    }
    let read = |listed| async move {
        if let Some(record) = unchanged(listed) {
            return Ok(Some(record));
        }
        // A role such as the exporter's may list Retirements, and not get them.
        let by_name =
            ApiCall::get(RETIREMENTS.all()).with("fieldSelector", format!("metadata.name={}", listed.0));
        let record = list(by_name, api).await?.pop();
        // One that has changed again may not fit the others, as when it has handed its replacement on.
        Ok(record.filter(|it| it.version == listed.1))
    };
    try_join_all(versions.iter().map(read)).await.map(Option::from_iter)
}
