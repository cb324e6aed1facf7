//! How many entries to ask for, so that a reply has about a mebibyte.

use sea_streamer_types::Message;

pub(crate) const READ_BYTES: usize = 1 << 20;
pub(crate) const LONGEST_PAGE: usize = 2000;
/// What an entry takes beyond its content, on the wire and as a message.
const OVERHEAD: usize = 256;

/// It goes by the entries that came last. When that misleads, the reply is [sieved](crate::wire::Sieve).
pub(crate) struct PageSize {
    count: usize,
    has_overflowed: bool,
}

impl PageSize {
    pub(crate) fn new(count: usize) -> Self {
        Self { count, has_overflowed: false }
    }

    pub(crate) fn get(&self) -> usize {
        self.count
    }

    /// How many shards to ask at once, of those that are known to have entries waiting.
    pub(crate) fn shards(&self) -> usize {
        if self.has_overflowed { self.count } else { usize::MAX }
    }

    /// Follows the weight of one entry, or of one from each shard if the count is for each.
    pub(crate) fn fit(&mut self, bytes: usize) {
        // What overflows is sent twice, so sizes that have varied that much get more caution.
        let growth = if self.has_overflowed { 2 } else { 8 };
        if let Some(fitting) = READ_BYTES.checked_div(bytes) {
            self.count = fitting.clamp(1, LONGEST_PAGE.min(self.count * growth));
        }
    }

    pub(crate) fn overflowed(&mut self) {
        *self = Self { count: 1, has_overflowed: true };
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
