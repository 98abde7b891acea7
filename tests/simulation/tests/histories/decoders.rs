//! The soak hands objects to the engine without decoding them. That must change nothing.

use offramp_sim::Journal;
use offramp_simulation::history::{History, STORIES};

#[test]
fn a_history_is_the_same_with_and_without_the_real_decoders() {
    let stories = STORIES.iter().map(|story| History::Told(story, None));
    for history in stories.chain((0..40).map(History::Seeded)) {
        let run = |journal| {
            let tally = history.run_with(journal).unwrap_or_else(|failure| panic!("{failure}"));
            (tally.digest, tally.calls, tally.writes)
        };
        assert_eq!(run(Journal::recording()), run(Journal::default()), "{history}");
    }
}
