use super::prelude::*;

pub async fn a_consumer_starts_at_the_latest_by_default(fixture: &Fixture) {
    let stream = unique_name("stream");
    fixture.send_numbers(&stream, 0..3).await;
    let (mut new, mut all) =
        (fixture.reader(&stream, options()).await, fixture.reader(&stream, earliest()).await);
    fixture.send_numbers(&stream, 3..5).await;
    assert_eq!(numbers(&take(&mut new, 2).await), [3, 4]);
    assert_eq!(numbers(&take(&mut all, 5).await), range(0..5));
}

pub async fn from_takes_a_sequence_or_a_time(fixture: &Fixture) {
    let stream = unique_name("stream");
    let receipts = fixture.send_numbers(&stream, 0..3).await;
    let time = dividing_time().await;
    fixture.send_numbers(&stream, 3..5).await;
    for (from, expected) in
        [(at(&receipts[1]), 1..5), (Position::Time(time), 3..5), (Position::Latest, 5..5)]
    {
        assert_eq!(
            numbers(&fixture.read_to_end(&stream, options().from(from)).await),
            range(expected)
        );
    }
}

pub async fn until_end_stops_at_the_end_as_of_subscribing(fixture: &Fixture) {
    let [a, b] = ["a", "b"].map(unique_name);
    fixture.send_numbers(&a, 0..3000).await;
    fixture.send_numbers(&b, 3000..3001).await;
    // So little is read ahead that the later messages exist before the end is reached.
    let mut consumer =
        fixture.consumer(&[&a, &b], options().until(Until::End).prefetch(1)).await.unwrap();
    fixture.send_numbers(&a, 5000..5010).await;
    fixture.send_numbers(&b, 5000..5010).await;
    assert_eq!(sorted(numbers(&drain(&mut consumer).await)), range(0..3001));
    assert_eq!(consumer.next().await.unwrap(), None);
}

pub async fn until_a_time_stops_there_in_the_past_or_future(fixture: &Fixture) {
    let stream = unique_name("stream");
    fixture.send_numbers(&stream, 0..3).await;
    let past = dividing_time().await;
    fixture.send_numbers(&stream, 3..5).await;
    let mut consumer = fixture.reader(&stream, options().until(Until::Time(past))).await;
    assert_eq!(numbers(&drain(&mut consumer).await), range(0..3));

    let future = Timestamp::from_millis(Timestamp::now().as_millis() + 1000);
    let mut consumer = fixture.reader(&stream, options().until(Until::Time(future))).await;
    assert_eq!(numbers(&drain(&mut consumer).await), range(0..5));
    assert!(Timestamp::now() >= future);
}

pub async fn a_missing_stream_is_awaited_unless_there_is_an_end(fixture: &Fixture) {
    let stream = unique_name("stream");
    let finite = fixture.consumer(&[&stream], options().until(Until::End)).await;
    assert_fails(finite, ErrorKind::NotFound, &stream);

    let mut consumer = fixture.reader(&stream, options()).await;
    fixture.logs("waiting for it").await;
    fixture.send_numbers(&stream, 0..3).await;
    assert_eq!(numbers(&take(&mut consumer, 3).await), range(0..3));
}

pub async fn seeks_before_inside_and_after_give_everything_the_tail_and_nothing(fixture: &Fixture) {
    let stream = unique_name("stream");
    fixture.send_numbers(&stream, 0..4).await;
    let middle = dividing_time().await;
    let receipts = fixture.send_numbers(&stream, 4..10).await;
    let time = |millis| Position::Time(Timestamp::from_millis(millis));

    // The first seek comes before any receive, and the others after the end was reached.
    let mut consumer = fixture.reader(&stream, options().until(Until::End)).await;
    for (position, expected) in [
        (at(&receipts[3]), 7..10),
        (Position::Earliest, 0..10),
        (Position::Sequence(0.into()), 0..10),
        (time(-5), 0..10),
        (Position::Time(middle), 4..10),
        (Position::Latest, 0..0),
        (Position::Sequence(u64::MAX.into()), 0..0),
        (time(i64::MAX), 0..0),
    ] {
        consumer.seek(position).await.unwrap();
        assert_eq!(numbers(&drain(&mut consumer).await), range(expected), "{position:?}");
    }
}

pub async fn nothing_read_ahead_is_delivered_after_a_seek(fixture: &Fixture) {
    let stream = unique_name("stream");
    let receipts = fixture.send_numbers(&stream, 0..5000).await;
    let mut consumer = fixture.reader(&stream, earliest()).await;
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..20 {
        let (target, count) = (random.u32(0..4900), random.u32(0..100));
        consumer.seek(at(&receipts[target as usize])).await.unwrap();
        assert_eq!(
            numbers(&take(&mut consumer, count as usize).await),
            range(target..target + count)
        );
    }
    consumer.seek(Position::Latest).await.unwrap();
    fixture.send_numbers(&stream, 5000..5001).await;
    assert_eq!(numbers(&take(&mut consumer, 1).await), [5000]);
}
