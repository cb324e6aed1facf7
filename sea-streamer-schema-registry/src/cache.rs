//! What the registry has said, within a bound. The oldest entries go first.

use std::{collections::VecDeque, hash::Hash, time::Instant};

use foldhash::HashMap;

const MOST_ENTRIES: usize = 1000;
const MOST_BYTES: usize = 16 << 20;

struct Entry<V> {
    value: V,
    bytes: usize,
    expires: Option<Instant>,
}

pub(crate) struct Cache<K, V> {
    entries: HashMap<K, Entry<V>>,
    order: VecDeque<K>,
    bytes: usize,
}

impl<K: Clone + Eq + Hash, V> Cache<K, V> {
    pub(crate) fn new() -> Self {
        Self { entries: HashMap::default(), order: VecDeque::new(), bytes: 0 }
    }

    #[inline]
    pub(crate) fn fresh(&self, key: &K) -> Option<&V> {
        let entry = self.entries.get(key)?;
        entry.expires.is_none_or(|expires| Instant::now() < expires).then_some(&entry.value)
    }

    pub(crate) fn even_if_stale(&self, key: &K) -> Option<&V> {
        self.entries.get(key).map(|entry| &entry.value)
    }

    pub(crate) fn put(&mut self, key: K, value: V, bytes: usize, expires: Option<Instant>) {
        self.bytes += bytes;
        match self.entries.insert(key.clone(), Entry { value, bytes, expires }) {
            Some(old) => self.bytes -= old.bytes,
            None => self.order.push_back(key),
        }
        while self.order.len() > MOST_ENTRIES || self.bytes > MOST_BYTES && self.order.len() > 1 {
            let oldest = self.order.pop_front().and_then(|key| self.entries.remove(&key));
            self.bytes -= oldest.map_or(0, |entry| entry.bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_the_latest_entries_within_both_bounds() {
        let mut cache = Cache::new();
        (0..5000).for_each(|key| cache.put(key, (), 10, None));
        assert_eq!((cache.entries.len(), cache.bytes), (1000, 10_000));
        assert!(cache.fresh(&4000).is_some() && cache.fresh(&3999).is_none());

        (0..5).for_each(|key| cache.put(key, (), 6 << 20, Some(Instant::now())));
        assert_eq!(cache.order, [3, 4]);
        assert!(cache.fresh(&4).is_none() && cache.even_if_stale(&4).is_some());
    }
}
