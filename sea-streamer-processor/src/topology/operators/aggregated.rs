//! The results of windows.

use std::ops::Deref;

use super::{Stream, Windows, windows::Shape};
use crate::topology::{Meta, Value, event::Event, graph::Node};

/// The results of a windowed aggregation: a [`Stream`] whose records have a [window](Meta::window).
pub struct Aggregated<V, A> {
    pub(super) results: Stream<A>,
    pub(super) late: Stream<V>,
    pub(super) windows: Windows,
}

impl<V: Value, A> Aggregated<V, A> {
    /// The records that came after a window of theirs had closed. They still count in any other.
    pub fn late(&self) -> Stream<V> {
        self.late.clone()
    }
}

impl<V, A: Value> Aggregated<V, A> {
    /// The results, each dated at its window's last millisecond rather than at its latest record. So those of
    /// one window meet in one later window, and none is late for it.
    pub fn at_window_end(&self) -> Stream<A> {
        let excludes_end = matches!(self.windows.shape, Shape::Hopping { .. });
        // These are only as far behind event time as their windows' grace, so later windows need not wait longer.
        let hold = self.windows.afterlife() + 1 - self.windows.hold();
        let node = Node { hold, ..self.results.node("at window end") };
        self.results.then(node, move |cx, Event { meta, value }, scope| {
            let time = meta.window.map_or(meta.time, |window| window.end - i64::from(excludes_end));
            scope.out.emit(cx, Meta { time, ..meta }, value)
        })
    }
}

impl<V, A> Deref for Aggregated<V, A> {
    type Target = Stream<A>;

    fn deref(&self) -> &Stream<A> {
        &self.results
    }
}
