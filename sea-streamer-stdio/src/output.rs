//! Shares one output among all the producers of a process, whole lines at a time.

use std::{collections::HashMap, io::Write, sync::Arc};

use parking_lot::Mutex;
use sea_streamer_types::{
    Error, ErrorKind, Result, ShardId, StreamName, Timestamp,
    backend::{Batch, Pending, Writer, async_trait},
};
use tokio::sync::{mpsc, oneshot};

use crate::{Format, format::Encoder};

const REMEMBERED_SHARDS: usize = 16_384;

type Job = (Vec<u8>, oneshot::Sender<Result<()>>);

pub(crate) struct Output {
    jobs: mpsc::Sender<Job>,
    /// Here until the first producer starts the writing thread.
    unstarted: Mutex<Option<Printer>>,
    sequences: Mutex<Sequences>,
}

/// The next sequence of each shard. A program may write to whatever shards its input names, so once there are
/// too many they are forgotten, and all go on from the highest: sequences then have gaps, but still rise.
#[derive(Default)]
struct Sequences {
    next: HashMap<ShardId, u64>,
    floor: u64,
}

impl Sequences {
    fn next_of(&mut self, shard: &ShardId) -> &mut u64 {
        if self.next.len() >= REMEMBERED_SHARDS && !self.next.contains_key(shard) {
            self.floor = self.next.drain().map(|(_, next)| next).fold(self.floor, u64::max);
        }
        self.next.entry(shard.clone()).or_insert(self.floor)
    }
}

struct Printer {
    sink: Box<dyn Write + Send>,
    jobs: mpsc::Receiver<Job>,
}

impl Output {
    pub(crate) fn new(sink: Box<dyn Write + Send>) -> Arc<Self> {
        let (jobs, queue) = mpsc::channel(4);
        let unstarted = Mutex::new(Some(Printer { sink, jobs: queue }));
        Arc::new(Self { jobs, unstarted, sequences: Mutex::default() })
    }
}

impl Printer {
    fn run(mut self) {
        // After a failed write the last line may be torn, so nothing may follow it.
        let mut health = Ok(());
        while let Some((lines, done)) = self.jobs.blocking_recv() {
            health = health.and_then(|()| {
                let written = self.sink.write_all(&lines).and_then(|()| self.sink.flush());
                written.map_err(|cause| crate::error::io_error("write the output", cause))
            });
            _ = done.send(health.clone());
        }
    }
}

pub(crate) struct LineWriter {
    output: Arc<Output>,
    encoder: Encoder,
}

impl LineWriter {
    pub(crate) fn open(output: Arc<Output>, format: Format) -> Result<Self> {
        // Not the runtime's blocking pool: that would keep the program from ending on a stuck pipe.
        if let Some(printer) = output.unstarted.lock().take() {
            let thread = std::thread::Builder::new().name("sea-streamer-stdout".into());
            (thread.spawn(move || printer.run())).map_err(|cause| {
                crate::error::io_error("start a thread to write the output", cause)
            })?;
        }
        Ok(Self { output, encoder: Encoder::new(format) })
    }
}

fn printer_stopped() -> Error {
    Error::new(ErrorKind::Closed, "the thread that writes the output has stopped")
}

#[async_trait]
impl Writer for LineWriter {
    async fn prepare(&mut self, _: &StreamName, shards: Option<u32>) -> Result<u32> {
        Ok(shards.unwrap_or(1))
    }

    async fn write(&mut self, batch: &Batch) -> Result<Pending> {
        let slot = self.output.jobs.reserve().await.map_err(|_| printer_stopped())?;
        let now = Timestamp::now();
        let size = batch.records().iter().map(|(_, record)| record.size() + 64).sum();
        let (mut lines, mut written) =
            (Vec::with_capacity(size), Vec::with_capacity(batch.records().len()));
        // Held until the job is queued, so that sequences rise in the order of the output.
        let mut sequences = self.output.sequences.lock();
        for run in batch.records().chunk_by(|a, b| a.0 == b.0) {
            let next = sequences.next_of(&run[0].0);
            for (shard, record) in run {
                let time = record.timestamp().unwrap_or(now);
                self.encoder.write(shard, (*next).into(), time, record, &mut lines);
                written.push(Ok(Some((*next).into())));
                *next += 1;
            }
        }
        let (done, printed) = oneshot::channel();
        slot.send((lines, done));
        Ok(Box::pin(async { printed.await.map_err(|_| printer_stopped())?.map(|()| written) }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sequences_rise_in_any_number_of_shards_with_bounded_memory() {
        let (mut sequences, mut last) = (Sequences::default(), HashMap::new());
        for index in 0..3 * REMEMBERED_SHARDS as u32 {
            for shard in [ShardId::new("ever new", index), ShardId::new("few", index % 3)] {
                let next = sequences.next_of(&shard);
                assert!(last.insert(shard, *next) < Some(*next));
                *next += 1;
            }
            assert!(sequences.next.len() <= REMEMBERED_SHARDS);
        }
    }
}
