//! A quick share of what `make soak-simulation` runs.

mod decoders;
mod found;
mod referee;

use offramp_simulation::{
    Check,
    history::{FIRST_SEED_WITH_POOLS, History, STORIES, Tally},
};

#[track_caller]
fn pass(history: History) -> Tally {
    history.run().unwrap_or_else(|failure| panic!("{}\n{failure}", history.journal()))
}

#[test]
fn no_storm_breaks_a_safety_rule() {
    let mut tally = Tally::default();
    let with_pools = (FIRST_SEED_WITH_POOLS..).filter(|seed| seed % 7 < 2).take(30);
    (0..100).chain(with_pools).for_each(|seed| tally += pass(History::Seeded(seed)));
    assert!(tally.faults > 1_000 && tally.causes.len() >= 8, "the storms were too mild: {tally}");
    // The soak has enough histories to ask this of every check.
    let judging = tally.coverage.checks.values().filter(|count| count.judged > count.excused).count();
    assert!(judging * 4 >= Check::ALL.len() * 3, "only {judging} checks judged most of their cases: {tally}");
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
