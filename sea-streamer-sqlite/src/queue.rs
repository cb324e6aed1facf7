//! `balance=messages`: a group's position hands out new messages, and `claims` holds those in hand.

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use sea_streamer_types::{
    Loss, Message, Result, Sequence, ShardId,
    backend::{Address, Cursor, Queue, Subscription, async_trait},
};

use crate::{
    Sqlite,
    connection::Connection,
    database::Sql,
    failure::Outcome,
    group::{expiry, now, plain},
    log::{Shard, number},
    page::Page,
    reader::READ_BYTES,
};

/// A claim runs out without any commit to announce it.
const LOOK_FOR_EXPIRED: Duration = Duration::from_millis(250);

/// It has rows only for messages that were handed out more than once. It is no part of the schema's
/// version, because a program that does not know of it loses nothing but the counts.
const DELIVERIES: &str = "CREATE TABLE IF NOT EXISTS deliveries (
    shard_id INTEGER NOT NULL,
    group_name TEXT NOT NULL,
    sequence INTEGER NOT NULL,
    count INTEGER NOT NULL,
    PRIMARY KEY (shard_id, group_name, sequence)
) WITHOUT ROWID";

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
    address: Arc<Address>,
    /// The shards whose deletion has been reported, until they are back.
    gone: Mutex<HashSet<ShardId>>,
    /// After the newest message that this worker took in each shard. The group's own position goes back
    /// with a restored backup, so only this can tell.
    taken: Mutex<HashMap<ShardId, Cursor>>,
}

