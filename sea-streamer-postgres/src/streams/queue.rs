//! `balance=messages`: a group's position hands out new messages, and `claims` holds those in hand.
//!
//! A loss is reported first and mended at the next call, so that a lost reply cannot hide it.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use sea_streamer_sql::extent::number;
use sea_streamer_types::{
    Loss, Message, Result, Sequence, ShardId,
    backend::{Cursor, Queue, Subscription, async_trait},
};
use tokio::{sync::Mutex, time::Instant};

use super::{READ_BYTES, listener::Listener, outbox, reader};
use crate::{
    connection::{Columns, Connection},
    database::Database,
    groups::{millis, named_shards, names, retry_if_deleted},
};

type Source = (ShardId, Option<Cursor>);

pub(super) struct WorkQueue {
    database: Arc<Database>,
    group: String,
    member: String,
    lease: Duration,
    worker: Mutex<Worker>,
}

struct Worker {
    listener: Listener,
    /// Which shard is asked first, so that none is starved.
    turn: usize,
    /// The shards whose deletion has been reported, until they are back.
    gone: HashSet<ShardId>,
    /// After the newest message that this worker took in each shard. The group's own position goes back
    /// with a restored backup, so only this can tell.
    taken: HashMap<ShardId, Cursor>,
    /// Shards whose loss has been reported.
    to_mend: Vec<Standing>,
    /// Until then, it may hold claims whose reply was lost.
    in_doubt_until: Instant,
}

/// Where the group stands in a shard that exists.
#[derive(Clone, Copy)]
struct Standing {
    id: i64,
    first: i64,
    next: i64,
    /// A group has one from its start, so it has none only if the stream or the group was deleted.
    position: Option<i64>,
    has_expired_claims: bool,
    trimmed_claims: i64,
    others_hold: bool,
}

impl Standing {
    fn loss(&self) -> Option<Loss> {
        let Some(position) = self.position else { return Some(Loss::Replaced) };
        let trimmed = (self.first - position).max(0) + self.trimmed_claims;
        match position > self.next {
            true => Some(Loss::RolledBack),
            false => (trimmed > 0).then_some(Loss::Trimmed(Some(trimmed.unsigned_abs()))),
        }
    }
}

fn stop_of((_, end): &Source) -> i64 {
    end.map_or(i64::MAX, |end| number(end.next))
}

impl WorkQueue {
    pub(super) fn new(database: Arc<Database>, subscription: &Subscription) -> Self {
        let worker = Worker {
            listener: Listener::new(database.clone()),
            turn: 0,
            gone: HashSet::new(),
            taken: HashMap::new(),
            to_mend: Vec::new(),
            in_doubt_until: Instant::now(),
        };
        let Subscription { group, member, .. } = subscription.clone();
        Self {
            database,
            group,
            member,
            lease: subscription.lease_or_default(),
            worker: Mutex::new(worker),
        }
    }

    async fn standings(
        &self,
        connection: &Connection,
        sources: &[Source],
    ) -> Result<Vec<Option<Standing>>> {
        let sql = concat!(
            "SELECT s.id, s.first, s.next, p.next, c.* FROM",
            named_shards!(),
            "LEFT JOIN sea_streamer.positions p ON p.shard_id = s.id AND p.group_name = $3,
             LATERAL (SELECT count(*) FILTER (WHERE expires <= now()) > 0,
                             count(*) FILTER (WHERE expires <= now() AND sequence < s.first),
                             count(*) FILTER (WHERE member <> $4) > 0
                      FROM sea_streamer.claims WHERE shard_id = s.id AND group_name = $3 AND sequence < ($5::int8[])[place]) c
             ORDER BY place"
        );
        let (streams, indexes) = names("", sources.iter().map(|(shard, _)| shard));
        let stops = Vec::from_iter(sources.iter().map(stop_of));
        let standing = |row: &tokio_postgres::Row| {
            let Some(id) = row.at(0)? else { return Ok(None) };
            Ok(Some(Standing {
                id,
                first: row.at(1)?,
                next: row.at(2)?,
                position: row.at(3)?,
                has_expired_claims: row.at(4)?,
                trimmed_claims: row.at(5)?,
                others_hold: row.at(6)?,
            }))
        };
        let rows =
            connection.query(sql, &[&streams, &indexes, &self.group, &self.member, &stops]).await?;
        rows.iter().map(standing).collect()
    }

