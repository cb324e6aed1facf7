//! Among how many shards an input's oldest unread messages were placed.
//!
//! No server remembers how a stream has grown, but the keys tell. Tasks begin with that count and are then
//! split, or a key would have state in two of them.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use sea_streamer_types::{Result, ShardId, Streamer, shard_for_key};

use super::{
    connections::Counts,
    contents::unread,
    layout::{Layout, Origin, OriginKind},
    manifest::Manifest,
};

const SAMPLED_SHARDS: usize = 8;
const SAMPLES_PER_SHARD: usize = 500;
/// A producer with a rule of its own gives such a sample less than once in so many times.
const LEAST_ODDS: u64 = 1 << 16;

/// Each key with the shards that it is in.
type Sample = BTreeMap<Vec<u8>, BTreeSet<u32>>;

/// Lowers `counts`, for which `layout` was made, where messages have yet to be read that were placed among fewer shards.
pub(super) async fn lower_to_oldest(
    counts: &mut Counts,
    layout: &Layout,
    recorded: &Manifest,
) -> Result<()> {
    for stage in layout.kept_stages().filter(|stage| stage.tasks > 1) {
        let logs = Vec::from_iter(stage.origins.iter().filter(|it| it.kind == OriginKind::Log));
        let had = BTreeSet::from_iter(logs.iter().map(|it| recorded.shards_of(&it.stream)));
        let had = match Vec::from_iter(had)[..] {
            [None] if !stage.stores.is_empty() => None,
            [Some(had)] if had < stage.tasks => Some(had),
            _ => continue,
        };
        let mut sample = Sample::new();
        for origin in &logs {
            add_to(&mut sample, origin, had).await?;
        }
        if let Some(count) = oldest_count(&sample, had, stage.tasks) {
            counts.extend(logs.iter().map(|origin| (origin.nodes[0], count)));
        }
    }
    Ok(())
}

/// Samples the shards beyond those that it `had`, or else the first from where the application begins.
async fn add_to(sample: &mut Sample, origin: &Origin, had: Option<u32>) -> Result<()> {
    let backend = origin.streamer.backend();
    let shards = ShardId::all(&origin.stream, origin.shards).skip(had.unwrap_or(0) as usize);
    let shards = Vec::from_iter(shards.take(SAMPLED_SHARDS));
    let mut from = vec![None; shards.len()];
    if had.is_none() {
        let stored = backend.positions(&origin.subscription.group, &shards).await?;
        let starts = backend.locate(&shards, origin.subscription.from).await?;
        from =
            stored.into_iter().zip(starts).map(|(stored, start)| stored.or(Some(start))).collect();
    }
    let (mut scan, mut taken) =
        (unread(&*backend, shards.into_iter().zip(from).collect()).await?, HashMap::new());
    loop {
        let messages = match scan.next().await {
            Err(error) if error.is_retryable() => return Err(error),
            // The task that reads there will report it.
            read => read.unwrap_or_default(),
        };
        if messages.is_empty() {
            return Ok(());
        }
        for message in &messages {
            let taken = taken.entry(message.shard()).or_insert(0);
            *taken += 1;
            if let Some(key) = message.key().filter(|_| *taken <= SAMPLES_PER_SHARD) {
                sample.entry(key.to_vec()).or_default().insert(message.shard());
            }
        }
        scan.retain(|shard| {
            taken.get(&shard.index()).is_none_or(|taken| *taken < SAMPLES_PER_SHARD)
        });
    }
}

/// `None` if all keys are where they belong among `shards`, or if growth does not explain them.
fn oldest_count(sample: &Sample, had: Option<u32>, shards: u32) -> Option<u32> {
    let is_step = |count: &u32| {
        shards.is_multiple_of(*count)
            && had.is_none_or(|had| *count > had && count.is_multiple_of(had))
    };
    let steps = Vec::from_iter((1..=shards).filter(is_step));
    let (mut largest_counts, mut odds) = (BTreeSet::new(), 1_u64);
    for (key, shard) in
        sample.iter().flat_map(|(key, shards)| shards.iter().map(move |shard| (key, *shard)))
    {
        let mut fitting = steps.iter().filter(|count| shard_for_key(key, **count) == shard);
        let least = *fitting.next()?;
        largest_counts.insert(*fitting.next_back().unwrap_or(&least));
        odds = odds.saturating_mul(least.into());
    }
    let count =
        *steps.iter().rfind(|step| largest_counts.iter().all(|it| it.is_multiple_of(**step)))?;
    // A key in two shards is miscounted whatever has put it there.
    let is_sure = had.is_some()
        || sample.values().any(|shards| shards.len() > 1)
        || odds >= LEAST_ODDS
        || count > 1 && u64::from(count).saturating_pow(sample.len() as u32) >= LEAST_ODDS;
    (count < shards && is_sure).then_some(count)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn placed(keys: std::ops::Range<u32>, shard: impl Fn(&[u8]) -> u32) -> Sample {
        keys.map(|key| key.to_string().into_bytes())
            .map(|key| (key.clone(), [shard(&key)].into()))
            .collect()
    }

    proptest! {
        #[test]
        fn growth_is_told_from_a_producers_own_rule(old in 1..7u32, factor in 2..5u32, first in 0..9999u32) {
            let (new, keys) = (old * factor, first..first + 100);
            let mut grown = placed(first + 100..first + 200, |key| shard_for_key(key, new));
            prop_assert_eq!(oldest_count(&grown, None, new), None);
            grown.extend(placed(keys.clone(), |key| shard_for_key(key, old)));
            prop_assert_eq!(oldest_count(&grown, None, new), Some(old));
            let own_rule = placed(keys.clone(), |key| xxhash_rust::xxh3::xxh3_64(key) as u32 % new);
            prop_assert_eq!(oldest_count(&own_rule, None, new), None);
            prop_assert_eq!(oldest_count(&placed(keys, |_| 0), None, new), None);
        }
    }
}
