//! Runs a topology on real backends.
//!
//! A stage is the part of a topology between repartitionings, and has a task for each shard. A feed
//! reads one stream for all of a stage's tasks on this instance. A task's machine merges its inputs and
//! runs the operators off the async runtime, and the task commits what that yields.

mod announcer;
mod application;
mod budget;
mod catalog;
mod commit;
mod connections;
mod contents;
mod division;
mod elsewhere;
mod export;
mod feed;
mod gauges;
mod growth;
mod input;
mod layout;
mod lifecycle;
mod lineage;
mod machine;
mod manifest;
mod owner;
mod placement;
mod progress;
mod reading;
mod reorder_buffer;
mod restore;
mod scrutiny;
mod serve;
mod shared;
mod silence;
mod split;
mod stage;
mod start;
mod stored;
mod task;
mod turn;
mod upgrade;
mod upkeep;
mod value_check;
mod watermark;

pub use application::Application;
pub(crate) use manifest::{has_state, reset, skip};
#[cfg(any(test, fuzzing))]
pub(super) use restore::{Checkpoint, from_json};
use shared::Run;
pub use stored::{StoreInfo, StoredState, StoredValue};
