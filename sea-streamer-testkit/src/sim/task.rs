//! Transactions on a simulated server.

use sea_streamer_types::{
    Bytes, ErrorKind, Record, Result, Row, ShardId,
    backend::{REMEMBERED_VERSIONS, TaskStore, Writer, async_trait},
};

use super::backend::{SimWriter, gone};

/// Small, so that a restore takes several calls, any of which can fail.
const ROWS_PER_PAGE: usize = 4;

pub(super) struct Holder {
    writer: SimWriter,
    name: (String, String),
    /// A table that knows of another number has been restored from a backup.
    commits: u64,
}

impl Holder {
    pub(super) fn open(writer: SimWriter, application: &str, task: &str) -> Self {
        let name = (application.to_owned(), task.to_owned());
        let commits = {
            let mut data = writer.connection.data();
            let table = data.tasks.entry(name.clone()).or_default();
            table.holder.clone_from(&writer.producer);
            table.commits
        };
        Self { writer, name, commits }
    }
}

#[async_trait]
impl TaskStore for Holder {
    fn writer(&mut self) -> &mut dyn Writer {
        &mut self.writer
    }

    async fn rows_after(&mut self, version: u64) -> Result<Vec<Row>> {
        let data = self.writer.connection.data();
        let table = data.tasks.get(&self.name).into_iter();
        let rows = table.flat_map(|table| table.rows.range(version.saturating_add(1)..));
        let row = |(&version, (key, value)): (_, &(Bytes, Option<Bytes>))| {
            Row::new(key.clone(), value.clone(), version)
        };
        Ok(rows.take(ROWS_PER_PAGE).map(row).collect())
    }

    async fn horizon(&mut self) -> Result<u64> {
        Ok(self.writer.connection.data().tasks.get(&self.name).map_or(0, |table| table.horizon))
    }

    async fn commit(
        &mut self,
        records: Vec<(ShardId, Record)>,
        changes: Vec<(Bytes, Option<Bytes>)>,
    ) -> Result<Option<u64>> {
        let (server, address) = (&self.writer.connection.server, &self.writer.connection.address);
        let version = server.change(|data| {
            let table =
                data.tasks.get(&self.name).filter(|table| table.holder == self.writer.producer);
            if table.ok_or_else(|| address.fenced())?.commits != self.commits {
                let message = "the server has lost this task's latest commits";
                return Err(address.error(ErrorKind::OutcomeUnknown, message));
            }
            data.append(&records, server.0.marks).ok_or_else(gone)?;
            let table = data.tasks.entry(self.name.clone()).or_default();
            table.commits += 1;
            let old = table.version.saturating_sub(REMEMBERED_VERSIONS);
            if table.rows.range(..=old).any(|(_, (_, value))| value.is_none()) {
                table.rows.retain(|&version, (_, value)| version > old || value.is_some());
                table.horizon = old;
            }
            for (key, value) in &changes {
                table.version += 1;
                if let Some(earlier) = table.versions.insert(key.clone(), table.version) {
                    table.rows.remove(&earlier);
                }
                table.rows.insert(table.version, (key.clone(), value.clone()));
            }
            Ok(table.version)
        })?;
        self.commits += 1;
        Ok((!changes.is_empty()).then_some(version))
    }
}