/// What a shard has for a worker. Ordered so that the highest of all shards decides.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Prospect {
    Finished,
    #[default]
    Wait,
    Work,
    /// It has been deleted, and this worker has yet to say so.
    Gone,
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

    /// A group has one from its start, so it has none only if the stream or the group was deleted.
    fn has_position(&self, db: &Connection, shard: Shard) -> Outcome<bool> {
        let sql = "SELECT 1 FROM positions WHERE shard_id = ? AND group_name = ?";
        Ok(db.value::<bool>(sql, (shard.id, &self.group))?.is_some())
    }

    fn is_rolled_back(&self, db: &Connection, shard: Shard, id: &ShardId) -> Outcome<bool> {
        let Some(taken) = self.taken.lock().get(id).copied() else { return Ok(false) };
        let next = number(taken.next);
        let last = Page::read(db, (&shard, id), next - 1..next, 1, 1)?.into_messages()?.pop();
        Ok(taken
            .check(Cursor::new(shard.next.unsigned_abs().into(), None), last.as_ref())
            .is_some())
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
        let Some((shard, next, end)) = self.extent(db, source)? else {
            return Ok(if self.gone.lock().contains(&source.0) { idle } else { Prospect::Gone });
        };
        if next < end
            || next > shard.next
            || self.is_rolled_back(db, shard, &source.0)?
            || !self.has_position(db, shard)?
            || !self.expired(db, shard, end, 1)?.is_empty()
        {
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
        let has_position = self.has_position(db, shard)?;
        if self.is_rolled_back(db, shard, id)? && has_position && next <= shard.next {
            self.extend(db, shard, 0)?;
            return Ok(vec![Err(self.address.loss(id, Loss::Truncated))]);
        }
        for (sequence,) in self.expired(db, shard, end, limit)? {
            match Page::read(db, (&shard, id), sequence..sequence + 1, 1, 1)?.into_messages()?.pop()
            {
                Some(message) => {
                    bytes += message.payload().map_or(0, <[u8]>::len);
                    found.push(Ok(
                        message.with_deliveries(self.count_delivery(db, shard, sequence)?)
                    ));
                }
                None => {
                    self.forget(db, shard, sequence)?;
                    // One that is gone from inside the shard was only superseded, by compaction.
                    if sequence < shard.first {
                        found.push(Err(self.address.loss(id, Loss::Trimmed(Some(1)))));
                    }
                }
            }
            if bytes >= READ_BYTES {
                break;
            }
        }
        if !has_position || next > shard.next {
            let sql = "REPLACE INTO positions VALUES (?, ?, ?, 0)";
            db.run(sql, (shard.id, &self.group, shard.first))?;
            let loss = if has_position { Loss::RolledBack } else { Loss::Replaced };
            if !self.gone.lock().remove(id) {
                found.push(Err(self.address.loss(id, loss)));
            }
        } else if found.is_empty() && next < end {
            if next < shard.first {
                let loss = Loss::Trimmed(Some(shard.first.abs_diff(next)));
                found.push(Err(self.address.loss(id, loss)));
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

    /// Counts a delivery after the first, and returns how many that makes.
    fn count_delivery(&self, db: &Connection, shard: Shard, sequence: i64) -> Outcome<u64> {
        db.run(DELIVERIES, [])?;
        let sql = "INSERT INTO deliveries VALUES (?, ?, ?, 2) ON CONFLICT DO UPDATE SET count = count + 1 RETURNING count";
        Ok(db.value::<i64>(sql, (shard.id, &self.group, sequence))?.unwrap_or(2).unsigned_abs())
    }

    fn forget_deliveries(&self, db: &Connection, shard: Shard) -> Outcome<()> {
        db.run(DELIVERIES, [])?;
        let sql = "DELETE FROM deliveries WHERE shard_id = ?1 AND group_name = ?2 AND NOT EXISTS (
                       SELECT 1 FROM claims WHERE shard_id = ?1 AND group_name = ?2 AND sequence = deliveries.sequence)";
        db.run(sql, (shard.id, &self.group)).map(drop)
    }

    fn remember(&self, shard: ShardId, found: &[Result<Message>]) {
        let mut taken = self.taken.lock();
        if found.iter().any(Result::is_err) {
            taken.remove(&shard);
        }
        if let Some(last) = found.iter().flatten().next_back()
            && taken.get(&shard).is_none_or(|taken| taken.next <= last.sequence())
        {
            taken.insert(shard, Cursor::new(last.sequence(), None).past_message(last));
        }
    }

    fn forget(&self, db: &Connection, shard: Shard, sequence: i64) -> Outcome<()> {
        let sql = "DELETE FROM claims WHERE shard_id = ? AND group_name = ? AND sequence = ?";
        db.run(sql, (shard.id, &self.group, sequence)).map(drop)
    }

    /// Another member's claim stays. In a stream that has been replaced, it is on another message.
    fn ack(&self, db: &Connection, shard: Shard, sequence: i64) -> Outcome<()> {
        let sql = "DELETE FROM claims WHERE shard_id = ? AND group_name = ? AND sequence = ? AND member = ?";
        db.run(sql, (shard.id, &self.group, sequence, &self.member)).map(drop)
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
        let (lease, address) = (subscription.lease_or_default(), sqlite.address.clone());
        let worker = Arc::new(Worker {
            group,
            member,
            lease,
            address,
            gone: Mutex::default(),
            taken: Mutex::default(),
        });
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
            Prospect::Gone => {
                let gone = shards.iter().zip(&prospects).filter(|(_, p)| **p == Prospect::Gone);
                let report = |((shard, _), _): (&Source, _)| {
                    self.worker.gone.lock().insert(shard.clone());
                    self.worker.taken.lock().remove(shard);
                    Err(self.worker.address.loss(shard, Loss::Replaced))
                };
                Ok(Some(gone.map(report).collect()))
            }
            Prospect::Wait => {
                _ = tokio::time::timeout(LOOK_FOR_EXPIRED, changes.changed()).await;
                Ok(Some(Vec::new()))
            }
            Prospect::Work => {
                let source = with_work[self.turn.fetch_add(1, Ordering::Relaxed) % with_work.len()]
                    .0
                    .clone();
                let (worker, shard) = (self.worker.clone(), source.0.clone());
                let claim = move |db: &Connection| worker.claim(db, &source, limit);
                let found = self.sqlite.database.update(claim).await?;
                self.worker.remember(shard, &found);
                Ok(Some(found))
            }
        }
    }

    async fn start_at(&self, positions: &[(ShardId, Cursor)]) -> Result<()> {
        let (sql, worker) =
            ("INSERT OR IGNORE INTO positions VALUES (?, ?, ?, 0)", self.worker.clone());
        let start = move |db: &Connection, shard: Shard, at: &Cursor| {
            worker.forget_deliveries(db, shard)?;
            db.run(sql, (shard.id, &worker.group, number(at.next)))
        };
        self.sqlite.update_each(positions.to_vec(), start).await.map(drop)
    }

    async fn ack(&self, messages: &[(ShardId, Sequence)]) -> Result<()> {
        let worker = self.worker.clone();
        let ack = move |db: &Connection, shard, sequences: &Vec<i64>| {
            sequences.iter().try_for_each(|&s| worker.ack(db, shard, s))?;
            worker.forget_deliveries(db, shard)
        };
        self.sqlite.update_each(by_shard(messages), ack).await.map(drop)
    }

    async fn hand_back(&self, shard: &ShardId, sequence: Sequence, delay: Duration) -> Result<()> {
        let sql = "UPDATE claims SET member = '', expires = ? WHERE shard_id = ? AND group_name = ? AND sequence = ? AND member = ?";
        let worker = self.worker.clone();
        let release = move |db: &Connection, shard: Shard, sequence: &i64| {
            db.run(sql, (expiry(delay), shard.id, &worker.group, sequence, &worker.member))
        };
        self.sqlite.update_each([(shard.clone(), number(sequence))], release).await.map(drop)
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
