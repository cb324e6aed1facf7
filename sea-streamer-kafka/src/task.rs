//! Transactions, with each application's tables in one compacted topic.
//!
//! A row's key there is the format version, the task and the row's own key, with line feeds between.
//! Its version is its offset plus one.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use rdkafka::producer::Producer;
use sea_streamer_types::{
    Error, ErrorKind, Position, Record, Result, Row, ShardId, Timestamp,
    backend::{TaskStore, Writer, WriterSettings, async_trait},
};

use crate::{
    Kafka,
    limits::Limits,
    offsets::await_leaders,
    scan::Scan,
    table::{ID_TRUSTED_FOR, TableTopic},
    topics::{Described, ON_OPENING, Role, Topics, WHILE_IN_USE},
    transaction::{Failed, PATIENCE, Transaction, is_definite},
    writer::KafkaWriter,
};

pub(crate) struct KafkaTask {
    writer: KafkaWriter,
    topics: Arc<Topics>,
    table: Arc<TableTopic>,
    partition: ShardId,
    prefix: Vec<u8>,
    transaction_timeout: Duration,
    scan: Option<Scan>,
    /// The partition's generation when this task first read or wrote it.
    generation: Option<u64>,
    must_reopen: bool,
}

/// Opening the task again makes a new table, and whoever resumes from it finds that it is empty.
fn retryable_if_missing(error: Error) -> Error {
    let may_pass = error.is_retryable() || error.kind() == ErrorKind::NotFound;
    error.with_retryable(may_pass)
}

