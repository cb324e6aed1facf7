//! The functions that aggregations are made of.

use std::sync::Arc;

use crate::topology::Value;

/// One step of an aggregation, from the result so far.
pub(super) type Fold<V, A> = Arc<dyn Fn(Option<A>, V) -> A + Send + Sync>;

pub(super) fn counting<V>() -> Fold<V, u64> {
    Arc::new(|count, _| count.unwrap_or(0) + 1)
}

pub(super) fn reducing<V>(add: impl Fn(V, V) -> V + Send + Sync + 'static) -> Fold<V, V> {
    Arc::new(move |so_far, value| match so_far {
        Some(so_far) => add(so_far, value),
        None => value,
    })
}

pub(super) fn aggregating<V, A: Value>(
    initial: A,
    add: impl Fn(A, V) -> A + Send + Sync + 'static,
) -> Fold<V, A> {
    Arc::new(move |so_far, value| add(so_far.unwrap_or_else(|| initial.clone()), value))
}
