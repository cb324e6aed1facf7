//! Members, leases and positions, by the server's clock.

use std::{sync::Arc, time::Duration};

use sea_streamer_sql::extent::{cursor, number};
use sea_streamer_types::{
    Result, ShardId,
    backend::{Cursor, LeaseStore, async_trait},
};

use crate::{connection::Columns, database::Database};

/// The shards that `$1` and `$2` name, as `s`, each with its `place`. One that does not exist is null.
/// The `LIMIT` has each looked up by itself. A plan that was made for a small table would compare all with all.
macro_rules! named_shards {
    () => {
        " unnest($1::text[], $2::int4[]) WITH ORDINALITY AS w (stream_name, shard_number, place)
          LEFT JOIN LATERAL (SELECT * FROM sea_streamer.shards WHERE stream = stream_name AND shard = shard_number LIMIT 1) s ON true "
    };
}
pub(crate) use named_shards;

/// The values for [`named_shards`].
pub(crate) fn names<'a>(
    prefix: &str,
    shards: impl IntoIterator<Item = &'a ShardId>,
) -> (Vec<String>, Vec<i32>) {
    shards
        .into_iter()
        .map(|shard| (format!("{prefix}{}", shard.stream()), shard.index() as i32))
        .unzip()
}

pub(crate) fn millis(duration: Duration) -> i64 {
    duration.as_millis() as i64
}

#[derive(Clone)]
pub(crate) struct Groups {
    pub(crate) database: Arc<Database>,
    /// What comes before the names of streams and groups, to keep captures apart from streams.
    pub(crate) prefix: &'static str,
}

impl Groups {
    fn name(&self, group: &str) -> String {
        format!("{}{group}", self.prefix)
    }

    /// A message that a work queue has handed out, and nobody has acknowledged, is still ahead.
    pub(crate) async fn positions(
        &self,
        group: &str,
        shards: &[ShardId],
    ) -> Result<Vec<Option<Cursor>>> {
        let sql = concat!(
            "SELECT p.cursor, p.mark, t.identity,
                    least(p.next, (SELECT min(sequence) FROM sea_streamer.claims WHERE shard_id = s.id AND group_name = $3))
             FROM",
            named_shards!(),
            "LEFT JOIN sea_streamer.streams t ON t.name = s.stream
             LEFT JOIN sea_streamer.positions p ON p.shard_id = s.id AND p.group_name = $3 ORDER BY place"
        );
        let (streams, indexes) = names(self.prefix, shards);
        let rows = self.database.query(sql, &[&streams, &indexes, &self.name(group)]).await?;
        let position = |row: &tokio_postgres::Row| {
            let Some(next) = row.at(3)? else { return Ok(None) };
            let mark = row.at::<Option<i32>>(1)?.unwrap_or(0);
            let mut position = match row.at::<Option<&str>>(0)? {
                Some(text) => text.parse::<Cursor>()?.mirror(mark > 0),
                None => cursor(next).in_stream(row.at(2)?),
            };
            position.has_checkpoint = mark > 1;
            Ok(Some(position))
        };
        rows.iter().map(position).collect()
    }

    pub(crate) async fn list(&self) -> Result<Vec<String>> {
        let sql = "SELECT DISTINCT group_name FROM sea_streamer.positions WHERE next IS NOT NULL";
        Ok(self.own(self.database.column(sql, &[]).await?))
    }

    /// Those of the stored names that have this prefix and no other, without it.
    pub(crate) fn own<T: From<String>>(&self, names: Vec<String>) -> Vec<T> {
        let own = names.iter().filter_map(|name| name.strip_prefix(self.prefix));
        own.filter(|name| !name.starts_with('\t')).map(|name| name.to_owned().into()).collect()
    }

    pub(crate) async fn delete(&self, group: &str) -> Result<()> {
        let sql = "WITH claims AS (DELETE FROM sea_streamer.claims WHERE group_name = $1),
                        members AS (DELETE FROM sea_streamer.members WHERE group_name = $1)
                   DELETE FROM sea_streamer.positions WHERE group_name = $1";
        self.database.query(sql, &[&self.name(group)]).await.map(drop)
    }
}

