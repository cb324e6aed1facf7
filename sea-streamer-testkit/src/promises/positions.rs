//! Acknowledgements and stored positions, in both modes that have them.

use futures::FutureExt;

use super::prelude::*;

fn both_modes() -> [(String, ConsumerOptions); 2] {
    [Mode::Resumable, Mode::Balanced].map(|mode| {
        let group = unique_name("group");
        (group.clone(), options().group(group).mode(mode))
    })
}

pub async fn a_restart_delivers_the_first_unacknowledged_message(fixture: &Fixture) {
    let stream = fixture.new_stream(1).await;
    fixture.send_numbers(&stream, 0..10).await;
    for (_, options) in both_modes() {
        let mut consumer = fixture.reader(&stream, options.clone()).await;
        let mut messages = take(&mut consumer, 10).await;
        messages.remove(3);
        fastrand::Rng::with_seed(1).shuffle(&mut messages);
        consumer.ack_all(&messages);
        consumer.close().await.unwrap();

        let mut consumer = fixture.reader(&stream, options.clone().until(Until::End)).await;
        let messages = drain(&mut consumer).await;
        assert_eq!(numbers(&messages), range(3..10));
        consumer.ack_all(&messages);
        consumer.close().await.unwrap();
        assert_eq!(fixture.read_to_end(&stream, options).await, []);
    }
}

pub async fn a_new_group_stores_its_start_before_subscribing_returns(fixture: &Fixture) {
    for (group, options) in both_modes() {
        let stream = fixture.new_stream(2).await;
        fixture.send(&stream, dealt(0..4, 2)).await;
        let options = options.from(Position::Latest).commit_interval(Duration::from_secs(3600));
        let consumer = fixture.reader(&stream, options.clone()).await;
        fixture.send(&stream, dealt(4..6, 2)).await;
        assert_eq!(lag(fixture, &group).await, 2);
        consumer.close().await.unwrap();
        assert_eq!(sorted(numbers(&fixture.read_to_end(&stream, options).await)), [4, 5]);
    }
}

pub async fn acknowledgements_are_committed_in_the_background(fixture: &Fixture) {
    let stream = fixture.new_stream(1).await;
    fixture.send_numbers(&stream, 0..10).await;
    for (group, options) in both_modes() {
        let mut consumer = fixture.reader(&stream, options).await;
        let messages = take(&mut consumer, 10).await;
        consumer.ack_all(&messages[..2]);
        consumer.commit().await.unwrap();
        assert_eq!(lag(fixture, &group).await, 8);

        let acker = consumer.acker();
        tokio::spawn(async move { acker.ack_all(&messages[..7]) });
        eventually(async || lag(fixture, &group).await == 3).await;
    }
}

pub async fn auto_ack_acknowledges_when_more_is_asked_for(fixture: &Fixture) {
    let (stream, group) = (fixture.new_stream(1).await, unique_name("group"));
    fixture.send_numbers(&stream, 0..5).await;
    let mut consumer =
        fixture.reader(&stream, resumable(&group).ack(AckMode::Auto).max_unacked(1)).await;
    for _ in 0..3 {
        soon(consumer.next()).await.unwrap();
    }
    consumer.close().await.unwrap();
    assert_eq!(numbers(&fixture.read_to_end(&stream, resumable(&group)).await), [2, 3, 4]);
}

pub async fn too_many_unacknowledged_messages_stall_the_consumer(fixture: &Fixture) {
    let stream = fixture.new_stream(1).await;
    fixture.send_numbers(&stream, 0..10).await;
    let mut consumer =
        fixture.reader(&stream, resumable(&unique_name("group")).max_unacked(4)).await;
    let (held, acker) = (take(&mut consumer, 4).await, consumer.acker());
    tokio::select! {
        () = fixture.logs("stalled") => assert!(fixture.log().contains("ack=auto")),
        next = consumer.next() => panic!("got {next:?}"),
    }
    // Only the oldest frees anything, because the others must be remembered until it is done.
    acker.ack_all(&held[1..]);
    assert_silent(&mut consumer, MOMENT).await;
    let (next, ()) = tokio::join!(biased; take(&mut consumer, 4), async { acker.ack(&held[0]) });
    assert_eq!(numbers(&next), range(4..8));
}

pub async fn closing_without_any_acknowledgement_warns(fixture: &Fixture) {
    let stream = fixture.new_stream(1).await;
    fixture.send_numbers(&stream, 0..1).await;
    fixture.read_to_end(&stream, options()).await;
    assert!(!fixture.log().contains("without acknowledging"));
    fixture.read_to_end(&stream, resumable(&unique_name("group"))).await;
    assert!(fixture.log().contains("without acknowledging") && fixture.log().contains("ack=auto"));
}

pub async fn a_seek_moves_the_stored_position_and_voids_earlier_acks(fixture: &Fixture) {
    let stream = fixture.new_stream(1).await;
    let receipts = fixture.send_numbers(&stream, 0..10).await;
    for (_, options) in both_modes() {
        let mut consumer = fixture.reader(&stream, options.clone()).await;
        let earlier = take(&mut consumer, 10).await;
        consumer.seek(at(&receipts[2])).await.unwrap();
        let again = take(&mut consumer, 3).await;
        consumer.ack_all(earlier.iter().chain(&again[..1]));
        consumer.close().await.unwrap();
        assert_eq!(numbers(&fixture.read_to_end(&stream, options).await), range(3..10));
    }
}

pub async fn a_reset_under_a_resumable_consumer_is_warned_of(fixture: &Fixture) {
    let (stream, group) = (fixture.new_stream(1).await, unique_name("group"));
    fixture.send_numbers(&stream, 0..3).await;
    let mut consumer = fixture.reader(&stream, resumable(&group)).await;
    let messages = take(&mut consumer, 2).await;
    consumer.ack(&messages[0]);
    consumer.commit().await.unwrap();
    assert!(!fixture.log().contains("before a reset"));
    fixture.reset_group(&group, &[&stream], Position::Latest).await.unwrap();
    consumer.ack(&messages[1]);
    consumer.commit().await.unwrap();
    assert!(fixture.log().contains("before a reset"));
}

pub async fn a_live_member_does_not_bring_a_deleted_stream_back(fixture: &Fixture) {
    let stream = fixture.new_stream(2).await;
    fixture.send(&stream, dealt(0..2, 2)).await;
    let mut consumer =
        fixture.reader(&stream, options().group(unique_name("group")).ack(AckMode::Auto)).await;
    take(&mut consumer, 2).await;
    fixture.delete_stream(&stream).await.unwrap();
    tokio::select! {
        () = fixture.logs("deleted") => {}
        next = soon(consumer.next()) => assert_fails(next, ErrorKind::DataLoss, "deleted"),
    }
    assert!(!matches!(consumer.next().now_or_never(), Some(Ok(_))));
    consumer.close().await.unwrap();
    fixture.create_stream(&stream, StreamOptions::new().shards(2)).await.unwrap();
}
