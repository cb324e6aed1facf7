use std::time::Duration;

use async_trait::async_trait;

use super::Cursor;
use crate::{Error, ErrorKind, model::pattern::Pattern};
use crate::{Message, Mode, Position, Result, Sequence, ShardId, StreamName, Until};

pub(crate) const DEFAULT_LEASE: Duration = Duration::from_secs(10);

/// What a consumer asked for, with defaults filled in and contradictions refused.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Subscription {
    /// The streams, without repeats. There are none under `match=`.
    pub streams: Vec<StreamName>,
    pub(crate) pattern: Option<Pattern>,
    /// The mode.
    pub mode: Mode,
    /// The group; empty in real-time mode.
    pub group: String,
    /// A name that no other consumer has.
    pub member: String,
    /// Where to start when no position is stored.
    pub from: Position,
    /// Where to finish.
    pub until: Option<Until>,
    /// The shards to read, if not all.
    pub assign: Option<Vec<u32>>,
    /// The user's `lease=`, if given.
    pub lease: Option<Duration>,
    /// Whether it has `balance=messages`.
    pub work_queue: bool,
    /// Whether it has `ack=auto`.
    pub auto_ack: bool,
    /// A panic cannot leave it half changed, and this type has always been unwind-safe.
    pub(crate) health: std::sync::Arc<std::panic::AssertUnwindSafe<crate::Health>>,
    pub(crate) limits: Limits,
}

/// The consumer options that concern the layers above a backend.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// `max_unacked=`.
    pub max_unacked: u32,
    /// `prefetch=`.
    pub prefetch: usize,
    /// `commit_interval=`.
    pub commit_interval: Duration,
    /// `handover=`.
    pub handover: Duration,
    /// `close_timeout=`.
    pub close_timeout: Duration,
}

impl Limits {
    /// Those that the subscription was made with.
    pub fn of(subscription: &Subscription) -> Self {
        subscription.limits
    }
}

impl Subscription {
    /// Whether it is for this stream, by its name or by `match=`.
    #[doc(hidden)]
    #[inline]
    pub fn includes(&self, stream: &StreamName) -> bool {
        self.streams.contains(stream) || self.pattern.as_ref().is_some_and(|it| it.matches(stream))
    }

    /// `match=`.
    #[doc(hidden)]
    pub fn pattern(&self) -> Option<&Pattern> {
        self.pattern.as_ref()
    }

    /// Its streams or its pattern, for logs and metrics.
    #[doc(hidden)]
    pub fn label(&self) -> String {
        let listed = || crate::telemetry::listed(&self.streams);
        self.pattern.as_ref().map_or_else(listed, Pattern::to_string)
    }

    /// How soon a dead member's work moves on.
    pub fn lease_or_default(&self) -> Duration {
        self.lease.unwrap_or(DEFAULT_LEASE)
    }
}

/// A change in the shards that a member owns.
#[derive(Debug)]
#[non_exhaustive]
pub enum Change {
    /// The member owns these now.
    Assigned(Vec<ShardId>),
    /// The member still owns these, and should commit and then [release](Membership::release) them.
    Revoking(Vec<ShardId>),
    /// The member no longer owns these.
    Lost(Vec<ShardId>),
}

/// See [`Membership::on_loss`]. It does not block.
pub type OnLoss = Box<dyn Fn(&[ShardId]) + Send + Sync>;

/// One member's part in a group that gives each shard one owner. It stays alive by itself,
/// however seldom it is called.
#[async_trait]
pub trait Membership: Send {
    /// Names all the shards that exist to be shared, at first and whenever there are more.
    async fn offer(&mut self, shards: &[ShardId]) -> Result<()>;

    /// Waits for the next change. Must be cancel-safe.
    async fn changed(&mut self) -> Result<Change>;

    /// Takes a function to call with the shards that are lost, just before [`changed`](Self::changed)
    /// is given their loss. It stops their messages even while the consumer waits for the server.
    fn on_loss(&mut self, _stop: OnLoss) {}

    /// Stores positions, but none in a shard that the member has lost, whether it knows or not.
    /// So do not take a lost shard again until [`changed`](Self::changed) has reported its loss.
    /// Returns whether all were stored.
    async fn commit(&mut self, positions: &[(ShardId, Cursor)]) -> Result<bool>;

    /// Gives up shards that were being revoked.
    async fn release(&mut self, shards: &[ShardId]) -> Result<()>;

    /// Gives up everything and leaves the group.
    async fn leave(&mut self) -> Result<()>;
}

/// A source that decides for itself which messages a consumer gets. Only
/// [`receive`](Self::receive) is needed where nothing is stored.
#[async_trait]
pub trait Queue: Send + Sync {
    /// Waits for messages, and returns `None` at the end of input. It may return nothing.
    ///
    /// A work queue claims up to `limit` messages of `shards`: first those that a member has held
    /// for a lease without keeping them, then new ones. It takes none from a shard's cursor on, and
    /// its input ends when only this member holds any before every cursor.
    async fn receive(
        &self,
        shards: &[(ShardId, Option<Cursor>)],
        limit: usize,
    ) -> Result<Option<Vec<Result<Message>>>>;

    /// Ends the input after what has already been taken from a source that cannot take it back.
    fn stop(&self) {}

    /// Stores each position unless the group has one there.
    async fn start_at(&self, _positions: &[(ShardId, Cursor)]) -> Result<()> {
        Ok(())
    }

    /// Tells at once that the program has acknowledged a message, for a source that sends little until it
    /// hears so. [`ack`](Self::ack) follows. It must not block.
    fn ack_now(&self, _shard: &ShardId, _sequence: Sequence) {}

    /// Records that messages are done with.
    async fn ack(&self, _messages: &[(ShardId, Sequence)]) -> Result<()> {
        Ok(())
    }

    /// Renews this member's claim on messages, a few times in each lease.
    async fn keep(&self, _messages: &[(ShardId, Sequence)]) -> Result<()> {
        Ok(())
    }

    /// Gives up this member's claim on a message, which any member may take once `delay` has passed.
    async fn hand_back(
        &self,
        _shard: &ShardId,
        _sequence: Sequence,
        _delay: Duration,
    ) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "this source cannot take a message back"))
    }

    /// Offers all that this member has claimed to the others at once.
    async fn leave(&self, _shards: &[ShardId]) -> Result<()> {
        Ok(())
    }
}
