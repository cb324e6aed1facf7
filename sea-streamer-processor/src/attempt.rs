//! Calling the handler: retries first, then the failure policy.

use std::{any::Any, fmt::Display, panic::AssertUnwindSafe, sync::Arc};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::FutureExt;
use sea_streamer_types::{
    BoxError, Error, ErrorKind, Message, Record, Result,
    telemetry::{ERRORS, Metric, RETRIES},
};

use crate::{
    Emitter, Failure, OnFailure, Summary,
    emitter::{Emitted, LARGEST_OUTPUT, Output, weight},
    handler::Handler,
    settings::Settings,
    trace,
};

const LONGEST_CAUSE: usize = 1000;

pub(crate) struct Caller<H> {
    pub(crate) handler: H,
    pub(crate) settings: Settings,
    /// The dead-letter stream, if there is one, is the last.
    pub(crate) outputs: Arc<[Output]>,
    pub(crate) input_servers: Vec<String>,
}

struct GaveUp {
    attempts: usize,
    cause: BoxError,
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
        let failure = match self.call(messages, self.settings.retries).await {
            Ok(done) => return Ok(done),
            Err(failure) => failure,
        };
        if messages.len() == 1 || self.settings.on_failure == OnFailure::Stop {
            return self.give_up(input, messages, failure);
        }
        let (mut emitted, mut summary, mut bytes) = (Emitted::new(), Summary::default(), 0);
        for alone in messages.chunks(1) {
            let (records, counts) = self.call(alone, 0).await.or_else(|last| {
                self.give_up(
                    input,
                    alone,
                    GaveUp { attempts: failure.attempts + 1, cause: last.cause },
                )
            })?;
            bytes += records.iter().map(|(_, record)| weight(record)).sum::<usize>();
            if bytes > LARGEST_OUTPUT {
                let message = format!(
                    "the output for {} is over 128 MiB; use smaller batches",
                    describe(messages)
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
        messages: &[Message],
        retries: usize,
    ) -> Result<(Emitted, Summary), GaveUp> {
        let (mut pauses, mut attempts) = (None, 0);
        loop {
            attempts += 1;
            let Failure { cause, is_permanent } = match self.call_once(messages).await {
                Ok(records) => {
                    let (processed, emitted) = (messages.len() as u64, records.len() as u64);
                    return Ok((records, Summary { processed, emitted, ..Summary::default() }));
                }
                Err(failure) => failure,
            };
            let (first, longest) = self.settings.backoff;
            let plan = || {
                ExponentialBuilder::new()
                    .with_min_delay(first)
                    .with_max_delay(longest)
                    .with_max_times(retries)
                    .build()
            };
            let Some(pause) = pauses.get_or_insert_with(plan).next().filter(|_| !is_permanent)
            else {
                return Err(GaveUp { attempts, cause });
            };
            let what = describe(messages);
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
        let mut out =
            Emitter::new(self.outputs.clone(), cause.map(trace::context).unwrap_or_default());
        let call = AssertUnwindSafe(self.handler.call(messages, &mut out)).catch_unwind();
        let returned = match self.settings.timeout {
            Some(limit) => tokio::time::timeout(limit, call)
                .await
                .map_err(|_| format!("it took longer than {limit:?}"))?,
            None => call.await,
        };
        returned.map_err(|panic| panic_words(&*panic))??;
        Ok(out.finish()?)
    }

    fn give_up(
        &self,
        input: usize,
        messages: &[Message],
        GaveUp { attempts, cause }: GaveUp,
    ) -> Result<(Emitted, Summary)> {
        let what =
            format!("the handler failed on {} after {attempts} attempt(s)", describe(messages));
        let (stream, shard) = place_of(messages);
        count_failure(&ERRORS, messages);
        match (&self.settings.on_failure, messages) {
            (OnFailure::Skip, [_]) => {
                tracing::warn!(stream, shard, "{what}, and it is skipped: {cause:#}");
                Ok((Emitted::new(), Summary { skipped: 1, ..Summary::default() }))
            }
            (OnFailure::DeadLetter(_), [message]) => {
                let letter = dead_letter(message, &self.input_servers[input], attempts, &cause);
                let index = self.outputs.len() - 1;
                let checked = self.outputs[index].backend.check_record(&letter);
                checked.map_err(|error| {
                    error.context(format_args!("{what}, and it cannot be a dead letter"))
                })?;
                tracing::warn!(
                    stream,
                    shard,
                    "{what}, and it goes to the dead-letter stream: {cause:#}"
                );
                Ok((vec![(index, letter)], Summary { dead_lettered: 1, ..Summary::default() }))
            }
            _ => Err(Error::new(ErrorKind::Handler, what)
                .with_server(&self.input_servers[input])
                .with_source(cause)),
        }
    }
}

pub(crate) fn dead_letter(
    message: &Message,
    server: &str,
    attempts: usize,
    cause: &dyn Display,
) -> Record {
    Record::from(message)
        .with_header("sea-streamer.origin.server", server)
        .with_header("sea-streamer.origin.stream", message.stream().as_str())
        .with_header("sea-streamer.origin.shard", message.shard().to_string())
        .with_header("sea-streamer.origin.sequence", message.sequence().to_string())
        .with_header("sea-streamer.attempts", attempts.to_string())
        .with_header(
            "sea-streamer.cause",
            format!("{cause:#}").chars().take(LONGEST_CAUSE).collect::<String>(),
        )
}

pub(crate) fn panic_words(panic: &dyn Any) -> String {
    let words =
        panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
    format!("it panicked: {}", words.unwrap_or("without a message"))
}

fn count_failure(metric: &Metric, messages: &[Message]) {
    if let Some(first) = messages.first() {
        metric.count_error(
            "handling",
            &Error::new(ErrorKind::Handler, "").with_stream(first.stream()),
        );
    }
}

fn place_of(messages: &[Message]) -> (Option<&str>, Option<u32>) {
    messages.first().map(|first| (first.stream().as_str(), first.shard())).unzip()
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

fn describe(messages: &[Message]) -> String {
    match messages {
        [first, .., last] => {
            format!("messages {} to {} of {}", first.sequence(), last.sequence(), first.shard_id())
        }
        [only] => format!("message {} of {}", only.sequence(), only.shard_id()),
        [] => "no message".to_owned(),
    }
}
