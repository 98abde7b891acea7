//! The one reader of what users hand to a command: a file or `-`, as JSON or YAML.

mod cluster_info;
mod dump;
mod encoding;
pub mod events;
mod fields;
pub mod names;
pub mod owners;
pub mod policy;
pub mod samples;
pub mod snapshot;
#[cfg(test)]
mod tests;

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use crate::exit::Problem;

/// The size limit in MiB for every input but snapshots.
pub const USUAL_MIB: u64 = 8;
const MAX_DEPTH: usize = 64;
/// What YAML aliases may expand to, in values and in bytes.
const MAX_ALIASED_VALUES: usize = 100_000;
const MAX_ALIASED_BYTES: usize = 4 << 20;

/// The text of one file, whatever its encoding and line ends were.
#[derive(Debug)]
pub struct Input {
    name: String,
    text: String,
}

impl Input {
    pub fn read(path: &Path, limit_mib: u64) -> Result<Self, Problem> {
        let piped = path.as_os_str() == "-";
        let name = if piped { "standard input".to_owned() } else { path.display().to_string() };
        let unreadable = |error: io::Error| {
            Problem::misuse(
                format!("cannot read {name}: {error}"),
                "give the path of a file, or - for standard input",
            )
        };
        let too_large = || {
            Problem::misuse(
                format!("{name} is larger than the limit of {limit_mib} MiB"),
                "check that it is the right file, and leave out what is not needed",
            )
        };
        let limit = limit_mib << 20;
        let source: Box<dyn Read> = if piped {
            Box::new(io::stdin())
        } else {
            let file = File::open(path).map_err(unreadable)?;
            if file.metadata().map_err(unreadable)?.len() > limit {
                return Err(too_large());
            }
            Box::new(file)
        };
        let mut bytes = Vec::new();
        if source.take(limit + 1).read_to_end(&mut bytes).map_err(unreadable)? as u64 > limit {
            return Err(too_large());
        }
        Self::from_bytes(&name, bytes)
    }

