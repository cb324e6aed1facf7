//! Transactions, with each application's tables in one compacted topic.
//!
//! A row's key there is the format version, the task and the row's own key, with line feeds between.
//! Its version is its offset plus one.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use rdkafka::{
    Message as _,
    consumer::Consumer,
    error::{KafkaError, RDKafkaErrorCode as Code},
    producer::Producer,
};
use sea_streamer_types::{
    Error, ErrorKind, Position, Record, Result, Row, ShardId, StreamName, StreamOptions, Timestamp,
    backend::{Cursor, TaskStore, Writer, WriterSettings, async_trait},
    shard_for_key,
};

use crate::{
    admin::create_topic,
    client::{Fetcher, blocking, patiently},
    config::Config,
    error::kind,
    offsets::{await_leaders, list_at, partitions},
    writer::{Client, KafkaWriter},
};

pub(crate) const TABLE_PREFIX: &str = "__sea-streamer.";
/// Fixed, so that a task finds its rows even if somebody adds partitions.
const TABLE_PARTITIONS: u32 = 8;
const PAGE_BYTES: usize = 1 << 20;
/// Half of the default `delete.retention.ms`.
const DELETIONS_KEPT: Duration = Duration::from_secs(12 * 3600);
/// Longer than another task's abandoned transaction stays open, by default.
const PATIENCE: Duration = Duration::from_secs(90);

pub(crate) struct KafkaTask {
    writer: KafkaWriter,
    table: ShardId,
    prefix: Vec<u8>,
    scan: Option<Scan>,
}

/// A reading of the table that is under way.
struct Scan {
    fetcher: Arc<Fetcher>,
    /// The version of the last row given out.
    version: u64,
    end: u64,
    is_finished: bool,
}

fn table_topic(application: &str) -> StreamName {
    let legal = |c: char| if c.is_ascii_alphanumeric() { c } else { '-' };
    let readable: String = application.chars().map(legal).take(100).collect();
    format!("{TABLE_PREFIX}{readable}.{:08x}", shard_for_key(application.as_bytes(), u32::MAX))
        .into()
}

impl KafkaTask {
    pub(crate) async fn open(
        config: Arc<Config>,
        application: &str,
        task: &str,
        settings: &WriterSettings,
    ) -> Result<Self> {
        let id = format!("sea-streamer:{application}:{task}:{}", task.len());
        let writer =
            KafkaWriter::with_settings(config.for_transactions(&id, settings), config.clone())
                .await?;
        let table = ShardId::new(
            table_topic(application),
            shard_for_key(task.as_bytes(), TABLE_PARTITIONS),
        );

        let (client, asking, topic) =
            (writer.client.clone(), config.clone(), table.stream().clone());
        if blocking(move || partitions(client.client(), &asking, &topic)).await?.is_none() {
            let options = StreamOptions::new().shards(TABLE_PARTITIONS).compact(true);
            match create_topic(&config, table.stream(), &options).await {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
        }
        let (client, topic) = (writer.client.clone(), table.stream().clone());
        blocking(move || {
            await_leaders(client.client(), &config, &topic)?;
            client
                .init_transactions(PATIENCE)
                .map_err(|error| config.failure("open the task", error))
        })
        .await?;
        Ok(Self { writer, table, prefix: format!("1\n{task}\n").into(), scan: None })
    }
}

impl Scan {
    /// Another task's open transaction hides all that follows it, our own rows included. So this
    /// waits until everything up to the uncommitted end is decided.
    fn start(config: &Arc<Config>, table: &ShardId, version: u64) -> Result<Self> {
        let client = |isolation| {
            let mut settings = config.for_reading("");
            settings.set("isolation.level", isolation).set("enable.partition.eof", "true");
            Fetcher::new(config, settings.set("auto.offset.reset", "earliest"))
        };
        let end_for = |fetcher: &Fetcher| {
            let ends = fetcher.locate(std::slice::from_ref(table), Position::Latest)?;
            Ok(ends.first().map_or(0, |end| end.next.parts().0))
        };
        let (uncommitted, fetcher) = (client("read_uncommitted")?, client("read_committed")?);
        let end = end_for(&uncommitted)?;
        if version < end {
            patiently(PATIENCE, || match end_for(&fetcher)? >= end {
                true => Ok(()),
                false => Err(config.refusal("read the task's table", Code::UnstableOffsetCommit)),
            })?;
            let start = list_at(&[(table.clone(), Cursor::new(version.into(), None))]);
            fetcher
                .client
                .assign(&start)
                .map_err(|error| config.failure("read the task's table", error))?;
        }
        Ok(Self { fetcher, version, end, is_finished: version >= end })
    }