#[async_trait]
impl LeaseStore for Groups {
    async fn announce(&self, group: &str, member: &str, text: &str, lease: Duration) -> Result<()> {
        let sql = "WITH dead AS (
                       DELETE FROM sea_streamer.members WHERE group_name = $1 AND member IN (
                           SELECT member FROM sea_streamer.members
                           WHERE group_name = $1 AND member <> $2 AND expires <= now() FOR UPDATE SKIP LOCKED))
                   INSERT INTO sea_streamer.members VALUES ($1, $2, $3, now() + $4::int8 * interval '1 ms')
                   ON CONFLICT (group_name, member) DO UPDATE SET presence = $3, expires = excluded.expires";
        self.database
            .query(sql, &[&self.name(group), &member, &text, &millis(lease)])
            .await
            .map(drop)
    }

    async fn withdraw(&self, group: &str, member: &str) -> Result<()> {
        let sql = "DELETE FROM sea_streamer.members WHERE group_name = $1 AND member = $2";
        self.database.query(sql, &[&self.name(group), &member]).await.map(drop)
    }

    async fn members(&self, group: &str) -> Result<Vec<(String, String)>> {
        let sql = "SELECT member, presence FROM sea_streamer.members WHERE group_name = $1 AND expires > now()";
        let rows = self.database.query(sql, &[&self.name(group)]).await?;
        rows.iter().map(|row| Ok((row.at(0)?, row.at(1)?))).collect()
    }

    async fn owners(&self, group: &str, shards: &[ShardId]) -> Result<Vec<Option<String>>> {
        let sql = concat!(
            "SELECT (SELECT owner FROM sea_streamer.positions WHERE shard_id = s.id AND group_name = $3 AND expires > now()) FROM",
            named_shards!(),
            "ORDER BY place"
        );
        let (streams, indexes) = names(self.prefix, shards);
        self.database.column(sql, &[&streams, &indexes, &self.name(group)]).await
    }

    async fn hold(
        &self,
        group: &str,
        member: &str,
        shards: &[ShardId],
        lease: Duration,
        acquire: bool,
    ) -> Result<Vec<bool>> {
        let sql = concat!(
            "WITH named AS (SELECT s.id, place FROM",
            named_shards!(),
            "), held AS (
                 INSERT INTO sea_streamer.positions AS p (shard_id, group_name, owner, expires)
                 SELECT id, $3, $4, now() + $5::int8 * interval '1 ms' FROM named
                 WHERE $6 AND id IS NOT NULL OR EXISTS (SELECT FROM sea_streamer.positions WHERE shard_id = id AND group_name = $3)
                 ORDER BY id
                 ON CONFLICT (shard_id, group_name) DO UPDATE SET owner = $4, expires = excluded.expires
                 WHERE CASE WHEN p.expires > now() THEN p.owner = $4 ELSE $6 END
                 RETURNING shard_id)
             SELECT coalesce(id IN (SELECT shard_id FROM held), false) FROM named ORDER BY place"
        );
        let ((streams, indexes), group) = (names(self.prefix, shards), self.name(group));
        let values: [&(dyn tokio_postgres::types::ToSql + Sync); 6] =
            [&streams, &indexes, &group, &member, &millis(lease), &acquire];
        self.database.column(sql, &values).await.map_err(retry_if_deleted)
    }

    async fn release(&self, group: &str, member: &str, shards: &[ShardId]) -> Result<()> {
        let sql = concat!(
            "UPDATE sea_streamer.positions SET owner = NULL, expires = '-infinity' WHERE group_name = $3 AND shard_id IN (
                 SELECT shard_id FROM sea_streamer.positions WHERE group_name = $3 AND owner = $4 AND shard_id IN (SELECT s.id FROM",
            named_shards!(),
            ") ORDER BY shard_id FOR NO KEY UPDATE)"
        );
        let (streams, indexes) = names(self.prefix, shards);
        self.database.query(sql, &[&streams, &indexes, &self.name(group), &member]).await.map(drop)
    }

    async fn commit(
        &self,
        group: &str,
        owner: Option<&str>,
        positions: &[(ShardId, Cursor)],
    ) -> Result<Vec<bool>> {
        let sql = concat!(
            "WITH named AS (SELECT s.id, place FROM",
            named_shards!(),
            "), stored AS (
                 INSERT INTO sea_streamer.positions AS p (shard_id, group_name, next, cursor, mark)
                 SELECT id, $3, next, cursor, mark
                 FROM named JOIN unnest($5::int8[], $6::text[], $7::int4[]) WITH ORDINALITY AS v (next, cursor, mark, place) USING (place)
                 WHERE $4::text IS NULL AND id IS NOT NULL
                    OR EXISTS (SELECT FROM sea_streamer.positions WHERE shard_id = id AND group_name = $3)
                 ORDER BY id
                 ON CONFLICT (shard_id, group_name) DO UPDATE SET next = excluded.next, cursor = excluded.cursor, mark = excluded.mark
                 WHERE CASE WHEN p.expires > now() THEN p.owner END IS NOT DISTINCT FROM $4
                 RETURNING shard_id),
             unclaimed AS (DELETE FROM sea_streamer.claims WHERE group_name = $3 AND shard_id IN (SELECT shard_id FROM stored))
             SELECT id IS NULL OR id IN (SELECT shard_id FROM stored) FROM named ORDER BY place"
        );
        let (streams, indexes) = names(self.prefix, positions.iter().map(|(shard, _)| shard));
        let cursors = positions.iter().map(|(_, at)| at);
        let nexts = Vec::from_iter(cursors.clone().map(|at| number(at.next)));
        let texts = Vec::from_iter(cursors.clone().map(Cursor::to_string));
        let mark =
            |at: &Cursor| i32::from(at.is_mirror) + i32::from(at.is_mirror && at.has_checkpoint);
        let (marks, group) = (Vec::from_iter(cursors.map(mark)), self.name(group));
        let values: [&(dyn tokio_postgres::types::ToSql + Sync); 7] =
            [&streams, &indexes, &group, &owner, &nexts, &texts, &marks];
        self.database.column(sql, &values).await.map_err(retry_if_deleted)
    }
}

/// A shard that is deleted during a statement breaks a foreign key, and is simply absent the next time.
pub(crate) fn retry_if_deleted(error: sea_streamer_types::Error) -> sea_streamer_types::Error {
    let is_deleted = crate::failure::code(&error) == Some("23503");
    if is_deleted { error.with_retryable(true) } else { error }
}
