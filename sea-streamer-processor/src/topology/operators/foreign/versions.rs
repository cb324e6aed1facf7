//! The messages between a foreign-key join's stages, and telling the stale ones. It is pure.

use sea_streamer_types::Bytes;
use serde::{Deserialize, Serialize};

use super::super::routes::Routed;

/// What the index is told of a left row, and what it answers. Its key is the foreign key on the way there.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Versioned<T> {
    /// It rises with each of the left row's updates.
    pub(super) version: u64,
    /// The row has another foreign key from this version on, so a second message has the same version.
    pub(super) has_moved: bool,
    pub(super) news: T,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Request<V> {
    Join(V),
    /// It has no foreign key.
    Alone(V),
    Delete,
    /// It now refers to another row.
    Leave,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Answer<R> {
    Joined(R),
    Unmatched,
    Deleted,
    /// This shard has no more to say of it.
    Left,
}

/// With the left row's key.
pub(super) type FromLeft<V> = Versioned<(Bytes, Request<V>)>;

/// What the results' shard knows of a left row. It is kept while there is one, or a shard may have more about it.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Latest {
    version: u64,
    exists: bool,
    /// The moves of which only one of the two messages has come.
    unpaired: Vec<u64>,
}

impl Latest {
    /// Returns the row's new result, if this answer has one.
    pub(super) fn hear<R>(
        &mut self,
        Versioned { version, has_moved, news }: Versioned<Answer<R>>,
    ) -> Option<Option<R>> {
        if has_moved && self.unpaired.extract_if(.., |other| *other == version).count() == 0 {
            self.unpaired.push(version);
        }
        let (exists, result) = match news {
            _ if version < self.version => return None,
            Answer::Left => return None,
            Answer::Joined(result) => (true, Some(result)),
            Answer::Unmatched => (true, None),
            Answer::Deleted => (false, None),
        };
        (self.version, self.exists) = (version, exists);
        Some(result)
    }

    pub(super) fn is_needed(&self) -> bool {
        self.exists || !self.unpaired.is_empty()
    }
}

/// The messages for one update of a left row, each with the key that it goes to. The route says whether
/// that is a foreign key.
pub(super) fn requests<V>(
    Routed { key, from, to }: Routed<V, bool>,
    version: u64,
) -> Vec<(Bytes, FromLeft<V>)> {
    let requests: Vec<_> = match to {
        Some((to, is_foreign, row)) => {
            let leave = from.filter(|from| *from != to).map(|from| (from, Request::Leave));
            let arrive = (to, if is_foreign { Request::Join(row) } else { Request::Alone(row) });
            leave.into_iter().chain([arrive]).collect()
        }
        None => from.map(|from| (from, Request::Delete)).into_iter().collect(),
    };
    let has_moved = requests.len() > 1;
    let versioned =
        |(to, request)| (to, Versioned { version, has_moved, news: (key.clone(), request) });
    requests.into_iter().map(versioned).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, VecDeque};

    use proptest::{collection::vec, option, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(2000))]
        /// Each shard keeps its own order, and they overtake each other at will.
        #[test]
        fn the_last_update_wins_in_any_order_and_leaves_nothing_behind(
            updates in vec(option::weighted(0.7, 0..3u8), 1..9),
            turns in vec(any::<usize>(), 40),
        ) {
            let (mut shards, mut from) = (BTreeMap::<Bytes, VecDeque<_>>::new(), None);
            for (version, update) in (1..).zip(&updates) {
                let to = update.map(|foreign| Bytes::from(vec![foreign]));
                let routed = Routed { key: Bytes::new(), from, to: to.clone().map(|to| (to, true, version)) };
                for (shard, Versioned { has_moved, news: (_, request), .. }) in requests(routed, version) {
                    let news = match request {
                        Request::Join(row) | Request::Alone(row) => Answer::Joined(row),
                        Request::Delete => Answer::Deleted,
                        Request::Leave => Answer::Left,
                    };
                    shards.entry(shard).or_default().push_back(Versioned { version, has_moved, news });
                }
                from = to;
            }
            let (mut latest, mut row) = (Latest::default(), None);
            for turn in turns {
                shards.retain(|_, answers| !answers.is_empty());
                let place = turn % shards.len().max(1);
                let Some(answer) = shards.values_mut().nth(place).and_then(VecDeque::pop_front) else { break };
                row = latest.hear(answer).unwrap_or(row);
                latest = Some(latest).filter(Latest::is_needed).unwrap_or_default();
            }
            prop_assert_eq!(row, from.as_ref().map(|_| updates.len() as u64));
            prop_assert_eq!(latest.is_needed(), from.is_some());
        }
    }
}
