//! What a live member tells its group: `1 shards` or `1 messages`, then a line for each stream with
//! its shard count and name. The `1` is the format version.

use std::{sync::Arc, time::Duration};

use super::LeaseStore;
use crate::{
    Error, ErrorKind, Result, StreamName, backend::Subscription, model::limits::MAX_SHARDS,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Presence {
    pub(super) member: String,
    work_queue: bool,
    pub(super) streams: Vec<(StreamName, u32)>,
}

impl Presence {
    pub(super) fn new(member: &str, work_queue: bool, streams: Vec<(StreamName, u32)>) -> Self {
        Self { member: member.to_owned(), work_queue, streams }
    }

    pub(super) fn reads(&self, stream: &StreamName) -> bool {
        self.streams.iter().any(|(read, _)| read == stream)
    }

    pub(super) fn encode(&self) -> String {
        let balance = if self.work_queue { "messages" } else { "shards" };
        let line = |text: String, (stream, shards): &(_, _)| text + &format!("\n{shards} {stream}");
        self.streams.iter().fold(format!("1 {balance}"), line)
    }

    pub(super) fn decode(member: &str, text: &str) -> Option<Self> {
        let mut lines = text.split('\n');
        let work_queue = match lines.next()? {
            "1 messages" => true,
            "1 shards" => false,
            _ => return None,
        };
        let stream = |line: &str| {
            let (shards, stream) = line.split_once(' ')?;
            Some((stream.into(), MAX_SHARDS.min(shards.parse().ok()?)))
        };
        Some(Self::new(member, work_queue, lines.map(stream).collect::<Option<_>>()?))
    }
}

pub(super) async fn of_all(store: &dyn LeaseStore, group: &str) -> Result<Vec<Presence>> {
    let decode = |(member, text): (String, String)| {
        Presence::decode(&member, &text).ok_or_else(|| {
            let message =
                format!("group member {member:?} uses a newer format; upgrade this program");
            Error::new(ErrorKind::Unsupported, message)
        })
    };
    store.members(group).await?.into_iter().map(decode).collect()
}

/// One member's entry among its group's live members.
pub(crate) struct Heartbeat {
    pub(super) store: Arc<dyn LeaseStore>,
    pub(super) group: String,
    pub(super) lease: Duration,
    pub(super) presence: Presence,
}

impl Heartbeat {
    pub(crate) async fn begin(
        store: Arc<dyn LeaseStore>,
        subscription: &Subscription,
    ) -> Result<Self> {
        let Subscription { group, member, streams, work_queue, .. } = subscription;
        let members = of_all(&*store, group).await?;
        let mut others = members.iter().filter(|other| other.work_queue != *work_queue);
        if others.any(|other| streams.iter().any(|stream| other.reads(stream))) {
            let theirs = if *work_queue { "shards" } else { "messages" };
            let message = format!(
                "group {group:?} has live members that use balance={theirs}; \
                 use the same, or another group"
            );
            return Err(Error::new(ErrorKind::GroupInUse, message));
        }
        let presence =
            Presence::new(member, *work_queue, streams.iter().map(|s| (s.clone(), 0)).collect());
        let heartbeat =
            Self { store, group: group.clone(), lease: subscription.lease_or_default(), presence };
        heartbeat.renew().await?;
        Ok(heartbeat)
    }

    pub(crate) async fn renew(&self) -> Result<()> {
        let Self { store, group, lease, presence } = self;
        store.announce(group, &presence.member, &presence.encode(), *lease).await
    }

    pub(crate) async fn end(&self) -> Result<()> {
        self.store.withdraw(&self.group, &self.presence.member).await
    }
}
