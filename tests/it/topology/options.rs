//! A consumer's options have their effect on a topology's sources too.

use std::sync::Arc;

use sea_streamer::{CancellationToken, ConsumerOptions, codec::Json, topology::*};
use sea_streamer_testkit::eventually;
use tokio::sync::RwLock;

use super::{application, at, text};
use crate::support::*;

async fn numbers(fixture: &Fixture, stream: &str) -> Vec<u32> {
    let messages = fixture.read_to_end(stream, ConsumerOptions::new()).await;
    messages.iter().map(|message| message.text().unwrap().parse().unwrap()).collect()
}

#[test]
fn no_commit_has_more_messages_than_max_unacked_however_little_is_prefetched() {
    let server = redis_url();
    with(&server, async |fixture| {
        let (input, out) = (fixture.new_stream(1).await, fixture.new_stream(1).await);
        fixture.send(&input, (0..100).map(|time| at("key", "", time))).await;
        let (topology, disk) = (Topology::new(), tempfile::tempdir().unwrap());
        let source = text(format!("{server}/{input}?until=end&max_unacked=7&prefetch=1"));
        // This writes the count once in each commit.
        topology.stream(source).count("counts").latest_to(format!("{server}/{out}"), Json);
        application(&topology, &unique_name("app"), &disk).run().await.unwrap();
        let counts = [vec![0], numbers(fixture, &out).await].concat();
        assert!(counts.windows(2).all(|pair| pair[1] - pair[0] <= 7), "{counts:?}");
        assert_eq!(counts.last(), Some(&100));
    });
}

#[test]
fn the_groups_position_follows_at_the_commit_interval() {
    let server = redis_url();
    with(&server, async |fixture| {
        let (input, stop) = (fixture.new_stream(1).await, CancellationToken::new());
        fixture.send(&input, [at("key", "1", 1)]).await;
        let start = async |interval: &str| {
            let (out, group) = (fixture.new_stream(1).await, unique_name("app"));
            let (topology, disk) = (Topology::new(), tempfile::tempdir().unwrap());
            let source = text(format!("{server}/{input}?commit_interval={interval}"));
            topology.stream(source).count("counts").latest_to(format!("{server}/{out}"), Json);
            let application = application(&topology, &group, &disk).shutdown_on(stop.clone());
            let running = tokio::spawn(application.run());
            eventually(async || numbers(fixture, &out).await == [1]).await;
            (group, running, disk)
        };
        let has_position = async |group: &str| {
            let shard = sea_streamer::ShardId::new(&input, 0);
            let stored = fixture.backend().positions(group, &[shard]).await.unwrap();
            stored[0].is_some_and(|position| position.next > 0.into())
        };
        let (seldom, often) = (start("1h").await, start("2s").await);
        eventually(async || has_position(&often.0).await).await;
        assert!(!has_position(&seldom.0).await);
        stop.cancel();
        for (group, running, _disk) in [seldom, often] {
            running.await.unwrap().unwrap();
            assert!(has_position(&group).await);
        }
    });
}

#[test]
fn a_task_that_is_stuck_moves_when_its_handover_is_over_and_counts_nothing_twice() {
    let server = redis_url();
    with(&server, async |fixture| {
        let (input, out) = (fixture.new_stream(2).await, fixture.new_stream(1).await);
        fixture
            .send(&input, (0..2).map(|shard| at(&shard.to_string(), "", 1).with_shard(shard)))
            .await;
        let (group, stop) = (unique_name("app"), CancellationToken::new());
        let start = |gate: Arc<RwLock<()>>| {
            let (topology, disk) = (Topology::new(), tempfile::tempdir().unwrap());
            let (arrived, arrivals) = tokio::sync::watch::channel(0);
            let source = text(format!("{server}/{input}?handover=100ms&lease=2s"));
            let held = topology.stream(source).filter(move |_| {
                arrived.send_modify(|arrivals| *arrivals += 1);
                drop(gate.blocking_read());
                true
            });
            held.count("counts").latest_to(format!("{server}/{out}"), Json);
            let application = application(&topology, &group, &disk).shutdown_on(stop.clone());
            (tokio::spawn(application.run()), arrivals, disk)
        };
        let gate = Arc::new(RwLock::new(()));
        let closed = gate.write().await;
        let stuck = start(gate.clone());
        eventually(async || *stuck.1.borrow() == 2).await;
        let other = start(Arc::default());
        eventually(async || numbers(fixture, &out).await == [1]).await;

        drop(closed);
        eventually(async || numbers(fixture, &out).await.len() >= 2).await;
        stop.cancel();
        for (running, ..) in [stuck, other] {
            running.await.unwrap().unwrap();
        }
        assert_eq!(numbers(fixture, &out).await, [1, 1]);
    });
}
