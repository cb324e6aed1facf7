//! Groups in which each shard has one owner.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::prelude::*;

async fn next_event(consumer: &mut Consumer) -> Event {
    soon(consumer.next_event(100, Duration::ZERO)).await.unwrap().unwrap()
}

/// Waits until a shard is being revoked, with nothing but assignments before.
async fn revoking(consumer: &mut Consumer) -> ShardId {
    loop {
        match next_event(consumer).await {
            Event::Revoking(shard) => return shard,
            event => assert!(matches!(event, Event::Assigned(_)), "{event:?}"),
        }
    }
}

pub async fn shards_move_without_repeats_as_members_come_and_go(fixture: &Fixture) {
    let (stream, group) = (fixture.new_stream(8).await, unique_name("group"));
    let seen = Arc::new(Mutex::new(Vec::new()));
    let join = async || {
        let mut consumer = fixture.reader(&stream, options().group(&group)).await;
        let ((leave, mut told_to_leave), seen) = (oneshot::channel::<()>(), seen.clone());
        let member = tokio::spawn(async move {
            loop {
                let message = tokio::select! {
                    message = consumer.next() => message.unwrap().unwrap(),
                    _ = &mut told_to_leave => return consumer.close().await.unwrap(),
                };
                seen.lock().push(message.clone());
                consumer.ack(&message);
            }
        });
        async move || {
            drop(leave);
            member.await.unwrap();
        }
    };
    let divided = async |expected: &[u32]| {
        let shares = async || {
            let members = fixture.describe_group(&group).await.unwrap().members;
            sorted(members.iter().map(|member| member.shards.len() as u32).collect())
        };
        eventually(async || shares().await == expected).await;
    };

    let mut sent = 0;
    let producer = fixture.writer(&stream).await;
    let traffic = async {
        loop {
            let record = Record::new(sent.to_string()).with_key((sent % 40).to_string());
            let delivery = producer.send(record).await.unwrap();
            sent += 1;
            delivery.await.unwrap();
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    let churn = async {
        let (first, second, third) = (join().await, join().await, join().await);
        divided(&[2, 3, 3]).await;
        first().await;
        divided(&[4, 4]).await;
        second().await;
        divided(&[8]).await;
        third
    };
    let last = tokio::select! { last = churn => last, () = traffic => unreachable!() };
    eventually(async || seen.lock().len() >= sent as usize).await;
    last().await;

    let mut seen = numbers(&seen.lock());
    seen.sort_by_key(|number| number % 40);
    assert_eq!(seen, (0..40).flat_map(|key| (key..sent).step_by(40)).collect::<Vec<_>>());
}

pub async fn a_handover_waits_for_acknowledgements(fixture: &Fixture) {
    let (stream, group) = (fixture.new_stream(2).await, unique_name("group"));
    fixture.send(&stream, dealt(0..2, 2)).await;
    let mut first = fixture.reader(&stream, options().group(&group)).await;
    let held = take(&mut first, 2).await;

    let mut second = fixture.reader(&stream, options().group(&group)).await;
    let moving = revoking(&mut first).await;
    assert_silent(&mut second, 3 * MOMENT).await;
    assert_eq!(second.assignment(), []);

    first.ack_all(&held);
    assert_eq!(next_event(&mut first).await, Event::Revoked(moving.clone()));
    assert_eq!(next_event(&mut second).await, Event::Assigned(moving.clone()));
    fixture.send(&stream, dealt(2..4, 2)).await;
    assert_eq!(numbers(&take(&mut second, 1).await), [2 + moving.index()]);
}

pub async fn an_ack_for_a_shard_that_has_moved_commits_nothing(fixture: &Fixture) {
    let (stream, group) = (fixture.new_stream(2).await, unique_name("group"));
    fixture.send(&stream, dealt(0..2, 2)).await;
    let mut first = fixture.reader(&stream, options().group(&group).handover(MOMENT)).await;
    let held = take(&mut first, 2).await;

    let mut second = fixture.reader(&stream, options().group(&group)).await;
    let repeated = take(&mut second, 1).await;
    assert!(held.contains(&repeated[0]) && fixture.log().contains("handover="));
    first.ack_all(&held);
    second.ack_all(&held);
    first.commit().await.unwrap();
    second.commit().await.unwrap();
    assert_eq!(lag(fixture, &group).await, 1);
}

pub async fn a_slow_member_keeps_its_shards(fixture: &Fixture) {
    let (stream, group) = (fixture.new_stream(2).await, unique_name("group"));
    let options = options().group(&group).lease(SHORT_LEASE);
    let (mut slow, mut other) =
        (fixture.reader(&stream, options.clone()).await, fixture.reader(&stream, options).await);
    eventually(async || slow.assignment().len() == 1 && other.assignment().len() == 1).await;
    fixture.send(&stream, [Record::new("0").with_shard(slow.assignment()[0].index())]).await;

    let held = take(&mut slow, 1).await;
    assert_silent(&mut other, 3 * SHORT_LEASE).await;
    slow.ack_all(&held);
    slow.commit().await.unwrap();
    assert_eq!(lag(fixture, &group).await, 0);
}

pub async fn a_member_without_a_shard_warns(fixture: &Fixture) {
    let (stream, options) = (fixture.new_stream(1).await, options().group(unique_name("group")));
    let _members =
        [fixture.reader(&stream, options.clone()).await, fixture.reader(&stream, options).await];
    fixture.logs("no shard to read").await;
    assert!(fixture.log().contains("more shards") && fixture.log().contains("balance=messages"));
}

pub async fn a_seek_before_any_assignment_takes_effect(fixture: &Fixture) {
    let (stream, group) = (fixture.new_stream(2).await, unique_name("group"));
    fixture.send(&stream, dealt(0..6, 2)).await;
    fixture.reset_group(&group, &[&stream], Position::Latest).await.unwrap();
    let mut consumer = fixture.reader(&stream, options().group(&group).until(Until::End)).await;
    consumer.seek(Position::Earliest).await.unwrap();
    assert_eq!(sorted(numbers(&drain(&mut consumer).await)), range(0..6));
}

pub async fn a_group_finishes_together(fixture: &Fixture) {
    let (stream, group) = (fixture.new_stream(3).await, unique_name("group"));
    // The third shard stays empty.
    fixture.send(&stream, dealt(0..500, 2)).await;
    let options = options().group(&group).until(Until::End).ack(AckMode::Auto);
    let (mut a, mut b) =
        (fixture.reader(&stream, options.clone()).await, fixture.reader(&stream, options).await);
    eventually(async || !a.assignment().is_empty() && !b.assignment().is_empty()).await;
    let (from_a, from_b) = tokio::join!(drain(&mut a), drain(&mut b));
    assert_eq!(sorted(numbers(&[from_a, from_b].concat())), range(0..500));
}

pub async fn a_group_picks_up_a_stream_that_appears_later(fixture: &Fixture) {
    let (old, new) = (fixture.new_stream(1).await, unique_name("stream"));
    let options = options().group(unique_name("group")).from(Position::Latest);
    let mut consumer = fixture.consumer(&[&old, &new], options).await.unwrap();
    fixture.create_stream(&new, StreamOptions::new().shards(3)).await.unwrap();
    fixture.send(&new, dealt(0..6, 3)).await;
    assert_eq!(sorted(numbers(&take(&mut consumer, 6).await)), range(0..6));
}
