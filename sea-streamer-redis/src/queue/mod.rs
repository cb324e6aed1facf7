//! `balance=messages`: `XREADGROUP`, with recovery of the entries that a dead member held.

mod scripts;
mod seen;
mod status;

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use parking_lot::Mutex;
use scripts::{GIVE_BACK, HAND_BACK, KEEP, LEAVE, OTHERS_HOLD, RECOVER, SAVE_COUNT, STATUS};
use sea_streamer_types::{
    Message, Result, Sequence, ShardId,
    backend::{Cursor, Queue, Subscription, async_trait},
};
use seen::Seen;
use tokio::time::Instant;

use crate::{
    Redis,
    entry::Entries,
    extent::{ORIGIN, id_before},
    group::entries_read,
    net::{Link, Watcher},
    page::{LONGEST_PAGE, PageSize, READ_BYTES, mean_weight},
    wire::{Confirm, Pipeline, Refusal, Reply},
};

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
    seen: HashMap<ShardId, Seen>,
    /// The most entries to claim at once.
    page: PageSize,
    /// A reply that was lost may have claimed entries, which come back only after a lease.
    in_doubt_until: Instant,
    may_have_missed_a_reply: bool,
    /// The shards whose losses have been returned, and are still on record.
    reported: HashSet<ShardId>,
}

