//! Tells what has become of a shard since a cursor was made in it.
//!
//! Redis gives a stream no identity. What it has are the message before the cursor, the first and last
//! IDs, and counts of the entries that were added and are left. In one and the same stream, a cursor's
//! ordinal is never more than the entries removed plus those still before it.

#[cfg(test)]
mod tests;

use std::ops::Range;

use sea_streamer_types::{Loss, Message, Sequence, Timestamp, backend::Cursor};

use crate::extent::{Extent, FIRST_ID};

/// September 2001, in milliseconds. A lower ID was chosen by its writer.
const EARLIEST_CLOCK: u64 = 1_000_000_000_000;
/// How far the server's clock may be ahead of ours, in milliseconds.
const CLOCK_SKEW: u64 = 3_600_000;

/// What a shard holds in the place of the message that a cursor has a fingerprint of.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Previous {
    /// The cursor has no fingerprint, or nobody looked.
    Unknown,
    Missing,
    /// Trimming starts at the oldest entry, so this proves that nothing after it was trimmed either.
    Same,
    Other,
}

/// What the server showed after a read, in this order.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Evidence {
    pub(crate) previous: Previous,
    pub(crate) extent: Extent,
    pub(crate) now: Timestamp,
}

/// What was read of one shard.
#[derive(Default)]
pub(crate) struct Page {
    pub(crate) messages: Vec<Message>,
    /// The shard held nothing after them.
    pub(crate) is_last: bool,
}

impl Page {
    /// Whether it has all that the shard held before `place`.
    pub(crate) fn reaches(&self, place: Cursor) -> bool {
        self.is_last
            || self.messages.last().is_some_and(|last| last.sequence().successor() >= place.next)
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    Sound,
    /// Unread entries may have been trimmed, but the counts cannot tell. The page follows this cursor.
    Doubtful(Cursor),
    /// Reading goes on from this cursor. The page follows it only if the loss is by trimming.
    Lost(Cursor, Loss),
}

/// Judges a read that began at `from`.
pub(crate) fn account(
    from: Cursor,
    until: Option<Cursor>,
    page: &Page,
    evidence: Evidence,
) -> Verdict {
    if let Some((to, loss)) = diagnose(from, page.messages.len() as u64, evidence) {
        return Verdict::Lost(to, loss);
    }
    if until.is_some_and(|until| has_lost_its_end(from, until, page, evidence.extent)) {
        return Verdict::Lost(from, Loss::Truncated);
    }
    if evidence.previous == Previous::Same {
        return Verdict::Sound;
    }
    account_for_trimming(from, &page.messages, evidence.extent)
}

/// Where to go on and why, if `from` does not belong to the shard as it is now. At least `ahead`
/// entries are known to follow it.
pub(crate) fn diagnose(from: Cursor, ahead: u64, evidence: Evidence) -> Option<(Cursor, Loss)> {
    let Evidence { previous, extent, now } = evidence;
    let (beginning, is_past_the_end) = (extent.beginning(), from.next > extent.end.next);
    match previous {
        Previous::Same => return None,
        Previous::Other => return Some((beginning, Loss::RolledBack)),
        Previous::Unknown | Previous::Missing => {}
    }
    if extent.added == 0 || from.next <= FIRST_ID {
        let had_entries = from.ordinal > Some(0) && extent.added == 0;
        return (is_past_the_end || had_entries).then_some((beginning, Loss::Replaced));
    }
    if beginning.next >= from.next {
        // All that was before the cursor is gone, so it must have been counted as removed. A cursor
        // with nothing before it was made at the first entry, and the same goes for that.
        let was_passed = u64::from(beginning.next > from.next);
        let least_removed = from.ordinal.unwrap_or(1).max(was_passed);
        return (extent.removed() < least_removed).then_some((beginning, Loss::Replaced));
    }
    if from.ordinal == Some(0) && extent.length > 0 && extent.deleted.is_none() && !is_past_the_end
    {
        return Some((beginning, Loss::Replaced));
    }

    let has_vanished =
        previous == Previous::Missing && from.previous().is_some_and(|id| extent.must_hold(id));
    let is_short = from.ordinal.is_some_and(|read| read.saturating_add(ahead) > extent.added);
    if !(is_past_the_end || has_vanished || is_short) {
        return None;
    }
    // IDs from the server's clock do not come again, so what is left before the cursor has been read.
    // That says nothing of a position that no reader is known to have reached.
    let was_reached = is_short || (from.ordinal.is_none() && from.previous().is_some());
    if !clock_ids(now).contains(&from.next) || (is_past_the_end && !was_reached) {
        return Some((beginning, Loss::RolledBack));
    }
    Some((if is_past_the_end { extent.end } else { Cursor::new(from.next, None) }, Loss::Truncated))
}

/// The IDs that `XADD *` can have given by now.
fn clock_ids(now: Timestamp) -> Range<Sequence> {
    let latest = u64::try_from(now.as_millis()).unwrap_or(0) + CLOCK_SKEW;
    Sequence::pair(EARLIEST_CLOCK, 0)..Sequence::pair(latest, 0)
}

/// Whether the shard ends before `until`, or has grown past it without the message that it ended with.
fn has_lost_its_end(from: Cursor, until: Cursor, page: &Page, extent: Extent) -> bool {
    let is_missing = |id: Sequence| {
        id >= from.next
            && page.reaches(until)
            && page.messages.binary_search_by_key(&id, Message::sequence).is_err()
            && extent.must_hold(id)
    };
    extent.end.next < until.next || until.previous().is_some_and(is_missing)
}

fn account_for_trimming(from: Cursor, messages: &[Message], extent: Extent) -> Verdict {
    let beginning = extent.beginning();
    if beginning.next <= from.next {
        return Verdict::Sound;
    }
    // Trimming may have taken some of these since we read them; those are not lost.
    let saved = messages.partition_point(|message| message.sequence() < beginning.next) as u64;
    let removed_unseen = extent.removed().saturating_sub(saved);
    let lost = removed_unseen.saturating_sub(from.ordinal.unwrap_or(0));
    if lost == 0 {
        return Verdict::Sound;
    }
    let to =
        if messages.is_empty() { beginning } else { Cursor::new(from.next, Some(removed_unseen)) };
    let is_counted = from.ordinal.is_some() && extent.deleted < Some(beginning.next);
    // The entry that had the last ID is gone too, and it was ahead.
    let is_emptied = extent.length == 0 && messages.is_empty() && from.next > FIRST_ID;
    if is_counted && extent.deleted.is_none() {
        Verdict::Lost(to, Loss::Trimmed(Some(lost)))
    } else if is_counted || is_emptied {
        Verdict::Lost(to, Loss::Trimmed(None))
    } else {
        Verdict::Doubtful(to)
    }
}
