//! A [`Sink`] as a [`Producer`].

use std::{pin::Pin, sync::Arc};

use async_trait::async_trait;
use futures::{Sink, SinkExt};
use tokio::sync::Mutex;

use super::{Producer, into_error};
use crate::{BoxError, Delivery, Error, ErrorKind, Record, Result};

/// A producer that feeds `sink`. A record counts as written once the sink has been flushed.
///
/// A [`Sink`] that has failed is of no more use, so its first error is the answer to every later call.
pub fn from_sink<S>(sink: S) -> impl Producer + use<S>
where
    S: Sink<Record, Error: Into<BoxError>> + Send + 'static,
{
    let failed = |cause| into_error(cause, ErrorKind::OutcomeUnknown, "the sink failed");
    let sink = Box::pin(sink.sink_map_err(failed));
    FromSink(Arc::new(Mutex::new(State { sink, fed: 0, flushed: 0, failure: None })))
}

struct FromSink(Arc<Mutex<State>>);

struct State {
    sink: Pin<Box<dyn Sink<Record, Error = Error> + Send>>,
    fed: u64,
    flushed: u64,
    failure: Option<Error>,
}

impl State {
    fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn note(&mut self, result: Result<()>) -> Result<()> {
        self.failure = result.err().map(|error| error.with_retryable(false));
        self.check()
    }

    async fn flush(&mut self, records: u64) -> Result<()> {
        if self.flushed < records {
            self.check()?;
            let result = self.sink.flush().await;
            self.note(result)?;
            self.flushed = self.fed;
        }
        Ok(())
    }
}

#[async_trait]
impl Producer for FromSink {
    async fn send_record(&self, record: Record) -> Result<Delivery> {
        let mut state = self.0.lock().await;
        state.check()?;
        let result = state.sink.feed(record).await;
        state.note(result)?;
        state.fed += 1;
        let (shared, records) = (self.0.clone(), state.fed);
        Ok(Delivery::from_future(async move {
            shared.lock().await.flush(records).await?;
            Delivery::done().await
        }))
    }

    async fn flush(&self) -> Result<()> {
        let mut state = self.0.lock().await;
        let records = state.fed;
        state.flush(records).await
    }

    async fn close(&self) -> Result<()> {
        let mut state = self.0.lock().await;
        state.check()?;
        let result = state.sink.close().await;
        state.note(result)?;
        state.flushed = state.fed;
        state.failure = Some(Error::new(ErrorKind::Closed, "the sink has been closed"));
        Ok(())
    }
}
