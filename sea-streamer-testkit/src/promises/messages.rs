//! What every backend promises.

use futures::{FutureExt, StreamExt, TryStreamExt};

use super::prelude::*;

pub async fn key_headers_timestamp_and_payload_survive(fixture: &Fixture) {
    let stream = unique_name("stream");
    let mut consumer = fixture.reader(&stream, options()).await;
    let headers = [
        Header::new("repeated", Some("1".into())),
        Header::new("null", None),
        Header::new("repeated", Some(Bytes::from_static(b"\xff\0\n"))),
        Header::new("empty", Some(Bytes::new())),
    ];
    let time = Timestamp::from_millis(Timestamp::now().as_millis() - 60_000);
    let records = [
        Record::new("plain"),
        Record::new(""),
        Record::tombstone().with_key("gone"),
        Record::new(" two\r\nlines ").with_key(""),
        Record::new(b"\xff\xfe\0").with_key(b"\x80 | ]").with_headers(headers).with_timestamp(time),
        Record::new(vec![b'x'; 500_000]),
    ];
    let before = Timestamp::now();
    let (_, messages) =
        tokio::join!(fixture.send(&stream, records.clone()), take(&mut consumer, records.len()));

    for (message, record) in messages.iter().zip(&records) {
        assert_eq!(message.stream().as_str(), stream);
        assert_eq!((message.key(), message.headers()), (record.key(), record.headers()));
        assert_eq!(message.payload(), record.payload());
        match record.timestamp() {
            Some(time) => assert_eq!(message.timestamp(), time),
            None => assert!((before..=Timestamp::now()).contains(&message.timestamp())),
        }
    }
}

pub async fn order_holds_and_receipts_identify_messages(fixture: &Fixture) {
    let stream = unique_name("stream");
    let mut consumer = fixture.reader(&stream, options()).await;
    let (receipts, messages) =
        tokio::join!(fixture.send_numbers(&stream, 0..20_000), take(&mut consumer, 20_000));

    assert_eq!(numbers(&messages), range(0..20_000));
    assert!(messages.is_sorted_by(|a, b| a.sequence() < b.sequence()));
    for (receipt, message) in receipts.iter().zip(&messages) {
        let is_told = !fixture.capabilities().has(Capability::Sessions);
        let identity = (message.stream(), message.shard(), is_told.then_some(message.sequence()));
        assert_eq!((receipt.stream(), receipt.shard(), receipt.sequence()), identity);
    }
}

pub async fn nothing_sent_after_subscribing_is_missed(fixture: &Fixture) {
    let stream = unique_name("stream");
    let producer = fixture.writer(&stream).await;
    for round in 0..10 {
        let mut consumer = fixture.reader(&stream, options()).await;
        producer.send(round.to_string()).await.unwrap().await.unwrap();
        assert_eq!(numbers(&take(&mut consumer, 1).await), [round]);
        consumer.close().await.unwrap();
    }
}

pub async fn one_consumer_reads_several_streams_and_no_others(fixture: &Fixture) {
    let [a, b, other] = ["a", "b", "other"].map(unique_name);
    let mut consumer = fixture.consumer(&[&a, &b, &a], options()).await.unwrap();
    let producer = fixture.unanchored_producer(ProducerOptions::new()).await.unwrap();
    for (number, stream) in [&other, &a, &b, &other, &a, &b].into_iter().enumerate() {
        producer.send(Record::new(number.to_string()).with_stream(stream)).await.unwrap();
    }
    producer.close().await.unwrap();

    let (from_a, from_b): (Vec<_>, Vec<_>) =
        take(&mut consumer, 4).await.into_iter().partition(|m| *m.stream() == *a);
    assert_eq!((numbers(&from_a), numbers(&from_b)), (vec![1, 4], vec![2, 5]));
    assert_silent(&mut consumer, MOMENT).await;
}

pub async fn every_real_time_consumer_gets_every_message(fixture: &Fixture) {
    let stream = unique_name("stream");
    let mut consumers =
        [fixture.reader(&stream, options()).await, fixture.reader(&stream, options()).await];
    fixture.send_numbers(&stream, 0..100).await;
    for consumer in &mut consumers {
        assert_eq!(numbers(&take(consumer, 100).await), range(0..100));
    }
}

