//! Group membership for servers that have no group protocol, built on expiring leases.

mod keeper;
mod presence;
mod quota;
mod store;

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use keeper::{Keeper, Request};
pub(crate) use presence::Heartbeat;
use presence::Presence;
pub use store::LeaseStore;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{Change, Cursor, Membership, OnLoss, Subscription};
use crate::{Error, ErrorKind, MemberInfo, Result, ShardId};

/// Members work out their fair shares from each other's presence, keep the shards that they have
/// as far as that allows, and take only free ones.
pub(super) async fn join(
    store: Arc<dyn LeaseStore>,
    subscription: &Subscription,
) -> Result<Box<dyn Membership>> {
    let heartbeat = Heartbeat::begin(store.clone(), subscription).await?;
    let (requests, inbox) = mpsc::channel(16);
    let (outbox, changes) = mpsc::channel(1024);
    let on_loss = Arc::new(OnceLock::new());
    Ok(Box::new(Leases {
        store,
        group: subscription.group.clone(),
        member: subscription.member.clone(),
        shards: Vec::new(),
        requests,
        changes,
        keeper: AbortOnDropHandle::new(tokio::spawn(
            Keeper::new(heartbeat, outbox, on_loss.clone())
                .run(inbox, subscription.health.0.clone())
                .in_current_span(),
        )),
        on_loss,
    }))
}

/// Returns false, with nothing stored in their shards, if the group has live members.
pub(super) async fn store_from_outside(
    store: &dyn LeaseStore,
    group: &str,
    positions: &[(ShardId, Cursor)],
) -> Result<bool> {
    let members = presence::of_all(store, group).await?;
    let is_read = |(shard, _): &(ShardId, _)| members.iter().any(|m| m.reads(shard.stream()));
    Ok(!positions.iter().any(is_read)
        && !store.commit(group, None, positions).await?.contains(&false))
}

pub(crate) async fn describe_members(
    store: &dyn LeaseStore,
    group: &str,
    shards: &[ShardId],
) -> Result<Vec<MemberInfo>> {
    let owners = store.owners(group, shards).await?;
    let describe = |(member, _): (String, String)| {
        let owned = shards.iter().zip(&owners).filter(|(_, owner)| owner.as_ref() == Some(&member));
        let owned = owned.map(|(shard, _)| shard.clone()).collect();
        MemberInfo::new(member, owned)
    };
    Ok(store.members(group).await?.into_iter().map(describe).collect())
}

struct Leases {
    store: Arc<dyn LeaseStore>,
    group: String,
    member: String,
    shards: Vec<ShardId>,
    requests: mpsc::Sender<Request>,
    changes: mpsc::Receiver<Result<Change>>,
    keeper: AbortOnDropHandle<()>,
    on_loss: Arc<OnceLock<OnLoss>>,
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

    fn on_loss(&mut self, stop: OnLoss) {
        _ = self.on_loss.set(stop);
    }

    async fn commit(&mut self, positions: &[(ShardId, Cursor)]) -> Result<bool> {
        Ok(!self.store.commit(&self.group, Some(&self.member), positions).await?.contains(&false))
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
