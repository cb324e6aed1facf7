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
    pub(super) retention: i64,
}

impl Windows {
    pub(super) fn of(shape: Shape) -> Self {
        Self { shape, grace: 0, emits_on_close: false, retention: 0 }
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

    /// Emits each window once, when a later record or [silence](crate::topology::Application::silence) closes it,
    /// or the application finishes.
    pub fn emit_on_close(self) -> Self {
        Self { emits_on_close: true, ..self }
    }

    /// Keeps each window for [queries](crate::topology::StateReader::windows) until event time is this far
    /// past its closing. Default: it is deleted at once.
    pub fn retain(self, retention: Duration) -> Self {
        Self { retention: millis(retention), ..self }
    }

    /// How far behind event time a result may be. It is as old as its window's start at most, and a session's is
    /// as old as its end.
    pub(super) fn hold(self) -> i64 {
        let age = match self.shape {
            Shape::Hopping { size: length, .. } | Shape::Sliding { difference: length } => length,
            Shape::Session { .. } => 0,
        };
        if self.emits_on_close { age + self.afterlife() } else { 0 }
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

/// The numbers of the hopping windows that have this time. Each starts at its number times `advance`.
#[inline]
pub(super) fn hops(time: i64, size: i64, advance: i64) -> std::ops::RangeInclusive<i64> {
    (time - size).div_euclid(advance) + 1..=time.div_euclid(advance)
}
