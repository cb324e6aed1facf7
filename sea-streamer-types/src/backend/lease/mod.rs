//! Group membership for servers that have no group protocol, built on expiring leases.

mod keeper;
mod quota;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::{Change, Cursor, Membership, Subscription};
use crate::{Error, ErrorKind, Result, ShardId, StreamName};
use keeper::Keeper;

/// What a live member tells its group.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Presence {
    /// The member's name.
    pub member: String,
    /// Whether it uses `balance=messages`.
    pub work_queue: bool,
    /// The streams that it reads, with their shard counts.
    pub streams: Vec<(StreamName, u32)>,
}

impl Presence {
    /// A member that has found none of its streams' shards so far.
    pub fn of(subscription: &Subscription, work_queue: bool) -> Self {
        let streams = subscription.streams.iter().map(|stream| (stream.clone(), 0)).collect();
        Self { streams, ..Self::new(&subscription.member, work_queue) }
    }

    fn new(member: impl Into<String>, work_queue: bool) -> Self {
        Self { member: member.into(), work_queue, streams: Vec::new() }
    }

    /// Whether the member reads `stream`.
    pub fn reads(&self, stream: &StreamName) -> bool {
        self.streams.iter().any(|(read, _)| read == stream)
    }

    /// The text to store. Its first word is the format version.
    pub fn encode(&self) -> String {
        let balance = if self.work_queue { "messages" } else { "shards" };
        let streams = self.streams.iter();
        streams.fold(format!("1 {balance}"), |text, (stream, shards)| {
            text + &format!("\n{shards} {stream}")
        })
    }

    /// Reads what [`encode`](Self::encode) made.
    ///
    /// # Errors
    /// [`ErrorKind::Unsupported`] for another format.
    pub fn decode(member: &str, text: &str) -> Result<Self> {
        let parse = || {
            let mut lines = text.split('\n');
            let mut presence = match lines.next()? {
                "1 messages" => Self::new(member, true),
                "1 shards" => Self::new(member, false),
                _ => return None,
            };
            for line in lines {
                let (shards, stream) = line.split_once(' ')?;
                let shards: u32 = shards.parse().ok()?;
                presence.streams.push((stream.into(), shards.min(crate::stream::MAX_SHARDS)));
            }
            Some(presence)
        };
        parse().ok_or_else(|| {
            let message =
                format!("group member {member:?} uses a newer format; upgrade this program");
            Error::new(ErrorKind::Unsupported, message)
        })
    }

    /// Announces a member that is new to `group`.
    ///
    /// # Errors
    /// [`ErrorKind::GroupInUse`] if live members balance in the other way.
    pub async fn enter(&self, store: &dyn LeaseStore, group: &str, lease: Duration) -> Result<()> {
        let members = store.members(group).await?;
        let mut others = members.iter().filter(|other| other.work_queue != self.work_queue);
        if others.any(|other| self.streams.iter().any(|(stream, _)| other.reads(stream))) {
            let theirs = if self.work_queue { "shards" } else { "messages" };
            let message = format!(
                "group {group:?} has live members that use balance={theirs}; \
                 use the same, or another group"
            );
            return Err(Error::new(ErrorKind::GroupInUse, message));
        }
        store.announce(group, self, lease).await
    }
}

/// The storage under [`join_by_lease`]. Everything expires by the store's own clock.
#[async_trait]
pub trait LeaseStore: Send + Sync + 'static {
    /// Records that a member is alive for the next `lease`.
    async fn announce(&self, group: &str, presence: &Presence, lease: Duration) -> Result<()>;

    /// Forgets a member.
    async fn withdraw(&self, group: &str, member: &str) -> Result<()>;

    /// The live members.
    async fn members(&self, group: &str) -> Result<Vec<Presence>>;

    /// Who holds each shard.
    async fn owners(&self, group: &str, shards: &[ShardId]) -> Result<Vec<Option<String>>>;

    /// Extends each lease that `member` holds and, if `acquire` is set, takes those that nobody
    /// holds. Returns whether it holds each now.
    async fn hold(
        &self,
        group: &str,
        member: &str,
        shards: &[ShardId],
        lease: Duration,
        acquire: bool,
    ) -> Result<Vec<bool>>;

    /// Ends each of these leases that `member` holds.
    async fn release(&self, group: &str, member: &str, shards: &[ShardId]) -> Result<()>;

    /// Stores each position if `member` holds its shard, as one atomic step for each shard.
    async fn commit(
        &self,
        group: &str,
        member: &str,
        positions: &[(ShardId, Cursor)],
    ) -> Result<()>;
}

/// Joins the subscription's group. Members work out their fair shares from each other's
/// [`Presence`], keep the shards they have as far as that allows, and take only free ones.
///
/// # Errors
/// Those of the store, and of [`Presence::enter`].
pub async fn join_by_lease(
    store: Arc<dyn LeaseStore>,
    subscription: &Subscription,
) -> Result<Box<dyn Membership>> {
    let presence = Presence::of(subscription, false);
    let lease = subscription.lease_or_default();
    presence.enter(&*store, &subscription.group, lease).await?;

    let (requests, inbox) = mpsc::channel(16);
    let (outbox, changes) = mpsc::channel(1024);
    let keeper = Keeper::new(store.clone(), subscription, presence, outbox);
    Ok(Box::new(Leases {
        store,
        group: subscription.group.clone(),
        member: subscription.member.clone(),
        shards: Vec::new(),
        requests,
        changes,
        keeper: AbortOnDropHandle::new(tokio::spawn(keeper.run(inbox))),
    }))
}

enum Request {
    Offer(Vec<ShardId>),
    Release(Vec<ShardId>),
}

struct Leases {
    store: Arc<dyn LeaseStore>,
    group: String,
    member: String,
    shards: Vec<ShardId>,
    requests: mpsc::Sender<Request>,
    changes: mpsc::Receiver<Result<Change>>,
    keeper: AbortOnDropHandle<()>,
}

fn stopped() -> Error {
    Error::new(ErrorKind::Closed, "the group member has stopped")
}

#[async_trait]
impl Membership for Leases {
    async fn offer(&mut self, shards: &[ShardId]) -> Result<()> {
        self.shards = shards.to_vec();
        let request = Request::Offer(shards.to_vec());
        self.requests.send(request).await.map_err(|_| stopped())
    }

    async fn changed(&mut self) -> Result<Change> {
        self.changes.recv().await.ok_or_else(stopped)?
    }

    async fn commit(&mut self, positions: &[(ShardId, Cursor)]) -> Result<()> {
        self.store.commit(&self.group, &self.member, positions).await
    }

    async fn release(&mut self, shards: &[ShardId]) -> Result<()> {
        let request = Request::Release(shards.to_vec());
        self.requests.send(request).await.map_err(|_| stopped())
    }

    async fn leave(&mut self) -> Result<()> {
        self.keeper.abort();
        // Once it has ended, the keeper cannot take back what is released below.
        _ = (&mut self.keeper).await;
        self.store.release(&self.group, &self.member, &self.shards).await?;
        self.store.withdraw(&self.group, &self.member).await
    }
}
