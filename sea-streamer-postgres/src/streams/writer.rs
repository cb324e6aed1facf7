//! A producer's batches, one statement each. The server remembers what each has got, so a retry neither
//! repeats nor overtakes.

use std::sync::Arc;

use sea_streamer_types::{
    Result, StreamName,
    backend::{Batch, Pending, Writer, WriterSettings, Written, async_trait},
    internal::was_sent_before,
};
use tokio::time::Instant;

use super::{
    append::{Appending, NOTIFY, append_call, notify, prepare},
    outbox,
};
use crate::{
    connection::{Connection, sent},
    database::Database,
    failure,
};

const SEND: &str = concat!(
    "SELECT coalesce(sea_streamer.earlier_receipt($12, $13, $14), sea_streamer.keep_receipt($12, $13, $14, ",
    append_call!(),
    "))"
);

pub(super) struct LogWriter {
    database: Arc<Database>,
    producer: String,
    connection: Option<Arc<Connection>>,
    /// When the outbox was last emptied, and of which streams.
    drained: Option<(Instant, Vec<String>)>,
}

impl LogWriter {
    pub(super) fn new(database: Arc<Database>, settings: &WriterSettings) -> Self {
        Self { database, producer: settings.producer.clone(), connection: None, drained: None }
    }

    /// Each look at the outbox takes a round trip, so one serves all the batches that were waiting by then.
    async fn drain_before(&mut self, batch: &Batch) -> Result<()> {
        let streams = outbox::streams_of(batch.records());
        if !self
            .drained
            .as_ref()
            .is_some_and(|(began, drained)| was_sent_before(batch, *began) && streams == *drained)
        {
            let began = Instant::now();
            outbox::drain_all(&self.database, &streams).await?;
            self.drained = Some((began, streams));
        }
        Ok(())
    }

    async fn connection(&mut self) -> Result<Arc<Connection>> {
        if let Some(connection) = self.connection.as_ref().filter(|it| it.is_usable()) {
            return Ok(connection.clone());
        }
        let connection = self.database.connect(Box::new(|_| ())).await?;
        tokio::try_join!(connection.prepare(SEND), connection.prepare(NOTIFY))?;
        Ok(self.connection.insert(Arc::new(connection)).clone())
    }
}

async fn send(
    database: Arc<Database>,
    connection: Arc<Connection>,
    producer: String,
    batch: Batch,
) -> Result<Written> {
    let mut appending = Appending::new(batch.records());
    let (order, streams, bytes) = (appending.take_order(), appending.streams(), appending.bytes());
    let mut call = appending.into_call(SEND);
    call.values.push(Box::new(producer));
    call.values.push(Box::new(batch.number as i64));
    call.values.push(Box::new(batch.settled as i64));
    let values = call.values();
    let (firsts, ()) = tokio::join!(biased; connection.value::<Vec<i64>>(SEND, &values), notify(&connection, &streams));
    let firsts = firsts.map_err(|error| {
        let may_pass = error.is_retryable();
        failure::in_doubt(error).with_retryable(may_pass)
    })?;
    database.note_written(bytes);
    order.written(&firsts.unwrap_or_default())
}

#[async_trait]
impl Writer for LogWriter {
    fn depth(&self) -> usize {
        3.max(2 * self.database.distance.factor())
    }

    async fn prepare(&mut self, stream: &StreamName, shards: Option<u32>) -> Result<u32> {
        prepare(&self.database, stream, shards).await
    }

    async fn write(&mut self, batch: &Batch) -> Result<Pending> {
        self.drain_before(batch).await?;
        let sending = send(
            self.database.clone(),
            self.connection().await?,
            self.producer.clone(),
            batch.clone(),
        );
        Ok(sent(Box::pin(sending)))
    }
}
