//! The partitions that one client fetches. Polls never block: the client wakes the task when it has
//! something.

use std::{
    cell::Cell,
    collections::{HashMap, HashSet},
    pin::Pin,
    sync::Arc,
    time::Duration,
};

use bytes::BytesMut;
use rdkafka::{
    consumer::Consumer,
    error::{KafkaError, RDKafkaErrorCode as Code},
};
use sea_streamer_types::{
    ErrorKind, Message, Result, ShardId, StreamName,
    backend::{Cursor, Fetched, Want},
    internal::Threads,
};

use crate::{
    client::{Fetcher, threads},
    error::{is_unknown_topic, kind},
    ffi,
    inbox::{Failure, Inbox, Raw},
    offsets::{cursor, list_at, list_of},
    seam::{Finding, Seam},
};

const READ_MESSAGES: usize = 1000;
const READ_BYTES: usize = 1 << 20;

type Call<T> = Pin<Box<dyn Future<Output = Result<T>> + Send>>;

pub(crate) struct Assignment {
    pub(crate) fetcher: Arc<Fetcher>,
    inbox: Arc<Inbox>,
    running: HashMap<StreamName, HashMap<u32, Partition>>,
    /// A change of assignment that must finish before the next poll, even if a read is cancelled.
    /// It gives the partitions that it has started.
    reassigning: Option<Call<Vec<ShardId>>>,
    /// Nobody waits for the leaders to wake, and one that is down would hold a thread for long.
    waker: Threads,
    waking: Option<Call<()>>,
    /// The partitions that have stopped, or do not lead up to their cursors, until that is looked into.
    pub(crate) suspects: HashSet<ShardId>,
    arena: BytesMut,
    /// The next read likely begins with as many messages of one partition.
    last_run: usize,
    keeps_provenance: bool,
}

struct Partition {
    want: usize,
    /// What the client delivers next. `None` forces a fresh assignment.
    next: Option<Cursor>,
    /// What has yet to be compared before any message is delivered.
    seam: Option<Seam>,
    has_yielded: bool,
    /// The client's position can be left over from an earlier assignment.
    has_own_position: bool,
}

impl Assignment {
    pub(crate) fn new(fetcher: Arc<Fetcher>, keeps_provenance: bool) -> Result<Self> {
        Ok(Self {
            inbox: Arc::new(Inbox::new(fetcher.clone())),
            fetcher,
            running: HashMap::new(),
            reassigning: None,
            waker: threads(1)?,
            waking: None,
            suspects: HashSet::new(),
            arena: BytesMut::new(),
            last_run: 0,
            keeps_provenance,
        })
    }

    fn partition(&mut self, topic: &str, index: u32) -> Option<&mut Partition> {
        self.running.get_mut(topic)?.get_mut(&index)
    }

    fn partitions(&mut self) -> impl Iterator<Item = &mut Partition> {
        self.running.values_mut().flat_map(HashMap::values_mut)
    }

    /// Has the shard fetched anew, from the message before its cursor.
    pub(crate) fn restart(&mut self, shard: &ShardId) {
        if let Some(partition) = self.partition(shard.stream(), shard.index()) {
            partition.next = None;
        }
    }

    /// Restarts each partition of which anything may have been fetched. Returns whether there was one.
    pub(crate) fn restart_begun(&mut self) -> bool {
        let has_queued = !self.inbox.is_empty() || ffi::has_events(self.fetcher.client.client());
        let begun = self.partitions().filter(|partition| partition.has_yielded || has_queued);
        begun.map(|partition| partition.next = None).count() > 0
    }

    /// Suspects the shards that have not yielded the message before their cursor.
    pub(crate) fn suspect_unconfirmed(&mut self, wants: &[Want]) {
        let is_unconfirmed = |partition: &&mut Partition| {
            partition.seam.as_ref().is_some_and(|seam| seam.finish() != Finding::Intact)
        };
        let shards = self.partitions().filter(is_unconfirmed).map(|p| wants[p.want].shard.clone());
        let shards: Vec<_> = shards.collect();
        self.suspects.extend(shards);
    }

