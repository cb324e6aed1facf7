//! The tasks that one instance of an application holds.

use std::{collections::HashMap, fmt, sync::Arc, time::Duration};

use tokio::sync::OnceCell;

use super::{Committer, Task, TaskOptions};
use crate::{
    Result,
    backend::{Backend, WriterSettings},
    model::stream::{check_name, check_shard_count},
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
    /// `None` within, if each task has a store of its own.
    committer: OnceCell<Option<Arc<Committer>>>,
}

impl Session {
    /// Nothing reaches the server until a task is opened.
    pub fn new(backend: Arc<dyn Backend>, application: &str, options: TaskOptions) -> Self {
        Self { backend, application: application.to_owned(), options, committer: OnceCell::new() }
    }

    /// As [`Streamer::open_task`](crate::Streamer::open_task).
    ///
    /// # Errors
    /// The same.
    pub async fn open_task(&self, name: &str) -> Result<Task> {
        let Self { backend, application, options, .. } = self;
        check_name("application", application)?;
        check_name("task", name)?;
        let address = backend.address();
        let in_url = address.url().option("shards")?;
        let mut streams = options.streams.clone();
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

        let mut settings = WriterSettings::new(DELIVERY_TIMEOUT);
        settings.streams = streams.into_iter().collect();
        let open_session = async || {
            backend
                .open_session(application, &settings)
                .await
                .map(|store| store.map(Committer::new))
        };
        let store = match self.committer.get_or_try_init(open_session).await? {
            Some(committer) => committer.open_task(name).await?,
            None => backend.open_task(application, name, &settings).await?,
        };
        let labels =
            [("server", address.server()), ("group", application), ("kind", "transaction")];
        Ok(Task {
            health: options.health.clone(),
            traffic: Traffic::sent(address.server()),
            commit_time: telemetry::COMMIT_TIME.histogram(&labels),
            backend: backend.clone(),
            store,
            router,
            name: format!("{name:?} of {application:?}"),
            spent: None,
        })
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Session({:?} on {})", self.application, self.backend.address().server())
    }
}
