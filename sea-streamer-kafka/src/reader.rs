//! Fetches assigned partitions. Polls never block: the client wakes the task when it has something.

use std::{
    cell::Cell,
    collections::{HashMap, HashSet},
    pin::Pin,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::BytesMut;
use rdkafka::{
    Message as _,
    consumer::Consumer,
    error::{KafkaError, RDKafkaErrorCode as Code},
};
use sea_streamer_types::{
    ErrorKind, Message, Position, Record, Result, ShardId, StreamName, Timestamp,
    backend::{Cursor, Fetched, Reader, Want, async_trait},
};

use crate::{
    client::{Fetcher, blocking, spawn},
    error::{is_unknown_topic, kind},
    ffi,
    inbox::{Inbox, Raw},
    offsets::{cursor, list_at, list_of},
};

const READ_MESSAGES: usize = 1000;
const READ_BYTES: usize = 1 << 20;
const ARENA_BYTES: usize = 64 << 10;
/// How long after its last event the client is asked whether it has passed a gap.
const SETTLING: Duration = Duration::from_millis(20);
const PROBE_AFTER: Duration = Duration::from_secs(2);

pub(crate) struct KafkaReader {
    fetcher: Arc<Fetcher>,
    inbox: Arc<Inbox>,
    control: Arc<Fetcher>,
    running: HashMap<StreamName, HashMap<u32, Partition>>,
    ever_assigned: HashSet<ShardId>,
    /// A change of assignment that must finish before the next poll, even if a read is cancelled.
    reassigning: Option<Pin<Box<dyn Future<Output = Result<()>> + Send>>>,
    /// The client has said that some offset is out of range, or some topic gone, but not which.
    suspects_loss: bool,
    may_have_passed_gaps: bool,
    looked_for_gaps: Instant,
    arena: BytesMut,
    /// The next read likely begins with as many messages of one partition.
    last_run: usize,
}

struct Partition {
    want: usize,
    /// What the client delivers next. `None` forces a fresh assignment.
    next: Option<Cursor>,
    /// Until a partition that was assigned before yields a message, its position may be the old one.
    has_own_position: bool,
}

impl KafkaReader {
    pub(crate) fn new(fetcher: Arc<Fetcher>, control: Arc<Fetcher>) -> Self {
        Self {
            inbox: Arc::new(Inbox::new(fetcher.clone())),
            fetcher,
            control,
            running: HashMap::new(),
            ever_assigned: HashSet::new(),
            reassigning: None,
            suspects_loss: false,
            may_have_passed_gaps: false,
            looked_for_gaps: Instant::now(),
            arena: BytesMut::new(),
            last_run: 0,
        }
    }

    fn partition(&mut self, topic: &str, index: u32) -> Option<&mut Partition> {
        self.running.get_mut(topic)?.get_mut(&index)
    }

    /// Makes the client fetch just what is wanted. A seek is a new assignment with its offset,
    /// because librdkafka's own seek fails until a partition is being fetched.
    async fn follow(&mut self, wants: &[Want]) -> Result<()> {
        self.finish_reassigning().await?;
        self.running.values_mut().flat_map(HashMap::values_mut).for_each(|p| p.want = usize::MAX);
        let mut start = Vec::new();
        for (index, want) in wants.iter().enumerate() {
            match self.partition(want.shard.stream(), want.shard.index()) {
                Some(partition) if partition.next == Some(want.from) => partition.want = index,
                _ => start.push(index),
            }
        }
        let mut stop = Vec::new();
        for (topic, partitions) in &mut self.running {
            let unwanted = partitions.extract_if(|_, partition| partition.want == usize::MAX);
            stop.extend(unwanted.map(|(index, _)| ShardId::new(topic, index)));
        }
        if stop.is_empty() && start.is_empty() {
            return Ok(());
        }
        for &want in &start {
            let Want { shard, from, .. } = &wants[want];
            let has_own_position = self.ever_assigned.insert(shard.clone());
            let partition = Partition { want, next: Some(*from), has_own_position };
            self.running
                .entry(shard.stream().clone())
                .or_default()
                .insert(shard.index(), partition);
        }
        let start: Vec<_> =
            start.iter().map(|&i| (wants[i].shard.clone(), wants[i].from)).collect();
        let (fetcher, inbox) = (self.fetcher.clone(), self.inbox.clone());
        self.reassigning = Some(Box::pin(blocking(move || {
            let stopped = fetcher.client.incremental_unassign(&list_of(&stop));
            start.iter().for_each(|(shard, _)| inbox.divert(shard));
            let started =
                stopped.and_then(|()| fetcher.client.incremental_assign(&list_at(&start)));
            started.map_err(|error| {
                fetcher.config.failure("assign partitions", error).with_retryable(false)
            })?;
            // Stopping undoes the diversion, and is sure to be done only now.
            start.iter().for_each(|(shard, _)| inbox.divert(shard));
            // A leader's thread can sleep through the assignment for a second, but not through a request.
            let shards: Vec<_> = start.into_iter().map(|(shard, _)| shard).collect();
            _ = spawn(move || _ = fetcher.locate(&shards, Position::Earliest));
            Ok(())
        })));
        self.finish_reassigning().await
    }

    async fn finish_reassigning(&mut self) -> Result<()> {
        let Some(change) = &mut self.reassigning else { return Ok(()) };
        let result = change.await;
        self.reassigning = None;
        result
    }

    fn drain(&mut self, wants: &[Want]) -> Result<Vec<Fetched>> {
        let fetcher = self.fetcher.clone();
        let mut runs: Vec<Vec<Message>> = vec![Vec::new(); wants.len()];
        let (count, bytes) = (Cell::new(0), Cell::new(0));
        // Messages come in long runs from one partition, so the last look-up mostly serves again.
        let (inbox, mut last) = (self.inbox.clone(), None);
        let mut take = |taken: Result<Raw<'_>, KafkaError>| {
            let message = match taken {
                Ok(message) => message,
                Err(error) => return self.note(error),
            };
            let want = match last {
                Some((known, want)) if known == message.source() => want,
                _ => match self.partition(&message.topic(), message.source().1) {
                    Some(partition) => last.insert((message.source(), partition.want)).1,
                    None => return Ok(()),
                },
            };
            if cursor(message.offset()).next >= wants[want].from.next {
                if count.replace(count.get() + 1) == 0 {
                    runs[want].reserve(self.last_run);
                }
                bytes.set(
                    bytes.get()
                        + message.parts().iter().flatten().map(|part| part.len()).sum::<usize>(),
                );
                runs[want].push(self.convert(&wants[want].shard, message));
            }
            Ok(())
        };
        let has_room = || count.get() < READ_MESSAGES && bytes.get() < READ_BYTES;
        while has_room() {
            match fetcher.client.poll(Duration::ZERO) {
                Some(polled) => take(polled.as_ref().map(Raw::of).map_err(KafkaError::clone))?,
                None if ffi::has_events(fetcher.client.client()) => {}
                None => break,
            }
        }
        while has_room() && inbox.take(&mut take)? > 0 {}
        let mut fetched = Vec::new();
        self.last_run = runs.iter().map(Vec::len).max().unwrap_or(0);
        for (index, run) in runs.into_iter().enumerate() {
            let Want { shard, from, .. } = &wants[index];
            let Some(last) = run.last() else { continue };
            if let Some(partition) = self.partition(shard.stream(), shard.index()) {
                partition.next = Some(from.past(last.sequence()));
                partition.has_own_position = true;
            }
            fetched.push(Fetched::Messages(index, run));
        }
        Ok(fetched)
    }

    /// Copies into a shared block, which spares an allocation for each message.
    fn convert(&mut self, shard: &ShardId, message: Raw<'_>) -> Message {
        let mut copy = |bytes: &[u8]| {
            if self.arena.capacity() < bytes.len() {
                self.arena = BytesMut::with_capacity(ARENA_BYTES.max(bytes.len()));
            }
            self.arena.extend_from_slice(bytes);
            self.arena.split().freeze()
        };
        let [key, payload] = message.parts();
        let mut record = payload.map(&mut copy).map_or_else(Record::tombstone, Record::new);
        if let Some(key) = key {
            record = record.with_key(copy(key));
        }
        let time = message.millis().map_or_else(Timestamp::now, Timestamp::from_millis);
        Message::new(
            shard.clone(),
            cursor(message.offset()).next,
            time,
            record.with_headers(message.headers()),
        )
    }

    /// librdkafka recovers from most errors by itself, but passes over a batch that it cannot decode.
    fn note(&mut self, error: KafkaError) -> Result<()> {
        let is_fatal = matches!(error, KafkaError::MessageConsumptionFatal(_));
        match error.rdkafka_error_code().unwrap_or(Code::Unknown) {
            Code::AutoOffsetReset | Code::OffsetOutOfRange | Code::LogTruncation => {
                self.suspects_loss = true
            }
            code if is_unknown_topic(code) => self.suspects_loss = true,
            // This client looks for a coordinator that reading does not need.
            Code::GroupAuthorizationFailed | Code::Authentication => {}
            code if kind(code) == ErrorKind::Unavailable && !is_fatal => {}
            _ => return Err(self.fetcher.config.failure("read", error).with_retryable(false)),
        }
        Ok(())
    }

    async fn find_losses(&mut self, wants: &[Want]) -> Result<Vec<Fetched>> {
        let (control, asked) = (self.control.clone(), wants.to_vec());
        let losses = blocking(move || {
            let losses = asked.iter().enumerate().map(|(index, want)| loss(&control, index, want));
            losses.filter_map(Result::transpose).collect()
        });
        let losses = losses.await?;
        // Whichever partition it was has stopped, and it is not known which.
        self.running.values_mut().flat_map(HashMap::values_mut).for_each(|p| p.next = None);
        self.suspects_loss = false;
        Ok(losses)
    }

    /// Transaction markers and aborted messages move the client's position without any message.
    async fn passed_gaps(&mut self, wants: &[Want]) -> Result<Vec<Fetched>> {
        let fetcher = self.fetcher.clone();
        let positions = blocking(move || {
            Ok(fetcher.client.position().map(|list| list.to_topic_map()).unwrap_or_default())
        });
        let mut fetched = Vec::new();
        for ((topic, index), offset) in positions.await? {
            let to = cursor(offset.to_raw().unwrap_or(0));
            if let Some(partition) = self.partition(&topic, index.unsigned_abs())
                && partition.has_own_position
                && to.next > wants[partition.want].from.next
            {
                partition.next = Some(to);
                fetched.push(Fetched::Skipped(partition.want, to));
            }
        }
        (self.may_have_passed_gaps, self.looked_for_gaps) = (false, Instant::now());
        Ok(fetched)
    }
}

