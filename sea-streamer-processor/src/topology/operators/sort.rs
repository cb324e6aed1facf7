//! Putting a stream into the order of its timestamps.

use std::time::Duration;

use sea_streamer_types::{Bytes, Header};

use super::Stream;
use crate::topology::{
    Data, Meta, Window,
    event::{Event, millis},
    graph::Node,
    program::Naming,
    state::{Store, Tag, split_key},
};

type Waiting<V> = (Option<V>, Vec<(String, Option<Bytes>)>, Option<(i64, i64)>);

impl<V: Data> Stream<V> {
    /// Holds each record in the store `name` until event time is more than `grace` past it, and so emits them in
    /// the order of their timestamps. One that is further out of order, or has no key, passes at once.
    pub fn sort_within(&self, name: &str, grace: Duration) -> Self {
        let (stream, wait) = (self.by_key(name), millis(grace) + 1);
        let store = Store::new(&self.topology.stored_name(name));
        let node = stream.node(format!("sort within {} ms", wait - 1)).with_store(&store);
        let (node, held) = (node.holding::<Waiting<V>>(Tag::Left as u8, &store), store.clone());
        let sorted =
            stream.then(Node { hold: wait, ..node }, move |cx, Event { meta, value }, scope| {
                let Some(key) = meta.key().filter(|_| scope.now(cx, &meta) < meta.time + wait)
                else {
                    return scope.out.emit(cx, meta, value);
                };
                let headers = meta
                    .headers()
                    .iter()
                    .map(|it| (it.name().to_owned(), it.value().map(Bytes::copy_from_slice)));
                let waiting: Waiting<V> =
                    (value, headers.collect(), meta.window.map(|it| (it.start, it.end)));
                let row = held.tagged(Tag::Left, key, meta.time, cx.next_serial());
                cx.end_row_at(scope.node, &held, meta.time + wait, &row);
                held.put_new(&mut cx.rows, &row, &waiting, meta.time)
            });
        self.topology.wire(sorted.port, move |wiring| {
            let (held, out) = (store.clone(), wiring.outlet(false));
            wiring.on_timer(&store, Naming::Ending, move |cx, _, _, name| {
                let row = held.whole(name);
                let Some(((value, headers, window), time)) =
                    held.get::<Waiting<V>>(&cx.rows, &row)?
                else {
                    return Ok(());
                };
                cx.rows.delete_existing(&row)?;
                let headers = (!headers.is_empty()).then(|| {
                    headers.into_iter().map(|(name, value)| Header::new(name, value)).collect()
                });
                let window = window.map(|(start, end)| Window { start, end });
                out.emit(cx, Meta { headers, window, ..Meta::bare(split_key(name).0, time) }, value)
            });
        });
        sorted
    }
}
