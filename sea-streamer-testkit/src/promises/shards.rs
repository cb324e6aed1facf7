use super::prelude::*;

pub async fn a_key_picks_its_shard_and_keeps_its_order(fixture: &Fixture) {
    let stream = unique_name("stream");
    let mut consumer = fixture.reader(&stream, options()).await;
    let producer = fixture.producer(&stream, ProducerOptions::new().shards(5)).await.unwrap();
    for number in 0..1000 {
        producer
            .send(Record::new(number.to_string()).with_key((number % 50).to_string()))
            .await
            .unwrap();
    }
    producer.close().await.unwrap();

    let mut messages = take(&mut consumer, 1000).await;
    assert!(
        messages.iter().all(|message| message.shard() == shard_for_key(message.key().unwrap(), 5))
    );
    messages.sort_by_key(|message| numbers(std::slice::from_ref(message))[0] % 50);
    let expected: Vec<_> = (0..50).flat_map(|key| (key..1000).step_by(50)).collect();
    assert_eq!(numbers(&messages), expected);
}

pub async fn records_without_a_key_are_spread(fixture: &Fixture) {
    let stream = fixture.new_stream(4).await;
    let receipts = fixture.send_numbers(&stream, 0..400).await;
    let counts = [0, 1, 2, 3].map(|shard| receipts.iter().filter(|r| r.shard() == shard).count());
    assert_eq!(counts, [100; 4]);
}

pub async fn an_unawaited_failure_fails_every_flush_until_cleared(fixture: &Fixture) {
    let stream = fixture.new_stream(2).await;
    let producer = fixture.writer(&stream).await;
    let clone = producer.clone();
    let doomed = || Record::new("9").with_shard(2);

    assert_fails(producer.send(doomed()).await.unwrap().await, ErrorKind::NotFound, "no shard 2");
    producer.flush().await.unwrap();

    for record in [Record::new("0").with_shard(1), doomed(), Record::new("1").with_shard(1)] {
        producer.send(record).await.unwrap();
    }
    assert_fails(producer.flush().await, ErrorKind::NotFound, "1 message failed");
    assert_fails(clone.flush().await, ErrorKind::NotFound, "1 message failed");
    assert_fails(clone.close().await, ErrorKind::NotFound, "1 message failed");
    assert!(producer.clear_failure().is_some());
    producer.close().await.unwrap();
    assert_eq!(numbers(&fixture.read_to_end(&stream, options()).await), [0, 1]);
}

pub async fn a_consumer_reads_only_the_shards_it_is_assigned(fixture: &Fixture) {
    let stream = fixture.new_stream(4).await;
    fixture.send(&stream, dealt(0..8, 4)).await;
    assert_eq!(
        sorted(numbers(&fixture.read_to_end(&stream, options().assign([1, 3])).await)),
        [1, 3, 5, 7]
    );
    assert_fails(
        fixture.consumer(&[&stream], options().assign([4])).await,
        ErrorKind::NotFound,
        "shard 4",
    );
}

pub async fn one_shard_can_be_paused_or_moved(fixture: &Fixture) {
    let stream = fixture.new_stream(2).await;
    let receipts = fixture.send(&stream, dealt(0..6, 2)).await;
    let [even, odd] = [0, 1].map(|index| ShardId::new(&stream, index));
    let mut consumer = fixture.reader(&stream, options().until(Until::End)).await;

    consumer.pause_shard(&even).unwrap();
    assert_eq!(numbers(&take(&mut consumer, 3).await), [1, 3, 5]);
    assert_silent(&mut consumer, MOMENT).await;
    consumer.resume_shard(&even);
    assert_eq!(numbers(&drain(&mut consumer).await), [0, 2, 4]);

    consumer.seek_shard(&odd, at(&receipts[3])).await.unwrap();
    assert_eq!(numbers(&drain(&mut consumer).await), [3, 5]);
    let elsewhere = consumer.seek_shard(&ShardId::new(&stream, 2), Position::Earliest).await;
    assert_fails(elsewhere, ErrorKind::NotFound, "shard 2");
}

pub async fn a_wrong_shard_count_is_refused(fixture: &Fixture) {
    let stream = fixture.new_stream(3).await;
    assert_fails(
        fixture.producer(&stream, ProducerOptions::new().shards(2)).await,
        ErrorKind::Config,
        "has 3",
    );
    assert_fails(
        fixture.consumer(&[&stream], options().shards(4)).await,
        ErrorKind::Config,
        "has 3",
    );
}