fn loss(control: &Fetcher, index: usize, want: &Want) -> Result<Option<Fetched>> {
    let Want { shard, from, .. } = want;
    let edge = |position| {
        Ok(control.locate(std::slice::from_ref(shard), position)?.pop().unwrap_or(*from))
    };
    let exists = control.shard_count(shard.stream())? > Some(shard.index());
    let (first, end) = if exists {
        (edge(Position::Earliest)?, edge(Position::Latest)?)
    } else {
        (cursor(0), cursor(0))
    };
    let what = if from.next < first.next {
        format!(
            "unread messages of shard {} were removed, from offset {} up to {}",
            shard.index(),
            from.next,
            first.next
        )
    } else if from.next > end.next {
        format!(
            "shard {} was deleted or cut short at offset {}; it is read again from its beginning",
            shard.index(),
            from.next
        )
    } else {
        return Ok(None);
    };
    let error = control.config.address.error(ErrorKind::DataLoss, what).with_stream(shard.stream());
    Ok(Some(Fetched::Lost(index, first, error)))
}

/// Whether nothing is left before `until`. Compaction can leave a tail that moves no position, and
/// an end-of-partition event does not name its topic, so a client of its own has to look.
fn is_exhausted(control: &Fetcher, want: &Want, until: Cursor) -> Result<bool> {
    let mut settings = control.config.for_reading("");
    let probe = Fetcher::new(&control.config, settings.set("enable.partition.eof", "true"))?;
    let assigned = probe.client.assign(&list_at(&[(want.shard.clone(), want.from)]));
    assigned.map_err(|error| control.config.failure("assign a partition", error))?;
    Ok(match probe.client.poll(PROBE_AFTER) {
        Some(Ok(message)) => cursor(message.offset()).next >= until.next,
        event => matches!(event, Some(Err(KafkaError::PartitionEOF(_)))),
    })
}

