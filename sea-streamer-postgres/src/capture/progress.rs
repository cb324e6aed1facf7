//! How far the slot may go.
//!
//! A group's position also moves through WAL that has nothing for its table, and a checkpoint may stay behind
//! there. So with each confirmation goes the place since which there has been no message, and a reader that
//! starts between the two has missed nothing.

use std::collections::VecDeque;

use parking_lot::Mutex;
use sea_streamer_types::{Result, Sequence};
use tokio::sync::watch;

use super::record::{Capture, CaptureName};
use crate::database::Database;

/// Above what a consumer can have unacknowledged. One that stores no position confirms nothing anyway.
const REMEMBERED_TRANSACTIONS: usize = 1 << 20;

pub(super) struct Progress {
    /// That of the capture which this is about, since it may be set up again meanwhile.
    start: u64,
    pub(super) delivered: Mutex<Delivered>,
    pub(super) confirmed: watch::Sender<u64>,
}

/// What one reading has passed on.
pub(super) struct Delivered {
    from: Sequence,
    next: Sequence,
    /// In order, the place after each transaction's last message. The first is that of an earlier reading.
    ends: VecDeque<Sequence>,
}

impl Delivered {
    pub(super) fn message(&mut self, sequence: Sequence) {
        self.next = sequence.successor();
        match self.ends.back_mut() {
            Some(end) if *end == sequence && sequence.parts().1 > 0 => *end = self.next,
            _ => self.ends.push_back(self.next),
        }
        if self.ends.len() > REMEMBERED_TRANSACTIONS {
            self.ends.pop_front();
        }
    }

    pub(super) fn skip_to(&mut self, next: Sequence) {
        self.next = next;
    }

    /// The place since which there has been no message before `stored`, if this reading has got there.
    fn quiet_from(&mut self, stored: Sequence) -> Option<Sequence> {
        if stored <= self.from || stored > self.next {
            return None;
        }
        let passed = self.ends.partition_point(|end| *end <= stored);
        self.ends.drain(..passed.saturating_sub(1));
        match stored.parts() {
            (_, 0) => self.ends.front().copied().filter(|_| passed > 0),
            _ => Some(stored),
        }
    }
}

impl Progress {
    pub(super) fn new(capture: &Capture, from: Sequence) -> Self {
        let is_quiet = capture.quiet_from <= from && from <= Sequence::pair(capture.confirmed, 0);
        let ends = VecDeque::from([if is_quiet { capture.quiet_from } else { from }]);
        Self {
            start: capture.start,
            delivered: Mutex::new(Delivered { from, next: from, ends }),
            confirmed: watch::Sender::new(capture.confirmed),
        }
    }

    /// Lets the slot go up to a position that the group has stored, and drops the snapshot once that is passed.
    pub(super) async fn confirm(
        &self,
        database: &Database,
        name: &CaptureName,
        stored: Sequence,
    ) -> Result<()> {
        let position = stored.parts().0;
        let quiet_from = self.delivered.lock().quiet_from(stored);
        let Some((major, minor)) =
            quiet_from.filter(|_| position >= self.start).map(Sequence::parts)
        else {
            return Ok(());
        };
        let sql = "UPDATE sea_streamer.captures SET confirmed = $3, quiet_from = $4
                   WHERE slot = $1 AND start = $2 AND confirmed <= $3 RETURNING has_snapshot";
        let (start, confirmed, quiet_from) =
            (self.start as i64, position as i64, vec![major as i64, minor as i64]);
        let Some(has_snapshot) =
            database.value(sql, &[&name.slot, &start, &confirmed, &quiet_from]).await?
        else {
            return Ok(());
        };
        self.confirmed.send_replace(position);
        if has_snapshot {
            let sql = format!(
                "DO $$ BEGIN
                     UPDATE sea_streamer.captures SET has_snapshot = false WHERE slot = '{}' AND start = {start};
                     IF FOUND THEN DROP TABLE IF EXISTS {}; END IF;
                 END $$",
                name.slot,
                name.snapshot()
            );
            database.pooled().await?.run(&sql).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #[test]
        fn the_quiet_stretch_begins_just_after_the_last_message(sizes in vec(0..4_u64, 1..12), stops in vec((1..14_u64, 0..4_u64), 0..6)) {
            let from = Sequence::pair(1, 0);
            let mut delivered = Delivered { from, next: from, ends: [from].into() };
            let messages = Vec::from_iter((1..).zip(&sizes).flat_map(|(at, &size)| (0..size).map(move |it| Sequence::pair(at, it))));
            messages.iter().for_each(|&sequence| delivered.message(sequence));
            delivered.skip_to(Sequence::pair(sizes.len() as u64 + 1, 0));
            let mut stops = Vec::from_iter(stops.into_iter().map(|(at, place)| Sequence::pair(at, place)));
            stops.retain(|it| it.parts().1 == 0 || messages.iter().any(|message| message.successor() == *it));
            stops.sort();
            for stored in stops {
                let after_last = messages.iter().rfind(|it| **it < stored).map_or(from, |it| it.successor());
                let is_reached = stored > from && stored <= delivered.next;
                prop_assert_eq!(delivered.quiet_from(stored), is_reached.then_some(after_last));
            }
        }
    }
}
