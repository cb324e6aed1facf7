//! The file under the local copy, which notices when it reads back something else than it held.
//!
//! redb verifies its own checksums when it opens a file, and trusts every page afterwards. That pass reads
//! all pages in use through this file, which remembers a checksum of each, and of each that is written
//! later. So no page that has changed since reaches redb. It takes 1 MiB of memory for each GiB of file.

use std::{
    fs::File,
    io,
    num::NonZeroU32,
    ops::{Bound, Range},
    sync::{Arc, OnceLock},
};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use redb::{BackendError, StorageBackend, backends::FileBackend};

/// redb's page. It reads and writes whole ones, except for the file's header, which it reads only at opening.
const BLOCK: usize = 4096;

/// The first sign of damage, in words.
pub(super) type Damage = Arc<OnceLock<String>>;

#[derive(Debug)]
pub(super) struct CheckedFile {
    file: FileBackend,
    /// By block. `None` for one that has been neither read nor written.
    checksums: Mutex<Vec<Option<NonZeroU32>>>,
    damage: Damage,
}

impl CheckedFile {
    pub(super) fn new(file: File, damage: Damage) -> Self {
        Self { file: FileBackend::new(file), checksums: Mutex::default(), damage }
    }

    fn checksum_of(&self, block: usize) -> MappedMutexGuard<'_, Option<NonZeroU32>> {
        let mut checksums = self.checksums.lock();
        if checksums.len() <= block {
            checksums.resize(block + 1, None);
        }
        MutexGuard::map(checksums, |checksums| &mut checksums[block])
    }

    fn damaged(&self, sign: String) -> BackendError {
        io::Error::new(io::ErrorKind::InvalidData, self.damage.get_or_init(|| sign).clone()).into()
    }
}

/// The blocks that these bytes touch.
fn blocks(offset: u64, length: usize) -> Range<usize> {
    (offset / BLOCK as u64) as usize..(offset + length as u64).div_ceil(BLOCK as u64) as usize
}

fn is_whole_blocks(offset: u64, length: usize) -> bool {
    offset.is_multiple_of(BLOCK as u64) && length.is_multiple_of(BLOCK)
}

fn checksum(block: &[u8]) -> NonZeroU32 {
    NonZeroU32::new(xxhash_rust::xxh3::xxh3_64(block) as u32).unwrap_or(NonZeroU32::MIN)
}

impl StorageBackend for CheckedFile {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.file
            .read(offset, out)
            .map_err(|cause| self.damaged(format!("byte {offset} cannot be read: {cause}")))?;
        if is_whole_blocks(offset, out.len()) {
            for (block, bytes) in blocks(offset, out.len()).zip(out.chunks(BLOCK)) {
                let found = checksum(bytes);
                if *self.checksum_of(block).get_or_insert(found) != found {
                    return Err(self.damaged(format!("page {block} has changed on the disk")));
                }
            }
        }
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        let touched = blocks(offset, data.len());
        if is_whole_blocks(offset, data.len()) {
            for (block, bytes) in touched.zip(data.chunks(BLOCK)) {
                *self.checksum_of(block) = Some(checksum(bytes));
            }
        } else {
            for block in touched {
                *self.checksum_of(block) = None;
            }
        }
        self.file.write(offset, data)
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        self.file.set_len(length)?;
        self.checksums.lock().truncate((length / BLOCK as u64) as usize);
        Ok(())
    }

    /// Empties a damaged file while it is still locked, so that whoever opens it next begins afresh.
    fn close(&self) -> Result<(), BackendError> {
        let emptied = if self.damage.get().is_some() { self.file.set_len(0) } else { Ok(()) };
        self.file.close().and(emptied)
    }

    fn len(&self) -> Result<u64, BackendError> {
        self.file.len()
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.file.sync_data()
    }

    fn try_lock_range(&self, start: Bound<u64>, end: Bound<u64>) -> Result<bool, BackendError> {
        self.file.try_lock_range(start, end)
    }

    fn try_lock_shared_range(
        &self,
        start: Bound<u64>,
        end: Bound<u64>,
    ) -> Result<bool, BackendError> {
        self.file.try_lock_shared_range(start, end)
    }

    fn lock_range(&self, start: Bound<u64>, end: Bound<u64>) -> Result<(), BackendError> {
        self.file.lock_range(start, end)
    }

    fn lock_shared_range(&self, start: Bound<u64>, end: Bound<u64>) -> Result<(), BackendError> {
        self.file.lock_shared_range(start, end)
    }

    fn unlock_range(&self, start: Bound<u64>, end: Bound<u64>) -> Result<(), BackendError> {
        self.file.unlock_range(start, end)
    }

    fn query_lock_range(&self, start: Bound<u64>, end: Bound<u64>) -> Result<bool, BackendError> {
        self.file.query_lock_range(start, end)
    }
}
