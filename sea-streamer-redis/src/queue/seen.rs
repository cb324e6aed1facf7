//! What a work queue last saw of a shard.

use sea_streamer_types::{Sequence, backend::Cursor};

use crate::extent::ORIGIN;

/// One shard, as this member last saw it.
#[derive(Clone, Copy)]
pub(super) struct Seen {
    /// The last ID delivered to the group; `None` if the key is gone.
    pub(super) delivered: Option<Sequence>,
    /// After the newest message that this member took.
    pub(super) taken: Option<Cursor>,
    /// A possible loss has been warned of.
    pub(super) is_doubted: bool,
}

impl Default for Seen {
    fn default() -> Self {
        Self { delivered: Some(ORIGIN), taken: None, is_doubted: false }
    }
}
