//! What clients leave behind, and what they do when their server is gone.
#![cfg(target_os = "linux")]

use std::time::Duration;

use sea_streamer::*;
use sea_streamer_testkit::servers::{KafkaCluster, RedisServer};

use crate::support::*;

on_each_server!(two_hundred_consumers_on_one_thread_leave_nothing_behind);

fn two_hundred_consumers_on_one_thread_leave_nothing_behind(server: &str) {
    let url = fresh_url(server);
    sea(&["produce", &url]).output_for("hi\n").text();
    let mut churn = worker(&["churn", &url]).start();
    let id = churn.id();
    let held = || {
        ["task", "fd"].map(|kind| std::fs::read_dir(format!("/proc/{id}/{kind}")).unwrap().count())
    };
    assert_eq!(churn.line(), "connected");
    let before = held();
    for _ in 0..10 {
        churn.write("20\n");
        assert_eq!(churn.line(), "dropped");
    }
    // The runtime's own pool keeps an idle thread for ten seconds.
    wait_until(|| held().iter().zip(before).all(|(now, before)| *now <= before));
}

/// The server freezes, so nothing fails quickly and only the deadline can end the wait.
fn gives_up_by_the_deadline(url: &str, freeze: impl FnOnce()) {
    with(&format!("{url}?close_timeout=500ms&buffer=1MiB"), async |server| {
        let stream = server.new_stream(1).await;
        let mut consumer = server.reader(&stream, ConsumerOptions::new().group("g")).await;
        let producer = server.writer(&stream).await;
        producer.send("first").await.unwrap().await.unwrap();
        let message = soon(consumer.next()).await.unwrap().unwrap();
        freeze();
        consumer.ack(&message);

        let mut taken = 0;
        while tokio::time::timeout(Duration::from_secs(1), producer.send(&[0; 768])).await.is_ok() {
            taken += 1;
            assert!(taken <= 1024, "the buffer is not bounded");
        }
        let error = soon(producer.close()).await.unwrap_err();
        assert!(
            error.to_string().contains(&format!("{taken} messages unconfirmed after 500ms")),
            "{error}"
        );
        let error = soon(consumer.close()).await.unwrap_err();
        assert!(
            error.to_string().contains("within 500ms; messages may be delivered again"),
            "{error}"
        );
    });
}

#[test]
fn close_reports_what_a_frozen_redis_did_not_confirm() {
    let mut server = RedisServer::start(&[]);
    gives_up_by_the_deadline(&server.url(), || server.freeze());
}

#[test]
fn close_reports_what_a_frozen_kafka_did_not_confirm() {
    let mut cluster = KafkaCluster::start(1);
    gives_up_by_the_deadline(&cluster.url(), || cluster.brokers[0].freeze());
}

#[test]
fn dropping_clients_does_not_wait_for_the_server() {
    /// Far more than a drop takes on a busy machine, and less than a client waits for a server.
    const BOUND: Duration = Duration::from_secs(5);
    let (mut redis, mut kafka) = (RedisServer::start(&[]), KafkaCluster::start(1));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut clients = Vec::new();
    runtime.block_on(async {
        for url in [redis.url(), kafka.url()] {
            let producer = producer(&format!("{url}/s")).await.unwrap();
            producer.send("first").await.unwrap().await.unwrap();
            let mut member = consumer(&format!("{url}/s?group=g&lease=10m")).await.unwrap();
            let message = soon(member.next()).await.unwrap().unwrap();
            member.ack(&message);
            clients.push((producer, member));
        }
    });
    redis.freeze();
    kafka.brokers[0].freeze();

    // A timeout on the runtime could not fire while a drop blocks its only thread, so this one watches.
    let (done, watched) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        runtime.block_on(async {
            clients.iter().for_each(|(producer, _)| _ = producer.try_send("second").unwrap());
            drop(clients);
            // What the drops left to the runtime's tasks must not block it either.
            tokio::time::sleep(Duration::from_millis(200)).await;
        });
        _ = done.send(runtime);
    });
    let runtime = watched.recv_timeout(BOUND).expect("a drop waits for a frozen server");

    redis.thaw();
    kafka.brokers[0].thaw();
    runtime.block_on(async {
        for url in [redis.url(), kafka.url()] {
            let mut next = consumer(&format!("{url}/s?group=g")).await.unwrap();
            assert_eq!(soon(next.next()).await.unwrap().unwrap().text().unwrap(), "second");
        }
    });
}
