//! Redis on several nodes. The conformance suite and the fault harness cover the rest.

use std::time::Duration;

use sea_streamer::*;
use sea_streamer_testkit::{
    eventually,
    servers::{RedisCluster, RedisServer, SentinelGroup},
};

use crate::support::*;

async fn next_text(consumer: &mut Consumer) -> String {
    soon(consumer.next()).await.unwrap().unwrap().text().unwrap().to_owned()
}

#[test]
fn any_seed_finds_the_cluster_and_shards_spread_over_it() {
    let mut cluster = RedisCluster::start(0, &[]);
    let seeds: Vec<_> =
        cluster.proxies.iter().map(|proxy| format!("redis://127.0.0.1:{}", proxy.port())).collect();
    sea(&["produce", &format!("{}/orders?shards=8", seeds[0])])
        .output_for(numbered_lines(0..80))
        .text();
    let all = sea(&["consume", &format!("{}/orders?until=end", seeds[1])]).output_for("").text();
    assert_eq!(all.lines().count(), 80);
    assert_eq!(
        sea(&["stream", "list", &seeds[2], "--json"]).output_for("").json(),
        serde_json::json!(["orders"])
    );
    assert!(cluster.nodes.iter().all(|node| node.ask("KEYS orders:*").starts_with("orders:")));
    let refusal = sea(&["produce", &format!("{}/1/orders", seeds[0])])
        .output_for("a\n")
        .failed_with("refused")
        .stderr;
    // The second is Valkey's, whose clusters can be given more databases.
    assert!(refusal.contains("cluster mode") || refusal.contains("DB index"), "{refusal}");

    let relay = |to: &str| {
        let (from, to) =
            (format!("{}/orders?group=copy&until=end", seeds[0]), format!("{}/{to}", seeds[0]));
        sea(&["relay", &from, &to, "--exactly-once"]).output_for("")
    };
    relay("copy?shards=2").failed_with("same hash tag");
    assert_eq!(
        sea(&["group", "list", &seeds[0], "--json"]).output_for("").json(),
        serde_json::json!([])
    );
    relay("{shop}copy?shards=2").text();

    let home = cluster.primary_of("{shop}");
    cluster.nodes[(home + 1) % 3].kill();
    let copied =
        sea(&["consume", &format!("{}/{{shop}}copy?until=end", cluster.url())]).output_for("");
    assert_eq!(copied.text().len(), all.len());
}

#[test]
fn every_mode_follows_a_slot_that_moves() {
    let cluster = RedisCluster::start(0, &[]);
    for options in ["", "?idempotent=false"] {
        with(&format!("{}{options}", cluster.url()), async |redis| {
            let stream = redis.new_stream(1).await;
            let auto = || ConsumerOptions::new().ack(AckMode::Auto);
            let mut consumers = Vec::new();
            for options in
                [auto(), auto().group("shards"), auto().group("queue").balance(Balance::Messages)]
            {
                consumers.push(redis.reader(&stream, options).await);
            }
            let (producer, mut sent) = (redis.writer(&stream).await, 0);
            let mut send_some = || {
                (sent..sent + 50)
                    .for_each(|number: u32| _ = producer.try_send(number.to_string()).unwrap());
                sent += 50;
                // While only some of a script's keys have moved, it has to wait for the rest.
                _ = tokio::runtime::Handle::current()
                    .block_on(tokio::time::timeout(Duration::from_millis(200), producer.flush()));
            };
            tokio::task::block_in_place(|| {
                (0..2).for_each(|_| cluster.move_slot_of(&stream, &mut send_some))
            });
            producer.close().await.unwrap();
            for mut consumer in consumers {
                for number in 0..sent {
                    assert_eq!(next_text(&mut consumer).await, number.to_string());
                }
                consumer.close().await.unwrap();
            }
        });
    }
    let errors: String = cluster.nodes.iter().map(|node| node.ask("INFO errorstats")).collect();
    assert!(errors.contains("errorstat_ASK") && errors.contains("errorstat_MOVED"), "{errors}");
}

#[test]
fn a_send_goes_on_behind_one_that_is_connecting_to_its_slots_new_node() {
    let cluster = RedisCluster::start(0, &[]);
    with(&cluster.url(), async |redis| {
        let stream = redis.new_stream(1).await;
        let producer = redis.writer(&stream).await;
        producer.send("0").await.unwrap().await.unwrap();
        // The producer may already be connected to one of the other two nodes.
        for sent in [1, 3] {
            let source = &cluster.nodes[cluster.primary_of(&stream)];
            tokio::task::block_in_place(|| cluster.move_slot_of(&stream, || ()));
            let target = cluster.primary_of(&stream);
            source.ask("CONFIG RESETSTAT");
            cluster.proxies[target].delay_replies(Duration::from_millis(300));
            producer.send(sent.to_string()).await.unwrap();
            // It goes straight there if the producer has just looked up the slots.
            let has_arrived =
                || cluster.nodes[target].ask(format_args!("XLEN {stream}")) != sent.to_string();
            eventually(async || source.ask("INFO errorstats").contains("MOVED") || has_arrived())
                .await;
            producer.send((sent + 1).to_string()).await.unwrap();
            soon(producer.flush()).await.unwrap();
            cluster.proxies[target].delay_replies(Duration::ZERO);
        }
        let written = redis.read_to_end(&stream, ConsumerOptions::new()).await;
        assert_eq!(texts(&written), ["0", "1", "2", "3", "4"]);
    });
}

