use std::collections::HashMap;

use rusqlite::Connection;
use sea_streamer_types::{
    Error, ErrorKind, Result, ShardId,
    backend::{Fetched, Reader, Want, async_trait},
};

use crate::{
    Sqlite,
    log::{Shard, cursor, number},
    worker::Outcome,
};

const READ_MESSAGES: usize = 2000;
pub(crate) const READ_BYTES: usize = 1 << 20;

pub(crate) struct SqliteReader {
    sqlite: Sqlite,
    /// Each shard's row, which changes if its stream is deleted and made again.
    rows: HashMap<ShardId, i64>,
}

impl SqliteReader {
    pub(crate) fn new(sqlite: Sqlite) -> Self {
        Self { sqlite, rows: HashMap::new() }
    }
}

pub(crate) fn loss(shard: &ShardId, what: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::DataLoss, format!("{what} in shard {}", shard.index()))
        .with_stream(shard.stream())
}

/// Also returns each shard's row.
fn fetch(
    db: &Connection,
    wants: &[(Want, Option<i64>)],
) -> Outcome<(Vec<Fetched>, Vec<Option<i64>>)> {
    let shards =
        wants.iter().map(|(want, _)| Shard::find(db, &want.shard)).collect::<Outcome<Vec<_>>>()?;
    let is_busy = |((want, _), shard): &(&(Want, _), &Option<Shard>)| {
        shard.is_some_and(|s| s.next > number(want.from.next))
    };
    let busy = wants.iter().zip(&shards).filter(is_busy).count().max(1);

    let mut fetched = Vec::new();
    for (index, ((want, known_row), shard)) in wants.iter().zip(&shards).enumerate() {
        let from = number(want.from.next);
        if from == 0 && known_row.is_some() && *known_row != shard.map(|shard| shard.id) {
            tracing::warn!(
                "{} was deleted while being read; any messages unread then are lost",
                want.shard
            );
        }
        let is_same =
            |shard: &Shard| known_row.is_none_or(|row| row == shard.id) && from <= shard.next;
        let Some(shard) = shard.filter(|shard| from == 0 || is_same(shard)) else {
            if from > 0 {
                let error = loss(&want.shard, "the stream was deleted, with any unread messages");
                fetched.push(Fetched::Lost(
                    index,
                    cursor(shard.map_or(0, |shard| shard.first)),
                    error,
                ));
            }
            continue;
        };
        if from < shard.first {
            let error = loss(
                &want.shard,
                format_args!("{} unread message(s) were trimmed away", shard.first - from),
            );
            fetched.push(Fetched::Lost(index, cursor(shard.first), error));
        } else if from < shard.next {
            let messages = shard.read(
                db,
                &want.shard,
                from..shard.next,
                READ_MESSAGES.div_ceil(busy),
                READ_BYTES.div_ceil(busy),
            )?;
            fetched.push(match messages.is_empty() {
                true => Fetched::Skipped(index, cursor(shard.next)),
                false => Fetched::Messages(index, messages),
            });
        }
    }
    Ok((fetched, shards.iter().map(|shard| shard.map(|shard| shard.id)).collect()))
}

#[async_trait]
impl Reader for SqliteReader {
    async fn read(&mut self, wants: &[Want]) -> Result<Vec<Fetched>> {
        let mut changes = self.sqlite.database.changes();
        loop {
            let asked: Vec<_> = wants
                .iter()
                .map(|want| (want.clone(), self.rows.get(&want.shard).copied()))
                .collect();
            let (fetched, rows) = self.sqlite.database.read(move |db| fetch(db, &asked)).await?;
            for (want, row) in wants.iter().zip(rows) {
                match row {
                    Some(row) => self.rows.insert(want.shard.clone(), row),
                    None => self.rows.remove(&want.shard),
                };
            }
            if !fetched.is_empty() || changes.changed().await.is_err() {
                return Ok(fetched);
            }
        }
    }
}
