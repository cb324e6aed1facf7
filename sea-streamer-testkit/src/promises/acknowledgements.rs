//! What a source without replay promises, if it is told of each message that is done with.

use super::prelude::*;

pub async fn just_the_unacknowledged_messages_come_again(fixture: &Fixture) {
    let (stream, group) = (unique_name("stream"), unique_name("group"));
    let mut consumer = fixture.reader(&stream, resumable(&group)).await;
    fixture.send_numbers(&stream, 0..5).await;
    let messages = take(&mut consumer, 5).await;
    consumer.ack_all([&messages[3], &messages[0], &messages[2]]);
    consumer.close().await.unwrap();

    let mut consumer = fixture.reader(&stream, resumable(&group)).await;
    fixture.send_numbers(&stream, 5..6).await;
    assert_eq!(numbers(&take(&mut consumer, 3).await), [1, 4, 5]);
}

pub async fn auto_ack_leaves_the_last_message_to_come_again(fixture: &Fixture) {
    let (stream, group) = (unique_name("stream"), unique_name("group"));
    let mut consumer = fixture.reader(&stream, resumable(&group).ack(AckMode::Auto)).await;
    fixture.send_numbers(&stream, 0..4).await;
    for number in 0..3 {
        assert_eq!(numbers(&take(&mut consumer, 1).await), [number]);
    }
    consumer.close().await.unwrap();

    let mut consumer = fixture.reader(&stream, resumable(&group)).await;
    assert_eq!(numbers(&take(&mut consumer, 2).await), [2, 3]);
}

pub async fn receiving_waits_for_acknowledgements_even_without_a_group(fixture: &Fixture) {
    let stream = unique_name("stream");
    let mut consumer = fixture.reader(&stream, options().max_unacked(2)).await;
    fixture.send_numbers(&stream, 0..3).await;
    let messages = take(&mut consumer, 2).await;
    assert_silent(&mut consumer, MOMENT).await;
    consumer.ack(&messages[1]);
    assert_eq!(numbers(&take(&mut consumer, 1).await), [2]);
}
