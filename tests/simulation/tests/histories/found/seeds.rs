//! Seeded histories that once broke a rule, replayed as they are.

use offramp_simulation::history::History;

fn replay(seeds: &[u64]) {
    for &seed in seeds {
        History::Seeded(seed).run().unwrap_or_else(|failure| panic!("{failure}"));
    }
}

#[test]
fn the_histories_that_left_a_wrong_size_or_never_ended_pass() {
    let lost_records = [97_004_321, 97_041_442, 97_064_178, 98_007_149, 98_015_667, 98_027_796, 98_046_271];
    let raised_maximums = [97_056_612, 98_034_996];
    let moves = [95_110_212, 95_148_593, 97_026_266, 97_034_820, 97_058_179, 97_074_874, 98_008_247];
    let finished_jobs = [97_036_436];
    replay(&[&lost_records[..], &raised_maximums, &moves, &finished_jobs].concat());
}

#[test]
fn the_histories_that_began_ahead_of_a_stage_or_gave_a_needed_node_back_pass() {
    replay(&[97_014_421, 97_060_664, 97_077_002, 98_016_017, 99_008_694]);
}

#[test]
fn the_histories_that_met_a_second_drain_or_an_unreadable_record_pass() {
    replay(&[98_046_243, 100_029_434, 100_043_287, 100_064_616]);
}

#[test]
fn the_histories_that_lost_a_mark_or_a_name_or_evicted_too_soon_pass() {
    replay(&[101_006_934, 101_050_388, 101_057_874, 101_078_631]);
}

#[test]
fn a_deletion_that_a_crash_prevented_is_no_harm() {
    replay(&[101_031_561, 101_071_003]);
}

#[test]
fn a_deletion_that_was_made_stays_harm_although_an_eviction_follows() {
    replay(&[101_017_218, 101_052_036, 101_056_816, 101_081_880, 101_087_983]);
}

#[test]
fn a_roll_ends_although_its_group_retains_an_instance() {
    replay(&[101_087_456]);
}

#[test]
fn the_histories_that_the_referee_misjudged_pass() {
    let stages = [100_037_267, 100_054_473];
    let sizes = [100_002_561, 100_057_784, 101_096_073];
    let names = [95_147_326, 99_100_687, 100_020_465, 100_050_399, 100_097_440];
    let outcomes = [92_069_307, 101_013_091, 101_048_967];
    let others = [100_006_754, 100_045_107, 100_052_710, 100_097_327, 101_020_781, 101_076_397, 101_095_460];
    replay(&[&stages[..], &sizes, &names, &outcomes, &others].concat());
}
