//! Whether a cursor still belongs to its shard, which may have been made again or restored from a backup.

use rusqlite::Connection;
use sea_streamer_types::{Loss, ShardId, backend::Cursor};

use crate::{
    failure::Outcome,
    log::{Shard, cursor, number},
    page::Page,
};

/// Where to go on, and why if that is another place. A cursor that passes gains the evidence that it lacked.
pub(crate) fn check(
    db: &Connection,
    id: &ShardId,
    shard: Option<&Shard>,
    at: Cursor,
) -> Outcome<(Cursor, Option<Loss>)> {
    let next = number(at.next);
    let Some(shard) = shard else { return Ok(without_shard(at)) };
    let place = at.previous().map_or(next - 1, number);
    let previous = if (shard.first..shard.next).contains(&place) {
        Page::read(db, (shard, id), place..place + 1, 1, 1)?.into_messages()?.pop()
    } else {
        None
    };
    if let Some(loss) = at.check(shard.cursor(shard.next), previous.as_ref()) {
        return Ok((shard.cursor(shard.first), Some(loss)));
    }
    let known = match previous.filter(|_| at.previous().is_none()) {
        Some(previous) => shard.cursor(place).past_message(&previous),
        None => shard.cursor(next),
    };
    Ok((at.skip_to(known), None))
}

/// [`check`] for a shard that does not exist.
pub(crate) fn without_shard(at: Cursor) -> (Cursor, Option<Loss>) {
    let has_existed = at.has_identity() || number(at.next) > 0;
    (cursor(0), has_existed.then_some(Loss::Replaced))
}
