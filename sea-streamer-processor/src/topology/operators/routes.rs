//! Sending copies of a table's rows to an index under other keys.
//!
//! Where each copy has gone is stored, rather than worked out from the row's old value. So no copy is
//! left behind when a deployment changes the function that gives those keys.

use sea_streamer_types::{Bytes, Result};

use super::{Stream, Table};
use crate::topology::{
    Data, Meta, Value,
    change::Change,
    context::Context,
    event::Event,
    graph::{Emits, Node, ROUTES},
    state::Store,
};

/// One update of a row.
pub(super) struct Routed<V, T> {
    pub(super) key: Bytes,
    /// Where its copy has been, if it has one.
    pub(super) from: Option<Bytes>,
    /// Unless it is deleted: where it goes, with what else was found out about that, and its value.
    pub(super) to: Option<(Bytes, T, V)>,
}

impl<V: Value> Table<V> {
    /// `route` gets a row's key and value. `messages` makes those for an update, each with its new key.
    pub(super) fn routed<T, M: Data>(
        &self,
        store: &str,
        through: &str,
        route: impl Fn(&Bytes, &V) -> Result<(Bytes, T)> + Send + Sync + 'static,
        messages: impl Fn(&mut Context, Routed<V, T>) -> Vec<(Bytes, M)> + Send + Sync + 'static,
    ) -> Stream<M> {
        let routes = Store::new(&format!("{store}{ROUTES}"));
        let node = self.changes.node("routes").with_store(&routes).holding::<Bytes>(b'k', &routes);
        let node = Node { is_auxiliary: true, ..node.emitting(Emits::DerivedRows) };
        let sent = self.changes.then(node, move |cx, Event { meta, value }, scope| {
            let (key, new) = (meta.key.clone().unwrap_or_default(), Change::parts(value).1);
            let row = routes.row(&key);
            let from = routes.get_cached::<Bytes>(&mut cx.rows, &row)?.map(|(from, _)| from);
            let to =
                new.map(|new| route(&key, &new).map(|(to, more)| (to, more, new))).transpose()?;
            match &to {
                Some((to, ..)) if Some(to) == from.as_ref() => {}
                Some((to, ..)) => routes.put_cached(&mut cx.rows, &row, to.clone(), meta.time)?,
                None => cx.rows.delete(&row)?,
            }
            let mut messages = messages(cx, Routed { key, from, to }).into_iter();
            messages.try_for_each(|(to, message)| {
                scope.out.emit(cx, Meta { key: Some(to), ..meta.clone() }, Some(message))
            })
        });
        sent.repartition_copies(through)
    }
}

impl<V: Data> Stream<V> {
    pub(super) fn repartition_copies(&self, wanted_name: &str) -> Self {
        let sent =
            self.repartition_with(&self.topology.unused_repartition_name(wanted_name), Vec::new());
        self.topology.0.lock().nodes[sent.port.node].is_unrepeatable = true;
        sent
    }
}
