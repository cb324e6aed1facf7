//! Runs producers, consumers, exactly-once relays and transactions on real servers, while it kills,
//! freezes and cuts off both. Then it counts what went wrong, and fails if anything did.

mod client;
mod crew;
mod system;
mod trial;

use anyhow::{Context, Result, ensure};
use clap::Parser;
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
    /// The systems to try, one after the other
    #[arg(default_values = ["redis", "cluster", "sentinel", "kafka"])]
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
    internal: Option<Internal>,
}

#[derive(clap::Subcommand)]
enum Internal {
    #[command(hide = true)]
    Client(client::Client),
}

const COLUMNS: [Anomaly; 5] = [
    Anomaly::Lost,
    Anomaly::Duplicated,
    Anomaly::Reordered,
    Anomaly::AbortedButRead,
    Anomaly::Inexact,
];

fn main() -> Result<()> {
    let mut settings = Settings::parse();
    if let Some(Internal::Client(client)) = settings.internal.take() {
        return client.run();
    }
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
        let verdict = trial::run(kind, &settings, directory.path()).context(evidence.clone())?;
        println!("| {kind:?} | {} | {} |", settings.faults, row(&verdict));
        for (anomaly, ids) in &verdict.anomalies {
            eprintln!("{anomaly:?}: {} message(s), such as {}; {evidence}", ids.len(), ids[0]);
        }
        directory.disable_cleanup(!verdict.anomalies.is_empty());
        is_clean &= verdict.anomalies.is_empty();
    }
    ensure!(is_clean, "a guarantee was broken");
    Ok(())
}

fn row(verdict: &Verdict) -> String {
    let listed = COLUMNS.map(|anomaly| verdict.anomalies.get(&anomaly).map_or(0, Vec::len));
    let others =
        verdict.anomalies.values().map(Vec::len).sum::<usize>() - listed.iter().sum::<usize>();
    let cells =
        [&[verdict.confirmed, verdict.transactions, verdict.redeliveries][..], &listed, &[others]];
    cells.concat().iter().map(usize::to_string).collect::<Vec<_>>().join(" | ")
}
