//! Runs the operators for one record or timer, and takes all that they did back if they fail.

use std::panic::{AssertUnwindSafe, catch_unwind};

use sea_streamer_types::{Bytes, Error, ErrorKind, Message, Record, Result};
use xxhash_rust::xxh3::Xxh3;

use super::{
    cause::Cause,
    context::{Context, DEAD_LETTERS},
    envelope::Envelope,
    event::NO_TIME,
    pipeline::{Earlier, Mark},
    policy::skip,
    state::{RowKey, Store, value::Misread},
};
use crate::{
    OnFailure, Summary,
    attempt::panic_words,
    emitter::LARGEST_OUTPUT,
    letter::{HOLDS, REPARTITION, REPARTITION_SERVER},
};

/// What an attempt is about.
#[derive(Clone, Copy)]
pub(super) enum Subject<'a> {
    Message(&'a Message),
    /// A message of a repartitioning.
    Forwarded(&'a Message),
    /// Such as "a timer of", the store, the key, and the row that has what is at stake.
    Stored {
        what: &'static str,
        store: &'a Store,
        key: &'a [u8],
        row: &'a [u8],
    },
    /// The output and the key of a result that was held until the commit.
    Held(&'a str, &'a [u8]),
}

impl Subject<'_> {
    #[inline]
    fn write_cause(self, into: &mut Vec<u8>) {
        match self {
            Self::Message(message) => Cause::write_message(into, message),
            Self::Forwarded(message) => match Envelope::cause(message) {
                [] => Cause::write_message(into, message),
                cause => into.extend_from_slice(cause),
            },
            Self::Stored { what, store, key, .. } => {
                Cause::write_other(into, what, store.name(), key)
            }
            Self::Held(output, key) => {
                Cause::write_other(into, "the latest result to", output, key)
            }
        }
    }

    fn cause(self) -> Option<Cause> {
        let mut bytes = Vec::new();
        self.write_cause(&mut bytes);
        Cause::read(&bytes)
    }

    /// The same when the attempt is made again.
    fn identity(self) -> u64 {
        let (mut cause, mut hash) = (Vec::new(), Xxh3::new());
        self.write_cause(&mut cause);
        hash.update(&cause);
        match self {
            // One message may have led to many, and they have no sequence while they wait to be merged.
            Self::Forwarded(message) => {
                [message.key(), message.payload()]
                    .into_iter()
                    .flatten()
                    .for_each(|it| hash.update(it));
            }
            Self::Stored { row, .. } => hash.update(row),
            Self::Message(_) | Self::Held(..) => {}
        }
        hash.digest()
    }
}

/// A state that a context can go back to, until it is [settled](Context::settle).
#[derive(Clone, Copy)]
pub(super) struct Savepoint {
    rows: usize,
    output: usize,
    output_bytes: usize,
    held: u64,
    pipeline: Mark,
    time: i64,
    summary: Summary,
}

/// Calls a user's function.
#[inline]
pub(super) fn catching<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|panic| {
        let failed = Error::new(ErrorKind::Handler, "a function of the topology failed");
        Err(failed.with_source(panic_words(&*panic)))
    })
}

/// Whether another record would have passed.
pub(super) fn is_about_the_record(error: &Error) -> bool {
    use ErrorKind::{Handler, InvalidData, TooLarge};
    let may_be = matches!(error.kind(), Handler | InvalidData | TooLarge) || error.is_bad_record();
    may_be && !error.is_retryable() && error.cause_as::<Misread>().is_none()
}

impl Context {
    /// Nothing so far will be taken back.
    #[inline]
    pub(super) fn settle(&mut self) -> Savepoint {
        self.rows.settle();
        self.held_settled = self.held_count;
        self.savepoint()
    }

    #[inline]
    pub(super) fn savepoint(&self) -> Savepoint {
        let Self { output_bytes, held_count: held, time, summary, .. } = *self;
        Savepoint {
            rows: self.rows.mark(),
            output: self.output.len(),
            output_bytes,
            held,
            pipeline: self.pipeline.mark(),
            time,
            summary,
        }
    }

