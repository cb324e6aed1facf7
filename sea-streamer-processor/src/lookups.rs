//! What each task asks an input's server about its own shard, when it is opened.
//!
//! Tasks are opened by the hundred, and a question about many shards costs little more than one about
//! one. So those that come up while one is under way share the next. No answer is kept.

use std::sync::Arc;

use parking_lot::Mutex;
use sea_streamer_types::{
    Error, ErrorKind, Loss, Position, Result, ShardId, StreamName,
    backend::{Backend, Cursor},
};
use tokio::sync::oneshot;

type Verdict = (Cursor, Option<Loss>);

/// Each stream's questions go apart, so that an error about one reaches no other's tasks.
pub(crate) struct Lookups {
    pub(crate) backend: Arc<dyn Backend>,
    identities: Batches<StreamName, (), String>,
    checks: Batches<StreamName, (ShardId, Cursor), Verdict>,
    places: Batches<(StreamName, Position), ShardId, Cursor>,
    #[cfg(feature = "topology")]
    positions: Batches<(StreamName, String), ShardId, Option<Cursor>>,
    #[cfg(feature = "topology")]
    counts: Batches<StreamName, (), Option<u32>>,
}

impl Lookups {
    pub(crate) fn new(backend: Arc<dyn Backend>) -> Self {
        Self {
            backend,
            identities: Batches::new(),
            checks: Batches::new(),
            places: Batches::new(),
            #[cfg(feature = "topology")]
            positions: Batches::new(),
            #[cfg(feature = "topology")]
            counts: Batches::new(),
        }
    }

    pub(crate) async fn identity(&self, stream: &StreamName) -> Result<String> {
        let ask = |askers: Vec<()>| async move {
            Ok(vec![self.backend.stream_identity(stream).await?; askers.len()])
        };
        self.identities.ask(stream.clone(), (), ask).await
    }

    pub(crate) async fn check(&self, shard: &ShardId, cursor: Cursor) -> Result<Verdict> {
        let ask = |cursors: Vec<_>| async move { self.backend.check_cursors(&cursors).await };
        self.checks.ask(shard.stream().clone(), (shard.clone(), cursor), ask).await
    }

    pub(crate) async fn locate(&self, shard: &ShardId, position: Position) -> Result<Cursor> {
        let ask = |shards: Vec<_>| async move { self.backend.locate(&shards, position).await };
        self.places.ask((shard.stream().clone(), position), shard.clone(), ask).await
    }

    #[cfg(feature = "topology")]
    pub(crate) async fn shard_count(
        &self,
        stream: &StreamName,
        assumed: u32,
    ) -> Result<Option<u32>> {
        let ask = |askers: Vec<()>| async move {
            let counts =
                self.backend.shard_counts(std::slice::from_ref(stream), Some(assumed)).await?;
            Ok(vec![counts.first().copied().flatten(); askers.len()])
        };
        self.counts.ask(stream.clone(), (), ask).await
    }

    #[cfg(feature = "topology")]
    pub(crate) async fn position(&self, group: &str, shard: &ShardId) -> Result<Option<Cursor>> {
        let ask = |shards: Vec<_>| async move { self.backend.positions(group, &shards).await };
        self.positions.ask((shard.stream().clone(), group.to_owned()), shard.clone(), ask).await
    }
}

/// Questions `Q` with answers `A`. Those with the same `K` can go in one call.
struct Batches<K, Q, A> {
    waiting: Mutex<Vec<(K, Q, Reply<A>)>>,
    turn: tokio::sync::Mutex<()>,
}

type Reply<A> = oneshot::Sender<Result<A>>;

impl<K: Clone + PartialEq, Q: Clone, A> Batches<K, Q, A> {
    fn new() -> Self {
        Self { waiting: Mutex::default(), turn: Default::default() }
    }

    async fn ask<F: Future<Output = Result<Vec<A>>>>(
        &self,
        key: K,
        question: Q,
        call: impl Fn(Vec<Q>) -> F,
    ) -> Result<A> {
        // It goes round again only if the caller who had taken the question gave up.
        loop {
            let (reply, mut answer) = oneshot::channel();
            self.waiting.lock().push((key.clone(), question.clone(), reply));
            let answer = tokio::select! {
                biased;
                answer = &mut answer => answer,
                _turn = self.turn.lock() => {
                    self.serve(&key, &call).await;
                    answer.await
                }
            };
            if let Ok(answer) = answer {
                return answer;
            }
        }
    }

    async fn serve<F: Future<Output = Result<Vec<A>>>>(&self, key: &K, call: impl Fn(Vec<Q>) -> F) {
        let (questions, replies): (Vec<_>, Vec<_>) = (self.waiting.lock())
            .extract_if(.., |(theirs, ..)| theirs == key)
            .map(|(_, question, reply)| (question, reply))
            .unzip();
        if questions.is_empty() {
            return;
        }
        let mut answers = call(questions).await.map(Vec::into_iter);
        let too_few =
            || Error::new(ErrorKind::Backend, "the backend left a shard out of its answer");
        for reply in replies {
            _ = reply.send(match &mut answers {
                Ok(answers) => answers.next().ok_or_else(too_few),
                Err(error) => Err(error.clone()),
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures::future::join_all;
    use tokio::time::{sleep, timeout};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn questions_share_calls_and_outlive_a_caller_who_gives_up() {
        let (batches, calls) = (Batches::new(), Mutex::new(Vec::new()));
        let double = async |numbers: Vec<u64>| {
            calls.lock().push(numbers.clone());
            sleep(Duration::from_secs(2)).await;
            Ok(numbers.iter().map(|number| 2 * number).collect())
        };
        let ask = async |number: u64| {
            let patience = Duration::from_secs(if number == 1 { 3 } else { 60 });
            timeout(patience, batches.ask(number % 2, number, &double))
                .await
                .ok()
                .map(Result::unwrap)
        };
        assert_eq!(join_all((0..5).map(ask)).await, [Some(0), None, Some(4), Some(6), Some(8)]);
        assert_eq!(*calls.lock(), [vec![0], vec![1, 3], vec![2, 4], vec![3]]);
    }
}
