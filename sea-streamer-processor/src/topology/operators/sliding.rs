//! Sliding windows. Each record ends one, and begins another just after itself once that is not empty.
//! The records are kept, because a new window starts with those that are in it already.

use std::collections::BTreeMap;

use sea_streamer_types::Result;

use super::panes::{Arrival, Panes};
use crate::topology::{
    Data, Window,
    state::{Tag, read_ordered, split_key},
};

/// Returns whether the record was in time for the window that it ends.
pub(super) fn place<V: Data, A: Data>(
    panes: &Panes<V, A>,
    arrival: &mut Arrival<V, A>,
    difference: i64,
    value: &V,
) -> Result<bool> {
    let (store, time, key, now) = (&panes.store, arrival.meta.time, arrival.key, arrival.now);
    let from = |start| Window { start, end: start + difference };
    let is_open = |window| now < panes.closing(window);
    if !is_open(from(time)) {
        return Ok(false);
    }
    let row = store.tagged(Tag::Left, key, time, arrival.cx.next_serial());
    panes.records.put_new(&mut arrival.cx.rows, &row, value, time)?;
    arrival.cx.end_row_at(arrival.scope.node, store, panes.closing(from(time + 1)), &row);

    let existing =
        store.between(&mut arrival.cx.rows, Tag::Window, key, time - difference, time + 1)?;
    let mut windows: BTreeMap<_, _> = existing
        .into_iter()
        .map(|(row, result)| (split_key(store.name_in(&row)).1, Some(result)))
        .collect();
    let mut near = store.between(
        &mut arrival.cx.rows,
        Tag::Left,
        key,
        time - difference - 1,
        time + difference + 1,
    )?;
    let previous = near.iter().map(|(_, record)| read_ordered(record)).rfind(|&other| other < time);
    for start in
        [time - difference, time + 1].into_iter().chain(previous.map(|previous| previous + 1))
    {
        windows.entry(from(start)).or_default();
    }

    // The serial number, at the end of the key, gives the order of arrival.
    near.sort_by(|(a, _), (b, _)| a.last_chunk::<8>().cmp(&b.last_chunk()));
    for (window, so_far) in windows.into_iter().filter(|(window, _)| is_open(*window)) {
        let row = store.window(key, window);
        match so_far {
            Some(_) if window.start > time => {}
            Some(so_far) => {
                panes.add(arrival, (window, &row), Some(store.decode(&so_far)?), value)?
            }
            None => {
                let (mut result, mut latest) = (None, window.start);
                for (_, record) in near.iter().filter(|(_, record)| {
                    (window.start..=window.end).contains(&read_ordered(record))
                }) {
                    let (value, time) = panes.records.decode(record)?;
                    (result, latest) = (Some((panes.fold)(result, value)), latest.max(time));
                }
                result.map_or(Ok(()), |result| {
                    panes.save(arrival, (window, &row), result, latest, true)
                })?;
            }
        }
    }
    Ok(is_open(from(time - difference)))
}
