//! Which instance has a store's shard.

use std::{fmt, sync::Arc, time::Duration};

use sea_streamer_types::{
    MemberInfo, Result, ShardId,
    backend::Backend,
    internal::{advertised_by, members},
};
use tokio::{sync::Mutex, time::Instant};

/// However many queries there are, the server is asked this often at most.
const REMEMBERED_FOR: Duration = Duration::from_millis(500);

/// Where a shard of a store can be queried. A query that fails for want of the shard has this as its
/// [cause](sea_streamer_types::Error::cause_as).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    /// On this instance.
    Here,
    /// On this instance, once it has been restored.
    Restoring,
    /// On another instance, with the address that it [advertises](super::Application::advertise).
    Elsewhere(Option<String>),
    /// Nowhere, until the group has given it to an instance.
    Unassigned,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Here => f.write_str("is on this instance"),
            Self::Restoring => f.write_str("is being restored"),
            Self::Elsewhere(None) => f.write_str("is on another instance"),
            Self::Elsewhere(Some(address)) => write!(f, "is on another instance, at {address}"),
            Self::Unassigned => f.write_str("is between two instances"),
        }
    }
}

impl std::error::Error for Location {}

/// The group that shares a stage's tasks out.
pub(super) struct Owners {
    backend: Arc<dyn Backend>,
    group: String,
    /// This instance's name there.
    member: String,
    /// One for each task.
    shards: Vec<ShardId>,
    known: Mutex<Option<(Instant, Arc<[Location]>)>>,
}

impl Owners {
    pub(super) fn new(
        backend: Arc<dyn Backend>,
        group: &str,
        member: &str,
        shards: Vec<ShardId>,
    ) -> Self {
        Self {
            backend,
            group: group.to_owned(),
            member: member.to_owned(),
            shards,
            known: Mutex::default(),
        }
    }

    /// One for each task, supposing that this instance is not running it.
    pub(super) async fn locations(&self) -> Result<Arc<[Location]>> {
        let mut known = self.known.lock().await;
        if let Some((_, locations)) = known.as_ref().filter(|(at, _)| at.elapsed() < REMEMBERED_FOR)
        {
            return Ok(locations.clone());
        }
        let mut locations = vec![Location::Unassigned; self.shards.len()];
        let others = members(&*self.backend, &self.group, &self.shards).await?.into_iter();
        for MemberInfo { name, shards, .. } in
            others.filter(|it| !it.name.starts_with(&self.member))
        {
            let own = shards
                .iter()
                .filter(|shard| self.shards.get(shard.index() as usize) == Some(shard));
            own.for_each(|shard| {
                locations[shard.index() as usize] =
                    Location::Elsewhere(advertised_by(&name).map(str::to_owned))
            });
        }
        Ok(known.insert((Instant::now(), locations.into())).1.clone())
    }
}
