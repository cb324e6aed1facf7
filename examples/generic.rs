//! Code that is generic over the streamer, called with one backend's own crate.
//!
//! `cargo run --example generic -- --server redis://localhost`

use clap::Parser;
use sea_streamer::{ConsumerOptions, ProducerOptions, Result, Streamer};
use sea_streamer_redis::RedisStreamer;

#[derive(Parser)]
struct Args {
    /// A Redis server
    #[arg(long)]
    server: String,
    /// The stream to use
    #[arg(long, default_value = "greetings")]
    stream: String,
}

async fn round_trip<S: Streamer>(streamer: &S, stream: &str) -> Result<()> {
    let mut consumer = streamer.consumer(&[stream], ConsumerOptions::new()).await?;
    let producer = streamer.producer(stream, ProducerOptions::new()).await?;

    let receipt = producer.send("hello").await?.await?;
    eprintln!("stored in shard {} at {:?}", receipt.shard(), receipt.sequence());
    if let Some(message) = consumer.next().await? {
        println!("{}", message.text()?);
    }
    producer.close().await?;
    consumer.close().await
}

#[tokio::main]
async fn main() -> Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let args = Args::parse();
    round_trip(&RedisStreamer::connect(&args.server).await?, &args.stream).await
}
