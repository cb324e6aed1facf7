//! What a source without replay promises, if it keeps a group's unacknowledged messages.

use super::prelude::*;

pub async fn a_group_resumes_at_its_oldest_unacknowledged_message(fixture: &Fixture) {
    let (stream, group) = (unique_name("stream"), unique_name("group"));
    let mut consumer = fixture.reader(&stream, resumable(&group)).await;
    fixture.send_numbers(&stream, 0..5).await;
    let messages = take(&mut consumer, 5).await;
    consumer.ack_all([&messages[3], &messages[1], &messages[0]]);
    consumer.close().await.unwrap();

    fixture.send_numbers(&stream, 5..6).await;
    let mut consumer = fixture.reader(&stream, resumable(&group)).await;
    assert_eq!(numbers(&take(&mut consumer, 4).await), [2, 3, 4, 5]);
}

pub async fn a_group_has_a_place_of_its_own_in_each_stream(fixture: &Fixture) {
    let ([a, b], group) = (["a", "b"].map(unique_name), unique_name("group"));
    let of_a = fixture.reader(&a, resumable(&group)).await;
    let mut of_b = fixture.reader(&b, resumable(&group)).await;
    fixture.send_numbers(&a, 0..1).await;
    fixture.send_numbers(&b, 1..3).await;
    let first = take(&mut of_b, 1).await;
    of_b.ack_all(&first);
    of_a.close().await.and(of_b.close().await).unwrap();

    let mut of_both = fixture.consumer(&[&b, &a], resumable(&group)).await.unwrap();
    assert_eq!(sorted(numbers(&take(&mut of_both, 2).await)), [0, 2]);
    assert_silent(&mut of_both, MOMENT).await;
}

pub async fn a_later_consumer_of_a_group_fences_the_earlier(fixture: &Fixture) {
    let (stream, group) = (unique_name("stream"), unique_name("group"));
    let mut earlier = fixture.reader(&stream, resumable(&group)).await;
    let mut later = fixture.reader(&stream, resumable(&group)).await;
    assert_fails(soon(earlier.next()).await, ErrorKind::Fenced, "one instance");
    fixture.send_numbers(&stream, 0..1).await;
    assert_eq!(numbers(&take(&mut later, 1).await), [0]);
}

pub async fn without_a_group_nothing_waits_for_acknowledgements(fixture: &Fixture) {
    let stream = unique_name("stream");
    let mut consumer = fixture.reader(&stream, options().max_unacked(2)).await;
    fixture.send_numbers(&stream, 0..100).await;
    assert_eq!(numbers(&take(&mut consumer, 100).await), range(0..100));
}
