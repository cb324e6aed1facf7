//! `postgres+cdc://`: a table's rows, and then their changes.
//!
//! A group has a replication slot and a publication for each table. A snapshot cannot be taken up again after
//! a crash, so it is first copied on the server, where it can be read like a log until the group has passed it.
//!
//! A change's sequence is its transaction's commit position in the WAL, and its place in that transaction. A
//! row of the snapshot has the position just before the slot's first, and its number.

mod changes;
mod feed;
mod json;
mod pgoutput;
mod progress;
mod reader;
mod record;
mod replication;
mod setup;

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use progress::Progress;
use record::{Capture, CaptureName};
use sea_streamer_types::{
    Capabilities, Capability, Error, ErrorKind, Position, Result, Sequence, ShardId, StreamName,
    StreamOptions,
    backend::{
        Address, Admin, Backend, Cursor, LeaseStore, Reader, Subscription, Writer, WriterSettings,
        async_trait,
    },
};

use crate::{connection::Columns, database::Database, groups::Groups, table::RESOLVED, wrong};

/// No stream or group has a control character in its name.
const PREFIX: &str = "\tcapture ";
const BEGINNING: Sequence = Sequence::pair(0, 0);

#[derive(Clone)]
pub(crate) struct Captures {
    database: Arc<Database>,
    groups: Groups,
    /// What this streamer is reading or has read, by slot.
    running: Arc<Mutex<HashMap<String, Weak<Progress>>>>,
}

impl std::fmt::Debug for Captures {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.database.fmt(f)
    }
}

impl Captures {
    pub(crate) fn new(database: Arc<Database>) -> Self {
        let groups = Groups { database: database.clone(), prefix: PREFIX };
        Self { database, groups, running: Arc::default() }
    }

    fn name_of(&self, group: &str, table: &StreamName) -> CaptureName {
        CaptureName::new(&self.database.target.database, group, table)
    }

    /// The table's identity, and the end of the WAL.
    async fn survey(&self, table: &StreamName) -> Result<(String, u64)> {
        let sql = format!(
            "SELECT concat_ws(' ', system_identifier, (SELECT oid FROM pg_database WHERE datname = current_database()), {RESOLVED}),
                    (pg_current_wal_flush_lsn() - '0/0')::int8 FROM pg_control_system()"
        );
        let rows = self.database.query(&sql, &[&table.as_str()]).await?;
        let row = rows.first().ok_or_else(|| self.address().no_such_stream(table))?;
        Ok((row.at(0)?, row.at::<i64>(1)?.unsigned_abs()))
    }

    fn only_reads(&self) -> Error {
        let message = "postgres+cdc:// only reads a table; write to one with postgres+table://, and administer it in SQL";
        Error::new(ErrorKind::Unsupported, message)
    }
}

#[async_trait]
impl Backend for Captures {
    fn address(&self) -> &Address {
        self.database.address()
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::of(&[Capability::Replay, Capability::Positions, Capability::Admin])
    }

    fn forgets_what_is_read(&self) -> bool {
        true
    }

    /// A table that has been dropped still counts while it has a slot, so that its groups can be deleted.
    async fn shard_counts(
        &self,
        tables: &[StreamName],
        _: Option<u32>,
    ) -> Result<Vec<Option<u32>>> {
        let sql = format!(
            "SELECT true WHERE {RESOLVED} IS NOT NULL OR EXISTS (SELECT FROM sea_streamer.captures WHERE table_name = $1)"
        );
        let mut counts = Vec::new();
        for table in tables {
            counts.push(self.database.value::<bool>(&sql, &[&table.as_str()]).await?.map(|_| 1));
        }
        Ok(counts)
    }

    async fn writer(&self, _: &WriterSettings) -> Result<Box<dyn Writer>> {
        Err(self.only_reads())
    }

    async fn locate(&self, shards: &[ShardId], position: Position) -> Result<Vec<Cursor>> {
        let mut cursors = Vec::new();
        for shard in shards {
            let (identity, end) = self.survey(shard.stream()).await?;
            let next = match position {
                Position::Earliest => BEGINNING,
                Position::Latest => Sequence::pair(end, 0),
                Position::Sequence(it) => {
                    Sequence::pair(it.parts().0, it.parts().1).min(Sequence::pair(end, 0))
                }
                _ => {
                    return Err(Error::new(
                        ErrorKind::Unsupported,
                        "a capture cannot find a time; relay it into a log first",
                    ));
                }
            };
            cursors.push(Cursor::new(next, None).in_stream(&identity));
        }
        Ok(cursors)
    }

