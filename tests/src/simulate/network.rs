//! What happens to one program's calls on their way to the servers and back.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use sea_streamer::{Error, ErrorKind};
use sea_streamer_testkit::{Call, Fault, Faults};

use crate::journal;

const ALL_CALLS: [Call; 7] = [
    Call::Write,
    Call::Read,
    Call::Commit,
    Call::Lease,
    Call::OpenTask,
    Call::Transaction,
    Call::Lookup,
];

/// What all programs' networks have in common.
#[derive(Default)]
pub(crate) struct Weather {
    /// Of every thousand calls, so many fail or are held up.
    pub(crate) per_thousand: AtomicU32,
    pub(crate) faulty_calls: AtomicU64,
}

pub(crate) struct Network {
    pub(crate) faults: Faults,
    weather: Arc<Weather>,
}

fn refused() -> Error {
    Error::new(ErrorKind::Unavailable, "the connection was refused")
}

/// What a real backend makes of an answer that does not come.
fn unanswered(call: Call) -> Error {
    let unknown = Error::new(ErrorKind::OutcomeUnknown, "the answer was lost");
    match call {
        Call::Transaction => unknown,
        // The simulated server knows a batch that it has written.
        Call::Write => unknown.with_retryable(true),
        _ => Error::new(ErrorKind::Unavailable, "the answer was lost"),
    }
}

impl Network {
    pub(crate) fn new(weather: Arc<Weather>) -> Self {
        let network = Self { faults: Faults::new(), weather };
        network.mend();
        network
    }

    /// Every call hangs or fails until the network is mended.
    pub(crate) fn cut(&self, hangs: bool) {
        for call in ALL_CALLS {
            self.faults.always(call, if hangs { Fault::Hold } else { Fault::Fail(refused()) });
        }
    }

    pub(crate) fn mend(&self) {
        let weather = self.weather.clone();
        self.faults.clear();
        self.faults.otherwise(move |call| {
            let millis = |range| Duration::from_millis(fastrand::u64(range));
            if fastrand::u32(..1000) >= weather.per_thousand.load(Relaxed) {
                // Even a healthy call takes its time, so that programs overtake each other.
                return match fastrand::u8(..4) {
                    0 => Some(Fault::Delay(millis(1..30))),
                    1 => Some(Fault::DelayAfter(millis(1..30))),
                    _ => None,
                };
            }
            let fault = match fastrand::u8(..6) {
                0 | 1 => Fault::Fail(refused()),
                2 | 3 => Fault::FailAfter(unanswered(call)),
                4 => Fault::Delay(millis(100..2500)),
                _ => Fault::DelayAfter(millis(100..2500)),
            };
            weather.faulty_calls.fetch_add(1, Relaxed);
            journal::note(format_args!("{call:?} meets {fault:?}"));
            Some(fault)
        });
    }
}
