//! What a subscription would read, found out before it does.

use sea_streamer::{
    Position, Result, ShardId, Until,
    backend::{Backend, Subscription},
};
use sea_streamer_types::internal::existing_shards;

/// Where it finishes, unless it never does or that time is yet to come.
pub(crate) fn end_of(subscription: &Subscription) -> Option<Position> {
    match subscription.until? {
        Until::Time(time) => time.remaining().is_zero().then_some(Position::Time(time)),
        Until::Sequence(sequence) => Some(Position::Sequence(sequence)),
        _ => Some(Position::Latest),
    }
}

pub(crate) async fn shards_of(
    backend: &dyn Backend,
    subscription: &Subscription,
) -> Result<Vec<ShardId>> {
    let mut shards = existing_shards(backend, subscription).await?;
    let assigned = subscription.assign.as_ref();
    shards.retain(|shard| assigned.is_none_or(|chosen| chosen.contains(&shard.index())));
    Ok(shards)
}
