//! One function for each promise. [`conformance_tests`](crate::conformance_tests) lists them.
#![allow(missing_docs, reason = "each name is the promise")]

pub mod acknowledgements;
pub mod admin;
pub mod balancing;
pub mod capabilities;
pub mod losses;
pub mod messages;
pub mod positions;
pub mod replay;
pub mod sessions;
pub mod shards;
pub mod transactions;
pub mod work_queue;

mod prelude {
    pub(super) use std::time::Duration;

    pub(super) use sea_streamer_types::*;

    pub(super) use crate::{
        Fixture, eventually,
        fixture::{assert_silent, drain, numbers, range, sorted, take},
        soon, unique_name,
    };

    pub(super) const MOMENT: Duration = Duration::from_millis(300);
    pub(super) const SHORT_LEASE: Duration = Duration::from_secs(3);

    pub(super) fn options() -> ConsumerOptions {
        ConsumerOptions::new()
    }

    pub(super) fn earliest() -> ConsumerOptions {
        options().from(Position::Earliest)
    }

    pub(super) fn resumable(group: &str) -> ConsumerOptions {
        options().group(group).mode(Mode::Resumable)
    }

    pub(super) fn at(receipt: &Receipt) -> Position {
        Position::Sequence(receipt.sequence().expect("a sequence"))
    }

    /// Numbers that go to the shards in turn.
    pub(super) fn dealt(
        numbers: std::ops::Range<u32>,
        shards: u32,
    ) -> impl Iterator<Item = Record> {
        numbers.map(move |number| Record::new(number.to_string()).with_shard(number % shards))
    }

    /// A time after everything sent so far, and not after anything sent from now on.
    pub(super) async fn dividing_time() -> Timestamp {
        let time = Timestamp::from_millis(Timestamp::now().as_millis() + 2);
        eventually(async || Timestamp::now() > time).await;
        time
    }

    pub(super) async fn lag(fixture: &Fixture, group: &str) -> u64 {
        let info = fixture.describe_group(group).await.expect("describe the group");
        info.positions.iter().map(|position| position.lag.expect("a known lag")).sum()
    }

    #[track_caller]
    pub(super) fn assert_fails<T: std::fmt::Debug>(
        result: Result<T>,
        kind: ErrorKind,
        words: &str,
    ) {
        let error = result.expect_err("an error");
        assert_eq!(error.kind(), kind, "{error}");
        assert!(error.to_string().contains(words), "{words:?} is not in: {error}");
    }
}
