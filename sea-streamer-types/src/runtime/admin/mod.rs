//! The part of administration that is the same on every backend.

mod info;

pub use info::{
    GroupInfo, GroupPosition, MemberInfo, ShardInfo, StreamChanges, StreamInfo, StreamOptions,
};

use crate::{
    Capability, Error, ErrorKind, Position, Result, ShardId, StreamName,
    backend::Subscription,
    backend::{Admin, Backend, Cursor, describe_members},
    model::limits::{check_name, check_shard_count},
    model::pattern::Pattern,
    runtime::common::check_stream,
};

pub(crate) fn of(backend: &dyn Backend) -> Result<&dyn Admin> {
    backend.admin().ok_or_else(|| backend.address().cannot("administer streams or groups"))
}

pub(crate) async fn locate(
    backend: &dyn Backend,
    shards: Vec<ShardId>,
    position: Position,
) -> Result<Vec<(ShardId, Cursor)>> {
    if shards.is_empty() {
        return Ok(Vec::new());
    }
    let cursors = backend.locate(&shards, position).await?;
    Ok(shards.into_iter().zip(cursors).collect())
}

/// The shards of streams that must all exist.
async fn shards_of(backend: &dyn Backend, streams: &[StreamName]) -> Result<Vec<ShardId>> {
    of(backend)?;
    streams.iter().try_for_each(|stream| check_stream(backend, stream))?;
    let assumed = backend.address().url().option("shards")?;
    assumed.map_or(Ok(()), check_shard_count)?;
    let mut shards = Vec::new();
    for (stream, count) in streams.iter().zip(backend.shard_counts(streams, assumed).await?) {
        let count = count.ok_or_else(|| backend.address().no_such_stream(stream))?;
        shards.extend(ShardId::all(stream, count));
    }
    Ok(shards)
}

/// Those of `shards` that the URL's `assign=` names, or all if it has none.
fn assigned(backend: &dyn Backend, shards: Vec<ShardId>) -> Result<Vec<ShardId>> {
    let chosen: Option<Vec<u32>> = backend.address().url().option("assign")?;
    only_assigned(shards, chosen.as_deref())
}

/// Those of `shards` whose number is `chosen`, or all if there is no choice.
///
/// # Errors
/// A chosen number is that of no shard.
pub fn only_assigned(mut shards: Vec<ShardId>, chosen: Option<&[u32]>) -> Result<Vec<ShardId>> {
    let Some(chosen) = chosen else { return Ok(shards) };
    shards.retain(|shard| chosen.contains(&shard.index()));
    match chosen.iter().find(|&&index| shards.iter().all(|shard| shard.index() != index)) {
        Some(index) => {
            let message = format!("assign= names shard {index}, but there is no such shard");
            Err(Error::new(ErrorKind::NotFound, message))
        }
        None => Ok(shards),
    }
}

pub(crate) async fn create_stream(
    backend: &dyn Backend,
    stream: &StreamName,
    mut options: StreamOptions,
) -> Result<()> {
    let admin = of(backend)?;
    check_stream(backend, stream)?;
    options.shards = backend.address().url().option("shards")?.or(options.shards);
    check_options(backend, &options)?;
    admin.create_stream(stream, &options).await.map_err(|error| error.with_stream(stream))
}

pub(crate) async fn alter_stream(
    backend: &dyn Backend,
    stream: &StreamName,
    changes: StreamChanges,
) -> Result<()> {
    let count = shards_of(backend, std::slice::from_ref(stream)).await?.len() as u32;
    let mut asked = StreamOptions::new();
    (asked.shards, asked.max_age) = (changes.shards, changes.max_age.flatten());
    (asked.max_bytes, asked.max_messages) =
        (changes.max_bytes.flatten(), changes.max_messages.flatten());
    check_options(backend, &asked)?;
    if changes.shards.is_some_and(|shards| shards < count) {
        let message = format!(
            "the stream has {count} shards, and cannot have fewer; relay it into a new stream"
        );
        return Err(Error::config(message).with_stream(stream));
    }
    let old = of(backend)?.stream_options(stream).await?.shards(count);
    let mut new = old.clone().shards(changes.shards.unwrap_or(count));
    new.max_age = changes.max_age.unwrap_or(old.max_age);
    new.max_bytes = changes.max_bytes.unwrap_or(old.max_bytes);
    new.max_messages = changes.max_messages.unwrap_or(old.max_messages);
    of(backend)?.alter_stream(stream, &old, &new).await.map_err(|error| error.with_stream(stream))
}