    /// Moves the group to the beginning that the report was about, unless another worker has moved it on.
    async fn mend(&self, worker: &mut Worker) -> Result<()> {
        let sql = "WITH forgotten AS (
                       DELETE FROM sea_streamer.claims WHERE shard_id = $1 AND group_name = $2 AND sequence < $3 AND expires <= now())
                   INSERT INTO sea_streamer.positions AS p (shard_id, group_name, next)
                   SELECT id, $2, $3 FROM sea_streamer.shards WHERE id = $1
                   ON CONFLICT (shard_id, group_name) DO UPDATE SET next = $3, cursor = NULL
                   WHERE p.next IS NULL OR p.next < $3 OR p.next = $4 AND $4 > $5::int8";
        while let Some(it) = worker.to_mend.last().copied() {
            let mended = self
                .database
                .query(sql, &[&it.id, &self.group, &it.first, &it.position, &it.next])
                .await;
            mended.map_err(retry_if_deleted)?;
            worker.to_mend.pop();
        }
        Ok(())
    }

    fn losses(
        &self,
        worker: &mut Worker,
        sources: &[Source],
        standings: &[Option<Standing>],
    ) -> Vec<Result<Message>> {
        let mut losses = Vec::new();
        for ((shard, _), standing) in sources.iter().zip(standings) {
            let loss = match standing {
                None => worker.gone.insert(shard.clone()).then_some(Loss::Replaced),
                Some(standing) => {
                    worker.to_mend.extend(standing.loss().map(|_| *standing));
                    let was_reported = worker.gone.remove(shard);
                    standing.loss().filter(|loss| *loss != Loss::Replaced || !was_reported)
                }
            };
            if let Some(loss) = loss {
                worker.taken.remove(shard);
                losses.push(Err(self.database.address().loss(shard, loss)));
            }
        }
        losses
    }

    async fn claim(
        &self,
        (worker, connection): (&mut Worker, &Connection),
        (source, id): (&Source, i64),
        limit: usize,
    ) -> Result<Vec<Result<Message>>> {
        let shard = &source.0;
        if let Some(&taken) = worker.taken.get(shard)
            && reader::check(connection, &[(shard.clone(), taken)])
                .await?
                .iter()
                .any(|(_, loss)| loss.is_some())
        {
            self.expire(std::slice::from_ref(shard)).await?;
            worker.taken.remove(shard);
            return Ok(vec![Err(self.database.address().loss(shard, Loss::Truncated))]);
        }
        let sql = "SELECT times_delivered, (message).sequence, (message).timestamp, (message).key, (message).headers, (message).payload
                   FROM sea_streamer.claim($1, $2, $3, $4, $5, $6, $7)";
        let (lease, stop, count) = (millis(self.lease), stop_of(source), limit as i64);
        let rows = connection
            .query(sql, &[&id, &self.group, &self.member, &lease, &stop, &count, &READ_BYTES])
            .await;
        let rows = rows.inspect_err(|_| worker.in_doubt_until = Instant::now() + self.lease)?;
        let message = |row| {
            Ok(reader::message_of(shard, row)?.with_deliveries(row.at::<i64>(0)?.unsigned_abs()))
        };
        let messages = rows.iter().map(message).collect::<Result<Vec<_>>>()?;
        if let Some(last) = messages.last()
            && worker.taken.get(shard).is_none_or(|taken| taken.next <= last.sequence())
        {
            worker
                .taken
                .insert(shard.clone(), Cursor::new(last.sequence(), None).past_message(last));
        }
        Ok(messages.into_iter().map(Ok).collect())
    }

    /// Lets all of this member's claims in these shards run out.
    async fn expire(&self, shards: &[ShardId]) -> Result<()> {
        let sql = concat!(
            "UPDATE sea_streamer.claims SET expires = '-infinity'
             WHERE group_name = $3 AND member = $4 AND shard_id = ANY (ARRAY(SELECT s.id FROM",
            named_shards!(),
            "))"
        );
        let (streams, indexes) = names("", shards);
        self.database.query(sql, &[&streams, &indexes, &self.group, &self.member]).await.map(drop)
    }

    /// Runs a statement that ends in [`own_claims`], and takes `delay` as `$6`.
    async fn change_claims(
        &self,
        sql: &str,
        messages: &[(ShardId, Sequence)],
        delay: Duration,
    ) -> Result<()> {
        if messages.is_empty() {
            return Ok(());
        }
        let (streams, indexes) = names("", messages.iter().map(|(shard, _)| shard));
        let sequences = Vec::from_iter(messages.iter().map(|(_, sequence)| number(*sequence)));
        let delay = millis(delay);
        self.database
            .query(sql, &[&streams, &indexes, &self.group, &self.member, &sequences, &delay])
            .await
            .map(drop)
    }
}

/// Another member's claim stays. In a stream that has been replaced, it is on another message.
/// Each is looked up by its whole key, since a join that was planned for an empty table takes quadratic time.
macro_rules! own_claims {
    () => {
        concat!(
            " WHERE member = $4 AND $6::int8 >= 0 AND ctid = ANY (ARRAY(
                 SELECT (SELECT ctid FROM sea_streamer.claims WHERE shard_id = s.id AND group_name = $3 AND sequence = ($5::int8[])[place]) FROM",
            named_shards!(),
            "))"
        )
    };
}

#[async_trait]
impl Queue for WorkQueue {
    async fn receive(
        &self,
        sources: &[Source],
        limit: usize,
    ) -> Result<Option<Vec<Result<Message>>>> {
        let worker = &mut *self.worker.lock().await;
        self.mend(worker).await?;
        let (streams, _) = names("", sources.iter().map(|(shard, _)| shard));
        let connection = worker.listener.watch(&streams).await?;
        outbox::drain_a_page(&self.database, &streams).await?;
        let standings = self.standings(&connection, sources).await?;
        let losses = self.losses(worker, sources, &standings);
        if !worker.to_mend.is_empty() || !losses.is_empty() {
            return Ok(Some(losses));
        }
        let present =
            || sources.iter().zip(&standings).filter_map(|(source, it)| Some((source, (*it)?)));
        let has_work = |(source, it): &(&Source, Standing)| {
            it.has_expired_claims || it.position < Some(it.next.min(stop_of(source)))
        };
        let with_work = Vec::from_iter(present().filter(has_work));
        if !with_work.is_empty() {
            worker.turn = worker.turn.wrapping_add(1);
            worker.listener.found_something();
            let (source, standing) = with_work[worker.turn % with_work.len()];
            return self.claim((worker, &connection), (source, standing.id), limit).await.map(Some);
        }
        let has_ends = !sources.is_empty() && sources.iter().all(|(_, end)| end.is_some());
        if has_ends
            && !present().any(|(_, it)| it.others_hold)
            && Instant::now() >= worker.in_doubt_until
        {
            return Ok(None);
        }
        worker.listener.wait().await;
        Ok(Some(Vec::new()))
    }

    async fn start_at(&self, positions: &[(ShardId, Cursor)]) -> Result<()> {
        let sql = concat!(
            "INSERT INTO sea_streamer.positions AS p (shard_id, group_name, next) SELECT s.id, $3, ($4::int8[])[place] FROM",
            named_shards!(),
            "WHERE s.id IS NOT NULL ORDER BY s.id
             ON CONFLICT (shard_id, group_name) DO UPDATE SET next = excluded.next WHERE p.next IS NULL"
        );
        let (streams, indexes) = names("", positions.iter().map(|(shard, _)| shard));
        let nexts = Vec::from_iter(positions.iter().map(|(_, at)| number(at.next)));
        let started = self.database.query(sql, &[&streams, &indexes, &self.group, &nexts]).await;
        started.map(drop).map_err(retry_if_deleted)
    }

    async fn ack(&self, messages: &[(ShardId, Sequence)]) -> Result<()> {
        let sql = concat!("DELETE FROM sea_streamer.claims", own_claims!());
        self.change_claims(sql, messages, Duration::ZERO).await
    }

    async fn keep(&self, messages: &[(ShardId, Sequence)]) -> Result<()> {
        let sql = concat!(
            "UPDATE sea_streamer.claims SET expires = now() + $6::int8 * interval '1 ms'",
            own_claims!()
        );
        self.change_claims(sql, messages, self.lease).await
    }

    async fn hand_back(&self, shard: &ShardId, sequence: Sequence, delay: Duration) -> Result<()> {
        let sql = concat!(
            "UPDATE sea_streamer.claims SET member = '', expires = now() + $6::int8 * interval '1 ms'",
            own_claims!()
        );
        self.change_claims(sql, &[(shard.clone(), sequence)], delay).await
    }

    async fn leave(&self, shards: &[ShardId]) -> Result<()> {
        self.mend(&mut *self.worker.lock().await).await?;
        self.expire(shards).await
    }
}
