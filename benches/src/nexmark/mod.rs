//! The Nexmark suite: an auction site's events in one stream, and queries over them.

mod queries;

pub use nexmark::event::{Auction, Bid, Event, Person};
use nexmark::{EventGenerator, config::NexmarkConfig};
use sea_streamer::{
    IntoKey, Record, Timestamp,
    codec::Json,
    topology::{Source, Topology},
};

/// The numbers of the queries that are here.
pub const QUERIES: [u8; 12] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 20];

/// Whether a query's later results replace its earlier ones with the same key.
pub fn is_updating(query: u8) -> bool {
    matches!(query, 4 | 6 | 9)
}

/// The same events each time, with `per_second` of them in a second of event time from `start`.
pub fn events(start: Timestamp, per_second: usize) -> impl Iterator<Item = Event> {
    EventGenerator::new(NexmarkConfig {
        base_time: start.as_millis().unsigned_abs(),
        first_rate: per_second,
        next_rate: per_second,
        ..NexmarkConfig::default()
    })
}

/// A person is keyed by their ID, and an auction and its bids by the auction's.
///
/// # Errors
/// The event cannot be written as JSON.
pub fn record(event: &Event) -> anyhow::Result<Record> {
    let (Event::Person(Person { id, .. })
    | Event::Auction(Auction { id, .. })
    | Event::Bid(Bid { auction: id, .. })) = event;
    let record = Record::new(serde_json::to_vec(event)?).with_key(id.into_key()?);
    Ok(record.with_timestamp(Timestamp::from_millis(event.timestamp() as i64)))
}

/// One of the [`QUERIES`], between two URLs. `on_event` is called for each event.
pub fn topology(
    query: u8,
    input: &str,
    output: &str,
    on_event: impl Fn() + Send + Sync + 'static,
) -> Topology {
    let topology = Topology::new();
    let events = topology.stream(Source::new(input, Json)).inspect(move |_, _| on_event());
    let build = match query {
        0 => queries::q0,
        1 => queries::q1,
        2 => queries::q2,
        3 => queries::q3,
        4 => queries::q4,
        5 => queries::q5,
        6 => queries::q6,
        7 => queries::q7,
        8 => queries::q8,
        9 => queries::q9,
        11 => queries::q11,
        _ => queries::q20,
    };
    build(&events, output);
    topology
}
