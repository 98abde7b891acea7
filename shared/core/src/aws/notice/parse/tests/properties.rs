use fastrand::Rng;

use super::*;
use crate::{record::wake::WakeUp, text::printable};

const SEEDS: u64 = 200;

/// Replaces or removes one value somewhere in the event.
fn damage(value: &mut Value, rng: &mut Rng) {
    match value {
        Value::Object(map) if !map.is_empty() && rng.u8(..10) > 0 => {
            let key = rng.choice(map.keys().collect::<Vec<_>>()).unwrap().clone();
            if rng.u8(..4) == 0 {
                map.remove(&key);
            } else {
                damage(&mut map[&key], rng);
            }
        }
        Value::Array(items) if !items.is_empty() && rng.bool() => {
            let index = rng.usize(..items.len());
            damage(&mut items[index], rng);
        }
        _ => {
            let odd = json!([
                null,
                true,
                -1,
                1e300,
                "",
                [],
                {},
                [[null]],
                "\u{1b}[2J\n\u{202e}",
                "é".repeat(2000),
                FIRST,
                "9999-12-30T22:00:00Z",
                "-009999-01-02T01:59:59Z",
                "Fri, 31 Dec 9999 23:59:59 GMT",
                "2198-12-31T23:59:59Z",
            ]);
            *value = rng.choice(odd.as_array().unwrap()).unwrap().clone();
        }
    }
}

fn each_damaged_sample(check: impl Fn(&Value, &mut Rng, &str)) {
    for (name, sample) in samples() {
        for seed in 0..SEEDS {
            let (mut rng, mut event) = (Rng::with_seed(seed), sample.clone());
            (0..rng.u8(..4)).for_each(|_| damage(&mut event, &mut rng));
            check(&event, &mut rng, &format!("{name}, seed {seed}"));
        }
    }
}

#[test]
fn any_damage_gives_storable_notices_with_sane_times_or_a_short_plain_reason() {
    let sane = time("2000-01-01T00:00:00Z")..time("2200-01-01T00:00:00Z");
    each_damaged_sample(|event, rng, case| {
        let received_at = rng.choice([Timestamp::MIN, received(), Timestamp::MAX]).unwrap();
        match parse(&event.to_string(), received_at) {
            Ok(Parsed::Notices(notices)) => {
                assert!(!notices.is_empty(), "{case}");
                for notice in notices {
                    assert!(sane.contains(&notice.at), "{case}");
                    match notice.kind {
                        NoticeKind::Spot { deadline } | NoticeKind::CapacityReservation { deadline } => {
                            assert!(sane.contains(&deadline) && deadline >= notice.at, "{case}");
                        }
                        NoticeKind::Health { starts_at: Some(start), .. } => {
                            assert!(sane.contains(&start), "{case}")
                        }
                        _ => {}
                    }
                    let wake_up = WakeUp::Notice { notice };
                    assert_eq!(WakeUp::decode(&wake_up.encode().unwrap()).unwrap(), wake_up, "{case}");
                }
            }
            Ok(Parsed::Irrelevant(reason)) | Err(Malformed(reason)) => {
                assert!(reason.chars().count() < 300 && printable(&reason) == reason, "{case}: {reason}");
            }
            Ok(Parsed::Canary) => assert!(case.contains("canary"), "{case}"),
        }
    });
}

#[test]
fn an_sns_wrapper_layout_and_unknown_fields_change_nothing() {
    each_damaged_sample(|event, _, case| {
        let (Ok(parsed), None) = (read(event), event.get("Type")) else { return };
        let mut grown = event.clone();
        grown["added-next-year"] = json!({"instance-id": "i-0ffffffffffffffff"});
        let wrapped = json!({"Type": "Notification", "Message": format!("\u{feff}{grown:#}")});
        assert_eq!(read(&wrapped), Ok(parsed), "{case}");
    });
}

#[test]
fn a_body_cut_short_anywhere_is_malformed() {
    for (name, sample) in samples() {
        let body = sample.to_string();
        assert!((0..body.len()).all(|end| parse(&body[..end], sent()).is_err()), "{name}");
    }
}
