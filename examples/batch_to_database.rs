//! Writes messages to an SQL table, one database transaction for each micro-batch.
//!
//! `seq 1000 | cargo run --example batch_to_database -- --input stdio:///numbers --database out.db`
//!
//! A handler may run again for the same messages. Their stream, shard and sequence make the table's
//! key, so a repeat changes nothing.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use clap::Parser;
use rusqlite::Connection;
use sea_streamer::{BoxError, Message, Processor};

#[derive(Parser)]
struct Args {
    /// The streams to read
    #[arg(long)]
    input: String,
    /// An SQLite file of your own
    #[arg(long)]
    database: String,
}

fn insert(database: &Mutex<Connection>, batch: &[Message]) -> Result<(), BoxError> {
    let mut database = database.lock().map_err(|_| "an earlier insert panicked")?;
    let transaction = database.transaction()?;
    let mut insert = transaction.prepare("INSERT OR IGNORE INTO events VALUES (?, ?, ?, ?)")?;
    for message in batch {
        let sequence = message.sequence().to_string();
        insert.execute((message.stream().as_str(), message.shard(), sequence, message.text()?))?;
    }
    drop(insert);
    Ok(transaction.commit()?)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let args = Args::parse();

    let database = Connection::open(args.database)?;
    database.execute_batch(
        "CREATE TABLE IF NOT EXISTS events (stream, shard, sequence, body, PRIMARY KEY (stream, shard, sequence))",
    )?;
    let database = Arc::new(Mutex::new(database));

    let summary = (Processor::new().input(args.input))
        .run_batches(500, Duration::from_millis(50), async |batch, _| {
            let (database, batch) = (database.clone(), batch.to_vec());
            Ok(tokio::task::spawn_blocking(move || insert(&database, &batch)).await??)
        })
        .await?;
    eprintln!("{} messages stored", summary.processed);
    Ok(())
}
