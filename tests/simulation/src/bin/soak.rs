//! Runs many histories, or prints one.

use std::{
    io::Write,
    num::NonZero,
    process::ExitCode,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicUsize, Ordering},
    },
    time::Instant,
};

use clap::Parser;
use offramp_simulation::history::{FIRST_SEED_WITH_POOLS, Failure, History, STORIES, Tally};

/// Fewer histories say too little about the rare checks.
const ENOUGH_TO_COUNT: usize = 2_000;

/// A history is mostly short-lived clones.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Checks the safety rules: each cause with a crash or a lost reply at each write, and then seeded histories.
#[derive(Parser)]
struct Options {
    /// How many seeded histories to run.
    #[arg(long, default_value_t = 100_000)]
    histories: u64,
    /// A published figure comes from a range that has never been run.
    #[arg(long, default_value_t = FIRST_SEED_WITH_POOLS)]
    first_seed: u64,
    /// Run only every so many seeds. With 7, all have the same kind of world.
    #[arg(long, default_value_t = 1)]
    step: u64,
    /// Leave out the fault at each write.
    #[arg(long)]
    no_stories: bool,
    /// Stop after this many failures. The first one's history is printed.
    #[arg(long, default_value_t = 1)]
    failures: usize,
    /// By default, one for each core.
    #[arg(long)]
    threads: Option<NonZero<usize>>,
    /// Count only failures that break the safety rule of this number.
    #[arg(long)]
    rule: Option<u8>,
    /// Only print this history, named as in a failure: "seed 7", or "story spot, LostReply at write 3".
    #[arg(long)]
    show: Option<String>,
    /// Only print a line for each story and seed: a hash of its writes to Nodes, pods, Deployments and AWS, and
    /// its number of calls. A change that keeps the hashes has kept the engine's behaviour.
    #[arg(long)]
    digests: bool,
}

impl Options {
    fn history(&self, index: u64) -> History {
        History::Seeded(self.first_seed.wrapping_add(index.wrapping_mul(self.step)))
    }
}

fn stories() -> Vec<History> {
    let told = |story| [History::Told(story, None)].into_iter().chain(story.variations().unwrap_or_default());
    STORIES.iter().flat_map(told).collect()
}

fn run(count: usize, history: impl Fn(usize) -> History + Sync, options: &Options) -> (Tally, Vec<Failure>) {
    let (started, next) = (Instant::now(), AtomicUsize::new(0));
    let results = Mutex::new((Tally::default(), Vec::new()));
    let work = || {
        while let Some(index) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|index| *index < count) {
            let result = history(index).run();
            let (tally, failures) = &mut *results.lock().unwrap_or_else(PoisonError::into_inner);
            match result {
                Ok(passed) => *tally += passed,
                Err(failure)
                    if options.rule.is_some_and(|only| failure.rule.map(|rule| rule as u8) != Some(only)) => {
                }
                Err(failure) => failures.push(failure),
            }
            if failures.len() >= options.failures {
                return;
            }
        }
    };
    let threads = options.threads.or(std::thread::available_parallelism().ok()).map_or(1, NonZero::get);
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    let (tally, failures) = results.into_inner().unwrap_or_else(PoisonError::into_inner);
    println!("{tally}\n  in {:.1?}", started.elapsed());
    (tally, failures)
}

fn show(name: &str) -> ExitCode {
    let seeded = name.trim_start_matches("seed ").parse().ok().map(History::Seeded);
    let Some(history) = seeded.or_else(|| stories().into_iter().find(|story| story.to_string() == name))
    else {
        eprintln!("there is no history {name:?}; name it as a failure does, such as \"seed 7\"");
        return ExitCode::from(2);
    };
    // A reader such as `head` may leave early.
    let _ = write!(std::io::stdout(), "{}", history.journal());
    ExitCode::SUCCESS
}

fn print_digests(options: &Options) -> ExitCode {
    let stories = STORIES.iter().filter(|_| !options.no_stories).map(|story| History::Told(story, None));
    let seeds = (0..options.histories).map(|index| options.history(index));
    let mut code = ExitCode::SUCCESS;
    for history in stories.chain(seeds) {
        let line = match history.run() {
            Ok(Tally { digest, calls, .. }) => format!("{history}: {digest:016x} {calls} calls"),
            Err(failure) => {
                code = ExitCode::FAILURE;
                format!("FAILED {failure}")
            }
        };
        if writeln!(std::io::stdout(), "{line}").is_err() {
            break;
        }
    }
    code
}

fn main() -> ExitCode {
    let options = Options::parse();
    if let Some(name) = &options.show {
        return show(name);
    }
    if options.digests {
        return print_digests(&options);
    }
    let mut failures = Vec::new();
    if !options.no_stories {
        let stories = stories();
        failures = run(stories.len(), |index| stories[index], &options).1;
    }
    if failures.len() < options.failures {
        let seeded = |index| options.history(index as u64);
        println!("seeds from {}", options.first_seed);
        let (tally, failed) = run(options.histories as usize, seeded, &options);
        failures.extend(failed);
        let idle = tally.coverage.idle_checks(tally.histories);
        if failures.is_empty() && tally.histories >= ENOUGH_TO_COUNT && options.step == 1 && !idle.is_empty()
        {
            println!(
                "IDLE {idle:?}: these hardly ever judged. Narrow their allowances, or add histories that reach them"
            );
            return ExitCode::FAILURE;
        }
    }
    let Some(first) = failures.first() else { return ExitCode::SUCCESS };
    eprint!("{}", first.history.journal());
    failures.iter().for_each(|failure| println!("FAILED {failure}"));
    ExitCode::FAILURE
}
