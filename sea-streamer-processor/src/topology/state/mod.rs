//! A task's rows: their keys, the changes that await a commit, and the copy on the local disk.

mod checked_file;
#[cfg(test)]
mod damage_tests;
mod disk;
mod packed;
mod rows;
pub(super) mod somes;
mod store;
pub(super) mod value;

pub(super) use disk::{Disk, Local, Snapshot};
pub(super) use packed::{PackedCount, unpack_counts};
pub(super) use rows::{Batch, Changes, Row, Rows};
pub(super) use store::{
    Clock, RowKey, Store, Tag, after, beyond, is_value, key_in, ordered, read_ordered, split_key,
    split_store, split_tail,
};
