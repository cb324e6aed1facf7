//! Group commit: the tasks that become ready while one transaction is under way share the next.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::{sync::oneshot, time::Instant};
use tracing::Instrument;

use crate::{
    Error, ErrorKind, Record, Result, Row, ShardId, StreamName,
    backend::{Batch, Claim, Committed, Pending, SessionStore, TaskStore, TaskWrite, Writer},
};

/// A server does nothing else during a transaction, so one takes in no more tasks beyond these.
const GROUP_BYTES: usize = 8 << 20;
const GROUP_TASKS: usize = 256;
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
    write: TaskWrite,
    bytes: usize,
    reply: oneshot::Sender<Result<Committed>>,
}

/// Opens a task that has the session to itself.
///
/// # Errors
/// Those of [`SessionStore::claim`].
pub async fn open_task_in(store: Arc<dyn SessionStore>, task: &str) -> Result<Box<dyn TaskStore>> {
    Committer::new(store).open_task(task).await
}

impl Committer {
    pub(crate) fn new(store: Arc<dyn SessionStore>) -> Arc<Self> {
        Arc::new(Self { store, queue: Mutex::default(), shard_counts: Default::default() })
    }

    pub(crate) async fn open_task(self: &Arc<Self>, task: &str) -> Result<Box<dyn TaskStore>> {
        let holder = uuid::Uuid::new_v4().simple().to_string();
        let claim = Claim { task: task.to_owned(), holder, revision: 0 };
        // Made first, so that a claim that is given up half-way is released too.
        let mut opened = SessionTask { committer: self.clone(), claim };
        opened.claim.revision = self.store.claim(task, &opened.claim.holder).await?;
        Ok(Box::new(opened))
    }

