//! Short-lived clients that look into partitions without disturbing a reader.

use std::{sync::Arc, time::Instant};

use rdkafka::{
    Message as _,
    consumer::Consumer,
    error::{KafkaError, RDKafkaErrorCode as Code},
    message::BorrowedMessage,
};
use sea_streamer_types::{
    ErrorKind, Loss, Position, Result, ShardId,
    backend::{Cursor, Fetched, Want},
};

use crate::{
    client::Fetcher,
    config::Config,
    error::{is_unknown_topic, kind},
    identity::Identities,
    offsets::{cursor, list_at},
};

/// This partition has no more for now.
pub(crate) struct End(pub(crate) u32);

pub(crate) fn sees_aborted(config: &Config) -> bool {
    let level = config.properties.get("isolation.level");
    level.is_some_and(|level| level.eq_ignore_ascii_case("read_uncommitted"))
}

/// The partitions' ends, open transactions included.
pub(crate) fn high_watermarks(
    config: &Arc<Config>,
    topics: &Identities,
    shards: &[ShardId],
) -> Result<Vec<Cursor>> {
    let mut settings = config.for_control();
    let client = Fetcher::new(config, settings.set("isolation.level", "read_uncommitted"))?;
    client.locate_in(topics, shards, Position::Latest)
}

/// A client that fetches little and at once, and tells where partitions end.
pub(crate) fn client(config: &Arc<Config>) -> Result<Arc<Fetcher>> {
    let mut settings = config.for_reading("");
    settings.set("enable.partition.eof", "true").set("fetch.wait.max.ms", "10");
    // A larger batch comes all the same.
    settings.remove("fetch.message.max.bytes").set("max.partition.fetch.bytes", "65536");
    Fetcher::new(config, &settings)
}

pub(crate) fn assign(probe: &Fetcher, starts: &[(ShardId, Cursor)]) -> Result<()> {
    let assigned = probe.client.incremental_assign(&list_at(starts));
    assigned.map_err(|error| probe.config.failure("assign partitions", error))?;
    probe.wake_leaders(&starts.iter().map(|(shard, _)| shard.clone()).collect::<Vec<_>>());
    Ok(())
}

/// Waits for a message or the end of a partition.
pub(crate) fn next(probe: &Fetcher) -> Result<Result<BorrowedMessage<'_>, End>> {
    let (config, started) = (&probe.config, Instant::now());
    while let Some(left) = config.timeout.checked_sub(started.elapsed()) {
        let error = match probe.client.poll(left) {
            None => continue,
            Some(Ok(message)) => return Ok(Ok(message)),
            Some(Err(KafkaError::PartitionEOF(index))) => {
                return Ok(Err(End(index.unsigned_abs())));
            }
            Some(Err(error)) => error,
        };
        match error.rdkafka_error_code().unwrap_or(Code::Unknown) {
            // The partition has changed since it was looked at.
            code if code == Code::AutoOffsetReset || is_unknown_topic(code) => {
                return Err(config.failure("check a position", error).with_retryable(true));
            }
            // This client looks for a coordinator that reading does not need.
            Code::GroupAuthorizationFailed | Code::Authentication => {}
            code if kind(code) == ErrorKind::Unavailable => {}
            _ => return Err(config.failure("check a position", error)),
        }
    }
    Err(config.refusal("check a position", Code::OperationTimedOut))
}

/// Finds the shards that will never yield a message before their `until`. Compaction can leave a tail
/// that moves no position, and a log can be cut short.
pub(crate) fn unreachable_ends(control: &Fetcher, wants: &[Want]) -> Result<Vec<Fetched>> {
    let config = &control.config;
    let shards: Vec<_> = wants.iter().map(|want| want.shard.clone()).collect();
    let topics = control.topics(shards.iter())?;
    let stable_ends = control.locate_in(&topics, &shards, Position::Latest)?;
    let (mut ends, mut fetched) = (Vec::new(), Vec::new());
    for (index, want) in wants.iter().enumerate() {
        let Some(until) = want.until.filter(|_| !topics.lacks(&want.shard, want.from)) else {
            continue;
        };
        // Below `until`, an end of partition may only be where an open transaction begins.
        if stable_ends[index].next >= until.next {
            if is_exhausted(config, want, until)? {
                fetched.push(Fetched::Skipped(index, until));
            }
            continue;
        }
        if ends.is_empty() {
            ends = high_watermarks(config, &topics, &shards)?;
        }
        if ends[index].next < until.next {
            let error = config.address.loss(&want.shard, Loss::Truncated);
            fetched.push(Fetched::Lost(index, want.from, error));
        }
    }
    Ok(fetched)
}

fn is_exhausted(config: &Arc<Config>, want: &Want, until: Cursor) -> Result<bool> {
    let probe = client(config)?;
    assign(&probe, &[(want.shard.clone(), want.from)])?;
    let first = next(&probe)?.map(|message| cursor(message.offset()));
    Ok(first.ok().is_none_or(|first| first.next >= until.next))
}
