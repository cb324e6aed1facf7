//! Resumable mode: each run prints what has arrived since the last one, and ends.
//!
//! `cargo run --example resumable -- --input redis://localhost/orders`

use clap::Parser;
use sea_streamer::{ConsumerOptions, Mode, SeaStreamer, Streamer, Until};

#[derive(Parser)]
struct Args {
    /// The streams to read
    #[arg(long)]
    input: String,
}

#[tokio::main]
async fn main() -> sea_streamer::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();

    let options = ConsumerOptions::new().group("report").mode(Mode::Resumable).until(Until::End);
    let mut consumer =
        SeaStreamer::connect(&Args::parse().input).await?.url_consumer(options).await?;
    while let Some(message) = consumer.next().await? {
        println!("{}", message.text()?);
        consumer.ack(&message);
    }
    // Closing commits, so the next run starts after these.
    consumer.close().await
}
