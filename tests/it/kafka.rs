//! What is particular to Kafka, checked against its own Java tools and kcat.

use std::{
    collections::BTreeMap, ffi::OsStr, os::unix::ffi::OsStrExt, process::Command, time::Duration,
};

use sea_streamer::*;

use crate::support::*;

fn kcat(arguments: &[&str]) -> Command {
    let mut command = Command::new("kcat");
    command.args(["-b", &kafka_brokers()]).args(arguments);
    command
}

fn all() -> ConsumerOptions {
    ConsumerOptions::new().from(Position::Earliest)
}

#[test]
fn the_console_consumer_reads_what_we_write() {
    let topic = unique_name("topic");
    let input = r#"{"timestamp":1640995200123,"key":"k","headers":[["a","1"],["a",null]],"payload":"hi"}
                   {"timestamp":5,"key":"gone","payload":null}"#;
    sea(&["produce", &format!("{}/{topic}", kafka_url()), "--format", "json"])
        .output_for(input)
        .text();
    let mut console = kafka_tool(
        "consumer.ConsoleConsumer",
        &["--topic", &topic, "--from-beginning", "--max-messages", "2"],
    );
    for part in ["timestamp", "key", "headers"] {
        console.args(["--formatter-property", &format!("print.{part}=true")]);
    }
    let expected =
        "CreateTime:1640995200123\ta:1,a:null\tk\thi\nCreateTime:5\tNO_HEADERS\tgone\tnull\n";
    assert_eq!(console.output_for("").text(), expected);
}

#[test]
fn we_read_what_the_console_producer_writes_with_every_codec() {
    with(&kafka_url(), async |kafka| {
        let topic = kafka.new_stream(1).await;
        let long = "compressible ".repeat(100);
        let codecs = ["gzip", "snappy", "lz4", "zstd"];
        for codec in codecs {
            let mut console =
                kafka_tool("ConsoleProducer", &["--topic", &topic, "--compression-codec", codec]);
            for setting in ["parse.key=true", "parse.headers=true", "null.marker=NULL"] {
                console.args(["--reader-property", setting]);
            }
            console.output_for(format!("a:1,a:NULL\t{codec}\t{long}\n")).text();
            let ours = format!("{}/{topic}?compression.type={codec}", kafka_url());
            sea(&["produce", &ours]).output_for(&long).text();
        }
        let messages = kafka.read_to_end(&topic, all()).await;
        assert_eq!(texts(&messages), [long.as_str(); 8]);
        for (message, codec) in messages.iter().step_by(2).zip(codecs) {
            assert_eq!(message.key(), Some(codec.as_bytes()));
            assert_eq!(
                message.headers(),
                [Header::new("a", Some("1".into())), Header::new("a", None)]
            );
        }
    });
}

#[test]
fn binary_headers_from_other_clients_arrive() {
    with(&kafka_url(), async |kafka| {
        let topic = kafka.new_stream(1).await;
        let headers = [&b"-H"[..], b"value=\xff\x01", b"-H", b"na\xffme=x"].map(OsStr::from_bytes);
        kcat(&["-P", "-t", &topic]).args(headers).output_for("hi\n").text();
        let expected = [
            Header::new("value", Some(Bytes::from_static(b"\xff\x01"))),
            Header::new("na\u{fffd}me", Some("x".into())),
        ];
        assert_eq!(kafka.read_to_end(&topic, all()).await[0].headers(), expected);
    });
}

#[test]
fn a_thousand_keys_land_on_the_same_shards_as_with_the_java_producer() {
    let keys: Vec<_> =
        (0..1000).map(|number| format!("{}{number}", "kéy".repeat(number % 5))).collect();
    let shards_by_key = |server: &str, use_java: bool| {
        let mut shards = BTreeMap::new();
        with(server, async |streamer| {
            let stream = streamer.new_stream(7).await;
            if use_java {
                let mut console = kafka_tool(
                    "ConsoleProducer",
                    &["--topic", &stream, "--reader-property", "parse.key=true"],
                );
                console
                    .output_for(keys.iter().map(|key| format!("{key}\tx\n")).collect::<String>())
                    .text();
            } else {
                streamer.send(&stream, keys.iter().map(|key| Record::new("x").with_key(key))).await;
            }
            let messages = streamer.read_to_end(&stream, all()).await;
            shards.extend(
                messages.iter().map(|message| (message.key().unwrap().to_vec(), message.shard())),
            );
        });
        shards
    };
    let java = shards_by_key(&kafka_url(), true);
    assert_eq!(java.len(), 1000);
    assert!(
        shards_by_key(&kafka_url(), false) == java && shards_by_key(&redis_url(), false) == java
    );
}

#[test]
fn illegal_names_and_oversized_messages_are_refused() {
    sea(&["produce", &format!("{}/a:b", kafka_url())])
        .output_for("a\n")
        .failed_with("illegal topic name");
    let (url, input) = (fresh_url(&kafka_url()), format!("small\n{}\n", "x".repeat(2_000_000)));
    sea(&["produce", &url]).output_for(&input).failed_with("message.max.bytes");
    sea(&["produce", &format!("{url}?message.max.bytes=5000000")])
        .output_for(&input)
        .failed_with("too large");
    assert_eq!(sea(&["consume", &url, "--until", "end"]).output_for("").text(), "small\nsmall\n");
    let epoch = r#"{"payload":"","timestamp":0}"#;
    sea(&["produce", &url, "--format", "json"]).output_for(epoch).failed_with("timestamp");
}

