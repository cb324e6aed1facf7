//! A client of the simulated server.

use std::sync::Arc;

use sea_streamer_types::{
    Error, ErrorKind, Loss, Result, StreamName, StreamOptions,
    backend::{Address, Batch, Fetched, Pending, Want, Writer, async_trait},
};

use super::{
    Server,
    data::{Data, number},
};

/// Small, so that a backlog takes many reads.
const READ_MESSAGES: usize = 50;
const READ_BYTES: usize = 1 << 20;

#[derive(Clone, Debug)]
pub(super) struct Connection {
    pub(super) server: Server,
    pub(super) address: Arc<Address>,
}

impl Connection {
    pub(super) fn data(&self) -> parking_lot::MutexGuard<'_, Data> {
        self.server.0.data.lock()
    }

    pub(super) fn fetch(&self, wants: &[Want]) -> Vec<Fetched> {
        let (mut data, mut fetched) = (self.data(), Vec::new());
        for (index, want) in wants.iter().enumerate() {
            let lost = |to, loss| Fetched::Lost(index, to, self.address.loss(&want.shard, loss));
            let (mut at, from) = (want.from, number(want.from.next));
            let (checked, loss) = data.check(&want.shard, at);
            if let Some(loss) = loss {
                fetched.push(lost(checked, loss));
                continue;
            }
            let Some(shard) = data.shard(&want.shard) else { continue };
            if from < shard.first {
                fetched.push(lost(shard.cursor(shard.first), Loss::Trimmed(None)));
                continue;
            }
            if want.until.is_some_and(|until| number(until.next) > shard.end) {
                fetched.push(lost(checked, Loss::Truncated));
                continue;
            }
            if !checked.is_identical(at) {
                fetched.push(Fetched::Skipped(index, checked));
            }
            let mut bytes = 0;
            let page = shard.from(from).take(READ_MESSAGES).take_while(|message| {
                let had_room = bytes < READ_BYTES / wants.len();
                bytes += message.size();
                had_room
            });
            let page: Vec<_> = page.cloned().collect();
            at = at.past_all(&page);
            if !page.is_empty() {
                fetched.push(Fetched::Messages(index, page));
            } else if number(at.next) < shard.end {
                fetched.push(Fetched::Skipped(index, shard.cursor(shard.end)));
            }
        }
        fetched
    }
}

pub(super) fn gone() -> Error {
    Error::new(ErrorKind::NotFound, "a stream was deleted while being written").with_retryable(true)
}

pub(super) struct SimWriter {
    pub(super) connection: Connection,
    pub(super) producer: String,
}

#[async_trait]
impl Writer for SimWriter {
    async fn prepare(&mut self, stream: &StreamName, shards: Option<u32>) -> Result<u32> {
        let mut data = self.connection.data();
        data.create(stream, &StreamOptions::new().shards(shards.unwrap_or(1)));
        Ok(data.streams[stream].shards.len() as u32)
    }

    /// A batch is written once, and only after all before it that may yet be retried.
    async fn write(&mut self, batch: &Batch) -> Result<Pending> {
        let server = &self.connection.server;
        let written = server.change(|data| {
            let done = data.producers.entry(self.producer.clone()).or_default();
            done.retain(|&number| number > batch.settled);
            if done.contains(&batch.number) {
                return Ok(vec![Ok(None); batch.records().len()]);
            }
            if batch.number - 1 > batch.settled && !done.contains(&(batch.number - 1)) {
                return Err(Error::new(ErrorKind::Unavailable, "an earlier batch comes first"));
            }
            let sequences = data.append(batch.records(), server.0.marks).ok_or_else(gone)?;
            data.producers.entry(self.producer.clone()).or_default().insert(batch.number);
            Ok(sequences.into_iter().map(|sequence| Ok(Some(sequence))).collect())
        });
        Ok(Box::pin(async { written }))
    }
}
