//! The traits that a backend implements. Other programs need only [`Cursor`], and only to keep checkpoints of their own.
//!
//! For a source or a sink without replay, the four [`traits`](crate::traits) are the easier way.
//!
//! A backend moves batches and stores positions. Buffers, routing to shards, retries,
//! acknowledgements, seeks and handovers are written once, above it.
//!
//! | To offer | Implement |
//! |---|---|
//! | sending | [`Backend::writer`] |
//! | [`Replay`](crate::Capability::Replay) | [`Backend::locate`], [`Backend::reader`] |
//! | receiving without replay, or a [`WorkQueue`](crate::Capability::WorkQueue) | [`Backend::queue`] |
//! | [`Acknowledgements`](crate::Capability::Acknowledgements) | [`Backend::queue`], with [`Queue::ack`] |
//! | [`Sessions`](crate::Capability::Sessions) | [`Backend::queue`], with [`Queue::ack_now`] and [`Queue::leave`] |
//! | [`Positions`](crate::Capability::Positions) | [`Backend::positions`], and [`Backend::leases`] or else [`Backend::store_positions`] and [`Backend::join`] |
//! | [`Transactions`](crate::Capability::Transactions) | [`Backend::open_task`], [`Backend::stream_identity`] |
//! | [`Admin`](crate::Capability::Admin) | [`Backend::admin`] |
//!
//! # Errors
//! Make them with [`Address::error`], which names the server. A call that fails with a
//! [retryable](crate::Error::is_retryable) error may be made again after a pause, so return one only
//! if repeating the call does nothing twice. Any other error reaches the user.
//!
//! # Cancel safety
//! [`Reader::read`] and [`Membership::changed`] are cancelled in normal use, and must lose nothing
//! by it. Any other call may be cancelled when its caller gives up or goes away: it may then take
//! effect or not, as if the process had died.

pub(crate) mod address;
mod cursor;
pub(crate) mod group;
mod lease;
mod read;
mod session;
mod task;
pub(crate) mod write;

use std::{any::Any, fmt::Debug, sync::Arc};

pub use address::Address;
pub use async_trait::async_trait;
pub use cursor::Cursor;
pub use group::{Change, Membership, OnLoss, Queue, Subscription};
pub use lease::LeaseStore;
pub(crate) use lease::{Heartbeat, describe_members};
pub use read::{Fetched, Reader, Want};
#[doc(hidden)]
pub use session::{Claim, Committed, SessionStore, TaskWrite};
pub use task::{REMEMBERED_VERSIONS, TaskStore};
pub use write::{Batch, Pending, Writer, WriterSettings, Written};

pub use crate::model::url::OptionValue;
#[doc(hidden)]
pub use crate::model::url::nearest;
use crate::{
    Capabilities, Loss, MemberInfo, Position, Record, Result, ShardId, StreamName, StreamOptions,
    runtime::task::open_task_in,
};

/// Runs a short call that blocks, such as reading a file, where it holds up no task.
///
/// # Errors
/// The call's own, or [`Closed`](crate::ErrorKind::Closed) if it did not run to its end.
pub async fn off_runtime<T: Send + 'static>(
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    if crate::runtime::simulation::now().is_some() {
        tokio::task::yield_now().await;
        return call();
    }
    let interrupted =
        |_| crate::Error::new(crate::ErrorKind::Closed, "a blocking call was interrupted");
    tokio::task::spawn_blocking(call).await.map_err(interrupted)?
}

