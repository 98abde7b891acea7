//! Paged lists.

use futures::try_join;
use http::StatusCode;
use offramp_core::kubernetes::{
    PodBrief,
    json::{Json, Metadata, nullable},
};
use offramp_engine::{ApiError, ApiErrorKind, Listing, Result};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, value::RawValue};

use crate::{
    paths,
    transport::{ApiCall, Transport},
};

/// The page size for whole objects, which run to 20 KiB each.
const OBJECTS_A_PAGE: &str = "500";
const ROWS_A_PAGE: &str = "2000";
const RESTARTS: usize = 2;
pub const UNFINISHED: &str = "status.phase!=Succeeded,status.phase!=Failed";

/// One page of a list. `metadata` and `items` are required, so that no other answer passes for an empty list.
#[derive(Deserialize)]
#[serde(bound = "T: DeserializeOwned")]
struct ListPage<T> {
    metadata: PageMetadata,
    #[serde(alias = "rows", deserialize_with = "nullable")]
    items: Vec<T>,
    #[serde(default, rename = "columnDefinitions", deserialize_with = "nullable")]
    columns: Vec<Column>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct PageMetadata {
    resource_version: String,
    r#continue: String,
}

#[derive(Deserialize)]
struct Column {
    name: String,
}

#[derive(Deserialize)]
struct Row {
    cells: Vec<Box<RawValue>>,
    object: RowObject,
}

#[derive(Deserialize)]
struct RowObject {
    metadata: Metadata,
}

#[derive(Deserialize)]
struct PartialObject {
    metadata: NameAndVersion,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NameAndVersion {
    name: String,
    resource_version: String,
}

impl crate::KubeCluster {
    /// Lists a kind through `pick`. Returns nothing if the kind is not installed, or the caller may not list it.
    pub async fn visible_objects<T: Send>(
        &self,
        api_version: &str,
        kind: &str,
        namespace: Option<&str>,
        mut pick: impl FnMut(Value) -> Option<T> + Send,
    ) -> Result<Vec<T>> {
        let (plural, mut found) = (paths::plural(kind), Vec::new());
        let Some(api) = paths::api(api_version) else { return Ok(found) };
        let path = namespace.map_or(format!("{api}/{plural}"), |it| paths::namespaced(&api, it, &plural));
        let listed = self.api.pages(
            ApiCall::get(path).with("limit", OBJECTS_A_PAGE),
            |page: ListPage<Value>, first| {
                if first {
                    found.clear();
                }
                found.extend(page.items.into_iter().filter_map(&mut pick));
                Ok(())
            },
        );
        match listed.await {
            Err(error) if !matches!(error.status, Some(403 | 404)) => Err(error),
            _ => Ok(found),
        }
    }
}

impl Transport {
    pub async fn list<T: Send + 'static>(&self, call: ApiCall) -> Result<Listing<T>>
    where
        Json<T>: DeserializeOwned,
    {
        self.list_some(call, Some).await
    }

    /// Lists objects and keeps only what `pick` makes of each, so that a large list need not be held.
    pub async fn list_some<T: Send + 'static, U: Send>(
        &self,
        call: ApiCall,
        mut pick: impl FnMut(T) -> Option<U> + Send,
    ) -> Result<Listing<U>>
    where
        Json<T>: DeserializeOwned,
    {
        self.gather(call.with("limit", OBJECTS_A_PAGE), |Json(item)| pick(item)).await
    }

    /// Lists the name and the resource version of each object.
    pub async fn versions(&self, path: String) -> Result<Vec<(String, String)>> {
        let call = ApiCall::get(path).into_metadata_list().with("limit", ROWS_A_PAGE);
        let pick = |PartialObject { metadata }| Some((metadata.name, metadata.resource_version));
        Ok(self.gather(call, pick).await?.items)
    }

    /// Gathers what `pick` makes of the items of all pages.
    async fn gather<T: DeserializeOwned + Send + 'static, U: Send>(
        &self,
        call: ApiCall,
        mut pick: impl FnMut(T) -> Option<U> + Send,
    ) -> Result<Listing<U>> {
        let mut listing = Listing { items: Vec::new(), version: String::new() };
        self.pages(call, |page: ListPage<T>, first| {
            if first {
                listing = Listing { items: Vec::new(), version: page.metadata.resource_version };
            }
            listing.items.extend(page.items.into_iter().filter_map(&mut pick));
            Ok(())
        })
        .await?;
        Ok(listing)
    }

    /// Visits each unfinished pod on a node. It asks for a Table, which leaves out the bulk of each pod.
    pub async fn survey_pods(&self, visit: &mut (dyn FnMut(PodBrief) + Send)) -> Result<()> {
        let call = ApiCall::get(paths::PODS)
            .into_table()
            .with("fieldSelector", format!("spec.nodeName!=,{UNFINISHED}"));
        self.pages(call.with("limit", ROWS_A_PAGE), |page: ListPage<Row>, _| {
            let column = page.columns.iter().position(|column| column.name == "Node");
            for row in page.items {
                let cell = column.and_then(|column| row.cells.get(column));
                let node = cell.and_then(|cell| serde_json::from_str(cell.get()).ok()).ok_or_else(|| {
                    ApiError::cluster(
                        ApiErrorKind::Unknown,
                        "GET /api/v1/pods: the table does not name each pod's node",
                    )
                })?;
                visit(row.object.metadata.pod_brief(node));
            }
            Ok(())
        })
        .await
    }

    /// Calls `take` with each page, and whether it is a first one: a list that expires midway starts again.
    async fn pages<T: DeserializeOwned + Send + 'static>(
        &self,
        call: ApiCall,
        mut take: impl FnMut(ListPage<T>, bool) -> Result<()> + Send,
    ) -> Result<()> {
        let (mut answer, mut first, mut restarts) = (self.send(&call).await?, true, 0);
        loop {
            if answer.code == StatusCode::GONE && restarts < RESTARTS {
                (answer, first, restarts) = (self.send(&call).await?, true, restarts + 1);
                continue;
            }
            let token = answer.parse_metadata::<PageMetadata>()?.r#continue;
            if token.is_empty() {
                return take(answer.parse()?, first);
            }
            // The API server works on the next page while this one is decoded.
            let next = call.clone().with("continue", token);
            let decode = async { take(answer.parse_in_background().await?, first) };
            (answer, first) = (try_join!(self.send(&next), decode)?.0, false);
        }
    }
}
