//! A producer with a transactional ID. Opening one fences all earlier ones with that ID.

use std::{sync::Arc, time::Duration};

use rdkafka::producer::Producer;
use sea_streamer_types::{
    Error, ErrorKind, Record, Result, ShardId, StreamName,
    backend::{WriterSettings, Written},
    internal::Threads,
};

use super::transaction::{Failed, PATIENCE, Transaction, is_definite};
use crate::{
    limits::Limits,
    offsets::await_leaders,
    suspects::Refusals,
    topics::{Topics, WHILE_IN_USE},
    writer::KafkaWriter,
};

pub(super) fn id_of_session(application: &str, session: &str) -> String {
    format!("sea-streamer:{application}:{session}")
}

/// What release 0.9 fences a task by.
pub(super) fn id_of_task(application: &str, task: &str) -> String {
    format!("sea-streamer:{application}:{task}:{}", task.len())
}

pub(super) struct TransactionalProducer {
    pub(super) writer: KafkaWriter,
    /// A session's producers share them.
    pub(super) refusals: Arc<Refusals>,
    threads: Arc<Threads>,
    timeout: Duration,
}

/// A transaction whose records have been written, and which has yet to end.
pub(super) struct Open {
    transaction: Transaction,
    written: Written,
    /// Why it will be aborted.
    pub(super) failure: Option<Error>,
}

impl Open {
    /// Where the record at this place has landed.
    pub(super) fn offset(&self, place: usize) -> Option<u64> {
        Some(self.written.get(place)?.as_ref().ok()?.as_ref()?.parts().0)
    }
}

impl TransactionalProducer {
    /// `topic` is one that exists, and that it will write to.
    pub(super) async fn open(
        topics: &Arc<Topics>,
        threads: &Arc<Threads>,
        id: &str,
        settings: &WriterSettings,
        topic: &StreamName,
    ) -> Result<Self> {
        let mut limits = Limits::new(topics);
        for stream in settings.streams.iter().map(|(stream, _)| stream).chain([topic]) {
            // A stream that does not exist yet is learnt of when it is first written.
            match topics.settings(stream, WHILE_IN_USE).await {
                Ok(described) => limits.learn(stream, &described),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        let config = topics.config().clone();
        let client_settings = config.for_transactions(id, settings);
        let millis = client_settings.get("transaction.timeout.ms").and_then(|ms| ms.parse().ok());
        let writer =
            KafkaWriter::with_settings(topics.clone(), client_settings, limits, None).await?;

        let (client, topic) = (writer.client.clone(), topic.clone());
        let doing = format!("open the task, with the transactional ID {id:?}");
        let initialise = move || {
            await_leaders(client.client(), &config, &topic)?;
            client.init_transactions(PATIENCE).map_err(|error| config.failure(&doing, error))
        };
        threads.run(initialise).await?;
        let timeout = millis.map_or(settings.delivery_timeout, Duration::from_millis);
        Ok(Self { writer, refusals: Arc::default(), threads: threads.clone(), timeout })
    }

    /// Teaches it a topic's leaders and limits, for which its first message would otherwise wait.
    pub(super) async fn meet(&mut self, topic: &StreamName) -> Result<()> {
        self.writer.learn_limits(topic, WHILE_IN_USE).await?;
        let (client, config) = (self.writer.client.clone(), self.writer.config.clone());
        let topic = topic.clone();
        self.threads.run(move || await_leaders(client.client(), &config, &topic).map(drop)).await
    }

    pub(super) async fn write(&mut self, records: &[(ShardId, Record)]) -> Result<Open> {
        let (client, config) = (self.writer.client.clone(), self.writer.config.clone());
        let timeout = self.timeout;
        let begin = move || Transaction::begin(client, timeout, &config);
        let transaction = self.threads.run(begin).await?;

        let written = self.writer.write_all(records).await?;
        let failures = || written.iter().filter_map(|result| result.as_ref().err());
        let was_sent = |error: &&Error| error.kind() == ErrorKind::OutcomeUnknown;
        let failure = (failures().find(|error| error.is_bad_record()))
            .or_else(|| failures().find(|error| is_definite(error)))
            .or_else(|| failures().find(was_sent))
            .or_else(|| failures().next())
            .cloned();
        if failure.is_some() {
            self.refusals.learn(&self.writer.limits.suspects, records, &written);
        }
        Ok(Open { transaction, written, failure })
    }

    /// Commits, unless there has been a failure.
    pub(super) async fn finish(&mut self, open: Open) -> Result<(), Failed> {
        let (Open { transaction, failure, .. }, config) = (open, self.writer.config.clone());
        self.threads.run(move || Ok(transaction.finish(&config, failure))).await?
    }
}
