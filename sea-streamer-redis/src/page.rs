//! How many entries to ask for, so that a reply has about a mebibyte, or several from a distant server.

use sea_streamer_types::Message;

pub(crate) const READ_BYTES: usize = 1 << 20;
pub(crate) const LONGEST_PAGE: usize = 2000;
/// Redis spends more on each key of a read than on an entry, so a backlog is read this deep.
pub(crate) const DEEP_PAGE: usize = 128;
/// What an entry takes beyond its content, on the wire and as a message.
const OVERHEAD: usize = 256;

/// It goes by the entries that came last. When that misleads, the reply is [sieved](crate::wire::Sieve).
pub(crate) struct PageSize {
    count: usize,
    has_overflowed: bool,
    /// That of an entry in the shards with a backlog.
    weight: usize,
    /// How many times [`READ_BYTES`] a reply may have.
    pub(crate) factor: usize,
}

impl PageSize {
    pub(crate) fn new(count: usize) -> Self {
        Self { count, has_overflowed: false, weight: 0, factor: 1 }
    }

    pub(crate) fn get(&self) -> usize {
        self.count
    }

    /// How many shards to ask at once, of those that are known to have entries waiting.
    pub(crate) fn shards(&self) -> usize {
        if self.has_overflowed { self.count } else { usize::MAX }
    }

    /// How many shards a reply has room for at [`DEEP_PAGE`] entries each.
    pub(crate) fn deep_shards(&self) -> usize {
        let fitting = (self.factor * READ_BYTES).checked_div(DEEP_PAGE * self.weight).unwrap_or(0);
        if self.has_overflowed { 0 } else { fitting }
    }

    pub(crate) fn weigh<'a>(&mut self, backlog: impl IntoIterator<Item = &'a Message>) {
        self.weight = mean_weight(backlog);
    }

    /// Follows the weight of one entry, or of one from each shard if the count is for each.
    pub(crate) fn fit(&mut self, bytes: usize) {
        // What overflows is sent twice, so sizes that have varied that much get more caution.
        let growth = if self.has_overflowed { 2 } else { 8 };
        if let Some(fitting) = (self.factor * READ_BYTES).checked_div(bytes) {
            self.count = fitting.clamp(1, (self.factor * LONGEST_PAGE).min(self.count * growth));
        }
    }

    pub(crate) fn overflowed(&mut self) {
        *self = Self { count: 1, has_overflowed: true, weight: 0, ..*self };
    }
}

/// Zero if there are no messages.
pub(crate) fn mean_weight<'a>(messages: impl IntoIterator<Item = &'a Message>) -> usize {
    let (mut bytes, mut count) = (0_usize, 0);
    for message in messages {
        (bytes, count) = (bytes + OVERHEAD + message.size(), count + 1);
    }
    bytes.checked_div(count).unwrap_or(0)
}
