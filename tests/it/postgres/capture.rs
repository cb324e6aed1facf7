//! `postgres+cdc://`.

use super::*;

const ORDERS: &str =
    "CREATE TABLE orders (id int PRIMARY KEY, n int); INSERT INTO orders VALUES (1, 10);";
const OUR_SLOT: &str = "FROM pg_replication_slots WHERE database = current_database()";
/// About 100 kB that do not compress.
const LARGE: &str = "(SELECT string_agg(md5(g::text), '') FROM generate_series(1, 3000) g)";

/// A database whose one order the group has read, and the group's URL.
fn captured() -> (Database, String) {
    let database = Database::new(ORDERS);
    let url = database.capture("orders?group=g");
    assert_eq!(changes(&url), [r#"snapshot {"id":1} {"id":1,"n":10}"#]);
    wait_until(|| database.sql(&format!("SELECT active {OUR_SLOT}")) == "f");
    (database, url)
}

#[test]
fn changes_follow_the_snapshot_in_the_order_of_their_commits() {
    let (database, url) = captured();
    with(&database.0, async |_| {
        let slow = database.client().await;
        slow.batch_execute("BEGIN; INSERT INTO orders VALUES (9, 90)").await.unwrap();
        database.sql("BEGIN; INSERT INTO orders VALUES (8, 80); ROLLBACK");
        database.sql("INSERT INTO orders VALUES (2, NULL); UPDATE orders SET n = 11 WHERE id = 1");
        slow.batch_execute("COMMIT").await.unwrap();
    });
    database.sql("UPDATE orders SET id = 3 WHERE id = 2; DELETE FROM orders WHERE id = 1");
    database.sql("ALTER TABLE orders ADD note bool; UPDATE orders SET note = true WHERE id = 3");
    assert_eq!(
        changes(&url),
        [
            r#"insert {"id":2} {"id":2,"n":null}"#,
            r#"update {"id":1} {"id":1,"n":11}"#,
            r#"insert {"id":9} {"id":9,"n":90}"#,
            r#"delete {"id":2} -"#,
            r#"insert {"id":3} {"id":3,"n":null}"#,
            r#"delete {"id":1} -"#,
            r#"update {"id":3} {"id":3,"n":null,"note":true}"#,
        ]
    );
    assert_eq!(changes(&url), [""; 0]);

    database.sql("DELETE FROM orders WHERE id = 9");
    with(&database.0, async |_| {
        let message = read_to_end(&url).await.unwrap().remove(0);
        assert_eq!(header(&message, "cdc-table"), "orders");
        assert_eq!(header(&message, "cdc-commit-time"), message.timestamp().to_string());
        let age = sea_streamer::Timestamp::now().as_millis() - message.timestamp().as_millis();
        assert!((0..600_000).contains(&age), "{age}");
    });
}

#[test]
fn from_latest_takes_no_snapshot_and_a_reset_takes_another() {
    let database = Database::new(ORDERS);
    let url = database.capture("orders?group=g");
    assert_eq!(changes(&format!("{url}&from=latest")), [""; 0]);
    database.sql("INSERT INTO orders VALUES (2, 20)");
    assert_eq!(changes(&url), [r#"insert {"id":2} {"id":2,"n":20}"#]);
    sea(&["group", "reset", &url, "--to", "earliest"]).output_for("").text();
    assert_eq!(changes(&url).iter().filter(|it| it.starts_with("snapshot")).count(), 2);
}

#[test]
fn what_is_not_acknowledged_comes_again() {
    let (database, url) = captured();
    database.sql("INSERT INTO orders SELECT g, g FROM generate_series(2, 4) g");
    with(&database.0, async |_| {
        let mut consumer = sea_streamer::consumer(&url).await.unwrap();
        let first = soon(consumer.next()).await.unwrap().unwrap();
        soon(consumer.next()).await.unwrap().unwrap();
        consumer.ack(&first);
        consumer.close().await.unwrap();
    });
    assert_eq!(
        changes(&url),
        [3, 4].map(|id| format!(r#"insert {{"id":{id}}} {{"id":{id},"n":{id}}}"#))
    );
}

#[test]
fn the_slot_moves_while_the_table_is_quiet_and_a_restart_finds_no_loss() {
    let database = Database::new(&format!("{ORDERS} CREATE TABLE other (n int)"));
    let (url, copy) = (database.capture("orders?group=g"), format!("{}/copy", sqlite_url()));
    let running = sea(&["relay", &format!("{url}&lease=1s"), &copy, "--exactly-once"]).start();
    wait_until(|| database.count(&OUR_SLOT[5..]) == 1);
    let end = database
        .sql("INSERT INTO other SELECT generate_series(1, 1000); SELECT pg_current_wal_lsn()");
    wait_until(|| database.sql(&format!("SELECT confirmed_flush_lsn > '{end}' {OUR_SLOT}")) == "t");
    drop(running);
    database.sql("INSERT INTO orders VALUES (2, 20)");
    relay(&url, &copy, &["--exactly-once"]).text();
    assert_eq!(consume(&copy).text().lines().count(), 2);
}

#[test]
fn a_slot_that_is_lost_or_advanced_is_data_loss() {
    for (sql, words) in [
        (format!("SELECT pg_drop_replication_slot(slot_name) {OUR_SLOT}"), "slot is gone"),
        (
            format!(
                "SELECT pg_replication_slot_advance(slot_name, pg_current_wal_lsn()) {OUR_SLOT}"
            ),
            "advanced",
        ),
        (format!("DROP TABLE orders; {ORDERS}"), "replaced"),
        (
            "ALTER TABLE orders DROP CONSTRAINT orders_pkey, ADD PRIMARY KEY (n)".into(),
            "primary key has changed",
        ),
    ] {
        let (database, url) = captured();
        database.sql("INSERT INTO orders VALUES (2, 20)");
        database.sql(&sql);
        with(&database.0, async |_| {
            let mut consumer = sea_streamer::consumer(&url).await.unwrap();
            let error = soon(consumer.next()).await.unwrap_err();
            assert_eq!(error.kind(), sea_streamer::ErrorKind::DataLoss, "{error}");
            assert!(error.to_string().contains(words), "{error}");
            let next = soon(consumer.next()).await.unwrap().unwrap();
            assert_eq!(header(&next, "cdc-operation"), "snapshot");
            consumer.close().await.unwrap();
        });
    }
}

#[test]
fn a_large_value_that_an_update_leaves_alone_is_whole_or_refused() {
    let database = Database::new("CREATE TABLE notes (id int PRIMARY KEY, n int, body text)");
    let url = database.capture("notes?group=g");
    assert!(consume(&url).stderr.contains("REPLICA IDENTITY FULL"));
    database.sql(&format!("INSERT INTO notes VALUES (1, 1, {LARGE}); UPDATE notes SET n = 2"));
    consume(&url).failed_with("REPLICA IDENTITY FULL");
    consume(&database.capture("notes?group=new")).failed_with("REPLICA IDENTITY FULL");

    database.sql("ALTER TABLE notes REPLICA IDENTITY FULL");
    sea(&["group", "reset", &url, "--to", "earliest"]).output_for("").text();
    assert_eq!(changes(&url).len(), 1);
    database.sql("UPDATE notes SET n = 3");
    let body = database.sql("SELECT body FROM notes");
    assert_eq!(changes(&url), [format!(r#"update {{"id":1}} {{"id":1,"n":3,"body":"{body}"}}"#)]);
}

#[test]
fn a_key_that_changed_under_another_replica_identity_is_refused() {
    let (database, url) = captured();
    database.sql(
        "ALTER TABLE orders ALTER n SET NOT NULL; CREATE UNIQUE INDEX by_n ON orders (n);
         ALTER TABLE orders REPLICA IDENTITY USING INDEX by_n; UPDATE orders SET id = 7; ALTER TABLE orders REPLICA IDENTITY FULL",
    );
    consume(&url).failed_with("lacked the primary key");
}

#[test]
fn a_row_that_a_copy_refuses_can_be_skipped() {
    let database = Database::new(&format!(
        "{ORDERS} CREATE TABLE copy (id int PRIMARY KEY, n int CHECK (n > 0))"
    ));
    let (url, copy) = (database.capture("orders?group=g"), database.table("copy"));
    relay(&url, &database.table("orders"), &[]).failed_with("round for ever");
    relay(&url, &copy, &["--exactly-once"]).text();
    database.sql("INSERT INTO orders VALUES (2, -1), (3, 30)");
    let error = relay(&url, &copy, &["--exactly-once"]).failed_with("constraint").stderr;
    let sequence = error.split(" of shard 0").next().unwrap().rsplit(' ').next().unwrap();
    sea(&["skip", &url, &copy, "--shard", "0", "--sequence", sequence, "--yes"])
        .output_for("")
        .text();
    relay(&url, &copy, &["--exactly-once"]).text();
    assert_eq!(database.rows("copy"), "(1,10)\n(3,30)");
}

#[test]
fn a_truncation_stops_the_capture_until_it_is_told_to_go_on() {
    let (database, url) = captured();
    database.sql("TRUNCATE orders; INSERT INTO orders VALUES (2, 20)");
    (0..2).for_each(|_| _ = consume(&url).failed_with("on_truncate=skip"));
    assert_eq!(changes(&format!("{url}&on_truncate=skip")), [r#"insert {"id":2} {"id":2,"n":20}"#]);
}

#[test]
fn a_table_that_cannot_be_captured_is_left_as_it_was() {
    let database = Database::new(
        "CREATE TABLE keyless (n int); INSERT INTO keyless VALUES (1);
         CREATE TABLE nameless (id int PRIMARY KEY); ALTER TABLE nameless REPLICA IDENTITY NOTHING;
         CREATE TABLE parts (id int PRIMARY KEY) PARTITION BY RANGE (id)",
    );
    for (rest, words) in [
        ("keyless?group=g", "no primary key"),
        ("nameless?group=g", "REPLICA IDENTITY FULL"),
        ("parts?group=g", "partitioned"),
        ("missing?group=g", "missing"),
        ("nameless", "group="),
    ] {
        consume(&database.capture(rest)).failed_with(words);
    }
    database.sql("UPDATE keyless SET n = 2");
    assert_eq!([database.count("pg_publication"), database.count(&OUR_SLOT[5..])], [0, 0]);
}

#[test]
fn a_group_shows_the_wal_that_it_holds_and_takes_its_slot_with_it() {
    let (database, url) = captured();
    database.sql("INSERT INTO orders SELECT g, g FROM generate_series(2, 10000) g");
    let described = sea(&["group", "describe", &url, "--json"]).output_for("").json();
    assert!(described["positions"][0]["held_bytes"].as_u64() > Some(500_000), "{described}");
    assert!(sea(&["group", "describe", &url]).output_for("").text().contains("WAL HELD"));
    sea(&["group", "delete", &url, "--yes"]).output_for("").text();
    assert_eq!([database.count("pg_publication"), database.count(&OUR_SLOT[5..])], [0, 0]);
}

/// `CAPTURED_ROWS` raises the number.
#[cfg(target_os = "linux")]
#[test]
fn one_large_transaction_is_captured_in_bounded_memory() {
    let rows = std::env::var("CAPTURED_ROWS").map_or(100_000, |count| count.parse().unwrap());
    let database =
        Database::new("CREATE TABLE t (id int PRIMARY KEY, body text); INSERT INTO t VALUES (0)");
    let mut running = sea(&["consume", &database.capture("t?group=g")]).start();
    let memory = Memory::watch(&running);
    running.line();
    database.sql(&format!(
        "INSERT INTO t SELECT g, repeat('x', 1000) FROM generate_series(1, {rows}) g"
    ));
    for id in 1..=rows {
        assert!(running.line().starts_with(&format!(r#"{{"id":{id},"#)));
    }
    let peak = memory.peak_mebibytes();
    println!("{rows} rows: {peak} MiB");
    assert!(peak < 90, "{peak} MiB");
}

#[test]
fn the_example_keeps_a_summary_of_each_order() {
    let source = std::fs::read_to_string(repository().join("examples/order_summaries.rs")).unwrap();
    let database = Database::new(&source.split("```").nth(1).unwrap()[3..].replace("//!", ""));
    database.sql("INSERT INTO customers VALUES (1, 'one'), (2, 'two'); INSERT INTO orders VALUES (7, 1, 70), (8, 2, 80)");
    let running =
        example("order_summaries", &["--database", &database.0["postgres://".len()..]]).start();
    wait_until(|| database.rows("summaries") == "(7,one,70)\n(8,two,80)");
    database.sql("UPDATE customers SET name = 'uno' WHERE id = 1; DELETE FROM orders WHERE id = 8; INSERT INTO orders VALUES (9, 1, 90)");
    wait_until(|| database.rows("summaries") == "(7,uno,70)\n(9,uno,90)");
    running.signal(rustix::process::Signal::TERM);
    running.finish().text();
}
