//! Each backend's own producer, consumer and message.

use std::time::Duration;

use sea_streamer::{
    Balance, ConsumerOptions, Position, ProducerOptions, Record, Registry, SeaConsumer, SeaMessage,
    SeaProducer, SeaStreamer, ShardId, Timestamp,
    kafka::{KafkaStreamer, TimestampType},
    redis::RedisStreamer,
    sqlite::SqliteStreamer,
    stdio::{StdioOptions, StdioStreamer},
    traits::{Consumer, Message, Producer, Streamer},
};
use sea_streamer_testkit::eventually;

use super::Broker;
use crate::support::*;

/// It names the four traits, and no backend.
async fn round_trip(streamer: &impl Streamer) {
    let (stream, options) =
        (unique_name("stream"), ConsumerOptions::new().group(unique_name("group")));
    let producer = streamer.open_producer(&stream, ProducerOptions::new()).await.unwrap();
    let consumer = streamer.open_consumer(&[&stream], options).await.unwrap();
    let record = Record::new("tea").with_key("table-7").with_header("waiter", "3");
    let record = record.with_timestamp(Timestamp::from_millis(Timestamp::now().as_millis() - 1000));
    let receipt = producer.send(record.clone()).await.unwrap().await.unwrap();
    producer.send(Record::tombstone().with_key("table-7")).await.unwrap();
    producer.flush().await.unwrap();

    let tea = soon(consumer.next()).await.unwrap().unwrap();
    assert_eq!((tea.text().unwrap(), tea.header("waiter")), ("tea", Some(&b"3"[..])));
    assert_eq!(
        (tea.stream(), tea.shard(), Some(tea.sequence())),
        (receipt.stream(), 0, receipt.sequence())
    );
    assert_eq!(tea.to_record(), record);
    let rest = soon(consumer.receive(10)).await.unwrap().unwrap();
    assert_eq!((rest.len(), rest[0].key(), rest[0].payload()), (1, Some(&b"table-7"[..]), None));
    consumer.ack(&tea);
    consumer.ack_all(&rest);
    consumer.commit().await.unwrap();
    consumer.close().await.unwrap();
    producer.close().await.unwrap();
}

async fn as_it_is_and_behind_dyn(streamer: impl Streamer + 'static) {
    round_trip(&streamer).await;
    round_trip(&streamer.into_dyn()).await;
}

fn looped_stdio() -> StdioStreamer {
    let (input, output) = std::io::pipe().unwrap();
    StdioStreamer::with_io("stdio://".parse().unwrap(), StdioOptions::new(), input, output).unwrap()
}

#[test]
fn one_function_runs_on_each_backends_own_types() {
    with("memory://unused", async |_| {
        as_it_is_and_behind_dyn(KafkaStreamer::connect(&kafka_url()).await.unwrap()).await;
        as_it_is_and_behind_dyn(RedisStreamer::connect(&redis_url()).await.unwrap()).await;
        as_it_is_and_behind_dyn(SqliteStreamer::connect(&sqlite_url()).await.unwrap()).await;
        as_it_is_and_behind_dyn(looped_stdio()).await;
        as_it_is_and_behind_dyn(Broker::default()).await;
    });
}

#[test]
fn one_function_runs_on_the_sockets_types_which_name_their_backend() {
    let registry = Registry::default()
        .register("stdio", async |_| Ok(looped_stdio()))
        .register("broker", async |_| Ok(Broker::default().adapted()));
    let urls = [kafka_url(), redis_url(), sqlite_url(), "stdio://".into(), "broker://".into()];
    with("memory://unused", async |_| {
        for (url, variant) in urls.iter().zip(["Kafka(", "Redis(", "Sqlite(", "Stdio(", "Other("]) {
            let (streamer, stream) = (registry.connect(url).await.unwrap(), unique_name("stream"));
            let producer: SeaProducer =
                streamer.open_producer(&stream, ProducerOptions::new()).await.unwrap();
            let consumer: SeaConsumer =
                streamer.open_consumer(&[&stream], ConsumerOptions::new()).await.unwrap();
            producer.send("tea").await.unwrap();
            let message: SeaMessage = soon(consumer.next()).await.unwrap().unwrap();
            for shown in [format!("{producer:?}"), format!("{consumer:?}"), format!("{message:?}")]
            {
                assert!(shown.starts_with(variant), "{shown}");
            }
            consumer.close().await.unwrap();
            as_it_is_and_behind_dyn(streamer).await;
        }
    });
}

#[test]
fn acknowledgements_reach_the_server_from_behind_dyn() {
    with(&redis_url(), async |redis| {
        let (stream, options) = (redis.new_stream(1).await, ConsumerOptions::new().group("g"));
        redis.send_numbers(&stream, 0..3).await;
        let streamer = SeaStreamer::connect(&redis_url()).await.unwrap().into_dyn();
        for expected in ["0", "1"] {
            let consumer = streamer.open_consumer(&[&stream], options.clone()).await.unwrap();
            let message = soon(consumer.next()).await.unwrap().unwrap();
            assert_eq!(message.text().unwrap(), expected);
            consumer.ack(&message);
            consumer.close().await.unwrap();
        }
    });
}

