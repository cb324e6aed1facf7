//! Members, leases and positions on a simulated server.

use std::time::Duration;

use sea_streamer_types::{
    Result, ShardId, Timestamp,
    backend::{Cursor, LeaseStore, async_trait},
};

use super::{connection::Connection, data::Lease};

pub(super) fn lease_of(text: &str, lease: Duration) -> Lease {
    Lease { text: text.to_owned(), expires: Timestamp::now() + lease }
}

#[async_trait]
impl LeaseStore for Connection {
    async fn announce(&self, group: &str, member: &str, text: &str, lease: Duration) -> Result<()> {
        let mut data = self.data();
        data.members.retain(|_, lease| lease.is_live());
        data.members.insert((group.to_owned(), member.to_owned()), lease_of(text, lease));
        Ok(())
    }

    async fn withdraw(&self, group: &str, member: &str) -> Result<()> {
        self.data().members.remove(&(group.to_owned(), member.to_owned()));
        Ok(())
    }

    async fn members(&self, group: &str) -> Result<Vec<(String, String)>> {
        let data = self.data();
        let live = data.members.iter().filter(|((of, _), lease)| of == group && lease.is_live());
        Ok(live.map(|((_, member), lease)| (member.clone(), lease.text.clone())).collect())
    }

    async fn owners(&self, group: &str, shards: &[ShardId]) -> Result<Vec<Option<String>>> {
        let mut data = self.data();
        Ok(shards.iter().map(|id| data.group(id, group)?.owner().map(str::to_owned)).collect())
    }

    async fn hold(
        &self,
        group: &str,
        member: &str,
        shards: &[ShardId],
        lease: Duration,
        acquire: bool,
    ) -> Result<Vec<bool>> {
        let mut data = self.data();
        let hold = |id| {
            let group = data.group(id, group);
            let group =
                group.filter(|group| group.owner().map_or(acquire, |owner| owner == member));
            group.map(|group| group.owner = Some(lease_of(member, lease))).is_some()
        };
        Ok(shards.iter().map(hold).collect())
    }

    async fn release(&self, group: &str, member: &str, shards: &[ShardId]) -> Result<()> {
        let mut data = self.data();
        for id in shards {
            data.group(id, group)
                .and_then(|group| group.owner.take_if(|lease| lease.text == member));
        }
        Ok(())
    }

    async fn commit(
        &self,
        group: &str,
        owner: Option<&str>,
        positions: &[(ShardId, Cursor)],
    ) -> Result<Vec<bool>> {
        let mut data = self.data();
        let store = |(id, position): &(ShardId, Cursor)| {
            let Some(group) = data.group(id, group) else { return true };
            if group.owner() != owner {
                return false;
            }
            group.position = Some(*position);
            group.claims.clear();
            true
        };
        Ok(positions.iter().map(store).collect())
    }
}