fn check_options(backend: &dyn Backend, options: &StreamOptions) -> Result<()> {
    options.shards.map_or(Ok(()), check_shard_count)?;
    let max_age = options.max_age.map(|age| age.as_millis());
    let limits = [options.replication.map(u64::from), options.max_bytes, options.max_messages];
    let mut limits = limits.into_iter().map(|limit| limit.map(u128::from)).chain([max_age]);
    if limits.any(|limit| limit.is_some_and(|limit| limit == 0 || limit > 1 << 52)) {
        return Err(Error::config("replication and retention limits must be from 1 to 2^52"));
    }
    for (is_asked_for, capability, what) in [
        (options.compact, Capability::Compaction, "compact a stream"),
        (options.replication > Some(1), Capability::Replication, "set replication for a stream"),
        (
            options.max_messages.is_some(),
            Capability::RetentionByCount,
            "limit a stream by its number of messages; limit its bytes or age",
        ),
    ] {
        if is_asked_for && !backend.capabilities().has(capability) {
            return Err(backend.address().cannot(what));
        }
    }
    Ok(())
}

pub(crate) async fn describe_stream(
    backend: &dyn Backend,
    stream: StreamName,
) -> Result<StreamInfo> {
    let shards = shards_of(backend, std::slice::from_ref(&stream)).await?;
    let firsts = backend.locate(&shards, Position::Earliest).await?;
    let ends = backend.locate(&shards, Position::Latest).await?;
    let options = of(backend)?.stream_options(&stream).await?.shards(shards.len() as u32);
    let shards = (shards.iter().zip(firsts).zip(ends))
        .map(|((shard, first), end)| ShardInfo {
            index: shard.index(),
            first: first.next,
            end: end.next,
            messages: first.distance_to(end).unwrap_or(0),
        })
        .collect();
    Ok(StreamInfo { name: stream, options, shards })
}

pub(crate) async fn trim_stream(
    backend: &dyn Backend,
    stream: StreamName,
    before: Position,
) -> Result<()> {
    let shards = assigned(backend, shards_of(backend, &[stream]).await?)?;
    of(backend)?.trim(&locate(backend, shards, before).await?).await
}

pub(crate) async fn delete_stream(backend: &dyn Backend, stream: StreamName) -> Result<()> {
    let shards = shards_of(backend, std::slice::from_ref(&stream)).await?;
    of(backend)?.delete_stream(&stream, shards.len() as u32).await
}

pub(crate) fn url_pattern(backend: &dyn Backend) -> Result<Option<Pattern>> {
    backend.address().url().option("match")
}

/// In order.
pub(crate) async fn list_streams(
    backend: &dyn Backend,
    pattern: Option<&Pattern>,
) -> Result<Vec<StreamName>> {
    let mut streams = of(backend)?.list_streams().await?;
    streams.retain(|stream| pattern.is_none_or(|pattern| pattern.matches(stream)));
    streams.sort();
    streams.dedup();
    Ok(streams)
}

/// Streams that are missing have none.
async fn shards_if_any(
    backend: &dyn Backend,
    streams: &[StreamName],
    assumed: Option<u32>,
) -> Result<Vec<ShardId>> {
    let counted = streams.iter().zip(backend.shard_counts(streams, assumed).await?);
    Ok(counted.flat_map(|(stream, count)| ShardId::all(stream, count.unwrap_or(0))).collect())
}

/// The shards of those of the subscription's streams that exist, assigned or not.
pub async fn existing_shards(
    backend: &dyn Backend,
    subscription: &Subscription,
) -> Result<Vec<ShardId>> {
    let assumed = backend.address().url().option("shards")?;
    match subscription.pattern() {
        None => shards_if_any(backend, &subscription.streams, assumed).await,
        pattern => shards_if_any(backend, &list_streams(backend, pattern).await?, assumed).await,
    }
}

/// The group's positions in `streams`. If none are given, in all that match `pattern`, or else in all.
async fn stored_positions(
    backend: &dyn Backend,
    group: &str,
    streams: &[StreamName],
    pattern: Option<Pattern>,
) -> Result<Vec<(ShardId, Cursor)>> {
    check_name("group", group)?;
    let shards = if streams.is_empty() {
        // Streams may be deleted meanwhile, which is no fault of this group.
        shards_if_any(backend, &list_streams(backend, pattern.as_ref()).await?, None).await?
    } else {
        shards_of(backend, streams).await?
    };
    let stored = backend.positions(group, &shards).await?;
    Ok(shards.into_iter().zip(stored).filter_map(|(shard, at)| Some((shard, at?))).collect())
}

/// A group's live members, each with those of `shards` that it owns.
pub async fn members(
    backend: &dyn Backend,
    group: &str,
    shards: &[ShardId],
) -> Result<Vec<MemberInfo>> {
    match backend.leases() {
        Some(store) => describe_members(&*store, group, shards).await,
        None => of(backend)?.members(group).await,
    }
}

