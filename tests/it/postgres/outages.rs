//! A table's copy through kills and restarts.

use std::collections::BTreeSet;

use super::*;

const TABLES: &str = "
    CREATE TABLE source (id int PRIMARY KEY, amount numeric, body text, at timestamptz DEFAULT clock_timestamp(), tags int[]);
    ALTER TABLE source REPLICA IDENTITY FULL;
    CREATE TABLE copy (LIKE source INCLUDING ALL);
    INSERT INTO source (id, amount) SELECT g, g / 7.0 FROM generate_series(1, 20000) g;
    UPDATE source SET body = (SELECT string_agg(md5(g::text), '') FROM generate_series(1, 300) g) WHERE id % 50 = 0 AND id < 1000";

/// One transaction on the first thousand rows.
fn load(random: &mut fastrand::Rng) -> String {
    let statement = |_| {
        let (id, other, n) = (random.u32(..1000), random.u32(..1000), random.u32(..));
        match random.u8(..4) {
            0 => format!("INSERT INTO source VALUES ({id}, {n}.10, 'new') ON CONFLICT DO NOTHING;"),
            1 => format!("DELETE FROM source WHERE id = {id};"),
            2 => format!(
                "UPDATE source SET amount = amount + {n}, tags = tags || {other} WHERE id BETWEEN {id} AND {id} + 9;"
            ),
            _ => format!(
                "UPDATE source SET id = {other} WHERE id = {id} AND NOT EXISTS (SELECT FROM source WHERE id = {other});"
            ),
        }
    };
    (0..20).map(statement).collect()
}

#[test]
fn a_table_is_copied_through_kafka_while_both_relays_are_killed_fifty_times() {
    let mut server = Postgres::start(&[], &[]);
    let (database, topic) = (Database::at(server.url(), TABLES), fresh_url(&kafka_url()));
    sea(&["stream", "create", &topic, "--shards", "3"]).output_for("").text();
    let group = format!("?group={}&lease=1s", unique_name("copy"));
    let (capture, copy) = (database.capture(&format!("source{group}")), database.table("copy"));
    let relays = [(&capture, &topic), (&format!("{topic}{group}"), &copy)];
    let start = || relays.map(|(from, to)| sea(&["relay", from, to, "--exactly-once"]).start());
    let mut random = fastrand::Rng::with_seed(21);
    for round in 0..50 {
        let mut running = start();
        // Most kills come while a relay starts, takes over or copies; some only after it has caught up.
        for _ in 0..random.u32(1..25) {
            database.sql(&load(&mut random));
        }
        if round % 16 == 12 {
            if round == 28 {
                server.stop()
            } else {
                server.kill()
            }
            server.restart();
            server.await_health();
        }
        if round % 8 == 7 {
            database.sql(&format!("INSERT INTO source (id) VALUES (-{round})"));
            wait_until(|| database.count(&format!("copy WHERE id = -{round}")) == 1);
        }
        for relay in &mut running {
            assert!(!relay.has_ended(), "round {round}: {}", relay.stderr());
        }
    }
    for (from, to) in relays {
        relay(from, to, &["--exactly-once"]).text();
    }
    assert_eq!(
        database.count(
            "((TABLE source EXCEPT TABLE copy) UNION ALL (TABLE copy EXCEPT TABLE source)) t"
        ),
        0
    );
    assert!(database.rows("copy") == database.rows("source"));

    // An upsert would hide a change that came twice. In the topic, each key's history has to be a possible one.
    with(&database.0, async |_| {
        let (mut present, mut seen) = (BTreeSet::new(), BTreeSet::new());
        for message in read_to_end(&format!("{topic}?from=earliest")).await.unwrap() {
            let key = message.key().unwrap().to_vec();
            let is_possible = match header(&message, "cdc-operation") {
                "delete" => present.remove(&key),
                "update" => {
                    present.contains(&key) && seen.insert(message.payload().unwrap().to_vec())
                }
                _ => present.insert(key),
            };
            assert!(is_possible, "{message:?}");
        }
        assert_eq!(present.len() as u64, database.count("source"));
    });
}
