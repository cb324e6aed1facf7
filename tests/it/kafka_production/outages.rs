//! Conditions that pass, and so must not end a program.

use rustix::process::Signal;
use sea_streamer::*;
use sea_streamer_testkit::eventually;

use super::broker::{Broker, relay};
use crate::support::*;

#[track_caller]
fn await_output(broker: &Broker, relay: &mut Process, topic: &str, expected: &str) {
    let mut consumer = sea(&["consume", &broker.url(topic), "--from", "earliest"]);
    let mut consumer = consumer.args(["--count", &expected.lines().count().to_string()]).start();
    wait_until(|| relay.has_ended() || consumer.has_ended());
    assert!(!relay.has_ended(), "{}", relay.stderr());
    assert_eq!(consumer.finish().text(), expected);
}

pub(super) fn an_idle_relay_outlives_its_transactional_id(broker: &Broker) {
    broker.produce("idle-in", "a\n");
    let mut relay = relay(&broker.url("idle-in"), &broker.url("idle-out"), "idle").start();
    await_output(broker, &mut relay, "idle-out", "a\n");
    wait_until(|| broker.transactions("idle") == "none");
    broker.produce("idle-in", "b\n");
    await_output(broker, &mut relay, "idle-out", "a\nb\n");
}

/// Once the broker has forgotten the ID, it has also forgotten who was fenced.
pub(super) fn an_expired_holder_cannot_commit_over_a_later_one(broker: &Broker) {
    with(&broker.url("unwritten"), async |kafka| {
        let open = async || kafka.open_task("expired", "in/0", TaskOptions::new()).await.unwrap();
        let put = async |task: &mut Task, value: &'static str| {
            let mut transaction = task.begin();
            transaction.put("row", value).unwrap();
            transaction.commit().await
        };
        let mut earlier = open().await;
        eventually(async || put(&mut open().await, "later").await.is_ok()).await;
        eventually(async || broker.transactions("expired") == "none").await;
        for _ in 0..2 {
            let error = put(&mut earlier, "earlier").await.unwrap_err();
            assert!(error.is_retryable() || error.kind() == ErrorKind::Fenced, "{error:?}");
        }
        assert_eq!(open().await.table().await.unwrap()[&b"row"[..]], "later");
    });
}

/// Starts a relay whose transaction is stuck, because its output lacks a replica.
fn stuck_relay(broker: &Broker, name: &str) -> Process {
    let (input, output) = (format!("{name}-in"), format!("{name}-out"));
    broker.operate(&format!("create {output} 1 0,{} min.insync.replicas=2", broker.absent));
    broker.produce(&input, "a\nb\n");
    let output = format!("{}&transaction.timeout.ms=4000", broker.url(&output));
    let relay = relay(&broker.url(&input), &output, name).start();
    wait_until(|| broker.transactions(name).contains(&format!("{name}-out-0")));
    relay
}

pub(super) fn a_relay_waits_for_enough_replicas(broker: &Broker) {
    let mut relay = stuck_relay(broker, "replicas");
    wait_until(|| relay.has_ended() || relay.stderr().contains("goes on"));
    assert!(relay.stderr().contains("in-sync replicas"), "{}", relay.stderr());
    broker.operate("set replicas-out min.insync.replicas=1");
    await_output(broker, &mut relay, "replicas-out", "a\nb\n");
}

pub(super) fn a_producer_warns_when_a_retry_may_write_twice(broker: &Broker) {
    broker.operate(&format!("create renumbered 1 0,{} min.insync.replicas=2", broker.absent));
    // The warning follows the failure, from the client's own thread, so the producer has to live on.
    with(&format!("{}&delivery_timeout=2s", broker.url("renumbered")), async |kafka| {
        let producer = kafka.writer("renumbered").await;
        let error = producer.send("a").await.unwrap().await.unwrap_err();
        assert!(error.to_string().contains("in-sync replicas"), "{error}");
        let warns =
            |line: &str| line.contains("may be written twice") && line.contains("renumbered");
        eventually(async || {
            _ = producer.clear_failure();
            _ = producer.send("b").await.unwrap().await;
            kafka.log_of_clients().lines().any(warns)
        })
        .await;
    });
}

pub(super) fn a_transaction_that_the_broker_times_out_is_no_takeover(broker: &Broker) {
    let mut relay = stuck_relay(broker, "overdue");
    relay.signal(Signal::STOP);
    wait_until(|| !broker.transactions("overdue").contains("Ongoing"));
    broker.operate("set overdue-out min.insync.replicas=1");
    relay.signal(Signal::CONT);
    await_output(broker, &mut relay, "overdue-out", "a\nb\n");
}

/// librdkafka frees such a request twice if it times out and its coordinator then comes back.
pub(super) fn requests_for_a_coordinator_that_is_away_leave_nothing_behind(broker: &Broker) {
    broker.produce("away", "a\n");
    let url = format!("{}/away?connect_timeout=3s&socket.timeout.ms=1000", broker.server);
    with(&url, async |kafka| {
        let (backend, shards) = (kafka.backend(), [ShardId::new("away", 0)]);
        let admin = backend.admin().unwrap();
        let ask = async || {
            let (positions, members, deleted) = tokio::join!(
                backend.positions("away", &shards),
                admin.members("away"),
                admin.delete_group("away", &shards)
            );
            [positions.err(), members.err(), deleted.err()].map(|error| error.map(|e| e.kind()))
        };
        broker.set_reachable(false);
        let failures = ask().await;
        broker.set_reachable(true);
        assert_eq!(failures, [Some(ErrorKind::Unavailable); 3]);
        eventually(async || ask().await == [None, None, Some(ErrorKind::NotFound)]).await;
    });
}