pub async fn receiving_is_cancel_safe(fixture: &Fixture) {
    let stream = unique_name("stream");
    let mut consumer = fixture.reader(&stream, options()).await;
    let send = async {
        let producer = fixture.writer(&stream).await;
        for number in 0..2000 {
            let delivery = producer.send(number.to_string()).await.unwrap();
            if number % 50 == 0 {
                delivery.await.unwrap();
            }
        }
        producer.close().await.unwrap();
    };
    let receive = async {
        let (mut random, mut messages, mut cancelled) =
            (fastrand::Rng::with_seed(7), Vec::new(), 0);
        while messages.len() < 2000 {
            let wait = Duration::from_micros(random.u64(0..2000));
            let received = match random.bool() {
                true => consumer.next().now_or_never().map(|next| Vec::from_iter(next.unwrap())),
                false => {
                    let batch = tokio::time::timeout(
                        wait,
                        consumer.next_batch(64, Duration::from_millis(2)),
                    );
                    batch.await.ok().map(|batch| batch.unwrap().unwrap())
                }
            };
            cancelled += usize::from(received.is_none());
            messages.extend(received.into_iter().flatten());
        }
        (messages, cancelled)
    };
    let ((messages, cancelled), ()) = soon(futures::future::join(receive, send)).await;
    assert_eq!(numbers(&messages), range(0..2000));
    assert!(cancelled > 0);
}

pub async fn a_batch_is_never_empty_or_over_its_limit(fixture: &Fixture) {
    let stream = unique_name("stream");
    let mut consumer = fixture.reader(&stream, options()).await;
    let early =
        tokio::time::timeout(MOMENT, consumer.next_batch(4, Duration::from_millis(1))).await;
    assert!(early.is_err(), "{early:?}");

    fixture.send_numbers(&stream, 0..5).await;
    let full = soon(consumer.next_batch(4, Duration::MAX)).await.unwrap().unwrap();
    let rest = soon(consumer.next_batch(4, Duration::from_millis(10))).await.unwrap().unwrap();
    assert_eq!((numbers(&full), numbers(&rest)), (range(0..4), vec![4]));
}

pub async fn a_stopped_consumer_ends(fixture: &Fixture) {
    let stream = unique_name("stream");
    let mut consumer = fixture.reader(&stream, options()).await;
    fixture.send_numbers(&stream, 0..1).await;
    take(&mut consumer, 1).await;
    consumer.stop();
    assert_eq!(drain(&mut consumer).await, []);
}

pub async fn a_paused_consumer_holds_its_messages(fixture: &Fixture) {
    let stream = unique_name("stream");
    let mut consumer = fixture.reader(&stream, options()).await;
    fixture.send_numbers(&stream, 0..3).await;
    assert_eq!(numbers(&take(&mut consumer, 1).await), [0]);
    consumer.pause();
    assert_silent(&mut consumer, MOMENT).await;
    consumer.resume();
    assert_eq!(numbers(&take(&mut consumer, 2).await), [1, 2]);
}

pub async fn the_sink_and_the_stream_carry_everything(fixture: &Fixture) {
    let stream = unique_name("stream");
    let consumer = fixture.reader(&stream, options()).await;
    let producer = fixture.producer(&stream, ProducerOptions::new().buffer(20_000)).await.unwrap();
    let send =
        futures::stream::iter(0..1000).map(|number| Ok(number.to_string())).forward(producer);
    let receive = consumer.take(1000).try_collect::<Vec<_>>();
    let ((), messages) = soon(futures::future::try_join(send, receive)).await.unwrap();
    assert_eq!(numbers(&messages), range(0..1000));
}

pub async fn a_full_buffer_refuses_try_send_and_delays_send(fixture: &Fixture) {
    let stream = unique_name("stream");
    let mut consumer = fixture.reader(&stream, options()).await;
    let producer = fixture.producer(&stream, ProducerOptions::new().buffer(1)).await.unwrap();
    // Only a server that answered each message before the next call could keep this from filling.
    let refused = (0..500).find_map(|number| match producer.try_send(number.to_string()) {
        Ok(_) => None,
        Err(TrySendError::Full(record)) => Some((number, record)),
        Err(error) => panic!("{error}"),
    });
    let (number, record) = refused.expect("a full buffer");
    producer.send(*record).await.unwrap();
    assert_eq!(numbers(&take(&mut consumer, number as usize + 1).await), range(0..number + 1));
}

