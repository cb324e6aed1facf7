//! Prices JSON orders, and sends those that are malformed or impossible to a dead-letter stream.
//!
//! ```sh
//! printf '%s\n' '{"item":"tea","quantity":2}' 'oops' | cargo run --example dead_letters -- \
//!     --input stdio:///orders --output stdio:///invoices --dead-letters stdio:///rejected
//! ```

use clap::Parser;
use sea_streamer::{OnFailure, Processor, codec::Json};
use serde::{Deserialize, Serialize};

#[derive(Parser)]
struct Args {
    /// The orders
    #[arg(long)]
    input: String,
    /// The invoices
    #[arg(long)]
    output: String,
    /// Where failed orders go
    #[arg(long)]
    dead_letters: String,
}

#[derive(Deserialize)]
struct Order {
    item: String,
    quantity: u32,
}

#[derive(Serialize)]
struct Invoice {
    cents: u64,
}

#[tokio::main]
async fn main() -> sea_streamer::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let args = Args::parse();

    let processor = Processor::new().input(args.input).output(args.output);
    let summary = (processor.retries(1).on_failure(OnFailure::DeadLetter(args.dead_letters)))
        .run_typed(Json, async |order: Option<Order>, _, out| {
            // A tombstone has no order.
            let Some(order) = order else { return Ok(()) };
            let price = match order.item.as_str() {
                "tea" => 250,
                "coffee" => 300,
                other => return Err(format!("{other:?} is not on the menu").into()),
            };
            let invoice = Invoice { cents: price * u64::from(order.quantity) };
            out.send(out.encode(&Json, &invoice).await?.with_key(order.item));
            Ok(())
        })
        .await?;
    eprintln!("{} priced, {} rejected", summary.processed, summary.dead_lettered);
    Ok(())
}
