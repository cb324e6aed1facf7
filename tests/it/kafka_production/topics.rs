//! The settings that topics are created with, and living with those that they have.

use sea_streamer::*;
use sea_streamer_testkit::eventually;

use super::broker::{Broker, count_words, relay, repartition_of, table_of};
use crate::support::*;

/// Counts one word through a repartitioning, with these options on both URLs. Returns the log.
fn count(broker: &Broker, application: &str, word: &str, options: &str) -> String {
    let [input, output] = ["in", "out"].map(|end| format!("{application}-{end}"));
    broker.create(&input, 2, "max.message.bytes=9000000");
    broker.create(&output, 1, "max.message.bytes=9000000");
    let [from, to] = [&input, &output].map(|topic| format!("{}{options}", broker.url(topic)));
    // An old record must not make for an old message in the repartitioning.
    broker.operate(&format!("set {input} retention.ms=-1"));
    broker.operate(&format!("set {output} retention.ms=-1"));
    let record = format!(r#"{{"timestamp":1577836800000,"payload":"{word}"}}"#);
    sea(&["produce", &from, "--format", "json"]).output_for(record).text();
    let counted = count_words(&from, &to, application);
    let log = counted.stderr.clone();
    counted.text();
    assert!(broker.consume(&output) == format!("{word} 1\n"));
    log
}

fn assert_lasting(broker: &Broker, application: &str) {
    assert_eq!(broker.setting(&table_of(application), "delete.retention.ms"), "86400000");
    assert_eq!(broker.setting(&repartition_of(application), "retention.ms"), "-1");
}

pub(super) fn internal_topics_do_not_expire(broker: &Broker) {
    let log = count(broker, "lasting", "tea", "");
    assert!(!log.contains("kafka-configs"), "{log}");
    assert_lasting(broker, "lasting");
    assert_eq!(broker.setting(&repartition_of("lasting"), "retention.bytes"), "-1");
    assert_eq!(broker.setting(&repartition_of("lasting"), "cleanup.policy"), "delete");
}

pub(super) fn internal_topics_of_an_earlier_version_are_mended(broker: &Broker) {
    broker.create(&table_of("earlier"), 8, "cleanup.policy=compact segment.bytes=8388608");
    broker.create(&repartition_of("earlier"), 2, "");
    count(broker, "earlier", &"x".repeat(1_100_000), "&message.max.bytes=4000000");
    assert_lasting(broker, "earlier");
}

pub(super) fn internal_topics_follow_the_urls_message_limit(broker: &Broker) {
    count(broker, "large", &"x".repeat(1_100_000), "&message.max.bytes=4000000");
}

pub(super) fn topics_are_created_within_a_policy(broker: &Broker) {
    let create = |topic| {
        let limits = ["--max-bytes", "4MiB", "--max-age", "1h"];
        sea(&["stream", "create", &broker.url(topic)]).args(limits).output_for("")
    };
    for (rule, segment) in
        [("large-segments", "52428800"), ("fixed-segments", "1073741824 inherited")]
    {
        count(broker, rule, "tea", "");
        assert_lasting(broker, rule);
        assert_eq!(broker.setting(&table_of(rule), "segment.bytes"), segment);
        create(rule).text();
        assert_eq!(broker.setting(rule, "retention.bytes"), "4194304");
    }
    // The policy does not see changes to a topic, so this one is created and then mended.
    count(broker, "finite", "tea", "");
    assert_lasting(broker, "finite");
    create("forbidden").failed_with("ask the platform team");
}

pub(super) fn a_compacted_topic_gets_only_the_limits_that_were_asked_for(broker: &Broker) {
    let url = broker.url("compacted");
    sea(&["stream", "create", &url, "--compact", "--max-bytes", "1GiB"]).output_for("").text();
    with(&url, async |kafka| {
        let expected = StreamOptions::new().shards(1).replication(1).compact(true);
        let options = kafka.describe_stream("compacted").await.unwrap().options;
        assert_eq!(options, expected.max_bytes(1 << 30));
    });
}

pub(super) fn a_record_older_than_retention_is_warned_of(broker: &Broker) {
    let old = "{\"timestamp\":1577836800000,\"key\":\"k\",\"payload\":\"old\"}\n".repeat(3);
    let warnings = |topic, records: &str| {
        let produced =
            sea(&["produce", &broker.url(topic), "--format", "json"]).output_for(records);
        assert_eq!(produced.code, Some(0), "{}", produced.stderr);
        produced.stderr
    };
    let warning = warnings("weekly", &old);
    assert!(warning.lines().count() == 1 && warning.contains("retention.ms"), "{warning}");
    with(&broker.url("weekly"), async |kafka| {
        eventually(async || kafka.describe_stream("weekly").await.unwrap().shards[0].messages == 0)
            .await;
    });
    let yesterday = Timestamp::now().as_millis() - 86_400_000;
    assert_eq!(warnings("weekly", &format!(r#"{{"timestamp":{yesterday},"payload":""}}"#)), "");
    broker.follow_advice(&warning);
    wait_until(|| broker.setting("weekly", "retention.ms") == "-1");
    broker.create("by-key", 1, "cleanup.policy=compact");
    broker.create("by-arrival", 1, "message.timestamp.type=LogAppendTime");
    for topic in ["weekly", "by-key", "by-arrival"] {
        assert_eq!(warnings(topic, &old), "");
    }

    let relayed =
        relay(&broker.url("by-key"), &broker.url("weekly-copy"), "old").arg("-e").output_for("");
    assert!(relayed.stderr.contains("--topic weekly-copy"), "{}", relayed.stderr);
}

pub(super) fn batches_fit_a_topic_with_a_small_limit(broker: &Broker) {
    let lines: String = (0..5000).map(|number| format!("{number:01000}\n")).collect();
    for topic in ["small", "small-copy", "small-unannounced"] {
        broker.create(topic, 1, "max.message.bytes=262144");
    }
    broker.produce("small", &lines);
    relay(&broker.url("small"), &broker.url("small-copy"), "small").arg("-e").output_for("").text();
    with(&broker.url("small"), async |kafka| {
        // A task may write to a stream that it was not opened for.
        let server = SeaStreamer::connect(&broker.server).await.unwrap();
        eventually(async || {
            let mut task = server.open_task("small", "task", TaskOptions::new()).await.unwrap();
            let mut transaction = task.begin();
            for line in lines.lines() {
                transaction.send("small-unannounced", line.to_owned()).unwrap();
            }
            transaction
                .commit()
                .await
                .inspect_err(|error| assert!(error.is_retryable(), "{error}"))
                .is_ok()
        })
        .await;

        let producer = kafka.writer("small").await;
        let mut deliveries = Vec::new();
        for payload in ["before".to_owned(), "x".repeat(300_000), "after".to_owned()] {
            deliveries.push(producer.send(payload).await.unwrap());
        }
        let results = futures::future::join_all(deliveries).await;
        let kinds: Vec<_> =
            results.iter().map(|result| result.as_ref().err().map(Error::kind)).collect();
        assert_eq!(kinds, [None, Some(ErrorKind::TooLarge), None]);
    });
    assert!(broker.consume("small") == format!("{lines}before\nafter\n"));
    assert!(broker.consume("small-copy") == lines);
    // The marker of the transaction is written just after its commit returns.
    wait_until(|| broker.consume("small-unannounced") == lines);
}

pub(super) fn creating_many_shards_may_outlast_the_connect_timeout(broker: &Broker) {
    with(&broker.url("wide"), async |kafka| {
        let hasty = format!("{}?connect_timeout=300ms", broker.server);
        let hasty = loop {
            if let Ok(connected) = SeaStreamer::connect(&hasty).await {
                break connected;
            }
            tokio::task::yield_now().await;
        };
        hasty.create_stream("wide", StreamOptions::new().shards(256)).await.unwrap();
        assert_eq!(kafka.describe_stream("wide").await.unwrap().shards.len(), 256);
    });
}