    /// Makes the client fetch just those wanted shards that exist. A seek is a new assignment with its
    /// offset, because librdkafka's own seek fails until a partition is being fetched.
    pub(crate) async fn follow(
        &mut self,
        wants: &[Want],
        exists: impl Fn(&ShardId) -> bool,
        seam_before: impl Fn(&Want) -> Option<Seam>,
    ) -> Result<()> {
        self.finish_reassigning().await?;
        self.partitions().for_each(|partition| partition.want = usize::MAX);
        let mut new = Vec::new();
        for (index, want) in wants.iter().enumerate() {
            match self.partition(want.shard.stream(), want.shard.index()) {
                Some(partition) if partition.next == Some(want.from) => partition.want = index,
                _ if exists(&want.shard) => new.push(index),
                _ => {}
            }
        }
        let mut stop = Vec::new();
        for (topic, partitions) in &mut self.running {
            let unwanted = partitions.extract_if(|_, partition| partition.want == usize::MAX);
            stop.extend(unwanted.map(|(index, _)| ShardId::new(topic, index)));
        }
        if stop.is_empty() && new.is_empty() {
            return Ok(());
        }
        let mut start = Vec::new();
        for want in new {
            let (Want { shard, from, .. }, seam) = (&wants[want], seam_before(&wants[want]));
            let first = seam.as_ref().map_or(from.next, |seam| seam.previous);
            start.push((shard.clone(), Cursor::new(first, None)));
            let next = Some(*from);
            let partition =
                Partition { want, next, seam, has_yielded: false, has_own_position: false };
            let topic = self.running.entry(shard.stream().clone()).or_default();
            topic.insert(shard.index(), partition);
        }
        let (fetcher, inbox) = (self.fetcher.clone(), self.inbox.clone());
        self.reassigning = Some(Box::pin(self.fetcher.config.blocking(move || {
            let stopped = fetcher.client.incremental_unassign(&list_of(&stop));
            start.iter().for_each(|(shard, _)| inbox.divert(shard));
            let started =
                stopped.and_then(|()| fetcher.client.incremental_assign(&list_at(&start)));
            started.map_err(|error| {
                fetcher.config.failure("assign partitions", error).with_retryable(false)
            })?;
            // Stopping undoes the diversion, and is sure to be done only now.
            start.iter().for_each(|(shard, _)| inbox.divert(shard));
            Ok(start.into_iter().map(|(shard, _)| shard).collect())
        })));
        self.finish_reassigning().await?;
        let shards: Vec<_> = wants.iter().map(|want| &want.shard).collect();
        for (shard, at) in shards.iter().zip(ffi::positions(self.fetcher.client.client(), &shards))
        {
            if let Some(partition) = self.partition(shard.stream(), shard.index()) {
                partition.has_own_position |= at.is_none();
            }
        }
        Ok(())
    }

    async fn finish_reassigning(&mut self) -> Result<()> {
        let Some(change) = &mut self.reassigning else { return Ok(()) };
        let result = change.await;
        self.reassigning = None;
        let (fetcher, started) = (self.fetcher.clone(), result?);
        if !started.is_empty() {
            self.waking = Some(Box::pin(self.waker.run(move || {
                fetcher.wake_leaders(&started);
                Ok(())
            })));
        }
        Ok(())
    }

