//! A [`Consumer`] as a backend's [`Queue`].

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

use super::Adapter;
use crate::{
    BadLine, ErrorKind, Message, Result, Sequence, ShardId,
    backend::{Cursor, Queue},
    model::annex::Annex,
    traits::{Consumer, Message as _, Streamer},
};

/// A source that returns nothing, or a loss, at once, where it should wait, must not take a whole core.
const PAUSE_AFTER_NOTHING: Duration = Duration::from_millis(10);

pub(super) struct Source<S: Streamer> {
    adapter: Adapter<S>,
    consumer: Arc<S::Consumer>,
    stopped: CancellationToken,
    was_fruitless: AtomicBool,
}

/// A message as its source gave it. It is acknowledged by this, since sequences may repeat.
struct Original<C: Consumer>(Arc<C>, C::Message);

impl<C: Consumer + 'static> Annex for Original<C> {
    fn ack(&self) {
        self.0.ack(&self.1);
    }
}

impl<S: Streamer> Source<S> {
    pub(super) fn new(adapter: Adapter<S>, consumer: S::Consumer) -> Self {
        Self {
            adapter,
            consumer: Arc::new(consumer),
            stopped: CancellationToken::new(),
            was_fruitless: false.into(),
        }
    }
}

#[async_trait]
impl<S: Streamer> Queue for Source<S> {
    async fn receive(
        &self,
        _: &[(ShardId, Option<Cursor>)],
        limit: usize,
    ) -> Result<Option<Vec<Result<Message>>>> {
        if self.was_fruitless.load(Relaxed) {
            tokio::time::sleep(PAUSE_AFTER_NOTHING).await;
        }
        let received = self.stopped.run_until_cancelled(self.consumer.receive(limit)).await;
        let originals = match received.unwrap_or(Ok(None)) {
            Ok(Some(originals)) => originals,
            Ok(None) => return Ok(None),
            Err(error) => {
                let error = self.adapter.signed(error);
                let goes_on =
                    error.kind() == ErrorKind::DataLoss || error.cause_as::<BadLine>().is_some();
                self.was_fruitless.store(error.kind() == ErrorKind::DataLoss, Relaxed);
                return if goes_on { Ok(Some(vec![Err(error)])) } else { Err(error) };
            }
        };
        self.was_fruitless.store(originals.is_empty(), Relaxed);
        let adopt = |original: <S::Consumer as Consumer>::Message| {
            Ok(original.to_message().with_annex(Original(self.consumer.clone(), original)))
        };
        Ok(Some(originals.into_iter().map(adopt).collect()))
    }

    fn stop(&self) {
        if !self.consumer.stop() {
            self.stopped.cancel();
        }
    }

    async fn ack(&self, _: &[(ShardId, Sequence)]) -> Result<()> {
        self.consumer.commit().await.map_err(|error| self.adapter.signed(error))
    }

    async fn leave(&self, _: &[ShardId]) -> Result<()> {
        self.consumer.close().await.map_err(|error| self.adapter.signed(error))
    }
}
