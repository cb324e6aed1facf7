//! Transactions on a simulated server.

use sea_streamer_types::{
    Bytes, ErrorKind, Result, Row, StreamName,
    backend::{Committed, REMEMBERED_VERSIONS, SessionStore, TaskWrite, Writer, async_trait},
};

use super::connection::{Connection, SimWriter, gone};

/// Small, so that a restore takes several calls, any of which can fail.
const ROWS_PER_PAGE: usize = 4;

/// A claim's revision is the number of its table's commits.
pub(super) struct Session {
    pub(super) connection: Connection,
    pub(super) application: String,
}

impl Session {
    fn name_of(&self, task: &str) -> (String, String) {
        (self.application.clone(), task.to_owned())
    }
}

#[async_trait]
impl SessionStore for Session {
    async fn claim(&self, task: &str, holder: &str) -> Result<u64> {
        let mut data = self.connection.data();
        let table = data.tasks.entry(self.name_of(task)).or_default();
        table.holder = holder.to_owned();
        Ok(table.commits)
    }

    async fn prepare(&self, stream: &StreamName, shards: Option<u32>) -> Result<u32> {
        let mut writer = SimWriter { connection: self.connection.clone(), producer: String::new() };
        writer.prepare(stream, shards).await
    }

    async fn rows_after(&self, task: &str, version: u64) -> Result<Vec<Row>> {
        let data = self.connection.data();
        let table = data.tasks.get(&self.name_of(task)).into_iter();
        let rows = table.flat_map(|table| table.rows.range(version.saturating_add(1)..));
        let row = |(&version, (key, value)): (_, &(Bytes, Option<Bytes>))| {
            Row::new(key.clone(), value.clone(), version)
        };
        Ok(rows.take(ROWS_PER_PAGE).map(row).collect())
    }

    async fn horizon(&self, task: &str) -> Result<u64> {
        Ok(self.connection.data().tasks.get(&self.name_of(task)).map_or(0, |table| table.horizon))
    }

    async fn commit(&self, writes: Vec<TaskWrite>) -> Result<Vec<Committed>> {
        let (server, address) = (&self.connection.server, &self.connection.address);
        server.change(|data| {
            for TaskWrite { claim, .. } in &writes {
                let table = data.tasks.get(&self.name_of(&claim.task));
                let table = table.filter(|table| table.holder == claim.holder);
                if table.ok_or_else(|| address.fenced())?.commits != claim.revision {
                    let message = "the server has lost a task's latest commits";
                    return Err(address.error(ErrorKind::OutcomeUnknown, message));
                }
            }
            let records: Vec<_> = writes.iter().flat_map(|write| write.records.clone()).collect();
            let mut sizes = records.iter().filter_map(|(_, record)| Some(record.payload()?.len()));
            if data.refused_size.is_some_and(|refused| sizes.any(|size| size >= refused)) {
                return Err(address
                    .error(ErrorKind::TooLarge, "a payload is too large")
                    .with_bad_record(true));
            }
            data.append(&records, server.0.marks).ok_or_else(gone)?;
            let mut committed = Vec::new();
            for TaskWrite { claim, changes, .. } in &writes {
                let table = data.tasks.entry(self.name_of(&claim.task)).or_default();
                table.commits += 1;
                let old = table.version.saturating_sub(REMEMBERED_VERSIONS);
                if table.rows.range(..=old).any(|(_, (_, value))| value.is_none()) {
                    table.rows.retain(|&version, (_, value)| version > old || value.is_some());
                    table.horizon = old;
                }
                for (key, value) in changes {
                    table.version += 1;
                    if let Some(earlier) = table.versions.insert(key.clone(), table.version) {
                        table.rows.remove(&earlier);
                    }
                    table.rows.insert(table.version, (key.clone(), value.clone()));
                }
                committed.push(Committed { revision: table.commits, version: table.version });
            }
            Ok(committed)
        })
    }
}