    /// Takes what has been fetched. `wants` are those that were last followed.
    pub(crate) fn drain(&mut self, wants: &[Want]) -> Result<Vec<Fetched>> {
        let (fetcher, inbox) = (self.fetcher.clone(), self.inbox.clone());
        let mut runs: Vec<Vec<Message>> = vec![Vec::new(); wants.len()];
        let (count, bytes) = (Cell::new(0), Cell::new(0));
        // Messages come in long runs from one partition, so the last look-up mostly serves again.
        let mut last = None;
        let mut take = |taken: Result<Raw<'_>, Failure>| {
            let message = match taken {
                Ok(message) => message,
                Err(failure) => return self.note(failure, wants),
            };
            let want = match last {
                Some((known, want)) if known == message.source() => want,
                _ => match self.admit(message, wants) {
                    Some(want) => last.insert((message.source(), want)).1,
                    None => return Ok(()),
                },
            };
            if cursor(message.offset()).next >= wants[want].from.next {
                if count.replace(count.get() + 1) == 0 {
                    runs[want].reserve(self.last_run);
                }
                let size: usize = message.parts().iter().flatten().map(|part| part.len()).sum();
                bytes.set(bytes.get() + size);
                let ours = message.to_message(&wants[want].shard, &mut self.arena);
                runs[want].push(match self.keeps_provenance {
                    true => ours.with_annex(message.provenance()),
                    false => ours,
                });
            }
            Ok(())
        };
        let has_room = || count.get() < READ_MESSAGES && bytes.get() < READ_BYTES;
        while has_room() {
            match fetcher.client.poll(Duration::ZERO) {
                Some(Ok(message)) => take(Ok(Raw::of(&message)))?,
                Some(Err(error)) => take(Err(Failure { error, shard: None }))?,
                None if ffi::has_events(fetcher.client.client()) => {}
                None => break,
            }
        }
        while has_room() && inbox.take(&mut take)? > 0 {}
        self.last_run = runs.iter().map(Vec::len).max().unwrap_or(0);
        let (mut fetched, mut moved) = (Vec::new(), Vec::new());
        for (index, run) in runs.into_iter().enumerate() {
            let Want { shard, from, .. } = &wants[index];
            let Some(last) = run.last() else { continue };
            if let Some(partition) = self.partition(shard.stream(), shard.index()) {
                partition.next = Some(from.past(last.sequence()));
            }
            fetched.push(Fetched::Messages(index, run));
            moved.push(shard);
        }
        // A transaction's marker mostly comes with its messages, and a position at rest is then past it.
        fetched.extend(self.passed_gaps(&moved));
        Ok(fetched)
    }

    /// The place of the message's want, if its partition leads up to the cursor.
    fn admit(&mut self, message: Raw<'_>, wants: &[Want]) -> Option<usize> {
        let partition = self.running.get_mut(&*message.topic())?.get_mut(&message.source().1)?;
        let shard = &wants[partition.want].shard;
        (partition.has_yielded, partition.has_own_position) = (true, true);
        if self.suspects.contains(shard) {
            return None;
        }
        if let Some(seam) = &mut partition.seam
            && seam.meet(&message.to_message(shard, &mut self.arena))? != Finding::Intact
        {
            self.suspects.insert(shard.clone());
            return None;
        }
        partition.seam = None;
        Some(partition.want)
    }

    /// librdkafka recovers from most errors by itself, but passes over a batch that it cannot decode.
    pub(crate) fn note(&mut self, Failure { error, shard }: Failure, wants: &[Want]) -> Result<()> {
        let is_fatal = matches!(error, KafkaError::MessageConsumptionFatal(_));
        let code = error.rdkafka_error_code().unwrap_or(Code::Unknown);
        let has_stopped = is_unknown_topic(code)
            || matches!(code, Code::AutoOffsetReset | Code::OffsetOutOfRange | Code::LogTruncation);
        match (code, shard) {
            (_, Some(shard)) if has_stopped => _ = self.suspects.insert(shard),
            _ if has_stopped => self.suspects.extend(wants.iter().map(|want| want.shard.clone())),
            // This client looks for a coordinator that reading does not need.
            (Code::GroupAuthorizationFailed | Code::Authentication, _) => {}
            _ if kind(code) == ErrorKind::Unavailable && !is_fatal => {}
            _ => return Err(self.fetcher.config.failure("read", error).with_retryable(false)),
        }
        Ok(())
    }

    /// Transaction markers and aborted messages move the client's position without any message.
    pub(crate) fn passed_gaps(&mut self, shards: &[&ShardId]) -> Vec<Fetched> {
        let mut fetched = Vec::new();
        for (&shard, at) in shards.iter().zip(ffi::positions(self.fetcher.client.client(), shards))
        {
            let topic = self.running.get_mut(shard.stream());
            let partition = topic.and_then(|topic| topic.get_mut(&shard.index()));
            let Some((partition, to)) = partition.zip(at.map(cursor)) else { continue };
            let Some(next) = partition.next.filter(|next| next.next <= to.next) else { continue };
            if !partition.has_own_position || self.suspects.contains(shard) {
                continue;
            }
            partition.has_yielded = true;
            if partition.seam.take().is_some_and(|seam| seam.finish() != Finding::Intact) {
                self.suspects.insert(shard.clone());
            } else if next.next < to.next {
                partition.next = Some(to);
                fetched.push(Fetched::Skipped(partition.want, to));
            }
        }
        fetched
    }
}