/// The primary stays dead, so only finding its successor lets the second message through.
fn survives_its_primary(url: &str, lose_primary: impl FnOnce()) {
    with(url, async |redis| {
        let producer = redis.writer("s").await;
        producer.send("before").await.unwrap().await.unwrap();
        let mut consumer = redis.reader("s", ConsumerOptions::new().from(Position::Earliest)).await;
        assert_eq!(next_text(&mut consumer).await, "before");
        lose_primary();
        soon(producer.send("after").await.unwrap()).await.unwrap();
        assert_eq!(next_text(&mut consumer).await, "after");
    });
}

#[test]
fn clients_follow_a_clusters_promoted_replica() {
    let mut cluster = RedisCluster::start(1, &[]);
    survives_its_primary(&cluster.url(), || {
        let primary = cluster.primary_of("s");
        let replica = &cluster.nodes[cluster.replica_of(primary)];
        wait_until(|| replica.ask("DBSIZE") == cluster.nodes[primary].ask("DBSIZE"));
        cluster.nodes[primary].kill();
    });
}

#[test]
fn clients_follow_the_sentinels_away_from_a_frozen_primary() {
    let mut group = SentinelGroup::start(&[]);
    is_refused(&format!("{}?shards=1", group.url()), "is a sentinel; name its primary");
    is_refused(&format!("{}?sentinel=other", group.url()), "watches no primary called \"other\"");
    is_refused(&format!("{}?sentinel=main", group.nodes[0].url()), "is no sentinel");
    survives_its_primary(&format!("{}?sentinel=main&response_timeout=1h", group.url()), || {
        wait_until(|| group.nodes[1].ask("XLEN s") == "1");
        group.sentinels[0].kill();
        group.nodes[0].freeze();
    });
}

#[test]
fn with_the_replica_wait_nothing_is_confirmed_or_delivered_that_the_replica_lacks() {
    let primary = RedisServer::start(&["--repl-diskless-sync-delay", "0"]);
    let url = format!("{}?wait_replicas=1", primary.url());
    is_refused(&url, "0 replica(s) confirmed in time, of wait_replicas=1");
    let mut replica =
        RedisServer::start(&["--replicaof", "127.0.0.1", &primary.port().to_string()]);
    wait_until(|| primary.ask("INFO replication").contains("state=online"));
    with(&url, async |redis| {
        let stream = redis.new_stream(1).await;
        let (producer, mut consumer) =
            (redis.writer(&stream).await, redis.reader(&stream, ConsumerOptions::new()).await);
        producer.send("first").await.unwrap().await.unwrap();
        assert_eq!(next_text(&mut consumer).await, "first");
        let options = ConsumerOptions::new()
            .group("g")
            .balance(Balance::Messages)
            .lease(Duration::from_secs(1));
        let mut worker = redis.reader(&stream, options.from(Position::Latest)).await;
        replica.freeze();
        let mut delivery = producer.send("second").await.unwrap();
        tokio::select! {
            early = &mut delivery => panic!("{early:?}"),
            early = consumer.next() => panic!("{early:?}"),
            early = worker.next() => panic!("{early:?}"),
            () = eventually(async || ["sending failed", "reading failed"].iter().all(|words| redis.log().contains(words))) => {}
        }
        replica.thaw();
        soon(delivery).await.unwrap();
        assert_eq!([next_text(&mut consumer).await, next_text(&mut worker).await], ["second"; 2]);
        assert_eq!(replica.ask(format_args!("XLEN {stream}")), "2");
    });
}

#[test]
fn the_fsync_wait_keeps_a_message_or_is_refused_by_version() {
    let mut server = RedisServer::start(&["--appendonly", "yes", "--appendfsync", "everysec"]);
    let url = format!("{}/s?wait_fsync=true", server.url());
    let finished = sea(&["produce", &url]).output_for("kept\n");
    if server.ask("INFO server").contains("redis_version:7.0.") {
        finished.failed_with("too old for wait_fsync=true; 7.2 or later");
    } else {
        finished.text();
        assert!(server.ask("INFO commandstats").contains("cmdstat_waitaof"));
        server.restart();
        server.await_health();
        assert_eq!(server.ask("XLEN s"), "1");
    }
}

#[test]
fn a_producer_says_when_the_server_has_lost_what_it_confirmed() {
    let mut server = RedisServer::start(&[]);
    with(&server.url(), async |redis| {
        let producer = redis.writer("s").await;
        producer.send("lost").await.unwrap().await.unwrap();
        server.restart();
        soon(producer.send("kept").await.unwrap()).await.unwrap();
        assert!(redis.log().contains("Redis has lost messages that it had acknowledged"));
    });
}

#[test]
fn a_consumer_goes_on_without_repeats_when_the_latest_messages_are_lost() {
    let mut server = RedisServer::start(&[]);
    with(&server.url(), async |redis| {
        redis.send_numbers("s", 0..3).await;
        assert_eq!(server.ask("SAVE"), "OK");
        redis.send_numbers("s", 3..5).await;
        let mut consumer = redis.reader("s", ConsumerOptions::new().from(Position::Earliest)).await;
        assert_eq!(soon(consumer.next_batch(5, Duration::MAX)).await.unwrap().unwrap().len(), 5);
        server.restart();
        assert_eq!(soon(consumer.next()).await.unwrap_err().kind(), ErrorKind::DataLoss);
        redis.send("s", ["after"]).await;
        assert_eq!(next_text(&mut consumer).await, "after");
    });
}
