use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use futures::future::BoxFuture;
use parking_lot::Mutex;

use super::failures::Failures;
use crate::{Result, Sequence, ShardId, StreamName};

/// The server's confirmation of one message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Receipt {
    pub(super) shard: ShardId,
    pub(super) sequence: Option<Sequence>,
}

impl Receipt {
    /// A receipt, for a [producer](crate::traits::Producer) of your own to give.
    pub fn new(shard: ShardId, sequence: Option<Sequence>) -> Self {
        Self { shard, sequence }
    }

    /// The stream that the message went to.
    pub fn stream(&self) -> &StreamName {
        self.shard.stream()
    }

    /// The number of the shard that it went to.
    pub fn shard(&self) -> u32 {
        self.shard.index()
    }

    /// Its sequence. `None` only where the server does not tell: on Kafka with `acks=0`, at
    /// times when a retry finds that the message had arrived after all, and in a sink that has none.
    pub fn sequence(&self) -> Option<Sequence> {
        self.sequence
    }
}

/// What becomes of one batch, shared by its deliveries.
pub(super) struct Outcome {
    pub(super) batch: u64,
    failures: Arc<Mutex<Failures>>,
    state: Mutex<State>,
}

enum State {
    Waiting(Vec<Waker>),
    Known(Vec<Result<Receipt>>),
}

impl Outcome {
    pub(super) fn new(batch: u64, failures: Arc<Mutex<Failures>>) -> Arc<Self> {
        Arc::new(Self { batch, failures, state: Mutex::new(State::Waiting(Vec::new())) })
    }

    /// Only the first call has any effect.
    pub(super) fn publish(&self, results: Vec<Result<Receipt>>) {
        let mut state = self.state.lock();
        let State::Waiting(wakers) = &mut *state else {
            return;
        };
        let wakers = std::mem::take(wakers);
        self.failures.lock().record(self.batch, &results);
        *state = State::Known(results);
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// A message on its way. Await it for the [`Receipt`], or drop it; it is sent either way.
///
/// A failure that is returned here counts as handled, and does not fail
/// [`flush`](crate::Producer::flush).
///
/// # Errors
/// - [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown): the message may have been written, as when a
///   connection broke and `delivery_timeout` passed. With any other kind, it was not.
/// - [`Unavailable`](crate::ErrorKind::Unavailable): no server took it within `delivery_timeout`.
/// - [`TooLarge`](crate::ErrorKind::TooLarge), [`Unauthorized`](crate::ErrorKind::Unauthorized) and
///   the server's other refusals.
///
/// # Cancel safety
/// Safe: the message is still sent. If it then fails, nobody has awaited it, so `flush` and `close` fail.
pub struct Delivery(Way);

enum Way {
    Buffered(Buffered),
    /// The lock is never contended; it makes the delivery `Sync`.
    Own(Box<Mutex<BoxFuture<'static, Result<Receipt>>>>),
}

struct Buffered {
    outcome: Arc<Outcome>,
    index: usize,
    waker_slot: Option<usize>,
    reported: bool,
}

impl Delivery {
    pub(super) fn new(outcome: Arc<Outcome>, index: usize) -> Self {
        Self(Way::Buffered(Buffered { outcome, index, waker_slot: None, reported: false }))
    }

    /// For a [producer](crate::traits::Producer) of your own that has no more to tell than its `flush`
    /// does. The receipt has no sequence, and its stream's name is empty.
    pub fn done() -> Self {
        Self::from_future(async { Ok(Receipt::new(ShardId::new("", 0), None)) })
    }

    /// For a [producer](crate::traits::Producer) of your own. Nobody need await a delivery, so
    /// `outcome` must only watch the write, and not do it.
    pub fn from_future(outcome: impl Future<Output = Result<Receipt>> + Send + 'static) -> Self {
        Self(Way::Own(Box::new(Mutex::new(Box::pin(outcome)))))
    }
}

impl Future for Delivery {
    type Output = Result<Receipt>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = match &mut self.get_mut().0 {
            Way::Buffered(buffered) => buffered,
            Way::Own(outcome) => return outcome.get_mut().as_mut().poll(cx),
        };
        match (&mut *this.outcome.state.lock(), this.waker_slot) {
            (State::Known(results), _) => {
                let result = results[this.index].clone();
                if result.is_err() && !std::mem::replace(&mut this.reported, true) {
                    this.outcome.failures.lock().awaited(this.outcome.batch);
                }
                return Poll::Ready(result);
            }
            (State::Waiting(wakers), Some(slot)) => wakers[slot].clone_from(cx.waker()),
            (State::Waiting(wakers), None) => {
                this.waker_slot = Some(wakers.len());
                wakers.push(cx.waker().clone());
            }
        }
        Poll::Pending
    }
}

impl fmt::Debug for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Delivery").finish_non_exhaustive()
    }
}
