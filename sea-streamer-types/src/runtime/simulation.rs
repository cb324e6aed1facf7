//! What a deterministic simulation has to control, beyond Tokio's own clock.

use crate::{Timestamp, model::timestamp::SIMULATED};

/// While this thread has a time, [`Timestamp::now`] returns it, and calls that block run in place.
pub fn simulate(now: Option<Timestamp>) {
    SIMULATED.set(now);
}

#[inline]
pub(crate) fn now() -> Option<Timestamp> {
    SIMULATED.get()
}

/// A number that no other process picks, even one that seeds its own random numbers. In a simulation
/// it follows from the seed, because the order of members' names decides who gets which shard.
pub(crate) fn unique_number() -> u32 {
    if now().is_some() { fastrand::u32(..) } else { uuid::Uuid::new_v4().as_fields().0 }
}
