//! What an application's state was written by. It is the one row of the task `topology`, as JSON.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use sea_streamer_socket::SeaStreamer;
use sea_streamer_types::{
    Error, ErrorKind, Position, Result, Sequence, ShardId, StreamName, Streamer, Task, TaskOptions,
    backend::Backend,
    internal::{Backoff, Session},
};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{catalog::Catalog, restore::from_json_up_to, split::Growth};
use crate::{scan::message_at, tables::clear_tables, topology::graph::STEP, wrong};

pub(super) const NAME: &str = "topology";
pub(super) const VERSION: u32 = 2;
pub(super) const PATIENCE: Duration = Duration::from_secs(60);
const REMEMBERED_SKIPS: usize = 100;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Manifest {
    pub(super) version: u32,
    /// Each store and each stream that any topology has had, and how its rows or positions are laid out.
    /// The wording is a stored format.
    pub(super) parts: BTreeMap<String, String>,
    pub(super) tasks: Vec<String>,
    pub(super) repartitions: Vec<String>,
    /// Or imported.
    pub(super) is_being_reset: bool,
    /// The parts of the topology that started last.
    pub(super) current: BTreeSet<String>,
    /// A hash of the parts' names for each topology that has run.
    pub(super) history: Vec<u64>,
    /// By the names in a catalog.
    pub(super) values: BTreeMap<String, Values>,
    /// That of a task that has no row for it.
    pub(super) first: Option<Catalog>,
    pub(super) purged: BTreeSet<String>,
    /// The stream, shard and sequence of the messages to step over.
    pub(super) skips: Vec<(String, u32, String)>,
    /// Rises when the tasks are divided anew. A task's checkpoint keeps out the instances of earlier ones.
    pub(super) generation: u64,
    pub(super) growth: Option<Growth>,
    pub(super) has_grown: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Values {
    pub(super) version: u8,
    /// Of the type that they were last seen to fit.
    pub(super) fingerprint: u64,
    /// What the program calls the store, if it has renamed it.
    pub(super) called: Option<String>,
}

/// A store, as the parts describe it.
pub(super) struct StorePart<'a> {
    pub(super) name: &'a str,
    pub(super) label: &'a str,
    pub(super) lead: &'a str,
    pub(super) tasks: u32,
}

pub(super) fn stream_part(stream: &str) -> String {
    format!("stream {stream:?}")
}

pub(super) fn store_part(store: &str) -> String {
    format!("store {store:?}")
}

pub(super) fn tasks_of(tasks: u32, lead: &str) -> String {
    format!("{tasks} task(s) of {lead:?}")
}

impl Manifest {
    pub(super) fn shards_of(&self, stream: &str) -> Option<u32> {
        self.parts
            .get(&stream_part(stream))?
            .split(' ')
            .next()?
            .parse()
            .ok()
            .filter(|shards| *shards > 0)
    }

    /// The streams that tasks are named after.
    pub(super) fn leads(&self) -> impl Iterator<Item = &str> {
        self.tasks.iter().filter_map(|task| task.strip_suffix("/0"))
    }

    /// The stage that a part is in: its lead, and its number of tasks.
    pub(super) fn stage_of(&self, part: &str) -> Option<(&str, u32)> {
        let layout = self.parts.get(part)?;
        let tasks = layout.split_once(" task(s) of ")?.0.rsplit(' ').next()?.parse().ok()?;
        let lead = self.leads().find(|lead| layout.ends_with(&tasks_of(tasks, lead)))?;
        (tasks > 0).then_some((lead, tasks))
    }

    pub(super) fn stores(&self) -> impl Iterator<Item = StorePart<'_>> {
        self.parts.iter().filter_map(|(part, layout)| {
            let name = part.strip_prefix("store \"")?.strip_suffix('"')?;
            let ((lead, tasks), label) = (self.stage_of(part)?, layout.split_once(", in ")?.0);
            Some(StorePart { name, label, lead, tasks })
        })
    }

    pub(super) fn steps(&self) -> BTreeSet<&str> {
        self.stores().filter(|store| store.label == STEP).map(|store| store.name).collect()
    }

    pub(super) fn skips(&self) -> Vec<(ShardId, Sequence)> {
        let parse = |(stream, index, sequence): &(String, u32, String)| {
            Some((ShardId::new(stream, *index), sequence.parse().ok()?))
        };
        self.skips.iter().filter_map(parse).collect()
    }

    pub(super) fn is_being_split(&self) -> bool {
        self.growth.as_ref().is_some_and(|growth| growth.split.is_some())
    }

    async fn read(task: &mut Task) -> Result<Option<Self>> {
        task.table()
            .await?
            .get(NAME.as_bytes())
            .map(|row| from_json_up_to(row, VERSION))
            .transpose()
    }
}

/// Instances that change the manifest at the same time fence each other.
pub(super) fn may_pass(error: &Error) -> bool {
    error.is_retryable() || matches!(error.kind(), ErrorKind::Fenced | ErrorKind::OutcomeUnknown)
}

/// One application's place on the server that has its state.
pub(super) struct Manifests {
    pub(super) server: SeaStreamer,
    pub(super) group: String,
    pub(super) options: TaskOptions,
    /// Locked for each change.
    writing: tokio::sync::Mutex<Session>,
}

impl Manifests {
    pub(super) fn new(server: &SeaStreamer, group: &str, options: TaskOptions) -> Self {
        let writing = Session::new(server.backend(), group, options.clone()).into();
        Self { server: server.clone(), group: group.to_owned(), options, writing }
    }

