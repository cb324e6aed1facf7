//! A windowed aggregation's rows, whatever the windows' shape.

use std::{ops::Deref, sync::Arc};

use sea_streamer_types::Result;

use super::{
    Stream,
    fold::Fold,
    windows::{Shape, Windows},
};
use crate::topology::{
    Data, Meta, Value, Window,
    context::Context,
    event::Event,
    graph::{Node, Port},
    program::{Naming, Scope},
    state::{Clock, Store, Tag, split_key},
};

/// One windowed aggregation.
pub(super) struct Panes<V, A> {
    pub(super) windows: Windows,
    pub(super) store: Store,
    /// The same store, for the records of a sliding window, which no migration is about.
    pub(super) records: Store,
    pub(super) fold: Fold<V, A>,
}

/// A record on its way into windows.
pub(super) struct Arrival<'a, V, A> {
    pub(super) cx: &'a mut Context,
    pub(super) scope: &'a Scope<V, A>,
    pub(super) meta: &'a Meta,
    pub(super) key: &'a [u8],
    pub(super) value: &'a V,
    pub(super) now: i64,
}

impl<V: Data, A: Data> Panes<V, A> {
    pub(super) fn new(windows: Windows, store: Store, fold: Fold<V, A>) -> Self {
        Self { windows, records: Store::new(store.name()), store, fold }
    }

    pub(super) fn closing(&self, window: Window) -> i64 {
        window.end + self.windows.afterlife()
    }

    pub(super) fn save(
        &self,
        arrival: &mut Arrival<V, A>,
        window: Window,
        result: A,
        time: i64,
        is_new: bool,
    ) -> Result<()> {
        let row = self.store.window(arrival.key, window);
        let Arrival { cx, scope, .. } = arrival;
        let update = (!self.windows.emits_on_close).then(|| result.clone());
        match self.windows.shape {
            Shape::Hopping { .. } => self.store.put_cached(&mut cx.rows, &row, result, time)?,
            // These are found by scanning, which passes the cache by.
            _ => self.store.put(&mut cx.rows, &row, &result, time)?,
        }
        if is_new {
            cx.set_timer(
                scope.node,
                &self.store,
                Clock::Event,
                self.closing(window),
                self.store.name_in(&row),
            );
        }
        self.announce(arrival, window, update, time)
    }

    pub(super) fn announce(
        &self,
        arrival: &mut Arrival<V, A>,
        window: Window,
        result: Option<A>,
        time: i64,
    ) -> Result<()> {
        match self.windows.emits_on_close {
            true => Ok(()),
            false => {
                arrival.scope.out.emit(arrival.cx, arrival.meta.result(time, Some(window)), result)
            }
        }
    }

    pub(super) fn add(
        &self,
        arrival: &mut Arrival<V, A>,
        window: Window,
        so_far: Option<(A, i64)>,
    ) -> Result<()> {
        let time =
            so_far.as_ref().map_or(arrival.meta.time, |(_, time)| arrival.meta.time.max(*time));
        let is_new = so_far.is_none();
        self.save(
            arrival,
            window,
            (self.fold)(so_far.map(|(so_far, _)| so_far), arrival.value.clone()),
            time,
            is_new,
        )
    }

    /// Returns whether the record was in time for all its windows.
    pub(super) fn hop(&self, arrival: &mut Arrival<V, A>, size: i64, advance: i64) -> Result<bool> {
        let (time, mut is_on_time) = (arrival.meta.time, true);
        for number in (time - size).div_euclid(advance) + 1..=time.div_euclid(advance) {
            let window = Window { start: number * advance, end: number * advance + size };
            if arrival.now >= self.closing(window) {
                is_on_time = false;
            } else {
                let so_far = self
                    .store
                    .get_cached(&mut arrival.cx.rows, &self.store.window(arrival.key, window))?;
                self.add(arrival, window, so_far)?;
            }
        }
        Ok(is_on_time)
    }

    /// Adds the node. `place` puts a record into its windows, and says whether it was on time.
    pub(super) fn attach(
        self,
        stream: &Stream<V>,
        label: String,
        place: impl Fn(&Self, &mut Arrival<V, A>) -> Result<bool> + Send + Sync + 'static,
    ) -> Aggregated<V, A> {
        let (stream, panes) = (stream.by_key(self.store.name()), Arc::new(self));
        // A result is as old as its window's start at most, and a session's is as old as its end.
        let age = match panes.windows.shape {
            Shape::Hopping { size: length, .. } | Shape::Sliding { difference: length } => length,
            Shape::Session { .. } => 0,
        };
        let hold = if panes.windows.emits_on_close { age + panes.windows.afterlife() } else { 0 };
        // Stored timers have the grace in them.
        let label = format!("{label} with {} ms of grace", panes.windows.grace);
        let mut node = stream
            .node(label)
            .with_store(&panes.store)
            .holding::<A>(Tag::Window as u8, &panes.store);
        if let Shape::Sliding { .. } = panes.windows.shape {
            node = node.holding::<V>(Tag::Left as u8, &panes.records);
        }
        let (node, closer) = (Node { hold, ..node }, panes.clone());
        let results = stream.then(node, move |cx, Event { meta, value }, scope| {
            let (Some(key), Some(value)) = (cx.key_for(&panes.store, &meta), value) else {
                return Ok(());
            };
            let now = scope.now(cx, &meta);
            if place(&panes, &mut Arrival { cx, scope, meta: &meta, key, value: &value, now })? {
                return Ok(());
            }
            cx.count_late(&panes.store);
            scope.late.emit(cx, meta, Some(value))
        });
        stream.topology.wire(results.port, move |wiring| {
            let (panes, out) = (closer.clone(), wiring.outlet::<A>(false));
            wiring.on_timer(&closer.store, Naming::Ending, move |cx, _, _, name| {
                let (row, (key, window)) = (panes.store.whole(name), split_key(name));
                let is_due =
                    panes.windows.emits_on_close && name.first() == Some(&(Tag::Window as u8));
                let last = if is_due { panes.store.get(&cx.rows, &row)? } else { None };
                cx.rows.delete(&row)?;
                let Some((result, time)) = last else { return Ok(()) };
                out.emit(cx, Meta { window: Some(window), ..Meta::bare(key, time) }, Some(result))
            });
        });
        Aggregated {
            late: Stream::at(&stream.topology, Port { is_late: true, ..results.port }, false),
            results,
        }
    }
}

/// The results of a windowed aggregation: a [`Stream`] whose records have a [window](Meta::window).
pub struct Aggregated<V, A> {
    pub(super) results: Stream<A>,
    late: Stream<V>,
}

impl<V: Value, A> Aggregated<V, A> {
    /// The records that came after a window of theirs had closed. They still count in any other.
    pub fn late(&self) -> Stream<V> {
        self.late.clone()
    }
}

impl<V, A> Deref for Aggregated<V, A> {
    type Target = Stream<A>;

    fn deref(&self) -> &Stream<A> {
        &self.results
    }
}