#[test]
fn until_end_passes_empty_partitions_and_transaction_markers_in_several_topics() {
    with(&kafka_url(), async |kafka| {
        let topics =
            [kafka.new_stream(3).await, kafka.new_stream(2).await, kafka.new_stream(1).await];
        for topic in &topics[..2] {
            kcat(&["-P", "-t", topic, "-p", "1", "-X", &format!("transactional.id={topic}")])
                .output_for("a\nb\n")
                .text();
            // The marker is written just after the commit returns.
            sea_streamer_testkit::eventually(async || {
                kafka.describe_stream(topic).await.unwrap().shards[1].messages == 3
            })
            .await;
        }
        let (names, group) = (topics.each_ref().map(String::as_str), unique_name("group"));
        let mut consumer = kafka
            .consumer(&names, all().group(&group).until(Until::End).ack(AckMode::Auto))
            .await
            .unwrap();
        kafka.send(&topics[2], ["too late"]).await;
        let mut count = 0;
        while soon(consumer.next()).await.unwrap().is_some() {
            count += 1;
        }
        assert_eq!(count, 4);
        // From here only a marker is left, and no message ever shows the way to the end.
        consumer
            .seek_shard(&ShardId::new(names[0], 1), Position::Sequence(2.into()))
            .await
            .unwrap();
        assert_eq!(soon(consumer.next()).await.unwrap(), None);
        consumer.close().await.unwrap();
        assert_eq!(lag(&format!("{}/{},{}", kafka_url(), names[0], names[1]), &group), 0);
    });
}

#[test]
fn partitions_that_are_added_are_read_from_their_beginning() {
    with(&kafka_url(), async |kafka| {
        let (topic, absent) = (kafka.new_stream(1).await, unique_name("group"));
        let latest = || ConsumerOptions::new().from(Position::Latest);
        kafka.reader(&topic, latest().group(&absent)).await.close().await.unwrap();
        let mut consumers = vec![
            kafka.reader(&topic, latest()).await,
            kafka.reader(&topic, latest().group(unique_name("group"))).await,
        ];
        kafka_tool("TopicCommand", &["--alter", "--topic", &topic, "--partitions", "2"])
            .output_for("")
            .text();
        kafka.send(&topic, [Record::new("new").with_shard(1)]).await;
        consumers.push(kafka.reader(&topic, latest().group(&absent)).await);
        for consumer in &mut consumers {
            assert_eq!(soon(consumer.next()).await.unwrap().unwrap().text().unwrap(), "new");
        }
    });
}

#[test]
fn a_handler_slower_than_the_poll_interval_keeps_its_membership() {
    let url = fresh_url(&kafka_url());
    with(&format!("{url}?max.poll.interval.ms=2000&lease=2s"), async |kafka| {
        let (topic, group) = (kafka.url_stream().unwrap(), unique_name("group"));
        kafka.send_numbers(&topic, 0..2).await;
        let mut consumer = kafka.reader(&topic, all().group(&group)).await;
        let held = soon(consumer.next()).await.unwrap().unwrap();
        // This is the slow handler, and it blocks its thread.
        std::thread::sleep(Duration::from_secs(5));
        consumer.ack(&held);
        assert_eq!(soon(consumer.next()).await.unwrap().unwrap().text().unwrap(), "1");
        consumer.close().await.unwrap();
        assert_eq!(lag(&url, &group), 1);
    });
}

#[test]
fn a_lease_that_the_broker_decides_or_forbids_is_refused() {
    let url = fresh_url(&kafka_url());
    sea(&["produce", &url]).output_for("a\n").text();
    let consume = |options| {
        sea(&["consume", &format!("{url}?group={}&{options}", unique_name("group"))]).output_for("")
    };
    consume("group.protocol=consumer&lease=5s").failed_with("remove lease=");
    consume("lease=600ms").failed_with("group.min.session.timeout.ms");
}

#[test]
fn the_smallest_header_is_found_among_records_that_have_none() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut part =
        || random.choice([None, Some(0), Some(1), Some(57), Some(64), Some(300)]).flatten();
    let mut record = |number: i64| {
        let record = part().map_or_else(Record::tombstone, |length| Record::new(vec![0; length]));
        let record = part().into_iter().fold(record, |it, length| it.with_key(vec![0; length]));
        let header = part().is_none().then(|| Header::new("", None));
        record
            .with_headers(header)
            .with_timestamp(Timestamp::from_millis(1_640_995_200_000 + number / 8))
    };
    let records = Vec::from_iter((0..3000).map(&mut record));
    for codec in ["none", "zstd"] {
        with(&format!("{}?compression.type={codec}", kafka_url()), async |kafka| {
            let topic = kafka.new_stream(1).await;
            kafka.send(&topic, records.clone()).await;
            let messages = kafka.read_to_end(&topic, all()).await;
            assert!(messages.iter().map(Record::from).eq(records.clone()), "{codec}");
        });
    }
}
