//! What is particular to streams in PostgreSQL. The conformance suite has the rest.

use std::time::Duration;

use sea_streamer::{Balance, ConsumerOptions, Position, Record, StreamOptions, Until};
use sea_streamer_testkit::eventually;

use super::*;

fn from_the_start() -> ConsumerOptions {
    ConsumerOptions::new().from(Position::Earliest)
}

#[test]
fn a_reader_misses_nothing_while_several_writers_commit() {
    const EACH: u64 = 300;
    let database = Database::new("");
    with(&database.0, async |fixture| {
        let stream = fixture.new_stream(1).await;
        let mut reader = fixture.reader(&stream, from_the_start()).await;
        let client = database.client().await;
        let write = async |writer: u64| {
            let producer = fixture.writer(&stream).await;
            for number in 0..EACH {
                let text = format!("{writer} {number}");
                if writer == 0 {
                    let sql = "SELECT sea_streamer.publish($1, $2::text)";
                    client.execute(sql, &[&stream, &text]).await.unwrap();
                } else {
                    producer.send(text).await.unwrap().await.unwrap();
                }
            }
        };
        let read = async {
            let mut expected = [0; 4];
            for sequence in 0..4 * EACH {
                let message = soon(reader.next()).await.unwrap().unwrap();
                assert_eq!(message.sequence().to_string(), sequence.to_string());
                let (writer, number) = message.text().unwrap().split_once(' ').unwrap();
                let next = &mut expected[writer.parse::<usize>().unwrap()];
                assert_eq!(number, std::mem::replace(next, *next + 1).to_string());
            }
        };
        tokio::join!(futures::future::join_all((0..4).map(write)), read);
    });
}

#[test]
fn the_outbox_publishes_what_is_committed_and_a_slow_transaction_holds_up_no_other() {
    let database = Database::new("");
    with(&database.0, async |fixture| {
        let stream = fixture.new_stream(4).await;
        let mut reader = fixture.reader(&stream, from_the_start()).await;
        let publish = |payload: &str| {
            format!(
                "SELECT sea_streamer.publish('{stream}', {payload}, 'k', '{{\"by\": \"sql\"}}');"
            )
        };
        let slow = database.client().await;
        slow.batch_execute(&format!("BEGIN; {}", publish("'slow'"))).await.unwrap();
        database.sql(&format!("BEGIN; {} ROLLBACK", publish("'rolled back'")));
        database.sql(&publish("'quick'"));
        let quick = soon(reader.next()).await.unwrap().unwrap();
        assert_eq!((quick.text().unwrap(), header(&quick, "by")), ("quick", "sql"));
        let sent = fixture.send(&stream, [Record::new("sent").with_key("k")]).await;
        assert_eq!(sent[0].shard(), quick.shard());

        reader.close().await.unwrap();
        slow.batch_execute("COMMIT").await.unwrap();
        database.sql(&publish("NULL::text"));
        fixture.send(&stream, [Record::new("last").with_key("k")]).await;
        let all = fixture.read_to_end(&stream, from_the_start()).await;
        let payloads = Vec::from_iter(all.iter().map(Message::payload));
        assert_eq!(
            payloads,
            [Some(&b"quick"[..]), Some(b"sent"), Some(b"slow"), None, Some(b"last")]
        );
        let sql = "SELECT convert_from(payload, 'UTF8'), headers FROM sea_streamer.messages WHERE sequence = 0";
        assert_eq!(database.sql(sql), r#"quick|[["by","sql"]]"#);
    });
}

#[test]
fn a_stream_with_a_limit_keeps_its_table_small() {
    // Another test's transaction would keep the dead rows from being removed.
    let server = Postgres::start(&["fsync=off", "autovacuum=off"], &[]);
    let database = Database(server.url());
    with(&database.0, async |fixture| {
        fixture.create_stream("s", StreamOptions::new().max_messages(1000)).await.unwrap();
        let size = || database.sql("SELECT pg_total_relation_size('sea_streamer.log') >> 20");
        let mut written = 0;
        // The server counts dead rows about once a second, so the size levels off at some seconds' worth.
        eventually(async || {
            fixture.send("s", (0..8000).map(|_| Record::new(vec![b'x'; 1024]))).await;
            written += 8;
            size().parse::<u32>().unwrap() * 2 < written
        })
        .await;
        assert_eq!(database.count("sea_streamer.messages"), 1000);
    });
}

#[test]
fn a_newer_schema_is_refused() {
    let database = Database::new("");
    sea(&["produce", &database.stream("s")]).output_for("a\n").text();
    database.sql("UPDATE sea_streamer.version SET version = 2");
    consume(&database.stream("s")).failed_with("upgrade this program");
}

#[test]
fn a_lost_reply_writes_nothing_twice() {
    let database = Database::new("");
    let port = database.sql("SHOW port");
    let proxy = Proxy::to(port.parse().unwrap());
    with(&database.0.replace(&port, &proxy.port().to_string()), async |fixture| {
        let producer = fixture.writer("s").await;
        // The writer's connection carries little but the answers to commits.
        proxy.cut_replies_after(4000);
        for number in 0..200 {
            let receipt = soon(producer.send(number.to_string()).await.unwrap()).await.unwrap();
            assert_eq!(receipt.sequence().unwrap().to_string(), number.to_string());
        }
        assert!(fixture.log().contains("did not confirm a commit"), "{}", fixture.log());
        assert_eq!(database.count("sea_streamer.messages"), 200);
    });
}

#[test]
fn no_batch_of_a_busy_producer_overtakes_what_was_published_before_it() {
    let database = Database::new("");
    with(&database.0, async |fixture| {
        let (stream, client) = (fixture.new_stream(1).await, database.client().await);
        let producer = fixture.writer(&stream).await;
        for round in 0..10 {
            let sql = "SELECT sea_streamer.publish($1, $2::text)";
            client.execute(sql, &[&stream, &format!("published {round}")]).await.unwrap();
            for _ in 0..2500 {
                producer.send(format!("sent {round}")).await.unwrap();
            }
        }
        producer.close().await.unwrap();
        let messages = fixture.read_to_end(&stream, from_the_start()).await;
        let place = |text: String| texts(&messages).iter().position(|it| *it == text).unwrap();
        for round in 0..10 {
            assert!(
                place(format!("published {round}")) < place(format!("sent {round}")),
                "{round}"
            );
        }
    });
}

#[test]
fn a_work_queue_that_was_planned_for_empty_tables_reads_each_claim_a_few_times() {
    const JOBS: u32 = 3000;
    let database = Database::new("");
    with(&database.0, async |fixture| {
        let stream = fixture.new_stream(2).await;
        fixture.send_numbers(&stream, 0..JOBS).await;
        database.sql("ANALYZE");
        let options = from_the_start().group("g").balance(Balance::Messages).until(Until::End);
        let (mut worker, mut held) = (fixture.reader(&stream, options).await, Vec::new());
        while held.len() < JOBS as usize {
            held.extend(soon(worker.next_batch(1000, Duration::ZERO)).await.unwrap().unwrap());
        }
        worker.ack_all(&held);
        worker.close().await.unwrap();
    });
    // A session reports its counts when it ends.
    let count = |column: &str, view: &str| {
        let sql = format!("SELECT sum({column}) FROM pg_stat_user_{view} WHERE relname = 'claims'");
        database.sql(&sql).parse::<u32>().unwrap()
    };
    wait_until(|| count("n_tup_del", "tables") == JOBS);
    let reads = count("idx_tup_read", "indexes");
    assert!(reads < 100 * JOBS, "{reads}");
}