/// A connection to one server. Wherever a method takes a list, its result has one entry for each,
/// in the same order.
#[async_trait]
pub trait Backend: Debug + Send + Sync + 'static {
    /// The URL that this was connected with.
    fn address(&self) -> &Address;

    /// What this backend can do.
    fn capabilities(&self) -> Capabilities;

    /// Refuses a stream name that the backend cannot use.
    fn check_stream(&self, _stream: &StreamName) -> Result<()> {
        Ok(())
    }

    /// Where a consumer's names are filters, whether `filter` gets the messages of `stream`. It keeps a
    /// processor from reading its own output.
    fn filter_covers(&self, _filter: &StreamName, _stream: &StreamName) -> bool {
        false
    }

    /// Refuses a record that the backend cannot carry. Called for each send, so keep it cheap.
    fn check_record(&self, _record: &Record) -> Result<()> {
        Ok(())
    }

    /// The same for a message to `stream`, which may have to be more than a row of a table does.
    #[doc(hidden)]
    #[inline]
    fn check_message(&self, _stream: &StreamName, record: &Record) -> Result<()> {
        self.check_record(record)
    }

    /// How many shards each stream has, or `None` if it does not exist. `assumed` is the user's
    /// `shards=`, for streams whose count is not recorded.
    ///
    /// This is called for a stream before any of its shards is passed to another method.
    async fn shard_counts(
        &self,
        streams: &[StreamName],
        assumed: Option<u32>,
    ) -> Result<Vec<Option<u32>>>;

    /// Opens the write path of one producer.
    async fn writer(&self, settings: &WriterSettings) -> Result<Box<dyn Writer>>;

    /// Finds `position` in each shard. The result lies between the shard's beginning and its end,
    /// and is [tied to its stream](Cursor::in_stream) if the backend can tell streams apart.
    async fn locate(&self, _shards: &[ShardId], _position: Position) -> Result<Vec<Cursor>> {
        Err(self.address().cannot("seek"))
    }

    /// [Checks](Cursor::check) cursors that have been stored, before they are relied on. Returns where
    /// to go on in each shard, and why if that is another place. Trimming is left to the reader.
    ///
    /// The default goes by each shard's end. Override it to compare the previous message too.
    async fn check_cursors(
        &self,
        cursors: &[(ShardId, Cursor)],
    ) -> Result<Vec<(Cursor, Option<Loss>)>> {
        let shards: Vec<_> = cursors.iter().map(|(shard, _)| shard.clone()).collect();
        let ends = self.locate(&shards, Position::Latest).await?;
        let mut checked = Vec::new();
        for ((shard, cursor), end) in cursors.iter().zip(ends) {
            checked.push(match cursor.check(end, None) {
                None => (Cursor { identity: cursor.identity.or(end.identity), ..*cursor }, None),
                loss => {
                    let first = self.locate(std::slice::from_ref(shard), Position::Earliest);
                    (first.await?.pop().unwrap_or(end), loss)
                }
            });
        }
        Ok(checked)
    }

    /// Opens the read path of one consumer.
    async fn reader(&self, _subscription: &Subscription) -> Result<Box<dyn Reader>> {
        Err(self.address().cannot("replay"))
    }

    /// Opens a source that hands out messages by itself. It serves `balance=messages`, and every
    /// consumer of a backend without replay.
    async fn queue(&self, _subscription: &Subscription) -> Result<Box<dyn Queue>> {
        Err(self.address().cannot("share single messages"))
    }

    /// Where `group` resumes in each shard, if that is stored.
    async fn positions(&self, _group: &str, _shards: &[ShardId]) -> Result<Vec<Option<Cursor>>> {
        Err(self.address().cannot("store positions"))
    }

    /// Where a server that has no group protocol keeps its groups. With this, the next two methods
    /// need no implementation.
    fn leases(&self) -> Option<Arc<dyn LeaseStore>> {
        None
    }

    /// Stores positions from outside the group. Fails with
    /// [`GroupInUse`](crate::ErrorKind::GroupInUse) if the group has live members.
    async fn store_positions(&self, group: &str, positions: &[(ShardId, Cursor)]) -> Result<()> {
        let store = self.leases().ok_or_else(|| self.address().cannot("store positions"))?;
        let is_stored = lease::store_from_outside(&*store, group, positions).await?;
        if is_stored { Ok(()) } else { Err(self.address().group_in_use(group)) }
    }

    /// Becomes a member of the subscription's group.
    async fn join(&self, subscription: &Subscription) -> Result<Box<dyn Membership>> {
        lease::join(
            self.leases().ok_or_else(|| self.address().cannot("share shards"))?,
            subscription,
        )
        .await
    }

    /// A text that differs between any two streams, even if one replaces the other under its name.
    /// Exactly-once processing needs it of its inputs.
    async fn stream_identity(&self, _stream: &StreamName) -> Result<String> {
        Err(self.address().cannot("tell a stream from one that replaced it"))
    }

    /// Refuses streams that one transaction cannot write together. Each comes with its `shards=`.
    async fn check_transaction(&self, _streams: &[(StreamName, Option<u32>)]) -> Result<()> {
        Ok(())
    }

    /// Fences the task's earlier holder, and settles any transaction that it left open.
    async fn open_task(
        &self,
        application: &str,
        task: &str,
        settings: &WriterSettings,
    ) -> Result<Box<dyn TaskStore>> {
        match self.open_session(application, settings).await? {
            Some(store) => open_task_in(store, task).await,
            None => Err(self.address().cannot("do transactions")),
        }
    }

    /// For a backend that can commit several tasks in one transaction. It then needs no
    /// [`open_task`](Self::open_task) of its own.
    #[doc(hidden)]
    async fn open_session(
        &self,
        _application: &str,
        _settings: &WriterSettings,
    ) -> Result<Option<Arc<dyn SessionStore>>> {
        Ok(None)
    }

    /// A session that reads tables, fences nobody and commits nothing.
    #[doc(hidden)]
    async fn open_read_only_session(
        &self,
        application: &str,
        settings: &WriterSettings,
    ) -> Result<Option<Arc<dyn SessionStore>>> {
        let store = self.open_session(application, settings).await?;
        Ok(store.map(|store| Arc::new(session::ReadOnly(store)) as _))
    }

    /// For a backend whose names are a user's tables: the same database as a backend of streams.
    #[doc(hidden)]
    fn streams_beside_tables(&self) -> Option<Arc<dyn Backend>> {
        None
    }

    /// Whether the server keeps messages for each group apart, and only until that group has passed them.
    #[doc(hidden)]
    fn forgets_what_is_read(&self) -> bool {
        false
    }

    /// The administrative calls, if the backend has them.
    fn admin(&self) -> Option<&dyn Admin> {
        None
    }

    /// The built-in streamer that this is the backend of.
    #[doc(hidden)]
    fn streamer(&self) -> Option<Box<dyn Any + Send>> {
        None
    }
}

