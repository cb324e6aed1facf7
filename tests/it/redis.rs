//! What is particular to Redis, checked against `redis-cli`.

use std::time::Duration;

use sea_streamer::*;
use sea_streamer_testkit::{eventually, servers::RedisServer};

use crate::support::*;

fn cli(arguments: &[&str]) -> String {
    redis_cli(&redis_url(), arguments)
}

fn all() -> ConsumerOptions {
    ConsumerOptions::new().from(Position::Earliest)
}

#[test]
fn redis_cli_reads_what_we_write() {
    let stream = unique_name("orders:created");
    sea(&["produce", &format!("{}/{stream}", redis_url())]).output_for("hi\n").text();
    sea(&["produce", &format!("{}/{stream}?field=body", redis_url()), "--header", "a=b"])
        .output_for("ho\n")
        .text();
    let entries = cli(&["XRANGE", &stream, "-", "+"]);
    let fields: Vec<_> = entries.lines().filter(|line| line.parse::<Sequence>().is_err()).collect();
    assert_eq!(fields, ["msg", "hi", "body", "ho", "sea-streamer", "1;h1:a=1:b"]);
}

#[test]
fn we_read_what_redis_cli_writes() {
    let stream = unique_name("a:b/c");
    cli(&["XADD", &stream, "0-1", "msg", "plain"]);
    cli(&["XADD", &stream, "1-70000", "z", "1", "msg", "with fields", "z", "2"]);
    cli(&["XADD", &stream, "18446744073709551615-5", "z", "1", "a", "\"", "z", "2"]);
    with(&redis_url(), async |redis| {
        let messages = redis.read_to_end(&stream, all()).await;
        assert_eq!(texts(&messages), ["plain", "with fields", r#"{"z":"1","a":"\"","z":"2"}"#]);
        assert_eq!(
            (messages[1].sequence().to_string().as_str(), messages[1].timestamp().as_millis()),
            ("1-70000", 1)
        );
        assert_eq!(
            messages[1].headers(),
            ["1", "2"].map(|value| Header::new("z", Some(value.into())))
        );
        assert_eq!(
            redis.read_to_end(&stream, all().from("1-70000".parse().unwrap())).await,
            messages[1..]
        );
    });
}

#[test]
fn newer_formats_are_refused_untouched() {
    let [entries, layout] = ["entries", "layout"].map(unique_name);
    cli(&["XADD", &entries, "*", "msg", "old"]);
    cli(&["XADD", &entries, "*", "msg", "new", "sea-streamer", "2;x"]);
    let finished =
        sea(&["consume", &format!("{}/{entries}?until=end", redis_url())]).output_for("");
    assert_eq!(finished.failed_with("version 2").stdout, b"old\n");

    let (server, record) = (RedisServer::start(&[]), format!("sea-streamer:stream:{{{layout}}}"));
    redis_cli(&server.url(), &["HSET", &record, "version", "3"]);
    let url = format!("{}/{layout}", server.url());
    sea(&["produce", &url]).output_for("a\n").failed_with("version 3");
    sea(&["stream", "create", &url]).output_for("").failed_with("exists");
    assert_eq!(redis_cli(&server.url(), &["KEYS", "*"]).trim(), record);
}

#[test]
fn credentials_and_the_database_come_from_the_url() {
    let server = RedisServer::start(&[
        "--requirepass",
        "p@ss/w",
        "--user",
        "ann",
        "on",
        ">hunter2",
        "~*",
        "+@all",
    ]);
    let host = format!("127.0.0.1:{}", server.port());
    sea(&["produce", &format!("redis://:p%40ss%2Fw@{host}/3/s")]).output_for("hi\n").text();
    let consume = |url: String| sea(&["consume", &url, "--until", "end"]).output_for("");
    assert_eq!(consume(format!("redis://ann:hunter2@{host}/3/s")).text(), "hi\n");

    for (url, words) in [
        (format!("redis://ann:hunter2@{host}/s"), "does not exist"),
        (format!("redis://ann:hunter2@{host}/0"), "names no stream"),
        (format!("redis://ann:hunter2@{host}/99/s"), "DB index is out of range"),
        (format!("redis://{host}/3/s"), "NOAUTH Authentication required"),
        (format!("redis://:hunter2@{host}/3/s"), "WRONGPASS invalid username-password pair"),
    ] {
        assert!(!consume(url).failed_with(words).stderr.contains("hunter2"));
    }
}

#[test]
fn a_key_of_another_type_is_refused_in_the_servers_words() {
    let key = unique_name("text");
    cli(&["SET", &key, "precious"]);
    for command in ["produce", "consume"] {
        let finished = sea(&[command, &format!("{}/{key}", redis_url())]).output_for("a\n");
        finished.failed_with("WRONGTYPE Operation against a key").failed_with(&key);
    }
    assert_eq!(cli(&["GET", &key]), "precious\n");
}

#[test]
fn an_idle_consumer_neither_times_out_nor_shares_a_producers_connection() {
    let server = RedisServer::start(&[]);
    let info = |section| redis_cli(&server.url(), &["INFO", section]);
    with(&server.url(), async |redis| {
        let (idle, busy) = (redis.new_stream(1).await, redis.new_stream(1).await);
        let mut consumer = redis.reader(&idle, ConsumerOptions::new()).await;
        // Two blocking reads have come back empty by the time that a third is counted.
        eventually(async || {
            !["1,", "2,"].iter().any(|n| info("commandstats").contains(&format!("xread:calls={n}")))
                && info("commandstats").contains("xread:")
        })
        .await;
        let producer = redis.writer(&busy).await;
        producer.send("busy").await.unwrap().await.unwrap();
        eventually(async || {
            let clients = redis_cli(&server.url(), &["CLIENT", "LIST"]);
            clients.contains("cmd=eval") && clients.contains("cmd=xread")
        })
        .await;
        redis.send(&idle, ["at last"]).await;
        assert_eq!(soon(consumer.next()).await.unwrap().unwrap().text().unwrap(), "at last");
        assert_eq!(redis.log(), "");
    });
}

#[test]
fn one_consumer_reads_a_thousand_streams_over_three_connections() {
    let server = RedisServer::start(&[]);
    let streams: Vec<_> = (0..1000).map(|number| format!("stream-{number}")).collect();
    with(&server.url(), async |redis| {
        let producer = redis.unanchored_producer(ProducerOptions::new()).await.unwrap();
        for stream in &streams {
            producer.send(Record::new(stream).with_stream(stream)).await.unwrap();
        }
        producer.close().await.unwrap();
        let names: Vec<_> = streams.iter().map(String::as_str).collect();
        for options in [all(), all().group("g")] {
            let mut consumer = redis.consumer(&names, options).await.unwrap();
            let mut unseen: std::collections::HashSet<_> = names.iter().copied().collect();
            while !unseen.is_empty() {
                let message = soon(consumer.next()).await.unwrap().unwrap();
                assert!(
                    unseen.remove(message.text().unwrap())
                        && *message.stream() == *message.text().unwrap()
                );
            }
            // One is the consumer's, two are the streamer's, and the fourth is the one that asks.
            eventually(async || redis_cli(&server.url(), &["CLIENT", "LIST"]).lines().count() == 4)
                .await;
        }
    });
}

#[test]
fn xinfo_groups_shows_our_positions_and_lag() {
    with(&redis_url(), async |redis| {
        let stream = redis.new_stream(1).await;
        redis.send_numbers(&stream, 0..10).await;
        let mut consumer = redis.reader(&stream, all().group(unique_name("group"))).await;
        let batch = soon(consumer.next_batch(4, Duration::MAX)).await.unwrap().unwrap();
        consumer.ack_all(&batch);
        consumer.close().await.unwrap();
        let expected =
            format!("last-delivered-id\n{}\nentries-read\n4\nlag\n6\n", batch[3].sequence());
        assert!(cli(&["XINFO", "GROUPS", &stream]).ends_with(&expected));
    });
}

#[test]
fn a_work_queue_shares_its_group_with_other_clients() {
    with(&redis_url(), async |redis| {
        let (stream, group) = (redis.new_stream(1).await, unique_name("group"));
        let receipts = redis.send_numbers(&stream, 0..5).await;
        cli(&["XGROUP", "CREATE", &stream, &group, "0"]);
        cli(&["XREADGROUP", "GROUP", &group, "stranger", "COUNT", "3", "STREAMS", &stream, ">"]);
        cli(&["XACK", &stream, &group, &receipts[0].sequence().unwrap().to_string()]);
        cli(&["XDEL", &stream, &receipts[1].sequence().unwrap().to_string()]);

        // The stranger never comes back for 2, and 1 is gone while it is pending.
        let options = all().group(&group).balance(Balance::Messages).lease(Duration::from_secs(1));
        let mut consumer =
            redis.reader(&stream, options.until(Until::End).ack(AckMode::Auto)).await;
        let (mut received, mut losses) = (Vec::new(), 0);
        while let Some(next) = soon(consumer.next()).await.transpose() {
            match next {
                Ok(message) => received.push(message.text().unwrap().to_owned()),
                Err(error) => losses += usize::from(error.kind() == ErrorKind::DataLoss),
            }
        }
        consumer.close().await.unwrap();
        received.sort();
        assert_eq!((received.join(" ").as_str(), losses), ("2 3 4", 1));
        assert!(cli(&["XPENDING", &stream, &group]).starts_with("0\n"));
    });
}

#[test]
fn shards_are_keys_that_others_can_write_and_nothing_may_collide_with() {
    let server =
        RedisServer::start(&["--rename-command", "SCAN", "", "--rename-command", "KEYS", ""]);
    let cli = |arguments: &[&str]| redis_cli(&server.url(), arguments);
    let url = |rest: &str| format!("{}/{rest}", server.url());
    sea(&["produce", &url("ours?shards=3")]).output_for("a\nb\nc\n").text();
    assert_eq!(["ours", "ours:0", "ours:2"].map(|key| cli(&["XLEN", key])), ["0\n", "1\n", "1\n"]);
    assert_eq!(sea(&["consume", &url("ours?until=end")]).output_for("").text().len(), 6);
    sea(&["produce", &url("ours:2")]).output_for("d\n").failed_with("shard of another stream");
    sea(&["stream", "create", &url("ours:1")])
        .output_for("")
        .failed_with("shard of another stream");
    sea(&["produce", &url("ours:3")]).output_for("d\n").text();

    cli(&["XADD", "theirs:1", "*", "msg", "foreign"]);
    sea(&["stream", "create", &url("theirs"), "--shards", "2"])
        .output_for("")
        .failed_with("theirs:1");
    assert_eq!(
        sea(&["consume", &url("theirs?shards=3&until=end&group=g")]).output_for("").text(),
        "foreign\n"
    );
    sea(&["produce", &url("theirs?shards=4")]).output_for("a\nb\nc\nd\n").text();
    assert_eq!(cli(&["XLEN", "theirs:3"]), "1\n");
}

#[test]
fn a_live_consumer_is_told_of_what_trimming_took() {
    with(&redis_url(), async |redis| {
        let stream = unique_name("stream");
        redis.create_stream(&stream, StreamOptions::new().max_messages(5)).await.unwrap();
        let mut consumer = redis.reader(&stream, all().prefetch(1)).await;
        redis.send_numbers(&stream, 0..5000).await;
        let (mut received, mut lost) = (0, 0);
        while received + lost < 5000 {
            match soon(consumer.next()).await {
                Ok(_) => received += 1,
                Err(error) => match error.loss() {
                    Some((_, Loss::Trimmed(Some(count)))) => lost += count,
                    _ => panic!("{error}"),
                },
            }
        }
        assert!(lost > 0 && received + lost == 5000, "{received} received, {lost} lost");
    });
}

#[test]
fn a_stream_that_is_deleted_under_its_clients_starts_again() {
    with(&redis_url(), async |redis| {
        let stream = redis.new_stream(1).await;
        let (mut consumer, producer) =
            (redis.reader(&stream, all()).await, redis.writer(&stream).await);
        for text in ["before", "after"] {
            producer.send(text).await.unwrap().await.unwrap();
            assert_eq!(soon(consumer.next()).await.unwrap().unwrap().text().unwrap(), text);
            cli(&["DEL", &stream]);
            assert_eq!(soon(consumer.next()).await.unwrap_err().loss().unwrap().1, Loss::Replaced);
        }
    });
}

#[test]
fn lost_replies_cause_no_duplicate_and_no_disorder() {
    let server = RedisServer::start(&[]);
    let proxy = Proxy::to(server.port());
    proxy.cut_replies_after(100_000);
    with(&format!("redis://127.0.0.1:{}", proxy.port()), async |redis| {
        redis.send_numbers("s", 0..50_000).await;
        assert!(proxy.cuts() >= 10 && redis.log().contains("will be retried"));
        proxy.cut_replies_after(300_000);
        let messages = redis.read_to_end("s", all()).await;
        assert!(texts(&messages).iter().map(|text| text.parse::<u32>().unwrap()).eq(0..50_000));
    });
}

#[test]
fn without_idempotence_a_lost_reply_is_an_unknown_outcome() {
    let server = RedisServer::start(&[]);
    let proxy = Proxy::to(server.port());
    with(&format!("redis://127.0.0.1:{}?idempotent=false", proxy.port()), async |redis| {
        let producer = redis.writer("s").await;
        producer.send("first").await.unwrap().await.unwrap();
        proxy.cut_replies_after(0);
        let error = producer.send("second").await.unwrap().await.unwrap_err();
        assert_eq!((error.kind(), error.is_retryable()), (ErrorKind::OutcomeUnknown, false));
    });
}

#[test]
fn clients_ride_out_a_restart_and_close_reports_what_a_dead_server_did_not_get() {
    let mut server = RedisServer::start(&["--appendonly", "yes", "--appendfsync", "always"]);
    with(&server.url(), async |redis| {
        let mut consumer = redis.reader("s", all().group("g")).await;
        let options = ProducerOptions::new().close_timeout(Duration::from_millis(300));
        let producer = redis.producer("s", options).await.unwrap();
        producer.send("before").await.unwrap().await.unwrap();
        assert_eq!(soon(consumer.next()).await.unwrap().unwrap().text().unwrap(), "before");

        server.kill();
        let delivery = producer.send("during").await.unwrap();
        redis.logs("sending failed").await;
        server.restart();
        soon(delivery).await.unwrap();
        // The lease may have run out meanwhile, and then the first message comes again.
        while soon(consumer.next()).await.unwrap().unwrap().text().unwrap() != "during" {}

        server.kill();
        producer.send("never").await.unwrap();
        let error = producer.close().await.unwrap_err();
        assert!(error.to_string().contains("1 message unconfirmed"), "{error}");
    });
}

#[test]
fn a_server_that_stays_full_fails_the_command() {
    let server = RedisServer::start(&["--maxmemory", "4mb"]);
    let input = format!("{}\n", "x".repeat(1000)).repeat(10_000);
    let url = format!("{}/s?delivery_timeout=1s", server.url());
    sea(&["produce", &url]).output_for(input).failed_with("OOM");
}

#[test]
fn a_waiting_work_queue_is_told_of_what_trimming_took() {
    let server = RedisServer::start(&[]);
    let (url, cli) =
        (format!("{}/s", server.url()), |arguments: &[&str]| redis_cli(&server.url(), arguments));
    let worker = |more: &[&str]| {
        sea(&["consume", &format!("{url}?group=g&balance=messages")]).args(more).start()
    };
    sea(&["stream", "create", &url]).output_for("").text();
    let waiting = worker(&["--count", "7"]);
    wait_until(|| cli(&["INFO", "clients"]).contains("blocked_clients:1"));
    cli(&["EVAL", "for i = 1, 10 do redis.call('XADD', 's', 'MAXLEN', 7, i, 'msg', i) end", "0"]);
    waiting.finish().failed_with("3 unread");

    cli(&["XDEL", "s", "9-0"]);
    sea(&["produce", &url]).output_for(numbered_lines(0..20)).text();
    cli(&["XTRIM", "s", "MAXLEN", "2"]);
    worker(&["--until", "end"]).finish().failed_with("trimmed past");
}