    fn roll_back(&mut self, to: Savepoint) {
        self.rows.undo(to.rows);
        self.output.truncate(to.output);
        self.causes.iter_mut().for_each(|causes| causes.truncate(to.output));
        self.typed_output.iter_mut().for_each(|typed| typed.truncate(to.output));
        self.held.iter_mut().flatten().for_each(|held| held.forget_after(to.held));
        self.pipeline.forget_after(to.pipeline);
        (self.output_bytes, self.time, self.summary) = (to.output_bytes, to.time, to.summary);
        // Timers that had fired are back.
        self.next_timers.iter_mut().flatten().for_each(|next| *next = (NO_TIME, RowKey::new()));
    }

    /// Does `work`. If that fails, all since `savepoint` is taken back, and the failure policy applies.
    /// Returns whether it has succeeded. After an error, what came before `savepoint` is still good.
    #[inline]
    pub(super) fn attempt(
        &mut self,
        subject: Subject<'_>,
        savepoint: Savepoint,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<bool> {
        if self.passes_causes_on {
            self.cause.clear();
            subject.write_cause(&mut self.cause);
        }
        let done = if self.pipeline.depth == 0 {
            self.checked(work)
        } else {
            self.checked_and_queued(subject, work)
        };
        match done {
            Ok(()) if self.search.limit.is_none() || self.pipeline.resumed.is_some() => {
                self.attempts.count += 1
            }
            Ok(()) => return self.pass_unless_refused(subject, savepoint),
            Err(error) => return self.fail(subject, savepoint, error, 0).map(|()| false),
        }
        Ok(true)
    }

    /// Does a part of an attempt that can be given up while the rest stays, and returns whether it has succeeded.
    /// If the policy is to stop, the whole attempt fails as usual.
    pub(super) fn attempt_part(
        &mut self,
        subject: Subject<'_>,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<bool> {
        let savepoint = self.savepoint();
        let error = match self.checked(work) {
            Ok(()) => return Ok(true),
            Err(error) if is_about_the_record(&error) => error,
            Err(error) => return Err(error),
        };
        let whole = Cause::read(&self.cause);
        let is_skipped = self.policy.is_skipped(whole.as_ref());
        if self.policy.on_failure == OnFailure::Stop && !is_skipped {
            return Err(error);
        }
        self.roll_back(savepoint);
        let what = subject.cause().map_or("a result".to_owned(), |cause| cause.to_string());
        let after = whole.map_or(String::new(), |whole| format!(", after {whole}"));
        let error = error.context(format_args!("cannot process {what}{after}"));
        if is_skipped {
            skip(&error, &mut self.summary);
            return Ok(false);
        }
        let (attempts, cause) = (self.attempts, self.cause.clone());
        self.give_up(subject, error, 0)?;
        (self.attempts, self.cause) = (attempts, cause);
        Ok(false)
    }

    fn checked_and_queued(
        &mut self,
        subject: Subject<'_>,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let effects = |cx: &Self| (cx.rows.mark(), cx.output.len(), cx.held_count);
        let (before, stake) = (effects(self), self.stake_of(subject)?);
        self.checked(work)?;
        let had_effects = self.pipeline.resumed.as_ref().is_some_and(|earlier| earlier.has_effects);
        self.enqueue(
            subject,
            Earlier { has_effects: had_effects || effects(self) != before, stake },
        );
        Ok(())
    }

    /// The value that a dead letter about a row has.
    fn stake_of(&self, subject: Subject<'_>) -> Result<Option<Bytes>> {
        match (&self.pipeline.resumed, subject) {
            (Some(earlier), _) => Ok(earlier.stake.clone()),
            (None, Subject::Stored { row, .. }) => {
                self.rows.read(row, |row| Bytes::copy_from_slice(row.get(8..).unwrap_or_default()))
            }
            (None, _) => Ok(None),
        }
    }

    /// Does `work`, and refuses what it has written if a backend cannot carry that.
    #[inline]
    pub(super) fn checked(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let size = |cx: &Self| cx.output_bytes + cx.rows.changed_bytes();
        let (rows, output, bytes) = (self.rows.mark(), self.output.len(), size(self));
        catching(|| work(self))?;
        if size(self) > bytes + LARGEST_OUTPUT {
            return Err(Error::new(ErrorKind::TooLarge, "one record may lead to 128 MiB at most"));
        }
        for (node, record) in &self.output[output..] {
            if let Some(Some((backend, stream))) = self.policy.outputs.get(*node) {
                backend
                    .check_message(stream, record)
                    .map_err(|error| error.with_bad_record(true))?;
            }
        }
        for (key, value) in self.rows.large_since(rows) {
            let row = Record::new(value.clone().unwrap_or_default()).with_key(key);
            let checked = self.policy.state.iter().try_for_each(|state| state.check_record(&row));
            checked
                .map_err(|error| error.context("a row cannot be stored").with_bad_record(true))?;
        }
        Ok(())
    }

    #[cold]
    fn pass_unless_refused(&mut self, subject: Subject<'_>, savepoint: Savepoint) -> Result<bool> {
        let identity = subject.identity();
        match self.search.culprit.as_ref().filter(|culprit| culprit.identity == identity) {
            Some(culprit) => {
                self.fail(subject, savepoint, culprit.error.clone(), 1).map(|()| false)
            }
            None => {
                (self.attempts.count, self.attempts.last) =
                    (self.attempts.count + 1, Some(identity));
                Ok(true)
            }
        }
    }

    #[cold]
    fn fail(
        &mut self,
        subject: Subject<'_>,
        savepoint: Savepoint,
        error: Error,
        own_refusals: usize,
    ) -> Result<()> {
        self.roll_back(savepoint);
        if self.must_redo() && is_about_the_record(&error) {
            self.pipeline.culprit = Some(subject.identity());
            return Err(error);
        }
        let what = subject.cause().map_or("a record".to_owned(), |cause| cause.to_string());
        let error = error.context(format_args!("cannot process {what}"));
        if is_about_the_record(&error) || self.policy.is_skipped(subject.cause().as_ref()) {
            return self.give_up(subject, error, own_refusals);
        }
        Err(error)
    }

    /// Applies the failure policy. Any refusals of the subject beyond its own were of its dead letter.
    #[cold]
    pub(super) fn give_up(
        &mut self,
        subject: Subject<'_>,
        error: Error,
        own_refusals: usize,
    ) -> Result<()> {
        let identity = subject.identity();
        let culprit = self.search.culprit.as_ref().filter(|culprit| culprit.identity == identity);
        self.attempts.has_culprit |= culprit.is_some();
        let refusals = culprit.map_or(0, |culprit| culprit.refusals - own_refusals);
        let stake = self.stake_of(subject)?;
        let letter = |addressed: &dyn Fn(Record) -> Record| match subject {
            Subject::Message(message) => addressed(message.into()),
            Subject::Forwarded(message) if self.policy.unrepeatable.contains(message.stream()) => {
                let holds = format!("an update on its way through {}", message.stream());
                addressed(Envelope::without_sender(message)).with_header(HOLDS, holds)
            }
            Subject::Forwarded(message) => {
                let server =
                    self.policy.servers.get(message.stream()).map_or("", |(server, _)| server);
                addressed(Envelope::without_sender(message))
                    .with_header(REPARTITION, message.stream().as_str())
                    .with_header(REPARTITION_SERVER, server)
            }
            Subject::Stored { store, key, .. } => {
                addressed(Record::new(stake.unwrap_or_default()).with_key(key))
                    .with_header(HOLDS, format!("a row of {}", store.name()))
            }
            Subject::Held(output, key) => addressed(Record::new("").with_key(key))
                .with_header(HOLDS, format!("the key of a result for {output}")),
        };
        if let Some(letter) =
            self.policy.give_up(subject.cause(), error, refusals, &mut self.summary, letter)?
        {
            self.cause.clear();
            subject.write_cause(&mut self.cause);
            self.write(DEAD_LETTERS, letter);
        }
        (self.attempts.count, self.attempts.last) = (self.attempts.count + 1, Some(identity));
        Ok(())
    }
}
