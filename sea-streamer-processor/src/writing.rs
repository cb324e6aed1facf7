//! Writes one shard's output, and finds the message to blame if the server refuses some of it.

use std::{ops::Range, sync::Arc};

use futures::future::try_join_all;
use sea_streamer_types::{
    Acker, Delivery, Error, Producer, Record, Result, Sequence, backend::Cursor,
};

use crate::{
    OnFailure, Summary, checkpoint, emitter::Emitted, policy::Policy, sink::OpenTask, window::Write,
};

pub(crate) struct Writing {
    pub(crate) write: Write,
    pub(crate) input: usize,
    pub(crate) policy: Arc<Policy>,
    pub(crate) acker: Acker,
}

/// Why some messages' output is not written.
pub(crate) enum Unwritten {
    Failed(Error),
    /// The output for a batch was refused. Its messages, up to this one, have to be handled one by one.
    Batch(Sequence, Error),
}

impl From<Error> for Unwritten {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// A record on its way, with its output and, if it may be needed again, a copy.
pub(crate) type Sent = (usize, Delivery, Option<Box<Record>>);

impl Writing {
    /// The messages and the records of these calls.
    fn parts(&self, calls: Range<usize>) -> (Range<usize>, Range<usize>) {
        let end = |calls: usize| calls.checked_sub(1).map_or((0, 0), |last| self.write.ends[last]);
        let (from, to) = (end(calls.start), end(calls.end));
        (from.0..to.0, from.1..to.1)
    }

    /// Counts a message by `verdict`, in place of what it had been counted as with these outputs.
    fn recount(&mut self, outputs: &[usize], verdict: Summary) {
        let summary = &mut self.write.summary;
        let counter = match outputs {
            [output] if self.policy.is_dead_letters(*output) => &mut summary.dead_lettered,
            [output] if self.policy.outputs[*output].name.is_none() => &mut summary.postponed,
            _ => {
                summary.emitted = summary.emitted.saturating_sub(outputs.len() as u64);
                &mut summary.processed
            }
        };
        *counter = counter.saturating_sub(1);
        *summary += verdict;
    }

    /// Commits the output with the checkpoint, or else only `position`. What is refused is halved until
    /// one call is left, so the others are committed as they were, and in order.
    pub(crate) async fn commit(
        mut self,
        task: &mut OpenTask,
        position: Option<Cursor>,
    ) -> Result<Summary, Unwritten> {
        if self.write.ends.is_empty() {
            transact(task, &self.policy, &[], position).await?;
        }
        let mut pending =
            Vec::from_iter(Some(0..self.write.ends.len()).filter(|all| !all.is_empty()));
        while let Some(calls) = pending.pop() {
            let (messages, records) = self.parts(calls.clone());
            let last = &self.write.messages[messages.end - 1];
            let (position, sequence) = (Some(Cursor::after(last)), last.sequence());
            match transact(task, &self.policy, &self.write.records[records.clone()], position).await
            {
                Ok(()) => {}
                Err(error) if !error.is_bad_record() || records.is_empty() => {
                    return Err(error.into());
                }
                Err(_) if calls.len() > 1 => {
                    let middle = calls.start + calls.len() / 2;
                    pending.extend([middle..calls.end, calls.start..middle]);
                    continue;
                }
                Err(error) if messages.len() > 1 => return Err(Unwritten::Batch(sequence, error)),
                Err(error) => self.commit_in_place_of(task, calls.start, error).await?,
            }
            self.acker.ack_all(&self.write.messages[messages]);
        }
        Ok(self.write.summary)
    }

