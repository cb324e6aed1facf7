//! Group commit: the tasks that become ready while one transaction is under way share the next.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::{sync::oneshot, time::Instant};
use tracing::Instrument;

use super::claim::SharedClaim;
use crate::{
    Error, ErrorKind, Record, Result, Row, ShardId, StreamName,
    backend::{Batch, Committed, Pending, SessionStore, TaskStore, TaskWrite, Writer},
};

/// A server does nothing else during a transaction, so one takes in no more tasks beyond these.
const GROUP_BYTES: usize = 8 << 20;
const GROUP_TASKS: usize = 1024;
/// Every task asks for its streams' shard counts every few seconds, and one answer serves them all.
const SHARD_COUNTS_KEPT_FOR: Duration = Duration::from_secs(1);
const REMEMBERED_STREAMS: usize = 10_000;

/// A stream and its `shards=`, with the count that it was found to have, and when.
type ShardCounts = HashMap<(StreamName, Option<u32>), (u32, Instant)>;

pub(crate) struct Committer {
    store: Arc<dyn SessionStore>,
    queue: Mutex<Queue>,
    shard_counts: tokio::sync::Mutex<ShardCounts>,
}

/// It has one write for each task at most, which that task would otherwise be holding.
#[derive(Default)]
struct Queue {
    waiting: VecDeque<Request>,
    is_being_served: bool,
}

struct Request {
    /// All must hold. The changes are the first one's.
    claims: Vec<SharedClaim>,
    records: Vec<(ShardId, Record)>,
    changes: Vec<(Bytes, Option<Bytes>)>,
    bytes: usize,
    /// The first claim's table version.
    reply: oneshot::Sender<Result<u64>>,
}

/// Opens a task that has the session to itself.
///
/// # Errors
/// Those of [`SessionStore::claim`].
pub async fn open_task_in(store: Arc<dyn SessionStore>, task: &str) -> Result<Box<dyn TaskStore>> {
    Committer::new(store).open_task(task).await.map(|(store, _)| store)
}

impl Committer {
    pub(crate) fn new(store: Arc<dyn SessionStore>) -> Arc<Self> {
        Arc::new(Self { store, queue: Mutex::default(), shard_counts: Default::default() })
    }

    pub(crate) async fn open_task(
        self: &Arc<Self>,
        task: &str,
    ) -> Result<(Box<dyn TaskStore>, SharedClaim)> {
        let claim = SharedClaim::new(task);
        // Made first, so that a claim that is given up half-way is released too.
        let opened =
            SessionTask { committer: self.clone(), claims: vec![claim.clone()], is_holder: true };
        claim.update(Ok(self.store.claim(task, claim.holder()).await?));
        Ok((Box::new(opened), claim))
    }

    /// A store that commits in the name of all these tasks.
    pub(crate) fn joint(
        self: &Arc<Self>,
        first: &SharedClaim,
        others: &[SharedClaim],
    ) -> Box<dyn TaskStore> {
        let claims = std::iter::once(first).chain(others).cloned().collect();
        Box::new(SessionTask { committer: self.clone(), claims, is_holder: false })
    }

    async fn commit(
        self: &Arc<Self>,
        claims: Vec<SharedClaim>,
        records: Vec<(ShardId, Record)>,
        changes: Vec<(Bytes, Option<Bytes>)>,
    ) -> Result<u64> {
        let rows =
            changes.iter().map(|(key, value)| key.len() + value.as_ref().map_or(0, Bytes::len));
        let bytes = records.iter().map(|(_, record)| record.content.footprint()).chain(rows).sum();
        let (reply, answer) = oneshot::channel();
        let was_being_served = {
            let mut queue = self.queue.lock();
            queue.waiting.push_back(Request { claims, records, changes, bytes, reply });
            std::mem::replace(&mut queue.is_being_served, true)
        };
        if !was_being_served {
            // A task of its own, so that a caller who gives up leaves nobody else's commit in doubt.
            tokio::spawn(Serving(Some(self.clone())).run().in_current_span());
        }
        answer.await.unwrap_or_else(|_| Err(no_answer()))
    }

    /// Empty when nothing waits, and then the next commit starts the serving anew.
    fn next_group(&self) -> Vec<Request> {
        let mut queue = self.queue.lock();
        let (mut group, mut bytes) = (Vec::new(), 0);
        let mut holders = HashMap::new();
        while let Some(next) = queue.waiting.front() {
            let is_full = group.len() == GROUP_TASKS || bytes + next.bytes > GROUP_BYTES;
            // A task that has been opened again may be behind a write of its earlier holder.
            let has_another_holder = |claim: &SharedClaim| {
                let earlier = holders.insert(claim.task().to_owned(), claim.clone());
                earlier.is_some_and(|earlier| earlier.holder() != claim.holder())
            };
            if (next.claims.iter().any(has_another_holder) || is_full) && !group.is_empty() {
                break;
            }
            bytes += next.bytes;
            group.extend(queue.waiting.pop_front());
        }
        queue.is_being_served = !group.is_empty();
        group
    }

