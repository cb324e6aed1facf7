//! What all windows share, and those of a fixed size.

use std::{ops::Deref, sync::Arc, time::Duration};

use sea_streamer_types::{Bytes, Result};

use super::{
    Stream, sliding,
    stream::{Fold, aggregating, counting, reducing},
};
use crate::topology::{
    Data, Meta, Value, Window,
    context::Context,
    event::{Event, millis},
    graph::{Dependence, Node, Port},
    program::Scope,
    state::{Clock, Store, Tag, split_key},
};

/// Each record updates so many hopping windows at most.
const MOST_OVERLAP: i64 = 10_000;

/// How to cut event time into windows. By default there is no grace, and every update is emitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Windows {
    pub(super) shape: Shape,
    pub(super) grace: i64,
    pub(super) emits_on_close: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shape {
    Hopping { size: i64, advance: i64 },
    Sliding { difference: i64 },
    Session { gap: i64 },
}

impl Windows {
    pub(super) fn of(shape: Shape) -> Self {
        Self { shape, grace: 0, emits_on_close: false }
    }

    /// Windows that follow each other, counted from 1970 in UTC.
    pub fn tumbling(size: Duration) -> Self {
        Self::hopping(size, size)
    }

    /// Windows that overlap, one beginning every `advance`. A record may be in up to 10,000.
    pub fn hopping(size: Duration, advance: Duration) -> Self {
        Self::of(Shape::Hopping { size: millis(size), advance: millis(advance) })
    }

    /// A window for each distinct set of a key's records that are at most `difference` apart.
    pub fn sliding(difference: Duration) -> Self {
        Self::of(Shape::Sliding { difference: millis(difference) })
    }

    /// How much longer a window stays open, for records that are out of order.
    pub fn grace(self, grace: Duration) -> Self {
        Self { grace: millis(grace), ..self }
    }

    /// Emits each window once, when a later record closes it or the application finishes. No clock does.
    pub fn emit_on_close(self) -> Self {
        Self { emits_on_close: true, ..self }
    }

    /// From a window's end to the event time at which it is closed.
    fn afterlife(self) -> i64 {
        match self.shape {
            Shape::Hopping { .. } => self.grace,
            Shape::Sliding { .. } => self.grace + 1,
            Shape::Session { gap } => gap + self.grace + 1,
        }
    }
}

/// One windowed aggregation.
pub(super) struct Panes<V, A> {
    pub(super) windows: Windows,
    pub(super) store: Store,
    pub(super) fold: Fold<V, A>,
}

/// A record on its way into windows.
pub(super) struct Arrival<'a, V, A> {
    pub(super) cx: &'a mut Context,
    pub(super) scope: &'a Scope<V, A>,
    pub(super) meta: &'a Meta,
    pub(super) key: Bytes,
    pub(super) value: &'a V,
    pub(super) now: i64,
}

impl<V: Data, A: Data> Panes<V, A> {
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
        let row = self.store.window(&arrival.key, window);
        let Arrival { cx, scope, .. } = arrival;
        self.store.put(&mut cx.rows, &row, &result, time)?;
        if is_new {
            cx.set_timer(
                scope.node,
                &self.store,
                Clock::Event,
                self.closing(window),
                self.store.name_in(&row),
            );
        }
        self.announce(arrival, window, Some(result), time)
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
    fn hop(&self, arrival: &mut Arrival<V, A>, size: i64, advance: i64) -> Result<bool> {
        let (time, mut is_on_time) = (arrival.meta.time, true);
        for number in (time - size).div_euclid(advance) + 1..=time.div_euclid(advance) {
            let window = Window { start: number * advance, end: number * advance + size };
            if arrival.now >= self.closing(window) {
                is_on_time = false;
            } else {
                let so_far =
                    self.store.get(&arrival.cx.rows, &self.store.window(&arrival.key, window))?;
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
        let (node, closer) =
            (Node { hold, ..stream.node(label).with_store(&panes.store) }, panes.clone());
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
            wiring.on_timer(&closer.store, move |cx, _, _, name| {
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

/// A stream whose records are to be aggregated by key and window. Tombstones are ignored.
#[must_use]
pub struct Windowed<V> {
    stream: Stream<V>,
    windows: Windows,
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
        let counts = self.fold("count", name, counting());
        if let Shape::Hopping { .. } = self.windows.shape {
            self.stream.topology.depends_only_on(counts.results.port, Dependence::EventTime);
        }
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
        let panes = Panes { windows: self.windows, store: Store::new(name), fold };
        match self.windows.shape {
            Shape::Hopping { size, advance } => {
                let label = format!("{verb} over {size} ms every {advance} ms");
                panes.attach(&self.stream, label, move |panes, arrival| {
                    panes.hop(arrival, size, advance)
                })
            }
            Shape::Sliding { difference } | Shape::Session { gap: difference } => {
                let label = format!("{verb} sliding over {difference} ms");
                panes.attach(&self.stream, label, move |panes, arrival| {
                    sliding::place(panes, arrival, difference)
                })
            }
        }
    }
}

/// The results of a windowed aggregation: a [`Stream`] whose records have a [window](Meta::window).
pub struct Aggregated<V, A> {
    results: Stream<A>,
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
