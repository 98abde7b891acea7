mod leniency;
mod properties;
mod samples;

use std::{collections::BTreeMap, fs};

use serde_json::{Value, json};

use super::*;
use crate::{
    aws::{
        InstanceState, Transition,
        notice::{Destination, HookNotice, NoticeKind},
    },
    seconds,
};

const FIRST: &str = "i-0a1b2c3d4e5f60001";

fn time(text: &str) -> Timestamp {
    text.parse().unwrap()
}

/// The time of every sample but the closure, which follows by a minute.
fn sent() -> Timestamp {
    time("2026-05-12T09:30:00Z")
}

fn received() -> Timestamp {
    sent() + seconds(70)
}

fn samples() -> BTreeMap<String, Value> {
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../events")).unwrap();
    files
        .map(|file| file.unwrap().path())
        .filter(|path| path.extension().is_some_and(|extension| extension == "json"))
        .map(|path| {
            let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
            (name, serde_json::from_slice(&fs::read(path).unwrap()).unwrap())
        })
        .collect()
}

fn read(event: &Value) -> Result<Parsed, Malformed> {
    parse(&event.to_string(), received())
}

fn notice(instance: &str, kind: NoticeKind) -> Notice {
    Notice { instance: instance.parse().unwrap(), at: sent(), kind }
}

fn irrelevant(reason: &str) -> Result<Parsed, Malformed> {
    Ok(Parsed::Irrelevant(reason.to_owned()))
}

fn malformed(reason: &str) -> Result<Parsed, Malformed> {
    Err(Malformed(reason.to_owned()))
}
