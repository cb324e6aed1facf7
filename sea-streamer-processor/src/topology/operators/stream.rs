//! Streams, and the operators that keep no state.

use std::marker::PhantomData;

use sea_streamer_types::{BoxError, Error, ErrorKind, Result, Timestamp};

use crate::topology::{
    Meta, Topology, Value,
    context::Context,
    event::{Event, bounded},
    graph::{Node, Port},
    program::Scope,
};

/// Records, each with a value of type `V` and perhaps a key. Any number of operators may follow it.
///
/// A tombstone has no value, and passes `filter`, `map`, `flat_map`, `branch` and their like as it is. A function
/// may be called again for the same record after a crash. If one panics, the record has
/// [failed](crate::topology::Application::on_failure).
#[must_use = "a stream does nothing unless it leads to an output or a store"]
pub struct Stream<V> {
    pub(super) topology: Topology,
    pub(super) port: Port,
    /// Its records may not be in their key's shard.
    pub(super) is_rekeyed: bool,
    value: PhantomData<fn() -> V>,
}

impl<V> Clone for Stream<V> {
    fn clone(&self) -> Self {
        Self::at(&self.topology, self.port, self.is_rekeyed)
    }
}

impl<V> Stream<V> {
    pub(super) fn at(topology: &Topology, port: Port, is_rekeyed: bool) -> Self {
        Self { topology: topology.clone(), port, is_rekeyed, value: PhantomData }
    }
}

impl<V: Value> Stream<V> {
    pub(super) fn node(&self, label: impl Into<String>) -> Node {
        Node::new(label, &[self.port])
    }

    /// Adds `node`, which handles this stream's records.
    pub(super) fn then<U: Value>(
        &self,
        node: Node,
        handler: impl Fn(&mut Context, Event<V>, &Scope<V, U>) -> Result<()> + Send + Sync + 'static,
    ) -> Stream<U> {
        let next = Stream::at(&self.topology, self.topology.add(node), self.is_rekeyed);
        next.also(self, handler);
        next
    }

    /// Has this stream's node handle the records of `parent` too.
    pub(super) fn also<P: Value>(
        &self,
        parent: &Stream<P>,
        handler: impl Fn(&mut Context, Event<P>, &Scope<P, V>) -> Result<()> + Send + Sync + 'static,
    ) {
        if self.topology.admits(&parent.topology) {
            self.topology.handle(self.port, parent.port, handler);
        }
    }

    /// A node with this stream and `other` as its parents.
    pub(super) fn node_with<W>(&self, label: impl Into<String>, other: &Stream<W>) -> Node {
        let parents = [self.port, other.port];
        Node::new(label, &parents[..1 + usize::from(self.topology.admits(&other.topology))])
    }

    /// The records whose value `keep` accepts.
    pub fn filter(&self, keep: impl Fn(&V) -> bool + Send + Sync + 'static) -> Self {
        self.filter_with(move |_, value| value.is_none_or(&keep))
    }

