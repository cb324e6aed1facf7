//! Aggregating in windows of a fixed size.

use super::{
    Aggregated, Stream,
    fold::{Fold, aggregating, counting, reducing},
    hopping_count,
    panes::{Ignores, Panes},
    sliding,
    windows::{Shape, Windows},
};
use crate::topology::{Data, graph::Dependence};

/// Each record updates so many hopping windows at most.
const MOST_OVERLAP: i64 = 10_000;

/// A stream whose records are to be aggregated by key and window. Tombstones are ignored.
#[must_use]
pub struct Windowed<V> {
    pub(super) stream: Stream<V>,
    pub(super) windows: Windows,
}

impl<V: Data> Stream<V> {
    /// Cuts this stream into windows of event time.
    pub fn windowed(&self, windows: Windows) -> Windowed<V> {
        if let Shape::Hopping { size, advance } = windows.shape
            && (advance == 0 || !(advance..=advance.saturating_mul(MOST_OVERLAP)).contains(&size))
        {
            self.topology.refuse(
                "a window's size must be above zero, and from 1 to 10,000 times its advance",
            );
        }
        Windowed { stream: self.clone(), windows }
    }
}

impl<V: Data> Windowed<V> {
    /// The number of values in each window, in the store `name`.
    pub fn count(&self, name: &str) -> Aggregated<V, u64> {
        let Shape::Hopping { size, advance } = self.windows.shape else {
            return self.fold("count", name, counting());
        };
        let panes = Panes {
            add_tally: Some(|panes, arrival, tally| {
                hopping_count::place(panes, arrival, tally.count)
            }),
            ..Panes::new(self.windows, self.stream.topology.store(name), counting())
        };
        let label = hopping_label("count", size, advance);
        let counts = panes.attach(&self.stream, label, |panes, arrival, _| {
            hopping_count::place(panes, arrival, 1)
        });
        self.stream.topology.depends_only_on(counts.results.port, Dependence::EventTime);
        counts
    }

    /// Each window's values, combined by `add`, in the store `name`.
    pub fn reduce(
        &self,
        name: &str,
        add: impl Fn(V, V) -> V + Send + Sync + 'static,
    ) -> Aggregated<V, V> {
        self.fold("reduce", name, reducing(add))
    }

    /// Each window's values, added to `initial`, in the store `name`.
    pub fn aggregate<A: Data>(
        &self,
        name: &str,
        initial: A,
        add: impl Fn(A, V) -> A + Send + Sync + 'static,
    ) -> Aggregated<V, A> {
        self.fold("aggregate", name, aggregating(initial, add))
    }

    fn fold<A: Data>(&self, verb: &str, name: &str, fold: Fold<V, A>) -> Aggregated<V, A> {
        self.fold_unless(verb, name, fold, None)
    }

    pub(super) fn fold_unless<A: Data>(
        &self,
        verb: &str,
        name: &str,
        fold: Fold<V, A>,
        ignores: Option<Ignores<V, A>>,
    ) -> Aggregated<V, A> {
        let panes =
            Panes { ignores, ..Panes::new(self.windows, self.stream.topology.store(name), fold) };
        match self.windows.shape {
            Shape::Hopping { size, advance } => {
                let label = hopping_label(verb, size, advance);
                panes.attach(&self.stream, label, move |panes, arrival, value| {
                    panes.hop(arrival, (size, advance), value)
                })
            }
            Shape::Sliding { difference } | Shape::Session { gap: difference } => {
                let label = format!("{verb} sliding over {difference} ms");
                panes.attach(&self.stream, label, move |panes, arrival, value| {
                    sliding::place(panes, arrival, difference, value)
                })
            }
        }
    }
}

fn hopping_label(verb: &str, size: i64, advance: i64) -> String {
    format!("{verb} over {size} ms every {advance} ms")
}
