//! State, tables, windows and joins, on every backend. Start at [`Topology`].

mod attempt;
mod cause;
mod change;
mod codec_call;
mod context;
mod derivation;
mod describe;
mod driver;
mod envelope;
mod event;
mod expiry;
mod graph;
mod location;
mod operators;
mod ordered_key;
mod pipeline;
mod policy;
mod port;
mod program;
mod query;
mod repartition;
mod run;
mod senders;
mod state;
mod tally;
mod timers;
mod typed_record;
mod upgrades;

pub use driver::TestDriver;
pub use event::{Data, Meta, Value, Window};
pub use graph::Topology;
pub use location::Location;
pub use operators::{
    Aggregated, Calls, Cogroup, GlobalTable, GroupedTable, JoinWindow, Keyed, ListState, MapState,
    Sessions, Sink, Source, Step, StepSetup, Stream, Table, Tick, Timer, VersionedTable, Windowed,
    Windows,
};
pub use ordered_key::OrderedKey;
pub use query::StateReader;
pub use run::{Application, StoreInfo, StoredState, StoredValue};
pub(crate) use run::{has_state, reset, skip};
#[doc(no_inline)]
pub use sea_streamer_types::{FromKey, IntoKey, JsonKey};
pub use typed_record::TypedRecord;

#[cfg(any(test, fuzzing))]
pub(crate) fn read_any_row(bytes: &[u8]) {
    use sea_streamer_types::{Message, ShardId, Timestamp};
    let message =
        Message::new(ShardId::new("s", 0), 0.into(), Timestamp::from_millis(0), bytes.into());
    _ = envelope::Envelope::open(&message);
    _ = state::Store::new("store").decode::<serde_json::Value>(bytes);
    _ = (state::key_in(bytes, false), state::split_store(bytes), cause::Cause::read(bytes));
    _ = run::from_json::<run::Checkpoint>(bytes);
}
