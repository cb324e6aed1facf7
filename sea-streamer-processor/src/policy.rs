//! What becomes of a message that a handler has failed on, or whose output a server has refused.

use std::{sync::Arc, time::Duration};

use sea_streamer_types::{
    BoxError, Error, ErrorKind, Message, Record, Result, Timestamp,
    telemetry::{ERRORS, Metric, RETRIES},
};

use crate::{
    OnFailure, Summary,
    emitter::{Emitted, Output},
    letter::{self, ATTEMPTS, DUE, HOLDS, Origin},
};

pub(crate) struct Policy {
    pub(crate) on_failure: OnFailure,
    /// The retry streams come after the handler's outputs, and the dead-letter stream is the last.
    pub(crate) outputs: Arc<[Output]>,
    /// Each retry stream's place among the outputs, and its delay.
    pub(crate) delays: Vec<(usize, Duration)>,
    /// How many of the first inputs are retry streams. An earlier run may have had more delays.
    pub(crate) retry_inputs: usize,
    /// Each input's server, and whether that keeps its messages.
    pub(crate) inputs: Vec<(String, bool)>,
}

pub(crate) struct GaveUp {
    pub(crate) attempts: usize,
    pub(crate) cause: BoxError,
    pub(crate) is_permanent: bool,
}

/// What is to be written for some messages, and how they count.
pub(crate) type Verdict = (Emitted, Summary);

impl Policy {
    pub(crate) fn is_retry(&self, input: usize) -> bool {
        input < self.retry_inputs
    }

    fn origin(&self, input: usize, message: &Message) -> Origin {
        let first = self.is_retry(input).then(|| letter::origin(message)).flatten();
        first.unwrap_or_else(|| Origin::of(message, &self.inputs[input].0))
    }

    /// The message as it first came, if this one is its retry.
    #[inline]
    pub(crate) fn restore(&self, input: usize, message: &Message) -> Option<Message> {
        let Origin { shard, sequence, .. } =
            self.is_retry(input).then(|| letter::origin(message))??;
        Some(Message::new(shard, sequence, message.timestamp(), letter::original(message)))
    }

    /// # Errors
    /// The processor must stop here.
    pub(crate) fn give_up(
        &self,
        input: usize,
        messages: &[Message],
        why: GaveUp,
    ) -> Result<Verdict> {
        let earlier = (messages.first().filter(|_| self.is_retry(input)))
            .and_then(|retry| letter::field(retry, ATTEMPTS)?.parse().ok());
        let attempts = why.attempts.saturating_add(earlier.unwrap_or(0));
        let named = self.describe(input, messages);
        let what = match why.cause.downcast_ref().is_some_and(Error::is_bad_record) {
            true => format!("the output for {named} was refused"),
            false => format!("the handler failed on {named} after {attempts} attempt(s)"),
        };
        let next = self.delays.get(if self.is_retry(input) { input + 1 } else { 0 });
        if let ([message], Some(&(output, delay)), false) = (messages, next, why.is_permanent) {
            let due = Timestamp::now().as_millis().saturating_add(delay.as_millis() as i64);
            let letter = self.letter(input, message, attempts, &why.cause);
            let letter = letter::undated(letter).with_header(DUE, due.to_string());
            if self.outputs[output].backend.check_record(&letter).is_ok() {
                let (stream, shard) = place_of(messages);
                tracing::warn!(
                    stream,
                    shard,
                    "{what}, and it is tried again in {delay:?}: {:#}",
                    why.cause
                );
                count_failure(&RETRIES, messages);
                return Ok((
                    vec![(output, letter)],
                    Summary { postponed: 1, ..Summary::default() },
                ));
            }
        }
        let stop = Error::new(ErrorKind::Handler, &what).with_server(&self.inputs[input].0);
        let letter = |message: &Message| self.letter(input, message, attempts, &why.cause);
        match self.apply(input, messages, &what, &why.cause, letter) {
            Some(verdict) => verdict,
            None => Err(stop.with_source(why.cause)),
        }
    }

