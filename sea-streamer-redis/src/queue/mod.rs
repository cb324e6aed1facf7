//! `balance=messages`: `XREADGROUP`, with recovery of the entries that a dead member held.

mod scripts;

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use parking_lot::Mutex;
use sea_streamer_types::{
    ErrorKind, Message, Result, Sequence, ShardId,
    backend::{Cursor, Queue, Subscription, async_trait},
};
use tokio::time::Instant;

use crate::{
    Redis, connection::Connection, entry, extent::id_before, group::entries_read, reply::Reply,
};
use scripts::{GIVE_BACK, KEEP, LEAVE, OTHERS_HOLD, STATUS, TOUCH};

const LONGEST_WAIT: Duration = Duration::from_millis(500);
const WAIT_FOR_OTHERS: Duration = Duration::from_millis(100);
const IDS_PER_COMMAND: usize = 1000;

type Source = (ShardId, Option<Cursor>);

pub(crate) struct WorkQueue {
    redis: Redis,
    group: String,
    member: String,
    lease: Duration,
    progress: Mutex<Progress>,
}

struct Progress {
    /// Absent during a read, so that cancelling one closes the socket that it is blocking.
    idle: Option<Connection>,
    /// Where the search for abandoned entries goes on, in the shards where it is unfinished.
    scans: HashMap<ShardId, Sequence>,
    next_scan: Instant,
    /// Each shard's last ID delivered to the group, as last seen; `None` if its key is gone.
    delivered: HashMap<ShardId, Option<Sequence>>,
    /// The shards in which a possible loss has been warned of.
    doubted: HashSet<ShardId>,
    /// A reply that was lost may have claimed entries, which come back only after a lease.
    in_doubt_until: Instant,
}

impl WorkQueue {
    pub(crate) fn new(redis: Redis, subscription: &Subscription) -> Self {
        let now = Instant::now();
        let progress = Progress {
            idle: None,
            scans: HashMap::new(),
            next_scan: now,
            delivered: HashMap::new(),
            doubted: HashSet::new(),
            in_doubt_until: now,
        };
        Self {
            redis,
            group: subscription.group.clone(),
            member: subscription.member.clone(),
            lease: subscription.lease_or_default(),
            progress: Mutex::new(progress),
        }
    }

    fn script(&self, pipeline: &mut redis::Pipeline, script: &str, shard: &ShardId) {
        pipeline.cmd("EVAL").arg((script, 1, self.redis.key(shard), &self.group, &self.member));
    }

    fn loss(&self, shard: &ShardId, what: String) -> Result<Message> {
        let message = format!("{what} in shard {}", shard.index());
        Err(self
            .redis
            .server
            .address
            .error(ErrorKind::DataLoss, message)
            .with_stream(shard.stream()))
    }

    /// Reports what a reply to `STATUS` says was lost, and remembers where the group stands.
    fn note_status(
        &self,
        shard: &ShardId,
        status: Reply,
        found: &mut Vec<Result<Message>>,
    ) -> Result<()> {
        let mut progress = self.progress.lock();
        if status.is_nil() {
            if progress.delivered.insert(shard.clone(), None) != Some(None) {
                found.push(
                    self.loss(shard, "the stream was deleted, with any unread messages".into()),
                );
            }
            return Ok(());
        }
        let [last, lost, first_kept] = status.tuple()?;
        let last = last.id()?;
        let was_gone = progress.delivered.insert(shard.clone(), Some(last)) == Some(None);
        match (!lost.is_nil()).then(|| lost.number()).transpose()? {
            Some(0) => {}
            Some(lost) => {
                found.push(self.loss(shard, format!("{lost} unread message(s) were trimmed away")))
            }
            None if was_gone => {}
            None => found.push(
                self.loss(shard, format!("group {:?} was deleted, and starts afresh", self.group)),
            ),
        }
        if first_kept.id().is_ok_and(|first| last.successor() < first)
            && progress.doubted.insert(shard.clone())
        {
            tracing::warn!(
                "{shard} was trimmed past group {:?}, so unread messages may be lost",
                self.group
            );
        }
        Ok(())
    }

