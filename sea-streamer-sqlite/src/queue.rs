//! `balance=messages`: a group's position hands out new messages, and `claims` holds those in hand.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use rusqlite::Connection;
use sea_streamer_types::{
    Message, Result, Sequence, ShardId,
    backend::{Cursor, Queue, Subscription, async_trait},
};

use crate::{
    Sqlite,
    database::Sql,
    group::{expiry, now, plain},
    log::{Shard, number},
    page::Page,
    reader::{READ_BYTES, loss},
    worker::Outcome,
};

/// A claim runs out without any commit to announce it.
const LOOK_FOR_EXPIRED: Duration = Duration::from_millis(250);

type Source = (ShardId, Option<Cursor>);

pub(crate) struct WorkQueue {
    sqlite: Sqlite,
    worker: Arc<Worker>,
    /// Which shard is asked first, so that none is starved.
    turn: AtomicUsize,
}

struct Worker {
    group: String,
    member: String,
    lease: Duration,
}

/// What a shard has for a worker. Ordered so that the highest of all shards decides.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Prospect {
    Finished,
    #[default]
    Wait,
    Work,
}

impl Worker {
    /// The shard, the next sequence to hand out, and the one to stop at.
    fn extent(&self, db: &Connection, (id, end): &Source) -> Outcome<Option<(Shard, i64, i64)>> {
        let Some(shard) = Shard::find(db, id)? else { return Ok(None) };
        let next = db.value(
            "SELECT next FROM positions WHERE shard_id = ? AND group_name = ?",
            (shard.id, &self.group),
        )?;
        Ok(Some((
            shard,
            next.unwrap_or(shard.first),
            end.map_or(shard.next, |end| number(end.next).min(shard.next)),
        )))
    }

    fn expired(
        &self,
        db: &Connection,
        shard: Shard,
        end: i64,
        limit: usize,
    ) -> Outcome<Vec<(i64,)>> {
        let sql = "SELECT sequence FROM claims WHERE shard_id = ? AND group_name = ? AND sequence < ? AND expires <= ?
                   ORDER BY sequence LIMIT ?";
        db.all(sql, (shard.id, &self.group, end, now(), limit as i64))
    }

    fn prospect(&self, db: &Connection, source: &Source) -> Outcome<Prospect> {
        let idle = if source.1.is_some() { Prospect::Finished } else { Prospect::Wait };
        let Some((shard, next, end)) = self.extent(db, source)? else { return Ok(idle) };
        if next < end || !self.expired(db, shard, end, 1)?.is_empty() {
            return Ok(Prospect::Work);
        }
        let sql = "SELECT 1 FROM claims WHERE shard_id = ? AND group_name = ? AND sequence < ? AND member != ?";
        let others_hold = source.1.is_some()
            && db.value::<bool>(sql, (shard.id, &self.group, end, &self.member))?.is_some();
        Ok(if others_hold { Prospect::Wait } else { idle })
    }

    fn claim(
        &self,
        db: &Connection,
        source: &Source,
        limit: usize,
    ) -> Outcome<Vec<Result<Message>>> {
        let Some((shard, next, end)) = self.extent(db, source)? else { return Ok(Vec::new()) };
        let (id, mut found, mut bytes) = (&source.0, Vec::new(), 0);
        for (sequence,) in self.expired(db, shard, end, limit)? {
            match Page::read(db, (&shard, id), sequence..sequence + 1, 1, 1)?.into_messages()?.pop()
            {
                Some(message) => {
                    bytes += message.payload().map_or(0, <[u8]>::len);
                    found.push(Ok(message));
                }
                None => {
                    self.forget(db, shard, sequence)?;
                    // One that is gone from inside the shard was only superseded, by compaction.
                    found.extend(
                        (sequence < shard.first)
                            .then(|| Err(loss(id, "an unacknowledged message was trimmed away"))),
                    );
                }
            }
            if bytes >= READ_BYTES {
                break;
            }
        }
        if found.is_empty() && next < end {
            let sql = "SELECT 1 FROM positions WHERE shard_id = ? AND group_name = ?";
            if db.value::<bool>(sql, (shard.id, &self.group))?.is_none() {
                found.push(Err(loss(id, "the stream was deleted, with any unread messages")));
            }
            if next < shard.first {
                found.push(Err(loss(
                    id,
                    format_args!("{} unread message(s) were trimmed away", shard.first - next),
                )));
            }
            let messages =
                Page::read(db, (&shard, id), next..end, limit, READ_BYTES)?.into_messages()?;
            let next =
                messages.last().map_or(end.max(shard.first), |last| number(last.sequence()) + 1);
            db.run("REPLACE INTO positions VALUES (?, ?, ?, 0)", (shard.id, &self.group, next))?;
            found.extend(messages.into_iter().map(Ok));
        }
        for message in found.iter().flatten() {
            let claim = (
                shard.id,
                &self.group,
                number(message.sequence()),
                &self.member,
                expiry(self.lease),
            );
            db.run("REPLACE INTO claims VALUES (?, ?, ?, ?, ?)", claim)?;
        }
        Ok(found)
    }

