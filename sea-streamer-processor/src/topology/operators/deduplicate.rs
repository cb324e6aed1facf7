//! Dropping repeats.

use std::time::Duration;

use super::Stream;
use crate::topology::{Data, event::Event};

impl<V: Data> Stream<V> {
    /// Passes a key's first value, and drops its others until event time has moved on by `within`. The store
    /// `name` has only the keys, so [`key_by`](Self::key_by) what identifies an event first.
    pub fn deduplicate(&self, name: &str, within: Duration) -> Self {
        let (stream, store) = (self.by_key(name), self.topology.store(name));
        let port = self
            .topology
            .add(stream.node("deduplicate").with_store(&store).holding::<()>(b'k', &store));
        let expiry = self.topology.expiry(port, &store, within);
        self.topology.handle::<V, V>(port, stream.port, move |cx, Event { meta, value }, scope| {
            let Some(key) = cx.key_for(&store, &meta) else { return Ok(()) };
            if value.is_some() {
                let (row, now) = (store.row(key), scope.now(cx, &meta));
                let first = store.get_cached::<()>(&mut cx.rows, &row)?;
                if first.is_some_and(|((), time)| expiry.is_live(time, now)) {
                    return Ok(());
                }
                let time = now.max(meta.time);
                store.put_cached(&mut cx.rows, &row, (), time)?;
                expiry.set_timer(cx, &row, time);
            }
            scope.out.emit(cx, meta, value)
        });
        Self::at(&self.topology, port, false)
    }
}
