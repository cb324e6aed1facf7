//! The tasks that one instance of an application holds.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    sync::Arc,
    time::Duration,
};

use tokio::sync::OnceCell;

use super::{Committer, SharedClaim, Task, TaskOptions};
use crate::{
    Record, Result, StreamName,
    backend::{Backend, TaskStore, WriterSettings},
    model::limits::{check_name, check_shard_count},
    runtime::producer::Router,
    telemetry::{self, Traffic},
};

const DELIVERY_TIMEOUT: Duration = Duration::from_secs(30);

/// Opens tasks that share their connections and their transactions, where the backend can do that.
/// Each is still fenced, and fails, by itself.
pub struct Session {
    backend: Arc<dyn Backend>,
    application: String,
    options: TaskOptions,
    is_read_only: bool,
    /// `None` within, if each task has a store of its own.
    committer: OnceCell<Option<Arc<Committer>>>,
}

impl Session {
    /// Nothing reaches the server until a task is opened.
    pub fn new(backend: Arc<dyn Backend>, application: &str, options: TaskOptions) -> Self {
        let (application, committer) = (application.to_owned(), OnceCell::new());
        Self { backend, application, options, is_read_only: false, committer }
    }

    /// Its tasks can only be read. Opening one fences nobody, unless the backend has no sessions.
    #[must_use]
    pub fn read_only(self) -> Self {
        Self { is_read_only: true, ..self }
    }

    /// As [`Streamer::open_task`](crate::Streamer::open_task).
    ///
    /// # Errors
    /// The same.
    pub async fn open_task(&self, name: &str) -> Result<Task> {
        let Self { backend, application, .. } = self;
        check_name("application", application)?;
        check_name("task", name)?;
        let (router, streams) = self.routes()?;
        let mut settings = WriterSettings::new(DELIVERY_TIMEOUT);
        settings.streams = streams.into_iter().collect();
        settings.tables.clone_from(&self.options.tables);
        let open_session = async || {
            let store = match self.is_read_only {
                true => backend.open_read_only_session(application, &settings).await,
                false => backend.open_session(application, &settings).await,
            };
            store.map(|store| store.map(Committer::new))
        };
        Ok(match self.committer.get_or_try_init(open_session).await? {
            Some(committer) => {
                let (store, claim) = committer.open_task(name).await?;
                Task { claim: Some(claim), ..self.task(name, store, router) }
            }
            None => self.task(name, backend.open_task(application, name, &settings).await?, router),
        })
    }

    /// `None` if the task has transactions of its own.
    pub fn claim_of(task: &Task) -> Option<SharedClaim> {
        task.claim.clone()
    }

    /// Writes the records in the name of several of this session's tasks: only if each is still held, and
    /// the server has all of its commits. With no claim, nothing is written.
    ///
    /// # Errors
    /// As [`Transaction::commit`](crate::Transaction::commit). If the outcome is unknown, it is for all
    /// these tasks. A refusal is not known to be the fault of any, unless there is only one.
    pub async fn send_jointly(
        &self,
        claims: &[SharedClaim],
        records: Vec<(StreamName, Record)>,
    ) -> Result<()> {
        let (Some(Some(committer)), [first, others @ ..]) = (self.committer.get(), claims) else {
            return Ok(());
        };
        let mut joint = self.task(first.task(), committer.joint(first, others), self.routes()?.0);
        let mut transaction = joint.begin();
        records.into_iter().try_for_each(|(stream, record)| transaction.send(stream, record))?;
        transaction.commit().await.map(drop)
    }

    /// Also returns the streams that are known to be written, each with its `shards=`.
    fn routes(&self) -> Result<(Router, BTreeMap<StreamName, Option<u32>>)> {
        let address = self.backend.address();
        let in_url = address.url().option("shards")?;
        let mut streams = self.options.streams.clone();
        for stream in address.streams() {
            let shards = streams.entry(stream.clone()).or_default();
            *shards = in_url.or(*shards);
        }
        let counts: HashMap<_, _> = streams
            .iter()
            .filter_map(|(stream, shards)| Some((stream.clone(), (*shards)?)))
            .collect();
        counts.values().try_for_each(|&shards| check_shard_count(shards))?;
        let mut router = Router::new(in_url.filter(|_| address.streams().is_empty()), true);
        router.expected_by_stream = counts;
        Ok((router, streams))
    }

    fn task(&self, name: &str, store: Box<dyn TaskStore>, router: Router) -> Task {
        let (server, application) = (self.backend.address().server(), &*self.application);
        let labels = [("server", server), ("group", application), ("kind", "transaction")];
        Task {
            health: self.options.health.clone(),
            traffic: Traffic::sent(server),
            commit_time: telemetry::COMMIT_TIME.histogram(&labels),
            backend: self.backend.clone(),
            store,
            claim: None,
            router,
            name: format!("{name:?} of {application:?}"),
            spent: None,
        }
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Session({:?} on {})", self.application, self.backend.address().server())
    }
}
