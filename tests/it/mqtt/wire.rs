//! Topics, options, and what other clients see.

use sea_streamer::{ErrorKind, Record, Timestamp, producer};

use super::*;

#[test]
fn mosquitto_pub_is_understood_in_both_versions_at_each_qos() {
    let broker = Mosquitto::start("");
    with(&broker.url(), async |_| {
        for options in ["qos=1", "qos=0", "qos=2", "version=3.1.1", "version=3.1.1&qos=2"] {
            let mut consumer =
                open(&format!("{}/site/+/temp,/a/#?key=2&{options}", broker.url())).await;
            for topic in ["site/hall/humidity", "site/hall/temp", "/a/b c/ü"] {
                tool("pub", &broker, &["-q", "2", "-t", topic, "-m", "21.5"]).output_for("").text();
            }
            for (topic, key) in [("site/hall/temp", "hall"), ("/a/b c/ü", "a")] {
                let message = next(&mut consumer).await;
                let found = (message.stream().as_str(), message.key(), message.text().unwrap());
                assert_eq!(found, (topic, Some(key.as_bytes()), "21.5"), "{options}");
            }
            consumer.close().await.unwrap();
        }

        let mut consumer = open(&format!("{}/#?key=topic", broker.url())).await;
        let properties =
            "-D publish user-property unit C -D publish correlation-data 7 -t a/b -m 1";
        tool("pub", &broker, &Vec::from_iter(properties.split(' '))).output_for("").text();
        let message = next(&mut consumer).await;
        let found =
            [message.key(), message.header("unit"), message.header("mqtt-correlation-data")];
        assert_eq!(found, [&b"a/b"[..], b"C", b"7"].map(Some));
    });
}

#[test]
fn mosquitto_sub_sees_plain_messages_plain() {
    let broker = Mosquitto::start("");
    let reader = |more: &[&str]| {
        let session = ["-c", "-x", "600", "-i", "reader", "-t", "out/#", "-F", "%t|%p|%P|%C"];
        tool("sub", &broker, &[&session, more].concat()).output_for("").text()
    };
    reader(&["-E"]);
    with(&broker.url(), async |fixture| {
        let full = Record::new("full")
            .with_key("k")
            .with_timestamp(Timestamp::from_millis(5))
            .with_header("mqtt-content-type", "text/plain")
            .with_header("unit", "C");
        fixture.send("out/a", [Record::new("plain"), full.clone()]).await;
        for options in ["version=3.1.1&payload_only=true&qos=2", "payload_only=true&qos=2"] {
            let producer = producer(&format!("{}/out/b?{options}", broker.url())).await.unwrap();
            producer.send(full.clone()).await.unwrap();
            producer.close().await.unwrap();
        }
    });
    assert_eq!(
        reader(&["-C", "4"]),
        "out/a|plain||\nout/a|full|sea-key:k sea-timestamp:5 unit:C|text/plain\nout/b|full||\nout/b|full||\n"
    );
}

#[test]
fn retained_messages_are_sent_and_received_only_by_option() {
    let broker = Mosquitto::start("");
    sea(&["produce", &format!("{}/lamp?retain=true", broker.url())]).output_for("on\n").text();
    sea(&["produce", &format!("{}/lamp", broker.url())]).output_for("passing\n").text();
    with(&broker.url(), async |_| {
        for version in ["5", "3.1.1"] {
            let url = format!("{}/lamp?version={version}", broker.url());
            let mut with_retained = open(&format!("{url}&retain=true")).await;
            let mut without = open(&format!("{url}&group=g{version}&mode=resumable")).await;
            publish(&broker, "lamp", "new");
            assert_eq!(texts(&take(&mut with_retained, 2).await), ["on", "new"]);
            assert_eq!(texts(&take(&mut without, 1).await), ["new"]);
        }
    });
}

#[test]
fn a_message_that_cannot_be_carried_fails_alone() {
    let broker = Mosquitto::start("max_packet_size 100000");
    with(&broker.url(), async |fixture| {
        let mut consumer = open(&format!("{}/t", broker.url())).await;
        let sender = fixture.writer("t").await;
        let mut deliveries = Vec::new();
        let long_header = Record::new("").with_header("h", vec![b'x'; 70_000]);
        for record in [Record::new("0"), Record::new(vec![0; 100_000]), long_header, "1".into()] {
            deliveries.push(sender.send(record).await.unwrap());
        }
        let answers = futures::future::join_all(deliveries).await;
        let failures =
            answers.iter().map(|it| it.as_ref().err().map(|it| (it.kind(), it.is_bad_record())));
        let too_large = Some((ErrorKind::TooLarge, true));
        assert_eq!(Vec::from_iter(failures), [None, too_large, too_large, None]);
        assert_eq!(texts(&take(&mut consumer, 2).await), ["0", "1"]);

        let old = producer(&format!("{}/t?version=3.1.1", broker.url())).await.unwrap();
        let dated = Record::new("").with_timestamp(Timestamp::from_millis(1));
        for record in [Record::tombstone(), Record::new("").with_key("k"), dated] {
            let error = old.send(record).await.unwrap_err();
            assert!(error.to_string().contains("MQTT 5"), "{error}");
        }
    });
}

