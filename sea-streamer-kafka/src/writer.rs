//! Hands batches to librdkafka in order, and gathers its reports for each batch.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rdkafka::{
    ClientConfig, Message as _,
    error::{KafkaError, RDKafkaErrorCode as Code},
    message::{Header, OwnedHeaders},
    producer::{BaseRecord, DeliveryResult, Producer, ProducerContext, ThreadedProducer},
};
use sea_streamer_types::{
    Error, ErrorKind, Record, Result, Sequence, ShardId, StreamName, StreamOptions,
    backend::{Batch, Pending, Writer, WriterSettings, Written, async_trait},
};
use tokio::sync::oneshot;

use crate::{
    Kafka,
    client::{LogContext, OffThread, forwards_to_log_context},
    config::Config,
    limits::Limits,
    offsets::{await_leaders, partitions},
    statistics::Latest,
    topics::{NewTopic, Topics, WHILE_IN_USE},
};

/// librdkafka retries these without a word, and reports only that time is up.
pub(crate) const WHY_LATE: &str = "as when a broker is away or out of disk, a quota applies, or a \
                                   partition has too few in-sync replicas";

pub(crate) type Client = Arc<OffThread<ThreadedProducer<Reports>>>;

pub(crate) struct KafkaWriter {
    pub(crate) config: Arc<Config>,
    topics: Arc<Topics>,
    settings: ClientConfig,
    pub(crate) client: Client,
    pub(crate) limits: Limits,
    /// The largest batch that `client` makes. It is fixed when the client is made.
    batch_bytes: usize,
    /// Numbers every message, so that a report finds its batch without an allocation.
    sent: usize,
    statistics: Option<Latest>,
}

pub(crate) struct Reports {
    log_context: LogContext,
    config: Arc<Config>,
    batches: Mutex<VecDeque<Tally>>,
}

struct Tally {
    first: usize,
    missing: usize,
    results: Written,
    done: oneshot::Sender<Written>,
}

forwards_to_log_context!(Reports);

impl ProducerContext for Reports {
    type DeliveryOpaque = usize;

    fn delivery(&self, report: &DeliveryResult<'_>, number: usize) {
        let result = match report {
            Ok(message) => Ok(u64::try_from(message.offset()).ok().map(Sequence::new)),
            Err((error, message)) => Err(self.undelivered(error.clone(), &message.topic().into())),
        };
        self.record(number, result);
    }
}

impl Reports {
    fn record(&self, number: usize, result: Result<Option<Sequence>>) {
        let mut batches = self.batches.lock();
        let holds = |tally: &Tally| number.wrapping_sub(tally.first) < tally.results.len();
        let Some(place) = batches.iter().position(holds) else { return };
        let tally = &mut batches[place];
        tally.results[number.wrapping_sub(tally.first)] = result;
        tally.missing -= 1;
        if tally.missing == 0
            && let Some(tally) = batches.remove(place)
        {
            _ = tally.done.send(tally.results);
        }
    }

    fn undelivered(&self, error: KafkaError, stream: &StreamName) -> Error {
        let error = match error.rdkafka_error_code() {
            Some(
                code @ (Code::MessageTimedOut
                | Code::RequestTimedOut
                | Code::OperationTimedOut
                | Code::BrokerTransportFailure
                | Code::NotEnoughReplicasAfterAppend
                | Code::PurgeInflight),
            ) => {
                let message = format!("Kafka did not confirm the message in time, {WHY_LATE}");
                self.config
                    .address
                    .error(ErrorKind::OutcomeUnknown, message)
                    .with_source(code.to_string())
            }
            _ => self.config.failure("send", error),
        };
        error.with_stream(stream)
    }
}

/// Makes a producer whose batches are at most `batch_bytes` long.
async fn new_client(
    config: &Arc<Config>,
    settings: &ClientConfig,
    batch_bytes: usize,
    statistics: Option<Latest>,
) -> Result<Client> {
    let (threads, config, mut settings) = (&config.threads, config.clone(), settings.clone());
    settings.set("batch.size", batch_bytes.to_string());
    threads
        .run(move || {
            let reports = Reports {
                log_context: LogContext::of_producer(&settings, statistics),
                config: config.clone(),
                batches: Mutex::default(),
            };
            Ok(Arc::new(config.client(&settings, reports, |_| {})?))
        })
        .await
}

impl KafkaWriter {
    pub(crate) async fn open(kafka: &Kafka, settings: &WriterSettings) -> Result<Self> {
        let (mut settings, limits) =
            (kafka.config.for_producing(settings), Limits::new(&kafka.topics));
        if kafka.statistics.is_some() {
            Latest::ask_for(&mut settings);
        }
        Self::with_settings(kafka.topics.clone(), settings, limits, kafka.statistics.clone()).await
    }

    pub(crate) async fn with_settings(
        topics: Arc<Topics>,
        settings: ClientConfig,
        limits: Limits,
        statistics: Option<Latest>,
    ) -> Result<Self> {
        let (config, batch_bytes) = (topics.config().clone(), limits.batch_bytes());
        let client = new_client(&config, &settings, batch_bytes, statistics.clone()).await?;
        Ok(Self { config, topics, settings, client, limits, batch_bytes, sent: 0, statistics })
    }

    /// Asking through the producer itself teaches it the partitions that it will be sent to.
    async fn shard_count(&self, topic: &StreamName) -> Result<Option<u32>> {
        let (client, config, topic) = (self.client.clone(), self.config.clone(), topic.clone());
        let found =
            self.config.blocking(move || partitions(client.client(), &config, &topic)).await?;
        Ok(found.map(|(count, _)| count))
    }

