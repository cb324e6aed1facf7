//! Notices what trimming or deletion took away before it was read.

use sea_streamer_types::{
    ErrorKind, Message,
    backend::{Address, Cursor, Fetched, Want},
};

use crate::extent::Extent;

/// Compares `extent`, taken just after reading `messages`, with where the read began.
pub(crate) fn account(
    address: &Address,
    index: usize,
    want: &Want,
    messages: &[Message],
    extent: Extent,
) -> Option<Fetched> {
    let (from, beginning) = (want.from, extent.beginning());
    let has_shrunk = !extent.has_deletions && from.ordinal > Some(extent.added);
    // In the same stream, entries that we have read are either still there or counted as removed.
    let has_no_past =
        from.ordinal > Some(0) && extent.removed() == 0 && beginning.next >= from.next;
    let is_cut_short = has_shrunk || extent.end().next < from.next;
    // Entries that we have read are still there, so starting again would repeat them all.
    if is_cut_short && beginning.next < from.next && extent.added > extent.removed() {
        let to = if extent.end().next <= from.next {
            extent.end()
        } else {
            Cursor::new(from.next, None)
        };
        let message = format!(
            "shard {} has lost its latest messages, in a failover or a restart, or was replaced",
            want.shard.index()
        );
        let error = address.error(ErrorKind::DataLoss, message);
        return Some(Fetched::Lost(index, to, error.with_stream(want.shard.stream())));
    }
    if is_cut_short || has_no_past {
        tracing::warn!(
            "{} was deleted or replaced while being read; any messages unread then are lost",
            want.shard
        );
        let to = if messages.is_empty() { beginning } else { Cursor::new(from.next, None) };
        return Some(Fetched::Skipped(index, to));
    }
    if beginning.next <= from.next {
        return None;
    }
    // Trimming may have taken some of these since we read them; those are not lost.
    let saved = messages.partition_point(|message| message.sequence() < beginning.next) as u64;
    let removed_unseen = extent.removed().saturating_sub(saved);
    let lost = removed_unseen.checked_sub(from.ordinal.unwrap_or(0)).filter(|&lost| lost > 0)?;
    let to =
        if messages.is_empty() { beginning } else { Cursor::new(from.next, Some(removed_unseen)) };
    if from.ordinal.is_none() || extent.has_deletions {
        tracing::warn!(
            "{} was trimmed past this consumer, so unread messages may be lost",
            want.shard
        );
        return Some(Fetched::Skipped(index, to));
    }
    let message =
        format!("{lost} unread message(s) of shard {} were trimmed away", want.shard.index());
    let error = address.error(ErrorKind::DataLoss, message);
    Some(Fetched::Lost(index, to, error.with_stream(want.shard.stream())))
}
