//! Load-balanced mode: start several, and watch the shards move as they come and go.
//!
//! `cargo run --example balanced -- --input 'redis://localhost/orders?group=workers'`
//!
//! Add `&balance=messages` to share single messages, on a backend that can.

use std::time::Duration;

use clap::Parser;
use sea_streamer::{ConsumerOptions, Event, SeaStreamer, Streamer};

#[derive(Parser)]
struct Args {
    /// The streams to read
    #[arg(long)]
    input: String,
}

#[tokio::main]
async fn main() -> sea_streamer::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();

    let streamer = SeaStreamer::connect(&Args::parse().input).await?;
    let mut consumer = streamer.url_consumer(ConsumerOptions::new().group("workers")).await?;
    loop {
        let event = tokio::select! {
            event = consumer.next_event(100, Duration::ZERO) => event?,
            _ = tokio::signal::ctrl_c() => None,
        };
        match event {
            Some(Event::Messages(batch)) => {
                for message in &batch {
                    println!("{}", message.text()?);
                }
                consumer.ack_all(&batch);
            }
            Some(Event::Assigned(shard)) => eprintln!("now reading {shard}"),
            Some(Event::Revoked(shard)) => eprintln!("no longer reading {shard}"),
            Some(_) => {}
            // Leaving cleanly hands the shards over at once, with no repeats.
            None => return consumer.close().await,
        }
    }
}
