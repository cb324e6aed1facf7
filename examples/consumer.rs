//! Real-time mode: prints what arrives from now on, and stores no position.
//!
//! `cargo run --example consumer -- --input redis://localhost/orders`

use clap::Parser;

#[derive(Parser)]
struct Args {
    /// The streams to read
    #[arg(long)]
    input: String,
}

#[tokio::main]
async fn main() -> sea_streamer::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();

    let mut consumer = sea_streamer::consumer(&Args::parse().input).await?;
    while let Some(message) = consumer.next().await? {
        let text = String::from_utf8_lossy(message.payload().unwrap_or_default());
        println!("{} {} {text}", message.stream(), message.sequence());
        // Without a group this does nothing, and with `?group=` in the URL it is needed.
        consumer.ack(&message);
    }
    consumer.close().await
}
