//! Joining two streams within a window.

use std::{sync::Arc, time::Duration};

use sea_streamer_types::Result;

use super::Stream;
use crate::topology::{
    Data, Meta, Value,
    context::Context,
    event::{Event, millis},
    graph::Node,
    program::{Naming, Outlet, Scope},
    state::{Store, Tag, split_key},
};

/// How far apart the records of two streams may be, and still be joined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct JoinWindow {
    before: i64,
    after: i64,
    grace: i64,
}

impl JoinWindow {
    /// The other stream's record may be from `before` earlier to `after` later than this one's.
    pub fn new(before: Duration, after: Duration) -> Self {
        Self { before: millis(before), after: millis(after), grace: 0 }
    }

    /// How far out of order a record may be and still meet all its partners. Default: not at all.
    pub fn grace(self, grace: Duration) -> Self {
        Self { grace: millis(grace), ..self }
    }
}

type Joiner<V, W, R> = Box<dyn Fn(Option<V>, Option<W>) -> Option<R> + Send + Sync>;

/// One stream's part in a join. Each row says whether its record has met a partner, and has its value.
struct Side<V, W, R> {
    store: Store,
    tags: [Tag; 2],
    window: JoinWindow,
    /// Whether this side's records, and the other's, are emitted even if they meet none.
    keeps_lone: [bool; 2],
    join: Joiner<V, W, R>,
}

impl<V: Data, W: Data, R: Value> Side<V, W, R> {
    fn receive(
        &self,
        cx: &mut Context,
        Event { meta, value }: Event<V>,
        scope: &Scope<V, R>,
    ) -> Result<()> {
        let (Self { store, window: JoinWindow { before, after, grace }, .. }, time) =
            (self, meta.time);
        let Some(value) = value else { return Ok(()) };
        if meta.key.is_none() && self.keeps_lone[0] {
            return self.emit_alone(cx, meta, value, &scope.out);
        }
        let Some(key) = cx.key_for(store, &meta) else { return Ok(()) };
        let now = scope.now(cx, &meta);
        if now > time + grace {
            cx.count_late(store);
        }
        let earliest = (time - before).max(now.saturating_sub(before + grace));
        let partners = store.between(&mut cx.rows, self.tags[1], key, earliest, time + after)?;
        for (row, partner) in &partners {
            let ((has_met, partner), other_time): ((bool, W), _) = store.decode(partner)?;
            if self.keeps_lone[1] && !has_met {
                store.put(&mut cx.rows, row, &(true, &partner), other_time)?;
            }
            let joined = (self.join)(Some(value.clone()), Some(partner));
            scope.out.emit(cx, meta.result(time.max(other_time), None), joined)?;
        }
        let closing = time + after + grace + 1;
        if now < closing {
            let row = store.tagged(self.tags[0], key, time, cx.next_serial());
            store.put_new(&mut cx.rows, &row, &(!partners.is_empty(), &value), time)?;
            cx.end_row_at(scope.node, store, closing, &row);
        } else if partners.is_empty() {
            self.emit_alone(cx, meta, value, &scope.out)?;
        }
        Ok(())
    }

    fn emit_alone(&self, cx: &mut Context, meta: Meta, value: V, out: &Outlet<R>) -> Result<()> {
        let alone = (self.join)(Some(value), None);
        alone.map_or(Ok(()), |alone| out.emit(cx, Meta { window: None, ..meta }, Some(alone)))
    }

    fn expire(&self, cx: &mut Context, name: &[u8], out: &Outlet<R>) -> Result<()> {
        let row = self.store.whole(name);
        let last = if self.keeps_lone[0] { self.store.get(&cx.rows, &row)? } else { None };
        cx.rows.delete_existing(&row)?;
        match last {
            Some(((false, value), time)) => {
                self.emit_alone(cx, Meta::bare(split_key(name).0, time), value, out)
            }
            _ => Ok(()),
        }
    }
}

impl<V: Data> Stream<V> {
    /// Joins each value to every value of `other` with the same key within `window`, as soon as both are
    /// there. They wait in the store `name`. Tombstones are ignored.
    pub fn join_within<W: Data, R: Value>(
        &self,
        name: &str,
        other: &Stream<W>,
        window: JoinWindow,
        join: impl Fn(V, W) -> R + Send + Sync + 'static,
    ) -> Stream<R> {
        self.meet(name, other, window, [false, false], move |left, right| Some(join(left?, right?)))
    }

    /// Like [`join_within`](Self::join_within). A value of this stream that has met none is emitted when
    /// its window closes, or at once if it has no key.
    pub fn left_join_within<W: Data, R: Value>(
        &self,
        name: &str,
        other: &Stream<W>,
        window: JoinWindow,
        join: impl Fn(V, Option<W>) -> R + Send + Sync + 'static,
    ) -> Stream<R> {
        self.meet(name, other, window, [true, false], move |left, right| Some(join(left?, right)))
    }

    /// Like [`left_join_within`](Self::left_join_within), for the values of both streams.
    pub fn outer_join_within<W: Data, R: Value>(
        &self,
        name: &str,
        other: &Stream<W>,
        window: JoinWindow,
        join: impl Fn(Option<V>, Option<W>) -> R + Send + Sync + 'static,
    ) -> Stream<R> {
        self.meet(name, other, window, [true, true], move |left, right| Some(join(left, right)))
    }

    fn meet<W: Data, R: Value>(
        &self,
        name: &str,
        other: &Stream<W>,
        window: JoinWindow,
        keeps_lone: [bool; 2],
        join: impl Fn(Option<V>, Option<W>) -> Option<R> + Send + Sync + 'static,
    ) -> Stream<R> {
        let (store, join, JoinWindow { before, after, grace }) =
            (Store::new(&self.topology.stored_name(name)), Arc::new(join), window);
        let mirrored = join.clone();
        let left = Arc::new(Side {
            store: store.clone(),
            tags: [Tag::Left, Tag::Right],
            window,
            keeps_lone,
            join: Box::new(move |v, w| join(v, w)),
        });
        let right = Arc::new(Side {
            store: store.clone(),
            tags: [Tag::Right, Tag::Left],
            window: JoinWindow { before: after, after: before, grace },
            keeps_lone: [keeps_lone[1], keeps_lone[0]],
            join: Box::new(move |w, v| mirrored(v, w)),
        });
        let sides = (left.clone(), right.clone());

        let name = store.name();
        let (this, other) =
            (self.by_key(&format!("{name}-left")), other.by_key(&format!("{name}-right")));
        let kind =
            ["join", "left join", "outer join"][keeps_lone.iter().filter(|keeps| **keeps).count()];
        let node = this
            .node_with(
                format!(
                    "{kind} from {before} ms before to {after} ms after with {grace} ms of grace"
                ),
                &other,
            )
            .with_store(&store)
            .holding::<(bool, V)>(Tag::Left as u8, &store)
            .holding::<(bool, W)>(Tag::Right as u8, &store);
        let hold = if keeps_lone[0] { before.max(after) + grace + 1 } else { 0 };
        let joined = this
            .then(Node { hold, ..node }, move |cx, event, scope| left.receive(cx, event, scope));
        joined.also(&other, move |cx, event, scope| right.receive(cx, event, scope));
        self.topology.wire(joined.port, move |wiring| {
            let ((left, right), out) = (sides.clone(), wiring.outlet(false));
            wiring.on_timer(&store, Naming::Ending, move |cx, _, _, name| {
                match name.first() == Some(&(Tag::Left as u8)) {
                    true => left.expire(cx, name, &out),
                    false => right.expire(cx, name, &out),
                }
            });
        });
        joined
    }
}