    /// Like [`filter`](Self::filter), but it sees the key and the time, and tombstones too.
    pub fn filter_with(
        &self,
        keep: impl Fn(&Meta, Option<&V>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.then(self.node("filter"), move |cx, Event { meta, value }, scope| {
            match keep(&meta, value.as_ref()) {
                true => scope.out.emit(cx, meta, value),
                false => Ok(()),
            }
        })
    }

    /// Changes each value.
    pub fn map<U: Value>(&self, change: impl Fn(V) -> U + Send + Sync + 'static) -> Stream<U> {
        self.map_with(move |_, value| change(value))
    }

    /// Like [`map`](Self::map), but it sees the key, the time and the window.
    pub fn map_with<U: Value>(
        &self,
        change: impl Fn(&Meta, V) -> U + Send + Sync + 'static,
    ) -> Stream<U> {
        self.then(self.node("map"), move |cx, Event { meta, value }, scope| {
            let value = value.map(|value| change(&meta, value));
            scope.out.emit(cx, meta, value)
        })
    }

    /// Changes each value, and drops those for which `change` gives `None`.
    pub fn filter_map<U: Value>(
        &self,
        change: impl Fn(V) -> Option<U> + Send + Sync + 'static,
    ) -> Stream<U> {
        self.then(self.node("filter-map"), move |cx, Event { meta, value }, scope| {
            match value.map(&change) {
                Some(None) => Ok(()),
                changed => scope.out.emit(cx, meta, changed.flatten()),
            }
        })
    }

    /// Changes each value. After an error the record has [failed](crate::topology::Application::on_failure),
    /// unless that is a retryable [`Error`], which has the task start again from its checkpoint.
    pub fn try_map<U: Value, E: Into<BoxError>>(
        &self,
        change: impl Fn(V) -> Result<U, E> + Send + Sync + 'static,
    ) -> Stream<U> {
        self.then(self.node("try-map"), move |cx, Event { meta, value }, scope| {
            let changed = value.map(&change).transpose();
            scope.out.emit(cx, meta, changed.map_err(|cause| failure_of("try_map", cause.into()))?)
        })
    }

    /// Shows each value to `look`, for logs or metrics. After a crash it may see some again.
    pub fn inspect(&self, look: impl Fn(&Meta, &V) + Send + Sync + 'static) -> Self {
        self.then(self.node("inspect"), move |cx, Event { meta, value }, scope| {
            value.iter().for_each(|value| look(&meta, value));
            scope.out.emit(cx, meta, value)
        })
    }

    /// Gives each value a new timestamp. Only sources move event time, so one that is set back needs as
    /// much grace in the windows that follow. For results, see [`at_window_end`](super::Aggregated::at_window_end).
    pub fn timestamp(&self, time: impl Fn(&Meta, &V) -> Timestamp + Send + Sync + 'static) -> Self {
        self.then(self.node("timestamp"), move |cx, Event { meta, value }, scope| {
            let time = value.as_ref().map_or(meta.time, |value| bounded(time(&meta, value)));
            scope.out.emit(cx, Meta { time, ..meta }, value)
        })
    }

    /// Makes any number of values from each.
    pub fn flat_map<U: Value, I: IntoIterator<Item = U>>(
        &self,
        expand: impl Fn(V) -> I + Send + Sync + 'static,
    ) -> Stream<U> {
        self.then(self.node("flat-map"), move |cx, Event { meta, value }, scope| match value {
            Some(value) => expand(value)
                .into_iter()
                .try_for_each(|value| scope.out.emit(cx, meta.clone(), Some(value))),
            None => scope.out.emit(cx, meta, None),
        })
    }

    /// The records that `test` accepts, and the others.
    pub fn branch(&self, test: impl Fn(&V) -> bool + Send + Sync + 'static) -> (Self, Self) {
        let judged = self.then(self.node("branch"), move |cx, Event { meta, value }, scope| {
            scope.out.emit(cx, meta, value.map(|value| (test(&value), value)))
        });
        let side = |wanted: bool| {
            judged.then(judged.node(wanted.to_string()), move |cx, Event { meta, value }, scope| {
                match value {
                    Some((verdict, _)) if verdict != wanted => Ok(()),
                    value => scope.out.emit(cx, meta, value.map(|(_, value)| value)),
                }
            })
        };
        (side(true), side(false))
    }

    /// The records of both, in timestamp order as far as each one's own order allows.
    pub fn merge(&self, other: &Self) -> Self {
        let pass = |cx: &mut Context, event: Event<V>, scope: &Scope<V, V>| {
            scope.out.emit(cx, event.meta, event.value)
        };
        let merged = self.then(self.node_with("merge", other), pass);
        merged.also(other, pass);
        Self { is_rekeyed: self.is_rekeyed || other.is_rekeyed, ..merged }
    }
}

/// The error of a user's function, which may pass only if it is this library's and says so.
pub(super) fn failure_of(what: impl std::fmt::Display, cause: BoxError) -> Error {
    Error::new(ErrorKind::Handler, format!("{what} failed"))
        .with_retryable(cause.downcast_ref().is_some_and(Error::is_retryable))
        .with_source(cause)
}
