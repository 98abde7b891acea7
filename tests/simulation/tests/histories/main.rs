//! A quick share of what `make soak-simulation` runs.

mod found;

use offramp_simulation::history::{History, STORIES, Tally};

#[track_caller]
fn pass(history: History) -> Tally {
    history.run().unwrap_or_else(|failure| panic!("{}\n{failure}", history.journal()))
}

#[test]
fn no_storm_breaks_a_safety_rule() {
    let mut tally = Tally::default();
    (0..100).for_each(|seed| tally += pass(History::Seeded(seed)));
    assert!(tally.faults > 1_000 && tally.causes.len() >= 8, "the storms were too mild: {tally}");
}

#[test]
fn every_cause_survives_a_crash_or_a_lost_reply() {
    for story in &STORIES {
        pass(History::Told(story, None));
        // A stride that three does not divide takes the three faults in turn.
        let variations = story.variations().unwrap().into_iter().step_by(17);
        variations.for_each(|history| assert_eq!(pass(history).faults, 1));
    }
}

#[test]
fn a_seed_gives_the_same_history_every_time() {
    for history in (0..5).map(History::Seeded) {
        assert_eq!(history.journal().lines(), history.journal().lines());
    }
}

/// Each reaches a rare order of events that the quick share does not.
#[test]
fn rare_histories_break_no_rule() {
    for seed in [12_426, 41_281, 41_560, 50_865, 55_203, 59_352, 81_182, 87_018] {
        pass(History::Seeded(seed));
    }
}
