//! Publishing.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use sea_streamer_types::{
    Error, ErrorKind, Record, Result, StreamName,
    backend::{Batch, Pending, Writer, WriterSettings, Written, async_trait},
};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    MqttOptions, MqttVersion,
    broker::Broker,
    client::{Answer, Event, Identity, LARGEST_PACKET, Link},
    topic, wrong,
};

pub(crate) fn check_record(options: &MqttOptions, record: &Record) -> Result<()> {
    let is_old = options.version == MqttVersion::V3_1_1;
    let has_more =
        record.key().is_some() || record.timestamp().is_some() || !record.headers().is_empty();
    let problem = if record.payload().is_none() && (is_old || options.payload_only) {
        "a tombstone needs MQTT 5, without payload_only=true"
    } else if is_old && has_more && !options.payload_only {
        "MQTT 3.1.1 carries no key, header or timestamp; use MQTT 5, or drop them with payload_only=true"
    } else if record.shard().is_some_and(|shard| shard > 0) {
        "a topic has only shard 0"
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::InvalidData, problem))
}

/// A connection, and the task that drives it.
struct Channel {
    link: Arc<Link>,
    largest_packet: usize,
    /// Why it has ended.
    failure: Arc<Mutex<Option<Error>>>,
    task: AbortOnDropHandle<()>,
    /// The number of the last batch that it has taken.
    last_batch: u64,
}

pub(crate) struct Publisher {
    broker: Arc<Broker>,
    patience: Duration,
    channel: Option<Channel>,
    /// For each unsettled batch, the answers so far. A retry sends only the records after them.
    answers: BTreeMap<u64, Arc<Mutex<Written>>>,
    has_warned_of_no_subscriber: Arc<AtomicBool>,
}

impl Publisher {
    pub(crate) async fn open(broker: Arc<Broker>, settings: &WriterSettings) -> Result<Self> {
        settings.anchor().map_or(Ok(()), topic::check_topic)?;
        let has_group = broker.address.url().options().any(|(name, _)| name == "group");
        if has_group && broker.options.client_id.is_some() {
            return Err(wrong(
                "a producer with this client_id= would end the group's session; give it another, and no group=",
            ));
        }
        Ok(Self {
            channel: Some(Channel::open(&broker).await?),
            patience: broker.options.response_timeout.min(settings.delivery_timeout),
            broker,
            answers: BTreeMap::new(),
            has_warned_of_no_subscriber: Arc::default(),
        })
    }

    /// The connection for `batch`. A new one must begin with the oldest batch, or that would be overtaken.
    async fn channel_for(&mut self, batch: &Batch) -> Result<&mut Channel> {
        let is_oldest = batch.number == batch.settled + 1;
        let channel = match self.channel.take_if(|channel| channel.failure.lock().is_none()) {
            Some(channel) => channel,
            None if is_oldest => {
                let opening = timeout(self.patience, Channel::open(&self.broker)).await;
                opening.unwrap_or_else(|_| Err(self.broker.signed(silence())))?
            }
            None => return Err(self.broker.signed(behind_a_retry())),
        };
        let channel = self.channel.insert(channel);
        if !is_oldest && batch.number != channel.last_batch + 1 {
            return Err(self.broker.signed(behind_a_retry()));
        }
        channel.last_batch = batch.number;
        Ok(channel)
    }
}

fn silence() -> Error {
    Error::new(ErrorKind::Unavailable, "the broker did not answer in time")
}

fn behind_a_retry() -> Error {
    Error::new(ErrorKind::Unavailable, "the connection broke, and earlier messages go first")
}

impl Channel {
    async fn open(broker: &Broker) -> Result<Self> {
        let identity = Identity { publishes: true, ..Identity::transient(&broker.options) };
        let mut connection = broker.connect(&identity).await?;
        let (accepted, options) = (connection.accepted, &broker.options);
        let cannot = |what| Err(broker.address.error(ErrorKind::Unsupported, what));
        if let Some(highest) = accepted.highest_qos.filter(|&it| options.qos > it.into()) {
            return cannot(format!("the broker takes no QoS above {highest}; add qos={highest}"));
        } else if options.retain && accepted.refuses_retain {
            return cannot("the broker retains no messages; remove retain=true".to_owned());
        }
        let (link, failure) = (connection.link.clone(), Arc::new(Mutex::new(None)));
        let ended = failure.clone();
        let task = AbortOnDropHandle::new(tokio::spawn(async move {
            let error = loop {
                match connection.next().await {
                    Ok(Event::DisconnectSent) => return drop(connection.await_close().await),
                    Ok(_) => {}
                    Err(error) => break error,
                }
            };
            // This comes before the connection is dropped, which is what ends the waiting.
            ended.lock().get_or_insert(error);
        }));
        let largest_packet = accepted.largest_packet.map_or(LARGEST_PACKET, |it| it as usize);
        Ok(Self { link, largest_packet, failure, task, last_batch: 0 })
    }
}

