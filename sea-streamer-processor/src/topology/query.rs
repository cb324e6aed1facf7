//! Reading stores from outside the topology.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
    sync::Arc,
};

use parking_lot::Mutex;
use sea_streamer_types::{
    Bytes, Error, ErrorKind, IntoKey, Result, Timestamp, backend::off_runtime, shard_for_key,
};

use super::{
    Data, Window,
    graph::Graph,
    location::{Location, Owners},
    state::{Disk, Rows, Store, Tag, split_key, unpack_counts},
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
        let (start, end) = store.times(tag, key, first, last);
        for (row, result) in rows.scan(&start, &end, usize::MAX)? {
            found.push((split_key(store.name_in(&row)).1, store.decode(&result)?.0));
        }
    }
    let packed = store.with_tail(Tag::Packed, key, b"");
    let packed = rows.read(&packed, |row| unpack_counts(store.name(), row))?.transpose()?;
    for (window, row) in packed.into_iter().flatten() {
        if (first..=last).contains(&window.start) {
            found.push((window, store.decode(&row)?.0));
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
    pub(super) stores: HashMap<String, Arc<Division>>,
    /// The tasks that are up to date here.
    pub(super) shown: HashSet<String>,
    /// Those that this instance runs, whether or not they are.
    pub(super) held: HashSet<String>,
}

/// The tasks that a store is divided among.
pub(super) struct Division {
    /// In the order of their shards.
    pub(super) tasks: Vec<String>,
    /// Absent if this instance runs them all.
    pub(super) owners: Option<Owners>,
}

impl Division {
    fn shards_of(&self, key: Option<&[u8]>) -> Range<usize> {
        let shard = key.map(|key| shard_for_key(key, self.tasks.len() as u32) as usize);
        shard.map_or(0..self.tasks.len(), |shard| shard..shard + 1)
    }
}

/// The shards of a store that a query is about.
struct Found {
    store: Store,
    disk: Arc<Disk>,
    division: Arc<Division>,
    /// Each with its location, if this instance knows that by itself.
    shards: Vec<(usize, Option<Location>)>,
}

impl Found {
    async fn locations(&self) -> Result<Vec<Location>> {
        let is_wanted = self.shards.iter().any(|(_, known)| known.is_none());
        let others = match self.division.owners.as_ref().filter(|_| is_wanted) {
            Some(owners) => Some(owners.locations().await?),
            None => None,
        };
        let ask = |shard: usize| {
            others.as_ref().map_or(Location::Restoring, |others| others[shard].clone())
        };
        Ok(self
            .shards
            .iter()
            .map(|(shard, known)| known.clone().unwrap_or_else(|| ask(*shard)))
            .collect())
    }
}

/// Reads the committed state of a running [`Application`](super::Application). Cheap to clone.
///
/// # Errors
/// Each method fails with [`ErrorKind::NotFound`] if there is no such store, with
/// [`ErrorKind::InvalidData`] if its values have another type, and with [`ErrorKind::Unavailable`] if
/// the application is not running, or does not have the key's shard. That error's [cause](Error::cause_as) is the
/// shard's [`Location`], unless the server cannot be asked for it.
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

    /// Where `key` of a store can be queried. What it says of other instances may be half a second old.
    pub async fn locate(&self, store: &str, key: impl IntoKey) -> Result<Location> {
        let found = self.find(store, Some(&key.into_key()?))?;
        Ok(found.locations().await?.pop().unwrap_or(Location::Unassigned))
    }

    /// Where each of a store's shards can be queried, for a query that has to go to all instances.
    pub async fn locate_all(&self, store: &str) -> Result<Vec<Location>> {
        self.find(store, None)?.locations().await
    }

    /// Asks the task of `key`, or else all that are here.
    async fn read<T: Send + 'static>(
        &self,
        name: &str,
        key: Option<Vec<u8>>,
        ask: impl Fn(&Rows, &Store) -> Result<T> + Send + 'static,
    ) -> Result<Vec<T>> {
        let found = self.find(name, key.as_deref())?;
        let here = found.shards.iter().filter(|(_, known)| *known == Some(Location::Here));
        let here: Vec<_> = here.map(|(shard, _)| found.division.tasks[*shard].clone()).collect();
        if here.is_empty() {
            return Err(absence(name, &found).await);
        }
        let Found { store, disk, .. } = found;
        off_runtime(move || {
            here.iter().map(|task| ask(&Rows::over(disk.snapshot(task)?), &store)).collect()
        })
        .await
    }

    fn find(&self, store: &str, key: Option<&[u8]>) -> Result<Found> {
        let holdings = self.0.lock();
        let holdings = holdings
            .as_ref()
            .ok_or_else(|| Error::new(ErrorKind::Unavailable, "the application is not running"))?;
        let found =
            holdings.graph.store(store).and_then(|it| Some((it, holdings.stores.get(it.name())?)));
        let (kept, division) = found.ok_or_else(|| no_such_store(store))?;
        let locate = |shard: usize| match &division.tasks[shard] {
            task if holdings.shown.contains(task) => (shard, Some(Location::Here)),
            task => (shard, holdings.held.contains(task).then_some(Location::Restoring)),
        };
        let shards = division.shards_of(key).map(locate).collect();
        Ok(Found {
            store: kept.clone(),
            disk: holdings.disk.clone(),
            division: division.clone(),
            shards,
        })
    }

    /// Shows a task's rows until the result is dropped.
    pub(super) fn show(&self, task: &str) -> Listed {
        self.list(task, |holdings| &mut holdings.shown)
    }

    /// Says that a task is this instance's until the result is dropped.
    pub(super) fn hold(&self, task: &str) -> Listed {
        self.list(task, |holdings| &mut holdings.held)
    }

    fn list(&self, task: &str, list: fn(&mut Holdings) -> &mut HashSet<String>) -> Listed {
        self.0.lock().iter_mut().for_each(|holdings| _ = list(holdings).insert(task.to_owned()));
        Listed { reader: self.clone(), task: task.to_owned(), list }
    }
}

async fn absence(store: &str, found: &Found) -> Error {
    let unavailable = |problem| Error::new(ErrorKind::Unavailable, problem);
    let locations = match found.locations().await {
        Ok(locations) => locations,
        Err(cause) => {
            return unavailable(format!("that part of {store:?} is not on this instance"))
                .with_source(cause);
        }
    };
    let place = locations.iter().position(|it| *it == Location::Restoring).unwrap_or(0);
    let (shard, location) = (found.shards[place].0, locations[place].clone());
    unavailable(format!("shard {shard} of {store:?} {location}")).with_typed_cause(location)
}

pub(super) struct Listed {
    reader: StateReader,
    task: String,
    list: fn(&mut Holdings) -> &mut HashSet<String>,
}

impl Drop for Listed {
    fn drop(&mut self) {
        self.reader
            .0
            .lock()
            .iter_mut()
            .for_each(|holdings| _ = (self.list)(holdings).remove(&self.task));
    }
}

impl std::fmt::Debug for StateReader {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("StateReader").finish_non_exhaustive()
    }
}