fn check_is_no_mirror(
    backend: &dyn Backend,
    group: &str,
    stored: &[(ShardId, Cursor)],
) -> Result<()> {
    if !stored.iter().any(|(_, position)| position.is_mirror) {
        return Ok(());
    }
    let message = format!(
        "group {group:?} only follows the checkpoints of a topology, an exactly-once processor or a \
         program that keeps its own, so this would do nothing; reset the application, with \
         `sea-streamer reset` or its reset method"
    );
    Err(backend.address().error(ErrorKind::Unsupported, message))
}

fn no_such_group(backend: &dyn Backend, group: &str) -> Error {
    backend.address().error(ErrorKind::NotFound, format!("group {group:?} does not exist"))
}

pub(crate) async fn describe_group(backend: &dyn Backend, group: &str) -> Result<GroupInfo> {
    let stored =
        stored_positions(backend, group, backend.address().streams(), url_pattern(backend)?)
            .await?;
    let shards: Vec<_> = stored.iter().map(|(shard, _)| shard.clone()).collect();
    let mut members = members(backend, group, &shards).await?;
    members.sort_by(|a, b| a.name.cmp(&b.name));
    members.iter_mut().for_each(|member| member.shards.sort());
    if members.is_empty() && stored.is_empty() {
        return Err(no_such_group(backend, group));
    }
    let lags = lags(backend, &stored).await?;
    let mut positions = Vec::new();
    for ((shard, at), lag) in stored.into_iter().zip(lags) {
        let held_bytes = of(backend)?.held_bytes(group, &shard).await?;
        positions.push(GroupPosition { shard, next: at.next, lag, held_bytes });
    }
    Ok(GroupInfo { name: group.to_owned(), members, positions })
}

/// How many messages lie ahead of each position, where the backend can tell.
pub(crate) async fn lags(
    backend: &dyn Backend,
    positions: &[(ShardId, Cursor)],
) -> Result<Vec<Option<u64>>> {
    let shards: Vec<_> = positions.iter().map(|(shard, _)| shard.clone()).collect();
    let firsts = locate(backend, shards.clone(), Position::Earliest).await?;
    let ends = locate(backend, shards, Position::Latest).await?;
    let mut lags = Vec::new();
    for (((shard, at), (_, first)), (_, end)) in positions.iter().zip(firsts).zip(ends) {
        let mut lag = if at.next < first.next { first } else { *at }.distance_to(end);
        if lag.is_none() {
            let counted = backend.locate(std::slice::from_ref(shard), Position::Sequence(at.next));
            lag = counted.await?.first().and_then(|at| at.distance_to(end));
        }
        lags.push(lag);
    }
    Ok(lags)
}

pub(crate) async fn reset_group(
    backend: &dyn Backend,
    group: &str,
    streams: &[StreamName],
    to: Position,
) -> Result<()> {
    let stored = stored_positions(backend, group, streams, url_pattern(backend)?).await?;
    check_is_no_mirror(backend, group, &stored)?;
    let shards = match streams {
        [] => stored.into_iter().map(|(shard, _)| shard).collect(),
        streams => shards_of(backend, streams).await?,
    };
    if shards.is_empty() {
        return Err(no_such_group(backend, group));
    }
    let positions = locate(backend, assigned(backend, shards)?, to).await?;
    backend.store_positions(group, &positions).await
}

pub(crate) async fn delete_group(backend: &dyn Backend, group: &str) -> Result<()> {
    let stored = stored_positions(backend, group, &[], None).await?;
    let (named, pattern) = (backend.address().streams(), url_pattern(backend)?);
    let is_left_out = |stream: &StreamName| match &pattern {
        Some(pattern) => !pattern.matches(stream),
        None => !named.is_empty() && !named.contains(stream),
    };
    if let Some((other, _)) = stored.iter().find(|(shard, _)| is_left_out(shard.stream())) {
        return Err(Error::config(format!(
            "a group is deleted from all streams at once, and {group:?} also reads {:?}; name the server alone",
            other.stream()
        )));
    }
    // What such a server holds for a group must be possible to free, even when the checkpoints are gone.
    if !backend.forgets_what_is_read() {
        check_is_no_mirror(backend, group, &stored)?;
    }
    let shards: Vec<_> = stored.into_iter().map(|(shard, _)| shard).collect();
    if !members(backend, group, &shards).await?.is_empty() {
        return Err(backend.address().group_in_use(group));
    }
    if shards.is_empty() {
        return Err(no_such_group(backend, group));
    }
    of(backend)?.delete_group(group, &shards).await
}
