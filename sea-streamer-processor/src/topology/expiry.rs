//! Rows that are kept for a length of event time after they were last written.
//!
//! A read judges a row by its time, so results do not depend on when its timer gets to delete it.

use std::time::Duration;

use sea_streamer_types::Result;

use super::{
    Topology,
    context::Context,
    event::millis,
    port::{NodeId, Port},
    state::{Clock, Store, read_ordered},
};

#[derive(Clone)]
pub(super) struct Expiry {
    pub(super) node: NodeId,
    pub(super) store: Store,
    /// In milliseconds, and above zero.
    pub(super) lifetime: i64,
}

impl Expiry {
    pub(super) fn is_live(&self, written: i64, now: i64) -> bool {
        now < written.saturating_add(self.lifetime)
    }

    /// A busy row has one timer, which sets itself anew. A row from before it had a lifetime has none,
    /// so one is also set once in each lifetime, and the two become one.
    pub(super) fn needs_timer(&self, last_written: Option<i64>, time: i64) -> bool {
        last_written
            .is_none_or(|last| last.div_euclid(self.lifetime) != time.div_euclid(self.lifetime))
    }

    pub(super) fn set_timer(&self, cx: &mut Context, row: &[u8], written: i64) {
        let (due, name) = (written.saturating_add(self.lifetime), self.store.name_in(row));
        cx.set_timer(self.node, &self.store, Clock::Expiry, due, name);
    }

    fn on_timer(&self, cx: &mut Context, due: i64, row: &[u8]) -> Result<()> {
        match cx.rows.read(row, read_ordered)? {
            Some(written) if self.is_live(written, due) => self.set_timer(cx, row, written),
            Some(_) => cx.rows.delete(row)?,
            None => {}
        }
        Ok(())
    }
}

impl Topology {
    /// Has the node `at` delete the rows that are given a timer by the result.
    pub(super) fn expiry(&self, at: Port, store: &Store, lifetime: Duration) -> Expiry {
        if lifetime.is_zero() {
            self.refuse(format!(
                "the rows of {:?} must be kept for more than no time",
                store.name()
            ));
        }
        let expiry = Expiry { node: at.node, store: store.clone(), lifetime: millis(lifetime) };
        let wired = expiry.clone();
        self.wire(at, move |wiring| {
            let expiry = wired.clone();
            wiring.on_expiry(&wired.store, move |cx, due, row| expiry.on_timer(cx, due, row));
        });
        expiry
    }
}
