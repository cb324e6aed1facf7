//! Turns acknowledgements in any order into a position that never passes an unacknowledged message.

use std::collections::VecDeque;

use crate::backend::Cursor;

/// The messages of one shard from the oldest unacknowledged one on.
#[derive(Debug, Default)]
pub(super) struct AckWindow {
    first: u64,
    /// The place before each message, and whether it has been acknowledged.
    slots: VecDeque<(Cursor, bool)>,
}

impl AckWindow {
    pub(super) fn open(&mut self, before: Cursor) -> u64 {
        self.slots.push_back((before, false));
        self.first + self.slots.len() as u64 - 1
    }

    /// Returns how many slots that freed.
    pub(super) fn ack(&mut self, number: u64) -> usize {
        let place = number.checked_sub(self.first).and_then(|n| usize::try_from(n).ok());
        if let Some((_, acked)) = place.and_then(|place| self.slots.get_mut(place)) {
            *acked = true;
        }
        let freed = self.slots.iter().take_while(|(_, acked)| *acked).count();
        self.free(freed)
    }

    pub(super) fn ack_all(&mut self) -> usize {
        self.free(self.slots.len())
    }

    fn free(&mut self, slots: usize) -> usize {
        self.slots.drain(..slots);
        self.first += slots as u64;
        // One shard's backlog must not keep its memory once it has moved to other shards.
        if self.slots.is_empty() && self.slots.capacity() > 1024 {
            self.slots = VecDeque::new();
        }
        slots
    }

    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    /// The place before the oldest unacknowledged message, if there is one.
    pub(super) fn oldest(&self) -> Option<Cursor> {
        self.slots.front().map(|(before, _)| *before)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_position_is_always_the_first_unacknowledged(
            steps in prop::collection::vec(prop::option::of(0u64..40), 0..200)
        ) {
            let (mut window, mut unacked, mut opened) = (AckWindow::default(), BTreeSet::new(), 0);
            for step in steps {
                match step {
                    None => {
                        unacked.insert(window.open(Cursor::new((opened * 3).into(), None)));
                        opened += 1;
                    }
                    Some(number) => {
                        window.ack(number);
                        unacked.remove(&number);
                    }
                }
                let expected = unacked.first().map(|n| Cursor::new((n * 3).into(), None));
                prop_assert_eq!(window.oldest(), expected);
                prop_assert_eq!(window.len() as u64, unacked.first().map_or(0, |n| opened - n));
            }
        }
    }
}