    fn page(&mut self, prefix: &[u8]) -> Result<Vec<Row>> {
        let config = self.fetcher.config.clone();
        let (mut rows, mut bytes, mut progressed) = (Vec::new(), 0, Instant::now());
        while !self.is_finished && bytes < PAGE_BYTES {
            let message = match self.fetcher.client.poll(Duration::from_millis(100)) {
                Some(Ok(message)) => message,
                Some(Err(KafkaError::PartitionEOF(_))) => {
                    self.is_finished = true;
                    break;
                }
                Some(Err(error)) if !is_passing(&error) => {
                    return Err(config.failure("read the task's table", error));
                }
                _ if progressed.elapsed() < PATIENCE => continue,
                _ => return Err(config.refusal("read the task's table", Code::OperationTimedOut)),
            };
            progressed = Instant::now();
            let (version, key) =
                (message.offset().unsigned_abs() + 1, message.key().unwrap_or_default());
            self.is_finished = version >= self.end;
            if !key.starts_with(b"1\n") {
                let problem = "the task's table has a newer format version; upgrade this program";
                return Err(config.address.error(ErrorKind::Unsupported, problem));
            }
            if let Some(key) = key.strip_prefix(prefix) {
                bytes += 64 + key.len() + message.payload_len();
                rows.push(Row::new(
                    Bytes::copy_from_slice(key),
                    message.payload().map(Bytes::copy_from_slice),
                    version,
                ));
                self.version = version;
            }
        }
        Ok(rows)
    }
}

fn is_passing(error: &KafkaError) -> bool {
    let code = error.rdkafka_error_code().unwrap_or(Code::Unknown);
    code == Code::GroupAuthorizationFailed || kind(code) == ErrorKind::Unavailable
}

/// Commits, unless a message has failed. Runs on a thread of its own.
fn finish(client: &Client, config: &Config, failure: Option<Error>) -> Result<()> {
    let unknown = |error: KafkaError| {
        config
            .address
            .error(ErrorKind::OutcomeUnknown, "Kafka did not confirm a commit")
            .with_source(error.to_string())
    };
    let failure = match failure {
        Some(failure) => failure,
        None => {
            // The last report is still being let go of, and committing would sleep 100 ms on it.
            let started = Instant::now();
            while client.in_flight_count() > 0 && started.elapsed() < Duration::from_millis(100) {
                std::thread::sleep(Duration::from_micros(50));
            }
            match client.commit_transaction(PATIENCE) {
                Ok(()) => return Ok(()),
                Err(KafkaError::Transaction(error)) if error.txn_requires_abort() => {
                    config.failure("commit", KafkaError::Transaction(error))
                }
                // Even being fenced here may follow a first attempt that succeeded unseen.
                Err(error) => return Err(unknown(error)),
            }
        }
    };
    let aborted =
        client.abort_transaction(PATIENCE).map_err(|error| config.failure("abort", error));
    let is_fenced = |error: &Error| error.kind() == ErrorKind::Fenced;
    match aborted {
        Err(error) if is_fenced(&error) || is_fenced(&failure) => Err(config.address.fenced()),
        // It was never committed, but this producer cannot go on.
        Err(error) => Err(config
            .address
            .error(ErrorKind::OutcomeUnknown, format!("{failure}; then"))
            .with_source(error.to_string())),
        Ok(()) if is_fenced(&failure) || failure.kind() == ErrorKind::OutcomeUnknown => Err(config
            .address
            .error(ErrorKind::Unavailable, "the transaction was aborted")
            .with_source(failure.to_string())),
        Ok(()) => Err(failure),
    }
}

#[async_trait]
impl TaskStore for KafkaTask {
    fn writer(&mut self) -> &mut dyn Writer {
        &mut self.writer
    }

    async fn rows_after(&mut self, version: u64) -> Result<Vec<Row>> {
        let scan = self.scan.take().filter(|scan| scan.version == version);
        let (config, table, prefix) =
            (self.writer.config.clone(), self.table.clone(), self.prefix.clone());
        let (scan, rows) = blocking(move || {
            let mut scan = scan.map_or_else(|| Scan::start(&config, &table, version), Ok)?;
            scan.page(&prefix).map(|rows| (scan, rows))
        })
        .await?;
        self.scan = Some(scan).filter(|_| !rows.is_empty());
        Ok(rows)
    }

    async fn horizon(&mut self) -> Result<u64> {
        let (config, table) = (self.writer.config.clone(), self.table.clone());
        blocking(move || {
            let old = Position::Time(Timestamp::ago(DELETIONS_KEPT));
            let found = Fetcher::new(&config, &config.for_control())?.locate(&[table], old)?;
            Ok(found.first().map_or(0, |first_recent| first_recent.next.parts().0))
        })
        .await
    }

    async fn commit(
        &mut self,
        mut records: Vec<(ShardId, Record)>,
        changes: Vec<(Bytes, Option<Bytes>)>,
    ) -> Result<Option<u64>> {
        self.scan = None;
        let has_changes = !changes.is_empty();
        records.extend(changes.into_iter().map(|(key, value)| {
            let record = value.map_or_else(Record::tombstone, Record::new);
            (self.table.clone(), record.with_key([&self.prefix, &key[..]].concat()))
        }));
        let (client, config) = (self.writer.client.clone(), self.writer.config.clone());
        let begin = (client.clone(), config.clone());
        blocking(move || {
            begin.0.begin_transaction().map_err(|error| begin.1.failure("begin", error))
        })
        .await?;

        let written = self.writer.enqueue_all(&records).await.await?;
        let failure = written.iter().find_map(|result| result.clone().err());
        blocking(move || finish(&client, &config, failure)).await?;
        let last = written.last().and_then(|result| result.clone().ok()?).filter(|_| has_changes);
        Ok(last.map(|offset| offset.parts().0 + 1))
    }
}
