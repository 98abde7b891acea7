//! Feeds arbitrary bytes to the parser that `PARSER` names. Beyond not crashing, whatever a parser accepts must
//! be safe to use.

#![no_main]
// The CLI does not export its readers, so they are compiled in here, and only partly used.
#![allow(dead_code, unexpected_cfgs, unused_imports)]

#[path = "../../../cli/src/exit.rs"]
mod exit;
#[path = "../../../cli/src/input/mod.rs"]
mod input;
#[path = "../../../cli/src/manifest/mod.rs"]
mod manifest;
#[path = "../../../cli/src/commands/migrate_nth/mod.rs"]
mod migrate_nth;
#[path = "../../../cli/src/terminal/mod.rs"]
mod terminal;

use std::sync::LazyLock;

use input::Input;
use offramp_core::{
    Timestamp,
    aws::notice::{self, Parsed},
    minutes,
    policy::Policy,
    record::wake::WakeUp,
    text::printable,
};

/// Gives `None` for what it refuses.
type Parser = fn(&[u8]) -> Option<()>;

static PARSER: LazyLock<Parser> = LazyLock::new(|| match std::env::var("PARSER").as_deref() {
    Ok("notices") => notices,
    Ok("wake-ups") => wake_ups,
    Ok("input") => events,
    Ok("snapshot") => snapshot,
    Ok("policy") => policy,
    Ok("migrate-nth") => migration,
    other => panic!("PARSER names no parser: {other:?}"),
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    PARSER(bytes);
});

const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

fn notices(bytes: &[u8]) -> Option<()> {
    match notice::parse(str::from_utf8(bytes).ok()?, NOW) {
        Ok(Parsed::Notices(notices)) => notices.into_iter().for_each(|notice| {
            assert!(notice.at <= NOW + minutes(1));
            survives_the_queue(&WakeUp::Notice { notice });
        }),
        Ok(Parsed::Irrelevant(reason)) => assert_eq!(printable(&reason), reason),
        Err(malformed) => assert_eq!(printable(&malformed.to_string()), malformed.to_string()),
        Ok(Parsed::Canary) => {}
    }
    Some(())
}

fn wake_ups(bytes: &[u8]) -> Option<()> {
    survives_the_queue(&WakeUp::decode(str::from_utf8(bytes).ok()?).ok()?);
    Some(())
}

fn survives_the_queue(wake_up: &WakeUp) {
    assert_eq!(&WakeUp::decode(&wake_up.encode().unwrap()).unwrap(), wake_up);
}

fn events(bytes: &[u8]) -> Option<()> {
    let input = Input::from_bytes("f", bytes).ok()?;
    let _ = input.documents::<serde_json::Value>();
    input::events::extract(&input, &mut Vec::new()).ok()
}

fn snapshot(bytes: &[u8]) -> Option<()> {
    let snapshot = input::snapshot::Snapshot::of([Input::from_bytes("f", bytes)]).ok()?;
    for pod in &snapshot.pods {
        let _ = pod.stops_by.unwrap_or(snapshot.latest_change()) + pod.grace;
        snapshot.nodes.iter().for_each(|node| _ = pod.placement.fits(node));
        snapshot.pdbs.iter().for_each(|pdb| _ = pdb.covers(pod));
    }
    Some(())
}

fn policy(bytes: &[u8]) -> Option<()> {
    let policy = input::policy::read(&Input::from_bytes("f", bytes).ok()?).ok()?;
    assert_eq!(Policy::from_spec(&serde_json::to_value(&policy).unwrap()).as_ref(), Ok(&policy));
    let rules = policy.rules_for(&["workers"], &[]);
    assert!(rules.budget.of(5000) >= 1);
    let _ = NOW + rules.drain.hook_deadline.0;
    Some(())
}

fn migration(bytes: &[u8]) -> Option<()> {
    let migration =
        migrate_nth::Migration::of(&Input::from_bytes("f", bytes).ok()?, &Default::default()).ok()?;
    let mut page = terminal::Page::new(80);
    migration.draw(&mut page);
    let printed = input::policy::read(&Input::from_bytes("output", page.plain()).unwrap()).unwrap();
    assert_eq!(Ok(printed), Policy::from_spec(&migration.policy["spec"]));
    Some(())
}