    async fn commit_in_place_of(
        &mut self,
        task: &mut OpenTask,
        call: usize,
        mut error: Error,
    ) -> Result<()> {
        let (messages, records) = self.parts(call..call + 1);
        let (mut refused, position) = (
            self.write.records[records].to_vec(),
            Cursor::after(&self.write.messages[messages.start]),
        );
        loop {
            let outputs: Vec<_> = refused.iter().map(|(output, _)| *output).collect();
            let Some((output, record)) = refused.pop() else { return Err(error) };
            let message = &self.write.messages[messages.clone()];
            let (records, verdict) =
                self.policy.replace(self.input, message, (output, Some(record)), error)?;
            self.recount(&outputs, verdict);
            match transact(task, &self.policy, &records, Some(position)).await {
                Err(again) if again.is_bad_record() => (refused, error) = (records, again),
                committed => return committed,
            }
        }
    }

    /// Puts the output behind all earlier output.
    pub(crate) async fn send(&mut self, producers: &[Producer]) -> Result<Vec<Sent>> {
        let has_batches = self.write.ends.len() < self.write.messages.len();
        let keeps_all = has_batches && matches!(self.policy.on_failure, OnFailure::DeadLetter(_));
        send(producers, &self.policy, std::mem::take(&mut self.write.records), keeps_all).await
    }

    /// Waits for what has been sent, and acknowledges.
    pub(crate) async fn confirm(
        mut self,
        producers: &[Producer],
        sent: Vec<Sent>,
    ) -> Result<Summary> {
        let mut is_used = vec![false; producers.len()];
        sent.iter().for_each(|(output, ..)| is_used[*output] = true);
        let used = producers.iter().zip(is_used).filter(|(_, is_used)| *is_used);
        if try_join_all(used.map(|(producer, _)| producer.flush())).await.is_ok() {
            self.acker.ack_all(&self.write.messages);
            return Ok(self.write.summary);
        }
        // The failure may be another shard's.
        let mut sent = sent.into_iter();
        for call in 0..self.write.ends.len() {
            let (messages, records) = self.parts(call..call + 1);
            let mut waiting: Vec<_> = sent.by_ref().take(records.len()).collect();
            let mut has_failed = false;
            while let Some((output, delivery, copy)) = waiting.pop() {
                let error = match delivery.await.map_err(|error| self.policy.blame(error)) {
                    Err(error) if error.is_bad_record() => error,
                    delivered => {
                        delivered?;
                        continue;
                    }
                };
                let is_result = self.policy.outputs[output].name.is_some();
                // One letter stands for all of a message's results.
                if is_result && messages.len() == 1 && std::mem::replace(&mut has_failed, true) {
                    self.write.summary.emitted -= 1;
                    continue;
                }
                let of = &self.write.messages[messages.clone()];
                let (records, verdict) =
                    self.policy.replace(self.input, of, (output, copy.map(|copy| *copy)), error)?;
                self.recount(&[output], verdict);
                waiting.extend(send(producers, &self.policy, records, false).await?);
            }
            self.acker.ack_all(&self.write.messages[messages]);
        }
        Ok(self.write.summary)
    }
}

async fn transact(
    OpenTask { task, identity }: &mut OpenTask,
    policy: &Policy,
    records: &[(usize, Record)],
    position: Option<Cursor>,
) -> Result<()> {
    let mut transaction = task.begin();
    for (output, record) in records {
        let stream = record.stream().map_or_else(|| policy.outputs[*output].own_stream(), Ok)?;
        transaction.send(stream, record.clone())?;
    }
    if let Some(position) = position {
        transaction.put(checkpoint::KEY, checkpoint::encode(identity, position))?;
    }
    transaction.commit().await.map(drop).map_err(|error| policy.blame(error))
}

async fn send(
    producers: &[Producer],
    policy: &Policy,
    records: Emitted,
    keeps_all: bool,
) -> Result<Vec<Sent>> {
    let mut sent = Vec::with_capacity(records.len());
    for (output, record) in records {
        let producer = &producers[output];
        let copy = (keeps_all || policy.is_dead_letters(output)).then(|| Box::new(record.clone()));
        sent.push((output, producer.send(record).await?, copy));
    }
    Ok(sent)
}
