//! What a backend owes its readers when a stream or a position is no longer what it was.

use sea_streamer_types::{
    backend::{Change, Cursor, Fetched, Membership, Want},
    internal::subscription,
};

use super::prelude::*;

/// Receives `count` messages, which must all come after a report of a loss.
async fn take_after_a_loss(consumer: &mut Consumer, stream: &str, count: usize) -> Vec<Message> {
    assert_fails(soon(consumer.next()).await, ErrorKind::DataLoss, stream);
    let mut messages = Vec::new();
    while messages.len() < count {
        match soon(consumer.next()).await {
            Ok(message) => messages.push(message.expect("more messages")),
            // The deletion and the new stream may each be seen by itself.
            Err(error) => {
                assert!(error.kind() == ErrorKind::DataLoss && messages.is_empty(), "{error}")
            }
        }
    }
    messages
}

pub async fn a_stream_replaced_under_a_reader_is_reported_and_read_whole(fixture: &Fixture) {
    let modes =
        [earliest(), resumable(&unique_name("group")), options().group(unique_name("group"))];
    for (options, new) in modes.iter().flat_map(|options| [(options, 10..18), (options, 10..12)]) {
        let stream = fixture.new_stream(1).await;
        fixture.send_numbers(&stream, 0..5).await;
        let mut consumer = fixture.reader(&stream, options.clone()).await;
        let old = take(&mut consumer, 5).await;
        consumer.ack_all(&old);

        // A paused shard is not read, so its reader sees only the new stream.
        consumer.pause_shard(old[0].shard_id()).unwrap();
        fixture.delete_stream(&stream).await.unwrap();
        fixture.create_stream(&stream, StreamOptions::new().shards(1)).await.unwrap();
        fixture.send_numbers(&stream, new.clone()).await;
        consumer.resume();
        let messages = take_after_a_loss(&mut consumer, &stream, new.len()).await;
        assert_eq!(numbers(&messages), range(new));
    }
}

pub async fn a_checkpoint_from_a_replaced_stream_is_reported(fixture: &Fixture) {
    let stream = fixture.new_stream(1).await;
    fixture.send_numbers(&stream, 0..5).await;
    let last = fixture.read_to_end(&stream, options()).await.remove(4);
    let checkpoint = Cursor::after(&last).to_string();

    fixture.delete_stream(&stream).await.unwrap();
    fixture.create_stream(&stream, StreamOptions::new().shards(1)).await.unwrap();
    fixture.send_numbers(&stream, 10..15).await;
    let mut consumer = fixture.reader(&stream, options().until(Until::End)).await;
    consumer.resume_at(last.shard_id(), Some(checkpoint.parse().unwrap()));
    assert_eq!(numbers(&take_after_a_loss(&mut consumer, &stream, 5).await), range(10..15));
}

pub async fn a_position_past_the_end_is_reported_and_skips_nothing_later(fixture: &Fixture) {
    for mode in [Mode::Resumable, Mode::Balanced] {
        let (stream, group) = (fixture.new_stream(1).await, unique_name("group"));
        let last = fixture.send_numbers(&stream, 0..3).await[2].sequence().expect("a sequence");
        let beyond = match last.as_u64() {
            Some(_) => Sequence::new(100),
            None => Sequence::pair(last.parts().0 + 86_400_000, 0),
        };
        let position = [(ShardId::new(stream.as_str(), 0), Cursor::new(beyond, None))];
        fixture.backend().store_positions(&group, &position).await.unwrap();

        let options = options().group(&group).mode(mode).ack(AckMode::Auto);
        let mut consumer = fixture.reader(&stream, options.clone().until(Until::End)).await;
        assert_fails(soon(consumer.next()).await, ErrorKind::DataLoss, &stream);
        drain(&mut consumer).await;
        consumer.close().await.unwrap();
        fixture.send_numbers(&stream, 3..5).await;
        assert_eq!(numbers(&fixture.read_to_end(&stream, options).await), [3, 4]);
    }
}

pub async fn a_mirror_remembers_that_it_has_had_a_checkpoint(fixture: &Fixture) {
    let (stream, group) = (fixture.new_stream(1).await, unique_name("group"));
    fixture.send_numbers(&stream, 0..2).await;
    let shard = ShardId::new(stream.as_str(), 0);
    for has_checkpoint in [false, true] {
        let mut consumer = fixture.reader(&stream, resumable(&group).mirror(true)).await;
        assert_eq!(consumer.position(&shard).map(|at| at.has_checkpoint), Some(has_checkpoint));
        let messages = take(&mut consumer, 1).await;
        consumer.ack_all(&messages);
        consumer.close().await.unwrap();
    }
}

