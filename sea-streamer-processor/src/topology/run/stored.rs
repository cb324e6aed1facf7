//! An application's state as its server has it, for an operator.

use std::{collections::BTreeMap, fmt, sync::Arc};

use sea_streamer_socket::SeaStreamer;
use sea_streamer_types::{
    Error, ErrorKind, Result, Streamer, Task, TaskOptions, Timestamp, backend::off_runtime,
    shard_for_key,
};
use serde_json::{Value, json};

use super::{
    contents::{Pages, TASKS_AT_ONCE, open_all, task_names},
    manifest::{Manifest, Manifests, store_part},
    restore::Checkpoint,
};
use crate::topology::{
    Window,
    query::no_such_store,
    state::{
        Disk, Local, Store, Tag, is_value, key_in, read_ordered, somes, split_key, split_store,
        unpack_counts, value,
    },
};

const CACHE_BYTES: usize = 16 << 20;

/// The state that an application has committed, read from its server without the topology. Reading it
/// disturbs no running instance.
///
/// # Errors
/// Each method fails with [`ErrorKind::NotFound`] if the group has no state there, or with the server's error.
///
/// # Cancel safety
/// Safe. An import that is cancelled has to be done again.
pub struct StoredState(pub(super) Manifests);

/// One of the [`stores`](StoredState::stores).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoreInfo {
    /// What the program calls it.
    pub name: String,
    /// Its operator, in words.
    pub kind: String,
    /// That of its values' type.
    pub version: u32,
    /// False if the topology that started last does not have it.
    pub is_current: bool,
    /// How many tasks it is divided among.
    pub tasks: u32,
    /// Its values, without timers.
    pub rows: u64,
    /// Their size, with their keys.
    pub bytes: u64,
}

/// A value that [`get`](StoredState::get) has found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredValue {
    /// The window that it is the result of.
    pub window: Option<Window>,
    /// Its event time.
    pub timestamp: Timestamp,
    /// The version of its type that it was written with.
    pub version: u32,
    /// The value as JSON. Bytes are an array of numbers.
    pub json: String,
}

/// A task's rows on a temporary disk, so that only each key's last one counts, whatever their number.
pub(super) struct TaskCopy {
    pub(super) local: Local,
    pub(super) checkpoint: Option<Checkpoint>,
    pub(super) version: u64,
}

impl TaskCopy {
    pub(super) async fn disk() -> Result<Arc<Disk>> {
        off_runtime(|| Disk::temporary(CACHE_BYTES)).await
    }

    /// It takes the place of the last copy on that disk.
    pub(super) async fn of(task: &mut Task, disk: &Arc<Disk>) -> Result<Self> {
        let (local, mut pages) = (disk.claim("copy").await, Pages::of(task));
        let copy = local.clone();
        off_runtime(move || copy.wipe()).await?;
        while let Some(rows) = pages.next().await? {
            let copy = local.clone();
            off_runtime(move || copy.apply(rows.iter().map(|(key, value)| (key, value)))).await?;
        }
        Ok(Self {
            local,
            checkpoint: pages.checkpoint.map(|(checkpoint, _)| checkpoint),
            version: pages.version,
        })
    }
}

impl StoredState {
    /// `server` has the state. In a Redis cluster, its URL must name one of the application's outputs.
    pub fn new(server: &SeaStreamer, group: &str) -> Self {
        Self(Manifests::new(server, group, TaskOptions::new()))
    }

    pub(super) async fn manifest(&self) -> Result<Manifest> {
        let Manifests { server, group, .. } = &self.0;
        let (kind, problem) = match self.0.read().await? {
            None => (ErrorKind::NotFound, "has no topology's state here"),
            Some(it) if it.is_being_reset => {
                (ErrorKind::NotFound, "is being reset or imported, or that was interrupted")
            }
            Some(it) if it.is_being_split() => {
                (ErrorKind::Unavailable, "is splitting its tasks; let it finish")
            }
            Some(manifest) => return Ok(manifest),
        };
        Err(Error::new(kind, format!("group {group:?} {problem}")).with_server(server.server()))
    }

