//! Session windows.

use std::{sync::Arc, time::Duration};

use sea_streamer_types::Result;

use super::{
    Aggregated, Stream,
    fold::{Fold, aggregating, counting, reducing},
    panes::{Arrival, Panes},
    windows::{Shape, Windows},
};
use crate::topology::{
    Data, Window,
    event::{NO_TIME, millis},
    state::{Clock, Tag, split_key},
    tally::Tally,
};

/// A stream whose records are to be aggregated by key and session. Tombstones are ignored.
///
/// When a session grows or is merged, a tombstone is emitted for its old window before the new result.
#[must_use]
pub struct Sessions<V> {
    stream: Stream<V>,
    gap: i64,
    windows: Windows,
}

impl<V: Data> Stream<V> {
    /// Cuts each key's records into sessions, wherever two are more than `gap` apart.
    pub fn sessions(&self, gap: Duration) -> Sessions<V> {
        Sessions {
            stream: self.clone(),
            gap: millis(gap),
            windows: Windows::of(Shape::Session { gap: millis(gap) }),
        }
    }
}

impl<V: Data> Sessions<V> {
    /// As [`Windows::grace`].
    pub fn grace(self, grace: Duration) -> Self {
        Self { windows: self.windows.grace(grace), ..self }
    }

    /// As [`Windows::emit_on_close`].
    pub fn emit_on_close(self) -> Self {
        Self { windows: self.windows.emit_on_close(), ..self }
    }

    /// As [`Windows::retain`].
    pub fn retain(self, retention: Duration) -> Self {
        Self { windows: self.windows.retain(retention), ..self }
    }

    /// The number of values in each session, in the store `name`.
    pub fn count(&self, name: &str) -> Aggregated<V, u64> {
        let panes = Panes { add_tally: Some(add_tally), ..self.panes(name, counting()) };
        panes.attach(&self.stream, self.label("count"), |panes, arrival, _| {
            add_tally(panes, arrival, Tally { earliest: arrival.meta.time, count: 1 })
        })
    }

    /// Each session's values, combined by `add`, in the store `name`. It merges sessions too.
    pub fn reduce(
        &self,
        name: &str,
        add: impl Fn(V, V) -> V + Send + Sync + 'static,
    ) -> Aggregated<V, V> {
        let add = reducing(add);
        self.fold("reduce", name, Arc::clone(&add), add)
    }

    /// Each session's values, added to `initial`, in the store `name`. `merge` gets the earlier first.
    pub fn aggregate<A: Data>(
        &self,
        name: &str,
        initial: A,
        add: impl Fn(A, V) -> A + Send + Sync + 'static,
        merge: impl Fn(A, A) -> A + Send + Sync + 'static,
    ) -> Aggregated<V, A> {
        self.fold("aggregate", name, aggregating(initial, add), reducing(merge))
    }

    fn fold<A: Data>(
        &self,
        verb: &str,
        name: &str,
        fold: Fold<V, A>,
        merge: Fold<A, A>,
    ) -> Aggregated<V, A> {
        self.panes(name, fold).attach(
            &self.stream,
            self.label(verb),
            move |panes, arrival, value| {
                let add = |so_far| (panes.fold)(so_far, value.clone());
                place(panes, arrival, arrival.meta.time, &*merge, add)
            },
        )
    }

    fn panes<A: Data>(&self, name: &str, fold: Fold<V, A>) -> Panes<V, A> {
        Panes::new(self.windows, self.stream.topology.store(name), fold)
    }

    fn label(&self, verb: &str) -> String {
        format!("{verb} in sessions with a gap of {} ms", self.gap)
    }
}

fn add_tally<V: Data>(
    panes: &Panes<V, u64>,
    arrival: &mut Arrival<V, u64>,
    tally: Tally,
) -> Result<bool> {
    let sum = |so_far: Option<u64>, count| so_far.unwrap_or(0) + count;
    place(panes, arrival, tally.earliest, sum, |so_far| sum(so_far, tally.count))
}

/// Adds records from `earliest` to the arrival's time, and returns whether the session that they end up in is open.
fn place<V: Data, A: Data>(
    panes: &Panes<V, A>,
    arrival: &mut Arrival<V, A>,
    earliest: i64,
    merge: impl Fn(Option<A>, A) -> A,
    add: impl FnOnce(Option<A>) -> A,
) -> Result<bool> {
    let Shape::Session { gap } = panes.windows.shape else { return Ok(false) };
    let (store, time) = (&panes.store, arrival.meta.time);
    let open = store
        .between(&mut arrival.cx.rows, Tag::Window, arrival.key, NO_TIME, time + gap)?
        .into_iter();
    let open = open.map(|(row, result)| (split_key(store.name_in(&row)).1, row, result));
    let touched: Vec<_> = open
        .filter(|(window, ..)| window.end >= earliest - gap && arrival.now < panes.closing(*window))
        .collect();
    let merged =
        touched.iter().fold(Window { start: earliest, end: time }, |merged, (window, ..)| Window {
            start: merged.start.min(window.start),
            end: merged.end.max(window.end),
        });
    if arrival.now >= panes.closing(merged) {
        return Ok(false);
    }
    let (mut so_far, mut is_new) = (None, true);
    for (window, row, result) in touched {
        so_far = Some(merge(so_far, store.decode(&result)?.0));
        is_new &= window != merged;
        if window != merged {
            arrival.cx.rows.delete_existing(&row)?;
            arrival.cx.rows.delete_existing(&store.timer(
                Clock::Event,
                panes.closing(window),
                store.name_in(&row),
            ))?;
            panes.announce(arrival, window, None, window.end)?;
        }
    }
    let row = store.window(arrival.key, merged);
    panes.save(arrival, (merged, &row), add(so_far), merged.end, is_new)?;
    Ok(true)
}