    /// What to write in place of `refused`, which was among the records for these messages.
    ///
    /// # Errors
    /// The processor must stop here.
    pub(crate) fn replace(
        &self,
        input: usize,
        messages: &[Message],
        (output, refused): (usize, Option<Record>),
        error: Error,
    ) -> Result<Verdict> {
        let named = self.describe(input, messages);
        if self.is_dead_letters(output) {
            let unfit =
                || error.context(format_args!("{named} has failed, and cannot be a dead letter"));
            let plainer = refused.and_then(|letter| letter::plainer(letter, self.is_kept(input)));
            let letter = (output, plainer.ok_or_else(unfit)?);
            return Ok((vec![letter], Summary { dead_lettered: 1, ..Summary::default() }));
        }
        let what = format!("the output for {named} was refused");
        let letter = |message: &Message| match (messages, refused) {
            // Nobody can tell which message of a batch it came from.
            ([_, _, ..], Some(result)) => {
                let stream = result.stream().or(self.outputs[output].stream.as_ref());
                let holds = format!("a result for {}", stream.map_or("", |stream| stream));
                let letters = self.outputs.last().and_then(|letters| letters.stream.as_ref());
                let result = letters.into_iter().fold(result, Record::with_stream);
                letter::write(result, Some(&self.origin(input, message)), 1, &error)
                    .with_header(HOLDS, holds)
            }
            _ => self.letter(input, message, 1, &error),
        };
        let verdict = self.apply(input, &messages[..messages.len().min(1)], &what, &error, letter);
        verdict.unwrap_or_else(|| Err(error.context(what)))
    }

    /// `None` if the policy is to stop.
    fn apply(
        &self,
        input: usize,
        messages: &[Message],
        what: &str,
        cause: &dyn std::fmt::Display,
        letter: impl FnOnce(&Message) -> Record,
    ) -> Option<Result<Verdict>> {
        let (stream, shard) = place_of(messages);
        count_failure(&ERRORS, messages);
        match (&self.on_failure, messages) {
            (OnFailure::Skip, [_]) => {
                tracing::warn!(stream, shard, "{what}, and it is skipped: {cause:#}");
                Some(Ok((Emitted::new(), Summary { skipped: 1, ..Summary::default() })))
            }
            (OnFailure::DeadLetter(_), [message]) => {
                let (index, letter) = (self.outputs.len() - 1, letter(message));
                Some(
                    match letter::fit(letter, &*self.outputs[index].backend, self.is_kept(input)) {
                        Ok(letter) => {
                            tracing::warn!(
                                stream,
                                shard,
                                "{what}, and it goes to the dead-letter stream: {cause:#}"
                            );
                            Ok((
                                vec![(index, letter)],
                                Summary { dead_lettered: 1, ..Summary::default() },
                            ))
                        }
                        Err(error) => {
                            Err(error
                                .context(format_args!("{what}, and it cannot be a dead letter")))
                        }
                    },
                )
            }
            _ => None,
        }
    }

    /// A stream that a handler has named may have its name from the message, which then is to blame.
    pub(crate) fn blame(&self, error: Error) -> Error {
        let is_named =
            |stream| self.outputs.iter().all(|output| output.stream.as_ref() != Some(stream));
        let is_the_records = error.unusable_stream().is_some_and(is_named)
            && error.kind() != ErrorKind::Unauthorized;
        if is_the_records { error.with_bad_record(true) } else { error }
    }

    pub(crate) fn is_dead_letters(&self, output: usize) -> bool {
        matches!(self.on_failure, OnFailure::DeadLetter(_)) && output + 1 == self.outputs.len()
    }

    fn is_kept(&self, input: usize) -> bool {
        self.inputs[input].1 && !self.is_retry(input)
    }

    fn letter(
        &self,
        input: usize,
        message: &Message,
        attempts: usize,
        cause: &dyn std::fmt::Display,
    ) -> Record {
        let original = self.restore(input, message).map_or_else(|| message.into(), Record::from);
        letter::write(original, Some(&self.origin(input, message)), attempts, cause)
    }

    pub(crate) fn describe(&self, input: usize, messages: &[Message]) -> String {
        match messages {
            [first, .., last] => {
                format!(
                    "messages {} to {} of {}",
                    first.sequence(),
                    last.sequence(),
                    first.shard_id()
                )
            }
            [only] => {
                let named =
                    |it: &Message| format!("message {} of {}", it.sequence(), it.shard_id());
                match self.restore(input, only) {
                    Some(first) => {
                        format!("{}, which is a retry of {}", named(only), named(&first))
                    }
                    None => named(only),
                }
            }
            [] => "no message".to_owned(),
        }
    }
}

/// How long a message of a retry stream has yet to wait.
pub(crate) fn time_until_due(message: &Message) -> Duration {
    let due = letter::field(message, DUE).and_then(|millis| millis.parse().ok());
    due.map_or(Duration::ZERO, |due| {
        let left = i64::saturating_sub(due, Timestamp::now().as_millis());
        Duration::from_millis(left.max(0).unsigned_abs())
    })
}

pub(crate) fn count_failure(metric: &Metric, messages: &[Message]) {
    if let Some(first) = messages.first() {
        metric.count_error(
            "handling",
            &Error::new(ErrorKind::Handler, "").with_stream(first.stream()),
        );
    }
}

pub(crate) fn place_of(messages: &[Message]) -> (Option<&str>, Option<u32>) {
    messages.first().map(|first| (first.stream().as_str(), first.shard())).unzip()
}
