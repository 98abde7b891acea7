//! The API server's own account of what its clients asked for.

use std::{
    fs::File,
    io::{BufRead, BufReader, Seek, SeekFrom},
    path::PathBuf,
};

use anyhow::Result;
use jiff::Timestamp;
use serde::Deserialize;

/// The control plane's own traffic and the sandbox's are left out.
pub(super) const POLICY: &str = "\
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  - { level: None, userGroups: ['system:masters'] }
  - { level: Metadata }
";

/// The requests made since it was opened.
#[derive(Clone)]
pub struct Audit {
    path: PathBuf,
    start: u64,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    stage: String,
    pub verb: String,
    #[serde(rename = "requestURI")]
    pub uri: String,
    #[serde(rename = "requestReceivedTimestamp")]
    pub at: Timestamp,
    #[serde(rename = "stageTimestamp")]
    pub answered_at: Timestamp,
    user: Name,
    #[serde(default)]
    response_status: Code,
}

#[derive(Debug, Clone, Deserialize)]
struct Name {
    #[serde(default)]
    username: String,
}

#[derive(Debug, Clone, Default, Deserialize)]
struct Code {
    #[serde(default)]
    code: u16,
}

impl Request {
    /// Empty if it was not authenticated.
    pub fn user(&self) -> &str {
        &self.user.username
    }

    pub fn code(&self) -> u16 {
        self.response_status.code
    }

    /// Asking what one is allowed to do takes a POST too, but changes nothing.
    pub fn is_write(&self) -> bool {
        !matches!(&*self.verb, "get" | "list" | "watch") && !self.uri.contains("/selfsubject")
    }

    /// The pod that it tried to evict.
    pub fn evicts(&self) -> Option<&str> {
        self.uri.split('?').next()?.strip_suffix("/eviction")?.rsplit('/').next()
    }
}

impl Audit {
    pub(super) fn open(path: PathBuf) -> Self {
        Self { start: path.metadata().map_or(0, |file| file.len()), path }
    }

    /// In the order of their arrival.
    pub fn requests(&self) -> Result<Vec<Request>> {
        let mut file = BufReader::new(File::open(&self.path)?);
        file.seek(SeekFrom::Start(self.start))?;
        // The first and the last line may be partial. A watch is logged twice, and counts when it starts.
        let mut requests: Vec<Request> = file
            .lines()
            .map_while(Result::ok)
            .filter_map(|line| serde_json::from_str(&line).ok())
            .filter(|request: &Request| request.verb != "watch" || request.stage == "ResponseStarted")
            .collect();
        requests.sort_by_key(|request| request.at);
        Ok(requests)
    }
}
