//! The highest values of a stream.

use std::{any::Any, sync::Arc};

use foldhash::HashMap;
use sea_streamer_types::Bytes;

use super::{
    Aggregated, Stream, Table, Windowed,
    windows::{Shape, hops},
};
use crate::{
    OnFailure,
    topology::{
        Data, Value,
        context::{Context, HELD_BYTES, Held},
        event::Event,
        graph::NodeId,
    },
};

/// Keeps a list sorted from the highest rank down. Of equals, the earlier comes first.
#[derive(Clone, Copy)]
struct Ranking {
    count: usize,
    keeps_ties: bool,
}

impl Ranking {
    fn admits<T, K: Ord>(self, top: &[T], rank_of: impl Fn(&T) -> K, rank: &K) -> bool {
        let last = top.get(self.count.saturating_sub(1)).map(rank_of);
        last.is_none_or(|last| *rank > last || self.keeps_ties && *rank == last)
    }

    fn add<T, K: Ord>(self, top: &mut Vec<T>, rank_of: impl Fn(&T) -> K, item: T) {
        let rank = rank_of(&item);
        top.insert(top.partition_point(|other| rank_of(other) >= rank), item);
        let last = top.get(self.count.saturating_sub(1)).filter(|_| self.keeps_ties).map(&rank_of);
        top.truncate(
            last.map_or(self.count, |last| top.partition_point(|other| rank_of(other) >= last)),
        );
    }
}

/// The highest ranks that a task has sent on since its last commit, by key and by first and last window.
struct Sent<K>(HashMap<(Bytes, i64, i64), Vec<K>>);

impl<K: Value> Held for Sent<K> {
    fn forget_after(&mut self, _: u64) {
        self.0.clear();
    }
}

impl<K: Value + Ord> Sent<K> {
    /// Whether a value may still be among the highest.
    fn admit(
        cx: &mut Context,
        node: NodeId,
        ranking: Ranking,
        place: (Bytes, i64, i64),
        rank: K,
    ) -> bool {
        let held: &mut dyn Any =
            &mut **cx.held[node].get_or_insert_with(|| Box::new(Self(HashMap::default())));
        let Some(Self(sent)) = held.downcast_mut() else { return true };
        let top = sent.entry(place).or_default();
        let is_admitted = ranking.admits(top, K::clone, &rank);
        if is_admitted {
            cx.output_bytes += if top.is_empty() { HELD_BYTES } else { 0 };
            Ranking { keeps_ties: false, ..ranking }.add(top, K::clone, rank);
        }
        is_admitted
    }
}

impl<V: Data> Stream<V> {
    /// The `count` values with the highest `rank` so far for each key, from the highest down, in the store `name`.
    /// Of equals, the earlier wins. For values that can also fall, see [`Table::top`].
    pub fn top<K: Ord>(
        &self,
        name: &str,
        count: usize,
        rank: impl Fn(&V) -> K + Send + Sync + 'static,
    ) -> Table<Vec<V>> {
        let ranking = Ranking { count: self.topology.top_count(name, count), keeps_ties: false };
        self.by_key(name).upsert("top", name, move |old: Option<&(Vec<V>, i64)>, meta, value| {
            let (top, time) = old.map_or((&[][..], meta.time), |(top, time)| (top, *time));
            let value = value.filter(|value| ranking.admits(top, &rank, &rank(value)))?;
            let mut top = top.to_vec();
            ranking.add(&mut top, &rank, value);
            meta.time = meta.time.max(time);
            Some(Some(top))
        })
    }
}

impl<V: Data> Windowed<V> {
    /// The `count` values with the highest `rank` in each window, from the highest down, in the store `name`.
    /// Of equals, the earlier wins. A value that does not get in is no update.
    pub fn top<K: Value + Ord>(
        &self,
        name: &str,
        count: usize,
        rank: impl Fn(&V) -> K + Send + Sync + 'static,
    ) -> Aggregated<V, Vec<V>> {
        self.rank(name, count, false, Arc::new(rank))
    }

    /// Like [`top`](Self::top), with all that equal the last one.
    pub fn top_with_ties<K: Value + Ord>(
        &self,
        name: &str,
        count: usize,
        rank: impl Fn(&V) -> K + Send + Sync + 'static,
    ) -> Aggregated<V, Vec<V>> {
        self.rank(name, count, true, Arc::new(rank))
    }

    fn rank<K: Value + Ord>(
        &self,
        name: &str,
        count: usize,
        keeps_ties: bool,
        rank: Rank<V, K>,
    ) -> Aggregated<V, Vec<V>> {
        let ranking = Ranking { count: self.stream.topology.top_count(name, count), keeps_ties };
        let (stream, judge) = (self.without_beaten(ranking, rank.clone()), rank.clone());
        let add = move |top: Option<Vec<V>>, value| {
            let mut top = top.unwrap_or_default();
            ranking.add(&mut top, &*rank, value);
            top
        };
        let ignores = move |top: &Vec<V>, value: &V| !ranking.admits(top, &*judge, &judge(value));
        Self { stream, windows: self.windows }.fold_unless(
            "top",
            name,
            Arc::new(add),
            Some(Arc::new(ignores)),
        )
    }

    /// Spares a repartitioning the values that this task has sent better ones than.
    fn without_beaten<K: Value + Ord>(&self, ranking: Ranking, rank: Rank<V, K>) -> Stream<V> {
        let (Self { stream, windows }, afterlife) = (self, self.windows.afterlife());
        let (Shape::Hopping { size, advance: advance @ 1.. }, true) =
            (windows.shape, stream.is_rekeyed)
        else {
            return stream.clone();
        };
        let rest =
            stream.then(stream.node("drop beaten"), move |cx, Event { meta, value }, scope| {
                let (first, last) = hops(meta.time, size, advance).into_inner();
                // A late value has to be counted. And if the better one could yet be given up, this one would be missed.
                let may_drop = scope.now(cx, &meta) < first * advance + size + afterlife
                    && cx.policy.on_failure == OnFailure::Stop;
                if let (Some(key), Some(value), true) = (&meta.key, &value, may_drop)
                    && !Sent::admit(
                        cx,
                        scope.node,
                        ranking,
                        (key.clone(), first, last),
                        rank(value),
                    )
                {
                    return Ok(());
                }
                scope.out.emit(cx, meta, value)
            });
        stream.topology.wire(rest.port, |wiring| {
            let node = wiring.node;
            wiring.program.before_commit.push(Box::new(move |cx| {
                cx.held[node] = None;
                Ok(())
            }));
        });
        rest
    }
}

type Rank<V, K> = Arc<dyn Fn(&V) -> K + Send + Sync>;

/// The result is one row, which each update rewrites.
const MOST_IN_TOP: usize = 10_000;

impl crate::topology::Topology {
    pub(super) fn top_count(&self, name: &str, count: usize) -> usize {
        if !(1..=MOST_IN_TOP).contains(&count) {
            self.refuse(format!("{name:?} can keep the top 1 to 10,000 values, not {count}"));
        }
        count
    }
}
