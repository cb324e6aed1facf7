//! Programs that take turns on one thread.

use std::{fmt, time::Duration};

use futures::FutureExt;
use sea_streamer_types::{Timestamp, internal::simulate};
use tokio::{
    runtime::{Builder, Runtime},
    task::{JoinHandle, LocalSet},
};

/// The wall clock of this thread, and the seed of the library's random choices on it, until it is dropped.
#[derive(Debug)]
pub struct Clock(Duration);

impl Clock {
    /// How far one [`Host::step`] takes a program.
    pub const TICK: Duration = Duration::from_millis(20);
    const START: Timestamp = Timestamp::from_millis(1_800_000_000_000);

    /// Begins a simulation on this thread.
    pub fn start(seed: u64) -> Self {
        fastrand::seed(seed);
        simulate(Some(Self::START));
        Self(Duration::ZERO)
    }

    /// Moves on by one tick. Every host that is not frozen is then to take its step.
    pub fn tick(&mut self) {
        self.0 += Self::TICK;
        simulate(Some(Self::START + self.0));
    }

    /// The time since the start.
    pub fn elapsed(&self) -> Duration {
        self.0
    }
}

impl Drop for Clock {
    fn drop(&mut self) {
        simulate(None);
    }
}

/// One process. Dropping it is a kill: nothing of it runs again.
pub struct Host<T> {
    main: JoinHandle<T>,
    /// Absent only while it is being dropped.
    local: Option<LocalSet>,
    runtime: Runtime,
    stepped: Duration,
}

impl<T: 'static> Host<T> {
    /// A process that will run `program`.
    pub fn new(clock: &Clock, program: impl Future<Output = T> + 'static) -> Self {
        let runtime = Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .expect("a runtime");
        let local = LocalSet::new();
        Self { main: local.spawn_local(program), local: Some(local), runtime, stepped: clock.0 }
    }

    /// Runs it up to the clock's time, and returns the program's result if it has ended. After ticks that
    /// it missed, its timers are all overdue at once, as in a process that was stopped.
    ///
    /// # Panics
    /// If the program does.
    pub fn step(&mut self, clock: &Clock) -> Option<T> {
        let missed =
            (clock.0 - std::mem::replace(&mut self.stepped, clock.0)).saturating_sub(Clock::TICK);
        self.local.as_ref()?.block_on(&self.runtime, async {
            if !missed.is_zero() {
                tokio::time::advance(missed).await;
            }
            tokio::time::sleep(Clock::TICK).await;
        });
        let ended = self.main.is_finished().then(|| (&mut self.main).now_or_never())??;
        Some(ended.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic())))
    }

    /// Asks something of the program that depends on its clock.
    pub fn look<U>(&self, ask: impl FnOnce() -> U) -> U {
        let _inside = self.runtime.enter();
        ask()
    }
}

impl<T> Drop for Host<T> {
    fn drop(&mut self) {
        let _inside = self.runtime.enter();
        self.local = None;
    }
}

impl<T> fmt::Debug for Host<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Host").field("stepped", &self.stepped).finish_non_exhaustive()
    }
}
