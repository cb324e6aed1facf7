use super::prelude::*;

pub async fn a_stream_is_created_listed_described_and_deleted(fixture: &Fixture) {
    let stream = unique_name("stream");
    let wanted =
        StreamOptions::new().shards(3).max_age(Duration::from_secs(3600)).max_bytes(1 << 30);
    let listed = async || {
        fixture.list_streams().await.unwrap().into_iter().filter(|s| s.starts_with(&stream)).count()
    };
    fixture.create_stream(&stream, wanted.clone()).await.unwrap();
    assert_fails(
        fixture.create_stream(&stream, StreamOptions::new()).await,
        ErrorKind::AlreadyExists,
        &stream,
    );
    assert_eq!(listed().await, 1);

    let receipts = fixture.send(&stream, dealt(0..5, 2)).await;
    let mut info = fixture.describe_stream(&stream).await.unwrap();
    info.options.replication = None;
    assert_eq!(info.options, wanted);
    assert_eq!(info.shards.iter().map(|shard| shard.messages).collect::<Vec<_>>(), [3, 2, 0]);
    assert_eq!(Some(info.shards[1].first), receipts[1].sequence());

    fixture.delete_stream(&stream).await.unwrap();
    assert_eq!(listed().await, 0);
    assert_fails(fixture.describe_stream(&stream).await, ErrorKind::NotFound, &stream);
    assert_fails(fixture.delete_stream(&stream).await, ErrorKind::NotFound, &stream);
    assert_fails(
        fixture.create_stream(&stream, wanted.shards(0)).await,
        ErrorKind::Config,
        "shards",
    );
}

pub async fn trimming_unread_messages_is_reported_once(fixture: &Fixture) {
    for (kept_from, left) in [(Some(7), 7..10), (None, 0..0)] {
        let (stream, group) = (fixture.new_stream(1).await, unique_name("group"));
        let receipts = fixture.send_numbers(&stream, 0..10).await;
        fixture.reset_group(&group, &[&stream], at(&receipts[2])).await.unwrap();
        fixture
            .trim_stream(&stream, kept_from.map_or(Position::Latest, |n| at(&receipts[n])))
            .await
            .unwrap();

        let mut consumer = fixture.reader(&stream, resumable(&group).until(Until::End)).await;
        assert_fails(soon(consumer.next()).await, ErrorKind::DataLoss, &stream);
        let messages = drain(&mut consumer).await;
        assert_eq!(numbers(&messages), range(left));
        consumer.ack_all(&messages);
        consumer.close().await.unwrap();
        assert_eq!(fixture.read_to_end(&stream, resumable(&group)).await, []);
    }
}

pub async fn trimming_read_messages_is_not_reported(fixture: &Fixture) {
    let (stream, group) = (fixture.new_stream(1).await, unique_name("group"));
    fixture.send_numbers(&stream, 0..4).await;
    let mut consumer = fixture.reader(&stream, resumable(&group)).await;
    let messages = take(&mut consumer, 4).await;
    consumer.ack_all(&messages);
    consumer.close().await.unwrap();

    fixture.trim_stream(&stream, Position::Latest).await.unwrap();
    dividing_time().await;
    fixture.send_numbers(&stream, 4..6).await;
    assert_eq!(numbers(&fixture.read_to_end(&stream, resumable(&group)).await), [4, 5]);
    assert_eq!(
        numbers(&fixture.read_to_end(&stream, options().from(Position::Sequence(0.into()))).await),
        [4, 5]
    );
    assert!(!fixture.log().contains("lost"), "{}", fixture.log());
}

pub async fn a_group_is_listed_described_reset_and_deleted(fixture: &Fixture) {
    let (stream, group) = (fixture.new_stream(2).await, unique_name("group"));
    fixture.send(&stream, dealt(0..4, 2)).await;
    let time = dividing_time().await;
    fixture.send(&stream, dealt(4..6, 2)).await;
    assert_fails(fixture.describe_group(&group).await, ErrorKind::NotFound, &group);

    let consumer = fixture.reader(&stream, options().group(&group)).await;
    let info = fixture.describe_group(&group).await.unwrap();
    assert_eq!(
        info.members.iter().map(|member| &member.shards).collect::<Vec<_>>(),
        [&consumer.assignment()]
    );
    assert_eq!(
        info.positions.iter().map(|position| position.lag).collect::<Vec<_>>(),
        [Some(3); 2]
    );
    assert!(fixture.list_groups().await.unwrap().contains(&group));
    assert_fails(
        fixture.reset_group(&group, &[], Position::Latest).await,
        ErrorKind::GroupInUse,
        "live members",
    );
    assert_fails(fixture.delete_group(&group).await, ErrorKind::GroupInUse, "live members");
    consumer.close().await.unwrap();

    fixture.reset_group(&group, &[], Position::Time(time)).await.unwrap();
    assert_eq!(lag(fixture, &group).await, 2);
    assert_eq!(
        sorted(numbers(&fixture.read_to_end(&stream, options().group(&group)).await)),
        [4, 5]
    );
    fixture.delete_group(&group).await.unwrap();
    assert!(!fixture.list_groups().await.unwrap().contains(&group));
    assert_fails(fixture.delete_group(&group).await, ErrorKind::NotFound, &group);
}

pub async fn retention_keeps_the_newest_messages(fixture: &Fixture) {
    let kept = async |options: StreamOptions, count| {
        let stream = unique_name("stream");
        fixture.create_stream(&stream, options).await.unwrap();
        fixture.send_numbers(&stream, 0..count).await;
        numbers(&fixture.read_to_end(&stream, super::prelude::options()).await)
    };
    assert_eq!(kept(StreamOptions::new().max_messages(10), 50).await, range(40..50));

    let newest = kept(StreamOptions::new().max_bytes(20_000), 20_000).await;
    assert!((1..5000).contains(&newest.len()), "{} were kept", newest.len());
    assert_eq!(newest, range(20_000 - newest.len() as u32..20_000));

    let stream = unique_name("stream");
    fixture.create_stream(&stream, StreamOptions::new().max_age(MOMENT)).await.unwrap();
    fixture.send_numbers(&stream, 0..1).await;
    eventually(async || {
        fixture.send_numbers(&stream, 1..2).await;
        !numbers(&fixture.read_to_end(&stream, options()).await).contains(&0)
    })
    .await;
}

pub async fn compaction_is_recorded_with_the_stream(fixture: &Fixture) {
    let stream = unique_name("stream");
    fixture.create_stream(&stream, StreamOptions::new().compact(true)).await.unwrap();
    assert!(fixture.describe_stream(&stream).await.unwrap().options.compact);
}

pub async fn replication_is_recorded_or_refused(fixture: &Fixture) {
    let stream = unique_name("stream");
    let too_many = fixture.create_stream(&stream, StreamOptions::new().replication(1000)).await;
    assert_fails(too_many, ErrorKind::Config, "replication");
    fixture.create_stream(&stream, StreamOptions::new().replication(1)).await.unwrap();
    assert_eq!(fixture.describe_stream(&stream).await.unwrap().options.replication, Some(1));
}
