//! Histories: a random world, a storm of happenings and faults, and then a calm in which it all has to end.

mod damage;
mod happenings;
mod node_group_updates;
mod pools;
mod rollback;
mod stage;
mod stories;
mod tally;
mod upgrades;
mod weather;
mod workloads;

use std::{
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
};

use fastrand::Rng;
use offramp_core::{minutes, seconds};
use offramp_sim::{Journal, world::block_on};
pub use pools::FIRST_SEED_WITH_POOLS;
pub use stories::{STORIES, Story};
pub use tally::Tally;

use crate::{InjectedFault, Rule, Safety, Simulation};

/// One run, which is the same every time.
#[derive(Debug, Clone, Copy)]
pub enum History {
    Seeded(u64),
    /// One cause in a fixed world. Nothing goes wrong but one fault, at the write of this number.
    Told(&'static Story, Option<(usize, InjectedFault)>),
}

#[derive(Debug)]
pub struct Failure {
    pub history: History,
    /// Absent after a panic.
    pub rule: Option<Safety>,
    pub what: String,
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Seeded(seed) => write!(f, "seed {seed}"),
            Self::Told(story, None) => write!(f, "story {}", story.name),
            Self::Told(story, Some((write, fault))) => {
                write!(f, "story {}, {fault:?} at write {write}", story.name)
            }
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.history, self.what)
    }
}

impl History {
    pub fn run(self) -> Result<Tally, Failure> {
        self.run_with(Journal::default())
    }

    /// Runs it again, this time writing down what happens.
    pub fn journal(self) -> Journal {
        let journal = Journal::recording();
        let _ = self.run_with(journal.clone());
        journal
    }

    /// With a journal that records, each object reaches the engine through the real decoders.
    pub fn run_with(self, journal: Journal) -> Result<Tally, Failure> {
        let failure = |rule, what| Failure { history: self, rule, what };
        let play = async {
            let mut simulation = match self {
                Self::Seeded(seed) => storm(seed, journal).await,
                Self::Told(story, fault) => {
                    let simulation = Simulation::new(0, journal);
                    fault.iter().for_each(|(write, m)| {
                        simulation.inject(Rule::new(*m).writes().skip(*write).times(1))
                    });
                    story.tell(simulation).await
                }
            };
            let tally = Tally::of(&simulation);
            simulation.settle_with(happenings::terminate_left_cordoned).await;
            match simulation.violations().first() {
                Some(violation) => Err(failure(Some(violation.rule), violation.to_string())),
                None => Ok(Tally { writes_before_calm: tally.writes, ..Tally::of(&simulation) }),
            }
        };
        match catch_unwind(AssertUnwindSafe(|| block_on(play))) {
            Ok(Ok(result)) => result,
            Ok(Err(error)) => Err(failure(None, format!("no runtime: {error}"))),
            Err(_) => Err(failure(None, "a panic".into())),
        }
    }
}

/// The world as the storm of this seed leaves it. The faults have stopped, and the work has yet to end.
pub async fn storm(seed: u64, journal: Journal) -> Simulation {
    let mut random = Rng::with_seed(seed);
    let mut simulation = Simulation::new(random.u64(..), journal);
    let plot = pools::Plot::of(seed);
    let (focus, has_upgrades) = (stage::build(&mut simulation, plot, &mut random), seed % 8 == 4);
    if has_upgrades {
        upgrades::set_up(&simulation, &mut random);
    }
    if seed % 11 == 6 {
        node_group_updates::set_up(&mut simulation, &mut Rng::with_seed(seed.reverse_bits()));
    }
    if seed % 9 == 5 {
        upgrades::add_windows(&simulation, &mut Rng::with_seed(!seed));
    }
    let mut storm = happenings::Storm::new(focus.clone(), has_upgrades, random.fork());
    // The referee must know the sizes from before the first happening.
    simulation.show_referee();
    let rough = random.u8(..10) != 0;
    if rough {
        weather::set_climate(&mut simulation, &mut random);
    }
    let broken = |simulation: &Simulation| !simulation.violations().is_empty();
    let mut turns =
        plot.map(|_| pools::Turns::begin(&mut simulation, &focus, rough, Rng::with_seed(seed.swap_bytes())));
    for _ in 0..random.usize(2..=8) {
        if let Some(turns) = &mut turns {
            turns.take(&mut simulation).await;
        }
        storm.strike(&mut simulation);
        if rough && random.u8(..4) == 0 {
            weather::squall(&mut simulation, &mut random);
        }
        let longest = [2, 20, 90, 200][random.usize(..4)];
        simulation.run_for(seconds(random.i64(0..=longest))).await;
        if broken(&simulation) {
            return simulation;
        }
    }
    // Some storms outlast the limits, so that deadlines and giving up get their turn.
    simulation
        .run_for(minutes(if random.u8(..40) == 0 { 40 } else { [0, 2, 4, 12][random.usize(..4)] }))
        .await;
    // Drawn last, so that a history with no halted Roll does not depend on it.
    if has_upgrades && random.u8(..4) != 0 && rollback::roll_back(&mut simulation).await {
        simulation.run_for(minutes(random.i64(2..12))).await;
    }
    simulation.clear_faults();
    simulation.courier = Box::new(|_| vec![seconds(0)]);
    happenings::clear_up(&mut simulation);
    if !happenings::flapping(&simulation).is_empty() {
        // Repair gets its turn, and people then reboot what it has left.
        simulation.run_for(minutes(12)).await;
        for id in happenings::flapping(&simulation) {
            let _ = simulation.account.edit(|account| account.reboot(&id));
        }
    }
    if simulation.cluster.read(damage::is_any_unreadable) {
        // People delete it once they have been told.
        simulation.run_for(minutes(6)).await;
        simulation.cluster.edit(damage::delete_unreadable);
    }
    if simulation.scope.node_group_updates {
        node_group_updates::clear_up(&mut simulation).await;
    }
    simulation
}
