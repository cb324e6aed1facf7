//! Runs the real producer, consumer, processor and topology runtime on simulated servers, under faults
//! that a seed decides, and checks what became of every message.

mod director;
mod journal;
mod life;
mod network;
mod programs;
mod verdict;
mod world;

use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use anyhow::{Result, ensure};
use clap::Parser;

use director::Scenario;
use verdict::Tally;

/// Simulates faults under the library's shared layers, and prints a table of what it found.
#[derive(Parser)]
#[command(name = "scripts/simulate")]
struct Settings {
    /// How many seeds to run
    #[arg(long, default_value_t = 400, value_parser = clap::value_parser!(u64).range(1..=1_000_000))]
    seeds: u64,
    /// The first seed
    #[arg(long, default_value_t = 0, value_parser = clap::value_parser!(u64).range(..1 << 60))]
    first: u64,
    /// Run just this seed, and print its history
    #[arg(long, conflicts_with_all = ["seeds", "first"])]
    replay: Option<u64>,
}

struct Outcome {
    tally: Tally,
    problems: Vec<String>,
    history: String,
}

fn simulate(seed: u64) -> Outcome {
    journal::begin();
    let ran = catch_unwind(AssertUnwindSafe(|| director::run(seed)));
    let (tally, problems) = ran.unwrap_or_else(|_| (Tally::default(), vec!["it panicked".into()]));
    Outcome { tally, problems, history: journal::take_text() }
}

fn main() -> Result<()> {
    let settings = Settings::parse();
    journal::capture_logs();
    if let Some(seed) = settings.replay {
        let Outcome { problems, history, .. } = simulate(seed);
        print!("{history}");
        ensure!(problems.is_empty(), "seed {seed}: {}", problems.join("; "));
        return Ok(());
    }

    let (next, end) = (AtomicU64::new(settings.first), settings.first + settings.seeds);
    let (tallies, failures) = (Mutex::new(BTreeMap::new()), Mutex::new(BTreeMap::new()));
    let work = || {
        while let Some(seed) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&seed| seed < end)
        {
            let mut outcome = simulate(seed);
            outcome.tally.failed = u64::from(!outcome.problems.is_empty());
            *tallies.lock().unwrap().entry(Scenario::of(seed)).or_insert_with(Tally::default) +=
                outcome.tally;
            if !outcome.problems.is_empty() {
                eprintln!(
                    "seed {seed} ({:?}): {}",
                    Scenario::of(seed),
                    outcome.problems.join("; ")
                );
                // Only the first history is printed, so only that is kept.
                let mut failures = failures.lock().unwrap();
                failures.insert(seed, outcome.history);
                failures.values_mut().skip(1).for_each(|history| *history = String::new());
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });

    let failures = failures.into_inner()?;
    if let Some((seed, history)) = failures.first_key_value() {
        eprintln!("\nThe history of seed {seed}, which `--replay {seed}` repeats:\n{history}");
    }
    println!(
        "| Scenario | {} |\n|---{}|",
        Tally::COLUMNS.join(" | "),
        "|--:".repeat(Tally::COLUMNS.len())
    );
    let mut total = Tally::default();
    for (scenario, tally) in tallies.into_inner()? {
        println!("| {scenario:?} | {tally} |");
        total += tally;
    }
    println!("| All | {total} |");
    ensure!(
        failures.is_empty(),
        "these seeds broke a guarantee: {:?}",
        Vec::from_iter(failures.keys())
    );
    Ok(())
}
