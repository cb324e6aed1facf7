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
    admin::create_topic,
    client::{Journal, OffThread, blocking, keeps_a_journal},
    config::Config,
    offsets::{await_leaders, partitions},
};

pub(crate) type Client = Arc<OffThread<ThreadedProducer<Reports>>>;

pub(crate) struct KafkaWriter {
    pub(crate) config: Arc<Config>,
    settings: ClientConfig,
    pub(crate) client: Client,
    /// Numbers every message, so that a report finds its batch without an allocation.
    sent: usize,
}

pub(crate) struct Reports {
    journal: Journal,
    config: Arc<Config>,
    batches: Mutex<VecDeque<Tally>>,
}

struct Tally {
    first: usize,
    missing: usize,
    results: Written,
    done: oneshot::Sender<Written>,
}

keeps_a_journal!(Reports);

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
                let message = "Kafka did not confirm the message in time";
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

impl KafkaWriter {
    pub(crate) async fn open(config: Arc<Config>, settings: &WriterSettings) -> Result<Self> {
        Self::with_settings(config.for_writing(settings), config).await
    }

    pub(crate) async fn with_settings(settings: ClientConfig, config: Arc<Config>) -> Result<Self> {
        blocking(move || {
            let reports = Reports {
                journal: Journal::default(),
                config: config.clone(),
                batches: Mutex::default(),
            };
            let client = Arc::new(config.client(&settings, reports, |_| {})?);
            Ok(Self { config, settings, client, sent: 0 })
        })
        .await
    }

    pub(crate) async fn enqueue_all(&mut self, records: &[(ShardId, Record)]) -> Pending {
        if records.is_empty() {
            return Box::pin(async { Ok(Vec::new()) });
        }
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
        // Asking through the producer itself teaches it the partitions that it will be sent to.
        let (client, config, topic) = (self.client.clone(), self.config.clone(), stream.clone());
        if let Some((count, _)) =
            blocking(move || partitions(client.client(), &config, &topic)).await?
        {
            return Ok(count);
        }
        let mut options = StreamOptions::new();
        options.shards = shards;
        match create_topic(&self.config, stream, &options).await {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        let (client, config, topic) = (self.client.clone(), self.config.clone(), stream.clone());
        blocking(move || await_leaders(client.client(), &config, &topic)).await
    }

    async fn write(&mut self, batch: &Batch) -> Result<Pending> {
        if let Some((_, cause)) = self.client.client().fatal_error() {
            tracing::warn!("replacing a Kafka producer that has failed: {cause}");
            *self = Self::with_settings(self.settings.clone(), self.config.clone()).await?;
        }
        Ok(self.enqueue_all(batch.records()).await)
    }
}
