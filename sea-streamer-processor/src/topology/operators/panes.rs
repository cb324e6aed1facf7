//! A windowed aggregation's rows, whatever the windows' shape.

use std::sync::Arc;

use sea_streamer_types::Result;

use super::{
    Aggregated, Stream,
    fold::Fold,
    windows::{Shape, Windows, hops},
};
use crate::topology::{
    Data, Meta, Window,
    context::Context,
    event::Event,
    graph::{Node, NodeId, Port},
    program::{Naming, Outlet, Scope},
    state::{Clock, Store, Tag, ordered, split_key},
    tally::{Cut, Grouping, Tally},
};

pub(super) type Ignores<V, A> = Arc<dyn Fn(&A, &V) -> bool + Send + Sync>;

type AddTally<V, A> = fn(&Panes<V, A>, &mut Arrival<V, A>, Tally) -> Result<bool>;

/// One windowed aggregation.
pub(super) struct Panes<V, A> {
    pub(super) windows: Windows,
    pub(super) store: Store,
    /// The same store, for the records of a sliding window and for packed counts, which no migration is about.
    pub(super) records: Store,
    pub(super) fold: Fold<V, A>,
    /// Says of a value that it would not change a result, which is then left as it is.
    pub(super) ignores: Option<Ignores<V, A>>,
    /// For a count. It says whether the records were on time.
    pub(super) add_tally: Option<AddTally<V, A>>,
}

/// A record on its way into windows.
pub(super) struct Arrival<'a, V, A> {
    pub(super) cx: &'a mut Context,
    pub(super) scope: &'a Scope<V, A>,
    pub(super) meta: &'a Meta,
    pub(super) key: &'a [u8],
    pub(super) now: i64,
}

impl<V: Data, A: Data> Panes<V, A> {
    pub(super) fn new(windows: Windows, store: Store, fold: Fold<V, A>) -> Self {
        Self {
            windows,
            records: Store::new(store.name()),
            store,
            fold,
            ignores: None,
            add_tally: None,
        }
    }

    pub(super) fn closing(&self, window: Window) -> i64 {
        window.end + self.windows.afterlife()
    }

