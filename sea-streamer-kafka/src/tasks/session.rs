//! One transactional producer for all the tasks that an instance holds.

use std::sync::Arc;

use parking_lot::Mutex;
use sea_streamer_types::{
    Error, ErrorKind, Result, Row, StreamName,
    backend::{Claim, Committed, SessionStore, TaskWrite, Writer, WriterSettings, async_trait},
};
use tokio::sync::{Semaphore, oneshot};
use tracing::Instrument;

use super::{
    claims::{Claims, Entry},
    cluster::{Application, Kafka},
    compacted::{CompactedTopic, ID_TRUSTED_FOR},
    producer::id_of_task,
    tables::{Tables, Work},
};
use crate::client::threads;

/// Each has a client of its own.
const ADOPTIONS_AT_ONCE: usize = 3;
/// Besides those, a transaction and a reading of the table.
const CALLS_AT_ONCE: usize = ADOPTIONS_AT_ONCE + 2;

pub(super) struct Session(Arc<Shared>);

struct Shared {
    application: Arc<Application>,
    /// Locked for each transaction.
    claims: tokio::sync::Mutex<Claims<Kafka>>,
    /// What has come up since the lock was last free, and shares a transaction. It has at most one of each
    /// kind for a holder.
    pending: Mutex<Pending>,
    adoptions: Semaphore,
}

#[derive(Default)]
struct Pending {
    /// The task and its holder. The reply is the table's identity, if the task has to be adopted in it.
    claims: Vec<((String, String), Reply)>,
    releases: Vec<Claim>,
    notes: Vec<Entry>,
    is_announced: bool,
}

type Reply = oneshot::Sender<Result<Option<String>>>;

impl Session {
    pub(super) fn new(
        kafka: &crate::Kafka,
        application: &str,
        settings: &WriterSettings,
        table: Arc<CompactedTopic>,
        claims: Arc<CompactedTopic>,
    ) -> Result<Self> {
        let threads = Arc::new(threads(CALLS_AT_ONCE)?);
        let application = Arc::new(Application {
            name: application.to_owned(),
            topics: kafka.topics.clone(),
            tables: Tables::new(&kafka.topics, threads.clone(), table, Some(claims.clone())),
            threads,
            settings: settings.clone(),
            refusals: Arc::default(),
            claims,
        });
        Ok(Self(Arc::new(Shared {
            claims: Claims::new(Kafka::new(application.clone())).into(),
            application,
            pending: Mutex::default(),
            adoptions: Semaphore::new(ADOPTIONS_AT_ONCE),
        })))
    }

    /// The work is a task of its own, so that a caller who gives up leaves no transaction open.
    fn queue(&self, add: impl FnOnce(&mut Pending)) {
        let mut pending = self.0.pending.lock();
        add(&mut pending);
        if let Ok(runtime) = tokio::runtime::Handle::try_current()
            && !std::mem::replace(&mut pending.is_announced, true)
        {
            runtime.spawn(self.0.clone().serve().in_current_span());
        }
    }

    /// Takes the task from release 0.9, by its own means: fences the task's transactional ID, and commits
    /// the barrier under that. So all that the release has committed comes before the barrier, and it
    /// must read past that to open the task again.
    async fn adopt(&self, task: &str, table: String) -> Result<()> {
        let (application, _turn) = (&self.0.application, self.0.adoptions.acquire().await);
        let (tables, id) = (&application.tables, id_of_task(&application.name, task));
        let mut producer = application.take_over(&id, &tables.topic).await?;
        let barrier = Work::barriers([tables.topic.partition_of(task)].into_iter());
        tables.commit(&mut producer, &barrier, None).await.map_err(|failed| failed.error)?;
        self.queue(|pending| pending.notes.push(Entry::Adopted { task: task.to_owned(), table }));
        Ok(())
    }
}

