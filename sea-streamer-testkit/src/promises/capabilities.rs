use super::prelude::*;

pub async fn are(fixture: &Fixture, listed: &[Capability]) {
    let can = fixture.capabilities();
    assert_eq!(can, Capabilities::of(listed));
    let stands_alone = |listed: &_| {
        matches!(listed, Capability::Replay | Capability::Acknowledgements | Capability::Sessions)
    };
    let needs: &[_] = match !listed.iter().all(stands_alone) {
        true => &[Capability::Replay, Capability::Shards, Capability::Positions, Capability::Admin],
        false => &[],
    };
    for &needed in needs {
        assert!(can.has(needed), "the tests of {listed:?} also need {needed:?}");
    }
    let (stream, group) = (unique_name("stream"), unique_name("group"));
    let create = |options| fixture.create_stream(&stream, options);

    if !can.has(Capability::Replay) {
        let consumer = fixture.reader(&stream, options()).await;
        assert_fails(consumer.seek(Position::Earliest).await, ErrorKind::Unsupported, "seek");
    }
    if listed.is_empty() {
        fixture.reader(&stream, options().group(&group)).await;
        fixture.logs("stores no positions").await;
    }
    if can.has(Capability::Replay) && !can.has(Capability::WorkQueue) {
        let options = options().group(&group).balance(Balance::Messages);
        assert_fails(
            fixture.consumer(&[&stream], options).await,
            ErrorKind::Unsupported,
            "balance=messages",
        );
    }
    if !can.has(Capability::Transactions) {
        assert_fails(
            fixture.open_task(&group, "task", TaskOptions::new()).await,
            ErrorKind::Unsupported,
            "transactions",
        );
    }
    if !can.has(Capability::Admin) {
        return assert_fails(fixture.list_streams().await, ErrorKind::Unsupported, "administer");
    }
    for (capability, options, words) in [
        (Capability::Compaction, StreamOptions::new().compact(true), "compact"),
        (Capability::Replication, StreamOptions::new().replication(3), "replication"),
        (Capability::RetentionByCount, StreamOptions::new().max_messages(9), "number of messages"),
    ] {
        if !can.has(capability) {
            assert_fails(create(options).await, ErrorKind::Unsupported, words);
        }
    }
}
