//! Commands and replies. redis-rs encodes every command, and parses every reply but those that carry entries.
//!
//! Those are scanned here, so that a message's payload is a slice of the buffer that it was received into,
//! and so that a reply is bounded in bytes. redis-rs allocates for each value, which costs a consumer more
//! than the server spends on it.

mod pipeline;
mod refusal;
mod reply;
mod scan;
mod sieve;

pub(crate) use pipeline::{Confirm, Pipeline, Unit};
pub use refusal::Refusal;
pub(crate) use reply::{Fields, Reply, lossy, unexpected};
pub(crate) use scan::{Framer, Scanner, Token, parse_id};
pub(crate) use sieve::Sieve;