impl Shared {
    async fn serve(self: Arc<Self>) {
        let mut claims = self.claims.lock().await;
        let Pending { claims: mut asked, releases, notes, .. } =
            std::mem::take(&mut *self.pending.lock());
        let tables = &self.application.tables;
        notes.into_iter().for_each(|note| claims.note(note));
        for claim in releases {
            if claims.release(&claim) {
                tables.close(&claim.task);
            }
        }
        asked.retain(|(_, reply)| !reply.is_closed());
        if !asked.is_empty() {
            let (wanted, replies): (Vec<_>, Vec<_>) = asked.into_iter().unzip();
            let claimed = self.claim(&mut claims, &wanted).await;
            // All are open before any reads its table, so that they share the reading.
            if claimed.is_ok() {
                wanted.iter().for_each(|(task, _)| tables.open(task));
            }
            for ((task, _), reply) in wanted.iter().zip(replies) {
                let to_adopt = |table: &String| !claims.ledger.is_adopted(task, table);
                _ = reply.send(claimed.clone().map(|table| Some(table).filter(to_adopt)));
            }
        }
        if let Err(error) = claims.flush().await {
            tracing::debug!("whoever opens the released tasks will fence this instance: {error}");
        }
    }

    /// Returns the table's identity.
    async fn claim(
        &self,
        claims: &mut Claims<Kafka>,
        wanted: &[(String, String)],
    ) -> Result<String> {
        let topic = &self.application.tables.topic;
        // The producer comes first, so that the barriers follow the topic's creation at once.
        if !topic.exists().await? {
            claims.renew().await?;
        }
        let is_new = topic.prepare().await?;
        let missing = || self.application.topics.config().address.no_such_stream(topic.name());
        let table = topic.identify(ID_TRUSTED_FOR).await?;
        let table = table.ok_or_else(|| missing().with_retryable(true))?.to_string();
        if let Ok(producer) = claims.cluster.producer() {
            producer.meet(topic.name()).await?;
        }
        if is_new {
            claims.commit(&[], &Work::barriers(topic.partitions())).await?;
            claims.note(Entry::Adopted { task: String::new(), table: table.clone() });
        }
        claims.claim(wanted).await.map(|()| table)
    }
}

/// Opening a task writes nothing of the task's, so it can always be tried again.
fn retryable_if_contended(error: Error) -> Error {
    if !matches!(error.kind(), ErrorKind::Fenced | ErrorKind::OutcomeUnknown) {
        return error;
    }
    Error::new(ErrorKind::Unavailable, "cannot claim the task").with_source(error)
}

#[async_trait]
impl SessionStore for Session {
    async fn claim(&self, task: &str, holder: &str) -> Result<u64> {
        let (reply, answer) = oneshot::channel();
        self.queue(|pending| pending.claims.push(((task.to_owned(), holder.to_owned()), reply)));
        let stopped = |_| Error::new(ErrorKind::Closed, "the Kafka session has stopped");
        if let Some(table) = answer.await.map_err(stopped)?.map_err(retryable_if_contended)? {
            self.adopt(task, table).await.map_err(retryable_if_contended)?;
            // What has been prefetched for it may lack the release's last commits.
            self.0.application.tables.open(task);
        }
        Ok(0)
    }

    fn release(&self, claim: &Claim) {
        self.queue(|pending| pending.releases.push(claim.clone()));
    }

    async fn prepare(&self, stream: &StreamName, shards: Option<u32>) -> Result<u32> {
        let mut claims = self.0.claims.lock().await;
        if claims.cluster.producer().is_err() {
            claims.renew().await.map_err(retryable_if_contended)?;
        }
        claims.cluster.producer()?.writer.prepare(stream, shards).await
    }

    async fn rows_after(&self, task: &str, version: u64) -> Result<Vec<Row>> {
        self.0.application.tables.rows_after(task, version).await
    }

    async fn horizon(&self, task: &str) -> Result<u64> {
        self.0.application.tables.horizon(task).await
    }

    async fn commit(&self, writes: Vec<TaskWrite>) -> Result<Vec<Committed>> {
        let (mut work, mut claims) = (Work::default(), Vec::new());
        for TaskWrite { claim, records, changes } in writes {
            self.0.application.refusals.check(&records)?;
            self.0.application.tables.add(&mut work, &claim.task, records, changes);
            claims.push(claim);
        }
        let versions = self.0.claims.lock().await.commit(&claims, &work).await?;
        let committed =
            |version: Option<u64>| Committed { revision: 0, version: version.unwrap_or(0) };
        Ok(versions.into_iter().map(committed).collect())
    }
}