    /// A group that is refused is halved, until the refusal has reached only the tasks that cause it.
    async fn settle(&self, group: Vec<Request>) {
        let mut groups = vec![group];
        while let Some(group) = groups.pop() {
            let mut group: Vec<_> = group.into_iter().filter_map(refuse_if_spent).collect();
            if group.is_empty() {
                continue;
            }
            let Merged { claims, writes, firsts } = merge(&mut group);
            let error = match self.store.commit(writes).await {
                Ok(committed) if committed.len() == claims.len() => {
                    for (claim, Committed { revision, .. }) in claims.iter().zip(&committed) {
                        claim.update(Ok(*revision));
                    }
                    for (request, first) in group.into_iter().zip(firsts) {
                        _ = request.reply.send(Ok(committed[first].version));
                    }
                    continue;
                }
                Ok(_) => no_answer(),
                Err(error) => error,
            };
            self.shard_counts.lock().await.clear();
            let is_unknown = error.kind() == ErrorKind::OutcomeUnknown;
            if is_unknown || error.kind() == ErrorKind::Fenced && claims.len() == 1 {
                claims.iter().for_each(|claim| claim.update(Err(error.clone())));
            }
            let concerns_all =
                is_unknown || error.is_retryable() && error.kind() != ErrorKind::NotFound;
            if concerns_all || group.len() == 1 {
                for request in group {
                    _ = request.reply.send(Err(error.clone()));
                }
            } else {
                groups.push(group.split_off(group.len() / 2));
                groups.push(group);
            }
        }
    }

    async fn prepare(&self, stream: &StreamName, shards: Option<u32>) -> Result<u32> {
        let (asked, key) = (Instant::now(), (stream.clone(), shards));
        let mut counts = self.shard_counts.lock().await;
        if let Some((count, _)) =
            counts.get(&key).filter(|(_, at)| *at + SHARD_COUNTS_KEPT_FOR > asked)
        {
            return Ok(*count);
        }
        if counts.len() >= REMEMBERED_STREAMS {
            counts.clear();
        }
        let count = self.store.prepare(stream, shards).await?;
        counts.insert(key, (count, Instant::now()));
        Ok(count)
    }
}

fn refuse_if_spent(request: Request) -> Option<Request> {
    let Err(error) = request.claims.iter().try_for_each(SharedClaim::check) else {
        return Some(request);
    };
    _ = request.reply.send(Err(error));
    None
}

/// A group's requests, as one write for each task.
#[derive(Default)]
struct Merged {
    claims: Vec<SharedClaim>,
    writes: Vec<TaskWrite>,
    /// For each request, the place of its first claim.
    firsts: Vec<usize>,
}

fn merge(group: &mut [Request]) -> Merged {
    let (mut merged, mut places) = (Merged::default(), HashMap::new());
    let is_alone = group.len() == 1;
    for Request { claims, records, changes, .. } in group {
        let mut first = None;
        for claim in &*claims {
            let place = *places.entry(claim.task()).or_insert_with(|| {
                let (records, changes) = Default::default();
                merged.writes.push(TaskWrite { claim: claim.current(), records, changes });
                merged.claims.push(claim.clone());
                merged.claims.len() - 1
            });
            first.get_or_insert(place);
        }
        let first = first.unwrap_or_default();
        let write = &mut merged.writes[first];
        if is_alone {
            // It is never tried again, so the backend can free the records as soon as it has sent them.
            (write.records, write.changes) = (std::mem::take(records), std::mem::take(changes));
        } else {
            write.records.extend_from_slice(records);
            write.changes.extend_from_slice(changes);
        }
        merged.firsts.push(first);
    }
    merged
}

fn no_answer() -> Error {
    Error::new(ErrorKind::OutcomeUnknown, "the backend gave no answer to a commit")
}

/// If the backend panics or the runtime ends, this leaves nobody waiting.
struct Serving(Option<Arc<Committer>>);

impl Serving {
    async fn run(mut self) {
        while let Some(committer) = &self.0 {
            match committer.next_group() {
                group if group.is_empty() => self.0 = None,
                group => committer.settle(group).await,
            }
        }
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        if let Some(committer) = &self.0 {
            *committer.queue.lock() = Queue::default();
        }
    }
}

struct SessionTask {
    committer: Arc<Committer>,
    /// Never empty. Only a joint store has several, and it reads the first one's table.
    claims: Vec<SharedClaim>,
    is_holder: bool,
}

impl Drop for SessionTask {
    fn drop(&mut self) {
        if self.is_holder {
            let claim = self.claims[0].current();
            self.claims[0].update(Err(Error::new(ErrorKind::Closed, "the task has been closed")));
            self.committer.store.release(&claim);
        }
    }
}

#[async_trait]
impl TaskStore for SessionTask {
    fn writer(&mut self) -> &mut dyn Writer {
        self
    }

    async fn rows_after(&mut self, version: u64) -> Result<Vec<Row>> {
        self.committer.store.rows_after(self.claims[0].task(), version).await
    }

    async fn horizon(&mut self) -> Result<u64> {
        self.committer.store.horizon(self.claims[0].task()).await
    }

    async fn commit(
        &mut self,
        records: Vec<(ShardId, Record)>,
        changes: Vec<(Bytes, Option<Bytes>)>,
    ) -> Result<Option<u64>> {
        let has_changes = !changes.is_empty();
        let version = self.committer.commit(self.claims.clone(), records, changes).await?;
        Ok(has_changes.then_some(version))
    }
}

#[async_trait]
impl Writer for SessionTask {
    async fn prepare(&mut self, stream: &StreamName, shards: Option<u32>) -> Result<u32> {
        self.committer.prepare(stream, shards).await
    }

    async fn write(&mut self, _: &Batch) -> Result<Pending> {
        Err(Error::new(ErrorKind::Unsupported, "a task writes only in transactions"))
    }
}

#[cfg(test)]
#[path = "committer_tests.rs"]
mod tests;
