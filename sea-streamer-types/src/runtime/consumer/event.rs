use crate::{Message, ShardId};

/// What [`Consumer::next_event`](crate::Consumer::next_event) returns.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// At least one message.
    Messages(Vec<Message>),
    /// The consumer reads this shard from now on. It comes before the shard's messages.
    Assigned(ShardId),
    /// The shard is about to move. No more of its messages come, and acknowledgements still count.
    Revoking(ShardId),
    /// The shard has moved. Acknowledging its messages has no effect any more.
    Revoked(ShardId),
}
