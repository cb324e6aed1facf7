//! Sends numbered messages.
//!
//! `cargo run --example producer -- --output redis://localhost/orders --count 10`

use clap::Parser;
use sea_streamer::Record;

#[derive(Parser)]
struct Args {
    /// The stream to write
    #[arg(long)]
    output: String,
    /// How many messages to send
    #[arg(long, default_value_t = 10)]
    count: u64,
}

#[tokio::main]
async fn main() -> sea_streamer::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let args = Args::parse();

    let producer = sea_streamer::producer(&args.output).await?;
    for number in 0..args.count {
        let record =
            Record::new(format!("order {number}")).with_key(format!("customer-{}", number % 3));
        // This waits only for room in the buffer.
        producer.send(record).await?;
    }
    // This waits for the server, and fails if any message did.
    producer.close().await
}