    pub fn from_bytes(name: &str, bytes: impl AsRef<[u8]>) -> Result<Self, Problem> {
        let (text, is_malformed) = encoding::decode(bytes.as_ref());
        let input = Self { name: name.to_owned(), text: cluster_info::without_logs(text) };
        let bad = input.text.find(|c| c == '\0' || (is_malformed && c == char::REPLACEMENT_CHARACTER));
        let fix = "unpack it if it is compressed, or save it as UTF-8";
        match bad {
            Some(offset) => Err(input.error_at(offset, "this is not UTF-8 or UTF-16 text", fix)),
            None => Ok(input),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns each document of a YAML file, or each value of a JSON file. Empty documents are left out.
    pub fn documents<T: DeserializeOwned>(&self) -> Result<Vec<T>, Problem> {
        if self.is_json() { self.json() } else { self.yaml() }
    }

    fn is_json(&self) -> bool {
        self.text.trim_start().starts_with(['{', '['])
    }

    /// Returns the JSON values that follow each other in the file, on one line each or not.
    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<Vec<T>, Problem> {
        if let Some(offset) = too_deep(&self.text) {
            return Err(self.error_at(offset, &format!("nested deeper than {MAX_DEPTH} levels"), RIGHT_FILE));
        }
        serde_json::Deserializer::from_str(&self.text).into_iter().collect::<Result<_, _>>().map_err(
            |error| {
                let message = error.to_string();
                // serde_json appends the position, with a column that counts bytes.
                let cause =
                    message.trim_end_matches(&format!(" at line {} column {}", error.line(), error.column()));
                let before = self.text.split_inclusive('\n').take(error.line().saturating_sub(1));
                let offset = before.map(str::len).sum::<usize>() + error.column().saturating_sub(1);
                if error.is_eof() {
                    self.error_at(offset, "the JSON ends too early", "copy it again, with its end")
                } else if error.is_syntax() {
                    self.error_at(offset, &format!("not valid JSON: {cause}"), CORRECT_IT)
                } else {
                    self.error_at(offset, cause, CORRECT_IT)
                }
            },
        )
    }

    fn yaml<T: DeserializeOwned>(&self) -> Result<Vec<T>, Problem> {
        // Without aliases, a text cannot hold more than this. So only their expansion meets these limits.
        let values = self.text.len() * 4 + MAX_ALIASED_VALUES;
        let options = serde_saphyr::options! {
            // A snippet could show a secret.
            with_snippet: false,
            emit_comments: false,
            strict_booleans: true,
            alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MAX_ALIASED_VALUES },
            budget: serde_saphyr::budget! {
                max_depth: MAX_DEPTH,
                max_events: values,
                max_nodes: values,
                max_documents: values,
                max_total_scalar_bytes: self.text.len() * 2 + MAX_ALIASED_BYTES,
            },
        };
        serde_saphyr::from_multiple_with_options(&self.text, options).map_err(|error| {
            let place =
                error.location().map(|at| format!(":{}:{}", at.line(), at.column())).unwrap_or_default();
            let (cause, fix) = yaml_problem(&error);
            // Text from a web page has them, and no editor shows them.
            if let Some(offset) = self.text.find(":\u{a0}").filter(|_| fix == CORRECT_IT) {
                return self.error_at(offset + 1, "a no-break space follows the colon", "type a plain space");
            }
            Problem::misuse(format!("{}{place}: {cause}", self.name), fix)
        })
    }

    /// Returns where a part that [`Self::json`] borrowed from the text starts.
    pub fn offset_of(&self, part: &str) -> usize {
        part.as_ptr().addr().saturating_sub(self.text.as_ptr().addr())
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Returns an error at `name:line:column`.
    pub fn error_at(&self, offset: usize, cause: &str, fix: &str) -> Problem {
        let before = &self.text[..self.text.floor_char_boundary(offset)];
        let line = before.matches('\n').count() + 1;
        let column = before.chars().rev().take_while(|c| *c != '\n').count() + 1;
        Problem::misuse(format!("{}:{line}:{column}: {cause}", self.name), fix)
    }
}

/// Returns the documents, with each Kubernetes list or bare array replaced by its items.
pub fn objects(documents: &[Value]) -> impl Iterator<Item = &Value> {
    documents.iter().flat_map(|document| match document.as_array().or(document["items"].as_array()) {
        Some(items) => items.as_slice(),
        None => std::slice::from_ref(document),
    })
}

const CORRECT_IT: &str = "correct the file at that place, or write it anew";
const RIGHT_FILE: &str = "check that it is the right file";

/// Returns the cause of a YAML error, and its fix.
fn yaml_problem(error: &serde_saphyr::Error) -> (String, &'static str) {
    use serde_saphyr::{
        Error, ExternalMessageSource, MessageFormatter, UserMessageFormatter, budget::BudgetBreach,
        granit_parser::ErrorKind,
    };
    let too_deep = (format!("nested deeper than {MAX_DEPTH} levels"), RIGHT_FILE);
    match error {
        Error::AliasError { error, .. } => yaml_problem(error),
        Error::Budget { breach: BudgetBreach::Depth { .. }, .. } => too_deep,
        Error::ExternalMessage { source, .. } if matches!(&**source, ExternalMessageSource::Parser(error) if matches!(error.kind(), ErrorKind::RecursionLimitExceeded)) => {
            too_deep
        }
        Error::Budget { .. }
        | Error::AliasReplayLimitExceeded { .. }
        | Error::AliasExpansionLimitExceeded { .. }
        | Error::AliasReplayStackDepthExceeded { .. } => {
            ("its YAML aliases expand beyond the limit".to_owned(), "write the values out, without aliases")
        }
        // The YAML is sound, and what it holds is not.
        Error::Message { msg, .. } => (offramp_core::text::clip(msg, 300), CORRECT_IT),
        _ => {
            let cause = offramp_core::text::clip(&UserMessageFormatter.format_message(error), 200);
            (format!("cannot read it as YAML: {cause}"), CORRECT_IT)
        }
    }
}

/// Returns the offset at which JSON first nests too deeply. The parser has no such limit for values that it skips.
fn too_deep(json: &str) -> Option<usize> {
    let (mut depth, mut in_string, mut escaped) = (0_usize, false, false);
    json.bytes().position(|byte| {
        match byte {
            _ if escaped => escaped = false,
            b'\\' if in_string => escaped = true,
            b'"' => in_string = !in_string,
            b'{' | b'[' if !in_string => depth += 1,
            b'}' | b']' if !in_string => depth = depth.saturating_sub(1),
            _ => {}
        }
        depth > MAX_DEPTH
    })
}
