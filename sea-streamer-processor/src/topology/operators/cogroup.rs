//! Aggregating several streams into one value for each key.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Aggregated, Stream, Table, Windows};
use crate::topology::Data;

/// Streams of any types, each with its own way to add to a shared result. See [`Stream::cogroup`].
///
/// They are merged, and so need the same number of shards.
#[must_use]
pub struct Cogroup<V, A> {
    merged: Stream<V>,
    add: Arc<dyn Fn(A, V) -> A + Send + Sync>,
}

/// Its spelling is stored in repartitionings.
#[derive(Clone, Serialize, Deserialize)]
enum Either<V, W> {
    Earlier(V),
    Last(W),
}

impl<V: Data> Stream<V> {
    /// Begins an aggregation that [more streams](Cogroup::with) can add to. That needs one store, where
    /// aggregating each and joining the results needs many.
    pub fn cogroup<A: Data>(
        &self,
        add: impl Fn(A, V) -> A + Send + Sync + 'static,
    ) -> Cogroup<V, A> {
        Cogroup { merged: self.clone(), add: Arc::new(add) }
    }
}

impl<V: Data, A: Data> Cogroup<V, A> {
    /// Adds a stream.
    pub fn with<W: Data, F: Fn(A, W) -> A + Send + Sync + 'static>(
        self,
        other: &Stream<W>,
        add: F,
    ) -> Cogroup<impl Data + use<V, A, W, F>, A> {
        let merged = self.merged.map(Either::Earlier).merge(&other.map(Either::Last));
        let add = move |so_far, value| match value {
            Either::Earlier(value) => (self.add)(so_far, value),
            Either::Last(value) => add(so_far, value),
        };
        Cogroup { merged, add: Arc::new(add) }
    }

    /// Each key's values, added to `initial`, in the store `name`.
    pub fn aggregate(self, name: &str, initial: A) -> Table<A> {
        self.merged.aggregate(name, initial, move |so_far, value| (self.add)(so_far, value))
    }

    /// Like [`aggregate`](Self::aggregate), for each window.
    pub fn aggregate_windows(self, name: &str, windows: Windows, initial: A) -> Aggregated<V, A> {
        self.merged
            .windowed(windows)
            .aggregate(name, initial, move |so_far, value| (self.add)(so_far, value))
    }
}