impl WorkQueue {
    pub(crate) fn new(redis: Redis, subscription: &Subscription) -> Self {
        let now = Instant::now();
        let progress = Progress {
            scans: HashMap::new(),
            next_scan: now,
            seen: HashMap::new(),
            page: PageSize::new(LONGEST_PAGE),
            in_doubt_until: now,
            may_have_missed_a_reply: true,
            reported: HashSet::new(),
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

    /// The shards that exist and may have new entries before their end, with their last ID delivered.
    fn open_shards<'a>(&self, sources: &'a [Source]) -> Vec<(&'a Source, Sequence)> {
        let open = |source: &'a Source| {
            let last = self.seen(&source.0).delivered?;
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
        let (scanned, starts): (Vec<_>, Vec<_>) = {
            let mut progress = self.progress.lock();
            if progress.scans.is_empty() && progress.next_scan <= Instant::now() {
                progress.scans.extend(sources.iter().map(|(shard, _)| (shard.clone(), ORIGIN)));
                progress.next_scan = Instant::now() + LONGEST_WAIT.min(self.lease / 4);
            }
            let at_once = progress.page.shards();
            let due = sources.iter().filter_map(|s| Some((s, progress.scans.remove(&s.0)?)));
            due.take(at_once).unzip()
        };
        let mut pipeline = Pipeline::confirming(Confirm::Reads).sieved();
        for ((shard, _), start) in scanned.iter().zip(starts) {
            self.script(&mut pipeline, RECOVER, shard);
            pipeline.arg((self.lease.as_millis() as u64, start.to_string()));
            pipeline.arg((limit.div_ceil(scanned.len()), READ_BYTES / scanned.len()));
        }
        // What one shard has given is claimed, whatever another says.
        let mut outcome = Ok(());
        for (source @ (shard, end), reply) in
            scanned.into_iter().zip(self.link.once(pipeline).await?)
        {
            let taken = async {
                let [resume, entries, gone, counts] = reply.tuple()?;
                if let Ok(resume) = resume.id()
                    && end.is_none_or(|end| resume < end.next)
                {
                    self.scan_from(shard, resume);
                }
                found.extend(self.unacknowledged(shard, gone.number()?));
                let counts = counts.list()?.map(Reply::number).collect::<Result<Vec<_>>>()?;
                self.take(source, entries, counts.into_iter(), found).await
            };
            outcome = outcome.and(taken.await);
        }
        outcome
    }

    fn scan_from(&self, shard: &ShardId, id: Sequence) {
        let mut progress = self.progress.lock();
        let start = progress.scans.entry(shard.clone()).or_insert(id);
        *start = id.min(*start);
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
        let mut pipeline = Pipeline::confirming(Confirm::Reads).sieved();
        for (shard, _) in sources {
            let Seen { delivered, taken, .. } = self.seen(shard);
            let text = |id: Option<Sequence>| id.map(|id| id.to_string()).unwrap_or_default();
            pipeline.transaction(|pipeline| {
                self.script(pipeline, &STATUS, shard);
                pipeline.arg(text(taken.and_then(Cursor::previous)));
                if is_open.contains(shard) {
                    pipeline.cmd(("XREADGROUP", ("GROUP", &self.group, &self.member)));
                    pipeline.arg(("COUNT", limit.div_ceil(open.len()), "STREAMS"));
                    pipeline.key(&self.redis.key(shard)).arg(">");
                    self.script(pipeline, &SAVE_COUNT, shard);
                    pipeline.arg(text(delivered));
                }
            });
        }
        // What one shard has given is claimed, whatever another says.
        let mut outcome = Ok(());
        for (source, reply) in sources.iter().zip(self.link.once(pipeline).await?) {
            let taken = async {
                let mut replies = reply.list()?;
                let loss = self.note_status(&source.0, replies.next().unwrap_or_default()).await?;
                found.extend(loss.map(Err));
                let read =
                    replies.next().filter(|read| !read.is_refused(Refusal::is_missing_group));
                for entries in
                    read.map(Reply::entries_by_key).transpose()?.unwrap_or_default().into_values()
                {
                    self.take(source, entries, std::iter::repeat(1), found).await?;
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

    /// Keeps the entries before the shard's end. It gives the others back, and those that did not fit
    /// into the reply, which the next scan then starts with. `counts` are the entries' delivery counts.
    async fn take(
        &self,
        (shard, end): &Source,
        entries: Reply,
        mut counts: impl Iterator<Item = u64> + Clone + Send + Sync + 'static,
        found: &mut Vec<Result<Message>>,
    ) -> Result<()> {
        let is_beyond = |id: Sequence| end.is_some_and(|end| id >= end.next);
        let (mut unwanted, earlier) = (Vec::new(), found.len());
        let mut entries = Entries::new(shard, &self.redis.server.options.field, entries)?
            .keeping(self.redis.keeps_entries, counts.clone());
        for entry in entries.by_ref() {
            let count = counts.next().unwrap_or(1);
            match entry.map(|message| message.with_deliveries(count)) {
                Ok(message) if is_beyond(message.sequence()) => {
                    unwanted.push((shard.clone(), message.sequence()));
                }
                item => found.push(item),
            }
        }
        if let Some(last) = found[earlier..].iter().flatten().next_back()
            && let Some(seen) = self.progress.lock().seen.get_mut(shard)
            && seen.taken.is_none_or(|taken| taken.next <= last.sequence())
        {
            seen.taken = Some(Cursor::new(last.sequence(), None).past_message(last));
        }
        if let Some(first) = entries.hollow_ids().next() {
            self.progress.lock().page.overflowed();
            if !is_beyond(first) {
                self.scan_from(shard, first);
            }
            unwanted.extend(entries.hollow_ids().map(|id| (shard.clone(), id)));
        }
        let gone = self.touch(&unwanted, GIVE_BACK).await?;
        found.extend(self.unacknowledged(shard, gone));
        Ok(())
    }

    /// Runs a script on these messages, and adds up its results.
    async fn touch(&self, messages: &[(ShardId, Sequence)], script: &str) -> Result<u64> {
        let mut pipeline = Pipeline::new();
        for (shard, ids) in by_shard(messages) {
            self.script(&mut pipeline, script, shard);
            pipeline.arg(ids);
        }
        self.redis.control.run(&pipeline).await?.into_iter().map(Reply::number).sum()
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
        let limit = limit.min(self.progress.lock().page.get());
        self.settle_losses().await?;
        self.recall_losses(sources, found).await?;
        self.check_new_shards(sources, found).await?;
        self.recover(sources, limit, found).await?;
        let has_read_all = found.is_empty() && self.claim_new(sources, limit, found).await?;
        let is_dry = {
            let mut progress = self.progress.lock();
            progress.page.fit(mean_weight(found.iter().flatten()));
            has_read_all && found.is_empty() && progress.scans.is_empty()
        };
        let has_ended = is_dry && self.is_finished(sources).await?;
        if is_dry && !has_ended {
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
        let claimed = self.claim(shards, limit, &mut found).await;
        let mut progress = self.progress.lock();
        let losses = found.iter().filter_map(|item| item.as_ref().err()?.loss());
        progress.reported.extend(losses.map(|(shard, _)| shard.clone()));
        match claimed {
            Ok(has_ended) => Ok((!has_ended).then_some(found)),
            Err(error) => {
                progress.in_doubt_until = Instant::now() + self.lease + 2 * LONGEST_WAIT;
                progress.may_have_missed_a_reply = true;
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
        replies
            .filter(|reply| !reply.is_refused(|it| it.code() == "BUSYGROUP"))
            .try_for_each(|reply| reply.ok().map(drop))
    }

    async fn ack(&self, messages: &[(ShardId, Sequence)]) -> Result<()> {
        let mut pipeline = Pipeline::new();
        for (shard, ids) in by_shard(messages) {
            pipeline.cmd("XACK").key(&self.redis.key(shard)).arg(&self.group).arg(ids);
        }
        self.redis.control.all_ok(&pipeline).await
    }

    async fn hand_back(&self, shard: &ShardId, sequence: Sequence, delay: Duration) -> Result<()> {
        let mut pipeline = Pipeline::new();
        self.script(&mut pipeline, HAND_BACK, shard);
        pipeline.arg((sequence.to_string(), delay.as_millis() as u64));
        // An entry that has been trimmed is on record as lost, which the next claim then finds.
        if self.redis.control.one(&pipeline).await?.number()? > 0 {
            self.progress.lock().may_have_missed_a_reply = true;
        }
        Ok(())
    }

    async fn keep(&self, messages: &[(ShardId, Sequence)]) -> Result<()> {
        self.touch(messages, KEEP).await.map(drop)
    }

    async fn leave(&self, shards: &[ShardId]) -> Result<()> {
        self.settle_losses().await?;
        let mut pipeline = Pipeline::new();
        shards.iter().for_each(|shard| self.script(&mut pipeline, LEAVE, shard));
        self.redis.control.all_ok(&pipeline).await
    }
}