impl KafkaTask {
    pub(crate) async fn open(
        kafka: &Kafka,
        application: &str,
        task: &str,
        settings: &WriterSettings,
    ) -> Result<Self> {
        let (config, topics) = (kafka.config.clone(), kafka.topics.clone());
        let table = kafka.tables.of(application, &topics);
        table.prepare().await?;
        let partition = table.partition_of(task);

        let mut limits = Limits::new(&topics);
        for stream in settings.streams.iter().map(|(stream, _)| stream).chain([partition.stream()])
        {
            // A stream that does not exist yet is learnt of when it is first written.
            match topics.settings(stream, WHILE_IN_USE).await {
                Ok(described) => limits.learn(stream, &described),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        let id = format!("sea-streamer:{application}:{task}:{}", task.len());
        let client_settings = config.for_transactions(&id, settings);
        let millis = client_settings.get("transaction.timeout.ms").and_then(|ms| ms.parse().ok());
        let writer =
            KafkaWriter::with_settings(topics.clone(), client_settings, limits, None).await?;

        let (client, topic) = (writer.client.clone(), partition.stream().clone());
        kafka
            .config
            .blocking(move || {
                await_leaders(client.client(), &config, &topic)?;
                let doing = format!("open the task, whose transactional ID is {id:?}");
                client.init_transactions(PATIENCE).map_err(|error| config.failure(&doing, error))
            })
            .await?;
        Ok(Self {
            writer,
            topics,
            table,
            partition,
            prefix: format!("1\n{task}\n").into(),
            transaction_timeout: millis.map_or(settings.delivery_timeout, Duration::from_millis),
            scan: None,
            generation: None,
            must_reopen: false,
        })
    }

    /// Only this kind of error has the caller open the task again, and read its table.
    fn reopen_because(&self, why: &str) -> Error {
        let message = format!("{why}; nothing was committed, and the task must be opened again");
        self.writer.config.address.error(ErrorKind::OutcomeUnknown, message)
    }

    /// Fails if rows that this task has read or written are known to be gone.
    fn check_generation(&mut self) -> Result<()> {
        let now = self.table.log(&self.partition).generation;
        if *self.generation.get_or_insert(now) == now {
            return Ok(());
        }
        let why = "the task's table has been deleted, replaced or cut short";
        Err(self.reopen_because(why).with_stream(self.partition.stream()))
    }

    async fn check_table(&mut self) -> Result<()> {
        self.table.identify(ID_TRUSTED_FOR).await?;
        self.check_generation()
    }

    /// Writes `records` in one transaction. The last `rows` of them are the table's.
    async fn transact(
        &mut self,
        records: &[(ShardId, Record)],
        rows: usize,
    ) -> Result<Option<u64>> {
        let (client, config) = (self.writer.client.clone(), self.writer.config.clone());
        let (asking, timeout) = (config.clone(), self.transaction_timeout);
        let transaction = self
            .writer
            .config
            .blocking(move || Transaction::begin(client, timeout, &asking))
            .await?;

        let before = self.table.log(&self.partition);
        let written = self.writer.write_all(records).await?;
        let failures = || written.iter().filter_map(|result| result.as_ref().err());
        let was_sent = |error: &&Error| error.kind() == ErrorKind::OutcomeUnknown;
        let mut failure = (failures().find(|error| is_definite(error)))
            .or_else(|| failures().find(was_sent))
            .or_else(|| failures().next())
            .cloned();

        // Where the rows have landed shows, at no cost, whether the partition has shrunk.
        let offset = |place: usize| Some(written.get(place)?.clone().ok()??.parts().0);
        let mut version = None;
        if let Some(first) = offset(records.len() - rows) {
            version = offset(records.len() - 1).map(|last| last + 1);
            self.table.observe(&self.partition, before, first, version.unwrap_or(first + 1));
        }
        if failure.is_none() {
            failure = self.check_table().await.err();
        }
        match self.writer.config.blocking(move || Ok(transaction.finish(&config, failure))).await? {
            Ok(()) => Ok(version),
            Err(Failed { error, must_reopen }) => {
                self.must_reopen = must_reopen;
                Err(error)
            }
        }
    }

    /// Looks for a change to the topics that accounts for a failed transaction.
    async fn explain(&mut self, error: Error) -> Error {
        if error.kind() == ErrorKind::Fenced {
            return error;
        }
        _ = self.table.identify(Duration::ZERO).await;
        if error.kind() != ErrorKind::OutcomeUnknown
            && let Err(gone) = self.check_generation()
        {
            return gone;
        }
        // A batch that was too large for a limit that has just been lowered will be split next time.
        if let (ErrorKind::TooLarge, Some(stream)) = (error.kind(), error.stream())
            && self.writer.learn_limits(stream, Duration::ZERO).await.unwrap_or(false)
        {
            return error.with_retryable(true);
        }
        error
    }
}

#[async_trait]
impl TaskStore for KafkaTask {
    fn writer(&mut self) -> &mut dyn Writer {
        &mut self.writer
    }

    async fn rows_after(&mut self, version: u64) -> Result<Vec<Row>> {
        let mut scan = match self.scan.take().filter(|scan| scan.version == version) {
            Some(scan) => scan,
            None => {
                let (config, partition) = (self.writer.config.clone(), self.partition.clone());
                let before = self.table.log(&partition);
                let started =
                    self.writer.config.blocking(move || Scan::start(&config, &partition, version));
                let scan = started.await.map_err(retryable_if_missing)?;
                let generation = self.table.observe(&self.partition, before, scan.end, scan.end);
                self.generation.get_or_insert(generation);
                scan
            }
        };
        let prefix = self.prefix.clone();
        let page = self.writer.config.blocking(move || scan.page(&prefix).map(|rows| (scan, rows)));
        let (scan, rows) = page.await.map_err(retryable_if_missing)?;
        self.scan = Some(scan).filter(|_| !rows.is_empty());
        Ok(rows)
    }

    async fn horizon(&mut self) -> Result<u64> {
        let kept =
            match self.topics.settings_of_existing(self.partition.stream(), ON_OPENING).await? {
                Described::Known(settings) => settings.deletions_kept(),
                Described::Withheld(_) => None,
            };
        // Half is left for the reading that follows, and for clocks that differ. If it is not known
        // how long deletions are kept, any of them may be gone.
        let trusted =
            kept.map_or(Position::Latest, |kept| Position::Time(Timestamp::ago(kept / 2)));
        let (control, partition) = (self.topics.control.clone(), self.partition.clone());
        let found = self.writer.config.blocking(move || control.locate(&[partition], trusted));
        let found = found.await.map_err(retryable_if_missing)?;
        Ok(found.first().map_or(0, |first_trusted| first_trusted.next.parts().0))
    }

    async fn commit(
        &mut self,
        mut records: Vec<(ShardId, Record)>,
        changes: Vec<(Bytes, Option<Bytes>)>,
    ) -> Result<Option<u64>> {
        self.scan = None;
        if self.must_reopen {
            return Err(self.reopen_because("an earlier transaction has failed"));
        }
        self.check_table().await?;
        self.topics.check(self.partition.stream(), Role::Table, WHILE_IN_USE).await?;

        let rows = changes.len();
        records.extend(changes.into_iter().map(|(key, value)| {
            let record = value.map_or_else(Record::tombstone, Record::new);
            (self.partition.clone(), record.with_key([&self.prefix, &key[..]].concat()))
        }));
        match self.transact(&records, rows).await {
            Err(error) => Err(self.explain(error).await),
            committed => committed,
        }
    }
}
