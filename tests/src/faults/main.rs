//! Runs producers, consumers, exactly-once relays and transactions on real servers, while it kills,
//! freezes and cuts off both. Then it counts what went wrong, and fails if anything did.
//! It also recreates streams and restores backups, and fails if that goes unreported.

mod client;
mod crew;
mod disasters;
mod system;
mod trial;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use sea_streamer_tests::{check, history};

use check::{Anomaly, Verdict};
use system::Kind;

/// Checks the guarantees on real servers under faults, and prints a table of what it found.
#[derive(Parser)]
#[command(
    name = "scripts/faults",
    args_conflicts_with_subcommands = true,
    disable_help_subcommand = true
)]
struct Settings {
    /// The systems to try, one after the other [default: all, and then the disasters]
    systems: Vec<Kind>,
    /// The least number of messages with a receipt
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(..=10_000_000))]
    messages: u32,
    /// The number of faults
    #[arg(long, default_value_t = 54, value_parser = clap::value_parser!(u32).range(..=1000))]
    faults: u32,
    /// Decides the faults' order, victims and lengths
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// With 0, a Redis failover may lose acknowledged messages
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(..=1))]
    wait_replicas: u32,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Only recreate streams and restore backups, on Redis, SQLite, Kafka and PostgreSQL
    Disasters {
        /// How many on each server
        #[arg(long, default_value_t = DISASTERS, value_parser = clap::value_parser!(u32).range(1..=1000))]
        rounds: u32,
        /// Decides how many messages come before and after each
        #[arg(long, default_value_t = 1)]
        seed: u64,
    },
    #[command(hide = true)]
    Client(client::Client),
}

const DISASTERS: u32 = 20;

const COLUMNS: [Anomaly; 5] = [
    Anomaly::Lost,
    Anomaly::Duplicated,
    Anomaly::Reordered,
    Anomaly::AbortedButRead,
    Anomaly::Inexact,
];

fn main() -> Result<()> {
    let mut settings = Settings::parse();
    let is_clean = match settings.command.take() {
        Some(Command::Client(client)) => return client.run(),
        Some(Command::Disasters { rounds, seed }) => disasters::run(rounds, seed)?,
        None if settings.systems.is_empty() => {
            settings.systems = Kind::value_variants().into();
            let is_clean = try_systems(&settings)?;
            println!();
            disasters::run(DISASTERS, settings.seed)? && is_clean
        }
        None => try_systems(&settings)?,
    };
    ensure!(is_clean, "a guarantee was broken");
    Ok(())
}

/// Returns whether all went well.
fn try_systems(settings: &Settings) -> Result<bool> {
    println!(
        "| System | Faults | Receipts | Transactions | Redelivered | Lost | Duplicated | Reordered \
         | Aborted but read | Inexact output | Other |\n|---{}|",
        "|--:".repeat(10)
    );
    let mut is_clean = true;
    for &kind in &settings.systems {
        let mut directory =
            tempfile::Builder::new().prefix("faults-").disable_cleanup(true).tempdir()?;
        let evidence =
            format!("the history and the clients' logs are in {}", directory.path().display());
        let verdict = trial::run(kind, settings, directory.path()).context(evidence.clone())?;
        println!("| {kind:?} | {} | {} |", settings.faults, row(&verdict));
        for (anomaly, ids) in &verdict.anomalies {
            eprintln!("{anomaly:?}: {} message(s), such as {}; {evidence}", ids.len(), ids[0]);
        }
        directory.disable_cleanup(!verdict.anomalies.is_empty());
        is_clean &= verdict.anomalies.is_empty();
    }
    Ok(is_clean)
}

fn row(verdict: &Verdict) -> String {
    let listed = COLUMNS.map(|anomaly| verdict.anomalies.get(&anomaly).map_or(0, Vec::len));
    let others =
        verdict.anomalies.values().map(Vec::len).sum::<usize>() - listed.iter().sum::<usize>();
    let cells =
        [&[verdict.confirmed, verdict.transactions, verdict.redeliveries][..], &listed, &[others]];
    cells.concat().iter().map(usize::to_string).collect::<Vec<_>>().join(" | ")
}
