//! The low-level operator, with state and timers for each key.

mod collections;
mod keyed;
mod running;
mod setup;
mod tick;

pub use collections::{ListState, MapState};
pub use keyed::Keyed;
use sea_streamer_types::{BoxError, Timestamp};
pub use setup::StepSetup;
pub use tick::Tick;

use crate::topology::{Data, Value, event::bounded, state::Clock};

/// An operator of your own, for [`process`](super::Stream::process). After an error the record or the timer has
/// [failed](crate::topology::Application::on_failure), unless that is a retryable [`Error`](sea_streamer_types::Error), which has the
/// task start again from its checkpoint.
pub trait Step<V>: Send + Sync + 'static {
    /// What it keeps for each key.
    type State: Data;
    /// What it emits.
    type Output: Value;

    /// Handles a record that has a key. A tombstone's value is `None`.
    fn on_record(
        &self,
        value: Option<V>,
        keyed: &mut Keyed<Self::State, Self::Output>,
    ) -> Result<(), BoxError>;

    /// Handles a timer that has come due. Any that it sets on the same clock must be later.
    fn on_timer(
        &self,
        _timer: Timer,
        _keyed: &mut Keyed<Self::State, Self::Output>,
    ) -> Result<(), BoxError> {
        Ok(())
    }

    /// Is called [periodically](StepSetup::tick_every) in each task, without a key.
    fn on_tick(&self, _tick: &mut Tick<Self::State, Self::Output>) -> Result<(), BoxError> {
        Ok(())
    }
}

/// A moment at which a [`Step`] is to be called for a key. It is stored, and fires once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Timer {
    /// In event time. Finishing fires all of these, but not those that they set in turn.
    Event(Timestamp),
    /// By the machine's clock, but only when what had arrived by then has been handled, so that a backlog
    /// is not taken for silence. Without a backlog, that is within a second or two.
    Clock(Timestamp),
}

impl Timer {
    fn parts(self) -> (Clock, i64) {
        match self {
            Self::Event(time) => (Clock::Event, bounded(time)),
            Self::Clock(time) => (Clock::Wall, bounded(time)),
        }
    }
}