    /// The shards that exist and may have new entries before their end, with their last ID delivered.
    fn open_shards<'a>(&self, sources: &'a [Source]) -> Vec<(&'a Source, Sequence)> {
        let progress = self.progress.lock();
        let open = |source: &'a Source| {
            let last =
                progress.delivered.get(&source.0).copied().unwrap_or(Some(Sequence::pair(0, 0)))?;
            source.1.is_none_or(|end| last.successor() < end.next).then_some((source, last))
        };
        sources.iter().filter_map(open).collect()
    }

    async fn recover(
        &self,
        connection: &Connection,
        sources: &[Source],
        limit: usize,
        found: &mut Vec<Result<Message>>,
    ) -> Result<()> {
        let mut scans = {
            let mut progress = self.progress.lock();
            if progress.scans.is_empty() && progress.next_scan <= Instant::now() {
                progress
                    .scans
                    .extend(sources.iter().map(|(shard, _)| (shard.clone(), Sequence::pair(0, 0))));
                progress.next_scan = Instant::now() + LONGEST_WAIT.min(self.lease / 4);
            }
            std::mem::take(&mut progress.scans)
        };
        let scanned: Vec<_> =
            sources.iter().filter(|(shard, _)| scans.contains_key(shard)).collect();
        let mut pipeline = redis::pipe();
        for (shard, _) in &scanned {
            pipeline.cmd("XAUTOCLAIM").arg((self.redis.key(shard), &self.group, &self.member));
            pipeline.arg((self.lease.as_millis() as u64, scans[shard].to_string()));
            pipeline.arg(("COUNT", limit.div_ceil(scanned.len())));
        }
        for (source @ (shard, end), reply) in
            scanned.into_iter().zip(connection.run(&pipeline).await?)
        {
            scans.remove(shard);
            if reply.says("NOGROUP") {
                continue;
            }
            let [resume, entries, deleted] = reply.tuple()?;
            let resume = resume.id()?;
            if resume != Sequence::pair(0, 0) && end.is_none_or(|end| resume < end.next) {
                scans.insert(shard.clone(), resume);
            }
            if let deleted @ 1.. = deleted.list()?.len() {
                found.push(
                    self.loss(shard, format!("{deleted} unacknowledged message(s) were removed")),
                );
            }
            self.take(source, entries, found).await?;
        }
        self.progress.lock().scans = scans;
        Ok(())
    }

    /// Checks for loss and reads in one step, because reading past a gap erases its trace. Returns
    /// whether every shard that is open was read.
    async fn claim_new(
        &self,
        connection: &Connection,
        sources: &[Source],
        limit: usize,
        found: &mut Vec<Result<Message>>,
    ) -> Result<bool> {
        let open = self.open_shards(sources);
        let keys: Vec<_> = open.iter().map(|((shard, _), _)| self.redis.key(shard)).collect();
        let mut pipeline = redis::pipe();
        pipeline.cmd("MULTI");
        sources.iter().for_each(|(shard, _)| self.script(&mut pipeline, STATUS, shard));
        if !keys.is_empty() {
            pipeline.cmd("XREADGROUP").arg((
                "GROUP",
                &self.group,
                &self.member,
                "COUNT",
                limit.div_ceil(keys.len()),
            ));
            pipeline.arg("STREAMS").arg(&keys).arg(vec![">"; keys.len()]);
        }
        let queued = connection.run(pipeline.cmd("EXEC")).await?.into_iter().map(Reply::ok);
        let mut replies = queued.collect::<Result<Vec<_>>>()?.pop().unwrap_or_default().list()?;
        for ((shard, _), status) in sources.iter().zip(&mut replies) {
            self.note_status(shard, status, found)?;
        }
        let mut pages = match replies.next() {
            Some(reply) if reply.says("NOGROUP") => return Ok(false),
            Some(reply) => reply.entries_by_key()?,
            None => HashMap::new(),
        };
        for ((source, _), key) in open.iter().zip(&keys) {
            if let Some(entries) = pages.remove(key) {
                self.take(source, entries, found).await?;
            }
        }
        Ok(self.open_shards(sources).len() <= open.len())
    }

    /// Waits for a new entry without claiming it, or for a moment if only others' progress can help.
    async fn wait(&self, connection: &Connection, sources: &[Source]) -> Result<()> {
        let open = self.open_shards(sources);
        if open.iter().all(|((_, end), _)| end.is_some()) {
            tokio::time::sleep(WAIT_FOR_OTHERS).await;
            return Ok(());
        }
        let (keys, ids): (Vec<_>, Vec<_>) =
            open.iter().map(|((shard, _), last)| (self.redis.key(shard), last.to_string())).unzip();
        let wait = ("COUNT", 1, "BLOCK", LONGEST_WAIT.as_millis() as u64, "STREAMS");
        connection
            .run(redis::pipe().cmd("XREAD").arg(wait).arg(keys).arg(ids))
            .await?
            .pop()
            .unwrap_or_default()
            .ok()
            .map(drop)
    }

    /// Keeps the entries before the shard's end, and gives the others back.
    async fn take(
        &self,
        (shard, end): &Source,
        entries: Reply,
        found: &mut Vec<Result<Message>>,
    ) -> Result<()> {
        let mut beyond = Vec::new();
        for entry in entries.list()? {
            match entry::decode(shard, &self.redis.server.options.field, entry) {
                Ok(message) if end.is_some_and(|end| message.sequence() >= end.next) => {
                    beyond.push((shard.clone(), message.sequence()));
                }
                item => found.push(item),
            }
        }
        self.touch(&beyond, GIVE_BACK).await
    }

    async fn touch(&self, messages: &[(ShardId, Sequence)], how: (&str, u8)) -> Result<()> {
        let mut pipeline = redis::pipe();
        for (shard, ids) in by_shard(messages) {
            self.script(&mut pipeline, TOUCH, shard);
            pipeline.arg(how).arg(ids);
        }
        self.redis.control.all_ok(&pipeline).await
    }

    async fn is_finished(&self, sources: &[Source]) -> Result<bool> {
        let mut pipeline = redis::pipe();
        for (shard, end) in sources {
            let Some(end) = end else { return Ok(false) };
            self.script(&mut pipeline, OTHERS_HOLD, shard);
            pipeline.arg(id_before(*end));
        }
        let replies = self.redis.control.run(&pipeline).await?;
        let others_hold = replies.into_iter().any(|reply| reply.number().ok() != Some(0));
        Ok(!sources.is_empty()
            && !others_hold
            && self.progress.lock().in_doubt_until <= Instant::now())
    }

    /// Returns whether the input has ended.
    async fn claim(
        &self,
        sources: &[Source],
        limit: usize,
        found: &mut Vec<Result<Message>>,
    ) -> Result<bool> {
        let idle = self.progress.lock().idle.take().filter(Connection::is_usable);
        let connection = match idle {
            Some(connection) => connection,
            None => self.redis.server.connect().await?,
        };
        self.recover(&connection, sources, limit, found).await?;
        let has_read_all =
            found.is_empty() && self.claim_new(&connection, sources, limit, found).await?;
        let is_dry = has_read_all && found.is_empty();
        let has_ended = is_dry && self.is_finished(sources).await?;
        if is_dry && !has_ended && self.progress.lock().scans.is_empty() {
            self.wait(&connection, sources).await?;
        }
        self.progress.lock().idle = Some(connection);
        Ok(has_ended)
    }
}