    fn forget(&self, db: &Connection, shard: Shard, sequence: i64) -> Outcome<()> {
        let sql = "DELETE FROM claims WHERE shard_id = ? AND group_name = ? AND sequence = ?";
        db.run(sql, (shard.id, &self.group, sequence)).map(drop)
    }

    /// Sets when all of this member's claims in the shard run out.
    fn extend(&self, db: &Connection, shard: Shard, expires: i64) -> Outcome<()> {
        let sql =
            "UPDATE claims SET expires = ? WHERE shard_id = ? AND group_name = ? AND member = ?";
        db.run(sql, (expires, shard.id, &self.group, &self.member)).map(drop)
    }
}

impl WorkQueue {
    pub(crate) fn new(sqlite: Sqlite, subscription: &Subscription) -> Self {
        let Subscription { group, member, .. } = subscription.clone();
        let worker = Arc::new(Worker { group, member, lease: subscription.lease_or_default() });
        Self { sqlite, worker, turn: AtomicUsize::new(0) }
    }
}

fn by_shard(messages: &[(ShardId, Sequence)]) -> HashMap<ShardId, Vec<i64>> {
    let mut sequences: HashMap<_, Vec<_>> = HashMap::new();
    for (shard, sequence) in messages {
        sequences.entry(shard.clone()).or_default().push(number(*sequence));
    }
    sequences
}

#[async_trait]
impl Queue for WorkQueue {
    async fn receive(
        &self,
        shards: &[Source],
        limit: usize,
    ) -> Result<Option<Vec<Result<Message>>>> {
        let mut changes = self.sqlite.database.changes();
        // Looking first spares an idle worker the write lock.
        let worker = self.worker.clone();
        let prospects =
            self.sqlite.read_each(shards, move |db, source| worker.prospect(db, source)).await?;
        let with_work: Vec<_> =
            shards.iter().zip(&prospects).filter(|(_, p)| **p == Prospect::Work).collect();
        match prospects.iter().max().copied().unwrap_or_default() {
            Prospect::Finished => Ok(None),
            Prospect::Wait => {
                _ = tokio::time::timeout(LOOK_FOR_EXPIRED, changes.changed()).await;
                Ok(Some(Vec::new()))
            }
            Prospect::Work => {
                let source = with_work[self.turn.fetch_add(1, Ordering::Relaxed) % with_work.len()]
                    .0
                    .clone();
                let worker = self.worker.clone();
                self.sqlite
                    .database
                    .update(move |db| worker.claim(db, &source, limit))
                    .await
                    .map(Some)
            }
        }
    }

    async fn start_at(&self, positions: &[(ShardId, Cursor)]) -> Result<()> {
        let (sql, worker) =
            ("INSERT OR IGNORE INTO positions VALUES (?, ?, ?, 0)", self.worker.clone());
        let start = move |db: &Connection, shard: Shard, at: &Cursor| {
            db.run(sql, (shard.id, &worker.group, number(at.next)))
        };
        self.sqlite.update_each(positions.to_vec(), start).await.map(drop)
    }

    async fn ack(&self, messages: &[(ShardId, Sequence)]) -> Result<()> {
        let worker = self.worker.clone();
        let ack = move |db: &Connection, shard, sequences: &Vec<i64>| {
            sequences.iter().try_for_each(|&s| worker.forget(db, shard, s))
        };
        self.sqlite.update_each(by_shard(messages), ack).await.map(drop)
    }

    async fn keep(&self, messages: &[(ShardId, Sequence)]) -> Result<()> {
        let worker = self.worker.clone();
        let keep = move |db: &Connection, shard, _: &Vec<i64>| {
            worker.extend(db, shard, expiry(worker.lease))
        };
        self.sqlite.update_each(by_shard(messages), keep).await.map(drop)
    }

    async fn leave(&self, shards: &[ShardId]) -> Result<()> {
        let worker = self.worker.clone();
        self.sqlite
            .update_each(plain(shards), move |db, shard, ()| worker.extend(db, shard, 0))
            .await
            .map(drop)
    }
}