#[test]
fn what_a_broker_cannot_do_is_refused_with_the_remedy() {
    let broker = Mosquitto::start("max_qos 1\nretain_available false");
    let url = |rest: &str| format!("{}/{rest}", broker.url());
    for (verb, rest, words) in [
        ("consume", "a?until=end", "relay the topic into a log"),
        ("consume", "a?from=earliest", "relay the topic into a log"),
        ("consume", "a?group=g&mode=resumable&from=-1h", "relay the topic into a log"),
        ("consume", "a/+?group=g&key=2", "/a/+?key=2&group=g&mode=resumable"),
        ("consume", "a/+?key=3", "a level that the filter does not have"),
        ("consume", "a?group=g&mode=resumable&qos=0", "remove qos=0"),
        ("consume", "a/b+", "one whole level"),
        ("consume", "a/#/b", "one whole level"),
        ("consume", "$share/g/a", "shared=true"),
        ("consume", "a?tls_verify=false", "mqtts://"),
        ("produce", "a/+", "send to one topic"),
        ("produce", "a?qos=2", "add qos=1"),
        ("produce", "a?retain=true", "remove retain=true"),
        ("produce", "a?shards=2", "shards=2"),
    ] {
        sea(&[verb, &url(rest)]).output_for("x\n").failed_with(words);
    }
    let (source, log) = (url("a/#?group=g&mode=resumable"), fresh_url(&sqlite_url()));
    sea(&["relay", &source, &log, "--exactly-once"]).output_for("").failed_with("into a log first");
    sea(&["relay", &source, &url("a/copy")]).output_for("").failed_with("round for ever");
    sea(&["relay", &url("a"), &url("a")]).output_for("").failed_with("round for ever");
    sea(&["relay", &url("a/+,b/+"), &format!("{}/a/+,b/+", sqlite_url())])
        .output_for("")
        .failed_with("one stream in TO");
    let mut counter = example("word_count", &["--input", &source, "--output", &url("a/counts")]);
    counter.output_for("").failed_with("round for ever");
}

#[test]
fn members_of_a_shared_subscription_divide_the_messages_and_own_up_to_what_they_drop() {
    let broker = Mosquitto::start("");
    with(&broker.url(), async |fixture| {
        let url = format!("{}/jobs?group=g&shared=true", broker.url());
        let (mut tidy, mut careless) = (open(&url).await, open(&url).await);
        fixture.send_numbers("jobs", 0..100).await;
        tidy.stop();
        let mut done = Vec::new();
        while let Some(message) = soon(tidy.next()).await.unwrap() {
            tidy.ack(&message);
            done.push(message);
        }
        tidy.close().await.unwrap();
        let held = take(&mut careless, 100 - done.len()).await;
        assert_eq!((done.len(), held.len()), (50, 50));
        let error = careless.close().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::DataLoss);
        assert!(error.to_string().contains("50 message(s)"), "{error}");
    });
}

/// A member for which the broker holds `count` messages. In 3.1.1 it sends 20 at a time, so the rest come only
/// after those are acknowledged, and after its answer to leaving the subscription.
async fn member_with_a_backlog(broker: &Mosquitto, qos: u8, count: usize) -> Consumer {
    let url = format!("{}/jobs?version=3.1.1&qos={qos}", broker.url());
    let member = open(&format!("{url}&group=g&shared=true")).await;
    let producer = sea_streamer::producer(&url).await.unwrap();
    for number in 0..count {
        producer.send(number.to_string()).await.unwrap();
    }
    producer.close().await.unwrap();
    member
}

#[test]
fn a_member_that_closes_counts_what_was_still_on_its_way() {
    let broker = Mosquitto::start("");
    with(&broker.url(), async |_| {
        for qos in [1, 2] {
            let mut member = member_with_a_backlog(&broker, qos, 25).await;
            let first = take(&mut member, 20).await;
            member.ack_all(&first);
            let error = member.close().await.unwrap_err();
            assert!(error.to_string().contains("least 5 message(s)"), "QoS {qos}: {error}");
        }
    });
}

#[test]
fn a_stopped_member_hands_out_what_the_broker_still_holds_for_it() {
    let broker = Mosquitto::start("");
    with(&broker.url(), async |_| {
        for (qos, acks) in [1, 2].into_iter().flat_map(|qos| [(qos, true), (qos, false)]) {
            let mut member = member_with_a_backlog(&broker, qos, 300).await;
            member.stop();
            let mut count = 0;
            while let Some(message) = soon(member.next()).await.unwrap() {
                assert_eq!(message.text().unwrap(), count.to_string());
                count += 1;
                if acks {
                    member.ack(&message);
                }
            }
            assert_eq!(count, 300, "QoS {qos}, acknowledging: {acks}");
            match member.close().await {
                Ok(()) => assert!(acks),
                Err(error) => assert!(!acks && error.to_string().contains("least 300 "), "{error}"),
            }
        }
    });
}
