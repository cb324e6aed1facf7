//! The plan of a split, as the manifest keeps it until all rows have moved.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Growth {
    /// A random name for the instance that is doing it, and a count that shows that it is alive.
    pub(super) leader: String,
    pub(super) beats: u64,
    /// Once this is there, the old tasks are frozen, and any instance can finish the split.
    pub(super) split: Option<Split>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Split {
    pub(super) stages: Vec<OldStage>,
    /// Each with its new number of shards.
    pub(super) repartitions: Vec<(String, u32)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct OldStage {
    pub(super) lead: String,
    pub(super) tasks: u32,
    /// There are several if one task used to do everything. The first also gets the rows of stores that
    /// no stage has.
    pub(super) heirs: Vec<NewStage>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct NewStage {
    pub(super) lead: String,
    pub(super) tasks: u32,
    pub(super) stores: Vec<String>,
    pub(super) inputs: Vec<String>,
}
