//! Joining the results of two windowed aggregations.

use std::sync::Arc;

use sea_streamer_types::Result;

use super::{Aggregated, Stream, windows::Shape};
use crate::topology::{
    Data, Meta, Value,
    context::Context,
    event::{Event, NO_TIME},
    graph::{Dependence, Node, NodeId},
    program::{Naming, Outlet},
    state::{Clock, Store, Tag, ordered, split_key},
};

type Joiner<A, B, R> = Arc<dyn Fn(Option<A>, Option<B>) -> Option<R> + Send + Sync>;

/// Each side's latest result for a key and window is a row. One timer, named by the left row, ends both.
struct WindowJoin<A, B, R> {
    node: NodeId,
    store: Store,
    join: Joiner<A, B, R>,
    out: Outlet<R>,
    emits_on_close: bool,
    /// From a window's end to the time here at which neither side can have more for it.
    afterlife: i64,
}

impl<A: Data, B: Data, R: Value> WindowJoin<A, B, R> {
    fn receive<T: Data>(
        &self,
        cx: &mut Context,
        side: Tag,
        Event { meta, value }: Event<T>,
    ) -> Result<()> {
        let (Some(key), Some(window), Some(value)) = (meta.key(), meta.window, value) else {
            return Ok(());
        };
        let row = |tag| self.store.tagged(tag, key, window.start, ordered(window.end));
        if self.emits_on_close || self.store.get_cached::<T>(&mut cx.rows, &row(side))?.is_none() {
            let (left, closing) = (row(Tag::Left), window.end + self.afterlife);
            cx.set_timer(self.node, &self.store, Clock::Event, closing, self.store.name_in(&left));
        }
        self.store.put_cached(&mut cx.rows, &row(side), value, meta.time)?;
        if self.emits_on_close { Ok(()) } else { self.emit(cx, meta) }
    }

    fn emit(&self, cx: &mut Context, meta: Meta) -> Result<()> {
        let (Some(key), Some(window)) = (meta.key(), meta.window) else { return Ok(()) };
        let row = |tag| self.store.tagged(tag, key, window.start, ordered(window.end));
        let (left, left_time) = self.store.get_cached(&mut cx.rows, &row(Tag::Left))?.unzip();
        let (right, right_time) = self.store.get_cached(&mut cx.rows, &row(Tag::Right))?.unzip();
        let Some(joined) = (self.join)(left, right) else { return Ok(()) };
        let time = left_time.max(right_time).unwrap_or(meta.time);
        self.out.emit(cx, Meta { time, ..meta }, Some(joined))
    }

    fn close(&self, cx: &mut Context, name: &[u8]) -> Result<()> {
        let (key, window) = split_key(name);
        if self.emits_on_close {
            self.emit(cx, Meta { window: Some(window), ..Meta::bare(key, NO_TIME) })?;
        }
        let row = |tag| self.store.tagged(tag, key, window.start, ordered(window.end));
        [Tag::Left, Tag::Right].into_iter().try_for_each(|tag| cx.rows.delete(&row(tag)))
    }
}

impl<V, A: Data> Aggregated<V, A> {
    /// Joins the results that have the same key and window, which wait in the store `name`. Both sides need the
    /// same size and advance. If both [emit on close](super::Windows::emit_on_close), so does the join.
    /// Otherwise an update of either side counts.
    pub fn join_windows<W, B: Data, R: Value>(
        &self,
        name: &str,
        other: &Aggregated<W, B>,
        join: impl Fn(A, B) -> R + Send + Sync + 'static,
    ) -> Stream<R> {
        self.pair_windows(name, other, Arc::new(move |left, right| Some(join(left?, right?))))
    }

    /// Like [`join_windows`](Self::join_windows), for all results of this side.
    pub fn left_join_windows<W, B: Data, R: Value>(
        &self,
        name: &str,
        other: &Aggregated<W, B>,
        join: impl Fn(A, Option<B>) -> R + Send + Sync + 'static,
    ) -> Stream<R> {
        self.pair_windows(name, other, Arc::new(move |left, right| Some(join(left?, right))))
    }

    /// Like [`join_windows`](Self::join_windows), for all results of either side.
    pub fn outer_join_windows<W, B: Data, R: Value>(
        &self,
        name: &str,
        other: &Aggregated<W, B>,
        join: impl Fn(Option<A>, Option<B>) -> R + Send + Sync + 'static,
    ) -> Stream<R> {
        self.pair_windows(name, other, Arc::new(move |left, right| Some(join(left, right))))
    }

    fn pair_windows<W, B: Data, R: Value>(
        &self,
        name: &str,
        other: &Aggregated<W, B>,
        join: Joiner<A, B, R>,
    ) -> Stream<R> {
        let (topology, sides) = (
            &self.results.topology,
            [(self.results.port, self.windows), (other.results.port, other.windows)],
        );
        if self.windows.shape != other.windows.shape
            || !matches!(self.windows.shape, Shape::Hopping { .. })
        {
            topology.refuse(format!(
                "the results that {name:?} joins need tumbling or hopping windows of the same size and advance"
            ));
        }
        let store = Store::new(&topology.stored_name(name));
        let node = self.results.node_with("join of windows", &other.results).with_store(&store);
        let node =
            node.holding::<A>(Tag::Left as u8, &store).holding::<B>(Tag::Right as u8, &store);
        let port = topology.add(Node { hold: 1, depends_on: Dependence::EventTime, ..node });
        if topology.admits(&other.results.topology) {
            topology.wire(port, move |wiring| {
                let closings =
                    sides.map(|(port, windows)| windows.afterlife() + wiring.delays[port.node]);
                // Behind a queue, event time reaches a moment before the results of that moment do.
                let lag = i64::from(wiring.has_calls());
                let this = Arc::new(WindowJoin {
                    node: port.node,
                    store: store.clone(),
                    join: join.clone(),
                    out: wiring.outlet(false),
                    emits_on_close: sides.iter().all(|(_, windows)| windows.emits_on_close),
                    afterlife: closings[0].max(closings[1]) - wiring.delays[port.node] + lag,
                });
                let (left, right) = (this.clone(), this.clone());
                wiring.connect(sides[0].0, move |cx, event: Event<A>| {
                    left.receive(cx, Tag::Left, event)
                });
                wiring.connect(sides[1].0, move |cx, event: Event<B>| {
                    right.receive(cx, Tag::Right, event)
                });
                wiring.on_timer(&store, Naming::EndingPair, move |cx, _, _, name| {
                    this.close(cx, name)
                });
            });
        }
        Stream::at(topology, port, false)
    }
}
