//! The local copy of committed rows: one file, with a table for each task. Every call blocks.
//!
//! It is only a cache. So most writes are not synced, and a crash takes it back to an earlier version.

use std::{
    collections::HashMap,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use redb::{
    Database, DatabaseError, Durability, ReadOnlyTable, ReadableDatabase, ReadableTable,
    StorageError, TableDefinition, TableError, WriteTransaction,
};
use sea_streamer_types::{BoxError, Bytes, Error, ErrorKind, Result};
use tokio::sync::OwnedMutexGuard;

const SYNC_EVERY: Duration = Duration::from_secs(2);
const MOST_INSTANCES: usize = 1000;

type Raw = &'static [u8];

fn failed(cause: impl Into<BoxError>) -> Error {
    Error::new(ErrorKind::Backend, "the local copy of the state failed; see state_dir=")
        .with_source(cause.into().to_string())
}

pub(crate) struct Disk {
    database: Database,
    synced: Mutex<Instant>,
    claims: Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>,
}

impl Disk {
    fn new(database: Database) -> Arc<Self> {
        Arc::new(Self { database, synced: Mutex::new(Instant::now()), claims: Mutex::default() })
    }

    pub(crate) fn temporary(cache: usize) -> Result<Arc<Self>> {
        let file = redb::backends::FileBackend::new(tempfile::tempfile().map_err(failed)?);
        Database::builder()
            .set_cache_size(cache)
            .create_with_backend(file)
            .map(Self::new)
            .map_err(failed)
    }

    /// Takes the first file that no other instance has.
    pub(crate) fn in_directory(directory: &Path, cache: usize) -> Result<Arc<Self>> {
        std::fs::create_dir_all(directory).map_err(failed)?;
        for path in
            (0..MOST_INSTANCES).map(|number| directory.join(format!("state-1.{number}.redb")))
        {
            let open = || Database::builder().set_cache_size(cache).create(&path);
            match open() {
                Ok(database) => return Ok(Self::new(database)),
                Err(DatabaseError::DatabaseAlreadyOpen) => {}
                Err(DatabaseError::Storage(StorageError::Io(cause)))
                    if cause.raw_os_error().is_some() =>
                {
                    return Err(failed(cause));
                }
                Err(cause) => {
                    tracing::warn!(
                        "{} is rebuilt, because it cannot be read: {cause}",
                        path.display()
                    );
                    std::fs::remove_file(&path).map_err(failed)?;
                    return open().map(Self::new).map_err(failed);
                }
            }
        }
        Err(failed(format!("{MOST_INSTANCES} instances are using it")))
    }

    /// Waits for a write that an earlier life of the task may still be making.
    pub(crate) async fn claim(self: &Arc<Self>, table: &str) -> Local {
        let claim = self.claims.lock().entry(table.to_owned()).or_default().clone();
        Local {
            disk: self.clone(),
            table: table.into(),
            _claim: Arc::new(claim.lock_owned().await),
        }
    }

    pub(crate) fn snapshot(&self, table: &str) -> Result<Snapshot> {
        match self.database.begin_read().map_err(failed)?.open_table(TableDefinition::new(table)) {
            Err(TableError::TableDoesNotExist(_)) => Ok(Snapshot(None)),
            opened => opened.map(Some).map(Snapshot).map_err(failed),
        }
    }

    pub(crate) fn sync(&self) -> Result<()> {
        self.database.begin_write().map_err(failed)?.commit().map_err(failed)
    }

    fn write(
        &self,
        change: impl FnOnce(&WriteTransaction) -> Result<(), redb::Error>,
    ) -> Result<()> {
        let mut transaction = self.database.begin_write().map_err(failed)?;
        if self.synced.lock().elapsed() < SYNC_EVERY {
            transaction.set_durability(Durability::None).map_err(failed)?;
        } else {
            // Without this, opening the file after a crash would read all of it.
            transaction.set_quick_repair(true);
            *self.synced.lock() = Instant::now();
        }
        change(&transaction).map_err(failed)?;
        transaction.commit().map_err(failed)
    }
}

/// The right to write one task's table.
#[derive(Clone)]
pub(crate) struct Local {
    pub(crate) disk: Arc<Disk>,
    table: Arc<str>,
    _claim: Arc<OwnedMutexGuard<()>>,
}

impl Local {
    fn definition(&self) -> TableDefinition<'_, Raw, Raw> {
        TableDefinition::new(&self.table)
    }

    pub(crate) fn snapshot(&self) -> Result<Snapshot> {
        self.disk.snapshot(&self.table)
    }

    pub(crate) fn apply<'a>(
        &self,
        changes: impl IntoIterator<Item = (&'a Bytes, &'a Option<Bytes>)>,
    ) -> Result<()> {
        self.disk.write(|transaction| {
            let mut table = transaction.open_table(self.definition())?;
            for (key, value) in changes {
                match value {
                    Some(value) => table.insert(&key[..], &value[..])?,
                    None => table.remove(&key[..])?,
                };
            }
            Ok(())
        })
    }

    pub(crate) fn wipe(&self) -> Result<()> {
        self.disk.write(|transaction| Ok(transaction.delete_table(self.definition()).map(drop)?))
    }
}

/// One task's rows at one moment. The default has none.
#[derive(Default)]
pub(crate) struct Snapshot(Option<ReadOnlyTable<Raw, Raw>>);

impl Snapshot {
    pub(crate) fn read<T>(&self, key: &[u8], read: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        let Some(table) = &self.0 else { return Ok(None) };
        Ok(table.get(key).map_err(failed)?.map(|value| read(value.value())))
    }

    /// Goes on while `each` returns true.
    pub(super) fn scan(
        &self,
        start: &[u8],
        end: &[u8],
        mut each: impl FnMut(&[u8], &[u8]) -> bool,
    ) -> Result<()> {
        let Some(table) = &self.0 else { return Ok(()) };
        for row in table.range(start..end).map_err(failed)? {
            let (key, value) = row.map_err(failed)?;
            if !each(key.value(), value.value()) {
                break;
            }
        }
        Ok(())
    }
}
