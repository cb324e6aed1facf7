//! Reads an application's tables while others hold its tasks. It creates no topic.

use std::sync::Arc;

use sea_streamer_types::{
    Result, Row,
    backend::{Claim, SessionStore, async_trait},
};

use super::compacted::ID_TRUSTED_FOR;
use super::tables::Tables;
use crate::{Kafka, client::threads};

pub(crate) struct ReadOnly(Tables);

impl ReadOnly {
    pub(crate) fn new(kafka: &Kafka, application: &str) -> Result<Self> {
        let [table, claims] = kafka.compacted.of(application, &kafka.topics);
        Ok(Self(Tables::new(&kafka.topics, Arc::new(threads(1)?), table, Some(claims))))
    }
}

#[async_trait]
impl SessionStore for ReadOnly {
    async fn claim(&self, task: &str, _: &str) -> Result<u64> {
        // Asking for the ID of a missing topic would wait for it to appear.
        if self.0.topic.exists().await? && self.0.topic.identify(ID_TRUSTED_FOR).await?.is_some() {
            self.0.open(task);
        }
        Ok(0)
    }

    fn release(&self, claim: &Claim) {
        self.0.close(&claim.task);
    }

    async fn rows_after(&self, task: &str, version: u64) -> Result<Vec<Row>> {
        if self.0.is_open(task) { self.0.rows_after(task, version).await } else { Ok(Vec::new()) }
    }

    async fn horizon(&self, task: &str) -> Result<u64> {
        if self.0.is_open(task) { self.0.horizon(task).await } else { Ok(0) }
    }
}
