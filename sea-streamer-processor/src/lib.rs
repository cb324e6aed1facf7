//! Runs a handler between streams. You write the function; this owns the loop, the order of flushing
//! and acknowledging, concurrency, retries and shutdown. Start at [`Processor`], or for state, windows
//! and joins at the module `topology`.

mod attempt;
mod checkpoint;
mod emitter;
mod engine;
mod failure;
mod feedback;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod handler;
mod letter;
mod lookups;
mod meters;
mod own;
mod plan;
mod policy;
mod processor;
mod redrive;
mod reset;
mod retries;
mod run;
mod scan;
mod settings;
mod sink;
mod skip;
mod stop;
mod supervisor;
mod tables;
#[cfg(feature = "topology")]
pub mod topology;
mod trace;
mod window;
mod worker;
mod writing;

pub use emitter::Emitter;
pub use failure::Failure;
pub use processor::Processor;
pub use redrive::{Redriven, redrive};
pub use settings::{Guarantee, OnFailure, Summary};
#[doc(hidden)]
pub use stop::Signals;
pub use tokio_util::sync::CancellationToken;

fn wrong(message: impl Into<String>) -> sea_streamer_types::Error {
    sea_streamer_types::Error::new(sea_streamer_types::ErrorKind::Config, message)
}

/// The same for each run of a processor with these input URLs.
fn identity(inputs: &[String]) -> u64 {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    BuildHasherDefault::<DefaultHasher>::new().hash_one(inputs)
}
