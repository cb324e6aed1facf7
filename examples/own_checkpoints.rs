//! Adds numbers up in a database of your own, each exactly once, by keeping the consumer's checkpoints there too.
//!
//! `cargo run --example own_checkpoints -- --input 'sqlite://shop.db/amounts?group=totals' --database totals.db`
//!
//! A total and its checkpoint commit together, so a crash can separate neither from the other. The
//! group still shares the shards among instances, and shows the lag.

use std::time::Duration;

use clap::Parser;
use rusqlite::{Connection, OptionalExtension, TransactionBehavior};
use sea_streamer::{
    BoxError, Consumer, ConsumerOptions, Event, Message, SeaStreamer, ShardId, Streamer,
    backend::Cursor,
};
use tokio::task::block_in_place;

#[derive(Parser)]
struct Args {
    /// The streams to read, with a group
    #[arg(long)]
    input: String,
    /// An SQLite file of your own
    #[arg(long)]
    database: String,
}

fn checkpoint(database: &Connection, shard: &ShardId) -> Result<Option<Cursor>, BoxError> {
    let sql = "SELECT checkpoint FROM totals WHERE stream = ? AND shard = ?";
    let text: Option<String> = database
        .query_row(sql, (shard.stream().as_str(), shard.index()), |row| row.get(0))
        .optional()?;
    Ok(text.map(|text| text.parse()).transpose()?)
}

/// Adds messages of one shard.
fn add(database: &mut Connection, run: &[Message]) -> Result<(), BoxError> {
    let transaction = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
    // An instance that was frozen may still have messages that the shard's next owner has added.
    let done = checkpoint(&transaction, run[0].shard_id())?;
    for message in
        run.iter().filter(|message| done.is_none_or(|done| message.sequence() >= done.next))
    {
        let amount: i64 = message.text()?.parse()?;
        transaction.execute(
            "INSERT INTO totals VALUES (?1, ?2, ?3, ?4)
             ON CONFLICT DO UPDATE SET total = total + ?3, checkpoint = ?4",
            (
                message.stream().as_str(),
                message.shard(),
                amount,
                Cursor::after(message).to_string(),
            ),
        )?;
    }
    Ok(transaction.commit()?)
}

async fn consume(consumer: &mut Consumer, database: &mut Connection) -> Result<(), BoxError> {
    loop {
        match consumer.next_event(500, Duration::from_millis(50)).await {
            Ok(None) => return Ok(()),
            Ok(Some(Event::Assigned(shard))) => {
                let found = block_in_place(|| checkpoint(database, &shard))?;
                if found.is_none() && consumer.position(&shard).is_some_and(|at| at.has_checkpoint)
                {
                    let advice = "restore it, or use another group to start again";
                    return Err(format!("the database has lost {shard}; {advice}").into());
                }
                consumer.resume_at(&shard, found);
            }
            Ok(Some(Event::Messages(batch))) => {
                for run in batch.chunk_by(|a, b| a.shard_id() == b.shard_id()) {
                    block_in_place(|| add(database, run))?;
                }
                consumer.ack_all(&batch);
            }
            Ok(Some(Event::Revoking(shard))) => consumer.hand_over(&shard),
            Ok(Some(_)) => {}
            Err(error) => match error.loss() {
                // The shard would be read from its beginning, which may add some amounts twice.
                Some((shard, loss)) if loss.rewinds() => {
                    let advice = "start again with another group and another database";
                    return Err(format!("in {shard}, {loss}; {advice}").into());
                }
                Some(_) => eprintln!("the total may be wrong: {error}"),
                None => return Err(error.into()),
            },
        }
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let args = Args::parse();
    let mut database = Connection::open(args.database)?;
    database.execute_batch(
        "CREATE TABLE IF NOT EXISTS totals (stream, shard, total, checkpoint, PRIMARY KEY (stream, shard))",
    )?;

    let streamer = SeaStreamer::connect(&args.input).await?;
    let mut consumer = streamer.url_consumer(ConsumerOptions::new().mirror(true)).await?;
    let consumed = consume(&mut consumer, &mut database).await;
    // Leaving the group spares the next start the wait for this member's lease.
    let closed = consumer.close().await;
    consumed?;
    closed?;

    let sql = "SELECT ifnull(sum(total), 0) FROM totals";
    println!("{}", database.query_row(sql, [], |row| row.get::<_, i64>(0))?);
    Ok(())
}
