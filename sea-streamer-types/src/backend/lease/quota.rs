use std::collections::{BTreeMap, HashMap};

use super::Presence;
use crate::StreamName;

/// How many shards of each stream `member` should own. Every member works out the same division,
/// because it depends on nothing but the presences.
pub(super) fn quotas(members: &[Presence], member: &str) -> HashMap<StreamName, usize> {
    let mut members: Vec<_> = members.iter().collect();
    members.sort_by_key(|presence| &presence.member);

    let mut streams: BTreeMap<&StreamName, (u32, Vec<usize>)> = BTreeMap::new();
    for (rank, presence) in members.iter().enumerate() {
        for (stream, shards) in presence.streams.iter().filter(|(_, shards)| *shards > 0) {
            let (count, readers) = streams.entry(stream).or_default();
            *count = (*count).max(*shards);
            readers.push(rank);
        }
    }

    let mut loads = vec![0; members.len()];
    let mut own = HashMap::new();
    for (stream, (count, mut readers)) in streams {
        // Each stream is divided evenly, and its remainder goes to those with the least so far.
        readers.sort_by_key(|&rank| loads[rank]);
        let (each, remainder) = (count as usize / readers.len(), count as usize % readers.len());
        for (place, rank) in readers.into_iter().enumerate() {
            let quota = each + usize::from(place < remainder);
            loads[rank] += quota;
            if members[rank].member == member {
                own.insert(stream.clone(), quota);
            }
        }
    }
    own
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn every_shard_is_in_one_quota_and_loads_are_even(
            counts in prop::collection::vec(1u32..20, 1..6),
            size in 1usize..7,
        ) {
            let streams: Vec<(StreamName, u32)> =
                counts.iter().enumerate().map(|(i, &n)| (format!("s{i}").into(), n)).collect();
            let members: Vec<_> = (0..size)
                .map(|i| Presence::new(&format!("m{i}"), false, streams.clone()))
                .collect();
            prop_assert_eq!(&Presence::decode("m0", &members[0].encode()).unwrap(), &members[0]);

            let all: Vec<_> = members.iter().map(|m| quotas(&members, &m.member)).collect();
            for (stream, count) in &streams {
                prop_assert_eq!(all.iter().map(|own| own[stream]).sum::<usize>(), *count as usize);
            }
            let loads: Vec<usize> = all.iter().map(|own| own.values().sum()).collect();
            prop_assert!(loads.iter().max().unwrap() - loads.iter().min().unwrap() <= 1);
        }
    }
}
