//! The shapes of windows, and when they close.

use std::time::Duration;

use crate::topology::event::millis;

/// How to cut event time into windows. By default there is no grace, and every update is emitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Windows {
    pub(super) shape: Shape,
    pub(super) grace: i64,
    pub(super) emits_on_close: bool,
}

impl Windows {
    pub(super) fn of(shape: Shape) -> Self {
        Self { shape, grace: 0, emits_on_close: false }
    }

    /// Windows that follow each other, counted from 1970 in UTC.
    pub fn tumbling(size: Duration) -> Self {
        Self::hopping(size, size)
    }

    /// Windows that overlap, one beginning every `advance`. A record may be in up to 10,000.
    pub fn hopping(size: Duration, advance: Duration) -> Self {
        Self::of(Shape::Hopping { size: millis(size), advance: millis(advance) })
    }

    /// A window for each distinct set of a key's records that are at most `difference` apart.
    pub fn sliding(difference: Duration) -> Self {
        Self::of(Shape::Sliding { difference: millis(difference) })
    }

    /// How much longer a window stays open, for records that are out of order.
    pub fn grace(self, grace: Duration) -> Self {
        Self { grace: millis(grace), ..self }
    }

    /// Emits each window once, when a later record closes it or the application finishes. No clock does.
    pub fn emit_on_close(self) -> Self {
        Self { emits_on_close: true, ..self }
    }

    /// From a window's end to the event time at which it is closed.
    pub(super) fn afterlife(self) -> i64 {
        match self.shape {
            Shape::Hopping { .. } => self.grace,
            Shape::Sliding { .. } => self.grace + 1,
            Shape::Session { gap } => gap + self.grace + 1,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shape {
    Hopping { size: i64, advance: i64 },
    Sliding { difference: i64 },
    Session { gap: i64 },
}
