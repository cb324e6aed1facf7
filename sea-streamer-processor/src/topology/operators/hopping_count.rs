//! Counting in tumbling and hopping windows.

use sea_streamer_types::Result;

use super::{
    panes::{Arrival, Panes},
    windows::{Shape, hops},
};
use crate::topology::{
    Data, Window,
    context::Context,
    graph::NodeId,
    state::{Clock, PackedCount, Tag},
};

/// Each update copies a key's packed counts. Any further windows have rows of their own.
const MOST_PACKED: usize = 32;

/// Adds `count` records, and returns whether they were in time for all their windows.
pub(super) fn place<V: Data>(
    panes: &Panes<V, u64>,
    arrival: &mut Arrival<V, u64>,
    count: u64,
) -> Result<bool> {
    let Shape::Hopping { size, advance } = panes.windows.shape else { return Ok(false) };
    let (Panes { store, records, .. }, time) = (panes, arrival.meta.time);
    let packed_row = (size > advance).then(|| store.with_tail(Tag::Packed, arrival.key, b""));
    let mut packed: Vec<PackedCount> = match &packed_row {
        Some(row) => records.get_cached(&mut arrival.cx.rows, row)?.unwrap_or_default().0,
        None => Vec::new(),
    };
    let is_migrated = store.version() > 1;
    if is_migrated && !packed.is_empty() {
        panes.unpack(arrival.cx, arrival.scope.node, arrival.key, i64::MAX)?;
        packed.clear();
    }
    let room = if packed_row.is_none() || is_migrated { 0 } else { MOST_PACKED };
    let (first, mut is_on_time) = (packed.first().map(|it| it.window()), true);
    for number in hops(time, size, advance) {
        let window = Window { start: number * advance, end: number * advance + size };
        if arrival.now >= panes.closing(window) {
            is_on_time = false;
            continue;
        }
        let place = match packed.binary_search_by_key(&window.start, |it| it.0) {
            Ok(place) => place,
            Err(place) => {
                let (row, has_room) = (store.window(arrival.key, window), packed.len() < room);
                let so_far: Option<(u64, i64)> = match has_room {
                    true => store.get_once(&arrival.cx.rows, &row)?,
                    false => store.get_cached(&mut arrival.cx.rows, &row)?,
                };
                if so_far.is_some() || !has_room {
                    let (earlier, latest) = so_far.unwrap_or((0, time));
                    let (sum, is_new) = (earlier + count, so_far.is_none());
                    panes.save(arrival, (window, &row), sum, time.max(latest), is_new)?;
                    continue;
                }
                packed.insert(place, PackedCount(window.start, window.end, 0, time));
                place
            }
        };
        let PackedCount(_, _, sum, latest) = &mut packed[place];
        (*sum, *latest) = (*sum + count, time.max(*latest));
        panes.announce(arrival, window, Some(*sum), *latest)?;
    }
    if let (Some(row), Some(earliest)) = (packed_row, packed.first().map(|it| it.window())) {
        if first != Some(earliest) {
            let (node, due) = (arrival.scope.node, panes.closing(earliest));
            arrival.cx.set_timer(node, store, Clock::Event, due, store.name_in(&row));
        }
        records.put_cached(&mut arrival.cx.rows, &row, packed, time)?;
    }
    Ok(is_on_time)
}

impl<V: Data, A: Data> Panes<V, A> {
    /// Gives the packed windows that close by `due` their own rows and timers. So each closes, or fails to, as
    /// any other does.
    pub(super) fn unpack(
        &self,
        cx: &mut Context,
        node: NodeId,
        key: &[u8],
        due: i64,
    ) -> Result<()> {
        let Self { store, records, windows, .. } = self;
        let packed_row = store.with_tail(Tag::Packed, key, b"");
        let Some((mut packed, time)) =
            records.get_once::<Vec<PackedCount>>(&cx.rows, &packed_row)?
        else {
            return Ok(());
        };
        let closing = packed.partition_point(|it| self.closing(it.window()) <= due);
        let is_wanted = windows.emits_on_close || windows.retention > 0 || due == i64::MAX;
        for count in packed.drain(..closing).filter(|_| is_wanted) {
            let row = store.window(key, count.window());
            cx.rows.put_new(&row, count.to_row()?);
            cx.end_row_at(node, store, self.closing(count.window()), &row);
        }
        let Some(next) = packed.first() else { return cx.rows.delete_existing(&packed_row) };
        let due = self.closing(next.window());
        cx.set_timer(node, store, Clock::Event, due, store.name_in(&packed_row));
        records.put_cached(&mut cx.rows, &packed_row, packed, time)
    }
}
