//! Copies each message from one URL to another. Put your own work where the record is made.
//!
//! `echo hello | cargo run --example processor -- --input stdio:///in --output stdio:///out`
//!
//! Between servers, add `?group=copy&guarantee=exactly-once` to the input.

use clap::Parser;
use sea_streamer::{Processor, Record};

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

    let processor = Processor::new().input(args.input).output(args.output);
    let copy = processor.run(async |message, out| {
        // A record made from a message keeps its key, headers, timestamp and payload.
        out.send(Record::from(message));
        Ok(())
    });
    copy.await.map(drop)
}
