//! What every sea-streamer backend shares: messages, URLs, errors, and the [`Producer`] and
//! [`Consumer`] that hold the send buffer, retries and acknowledgements.
//!
//! Programs depend on the `sea-streamer` crate, which re-exports this one. A source, a sink or a
//! simple backend implements the four [`traits`], and one with replay those in [`backend`].
//! This crate talks to no server.

mod admin;
mod annex;
pub mod backend;
mod capability;
pub mod codec;
mod consumer;
mod error;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod health;
mod loss;
mod message;
mod mirrors;
mod position;
mod producer;
mod record;
mod renewal;
mod retry;
mod secret;
mod sequence;
mod simulation;
mod stream;
mod streamer;
mod task;
#[doc(hidden)]
pub mod telemetry;
mod timestamp;
pub mod traits;
mod url;
mod wrappers;

pub use admin::{GroupInfo, GroupPosition, MemberInfo, ShardInfo, StreamInfo, StreamOptions};
pub use bytes::Bytes;
pub use capability::{Capabilities, Capability};
pub use consumer::{AckMode, Acker, Balance, Consumer, ConsumerOptions, Event, Mode};
pub use error::{BadLine, BoxError, Error, ErrorKind, Result};
pub use health::{Health, Status};
pub use loss::Loss;
pub use message::Message;
pub use position::{Position, Until};
pub use producer::{Delivery, Producer, ProducerOptions, Receipt, TrySendError};
pub use record::{Header, IntoBytes, Record};
pub use secret::Secret;
pub use sequence::Sequence;
pub use stream::{ShardId, StreamName, shard_for_key};
pub use streamer::Streamer;
pub use task::{Row, Task, TaskOptions, Transaction};
pub use timestamp::Timestamp;
pub use url::{Host, StreamUrl};

/// Shared with this project's other crates, and promised to nobody else.
#[doc(hidden)]
pub mod internal {
    pub use crate::{
        admin::only_assigned,
        annex::Annex,
        consumer::{Tickets, subscription},
        health::{Beacon, watch_run},
        mirrors::Mirrors,
        renewal::{RENEW_POSITIONS_EVERY, renew_positions},
        retry::{Backoff, persist},
        simulation::simulate,
        task::Session,
    };
}