fn by_shard(messages: &[(ShardId, Sequence)]) -> Vec<(&ShardId, Vec<String>)> {
    let mut ids: HashMap<&ShardId, Vec<String>> = HashMap::new();
    for (shard, id) in messages {
        ids.entry(shard).or_default().push(id.to_string());
    }
    let chunks = ids
        .iter()
        .flat_map(|(shard, ids)| ids.chunks(IDS_PER_COMMAND).map(|c| (*shard, c.to_vec())));
    chunks.collect()
}

#[async_trait]
impl Queue for WorkQueue {
    async fn receive(
        &self,
        shards: &[Source],
        limit: usize,
    ) -> Result<Option<Vec<Result<Message>>>> {
        let mut found = Vec::new();
        match self.claim(shards, limit, &mut found).await {
            Ok(has_ended) => Ok((!has_ended).then_some(found)),
            Err(error) => {
                self.progress.lock().in_doubt_until =
                    Instant::now() + self.lease + 2 * LONGEST_WAIT;
                if found.is_empty() { Err(error) } else { Ok(Some(found)) }
            }
        }
    }

    async fn start_at(&self, positions: &[(ShardId, Cursor)]) -> Result<()> {
        let mut pipeline = redis::pipe();
        for (shard, cursor) in positions {
            pipeline.cmd("XGROUP").arg((
                "CREATE",
                self.redis.key(shard),
                &self.group,
                id_before(*cursor),
            ));
            pipeline.arg(("MKSTREAM", "ENTRIESREAD", entries_read(*cursor)));
        }
        let replies = self.redis.control.run(&pipeline).await?.into_iter();
        replies.filter(|reply| !reply.says("BUSYGROUP")).try_for_each(|reply| reply.ok().map(drop))
    }

    async fn ack(&self, messages: &[(ShardId, Sequence)]) -> Result<()> {
        let mut pipeline = redis::pipe();
        for (shard, ids) in by_shard(messages) {
            pipeline.cmd("XACK").arg(self.redis.key(shard)).arg(&self.group).arg(ids);
        }
        self.redis.control.all_ok(&pipeline).await
    }

    async fn keep(&self, messages: &[(ShardId, Sequence)]) -> Result<()> {
        self.touch(messages, KEEP).await
    }

    async fn leave(&self, shards: &[ShardId]) -> Result<()> {
        let mut pipeline = redis::pipe();
        shards.iter().for_each(|shard| self.script(&mut pipeline, LEAVE, shard));
        self.redis.control.all_ok(&pipeline).await
    }
}
