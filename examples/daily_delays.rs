//! Joins flights to their airports, and sums each airport's delays by day.
//!
//! ```sh
//! cargo run --example daily_delays -- --flights stdio:///flights \
//!     --airports 'stdio:///airports?file=airports.ndjson' --output 'stdio:///days?format=raw' < flights.ndjson
//! ```
//!
//! Between servers, add `?group=delays&guarantee=exactly-once` to the flights' URL.

use std::time::Duration;

use clap::Parser;
use sea_streamer::{
    Timestamp,
    codec::Json,
    topology::{Application, Source, Topology, Windows},
};
use serde::{Deserialize, Deserializer, Serialize, de::Error};

const DAY: Duration = Duration::from_secs(24 * 3600);

#[derive(Parser)]
struct Args {
    /// Lines like {"date":"2001/01/01 00:47","delay":66,"origin":"DTW"}, in UTC
    #[arg(long)]
    flights: String,
    /// Lines like {"iata":"DTW","city":"Detroit"}
    #[arg(long)]
    airports: String,
    /// The stream to write
    #[arg(long)]
    output: String,
}

#[derive(Clone, Deserialize)]
struct Flight {
    #[serde(deserialize_with = "date")]
    date: Timestamp,
    delay: i64,
    origin: String,
}

fn date<'a, D: Deserializer<'a>>(json: D) -> Result<Timestamp, D::Error> {
    String::deserialize(json)?.replace('/', "-").parse().map_err(D::Error::custom)
}

#[derive(Clone, Serialize, Deserialize)]
struct Airport {
    iata: String,
    city: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Day {
    origin: String,
    day: String,
    city: Option<String>,
    flights: u64,
    total_delay: i64,
}

#[tokio::main]
async fn main() -> sea_streamer::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let args = Args::parse();

    let topology = Topology::new();
    let airports =
        Source::new(args.airports, Json).key_by(|airport: &Airport| airport.iata.clone());
    let airports = topology.global_table("airports", airports);
    topology
        .stream(Source::new(args.flights, Json).timestamp(|flight: &Flight| flight.date))
        .join_global(
            &airports,
            |flight| flight.origin.clone(),
            |flight, airport| Day {
                origin: flight.origin,
                day: flight.date.to_string().chars().take(10).collect(),
                city: airport.city,
                flights: 1,
                total_delay: flight.delay,
            },
        )
        .key_by(|day| day.origin.clone())
        .windowed(Windows::tumbling(DAY).grace(DAY))
        .reduce("days", |day, more| Day {
            flights: day.flights + more.flights,
            total_delay: day.total_delay + more.total_delay,
            ..day
        })
        .to(args.output, Json);
    let summary = Application::new(&topology).run().await?;
    if summary.late > 0 {
        eprintln!(
            "{} flights came over a day after their day had ended, and were left out",
            summary.late
        );
    }
    Ok(())
}