#[async_trait]
impl Writer for Publisher {
    async fn prepare(&mut self, stream: &StreamName, _: Option<u32>) -> Result<u32> {
        topic::check_topic(stream).map(|()| 1)
    }

    async fn write(&mut self, batch: &Batch) -> Result<Pending> {
        self.answers.retain(|&number, _| number > batch.settled);
        let answers = self.answers.entry(batch.number).or_default().clone();
        let (broker, patience) = (self.broker.clone(), self.patience);
        let has_warned = self.has_warned_of_no_subscriber.clone();
        let channel = self.channel_for(batch).await?;
        let done = answers.lock().len();
        let publish = |(shard, record): &(sea_streamer_types::ShardId, Record)| {
            channel.link.requests.publish(shard.stream(), record, channel.largest_packet)
        };
        let flight = Flight {
            notices: batch.records()[done..].iter().map(publish).collect(),
            failure: channel.failure.clone(),
            task: channel.task.abort_handle(),
            batch: batch.clone(),
            broker,
            patience,
            answers,
            has_warned,
        };
        Ok(Box::pin(flight.land()))
    }

    async fn close(&mut self) {
        if let Some(channel) = self.channel.take() {
            channel.link.requests.disconnect(false);
            _ = timeout(self.patience, channel.task).await;
        }
    }
}

/// The part of a batch that is on its way.
struct Flight {
    broker: Arc<Broker>,
    batch: Batch,
    notices: Vec<Result<BoxFuture<'static, Answer>>>,
    answers: Arc<Mutex<Written>>,
    patience: Duration,
    failure: Arc<Mutex<Option<Error>>>,
    task: tokio::task::AbortHandle,
    has_warned: Arc<AtomicBool>,
}

impl Flight {
    async fn land(mut self) -> Result<Written> {
        let (notices, batch) = (std::mem::take(&mut self.notices), self.batch.clone());
        let records = &batch.records()[batch.records().len() - notices.len()..];
        for (notice, (shard, _)) in notices.into_iter().zip(records) {
            let answer = match notice {
                Ok(notice) => timeout_at(Instant::now() + self.patience, notice).await,
                Err(error) => Ok(Answer::Refused(error.with_bad_record(true))),
            };
            let written = match answer {
                Ok(Answer::Accepted) => Ok(None),
                Ok(Answer::Unheard) => {
                    self.warn_of_no_subscriber(shard.stream());
                    Ok(None)
                }
                Ok(Answer::Refused(error)) => {
                    Err(self.broker.signed(error).with_stream(shard.stream()))
                }
                Ok(Answer::Unknown) | Err(_) => return self.interrupted(),
            };
            self.answers.lock().push(written);
        }
        Ok(std::mem::take(&mut self.answers.lock()))
    }

    fn warn_of_no_subscriber(&self, topic: &StreamName) {
        if !self.broker.options.retain && !self.has_warned.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                "nobody is subscribed to {topic:?}, so the broker has dropped a message; this is said only once"
            );
        }
    }

    /// Ends the connection, so that nothing that is queued in it can arrive after a retry.
    fn interrupted(self) -> Result<Written> {
        let cause = self.failure.lock().get_or_insert_with(silence).clone();
        self.task.abort();
        let error =
            Error::new(ErrorKind::OutcomeUnknown, "the broker has not confirmed the message");
        let error = self.broker.signed(error.with_source(cause.to_string()));
        if cause.is_retryable() {
            return Err(error.with_retryable(true));
        }
        let mut written = std::mem::take(&mut *self.answers.lock());
        written.resize(self.batch.records().len(), Err(error));
        Ok(written)
    }
}
