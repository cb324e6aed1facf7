//! Judges whether a partition still leads up to a cursor, from what it holds just before it.

use sea_streamer_types::{Message, Sequence, backend::Cursor};

/// The stretch from a cursor's previous message to the cursor.
pub(crate) struct Seam {
    cursor: Cursor,
    pub(crate) previous: Sequence,
    has_met_previous: bool,
    /// Another reader's cursor can lie past aborted messages, which this one would be shown.
    sees_aborted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Finding {
    Intact,
    /// The previous message is not there. Compaction does that too.
    Missing,
    /// The log has been written anew.
    Changed,
}

impl Seam {
    /// `None` if the cursor has no fingerprint.
    pub(crate) fn before(cursor: Cursor, sees_aborted: bool) -> Option<Self> {
        Some(Self { cursor, previous: cursor.previous()?, has_met_previous: false, sees_aborted })
    }

    /// Takes the partition's messages from `previous` on, until it has a finding.
    pub(crate) fn meet(&mut self, message: &Message) -> Option<Finding> {
        let sequence = message.sequence();
        if sequence >= self.cursor.next {
            return Some(self.finish());
        }
        if sequence != self.previous {
            // When the cursor was made, there were only markers and aborted messages here.
            return (sequence > self.previous && !self.sees_aborted).then_some(Finding::Changed);
        }
        if self.cursor.check(self.cursor, Some(message)).is_some() {
            return Some(Finding::Changed);
        }
        self.has_met_previous = true;
        (sequence.successor() == self.cursor.next).then_some(Finding::Intact)
    }

    /// The finding when no more messages lie before the cursor.
    pub(crate) fn finish(&self) -> Finding {
        if self.has_met_previous { Finding::Intact } else { Finding::Missing }
    }
}

#[cfg(test)]
mod tests {
    use sea_streamer_types::{Record, ShardId, Timestamp};

    use super::{Finding::*, *};
    use crate::offsets::cursor;

    fn message((offset, payload): (u64, &'static str)) -> Message {
        let time = Timestamp::from_millis(1);
        Message::new(ShardId::new("t", 0), offset.into(), time, Record::new(payload))
    }

    fn finding(next: i64, sees_aborted: bool, log: &[(u64, &'static str)]) -> Finding {
        let at = cursor(0).past_message(&message((4, "tea"))).skip_to(cursor(next));
        let mut seam = Seam::before(at, sees_aborted).unwrap();
        log.iter().find_map(|&entry| seam.meet(&message(entry))).unwrap_or_else(|| seam.finish())
    }

    #[test]
    fn compares_the_previous_message_and_the_gap_after_it() {
        assert_eq!(finding(5, false, &[(4, "tea")]), Intact);
        assert_eq!(finding(7, false, &[(4, "tea"), (7, "new")]), Intact);
        assert_eq!(finding(5, false, &[(4, "sea")]), Changed);
        assert_eq!(finding(7, false, &[(4, "tea"), (6, "new")]), Changed);
        assert_eq!(finding(7, true, &[(4, "tea"), (5, "aborted")]), Intact);
        assert_eq!(finding(5, false, &[(5, "new")]), Missing);
        assert_eq!(finding(5, false, &[]), Missing);
    }
}
