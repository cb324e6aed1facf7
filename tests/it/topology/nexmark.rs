//! Each Nexmark query against SQL, on the same seeded events.

use std::collections::BTreeMap;

use sea_streamer::{ConsumerOptions, Message, Timestamp, topology::TestDriver};
use sea_streamer_benches::nexmark::{self, Event, QUERIES};
use serde_json::{Map, Value};

use super::application;
use crate::support::*;

const BIDS: &str = "SELECT auction, bidder, price, date_time, extra FROM bid";

const VIEWS: &str = "
    CREATE INDEX bids_by_auction ON bid (auction);
    CREATE VIEW winner AS SELECT * FROM (
        SELECT a.*, b.bidder, b.price, b.date_time AS bid_date_time, b.extra AS bid_extra,
            row_number() OVER (PARTITION BY a.id ORDER BY b.price DESC, b.date_time) AS place
        FROM auction a JOIN bid b ON a.id = b.auction WHERE b.date_time BETWEEN a.date_time AND a.expires
    ) WHERE place = 1";

fn sql(query: u8) -> String {
    match query {
        0 => BIDS.into(),
        1 => BIDS.replace("price", "price * 908 / 1000 AS price"),
        2 => "SELECT auction, price FROM bid WHERE auction % 123 = 0".into(),
        3 => "SELECT p.name, p.city, p.state, a.id FROM auction a JOIN person p ON a.seller = p.id
              WHERE a.category = 10 AND p.state IN ('or', 'id', 'ca')".into(),
        4 => "SELECT category, sum(price) / count(*) AS average FROM winner GROUP BY category".into(),
        5 => "WITH hop(back) AS (VALUES (0), (1), (2), (3), (4)),
              counts AS (SELECT auction, date_time / 2000 - back AS start, count(*) AS num FROM bid, hop GROUP BY 1, 2)
              SELECT auction, num FROM (SELECT *, max(num) OVER (PARTITION BY start) AS most FROM counts) WHERE num = most".into(),
        6 => "SELECT seller, sum(price) / count(*) AS average FROM (
                SELECT *, row_number() OVER (PARTITION BY seller ORDER BY expires DESC, id DESC) AS age FROM winner
              ) WHERE age <= 10 GROUP BY seller".into(),
        7 => BIDS.replace("FROM bid", "FROM (SELECT *, max(price) OVER (PARTITION BY date_time / 10000) AS most FROM bid) WHERE price = most"),
        8 => "SELECT DISTINCT p.id, p.name, p.date_time / 10000 * 10000 AS start_time FROM person p
              JOIN auction a ON a.seller = p.id AND a.date_time / 10000 = p.date_time / 10000".into(),
        9 => "SELECT id, item_name, description, initial_bid, reserve, date_time, expires, seller, category, extra,
              bidder, price, bid_date_time, bid_extra FROM winner".into(),
        11 => "WITH gaps AS (SELECT bidder, date_time,
                 coalesce(date_time - lag(date_time) OVER (PARTITION BY bidder ORDER BY date_time) > 10000, 1) AS begins FROM bid),
               numbered AS (SELECT *, sum(begins) OVER (PARTITION BY bidder ORDER BY date_time) AS session FROM gaps)
               SELECT bidder, count(*) AS bids, min(date_time) AS start_time FROM numbered GROUP BY bidder, session".into(),
        _ => "SELECT b.auction, b.bidder, b.price, b.channel, b.url, b.date_time AS bid_date_time, b.extra AS bid_extra,
              a.item_name, a.description, a.initial_bid, a.reserve, a.date_time, a.expires, a.seller, a.category, a.extra
              FROM bid b JOIN auction a ON b.auction = a.id WHERE a.category = 10 AND a.date_time <= b.date_time + 1000".into(),
    }
}

/// A slow stretch that fills several windows, in which each time is shared by a few events.
fn events() -> Vec<Event> {
    let mut events: Vec<_> =
        nexmark::events(Timestamp::from_millis(1_700_000_000_000), 200).take(9000).collect();
    for event in &mut events {
        let time = match event {
            Event::Person(person) => &mut person.date_time,
            Event::Auction(auction) => &mut auction.date_time,
            Event::Bid(bid) => &mut bid.date_time,
        };
        *time -= *time % 200;
    }
    events
}