    async fn commit(self: &Arc<Self>, write: TaskWrite) -> Result<Committed> {
        let records = write.records.iter().map(|(_, record)| record.content.footprint());
        let rows = write
            .changes
            .iter()
            .map(|(key, value)| key.len() + value.as_ref().map_or(0, Bytes::len));
        let bytes = records.chain(rows).sum();
        let (reply, answer) = oneshot::channel();
        let was_being_served = {
            let mut queue = self.queue.lock();
            queue.waiting.push_back(Request { write, bytes, reply });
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
        let mut tasks = HashSet::new();
        while let Some(next) = queue.waiting.front() {
            let is_full = group.len() == GROUP_TASKS || bytes + next.bytes > GROUP_BYTES;
            // A task that has been opened again may be behind a write of its earlier holder.
            if is_full && !group.is_empty() || !tasks.insert(next.write.claim.task.clone()) {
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
        while let Some(mut group) = groups.pop() {
            let writes = match &mut group[..] {
                [only] => vec![take_write(&mut only.write)],
                several => several.iter().map(|request| request.write.clone()).collect(),
            };
            let error = match self.store.commit(writes).await {
                Ok(committed) => {
                    for (request, committed) in group.into_iter().zip(committed) {
                        _ = request.reply.send(Ok(committed));
                    }
                    continue;
                }
                Err(error) => error,
            };
            self.shard_counts.lock().await.clear();
            let concerns_all = error.kind() == ErrorKind::OutcomeUnknown
                || error.is_retryable() && error.kind() != ErrorKind::NotFound;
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

/// Lets the backend free the records as soon as it has sent them.
fn take_write(write: &mut TaskWrite) -> TaskWrite {
    TaskWrite {
        claim: write.claim.clone(),
        records: std::mem::take(&mut write.records),
        changes: std::mem::take(&mut write.changes),
    }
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
    claim: Claim,
}

impl Drop for SessionTask {
    fn drop(&mut self) {
        self.committer.store.release(&self.claim);
    }
}

#[async_trait]
impl TaskStore for SessionTask {
    fn writer(&mut self) -> &mut dyn Writer {
        self
    }

    async fn rows_after(&mut self, version: u64) -> Result<Vec<Row>> {
        self.committer.store.rows_after(&self.claim.task, version).await
    }

    async fn horizon(&mut self) -> Result<u64> {
        self.committer.store.horizon(&self.claim.task).await
    }

    async fn commit(
        &mut self,
        records: Vec<(ShardId, Record)>,
        changes: Vec<(Bytes, Option<Bytes>)>,
    ) -> Result<Option<u64>> {
        let has_changes = !changes.is_empty();
        let write = TaskWrite { claim: self.claim.clone(), records, changes };
        let Committed { revision, version } = self.committer.commit(write).await?;
        self.claim.revision = revision;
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
mod tests {
    use futures::future::join_all;
    use proptest::prelude::*;

    use super::*;

    /// Refuses any transaction with a task whose name starts with "bad", and notes the others.
    #[derive(Default)]
    struct Server {
        calls: Mutex<usize>,
        transactions: Mutex<Vec<Vec<String>>>,
    }

    #[async_trait]
    impl SessionStore for Server {
        async fn claim(&self, _: &str, _: &str) -> Result<u64> {
            Ok(0)
        }

        async fn prepare(&self, _: &StreamName, _: Option<u32>) -> Result<u32> {
            Ok(1)
        }

        async fn rows_after(&self, _: &str, _: u64) -> Result<Vec<Row>> {
            Ok(Vec::new())
        }

        async fn horizon(&self, _: &str) -> Result<u64> {
            Ok(0)
        }

        async fn commit(&self, writes: Vec<TaskWrite>) -> Result<Vec<Committed>> {
            *self.calls.lock() += 1;
            let tasks: Vec<_> = writes.iter().map(|write| write.claim.task.clone()).collect();
            assert!(!tasks.iter().any(|task| task == "panic"));
            for (start, kind) in
                [("bad", ErrorKind::Fenced), ("unknown", ErrorKind::OutcomeUnknown)]
            {
                if tasks.iter().any(|task| task.starts_with(start)) {
                    return Err(Error::new(kind, start));
                }
            }
            self.transactions.lock().push(tasks);
            let version = |write: &TaskWrite| write.changes[0].0.len() as u64;
            Ok(writes
                .iter()
                .map(|write| Committed { revision: 1, version: version(write) })
                .collect())
        }
    }

    /// All at once, each with a row whose key is as long as its place in `tasks`.
    fn commit_all(server: &Arc<Server>, tasks: &[String]) -> Vec<Result<u64, ErrorKind>> {
        let committer = Committer::new(server.clone());
        let commit = async |(place, task): (usize, &String)| {
            let mut task = committer.open_task(task).await.unwrap();
            let result = task.commit(Vec::new(), vec![(vec![0; place].into(), None)]).await;
            result.map(Option::unwrap).map_err(|error| error.kind())
        };
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(tokio::task::unconstrained(join_all(tasks.iter().enumerate().map(commit))))
    }

    proptest! {
        #[test]
        fn only_the_tasks_to_blame_fail_and_the_others_commit_once(
            are_bad in prop::collection::vec(prop::bool::weighted(0.1), 1..60)
        ) {
            let name = |(place, &is_bad)| format!("{}{place}", if is_bad { "bad" } else { "good" });
            let (server, tasks) = (Arc::default(), Vec::from_iter(are_bad.iter().enumerate().map(name)));
            let expected = (0..).zip(&are_bad).map(|(place, &bad)| if bad { Err(ErrorKind::Fenced) } else { Ok(place) });
            prop_assert_eq!(commit_all(&server, &tasks), Vec::from_iter(expected));
            let good: Vec<_> = tasks.iter().filter(|task| task.starts_with("good")).cloned().collect();
            prop_assert_eq!(server.transactions.lock().concat(), good);
            prop_assert!(are_bad.contains(&true) || *server.calls.lock() == 1);
        }
    }

    #[test]
    fn an_unknown_outcome_is_everybodys_and_is_never_repeated() {
        for culprit in ["unknown", "panic"] {
            let server = Arc::default();
            let results = commit_all(&server, &["a", culprit, "b"].map(String::from));
            assert_eq!(
                (results, *server.calls.lock()),
                (vec![Err(ErrorKind::OutcomeUnknown); 3], 1)
            );
        }
    }

    #[test]
    fn two_holders_of_one_task_never_share_a_transaction() {
        let server = Arc::default();
        commit_all(&server, &["a", "b", "a"].map(String::from));
        assert_eq!(*server.transactions.lock(), [vec!["a", "b"], vec!["a"]]);
    }
}
