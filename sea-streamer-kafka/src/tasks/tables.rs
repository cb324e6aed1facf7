//! The tasks' tables: reading them, and committing to them only while they are what was read.
//!
//! A row's key in the topic is the format version, the task and the row's own key, with line feeds
//! between. Its version is its offset plus one.

use std::{
    collections::HashMap,
    ops::{ControlFlow, Range},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use sea_streamer_types::{
    Error, ErrorKind, Position, Record, Result, Row, ShardId, Timestamp, internal::Threads,
};

use super::{
    compacted::{CompactedTopic, ID_TRUSTED_FOR},
    prefetch::{Page, Prefetched},
    producer::TransactionalProducer,
    scan::{Event, Spare, await_decided, end_of, scan},
    transaction::Failed,
};
use crate::{
    client::Fetcher,
    topics::{Described, ON_OPENING, Role, Topics, WHILE_IN_USE},
};

/// The key of a row that says that the application's tasks are fenced through claims. Release 0.9 takes
/// it for a newer format, and refuses the table.
const BARRIER: &[u8] = b"2\n";
/// What one reading keeps for the task that has asked, and what is kept for all the others.
const OWN_BYTES: usize = 4 << 20;
const OTHERS_BYTES: usize = 16 << 20;

pub(super) struct Tables {
    topics: Arc<Topics>,
    threads: Arc<Threads>,
    pub(super) topic: Arc<CompactedTopic>,
    /// Absent if each task has a transactional ID of its own.
    claims: Option<Arc<CompactedTopic>>,
    pub(super) uncommitted: Arc<Spare>,
    committed: Arc<tokio::sync::Mutex<Arc<Spare>>>,
    tasks: Mutex<Tasks>,
}

#[derive(Default)]
struct Tasks {
    by_name: HashMap<String, Table>,
    last_turn: u64,
}

struct Table {
    partition: ShardId,
    /// The partition's generation when this task first read or wrote it.
    generation: Option<u64>,
    /// Until the task asks for rows or commits, readings for other tasks keep its rows.
    is_untouched: bool,
    prefetched: Option<Prefetched>,
    /// Changes whenever a reading that is under way would be out of date.
    turn: u64,
}

/// What one transaction writes.
#[derive(Default)]
pub(super) struct Work {
    records: Vec<(ShardId, Record)>,
    /// Each task, and which of the records are its rows.
    rows: Vec<(String, Range<usize>)>,
}

/// Opening the task again makes a new table, and whoever resumes from it finds that it is empty.
pub(super) fn retryable_if_missing(error: Error) -> Error {
    let may_pass = error.is_retryable() || error.kind() == ErrorKind::NotFound;
    error.with_retryable(may_pass)
}

impl Work {
    /// Keeps release 0.9 out of these partitions.
    pub(super) fn barriers(partitions: impl Iterator<Item = ShardId>) -> Self {
        let barrier = Record::new("claims").with_key(BARRIER);
        let records = partitions.map(|partition| (partition, barrier.clone())).collect();
        Self { records, rows: Vec::new() }
    }
}

impl Tables {
    pub(super) fn new(
        topics: &Arc<Topics>,
        threads: Arc<Threads>,
        topic: Arc<CompactedTopic>,
        claims: Option<Arc<CompactedTopic>>,
    ) -> Self {
        Self {
            uncommitted: Spare::new(topics.config(), "read_uncommitted"),
            committed: Arc::new(Spare::new(topics.config(), "read_committed").into()),
            topics: topics.clone(),
            threads,
            topic,
            claims,
            tasks: Mutex::default(),
        }
    }

    /// Rises when anything of either topic turns out to be gone.
    pub(super) fn generations(&self) -> u64 {
        self.claims.iter().chain([&self.topic]).map(|topic| topic.generations()).sum()
    }

    /// Call it once the task's earlier holders are fenced.
    pub(super) fn open(&self, task: &str) {
        let (partition, mut tasks) = (self.topic.partition_of(task), self.tasks.lock());
        tasks.last_turn += 1;
        let turn = tasks.last_turn;
        let table =
            Table { partition, generation: None, is_untouched: true, prefetched: None, turn };
        tasks.by_name.insert(task.to_owned(), table);
    }

    pub(super) fn is_open(&self, task: &str) -> bool {
        self.tasks.lock().by_name.contains_key(task)
    }

    pub(super) fn close(&self, task: &str) {
        self.tasks.lock().by_name.remove(task);
    }

    /// Only this kind of error has the caller open the task again, and read its table.
    pub(super) fn reopen_because(&self, why: &str) -> Error {
        let message = format!("{why}; nothing was committed, and the task must be opened again");
        self.topics.config().address.error(ErrorKind::OutcomeUnknown, message)
    }

    pub(super) async fn rows_after(&self, task: &str, mut version: u64) -> Result<Vec<Row>> {
        let mut client = None;
        loop {
            match self.page(task, version)? {
                Page::Rows(rows) => return Ok(rows),
                Page::Missing(from) => version = from,
            }
            // The reading that this waits for may bring its rows.
            match client.take() {
                None => client = Some(self.committed.clone().lock_owned().await),
                Some(client) => self.read(client, task, version).await?,
            }
        }
    }

    fn page(&self, task: &str, version: u64) -> Result<Page> {
        let mut tasks = self.tasks.lock();
        let fenced = || self.topics.config().address.fenced();
        let table = tasks.by_name.get_mut(task).ok_or_else(fenced)?;
        let Some(prefetched) = &mut table.prefetched else { return Ok(Page::Missing(version)) };
        let page = prefetched.page(version);
        match &page {
            Page::Rows(rows) if !rows.is_empty() => table.is_untouched = false,
            Page::Rows(_) => (table.prefetched, table.is_untouched) = (None, false),
            Page::Missing(_) => table.prefetched = None,
        }
        Ok(page)
    }

    /// Prefetches what follows `version`, for `task` and for those in its partition that will ask soon.
    async fn read(
        &self,
        committed: tokio::sync::OwnedMutexGuard<Arc<Spare>>,
        task: &str,
        version: u64,
    ) -> Result<()> {
        let partition = self.topic.partition_of(task);
        let (mut turns, mut room) = (HashMap::new(), OTHERS_BYTES);
        for (name, table) in &self.tasks.lock().by_name {
            room = room.saturating_sub(table.prefetched.as_ref().map_or(0, |rows| rows.bytes));
            let will_ask = table.is_untouched && table.prefetched.is_none();
            if name == task || will_ask && table.partition == partition {
                turns.insert(name.clone(), table.turn);
            }
        }
        let mut reading = Reading {
            tasks: turns.keys().map(|name| (name.clone(), Prefetched::new(version))).collect(),
            asker: task.to_owned(),
            room,
            uses_claims: self.claims.is_some(),
        };
        let (uncommitted, generation) = (self.uncommitted.clone(), self.generations());
        let (before, shard) = (self.topic.log(&partition), partition.clone());
        let read = self.threads.run(move || {
            let end = uncommitted.with(generation, |client| end_of(client, &shard))?;
            if version < end {
                committed.with(generation, |client| reading.fill(client, &shard, version..end))?;
            }
            // The next reading must find these rows in their place.
            Ok((reading, end, committed))
        });
        let (reading, end, _committed) = read.await.map_err(retryable_if_missing)?;
        let generation = self.topic.observe(&partition, before, end, end);
        let mut tasks = self.tasks.lock();
        for (name, rows) in reading.tasks {
            if let Some(table) = tasks.by_name.get_mut(&name)
                && table.turn == turns[&name]
            {
                table.generation.get_or_insert(generation);
                table.prefetched = Some(rows);
            }
        }
        Ok(())
    }

    pub(super) async fn horizon(&self, task: &str) -> Result<u64> {
        let kept = match self.topics.settings_of_existing(self.topic.name(), ON_OPENING).await? {
            Described::Known(settings) => settings.deletions_kept(),
            Described::Withheld(_) => None,
        };
        // Half is left for the reading that follows, and for clocks that differ. If it is not known
        // how long deletions are kept, any of them may be gone.
        let trusted =
            kept.map_or(Position::Latest, |kept| Position::Time(Timestamp::ago(kept / 2)));
        let (control, partition) = (self.topics.control.clone(), self.topic.partition_of(task));
        let found = self.topics.config().blocking(move || control.locate(&[partition], trusted));
        let found = found.await.map_err(retryable_if_missing)?;
        Ok(found.first().map_or(0, |first_trusted| first_trusted.next.parts().0))
    }

    /// Adds one task's part to a transaction.
    pub(super) fn add(
        &self,
        work: &mut Work,
        task: &str,
        records: Vec<(ShardId, Record)>,
        changes: Vec<(Bytes, Option<Bytes>)>,
    ) {
        if work.records.is_empty() {
            work.records = records;
        } else {
            work.records.extend(records);
        }
        let (partition, prefix) = (self.topic.partition_of(task), format!("1\n{task}\n"));
        let first = work.records.len();
        work.records.extend(changes.into_iter().map(|(key, value)| {
            let record = value.map_or_else(Record::tombstone, Record::new);
            (partition.clone(), record.with_key([prefix.as_bytes(), &key].concat()))
        }));
        work.rows.push((task.to_owned(), first..work.records.len()));
    }

    /// Returns each task's new version, if it has changed a row. `claims` is the generation of the topic
    /// that has their claims.
    pub(super) async fn commit(
        &self,
        producer: &mut TransactionalProducer,
        work: &Work,
        claims: Option<u64>,
    ) -> Result<Vec<Option<u64>>, Failed> {
        self.forget_prefetched(work);
        let checked = async {
            self.check(work, claims).await?;
            self.topics.check(self.topic.name(), Role::Table, WHILE_IN_USE).await
        };
        // A client may cling to a topic that has been replaced.
        let spends_id = |error: &Error| error.kind() == ErrorKind::OutcomeUnknown;
        checked.await.map_err(|error| Failed { spends_id: spends_id(&error), error })?;
        match self.transact(producer, work, claims).await {
            Err(Failed { error, spends_id }) => {
                Err(Failed { error: self.explain(producer, work, error).await, spends_id })
            }
            committed => committed,
        }
    }

    fn forget_prefetched(&self, work: &Work) {
        let Tasks { by_name, last_turn } = &mut *self.tasks.lock();
        *last_turn += 1;
        for (task, _) in &work.rows {
            if let Some(table) = by_name.get_mut(task) {
                (table.prefetched, table.is_untouched, table.turn) = (None, false, *last_turn);
            }
        }
    }

    async fn transact(
        &self,
        producer: &mut TransactionalProducer,
        work: &Work,
        claims: Option<u64>,
    ) -> Result<Vec<Option<u64>>, Failed> {
        if work.records.is_empty() {
            return Ok(vec![None; work.rows.len()]);
        }
        let before = self.topic.logs();
        let mut open = producer.write(&work.records).await?;
        // Where the rows have landed shows, at no cost, whether a partition has shrunk.
        let observe = |(_, rows): &(String, Range<usize>)| {
            let (first, last) = (open.offset(rows.clone().next()?)?, open.offset(rows.end - 1));
            let partition = &work.records[rows.start].0;
            let before = before[partition.index() as usize];
            self.topic.observe(partition, before, first, last.unwrap_or(first) + 1);
            last.map(|last| last + 1)
        };
        let versions = work.rows.iter().map(observe).collect();
        if open.failure.is_none() {
            open.failure = self.check(work, claims).await.err();
        }
        producer.finish(open).await.map(|()| versions)
    }

    async fn check(&self, work: &Work, claims: Option<u64>) -> Result<()> {
        if let Some((topic, expected)) = self.claims.as_ref().zip(claims) {
            topic.identify(ID_TRUSTED_FOR).await?;
            if topic.generations() != expected {
                let why = "the task's claim has been deleted, replaced or cut short";
                return Err(self.reopen_because(why).with_stream(topic.name()));
            }
        }
        self.topic.identify(ID_TRUSTED_FOR).await?;
        self.check_generations(work)
    }

    /// Fails if rows that one of the tasks has read or written are known to be gone.
    fn check_generations(&self, work: &Work) -> Result<()> {
        let (logs, mut tasks) = (self.topic.logs(), self.tasks.lock());
        for (task, _) in &work.rows {
            let Some(table) = tasks.by_name.get_mut(task) else { continue };
            let now = logs[table.partition.index() as usize].generation;
            if *table.generation.get_or_insert(now) != now {
                let why = "the task's table has been deleted, replaced or cut short";
                return Err(self.reopen_because(why).with_stream(self.topic.name()));
            }
        }
        Ok(())
    }

    /// Looks for a change to the topics that accounts for a failed transaction.
    async fn explain(
        &self,
        producer: &mut TransactionalProducer,
        work: &Work,
        error: Error,
    ) -> Error {
        if error.kind() == ErrorKind::Fenced {
            return error;
        }
        _ = self.topic.identify(Duration::ZERO).await;
        if error.kind() != ErrorKind::OutcomeUnknown
            && let Err(gone) = self.check_generations(work)
        {
            return gone;
        }
        // A batch that was too large for a limit that has just been lowered will be split next time.
        if let (ErrorKind::TooLarge, Some(stream)) = (error.kind(), error.stream())
            && producer.writer.learn_limits(stream, Duration::ZERO).await.unwrap_or(false)
        {
            return error.with_retryable(true);
        }
        error
    }
}

/// One pass over a partition.
struct Reading {
    tasks: HashMap<String, Prefetched>,
    asker: String,
    /// For the other tasks' rows.
    room: usize,
    uses_claims: bool,
}

impl Reading {
    fn fill(&mut self, client: &Fetcher, partition: &ShardId, offsets: Range<u64>) -> Result<()> {
        await_decided(client, partition, offsets.end)?;
        scan(client, partition, offsets.start, |event| {
            let Event::Record { offset, key, value } = event else {
                return Ok(ControlFlow::Break(()));
            };
            let is_full = self
                .take(offset + 1, key, value)
                .map_err(|problem| client.config.address.error(ErrorKind::Unsupported, problem))?;
            if offset + 1 >= offsets.end {
                return Ok(ControlFlow::Break(()));
            }
            if !is_full {
                return Ok(ControlFlow::Continue(()));
            }
            for rows in self.tasks.values_mut() {
                rows.until.get_or_insert(offset + 1);
            }
            Ok(ControlFlow::Break(()))
        })
    }

    /// Returns whether the asker has enough for now.
    fn take(
        &mut self,
        version: u64,
        key: &[u8],
        value: Option<&[u8]>,
    ) -> Result<bool, &'static str> {
        let key = match key.strip_prefix(b"1\n") {
            Some(key) => key,
            None if key == BARRIER && self.uses_claims => return Ok(false),
            None if key == BARRIER => {
                return Err(
                    "the application has a topic for claims, which this instance could not \
                            use when it started; see that it exists and is allowed, and start again",
                );
            }
            None => {
                return Err("the task's table has a newer format version; upgrade this program");
            }
        };
        let mut parts = key.splitn(2, |&byte| byte == b'\n');
        let (task, key) = (parts.next().and_then(|task| str::from_utf8(task).ok()), parts.next());
        let Some((task, key)) = task.zip(key) else { return Ok(false) };
        let Some(rows) = self.tasks.get_mut(task).filter(|rows| rows.until.is_none()) else {
            return Ok(false);
        };
        let (is_asker, before) = (task == self.asker, rows.bytes);
        if !is_asker && self.room == 0 {
            rows.until = Some(version - 1);
            return Ok(false);
        }
        rows.add(Row::new(Bytes::copy_from_slice(key), value.map(Bytes::copy_from_slice), version));
        if !is_asker {
            self.room = (self.room + before).saturating_sub(rows.bytes);
        }
        Ok(is_asker && rows.bytes >= OWN_BYTES)
    }
}
