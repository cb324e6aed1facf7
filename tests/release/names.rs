//! What the last release re-exports at its root. cargo-semver-checks does not follow a re-export into
//! another crate, so it would not miss one of these.

#[allow(unused_imports)]
use sea_streamer::{
    AckMode, Acker, Balance, BoxError, Bytes, CancellationToken, Capabilities, Capability,
    Consumer, ConsumerOptions, Delivery, Emitter, Error, ErrorKind, Event, Failure, GroupInfo,
    GroupPosition, Guarantee, Header, Health, Host, IntoBytes, MemberInfo, Message, Mode,
    OnFailure, Position, Processor, Producer, ProducerOptions, Receipt, Record, Registry, Result,
    Row, SeaStreamer, Secret, Sequence, ShardId, ShardInfo, Signals, Status, StreamInfo,
    StreamName, StreamOptions, StreamUrl, Streamer, Summary, Task, TaskOptions, Timestamp,
    Transaction, TrySendError, Until, backend, codec, consumer, producer, redis, shard_for_key,
    sqlite, stdio, topology,
};

fn main() {}
