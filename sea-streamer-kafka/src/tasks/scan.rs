//! Reading a compacted topic's partition. These calls block.

use std::{
    ops::ControlFlow,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rdkafka::{
    Message as _,
    consumer::Consumer,
    error::{KafkaError, RDKafkaErrorCode as Code},
};
use sea_streamer_types::{ErrorKind, Position, Result, ShardId, backend::Cursor};

use super::transaction::PATIENCE;
use crate::{
    client::{Fetcher, retry_blocking},
    config::Config,
    error::kind,
    offsets::list_at,
};

const DOING: &str = "read the task's table";
/// Tasks are opened in bursts, and between those a client's threads would be idle.
const CLIENT_KEPT_FOR: Duration = Duration::from_secs(1);

/// A client that is made when it is needed, and kept only briefly.
pub(super) struct Spare {
    config: Arc<Config>,
    isolation: &'static str,
    /// With the generation that it was made in.
    client: Mutex<(Weak<Fetcher>, u64)>,
}

impl Spare {
    pub(super) fn new(config: &Arc<Config>, isolation: &'static str) -> Arc<Self> {
        Arc::new(Self { config: config.clone(), isolation, client: Mutex::default() })
    }

    /// A client may cling to a topic that has been replaced, so each `generation` gets a new one.
    pub(super) fn with<T>(
        &self,
        generation: u64,
        call: impl FnOnce(&Fetcher) -> Result<T>,
    ) -> Result<T> {
        let client = {
            let mut kept = self.client.lock();
            match kept.0.upgrade().filter(|_| kept.1 == generation) {
                Some(client) => client,
                None => {
                    let client = self.new_client()?;
                    *kept = (Arc::downgrade(&client), generation);
                    client
                }
            }
        };
        let result = call(&client);
        if result.is_err() {
            self.client.lock().0 = Weak::new();
        } else if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                tokio::time::sleep(CLIENT_KEPT_FOR).await;
                drop(client);
            });
        }
        result
    }

    fn new_client(&self) -> Result<Arc<Fetcher>> {
        let mut settings = self.config.for_reading("");
        settings.set("isolation.level", self.isolation).set("auto.offset.reset", "earliest");
        // The end of a partition is told only after a fetch has waited in vain.
        settings.set("enable.partition.eof", "true").set("fetch.wait.max.ms", "5");
        settings.set("queued.max.messages.kbytes", "4096").remove(crate::statistics::INTERVAL);
        Fetcher::new(&self.config, &settings)
    }
}

pub(super) fn end_of(fetcher: &Fetcher, partition: &ShardId) -> Result<u64> {
    let ends = fetcher.locate(std::slice::from_ref(partition), Position::Latest)?;
    Ok(ends.first().map_or(0, |end| end.next.parts().0))
}

/// Another instance's open transaction hides all that follows it from a reader of committed messages.
pub(super) fn await_decided(fetcher: &Fetcher, partition: &ShardId, end: u64) -> Result<()> {
    retry_blocking(PATIENCE, || {
        if end_of(fetcher, partition)? >= end {
            return Ok(());
        }
        Err(fetcher.config.refusal(DOING, Code::UnstableOffsetCommit))
    })
}

pub(super) enum Event<'a> {
    Record {
        offset: u64,
        key: &'a [u8],
        value: Option<&'a [u8]>,
    },
    /// There is no more for now.
    End,
}

/// Reads from the offset `from`, until `take` has had enough.
pub(super) fn scan(
    fetcher: &Fetcher,
    partition: &ShardId,
    from: u64,
    mut take: impl FnMut(Event<'_>) -> Result<ControlFlow<()>>,
) -> Result<()> {
    let (client, config) = (&fetcher.client, &fetcher.config);
    let start = list_at(&[(partition.clone(), Cursor::new(from.into(), None))]);
    client.assign(&start).map_err(|error| config.failure(DOING, error))?;
    fetcher.wake_leaders(std::slice::from_ref(partition));
    let (mut flow, mut progressed) = (ControlFlow::Continue(()), Instant::now());
    while flow.is_continue() {
        flow = match client.poll(Duration::from_millis(100)) {
            Some(Ok(message)) => take(Event::Record {
                offset: message.offset().unsigned_abs(),
                key: message.key().unwrap_or_default(),
                value: message.payload(),
            })?,
            Some(Err(KafkaError::PartitionEOF(_))) => take(Event::End)?,
            Some(Err(error)) if !is_passing(&error) => return Err(config.failure(DOING, error)),
            _ if progressed.elapsed() < PATIENCE => continue,
            _ => return Err(config.refusal(DOING, Code::OperationTimedOut)),
        };
        progressed = Instant::now();
    }
    client.unassign().map_err(|error| config.failure(DOING, error))
}

fn is_passing(error: &KafkaError) -> bool {
    let code = error.rdkafka_error_code().unwrap_or(Code::Unknown);
    code == Code::GroupAuthorizationFailed || kind(code) == ErrorKind::Unavailable
}
