//! The steps of the [claims](super::claims) protocol, on a real cluster.

use std::{ops::ControlFlow, sync::Arc};

use sea_streamer_types::{
    Error, ErrorKind, Record, Result, ShardId,
    backend::{WriterSettings, async_trait},
    internal::Threads,
};

use super::{
    claims::{Cluster, Entry, Ledger},
    compacted::{CompactedTopic, ID_TRUSTED_FOR},
    producer::{TransactionalProducer, id_of_session},
    scan::{Event, scan},
    tables::{Tables, Work, retryable_if_missing},
    transaction::Failed,
};
use crate::topics::Topics;

/// All that a session's parts share.
pub(super) struct Application {
    pub(super) name: String,
    pub(super) topics: Arc<Topics>,
    pub(super) threads: Arc<Threads>,
    pub(super) settings: WriterSettings,
    pub(super) refusals: Arc<crate::suspects::Refusals>,
    pub(super) tables: Tables,
    pub(super) claims: Arc<CompactedTopic>,
}

pub(super) async fn prepare_claims(table: &CompactedTopic, claims: &CompactedTopic) -> Result<()> {
    // If it has been deleted, a session may still trust a claim in it for so long.
    if !claims.exists().await? && table.exists().await? {
        tokio::time::sleep(ID_TRUSTED_FOR).await;
    }
    claims.prepare().await.map(drop)
}

impl Application {
    /// A producer that writes to no stream of the application's.
    pub(super) async fn take_over(
        &self,
        id: &str,
        topic: &CompactedTopic,
    ) -> Result<TransactionalProducer> {
        let mut settings = self.settings.clone();
        settings.streams.clear();
        TransactionalProducer::open(&self.topics, &self.threads, id, &settings, topic.name()).await
    }
}

pub(super) struct Kafka {
    application: Arc<Application>,
    producer: Option<TransactionalProducer>,
    /// That of the claims, when the protocol last asked.
    generation: u64,
}

impl Kafka {
    pub(super) fn new(application: Arc<Application>) -> Self {
        Self { application, producer: None, generation: 0 }
    }

    pub(super) fn producer(&mut self) -> Result<&mut TransactionalProducer> {
        let address = &self.application.topics.config().address;
        self.producer.as_mut().ok_or_else(|| address.fenced())
    }

    fn partition(&self) -> ShardId {
        ShardId::new(self.application.claims.name(), 0)
    }

    fn lost_claims(&self) -> Error {
        let error = self.error(ErrorKind::Unavailable, "the topic has lost claims");
        error.with_stream(self.application.claims.name())
    }
}

#[async_trait]
impl Cluster for Kafka {
    type Work = Work;
    type Done = Vec<Option<u64>>;

    async fn generation(&mut self) -> Result<u64> {
        let Application { tables, claims, .. } = &*self.application;
        if claims.identify(ID_TRUSTED_FOR).await?.is_none() {
            prepare_claims(&tables.topic, claims).await?;
        }
        self.generation = claims.generations();
        Ok(self.generation)
    }

    async fn begin(&mut self) -> Result<String> {
        self.producer = None;
        let Application { name, topics, threads, settings, tables, claims, refusals } =
            &*self.application;
        let session = uuid::Uuid::new_v4().simple().to_string();
        let id = id_of_session(name, &session);
        let mut producer =
            TransactionalProducer::open(topics, threads, &id, settings, claims.name()).await?;
        producer.refusals = refusals.clone();
        if tables.topic.exists().await? {
            producer.meet(tables.topic.name()).await?;
        }
        self.producer = Some(producer);
        Ok(session)
    }

    async fn fence(&mut self, session: &str) -> Result<()> {
        let id = id_of_session(&self.application.name, session);
        self.application.take_over(&id, &self.application.claims).await.map(drop)
    }

    async fn append(&mut self, entries: &[Entry]) -> Result<u64> {
        let (claims, partition) = (self.application.claims.clone(), self.partition());
        let record = |entry: &Entry| {
            let (key, value) = entry.encode();
            let record =
                value.map_or_else(Record::tombstone, |value| Record::new(value.to_owned()));
            (partition.clone(), record.with_key(key))
        };
        let records: Vec<_> = entries.iter().map(record).collect();
        let before = claims.log(&partition);
        let mut open = self.producer()?.write(&records).await?;
        let (first, last) = (open.offset(0), open.offset(records.len().saturating_sub(1)));
        let end = last.map_or(0, |last| last + 1);
        if let Some(first) = first {
            claims.observe(&partition, before, first, end);
        }
        if claims.generations() != self.generation {
            open.failure.get_or_insert_with(|| self.lost_claims());
        }
        let finished = self.producer()?.finish(open).await;
        finished.map(|()| end).map_err(|failed| retryable_if_missing(failed.error))
    }

    async fn read(&mut self, mut ledger: Ledger, end: u64) -> Result<Ledger> {
        let Application { tables, threads, .. } = &*self.application;
        let (client, generation) = (tables.uncommitted.clone(), tables.generations());
        let partition = self.partition();
        let problem = "a claim has a newer format version; upgrade this program";
        let newer = self.error(ErrorKind::Unsupported, problem).with_stream(partition.stream());
        let read = threads.run(move || {
            let from = ledger.next;
            let take = |event: Event<'_>| {
                let Event::Record { offset, key, value } = event else {
                    return Ok(ControlFlow::Break(()));
                };
                ledger.add(offset, Entry::decode(key, value).ok_or_else(|| newer.clone())?);
                Ok(ControlFlow::Continue(()))
            };
            client.with(generation, |client| scan(client, &partition, from, take))?;
            Ok(ledger)
        });
        let ledger = read.await.map_err(retryable_if_missing)?;
        if ledger.next < end { Err(self.lost_claims()) } else { Ok(ledger) }
    }

    async fn commit(&mut self, work: &Work) -> Result<Self::Done, Failed> {
        let (application, generation) = (self.application.clone(), self.generation);
        application.tables.commit(self.producer()?, work, Some(generation)).await
    }

    fn error(&self, kind: ErrorKind, message: &str) -> Error {
        self.application.topics.config().address.error(kind, message)
    }

    fn fenced(&self) -> Error {
        self.application.topics.config().address.fenced()
    }
}
