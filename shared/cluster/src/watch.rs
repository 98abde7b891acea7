//! A watch as a stream of changes.

use std::time::Duration;

use futures::{StreamExt, stream::BoxStream};
use http_body_util::BodyExt;
use kube::client::Body;
use offramp_core::kubernetes::{Pdb, Pod, json::Json};
use offramp_engine::{ApiError, ApiErrorKind, Change, Feed, Result};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use tokio::time::{Instant, timeout_at};

use crate::{
    connect::describe,
    paths,
    transport::{ApiCall, Transport},
};

/// How long one watch lasts. It also bounds how long a dead connection goes unnoticed.
const LIFETIME: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
struct WatchEvent<'a> {
    #[serde(rename = "type")]
    kind: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

struct WatchLines {
    body: Body,
    unread: Vec<u8>,
    deadline: Instant,
}

impl Transport {
    pub async fn watch(&self, feed: Feed) -> Result<BoxStream<'static, Result<Change>>> {
        let (call, since) = match &feed {
            Feed::Pods { node, since } => {
                (ApiCall::get(paths::PODS).with("fieldSelector", paths::on_node(node)), since)
            }
            Feed::Pdbs { namespace, since } => (ApiCall::get(paths::pdbs(namespace.as_deref())), since),
        };
        let call = call.with("watch", "true").with("resourceVersion", since);
        let body = self.stream(&call.with("timeoutSeconds", LIFETIME.as_secs().to_string())).await?;
        let lines = WatchLines { body, unread: Vec::new(), deadline: Instant::now() + LIFETIME };
        let of_pods = matches!(feed, Feed::Pods { .. });
        let changes = futures::stream::try_unfold(lines, move |mut lines| async move {
            while let Some(line) = lines.next().await? {
                if let Some(change) = change(&line, of_pods)? {
                    return Ok(Some((change, lines)));
                }
            }
            Ok(None)
        });
        Ok(changes.boxed())
    }
}

impl WatchLines {
    async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            if let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') {
                return Ok(Some(self.unread.drain(..=end).collect()));
            }
            let Ok(Some(frame)) = timeout_at(self.deadline, self.body.frame()).await else { return Ok(None) };
            let frame = frame.map_err(|error| broken(&describe(&error)))?;
            self.unread.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
        }
    }
}

fn change(line: &[u8], of_pods: bool) -> Result<Option<Change>> {
    let event: WatchEvent = serde_json::from_slice(line).map_err(|error| broken(&error.to_string()))?;
    Ok(Some(match (event.kind, of_pods) {
        ("ADDED" | "MODIFIED", true) => Change::Pod(Box::new(read(event.object)?)),
        ("DELETED", true) => Change::PodGone { uid: read::<Pod>(event.object)?.uid },
        ("ADDED" | "MODIFIED", false) => Change::Pdb(read(event.object)?),
        ("DELETED", false) => Change::PdbGone(read::<Pdb>(event.object)?.name),
        ("ERROR", _) => return Err(broken(event.object.get())),
        _ => return Ok(None),
    }))
}

fn read<T>(object: &RawValue) -> Result<T>
where
    Json<T>: DeserializeOwned,
{
    serde_json::from_str(object.get()).map(|Json(object)| object).map_err(|error| broken(&error.to_string()))
}

fn broken(why: &str) -> ApiError {
    ApiError::cluster(ApiErrorKind::Unknown, format!("a watch broke: {}", offramp_core::text::clip(why, 400)))
}