/// Administration. Names and capabilities have been checked, and streams exist unless they are
/// being created.
#[async_trait]
pub trait Admin: Send + Sync {
    /// Creates a stream, or fails with [`AlreadyExists`](crate::ErrorKind::AlreadyExists).
    async fn create_stream(&self, stream: &StreamName, options: &StreamOptions) -> Result<()>;

    /// Changes a stream's limits, and adds shards. Both options have a number of shards.
    async fn alter_stream(
        &self,
        _stream: &StreamName,
        _old: &StreamOptions,
        _new: &StreamOptions,
    ) -> Result<()> {
        Err(crate::Error::new(crate::ErrorKind::Unsupported, "this backend cannot alter a stream"))
    }

    /// Makes sure of a stream that a topology repartitions through, whose messages must stay until
    /// they are [trimmed](Self::trim). Override it if the server can expire or compact a stream
    /// unasked, and then check one that exists too.
    async fn ensure_repartition_stream(&self, stream: &StreamName, shards: u32) -> Result<()> {
        match self.create_stream(stream, &StreamOptions::new().shards(shards)).await {
            Err(error) if error.kind() != crate::ErrorKind::AlreadyExists => Err(error),
            _ => Ok(()),
        }
    }

    /// The names of all streams, in any order.
    async fn list_streams(&self) -> Result<Vec<StreamName>>;

    /// The stream's retention, replication and compaction.
    async fn stream_options(&self, stream: &StreamName) -> Result<StreamOptions>;

    /// Removes the messages before each cursor.
    async fn trim(&self, before: &[(ShardId, Cursor)]) -> Result<()>;

    /// Deletes a stream that has `shards` shards, and every group's positions in it.
    async fn delete_stream(&self, stream: &StreamName, shards: u32) -> Result<()>;

    /// The names of all groups, in any order.
    async fn list_groups(&self) -> Result<Vec<String>>;

    /// The group's live members. Not called if the backend has [leases](Backend::leases).
    async fn members(&self, _group: &str) -> Result<Vec<MemberInfo>> {
        Ok(Vec::new())
    }

    /// What the server keeps only for the sake of this group's position in `shard`.
    async fn held_bytes(&self, _group: &str, _shard: &ShardId) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Forgets a group that has no members and has positions in `shards`.
    async fn delete_group(&self, group: &str, shards: &[ShardId]) -> Result<()>;
}
