//! The local copy of committed rows: one file, with a table for each task. Every call blocks.
//!
//! It is only a cache. So most writes are not synced, and a crash takes it back to an earlier version.
//! And a damaged file is thrown away: it is verified at opening, and by [`CheckedFile`] from then on.

use std::{
    collections::HashMap,
    fs::File,
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use redb::{
    Database, DatabaseError, Durability, ReadOnlyTable, ReadableDatabase, ReadableTable,
    StorageError, TableDefinition, TableError, WriteTransaction,
};
use sea_streamer_types::{BoxError, Bytes, Error, ErrorKind, Result};
use tokio::{sync::OwnedMutexGuard, time::Instant};

use super::checked_file::{CheckedFile, Damage};
use crate::attempt::panic_words;

const SYNC_EVERY: Duration = Duration::from_secs(2);
const MOST_INSTANCES: usize = 1000;

type Raw = &'static [u8];

fn failed(cause: impl Into<BoxError>) -> Error {
    Error::new(ErrorKind::Backend, "the local copy of the state failed; see state_dir=")
        .with_source(cause.into().to_string())
}

/// Words the errors of one open file.
#[derive(Clone)]
struct Diagnosis {
    /// A temporary file has none. It holds the only copy, so nothing can rebuild it.
    path: Option<Arc<Path>>,
    damage: Damage,
}

impl Diagnosis {
    /// Once the file is damaged, redb fails every call without saying why.
    fn explain(&self, cause: impl Into<redb::Error>) -> Error {
        let Some(sign) = self.damage.get() else { return failed(cause.into()) };
        let message = match &self.path {
            Some(path) => format!(
                "the local copy of the state, {}, is damaged; starting again rebuilds the copy",
                path.display()
            ),
            None => "the temporary file with the state is damaged; run the input again".to_owned(),
        };
        Error::new(ErrorKind::Backend, message).with_source(sign.clone())
    }
}

enum NotOpened {
    InUse,
    /// What shows it.
    Damaged(String),
    Failed(Error),
}

impl NotOpened {
    fn into_error(self) -> Error {
        match self {
            Self::InUse => failed("another instance is using it"),
            Self::Damaged(sign) => failed(sign),
            Self::Failed(error) => error,
        }
    }
}

pub(crate) struct Disk {
    database: Database,
    diagnosis: Diagnosis,
    synced: Mutex<Instant>,
    claims: Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>,
}

impl Disk {
    /// Reads all that the file holds, to verify it. After a crash, that is its last synced version.
    fn open(file: File, path: Option<&Path>, cache: usize) -> Result<Arc<Self>, NotOpened> {
        let diagnosis = Diagnosis { path: path.map(Arc::from), damage: Damage::default() };
        let file = CheckedFile::new(file, diagnosis.damage.clone());
        // redb promises an error for a damaged file. Were it to panic, it would do so at every start.
        let opened = catch_unwind(AssertUnwindSafe(|| {
            Database::builder()
                .set_cache_size(cache)
                .set_check_integrity_on_open(true)
                .create_with_backend(file)
        }));
        match opened {
            Ok(Ok(database)) => Ok(Arc::new(Self {
                database,
                diagnosis,
                synced: Mutex::new(Instant::now()),
                claims: Mutex::default(),
            })),
            Ok(Err(DatabaseError::DatabaseAlreadyOpen)) => Err(NotOpened::InUse),
            // Such as a full disk, which a new file would meet too.
            Ok(Err(DatabaseError::Storage(StorageError::Io(cause))))
                if cause.raw_os_error().is_some() =>
            {
                Err(NotOpened::Failed(failed(cause)))
            }
            Ok(Err(cause)) => Err(NotOpened::Damaged(cause.to_string())),
            Err(panic) => Err(NotOpened::Damaged(panic_words(&*panic))),
        }
    }

    fn open_path(path: &Path, cache: usize) -> Result<Arc<Self>, NotOpened> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
        Self::open(file.map_err(failed).map_err(NotOpened::Failed)?, Some(path), cache)
    }

    pub(crate) fn temporary(cache: usize) -> Result<Arc<Self>> {
        Self::open(tempfile::tempfile().map_err(failed)?, None, cache)
            .map_err(NotOpened::into_error)
    }

    /// Takes the first file that no other instance has. A damaged one is replaced by an empty one.
    pub(crate) fn in_directory(directory: &Path, cache: usize) -> Result<Arc<Self>> {
        std::fs::create_dir_all(directory).map_err(failed)?;
        for path in
            (0..MOST_INSTANCES).map(|number| directory.join(format!("state-1.{number}.redb")))
        {
            let mut opened = Self::open_path(&path, cache);
            if let Err(NotOpened::Damaged(sign)) = &opened {
                tracing::warn!(
                    "the local copy of the state, {}, is rebuilt, because it is damaged: {sign}",
                    path.display()
                );
                // Another instance that is starting may have removed it already.
                if let Err(cause) = std::fs::remove_file(&path)
                    && cause.kind() != io::ErrorKind::NotFound
                {
                    return Err(failed(cause));
                }
                opened = Self::open_path(&path, cache);
            }
            if !matches!(opened, Err(NotOpened::InUse)) {
                return opened.map_err(NotOpened::into_error);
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
        let reading = self.database.begin_read().map_err(|cause| self.diagnosis.explain(cause))?;
        match reading.open_table(TableDefinition::new(table)) {
            Ok(table) => Ok(Snapshot(Some((table, self.diagnosis.clone())))),
            Err(TableError::TableDoesNotExist(_)) => Ok(Snapshot(None)),
            Err(cause) => Err(self.diagnosis.explain(cause)),
        }
    }

    pub(crate) fn sync(&self) -> Result<()> {
        let sync = || Ok::<_, redb::Error>(self.database.begin_write()?.commit()?);
        sync().map_err(|cause| self.diagnosis.explain(cause))
    }

    fn write(
        &self,
        change: impl FnOnce(&WriteTransaction) -> Result<(), redb::Error>,
    ) -> Result<()> {
        let write = || {
            let mut transaction = self.database.begin_write()?;
            if self.synced.lock().elapsed() < SYNC_EVERY {
                transaction.set_durability(Durability::None)?;
            } else {
                *self.synced.lock() = Instant::now();
            }
            change(&transaction)?;
            Ok::<_, redb::Error>(transaction.commit()?)
        };
        write().map_err(|cause| self.diagnosis.explain(cause))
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
        self.write(changes.into_iter().map(|(key, value)| (&key[..], value.as_deref())))
    }

    pub(crate) fn write<'a>(
        &self,
        changes: impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)>,
    ) -> Result<()> {
        self.disk.write(|transaction| {
            let mut table = transaction.open_table(self.definition())?;
            for (key, value) in changes {
                match value {
                    Some(value) => table.insert(key, value)?,
                    None => table.remove(key)?,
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
pub(crate) struct Snapshot(Option<(ReadOnlyTable<Raw, Raw>, Diagnosis)>);

impl Snapshot {
    pub(crate) fn read<T>(&self, key: &[u8], read: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        let Some((table, diagnosis)) = &self.0 else { return Ok(None) };
        let value = table.get(key).map_err(|cause| diagnosis.explain(cause))?;
        Ok(value.map(|value| read(value.value())))
    }

    /// Goes on while `each` returns true.
    pub(crate) fn scan(
        &self,
        start: &[u8],
        end: &[u8],
        mut each: impl FnMut(&[u8], &[u8]) -> bool,
    ) -> Result<()> {
        let Some((table, diagnosis)) = &self.0 else { return Ok(()) };
        for row in table.range(start..end).map_err(|cause| diagnosis.explain(cause))? {
            let (key, value) = row.map_err(|cause| diagnosis.explain(cause))?;
            if !each(key.value(), value.value()) {
                break;
            }
        }
        Ok(())
    }
}
