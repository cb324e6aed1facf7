//! Members, leases and positions. Every process that shares the file shares the machine's clock.

use std::time::Duration;

use sea_streamer_types::{
    Result, ShardId, Timestamp,
    backend::{Cursor, LeaseStore, async_trait},
};

use crate::{
    Sqlite,
    check::check,
    connection::Connection,
    database::Sql,
    failure::Outcome,
    log::{Shard, number},
};

pub(crate) fn now() -> i64 {
    Timestamp::now().as_millis()
}

pub(crate) fn expiry(lease: Duration) -> i64 {
    now() + lease.as_millis() as i64
}

/// A message that a work queue has handed out, and nobody has acknowledged, is still ahead.
pub(crate) fn position(db: &Connection, group: &str, shard: &ShardId) -> Outcome<Option<Cursor>> {
    let Some(shard) = Shard::find(db, shard)? else { return Ok(None) };
    let sql = "SELECT ifnull((SELECT min(sequence) FROM claims WHERE shard_id = ?1 AND group_name = ?2), next), is_mirror
               FROM positions WHERE shard_id = ?1 AND group_name = ?2";
    Ok(db.all(sql, (shard.id, group))?.pop().map(|(next, mark): (_, i64)| {
        let mut position = shard.cursor(next).mirror(mark > 0);
        position.has_checkpoint = mark > 1;
        position
    }))
}

fn owner(db: &Connection, group: &str, shard: Shard) -> Outcome<Option<String>> {
    db.value(
        "SELECT member FROM leases WHERE shard_id = ? AND group_name = ? AND expires > ?",
        (shard.id, group, now()),
    )
}

impl Sqlite {
    /// Runs `change` on each shard in one transaction. A shard that is gone gives the default.
    pub(crate) async fn update_each<V, T>(
        &self,
        shards: impl IntoIterator<Item = (ShardId, V)>,
        change: impl Fn(&Connection, Shard, &V) -> Outcome<T> + Send + 'static,
    ) -> Result<Vec<T>>
    where
        V: Send + 'static,
        T: Default + Send + 'static,
    {
        let shards: Vec<_> = shards.into_iter().collect();
        if shards.is_empty() {
            return Ok(Vec::new());
        }
        let each = move |db: &Connection| {
            let one = |(id, value): &(_, _)| {
                Shard::find(db, id)?
                    .map_or_else(|| Ok(T::default()), |shard| change(db, shard, value))
            };
            shards.iter().map(one).collect()
        };
        self.database.update(each).await
    }
}

pub(crate) fn plain(shards: &[ShardId]) -> Vec<(ShardId, ())> {
    shards.iter().map(|shard| (shard.clone(), ())).collect()
}

#[async_trait]
impl LeaseStore for Sqlite {
    async fn announce(&self, group: &str, member: &str, text: &str, lease: Duration) -> Result<()> {
        let [group, member, text] = [group, member, text].map(str::to_owned);
        let announce = move |db: &Connection| {
            db.run("DELETE FROM members WHERE group_name = ? AND expires <= ?", (&group, now()))?;
            db.run(
                "REPLACE INTO members VALUES (?, ?, ?, ?)",
                (&group, &member, &text, expiry(lease)),
            )
        };
        self.database.update(announce).await.map(drop)
    }

    async fn withdraw(&self, group: &str, member: &str) -> Result<()> {
        let names = [group, member].map(str::to_owned);
        let sql = "DELETE FROM members WHERE group_name = ? AND member = ?";
        self.database.update(move |db| db.run(sql, names.clone())).await.map(drop)
    }

    async fn members(&self, group: &str) -> Result<Vec<(String, String)>> {
        let (sql, group) = (
            "SELECT member, presence FROM members WHERE group_name = ? AND expires > ?",
            group.to_owned(),
        );
        self.database.read(move |db| db.all(sql, (&group, now()))).await
    }

    async fn owners(&self, group: &str, shards: &[ShardId]) -> Result<Vec<Option<String>>> {
        let group = group.to_owned();
        self.read_each(shards, move |db, id| {
            Shard::find(db, id)?.map_or(Ok(None), |shard| owner(db, &group, shard))
        })
        .await
    }

    async fn hold(
        &self,
        group: &str,
        member: &str,
        shards: &[ShardId],
        lease: Duration,
        acquire: bool,
    ) -> Result<Vec<bool>> {
        let [group, member] = [group, member].map(str::to_owned);
        self.update_each(plain(shards), move |db, shard, ()| {
            let may = owner(db, &group, shard)?.map_or(acquire, |owner| owner == member);
            Ok(may
                && db.run(
                    "REPLACE INTO leases VALUES (?, ?, ?, ?)",
                    (shard.id, &group, &member, expiry(lease)),
                )? > 0)
        })
        .await
    }

    async fn release(&self, group: &str, member: &str, shards: &[ShardId]) -> Result<()> {
        let [group, member] = [group, member].map(str::to_owned);
        let sql = "DELETE FROM leases WHERE shard_id = ? AND group_name = ? AND member = ?";
        self.update_each(plain(shards), move |db, shard, ()| {
            db.run(sql, (shard.id, &group, &member))
        })
        .await
        .map(drop)
    }

    async fn commit(
        &self,
        group: &str,
        holder: Option<&str>,
        positions: &[(ShardId, Cursor)],
    ) -> Result<Vec<bool>> {
        let (group, holder) = (group.to_owned(), holder.map(str::to_owned));
        let positions: Vec<_> =
            positions.iter().map(|position| (position.0.clone(), position.clone())).collect();
        let refused = self.update_each(positions, move |db, shard, (id, at)| {
            let is_refused = owner(db, &group, shard)? != holder;
            // A position in what has been replaced or rolled back would make the next reader skip. This one
            // is about to be told of the loss.
            let is_void = at.has_identity() && check(db, id, Some(&shard), *at)?.1.is_some();
            if !is_refused && !is_void {
                let mark = u8::from(at.is_mirror) + u8::from(at.is_mirror && at.has_checkpoint);
                db.run(
                    "REPLACE INTO positions VALUES (?, ?, ?, ?)",
                    (shard.id, &group, number(at.next), mark),
                )?;
                db.run(
                    "DELETE FROM claims WHERE shard_id = ? AND group_name = ?",
                    (shard.id, &group),
                )?;
            }
            Ok(is_refused)
        });
        Ok(refused.await?.into_iter().map(|is_refused| !is_refused).collect())
    }
}