struct Database(rusqlite::Connection);

impl Database {
    fn of(events: &[Event]) -> Self {
        let database = rusqlite::Connection::open_in_memory().unwrap();
        let events: Vec<_> =
            events.iter().map(|event| serde_json::to_value(event).unwrap()).collect();
        for table in ["Person", "Auction", "Bid"] {
            let rows: Vec<_> = events.iter().filter_map(|event| event.get(table)).collect();
            let columns = rows[0]
                .as_object()
                .unwrap()
                .keys()
                .map(|name| format!("value ->> '{name}' AS {name}"));
            let create = format!(
                "CREATE TABLE {table} AS SELECT {} FROM json_each(?)",
                Vec::from_iter(columns).join(", ")
            );
            database.execute(&create, [serde_json::to_string(&rows).unwrap()]).unwrap();
        }
        database.execute_batch(VIEWS).unwrap();
        Self(database)
    }

    #[track_caller]
    fn check(&self, query: u8, results: &[Message]) {
        let mut statement = self.0.prepare(&sql(query)).unwrap();
        let names: Vec<_> = statement.column_names().map(str::to_owned).collect();
        let as_json = |row: &rusqlite::Row| {
            let column = |name: &String| {
                let number = row.get::<_, i64>(&**name).map(Value::from);
                (
                    name.clone(),
                    number.or_else(|_| row.get::<_, String>(&**name).map(Value::from)).unwrap(),
                )
            };
            Ok(Value::Object(names.iter().map(column).collect::<Map<_, _>>()).to_string())
        };
        let mut expected: Vec<_> =
            statement.query_map([], as_json).unwrap().map(Result::unwrap).collect();
        let row = |(place, result): (usize, &Message)| {
            let json = serde_json::from_slice::<BTreeMap<String, Value>>(result.payload().unwrap())
                .unwrap();
            let key = if nexmark::is_updating(query) {
                result.key().unwrap().to_vec()
            } else {
                place.to_be_bytes().into()
            };
            (key, serde_json::to_string(&json).unwrap())
        };
        let mut found =
            Vec::from_iter(BTreeMap::from_iter(results.iter().enumerate().map(row)).into_values());
        let sorted = |row: &String| {
            serde_json::to_string(&serde_json::from_str::<BTreeMap<String, Value>>(row).unwrap())
                .unwrap()
        };
        expected = expected.iter().map(sorted).collect();
        expected.sort();
        found.sort();
        let difference = found.iter().zip(&expected).find(|(found, expected)| found != expected);
        assert!(expected.len() >= 5, "q{query} has too few results");
        assert_eq!((found.len(), difference), (expected.len(), None), "q{query}");
    }
}

#[test]
fn each_query_equals_its_sql() {
    let (events, topology) =
        (events(), |query| nexmark::topology(query, "stdio:///events", "stdio:///out", || ()));
    let (database, records) = (
        Database::of(&events),
        Vec::from_iter(events.iter().map(|it| nexmark::record(it).unwrap())),
    );
    for query in QUERIES {
        let mut driver = TestDriver::new(&topology(query)).unwrap();
        records.iter().for_each(|record| driver.send("events", record.clone()).unwrap());
        driver.finish().unwrap();
        database.check(query, &driver.receive("out").unwrap());
        assert_eq!((driver.summary().late, driver.summary().skipped), (0, 0), "q{query}");
    }
}

#[test]
fn each_query_equals_its_sql_on_several_shards() {
    let (server, events) = (redis_url(), events());
    let database = Database::of(&events);
    with(&server, async |fixture| {
        let input = fixture.new_stream(3).await;
        fixture.send(&input, events.iter().map(|event| nexmark::record(event).unwrap())).await;
        for query in QUERIES.into_iter().filter(|query| *query > 2) {
            let (out, disk) = (fixture.new_stream(1).await, tempfile::tempdir().unwrap());
            let from = format!("{server}/{input}?until=end&finish=true&max_unacked=700");
            let topology = nexmark::topology(query, &from, &format!("{server}/{out}"), || ());
            let summary = application(&topology, &unique_name("app"), &disk).run().await.unwrap();
            database.check(query, &fixture.read_to_end(&out, ConsumerOptions::new()).await);
            assert_eq!((summary.late, summary.skipped), (0, 0), "q{query}");
        }
    });
}