    /// All stores but global tables, which are not kept. It reads the whole state.
    pub async fn stores(&self) -> Result<Vec<StoreInfo>> {
        let (manifest, disk) = (self.manifest().await?, TaskCopy::disk().await?);
        let (session, mut sizes) =
            (self.0.session().read_only(), BTreeMap::<String, (u64, u64)>::new());
        for names in manifest.tasks.chunks(TASKS_AT_ONCE) {
            for mut task in open_all(&session, names).await? {
                let TaskCopy { local, .. } = TaskCopy::of(&mut task, &disk).await?;
                sizes = off_runtime(move || {
                    local.snapshot()?.scan(b"", b"\xfe", |key, value| {
                        if let Some((store, _)) =
                            split_store(key).filter(|(_, name)| is_value(name))
                        {
                            let (rows, bytes) = sizes.entry(store.to_owned()).or_default();
                            (*rows, *bytes) =
                                (*rows + 1, *bytes + (key.len() + value.len()) as u64);
                        }
                        true
                    })?;
                    Ok(sizes)
                })
                .await?;
            }
        }
        let stores = manifest
            .stores()
            .filter(|it| !manifest.purged.contains(it.name) || sizes.contains_key(it.name));
        let infos = stores.map(|store| {
            let (values, (rows, bytes)) = (
                manifest.values.get(store.name),
                sizes.get(store.name).copied().unwrap_or_default(),
            );
            StoreInfo {
                name: values.and_then(|it| it.called.clone()).unwrap_or(store.name.to_owned()),
                kind: store.label.to_owned(),
                version: values.map_or(1, |it| it.version.into()),
                is_current: manifest.first.is_none()
                    || manifest.current.contains(&store_part(store.name)),
                tasks: store.tasks,
                rows,
                bytes,
            }
        });
        Ok(infos.collect())
    }

    /// A key's value in a table or a step, its open windows, or its records that wait in a join.
    pub async fn get(&self, store: &str, key: &[u8]) -> Result<Vec<StoredValue>> {
        let manifest = self.manifest().await?;
        let renamed = manifest.values.iter().find(|(_, it)| it.called.as_deref() == Some(store));
        let name = renamed.map_or(store, |(name, _)| name);
        let part =
            manifest.stores().find(|it| it.name == name).ok_or_else(|| no_such_store(store))?;
        let task = &task_names(part.lead, part.tasks)[shard_for_key(key, part.tasks) as usize];
        let mut task = self.0.session().read_only().open_task(task).await?;
        let (mut pages, mut found, store) =
            (Pages::of(&mut task), BTreeMap::new(), Store::new(name));
        while let Some(rows) = pages.next().await? {
            found.extend(rows.into_iter().filter(|(row, _)| {
                matches!(split_store(row), Some((of, own)) if of == name && is_value(own) && key_in(own, false) == key)
            }));
        }
        let live = found.iter().filter_map(|(key, row)| Some((store.name_in(key), row.as_ref()?)));
        let mut values = Vec::new();
        for (own, row) in live {
            if own.first() == Some(&(Tag::Packed as u8)) {
                for (window, row) in unpack_counts(name, row)? {
                    values.push(show(Some(window), &row)?);
                }
            } else {
                values.push(show(matches!(own, [b'w' | b'z', ..]).then(|| split_key(own).1), row)?);
            }
        }
        values.sort_by_key(|value| value.window);
        Ok(values)
    }
}

fn show(window: Option<Window>, row: &[u8]) -> Result<StoredValue> {
    // A versioned table's deletion has no value, and is shown as nil.
    let (version, mut packed) =
        value::split(row.get(8..).filter(|it| !it.is_empty()).unwrap_or(&[0xc0]));
    let damaged = |cause| Error::new(ErrorKind::InvalidData, "a row is damaged").with_source(cause);
    Ok(StoredValue {
        window,
        timestamp: Timestamp::from_millis(read_ordered(row)),
        version: version.into(),
        json: to_json(rmpv::decode::read_value_with_max_depth(&mut packed, 256).map_err(damaged)?)
            .to_string(),
    })
}

fn to_json(value: rmpv::Value) -> Value {
    use rmpv::Value::*;
    match value {
        Nil | Ext(somes::EXTENSION, _) => Value::Null,
        Boolean(truth) => truth.into(),
        Integer(number) => number.as_i64().map_or_else(|| json!(number.as_u64()), Value::from),
        F32(number) => number.into(),
        F64(number) => number.into(),
        String(text) => text.as_str().map_or_else(|| text.as_bytes().into(), Value::from),
        Binary(bytes) | Ext(_, bytes) => bytes.into(),
        Array(items) => items.into_iter().map(to_json).collect(),
        Map(entries) => {
            let entry = |(key, value)| match to_json(key) {
                Value::String(key) => (key, to_json(value)),
                key => (key.to_string(), to_json(value)),
            };
            Value::Object(entries.into_iter().map(entry).collect())
        }
    }
}

impl fmt::Debug for StoredState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "StoredState({:?} on {})", self.0.group, self.0.server.server())
    }
}
