//! What one version stored, the next must read: records outlive an upgrade, and so do messages on the queue.
//!
//! The files in `v1/` have every field of the first release set, and those in `revision-2/` every field of
//! that schema revision. `revision-3/` has what it changed. Once released
//! they never change; a new format gets a new folder.

#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;

use offramp_core::{
    fleet::{summary::FleetSummary, traffic::TrafficReading},
    kubernetes::json::Json,
    policy::{Policy, pause::Pause},
    record::{PastRetirement, Retirement, RetirementStatus, Status, wake::WakeUp},
    roll::Roll,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

const FORMATS: [&str; 2] = ["v1", "revision-2"];

fn fixture(file: &str) -> Value {
    fixture_of("v1", file)
}

fn fixture_of(format: &str, file: &str) -> Value {
    let path = format!("{}/tests/formats/{format}/{file}", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_str(&std::fs::read_to_string(path).unwrap()).unwrap()
}

fn read<T: DeserializeOwned>(stored: &Value) -> T {
    T::deserialize(stored).unwrap()
}

/// Each value that was stored is written back. Fields that were added since may appear beside them.
fn assert_kept(stored: &Value, written: &Value, path: &str) {
    match stored {
        Value::Object(fields) => {
            fields
                .iter()
                .for_each(|(key, value)| assert_kept(value, &written[key], &format!("{path}/{key}")));
        }
        Value::Array(items) => {
            items
                .iter()
                .zip(0..)
                .for_each(|(item, at)| assert_kept(item, &written[at], &format!("{path}/{at}")));
        }
        _ => assert_eq!(written, stored, "at {path}"),
    }
}

fn assert_resource_opens_whole(mut stored: Value) {
    let written = match stored["kind"].as_str().unwrap() {
        "Retirement" => {
            let record = read::<Json<Option<Retirement>>>(&stored).0.unwrap();
            json!({"spec": record.spec, "status": record.status})
        }
        "PastRetirement" => {
            let PastRetirement(record) = read::<Json<PastRetirement>>(&stored).0;
            json!({"spec": {"instance": record.instance, "status": record.status}})
        }
        "Pause" => json!({"spec": read::<Json<Pause>>(&stored).0.spec}),
        "Roll" => {
            let Json::<Roll>(roll) = read(&stored);
            json!({"spec": roll.spec, "status": roll.status})
        }
        _ => {
            let Json::<Policy>(policy) = read(&stored);
            // A time of day is written with its seconds.
            let start = &mut stored["spec"]["windows"][0]["start"];
            *start = json!(format!("{}:00", start.as_str().unwrap()));
            json!({"spec": policy})
        }
    };
    for part in ["spec", "status"] {
        assert_kept(&stored[part], &written[part], part);
    }
}

#[test]
fn each_resource_opens_whole() {
    for format in FORMATS {
        for file in ["retirement.json", "roll.json", "policy.json"] {
            assert_resource_opens_whole(fixture_of(format, file));
        }
    }
    for file in ["pause.json", "past-retirement.json"] {
        assert_resource_opens_whole(fixture_of("revision-2", file));
    }
    for file in ["retirement.json", "roll.json", "policy.json"] {
        assert_resource_opens_whole(fixture_of("revision-3", file));
    }
    assert_converts_whole(&fixture_of("revision-3", "retirement.json")["status"]);
}

#[test]
fn a_retirement_comes_back_whole_from_the_planners_form() {
    let mut stored = fixture("retirement.json")["status"].take();
    for (raise, has_replacement, is_handed_on) in [
        ("Intended", false, false),
        ("Unconfirmed", true, false),
        ("Confirmed", false, false),
        ("Confirmed", true, false),
        ("Confirmed", true, true),
        ("Returning", true, true),
        ("Returned", true, true),
    ] {
        let mut status = stored.clone();
        let capacity = status["capacity"].as_object_mut().unwrap();
        capacity.insert("raise".into(), raise.into());
        capacity.retain(|key, _| {
            (has_replacement || !key.starts_with("replacement")) && (is_handed_on || key != "handedTo")
        });
        assert_converts_whole(&status);
    }
    // Back through its life: cleaning up, running, queued.
    for later_fields in [&["finishedAt"][..], &["outcome", "outcomeReason"], &["startedAt", "admittedFor"]] {
        stored
            .as_object_mut()
            .unwrap()
            .retain(|key, _| key != "capacity" && !later_fields.contains(&key.as_str()));
        assert_converts_whole(&stored);
    }
}

fn assert_converts_whole(stored: &Value) {
    let converted = RetirementStatus::from(Status::from(read::<RetirementStatus>(stored)));
    assert_kept(stored, &json!(converted), "status");
}

#[test]
fn every_stored_name_of_a_phase_cause_or_reason_is_still_known() {
    let names: BTreeMap<String, BTreeMap<String, Vec<Value>>> = read(&fixture("names.json"));
    for (file, fields) in names {
        for (pointer, name) in
            fields.iter().flat_map(|(pointer, names)| names.iter().map(move |name| (pointer, name)))
        {
            let mut stored = fixture(&file);
            *stored.pointer_mut(pointer).unwrap() = name.clone();
            assert_resource_opens_whole(stored);
        }
    }
}

#[test]
fn each_form_of_wake_up_opens_whole() {
    for stored in FORMATS.into_iter().flat_map(|it| read::<Vec<Value>>(&fixture_of(it, "wake-ups.json"))) {
        let written = WakeUp::decode(&stored.to_string()).unwrap().encode().unwrap();
        assert_kept(&stored, &serde_json::from_str(&written).unwrap(), "");
    }
}

#[test]
fn the_notes_on_the_leases_open_whole() {
    fn assert_note_opens_whole<T: Serialize + DeserializeOwned>(format: &str, file: &str) {
        let stored = fixture_of(format, file);
        assert_kept(&stored, &json!(read::<T>(&stored)), file);
    }
    assert_note_opens_whole::<FleetSummary>("v1", "fleet-note.json");
    assert_note_opens_whole::<FleetSummary>("revision-2", "fleet-note.json");
    assert_note_opens_whole::<FleetSummary>("revision-3", "fleet-note.json");
    assert_note_opens_whole::<TrafficReading>("v1", "traffic-note.json");
}
