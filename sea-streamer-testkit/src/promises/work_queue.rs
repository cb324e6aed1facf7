//! `balance=messages`.

use super::prelude::*;

fn worker(group: &str) -> ConsumerOptions {
    options().group(group).balance(Balance::Messages)
}

pub async fn workers_share_one_shard_and_each_message_is_done_once(fixture: &Fixture) {
    let (stream, group) = (fixture.new_stream(1).await, unique_name("group"));
    fixture.send_numbers(&stream, 0..2000).await;
    let options = worker(&group).until(Until::End).ack(AckMode::Auto);
    let (mut a, mut b) =
        (fixture.reader(&stream, options.clone()).await, fixture.reader(&stream, options).await);
    let firsts = [take(&mut a, 1).await, take(&mut b, 1).await].concat();
    let (from_a, from_b) = tokio::join!(drain(&mut a), drain(&mut b));
    assert_eq!(sorted(numbers(&[firsts, from_a, from_b].concat())), range(0..2000));
    assert_fails(a.seek(Position::Earliest).await, ErrorKind::Unsupported, "reset the group");
}

pub async fn what_a_leaving_worker_holds_goes_to_another(fixture: &Fixture) {
    let (stream, group) = (fixture.new_stream(1).await, unique_name("group"));
    fixture.send_numbers(&stream, 0..10).await;
    let options = worker(&group).lease(Duration::from_secs(3600));
    let mut first = fixture.reader(&stream, options.clone()).await;
    let mut messages = take(&mut first, 10).await;
    messages.remove(3);
    first.ack_all(&messages);
    first.close().await.unwrap();
    assert_eq!(numbers(&fixture.read_to_end(&stream, options).await), [3]);
}

pub async fn a_slow_worker_keeps_its_message(fixture: &Fixture) {
    let (stream, group) = (fixture.new_stream(1).await, unique_name("group"));
    fixture.send_numbers(&stream, 0..1).await;
    let options = worker(&group).lease(SHORT_LEASE);
    let mut slow = fixture.reader(&stream, options.clone()).await;
    let held = take(&mut slow, 1).await;
    assert_silent(&mut fixture.reader(&stream, options).await, 3 * SHORT_LEASE).await;
    assert_eq!(lag(fixture, &group).await, 1);
    slow.ack_all(&held);
    slow.commit().await.unwrap();
    assert_eq!(lag(fixture, &group).await, 0);
}

pub async fn a_work_queue_finishes_at_its_end(fixture: &Fixture) {
    let (stream, group) = (fixture.new_stream(3).await, unique_name("group"));
    fixture.send(&stream, dealt(0..10, 2)).await;
    let mut consumer = fixture.reader(&stream, worker(&group).until(Until::End)).await;
    fixture.send(&stream, dealt(10..20, 3)).await;
    let mut messages = take(&mut consumer, 9).await;
    messages.extend(drain(&mut consumer).await);
    assert_eq!(sorted(numbers(&messages)), range(0..10));
    consumer.ack_all(&messages);
    consumer.close().await.unwrap();
    assert_eq!(sorted(numbers(&fixture.read_to_end(&stream, worker(&group)).await)), range(10..20));
}

pub async fn the_two_kinds_of_balancing_do_not_mix_but_follow_each_other(fixture: &Fixture) {
    let (stream, group) = (fixture.new_stream(1).await, unique_name("group"));
    fixture.send_numbers(&stream, 0..6).await;
    let mut consumer = fixture.reader(&stream, worker(&group)).await;
    let messages = take(&mut consumer, 4).await;
    consumer.ack_all(&messages[..2]);
    assert_fails(
        fixture.consumer(&[&stream], options().group(&group)).await,
        ErrorKind::GroupInUse,
        "balance=messages",
    );
    consumer.close().await.unwrap();

    let mut consumer = fixture.reader(&stream, options().group(&group)).await;
    let messages = take(&mut consumer, 3).await;
    assert_eq!(numbers(&messages), [2, 3, 4]);
    consumer.ack_all(&messages);
    consumer.close().await.unwrap();
    assert_eq!(numbers(&fixture.read_to_end(&stream, worker(&group)).await), [5]);
}

pub async fn a_work_queue_reports_trimmed_messages(fixture: &Fixture) {
    let (stream, group) = (fixture.new_stream(1).await, unique_name("group"));
    let receipts = fixture.send_numbers(&stream, 0..6).await;
    let mut consumer = fixture.reader(&stream, worker(&group).until(Until::End)).await;
    fixture.trim_stream(&stream, at(&receipts[4])).await.unwrap();
    assert_fails(soon(consumer.next()).await, ErrorKind::DataLoss, "4 unread");
    assert_eq!(numbers(&drain(&mut consumer).await), [4, 5]);
}

pub async fn a_work_queue_takes_nothing_that_arrives_after_its_time(fixture: &Fixture) {
    let stream = fixture.new_stream(1).await;
    let (producer, end) =
        (fixture.writer(&stream).await, Timestamp::from_millis(Timestamp::now().as_millis() + 550));
    let mut consumer =
        fixture.reader(&stream, worker(&unique_name("group")).until(Until::Time(end))).await;
    let late = async {
        tokio::time::sleep(end.remaining() + Duration::from_millis(2)).await;
        producer.send("late").await.unwrap().await.unwrap();
    };
    assert_eq!(tokio::join!(drain(&mut consumer), late).0, []);
}

pub async fn a_work_queue_reports_a_deleted_stream(fixture: &Fixture) {
    let stream = fixture.new_stream(1).await;
    let mut consumer = fixture.reader(&stream, worker(&unique_name("group"))).await;
    fixture.send_numbers(&stream, 0..3).await;
    fixture.delete_stream(&stream).await.unwrap();
    fixture.send_numbers(&stream, 3..4).await;
    assert_fails(soon(consumer.next()).await, ErrorKind::DataLoss, "deleted");
    assert_eq!(numbers(&take(&mut consumer, 1).await), [3]);
}
