//! What Kafka's readers and stored positions do when a topic is replaced or a log is rolled back.

use std::{
    process::Command,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use rustix::process::Signal;
use sea_streamer::{
    backend::{Change, Cursor, Fetched, Reader, Subscription, Want},
    *,
};
use sea_streamer_testkit::{
    eventually,
    servers::{KafkaCluster, free_port},
};

use crate::support::*;

/// Longer than a reader waits before it looks for an end that it cannot reach.
const A_WHILE: Duration = Duration::from_secs(5);

fn all() -> ConsumerOptions {
    ConsumerOptions::new().from(Position::Earliest).ack(AckMode::Auto)
}

fn resumable(group: &str) -> ConsumerOptions {
    all().group(group).mode(Mode::Resumable)
}

fn named(prefix: &str, count: u32) -> Vec<String> {
    (0..count).map(|number| format!("{prefix}{number}")).collect()
}

/// The next messages' texts, with the name of each loss in its place.
async fn take(consumer: &mut Consumer, count: usize) -> Vec<String> {
    let mut taken = Vec::new();
    while taken.len() < count {
        match soon(consumer.next()).await {
            Ok(Some(message)) => taken.push(message.text().unwrap().into()),
            Ok(None) => break,
            Err(error) => {
                taken.push(format!("{:?}", error.loss().unwrap_or_else(|| panic!("{error:#}")).1))
            }
        }
    }
    taken
}

async fn expect(consumer: &mut Consumer, parts: &[&[String]]) {
    for expected in parts.concat() {
        assert_eq!(take(consumer, 1).await, [expected]);
    }
}

async fn recreate(kafka: &Fixture, topic: &str, shards: u32) {
    kafka.delete_stream(topic).await.unwrap();
    kafka.create_stream(topic, StreamOptions::new().shards(shards)).await.unwrap();
}

async fn end_of(kafka: &dyn Streamer, topic: &str) -> Cursor {
    kafka.backend().locate(&[ShardId::new(topic, 0)], Position::Latest).await.unwrap()[0]
}

async fn check(kafka: &Fixture, topic: &str, cursor: Cursor) -> Option<Loss> {
    kafka.backend().check_cursors(&[(ShardId::new(topic, 0), cursor)]).await.unwrap()[0].1
}

async fn raw_reader(topic: &str) -> Box<dyn Reader> {
    let backend =
        SeaStreamer::connect(&format!("{}/{topic}", kafka_url())).await.unwrap().backend();
    backend.reader(&Subscription::of(&*backend, ConsumerOptions::new()).unwrap()).await.unwrap()
}

async fn progress(reader: &mut dyn Reader, want: &Want) -> Vec<Fetched> {
    loop {
        let fetched = reader.read(std::slice::from_ref(want)).await.unwrap();
        if !fetched.is_empty() {
            return fetched;
        }
    }
}

/// Writes in a transaction, which is committed when its input ends.
fn transactor(topic: &str) -> Command {
    let mut kcat = Command::new("kcat");
    kcat.args(["-b", &kafka_brokers(), "-P", "-t", topic]);
    kcat.args(["-X", &format!("transactional.id={topic}")]);
    kcat
}

/// Leaves a transaction open at the beginning of an empty topic, and returns who sees past it.
async fn open_transaction(topic: &str) -> (Process, SeaStreamer) {
    let url = format!("{}?isolation.level=read_uncommitted", kafka_url());
    let (mut writer, seer) = (transactor(topic).start(), SeaStreamer::connect(&url).await.unwrap());
    // It takes its input in blocks, so a line that is never finished has to follow.
    writer.write(&format!("open\n{}", "x".repeat(10_000)));
    eventually(async || end_of(&seer, topic).await.next == 1.into()).await;
    (writer, seer)
}

#[test]
fn a_recreated_topic_is_read_from_its_beginning_after_a_report() {
    with(&kafka_url(), async |kafka| {
        let (topic, old, new) = (kafka.new_stream(1).await, named("old", 5), named("new", 8));
        let at_zero = kafka.reader(&topic, all()).await;
        at_zero.pause_shard(&ShardId::new(&*topic, 0)).unwrap();
        kafka.send(&topic, &old).await;
        let mut readers = Vec::new();
        for options in [all(), resumable(&unique_name("group")), all().group(unique_name("group"))]
        {
            readers.push(kafka.reader(&topic, options).await);
            expect(readers.last_mut().unwrap(), &[&old]).await;
        }
        let mut paused = kafka.reader(&topic, all()).await;
        expect(&mut paused, &[&old]).await;
        paused.pause();
        // This one has no message to compare.
        readers.push(kafka.reader(&topic, all().from(Position::Latest)).await);
        readers.extend([paused, at_zero]);

        recreate(kafka, &topic, 1).await;
        kafka.send(&topic, &new).await;
        for reader in &mut readers {
            reader.resume();
            expect(reader, &[&["Replaced".into()], &new]).await;
        }
    });
}

#[test]
fn a_process_that_was_frozen_while_its_topic_was_recreated_reports_that() {
    with(&kafka_url(), async |kafka| {
        let topic = kafka.new_stream(1).await;
        // The offsets, contents and times are the same, so only the topic's ID differs.
        let time = Timestamp::now();
        let records = |count| (0..count).map(|_| Record::new("same").with_timestamp(time));
        kafka.send(&topic, records(5)).await;
        let mut command =
            sea(&["consume", &format!("{}/{topic}?from=earliest", kafka_url())]).start();
        (0..5).for_each(|_| assert_eq!(command.line(), "same"));
        command.signal(Signal::STOP);
        recreate(kafka, &topic, 1).await;
        kafka.send(&topic, records(5).chain([Record::new("sixth")])).await;
        command.signal(Signal::CONT);
        eventually(async || command.stderr().contains("deleted or replaced")).await;
    });
}

#[test]
fn a_partition_that_is_gone_is_reported_once_and_waited_for() {
    with(&kafka_url(), async |kafka| {
        let (topic, other) = (kafka.new_stream(2).await, kafka.new_stream(1).await);
        let (replaced, group) = (["Replaced".to_owned()], unique_name("group"));
        let mut consumer = kafka.consumer(&[&topic, &other], resumable(&group)).await.unwrap();
        kafka.send(&topic, [0, 1].map(|shard| Record::new("old").with_shard(shard))).await;
        assert_eq!(take(&mut consumer, 2).await, ["old", "old"]);

        recreate(kafka, &topic, 1).await;
        kafka.send(&topic, ["fewer", "fewer"]).await;
        let mut taken = take(&mut consumer, 4).await;
        taken.sort();
        assert_eq!(taken, ["Replaced", "Replaced", "fewer", "fewer"]);
        consumer.commit().await.unwrap();

        kafka.delete_stream(&topic).await.unwrap();
        expect(&mut consumer, &[&replaced]).await;
        consumer.commit().await.unwrap();
        kafka.send(&other, ["other"]).await;
        assert_eq!(take(&mut consumer, 1).await, ["other"]);

        kafka.create_stream(&topic, StreamOptions::new().shards(2)).await.unwrap();
        kafka.send(&topic, [0, 1].map(|shard| Record::new("again").with_shard(shard))).await;
        assert_eq!(take(&mut consumer, 2).await, ["again", "again"]);
        consumer.close().await.unwrap();
    });
}

#[test]
fn a_position_that_was_stored_late_does_not_apply_to_the_new_topic() {
    with(&kafka_url(), async |kafka| {
        let (topic, group, new) =
            (kafka.new_stream(1).await, unique_name("group"), named("new", 8));
        kafka.send_numbers(&topic, 0..5).await;
        let late = [(ShardId::new(&*topic, 0), end_of(&**kafka, &topic).await)];
        recreate(kafka, &topic, 1).await;
        kafka.send(&topic, &new).await;
        kafka.backend().store_positions(&group, &late).await.unwrap();
        let mut consumer = kafka.reader(&topic, resumable(&group)).await;
        expect(&mut consumer, &[&["Replaced".into()], &new]).await;
    });
}

#[test]
fn a_position_past_the_end_is_reported_in_every_mode() {
    with(&kafka_url(), async |kafka| {
        let (topic, messages) = (kafka.new_stream(1).await, named("m", 3));
        kafka.send(&topic, &messages).await;
        for mode in [Mode::Resumable, Mode::Balanced] {
            for is_finite in [true, false] {
                let group = unique_name("group");
                let far = [(ShardId::new(&*topic, 0), Cursor::new(100.into(), None))];
                kafka.backend().store_positions(&group, &far).await.unwrap();
                let options = all().group(&group).mode(mode);
                let options = if is_finite { options.until(Until::End) } else { options };
                let mut consumer = kafka.reader(&topic, options).await;
                expect(&mut consumer, &[&["RolledBack".into()], &messages]).await;
                assert!(!is_finite || take(&mut consumer, 1).await.is_empty());
                consumer.close().await.unwrap();
            }
        }
    });
}

#[test]
fn a_cursor_is_compared_with_the_message_before_it() {
    with(&kafka_url(), async |kafka| {
        let (topic, compacted) = (kafka.new_stream(1).await, unique_name("topic"));
        kafka
            .create_stream(&compacted, StreamOptions::new().shards(1).compact(true))
            .await
            .unwrap();
        for topic in [&topic, &compacted] {
            transactor(topic).args(["-K", ":"]).output_for("a:a\nb:b\n").text();
            eventually(async || end_of(&**kafka, topic).await.next == 3.into()).await;
        }
        let at = |next: u64| Cursor::new(next.into(), None);
        let after_another = |offset: u64| {
            let shard = ShardId::new(&*topic, 0);
            at(0).past_message(&Message::new(shard, offset.into(), Timestamp::now(), "x".into()))
        };
        let read = kafka.read_to_end(&topic, all()).await;
        let at_the_end = Cursor::after(&read[1]).skip_to(at(3));
        assert_eq!(check(kafka, &topic, at_the_end).await, None);
        // Another message is there; a message is where a gap was; a marker is where a message was.
        let gap = Cursor::after(&read[0]).skip_to(at(3));
        for cursor in [after_another(1), gap, after_another(2)] {
            assert_eq!(check(kafka, &topic, cursor).await, Some(Loss::RolledBack), "{cursor}");
            let want = Want::new(ShardId::new(&*topic, 0), cursor, None);
            let fetched = soon(progress(&mut *raw_reader(&topic).await, &want)).await;
            assert!(matches!(fetched[..], [Fetched::Lost(0, to, _)] if to == at(0)), "{fetched:?}");
        }
        // Compaction and trimming also take the previous message away.
        assert_eq!(check(kafka, &compacted, after_another(2)).await, None);
        let shard = ShardId::new(&*topic, 0);
        kafka.backend().admin().unwrap().trim(&[(shard.clone(), at(3))]).await.unwrap();
        kafka.send(&topic, ["next"]).await;
        let want = Want::new(shard, at_the_end, None);
        let fetched = soon(progress(&mut *raw_reader(&topic).await, &want)).await;
        assert!(matches!(fetched[..], [Fetched::Messages(..)]), "{fetched:?}");
        assert_eq!(check(kafka, &topic, at_the_end).await, None);
    });
}

#[test]
fn a_stored_position_keeps_its_evidence_and_its_marks() {
    with(&kafka_url(), async |kafka| {
        let (topic, group) = (kafka.new_stream(1).await, unique_name("group"));
        kafka.send(&topic, ["a"]).await;
        let mut cursor = Cursor::after(&kafka.read_to_end(&topic, all()).await[0]).mirror(true);
        cursor.has_checkpoint = true;
        let (backend, shard) = (kafka.backend(), ShardId::new(&*topic, 0));
        backend.store_positions(&group, &[(shard.clone(), cursor)]).await.unwrap();
        let stored = backend.positions(&group, &[shard]).await.unwrap()[0].unwrap();
        let identity = backend.stream_identity(&topic.as_str().into()).await.unwrap();
        assert_eq!(stored.to_string(), cursor.in_stream(&identity).to_string());
        assert!(stored.is_mirror && stored.has_checkpoint);
    });
}

#[test]
fn an_open_transaction_is_neither_a_loss_nor_an_end() {
    with(&kafka_url(), async |kafka| {
        let topic = kafka.new_stream(1).await;
        let (mut writer, seer) = open_transaction(&topic).await;
        kafka.send(&topic, ["committed"]).await;
        let (start, until) = (end_of(&**kafka, &topic).await, end_of(&seer, &topic).await);
        assert_eq!((start.next, until.next), (0.into(), 2.into()));
        assert_eq!(check(kafka, &topic, until).await, None);

        let want = Want::new(ShardId::new(&*topic, 0), start, Some(until));
        let mut reader = raw_reader(&topic).await;
        let early = tokio::time::timeout(A_WHILE, progress(&mut *reader, &want)).await;
        assert!(early.is_err(), "{early:?}");
        drop(writer.take_stdin());
        let fetched = soon(progress(&mut *reader, &want)).await;
        let Fetched::Messages(_, messages) = &fetched[0] else { panic!("{fetched:?}") };
        assert_eq!(texts(messages)[..2], ["open", "committed"]);
    });
}

#[test]
fn an_end_that_the_partition_no_longer_reaches_is_reported() {
    with(&kafka_url(), async |kafka| {
        let topic = kafka.new_stream(1).await;
        let (from, until) = (end_of(&**kafka, &topic).await, Cursor::new(5.into(), None));
        let want = Want::new(ShardId::new(&*topic, 0), from, Some(until));
        let fetched = soon(progress(&mut *raw_reader(&topic).await, &want)).await;
        let [Fetched::Lost(0, to, error)] = &fetched[..] else { panic!("{fetched:?}") };
        assert_eq!((*to, error.loss().unwrap().1), (from, Loss::Truncated));
    });
}

#[test]
fn a_marker_is_passed_together_with_its_messages() {
    with(&kafka_url(), async |kafka| {
        let topic = kafka.new_stream(1).await;
        let want = Want::new(ShardId::new(&*topic, 0), end_of(&**kafka, &topic).await, None);
        transactor(&topic).output_for("a\nb\n").text();
        eventually(async || end_of(&**kafka, &topic).await.next == 3.into()).await;
        let fetched = soon(progress(&mut *raw_reader(&topic).await, &want)).await;
        let [Fetched::Messages(..), Fetched::Skipped(0, to)] = fetched[..] else {
            panic!("{fetched:?}")
        };
        assert_eq!(to.next, 3.into());
    });
}

/// Readers go through the proxy, which keeps them away until the log has grown back.
#[test]
fn a_restored_log_that_has_grown_back_is_reported_and_a_restart_is_not() {
    let port = free_port();
    let mut cluster = KafkaCluster::with_listeners(&[("DIRECT", "PLAINTEXT", port)], "", &[]);
    let [data, backup] = ["data", "backup"].map(|name| cluster.brokers[0].directory().join(name));
    // A client that writes would not outlive the restore, as the broker forgets its sequence numbers.
    let send = |topic: &str, lines: &[String]| {
        let url = format!("kafka://127.0.0.1:{port}/{topic}?connect_timeout=60s");
        sea(&["produce", &url]).output_for(lines.join("\n")).text();
    };
    let (kept, lost, new) = (named("kept", 3), named("lost", 3), named("new", 6));
    with(&format!("{}?connect_timeout=60s", cluster.url()), async |kafka| {
        let (topic, group) = (kafka.new_stream(1).await, unique_name("group"));
        send(&topic, &kept);
        let mut live = kafka.reader(&topic, all()).await;
        expect(&mut live, &[&kept]).await;
        cluster.brokers[0].freeze();
        Command::new("cp").arg("-a").args([&data, &backup]).output_for("").text();

        // Each restart raises the leader's epoch, so the restored one is lower than the reader knows.
        for _ in 0..2 {
            cluster.brokers[0].restart();
            cluster.await_health();
        }
        send(&topic, &lost);
        expect(&mut live, &[&lost]).await;
        let mut first_run = kafka.reader(&topic, resumable(&group)).await;
        expect(&mut first_run, &[&kept, &lost]).await;
        first_run.close().await.unwrap();
        let shard = ShardId::new(&*topic, 0);
        let stored = kafka.backend().positions(&group, std::slice::from_ref(&shard)).await;
        let stored = [(shard, stored.unwrap()[0].unwrap())];

        cluster.proxies[0].cut_replies_after(0);
        cluster.brokers[0].kill();
        std::fs::remove_dir_all(&data).unwrap();
        std::fs::rename(&backup, &data).unwrap();
        cluster.brokers[0].restart();
        cluster.await_health();
        send(&topic, &new);
        cluster.proxies[0].cut_replies_after(usize::MAX);
        expect(&mut live, &[&["RolledBack".into()], &kept, &new]).await;

        // The position outlives the log, as it does when another broker holds it.
        kafka.backend().store_positions(&group, &stored).await.unwrap();
        let mut second_run = kafka.reader(&topic, resumable(&group)).await;
        expect(&mut second_run, &[&["RolledBack".into()], &kept, &new]).await;
    });
}

#[test]
fn a_member_that_is_cut_off_stops_when_its_session_ends() {
    let cluster = KafkaCluster::start(1);
    with(&format!("{}/topic?group=group&lease=3s", cluster.url()), async |kafka| {
        kafka.create_stream("topic", StreamOptions::new().shards(1)).await.unwrap();
        let (backend, shards) = (kafka.backend(), [ShardId::new("topic", 0)]);
        let subscription = Subscription::of(&*backend, ConsumerOptions::new()).unwrap();
        let mut member = backend.join(&subscription).await.unwrap();
        let stopped = Arc::new(Mutex::new(Vec::new()));
        let noted = stopped.clone();
        member.on_loss(Box::new(move |lost| noted.lock().unwrap().extend_from_slice(lost)));
        member.offer(&shards).await.unwrap();
        assert!(matches!(soon(member.changed()).await, Ok(Change::Assigned(_))));
        cluster.proxies[0].cut_replies_after(0);
        // Nobody asks for changes meanwhile, as when the consumer waits for a commit.
        eventually(async || *stopped.lock().unwrap() == shards).await;
        assert!(matches!(soon(member.changed()).await, Ok(Change::Lost(_))));
    });
}

#[test]
fn a_resumable_consumer_keeps_its_position_in_a_quiet_shard() {
    let settings = "offsets.retention.minutes=1\noffsets.retention.check.interval.ms=1000\n\
                    log.retention.ms=604800000\n";
    let cluster = KafkaCluster::with_listeners(&[], settings, &[]);
    with(&cluster.url(), async |kafka| {
        let topic = kafka.new_stream(1).await;
        kafka.send(&topic, ["only"]).await;
        let mut running = kafka.reader(&topic, resumable("running")).await;
        let only = soon(running.next()).await.unwrap().unwrap();
        running.ack(&only);
        running.commit().await.unwrap();
        // This group commits some checks later, so when its position has expired, the other's would have.
        tokio::time::sleep(Duration::from_secs(2)).await;
        kafka.reader(&topic, resumable("stopped")).await.close().await.unwrap();
        let (backend, shards) = (kafka.backend(), [ShardId::new(&*topic, 0)]);
        let position = async |group| backend.positions(group, &shards).await.unwrap()[0];
        let started = Instant::now();
        while position("stopped").await.is_some() {
            assert!(started.elapsed() < 3 * PATIENCE, "the broker forgets no position");
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        assert_eq!(position("running").await.map(|at| at.next), Some(1.into()));
    });
}
