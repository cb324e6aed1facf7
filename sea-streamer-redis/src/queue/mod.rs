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
    Redis,
    entry::Entries,
    extent::id_before,
    group::entries_read,
    net::{Link, Watcher},
    wire::{Confirm, Pipeline, Reply},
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
    /// Nothing that is sent here blocks.
    link: Link,
    watcher: tokio::sync::Mutex<Watcher>,
    progress: Mutex<Progress>,
}

struct Progress {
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
            scans: HashMap::new(),
            next_scan: now,
            delivered: HashMap::new(),
            doubted: HashSet::new(),
            in_doubt_until: now,
        };
        Self {
            link: Link::new(redis.server.clone()),
            watcher: Watcher::new(redis.server.clone()).into(),
            redis,
            group: subscription.group.clone(),
            member: subscription.member.clone(),
            lease: subscription.lease_or_default(),
            progress: Mutex::new(progress),
        }
    }

    fn script(&self, pipeline: &mut Pipeline, script: &str, shard: &ShardId) {
        pipeline.eval(script, &[self.redis.key(shard)]).arg((&self.group, &self.member));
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
        let mut pipeline = Pipeline::confirming(Confirm::Reads);
        for (shard, _) in &scanned {
            pipeline.cmd("XAUTOCLAIM").key(&self.redis.key(shard)).arg((&self.group, &self.member));
            pipeline.arg((self.lease.as_millis() as u64, scans[shard].to_string()));
            pipeline.arg(("COUNT", limit.div_ceil(scanned.len())));
        }
        for (source @ (shard, end), reply) in
            scanned.into_iter().zip(self.link.once(pipeline).await?)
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
        sources: &[Source],
        limit: usize,
        found: &mut Vec<Result<Message>>,
    ) -> Result<bool> {
        let open = self.open_shards(sources);
        let is_open: HashSet<_> = open.iter().map(|((shard, _), _)| shard).collect();
        let mut pipeline = Pipeline::confirming(Confirm::Reads);
        for (shard, _) in sources {
            pipeline.transaction(|pipeline| {
                self.script(pipeline, STATUS, shard);
                if is_open.contains(shard) {
                    pipeline.cmd(("XREADGROUP", ("GROUP", &self.group, &self.member)));
                    pipeline.arg(("COUNT", limit.div_ceil(open.len()), "STREAMS"));
                    pipeline.key(&self.redis.key(shard)).arg(">");
                }
            });
        }
        // What one shard has given is claimed, whatever another says.
        let mut outcome = Ok(());
        for (source, reply) in sources.iter().zip(self.link.once(pipeline).await?) {
            let taken = async {
                let mut replies = reply.list()?;
                self.note_status(&source.0, replies.next().unwrap_or_default(), found)?;
                let read = replies.next().filter(|read| !read.says("NOGROUP"));
                for entries in
                    read.map(Reply::entries_by_key).transpose()?.unwrap_or_default().into_values()
                {
                    self.take(source, entries, found).await?;
                }
                Ok(())
            };
            outcome = outcome.and(taken.await);
        }
        outcome.map(|()| {
            self.open_shards(sources).iter().all(|((shard, _), _)| is_open.contains(shard))
        })
    }

    /// Waits for a new entry without claiming it, or for a moment if only others' progress can help.
    async fn wait(&self, sources: &[Source]) -> Result<()> {
        let open = self.open_shards(sources);
        if open.iter().all(|((_, end), _)| end.is_some()) {
            tokio::time::sleep(WAIT_FOR_OTHERS).await;
            return Ok(());
        }
        let lasts = open.iter().map(|((shard, _), last)| (self.redis.key(shard), last.to_string()));
        let (lasts, mut watcher) = (lasts.collect(), self.watcher.lock().await);
        tokio::time::timeout(LONGEST_WAIT, watcher.wait(lasts)).await.unwrap_or(Ok(()))
    }

    /// Keeps the entries before the shard's end, and gives the others back.
    async fn take(
        &self,
        (shard, end): &Source,
        entries: Reply,
        found: &mut Vec<Result<Message>>,
    ) -> Result<()> {
        let mut beyond = Vec::new();
        for entry in Entries::new(shard, &self.redis.server.options.field, entries)? {
            match entry {
                Ok(message) if end.is_some_and(|end| message.sequence() >= end.next) => {
                    beyond.push((shard.clone(), message.sequence()));
                }
                item => found.push(item),
            }
        }
        self.touch(&beyond, GIVE_BACK).await
    }

    async fn touch(&self, messages: &[(ShardId, Sequence)], how: (&str, u32)) -> Result<()> {
        let mut pipeline = Pipeline::new();
        for (shard, ids) in by_shard(messages) {
            self.script(&mut pipeline, TOUCH, shard);
            pipeline.arg(how).arg(ids);
        }
        self.redis.control.all_ok(&pipeline).await
    }

    async fn is_finished(&self, sources: &[Source]) -> Result<bool> {
        let mut pipeline = Pipeline::new();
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
        self.recover(sources, limit, found).await?;
        let has_read_all = found.is_empty() && self.claim_new(sources, limit, found).await?;
        let is_dry = has_read_all && found.is_empty();
        let has_ended = is_dry && self.is_finished(sources).await?;
        if is_dry && !has_ended && self.progress.lock().scans.is_empty() {
            self.wait(sources).await?;
        }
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
        let mut pipeline = Pipeline::confirming(Confirm::Writes);
        for (shard, cursor) in positions {
            pipeline.cmd(("XGROUP", "CREATE")).key(&self.redis.key(shard));
            pipeline.arg((&self.group, id_before(*cursor)));
            pipeline.arg(("MKSTREAM", "ENTRIESREAD", entries_read(*cursor)));
        }
        let replies = self.redis.durable.run(&pipeline).await?.into_iter();
        replies.filter(|reply| !reply.says("BUSYGROUP")).try_for_each(|reply| reply.ok().map(drop))
    }

    async fn ack(&self, messages: &[(ShardId, Sequence)]) -> Result<()> {
        let mut pipeline = Pipeline::new();
        for (shard, ids) in by_shard(messages) {
            pipeline.cmd("XACK").key(&self.redis.key(shard)).arg(&self.group).arg(ids);
        }
        self.redis.control.all_ok(&pipeline).await
    }

    async fn keep(&self, messages: &[(ShardId, Sequence)]) -> Result<()> {
        self.touch(messages, KEEP).await
    }

    async fn leave(&self, shards: &[ShardId]) -> Result<()> {
        let mut pipeline = Pipeline::new();
        shards.iter().for_each(|shard| self.script(&mut pipeline, LEAVE, shard));
        self.redis.control.all_ok(&pipeline).await
    }
}
