//! Creates objects by the ten thousand, which would take the API server many minutes.
//!
//! One object goes through the API server. The others are copies of the bytes that it stored, with their names
//! exchanged for others of the same length, and go straight into etcd.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use offramp_sandbox::{Sandbox, kubernetes::collection_of, sync::until, workloads::name_of};
use serde_json::{Value, json};

/// Bytes, and where in them each name stands.
struct Pattern {
    bytes: Vec<u8>,
    places: Vec<(usize, usize)>,
}

impl Pattern {
    fn of(bytes: Vec<u8>, names: &[&str]) -> Self {
        let mut places = Vec::new();
        for (index, name) in names.iter().enumerate() {
            let found = bytes.windows(name.len()).enumerate().filter(|(_, it)| *it == name.as_bytes());
            places.extend(found.map(|(offset, _)| (offset, index)));
        }
        Self { bytes, places }
    }

    fn with(&self, names: &[&str]) -> Vec<u8> {
        let mut bytes = self.bytes.clone();
        for &(offset, index) in &self.places {
            bytes[offset..][..names[index].len()].copy_from_slice(names[index].as_bytes());
        }
        bytes
    }
}

/// Creates `object` with its status, for each set of names. No name may be part of other text in the object.
/// Returns the size of one as JSON, in bytes.
pub async fn create_alike<const N: usize>(
    s: &Sandbox,
    all: impl IntoIterator<Item = [String; N]>,
    object: impl Fn(&[String; N]) -> Value,
) -> Result<usize> {
    let mut by_lengths = BTreeMap::<_, Vec<_>>::new();
    for names in all {
        by_lengths.entry(names.each_ref().map(String::len)).or_default().push(names);
    }
    let mut size = 0;
    for alike in by_lengths.values() {
        let first = object(&alike[0]);
        let (path, status) = (path_of(&first)?, json!({"status": first["status"]}));
        let key = key_of(&first)?;
        s.api.create(first).await?;
        let stored = s.api.patch(&format!("{path}/status"), status).await?;
        size = stored.to_string().len();

        let names = with_uid(&alike[0], stored["metadata"]["uid"].as_str().context("no UID")?);
        let value = Pattern::of(s.plane.read_etcd(&key).await?, &names);
        let key = Pattern::of(key.into_bytes(), &names);
        let copy = |names: &[String; N]| {
            let uid = format!("{:08x}-0000-4000-8000-{:012x}", fastrand::u32(..), fastrand::u64(..1 << 48));
            let names = with_uid(names, &uid);
            (key.with(&names), value.with(&names))
        };
        s.plane.write_etcd(alike[1..].iter().map(copy)).await?;
        let cached = format!("{}?resourceVersion=0", path_of(&object(&alike[alike.len() - 1]))?);
        until("the API server's cache", async || s.api.find(&cached).await).await?;
    }
    Ok(size)
}

fn with_uid<'a>(names: &'a [String], uid: &'a str) -> Vec<&'a str> {
    names.iter().map(String::as_str).chain([uid]).collect()
}

fn path_of(object: &Value) -> Result<String> {
    Ok(format!("{}/{}", collection_of(object)?, name_of(object)))
}

fn key_of(object: &Value) -> Result<String> {
    let (collection, name) = (collection_of(object)?, name_of(object));
    let resource = collection.rsplit('/').next().unwrap_or_default();
    Ok(match object["metadata"]["namespace"].as_str() {
        Some(namespace) => format!("/registry/{resource}/{namespace}/{name}"),
        None => format!("/registry/{}/{resource}/{name}", offramp_core::API_GROUP),
    })
}