#[async_trait]
impl Reader for KafkaReader {
    async fn read(&mut self, wants: &[Want]) -> Result<Vec<Fetched>> {
        if self.suspects_loss {
            return self.find_losses(wants).await;
        }
        self.follow(wants).await?;
        let began = Instant::now();
        // A busy partition must not keep a quiet one's gap from being noticed.
        if self.looked_for_gaps.elapsed() >= PROBE_AFTER / 4 {
            let fetched = self.passed_gaps(wants).await?;
            self.may_have_passed_gaps = true;
            if !fetched.is_empty() {
                return Ok(fetched);
            }
        }
        loop {
            let fetched = self.drain(wants)?;
            if !fetched.is_empty() || self.suspects_loss {
                self.may_have_passed_gaps = true;
                return Ok(fetched);
            }
            let sleep = if self.may_have_passed_gaps { SETTLING } else { PROBE_AFTER };
            if tokio::time::timeout(sleep, self.fetcher.stirred.notified()).await.is_ok() {
                self.may_have_passed_gaps = true;
            } else if self.may_have_passed_gaps {
                let fetched = self.passed_gaps(wants).await?;
                if !fetched.is_empty() {
                    return Ok(fetched);
                }
            } else if began.elapsed() >= PROBE_AFTER
                && wants.iter().any(|want| want.until.is_some())
            {
                let (control, wants) = (self.control.clone(), wants.to_vec());
                return blocking(move || {
                    let finite = wants
                        .iter()
                        .enumerate()
                        .filter_map(|(i, want)| Some((i, want, want.until?)));
                    // While the cluster is away, one probe's timeout is enough to wait for.
                    let exhausted = finite.take_while(|(_, want, until)| {
                        is_exhausted(&control, want, *until).unwrap_or(false)
                    });
                    Ok(exhausted.map(|(index, _, until)| Fetched::Skipped(index, until)).collect())
                })
                .await;
            }
        }
    }
}
