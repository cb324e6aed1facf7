//! What consumers, processors and topologies all do with shards: own them, read them, and finish with them.

pub(crate) mod finish;
pub(crate) mod ownership;
pub(crate) mod reader;
pub(crate) mod renewal;