    async fn await_reports(&self) {
        while !self.client.context().batches.lock().is_empty() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    async fn replace_client(&mut self) -> Result<()> {
        let batch_bytes = self.limits.batch_bytes();
        self.client =
            new_client(&self.config, &self.settings, batch_bytes, self.statistics.clone()).await?;
        self.batch_bytes = batch_bytes;
        Ok(())
    }

    /// Takes in the topic's settings as they were at most `max_age` ago. Returns whether batches have
    /// to be smaller than was thought.
    pub(crate) async fn learn_limits(
        &mut self,
        topic: &StreamName,
        max_age: Duration,
    ) -> Result<bool> {
        let before = self.limits.batch_bytes();
        self.limits.learn(topic, &self.topics.settings_of_existing(topic, max_age).await?);
        Ok(self.limits.batch_bytes() < before)
    }

    /// Writes a transaction's records, and stops early if one fails.
    ///
    /// A task cannot replace its client, because that would fence a later holder. So if a topic turns
    /// out to need smaller batches, the client is given only as much at a time as fits in one.
    pub(crate) async fn write_all(&mut self, mut records: &[(ShardId, Record)]) -> Result<Written> {
        if self.limits.batch_bytes() >= self.batch_bytes {
            return self.enqueue_all(records).await.await;
        }
        let mut written = Written::new();
        while !records.is_empty() {
            let now;
            (now, records) = records.split_at(self.limits.fitting_one_batch(records));
            let results = self.enqueue_all(now).await.await?;
            if results.iter().any(Result::is_err) {
                records = &[];
            }
            written.extend(results);
        }
        Ok(written)
    }

    async fn enqueue_all(&mut self, records: &[(ShardId, Record)]) -> Pending {
        if records.is_empty() {
            return Box::pin(async { Ok(Vec::new()) });
        }
        self.limits.warn_of_expired(records);
        let (first, count) = (self.sent, records.len());
        self.sent = first.wrapping_add(count);
        let (done, answer) = oneshot::channel();
        let reports = self.client.context();
        reports.batches.lock().push_back(Tally {
            first,
            missing: count,
            results: vec![Ok(None); count],
            done,
        });

        for (place, (shard, record)) in records.iter().enumerate() {
            let number = first.wrapping_add(place);
            while let Err(error) = self.enqueue(shard, record, number) {
                let is_waiting_for_reports = self.client.in_flight_count() > 0;
                if error.rdkafka_error_code() != Some(Code::QueueFull) || !is_waiting_for_reports {
                    reports.record(number, Err(reports.undelivered(error, shard.stream())));
                    break;
                }
                // Only a queue limit set in the URL leads here. Waiting in place keeps the order.
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        }
        let stopped = |_| Error::new(ErrorKind::OutcomeUnknown, "the Kafka producer stopped");
        Box::pin(async move { answer.await.map_err(stopped) })
    }

    fn enqueue(&self, shard: &ShardId, record: &Record, number: usize) -> Result<(), KafkaError> {
        let add = |headers: OwnedHeaders, header: &sea_streamer_types::Header| {
            headers.insert(Header { key: header.name(), value: header.value() })
        };
        let headers = record.headers();
        let message = BaseRecord {
            topic: shard.stream(),
            partition: Some(shard.index() as i32),
            payload: record.payload(),
            key: record.key(),
            timestamp: record.timestamp().map(|time| time.as_millis()),
            headers: (!headers.is_empty()).then(|| headers.iter().fold(OwnedHeaders::new(), add)),
            delivery_opaque: number,
        };
        self.client.send(message).map_err(|(error, _)| error)
    }
}

#[async_trait]
impl Writer for KafkaWriter {
    /// librdkafka keeps order and makes its own batches, so only the buffer need limit this.
    fn depth(&self) -> usize {
        1024
    }

    async fn prepare(&mut self, stream: &StreamName, shards: Option<u32>) -> Result<u32> {
        let mut count = self.shard_count(stream).await?;
        if self.sent == 0 && count.is_some() && self.settings.get("transactional.id").is_none() {
            // librdkafka asks for its producer ID when a broker of the cluster's own list answers, or else after
            // half a second. That answer may have come from the URL's broker.
            count = self.shard_count(stream).await?;
        }
        if count.is_none() {
            let mut options = StreamOptions::new();
            options.shards = shards;
            self.topics.create_missing(stream, NewTopic::from_options(&options)).await?;
        }
        self.learn_limits(stream, WHILE_IN_USE).await?;
        let is_transactional = self.settings.get("transactional.id").is_some();
        if self.limits.batch_bytes() < self.batch_bytes && !is_transactional {
            // The new client must not overtake the old one.
            self.await_reports().await;
            self.replace_client().await?;
            count = count.and(self.shard_count(stream).await?);
        }
        if let Some(count) = count {
            return Ok(count);
        }
        let (client, config, topic) = (self.client.clone(), self.config.clone(), stream.clone());
        self.config.blocking(move || await_leaders(client.client(), &config, &topic)).await
    }

    async fn write(&mut self, batch: &Batch) -> Result<Pending> {
        if let Some((_, cause)) = self.client.client().fatal_error() {
            tracing::warn!("replacing a Kafka producer that has failed: {cause}");
            self.replace_client().await?;
        }
        let (mut rest, mut written) = (batch.records(), Written::new());
        while let Some(place) = self.limits.suspects.find(rest) {
            written.extend(self.enqueue_all(&rest[..place]).await.await?);
            self.await_reports().await;
            written.extend(self.enqueue_all(&rest[place..=place]).await.await?);
            rest = &rest[place + 1..];
        }
        let last = self.enqueue_all(rest).await;
        if written.is_empty() {
            return Ok(last);
        }
        Ok(Box::pin(async move {
            written.extend(last.await?);
            Ok(written)
        }))
    }
}
