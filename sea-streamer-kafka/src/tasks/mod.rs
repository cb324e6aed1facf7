//! Transactions, with each application's tables in one compacted topic.
//!
//! An instance's [`session`] has one transactional producer for all of its tasks. Kafka fences a
//! producer and not a task, so who holds which is settled through a second topic, of [`claims`].

mod alone;
mod claims;
mod cluster;
mod compacted;
mod prefetch;
mod producer;
mod read_only;
mod scan;
mod session;
mod tables;
mod transaction;

use std::sync::Arc;

pub(crate) use compacted::CompactedTopics;
pub(crate) use read_only::ReadOnly;
use sea_streamer_types::{
    ErrorKind, Result,
    backend::{SessionStore, TaskStore, WriterSettings},
    internal::open_task_in,
};

use crate::Kafka;

/// `None` if the application's topics were made by hand, and there is none for claims.
pub(crate) async fn open_session(
    kafka: &Kafka,
    application: &str,
    settings: &WriterSettings,
) -> Result<Option<Arc<dyn SessionStore>>> {
    let [table, claims] = kafka.compacted.of(application, &kafka.topics);
    let refusal = match cluster::prepare_claims(&table, &claims).await {
        Ok(()) => {
            let session = session::Session::new(kafka, application, settings, table, claims)?;
            return Ok(Some(Arc::new(session)));
        }
        Err(error) if matches!(error.kind(), ErrorKind::Unauthorized | ErrorKind::Config) => error,
        Err(error) => return Err(error),
    };
    // Other instances may be using a topic that exists.
    if claims.exists().await.unwrap_or(false) {
        return Err(refusal);
    }
    table.prepare().await?;
    if kafka.topics.memory(table.name()).is_first("alone") {
        tracing::warn!(
            "each task gets Kafka clients and transactions of its own, which is costly with many \
             shards. To share them, create the topic {:?} with one partition and \
             cleanup.policy=compact. It could not be made: {refusal:#}",
            claims.name()
        );
    }
    Ok(None)
}

pub(crate) async fn open_task(
    kafka: &Kafka,
    application: &str,
    task: &str,
    settings: &WriterSettings,
) -> Result<Box<dyn TaskStore>> {
    match open_session(kafka, application, settings).await? {
        Some(session) => open_task_in(session, task).await,
        None => Ok(Box::new(alone::Alone::open(kafka, application, task, settings).await?)),
    }
}