async fn assigned(member: &mut dyn Membership, count: usize) -> Vec<ShardId> {
    let mut shards = Vec::new();
    while shards.len() < count {
        match soon(member.changed()).await.unwrap() {
            Change::Assigned(more) => shards.extend(more),
            other => panic!("expected an assignment, got {other:?}"),
        }
    }
    shards
}

/// This goes past the consumer, which would not even try such a commit.
pub async fn only_the_owner_of_a_shard_can_commit_in_it(fixture: &Fixture) {
    let (stream, group, backend) =
        (fixture.new_stream(2).await, unique_name("group"), fixture.backend());
    fixture.send(&stream, dealt(0..2, 2)).await;
    let shards = [0, 1].map(|index| ShardId::new(stream.as_str(), index));
    let join = async || {
        let wanted = subscription(&*backend, &stream, options().group(&group)).unwrap();
        let mut member = backend.join(&wanted).await.unwrap();
        member.offer(&shards).await.unwrap();
        member
    };
    let mut first = join().await;
    assigned(&mut *first, 2).await;
    let mut second = join().await;
    let Change::Revoking(moving) = soon(first.changed()).await.unwrap() else {
        panic!("nothing is revoked")
    };
    first.release(&moving).await.unwrap();
    assert_eq!(assigned(&mut *second, 1).await, moving);

    let at =
        async |position| [(moving[0].clone(), backend.locate(&moving, position).await.unwrap()[0])];
    let (start, end) = (at(Position::Earliest).await, at(Position::Latest).await);
    // A commit may have to wait for the rebalance to end.
    eventually(async || second.commit(&start).await.is_ok_and(|is_stored| is_stored)).await;
    assert!(!first.commit(&end).await.unwrap());
    assert_fails(backend.store_positions(&group, &end).await, ErrorKind::GroupInUse, &group);
    assert_eq!(
        backend.positions(&group, &moving).await.unwrap()[0].map(|at| at.next),
        Some(start[0].1.next)
    );
    first.leave().await.unwrap();
    second.leave().await.unwrap();

    let Some(leases) = backend.leases() else { return };
    let hold = async |member, lease, acquire| {
        leases.hold(&group, member, &moving, lease, acquire).await.unwrap()
    };
    let commit = async |owner, position| leases.commit(&group, owner, position).await.unwrap();
    assert_eq!(hold("frozen", MOMENT, true).await, [true]);
    eventually(async || hold("successor", crate::PATIENCE, true).await == [true]).await;
    leases.release(&group, "frozen", &moving).await.unwrap();
    assert_eq!(
        [hold("frozen", MOMENT, false).await, hold("frozen", MOMENT, true).await],
        [[false]; 2]
    );
    assert_eq!([commit(Some("frozen"), &end).await, commit(None, &end).await], [[false]; 2]);
    assert_eq!(lag(fixture, &group).await, 1);
    assert_eq!(commit(Some("successor"), &end).await, [true]);
    assert_eq!(lag(fixture, &group).await, 0);
}

pub async fn a_read_is_bounded_in_bytes(fixture: &Fixture) {
    const LARGE: usize = 512 << 10;
    let (stream, backend) = (unique_name("stream"), fixture.backend());
    fixture.send_numbers(&stream, 0..2000).await;
    fixture.send(&stream, std::iter::repeat_n(Record::new(vec![b'x'; LARGE]), 40)).await;

    let wanted = subscription(&*backend, &stream, options()).unwrap();
    backend.shard_counts(&wanted.streams, None).await.unwrap();
    let shard = [ShardId::new(stream.as_str(), 0)];
    let mut from = backend.locate(&shard, Position::Earliest).await.unwrap()[0];
    let (mut reader, mut count) = (backend.reader(&wanted).await.unwrap(), 0);
    while count < 2040 {
        let mut bytes = 0;
        for fetched in soon(reader.read(&[Want::new(shard[0].clone(), from, None)])).await.unwrap()
        {
            match fetched {
                Fetched::Messages(_, messages) => {
                    bytes += messages.iter().map(Message::size).sum::<usize>();
                    (from, count) = (from.past_all(&messages), count + messages.len());
                }
                Fetched::Skipped(_, to) => from = from.skip_to(to),
                other => panic!("nothing was lost, but {other:?}"),
            }
        }
        assert!(bytes <= 17 * LARGE, "one read gave {bytes} bytes");
    }
}