    async fn reader(&self, subscription: &Subscription) -> Result<Box<dyn Reader>> {
        if subscription.group.is_empty() {
            return Err(wrong(
                "a capture needs a group, which names its replication slot; add group=NAME",
            ));
        } else if subscription.streams.is_empty() {
            return Err(wrong(
                "each captured table takes a replication slot, so name them in place of match=",
            ));
        } else if !matches!(subscription.from, Position::Earliest | Position::Latest) {
            return Err(wrong(
                "a capture starts at from=earliest, with a snapshot, or at from=latest, without",
            ));
        }
        for table in &subscription.streams {
            let name = self.name_of(&subscription.group, table);
            setup::start_if_new(self, &name, subscription.from)
                .await
                .map_err(|error| error.with_stream(table))?;
            self.running.lock().entry(name.slot).or_default();
        }
        Ok(Box::new(reader::CaptureReader::new(self.clone(), &subscription.group)))
    }

    async fn positions(&self, group: &str, shards: &[ShardId]) -> Result<Vec<Option<Cursor>>> {
        self.groups.positions(group, shards).await
    }

    fn leases(&self) -> Option<Arc<dyn LeaseStore>> {
        Some(Arc::new(self.clone()))
    }

    async fn stream_identity(&self, table: &StreamName) -> Result<String> {
        self.survey(table).await.map(|(identity, _)| identity)
    }

    fn admin(&self) -> Option<&dyn Admin> {
        Some(self)
    }
}

#[async_trait]
impl LeaseStore for Captures {
    async fn announce(&self, group: &str, member: &str, text: &str, lease: Duration) -> Result<()> {
        self.groups.announce(group, member, text, lease).await
    }

    async fn withdraw(&self, group: &str, member: &str) -> Result<()> {
        self.groups.withdraw(group, member).await
    }

    async fn members(&self, group: &str) -> Result<Vec<(String, String)>> {
        self.groups.members(group).await
    }

    async fn owners(&self, group: &str, shards: &[ShardId]) -> Result<Vec<Option<String>>> {
        self.groups.owners(group, shards).await
    }

    async fn hold(
        &self,
        group: &str,
        member: &str,
        shards: &[ShardId],
        lease: Duration,
        acquire: bool,
    ) -> Result<Vec<bool>> {
        self.groups.hold(group, member, shards, lease, acquire).await
    }

    async fn release(&self, group: &str, member: &str, shards: &[ShardId]) -> Result<()> {
        self.groups.release(group, member, shards).await
    }

    /// A position is stored after its checkpoint, and the slot follows the position.
    async fn commit(
        &self,
        group: &str,
        owner: Option<&str>,
        positions: &[(ShardId, Cursor)],
    ) -> Result<Vec<bool>> {
        let are_stored = self.groups.commit(group, owner, positions).await?;
        for ((shard, at), _) in
            positions.iter().zip(&are_stored).filter(|(_, is_stored)| **is_stored)
        {
            let name = self.name_of(group, shard.stream());
            let reading = self.running.lock().get(&name.slot).cloned();
            if reading.is_none() && owner.is_none() {
                // A group that has not moved keeps its snapshot, of which it may have seen a part. A reset asks for another.
                let sql = "UPDATE sea_streamer.captures SET was_reset = $2 WHERE slot = $1 AND was_reset <> $2";
                self.database
                    .query(sql, &[&name.slot, &(at.next == BEGINNING && !at.is_mirror)])
                    .await?;
            }
            if let Some(progress) = reading.and_then(|it| it.upgrade()) {
                progress.confirm(&self.database, &name, at.next).await?;
            }
        }
        Ok(are_stored)
    }
}

#[async_trait]
impl Admin for Captures {
    async fn create_stream(&self, _: &StreamName, _: &StreamOptions) -> Result<()> {
        Err(self.only_reads())
    }

    async fn list_streams(&self) -> Result<Vec<StreamName>> {
        let tables: Vec<String> =
            self.database.column("SELECT table_name FROM sea_streamer.captures", &[]).await?;
        Ok(tables.into_iter().map(StreamName::from).collect())
    }

    async fn stream_options(&self, _: &StreamName) -> Result<StreamOptions> {
        Err(self.only_reads())
    }

    async fn trim(&self, _: &[(ShardId, Cursor)]) -> Result<()> {
        Err(self.only_reads())
    }

    async fn delete_stream(&self, _: &StreamName, _: u32) -> Result<()> {
        Err(self.only_reads())
    }

    async fn list_groups(&self) -> Result<Vec<String>> {
        self.groups.list().await
    }

    async fn held_bytes(&self, group: &str, shard: &ShardId) -> Result<Option<u64>> {
        let capture =
            Capture::load(&*self.database.pooled().await?, &self.name_of(group, shard.stream()))
                .await?;
        Ok(capture.and_then(|capture| capture.held_bytes))
    }

    async fn delete_group(&self, group: &str, shards: &[ShardId]) -> Result<()> {
        for shard in shards {
            setup::remove(&self.database, &self.name_of(group, shard.stream())).await?;
        }
        self.groups.delete(group).await
    }
}
