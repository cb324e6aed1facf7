//! Checks a cursor against the message before it.

use sea_streamer_sql::extent::{Verdict, previous, without_shard};
use sea_streamer_types::{ShardId, backend::Cursor};

use crate::{connection::Connection, failure::Outcome, log::Shard, page::Page};

pub(crate) fn check(
    db: &Connection,
    id: &ShardId,
    shard: Option<&Shard>,
    at: Cursor,
) -> Outcome<Verdict> {
    let Some(shard) = shard else { return Ok(without_shard(at)) };
    let place = previous(at);
    let message = if (shard.first..shard.next).contains(&place) {
        Page::read(db, (shard, id), place..place + 1, 1, 1)?.into_messages()?.pop()
    } else {
        None
    };
    Ok(shard.extent().check(at, message.as_ref()))
}
