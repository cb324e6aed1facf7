//! Where a handler's calls run: in the processor's own future, or on a thread for each core.

mod pool;

use std::pin::pin;

use sea_streamer_types::{Message, Result};
use tokio::time::Instant;
use tracing::Instrument;

use crate::{
    attempt::{Caller, span_of},
    handler::Handler,
    window::Done,
};
pub(crate) use pool::{Pool, cores};

pub(crate) trait Worker {
    /// How many jobs it may be given at once.
    fn capacity(&self) -> usize;

    /// Does one job. Also returns when it began, which is `given` unless it had to wait.
    async fn work(
        &self,
        input: usize,
        messages: Vec<Message>,
        given: Instant,
    ) -> (Instant, Result<Done>);
}

impl<H: Handler> Worker for Caller<H> {
    fn capacity(&self) -> usize {
        self.settings.concurrency()
    }

    async fn work(
        &self,
        input: usize,
        messages: Vec<Message>,
        given: Instant,
    ) -> (Instant, Result<Done>) {
        let handled = pin!(self.process(input, &messages)).instrument(span_of(&messages)).await;
        (given, handled.map(|(records, summary)| Done { messages, records, summary }))
    }
}
