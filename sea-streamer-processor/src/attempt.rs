//! Calling the handler: retries first, then the failure policy.

use std::{any::Any, panic::AssertUnwindSafe, pin::pin, sync::Arc};

use futures::FutureExt;
use sea_streamer_types::{
    Error, ErrorKind, Message, Result,
    internal::{Outage, watch_for_waits},
    telemetry::RETRIES,
};

use crate::{
    Emitter, Failure, OnFailure, Summary,
    emitter::{Emitted, LARGEST_OUTPUT, weight},
    failure::Kind,
    handler::Handler,
    policy::{GaveUp, Policy, count_failure, place_of},
    retries::Retries,
    settings::Settings,
    trace,
};

pub(crate) struct Caller<H> {
    pub(crate) handler: H,
    pub(crate) settings: Settings,
    pub(crate) policy: Arc<Policy>,
}

impl<H: Handler> Caller<H> {
    /// What is to be written for these messages.
    ///
    /// # Errors
    /// The processor must stop here.
    pub(crate) async fn process(
        &self,
        input: usize,
        messages: &[Message],
    ) -> Result<(Emitted, Summary)> {
        let mut failure = None;
        if !self.policy.is_retry(input) {
            match self.call_once(messages).await {
                Ok(records) => return Ok(counted(messages, records)),
                Err(first) => failure = Some(first),
            }
        }
        // This future is made and moved for every message, so it holds only what most of them need.
        Box::pin(self.persist(input, messages, failure)).await
    }

    /// Goes on from the first call's failure, if that call has been made.
    async fn persist(
        &self,
        input: usize,
        messages: &[Message],
        first: Option<Failure>,
    ) -> Result<(Emitted, Summary)> {
        let failure = match self.call(input, messages, self.settings.retries, first).await {
            Ok(done) => return Ok(done),
            Err(failure) => failure,
        };
        let may_postpone = !self.policy.delays.is_empty();
        if messages.len() == 1 || self.policy.on_failure == OnFailure::Stop && !may_postpone {
            return self.policy.give_up(input, messages, failure);
        }
        let (mut emitted, mut summary, mut bytes) = (Emitted::new(), Summary::default(), 0);
        for alone in messages.chunks(1) {
            let (records, counts) = self.call(input, alone, 0, None).await.or_else(|last| {
                self.policy.give_up(input, alone, GaveUp { attempts: failure.attempts + 1, ..last })
            })?;
            bytes += records.iter().map(|(_, record)| weight(record)).sum::<usize>();
            if bytes > LARGEST_OUTPUT {
                let message = format!(
                    "the output for {} is over 128 MiB; use smaller batches",
                    self.policy.describe(input, messages)
                );
                return Err(Error::new(ErrorKind::TooLarge, message));
            }
            emitted.extend(records);
            summary += counts;
        }
        Ok((emitted, summary))
    }

    async fn call(
        &self,
        input: usize,
        messages: &[Message],
        retries: usize,
        mut first: Option<Failure>,
    ) -> Result<(Emitted, Summary), GaveUp> {
        let mut retries = Retries::new(retries, self.settings.backoff, &self.policy.on_failure);
        let restored = messages.first().and_then(|first| self.policy.restore(input, first));
        let given = restored.as_ref().map_or(messages, std::slice::from_ref);
        loop {
            let Failure { cause, kind } = match first.take() {
                Some(failure) => failure,
                None => match self.call_once(given).await {
                    Ok(records) => return Ok(counted(messages, records)),
                    Err(failure) => failure,
                },
            };
            let Some(pause) = retries.pause_after(kind) else {
                return Err(GaveUp {
                    attempts: retries.failures,
                    cause,
                    is_permanent: kind == Kind::Permanent,
                });
            };
            let what = self.policy.describe(input, messages);
            let (stream, shard) = place_of(messages);
            tracing::warn!(
                stream,
                shard,
                "the handler failed on {what}, and is retried in {pause:?}: {cause:#}"
            );
            count_failure(&RETRIES, messages);
            tokio::time::sleep(pause).await;
        }
    }

    async fn call_once(&self, messages: &[Message]) -> Result<Emitted, Failure> {
        let cause = messages.first().filter(|_| self.settings.batching.is_none());
        let mut out = Emitter::new(
            self.policy.outputs.clone(),
            cause.map(trace::context).unwrap_or_default(),
        );
        let returned = {
            // A handler's future may have kilobytes, which each wrapper that owned it would copy.
            let call = pin!(self.handler.call(messages, &mut out));
            let call = AssertUnwindSafe(call).catch_unwind();
            match self.settings.timeout {
                Some(limit) => match Box::pin(watch_for_waits(tokio::time::timeout(limit, call)))
                    .await
                {
                    (Ok(returned), _) => returned,
                    (Err(_), false) => return Err(format!("it took longer than {limit:?}").into()),
                    (Err(_), true) => {
                        let problem = format!("a codec's server has not answered within {limit:?}");
                        return Err(Outage::of(Error::new(ErrorKind::Unavailable, problem)).into());
                    }
                },
                None => call.await,
            }
        };
        returned.map_err(|panic| panic_words(&*panic))??;
        Ok(out.finish()?)
    }
}

#[inline]
fn counted(messages: &[Message], records: Emitted) -> (Emitted, Summary) {
    let (processed, emitted) = (messages.len() as u64, records.len() as u64);
    (records, Summary { processed, emitted, ..Summary::default() })
}

pub(crate) fn panic_words(panic: &dyn Any) -> String {
    let words =
        panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
    format!("it panicked: {}", words.unwrap_or("without a message"))
}

/// Its fields are worked out only if somebody listens.
#[inline]
pub(crate) fn span_of(messages: &[Message]) -> tracing::Span {
    tracing::debug_span!(
        "handle",
        stream = place_of(messages).0,
        shard = place_of(messages).1,
        sequence = messages.first().map(|first| tracing::field::display(first.sequence())),
        messages = messages.len(),
        traceparent = messages.first().and_then(trace::parent),
    )
}