#[test]
fn tasks_that_share_a_consumer_each_get_a_message() {
    with("memory://shared-consumer", async |memory| {
        let stream = memory.new_stream(1).await;
        let consumer = std::sync::Arc::new(memory.reader(&stream, ConsumerOptions::new()).await);
        let tasks = [consumer.clone(), consumer].map(|consumer| {
            tokio::spawn(async move {
                consumer.next().await.unwrap().unwrap().text().unwrap().to_owned()
            })
        });
        memory.send_numbers(&stream, 0..2).await;
        let mut texts = soon(futures::future::try_join_all(tasks)).await.unwrap();
        texts.sort();
        assert_eq!(texts, ["0", "1"]);
    });
}

#[test]
fn kafka_tells_who_stamped_a_message_and_what_its_clients_did() {
    let (created, appended) = (unique_name("stream"), unique_name("stream"));
    let arguments =
        ["--create", "--topic", &appended, "--config", "message.timestamp.type=LogAppendTime"];
    kafka_tool("TopicCommand", &arguments).output_for("").text();
    with("memory://unused", async |_| {
        let url = kafka_url() + "?statistics.interval.ms=50";
        let kafka = KafkaStreamer::connect(&url).await.unwrap();
        for (stream, kind) in
            [(created, TimestampType::CreateTime), (appended, TimestampType::LogAppendTime)]
        {
            let producer = kafka.open_producer(&stream, ProducerOptions::new()).await.unwrap();
            for text in ["tea", "coffee"] {
                producer.send(text).await.unwrap().await.unwrap();
            }
            let options = ConsumerOptions::new().from(Position::Earliest).prefetch(1);
            let consumer = kafka.open_consumer(&[&stream], options).await.unwrap();
            let message = soon(consumer.next()).await.unwrap().unwrap();
            assert_eq!((message.timestamp_type(), message.leader_epoch()), (Some(kind), Some(0)));

            eventually(async || producer.statistics().is_some_and(|it| it.messages_sent == 2))
                .await;
            let statistics = producer.statistics().unwrap();
            assert!(
                statistics.bytes_sent > 0
                    && statistics.brokers.iter().any(|broker| broker.is_connected)
            );
            // The reports keep coming though nothing is received.
            consumer.pause();
            eventually(async || consumer.statistics().is_some_and(|it| it.messages_received >= 2))
                .await;
            for _ in 0..5 {
                let last = consumer.statistics().unwrap().json;
                eventually(async || consumer.statistics().unwrap().json != last).await;
            }
        }
    });
}

#[test]
fn redis_gives_an_entrys_fields_its_deliveries_and_the_pending_ones() {
    for url in [redis_url(), redis_url() + "?resp3=true"] {
        let stream = unique_name("stream");
        for fields in [["a", "1", "msg", "tea", "a", "2"], ["x", "", "y", "", "z", ""]] {
            redis_cli(&redis_url(), &[&["XADD", &stream, "*"][..], &fields].concat());
        }
        with("memory://unused", async |_| {
            let (redis, shard) =
                (RedisStreamer::connect(&url).await.unwrap(), ShardId::new(&*stream, 0));
            let earliest = ConsumerOptions::new().from(Position::Earliest);
            let plain = redis.open_consumer(&[&stream], earliest).await.unwrap();
            let first = soon(plain.next()).await.unwrap().unwrap();
            let written =
                [("a", "1"), ("msg", "tea"), ("a", "2")].map(|(n, v)| (n.as_bytes(), v.as_bytes()));
            assert_eq!(
                (first.fields().collect(), first.delivery_count()),
                (written.to_vec(), None)
            );
            assert_eq!(plain.pending(&shard, None, 10).await.unwrap(), []);

            let options = ConsumerOptions::new().group("g").balance(Balance::Messages);
            for deliveries in 1..=3 {
                let mut worker = redis.open_consumer(&[&stream], options.clone()).await.unwrap();
                let batch = soon(worker.next_batch(2, Duration::ZERO)).await.unwrap().unwrap();
                let counts: Vec<_> = batch.iter().map(|message| message.delivery_count()).collect();
                assert_eq!(
                    (counts, batch[0].fields().collect()),
                    (vec![Some(deliveries); 2], written.to_vec())
                );

                let pending = worker.pending(&shard, None, usize::MAX).await.unwrap();
                let listed: Vec<_> =
                    pending.iter().map(|it| (it.sequence, it.delivery_count)).collect();
                assert_eq!(listed, [0, 1].map(|place| (batch[place].sequence(), deliveries)));
                let rest = worker.pending(&shard, Some(pending[0].sequence), 10).await.unwrap();
                assert_eq!((rest.len(), rest[0].sequence), (1, pending[1].sequence));
                assert_eq!(worker.pending(&shard, None, 1).await.unwrap().len(), 1);
                worker.close().await.unwrap();
            }
        });
    }
}

#[test]
fn stdio_tells_each_messages_line() {
    let input = "tea\r\n\n[other] skipped\n[orders | 41] coffee\njuice".as_bytes();
    let url = "stdio://".parse().unwrap();
    let stdio = StdioStreamer::with_io(url, StdioOptions::new(), input, std::io::sink()).unwrap();
    with("memory://unused", async |_| {
        let consumer = stdio.open_consumer(&["orders"], ConsumerOptions::new()).await.unwrap();
        let mut lines = Vec::new();
        while let Some(message) = soon(consumer.next()).await.unwrap() {
            lines.push(format!("{} {}", message.line_number(), message.text().unwrap()));
        }
        assert_eq!(lines, ["1 tea", "4 coffee", "5 juice"]);
    });
}
