//! State, tables, windows and joins, on every backend. Start at [`Topology`].

mod context;
mod describe;
mod driver;
mod event;
mod graph;
mod operators;
mod program;
mod query;
mod repartition;
mod run;
mod senders;
mod state;

use std::sync::Arc;

pub use driver::TestDriver;
pub use event::{Data, Meta, Value, Window};
pub use operators::{
    Aggregated, GlobalTable, GroupedTable, JoinWindow, Keyed, Sessions, Source, Step, Stream,
    Table, Timer, Windowed, Windows,
};
use parking_lot::Mutex;
pub use query::StateReader;
pub use run::Application;
pub(crate) use run::{has_state, reset};

/// Sources, the operators on them, and outputs. Nothing is connected or read until it is run as an
/// [`Application`] or a [`TestDriver`], and mistakes are reported then.
///
/// It prints as text, and as [Mermaid](Self::to_mermaid). Clones are the same topology.
#[derive(Clone, Default)]
pub struct Topology(Arc<Mutex<graph::Graph>>);

impl Topology {
    /// An empty topology.
    pub fn new() -> Self {
        Self::default()
    }
}

impl std::fmt::Debug for Topology {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Topology").finish_non_exhaustive()
    }
}

#[cfg(any(test, fuzzing))]
pub(crate) fn read_any_row(bytes: &[u8]) {
    use sea_streamer_types::{Message, ShardId, Timestamp};
    let message =
        Message::new(ShardId::new("s", 0), 0.into(), Timestamp::from_millis(0), bytes.into());
    _ = repartition::Envelope::open(&message);
    _ = state::Store::new("store").decode::<serde_json::Value>(bytes);
    _ = state::split_key(bytes);
    _ = run::from_json::<run::Checkpoint>(bytes);
}