    pub(super) fn session(&self) -> Session {
        Session::new(self.server.backend(), &self.group, self.options.clone())
    }

    /// Disturbs nobody.
    pub(super) async fn read(&self) -> Result<Option<Manifest>> {
        Manifest::read(&mut self.session().read_only().open_task(NAME).await?).await
    }

    /// Changes it, unless somebody else does meanwhile. Then `change` is called again, as it is when a
    /// commit is in doubt.
    pub(super) async fn update<T>(
        &self,
        mut change: impl FnMut(&mut Option<Manifest>) -> Result<T>,
    ) -> Result<T> {
        let (session, started) = (self.writing.lock().await, Instant::now());
        let mut backoff = Backoff::new("recording the topology");
        loop {
            let attempt = async {
                let mut task = session.open_task(NAME).await?;
                let stored = Manifest::read(&mut task).await?;
                let mut manifest = stored.clone();
                let result = change(&mut manifest)?;
                if manifest != stored {
                    let mut transaction = task.begin();
                    match manifest {
                        Some(manifest) => {
                            transaction.put(NAME, serde_json::json!(manifest).to_string())?
                        }
                        None => transaction.delete(NAME)?,
                    }
                    transaction.commit().await?;
                }
                Result::Ok(result)
            };
            match attempt.await {
                Err(error) if !may_pass(&error) || started.elapsed() >= PATIENCE => {
                    return Err(error);
                }
                // Instances that start together are no trouble to speak of.
                Err(error) if error.kind() == ErrorKind::Fenced => {
                    tokio::time::sleep(Duration::from_millis(fastrand::u64(10..200))).await;
                }
                Err(error) => backoff.pause_after(&error).await,
                done => return done,
            }
        }
    }

    /// Deletes the tasks' rows, and then the streams.
    pub(super) async fn delete(&self, tasks: Vec<String>, streams: &[String]) -> Result<()> {
        clear_tables(&self.server, &self.group, tasks, &self.options).await?;
        for stream in streams {
            match self.server.delete_stream(stream).await {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    /// Returns whether there was any state.
    pub(super) async fn reset(&self) -> Result<bool> {
        let mark = |stored: &mut Option<Manifest>| {
            stored.iter_mut().for_each(|manifest| manifest.is_being_reset = true);
            Ok(stored.clone())
        };
        let Some(manifest) = self.update(mark).await? else { return Ok(false) };
        self.delete(manifest.tasks, &manifest.repartitions).await?;
        self.update(|stored| Ok(stored.take())).await.map(|_| true)
    }

    /// Makes sure that a repartitioning has at least so many shards.
    pub(super) async fn ensure_repartition(&self, stream: &StreamName, shards: u32) -> Result<()> {
        let backend = self.server.backend();
        let problem = "the server cannot create a stream for a repartitioning";
        let admin = backend
            .admin()
            .ok_or_else(|| backend.address().error(ErrorKind::Unsupported, problem))?;
        admin
            .ensure_repartition_stream(stream, shards)
            .await
            .map_err(|error| error.with_stream(stream))
    }
}

/// Whether a topology has run under this name with its state on `server`.
pub(crate) async fn has_state(
    server: &SeaStreamer,
    group: &str,
    options: &TaskOptions,
) -> Result<bool> {
    Ok(Manifests::new(server, group, options.clone()).read().await?.is_some())
}

/// Deletes an application's state and repartitioning streams. Returns whether it had any.
pub(crate) async fn reset(
    server: &SeaStreamer,
    group: &str,
    options: &TaskOptions,
) -> Result<bool> {
    Manifests::new(server, group, options.clone()).reset().await
}

/// Has a topology step over a message of `input` from its next start. Returns false if there is no topology.
pub(crate) async fn skip(
    server: &SeaStreamer,
    group: &str,
    options: &TaskOptions,
    input: &dyn Backend,
    shard: &ShardId,
    sequence: Sequence,
) -> Result<bool> {
    let manifests = Manifests::new(server, group, options.clone());
    let Some(manifest) = manifests.read().await? else { return Ok(false) };
    if manifest.shards_of(shard.stream()).is_none_or(|shards| shard.index() >= shards) {
        return Err(wrong(format!("group {group:?} does not read {shard}")));
    }
    // A mistyped sequence must not lie in wait for a good message. A trimmed one may be in a repartitioning.
    let shards = std::slice::from_ref(shard);
    let at = input.locate(shards, Position::Sequence(sequence)).await?.pop();
    let first = input.locate(shards, Position::Earliest).await?.pop();
    if let Some((at, _)) = at.zip(first).filter(|(_, first)| first.next <= sequence)
        && message_at(input, Some(group), shard, at)
            .await?
            .is_none_or(|found| found.sequence() != sequence)
    {
        return Err(Error::new(ErrorKind::NotFound, format!("{shard} has no message {sequence}")));
    }
    let skipped = (shard.stream().to_string(), shard.index(), sequence.to_string());
    let add = |stored: &mut Option<Manifest>| {
        if let Some(Manifest { skips, .. }) =
            stored.as_mut().filter(|it| !it.skips.contains(&skipped))
        {
            skips.push(skipped.clone());
            skips.drain(..skips.len().saturating_sub(REMEMBERED_SKIPS));
        }
        Ok(stored.is_some())
    };
    manifests.update(add).await
}
