//! A task's checkpoint, and bringing the local copy of its rows up to it.

use std::collections::BTreeMap;

use sea_streamer_types::{Bytes, Error, ErrorKind, Result, Task, internal::Threads};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::lineage::{Lineage, Stamp};
use crate::{
    checkpoint::{self, RESET_ADVICE},
    topology::{
        event::NO_TIME,
        senders::{Cohort, Watermark},
        state::{Changes, Local},
    },
    wrong,
};

/// It sorts after every other row, so it has the highest version of each commit.
pub(super) const CHECKPOINT: Bytes = Bytes::from_static(b"\xffcheckpoint");
/// Only on the local disk: which state of the table the copy has.
const STAMP: Bytes = Bytes::from_static(b"\xfflineage");

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    pub(super) version: u32,
    #[serde(flatten)]
    pub(super) lineage: Lineage,
    pub(super) time: i64,
    /// Those of the operators before asynchronous calls, if they are ahead.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) times_before_calls: Vec<i64>,
    pub(super) serial: u64,
    /// By `STREAM/SHARD`.
    pub(super) inputs: BTreeMap<String, Place>,
    /// An instance that began with an earlier [generation](super::manifest::Manifest::generation) must keep out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) generation: u64,
    /// It is frozen for a split, and still has the rows that are to move.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) is_undivided: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Checkpoint {
    pub(super) fn to_row(&self) -> String {
        serde_json::json!(self).to_string()
    }
}

/// Where a task stands in one shard.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Place {
    /// As a plain processor's checkpoint. Empty is the shard's beginning.
    pub(super) position: String,
    pub(super) time: i64,
    /// One for each sending task, in a checkpoint that has no cohorts.
    pub(super) senders: Vec<Watermark>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) cohorts: Vec<Cohort>,
}

impl Place {
    pub(super) fn beginning() -> Self {
        Self { position: String::new(), time: NO_TIME, senders: Vec::new(), cohorts: Vec::new() }
    }
}

/// Reads an object whose `version` is 1.
pub(crate) fn from_json<T: DeserializeOwned>(row: &[u8]) -> Result<T> {
    from_json_up_to(row, 1)
}

pub(super) fn from_json_up_to<T: DeserializeOwned>(row: &[u8], latest: u32) -> Result<T> {
    let value = serde_json::from_slice::<serde_json::Value>(row).ok();
    let value = value.filter(|value| (1..=latest).any(|version| value["version"] == version));
    let newer = || {
        Error::new(
            ErrorKind::Unsupported,
            "the application's state has a newer format version; upgrade this program",
        )
    };
    value.and_then(|value| serde_json::from_value(value).ok()).ok_or_else(newer)
}

pub(super) fn stamp(changes: &mut Changes, version: u64, lineage: &Lineage) {
    changes.insert(STAMP, lineage.stamp(version));
}

/// Returns the checkpoint and its version, if the task has ever committed. `count` is told how many rows
/// each page has. It holds about `memory` bytes of them at a time.
pub(super) async fn restore(
    task: &mut Task,
    local: &Local,
    threads: &Threads,
    memory: usize,
    count: impl Fn(u64) + Copy,
) -> Result<Option<(Checkpoint, u64)>> {
    let copy = local.clone();
    let known = threads.run(move || copy.snapshot()?.read(&STAMP, Stamp::parse)).await?.flatten();
    let mut found = None;
    if let Some(stamp) = known
        && stamp.version >= task.horizon().await?
    {
        // Starting at the copy's own checkpoint shows whether it is a copy of this table at all.
        found =
            replay(task, local, threads, memory, stamp.version.saturating_sub(1), count).await?;
        found.take_if(|(checkpoint, version)| !checkpoint.lineage.descends_from(&stamp, *version));
    }
    if found.is_none() {
        let copy = local.clone();
        threads.run(move || copy.wipe()).await?;
        found = replay(task, local, threads, memory, 0, count).await?;
    }
    let Some((checkpoint, version)) = found else { return Ok(None) };
    // This fails if the server has gone back between two pages, which are then of different tables.
    task.begin().commit().await?;
    let (copy, mut changes) = (local.clone(), Changes::new());
    stamp(&mut changes, version, &checkpoint.lineage);
    threads.run(move || copy.apply(&changes)).await.map(|()| Some((checkpoint, version)))
}

/// Rows end to end, so that many fit.
#[derive(Default)]
struct Gathered {
    bytes: Vec<u8>,
    /// Where each begins, its key's length, and its value's unless it is deleted.
    rows: Vec<(usize, u32, Option<u32>)>,
}

impl Gathered {
    fn push(&mut self, key: &[u8], value: Option<&[u8]>) {
        self.rows.push((self.bytes.len(), key.len() as u32, value.map(|value| value.len() as u32)));
        self.bytes.extend_from_slice(key);
        self.bytes.extend_from_slice(value.unwrap_or_default());
    }

    fn size(&self) -> usize {
        self.bytes.len() + size_of_val(&self.rows[..])
    }

    /// Of one key's rows, the later comes later.
    fn sorted(&mut self) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
        let bytes = &self.bytes;
        let part = |start: usize, length: u32| &bytes[start..][..length as usize];
        self.rows.sort_unstable_by_key(|&(start, key, _)| (part(start, key), start));
        self.rows.iter().map(move |&(start, key, value)| {
            (part(start, key), value.map(|value| part(start + key as usize, value)))
        })
    }
}

/// Copies the rows after `version`, and returns the last checkpoint among them with its version.
async fn replay(
    task: &mut Task,
    local: &Local,
    threads: &Threads,
    memory: usize,
    mut version: u64,
    count: impl Fn(u64),
) -> Result<Option<(Checkpoint, u64)>> {
    let (mut last, mut is_a_processors) = (None, false);
    // The disk takes many rows in the order of their keys for far less than it takes a page at a time.
    let (mut gathered, mut is_last) = (Gathered::default(), false);
    while !is_last {
        let page = task.rows_after(version).await?;
        is_last = page.is_empty();
        count(page.len() as u64);
        for row in page {
            version = row.version;
            if row.key == CHECKPOINT {
                last = row
                    .value
                    .map(|value| from_json(&value).map(|checkpoint| (checkpoint, version)))
                    .transpose()?;
            } else if row.key == checkpoint::KEY {
                is_a_processors = row.value.is_some();
            } else {
                gathered.push(&row.key, row.value.as_deref());
            }
        }
        if !gathered.rows.is_empty() && (is_last || gathered.size() >= memory) {
            let (copy, mut gathered) = (local.clone(), std::mem::take(&mut gathered));
            // Until the last page, the copy is no state that the table has ever had.
            gathered.push(&STAMP, None);
            threads.run(move || copy.write(gathered.sorted())).await?;
        }
    }
    match is_a_processors {
        true => Err(wrong(format!(
            "the group is that of a plain processor; {RESET_ADVICE}, or use another group"
        ))),
        false => Ok(last),
    }
}
