//! Keeps a tab for each table of a café. `docs/tutorial.md` takes it from a pipe to Kafka.
//!
//! `echo '{"table":7,"cents":250}' | cargo run --example tabs -- stdio:///orders stdio:///tabs`

use clap::Parser;
use sea_streamer::{
    codec::{Json, Text},
    topology::{Application, Source, Topology},
};
use serde::{Deserialize, Serialize};

#[derive(Parser)]
struct Args {
    /// The stream to read
    orders: String,
    /// The stream to write
    tabs: String,
    /// Run the second version, which counts the orders too
    #[arg(long)]
    v2: bool,
}

#[derive(Clone, Serialize, Deserialize)]
struct Order {
    table: u32,
    cents: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Tab {
    cents: u64,
    orders: u64,
}

fn first(topology: &Topology, args: &Args) {
    topology
        .stream(Source::<Order>::new(&args.orders, Json))
        .key_by(|order| order.table)
        .aggregate("tabs", 0, |cents, order| cents + order.cents)
        .to_stream()
        .map_with(|meta, cents| format!("table {} owes {cents}", meta.key_text()))
        .to(&args.tabs, Text);
}

fn second(topology: &Topology, args: &Args) {
    topology.migrate("tabs", 2, |cents: u64| Tab { cents, orders: 0 });
    let add =
        |tab: Tab, order: Order| Tab { cents: tab.cents + order.cents, orders: tab.orders + 1 };
    topology
        .stream(Source::<Order>::new(&args.orders, Json))
        .key_by(|order| order.table)
        .aggregate("tabs", Tab::default(), add)
        .to_stream()
        .map_with(|meta, tab| {
            format!("table {} owes {} ({} new)", meta.key_text(), tab.cents, tab.orders)
        })
        .to(&args.tabs, Text);
}

#[tokio::main]
async fn main() -> sea_streamer::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let (args, topology) = (Args::parse(), Topology::new());
    (if args.v2 { second } else { first })(&topology, &args);
    Application::new(&topology).run().await.map(drop)
}
