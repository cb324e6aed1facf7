//! Copies each message from one URL to another. Put your own work where the record is made.
//!
//! `echo hello | cargo run --example processor -- --input stdio:///in --output stdio:///out`

use std::time::Duration;

use clap::Parser;
use sea_streamer::Record;

#[derive(Parser)]
struct Args {
    /// The streams to read
    #[arg(long)]
    input: String,
    /// The stream to write
    #[arg(long)]
    output: String,
}

#[tokio::main]
async fn main() -> sea_streamer::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let args = Args::parse();

    let mut input = sea_streamer::consumer(&args.input).await?;
    let output = sea_streamer::producer(&args.output).await?;
    while let Some(batch) = input.next_batch(1000, Duration::ZERO).await? {
        for message in &batch {
            output.send(Record::from(message)).await?;
        }
        output.flush().await?;
        input.ack_all(&batch);
    }
    output.close().await?;
    input.close().await
}