pub async fn a_record_needs_a_legal_stream(fixture: &Fixture) {
    let producer = fixture.unanchored_producer(ProducerOptions::new()).await.unwrap();
    assert_fails(producer.send("lost?").await, ErrorKind::Config, "with_stream");
    assert_fails(producer.send(Record::new("").with_stream("")).await, ErrorKind::Config, "empty");
    assert_fails(
        fixture.consumer(&["a\nb"], options()).await,
        ErrorKind::Config,
        "control character",
    );
    assert_fails(fixture.consumer(&[], options()).await, ErrorKind::Config, "at least one stream");
    producer.close().await.unwrap();
}

pub async fn dropping_a_producer_with_unsent_messages_warns(fixture: &Fixture) {
    let stream = unique_name("stream");
    let mut consumer = fixture.reader(&stream, options()).await;
    let mut sent = 0;
    // The server may win the race against the drop, and then there is nothing to warn of.
    eventually(async || {
        let producer = fixture.writer(&stream).await;
        producer.try_send(sent.to_string()).unwrap();
        drop(producer);
        assert_eq!(numbers(&take(&mut consumer, 1).await), [sent]);
        sent += 1;
        fixture.log().contains("dropped with 1 message unsent")
    })
    .await;
}

pub async fn contradictory_options_name_the_fix(fixture: &Fixture) {
    for (options, fix) in [
        (options().group("g").mode(Mode::RealTime), "remove group="),
        (options().mode(Mode::Resumable), "add group="),
        (options().mode(Mode::Balanced), "add group="),
        (options().balance(Balance::Messages), "add group="),
        (options().group("g").assign([0]), "mode=resumable"),
        (options().group("g").lease(Duration::ZERO), "from 500ms"),
    ] {
        assert_fails(fixture.consumer(&["orders"], options).await, ErrorKind::Config, fix);
    }
}

pub async fn members_of_a_group_share_the_messages(fixture: &Fixture) {
    let can = fixture.capabilities();
    if can.has(Capability::Replay) && !can.has(Capability::Positions) {
        let member = fixture.consumer(&["orders"], options().group("g")).await;
        return assert_fails(member, ErrorKind::Unsupported, "store positions");
    }
    if can.has(Capability::Sessions) {
        let member = fixture.consumer(&["orders"], options().group("g")).await;
        return assert_fails(member, ErrorKind::Unsupported, "mode=resumable");
    }
    let has_shards = can.has(Capability::Shards);
    let stream = if has_shards { fixture.new_stream(2).await } else { unique_name("stream") };
    let options = options().group(unique_name("group"));
    let (a, b) =
        (fixture.reader(&stream, options.clone()).await, fixture.reader(&stream, options).await);
    eventually(async || !has_shards || a.assignment().len() == 1 && b.assignment().len() == 1)
        .await;

    let keyed =
        (0..200).map(|number| Record::new(number.to_string()).with_key((number % 20).to_string()));
    fixture.send(&stream, keyed).await;
    let both =
        futures::stream::select(a.map(|m| (true, m.unwrap())), b.map(|m| (false, m.unwrap())));
    let received: Vec<_> = soon(both.take(200).collect()).await;
    let share = |side| {
        received.iter().filter(|(s, _)| *s == side).map(|(_, m)| m.clone()).collect::<Vec<_>>()
    };
    let (a, b) = (numbers(&share(true)), numbers(&share(false)));
    assert!(!a.is_empty() && !b.is_empty());
    assert!(a.iter().all(|x| b.iter().all(|y| x % 20 != y % 20)), "a key went to both members");
    assert_eq!(sorted([a, b].concat()), range(0..200));
}

pub async fn closing_waits_for_what_a_departed_clone_sent(fixture: &Fixture) {
    let stream = unique_name("stream");
    let mut consumer = fixture.reader(&stream, options()).await;
    let producer = fixture.producer(&stream, ProducerOptions::new()).await.unwrap();
    let clone = producer.clone();
    producer.send("0").await.unwrap();
    let send_more = async move {
        (1..5000).for_each(|number| drop(clone.try_send(number.to_string()).unwrap()))
    };
    let (closed, (), messages) =
        tokio::join!(biased; producer.close(), send_more, take(&mut consumer, 1));
    closed.unwrap();
    assert_eq!(numbers(&[messages, take(&mut consumer, 4999).await].concat()), range(0..5000));
}