    pub(super) fn save(
        &self,
        arrival: &mut Arrival<V, A>,
        (window, row): (Window, &[u8]),
        result: A,
        time: i64,
        is_new: bool,
    ) -> Result<()> {
        let Arrival { cx, scope, .. } = arrival;
        let update = (!self.windows.emits_on_close).then(|| result.clone());
        match self.windows.shape {
            Shape::Hopping { .. } => self.store.put_cached(&mut cx.rows, row, result, time)?,
            // These are found by scanning, which passes the cache by.
            _ if is_new => self.store.put_new(&mut cx.rows, row, &result, time)?,
            _ => self.store.put(&mut cx.rows, row, &result, time)?,
        }
        if is_new {
            cx.end_row_at(scope.node, &self.store, self.closing(window), row);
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
        place: (Window, &[u8]),
        so_far: Option<(A, i64)>,
        value: &V,
    ) -> Result<()> {
        if let (Some(ignores), Some((so_far, _))) = (&self.ignores, &so_far)
            && ignores(so_far, value)
        {
            return Ok(());
        }
        let time =
            so_far.as_ref().map_or(arrival.meta.time, |(_, time)| arrival.meta.time.max(*time));
        let is_new = so_far.is_none();
        self.save(
            arrival,
            place,
            (self.fold)(so_far.map(|(so_far, _)| so_far), value.clone()),
            time,
            is_new,
        )
    }

    /// Returns whether the record was in time for all its windows.
    pub(super) fn hop(
        &self,
        arrival: &mut Arrival<V, A>,
        (size, advance): (i64, i64),
        value: &V,
    ) -> Result<bool> {
        let (time, mut is_on_time) = (arrival.meta.time, true);
        for number in hops(time, size, advance) {
            let window = Window { start: number * advance, end: number * advance + size };
            if arrival.now >= self.closing(window) {
                is_on_time = false;
            } else {
                let row = self.store.window(arrival.key, window);
                let so_far = self.store.get_cached(&mut arrival.cx.rows, &row)?;
                self.add(arrival, (window, &row), so_far, value)?;
            }
        }
        Ok(is_on_time)
    }

    /// Adds the node. `place` puts a record into its windows, and says whether it was on time.
    pub(super) fn attach(
        self,
        stream: &Stream<V>,
        label: String,
        place: impl Fn(&Self, &mut Arrival<V, A>, &V) -> Result<bool> + Send + Sync + 'static,
    ) -> Aggregated<V, A> {
        let is_repartitioned = stream.is_rekeyed;
        let (stream, panes) = (stream.by_key(self.store.name()), Arc::new(self));
        let (windows, hold) = (panes.windows, panes.windows.hold());
        // Stored timers have the grace in them.
        let label = format!("{label} with {} ms of grace", panes.windows.grace);
        let mut node = stream
            .node(label)
            .with_store(&panes.store)
            .holding::<A>(Tag::Window as u8, &panes.store);
        if let Shape::Sliding { .. } = panes.windows.shape {
            node = node.holding::<V>(Tag::Left as u8, &panes.records);
        }
        if windows.retention > 0 {
            node = node.holding::<A>(Tag::Closed as u8, &panes.store);
        }
        let (node, closer) = (Node { hold, ..node }, panes.clone());
        let counter = is_repartitioned.then(|| panes.clone());
        let results = stream.then(node, move |cx, Event { meta, value }, scope| {
            let (Some(key), Some(value)) = (cx.key_for(&panes.store, &meta), value) else {
                return Ok(());
            };
            let now = scope.now(cx, &meta);
            if place(&panes, &mut Arrival { cx, scope, meta: &meta, key, now }, &value)? {
                return Ok(());
            }
            cx.count_late(&panes.store);
            scope.late.emit(cx, meta, Some(value))
        });
        stream.topology.wire(results.port, move |wiring| {
            let (panes, out) = (closer.clone(), wiring.outlet::<A>(false));
            let node = wiring.node;
            wiring.on_timer(&closer.store, Naming::Ending, move |cx, _, due, name| {
                panes.close(cx, node, due, name, &out)
            });
            wiring.on_expiry(&closer.store, |cx, _, row| cx.rows.delete(row));
        });
        if let Some(panes) = counter {
            panes.take_tallies(&stream, results.port);
        }
        let late = Stream::at(&stream.topology, Port { is_late: true, ..results.port }, false);
        Aggregated { results, late, windows }
    }

    /// Has the repartitioning before a count send tallies, if nothing needs the records one by one. It may
    /// have some from an earlier topology in any case.
    fn take_tallies(self: Arc<Self>, repartition: &Stream<V>, at: Port) {
        let (Some(add), windows, from) = (self.add_tally, self.windows, repartition.port) else {
            return;
        };
        let cut = match windows.shape {
            Shape::Hopping { size, advance } => Cut::Hops { size, advance },
            Shape::Session { gap } => Cut::Gaps(gap),
            Shape::Sliding { .. } => return,
        };
        repartition.topology.wire(at, move |wiring| {
            let (panes, scope) = (self.clone(), wiring.scope::<V, A>());
            if windows.emits_on_close && scope.late.is_unused() {
                let lag = windows.grace.saturating_add(wiring.delays[at.node]);
                wiring.tallied.insert(from.node, Grouping { cut, lag });
            }
            wiring.connect(Port { is_late: true, ..from }, move |cx, Event { meta, value }| {
                let (Some(key), Some(tally)) = (meta.key(), value) else { return Ok(()) };
                let (now, scope) = (scope.now(cx, &meta), &scope);
                if !add(&panes, &mut Arrival { cx, scope, meta: &meta, key, now }, tally)? {
                    cx.count_late(&panes.store);
                    cx.summary.late += tally.count.saturating_sub(1);
                }
                Ok(())
            });
        });
    }

    fn close(
        &self,
        cx: &mut Context,
        node: NodeId,
        due: i64,
        name: &[u8],
        out: &Outlet<A>,
    ) -> Result<()> {
        let (Self { store, windows, .. }, (key, window)) = (self, split_key(name));
        if name.first() == Some(&(Tag::Packed as u8)) {
            return self.unpack(cx, node, key, due);
        }
        let (row, is_window) = (store.whole(name), name.first() == Some(&(Tag::Window as u8)));
        let is_wanted = is_window && (windows.emits_on_close || windows.retention > 0);
        let last = if is_wanted { store.get_once::<A>(&cx.rows, &row)? } else { None };
        cx.rows.delete_existing(&row)?;
        let Some((result, time)) = last else { return Ok(()) };
        if windows.retention > 0 {
            let kept = store.tagged(Tag::Closed, key, window.start, ordered(window.end));
            store.put(&mut cx.rows, &kept, &result, time)?;
            cx.set_timer(node, store, Clock::Expiry, due + windows.retention, store.name_in(&kept));
        }
        if !windows.emits_on_close {
            return Ok(());
        }
        out.emit(cx, Meta { window: Some(window), ..Meta::bare(key, time) }, Some(result))
    }
}
