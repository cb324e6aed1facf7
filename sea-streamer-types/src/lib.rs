//! What every sea-streamer backend shares: messages, URLs, errors, and the [`Producer`] and
//! [`Consumer`] that hold the send buffer, retries and acknowledgements.
//!
//! Programs depend on the `sea-streamer` crate, which re-exports this one. A source, a sink or a
//! simple backend implements the four [`traits`], and one with replay those in [`backend`].
//! This crate talks to no server.
//!
//! Its folders are the layers: `model` has the values, `traits` and `backend` the two interfaces, and
//! `runtime` all that is written once above a backend.

pub mod backend;
pub mod codec;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod model;
mod runtime;
pub mod traits;

pub use bytes::Bytes;
pub use model::capability::{Capabilities, Capability};
pub use model::error::{BadLine, BoxError, Error, ErrorKind, Result};
pub use model::key::{FromKey, IntoKey, JsonKey};
pub use model::loss::Loss;
pub use model::message::Message;
pub use model::mode::Mode;
pub use model::position::{Position, Until};
pub use model::record::{Header, IntoBytes, Record};
pub use model::row::Row;
pub use model::secret::Secret;
pub use model::sequence::Sequence;
pub use model::stream::{ShardId, StreamName, shard_for_key};
pub use model::timestamp::Timestamp;
pub use model::url::{Host, StreamUrl};
pub use runtime::admin::{
    GroupInfo, GroupPosition, MemberInfo, ShardInfo, StreamChanges, StreamInfo, StreamOptions,
};
pub use runtime::consumer::{AckMode, Acker, Balance, Consumer, ConsumerOptions, Event};
pub use runtime::health::{Health, Status};
pub use runtime::producer::{Delivery, Producer, ProducerOptions, Receipt, TrySendError};
pub use runtime::streamer::Streamer;
pub use runtime::task::{Task, TaskOptions, Transaction};
#[doc(hidden)]
pub use runtime::telemetry;

/// Shared with this project's other crates, and promised to nobody else.
#[doc(hidden)]
pub mod internal {
    pub use crate::{
        backend::{
            address::{AddressExt, Pipe, is_same_server},
            group::Limits,
            write::was_sent_before,
        },
        codec::outage::{Outage, await_server, watch_for_waits},
        model::advertised::{advertised_by, advertising, check_advertised},
        model::annex::Annex,
        model::pattern::Pattern,
        model::stream::placement_tag,
        runtime::admin::{existing_shards, members, only_assigned},
        runtime::common::check_stream,
        runtime::consumer::{Tickets, mute_ack_advice, subscription},
        runtime::distance::Distance,
        runtime::health::{HealthReporter, watch_run},
        runtime::retry::{Backoff, retry_for},
        runtime::shards::{
            finish::{Mirrors, has_group_finished},
            ownership::{Handover, Ownership},
            reader::{Buffer, Steering, Step, advance, place_of, read_ahead},
            renewal::{RENEW_POSITIONS_EVERY, renew_positions},
        },
        runtime::simulation::simulate,
        runtime::task::{Session, SharedClaim, open_task_in},
        runtime::threads::Threads,
    };
}
