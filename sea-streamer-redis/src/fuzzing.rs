//! What the fuzzer feeds. It panics on a finding.

use bytes::Bytes;
use sea_streamer_types::ShardId;

use crate::{
    entry::Entries,
    extent::Extent,
    wire::{Framer, Reply, Sieve},
};

/// A reply with entries, or with a stream's extent.
pub fn stored(bytes: &[u8]) {
    _ = Sieve::new(1, Some(bytes.len() / 2)).take(&mut bytes.into());
    let mut framer = Framer::of(1);
    let in_parts = match framer.end_in(&bytes[..bytes.len() / 2]) {
        Ok(None) => framer.end_in(bytes),
        early => early,
    };
    let Ok(Some(end)) = in_parts else { return };
    assert_eq!(Framer::of(1).end_in(bytes), Ok(Some(end)));
    let (reply, shard) =
        (|| Reply::new(Bytes::copy_from_slice(&bytes[..end])), ShardId::new("s", 0));
    _ = Extent::read(&shard, "msg", reply()).map(|extent| (extent.beginning(), extent.removed()));
    for entries in reply().entries_by_key().unwrap_or_default().into_values().chain([reply()]) {
        Entries::new(&shard, "msg", entries).into_iter().flatten().for_each(drop);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_seeds_and_earlier_findings_pass() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../fuzz/seeds/stored");
        for seed in std::fs::read_dir(folder).unwrap() {
            super::stored(&std::fs::read(seed.unwrap().path()).unwrap());
        }
    }
}
