//! Redis's protocol, RESP2 and RESP3.
//!
//! A batch is encoded into one buffer, and a message's payload is a slice of the buffer that it was
//! received into. A general client allocates for each command and each value, which costs a
//! consumer more than the server spends on it.

mod pipeline;
mod reply;
mod scan;
mod sieve;

pub(crate) use pipeline::{Confirm, Pipeline, Unit};
pub(crate) use reply::{Fields, Reply, lossy, unexpected};
pub(crate) use scan::{Framer, Scanner, Token, parse_id};
pub(crate) use sieve::Sieve;
