//! Reading stores from outside the topology.

use std::{collections::HashMap, ops::Range, sync::Arc};

use parking_lot::Mutex;
use sea_streamer_types::{
    Bytes, Error, ErrorKind, IntoKey, Result, Timestamp, backend::off_runtime, shard_for_key,
};

use super::{
    Data, Window,
    graph::Graph,
    state::{Disk, Rows, Store, Tag, split_key},
};

pub(super) fn get<V: Data>(rows: &Rows, store: &Store, key: &[u8]) -> Result<Option<V>> {
    Ok(store.get(rows, &store.row(key))?.map(|(value, _)| value))
}

pub(super) fn range<V: Data>(
    rows: &Rows,
    store: &Store,
    from: &[u8],
    to: Option<&[u8]>,
    limit: usize,
) -> Result<Vec<(Bytes, V)>> {
    let end = to.map_or_else(|| store.whole(b"l"), |to| store.row(to));
    let (found, skip) = (rows.scan(&store.row(from), &end, limit)?, store.row(b"").len());
    found.into_iter().map(|(key, row)| Ok((key.slice(skip..), store.decode(&row)?.0))).collect()
}

pub(super) fn windows<V: Data>(
    rows: &Rows,
    store: &Store,
    key: &[u8],
    starts: Range<Timestamp>,
) -> Result<Vec<(Window, V)>> {
    let (first, last) = (starts.start.as_millis(), starts.end.as_millis().saturating_sub(1));
    let mut found = Vec::new();
    for tag in [Tag::Closed, Tag::Window] {
        for (row, result) in store.between(rows, tag, key, first, last)? {
            found.push((split_key(store.name_in(&row)).1, store.decode(&result)?.0));
        }
    }
    found.sort_by_key(|(window, _)| *window);
    Ok(found)
}

pub(super) fn no_such_store(name: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("the topology has no store {name:?}"))
}

/// What a running application holds.
pub(super) struct Holdings {
    pub(super) disk: Arc<Disk>,
    pub(super) graph: Arc<Graph>,
    /// The tasks that each store is divided among, in the order of their shards.
    pub(super) stores: HashMap<String, Vec<String>>,
    /// The tasks that are up to date here.
    pub(super) tasks: std::collections::HashSet<String>,
}

/// Reads the committed state of a running [`Application`](super::Application). Cheap to clone.
///
/// # Errors
/// Each method fails with [`ErrorKind::NotFound`] if there is no such store, with
/// [`ErrorKind::InvalidData`] if its values have another type, and with [`ErrorKind::Unavailable`] if
/// the application is not running, or the key's shard is being restored or is on another instance.
///
/// # Cancel safety
/// Safe: they only read.
#[derive(Clone, Default)]
pub struct StateReader(pub(super) Arc<Mutex<Option<Holdings>>>);

impl StateReader {
    /// The value for `key` in a table, or the key's state in a step.
    pub async fn get<V: Data>(&self, store: &str, key: impl AsRef<[u8]>) -> Result<Option<V>> {
        let key = key.as_ref().to_vec();
        let found =
            self.read(store, Some(key.clone()), move |rows, store| get(rows, store, &key)).await?;
        Ok(found.into_iter().flatten().next())
    }

    /// Like [`get`](Self::get), for a number, a tuple or any other [`IntoKey`].
    pub async fn get_by<V: Data>(&self, store: &str, key: impl IntoKey) -> Result<Option<V>> {
        self.get(store, key.into_key()?).await
    }

    /// Up to `limit` rows in the order of their keys' bytes, from `from` to before `to`. It covers only
    /// the shards that this instance has.
    pub async fn range<V: Data>(
        &self,
        store: &str,
        from: &[u8],
        to: Option<&[u8]>,
        limit: usize,
    ) -> Result<Vec<(Bytes, V)>> {
        let (from, to) = (from.to_vec(), to.map(<[u8]>::to_vec));
        let found = self
            .read(store, None, move |rows, store| range(rows, store, &from, to.as_deref(), limit))
            .await?;
        let mut rows: Vec<_> = found.into_iter().flatten().collect();
        rows.sort_by(|a, b| a.0.cmp(&b.0));
        rows.truncate(limit);
        Ok(rows)
    }

    /// The windows of `key` that start within `starts`, in order: the open ones, and any that are [retained](super::Windows::retain).
    pub async fn windows<V: Data>(
        &self,
        store: &str,
        key: impl AsRef<[u8]>,
        starts: Range<Timestamp>,
    ) -> Result<Vec<(Window, V)>> {
        let key = key.as_ref().to_vec();
        let found = self
            .read(store, Some(key.clone()), move |rows, store| {
                windows(rows, store, &key, starts.clone())
            })
            .await?;
        Ok(found.into_iter().flatten().collect())
    }

    /// Like [`windows`](Self::windows), for any [`IntoKey`].
    pub async fn windows_by<V: Data>(
        &self,
        store: &str,
        key: impl IntoKey,
        starts: Range<Timestamp>,
    ) -> Result<Vec<(Window, V)>> {
        self.windows(store, key.into_key()?, starts).await
    }

    /// Asks the task of `key`, or else all that are here.
    async fn read<T: Send + 'static>(
        &self,
        name: &str,
        key: Option<Vec<u8>>,
        ask: impl Fn(&Rows, &Store) -> Result<T> + Send + 'static,
    ) -> Result<Vec<T>> {
        let (store, disk, tasks) = self.find(name, key.as_deref())?;
        off_runtime(move || {
            tasks.iter().map(|task| ask(&Rows::over(disk.snapshot(task)?), &store)).collect()
        })
        .await
    }

    fn find(&self, store: &str, key: Option<&[u8]>) -> Result<(Store, Arc<Disk>, Vec<String>)> {
        let holdings = self.0.lock();
        let holdings = holdings
            .as_ref()
            .ok_or_else(|| Error::new(ErrorKind::Unavailable, "the application is not running"))?;
        let found =
            holdings.graph.store(store).and_then(|it| Some((it, holdings.stores.get(it.name())?)));
        let (kept, all) = found.ok_or_else(|| no_such_store(store))?;
        let shard = key.map(|key| shard_for_key(key, all.len() as u32) as usize);
        let wanted = shard.map_or(&all[..], |shard| &all[shard..=shard]);
        let here: Vec<_> =
            wanted.iter().filter(|task| holdings.tasks.contains(*task)).cloned().collect();
        if here.is_empty() {
            let what = shard.map_or("every shard".to_owned(), |shard| format!("shard {shard}"));
            let message =
                format!("{what} of {store:?} is being restored, or is on another instance");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        Ok((kept.clone(), holdings.disk.clone(), here))
    }

    /// Shows a task's rows until the result is dropped.
    pub(super) fn show(&self, task: &str) -> Shown {
        self.0.lock().iter_mut().for_each(|holdings| _ = holdings.tasks.insert(task.to_owned()));
        Shown(self.clone(), task.to_owned())
    }
}

pub(super) struct Shown(StateReader, String);

impl Drop for Shown {
    fn drop(&mut self) {
        self.0.0.lock().iter_mut().for_each(|holdings| _ = holdings.tasks.remove(&self.1));
    }
}

impl std::fmt::Debug for StateReader {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("StateReader").finish_non_exhaustive()
    }
}
