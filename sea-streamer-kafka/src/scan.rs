//! Reading a task's rows from its partition of the table topic. These calls block.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use rdkafka::{
    Message as _,
    consumer::Consumer,
    error::{KafkaError, RDKafkaErrorCode as Code},
};
use sea_streamer_types::{ErrorKind, Position, Result, Row, ShardId, backend::Cursor};

use crate::{
    client::{Fetcher, retry_blocking},
    config::Config,
    error::kind,
    offsets::list_at,
    transaction::PATIENCE,
};

const PAGE_BYTES: usize = 1 << 20;

/// A reading of the table that is under way.
pub(crate) struct Scan {
    fetcher: Arc<Fetcher>,
    /// The version of the last row given out.
    pub(crate) version: u64,
    pub(crate) end: u64,
    is_finished: bool,
}

impl Scan {
    /// Another task's open transaction hides all that follows it, our own rows included. So this
    /// waits until everything up to the uncommitted end is decided.
    pub(crate) fn start(config: &Arc<Config>, table: &ShardId, version: u64) -> Result<Self> {
        let client = |isolation| {
            let mut settings = config.for_reading("");
            settings.set("isolation.level", isolation).set("enable.partition.eof", "true");
            Fetcher::new(config, settings.set("auto.offset.reset", "earliest"))
        };
        let end_for = |fetcher: &Fetcher| {
            let ends = fetcher.locate(std::slice::from_ref(table), Position::Latest)?;
            Ok(ends.first().map_or(0, |end| end.next.parts().0))
        };
        let (uncommitted, fetcher) = (client("read_uncommitted")?, client("read_committed")?);
        let end = end_for(&uncommitted)?;
        if version < end {
            retry_blocking(PATIENCE, || match end_for(&fetcher)? >= end {
                true => Ok(()),
                false => Err(config.refusal("read the task's table", Code::UnstableOffsetCommit)),
            })?;
            let start = list_at(&[(table.clone(), Cursor::new(version.into(), None))]);
            fetcher
                .client
                .assign(&start)
                .map_err(|error| config.failure("read the task's table", error))?;
        }
        Ok(Self { fetcher, version, end, is_finished: version >= end })
    }

    pub(crate) fn page(&mut self, prefix: &[u8]) -> Result<Vec<Row>> {
        let config = self.fetcher.config.clone();
        let (mut rows, mut bytes, mut progressed) = (Vec::new(), 0, Instant::now());
        while !self.is_finished && bytes < PAGE_BYTES {
            let message = match self.fetcher.client.poll(Duration::from_millis(100)) {
                Some(Ok(message)) => message,
                Some(Err(KafkaError::PartitionEOF(_))) => {
                    self.is_finished = true;
                    break;
                }
                Some(Err(error)) if !is_passing(&error) => {
                    return Err(config.failure("read the task's table", error));
                }
                _ if progressed.elapsed() < PATIENCE => continue,
                _ => return Err(config.refusal("read the task's table", Code::OperationTimedOut)),
            };
            progressed = Instant::now();
            let (version, key) =
                (message.offset().unsigned_abs() + 1, message.key().unwrap_or_default());
            self.is_finished = version >= self.end;
            if !key.starts_with(b"1\n") {
                let problem = "the task's table has a newer format version; upgrade this program";
                return Err(config.address.error(ErrorKind::Unsupported, problem));
            }
            if let Some(key) = key.strip_prefix(prefix) {
                bytes += 64 + key.len() + message.payload_len();
                rows.push(Row::new(
                    Bytes::copy_from_slice(key),
                    message.payload().map(Bytes::copy_from_slice),
                    version,
                ));
                self.version = version;
            }
        }
        Ok(rows)
    }
}

fn is_passing(error: &KafkaError) -> bool {
    let code = error.rdkafka_error_code().unwrap_or(Code::Unknown);
    code == Code::GroupAuthorizationFailed || kind(code) == ErrorKind::Unavailable
}
